"""Reads a float TFLite file."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from mobilefit.errors import MobilefitError
from mobilefit.importers.conversion import SourceNode, TensorRef, check_node_count, convert_nodes
from mobilefit.importers.import_graph import ImportGraph
from mobilefit.importers.metadata import read_tflite_metadata
from mobilefit.importers.source_model import SourceModel
from mobilefit.importers.tflite.handlers import HANDLERS


def read_tflite(model_name: str, content: bytes, resolution: int | None) -> SourceModel:
    """Convert the flatbuffer `content`, named `model_name` in errors. `resolution` fills a dynamic input size."""
    if content[4:8] != b"TFL3":
        raise ValueError("the TFL3 file identifier is missing")
    model = schema.Model.GetRootAs(content)
    graph = model.Subgraphs(0)
    check_node_count(model_name, max(graph.OperatorsLength(), graph.TensorsLength() // 4))
    tensors = [graph.Tensors(index) for index in range(graph.TensorsLength())]
    if any(tensor.Type() in (schema.TensorType.INT8, schema.TensorType.INT4) for tensor in tensors):
        raise MobilefitError(
            f"{model_name} is already quantized, and only float TFLite files can be imported.\n"
            "Pass the float model that it was quantized from."
        )
    metadata, import_graph, inputs = read_tflite_metadata(content), ImportGraph(), graph.InputsAsNumpy().tolist()
    values: dict[str, Any] = {str(index): _read_constant(model, tensor) for index, tensor in enumerate(tensors)}
    values = {key: value for key, value in values.items() if value is not None}
    shapes = [_get_dynamic_shape(tensors[index]) for index in inputs]
    values[str(inputs[0])] = import_graph.add_image(model_name, shapes, resolution or metadata.resolution)
    operators = map(graph.Operators, range(graph.OperatorsLength()))
    nodes = [node for operator in operators for node in _parse_operator(model, operator, tensors)]
    output_names = list(map(str, graph.OutputsAsNumpy()))
    return SourceModel(convert_nodes(model_name, import_graph, nodes, HANDLERS, values, output_names), metadata)


def _get_dynamic_shape(tensor: Any) -> list[int | None]:
    sizes = tensor.ShapeSignatureAsNumpy() if tensor.ShapeSignatureLength() else _get_static_shape(tensor)
    return [int(size) if size > 0 else None for size in sizes]


def _get_static_shape(tensor: Any) -> list[int]:
    return list(tensor.ShapeAsNumpy()) if tensor.ShapeLength() else []


def _read_constant(model: Any, tensor: Any) -> Any:
    buffer = model.Buffers(tensor.Buffer())
    if not buffer.DataLength():
        return None
    dtype = np.dtype(_get_enum_name(schema.TensorType, tensor.Type()).lower())
    return np.frombuffer(buffer.DataAsNumpy(), dtype).reshape(_get_static_shape(tensor))


def _parse_operator(model: Any, operator: Any, tensors: list[Any]) -> Iterator[SourceNode]:
    """Yield `operator`, then its fused activation as a separate node."""
    opcode = model.OperatorCodes(operator.OpcodeIndex())
    op_type = _get_enum_name(schema.BuiltinOperator, max(opcode.BuiltinCode(), opcode.DeprecatedBuiltinCode()))
    if op_type == "CUSTOM":
        op_type = f"CUSTOM {opcode.CustomCode().decode()}"
    inputs = [int(index) for index in operator.InputsAsNumpy()] if operator.InputsLength() else []
    outputs = [str(index) for index in operator.OutputsAsNumpy()]
    options = schema.BuiltinOptionsCreator(operator.BuiltinOptionsType(), operator.BuiltinOptions())
    fields = vars(options) if options else {}
    attributes = {re.sub("(?=[A-Z])", "_", key).lower(): value for key, value in fields.items()}
    if op_type == "DEQUANTIZE" and (quantization := tensors[inputs[0]].Quantization()) and quantization.ScaleLength():
        attributes |= {"scale": quantization.Scale(0), "zero_point": quantization.ZeroPoint(0)}
    # TensorFlow joins the names of fused ops with ";".
    name = (tensors[int(outputs[0])].Name() or b"").decode(errors="replace").partition(";")[0] or f"tensor {outputs[0]}"
    arguments = [TensorRef(str(index)) if index >= 0 else None for index in inputs]
    if activation := attributes.pop("fused_activation_function", 0):
        pre_activation = f"{outputs[0]} unclamped"
        yield SourceNode(name, op_type, arguments, [pre_activation], attributes)
        activation_type = _get_enum_name(schema.ActivationFunctionType, activation)
        yield SourceNode(name, activation_type, [TensorRef(pre_activation)], outputs)
    else:
        yield SourceNode(name, op_type, arguments, outputs, attributes)


def _get_enum_name(enumeration: type, number: int) -> str:
    names = (name for name, value in vars(enumeration).items() if value == number and name.isupper())
    return next(names, f"{enumeration.__name__} {number}")
