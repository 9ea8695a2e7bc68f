"""Assembles a TFLite flatbuffer from tensors and operators."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from mobilefit.networks.graph import Array

BUFFER_ALIGNMENT = 16
_CUSTOM_PREFIX = "CUSTOM:"
_TABLE_BYTES = 2**21  # Initial capacity for everything but the weights. A full builder doubles its size.


class FlatbufferBuilder(flatbuffers.Builder):  # type: ignore[misc]
    """Copies weights once. The base class's methods make two more copies."""

    def CreateByteVector(self, data: Array | bytes) -> int:
        """Write `data` in row-major order. An array may have any dtype and strides."""
        values = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data
        self.StartVector(1, values.nbytes, 1)
        self.head -= values.nbytes
        np.ndarray(values.shape, values.dtype, self.Bytes, self.head)[...] = values
        return int(self.EndVector())

    def Output(self) -> memoryview:
        return memoryview(self.Bytes)[self.Head() :]


@dataclass(frozen=True)
class _AlignedBuffer:
    """A `schema.BufferT` with the alignment that the schema specifies and the generated Python omits."""

    data: Array

    def Pack(self, builder: FlatbufferBuilder) -> Any:
        builder.Prep(BUFFER_ALIGNMENT, self.data.nbytes)
        vector = builder.CreateByteVector(self.data)
        schema.BufferStart(builder)
        schema.BufferAddData(builder, vector)
        return schema.BufferEnd(builder)


class ModelBuilder:
    """Builds a model of one subgraph. Methods take and return tensor indices."""

    def __init__(self) -> None:
        self.tensors: list[Any] = []
        self.op_versions: dict[str, int] = {}
        self._buffers: list[Any] = [schema.BufferT()]
        self._operators: list[Any] = []

    def add_tensor(
        self, name: str, shape: Sequence[int], dtype: str, scale: Any = None, zero_point: int = 0, axis: int = 0
    ) -> int:
        """Add a tensor. `scale` makes it quantized: one value, or one per channel along `axis`."""
        tensor = schema.TensorT(name=name, shape=list(shape), type=getattr(schema.TensorType, dtype.upper()))
        if scale is not None:
            tensor.quantization = schema.QuantizationParametersT(
                scale=np.atleast_1d(np.asarray(scale, np.float32)),
                zeroPoint=np.full(np.size(scale), zero_point, np.int64),
                quantizedDimension=axis,
            )
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def add_constant(self, name: str, value: Array, scale: Any = None, zero_point: int = 0, axis: int = 0) -> int:
        index = self.add_tensor(name, value.shape, value.dtype.name, scale, zero_point, axis)
        self.tensors[index].buffer = len(self._buffers)
        self._buffers.append(_AlignedBuffer(value))
        return index

    def add_operator(
        self, opcode: str, version: int, inputs: Sequence[int], output: int, options: str = "", **fields: Any
    ) -> int:
        """Add `opcode` at `version` from `inputs`, and return `output`. `fields` fill its `<options>Options` table."""
        self.op_versions[opcode] = max(version, self.op_versions.get(opcode, 1))
        opcode_index = list(self.op_versions).index(opcode)
        operator = schema.OperatorT(opcodeIndex=opcode_index, inputs=list(inputs), outputs=[output])
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")(**fields)
        self._operators.append(operator)
        return output

    def add_custom_operator(
        self, name: str, inputs: Sequence[int], outputs: Sequence[int], options: Mapping[str, Any]
    ) -> None:
        """Add the custom operator `name` from `inputs` to `outputs`, with `options` as a FlexBuffer."""
        self.add_operator(_CUSTOM_PREFIX + name, 1, inputs, outputs[0])
        self._operators[-1].outputs = list(outputs)
        self._operators[-1].customOptions = np.frombuffer(bytes(flexbuffers.Dumps(dict(options))), np.uint8)

    def serialize(self, inputs: Sequence[int], outputs: Sequence[int]) -> bytes:
        subgraph = schema.SubGraphT(name="main", tensors=self.tensors, operators=self._operators)
        subgraph.inputs, subgraph.outputs = list(inputs), list(outputs)
        signature = schema.SignatureDefT(signatureKey="serving_default")
        signature.inputs, signature.outputs = (
            [schema.TensorMapT(name=self.tensors[index].name, tensorIndex=index) for index in indices]
            for indices in (inputs, outputs)
        )
        model = schema.ModelT(version=3, description="mobilefit", subgraphs=[subgraph], signatureDefs=[signature])
        model.operatorCodes = [_create_operator_code(opcode, version) for opcode, version in self.op_versions.items()]
        model.buffers = self._buffers
        builder = FlatbufferBuilder(sum(memoryview(buffer.data).nbytes for buffer in self._buffers[1:]) + _TABLE_BYTES)
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())


def _create_operator_code(opcode: str, version: int) -> Any:
    entry = schema.OperatorCodeT(version=version)
    if opcode.startswith(_CUSTOM_PREFIX):
        opcode, entry.customCode = "CUSTOM", opcode.removeprefix(_CUSTOM_PREFIX)
    entry.builtinCode = getattr(schema.BuiltinOperator, opcode)
    entry.deprecatedBuiltinCode = min(entry.builtinCode, 127)
    return entry


def read_opcodes(model: Any) -> list[str]:
    """The names of the operator codes of the `schema.Model` `model`, in order."""
    builtin_names = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
    names = []
    for entry in map(model.OperatorCodes, range(model.OperatorCodesLength())):
        code = max(entry.BuiltinCode(), entry.DeprecatedBuiltinCode())
        custom_name = (entry.CustomCode() or b"").decode(errors="replace")
        names.append(_CUSTOM_PREFIX + custom_name if custom_name else builtin_names.get(code, f"operator {code}"))
    return names
