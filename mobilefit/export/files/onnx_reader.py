"""Reads an ONNX file's operators and shapes."""

import math
from pathlib import Path
from typing import Any

import onnx
from onnx import external_data_helper, helper, shape_inference

from mobilefit.errors import MobilefitError
from mobilefit.export.files.operator_graph import LinearOp, Operator, OperatorGraph, OpRegistry, Tensor
from mobilefit.importers.source_model import check_model_size, resolve_model_file
from mobilefit.networks.ops import Shape


def _count_conv_macs(x: Shape, w: Shape, y: Shape) -> int:
    return math.prod(y) * math.prod(w[1:])


def _count_matmul_macs(x: Shape, w: Shape, y: Shape) -> int:
    return math.prod(y) * x[-1]


_REGISTRY = OpRegistry(
    linear={
        "Conv": LinearOp((1, 2), _count_conv_macs),
        "ConvInteger": LinearOp((1,), _count_conv_macs),
        "QLinearConv": LinearOp((3, 8), _count_conv_macs),
        "ConvTranspose": LinearOp((1, 2), lambda x, w, y: math.prod(x) * math.prod(w[1:])),
        "Gemm": LinearOp((1, 2), lambda x, w, y: y[0] * math.prod(w)),
        "MatMul": LinearOp((1,), _count_matmul_macs),
        "MatMulInteger": LinearOp((1,), _count_matmul_macs),
        "QLinearMatMul": LinearOp((3,), _count_matmul_macs),
    },
    elementwise={
        *("Add", "Sub", "Mul", "Div", "PRelu"),
        *("BatchNormalization", "LayerNormalization", "InstanceNormalization", "GroupNormalization"),
    },
    passthrough={"Identity", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast"}
    | {"QuantizeLinear", "DequantizeLinear"},
    probability={"Softmax", "Sigmoid", "com.microsoft.QLinearSoftmax", "com.microsoft.QLinearSigmoid"},
    other=frozenset(
        """Abs ArgMax AveragePool Celu Clip Concat ConstantOfShape Cos DepthToSpace DynamicQuantizeLinear Elu Equal Erf
        Exp Expand Gather Gelu GlobalAveragePool GlobalMaxPool HardSigmoid HardSwish LRN LeakyRelu Log LogSoftmax Max
        MaxPool Min Mish Neg Pad Pow Reciprocal ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum Relu Resize Selu
        Shape Sin Slice Softplus Softsign SpaceToDepth Split Sqrt Sum Tanh Tile TopK Transpose Where
        com.microsoft.QLinearAdd com.microsoft.QLinearMul com.microsoft.QLinearConcat
        com.microsoft.QLinearAveragePool com.microsoft.QLinearGlobalAveragePool""".split()  # noqa: SIM905
    ),
)


def inline_external_data(content: bytes, path: Path) -> bytes:
    """Inline the external data of the model `content`, read from `path`, so that a runtime needs no other file."""
    model = onnx.load_model_from_string(content)
    if not model.graph.node:
        raise ValueError("its graph is empty")
    tensors = filter(external_data_helper.uses_external_data, external_data_helper._get_all_tensors(model))
    locations = {external_data_helper.ExternalDataInfo(tensor).location for tensor in tensors}
    if not locations:
        return content
    check_model_size(str(path), sum(resolve_model_file(path.parent, name).stat().st_size for name in locations))
    try:
        external_data_helper.load_external_data_for_model(model, str(path.parent))
    except (onnx.checker.ValidationError, OSError) as error:
        cause = " ".join(str(error).split())
        raise MobilefitError(f"Cannot read the weights of {path}: {cause}\nCopy them into its directory.") from error
    return bytes(model.SerializeToString())


def find_dynamic_axes(content: bytes) -> list[int]:
    """The dynamic axes of the first input of the model `content`, except the batch axis."""
    dims = _get_inputs(onnx.load_model_from_string(content))[0].type.tensor_type.shape.dim
    return [axis for axis, dim in enumerate(dims) if axis and dim.dim_value <= 0]


def set_input_size(content: bytes, size: int) -> bytes:
    model = onnx.load_model_from_string(content)
    for axis in find_dynamic_axes(content):
        _get_inputs(model)[0].type.tensor_type.shape.dim[axis].dim_value = size
    return bytes(model.SerializeToString())


def read_graph(content: bytes) -> OperatorGraph:
    model = onnx.load_model_from_string(content)
    for value in _get_inputs(model):
        for batch_dim in value.type.tensor_type.shape.dim[:1]:
            batch_dim.dim_value = max(batch_dim.dim_value, 1)
    del model.graph.value_info[:]  # These shapes still have the dynamic batch axis.
    for value in model.graph.output:
        value.type.tensor_type.ClearField("shape")
    try:
        graph = shape_inference.infer_shapes(model, data_prop=True).graph
    except (shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ValueError(" ".join(str(error).split())) from error
    tensors = {value.name: _read_tensor(value) for value in (*graph.input, *graph.value_info, *graph.output)}
    for weight in graph.initializer:
        tensors[weight.name] = Tensor(tuple(weight.dims), _get_dtype(weight.data_type), is_constant=True)
    operators = []
    for node in graph.node:
        op_type = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        name = node.name or node.output[0]
        operators.append(Operator(name, op_type, tuple(node.input), tuple(filter(None, node.output))))
    inputs, outputs = (tuple(value.name for value in values) for values in (_get_inputs(model), graph.output))
    return OperatorGraph(operators, tensors, inputs, outputs, _REGISTRY)


def _get_inputs(model: Any) -> list[Any]:
    """Older files list their initializers as inputs too."""
    initializer_names = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in initializer_names]


def _read_tensor(value_info: Any) -> Tensor:
    tensor_type = value_info.type.tensor_type
    shape = tuple(dim.dim_value for dim in tensor_type.shape.dim)
    is_static = tensor_type.HasField("shape") and all(size > 0 for size in shape)
    return Tensor(shape if is_static else None, _get_dtype(tensor_type.elem_type))


def _get_dtype(data_type: int) -> str | None:
    return helper.tensor_dtype_to_np_dtype(data_type).name if data_type else None
