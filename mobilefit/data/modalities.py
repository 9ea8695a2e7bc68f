"""The inputs of a multimodal network, each with a name and a transform."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from mobilefit.data.audio import Spectrogram, load_spectrogram
from mobilefit.data.images import load_pixels
from mobilefit.data.preprocess import Preprocess
from mobilefit.encoding import stored_as

MAX_MODALITIES = 8
MODALITY_NAME_PATTERN = r"[A-Za-z][A-Za-z0-9_]{0,31}"
"""A modality's name is also a tensor name, and a function name in the code snippets."""

ModalityKind = Literal["image", "audio", "vector"]
Records = NDArray[Any]
"""Decoded samples: image pixels, or a structured array with one field per modality."""
ModalitySource = Path | tuple[float, ...]


@stored_as("Vector", "mean std")
@dataclass(frozen=True)
class Vector:
    """Standardizes each feature as `(value - mean) / std`, and shapes the result as a 1x1 feature map."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.mean), 1, 1

    @property
    def record_dtype(self) -> np.dtype[Any]:
        # float64, since a timestamp or a coordinate may differ from its mean only in its last digits.
        return np.dtype((np.float64, (len(self.mean),)))

    def normalize(self, values: NDArray[np.float64]) -> NDArray[np.float32]:
        return ((values - self.mean) / self.std).astype(np.float32)[:, :, None, None]


ModalityTransform = Preprocess | Spectrogram | Vector


@stored_as("Modality", "name columns recipe")
@dataclass(frozen=True)
class Modality:
    name: str
    columns: tuple[str, ...]
    """The modality's columns in the paired table."""
    recipe: ModalityTransform

    @property
    def kind(self) -> ModalityKind:
        if isinstance(self.recipe, Preprocess):
            return "image"
        return "audio" if isinstance(self.recipe, Spectrogram) else "vector"

    def decode(self, source: ModalitySource) -> NDArray[Any]:
        if isinstance(self.recipe, Vector):
            return np.array(source)
        assert isinstance(source, Path)
        if isinstance(self.recipe, Spectrogram):
            return load_spectrogram(source, self.recipe)
        return load_pixels(source, self.recipe)


@stored_as("Modalities", "members label_column")
@dataclass(frozen=True)
class Modalities:
    members: tuple[Modality, ...]
    """In the order of the network's inputs."""
    label_column: str | None = None

    @property
    def record_dtype(self) -> np.dtype[Any]:
        return np.dtype([(modality.name, modality.recipe.record_dtype) for modality in self.members])

    def to_inputs(self, records: Records) -> list[NDArray[np.float32]]:
        return [modality.recipe.normalize(records[modality.name]) for modality in self.members]

    def decode(self, sources: Sequence[ModalitySource]) -> Records:
        """Decode one sample's `sources`, one per modality, into a batch of size 1."""
        decoded = tuple(modality.decode(source) for modality, source in zip(self.members, sources, strict=True))
        return np.array([decoded], self.record_dtype)

    def to_json(self) -> dict[str, Any]:
        inputs = [{"kind": modality.kind} | asdict(modality) for modality in self.members]
        return {"inputs": inputs, "label_column": self.label_column}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Modalities:
        return cls(tuple(map(_parse_modality, fields["inputs"])), fields["label_column"])


InputTransform = Preprocess | Modalities
"""Converts decoded samples to a network's inputs."""


def _parse_modality(fields: Mapping[str, Any]) -> Modality:
    parsers: dict[str, Callable[[Any], ModalityTransform]] = {
        "image": Preprocess.from_json,
        "audio": lambda recipe: Spectrogram(**recipe),
        "vector": lambda recipe: Vector(tuple(recipe["mean"]), tuple(recipe["std"])),
    }
    return Modality(fields["name"], tuple(fields["columns"]), parsers[fields["kind"]](fields["recipe"]))
