"""QuantizeLinear and DequantizeLinear: records a QDQ model's scales while the graph is built in float."""

from typing import Any

import numpy as np

from mobilefit.importers.import_graph import Tensor, Value, require
from mobilefit.importers.math_ops import apply_activation, apply_affine
from mobilefit.networks import ops
from mobilefit.networks.graph import Array, QuantizationParams
from mobilefit.networks.network import PerChannelParams


class _DequantizedArray(np.ndarray[Any, Any]):
    """A float array that keeps its quantization `scale` through transposes and reshapes."""

    scale: Array | None

    def __array_finalize__(self, source: Any) -> None:
        self.scale = get_weight_scale(source)


def get_weight_scale(constant: Any) -> Array | None:
    return constant.scale if isinstance(constant, _DequantizedArray) else None


def quantize(x: Value, scale: Array, zero_point: Array, axis: int) -> Value:
    """Quantize a constant `x`, or record `scale` and `zero_point` (per tensor or along `axis`) for an activation."""
    require(zero_point.dtype in (np.int8, np.uint8), f"{zero_point.dtype} values")
    integer_range = np.iinfo(zero_point.dtype)
    if not isinstance(x, Tensor):
        scaled = np.rint(x / _reshape_for_axis(scale, axis, x.ndim))
        quantized_values = scaled + _reshape_for_axis(zero_point, axis, x.ndim)
        return np.asarray(quantized_values.clip(integer_range.min, integer_range.max), zero_point.dtype)
    params = _build_params(x, scale, zero_point.astype(np.int64) - integer_range.min - 128, axis)
    # Quantizers remove a ReLU or ReLU6 that the quantization range makes redundant.
    if params.min_value == 0 and x.name not in x.graph.non_negative and not isinstance(x.op, ops.Input):
        x = apply_activation(x, "relu6" if abs(params.max_value - 6) < params.scale / 2 else "relu")
    if params not in x.graph.quantization[x.name]:
        x.graph.quantization[x.name].append(params)
    return x


def dequantize(x: Any, scale: Array, zero_point: Array, axis: int) -> Value:
    """Dequantize a constant or model input `x` by `scale` and `zero_point` along `axis`. Activations pass through."""
    if not isinstance(x, Tensor):
        require(x.dtype in (np.int8, np.uint8, np.int32), f"{x.dtype} values")
        centered = x.astype(np.int64) - _reshape_for_axis(zero_point, axis, x.ndim)
        values = np.asarray(centered * _reshape_for_axis(scale, axis, x.ndim), np.float32).view(_DequantizedArray)
        values.scale = scale.astype(np.float32).reshape(-1)
        return values
    if not (applied_params := x.graph.quantization.get(x.name)):
        require(isinstance(x.op, ops.Input) and scale.size == 1, "no preceding QuantizeLinear")
        return apply_affine(x, scale.item(), -scale.item() * zero_point.item())
    applied_scales = ([channel.scale for channel in getattr(params, "channels", [params])] for params in applied_params)
    require(scale.reshape(-1).tolist() in applied_scales, "a scale that differs from its QuantizeLinear's")
    return x


def _build_params(x: Tensor, scale: Array, zero_point: Array, axis: int) -> QuantizationParams:
    require(((scale > 0) & np.isfinite(scale)).all(), "a scale that is not positive")
    if scale.size == 1:
        return QuantizationParams(scale.item(), zero_point.item())
    x.require_channels(axis)
    require(scale.shape == (x.sizes["C"],), "a scale count that differs from the channel count")
    zero_points = np.broadcast_to(zero_point, scale.shape).tolist()
    return PerChannelParams.from_channels(list(map(QuantizationParams, scale.tolist(), zero_points, strict=True)))


def _reshape_for_axis(values: Array, axis: int, rank: int) -> Array:
    if values.size == 1:
        return values.reshape(())
    require(values.ndim == 1, "blockwise scales")
    return values.reshape(-1, *[1] * (rank - 1 - range(rank)[axis]))
