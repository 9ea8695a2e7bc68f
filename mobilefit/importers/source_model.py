"""File access and the result type that all formats' readers share."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mobilefit.errors import MobilefitError
from mobilefit.importers.conversion import MAX_MODEL_BYTES
from mobilefit.importers.metadata import ModelMetadata
from mobilefit.storage import translate_read_errors


@dataclass(frozen=True)
class SourceModel:
    outputs: list[Any]
    metadata: ModelMetadata = field(default_factory=ModelMetadata)


def read_model_file(path: Path) -> bytes:
    with translate_read_errors(path):
        check_model_size(str(path), path.stat().st_size)
        content = path.read_bytes()
    if content.startswith(b"version https://git-lfs"):
        raise MobilefitError(f"{path} is a Git LFS pointer, not the model. Run `git lfs pull`.")
    return content


def check_model_size(model_name: str, size_bytes: int) -> None:
    if size_bytes > MAX_MODEL_BYTES:
        raise MobilefitError(f"{model_name} is over {MAX_MODEL_BYTES / 1e9:g} GB, the limit including weights.")


def resolve_model_file(directory: Path, name: str | Path) -> Path:
    """Resolve `name`, following symlinks. Raises MobilefitError unless it is a file inside `directory`."""
    path = (directory / name).resolve()
    if not path.is_relative_to(directory.resolve()):
        hint = "Copy the file itself into that directory."
        raise MobilefitError(f"The model refers to {str(name)!r}, which resolves to a path outside {directory}. {hint}")
    if not path.is_file():
        raise MobilefitError(f"The model needs the file {str(name)!r}, which is not in {directory}. Copy it there.")
    return path
