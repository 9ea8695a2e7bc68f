"""Runs a source model's nodes through its format's handler table, and reports all unsupported nodes together."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mobilefit.errors import MobilefitError
from mobilefit.importers.import_graph import ImportGraph, UnsupportedUsage, reject_unsupported, require
from mobilefit.importers.metadata import PARSE_ERRORS
from mobilefit.storage import format_data_error

MAX_MODEL_BYTES = 2_000_000_000
MAX_NODES = 20_000

Handlers = Mapping[str, Callable[..., Any]]
"""By op type. Handlers take attributes under the format's own names, so an unknown attribute is rejected."""


@dataclass(frozen=True)
class TensorRef:
    """A reference to a source tensor, at any depth in a node's arguments."""

    name: str


@dataclass(frozen=True)
class SourceNode:
    name: str
    op_type: str
    arguments: Sequence[Any]
    outputs: Sequence[str]
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def input_names(self) -> list[str]:
        return list(find_refs([*self.arguments, *self.attributes.values()]))


def check_node_count(model_name: str, node_count: int) -> None:
    if node_count > MAX_NODES:
        raise MobilefitError(f"{model_name} has {node_count:,} nodes, and the limit is {MAX_NODES:,}.")


def convert_nodes(
    model_name: str,
    import_graph: ImportGraph,
    nodes: Sequence[SourceNode],
    handlers: Handlers,
    initial_values: Mapping[str, Any],
    output_names: list[str],
) -> list[Any]:
    """Add `nodes` to `import_graph` through `handlers`, and return the values of `output_names`.

    `initial_values` has the inputs and constants. Unsupported nodes raise a MobilefitError that names `model_name`.
    """
    values, unresolved = dict(initial_values), set[str]()
    unsupported: list[tuple[str, str]] = []
    folded_bytes = 0
    for node in _remove_dead_nodes(nodes, output_names):
        if node.op_type not in handlers:
            unsupported.append((node.op_type, node.name))
        elif unresolved.isdisjoint(node.input_names):
            import_graph.source_node_name = node.name
            try:
                results = _call_handler(node, handlers[node.op_type], values)
                folded_bytes += sum(result.nbytes for result in results if isinstance(result, np.ndarray))
                require(folded_bytes <= 2 * MAX_MODEL_BYTES, "folded constants over the model size limit")
                values.update(zip(node.outputs, results, strict=False))
                continue
            except UnsupportedUsage as error:
                unsupported.append((f"{node.op_type} with {error}", node.name))
            except PARSE_ERRORS as error:
                reason = f"unknown or invalid arguments ({format_data_error(error)})"
                unsupported.append((f"{node.op_type} with {reason}", node.name))
        unresolved.update(node.outputs)
    reject_unsupported(model_name, unsupported)
    return [values[name] for name in output_names]


def _call_handler(node: SourceNode, handler: Callable[..., Any], values: Mapping[str, Any]) -> list[Any]:
    def resolve_refs(argument: Any) -> Any:
        if isinstance(argument, list):
            return list(map(resolve_refs, argument))
        return values[argument.name] if isinstance(argument, TensorRef) else argument

    attributes = {name: resolve_refs(value) for name, value in node.attributes.items()}
    with np.errstate(all="ignore"):
        results = handler(*map(resolve_refs, node.arguments), **attributes)
    results = results if isinstance(results, list) else [results]
    require(not any(node.outputs[len(results) :]), "a consumer of its secondary outputs")
    return results


def _remove_dead_nodes(nodes: Sequence[SourceNode], output_names: list[str]) -> list[SourceNode]:
    """Keep the nodes that `output_names` depend on, and rename their unused outputs to ""."""
    live_names, live_nodes = set(output_names), []
    for node in reversed(nodes):
        if not live_names.isdisjoint(node.outputs):
            outputs = [name if name in live_names else "" for name in node.outputs]
            live_nodes.append(replace(node, outputs=outputs))
            live_names.update(node.input_names)
    return live_nodes[::-1]


def find_refs(argument: Any) -> Iterator[str]:
    if isinstance(argument, TensorRef):
        yield argument.name
    elif isinstance(argument, list):
        for item in argument:
            yield from find_refs(item)
