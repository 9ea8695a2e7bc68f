"""Reads an ONNX file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
from onnx import helper, numpy_helper

from mobilefit.errors import MobilefitError
from mobilefit.importers.conversion import SourceNode, TensorRef, check_node_count, convert_nodes
from mobilefit.importers.import_graph import ImportGraph, Tensor
from mobilefit.importers.metadata import read_onnx_metadata
from mobilefit.importers.onnx.handlers import HANDLERS, LEGACY_HANDLERS
from mobilefit.importers.source_model import SourceModel, check_model_size, read_model_file, resolve_model_file
from mobilefit.storage import translate_read_errors

_MIN_OPSET = 7
_DEFAULT_DOMAINS = ("", "ai.onnx")


def read_onnx_file(path: Path, resolution: int | None) -> SourceModel:
    model = onnx.load_model_from_string(read_model_file(path))
    _load_external_weights(model, path)
    return read_onnx(str(path), model, resolution)


def read_onnx(model_name: str, model: Any, resolution: int | None) -> SourceModel:
    """Convert the ModelProto `model`, named `model_name` in errors. `resolution` fills a dynamic input size."""
    if not model.graph.node:
        raise ValueError("the graph has no nodes")
    metadata, import_graph = read_onnx_metadata(model), ImportGraph()
    constants = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in constants]
    input_dims = [value.type.tensor_type.shape.dim for value in inputs]
    shapes = [[dim.dim_value if dim.dim_value > 0 else None for dim in dims] for dims in input_dims]
    image = import_graph.add_image(model_name, shapes, resolution or metadata.resolution)
    return SourceModel(convert_graph(model_name, model, import_graph, {inputs[0].name: image}), metadata)


def convert_graph(model_name: str, model: Any, import_graph: ImportGraph, inputs: Mapping[str, Tensor]) -> list[Any]:
    """Add `model`'s nodes to `import_graph`, reading `inputs`, and return its outputs. Errors name `model_name`."""
    graph = model.graph
    check_node_count(model_name, len(graph.node))
    opset = max((entry.version for entry in model.opset_import if entry.domain in _DEFAULT_DOMAINS), default=_MIN_OPSET)
    if opset < _MIN_OPSET:
        raise MobilefitError(f"{model_name} has opset {opset}. Export it again with {_MIN_OPSET} or later.")
    handlers = {**HANDLERS, **{op: handler for op, changed_in, handler in LEGACY_HANDLERS if opset < changed_in}}
    values = {tensor.name: _to_array(tensor) for tensor in graph.initializer} | dict(inputs)
    output_names = [output.name for output in graph.output]
    return convert_nodes(model_name, import_graph, list(map(_parse_node, graph.node)), handlers, values, output_names)


def _parse_node(node: Any) -> SourceNode:
    attributes = {attribute.name: _parse_attribute(attribute) for attribute in node.attribute}
    if node.op_type == "Split":
        attributes["num_outputs"] = len(node.output)
    op_type = node.op_type if node.domain in _DEFAULT_DOMAINS else f"{node.domain}.{node.op_type}"
    arguments = [TensorRef(name) if name else None for name in node.input]
    return SourceNode(node.name or "".join(node.output[:1]), op_type, arguments, list(node.output), attributes)


def _parse_attribute(attribute: Any) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return _to_array(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _to_array(tensor: Any) -> Any:
    # `to_array` would otherwise open any path that the tensor names.
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise ValueError(f"the data of {tensor.name!r} is in an external file")
    return numpy_helper.to_array(tensor)


def _load_external_weights(model: Any, path: Path) -> None:
    total_bytes = 0
    attribute_tensors = (field.t for node in model.graph.node for field in node.attribute if field.HasField("t"))
    for tensor in (*model.graph.initializer, *attribute_tensors):
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            continue
        external_data = {entry.key: entry.value for entry in tensor.external_data}
        weights_path = resolve_model_file(path.parent, external_data["location"])
        with translate_read_errors(weights_path), weights_path.open("rb") as file:
            offset, size_bytes = int(external_data.get("offset", 0)), weights_path.stat().st_size
            length = int(external_data.get("length", size_bytes - offset))
            if not 0 <= offset <= offset + length <= size_bytes:
                raise MobilefitError(f"{weights_path} is shorter than {path.name} declares. Copy both files again.")
            total_bytes += length
            check_model_size(str(path), total_bytes)
            file.seek(offset)
            tensor.raw_data, tensor.data_location = file.read(length), onnx.TensorProto.DEFAULT
