"""TensorFlow Lite's standard metadata for an image classifier, as MediaPipe and Android Studio read it.

Each table of metadata_schema.fbs is written as {field number: value}. LiteRT ships no generated classes for it, and
the packages that do are unmaintained (tflite-support) or large (mediapipe).
"""

import io
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from mobilefit.data.preprocess import Preprocess
from mobilefit.export.tflite.model_builder import FlatbufferBuilder
from mobilefit.export.tflite.model_extender import EmbeddedModel

_LABELS_FILE = "labels.txt"
# Members of the schema's enums and unions.
_FEATURE_PROPERTIES, _IMAGE_PROPERTIES, _RGB, _NORMALIZATION_OPTIONS, _TENSOR_AXIS_LABELS = 1, 2, 1, 1, 2


def build_classifier_metadata(name: str, preprocess: Preprocess | None, output_name: str, has_labels: bool) -> bytes:
    """The metadata of model `name`, with `preprocess` if known, `output_name`, and a labels file if `has_labels`."""
    image: dict[int, Any] = {0: "image", 3: {0: _IMAGE_PROPERTIES, 1: {0: _RGB}}}  # name, content
    if preprocess:
        mean, std = (np.float32(255 * np.array(values)) for values in (preprocess.mean, preprocess.std))
        image[1] = (  # description
            f"Resize the short side to {int(preprocess.size / preprocess.crop_pct)} ({preprocess.interpolation}) "
            f"and crop the centre to {preprocess.size}."
        )
        image[4] = [{0: _NORMALIZATION_OPTIONS, 1: {0: mean, 1: std}}]  # process_units
    output: dict[int, Any] = {0: output_name, 3: {0: _FEATURE_PROPERTIES, 1: {}}}  # name, content
    if has_labels:
        output[6] = [{0: _LABELS_FILE, 2: _TENSOR_AXIS_LABELS}]  # associated_files
    subgraph = {2: [image], 3: [output]}  # input_tensor_metadata, output_tensor_metadata
    model = {0: name, 3: [subgraph], 7: "1.0.0"}  # name, subgraph_metadata, min_parser_version
    builder = FlatbufferBuilder()
    builder.Finish(_pack_value(builder, model), file_identifier=b"M001")
    return bytes(builder.Output())


def add_metadata_entries(content: bytes, entries: Mapping[str, bytes], labels_content: bytes) -> bytes:
    """Add or replace the metadata `entries` of the model `content`, and append any `labels_content` as a zip file."""
    base = EmbeddedModel(content)
    model = schema.ModelT(version=base.model.Version(), description=base.model.Description())
    fields = "OperatorCodes", "Subgraphs", "Buffers", "SignatureDefs", "Metadata"
    tables = (base.get_tables(base.model, field) for field in fields)
    model.operatorCodes, model.subgraphs, model.buffers, model.signatureDefs, base_entries = tables
    model.metadata = [entry for entry in base_entries if entry.name.decode() not in entries]
    for name, value in entries.items():
        model.metadata.append(schema.MetadataT(name=name, buffer=len(model.buffers)))
        model.buffers.append(schema.BufferT(data=np.frombuffer(value, np.uint8)))
    builder = FlatbufferBuilder(len(content) + sum(map(len, entries.values())) + 8 * len(model.buffers) + 4096)
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    file = io.BytesIO()
    file.write(builder.Output())
    if labels_content:
        # Uncompressed, since readers access it in place. ZipInfo's default date is constant.
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(zipfile.ZipInfo(_LABELS_FILE), labels_content)
    return file.getvalue()


def _pack_value(builder: Any, value: Any) -> Any:
    """Pack a string, a float vector, a list of tables or a table, and return its offset. Scalar fields are bytes."""
    if isinstance(value, str):
        return builder.CreateString(value, errors="replace")
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        offsets = [_pack_value(builder, table) for table in value]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    children = {field: _pack_value(builder, child) for field, child in value.items() if not isinstance(child, int)}
    builder.StartObject(max(value, default=-1) + 1)
    for field, child in value.items():
        if field in children:
            builder.PrependUOffsetTRelativeSlot(field, children[field], 0)
        else:
            builder.PrependUint8Slot(field, child, 0)
    return builder.EndObject()
