"""Model file metadata, rejected files, and the manifests exported from imported models."""

import json
import shutil
import zipfile
from importlib.util import find_spec

import numpy as np
import onnx
import pytest

from mobilefit import api
from mobilefit.errors import MobilefitError
from mobilefit.export.lowering import Lowering, lower_graph
from mobilefit.export.model_writer import write_model
from mobilefit.export.runtimes import open_runtime
from mobilefit.importers.loading import load_network
from mobilefit.importers.model_import import import_file
from mobilefit.networks.model import Model
from tests import samples
from tests.importers.onnx_models import OnnxBuilder, assert_exports_match, make_image, run_onnx


@pytest.fixture
def plain_onnx(tmp_path):
    """An ONNX classifier that ends in a softmax and has no metadata."""
    builder = OnnxBuilder((1, 3, 32, 32))
    return builder.save(
        builder.Softmax(builder.add_classifier(builder.GlobalAveragePool(builder.add_stem()), 8, 4)),
        tmp_path / "plain.onnx",
    )


@pytest.mark.parametrize("format", ["tflite", "onnx"])
def test_exported_file_round_trips(tiny_network, tiny_checkpoint, format, tmp_path):
    file = api.export(tiny_checkpoint, target="host", format=format, precision="float32", out=tmp_path).file
    network = import_file(file.rename(tmp_path / file.name))
    assert (network.preprocess, network.labels) == (samples.PREPROCESS, samples.CLASSES)
    assert_exports_match(
        network, make_image(32), open_runtime((tmp_path / file.name).read_bytes()).run(make_image(32))[0]
    )
    assert network.graph.macs == tiny_network.graph.macs
    blocks = ["stem", "stage1.block1", "stage2.block1", "stage2.block2", "stage3.block1", "stage3.block2", "head"]
    assert list(dict.fromkeys(node.block for node in network.graph.nodes[1:])) == blocks


def test_import_falls_back_to_standard_tflite_metadata(tiny_checkpoint, tmp_path):
    content = api.export(tiny_checkpoint, target="host", precision="float32", out=tmp_path).file.read_bytes()
    (tmp_path / "standard.tflite").write_bytes(content.replace(b"\t\0\0\0mobilefit", b"\t\0\0\0otherwise"))
    network = import_file(tmp_path / "standard.tflite")
    assert (network.labels, network.preprocess.crop_pct) == (samples.CLASSES, 1)
    assert network.preprocess.std == pytest.approx(samples.PREPROCESS.std)


def test_float_export_keeps_softmax_and_null_metadata(plain_onnx, tmp_path):
    file = api.export(plain_onnx, target="host", precision="float32", out=tmp_path).file
    manifest = json.loads(file.with_name("model.json").read_text())
    assert (manifest["preprocess"], manifest["labels"]) == (None, None)
    (actual,) = open_runtime(file.read_bytes()).run(make_image(32))
    np.testing.assert_allclose(actual, run_onnx(plain_onnx.read_bytes(), make_image(32)), atol=1e-5)


def test_export_with_images_requires_normalization(plain_onnx, image_directory, tmp_path):
    with pytest.raises(MobilefitError, match="`mean` and `std`"):
        api.export(plain_onnx, target="host", data=image_directory, out=tmp_path)
    with pytest.raises(MobilefitError, match="both `mean` and `std`"):
        load_network(Model(plain_onnx, mean=(0.5,) * 3))
    model = Model(plain_onnx, mean=(0.1, 0.2, 0.3), std=(0.5,) * 3, crop_pct=0.9, interpolation="bicubic")
    result = api.export(model, target="host", precision="float32", data=image_directory, out=tmp_path)
    manifest = json.loads(result.file.with_name("model.json").read_text())
    assert list(manifest["preprocess"].values()) == [32, 0.9, "bicubic", [0.1, 0.2, 0.3], [0.5] * 3]
    assert result.accuracy.agreement == 100 and manifest["labels"] is None


def test_label_order_is_independent_of_class_directories(tiny_checkpoint, tmp_path):
    names = ("10", "2", "sand", "1")
    (tmp_path / "labels.txt").write_text("\n".join(names))
    model = Model(tiny_checkpoint, labels=tmp_path / "labels.txt")
    file = api.export(model, target="host", precision="float32", out=tmp_path).file
    assert import_file(file).labels == names
    accuracies = []
    for classes, model_file in ((names, file), (samples.CLASSES, None)):
        directory = samples.write_images(tmp_path / classes[0], 10, classes=classes)
        shutil.rmtree(directory / classes[1])
        model_file = model_file or api.export(tiny_checkpoint, target="host", precision="float32", out="plain").file
        accuracies.append(api.eval(model_file, data=directory).top1)
    assert accuracies[0] == accuracies[1] > 80


def test_wrong_label_count_is_rejected(plain_onnx, tmp_path):
    (tmp_path / "labels.txt").write_text("a\nb\n")
    with pytest.raises(MobilefitError, match="names 2 classes, but the model has 4"):
        load_network(Model(plain_onnx, labels=tmp_path / "labels.txt"))


def test_external_weights_must_be_in_model_directory(plain_onnx, tmp_path):
    directory = tmp_path / "model"
    directory.mkdir()
    onnx.save(
        onnx.load(plain_onnx), directory / "a.onnx", save_as_external_data=True, location="weights", size_threshold=0
    )
    assert import_file(directory / "a.onnx").graph.fingerprint == import_file(plain_onnx).graph.fingerprint
    (directory / "weights").rename(tmp_path / "weights")
    with pytest.raises(MobilefitError, match="needs the file 'weights'"):
        import_file(directory / "a.onnx")
    (directory / "weights").symlink_to(tmp_path / "weights")
    for location in ("weights", "../weights", str(tmp_path / "weights")):
        model = onnx.load(directory / "a.onnx", load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        (directory / "b.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(MobilefitError, match="outside"):
            import_file(directory / "b.onnx")


def test_import_enforces_file_and_tensor_size_limits(tmp_path):
    with (tmp_path / "huge.onnx").open("wb") as file:
        file.truncate(2_000_000_001)
    with pytest.raises(MobilefitError, match="over 2 GB"):
        import_file(tmp_path / "huge.onnx")
    builder = OnnxBuilder()
    with pytest.raises(MobilefitError, match="ConstantOfShape with a tensor of over"):
        import_file(builder.save(builder.Add("x", builder.ConstantOfShape([10**6] * 2)), tmp_path / "oversized.onnx"))


def write_keras_file(path, *layers):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("config.json", json.dumps({"class_name": "Sequential", "config": {"layers": layers}}))
    return path


@pytest.mark.parametrize(
    ("module", "class_name"), [("keras.layers", "Lambda"), ("mine", "Block"), ("keras.utils", "get_file")]
)
def test_unsafe_keras_layers_are_rejected_before_loading(module, class_name, tmp_path):
    layer = {"module": module, "class_name": class_name, "config": {"name": "unsafe_layer"}}
    with pytest.raises(MobilefitError, match=f"{class_name}, which could run code or open files: unsafe_layer"):
        import_file(write_keras_file(tmp_path / "model.keras", layer))


@pytest.mark.skipif(find_spec("tensorflow") is not None, reason="TensorFlow is installed")
def test_missing_tensorflow_error_names_the_extra(tmp_path):
    with pytest.raises(MobilefitError, match=r'pip install "mobilefit\[tensorflow\]"'):
        import_file(write_keras_file(tmp_path / "model.keras"))


@pytest.mark.parametrize("format", ["tflite", "onnx"])
def test_corrupt_files_raise_only_mobilefit_error(format, tmp_path):
    builder = OnnxBuilder()
    x = builder.MaxPool(
        builder.HardSwish(builder.add_stem(channels=2)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4
    )
    x = builder.Concat(x, builder.Slice(x, [0], [1], [1]), axis=1)
    content = builder.save(
        builder.add_classifier(builder.GlobalAveragePool(x), 3), tmp_path / "valid.onnx"
    ).read_bytes()
    if format == "tflite":
        lowering = Lowering("tflite", "float32")
        content = write_model(lower_graph(import_file(tmp_path / "valid.onnx").graph, lowering), lowering)
    rng, path, rejected_count = np.random.default_rng(0), tmp_path / f"corrupt.{format}", 0
    for attempt in range(300):
        corrupted = np.frombuffer(content, np.uint8).copy()
        corrupted[rng.integers(len(corrupted), size=2)] = rng.integers(256, size=2)
        path.write_bytes(corrupted[: None if attempt % 10 else rng.integers(len(corrupted))])
        try:
            import_file(path)
        except MobilefitError:
            rejected_count += 1
    assert 30 < rejected_count < 300
