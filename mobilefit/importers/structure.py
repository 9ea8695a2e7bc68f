"""Infers a graph's stem, stages, blocks and head from its topology, and names its nodes after them."""

from collections import Counter
from dataclasses import replace
from itertools import chain

from mobilefit.networks import ops
from mobilefit.networks.graph import Graph, Node

_Nodes = list[Node]
_ROLES = {ops.BatchNorm: "norm", ops.GlobalPool: "pool", ops.MaxPool: "max_pool", ops.AveragePool: "average_pool"}
_MERGES = (ops.Add, ops.Concat, ops.Mul)
_NONLINEAR = (ops.Activation, ops.LeakyRelu, ops.Clip)


def assign_structure(graph: Graph) -> tuple[Graph, dict[str, str]]:
    """Return `graph`, a classifier that ends in Flatten, with its nodes renamed, and the old-to-new name mapping.

    Names contain no text from the source model, so they are safe in files and HTML, and independent of the format.
    """
    names, nodes = {graph.inputs[0]: "image"}, [replace(graph[graph.inputs[0]], name="image")]
    for stage, block, block_nodes in _label_blocks(graph):
        role_counts: Counter[str] = Counter()
        for node in block_nodes:
            role = _get_role(node.op)
            role_counts[role] += 1
            names[node.name] = f"{block}.{role}{role_counts[role] if role_counts[role] > 1 else ''}"
            inputs = tuple(names[name] for name in node.inputs)
            nodes.append(replace(node, name=names[node.name], inputs=inputs, stage=stage, block=block))
    return Graph(tuple(nodes), (nodes[-1].name,)), names


def _get_role(op: ops.Op) -> str:
    if isinstance(op, ops.Activation):
        return op.kind
    return "logits" if isinstance(op, ops.Flatten) else _ROLES.get(type(op), type(op).__name__.lower())


def _label_blocks(graph: Graph) -> list[tuple[str, str, _Nodes]]:
    units = _split_units(graph)
    # The head starts at the final pooling or flattening, and includes the pointwise layers just before it.
    spatial_indices = [index for index, unit in enumerate(units) if graph.shapes[unit[-1].name][1:] not in ((), (1, 1))]
    head_start = spatial_indices[-1] + 1 if spatial_indices else 0
    pool_indices = (index for index in range(head_start, len(units)) if _is_layer(units[index], ops.GlobalPool))
    head_start = next(pool_indices, head_start)
    stem_end = next((index + 1 for index in range(head_start) if _has_op(units[index], ops.Conv)), 0)
    if stem_end < head_start and isinstance(units[stem_end][0].op, ops.Pool) and not _has_op(units[stem_end], *_MERGES):
        stem_end += 1
    blocks, trailing_nodes = _group_blocks(units[stem_end:head_start])

    labeled = [("stem", "stem", list(chain(*units[:stem_end])))]
    stage, block_number, size = 0, 0, None
    for block in blocks:
        if size != (size := graph.shapes[block[-1].name][1:]):
            stage, block_number = stage + 1, 0
        block_number += 1
        labeled.append((f"stage{stage}", f"stage{stage}.block{block_number}", block))
    return [*labeled, ("head", "head", list(chain(trailing_nodes, *units[head_start:])))]


def _split_units(graph: Graph) -> list[_Nodes]:
    """Split `graph` where only one tensor is live: into layers with their norm and activation, and branch groups."""
    units: list[_Nodes] = []
    live = set(graph.inputs)
    for node in graph.nodes[1:]:
        starts_layer = isinstance(node.op, ops.Window | ops.GlobalPool | ops.Pad | ops.Slice | ops.Resize)
        branches = len(graph.consumers[node.inputs[0]]) > 1
        follows_pad = bool(units) and all(isinstance(member.op, ops.Pad) for member in units[-1])
        if not units or (len(live) == 1 and (starts_layer or branches) and not follows_pad):
            units.append([])
        units[-1].append(node)
        live = live - graph.get_released_tensors(node) | {node.name}
    return units


def _group_blocks(units: list[_Nodes]) -> tuple[list[_Nodes], _Nodes]:
    """Group `units` into blocks. Also return the trailing nodes that complete no block."""
    blocks: list[_Nodes] = []
    pending: list[_Nodes] = []
    for index, unit in enumerate(units):
        if _has_op(unit, ops.Add) and pending:
            blocks.append(list(chain(*pending)))
            pending = []
        pending.append(unit)
        if _completes_block(pending, units[index + 1 : index + 2]):
            blocks.append(list(chain(*pending)))
            pending = []
    return blocks, list(chain(*pending))


def _completes_block(units: list[_Nodes], next_units: list[_Nodes]) -> bool:
    if _has_op(units[-1], ops.Add, ops.Concat):
        return True
    if _is_pointwise(units[-1]):
        has_spatial_filter = any(_is_layer(unit, *_NONLINEAR) and not _is_pointwise(unit) for unit in units[:-1])
        return has_spatial_filter or not _has_op(units[-1], *_NONLINEAR)
    # A full convolution is a block by itself, unless a linear projection follows.
    has_projection = any(_is_pointwise(unit) and not _has_op(unit, *_NONLINEAR) for unit in next_units)
    return _is_layer(units[-1], ops.Conv) and not has_projection


def _has_op(unit: _Nodes, *op_classes: type[ops.Op]) -> bool:
    return any(isinstance(node.op, op_classes) for node in unit)


def _is_layer(unit: _Nodes, *op_classes: type[ops.Op]) -> bool:
    """Return whether `unit` has one of `op_classes` and merges no branches."""
    return _has_op(unit, *op_classes) and not _has_op(unit, *_MERGES)


def _is_pointwise(unit: _Nodes) -> bool:
    return not _has_op(unit, *_MERGES) and any(isinstance(node.op, ops.Conv) and node.op.kernel == 1 for node in unit)
