"""Embedded metadata. benchmarks/mediapipe_files.py loads the same files in MediaPipe itself."""

import io
import json
import zipfile
from dataclasses import replace

import flatbuffers
import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert import schema_py_generated as schema

from mobilefit.data.images import load_batch
from mobilefit.export.app_integration.app_files import build_app_files
from mobilefit.export.app_integration.metadata import add_metadata
from mobilefit.export.runtimes import open_runtime, run_model
from mobilefit.importers.metadata import ModelMetadata, read_metadata
from mobilefit.tasks.classification.metrics import softmax
from tests.samples import CLASSES


def read_standard_metadata(content):
    """The metadata of `content` without mobilefit's own entry, as other tools read it."""
    model = schema.Model.GetRootAs(edited := bytearray(content))
    (entry,) = (e for e in map(model.Metadata, range(model.MetadataLength())) if e.Name() == b"mobilefit")
    name = entry._tab.Indirect(entry._tab.Pos + entry._tab.Offset(4)) + 4
    edited[name] = ord("x")
    return read_metadata(bytes(edited))


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("format", ["tflite", "onnx"])
def test_file_embeds_preprocessing_and_labels(converter, format, precision):
    network, content = converter(format, precision)
    assert read_metadata(content) == ModelMetadata(network.preprocess, CLASSES, network.task_spec)


def test_metadata_stored_after_the_flatbuffer_is_read(converter):
    network, content = converter("tflite", "int8")
    model, offset = schema.ModelT.InitFromPackedBuf(content, 0), 2 * len(content)
    (buffer,) = (model.buffers[entry.buffer] for entry in model.metadata if entry.name == b"mobilefit")
    payload = bytes(buffer.data)
    buffer.data, buffer.offset, buffer.size = None, offset, len(payload)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    assert read_metadata(bytes(builder.Output()).ljust(offset) + payload) == ModelMetadata(
        network.preprocess, CLASSES, network.task_spec
    )


def test_onnx_properties_are_json(converter):
    content = converter("onnx", "int8")[1]
    onnx.checker.check_model(content)
    properties = onnxruntime.InferenceSession(content).get_modelmeta().custom_metadata_map
    assert json.loads(properties["labels"]) == list(CLASSES)
    assert json.loads(properties["preprocess"])["std"] == [0.229, 0.224, 0.225]


def test_standard_metadata_has_normalization_and_uncompressed_labels(converter):
    network, content = converter("tflite", "int8")
    standard = read_standard_metadata(content)
    assert standard.labels == CLASSES
    assert standard.preprocess.mean == pytest.approx(network.preprocess.mean)
    assert standard.preprocess.std == pytest.approx(network.preprocess.std)
    (packed,) = zipfile.ZipFile(io.BytesIO(content)).infolist()
    assert (packed.filename, packed.compress_type) == ("labels.txt", zipfile.ZIP_STORED)


def test_replacing_metadata_preserves_buffer_alignment(converter):
    network, content = converter("tflite", "float32")
    updated = add_metadata(content, replace(network, labels=tuple("猫bcd"), knows_preprocess=False))
    assert read_metadata(updated) == ModelMetadata(None, tuple("猫bcd"), network.task_spec)
    assert read_standard_metadata(updated) == ModelMetadata(None, tuple("猫bcd"))
    model = schema.Model.GetRootAs(updated)
    graph = model.Subgraphs(0)
    buffers = [model.Buffers(graph.Tensors(index).Buffer()) for index in range(graph.TensorsLength())]
    assert {buffer._tab.Vector(buffer._tab.Offset(4)) % 16 for buffer in buffers if buffer.DataLength()} == {0}
    assert model.MetadataLength() == 2


@pytest.mark.parametrize("uint8_input", [False, True])
@pytest.mark.parametrize("precision", ["float32", "float16", "int8"])
def test_mediapipe_file_matches_model_from_pixels_to_probabilities(converter, image_directory, precision, uint8_input):
    network, content = converter("tflite", precision, uint8_input)
    app_files = build_app_files(content, network)
    assert app_files.manifest_fields["mediapipe"]["takes_the_model_itself"] == (uint8_input and precision != "int8")
    adapted = app_files.files["mediapipe.tflite"]
    runtime, pixels = (
        open_runtime(adapted),
        load_batch(sorted(image_directory.glob("val/*/00?.png")), network.preprocess),
    )
    assert [tensor["type"] for (tensor,) in runtime.get_interface().values()] == ["uint8", "float32"]
    actual = np.concatenate([runtime.invoke(image[None])[0] for image in pixels])
    assert actual == pytest.approx(softmax(run_model(content, [pixels], network.preprocess)), abs=1e-4)
    assert read_standard_metadata(adapted).labels == CLASSES
    assert read_standard_metadata(adapted).preprocess.mean == (0, 0, 0)
