"""Read the layer shapes and whole-network times of Li, Paolieri and Golubchik's qed-usc/mobile-ml-benchmark."""

import csv
import re
from ast import literal_eval
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from mobilefit.profilers.tables.kernels import Kernel

_POOLS = {"MAX_POOL_2D": "maxpool", "AVERAGE_POOL_2D": "averagepool"}
# The shapes are listed by GPU kernel, whose name holds the elementwise ops that were fused into it.
_LINKED_FAMILIES = {"hard_swish": "hard_swish", "add": "add", "sigmoid": "sigmoid"}


@dataclass(frozen=True)
class QedNetwork:
    name: str
    macs: int
    kernels: list[Kernel]
    times_ms: dict[str, float]
    """Keyed by `device|cores|precision`."""


def read_qed_networks(directory: Path) -> list[QedNetwork]:
    layers = {
        name: list(rows) for name, rows in groupby(_read_csv(directory / "tflite_cnn_ops_gpu.csv"), itemgetter("model"))
    }
    return [
        QedNetwork(
            row["model"],
            int(row["FLOPS"]) // 2,
            list(_convert_layers(layers[row["model"]])),
            {key.removesuffix("|mean"): float(us) / 1000 for key, us in row.items() if key.endswith("|mean") and us},
        )
        for row in _read_csv(directory / "tflite_cnn_e2e.csv")
    ]


def _read_csv(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def _convert_layers(rows: list[dict[str, str]]) -> Iterator[Kernel]:
    pooled = None
    for row in rows:
        kernel = _convert_layer(row["operation"], literal_eval(row["feature"]))
        pooled = kernel if kernel.family == "globalpool" else pooled
        yield kernel
        for linked in re.findall(r"linked_:_([a-z_]+)_\d", row["pixel4|gpu|kernel"]):
            if linked == "mul" and kernel.family == "dense":  # A squeeze-excite scales the feature map that it pooled.
                yield _create_elementwise("scale", pooled.input_channels, pooled.input_height)
            elif linked in _LINKED_FAMILIES:
                yield _create_elementwise(_LINKED_FAMILIES[linked], kernel.output_channels, kernel.output_height)


def _create_elementwise(family: str, channels: int, size: int) -> Kernel:
    return Kernel(family, 1, 1, channels, size, size, channels, size, size, 0)


def _convert_layer(operation: str, feature: dict[str, str]) -> Kernel:
    names = "Input_shape", "Input_channel", "Output_shape", "Filter", "Kernel", "Stride", "Group"
    input_size, inputs, size, outputs, window, stride, groups = (
        1 if feature[name] == "-" else int(feature[name]) for name in names
    )
    if operation == "CONCATENATION":
        return _create_elementwise("concat", outputs, size)
    if operation == "MEAN" or (operation == "AVERAGE_POOL_2D" and size == 1):
        return Kernel("globalpool", 1, 1, inputs, input_size, input_size, inputs, 1, 1, 0)
    if operation in _POOLS:
        family, outputs = _POOLS[operation], inputs
    elif operation == "DEPTHWISE_CONV_2D":
        family, outputs = "depthwise" if window <= 5 else "wide_depthwise", inputs
    elif groups > 1:
        family = "grouped"
    elif window == stride == 1:
        family = "dense" if size == 1 else "pointwise"
    else:
        family = "stem" if inputs == 3 else "conv"
    return Kernel(family, window, stride, inputs, input_size, input_size, outputs, size, size, 0, groups)
