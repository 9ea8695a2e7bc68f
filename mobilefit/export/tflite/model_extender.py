"""Extends a serialized TFLite model without unpacking it, which would take as long as writing it did.

A flatbuffer's offsets are relative and point forwards. So the base model is embedded whole at the end of the new one,
whose tables point into it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from mobilefit.export.tflite.model_builder import BUFFER_ALIGNMENT, ModelBuilder, read_opcodes

_LENGTH_PREFIX_BYTES = 4


class EmbeddedModel:
    """The base model. An instance can be packed into only one builder."""

    def __init__(self, content: bytes) -> None:
        self._content, self._start_offset = content, 0
        self.model = schema.Model.GetRootAs(content)

    def get_tables(self, parent: Any, field: str) -> list[Any]:
        """Proxies, for the schema's object API, of the tables in the vector `field` of table `parent`."""
        count = getattr(parent, f"{field}Length")()
        return [_TableProxy(self, getattr(parent, field)(index)) for index in range(count)]

    def get_offset(self, builder: Any, position: int) -> int:
        """The offset in `builder`, counted from its end, of byte `position`. The first call embeds the model."""
        if not self._start_offset:
            builder.Prep(BUFFER_ALIGNMENT, len(self._content))
            self._start_offset = builder.CreateByteVector(self._content) - _LENGTH_PREFIX_BYTES
        return self._start_offset - position


@dataclass(frozen=True)
class _TableProxy:
    base: EmbeddedModel
    table: Any

    @property
    def data(self) -> Any:
        """A buffer's contents, used to size the builder."""
        return self.table.DataAsNumpy() if self.table.DataLength() else b""

    @property
    def name(self) -> bytes:
        return bytes(self.table.Name())

    def Pack(self, builder: Any) -> int:
        return self.base.get_offset(builder, self.table._tab.Pos)


class ModelExtender(ModelBuilder):
    """Adds operators before or after those of a model written by mobilefit, reusing its tensors and weights."""

    def __init__(self, content: bytes) -> None:
        super().__init__()
        base = EmbeddedModel(content)
        model, subgraph = base.model, base.model.Subgraphs(0)
        self.tensors, self._buffers = base.get_tables(subgraph, "Tensors"), base.get_tables(model, "Buffers")
        self.op_versions = {name: model.OperatorCodes(i).Version() for i, name in enumerate(read_opcodes(model))}
        self.base_input, self._base_outputs = int(subgraph.Inputs(0)), subgraph.OutputsAsNumpy().tolist()
        self._base_operators = base.get_tables(subgraph, "Operators")

    def add_base_operators(self) -> None:
        self._operators += self._base_operators

    def dequantize_output(self, index: int, spec: Mapping[str, Any], name: str) -> int:
        """The base model's output `index`, dequantized to a tensor `name` if its `spec` says that it is int8."""
        output: int = self._base_outputs[index]
        if spec["type"] != "int8":
            return output
        return self.add_operator("DEQUANTIZE", 2, [output], self.add_tensor(name, spec["shape"], "float32"))
