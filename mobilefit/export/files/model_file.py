"""A .tflite or .onnx file, ready for a runtime."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mobilefit.errors import MobilefitError, format_option
from mobilefit.export.files.operator_graph import OperatorGraph
from mobilefit.export.lowering import Format
from mobilefit.export.runtimes import detect_format
from mobilefit.importers.metadata import PARSE_ERRORS, ModelMetadata, read_metadata
from mobilefit.networks.validation import RESOLUTION_RANGE
from mobilefit.storage import format_data_error


@dataclass(frozen=True)
class ModelFile:
    path: Path
    content: bytes
    """The file's bytes, with external data inlined and any dynamic height and width set."""
    metadata: ModelMetadata

    @property
    def format(self) -> Format:
        return detect_format(self.content)


def is_model_file(path: Path) -> bool:
    return path.suffix.lower() in (".tflite", ".onnx")


def load_model_file(path: Path, content: bytes, manifest_metadata: ModelMetadata, resolution: int | None) -> ModelFile:
    """Prepare `content`, read from `path`. `manifest_metadata` and `resolution` override the embedded metadata.

    Raises MobilefitError if the file is invalid, or if its input size is dynamic and no valid resolution is known.
    """
    with translate_parse_errors(path):
        if detect_format(content) == "tflite":
            from mobilefit.export.files.tflite_reader import find_dynamic_axes, set_input_size
        elif path.suffix.lower() == ".tflite":
            raise ValueError("it has no TFLite file identifier")
        else:
            from mobilefit.export.files.onnx_reader import find_dynamic_axes, inline_external_data, set_input_size

            content = inline_external_data(content, path)
        metadata = manifest_metadata.with_defaults(read_metadata(content, str(path)))
        if not find_dynamic_axes(content):
            return ModelFile(path, content, metadata)
        size = resolution or metadata.resolution or 0
        if not RESOLUTION_RANGE[0] <= size <= RESOLUTION_RANGE[1]:
            raise MobilefitError(
                f"{path} has a dynamic input size. Pass its training resolution as {format_option('resolution')} "
                f"({RESOLUTION_RANGE[0]} to {RESOLUTION_RANGE[1]})."
            )
        return ModelFile(path, set_input_size(content, size), metadata)


def read_operator_graph(content: bytes) -> OperatorGraph:
    if detect_format(content) == "tflite":
        from mobilefit.export.files.tflite_reader import read_graph
    else:
        from mobilefit.export.files.onnx_reader import read_graph
    return read_graph(content)


@contextmanager
def translate_parse_errors(path: Path) -> Iterator[None]:
    """Raise MobilefitError for any failure to parse the model file at `path`."""
    from google.protobuf.message import DecodeError

    try:
        yield
    except (*PARSE_ERRORS, DecodeError) as error:
        raise MobilefitError(
            f"{path} is damaged or not a model: {format_data_error(error)}. Copy or export it again."
        ) from error
