"""Reads a TFLite file's operators and shapes."""

import math
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from mobilefit.export.files.operator_graph import LinearOp, Operator, OperatorGraph, OpRegistry, Tensor
from mobilefit.export.runtimes import TfliteRuntime
from mobilefit.export.tflite.model_builder import read_opcodes

_DTYPES = ("float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16", "bool")
_REGISTRY = OpRegistry(
    linear={
        "CONV_2D": LinearOp((1, 2), lambda x, w, y: math.prod(y) * math.prod(w[1:])),
        "DEPTHWISE_CONV_2D": LinearOp((1, 2), lambda x, w, y: math.prod(y) * w[1] * w[2]),
        "FULLY_CONNECTED": LinearOp((1, 2), lambda x, w, y: math.prod(y) * w[-1]),
        "TRANSPOSE_CONV": LinearOp((1, 3), lambda x, w, y: math.prod(x) * math.prod(w[:-1]), data_index=2),
        # The contracted dimension, whether or not an operand is transposed.
        "BATCH_MATMUL": LinearOp((1,), lambda x, w, y: math.prod(y) * math.prod(w[-2:]) // y[-1]),
    },
    elementwise={"ADD", "SUB", "MUL", "DIV", "PRELU"},
    passthrough={"RESHAPE", "SQUEEZE", "EXPAND_DIMS", "QUANTIZE", "DEQUANTIZE", "CAST"},
    probability={"SOFTMAX", "LOGISTIC"},
    other=frozenset(
        """ABS ADD_N ARG_MAX AVERAGE_POOL_2D BATCH_TO_SPACE_ND BROADCAST_TO CONCATENATION DENSIFY DEPTH_TO_SPACE ELU
        EXP FILL GATHER GATHER_ND GELU HARD_SWISH L2_NORMALIZATION LEAKY_RELU LOCAL_RESPONSE_NORMALIZATION LOG
        LOG_SOFTMAX MAXIMUM MAX_POOL_2D MEAN MINIMUM MIRROR_PAD NEG PACK PAD PADV2 POW REDUCE_MAX REDUCE_MIN
        REDUCE_PROD RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR RSQRT SELECT SELECT_V2
        SHAPE SLICE SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V SQRT SQUARE SQUARED_DIFFERENCE STRIDED_SLICE SUM
        TANH TILE TOPK_V2 TRANSPOSE UNPACK CUSTOM:TFLite_Detection_PostProcess""".split()  # noqa: SIM905
    ),
)


def find_dynamic_axes(content: bytes) -> list[int]:
    """The dynamic axes of the first input of the model `content`, except the batch axis."""
    graph = schema.Model.GetRootAs(content).Subgraphs(0)
    tensor = graph.Tensors(graph.Inputs(0))
    return [axis for axis in range(1, tensor.ShapeSignatureLength()) if tensor.ShapeSignature(axis) < 0]


def set_input_size(content: bytes, size: int) -> bytes:
    """Set the dynamic input axes of the model `content` to `size`. Runtimes resize the other tensors to match."""
    buffer = bytearray(content)
    graph = schema.Model.GetRootAs(buffer).Subgraphs(0)
    graph.Tensors(graph.Inputs(0)).ShapeAsNumpy()[find_dynamic_axes(content)] = size
    return bytes(buffer)


def read_graph(content: bytes) -> OperatorGraph:
    model = schema.Model.GetRootAs(content)
    graph, opcodes = model.Subgraphs(0), read_opcodes(model)
    dtypes = {getattr(schema.TensorType, name.upper()): name for name in _DTYPES}
    # With a dynamic input axis, the shapes in the file are placeholders.
    resized_tensors = TfliteRuntime(content).interpreter.get_tensor_details() if find_dynamic_axes(content) else []
    shapes = {details["index"]: details["shape"].tolist() for details in resized_tensors}
    tensors = {}
    for index, tensor in enumerate(map(graph.Tensors, range(graph.TensorsLength()))):
        buffer = model.Buffers(tensor.Buffer())
        shape = tuple(shapes.get(index, map(tensor.Shape, range(tensor.ShapeLength()))))
        tensors[str(index)] = Tensor(shape, dtypes.get(tensor.Type()), buffer.DataLength() > 0 or buffer.Offset() > 1)
    operators = []
    for operator in map(graph.Operators, range(graph.OperatorsLength())):
        if operator.OutputsLength():
            name = (graph.Tensors(operator.Outputs(0)).Name() or b"").decode(errors="replace")
            operators.append(Operator(name, opcodes[operator.OpcodeIndex()], *_read_io_names(operator)))
    return OperatorGraph(operators, tensors, *_read_io_names(graph), _REGISTRY)


def _read_io_names(table: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    inputs, outputs = map(table.Inputs, range(table.InputsLength())), map(table.Outputs, range(table.OutputsLength()))
    return tuple("" if index < 0 else str(index) for index in inputs), tuple(map(str, outputs))
