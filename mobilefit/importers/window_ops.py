"""Format-independent convolutions, dense layers and pooling."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from mobilefit.importers.import_graph import Axis, Tensor, require, to_nchw_order
from mobilefit.importers.qdq_ops import get_weight_scale
from mobilefit.importers.shape_ops import NegativeInfinityPad, normalize_axes, to_ints
from mobilefit.networks import ops
from mobilefit.networks.graph import Array


@dataclass(frozen=True)
class WindowParams:
    """A source op's sliding-window parameters. Sizes are scalars or (height, width) pairs."""

    layout: str
    stride: Any = 1
    dilation: Any = 1
    pads: Any = 0
    """In `np.pad` format for two axes, or "same_upper" or "same_lower", as in ONNX's auto_pad."""
    ceil_mode: bool = False


def apply_conv(x: Tensor, weight: Array, bias: Any, window: WindowParams, groups: int = 1) -> Tensor:
    """Convolve `x` over `window`. `weight` is (outputs, inputs / `groups`, height, width), and `bias` may be None."""
    require(np.ndim(weight) == 4, "other than two spatial axes")
    x.require_layout(window.layout)
    channels, groups = len(weight), int(groups)
    require(weight.shape[1] * groups == x.sizes["C"] and channels % groups == 0, "a weight shape mismatch")
    op = ops.Depthwise() if 1 < groups == channels == x.sizes["C"] else ops.Conv(channels, groups=groups)
    x, op = _resolve_window(x, op, weight.shape[2:], window)
    return x.graph.add_node(op, x, **_build_weights(weight, bias, get_weight_scale(weight))).with_layout(window.layout)


def apply_dense(x: Tensor, weight: Array, bias: Any = None) -> Tensor:
    """Apply `weight` (outputs, inputs) and `bias` to the last axis of `x`, as a 1x1 or full-size convolution."""
    require(np.ndim(weight) == 2 and weight.shape[1] == x.shape[-1], "a weight shape mismatch")
    channels, height, width = x.graph.shapes[x.name]
    input_axis = x.axes[-1]
    other_dims = {factor.dim for axis in x.axes[:-1] for factor in axis}
    is_flattened = any(factor.dim != "C" for factor in input_axis)
    has_batch = any(factor.dim == "N" for factor in input_axis)
    mixes_axes = "C" in other_dims or has_batch or (is_flattened and other_dims - {"N"})
    require(not mixes_axes, "an axis other than the channels or the flattened feature map")
    kernel = _require_square((height, width), "a flattened feature map") if is_flattened else 1
    filters = to_nchw_order(np.asarray(weight), [input_axis]).reshape(len(weight), channels, kernel, kernel)
    weights = _build_weights(filters, bias, get_weight_scale(weight))
    return x.with_output_channels(x.graph.add_node(ops.Conv(len(weight), kernel=kernel), x, **weights), -1)


def apply_max_pool(x: Tensor, kernel: Any, window: WindowParams) -> Tensor:
    return _apply_pool(x, ops.MaxPool(), kernel, window)


def apply_average_pool(x: Tensor, kernel: Any, window: WindowParams, counts_padding: bool = False) -> Tensor:
    x.require_layout(window.layout)
    sizes = [x.sizes["H"], x.sizes["W"]]
    is_global = to_ints(np.broadcast_to(kernel, 2)) == sizes and {*to_ints(window.dilation)} == {1}
    if is_global and not np.any(_resolve_pads(sizes, sizes, window)):
        return reduce_mean(x, [*map(window.layout.index, "HW")], keep_dims=True)
    return _apply_pool(x, ops.AveragePool(counts_padding=bool(counts_padding)), kernel, window)


def reduce_mean(x: Tensor, axes: Any, keep_dims: bool) -> Tensor:
    axes = normalize_axes(axes, x.ndim)
    output_axes: list[Axis] = []
    for index, axis in enumerate(x.axes):
        is_reduced = index in axes
        require(all((factor.dim in "HW") == is_reduced for factor in axis), "axes other than both height and width")
        if keep_dims or not is_reduced:
            output_axes.append(() if is_reduced else axis)
    pooled = x if isinstance(x.op, ops.GlobalPool) else x.graph.add_node(ops.GlobalPool(), x)
    return replace(pooled, axes=tuple(output_axes))


def _apply_pool(x: Tensor, op: ops.Pool, kernel: Any, window: WindowParams) -> Tensor:
    x.require_layout(window.layout)
    x, op = _resolve_window(x, op, kernel, window)
    return x.graph.add_node(op, x).with_layout(window.layout)


def _resolve_window[W: ops.Window](x: Tensor, op: W, kernel: Any, window: WindowParams) -> tuple[Tensor, W]:
    """Return the input and `op` configured for `window`. Padding is folded into `op` if exact, else is a Pad node."""
    kernel, stride = _require_square(kernel, "a kernel"), _require_square(window.stride, "a stride")
    op = replace(op, kernel=kernel, stride=stride, dilation=_require_square(window.dilation, "a dilation"))
    sizes = [x.sizes["H"], x.sizes["W"]]
    pads = _resolve_pads(sizes, [op.effective_kernel] * 2, window)
    require(pads.min() >= 0, "negative padding")
    sides = zip(sizes, pads.tolist(), strict=True)
    output_sizes = [_compute_output_size(op, size, before, after, window.ceil_mode) for size, (before, after) in sides]
    find_rule = partial(_find_padding_rule, out_sizes=output_sizes, ceil_mode=window.ceil_mode)
    if isinstance(x.op, ops.Pad):
        merged_pads = pads + np.array([(x.op.top, x.op.bottom), (x.op.left, x.op.right)])
        unpadded = x.operand.with_layout(window.layout)
        merged_op = replace(op, counts_padding=True) if isinstance(op, ops.AveragePool) and not pads.any() else op
        is_zero_pad = not isinstance(x.op, NegativeInfinityPad)
        same_fill = _is_zero_padding_equivalent(merged_op, unpadded) if is_zero_pad else isinstance(op, ops.MaxPool)
        can_merge = same_fill and merged_pads.max() < op.effective_kernel
        if can_merge and (rule := find_rule(merged_op, unpadded, merged_pads)):
            return unpadded, replace(merged_op, **rule)
    if not (rule := find_rule(op, x, pads)) and _is_zero_padding_equivalent(op, x):
        x = x.graph.add_node(ops.Pad(*to_ints(pads)), x)
        rule = find_rule(op, x, 0 * pads)
    require(rule, "padding that is neither symmetric nor TensorFlow's SAME")
    return x, replace(op, **rule)


def _find_padding_rule(op: ops.Window, x: Tensor, pads: Array, out_sizes: list[int], ceil_mode: bool) -> dict[str, Any]:
    """Return the padding fields with which `op` aligns its windows as `pads` do, or {} if there are none."""
    top_pad = int(pads[0, 0])
    rules: list[dict[str, Any]] = [{"padding": top_pad}, {"padding": "same"}]
    if isinstance(op, ops.Pool):
        rules.insert(0 if ceil_mode else 2, {"padding": top_pad, "ceil_mode": True})
    for rule in rules if top_pad < op.effective_kernel else ():
        sides = zip((x.sizes["H"], x.sizes["W"]), *pads.T.tolist(), out_sizes, strict=True)
        if all(_matches_axis(replace(op, **rule), *side) for side in sides):
            return rule
    return {}


def _matches_axis(op: ops.Window, size: int, before: int, after: int, output_size: int) -> bool:
    actual_before, actual_after = op.compute_pads(size)
    divisor_pads = (before, min(actual_after, after))
    if isinstance(op, ops.AveragePool) and op.counts_padding and op.compute_divisor_pads(size) != divisor_pads:
        return False
    return (actual_before, op.compute_output_size(size)) == (before, output_size)


def _is_zero_padding_equivalent(op: ops.Window, x: Tensor) -> bool:
    """Return whether `op`'s implicit padding equals padding `x` with zeros."""
    if isinstance(op, ops.MaxPool):
        return x.name in x.graph.non_negative
    return not isinstance(op, ops.AveragePool) or op.counts_padding


def _resolve_pads(sizes: list[int], kernels: list[int], window: WindowParams) -> Array:
    """Return (before, after) padding for the height and the width. `kernels` include the dilation."""
    if not isinstance(window.pads, str):
        return np.broadcast_to(np.asarray(window.pads, np.int64), (2, 2))
    strides = to_ints(np.broadcast_to(window.stride, 2))
    same_ops = (ops.Window(kernel=k, stride=s, padding="same") for k, s in zip(kernels, strides, strict=True))
    pads = np.array([op.compute_pads(size) for op, size in zip(same_ops, sizes, strict=True)])
    return {"same_upper": pads, "same_lower": pads[:, ::-1]}[window.pads]


def _compute_output_size(op: ops.Window, size: int, before: int, after: int, ceil_mode: bool) -> int:
    count: int = (size + before + after - op.effective_kernel + ceil_mode * (op.stride - 1)) // op.stride + 1
    return count - bool(ceil_mode and (count - 1) * op.stride >= size + before)


def _require_square(sizes: Any, description: str) -> int:
    sizes = to_ints(sizes)
    require(len(sizes) <= 2 and len({*sizes}) == 1 and sizes[0] > 0, f"{description} of {'x'.join(map(str, sizes))}")
    return int(sizes[0])


def _build_weights(weight: Array, bias: Any, scale: Array | None) -> dict[str, Array]:
    weights = {"weight": np.ascontiguousarray(weight, np.float32)}
    if bias is not None:
        weights["bias"] = np.array(bias, np.float32).reshape(len(weight))
    if scale is not None and scale.size in (1, len(weight)):
        weights["weight_scale"] = np.broadcast_to(scale, len(weight))
    return weights
