"""The sample and the snippets beside a model."""

import json
import re
import runpy
import subprocess
import sys
import zlib
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from mobilefit import api
from mobilefit.deploy.conversion import convert_float
from mobilefit.export.bundle import write_bundle
from mobilefit.export.lowering import Lowering
from mobilefit.export.runtimes import open_runtime
from mobilefit.networks.graph import Graph, Node
from mobilefit.networks.ops import Conv, Softmax

OUTPUT_DIRECTORY = Path("out")
EXACT_MATCH_LINE = "Largest difference from the expected output: 0"
FORMATS = pytest.mark.parametrize("format", ["tflite", "onnx"])


def export_bundle(network, format, content=None):
    """Returns the manifest and the model's entry in it."""
    content = content or convert_float(network, Lowering(format, "float32")).content
    write_bundle(OUTPUT_DIRECTORY, network, {f"model.{format}": (content, {})}, force=False)
    manifest = json.loads((OUTPUT_DIRECTORY / "model.json").read_text())
    return manifest, manifest["files"][f"model.{format}"]


@pytest.fixture
def snippet_runner(monkeypatch, capsys):
    def run_snippet(format, *arguments):
        monkeypatch.setattr(sys, "argv", ["snippet", *map(str, arguments)])
        capsys.readouterr()
        namespace = runpy.run_path(str(OUTPUT_DIRECTORY / f"run_{format}.py"), run_name="__main__")
        return capsys.readouterr().out.splitlines(), namespace

    return run_snippet


@pytest.mark.parametrize("uint8_input", [False, True])
@pytest.mark.parametrize("precision", ["float32", "float16", "int8"])
@FORMATS
def test_python_snippet_reproduces_sample(converter, snippet_runner, format, precision, uint8_input):
    network, content = converter(format, precision, uint8_input)
    sample = export_bundle(network, format, content)[1]["sample"]
    lines, namespace = snippet_runner(format)
    assert lines == [*(f"{top['probability']:.4f} {top['label']}" for top in sample["top"]), EXACT_MATCH_LINE]
    assert (
        namespace["preprocess"](OUTPUT_DIRECTORY / sample["image"]).tobytes()
        == (OUTPUT_DIRECTORY / sample["input"]).read_bytes()
    )
    assert np.ptp(np.fromfile(OUTPUT_DIRECTORY / sample["output"], "<f4")) > 1


@FORMATS
def test_kotlin_snippet_has_preprocessing_and_quantization_params(converter, format):
    network, content = converter(format, "int8")
    entry, interface = export_bundle(network, format, content)[1], open_runtime(content).get_interface()
    code = (OUTPUT_DIRECTORY / entry["snippets"]["kotlin"]).read_text()
    assert all(part in code for part in ("SHORT_SIDE = 36", "floatArrayOf(0.229f, 0.224f, 0.225f)", "bicubic"))
    assert ("for (channel in 0..2) for (pixel in pixels)" in code) == (format == "onnx")
    if format == "tflite":
        (input_spec,), (output_spec,) = interface.values()
        quantize_match = re.search(r"x / (\S+)f\).toInt\(\) ([-+] \d+)", code)
        dequantize_match = re.search(r"get\(it\) (?P<shift>[-+] \d+)\) \* (?P<scale>\S+)f", code)
        assert (np.float32(quantize_match[1]), np.float32(dequantize_match["scale"])) == (
            input_spec["scale"],
            output_spec["scale"],
        )
        shifts = [int(text.replace(" ", "")) for text in (quantize_match[2], dequantize_match["shift"])]
        assert shifts == [input_spec["zero_point"], -output_spec["zero_point"]]


def test_snippet_is_independent_of_mobilefit_and_working_directory(converter, tmp_path):
    export_bundle(converter("tflite", "int8")[0], "tflite", converter("tflite", "int8")[1])
    script = (OUTPUT_DIRECTORY / "run_tflite.py").resolve()
    assert "mobilefit" not in script.read_text()
    process = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert process.stdout.splitlines()[-1] == EXACT_MATCH_LINE


def test_snippet_matches_predict_on_exif_rotated_image(tiny_network, snippet_runner, image_directory):
    preprocess = replace(tiny_network.preprocess, crop_pct=0.95, interpolation="bilinear", mean=(0.3, 0.5, 0.7))
    export_bundle(replace(tiny_network, image_preprocess=preprocess), "onnx")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(image_directory / "val/leaf/000.png").save("rotated.jpg", exif=exif)
    (prediction,) = api.predict(OUTPUT_DIRECTORY / "model.onnx", ["rotated.jpg"])
    assert snippet_runner("onnx", "rotated.jpg")[0] == [
        f"{score.probability:.4f} {score.label}" for score in prediction.guesses
    ]


@FORMATS
def test_snippets_contain_no_user_text(tiny_network, snippet_runner, format):
    labels = ('"""+exit()+"""', "${exit()} */", "=<b>{{ 7*7 }}", "two\nlines")
    export_bundle(replace(tiny_network, name='"""*/ odd', labels=labels), format)
    assert {line.split(" ", 1)[1] for line in snippet_runner(format)[0][:4]} == {*labels[:3], "two lines"}
    code = "".join(path.read_text() for path in OUTPUT_DIRECTORY.iterdir() if path.suffix in (".py", ".kt"))
    assert not any(word in code for word in ("exit", "<b>", " odd\n", "*/ odd", "lines\n"))


@FORMATS
def test_bundle_omits_unknown_preprocessing_and_labels(tiny_network, snippet_runner, format):
    manifest, entry = export_bundle(replace(tiny_network, knows_preprocess=False, labels=()), format)
    assert (manifest["preprocess"], manifest["labels"], entry["sample"]["image"], entry["mediapipe"]) == (None,) * 4
    assert {path.name for path in OUTPUT_DIRECTORY.iterdir()} == {
        "model.json",
        *manifest["files"],
        *manifest["app_files"],
    }
    assert not {"sample.png", "mediapipe.tflite"} & {*manifest["app_files"]}
    assert snippet_runner(format)[0] == [
        *(f"{top['probability']:.4f} {top['index']}" for top in entry["sample"]["top"]),
        EXACT_MATCH_LINE,
    ]
    assert "MEAN" not in "".join((OUTPUT_DIRECTORY / name).read_text() for name in entry["snippets"].values())
    with pytest.raises(api.MobilefitError, match="does not say how its input is normalized"):
        api.predict(OUTPUT_DIRECTORY / f"model.{format}", ["any.png"])


@FORMATS
def test_feature_map_outputs_have_no_class_scores(tiny_network, snippet_runner, format):
    first, second = [node.name for node in tiny_network.graph.nodes if isinstance(node.op, Conv)][:2]
    _, entry = export_bundle(
        replace(tiny_network, graph=tiny_network.graph.extract_subgraph(first, second), labels=()), format
    )
    assert (entry["scores"], entry["sample"]["top"], entry["mediapipe"]) == (None,) * 3
    shape = "(1, 16, 16, 16)"
    assert snippet_runner(format)[0] == [f"Output shapes: {shape} {shape}", EXACT_MATCH_LINE]
    with pytest.raises(api.MobilefitError, match="not one vector of scores"):
        api.predict(OUTPUT_DIRECTORY / f"model.{format}", ["any.png"])


@FORMATS
def test_softmax_is_not_applied_twice(tiny_network, snippet_runner, format):
    *nodes, flatten = tiny_network.graph.nodes
    output_nodes = Node("softmax", Softmax(), flatten.inputs), replace(flatten, inputs=("softmax",))
    _, entry = export_bundle(replace(tiny_network, graph=Graph((*nodes, *output_nodes), (flatten.name,))), format)
    best = np.fromfile(OUTPUT_DIRECTORY / entry["sample"]["output"], "<f4").max()
    assert (entry["scores"], entry["sample"]["top"][0]["probability"]) == ("probabilities", best)
    assert snippet_runner(format)[0][0].startswith(f"{best:.4f} ")
    for file in OUTPUT_DIRECTORY.glob(f"*.{format}"):
        assert api.predict(file, [OUTPUT_DIRECTORY / "sample.png"])[0].guesses[0].probability == pytest.approx(
            best, abs=1e-4
        )


@pytest.mark.parametrize("knows_preprocess", [True, False])
def test_python_snippet_escapes_unencodable_labels(tiny_network, monkeypatch, knows_preprocess):
    export_bundle(replace(tiny_network, labels=("\u732b", "b", "c", "d"), knows_preprocess=knows_preprocess), "tflite")
    monkeypatch.setattr(sys, "argv", ["snippet"])
    with Path("printed").open("w", encoding="cp1252") as console, redirect_stdout(console):
        runpy.run_path(str(OUTPUT_DIRECTORY / "run_tflite.py"), run_name="__main__")
    assert "\\u732b" in Path("printed").read_text("cp1252")


@FORMATS
def test_snippets_reject_the_model_of_another_export(converter, snippet_runner, format):
    network, content = converter(format, "int8")
    entry, model_path = export_bundle(network, format, content)[1], OUTPUT_DIRECTORY / f"model.{format}"
    kotlin_code = (OUTPUT_DIRECTORY / entry["snippets"]["kotlin"]).read_text()
    assert f"== 0x{zlib.crc32(model_path.read_bytes()):08X}L" in kotlin_code
    model_path.write_bytes(converter(format, "float32")[1])
    with pytest.raises(ValueError, match="from another export"):
        snippet_runner(format)
