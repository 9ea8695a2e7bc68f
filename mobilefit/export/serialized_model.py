"""A model file's content, with the lowered graph that it was written from."""

from dataclasses import dataclass
from typing import Any

from mobilefit.encoding import stored_as
from mobilefit.errors import MobilefitError
from mobilefit.export.lowering import Lowering
from mobilefit.export.quantization_summary import QuantizationSummary
from mobilefit.export.runtimes import open_runtime
from mobilefit.networks.graph import Graph


class AccuracyError(MobilefitError):
    """The model's outputs differ too much from the float model's, so its file is not written."""


@stored_as("Converted", "content lowered lowering quantization")
@dataclass(frozen=True)
class SerializedModel:
    content: bytes
    lowered: Graph
    lowering: Lowering
    quantization: QuantizationSummary | None = None

    @property
    def file_name(self) -> str:
        return f"model.{self.lowering.format}"

    @property
    def interface(self) -> dict[str, Any]:
        """The names, shapes, types and quantization parameters of the file's inputs and outputs."""
        return open_runtime(self.content).get_interface()
