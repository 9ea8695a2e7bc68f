"""A model file's operators and their costs, in any format. None stands for an unknown value."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mobilefit.export.lowering import Precision
from mobilefit.networks.ops import Shape


@dataclass(frozen=True)
class Tensor:
    shape: Shape | None
    dtype: str | None
    is_constant: bool = False

    @property
    def size(self) -> int | None:
        return None if self.shape is None else math.prod(self.shape)

    @property
    def nbytes(self) -> int | None:
        return None if self.size is None or not self.dtype else self.size * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Operator:
    name: str
    op_type: str
    inputs: tuple[str, ...]
    """An omitted optional input is ""."""
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class LinearOp:
    """An operator type that multiplies its data input by weights."""

    param_indices: tuple[int, ...]
    """The input indices of the weights and of any bias."""
    count_macs: Callable[[Shape, Shape, Shape], int]
    """Takes the shapes of the data, the weights and the output."""
    data_index: int = 0


@dataclass(frozen=True)
class OpRegistry:
    """A format's known operator types, by category. Only `linear` ones have MACs."""

    linear: Mapping[str, LinearOp]
    elementwise: Collection[str]
    """Their first three inputs may be parameters."""
    passthrough: Collection[str]
    """They change only the shape or the dtype."""
    probability: Collection[str]
    """They output probabilities."""
    other: Collection[str]

    def __contains__(self, op_type: str) -> bool:
        categories = self.linear, self.elementwise, self.passthrough, self.probability, self.other
        return any(op_type in category for category in categories)


@dataclass(frozen=True)
class Layer:
    name: str
    op_type: str
    shape: Shape | None
    """The first output's shape, in the file's layout and without the batch dimension."""
    macs: int | None
    """Per image."""
    params: int | None
    activation_bytes: int | None
    """The size of all tensors that are live while it runs."""


@dataclass(frozen=True)
class OperatorGraph:
    operators: Sequence[Operator]
    tensors: Mapping[str, Tensor]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    registry: OpRegistry

    def get_tensor(self, name: str) -> Tensor:
        return self.tensors.get(name, Tensor(None, None))

    @cached_property
    def precision(self) -> Precision:
        """The dtype with the most constant elements."""
        counts = dict.fromkeys(("float32", "float16", "int8", "uint8"), 0)
        for tensor in self.tensors.values():
            if tensor.is_constant and tensor.dtype in counts:
                counts[tensor.dtype] += tensor.size or 0
        dtype = max(counts, key=counts.__getitem__)
        return "float32" if dtype == "float32" else "float16" if dtype == "float16" else "int8"

    def has_probability_output(self, output_index: int) -> bool:
        return self.find_final_op_type(output_index) in self.registry.probability

    def find_final_op_type(self, output_index: int) -> str:
        """The type of the last operator that changes the values of the output at `output_index`, or ""."""
        name = self.outputs[output_index]
        for operator in reversed(self.operators):
            if name in operator.outputs:
                if operator.op_type not in self.registry.passthrough:
                    return operator.op_type
                name = operator.inputs[0]
        return ""

    def list_layers(self) -> tuple[Layer, ...]:
        """The operators with their costs, except those whose inputs are all constant."""
        constants = {"", *(name for name, tensor in self.tensors.items() if tensor.is_constant)}
        operators = []
        for operator in self.operators:
            if constants.issuperset(operator.inputs):
                constants.update(operator.outputs)
            else:
                operators.append(operator)
        last_consumers = {name: operator for operator in operators for name in operator.inputs}
        live, layers = set(self.inputs), []
        for operator in operators:
            live.update(operator.outputs)
            shape = self.get_tensor(operator.outputs[0]).shape
            costs = self._count_macs(operator), self._count_params(operator, constants)
            live_bytes = sum_optional(self.get_tensor(name).nbytes for name in live)
            layers.append(Layer(operator.name, operator.op_type, shape and (shape[1:] or shape), *costs, live_bytes))
            live = {name for name in live if last_consumers.get(name, operator) is not operator or name in self.outputs}
        return tuple(layers)

    def _count_macs(self, operator: Operator) -> int | None:
        if not (linear := self.registry.linear.get(operator.op_type)):
            return 0 if operator.op_type in self.registry else None
        names = operator.inputs[linear.data_index], operator.inputs[linear.param_indices[0]], operator.outputs[0]
        x, weight, y, image = (self.get_tensor(name).shape for name in (*names, self.inputs[0]))
        return linear.count_macs(x, weight, y) // image[0] if x and weight and y and image else None

    def _count_params(self, operator: Operator, constants: Collection[str]) -> int | None:
        if operator.op_type not in self.registry:
            return None
        linear = self.registry.linear.get(operator.op_type)
        indices = linear.param_indices if linear else range(3) if operator.op_type in self.registry.elementwise else ()
        names = [name for index, name in enumerate(operator.inputs) if index in indices and name and name in constants]
        return sum_optional(size for name in names if (size := self.get_tensor(name).size) != 1 or linear)


def sum_optional(values: Iterable[int | None]) -> int | None:
    """The sum of `values`, or None if any is None."""
    terms = list(values)
    return None if None in terms else sum(filter(None, terms))
