"""Reads the preprocessing and labels embedded in a .tflite or .onnx file."""

import io
import json
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from mobilefit.data.preprocess import Preprocess
from mobilefit.errors import MobilefitError
from mobilefit.importers.foreign_metadata import parse_image_properties, parse_literal, parse_ultralytics_properties
from mobilefit.networks.model import ChannelOrder
from mobilefit.networks.network import SPEC_TYPES, read_task_spec
from mobilefit.networks.task_spec import TaskSpec
from mobilefit.networks.validation import check_labels, check_preprocess
from mobilefit.storage import MALFORMED_DATA_ERRORS, format_data_error

MANIFEST_VERSION = TaskSpec.manifest_version
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError)
PARSE_ERRORS = (*MALFORMED_DATA_ERRORS, *_ZIP_ERRORS, ArithmeticError, struct.error, NotImplementedError)
"""The exceptions that parsing a malformed binary file raises."""
_MAX_LABELS_BYTES = 10_000_000
# Field numbers and enumerations of TensorFlow Lite's metadata_schema.fbs.
_SUBGRAPHS, _INPUTS, _OUTPUTS, _PROCESS_UNITS, _ASSOCIATED_FILES = 3, 2, 3, 4, 6
_NORMALIZATION, _TENSOR_AXIS_LABELS = 1, 2


@dataclass(frozen=True)
class ModelMetadata:
    preprocess: Preprocess | None = None
    labels: tuple[str, ...] = ()
    task_spec: TaskSpec | None = None
    default_resolution: int | None = None
    """For a dynamic input size, if there is no `preprocess`."""
    normalization: tuple[float, float] | None = None
    """The mean and std of all channels, if there is no `preprocess`."""
    channel_order: ChannelOrder | None = None
    takes_linear_light: bool = False
    is_always_rgb: bool = field(default=False, compare=False)
    """Whether the model comes from mobilefit itself, so that an option that says BGR is a mistake."""

    @property
    def resolution(self) -> int | None:
        return self.preprocess.size if self.preprocess else self.default_resolution

    def get_preprocess(self, resolution: int) -> Preprocess | None:
        """The declared preprocessing at `resolution`, or None if the normalization is unknown."""
        if self.preprocess:
            return replace(self.preprocess, size=resolution)
        return self.normalization and make_preprocess(resolution, self.normalization[:1], self.normalization[1:])

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> ModelMetadata:
        """Parse the `fields` of model.json, any of which may be absent or null. Raises ValueError if invalid."""
        preprocess, labels = fields.get("preprocess"), fields.get("labels") or []
        if not isinstance(labels, list):
            raise ValueError("the labels are not a list")
        metadata = cls(Preprocess.from_json(preprocess) if preprocess else None, tuple(labels), read_task_spec(fields))
        check_labels(metadata.labels)
        if metadata.preprocess:
            check_preprocess(metadata.preprocess)
        return metadata

    def with_defaults(self, fallback: ModelMetadata) -> ModelMetadata:
        return ModelMetadata(**{key: value or getattr(fallback, key) for key, value in vars(self).items()})


def make_preprocess(resolution: int, mean: Any, std: Any) -> Preprocess:
    """Return the preprocessing for a known `mean` and `std` alone: a full center crop, bilinear to `resolution`."""
    mean, std = ([float(value) for value in values] * (3 // len(values)) for values in (mean, std))
    preprocess = Preprocess(resolution, 1.0, "bilinear", (mean[0], mean[1], mean[2]), (std[0], std[1], std[2]))
    check_preprocess(preprocess)
    return preprocess


@contextmanager
def wrap_errors(model_name: str, format_name: str) -> Iterator[None]:
    """Turn a parser's exceptions into a MobilefitError that says `model_name` is not a valid `format_name`."""
    from google.protobuf.message import DecodeError

    try:
        yield
    except (*PARSE_ERRORS, DecodeError, RuntimeError) as error:
        message = f"{model_name} is damaged, or is not {format_name}: {format_data_error(error)}. Export it again."
        raise MobilefitError(message) from error


def read_metadata(content: bytes, model_name: str = "The model") -> ModelMetadata:
    """Read the metadata of the .tflite or .onnx `content`. Raises MobilefitError, naming `model_name`, if invalid."""
    with wrap_errors(model_name, "a model with valid metadata"):
        if content[4:8] == b"TFL3":
            return read_tflite_metadata(content)
        import onnx

        return read_onnx_metadata(onnx.load_model_from_string(content))


def read_onnx_metadata(model: Any) -> ModelMetadata:
    """Read `model`'s metadata_props, ignoring values that other tools store under the same keys."""
    prefixes = {"labels": "[", "preprocess": "{"} | {key: spec.json_prefix for key, spec in SPEC_TYPES.items()}
    fields = {}
    for entry in model.metadata_props:
        if entry.key in prefixes and entry.value.lstrip().startswith(prefixes[entry.key]):
            with suppress(ValueError):
                fields[entry.key] = json.loads(entry.value)
    metadata = ModelMetadata.from_json(fields)
    if model.producer_name == "mobilefit":
        return replace(metadata, is_always_rgb=True)
    properties = {entry.key: entry.value for entry in model.metadata_props}
    standard, ultralytics = parse_image_properties(properties), parse_ultralytics_properties(properties)
    return metadata.with_defaults(ModelMetadata(**standard)).with_defaults(ModelMetadata(**ultralytics))


def read_tflite_metadata(content: bytes) -> ModelMetadata:
    from ai_edge_litert import schema_py_generated as schema

    model = schema.Model.GetRootAs(content)
    entries = map(model.Metadata, range(model.MetadataLength()))
    buffers = {entry.Name(): model.Buffers(entry.Buffer()) for entry in entries}

    def read_buffer(name: bytes) -> bytes:
        buffer = buffers[name]
        if buffer.Offset() > 1:  # Stored after the flatbuffer, as ai-edge-quantizer does with large buffers.
            return content[buffer.Offset() : buffer.Offset() + buffer.Size()]
        return bytes(buffer.DataAsNumpy().tobytes())

    if b"mobilefit" in buffers:
        return replace(ModelMetadata.from_json(json.loads(read_buffer(b"mobilefit"))), is_always_rgb=True)
    # Ultralytics' older files also have standard metadata, whose label file holds these properties instead.
    if (ultralytics := _read_ultralytics_metadata(content)).labels:
        return ultralytics
    if b"TFLITE_METADATA" not in buffers:
        return ModelMetadata()
    standard_metadata = read_buffer(b"TFLITE_METADATA")
    graph = model.Subgraphs(0)
    resolution = int(graph.Tensors(graph.Inputs(0)).Shape(2))
    for subgraph in _FlatbufferTable(standard_metadata, 0).read_tables(_SUBGRAPHS)[:1]:
        inputs, outputs = subgraph.read_tables(_INPUTS), subgraph.read_tables(_OUTPUTS)
        preprocess = _read_normalization(inputs[0], resolution) if inputs else None
        return ModelMetadata(preprocess, _read_packed_labels(outputs[0], content) if outputs else ())
    return ModelMetadata()


def _read_ultralytics_metadata(content: bytes) -> ModelMetadata:
    """Read the properties that Ultralytics' exporter appends to the TFLite file `content`, in a zip archive."""
    with suppress(*_ZIP_ERRORS, ValueError), zipfile.ZipFile(io.BytesIO(content)) as archive:
        for member in archive.infolist():
            if member.filename in ("metadata.json", "temp_meta.txt") and member.file_size <= _MAX_LABELS_BYTES:
                text = archive.read(member).decode()
                properties = json.loads(text) if member.filename.endswith(".json") else parse_literal(text)
                if isinstance(properties, dict):
                    return ModelMetadata(**parse_ultralytics_properties(properties))
    return ModelMetadata()


def _read_normalization(tensor: _FlatbufferTable, resolution: int) -> Preprocess | None:
    for unit in tensor.read_tables(_PROCESS_UNITS):
        if unit.read_byte(0) == _NORMALIZATION:
            mean, std = ([value / 255 for value in unit.read_table(1).read_floats(field)] for field in (0, 1))
            return make_preprocess(resolution, mean, std)
    return None


def _read_packed_labels(tensor: _FlatbufferTable, content: bytes) -> tuple[str, ...]:
    """Read the first label file from the zip archive appended to `content`. Later ones are translations."""
    files = tensor.read_tables(_ASSOCIATED_FILES)
    names = [file.read_string(0) for file in files if file.read_byte(2) == _TENSOR_AXIS_LABELS]
    if not names or not zipfile.is_zipfile(io.BytesIO(content)):
        return ()
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if archive.getinfo(names[0]).file_size > _MAX_LABELS_BYTES:
            raise ValueError(f"the label file is over {_MAX_LABELS_BYTES / 1e6:g} MB")
        return tuple(line.strip() for line in archive.read(names[0]).decode("utf-8-sig").splitlines())


class _FlatbufferTable:
    """A flatbuffer table read by field number. Only mediapipe (large) and tflite-support (stale) ship this schema."""

    def __init__(self, content: bytes, pointer: int) -> None:
        from flatbuffers.table import Table

        self._table = Table(content, pointer + struct.unpack_from("<I", content, pointer)[0])

    def _get_offset(self, field: int) -> int:
        return int(self._table.Offset(4 + 2 * field))

    def _get_element_offsets(self, field: int) -> range:
        """Return the byte offset of each 4-byte element of the vector `field`."""
        if not (offset := self._get_offset(field)):
            return range(0)
        start = self._table.Vector(offset)
        return range(start, start + 4 * self._table.VectorLen(offset), 4)

    def read_byte(self, field: int) -> int:
        return int(self._table.Bytes[self._table.Pos + offset]) if (offset := self._get_offset(field)) else 0

    def read_string(self, field: int) -> str:
        return bytes(self._table.String(self._table.Pos + self._get_offset(field))).decode()

    def read_floats(self, field: int) -> list[float]:
        return [struct.unpack_from("<f", self._table.Bytes, offset)[0] for offset in self._get_element_offsets(field)]

    def read_table(self, field: int) -> _FlatbufferTable:
        return _FlatbufferTable(self._table.Bytes, self._table.Pos + self._get_offset(field))

    def read_tables(self, field: int) -> list[_FlatbufferTable]:
        return [_FlatbufferTable(self._table.Bytes, offset) for offset in self._get_element_offsets(field)]
