"""Format-independent elementwise ops. Each inspects its input's producer to fuse decomposed activations."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mobilefit.importers.import_graph import Tensor, Value, check_element_count, require, to_nchw_order
from mobilefit.networks import ops
from mobilefit.networks.graph import Array

_TOLERANCE = 1e-5  # Some files store 1/6 with only six digits.
_SELF_GATED_ACTIVATIONS: dict[ops.Op, ops.ActivationKind] = {
    ops.Activation("sigmoid"): "swish",
    ops.Activation("hard_sigmoid"): "hard_swish",
}


@dataclass(frozen=True)
class Affine(ops.Op):
    """A per-channel `gain` and `shift`, stored as weights. `simplify_graph` removes all of them."""


def apply_affine(x: Tensor, gain: Any, shift: Any) -> Tensor:
    """Return `gain * x + shift` per channel, composed with the Affine that produces `x`, if any."""
    gain, shift = (np.broadcast_to(np.asarray(value, np.float64), x.sizes["C"]) for value in (gain, shift))
    if isinstance(x.op, Affine):
        inner = x.node.weights
        gain, shift = gain * inner["gain"], gain * inner["shift"] + shift
        return x.operand if _is_close(gain, 1) and _is_close(shift, 0) else apply_affine(x.operand, gain, shift)
    if (gain == 1).all() and not shift.any():
        return x
    if x.op == ops.Activation("relu6") and _is_close(6 * gain, 1) and not shift.any():
        return apply_hard_sigmoid(x.operand, 1 / 6, 0)
    return x.apply_op(Affine(), gain=gain, shift=shift)


def apply_activation(x: Tensor, kind: ops.ActivationKind) -> Tensor:
    return x.apply_op(ops.Activation(kind))


def apply_hard_sigmoid(x: Tensor, slope: float, offset: float) -> Tensor:
    """Return `clip(slope * x + offset, 0, 1)`. The graph's hard_sigmoid has a fixed slope of 1/6."""
    is_standard = _is_close(6 * slope, 1) and offset == 0.5
    return apply_activation(x if is_standard else apply_affine(x, 6 * slope, 6 * offset - 3), "hard_sigmoid")


def apply_leaky_relu(x: Tensor, slope: Any) -> Tensor:
    return x.apply_op(ops.LeakyRelu(_require_uniform(slope, "per-channel slopes")))


def clip(x: Any, low: Any = None, high: Any = None) -> Value:
    """Clip `x` to the scalars `low` and `high` (None for unbounded), as a named activation if one matches."""
    if not isinstance(x, Tensor):
        return np.asarray(np.clip(x, low, high))
    low = -math.inf if low is None else _require_uniform(low, "per-element bounds")
    high = math.inf if high is None else _require_uniform(high, "per-element bounds")
    require(low < high, "a lower bound that is not below the upper bound")
    # Older ONNX opsets encode an absent bound as the largest float32.
    low, high = (bound if abs(bound) < 3e38 else math.copysign(math.inf, bound) for bound in (low, high))
    if (inner_clamp := _get_clamp(x.op)) and max(low, inner_clamp[0]) < min(high, inner_clamp[1]):
        return clip(x.operand, max(low, inner_clamp[0]), min(high, inner_clamp[1]))
    if (low, high) == ops.NO_CLAMP:
        return x
    if (low, high) == (0, 1) and isinstance(x.op, Affine):
        return apply_hard_sigmoid(x, 1, 0)
    activations: dict[ops.Clamp, Any] = {clamp: kind for kind, clamp in ops.ACTIVATION_CLAMPS.items()}
    if (low, high) in activations:
        return x.apply_op(ops.Activation(activations[low, high]))
    return x.apply_op(ops.Clip(*(bound if math.isfinite(bound) else None for bound in (low, high))))


def add(a: Any, b: Any) -> Value:
    a, b = _order_tensor_first(a, b)
    if not isinstance(a, Tensor):
        return np.asarray(a + b)
    if not isinstance(b, Tensor):
        return apply_affine(_expand_rank(a, np.ndim(b)), 1, _get_channel_values(a, b))
    larger, other = _align_operands(a, b)
    return larger.apply_op(ops.Add(), other)


def multiply(a: Any, b: Any) -> Value:
    a, b = _order_tensor_first(a, b)
    if not isinstance(a, Tensor):
        return np.asarray(a * b)
    if not isinstance(b, Tensor):
        return apply_affine(_expand_rank(a, np.ndim(b)), _get_channel_values(a, b), 0)
    a, b = _align_operands(a, b)
    return _match_self_gating(a, b) or _match_self_gating(b, a) or a.apply_op(ops.Mul(), b)


def subtract(a: Any, b: Any) -> Value:
    return add(a, multiply(b, -1) if isinstance(b, Tensor) else np.negative(b))


def divide(a: Any, b: Any) -> Value:
    require(not isinstance(b, Tensor), "a non-constant divisor")
    if isinstance(a, Tensor):
        return multiply(a, 1 / np.asarray(b, np.float64))
    a, b = _order_tensor_first(a, b)
    return np.asarray(np.true_divide(a, b).astype(np.result_type(a, b)))


def take_maximum(a: Any, b: Any) -> Value:
    a, b = _order_tensor_first(a, b)
    return clip(_expand_rank(a, np.ndim(b)), low=b) if isinstance(a, Tensor) else np.asarray(np.maximum(a, b))


def take_minimum(a: Any, b: Any) -> Value:
    a, b = _order_tensor_first(a, b)
    return clip(_expand_rank(a, np.ndim(b)), high=b) if isinstance(a, Tensor) else np.asarray(np.minimum(a, b))


def apply_batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, epsilon: float) -> Tensor:
    x.require_channels(1)
    weight, bias = 1 if weight is None else weight, 0 if bias is None else bias
    arrays = {"weight": weight, "bias": bias, "running_mean": mean, "running_var": variance}
    weights = {role: np.broadcast_to(np.asarray(arrays[role], np.float32), x.sizes["C"]).copy() for role in arrays}
    return x.apply_op(ops.BatchNorm(float(epsilon)), **weights)


def _get_channel_values(x: Tensor, constant: Any) -> Array:
    """Reduce `constant`, which broadcasts against `x`, to one value per channel."""
    values = np.asarray(constant, np.float64)
    x = _expand_rank(x, values.ndim)
    require(np.broadcast_shapes(x.shape, values.shape) == x.shape, "a constant larger than its input")
    if values.size == 1:
        return values.reshape(1)
    broadcast = to_nchw_order(np.broadcast_to(values, x.shape)[None], x.axes).reshape(x.sizes["N"], x.sizes["C"], -1)
    require((broadcast == broadcast[:1, :, :1]).all(), "a constant that varies other than by channel")
    return broadcast[0, :, 0].copy()


def _align_operands(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return the larger operand first. The other must have the same shape, or one value per channel."""
    a, b = sorted((_expand_rank(a, b.ndim), _expand_rank(b, a.ndim)), key=lambda tensor: -math.prod(tensor.shape))
    pooled_axes = tuple(tuple(factor for factor in axis if factor.dim in "NC") for axis in a.axes)
    broadcasts = all(b_axis in (a_axis, ()) for b_axis, a_axis in zip(b.axes, a.axes, strict=True))
    require(broadcasts and b.axes in (a.axes, pooled_axes), "different input layouts, or a broadcast not by channel")
    return a, b


def _match_self_gating(x: Tensor, gate: Tensor) -> Tensor | None:
    """Match `x * gate` as swish or hard-swish, wherever the source model divides by 6."""
    is_relu6 = gate.op == ops.Activation("relu6")
    if not is_relu6 and gate.op not in _SELF_GATED_ACTIVATIONS:
        return None
    (root, gain, shift), (gate_root, gate_gain, gate_shift) = map(_decompose_affine, (x, gate.operand))
    ratio = gain / gate_gain
    if root != gate_root or not _is_close(ratio * (gate_shift - 3 * is_relu6) - shift, 0):
        return None
    activation_input = x if _is_close(ratio, 1) else apply_affine(gate.operand, 1, -3 * is_relu6)
    ratio = ratio * 6 if is_relu6 else ratio
    activation = apply_activation(activation_input, _SELF_GATED_ACTIVATIONS.get(gate.op, "hard_swish"))
    return apply_affine(activation, 1 if _is_close(ratio, 1) else ratio, 0)


def _decompose_affine(x: Tensor) -> tuple[Tensor, Any, Any]:
    return (x.operand, x.node.weights["gain"], x.node.weights["shift"]) if isinstance(x.op, Affine) else (x, 1.0, 0.0)


def _get_clamp(op: ops.Op) -> ops.Clamp | None:
    if isinstance(op, ops.Clip):
        return op.limits
    return ops.ACTIVATION_CLAMPS.get(op.kind) if isinstance(op, ops.Activation) else None


def _order_tensor_first(a: Any, b: Any) -> tuple[Any, Any]:
    if not isinstance(a, Tensor) and not isinstance(b, Tensor):
        check_element_count(np.broadcast_shapes(np.shape(a), np.shape(b)))
    return (a, b) if isinstance(a, Tensor) or not isinstance(b, Tensor) else (b, a)


def _expand_rank(x: Tensor, rank: int) -> Tensor:
    return replace(x, axes=((),) * (rank - x.ndim) + x.axes)


def _require_uniform(values: Any, reason: str) -> float:
    values = np.asarray(values)
    require((values == values.flat[0]).all(), reason)
    return float(values.flat[0])


def _is_close(values: Any, expected: float) -> bool:
    return bool(np.all(np.abs(values - expected) <= _TOLERANCE))
