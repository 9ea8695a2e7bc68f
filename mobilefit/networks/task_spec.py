"""The stored part of a task: what a network's inputs and outputs mean. `mobilefit.tasks` has the behavior."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Self

from mobilefit.data.modalities import InputTransform, Modalities
from mobilefit.data.preprocess import Preprocess
from mobilefit.encoding import stored_as
from mobilefit.networks.graph import Graph
from mobilefit.networks.ops import Shape
from mobilefit.networks.validation import check_modalities

OUTPUT_SECTION_KEY = "output"


@dataclass(frozen=True)
class TaskSpec:
    """The defaults describe one image input and one output vector with a value per label."""

    section_key: ClassVar[str]
    """The key of this specification in checkpoints, manifests and embedded metadata."""
    json_prefix: ClassVar[str] = "{"
    """How the section's JSON starts. It rules out other tools' ONNX metadata under the same key."""
    class_output_index: ClassVar[int] = 0
    checkpoint_version: ClassVar[int] = 3
    """The first format version whose readers do not take this task's checkpoints for a classifier's."""
    manifest_version: ClassVar[int] = 2
    """The same for manifests."""

    @classmethod
    def from_json(cls, section: Mapping[str, Any]) -> Self:
        return cls(**section)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def sections(self) -> dict[str, Any]:
        return {self.section_key: self.to_json()}

    @property
    def fingerprint_parts(self) -> tuple[object, ...]:
        """What a network's fingerprint hashes besides its graph, input transform and labels."""
        return (self,)

    def validate(self) -> None:
        """Raise ValueError for an invalid field."""

    def get_input_transform(self, preprocess: Preprocess | None) -> InputTransform:
        if preprocess is None:
            raise ValueError("the preprocessing is missing")
        return preprocess

    def get_input_shapes(self, preprocess: Preprocess | None) -> list[Shape]:
        return [preprocess.shape] if preprocess else []

    def get_output_shapes(self, label_count: int) -> list[Shape]:
        return [(label_count,)]

    def adapt_to_graph(self, graph: Graph) -> Self:
        """The specification for `graph`, which may differ from this one's graph in resolution."""
        return self


@stored_as("ClassificationSpec")
@dataclass(frozen=True)
class ClassificationSpec(TaskSpec):
    """The default task. It adds nothing to hashes, and a release that ignores its section reads it correctly."""

    section_key = ""
    checkpoint_version = manifest_version = 1

    @property
    def sections(self) -> dict[str, Any]:
        return {OUTPUT_SECTION_KEY: {"kind": "classes"}}

    @property
    def fingerprint_parts(self) -> tuple[object, ...]:
        return ()


@stored_as("FusionSpec", "modalities")
@dataclass(frozen=True)
class FusionSpec(TaskSpec):
    """Classification with one input per modality."""

    section_key = "modalities"
    json_prefix = '{"inputs"'
    checkpoint_version, manifest_version = 2, 1

    modalities: Modalities

    @classmethod
    def from_json(cls, section: Mapping[str, Any]) -> Self:
        return cls(Modalities.from_json(section))

    def to_json(self) -> dict[str, Any]:
        return self.modalities.to_json()

    @property
    def fingerprint_parts(self) -> tuple[object, ...]:
        return ()  # The modalities are hashed as the input transform.

    def validate(self) -> None:
        check_modalities(self.modalities)

    def get_input_transform(self, preprocess: Preprocess | None) -> InputTransform:
        return self.modalities

    def get_input_shapes(self, preprocess: Preprocess | None) -> list[Shape]:
        return [modality.recipe.shape for modality in self.modalities.members]
