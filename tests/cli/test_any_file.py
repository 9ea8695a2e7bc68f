"""`inspect`, `eval` and `predict` on files that other converters might write."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from mobilefit.data.images import load_batch
from mobilefit.data.labels import get_imagenet_labels
from mobilefit.data.preprocess import Preprocess
from mobilefit.export.files.model_file import read_operator_graph
from mobilefit.export.lowering import fuse_ops
from mobilefit.export.tflite.model_builder import ModelBuilder
from tests.samples import CLASSES, PREPROCESS

# Classifiers by mean color. Class 0 is a background class that is never predicted.
COLORS = np.array([[160, 100, 120], [105, 155, 105], [160, 150, 100], [105, 125, 165]]) / 127.5 - 1
WEIGHT = np.float32([[0, 0, 0], *20 * COLORS])
BIAS = np.float32([-9, *-10 * np.square(COLORS).sum(1)])
LABELS = ["background", *CLASSES]
NORMALIZATION = ("--mean", 0.5, "--std", 0.5)
OPTIONS = (*NORMALIZATION, "--labels", "labels.txt")


@pytest.fixture(autouse=True)
def labels_file():
    Path("labels.txt").write_text("\n".join(LABELS))


@pytest.fixture(scope="module")
def images(image_directory):
    return sorted(image_directory.glob("val/*/*.png"))


def compute_probabilities(images, crop_pct=1.0, interpolation="bilinear"):
    pixels = load_batch(images, Preprocess(32, crop_pct, interpolation, (0.5,) * 3, (0.5,) * 3))
    exponentials = np.exp((pixels.mean((1, 2)) / 127.5 - 1) @ WEIGHT.T + BIAS)
    return exponentials / exponentials.sum(1, keepdims=True)


def write_onnx_file(
    shape=("batch", 3, 32, 32), input_type=TensorProto.FLOAT, identity_op="Identity", index_first=False, **save_options
):
    """`identity_op`, written as `domain.Op` or `Op`, must not change its input."""
    domain, _, op = identity_op.rpartition(".")
    scaling = (1 / 127.5, -1) if input_type == TensorProto.UINT8 else (1, 0)
    nodes = [
        helper.make_node("Cast", ["image"], ["real"], to=TensorProto.FLOAT),
        helper.make_node("ReduceMean", ["real"], ["mean"], axes=[1, 2] if shape[3] == 3 else [2, 3], keepdims=0),
        helper.make_node("Mul", ["mean", "gain"], ["scaled"]),
        helper.make_node("Add", ["scaled", "shift"], ["color"]),
        helper.make_node("Gemm", ["color", "weight", "bias"], ["dense"], transB=1),
        helper.make_node(
            op, ["dense"], ["logits"], domain=domain, **({"equation": "ab->ab"} if op == "Einsum" else {})
        ),
        helper.make_node("Softmax", ["logits"], ["scores"]),
        *[helper.make_node("ArgMax", ["logits"], ["index"], axis=1, keepdims=0)] * index_first,
    ]
    values = {"weight": WEIGHT, "bias": BIAS, "gain": np.float32(scaling[0]), "shift": np.float32(scaling[1])}
    outputs = [helper.make_tensor_value_info("index", TensorProto.INT64, shape[:1])] * index_first
    outputs.append(helper.make_tensor_value_info("scores", TensorProto.FLOAT, [shape[0], 5]))
    weights = [numpy_helper.from_array(value, name) for name, value in values.items()]
    graph = helper.make_graph(nodes, "g", [helper.make_tensor_value_info("image", input_type, shape)], outputs, weights)
    opsets = [helper.make_opsetid(name, 13) for name in {"", domain}]
    Path("external").mkdir(exist_ok=True)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=7), "external/net.onnx", **save_options)
    return Path("external/net.onnx")


def write_tflite_file(dynamic_size=False, custom=False):
    """uint8 in and out, with a softmax, as TensorFlow's first quantized MobileNets have."""
    file, size = ModelBuilder(), 1 if dynamic_size else 32
    image = file.add_tensor("image", [1, size, size, 3], "uint8", 1 / 127.5, 128)
    file.tensors[image].shapeSignature = [-1, -1, -1, 3] if dynamic_size else None
    x = file.add_operator("DEQUANTIZE", 1, [image], file.add_tensor("real", [1, size, size, 3], "float32"))
    axes = file.add_constant("axes", np.int32([1, 2]))
    x = file.add_operator("MEAN", 1, [x, axes], file.add_tensor("color", [1, 3], "float32"), "Reducer")
    operands = [x, file.add_constant("weight", WEIGHT), file.add_constant("bias", BIAS)]
    x = file.add_operator(
        "FULLY_CONNECTED", 1, operands, file.add_tensor("logits", [1, 5], "float32"), "FullyConnected"
    )
    if custom:
        x = file.add_operator("CUSTOM", 1, [x], file.add_tensor("mystery", [1, 5], "float32"))
    x = file.add_operator("SOFTMAX", 1, [x], file.add_tensor("softmax", [1, 5], "float32"), "Softmax", beta=1.0)
    x = file.add_operator("QUANTIZE", 1, [x], file.add_tensor("scores", [1, 5], "uint8", 1 / 256))
    Path("net.tflite").write_bytes(file.serialize([image], [x]))
    return Path("net.tflite")


EXTERNAL_DATA = {"save_as_external_data": True, "location": "net.data", "size_threshold": 0}
FILES = {
    "dynamic batch": (write_onnx_file, OPTIONS),
    "fixed batch": (lambda: write_onnx_file((4, 3, 32, 32)), OPTIONS),
    "channels last": (lambda: write_onnx_file((1, 32, 32, 3)), OPTIONS),
    "any size": (lambda: write_onnx_file((None, 3, "h", "w")), (*OPTIONS, "--resolution", 32)),
    "pixels": (lambda: write_onnx_file((1, 32, 32, 3), TensorProto.UINT8), ("--labels", "labels.txt")),
    "float16 input": (lambda: write_onnx_file(input_type=TensorProto.FLOAT16), OPTIONS),
    "unsupported op": (lambda: write_onnx_file(identity_op="Einsum"), OPTIONS),
    "index first": (lambda: write_onnx_file(index_first=True), OPTIONS),
    "external weights": (lambda: write_onnx_file(**EXTERNAL_DATA), OPTIONS),
    "uint8 tflite": (write_tflite_file, OPTIONS),
    "tflite of any size": (lambda: write_tflite_file(dynamic_size=True), (*OPTIONS, "--resolution", 32)),
}


@pytest.mark.parametrize("name", FILES)
def test_predict_runs_foreign_classifier(mobilefit, images, name):
    write_file, options = FILES[name]
    file, sampled_images = write_file(), images[::20]
    for prediction, expected in zip(
        mobilefit.run_json("predict", file, *sampled_images, *options),
        compute_probabilities(sampled_images),
        strict=True,
    ):
        actual = {entry["label"]: entry["probability"] for entry in prediction["guesses"]}
        assert actual == pytest.approx(dict(zip(LABELS, expected, strict=True)), abs=0.02 if "tflite" in name else 1e-3)
    inspection = mobilefit.run_json("inspect", file, *options)
    assert inspection["resolution"] == 32
    assert inspection["macs"] == (None if "unsupported" in name else 15)


def test_eval_handles_background_class(mobilefit, image_directory, images):
    ground_truth = [LABELS.index(image.parent.name) for image in images]
    expected = 100 * (compute_probabilities(images).argmax(1) == ground_truth).mean()
    assert mobilefit.run_json("eval", write_onnx_file(), "--data", image_directory, *OPTIONS)["top1"] == pytest.approx(
        expected
    )
    assert expected > 80
    Path("labels.txt").write_text("\n".join(CLASSES))
    assert "background class" in mobilefit.run_failing("eval", write_onnx_file(), "--data", image_directory, *OPTIONS)


def test_eval_matches_wordnet_ids_despite_background_class(mobilefit, images):
    file = write_onnx_file()
    model = onnx.load(file)
    for tensor, value in zip(model.graph.initializer, (WEIGHT, BIAS), strict=False):
        padded = np.concatenate([value, np.repeat(value[:1], 996, 0)])
        tensor.CopyFrom(numpy_helper.from_array(padded, tensor.name))
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 1001
    onnx.save(model, file)
    Path("labels.txt").write_text("\n".join(["dummy", "doctor fish", *map(str.title, get_imagenet_labels()[1:])]))
    for wordnet_id, image in ("n01440764", images[0]), ("n01443537", images[40]):
        Path("data", wordnet_id).mkdir(parents=True)
        shutil.copy(image, Path("data", wordnet_id))
    assert mobilefit.run_json("eval", file, "--data", "data", *OPTIONS)["top1"] == 100


@pytest.mark.parametrize("format", ["tflite", "onnx"])
def test_inspect_analyzes_blocks_of_importable_file(mobilefit, float_export, tiny_network, image_directory, format):
    file = mobilefit.run_json(*float_export, "--format", format)["file"]
    inspection = mobilefit.run_json("inspect", file, "--data", image_directory / "val/sky")
    assert sum(stage["macs"] for stage in inspection["stages"]) == tiny_network.graph.macs
    assert (inspection["precision"], inspection["notes"], inspection["analysis"]["images"]) == ("float32", [], 40)
    exported = mobilefit.run_json("inspect", file, "--target", "pixel1", "--format", "tflite", "--precision", "int8")
    assert (exported["latency_source"], "for an export of" in exported["notes"][-1]) == ("simulated", True)


def test_predict_rejects_missing_or_conflicting_preprocessing(mobilefit, image_directory, images):
    assert "--mean and --std" in mobilefit.run_failing("predict", write_onnx_file(), images[0], "--mean", 0.5)
    assert "--mean 0.50196 --std 0.5" in mobilefit.run_failing("predict", write_tflite_file(), images[0])
    assert "divide by 255" in mobilefit.run_failing(
        "predict", write_onnx_file(), images[0], "--mean", 127.5, "--std", 127.5
    )
    assert "--labels" in mobilefit.run_failing("eval", write_onnx_file(), "--data", image_directory, *NORMALIZATION)
    assert ": class 1 " in mobilefit.run_text("predict", write_onnx_file(), images[0], *NORMALIZATION)
    assert "--resolution" in mobilefit.run_failing(
        "predict", write_onnx_file((1, 3, "h", "w")), images[0], *NORMALIZATION
    )
    assert "32 pixels" in mobilefit.run_failing(
        "predict", write_onnx_file(), images[0], *NORMALIZATION, "--resolution", 64
    )
    assert "takes raw pixels" in mobilefit.run_failing(
        "predict", write_onnx_file(input_type=TensorProto.UINT8), images[0], *NORMALIZATION
    )
    assert "one square RGB image" in mobilefit.run_failing(
        "predict", write_onnx_file((1, 3, 32, 48)), images[0], *NORMALIZATION
    )


def test_options_override_adjacent_manifest(mobilefit, images):
    file, preprocess = write_onnx_file(), asdict(PREPROCESS) | {"mean": [0.5] * 3, "std": [0.5] * 3, "crop_pct": 0.5}
    file.with_name("model.json").write_text(json.dumps({"preprocess": preprocess, "labels": LABELS}), "utf-8-sig")
    for options, expected in [
        ((), compute_probabilities(images[:1], 0.5, "bicubic")),
        (("--crop-pct", 1, "--interpolation", "bilinear"), compute_probabilities(images[:1])),
    ]:
        best = mobilefit.run_json("predict", file, images[0], *options)[0]["guesses"][0]
        assert (best["label"], best["probability"]) == ("berry", pytest.approx(expected.max(), abs=1e-5))


@pytest.mark.parametrize("format", ["tflite", "onnx"])
def test_eval_reads_embedded_metadata(mobilefit, float_export, image_directory, format):
    file = mobilefit.run_json(*float_export, "--format", format)["file"]
    expected = mobilefit.run_json("eval", file, "--data", image_directory)
    standalone_path = shutil.copy(file, f"renamed.{format}")
    assert mobilefit.run_json("eval", standalone_path, "--data", image_directory) == expected
    mobilefit.run_text(*float_export, "--mean", 0, "--force")
    assert mobilefit.run_json("eval", shutil.copy(standalone_path, "out/host"), "--data", image_directory) == expected


def test_inspect_reports_unknown_costs_as_null(mobilefit):
    inspection = mobilefit.run_json("inspect", write_tflite_file(custom=True))
    assert [(row["stage"], row["macs"], row["params"]) for row in inspection["blocks"]][1:4] == [
        ("MEAN", 0, 0),
        ("FULLY_CONNECTED", 15, 20),
        ("CUSTOM", None, None),
    ]
    assert (inspection["macs"], inspection["params"], inspection["classes"]) == (None, None, 5)
    assert inspection["peak_activation_bytes"] == 32 * 32 * 3 * (1 + 4)
    assert "unknown MACs" in mobilefit.run_text("inspect", "net.tflite")
    assert "LiteRT cannot run" in mobilefit.run_failing("inspect", "net.tflite", "--target", "host")
    assert "com.acme.Magic" in mobilefit.run_text("inspect", write_onnx_file(identity_op="com.acme.Magic"))
    assert "ONNX Runtime cannot run" in mobilefit.run_failing("predict", "external/net.onnx", "a.png", *OPTIONS)


@pytest.mark.parametrize("format", ["tflite", "onnx"])
def test_operator_costs_sum_to_graph_totals(mobilefit, float_export, tiny_network, format):
    file = Path(mobilefit.run_json(*float_export, "--format", format, "--precision", "float16")["file"])
    graph = read_operator_graph(file.read_bytes())
    assert sum(layer.macs for layer in graph.list_layers()) == tiny_network.graph.macs
    assert sum(layer.params for layer in graph.list_layers()) == fuse_ops(tiny_network.graph).params
    assert graph.precision == "float16"


def test_inspect_measures_file_or_omits_latency(mobilefit):
    file = write_onnx_file(identity_op="Einsum", **EXTERNAL_DATA)
    assert mobilefit.run_json("inspect", file, "--target", "host")["latency_source"] == "measured"
    unmeasured = mobilefit.run_json("inspect", write_tflite_file(), "--target", "pixel1")
    assert (unmeasured["latency_ms"], "attach pixel1" in unmeasured["notes"][-1]) == (None, True)


def test_external_weights_must_be_in_model_directory(mobilefit):
    file = write_onnx_file(**EXTERNAL_DATA)
    shutil.move("external/net.data", "net.data")
    assert "net.data" in mobilefit.run_failing("inspect", file)
    model = onnx.load(file, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = "../net.data"
    file.write_bytes(model.SerializeToString())
    assert "outside external" in mobilefit.run_failing("predict", file, "a.png", *OPTIONS)


@pytest.mark.parametrize("write_file", [write_onnx_file, write_tflite_file])
def test_corrupted_file_is_rejected(mobilefit, write_file):
    file = write_file()
    content = file.read_bytes()
    for corrupted in b"", b"<html>Not found</html>", content[: len(content) // 2]:
        file.write_bytes(corrupted)
        assert file.name in mobilefit.run_failing("inspect", file)
        assert file.name in mobilefit.run_failing("predict", file, "a.png", *OPTIONS)


def test_inspect_sums_stages_and_scales_memory_with_precision(mobilefit, tiny_checkpoint, image_directory):
    result = mobilefit.run_json("inspect", "mobilenet_v2", "--target", "pixel1")
    assert [result["stages"][end]["stage"] for end in (0, -1)] == ["stem", "head"]
    for metric in "macs", "params", "latency_ms":
        assert sum(stage[metric] for stage in result["stages"]) == pytest.approx(result[metric])
    # The second block's depthwise layer reads 96 channels at 112 pixels and writes them at 56.
    assert result["peak_activation_bytes"] == 96 * (112**2 + 56**2)
    assert max(stage["activation_bytes"] for stage in result["stages"]) == result["peak_activation_bytes"]
    assert mobilefit.run_json("inspect", "mobilenet_v2")["peak_activation_bytes"] == 4 * result["peak_activation_bytes"]
    assert "On 40 images" in mobilefit.run_text("inspect", tiny_checkpoint, "--data", image_directory / "val/sky")
