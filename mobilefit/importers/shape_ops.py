"""Format-independent data movement ops. On constants they fold the shape arithmetic that exporters emit."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Literal

import numpy as np

from mobilefit.importers.import_graph import Axis, Factor, Tensor, UnsupportedUsage, Value, check_element_count, require
from mobilefit.networks import ops
from mobilefit.networks.graph import Array

_LOWEST_FLOAT = -3e38

CoordinateTransform = Callable[[Array, int, int, int], Array]
"""Maps (output positions, axis, input size, output size) to input coordinates."""
COORDINATE_TRANSFORMS: dict[Literal["half_pixel", "asymmetric", "align_corners"], CoordinateTransform] = {
    "half_pixel": lambda position, axis, in_size, out_size: (position + 0.5) * in_size / out_size - 0.5,
    "asymmetric": lambda position, axis, in_size, out_size: position * in_size / out_size,
    "align_corners": lambda position, axis, in_size, out_size: position * (in_size - 1) / max(out_size - 1, 1),
}


@dataclass(frozen=True)
class NegativeInfinityPad(ops.Pad):
    """Padding with the lowest float. Supported only when folded into the max pool that consumes it."""


def to_ints(values: Any) -> list[int]:
    return [int(value) for value in np.asarray(values).reshape(-1)]


def normalize_axes(axes: Any, rank: int) -> list[int]:
    return [range(rank)[axis] for axis in to_ints(axes)]


def _merge_factors(factors: Iterable[Factor]) -> Axis:
    """Merge adjacent `factors` that are contiguous in the same dimension."""
    merged: list[Factor] = []
    for factor in factors:
        if merged and (merged[-1].dim, merged[-1].stride) == (factor.dim, factor.stride * factor.size):
            factor = factor._replace(size=factor.size * merged.pop().size)
        merged.append(factor)
    return tuple(merged)


def _reshape_axes(axes: Iterable[Axis], shape: Sequence[int]) -> tuple[Axis, ...]:
    """Return `axes` after a reshape to `shape`."""
    factors = list(_merge_factors(factor for axis in axes for factor in axis))
    new_axes = []
    for remaining in shape:
        axis = []
        while remaining > 1:
            factor = factors.pop(0)
            if remaining % factor.size:
                require(factor.size % remaining == 0, "a shape that mixes channel and spatial axes")
                factors.insert(0, factor._replace(size=factor.size // remaining))
                factor = Factor(factor.dim, factor.stride * factors[0].size, remaining)
            axis.append(factor)
            remaining //= factor.size
        new_axes.append(tuple(axis))
    return tuple(new_axes)


def reshape(x: Value, shape: Any) -> Value:
    if not isinstance(x, Tensor):
        return x.reshape(to_ints(shape))
    x = replace(x, axes=_reshape_axes(x.axes, np.broadcast_to(0, x.shape).reshape(to_ints(shape)).shape))
    # Splitting the channel axis in two, transposing and merging it again is a channel shuffle.
    for index, axis in enumerate(x.axes):
        if [factor.dim for factor in axis] == ["C", "C"] and x.shape[index] == x.sizes["C"]:
            return x.with_output_channels(x.graph.add_node(ops.Shuffle(axis[1].size), x), index)
    return x


def transpose(x: Value, order: Any) -> Value:
    order = normalize_axes(order, x.ndim)
    require(sorted(order) == [*range(x.ndim)], "an axis order that is not a permutation")
    return replace(x, axes=tuple(x.axes[axis] for axis in order)) if isinstance(x, Tensor) else x.transpose(order)


def squeeze(x: Value, axes: Any = None) -> Value:
    squeezed_axes = range(x.ndim) if axes is None else normalize_axes(axes, x.ndim)
    return reshape(x, [size for axis, size in enumerate(x.shape) if size != 1 or axis not in squeezed_axes])


def unsqueeze(x: Value, axes: Any) -> Value:
    return reshape(x, np.expand_dims(np.broadcast_to(0, x.shape), tuple(to_ints(axes))).shape)


def expand(x: Value, shape: Any) -> Value:
    shape = np.broadcast_shapes(x.shape, tuple(to_ints(shape)))
    check_element_count(shape)
    if not isinstance(x, Tensor):
        return np.broadcast_to(x, shape)
    require(math.prod(shape) == math.prod(x.shape), "a non-constant tensor to tile; let the next op broadcast it")
    return reshape(x, shape)


def concatenate(parts: Sequence[Any], axis: int) -> Value:
    check_element_count([sum(math.prod(part.shape) for part in parts)])
    if not any(isinstance(part, Tensor) for part in parts):
        return np.concatenate(parts, axis)
    if not all(isinstance(part, Tensor) for part in parts):
        return _match_max_pool_padding(parts, axis)
    first: Tensor = parts[0]
    for part in parts:
        part.require_channels(axis)
        require(first.with_output_channels(part, axis) == part, "inputs of different shapes or layouts")
    return first if len(parts) == 1 else first.with_output_channels(first.graph.add_node(ops.Concat(), *parts), axis)


def _match_max_pool_padding(parts: Sequence[Any], axis: int) -> Tensor:
    """Match a concatenation with lowest-float constants, which is how mobilefit's TFLite writer pads a max pool."""
    index, x = next((index, part) for index, part in enumerate(parts) if isinstance(part, Tensor))
    sides = parts[:index], parts[index + 1 :]
    is_lowest = (not isinstance(part, Tensor) and (part < _LOWEST_FLOAT).all() for side in sides for part in side)
    require(all(is_lowest), "a constant input")
    pads = np.zeros((x.ndim, 2), np.int64)
    pads[axis] = [sum(part.shape[axis] for part in side) for side in sides]
    return pad(x, pads, -math.inf)


def slice_axis(x: Value, axis: int, start: int | None, stop: int | None, step: int = 1) -> Value:
    (axis,), selection = normalize_axes(axis, x.ndim), slice(start, stop, step)
    if not isinstance(x, Tensor):
        return x[(*[slice(None)] * axis, selection)]
    kept = range(x.shape[axis])[selection]
    if kept == range(x.shape[axis]):
        return x
    x.require_channels(axis)
    require(step == 1, "a step other than 1")
    return x.with_output_channels(x.graph.add_node(ops.Slice(kept.start, kept.stop), x), axis)


def split(x: Value, axis: int, sizes: Any) -> list[Value]:
    return [slice_axis(x, axis, start, stop) for start, stop in pairwise(accumulate(to_ints(sizes), initial=0))]


def split_by_size(x: Value, axis: int, size: int) -> list[Value]:
    """Split `x` along `axis` into parts of `size`. The last part may be smaller."""
    require(x.shape[axis] <= 10_000 * size, "over 10,000 outputs")
    return [slice_axis(x, axis, start, start + size) for start in range(0, x.shape[axis], size)]


def chunk(x: Value, axis: int, count: int) -> list[Value]:
    return split_by_size(x, axis, -(-x.shape[axis] // count))


def gather(x: Any, indices: Any, axis: int = 0) -> Value:
    """Gather `indices` along `axis` of a constant `x`, or match the channel shuffle in mobilefit's int8 ONNX files."""
    indices = np.asarray(indices)
    if not isinstance(x, Tensor):
        x = np.asarray(x)
        check_element_count([indices.size, x.size // x.shape[axis]])
        return np.asarray(np.take(x, indices, axis))
    x.require_channels(axis)
    channels = x.sizes["C"]
    for groups in (count for count in range(2, channels) if channels % count == 0):
        if np.array_equal(indices, np.arange(channels).reshape(groups, -1).T.ravel()):
            return x.apply_op(ops.Shuffle(groups))
    raise UnsupportedUsage("indices other than a channel shuffle's")


def pad(x: Tensor, pads: Any, value: Any = 0) -> Tensor:
    """Pad `x` with `value`, which is 0 or the lowest float. `pads` has a (before, after) pair per axis."""
    pads, value = np.asarray(pads).reshape(x.ndim, 2), float(np.asarray(value).reshape(()))
    if not pads.any():
        return x
    layout = x.require_layout("NCHW", "NHWC")
    pads_by_dim = dict(zip(layout, map(to_ints, pads), strict=True))
    require(pads.min() >= 0 and not any(pads_by_dim["N"] + pads_by_dim["C"]), "cropping, or padding of channels")
    require(value == 0 or value < _LOWEST_FLOAT, "a value other than 0")
    op_class, sides = NegativeInfinityPad if value else ops.Pad, pads_by_dim["H"] + pads_by_dim["W"]
    if isinstance(inner := x.op, ops.Pad) and isinstance(inner, NegativeInfinityPad) == bool(value):
        x, sides = x.operand, to_ints(np.add(sides, (inner.top, inner.bottom, inner.left, inner.right)))
    return x.graph.add_node(op_class(*sides), x).with_layout(layout)


def resize(x: Tensor, shape: Any, transform: CoordinateTransform, rounding: Callable[[Array], Array] | None) -> Tensor:
    """Resize `x` to `shape` with the Resize mode that matches `transform`: nearest with `rounding`, or bilinear."""
    layout, shape = x.require_layout("NCHW", "NHWC"), to_ints(shape)
    check_element_count(shape)
    require(all(shape[layout.index(dim)] == x.sizes[dim] for dim in "NC"), "a change of batch or channels")
    spatial_axes = [(axis, x.shape[axis], shape[axis]) for axis in map(layout.index, "HW")]

    def sample_positions(mapping: CoordinateTransform, round_function: Callable[[Array], Array] | None) -> Array:
        positions = []
        for axis, in_size, out_size in spatial_axes:
            exact = mapping(np.arange(out_size), axis, in_size, out_size)
            positions.append(np.clip(round_function(exact) if round_function else exact, 0, in_size - 1))
        return np.concatenate(positions)

    expected = sample_positions(transform, rounding)
    for mode, candidate in COORDINATE_TRANSFORMS.items():
        is_supported = not rounding or mode == "asymmetric"
        if is_supported and np.allclose(expected, sample_positions(candidate, rounding and np.floor), 0, 1e-5):
            height, width = (out_size / in_size for _, in_size, out_size in spatial_axes)
            op = ops.Resize(height, width, "nearest" if rounding else "bilinear", mode)
            return x.graph.add_node(op, x).with_layout(layout)
    raise UnsupportedUsage("sampling positions that TFLite's resize ops do not support")


def apply_softmax(x: Tensor, axes: Any) -> Tensor:
    factors = _merge_factors(factor for axis in normalize_axes(axes, x.ndim) for factor in x.axes[axis])
    require(factors == x.make_axis("C"), "an axis other than the channels")
    return x.apply_op(ops.Softmax())
