"""Handlers for ONNX ops. Parameters are named after the operators' inputs and attributes."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import helper

from mobilefit.importers import math_ops, qdq_ops, shape_ops, window_ops
from mobilefit.importers.conversion import Handlers
from mobilefit.importers.import_graph import Tensor, Value, check_element_count, require
from mobilefit.importers.shape_ops import to_ints
from mobilefit.networks.graph import Array

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
}


def _parse_window(
    x: Tensor, auto_pad: str = "NOTSET", pads: Any = (0,) * 4, strides: Any = 1, dilations: Any = 1, ceil_mode: int = 0
) -> window_ops.WindowParams:
    require(x.ndim == 4, "other than two spatial axes")
    padding = {"NOTSET": np.reshape(pads, (2, 2)).T, "VALID": 0}.get(auto_pad, auto_pad.lower())
    return window_ops.WindowParams("NCHW", strides, dilations, padding, bool(ceil_mode) and auto_pad == "NOTSET")


def _convert_conv(x: Tensor, weight: Array, bias: Any = None, *, group: int = 1, **attrs: Any) -> Value:
    attrs.pop("kernel_shape", None)  # Implied by the weight's shape.
    return window_ops.apply_conv(x, weight, bias, _parse_window(x, **attrs), group)


def _convert_max_pool(x: Tensor, *, kernel_shape: Any, storage_order: int = 0, **attrs: Any) -> Value:
    return window_ops.apply_max_pool(x, kernel_shape, _parse_window(x, **attrs))


def _convert_average_pool(x: Tensor, *, kernel_shape: Any, count_include_pad: int = 0, **attrs: Any) -> Value:
    return window_ops.apply_average_pool(x, kernel_shape, _parse_window(x, **attrs), bool(count_include_pad))


def _convert_reduce_mean(x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
    if axes is None or not np.size(axes):
        return x if noop_with_empty_axes else window_ops.reduce_mean(x, range(x.ndim), bool(keepdims))
    return window_ops.reduce_mean(x, axes, bool(keepdims))


def _convert_gemm(a: Tensor, b: Array, c: Any = None, *, alpha: float = 1, beta: float = 1, **flags: int) -> Value:
    require(isinstance(a, Tensor) and not isinstance(b, Tensor), "a non-constant second input or a constant first one")
    x: Any = shape_ops.transpose(a, [1, 0]) if flags.get("transA") else a
    product = math_ops.multiply(window_ops.apply_dense(x, b if flags.get("transB") else b.T), alpha)
    return product if c is None else math_ops.add(product, math_ops.multiply(c, beta))


def _convert_batch_norm(x: Tensor, *weights: Array, epsilon: float = 1e-5, momentum: float = 0, **flags: int) -> Value:
    require(not flags.get("training_mode") and flags.get("spatial", 1), "training mode")
    weight, bias, mean, variance = weights
    return math_ops.apply_batch_norm(x, weight, bias, mean, variance, epsilon)


def _convert_dropout(x: Value, ratio: Any = None, training_mode: Any = False, *, seed: int = 0) -> Value:
    require(not np.any(training_mode), "training mode")
    return x


def _convert_cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return _cast_to(x, helper.tensor_dtype_to_np_dtype(to))


def _cast_to(x: Value, dtype: np.dtype[Any]) -> Value:
    """Cast a constant `x` to `dtype`. Activations stay float32, whatever the source model's precision."""
    is_integer_constant = dtype.kind in "iub" and not isinstance(x, Tensor)
    require(np.issubdtype(dtype, np.floating) or is_integer_constant, f"the type {dtype}")
    return x if isinstance(x, Tensor) else x.astype(dtype)


def _convert_constant(**attrs: Any) -> Array:
    ((attribute_name, value),) = attrs.items()
    return np.asarray(value, np.float32 if attribute_name.startswith("value_float") else None)


def _convert_reshape(x: Value, shape: Any, *, allowzero: int = 0) -> Value:
    sizes = [size if size or allowzero else x.shape[axis] for axis, size in enumerate(to_ints(shape))]
    return shape_ops.reshape(x, sizes)


def _convert_slice(x: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Value:
    count = np.size(starts)
    axes, steps = range(count) if axes is None else axes, [1] * count if steps is None else steps
    for axis, start, stop, step in zip(*map(to_ints, (axes, starts, ends, steps)), strict=True):
        x = shape_ops.slice_axis(x, axis, start, stop, step)
    return x


def _convert_split(x: Value, split: Any = None, *, num_outputs: int, axis: int = 0) -> list[Value]:
    return shape_ops.chunk(x, axis, num_outputs) if split is None else shape_ops.split(x, axis, split)


def _convert_pad(x: Tensor, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant") -> Value:
    require(mode == "constant", f"the mode {mode}")
    padding = np.zeros((x.ndim, 2), np.int64)
    padding[slice(None) if axes is None else to_ints(axes)] = np.asarray(pads).reshape(2, -1).T
    return shape_ops.pad(x, padding, 0 if value is None else value)


def _convert_resize(x: Tensor, roi: Any = None, scales: Any = None, sizes: Any = None, **attrs: Any) -> Value:
    mode, transform = attrs.get("mode", "nearest"), attrs.get("coordinate_transformation_mode", "half_pixel")
    require(mode in ("nearest", "linear") and not attrs.get("antialias"), "cubic or antialiased sampling")
    require(attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch", "a preserved aspect ratio")
    axes, factors, shape = attrs.get("axes", slice(None)), np.ones(x.ndim), np.array(x.shape)
    if sizes is None or not np.size(sizes):
        factors[axes] = np.asarray(scales)
        shape = np.floor(shape * factors)
    else:
        shape[axes] = np.asarray(sizes)
        factors = shape / x.shape
    transforms: dict[str, shape_ops.CoordinateTransform] = {
        "asymmetric": lambda position, axis, *_: position / factors[axis],
        "half_pixel": lambda position, axis, *_: (position + 0.5) / factors[axis] - 0.5,
        "pytorch_half_pixel": lambda position, axis, _, size: ((position + 0.5) / factors[axis] - 0.5) * (size > 1),
        "tf_half_pixel_for_nn": lambda position, axis, *_: (position + 0.5) / factors[axis],
        "align_corners": lambda position, axis, size, _: position * (size - 1) / max(size * factors[axis] - 1, 1),
    }
    require(transform in transforms, f"{transform} coordinates")
    rounding = _ROUNDINGS[attrs.get("nearest_mode", "round_prefer_floor")] if mode == "nearest" else None
    return shape_ops.resize(x, shape, transforms[transform], rounding)


def _convert_upsample(x: Tensor, scales: Any, *, mode: str = "nearest") -> Value:
    return _convert_resize(x, (), scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


def _convert_swish(x: Tensor, *, alpha: float = 1.0) -> Value:
    return math_ops.multiply(x, math_ops.apply_activation(math_ops.apply_affine(x, alpha, 0), "sigmoid"))


def _convert_qdq(convert: Callable[..., Value], x: Any, scale: Any, zero_point: Any = None, **attrs: int) -> Value:
    require(not attrs.get("block_size"), "blockwise scales")
    if zero_point is None:
        output_dtype = attrs.get("output_dtype") if convert is qdq_ops.quantize else None
        zero_point = np.zeros((), helper.tensor_dtype_to_np_dtype(output_dtype) if output_dtype else np.uint8)
    return convert(x, np.asarray(scale), np.asarray(zero_point), attrs.get("axis", 1))


def _fold_constants(function: Callable[..., Any], /, *inputs: Any) -> Array:
    """Apply `function` to `inputs`, which must be constants."""
    arrays = list(map(np.asarray, inputs))
    check_element_count(np.broadcast_shapes(*(array.shape for array in arrays)))
    return np.asarray(function(*arrays))


HANDLERS: Handlers = {
    "Conv": _convert_conv,
    "Gemm": _convert_gemm,
    "MatMul": _convert_gemm,
    "BatchNormalization": _convert_batch_norm,
    "MaxPool": _convert_max_pool,
    "AveragePool": _convert_average_pool,
    "GlobalAveragePool": lambda x: window_ops.reduce_mean(x, range(2, x.ndim), keep_dims=True),
    "GlobalMaxPool": lambda x: _convert_max_pool(x, kernel_shape=x.shape[2:]),
    "ReduceMean": _convert_reduce_mean,
    "Relu": lambda x: math_ops.clip(x, 0),
    "Clip": lambda x, min=None, max=None: math_ops.clip(x, min, max),
    "LeakyRelu": lambda x, alpha=0.01: math_ops.apply_leaky_relu(x, alpha),
    "PRelu": math_ops.apply_leaky_relu,
    "Sigmoid": partial(math_ops.apply_activation, kind="sigmoid"),
    "Tanh": partial(math_ops.apply_activation, kind="tanh"),
    "HardSwish": partial(math_ops.apply_activation, kind="hard_swish"),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: math_ops.apply_hard_sigmoid(x, alpha, beta),
    "Swish": _convert_swish,
    "Softmax": lambda x, axis=-1: shape_ops.apply_softmax(x, axis),
    "Add": math_ops.add,
    "Sub": math_ops.subtract,
    "Mul": math_ops.multiply,
    "Div": math_ops.divide,
    "Neg": lambda x: math_ops.multiply(x, -1),
    "Sum": lambda *values: reduce(math_ops.add, values),
    "Max": lambda *values: reduce(math_ops.take_maximum, values),
    "Min": lambda *values: reduce(math_ops.take_minimum, values),
    "Concat": lambda *parts, axis: shape_ops.concatenate(parts, axis),
    "Split": _convert_split,
    "Slice": _convert_slice,
    "Pad": _convert_pad,
    "Resize": _convert_resize,
    "Upsample": _convert_upsample,
    "Reshape": _convert_reshape,
    "Flatten": lambda x, axis=1: shape_ops.reshape(x, [math.prod(x.shape[:axis]), -1]),
    "Transpose": lambda x, perm=None: shape_ops.transpose(x, range(x.ndim)[::-1] if perm is None else perm),
    "Squeeze": shape_ops.squeeze,
    "Unsqueeze": shape_ops.unsqueeze,
    "Expand": shape_ops.expand,
    "Identity": lambda x: x,
    "Dropout": _convert_dropout,
    "Cast": _convert_cast,
    "CastLike": lambda x, like, **_: _cast_to(x, np.dtype(np.float32) if isinstance(like, Tensor) else like.dtype),
    "QuantizeLinear": partial(_convert_qdq, qdq_ops.quantize),
    "DequantizeLinear": partial(_convert_qdq, qdq_ops.dequantize),
    # Shape arithmetic, folded at import.
    "Constant": _convert_constant,
    "ConstantOfShape": lambda shape, value=0.0: shape_ops.expand(np.reshape(value, ()), shape),
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Size": lambda x: np.array(math.prod(x.shape), np.int64),
    "Gather": shape_ops.gather,
    "Mod": lambda a, b, fmod=0: _fold_constants(np.fmod if fmod else np.mod, a, b),
    "Floor": partial(_fold_constants, np.floor),
    "Ceil": partial(_fold_constants, np.ceil),
    "Sqrt": partial(_fold_constants, np.sqrt),
    "Reciprocal": partial(_fold_constants, np.reciprocal),
    "Equal": partial(_fold_constants, np.equal),
    "Where": partial(_fold_constants, np.where),
}
# (op, the opset that changed it, its earlier handler)
LEGACY_HANDLERS: list[tuple[str, int, Callable[..., Value]]] = [
    ("Softmax", 13, lambda x, axis=1: shape_ops.apply_softmax(x, range(x.ndim)[axis:])),  # Flattened from `axis` on.
    ("Resize", 11, _convert_upsample),  # Had one coordinate mode.
]
