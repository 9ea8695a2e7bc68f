"""Handlers for TFLite ops. Parameters are named after the operators' option fields, in snake case."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from mobilefit.importers import math_ops, shape_ops, window_ops
from mobilefit.importers.conversion import Handlers
from mobilefit.importers.import_graph import Tensor, Value, require
from mobilefit.importers.shape_ops import to_ints
from mobilefit.networks.graph import Array


def _parse_window(
    padding: int, stride_h: int, stride_w: int, dilation_h_factor: int = 1, dilation_w_factor: int = 1, **_: Any
) -> window_ops.WindowParams:
    pads = "same_upper" if padding == schema.Padding.SAME else 0
    return window_ops.WindowParams("NHWC", (stride_h, stride_w), (dilation_h_factor, dilation_w_factor), pads)


def _convert_conv(x: Tensor, weight: Array, bias: Any = None, **options: Any) -> Value:
    weight = np.asarray(weight).transpose(0, 3, 1, 2)
    return window_ops.apply_conv(x, weight, bias, _parse_window(**options), x.shape[-1] // weight.shape[1])


def _convert_depthwise(x: Tensor, weight: Array, bias: Any = None, **options: Any) -> Value:
    weight = np.asarray(weight).transpose(3, 0, 1, 2)
    return window_ops.apply_conv(x, weight, bias, _parse_window(**options), x.shape[-1])


def _convert_dense(x: Any, weight: Array, bias: Any = None, *, keep_num_dims: bool = False, **options: Any) -> Value:
    require(not options.get("weights_format"), "shuffled weights")
    rows: Any = x if keep_num_dims else shape_ops.reshape(x, [-1, weight.shape[1]])
    return window_ops.apply_dense(rows, weight, bias)


def _convert_pool(pool: Callable[..., Tensor], x: Tensor, **options: Any) -> Value:
    return pool(x, (options["filter_height"], options["filter_width"]), _parse_window(**options))


def _convert_sum(x: Tensor, axes: Any, *, keep_dims: bool = False) -> Value:
    return math_ops.multiply(window_ops.reduce_mean(x, axes, keep_dims), x.sizes["H"] * x.sizes["W"])


def _convert_dequantize(x: Value, scale: float = 1.0, zero_point: int = 0) -> Value:
    """Dequantize float16 weights or a uint8 model input."""
    if isinstance(x, Tensor):
        return math_ops.apply_affine(x, scale, -scale * zero_point)
    require(x.dtype == np.float16, "quantized weights")
    return x.astype(np.float32)


def _convert_slice(x: Value, begin: Any, size: Any) -> Value:
    for axis, (start, count) in enumerate(zip(to_ints(begin), to_ints(size), strict=True)):
        x = shape_ops.slice_axis(x, axis, start, None if count < 0 else start + count)
    return x


def _convert_strided_slice(x: Value, begin: Any, end: Any, strides: Any, **masks: int) -> Value:
    require(not any(masks.get(key) for key in ("ellipsis_mask", "new_axis_mask", "offset")), "new axes or an ellipsis")
    shrink_axes = []
    for axis, (start, stop, step) in enumerate(zip(to_ints(begin), to_ints(end), to_ints(strides), strict=True)):
        omit_start, omit_stop = (masks.get(key, 0) >> axis & 1 for key in ("begin_mask", "end_mask"))
        if masks.get("shrink_axis_mask", 0) >> axis & 1:
            shrink_axes.append(axis)
            x = shape_ops.slice_axis(x, axis, start, start + 1 or None)
        else:
            x = shape_ops.slice_axis(x, axis, None if omit_start else start, None if omit_stop else stop, step)
    return shape_ops.squeeze(x, shrink_axes)


def _convert_split_v(x: Value, sizes: Any, axis: Any, *, num_splits: int = 0) -> list[Value]:
    (axis,), sizes = to_ints(axis), to_ints(sizes)
    return shape_ops.split(x, axis, [size if size >= 0 else x.shape[axis] - sum(sizes) - 1 for size in sizes])


def _convert_resize(x: Tensor, size: Any, *, nearest: bool, align_corners: bool = False, **options: Any) -> Value:
    half_pixel = options.get("half_pixel_centers", False)
    mode: Any = "align_corners" if align_corners else "half_pixel" if half_pixel else "asymmetric"
    transform = shape_ops.COORDINATE_TRANSFORMS[mode]
    rounding = (lambda position: np.floor(position + 0.5)) if align_corners or half_pixel else np.floor
    return shape_ops.resize(x, [x.shape[0], *to_ints(size), x.shape[3]], transform, rounding if nearest else None)


def _convert_cast(x: Value, **types: int) -> Value:
    is_float = types.get("out_data_type", 0) == schema.TensorType.FLOAT32
    require(isinstance(x, Tensor) and is_float, "a type other than float")
    return x


HANDLERS: Handlers = {
    "CONV_2D": _convert_conv,
    "DEPTHWISE_CONV_2D": _convert_depthwise,
    "FULLY_CONNECTED": _convert_dense,
    "MAX_POOL_2D": partial(_convert_pool, window_ops.apply_max_pool),
    "AVERAGE_POOL_2D": partial(_convert_pool, window_ops.apply_average_pool),
    "MEAN": lambda x, axes, keep_dims=False: window_ops.reduce_mean(x, axes, keep_dims),
    "SUM": _convert_sum,
    "RELU": lambda x: math_ops.clip(x, 0),
    "RELU6": lambda x: math_ops.clip(x, 0, 6),
    "RELU_0_TO_1": lambda x: math_ops.clip(x, 0, 1),
    "RELU_N1_TO_1": lambda x: math_ops.clip(x, -1, 1),
    "LEAKY_RELU": lambda x, alpha: math_ops.apply_leaky_relu(x, alpha),
    "PRELU": math_ops.apply_leaky_relu,
    "LOGISTIC": partial(math_ops.apply_activation, kind="sigmoid"),
    "TANH": partial(math_ops.apply_activation, kind="tanh"),
    "HARD_SWISH": partial(math_ops.apply_activation, kind="hard_swish"),
    "SOFTMAX": lambda x, beta: shape_ops.apply_softmax(math_ops.apply_affine(x, beta, 0), -1),
    "ADD": lambda a, b, **_: math_ops.add(a, b),
    "ADD_N": lambda *values: reduce(math_ops.add, values),
    "SUB": lambda a, b, **_: math_ops.subtract(a, b),
    "MUL": math_ops.multiply,
    "DIV": math_ops.divide,
    "NEG": lambda x: math_ops.multiply(x, -1),
    "MAXIMUM": math_ops.take_maximum,
    "MINIMUM": math_ops.take_minimum,
    "CONCATENATION": lambda *parts, axis: shape_ops.concatenate(parts, axis),
    "SPLIT": lambda axis, x, num_splits: shape_ops.chunk(x, to_ints(axis)[0], num_splits),
    "SPLIT_V": _convert_split_v,
    "SLICE": _convert_slice,
    "STRIDED_SLICE": _convert_strided_slice,
    "PAD": shape_ops.pad,
    "PADV2": shape_ops.pad,
    "RESIZE_BILINEAR": partial(_convert_resize, nearest=False),
    "RESIZE_NEAREST_NEIGHBOR": partial(_convert_resize, nearest=True),
    "RESHAPE": lambda x, shape=None, new_shape=None: shape_ops.reshape(x, new_shape if shape is None else shape),
    "TRANSPOSE": shape_ops.transpose,
    "SQUEEZE": lambda x, squeeze_dims=None: shape_ops.squeeze(x, squeeze_dims if np.size(squeeze_dims) else None),
    "EXPAND_DIMS": shape_ops.unsqueeze,
    "DEQUANTIZE": _convert_dequantize,
    "CAST": _convert_cast,
    "SHAPE": lambda x, **_: np.array(x.shape, np.int32),
    "PACK": lambda *parts, axis, values_count: shape_ops.concatenate(
        [shape_ops.unsqueeze(part, axis) for part in parts], axis
    ),
}
