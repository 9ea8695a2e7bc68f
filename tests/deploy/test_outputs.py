"""An output directory that several commands write to: its report, its validated files and what they disclose."""

import csv
import json
import os
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from mobilefit import api
from mobilefit.cli import main
from mobilefit.cli.model_spec import parse_model_spec
from mobilefit.deploy.command_line import format_model_spec, format_python_call
from mobilefit.profilers import target_profiler
from mobilefit.profilers.latency import Latency
from mobilefit.reports.privacy import ReportOptions
from mobilefit.reports.writer import write_report
from tests import samples
from tests.reports import synthetic_results

RELEASED = Path(__file__).parents[1] / "released"
CHECKPOINT, MODEL = Path("out/pixel1/checkpoint.safetensors"), Path("out/pixel1/model.tflite")
REPORT_FILES = [Path(f"out/report.{suffix}") for suffix in ("json", "csv", "md", "html")]
FIT_OPTIONS = {"precision": "float32", "budget": 1000, "max_drop": 100, "fast": True}
FLOAT_EXPORT = {"target": "pixel1", "precision": "float32"}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return samples.write_images(tmp_path_factory.mktemp("private images"), 15)


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory, small_checkpoint, dataset):
    """The result and the working directory of a run with absolute paths, and a parent with its own options."""
    directory = tmp_path_factory.mktemp("run")
    (directory / "devices.yaml").write_text("board: {transport: none, core: cortex-a53, clock_ghz: 1.2}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOBILEFIT_HOME", str(tmp_path_factory.mktemp("home")))
        patch.chdir(directory)
        paths = {"data": dataset, "out": directory / "out", "devices": directory / "devices.yaml"}
        parent = api.Model(small_checkpoint, resolution=40, mean=(0.5, 0.5, 0.5))
        return api.fit(small_checkpoint, targets=["pixel1"], parents=[parent], **paths, **FIT_OPTIONS), directory


@pytest.fixture
def fitted(finished_run):
    result, directory = finished_run
    shutil.copytree(directory, ".", dirs_exist_ok=True)
    return result


@pytest.fixture
def released_run():
    shutil.copytree(RELEASED / "fused", "out")


def read_files(directory="out"):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def read_report():
    return json.loads(REPORT_FILES[0].read_text())


def list_reported_files():
    """The files in the CSV, after checking that the other three formats have each of them too."""
    with REPORT_FILES[1].open(encoding="utf-8-sig") as file:
        files = {row["file"] for row in csv.DictReader(file)} - {""}
    assert all(file in path.read_text("utf-8") for file in files for path in REPORT_FILES)
    return files


def test_second_target_joins_report_of_other_model_and_data(released_run, small_checkpoint, dataset):
    (released,) = api.report(["out"]).runs
    result = api.fit(small_checkpoint, targets=["pixel2"], data=dataset, **FIT_OPTIONS)
    assert [target.target for target in result.targets] == ["pixel2"]
    assert list_reported_files() == {"pixel1/model.tflite", "pixel2/model.tflite"}
    assert [target["target"] for target in read_report()["targets"]] == ["pixel2", "pixel1"]
    assert read_report()["format_version"] == 2
    assert released.result.command in REPORT_FILES[2].read_text("utf-8")
    latest, earlier = api.report(["out"]).runs
    assert (latest.result.model, earlier) == ("tiny", released)


def test_run_is_refused_if_it_cannot_join_report(released_run, small_checkpoint):
    REPORT_FILES[0].write_text(json.dumps(read_report() | {"format_version": 99}))
    with pytest.raises(api.MobilefitError, match="cannot join that report"):
        api.fit(small_checkpoint, targets=["pixel2"], data="never opened", **FIT_OPTIONS)


@pytest.mark.parametrize("has_data", [False, True])
def test_export_does_not_replace_validated_file(fitted, dataset, has_data):
    expected = read_files()
    with pytest.raises(api.MobilefitError, match=r"model\.tflite is a validated float32 file.*force=True"):
        api.export(CHECKPOINT, target="pixel1", precision="float16", data=dataset if has_data else None)
    assert read_files() == expected


def test_only_same_request_replaces_validated_export(small_checkpoint, dataset):
    for _ in range(2):
        api.export(small_checkpoint, data=dataset, **FLOAT_EXPORT)
    for options in {}, {"data": dataset, "seed": 1}:
        with pytest.raises(api.MobilefitError, match="is a validated"):
            api.export(small_checkpoint, **options, **FLOAT_EXPORT)


def test_export_does_not_replace_released_validated_file():
    shutil.copytree(RELEASED / "pixel1", "out/pixel1")
    with pytest.raises(api.MobilefitError, match="is a validated int8 file"):
        api.export(CHECKPOINT, **FLOAT_EXPORT)


def test_forced_export_removes_replaced_file_from_report(fitted):
    api.export(CHECKPOINT, target="pixel1", precision="float16", force=True)
    assert not any(path.exists() for path in REPORT_FILES)


def test_forced_export_marks_replaced_file_in_comparison(small_checkpoint):
    api.export(small_checkpoint, **FLOAT_EXPORT)
    api.report(["out"], out="out/report.html")
    api.export(small_checkpoint, target="pixel1", precision="float16")
    (row,) = read_report()["rows"]
    assert (row["file"], row["failure"]) == (None, "The file was replaced after the report was written.")


def test_added_onnx_file_joins_report_and_regenerated_report(fitted):
    api.export(CHECKPOINT, format="onnx", **FLOAT_EXPORT)
    assert list_reported_files() == {"pixel1/model.tflite", "pixel1/model.onnx"}
    expected = read_files()
    REPORT_FILES[3].unlink()
    api.report(["out"], out="out/report.html")
    assert read_files() == expected


def test_failed_forced_run_preserves_model_and_report(fitted, small_checkpoint, dataset, monkeypatch):
    expected, latency = read_files(), Latency(2000, "measured", (2000, 2001))
    monkeypatch.setattr(target_profiler, "measure_files", lambda target, format, files: [latency] * len(files))
    with pytest.raises(api.FitFailed, match=r"reported in out.report-pixel1-failed\.html"):
        api.fit(small_checkpoint, targets=["pixel1"], data=dataset, force=True, **FIT_OPTIONS)
    assert expected.items() <= read_files().items()
    assert "over the budget" in Path("out/report-pixel1-failed.html").read_text("utf-8")


def test_kill_between_files_preserves_model_with_its_report(fitted, monkeypatch):
    original, snapshots = read_files(), []
    with monkeypatch.context() as patch:
        # SIGKILL runs no cleanup, so a snapshot of the disk is the state that it would leave.
        for name in "replace", "unlink":
            function = getattr(os, name)
            patch.setattr(os, name, lambda *a, f=function, **k: (snapshots.append(read_files()), f(*a, **k))[1])
        api.export(CHECKPOINT, target="pixel1", precision="float16", force=True)
    final_model, backup = MODEL.read_bytes(), Path("out/.previous")
    interrupted = [files for files in snapshots if backup / "report.json" in files]
    for files in snapshots:
        if files.get(MODEL) != original[MODEL]:
            assert not files.keys() & set(REPORT_FILES)
            assert files in interrupted or files[MODEL] == final_model
    assert all(files[backup / path.relative_to("out")] == original[path] for files in interrupted for path in original)

    shutil.rmtree("out")
    for path, content in next(files for files in interrupted if MODEL not in files).items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    api.report(["out"])
    assert original.items() <= read_files().items()
    assert not backup.exists()


def test_outputs_have_no_absolute_path(fitted, dataset, tmp_path_factory):
    api.report([Path("out").absolute(), CHECKPOINT.absolute()], out=Path("out/all.html").absolute(), targets=["pixel2"])
    root = bytes(tmp_path_factory.getbasetemp().name, "utf-8")
    assert [path for path, content in read_files().items() if root in content] == []
    assert read_report()["data"]["folder"] == f"../{dataset.name}"


def test_reported_command_repeats_run(fitted, capsys):
    arguments, content = shlex.split(read_report()["command"])[1:], MODEL.read_bytes()
    assert arguments[arguments.index("--parent") + 1].endswith(",resolution=40,mean=0.5,0.5,0.5")
    api.export(CHECKPOINT, format="onnx", **FLOAT_EXPORT)
    with pytest.raises(SystemExit) as exit_info:
        main(arguments)  # Without --force, only an identical request may replace the files.
    assert exit_info.value.code == 0, capsys.readouterr().err
    assert MODEL.read_bytes() == content
    assert list_reported_files() == {"pixel1/model.tflite", "pixel1/model.onnx"}


def test_run_with_other_time_limit_does_not_replace_validated_file(small_checkpoint, dataset, fitted):
    parent = api.Model(small_checkpoint, resolution=40, mean=(0.5, 0.5, 0.5))
    with pytest.raises(api.MobilefitError, match="force=True"):
        api.fit(small_checkpoint, targets=["pixel1"], parents=[parent], data=dataset, time_limit=9, **FIT_OPTIONS)


def test_model_spec_round_trips():
    model = api.Model("a, b.onnx", 0.5, 96, "w.pth", (0, 0.5, 1), None, Path("names.txt"), 0.9, "bicubic")
    assert parse_model_spec(format_model_spec(model)) == model
    for text, message in ("a,depth=2", "'depth' in .* is not a model option"), ("a,width=wide", "Invalid width"):
        with pytest.raises(api.MobilefitError, match=message):
            parse_model_spec(text)


def test_in_memory_model_is_reported_as_python_call():
    keywords = {"parents": [api.Model("mobilenet_v2", 0.5)], "data": Path("images").absolute(), "budget": None}
    command = format_python_call("fit", api.Model(samples.TINY, resolution=32), keywords)
    write_report(
        replace(synthetic_results.create_result(synthetic_results.create_target()), command=command), Path("out")
    )
    assert read_report()["command"] == (
        "api.fit(api.Model(model_1, resolution=32), parents=[api.Model('mobilenet_v2', width=0.5)], data='images')"
        "  # model_1 is your Architecture"
    )


@pytest.mark.parametrize("out", ["comparison.html", "out/report.html"])
@pytest.mark.parametrize("is_requested", [False, True])
def test_stored_images_and_paths_are_copied_only_on_request(out, is_requested):
    directory = "/mnt/private data/images"
    target = synthetic_results.create_target(notes=(f"Cannot read {directory}/a.png.", "Layer /stem/conv/Conv"))
    result = synthetic_results.create_result(target)
    result = replace(result, data=replace(result.data, folder=directory), command=f"mobilefit fit --data '{directory}'")
    write_report(result, Path("out"), ReportOptions(images=True, paths=True))
    api.report(["out"], out=out, report_images=is_requested, report_paths=is_requested)
    for path in Path(out), Path(out).with_suffix(".json"):
        text = path.read_text("utf-8")
        assert (synthetic_results.create_thumbnail() in text, "private data" in text) == (is_requested, is_requested)
        assert "/stem/conv/Conv" in text


def test_comparison_finds_its_files_from_another_directory(released_run, monkeypatch):
    page, model = Path("comparison.html").absolute(), MODEL.absolute()
    api.report([Path("out").absolute()])
    Path("nested").mkdir()
    monkeypatch.chdir("nested")
    assert Path(api.report([page]).rows[-1].file) == model


@pytest.mark.parametrize("name", ["fitted", "released_run"])
def test_run_is_compared_on_other_target_through_its_checkpoint(name, request):
    request.getfixturevalue(name)
    (stored,) = read_report()["targets"]
    comparison = api.report(["out"], targets=["pixel6"], precisions=[stored["precision"]])
    (row,) = comparison.rows
    expected = api.inspect(CHECKPOINT, target="pixel6", precision=stored["precision"])
    assert (row.origin, row.latency.ms) == (CHECKPOINT.as_posix(), pytest.approx(expected.latency_ms))
    assert (row.score.top1, comparison.picks[0].kind) == (stored["accuracy"]["top1"], "recommended")
    assert "--data" in row.command
