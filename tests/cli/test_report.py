import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from mobilefit import api
from mobilefit.data.images import load_batch
from mobilefit.export.lowering import Lowering
from mobilefit.export.model_writer import write_model
from mobilefit.profilers.devices.session import DeviceSession
from mobilefit.reports.writer import write_report
from tests import samples
from tests.reports import synthetic_results

RELEASED_REPORT = Path(__file__).parents[1] / "released/report.json"


@pytest.fixture(autouse=True)
def short_timings(monkeypatch):
    time_models = DeviceSession.time_models

    def time_models_briefly(device, files, **options):
        return time_models(device, files, **options | {"seconds_per_round": 0.005})

    monkeypatch.setattr(DeviceSession, "time_models", time_models_briefly)


@pytest.fixture
def released_report():
    Path("old").mkdir()
    shutil.copy(RELEASED_REPORT, "old/report.json")
    return json.loads(RELEASED_REPORT.read_text())


def contains_values(actual, expected):
    if isinstance(expected, dict):
        return all(contains_values(actual[key], value) for key, value in expected.items())
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(contains_values, actual, expected, strict=True))
    return actual == expected


def test_report_reads_released_report_without_loss(mobilefit, released_report):
    comparison = mobilefit.run_json("report", "old")
    assert contains_values(comparison["runs"][0]["result"], released_report)
    page, (target,) = Path("comparison.html").read_text("utf-8"), released_report["targets"]
    assert f"{target['accuracy']['top1']:.1f}%" in page
    assert "Budget unverified" in page
    layers = [entry["layer"] for entry in (*target["widths"], *target["quantization"]["worst_layers"])]
    assert all(layer in page for layer in layers)
    assert mobilefit.run_json("report", "comparison.html", "--out", "again.html")["rows"] == comparison["rows"]


def test_run_report_can_be_regenerated_but_not_replaced_by_comparison(mobilefit, released_report):
    mobilefit.run_text("report", "old", "--out", "old/report.html")
    assert contains_values(json.loads(Path("old/report.json").read_text()), released_report)
    assert "is the report of a run" in mobilefit.run_failing("report", "old", "--budget", 5, "--out", "old/report.html")


def test_zoo_sweep_matches_inspect_and_is_reproducible(mobilefit):
    sweep_options = "--width", "0.5,1", "--resolution", 128, "--resolution", 224, "--target", "pixel1"
    comparison = mobilefit.run_json("report", "mobilenet_v2", *sweep_options)
    for row, (width, size) in zip(comparison["rows"], [(0.5, 128), (0.5, 224), (1, 128), (1, 224)], strict=True):
        inspection = api.inspect(api.Model("mobilenet_v2", width, size), target="pixel1")
        assert (row["macs"], row["params"], row["latency"]["ms"]) == (
            inspection.macs,
            inspection.params,
            inspection.latency_ms,
        )
        assert (row["latency"]["source"], row["score"]) == ("simulated", None)
    assert [(recommendation["row"], recommendation["kind"]) for recommendation in comparison["picks"]] == [
        (0, "fastest")
    ]
    assert mobilefit.run_json(*shlex.split(comparison["command"])[1:]) == comparison


def compute_onnxruntime_top1(file, directory):
    import onnxruntime

    session, paths = onnxruntime.InferenceSession(file), sorted(directory.glob("*/*.png"))
    images = np.ascontiguousarray(samples.PREPROCESS.normalize(load_batch(paths, samples.PREPROCESS)))
    predictions = [session.run(None, {session.get_inputs()[0].name: image[None]})[0].argmax() for image in images]
    return 100 * np.mean(
        [samples.CLASSES[index] == path.parent.name for index, path in zip(predictions, paths, strict=True)]
    )


def test_mixed_sources_match_independent_evaluation(
    mobilefit, float_export, tiny_checkpoint, tiny_network, image_directory
):
    mobilefit.run_text(*float_export, "--format", "onnx")
    mobilefit.run_text(*float_export, "--out", "other")
    options = "--precision", "float32,int8", "--data", image_directory, "--fast", "--budget", 1000
    comparison = mobilefit.run_json("report", "out", "other/host/model.tflite", tiny_checkpoint, *options)
    rows = comparison["rows"]
    file_types = [(row["format"], row["precision"]) for row in rows]
    assert file_types == [("onnx", "float32"), ("tflite", "float32"), ("tflite", "float32"), ("tflite", "int8")]
    expected = compute_onnxruntime_top1("out/host/model.onnx", image_directory / "val")
    assert [row["score"]["top1"] for row in rows[:3]] == pytest.approx([expected] * 3)
    assert [row["macs"] for row in rows] == [tiny_network.graph.macs] * 4
    assert [row["latency"]["source"] for row in rows[1:]] == ["measured"] * 3
    assert comparison["picks"][0]["budget_verdict"] == "met"

    mobilefit.run_text(*shlex.split(rows[3]["command"])[1:], "--out", "picked")
    assert api.eval("picked/host/model.tflite", data=image_directory).top1 == rows[3]["score"]["top1"]


def test_file_without_metadata_is_evaluated_given_preprocessing_and_labels(mobilefit, tiny_network, image_directory):
    Path("=bare.onnx").write_bytes(write_model(tiny_network.graph, Lowering("onnx", "float32")))
    (row,) = mobilefit.run_json("report", "=bare.onnx", "--data", image_directory)["rows"]
    assert row["score"] is None
    assert "--mean" in row["remark"]
    Path("labels.txt").write_text("\n".join(samples.CLASSES))
    options = "--mean", "0.485,0.456,0.406", "--std", "0.229,0.224,0.225", "--labels", "labels.txt"
    (row,) = mobilefit.run_json("report", "=bare.onnx", "--data", image_directory, *options)["rows"]
    assert row["score"]["top1"] > 80
    assert "\n'=bare.onnx," in Path("comparison.csv").read_text("utf-8")


def test_run_file_is_timed_on_new_target(mobilefit, tiny_checkpoint):
    mobilefit.run_text("export", tiny_checkpoint, "--target", "pixel1", "--precision", "float32")
    rows = mobilefit.run_json("report", "out", "--target", "pixel1", "--target", "host")["rows"]
    assert [(row["target"], row["file"]) for row in rows] == [
        (target, "out/pixel1/model.tflite") for target in ("pixel1", "host")
    ]
    assert [row["latency"]["source"] for row in rows] == ["simulated", "measured"]


def test_export_without_latency_is_timed_on_requested_target(mobilefit, float_export):
    mobilefit.run_text(*float_export)
    assert "pass --target host" in mobilefit.run_text("report", "out")
    (row,) = mobilefit.run_json("report", "out", "--target", "host")["rows"]
    assert row["latency"]["source"] == "measured"


def test_export_counts_come_from_manifest(mobilefit, float_export, tiny_checkpoint):
    mobilefit.run_text(*float_export)
    Path("out/host/model.tflite").write_bytes(b"never opened")
    (row,), inspection = mobilefit.run_json("report", "out")["rows"], mobilefit.run_json("inspect", tiny_checkpoint)
    assert all(row[key] == inspection[key] for key in ("macs", "params", "peak_activation_bytes"))


def test_pruned_checkpoint_shows_stored_metrics(mobilefit, tiny_checkpoint, image_directory):
    (pruned,) = api.prune(
        tiny_checkpoint, targets=["pixel1"], data=image_directory, speedup=1.05, max_drop=50, fast=True
    ).targets
    (row,) = mobilefit.run_json("report", "out")["rows"]
    assert (row["macs"], row["latency"]["ms"]) == (pruned.macs, pruned.latency_ms)
    assert row["score"]["top1"] == pruned.accuracy.top1
    assert (
        mobilefit.run_json("report", "out", "--data", image_directory)["rows"][0]["score"]["top1"]
        == pruned.accuracy.top1
    )


def test_replaced_file_invalidates_report_row(mobilefit, float_export):
    mobilefit.run_text(*float_export)
    write_report(synthetic_results.create_result(synthetic_results.create_target("host")), Path("out"))
    *_, reported, written = mobilefit.run_json("report", "out")["rows"]
    assert "replaced" in reported["failure"]
    assert (written["file"], written["score"]) == ("out/host/model.tflite", None)


def test_runs_are_ranked_by_dataset_fingerprint(mobilefit):
    runs = {"a": ("images", "same", 80), "b": ("../images", "same", 85), "c": ("images", "other", 99)}
    for name, (directory, fingerprint, top1) in runs.items():
        result = synthetic_results.create_result(
            synthetic_results.create_target("host", top1=top1), synthetic_results.create_target("pixel1")
        )
        write_report(replace(result, data=replace(result.data, folder=directory, fingerprint=fingerprint)), Path(name))
    comparison = mobilefit.run_json("report", *runs, "--target", "host")
    (recommendation,) = comparison["picks"]
    assert comparison["rows"][recommendation["row"]]["file"] == "b/host/model.tflite"
    assert "pixel1" not in Path("comparison.html").read_text("utf-8")


def test_report_of_200_runs_needs_no_torch_and_is_under_3_mb(fresh_process):
    write_report(synthetic_results.create_result(synthetic_results.create_target()), Path("run"))
    for number in range(200):
        Path(f"run{number}").mkdir()
        shutil.copy("run/report.json", f"run{number}")
    process = fresh_process("report", *(f"run{number}" for number in range(200)), blocked=["torch"])
    assert process.returncode == 0, process.stderr
    assert "The HTML report has all 600 rows" in process.stdout
    assert Path("comparison.html").stat().st_size < 3e6


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["mobilenet_v22"], "Did you mean"),
        (["missing.tflite"], "missing.tflite"),
        (["empty"], "contains no report.json"),
        (["old", "--out", "page.pdf"], "end in .html"),
        (["old", "--out", "notes.html"], "notes.md is not a report written by mobilefit"),
        (["old", "--width", "0.5"], "apply to zoo names"),
        (["old", "--budget", "nan"], "--budget"),
        (["old", "--target", "host"], "no results for that --target"),
        (["mobilenet_v2", "--width", "half"], "Give numbers"),
        (["mobilenet_v2", "--width", "1,9"], "--width must be between"),
        (["mobilenet_v2", "--precision", "int4"], "--precision must be one of"),
        (["mobilenet_v2", "--width", "1," * 40, "--resolution", "96," * 40], "the limit is 1,000"),
    ],
)
def test_report_rejects_invalid_arguments(mobilefit, released_report, arguments, expected_message):
    Path("empty").mkdir()
    Path("notes.md").write_text("user content")
    assert expected_message in mobilefit.run_failing("report", *arguments)


@pytest.mark.parametrize(
    ("corrupt_text", "expected_message"),
    [
        (lambda text: text[:500], "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 99'), "Upgrade"),
        (lambda text: text.replace('"macs": ', '"macs": "many", "was": '), "targets.0.models.0.macs"),
        (lambda text: text.replace('"speedup": ', '"speedup": NaN, "was": '), "NaN"),
        (lambda text: text.replace('"fitted"', '"unpruned"'), "no fitted model"),
    ],
)
def test_report_rejects_corrupt_json(mobilefit, released_report, corrupt_text, expected_message):
    Path("old/report.json").write_text(corrupt_text(RELEASED_REPORT.read_text()))
    assert expected_message in mobilefit.run_failing("report", "old")
