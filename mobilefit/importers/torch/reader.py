"""Reads a .pt2 archive from its JSON graph and raw weights. Nothing is unpickled, and torch is not imported."""

import io
import json
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from mobilefit.errors import MobilefitError
from mobilefit.importers.conversion import SourceNode, TensorRef, check_node_count, convert_nodes, find_refs
from mobilefit.importers.import_graph import ImportGraph, check_element_count, reject_unsupported
from mobilefit.importers.source_model import SourceModel, check_model_size
from mobilefit.importers.torch.handlers import FLOAT_TYPES, HANDLERS, VIEW_HANDLERS
from mobilefit.networks.graph import Array

_SCALAR_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 12: "bool", **FLOAT_TYPES}
_STATE_NAME_FIELDS = {"parameter": "parameter_name", "buffer": "buffer_name", "tensor_constant": "tensor_constant_name"}
_KEYWORD_ARGUMENT = 2


def read_exported_program(model_name: str, content: bytes, resolution: int | None) -> SourceModel:
    """Convert the archive `content`, named `model_name` in errors. `resolution` fills a dynamic input size."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        check_model_size(model_name, sum(entry.file_size for entry in archive.infolist()))
        entries = {entry.partition("/")[2]: entry for entry in archive.namelist()}
        if "data/weights/model_weights_config.json" not in entries:
            raise _make_pickle_error(model_name)
        module = json.loads(archive.read(entries["models/model.json"]))["graph_module"]
        tensors = dict(_read_tensors(model_name, archive, entries))
    graph, import_graph = module["graph"], ImportGraph()
    check_node_count(model_name, len(graph["nodes"]))
    values: dict[str, Any] = {}
    inputs = []
    for kind, spec in map(_unpack_union, module["signature"]["input_specs"]):
        if kind in _STATE_NAME_FIELDS:
            values[spec["arg"]["name"]] = tensors[spec[_STATE_NAME_FIELDS[kind]]]
        elif kind == "user_input":
            inputs.append(_parse_argument(spec["arg"]).name)
    # A dynamic size carries the example input's size as a hint.
    shapes = [list(map(_get_size_hint, graph["tensor_values"][input_name]["sizes"])) for input_name in inputs]
    values[inputs[0]] = import_graph.add_image(model_name, shapes, resolution)
    outputs = [spec for kind, spec in map(_unpack_union, module["signature"]["output_specs"]) if kind == "user_output"]
    output_names = [_parse_argument(spec["arg"]).name for spec in outputs]
    nodes = list(_functionalize(model_name, map(_parse_node, graph["nodes"]), output_names))
    return SourceModel(convert_nodes(model_name, import_graph, nodes, HANDLERS, values, output_names))


def _make_pickle_error(model_name: str) -> MobilefitError:
    return MobilefitError(
        f"{model_name} stores its weights as a pickle, which could run code when loaded. "
        "Save plain tensors with torch.export.save from torch 2.9 or later, or export to ONNX."
    )


def _read_tensors(model_name: str, archive: zipfile.ZipFile, entries: dict[str, str]) -> Iterator[tuple[str, Array]]:
    files: dict[str, bytes] = {}
    for kind in ("weights", "constants"):
        config = json.loads(archive.read(entries[f"data/{kind}/model_{kind}_config.json"]))["config"]
        for key, payload in config.items():
            if payload["use_pickle"]:
                raise _make_pickle_error(model_name)
            entry = entries[f"data/{kind}/{payload['path_name']}"]
            if entry not in files:
                files[entry] = archive.read(entry)
            yield key, _decode_tensor(files[entry], payload["tensor_meta"])


def _decode_tensor(content: bytes, tensor_meta: dict[str, Any]) -> Array:
    dtype = _SCALAR_TYPES[tensor_meta["dtype"]]
    if dtype == "bfloat16":  # The upper half of a float32.
        storage = (np.frombuffer(content, np.uint16).astype(np.uint32) << 16).view(np.float32)
    else:
        storage = np.frombuffer(content, dtype)
    shape, strides = ([size["as_int"] for size in tensor_meta[key]] for key in ("sizes", "strides"))
    check_element_count(shape)
    # The ndarray constructor checks that the strides stay within the storage.
    offset, item_size = tensor_meta["storage_offset"]["as_int"], storage.itemsize
    return np.ndarray(shape, storage.dtype, storage, offset * item_size, [stride * item_size for stride in strides])


def _parse_node(node: dict[str, Any]) -> SourceNode:
    target = node["target"].removeprefix("_")
    op_type = target.split(".")[3] if target.startswith("torch.ops.aten.") else target
    arguments = [_parse_argument(entry["arg"]) for entry in node["inputs"] if entry.get("kind") != _KEYWORD_ARGUMENT]
    keywords = [entry for entry in node["inputs"] if entry.get("kind") == _KEYWORD_ARGUMENT]
    attributes = {entry["name"]: _parse_argument(entry["arg"]) for entry in keywords}
    outputs = list(find_refs([_parse_argument(entry) for entry in node["outputs"]]))
    # The stack lists each module as "key,path,class".
    module = node["metadata"].get("nn_module_stack", "").rpartition(";")[2].split(",")[1:2]
    return SourceNode(" in ".join(filter(None, [*outputs[:1], *module])), op_type, arguments, outputs, attributes)


def _functionalize(model_name: str, nodes: Iterable[SourceNode], output_names: list[str]) -> Iterator[SourceNode]:
    """Replace in-place ops by their functional forms. Reject a later read of an alias that one has mutated."""
    aliases: dict[str, set[str]] = {}
    overwritten_by: dict[str, SourceNode] = {}

    def check_reads(names: list[str]) -> None:
        for writer in (overwritten_by[name] for name in names if name in overwritten_by):
            reject_unsupported(model_name, [(f"{writer.op_type} on memory that another tensor shares", writer.name)])

    for node in nodes:
        if node.op_type in HANDLERS or node.op_type.endswith("_"):
            check_reads(node.input_names * (node.op_type != "sym_size"))
        in_place = node.op_type.endswith("_") and not node.op_type.endswith("__")
        if (in_place or node.op_type not in HANDLERS or node.op_type in VIEW_HANDLERS) and node.input_names:
            alias_set = aliases.setdefault(node.input_names[0], {node.input_names[0]})
            if in_place and node.op_type != "dropout_":
                overwritten_by |= dict.fromkeys(alias_set, node)
            alias_set.update(node.outputs)
            aliases |= dict.fromkeys(node.outputs, alias_set)
        yield replace(node, op_type=node.op_type.removesuffix("_")) if in_place else node
    check_reads(output_names)


def _unpack_union(union: dict[str, Any]) -> tuple[str, Any]:
    (pair,) = union.items()
    return pair


def _parse_argument(union: dict[str, Any]) -> Any:
    kind, value = _unpack_union(union)
    match kind:
        case "as_none":
            return None
        case "as_tensor":
            return TensorRef(value["name"])
        case "as_name":
            return TensorRef(value)
        case "as_tensors":
            return [TensorRef(tensor["name"]) for tensor in value]
        case "as_sym_int":
            return _parse_argument(value)
        case "as_sym_ints":
            return list(map(_parse_argument, value))
        case "as_float":
            return float(value)  # Infinity is serialized as a string.
    return value


def _get_size_hint(size: dict[str, Any]) -> int:
    return int(size["as_int"] if "as_int" in size else size["as_expr"]["hint"]["as_int"])
