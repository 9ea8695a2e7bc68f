"""`fuse`, and other commands on its output. The label is independent of any one or two of the three modalities."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from mobilefit import api
from mobilefit.deploy.fusion_selection import FusionSelector
from mobilefit.export.runtimes import open_runtime
from mobilefit.profilers import target_profiler
from mobilefit.profilers.latency import Latency
from tests import scenes
from tests.export.references import count_delegated_ops

KILL_BEFORE_FULL_TRAINING = """
import os
from mobilefit.execution.step_cache import StepCache
read_step = StepCache.read_step
StepCache.read_step = lambda cache, key: os.kill(os.getpid(), 9) if key.startswith("full ") else read_step(cache, key)
"""


@pytest.fixture(scope="module")
def fuse_run(fusion_config, tmp_path_factory):
    directory = tmp_path_factory.mktemp("fused")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOBILEFIT_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setattr(target_profiler, "measure_files", lambda *arguments: None)
        return directory, api.fuse(fusion_config, out=directory, targets=["pixel1"], max_drop=5)


@pytest.fixture(scope="module")
def small_table(tmp_path_factory):
    """The label depends on the tilt alone, so that brief training exceeds chance level."""
    table = scenes.write_fusion_dataset(tmp_path_factory.mktemp("small"), 80).with_name("pairs.csv")
    header, *rows = (line.split(",") for line in table.read_text().splitlines())
    rows = [[*row[:-1], "odd" if float(row[2]) > 1001 else "even"] for row in rows]
    table.write_text("".join(",".join(row) + "\n" for row in (header, *rows)))
    return table


@pytest.fixture
def config_writer(small_table):
    """Writes a configuration with few samples and epochs, after applying (old, new) text replacements."""

    def write_config(*changes):
        text = scenes.FUSION_CONFIG.replace("pairs.csv", str(small_table))
        for old, new in [
            ("epochs: 120", "epochs: 30"),
            ("epochs: 12", "epochs: 1"),
            ("epochs: 60", "epochs: 3"),
            *changes,
        ]:
            assert old in text
            text = text.replace(old, new)
        Path("fusion.yaml").write_text(text)
        return "fusion.yaml"

    return write_config


def test_fuse_learns_and_exports_three_modality_label(fuse_run):
    directory, result = fuse_run
    (target,) = result.targets
    assert target.accuracy.top1 > 95 and target.accuracy.count == 80
    assert len(target.fusion.baselines) == 5 and max(entry.top1 for entry in target.fusion.baselines) < 70
    content = (directory / target.file).read_bytes()
    inputs = open_runtime(content).get_interface()["inputs"]
    assert [(entry["name"], entry["type"]) for entry in inputs] == [
        ("photo", "int8"),
        ("sound", "int8"),
        ("tilt", "int8"),
    ]
    assert "DEQUANTIZE" not in count_delegated_ops(content)
    manifest = json.loads((directory / "pixel1/model.json").read_text())
    image, sound, tilt = manifest["modalities"]["inputs"]
    assert (image["recipe"]["size"], sound["recipe"]["sample_rate"], sound["recipe"]["length"]) == (
        12,
        scenes.SAMPLE_RATE,
        800,
    )
    assert tilt["columns"] == ["tilt_x", "tilt_y"] and tilt["recipe"]["mean"][0] == pytest.approx(1001, abs=0.2)


def test_report_lists_the_columns_and_eval_skips_training_rows(mobilefit, fuse_run, fusion_config):
    directory, result = fuse_run
    assert result.targets[0].fusion.sources[2].columns == ("tilt_x", "tilt_y")
    assert all("tilt_x, tilt_y" in (directory / name).read_text() for name in ("report.html", "report.md"))
    table = fusion_config.with_name("pairs.csv")
    evaluation = mobilefit.run_json("eval", directory / result.targets[0].file, "--data", table)
    assert evaluation["split"].startswith("all the data, 80 of 400 samples; 320 left out")


def test_report_draws_fusion_and_is_readable(mobilefit, fuse_run, fusion_config):
    directory, result = fuse_run
    page, fusion = (directory / "report.html").read_text(), result.targets[0].fusion
    drawing = page[page.index('<svg class="fusion-diagram"') :].partition("</svg>")[0]
    assert drawing.count("<rect") == sum(len(entry.taps) for entry in fusion.sources) + len(fusion.layers) + 1
    assert drawing.count("C280") == 3 * len(fusion.layers)
    assert "NetAdapt pruning" not in page and "None" not in page
    rows = mobilefit.run_json("report", directory, "--data", fusion_config.with_name("pairs.csv"))["rows"]
    assert rows[-1]["score"]["top1"] == result.targets[0].accuracy.top1


@pytest.mark.parametrize(("format", "precision"), [("tflite", "int8"), ("onnx", "int8"), ("onnx", "float32")])
def test_checkpoint_exports_and_snippet_matches_preprocessing(
    mobilefit, fuse_run, fusion_config, format, precision, monkeypatch
):
    table, file_type = fusion_config.with_name("pairs.csv"), ("--format", format, "--precision", precision)
    result = mobilefit.run_json(
        "export", fuse_run[0] / "pixel1/checkpoint.safetensors", "--target=host", "--data", table, *file_type
    )
    standalone_path = shutil.copy(result["file"], f"alone.{format}")
    assert result["accuracy"]["top1"] > 95 and mobilefit.run_json("eval", standalone_path, "--data", table)["top1"] > 95

    image, sound, x, y, label = table.read_text().splitlines()[1].split(",")
    inputs = f"sound={table.with_name(sound)}", f"tilt={x},{y}", f"photo={table.with_name(image)}"
    assert mobilefit.run_json("predict", standalone_path, *inputs)[0]["guesses"][0]["label"] == label
    assert "tilt=NUMBERS" in mobilefit.run_failing("predict", standalone_path, *inputs[:2])

    monkeypatch.setattr(sys, "argv", ["snippet"])
    snippet = runpy.run_path(f"out/host/run_{format}.py", run_name="__main__")
    np.testing.assert_allclose(snippet["values"], snippet["expected"], atol=1e-3)
    image_input = snippet["preprocess_photo"](snippet["arguments"][0])
    sound_input = snippet["preprocess_sound"](snippet["arguments"][1])
    expected = np.fromfile(f"out/host/sample_{format}_input.bin", image_input.dtype)[image_input.size :]
    np.testing.assert_allclose(sound_input.ravel(), expected[: sound_input.size], atol=1e-3 if format == "onnx" else 1)


def test_budget_truncates_extractor_by_measured_latency(config_writer, tiny_checkpoint, monkeypatch):
    config = config_writer(("{kind: image}", f"{{kind: image, extractor: {tiny_checkpoint}}}"))
    measure_finalist, predictions_ms = FusionSelector.measure_finalist, []

    def record_prediction(selector: FusionSelector, finalist, *arguments):
        predictions_ms.append(selector.estimator.predict_ms(finalist.architecture))
        return measure_finalist(selector, finalist, *arguments)

    monkeypatch.setattr(FusionSelector, "measure_finalist", record_prediction)

    def run_fuse(slowdown, budget):
        """On a phone whose latency is `slowdown` times the prediction."""

        def measure_files(*arguments):
            latency_ms = slowdown * predictions_ms[-1]
            return [Latency(latency_ms, "measured", (latency_ms, latency_ms))] * 3

        monkeypatch.setattr(target_profiler, "measure_files", measure_files)
        return api.fuse(config, targets=["pixel1"], precision="float32", budget=budget, force=True).targets[0]

    unconstrained = run_fuse(1, None)
    assert [tap.name for tap in unconstrained.fusion.sources[0].taps] == [
        "stem",
        "stage1",
        "stage2",
        "stage3",
        "features",
    ]
    budget = 0.7 * max(entry.predicted_ms for entry in unconstrained.fusion.candidates)
    target = run_fuse(1.25, budget)
    assert target.budget_verdict == "met" and target.models[-1].latency.ms <= budget
    assert not {"stage3", "features"} & {layer.taps[0] for layer in target.fusion.layers}
    stages = {block.stage for block in api.inspect("out/pixel1/checkpoint.safetensors").blocks}
    assert "photo.stem" in stages and "photo.stage3" not in stages
    with pytest.raises(api.FitFailed, match="over the budget") as failure:
        run_fuse(10, budget)
    assert failure.value.result.targets[0].file is None
    with pytest.raises(api.MobilefitError, match="out of reach on pixel1"):
        run_fuse(1, budget / 100)


def test_killed_run_resumes_to_identical_file(config_writer, tiny_checkpoint, fresh_process, monkeypatch):
    config = config_writer(("bands: 8", f"bands: 8, extractor: {tiny_checkpoint}, taps: [stage2, stem]"))
    options = {"targets": ["pixel1"], "precision": "float32"}
    api.fuse(config, out="whole", **options)
    killed = fresh_process("fuse", config, "--target=pixel1", "--precision=float32", prelude=KILL_BEFORE_FULL_TRAINING)
    assert killed.returncode == -9 and not Path("out/pixel1").exists()
    with pytest.raises(api.MobilefitError, match="unfinished run with other options"):
        api.fuse(config, max_drop=3, **options)
    monkeypatch.setattr("mobilefit.training.resumable.advance_training", None)
    monkeypatch.setattr("mobilefit.search.fusion.features.compute_float_outputs", None)
    api.fuse(config, **options)
    assert Path("out/pixel1/model.tflite").read_bytes() == Path("whole/pixel1/model.tflite").read_bytes()
    assert not Path("out/.unfinished").exists()
    with pytest.raises(api.MobilefitError, match="force"):
        api.fuse(config, max_drop=3, **options)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("kind: image", "kind: image, taps: [stage9]", "fusion.yaml, line 3: photo: its extractor has no tap 'stage9'"),
        ("kind: image", "kind: image, bands: 3", "`bands:` does not apply to photo"),
        ("kind: image", "kind: image, extractor: mobilenet_v9", "line 3: photo: 'mobilenet_v9' is neither"),
        ("kind: image", "kind: image, column: foto", "no column is named 'foto'. Did you mean 'photo'?"),
        ("{kind: image}", "{}", "photo needs `kind:`"),
        ("  photo:", "  a photo:", "cannot name a modality"),
        ("bands: 8", "sample_rate: 16000", ".wav: its sample rate is 4000 Hz, not 16000"),
        ("bands: 8", "seconds: 60, hop_ms: 1", "over the limits"),
        ("kind: vector", "kind: vector, extractor: mobilenet_v2", "tilt is a vector"),
        ("layers: 2", "layer: 2", "Did you mean 'layers'?"),
        ("  photo: {kind: image}\n  sound: {kind: audio, bands: 8}\n", "", "fusion takes from 2 to 8"),
    ],
)
def test_invalid_config_error_names_line(mobilefit, config_writer, old, new, message):
    assert message in mobilefit.run_failing("fuse", config_writer((old, new)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("export {} --target host", "Give its CSV file as --data"),
        ("export {} --target host --resolution 64", "fuses several inputs"),
        ("fit {} --target pixel1 --data .", "fuses several inputs"),
        ("train {} --data . --out a.safetensors", "fuses several inputs"),
    ],
)
def test_single_image_commands_reject_fused_network(mobilefit, fuse_run, arguments, message):
    assert message in mobilefit.run_failing(*arguments.format(fuse_run[0] / "pixel1/checkpoint.safetensors").split())
