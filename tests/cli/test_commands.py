"""The results of each command on valid input."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

from mobilefit import api
from mobilefit.networks.zoo import DETECTORS, ZOO
from tests.samples import CLASSES, write_images

FILE = Path("out/host/model.tflite")
MANIFEST = Path("out/host/model.json")
NO_SOCKETS = "sys.addaudithook(lambda event, _: event in ('socket.connect', 'socket.getaddrinfo') and sys.exit(event))"


def preprocess_like_app(path, size, crop_pct, interpolation, mean, std):
    """An independent implementation of the manifest's preprocessing."""
    image = Image.open(path).convert("RGB")
    width, height = (int(math.floor(size / crop_pct) * side / min(image.size)) for side in image.size)
    image = image.resize((width, height), Image.Resampling[interpolation.upper()])
    left, top = round((width - size) / 2), round((height - size) / 2)
    return (np.asarray(image)[None, top : top + size, left : left + size] / 255 - mean) / std


def run_like_app(file, file_entry, value):
    (source,), (result,) = file_entry["inputs"], file_entry["outputs"]
    if source["type"] != "float32":
        limits = np.iinfo(source["type"])
        value = np.rint(value / source.get("scale", 1) + source.get("zero_point", 0)).clip(limits.min, limits.max)
    value = (value if source["shape"][-1] == 3 else value.transpose(0, 3, 1, 2)).astype(source["type"])
    if file.suffix == ".onnx":
        return onnxruntime.InferenceSession(file).run([result["name"]], {source["name"]: value})[0][0]
    logits = Interpreter(str(file)).get_signature_runner()(**{source["name"]: value})[result["name"]][0]
    return (logits.astype(float) - result.get("zero_point", 0)) * result.get("scale", 1)


@pytest.mark.parametrize("input_option", [(), ("--uint8-input",)], ids=["normalized", "pixels"])
@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("format", ["tflite", "onnx"])
def test_manifest_reproduces_predictions(mobilefit, tiny_checkpoint, image_directory, format, precision, input_option):
    options = ("--format", format, "--precision", precision, "--data", image_directory, "--fast", *input_option)
    result = mobilefit.run_json("export", tiny_checkpoint, "--target", "host", *options)
    file, manifest = Path(result["file"]), json.loads(MANIFEST.read_text())
    assert result["accuracy"]["agreement"] >= 95
    evaluation = mobilefit.run_json("eval", file, "--data", image_directory)
    assert (evaluation["top1"], evaluation["count"]) == (result["accuracy"]["top1"], 160)
    assert evaluation["top1"] > 85

    images = sorted(image_directory.glob("val/*/00[01].png"))
    predictions = mobilefit.run_json("predict", file, *images)
    standalone, file_entry = Path(shutil.move(file, ".")), manifest["files"][file.name]
    assert (file_entry["inputs"][0]["type"] == "uint8") == bool(input_option)
    for image, prediction in zip(images, predictions, strict=True):
        exponentials = np.exp(
            run_like_app(standalone, file_entry, preprocess_like_app(image, **manifest["preprocess"]))
        )
        expected = dict(zip(manifest["labels"], exponentials / exponentials.sum(), strict=True))
        assert {entry["label"]: entry["probability"] for entry in prediction["guesses"]} == pytest.approx(
            expected, 1e-3
        )


@pytest.mark.parametrize("format", ["tflite", "onnx"])
def test_float_export_needs_no_torch_or_network(fresh_process, float_export, format):
    blocked = ("torch", "scipy", "sklearn", "huggingface_hub")
    process = fresh_process(*float_export, "--format", format, "--json", blocked=blocked, prelude=NO_SOCKETS)
    assert (process.returncode, process.stderr) == (0, "")
    result = json.loads(process.stdout)
    assert (Path(result["file"]).stat().st_size, result["accuracy"]) == (result["size_bytes"], None)
    assert json.loads(MANIFEST.read_text())["files"][f"model.{format}"]["accuracy"] == "not measured"


def test_help_imports_no_numeric_library(fresh_process):
    process = fresh_process("--help", blocked=("numpy", "torch", "onnx", "onnxruntime", "ai_edge_litert"))
    assert process.returncode == 0
    assert {"fit", "export", "profile", "prune", "inspect", "eval", "predict", "models", "devices"} <= {
        line.split()[0] for line in process.stdout.splitlines() if line
    }


def test_eval_reproduces_int8_accuracy_without_torch(mobilefit, fresh_process, tiny_checkpoint, image_directory):
    result = mobilefit.run_json("export", tiny_checkpoint, "--target", "pixel1", "--data", image_directory, "--fast")
    assert (result["format"], result["precision"], result["latency_source"]) == ("tflite", "int8", "simulated")
    process = fresh_process("eval", result["file"], "--data", image_directory, "--json", blocked=("torch",))
    assert json.loads(process.stdout)["top1"] == result["accuracy"]["top1"]
    assert "ai-edge-litert" in result["accuracy"]["runtime"]


def test_predict_escapes_unencodable_label(mobilefit, fresh_process, float_export, image_directory):
    Path("names.txt").write_text("猫\nb\nc\nd\n", encoding="utf-8")
    mobilefit.run_text(*float_export, "--labels", "names.txt")
    assert FILE.with_name("labels.txt").read_text(encoding="utf-8") == "猫\nb\nc\nd\n"
    process = fresh_process("predict", FILE, image_directory / "val/berry/000.png", PYTHONIOENCODING="cp1252")
    assert "\\u732b" in process.stdout


def test_export_fits_new_head_with_classes_in_natural_order(mobilefit, float_export):
    write_images(Path("data"), 30, classes=("10", "2", "1"))
    assert mobilefit.run_json(*float_export, "--data", "data")["accuracy"]["top1"] > 80
    assert json.loads(MANIFEST.read_text())["labels"] == ["1", "2", "10"]


def test_export_reports_only_agreement_on_unlabeled_images(mobilefit, float_export, image_directory):
    accuracy = mobilefit.run_json(*float_export, "--data", image_directory / "val/sky")["accuracy"]
    assert (accuracy["top1"], accuracy["agreement"], accuracy["count"]) == (None, 100, 8)


def test_eval_matches_classes_by_name(mobilefit, float_export, image_directory):
    mobilefit.run_text(*float_export)
    shutil.copytree(image_directory / "val/sky", "data/Sky")
    known = mobilefit.run_json("eval", FILE, "--data", "data")
    assert known["top1"] > 80
    shutil.copytree(image_directory / "val/leaf", "data/moss")
    mixed = mobilefit.run_json("eval", FILE, "--data", "data")
    assert (mixed["top1"], mixed["unknown_classes"]) == (known["top1"] / 2, ["moss"])


@pytest.mark.parametrize("mean", ["0.1,0.2,0.3", "0.1, 0.2, 0.3", "0.1 0.2 0.3", "[0.1, 0.2, 0.3]", "(.1,.2,.3)"])
def test_mean_option_accepts_list_syntaxes(mobilefit, float_export, mean):
    mobilefit.run_text(*float_export, "--mean", mean, "--std", "0.5", "--resolution", 40)
    preprocess = json.loads(MANIFEST.read_text())["preprocess"]
    assert (preprocess["mean"], preprocess["std"], preprocess["size"]) == ([0.1, 0.2, 0.3], [0.5] * 3, 40)


def test_choices_ignore_case_and_paths_expand_tilde(mobilefit, float_export, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    result = mobilefit.run_json(*float_export, "--format", "ONNX", "--precision", "Float16", "--out=~/my models")
    assert (Path(result["file"]), result["precision"]) == (tmp_path / "my models/host/model.onnx", "float16")


def test_int8_export_accepts_random_weights_without_data(mobilefit):
    options = ("--width", 0.25, "--resolution", 96, "--weights", "none")
    assert "accuracy not measured" in mobilefit.run_text("export", "mobilenet_v1", *options, "--target", "host")
    assert json.loads(MANIFEST.read_text())["trained"] is False


def test_inspect_reports_latency_source(mobilefit, tiny_checkpoint):
    untimed = mobilefit.run_json("inspect", "mobilenet_v2", "--width", 0.35, "--resolution", 96)
    assert (untimed["macs"] // 10**6, untimed["latency_ms"], untimed["latency_source"]) == (11, None, None)
    assert sum(block["params"] for block in untimed["blocks"]) == untimed["params"]

    phone = mobilefit.run_json("inspect", "mobilenet_v2", "--target", "pixel1")
    assert phone["latency_source"] == "simulated"
    assert sum(block["latency_ms"] for block in phone["blocks"]) == pytest.approx(phone["latency_ms"])
    unknown = mobilefit.run_json("inspect", "mobilenet_v2", "--target", "android")
    assert unknown["latency_ms"] is None
    assert "mobilefit profile" in unknown["notes"][0]
    assert mobilefit.run_json("inspect", tiny_checkpoint, "--target", "host")["latency_source"] == "measured"


def test_imported_table_predicts_latency(mobilefit):
    blocks = (
        f"expanded_conv-input:{size}x{size}x{width}-output:{size}x{size}x{width}-expand:{width * ratio}"
        f"-kernel:{kernel}-stride:1-idskip:1-se:0-hs:0: {{mean: {size**2 * width**2 * ratio / 1e6}}}\n"
        for size, width in ((56, 24), (28, 40), (14, 80), (14, 112), (7, 160))
        for ratio in (3, 6)
        for kernel in (3, 5)
    )
    Path("table.yaml").write_text("".join(blocks))
    result = mobilefit.run_json("profile", "--target", "android", "--import", "table.yaml")
    assert (result["entries"], result["device_runs"], result["source"]) == (20, 0, "published")
    inspection = mobilefit.run_json("inspect", "mobilenet_v2", "--target", "android")
    assert (inspection["latency_source"], inspection["latency_ms"] > 0) == ("published", True)


def test_models_and_devices_list_all_entries(mobilefit):
    assert [model["name"] for model in mobilefit.run_json("models")] == [*ZOO, *DETECTORS]
    Path("devices.yaml").write_text("board:\n  transport: local\n  format: onnx\n  description: '[red]mine'\n")
    assert {"host", "pixel1", "board"} <= {target["name"] for target in mobilefit.run_json("devices")["targets"]}
    assert "[red]mine" in mobilefit.run_text("devices")


def test_text_output_summarizes_results(mobilefit, float_export, image_directory):
    exported = mobilefit.run_text(*float_export, "--data", image_directory)
    assert exported.startswith(f"{FILE}: float32")
    assert "agreement 100.0% on 160 validation images" in exported
    assert "on 160 images" in mobilefit.run_text("eval", FILE, "--data", image_directory)
    assert mobilefit.run_text("predict", FILE, image_directory / "val/sky/000.png", "--top", 1).split()[-2] == "sky"
    assert "simulated from ARM instruction counts" in mobilefit.run_text("inspect", "--target", "pixel1")
    assert "--width 0.5 --weights lamb_in1k" in mobilefit.run_text("models")


def test_api_accepts_strings_and_single_image(tiny_checkpoint, image_directory):
    result = api.export(str(tiny_checkpoint), target="host", precision="float16")
    (prediction,) = api.predict(str(result.file), str(image_directory / "val/sky/000.png"))
    assert sorted(entry.label for entry in prediction.guesses) == list(CLASSES)
    assert sum(entry.probability for entry in prediction.guesses) == pytest.approx(1)
    with pytest.raises(api.MobilefitError, match="must be one of tflite, onnx, but is 'coreml'"):
        api.export(tiny_checkpoint, target="host", format="coreml")
