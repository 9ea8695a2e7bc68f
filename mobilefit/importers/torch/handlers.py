"""Handlers for ATen ops, keyed by name without the overload. Parameters follow the ops' schemas."""

import math
import operator
from functools import partial
from typing import Any

import numpy as np

from mobilefit.importers import math_ops, shape_ops, window_ops
from mobilefit.importers.conversion import Handlers
from mobilefit.importers.import_graph import Tensor, Value, require
from mobilefit.importers.shape_ops import to_ints
from mobilefit.networks import ops
from mobilefit.networks.graph import Array

FLOAT_TYPES = {6: "float16", 7: "float32", 8: "float64", 13: "bfloat16"}
"""Keyed by the ScalarType value in an exported program."""
_TRAINING_MODE_ERROR = "training mode; call eval() before exporting"


def _parse_window(stride: Any, padding: Any, dilation: Any = 1, ceil_mode: bool = False) -> window_ops.WindowParams:
    named_pads = {"same": "same_upper", "valid": 0}
    pads = named_pads[padding] if isinstance(padding, str) else np.reshape(padding, (-1, 1))
    return window_ops.WindowParams("NCHW", stride, dilation, pads, ceil_mode)


def _convert_conv2d(
    x: Tensor, weight: Array, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Value:
    return window_ops.apply_conv(x, weight, bias, _parse_window(stride, padding, dilation), groups)


def _convert_convolution(x: Tensor, weight: Array, bias: Any, *arguments: Any) -> Value:
    stride, padding, dilation, transposed, _, groups = arguments
    require(not transposed, "a transposed kernel")
    return _convert_conv2d(x, weight, bias, stride, padding, dilation, groups)


def _convert_batch_norm(x: Tensor, weight: Any, bias: Any, mean: Array, variance: Array, *arguments: Any) -> Value:
    training, _, epsilon, *_ = arguments
    require(not training, _TRAINING_MODE_ERROR)
    return math_ops.apply_batch_norm(x, weight, bias, mean, variance, epsilon)


def _convert_eval_norm(x: Tensor, weight: Any, bias: Any, mean: Array, var: Array, _: float, eps: float) -> Value:
    return math_ops.apply_batch_norm(x, weight, bias, mean, var, eps)


def _convert_max_pool(
    x: Tensor, kernel_size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> Value:
    return window_ops.apply_max_pool(x, kernel_size, _parse_window(stride or kernel_size, padding, dilation, ceil_mode))


def _convert_average_pool(
    x: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    require(divisor_override is None, "divisor_override")
    window = _parse_window(stride or kernel_size, padding, 1, ceil_mode)
    return window_ops.apply_average_pool(x, kernel_size, window, count_include_pad and bool(np.any(padding)))


def _convert_adaptive_pool(pool: Any, x: Tensor, output_size: Any) -> Any:
    kernel, remainder = np.divmod(x.shape[2:], to_ints(output_size))
    require(not remainder.any(), "an output size that does not divide the input size")
    return x if (kernel == 1).all() and x.shape[2:] != (1, 1) else pool(x, kernel.tolist())


def _convert_dropout(x: Tensor, p: float, train: bool) -> Value:
    require(not train, _TRAINING_MODE_ERROR)
    return x.apply_op(ops.Dropout(p)) if 0 < p < 1 else x


def _convert_flatten(x: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    start, end = shape_ops.normalize_axes([start_dim, end_dim], x.ndim)
    return shape_ops.reshape(x, [*x.shape[:start], math.prod(x.shape[start : end + 1]), *x.shape[end + 1 :]])


def _convert_transpose(x: Value, dim0: int = 0, dim1: int = 1) -> Value:
    order = list(range(x.ndim))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return shape_ops.transpose(x, order)


def _convert_channel_shuffle(x: Tensor, groups: int) -> Value:
    x.require_channels(1)
    return x.apply_op(ops.Shuffle(groups))


def _convert_pad(x: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Value:
    require(mode == "constant", f"the mode {mode}")
    return shape_ops.pad(x, np.reshape([*to_ints(pad), *[0] * (2 * x.ndim - len(pad))], (-1, 2))[::-1], value or 0)


def _convert_upsample(x: Tensor, output_size: Any, align_corners: bool | None, *scales: Any) -> Value:
    """Resize by nearest neighbor if `align_corners` is None. Explicit `scales` override the ratio of the sizes."""
    scale_factors = [scale for scale in np.ravel(np.array(scales, object)) if scale]
    size = np.array(to_ints(output_size or np.multiply(x.shape[2:], scale_factors)))
    factors = [1, 1, *(scale_factors or size / x.shape[2:])]
    offset = 0 if align_corners is None else 0.5

    def transform_coordinates(position: Array, axis: int, *_: int) -> Array:
        return np.asarray((position + offset) / factors[axis] - offset)

    transform = shape_ops.COORDINATE_TRANSFORMS["align_corners"] if align_corners else transform_coordinates
    return shape_ops.resize(x, [*x.shape[:2], *size], transform, np.floor if align_corners is None else None)


def _convert_to(x: Value, dtype: Any = None, *_: Any, **__: Any) -> Value:
    require(not isinstance(dtype, int) or dtype in FLOAT_TYPES, "a type other than float")
    return x


def _convert_identity(x: Value, **_: Any) -> Value:
    return x


VIEW_HANDLERS: Handlers = {
    "view": shape_ops.reshape,
    "_unsafe_view": shape_ops.reshape,
    "reshape": shape_ops.reshape,
    "flatten": _convert_flatten,
    "permute": shape_ops.transpose,
    "transpose": _convert_transpose,
    "t": _convert_transpose,
    "squeeze": lambda x, dim=None: shape_ops.squeeze(x, dim),
    "unsqueeze": shape_ops.unsqueeze,
    "expand": lambda x, size: shape_ops.expand(x, np.abs(size)),
    "slice": lambda x, dim=0, start=None, end=None, step=1: shape_ops.slice_axis(x, dim, start, end, step),
    "narrow": lambda x, dim, start, length: shape_ops.slice_axis(x, dim, start, start + length or None),
    "chunk": lambda x, chunks, dim=0: shape_ops.chunk(x, dim, chunks),
    "split": lambda x, split_size, dim=0: shape_ops.split_by_size(x, dim, split_size),
    "split_with_sizes": lambda x, split_sizes, dim=0: shape_ops.split(x, dim, split_sizes),
    "dropout": _convert_dropout,
    "feature_dropout": lambda x, p, train: _convert_dropout(x, 0, train),
    "contiguous": _convert_identity,
    "alias": _convert_identity,
    "detach": _convert_identity,
    "to": _convert_to,
}
"""Ops whose output may alias their input."""

HANDLERS: Handlers = {
    **VIEW_HANDLERS,
    "conv2d": _convert_conv2d,
    "convolution": _convert_convolution,
    "linear": window_ops.apply_dense,
    "matmul": lambda x, other: window_ops.apply_dense(x, np.asarray(other).T),
    "mm": lambda x, other: window_ops.apply_dense(x, np.asarray(other).T),
    "addmm": lambda bias, x, other: math_ops.add(window_ops.apply_dense(x, np.asarray(other).T), bias),
    "batch_norm": _convert_batch_norm,
    "_native_batch_norm_legit_no_training": _convert_eval_norm,
    "max_pool2d": _convert_max_pool,
    "max_pool2d_with_indices": _convert_max_pool,
    "avg_pool2d": _convert_average_pool,
    "adaptive_avg_pool2d": partial(_convert_adaptive_pool, _convert_average_pool),
    "_adaptive_avg_pool2d": partial(_convert_adaptive_pool, _convert_average_pool),
    "adaptive_max_pool2d": partial(_convert_adaptive_pool, _convert_max_pool),
    "mean": lambda x, dim, keepdim=False: window_ops.reduce_mean(x, dim, keepdim),
    "relu": lambda x: math_ops.clip(x, 0),
    "relu6": lambda x: math_ops.clip(x, 0, 6),
    "hardtanh": lambda x, min_val=-1, max_val=1: math_ops.clip(x, min_val, max_val),
    "clamp": lambda x, min=None, max=None: math_ops.clip(x, min, max),
    "clamp_min": math_ops.take_maximum,
    "clamp_max": math_ops.take_minimum,
    "leaky_relu": lambda x, negative_slope=0.01: math_ops.apply_leaky_relu(x, negative_slope),
    "prelu": math_ops.apply_leaky_relu,
    "sigmoid": partial(math_ops.apply_activation, kind="sigmoid"),
    "tanh": partial(math_ops.apply_activation, kind="tanh"),
    "silu": partial(math_ops.apply_activation, kind="swish"),
    "hardswish": partial(math_ops.apply_activation, kind="hard_swish"),
    "hardsigmoid": partial(math_ops.apply_activation, kind="hard_sigmoid"),
    "softmax": lambda x, dim, dtype=None: shape_ops.apply_softmax(x, dim),
    "_softmax": lambda x, dim, half_to_float: shape_ops.apply_softmax(x, dim),
    "add": lambda x, other, alpha=1: math_ops.add(x, math_ops.multiply(other, alpha)),
    "sub": lambda x, other, alpha=1: math_ops.subtract(x, math_ops.multiply(other, alpha)),
    "rsub": lambda x, other: math_ops.subtract(other, x),
    "mul": math_ops.multiply,
    "div": lambda x, other: math_ops.multiply(x, 1 / np.asarray(other, np.float64)),
    "neg": lambda x: math_ops.multiply(x, -1),
    "cat": lambda tensors, dim=0: shape_ops.concatenate(tensors, dim),
    "concat": lambda tensors, dim=0: shape_ops.concatenate(tensors, dim),
    "channel_shuffle": _convert_channel_shuffle,
    "pad": _convert_pad,
    "constant_pad_nd": lambda x, pad, value=0: _convert_pad(x, pad, "constant", value),
    "upsample_nearest2d": lambda x, output_size, *scales: _convert_upsample(x, output_size, None, *scales),
    "upsample_bilinear2d": _convert_upsample,
    "clone": _convert_identity,
    "lift_fresh_copy": _convert_identity,
    "_to_copy": _convert_to,
    "sym_size": lambda x, dim: x.shape[dim],
    "operator.add": lambda a, b: int(a) + int(b),
    "operator.sub": lambda a, b: int(a) - int(b),
    "operator.mul": lambda a, b: int(np.int64(a) * np.int64(b)),
    "operator.floordiv": operator.floordiv,
}
