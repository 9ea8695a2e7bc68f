"""Faster int8 layers with few channels, by reshaping adjacent pixels into one. The reshape is nearly free.

XNNPACK reads each kernel tap's channels eight at a time, and the stem has three. With the columns packed in pairs,
a 3x3 kernel at stride 2 has six taps instead of nine.
"""

import numpy as np

from mobilefit.networks.graph import Array, Graph, Node
from mobilefit.networks.ops import Conv

_CHANNELS_PER_LOAD = 8
# XNNPACK's depthwise kernel costs 22 instructions per pixel, which is 2% of a gate with this many channels.
_MAX_FOLDED_CHANNELS = 256


def can_pair_columns(graph: Graph, node: Node) -> bool:
    channels, _, width = graph.shapes[node.inputs[0]]
    op = node.op
    is_strided_conv = isinstance(op, Conv) and op.stride == 2 and op.kernel > 1 and op.groups == op.dilation == 1
    return node.is_quantized and is_strided_conv and width % 2 == 0 and 2 * channels <= _CHANNELS_PER_LOAD


def pair_columns(weight: Array, pads: tuple[int, int], width: int, output_width: int) -> tuple[Array, tuple[int, int]]:
    """Convert a channels-last `weight` and its column `pads` to stride 1 over column pairs. Widths are in pixels."""
    filters, rows, columns, channels = weight.shape
    left_pad, offset = -(-pads[0] // 2), pads[0] % 2
    taps = -(-(offset + columns) // 2)
    padded = np.zeros((filters, rows, 2 * taps, channels), weight.dtype)
    padded[:, :, offset : offset + columns] = weight
    right_pad = output_width - 1 + taps - left_pad - width // 2
    return padded.reshape(filters, rows, taps, 2 * channels), (left_pad, right_pad)


def get_fold_factor(width: int, channels: int) -> int:
    """The divisor of `width` by which an int8 1x1 depthwise convolution on an Arm CPU folds pixels into `channels`."""
    factors = range(3, _MAX_FOLDED_CHANNELS // channels + 1)
    return max((factor for factor in factors if width % factor == 0), default=1)
