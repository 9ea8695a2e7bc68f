"""A lowered graph as the kernels that a runtime executes, with only the attributes that affect latency."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple, get_args

from mobilefit.encoding import SCHEMAS_BY_TYPE
from mobilefit.networks import ops
from mobilefit.networks.graph import Graph

FAMILIES = (
    *("input", "conv", "pointwise", "dense", "depthwise", "add", "mul", "scale", "offset", "globalpool"),
    *("flatten", *get_args(ops.ActivationKind), "grouped", "shift", "leakyrelu", "softmax", "maxpool", "averagepool"),
    *("pad", "nearest", "bilinear", "concat", "slice", "shuffle"),
)
"""The kernel families that remain after lowering. `scale` is a per-channel multiplication, `shift` an addition."""

_CLAMP_SUFFIXES = ("", " floored", " capped")
_SIZE = r"([1-9]\d{0,5})"
_SHAPE = f"{_SIZE}x{_SIZE}x{_SIZE}"
KERNEL_PATTERN = re.compile(rf"([a-z_0-9]+) k{_SIZE} s{_SIZE} {_SHAPE}>{_SHAPE}( floored| capped)?(?: g{_SIZE})?")


class Kernel(NamedTuple):
    family: str
    kernel_size: int
    stride: int
    input_channels: int
    input_height: int
    input_width: int
    output_channels: int
    output_height: int
    output_width: int
    clamp: int
    """An index into _CLAMP_SUFFIXES. ONNX Runtime fuses a ReLU for free, but applies a ReLU6 in a separate pass."""
    groups: int = 1

    @property
    def kind(self) -> str:
        """Kernels of one kind run the same code in the runtime, so they have the same rates."""
        if self.kernel_size == self.stride == 1 and self.family != "depthwise":
            return self.family
        return f"{self.family} k{self.kernel_size} s{self.stride}"

    def __str__(self) -> str:
        input_shape = f"{self.input_height}x{self.input_width}x{self.input_channels}"
        output_shape = f"{self.output_height}x{self.output_width}x{self.output_channels}"
        suffix = _CLAMP_SUFFIXES[self.clamp] + (f" g{self.groups}" if self.groups > 1 else "")
        return f"{self.family} k{self.kernel_size} s{self.stride} {input_shape}>{output_shape}{suffix}"

    @classmethod
    def from_text(cls, text: str) -> Kernel:
        """The inverse of `str`. Raises ValueError for any other `text`."""
        match = KERNEL_PATTERN.fullmatch(text)
        if not match:
            raise ValueError(f"{text[:80]!r} is not a kernel")
        kernel_size, stride, input_height, input_width, inputs, height, width, outputs = map(int, match.groups()[1:9])
        shapes = inputs, input_height, input_width, outputs, height, width
        return cls(match[1], kernel_size, stride, *shapes, _CLAMP_SUFFIXES.index(match[10] or ""), int(match[11] or 1))


def extract_kernels(lowered: Graph) -> list[Kernel]:
    """One kernel for each node of `lowered`, in order. A search calls this thousands of times."""
    shapes = {name: (*shape, 1, 1)[:3] for name, shape in lowered.shapes.items()}
    kernels = []
    for node in lowered.nodes:
        op, output_shape = node.op, shapes[node.name]
        input_shape = shapes[node.inputs[0]] if node.inputs else output_shape
        family, kernel_size, stride, groups = SCHEMAS_BY_TYPE[type(op)].tag.lower(), 1, 1, 1
        if isinstance(op, ops.Window):
            kernel_size, stride = op.kernel, op.stride
            if isinstance(op, ops.Conv) and op.groups > 1:
                family, groups = "grouped", op.groups
            elif isinstance(op, ops.Conv) and kernel_size == stride == 1:
                family = "dense" if output_shape[1:] == (1, 1) else "pointwise"
            elif kernel_size > 1 and lowered.is_dense(node):
                family, kernel_size, stride, input_shape = "dense", 1, 1, (math.prod(input_shape), 1, 1)
        elif isinstance(op, ops.Activation):
            family = op.kind
        elif isinstance(op, ops.Mul | ops.Add) and input_shape != shapes[node.inputs[1]]:
            family, input_shape = "scale" if isinstance(op, ops.Mul) else "shift", output_shape
        elif isinstance(op, ops.Concat):
            input_shape = output_shape
        elif isinstance(op, ops.PerAnchor):  # It concatenates flattened feature maps.
            family = "concat"
            input_shape = output_shape = math.prod(output_shape), 1, 1
        elif isinstance(op, ops.Resize):
            family = op.mode
        low, high = ops.get_clamp(op)
        clamp = 2 if high < math.inf else int(low > -math.inf)
        kernels.append(Kernel._make((family, kernel_size, stride, *input_shape, *output_shape, clamp, groups)))
    return kernels


def count_kernels(kernels: list[Kernel]) -> dict[str, int]:
    """How often each of `kernels` occurs, by its text. Tables store a model in this form."""
    return dict(Counter(map(str, kernels)))


def expand_kernel_counts(counts: Mapping[str, int]) -> list[Kernel]:
    """The kernels of `counts`, each repeated by its count."""
    return [kernel for text, count in counts.items() for kernel in [Kernel.from_text(text)] * count]
