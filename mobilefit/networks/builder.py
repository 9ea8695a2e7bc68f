"""Builds a graph one op at a time."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from mobilefit.errors import MobilefitError
from mobilefit.networks.graph import Array, Graph, Node, replace_weights
from mobilefit.networks.ops import Activation, ActivationKind, BatchNorm, Conv, Convolution, Depthwise, Op, Shape


@dataclass
class Builder:
    """Each `add_*` method appends a node that reads tensor `x`, names it `role` within the block, and returns its name.
    Weights are placeholders that take no memory: load real ones, or call `randomize_weights`."""

    same_padding: bool = False
    epsilon: float = 1e-5
    _nodes: list[Node] = field(default_factory=list)
    _shapes: dict[str, Shape] = field(default_factory=dict)
    _stage: str = ""
    _block: str = ""

    @classmethod
    def from_graph(cls, graph: Graph) -> Builder:
        """Create a builder that appends to `graph`."""
        return cls(_nodes=list(graph.nodes), _shapes=dict(graph.shapes))

    @contextmanager
    def enter_block(self, stage: str, block: str) -> Iterator[None]:
        """Tag the nodes added in this context with `stage` and `block`, and prefix their names with `block`."""
        self._stage, self._block = stage, block
        yield
        self._stage = self._block = ""

    def add_node(self, role: str, op: Op, *inputs: str, **weights: Array) -> str:
        name = f"{self._block}.{role}" if self._block else role
        self._nodes.append(Node(name, op, inputs, weights, self._stage, self._block))
        self._shapes[name] = op.infer_shape(*(self._shapes[tensor] for tensor in inputs))
        self.require(min(self._shapes[name]) > 0, "its feature map is empty. Use a larger resolution")
        return name

    def require(self, condition: bool, error_message: str) -> None:
        if not condition:
            raise MobilefitError(f"Cannot build {self._block}: {error_message}.")

    def get_channels(self, tensor: str) -> int:
        return self._shapes[tensor][0]

    def get_height(self, tensor: str) -> int:
        return self._shapes[tensor][1]

    def get_padding(self, kernel: int) -> int | Literal["same"]:
        """Return the padding with which `kernel` preserves the spatial size at stride 1."""
        return "same" if self.same_padding and kernel > 1 else kernel // 2

    def add_conv(
        self,
        role: str,
        x: str,
        channels: int,
        kernel: int = 1,
        stride: int = 1,
        *,
        padding: int | None = None,
        groups: int = 1,
        bias: bool = False,
    ) -> str:
        input_channels = self.get_channels(x)
        self.require(
            input_channels % groups == channels % groups == 0,
            f"{groups} groups must divide the {input_channels} inputs and {channels} outputs of its {role} layer",
        )
        self.require((padding or 0) < kernel, "the padding must be smaller than the kernel")
        pads = self.get_padding(kernel) if padding is None else padding
        op = Conv(channels, kernel=kernel, stride=stride, padding=pads, groups=groups)
        weights = {"weight": _create_placeholder(0, channels, input_channels // groups, kernel, kernel)}
        if bias:
            weights["bias"] = _create_placeholder(0, channels)
        return self.add_node(role, op, x, **weights)

    def add_depthwise(self, role: str, x: str, kernel: int, stride: int) -> str:
        op = Depthwise(kernel=kernel, stride=stride, padding=self.get_padding(kernel))
        return self.add_node(role, op, x, weight=_create_placeholder(0, self.get_channels(x), 1, kernel, kernel))

    def add_dense(self, role: str, x: str, channels: int) -> str:
        return self.add_conv(role, x, channels, bias=True)

    def add_norm(self, x: str, activation: ActivationKind | None = None, *, role: str = "") -> str:
        ones, zeros = _create_placeholder(1, self.get_channels(x)), _create_placeholder(0, self.get_channels(x))
        weights = {"weight": ones, "bias": zeros, "running_mean": zeros, "running_var": ones}
        x = self.add_node(role or f"{self._get_role(x)}.norm", BatchNorm(self.epsilon), x, **weights)
        return self.add_activation(x, activation) if activation else x

    def add_activation(self, x: str, kind: ActivationKind) -> str:
        return self.add_node(f"{self._get_role(x).removesuffix('.norm')}.{kind}", Activation(kind), x)

    def to_graph(self, *outputs: str) -> Graph:
        return Graph(tuple(self._nodes), outputs)

    def _get_role(self, name: str) -> str:
        return name.removeprefix(f"{self._block}.")


def _create_placeholder(value: float, *shape: int) -> Array:
    return np.broadcast_to(np.float32(value), shape)


def randomize_weights(graph: Graph, seed: int = 0) -> Graph:
    """Draw `graph`'s convolution weights from `seed`, scaled so that activations keep about unit variance."""
    rng = np.random.default_rng(seed)
    shapes = {node: graph.get_weight_shape(node) for node in graph.nodes if isinstance(node.op, Convolution)}
    return graph.replace_nodes(
        replace_weights(node, weight=rng.standard_normal(shape, np.float32) * math.sqrt(1.5 / math.prod(shape[1:])))
        for node, shape in shapes.items()
    )
