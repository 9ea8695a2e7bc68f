"""The graph under construction, and the source model's tensors as views of its nodes.

Every node outputs a (channels, height, width) feature map. A source tensor is that map plus a layout, which transposes
and reshapes change without adding a node. An op that needs a specific layout checks it, so no layout is guessed.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

from mobilefit.errors import MobilefitError, format_option
from mobilefit.networks import ops
from mobilefit.networks.graph import Array, Node, QuantizationParams
from mobilefit.networks.validation import RESOLUTION_RANGE

MAX_ELEMENTS = 2**28
"""Per tensor. VGG's largest has 103 million."""
_NON_NEGATIVE_ACTIVATIONS = ("relu", "relu6", "sigmoid", "hard_sigmoid")
_SIGN_PRESERVING = (ops.Pool, ops.GlobalPool, ops.Pad, ops.Resize, ops.Concat, ops.Slice, ops.Shuffle, ops.Add, ops.Mul)


class UnsupportedUsage(NotImplementedError):
    """An op usage that the op graph cannot represent. The message completes "Conv with ..."."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedUsage(reason)


def check_element_count(shape: Iterable[Any]) -> None:
    require(math.prod(map(int, shape)) <= MAX_ELEMENTS, f"a tensor of over {MAX_ELEMENTS:,} elements")


def reject_unsupported(model_name: str, nodes: Iterable[tuple[str, str]]) -> None:
    """If there are any `nodes`, given as (op description, node name), list them in a MobilefitError on `model_name`."""
    node_names: dict[str, list[str]] = defaultdict(list)
    for description, name in nodes:
        node_names[description].append(_sanitize_text(name, 80))
    if lines := [f"  {_sanitize_text(op, 200)}: {', '.join(names)}" for op, names in node_names.items()]:
        header = f"{model_name} has ops that mobilefit cannot import. Replace them and export it again:"
        raise MobilefitError("\n".join([header, *lines]))


def _sanitize_text(text: str, max_length: int) -> str:
    """Make `text` from a model file safe to print on a terminal."""
    printable = "".join(char if char.isprintable() else "?" for char in str(text))
    return printable if len(printable) <= max_length else f"...{printable[-max_length:]}"


class Factor(NamedTuple):
    """One factor of a tensor axis: `size` steps of `stride` along the NCHW dimension `dim`."""

    dim: str
    stride: int
    size: int


Axis = tuple[Factor, ...]
"""Outermost factor first. An axis of size 1 has no factors."""


@dataclass
class ImportGraph:
    batch: int = 1
    """The source model's batch size. The op graph describes one image."""
    source_node_name: str = ""
    nodes: dict[str, Node] = field(default_factory=dict)
    shapes: dict[str, ops.Shape] = field(default_factory=dict)
    non_negative: set[str] = field(default_factory=set)
    quantization: dict[str, list[QuantizationParams]] = field(default_factory=lambda: defaultdict(list))
    """The quantization parameters that a QDQ source model applies to each node's output."""

    def add_input(self, shape: Sequence[int], layout: str) -> Tensor:
        """Add an Input node of `shape`. `layout` has one letter of NCHW per axis."""
        sizes = dict(zip(layout, shape, strict=True))
        self.batch = sizes.get("N", self.batch)
        return self.add_node(ops.Input(tuple(sizes.get(dim, 1) for dim in "CHW"))).with_layout(layout)

    def add_image(self, name: str, shapes: Sequence[Sequence[int | None]], resolution: int | None) -> Tensor:
        """Add the input of the model `name`, or raise MobilefitError unless `shapes` is one square RGB image.

        Dynamic dimensions are None, and `resolution` fills a dynamic height and width. The axis of size 3 determines
        the layout. Every op checks the layout, so a wrong inference is rejected.
        """
        shape_text = " and ".join("x".join(str(size or "?") for size in shape) for shape in shapes) or "nothing"
        is_single_4d_input = [*map(len, shapes)] == [4]
        layouts = [layout for layout in ("NCHW", "NHWC") if is_single_4d_input and shapes[0][layout.index("C")] == 3]
        if not layouts:
            raise MobilefitError(f"{name} takes {shape_text}. mobilefit imports classifiers of one RGB image.")
        sizes = dict(zip(layouts[0], shapes[0], strict=True))
        height, width = sizes["H"] or sizes["W"] or resolution, sizes["W"] or sizes["H"] or resolution
        if not height:
            raise MobilefitError(f"{name} has a dynamic input size. Pass its training {format_option('resolution')}.")
        if height != width or not 0 < height <= RESOLUTION_RANGE[1]:
            hint = f"Export it for a square of up to {RESOLUTION_RANGE[1]} pixels."
            raise MobilefitError(f"{name} takes {shape_text}. {hint}")
        resolved = {"N": sizes["N"] or 1, "C": 3, "H": height, "W": height}
        if not 0 < resolved["N"] <= 1024:
            raise MobilefitError(f"{name} takes {shape_text}. Export it with batch size 1.")
        return self.add_input([resolved[dim] for dim in layouts[0]], layouts[0])

    def add_node(self, op: ops.Op, *inputs: Tensor, **weights: Array) -> Tensor:
        """Add a node that applies `op` with `weights` to `inputs`, and return its output in NCHW layout."""
        name, input_names = f"{self.source_node_name} #{len(self.nodes)}", tuple(tensor.name for tensor in inputs)
        shape = op.infer_shape(*(self.shapes[input_name] for input_name in input_names))
        require(min(shape) > 0, "an empty output")
        check_element_count(shape)
        self.nodes[name], self.shapes[name] = Node(name, op, input_names, weights), shape
        if (
            (isinstance(op, ops.Activation) and op.kind in _NON_NEGATIVE_ACTIVATIONS)
            or (isinstance(op, ops.Clip) and op.low is not None and op.low >= 0)
            or (isinstance(op, _SIGN_PRESERVING) and self.non_negative.issuperset(input_names))
        ):
            self.non_negative.add(name)
        return Tensor(self, name, ()).with_layout("NCHW")


@dataclass(frozen=True)
class Tensor:
    graph: ImportGraph = field(compare=False, repr=False)
    name: str
    axes: tuple[Axis, ...]

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedUsage("a non-constant input where a constant is required")

    @property
    def node(self) -> Node:
        return self.graph.nodes[self.name]

    @property
    def op(self) -> ops.Op:
        return self.node.op

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip("NCHW", (self.graph.batch, *self.graph.shapes[self.name]), strict=True))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(factor.size for factor in axis) for axis in self.axes)

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def operand(self) -> Tensor:
        """The input of this tensor's elementwise node, in this tensor's layout."""
        return replace(self, name=self.node.inputs[0])

    def make_axis(self, dims: str) -> Axis:
        return tuple(Factor(dim, 1, self.sizes[dim]) for dim in dims if self.sizes[dim] > 1)

    def with_layout(self, layout: str) -> Tensor:
        return replace(self, axes=tuple(map(self.make_axis, layout)))

    def require_layout(self, *layouts: str) -> str:
        """Return the first of `layouts` that this tensor is in, or raise UnsupportedUsage."""
        matches = [layout for layout in layouts if self == self.with_layout(layout)]
        require(matches, f"an input that is not an image in the layout {' or '.join(layouts)}")
        return matches[0]

    def require_channels(self, axis: int) -> None:
        require(self.axes[axis] == self.make_axis("C"), "an axis other than the channels")

    def apply_op(self, op: ops.Op, *others: Tensor, **weights: Array) -> Tensor:
        """Apply the shape-preserving `op` with `weights` to this tensor and `others`, keeping the layout."""
        return replace(self.graph.add_node(op, self, *others, **weights), axes=self.axes)

    def with_output_channels(self, output: Tensor, axis: int) -> Tensor:
        """Return `output` in this tensor's layout, with its own channels on `axis`."""
        axes = list(self.axes)
        axes[axis] = output.make_axis("C")
        return replace(output, axes=tuple(axes))


Value = Tensor | Array
"""Constants are arrays, and ops on them are folded at import."""


def to_nchw_order(values: Array, axes: Sequence[Axis]) -> Array:
    """Permute each row of `values` from the layout `axes` to flattened NCHW order."""
    factors = [factor for axis in axes for factor in axis]
    order = sorted(range(len(factors)), key=lambda index: ("NCHW".index(factors[index].dim), -factors[index].stride))
    unflattened = values.reshape(len(values), *(factor.size for factor in factors))
    return unflattened.transpose(0, *(index + 1 for index in order)).reshape(len(values), -1)
