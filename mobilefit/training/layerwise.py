"""Layer-wise execution: runs one node over all batches, so that each node can be fitted before the next one runs."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from mobilefit.networks.graph import Graph, Node
from mobilefit.training.executor import Weights, run_op


def _to_float16(node: Node, value: Tensor) -> Tensor:
    limit = torch.finfo(torch.float16).max
    return value.to(torch.float16, copy=True).clamp_(-limit, limit)


class LayerwiseExecutor:
    """Holds `graph`'s live tensors for all `batches`, converted by `pack` (to float16 by default) and `unpack`."""

    def __init__(
        self,
        graph: Graph,
        batches: Iterable[Sequence[Tensor]],
        pack: Callable[[Node, Tensor], Tensor] = _to_float16,
        unpack: Callable[[Node, Node, Tensor], Tensor] = lambda producer, consumer, packed: packed.float(),
    ) -> None:
        self._graph, self._pack, self._unpack = graph, pack, unpack
        self._batches = [
            {name: pack(graph[name], value) for name, value in zip(graph.inputs, batch, strict=True)}
            for batch in batches
        ]

    def __len__(self) -> int:
        return len(self._batches)

    def iterate_inputs(self, node: Node) -> Iterator[Tensor]:
        """Yield `node`'s first input for each batch."""
        producer = self._graph[node.inputs[0]]
        return (self._unpack(producer, node, batch[producer.name]) for batch in self._batches)

    def run_node(self, node: Node, weights: Weights) -> None:
        """Run `node`, the next in execution order, with `weights`."""
        if not node.inputs:
            return
        for batch in self._batches:
            operands = [self._unpack(self._graph[name], node, batch[name]) for name in node.inputs]
            batch[node.name] = self._pack(node, run_op(node.op, weights, operands))
            for name in self._graph.get_released_tensors(self._graph[node.name]):
                del batch[name]
