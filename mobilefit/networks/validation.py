"""Validates a network that was read from a file. Checks raise ValueError, which readers turn into MobilefitError."""

import math
import re
from typing import get_args

import numpy as np

from mobilefit.data.audio import Spectrogram
from mobilefit.data.modalities import MAX_MODALITIES, MODALITY_NAME_PATTERN, Modalities, Vector
from mobilefit.data.preprocess import Preprocess
from mobilefit.networks import ops
from mobilefit.networks.graph import Graph, Node

RESOLUTION_RANGE = (32, 1024)
MAX_SPECTROGRAM = (256, 2048)
"""The maximum band count and frame count."""
_CROP_PCT_RANGE = (0.25, 1.0)
_NORM_WEIGHTS = ("weight", "bias", "running_mean", "running_var")


def check_graph(graph: Graph, input_shapes: list[ops.Shape], output_shapes: list[ops.Shape]) -> None:
    seen: set[str] = set()
    for node in graph.nodes:
        require(all(isinstance(tag, str) for tag in (node.name, node.stage, node.block)), "a node name is not a string")
        require(node.name not in seen and seen >= {*node.inputs}, f"{node.name} is a duplicate or out of order")
        require(_has_valid_attributes(node.op), f"{node.name} has invalid attributes: {node.op}")
        require(_accepts_input_count(node.op, len(node.inputs)), f"{node.name} has {len(node.inputs)} inputs")
        seen.add(node.name)
    require([graph.shapes[name] for name in graph.inputs] == input_shapes, f"its inputs are not {input_shapes}")
    for node in graph.nodes:
        inputs = " and ".join(str(graph.shapes[name]) for name in node.inputs)
        require(has_compatible_shapes(graph, node), f"{node.name} cannot take input shapes {inputs}")
        _check_weights(graph, node)
    require(list(map(graph.shapes.get, graph.outputs)) == output_shapes, "the labels do not match the outputs")


def check_modalities(modalities: Modalities) -> None:
    names = [modality.name for modality in modalities.members]
    are_valid = all(re.fullmatch(MODALITY_NAME_PATTERN, name) for name in names)
    require(are_valid and 2 <= len(set(names)) == len(names) <= MAX_MODALITIES, "the modalities' names are not valid")
    check_labels(tuple(filter(None, [modalities.label_column])))
    for modality in modalities.members:
        check_labels(modality.columns)
        if isinstance(modality.recipe, Preprocess):
            check_preprocess(modality.recipe)
            continue
        means, stds = np.atleast_1d(modality.recipe.mean, modality.recipe.std)
        has_length = len(means) == len(stds) == len(modality.columns) > 0
        require(has_length and bool(np.isfinite([means, stds]).all() and min(stds) > 0), "a mean or std is not valid")
        if not isinstance(modality.recipe, Vector):
            check_spectrogram(modality.recipe)


def check_spectrogram(spectrogram: Spectrogram) -> None:
    length, window, hop, bands = spectrogram.length, spectrogram.window, spectrogram.hop, spectrogram.bands
    counts = spectrogram.sample_rate, length, window, hop, bands
    require(all(map(is_positive_int, counts)), "sample rate, length, window, hop and bands must be positive integers")
    require(hop <= window <= length, "hop <= window <= length does not hold")
    require(bands <= window // 2, f"a window of {window} samples is too short for the bands")
    require(
        all(size <= limit for size, limit in zip(spectrogram.shape[1:], MAX_SPECTROGRAM, strict=True)),
        "{} bands and {} frames are over the limits of {} and {}".format(*spectrogram.shape[1:], *MAX_SPECTROGRAM),
    )


def check_preprocess(preprocess: Preprocess) -> None:
    size, crop_pct, std = preprocess.size, preprocess.crop_pct, preprocess.std
    max_size, (min_crop, max_crop) = RESOLUTION_RANGE[1], _CROP_PCT_RANGE
    require(is_positive_int(size) and size <= max_size, f"size {size!r} is not from 1 to {max_size}")
    require(min_crop <= crop_pct <= max_crop, f"crop_pct {crop_pct} is not from {min_crop} to {max_crop}")
    require(preprocess.interpolation in ("bilinear", "bicubic"), "the interpolation is not bilinear or bicubic")
    require(len(preprocess.mean) == 3 and all(map(math.isfinite, preprocess.mean)), "the mean is not three numbers")
    require(len(std) == 3 and all(0 < value < math.inf for value in std), "std is not three positive numbers")


def check_labels(labels: tuple[str, ...]) -> None:
    require(all(isinstance(label, str) for label in labels), "a label is not a string")


def _has_valid_attributes(op: ops.Op) -> bool:
    if ops.get_clamp(op) != ops.NO_CLAMP:  # Only lowering sets a clamp.
        return False
    match op:
        case ops.Input():
            return all(map(is_positive_int, op.shape))
        case ops.Window():
            return _is_valid_window(op)
        case ops.Pad():
            return all(map(_is_non_negative_int, (op.top, op.bottom, op.left, op.right)))
        case ops.Resize():
            supported = ("asymmetric", "half_pixel", "align_corners") if op.mode == "bilinear" else ("asymmetric",)
            are_factors_valid = all(0 < factor <= RESOLUTION_RANGE[1] for factor in (op.height_factor, op.width_factor))
            return are_factors_valid and op.mode in ("nearest", "bilinear") and op.coordinates in supported
        case ops.Slice():
            return _is_non_negative_int(op.start) and is_positive_int(op.stop)
        case ops.Shuffle(groups=count) | ops.PerAnchor(values=count):
            return is_positive_int(count)
        case ops.LeakyRelu():
            return math.isfinite(op.slope)
        case ops.Clip():
            return op.limits[0] < op.limits[1] and all(x is None or math.isfinite(x) for x in (op.low, op.high))
        case ops.BatchNorm():
            return 0 < op.epsilon < math.inf
        case ops.Activation():
            return op.kind in get_args(ops.ActivationKind)
        case ops.Dropout():
            return 0 <= op.rate < 1
        case ops.Offset():
            return math.isfinite(op.amount)
    return True


def _is_valid_window(op: ops.Window) -> bool:
    counts = [op.kernel, op.stride, op.dilation, *([op.channels, op.groups] if isinstance(op, ops.Conv) else [])]
    if not all(map(is_positive_int, counts)):
        return False
    return op.padding == "same" or (type(op.padding) is int and 0 <= op.padding < op.effective_kernel)


def _accepts_input_count(op: ops.Op, count: int) -> bool:
    if isinstance(op, ops.Concat | ops.PerAnchor):
        return count > 0
    return count == (0 if isinstance(op, ops.Input) else 2 if isinstance(op, ops.Add | ops.Mul) else 1)


def has_compatible_shapes(graph: Graph, node: Node) -> bool:
    shape, inputs = graph.shapes[node.name], [graph.shapes[name] for name in node.inputs]
    is_compatible = min(shape) > 0 and (isinstance(node.op, ops.Softmax) or all(len(dims) == 3 for dims in inputs))
    match node.op:
        case ops.Add() | ops.Mul():
            is_compatible &= {*inputs} <= {shape, (shape[0], 1, 1)}
        case ops.Concat():
            is_compatible &= all(dims[1:] == shape[1:] for dims in inputs)
        case ops.PerAnchor(values=values):
            is_compatible &= all(dims[0] % values == 0 for dims in inputs)
        case ops.Slice(stop=stop):
            is_compatible &= stop <= inputs[0][0]
        case ops.Conv(groups=groups) | ops.Shuffle(groups=groups):
            is_compatible &= inputs[0][0] % groups == shape[0] % groups == 0
    return is_compatible


def _check_weights(graph: Graph, node: Node) -> None:
    per_channel = graph.shapes[node.name][:1]
    expected = {}
    if isinstance(node.op, ops.Convolution):
        expected = {"weight": graph.get_weight_shape(node)} | ({"bias": per_channel} if "bias" in node.weights else {})
    elif isinstance(node.op, ops.BatchNorm):
        expected = dict.fromkeys(_NORM_WEIGHTS, per_channel)
    actual = {role: weight.shape for role, weight in node.weights.items()}
    require(actual == expected, f"the weights of {node.name} are {actual}, not {expected}")
    for role, weight in node.weights.items():
        is_valid = weight.dtype == np.float32 and np.isfinite(weight).all()
        require(bool(is_valid), f"the {role} of {node.name} is not all finite float32")
        require(role != "running_var" or weight.min() >= 0, f"{node.name} has a negative variance")


def _is_non_negative_int(value: object) -> bool:
    return type(value) is int and value >= 0


def is_positive_int(value: object) -> bool:
    return type(value) is int and value > 0


def require(condition: bool, error_message: str) -> None:
    if not condition:
        raise ValueError(error_message)
