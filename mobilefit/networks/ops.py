"""The graph's ops. Shapes omit the batch dimension: (channels, height, width) or (features,)."""

import math
from dataclasses import dataclass, field
from typing import Literal

from mobilefit.encoding import SCHEMAS_BY_TYPE, stored_as

Shape = tuple[int, ...]
Clamp = tuple[float, float]
NO_CLAMP: Clamp = (-math.inf, math.inf)
ActivationKind = Literal["relu", "relu6", "hard_swish", "hard_sigmoid", "sigmoid", "swish", "tanh"]
ACTIVATION_CLAMPS: dict[str, Clamp] = {"relu": (0.0, math.inf), "relu6": (0.0, 6.0)}


@dataclass(frozen=True)
class Op:
    def infer_shape(self, *inputs: Shape) -> Shape:
        return inputs[0]


@dataclass(frozen=True, kw_only=True)
class Clamped(Op):
    """An op into which lowering can fuse an activation."""

    clamp: Clamp = NO_CLAMP


def get_clamp(op: Op) -> Clamp:
    return op.clamp if isinstance(op, Clamped) else NO_CLAMP


@stored_as("Input", "shape pixels")
@dataclass(frozen=True)
class Input(Op):
    shape: Shape
    pixels: bool = False
    """The exported model takes uint8 pixels, channels last."""

    def infer_shape(self, *inputs: Shape) -> Shape:
        return self.shape


@dataclass(frozen=True, kw_only=True)
class Window(Clamped):
    """An op that slides a square window over a feature map."""

    kernel: int = 1
    stride: int = 1
    padding: int | Literal["same"] = 0
    """Symmetric padding as in PyTorch, or TensorFlow's SAME, which puts the odd pixel at the end."""
    dilation: int = 1

    @property
    def effective_kernel(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def compute_output_size(self, size: int) -> int:
        if self.padding == "same":
            return -(-size // self.stride)
        return (size + 2 * self.padding - self.effective_kernel) // self.stride + 1

    def compute_pads(self, size: int) -> tuple[int, int]:
        """Return the padding that the window actually reads before and after an axis of length `size`."""
        total = (self.compute_output_size(size) - 1) * self.stride + self.effective_kernel - size
        before = max(total, 0) // 2 if self.padding == "same" else self.padding
        return before, max(total - before, 0)

    def infer_shape(self, *inputs: Shape) -> Shape:
        return inputs[0][0], self.compute_output_size(inputs[0][1]), self.compute_output_size(inputs[0][2])


@dataclass(frozen=True, kw_only=True)
class Convolution(Window):
    """Weights: `weight` with shape (outputs, inputs per group, kernel, kernel), and optionally `bias`."""


@stored_as("Conv", "clamp kernel stride padding dilation? channels groups?")
@dataclass(frozen=True)
class Conv(Convolution):
    """A standard or grouped convolution. On a 1x1 feature map it is a dense layer."""

    channels: int
    groups: int = field(default=1, kw_only=True)

    def infer_shape(self, *inputs: Shape) -> Shape:
        return self.channels, *super().infer_shape(*inputs)[1:]


@stored_as("Depthwise", "clamp kernel stride padding dilation?")
@dataclass(frozen=True)
class Depthwise(Convolution):
    pass


@dataclass(frozen=True, kw_only=True)
class Pool(Window):
    ceil_mode: bool = False
    """Keep a last window that extends past the edge, if it starts inside the input or its leading padding."""

    def compute_output_size(self, size: int) -> int:
        if not self.ceil_mode or self.padding == "same":
            return super().compute_output_size(size)
        count = -(-(size + 2 * self.padding - self.effective_kernel) // self.stride) + 1
        return count - ((count - 1) * self.stride >= size + self.padding)


@stored_as("MaxPool", "clamp kernel stride padding dilation? ceil_mode")
@dataclass(frozen=True)
class MaxPool(Pool):
    """Padded positions are ignored."""


@stored_as("AveragePool", "clamp kernel stride padding dilation? ceil_mode counts_padding")
@dataclass(frozen=True, kw_only=True)
class AveragePool(Pool):
    counts_padding: bool = False
    """The divisor includes `padding`, but never the extra positions of `ceil_mode`."""

    def compute_divisor_pads(self, size: int) -> tuple[int, int]:
        """Return the part of `compute_pads(size)` that the divisor includes."""
        if not self.counts_padding:
            return 0, 0
        before, after = self.compute_pads(size)
        return before, after if self.padding == "same" else min(after, self.padding)


@stored_as("Pad", "top bottom left right")
@dataclass(frozen=True)
class Pad(Op):
    """Spatial zero padding."""

    top: int
    bottom: int
    left: int
    right: int

    def infer_shape(self, *inputs: Shape) -> Shape:
        channels, height, width = inputs[0]
        return channels, height + self.top + self.bottom, width + self.left + self.right


@stored_as("Resize", "height_factor width_factor mode coordinates")
@dataclass(frozen=True)
class Resize(Op):
    """Spatial resize. `coordinates` is ONNX's transformation mode. Nearest mode floors asymmetric coordinates."""

    height_factor: float
    width_factor: float
    mode: Literal["nearest", "bilinear"] = "nearest"
    coordinates: Literal["asymmetric", "half_pixel", "align_corners"] = "asymmetric"

    def infer_shape(self, *inputs: Shape) -> Shape:
        channels, height, width = inputs[0]
        return channels, round(height * self.height_factor), round(width * self.width_factor)


@stored_as("Concat")
@dataclass(frozen=True)
class Concat(Op):
    """Concatenation along channels."""

    def infer_shape(self, *inputs: Shape) -> Shape:
        return sum(shape[0] for shape in inputs), *inputs[0][1:]


@stored_as("Slice", "start stop")
@dataclass(frozen=True)
class Slice(Op):
    """Channels `start` to `stop`, exclusive. A split is several slices."""

    start: int
    stop: int

    def infer_shape(self, *inputs: Shape) -> Shape:
        return self.stop - self.start, *inputs[0][1:]


@stored_as("Shuffle", "groups")
@dataclass(frozen=True)
class Shuffle(Op):
    """ShuffleNet's channel shuffle: output channel `i * groups + g` is channel `i` of input group `g`."""

    groups: int


@stored_as("Softmax")
@dataclass(frozen=True)
class Softmax(Op):
    """Over channels."""


@stored_as("LeakyRelu", "slope")
@dataclass(frozen=True)
class LeakyRelu(Op):
    slope: float


@stored_as("Clip", "low high")
@dataclass(frozen=True)
class Clip(Op):
    """A clamp to limits other than those of ReLU and ReLU6. None is unbounded."""

    low: float | None
    high: float | None

    @property
    def limits(self) -> Clamp:
        return -math.inf if self.low is None else self.low, math.inf if self.high is None else self.high


@stored_as("BatchNorm", "epsilon")
@dataclass(frozen=True)
class BatchNorm(Op):
    """Weights: `weight`, `bias`, `running_mean` and `running_var`."""

    epsilon: float = 1e-5


@stored_as("Activation", "kind")
@dataclass(frozen=True)
class Activation(Op):
    kind: ActivationKind


@stored_as("Dropout", "rate")
@dataclass(frozen=True)
class Dropout(Op):
    rate: float


@stored_as("Add", "clamp")
@dataclass(frozen=True)
class Add(Clamped):
    """Either input may be a 1x1 feature map, which is broadcast."""

    def infer_shape(self, *inputs: Shape) -> Shape:
        return max(inputs)


@stored_as("Mul")
@dataclass(frozen=True)
class Mul(Op):
    """Features times a gate, in either order. A 1x1 gate is broadcast."""

    def infer_shape(self, *inputs: Shape) -> Shape:
        return max(inputs)


@stored_as("Offset", "clamp amount")
@dataclass(frozen=True)
class Offset(Clamped):
    """Adds one constant to every element."""

    amount: float


@stored_as("GlobalPool")
@dataclass(frozen=True)
class GlobalPool(Op):
    """Global average pooling to a 1x1 feature map."""

    def infer_shape(self, *inputs: Shape) -> Shape:
        return inputs[0][0], 1, 1


@stored_as("Flatten")
@dataclass(frozen=True)
class Flatten(Op):
    """Flattens in channels-first order. Used only before an output, since dense layers are convolutions."""

    def infer_shape(self, *inputs: Shape) -> Shape:
        return (math.prod(inputs[0]),)


@stored_as("PerAnchor", "values")
@dataclass(frozen=True)
class PerAnchor(Op):
    """Reshapes a detector's feature maps to (values, anchors), ordered by map, row, column and anchor.
    Always a graph output, which both formats export as one row per anchor."""

    values: int

    def infer_shape(self, *inputs: Shape) -> Shape:
        return self.values, sum(map(math.prod, inputs)) // self.values


DataMovementOp = MaxPool | Pad | Resize | Concat | Slice | Shuffle | Flatten | PerAnchor
"""Ops that only select or rearrange values, so their int8 inputs and output share quantization parameters."""

OPS: dict[str, type[Op]] = {
    SCHEMAS_BY_TYPE[op].tag: op
    for op in (
        *(Input, Conv, Depthwise, BatchNorm, Activation, LeakyRelu, Clip, Dropout, Add, Mul, Offset, Softmax),
        *(GlobalPool, MaxPool, AveragePool, Pad, Resize, Concat, Slice, Shuffle, Flatten, PerAnchor),
    )
}
