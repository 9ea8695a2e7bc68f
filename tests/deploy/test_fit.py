"""`fit`, `search` and `prune` through the API. Tests that depend on a device's latency simulate it."""

import json
import shlex
import shutil
from functools import partial
from pathlib import Path

import pytest

from mobilefit import api
from mobilefit.cli import main
from mobilefit.deploy.fit_config import FitConfig, SelectionConfig
from mobilefit.deploy.fit_request import FitRequest
from mobilefit.export.runtimes import open_runtime
from mobilefit.profilers import target_profiler
from mobilefit.profilers.devices import connection
from mobilefit.profilers.devices.session import DeviceSession
from mobilefit.profilers.latency import Latency
from mobilefit.profilers.tables.profiling import ProfilingConfig, SamplingPlan
from mobilefit.profilers.timing import TimingConfig
from mobilefit.pruning import candidates, reconstruction
from mobilefit.search.options import ImpossibleBudget
from tests import samples
from tests.profilers.small_tables import use_profiling_config


@pytest.fixture
def fit(small_checkpoint, small_dataset):
    def run_command(command=api.fit, **options):
        return command(small_checkpoint, **{"targets": ["pixel1"], "data": small_dataset, "fast": True, **options})

    return run_command


def simulate_device(monkeypatch, get_latency_ms):
    """`get_latency_ms` takes a file's number of int8 weights, or None for a float file."""

    def measure_file(content):
        runtime = open_runtime(content)
        tensors = runtime.interpreter.get_tensor_details()
        weight_count = sum(int(tensor["shape"].prod()) for tensor in tensors if tensor["name"].endswith(".weight"))
        ms = get_latency_ms(weight_count if runtime.get_interface()["inputs"][0]["type"] == "int8" else None)
        return Latency(ms, "measured", (ms, ms * 1.001))

    monkeypatch.setattr(target_profiler, "measure_files", lambda target, format, files: list(map(measure_file, files)))


def test_fit_without_device_is_unverified_and_its_command_reproduces_it(fit, small_dataset, capsys):
    result = fit(speedup=1.2, max_drop=10)
    (target,) = result.targets
    assert (target.budget_verdict, target.models[-1].latency.source) == ("unverified", "simulated")
    assert 1.2 <= target.speedup < 1.35
    assert target.models[-1].macs < target.models[0].macs == api.inspect(result.command.split()[2]).macs
    report = json.loads(Path("out/report.json").read_text())
    assert report["targets"][0]["accuracy"]["top1"] == api.eval("out/pixel1/model.tflite", data=small_dataset).top1 > 80
    assert api.inspect("out/pixel1/checkpoint.safetensors").macs == target.models[-1].macs
    assert all(note in Path("out/report.html").read_text() for note in target.notes if "'" not in note)

    first_content = Path("out/pixel1/model.tflite").read_bytes()
    with pytest.raises(SystemExit) as exit_info:
        main([*shlex.split(result.command)[1:], "--json"])
    assert exit_info.value.code == 0
    assert json.loads(capsys.readouterr().out)["targets"][0]["speedup"] == target.speedup
    assert Path("out/pixel1/model.tflite").read_bytes() == first_content
    with pytest.raises(api.MobilefitError, match="force=True"):
        fit(speedup=1.1)
    with pytest.raises(api.MobilefitError, match="force=True"):
        fit(speedup=1.2, max_drop=10, precision="float32")


class CoarseSession(DeviceSession):
    """Times real files, in short rounds that are never retried, for tests that do not depend on the latencies."""

    def __init__(self, *args):
        super().__init__(*args[:-1], TimingConfig(max_retries=0, pause_s=0))

    def time_models(self, models, **options):
        return super().time_models(models, **options | {"seconds_per_round": 1e-3})


def test_fit_measures_file_on_host(fit, monkeypatch):
    plan = SamplingPlan(network_count=6, stack_count=20, variant_count=16)
    config = ProfilingConfig(network_plan=plan, max_outlier_retimings=0, min_percent_repeated=0)
    use_profiling_config(monkeypatch, config)
    monkeypatch.setattr(connection, "DeviceSession", CoarseSession)
    (target,) = fit(targets=["host"], budget=1000.0, format="onnx").targets
    assert (target.cost_source, target.budget_verdict, target.file) == ("table", "met", "host/model.onnx")
    assert [model.latency.source for model in target.models] == ["measured"] * 3
    assert not target.steps


def test_fit_creates_head_for_unknown_classes(fit, tmp_path):
    samples.write_images(tmp_path / "renamed", 25, classes=("10", "2", "<b>"))
    result = fit(data=tmp_path / "renamed", speedup=1.1, max_drop=20)
    assert result.data.new_head
    assert Path("out/pixel1/labels.txt").read_text().splitlines() == ["2", "10", "<b>"]
    assert result.targets[0].accuracy.top1 > 75


def test_fit_reports_agreement_for_unlabelled_images(fit, small_dataset, tmp_path):
    (tmp_path / "flat").mkdir()
    for path in small_dataset.glob("train/*/*"):
        shutil.copy(path, tmp_path / "flat" / f"{path.parent.name}{path.name}")
    accuracy = fit(data=tmp_path / "flat", speedup=1.1).targets[0].accuracy
    assert accuracy.top1 is None
    assert accuracy.agreement > 85


def test_higher_drop_limit_gives_faster_model(fit, monkeypatch):
    config = FitConfig(selection=SelectionConfig(max_untrained_trials=2))
    monkeypatch.setattr(FitRequest, "from_options", partial(FitRequest.from_options, config=config))
    strict, relaxed = (fit(api.prune, max_drop=max_drop, out=f"out{max_drop}").targets[0] for max_drop in (1, 15))
    assert relaxed.speedup > strict.speedup >= 1
    assert api.inspect(relaxed.checkpoint).params == relaxed.params


def test_impossible_budget_error_states_minimum_latency(fit):
    with pytest.raises(ImpossibleBudget, match=r"latency with .* is 0\.\d+ ms"):
        fit(budget=1e-4)
    assert not Path("out").exists()


def test_slow_device_causes_further_pruning(fit, monkeypatch, small_network):
    predicted = fit(speedup=1.1, max_drop=50, out="predicted").targets[0]
    simulate_device(monkeypatch, lambda weight_count: 4 + (weight_count or 0) / small_network.graph.params)
    target = fit(speedup=1.1, max_drop=50).targets[0]
    assert target.budget_verdict == "met"
    assert target.models[-1].latency.ms <= target.budget_ms
    assert target.models[-1].params < predicted.models[-1].params


def test_fit_over_budget_on_device_fails_without_model_file(fit, monkeypatch, small_checkpoint):
    budget_ms = api.inspect(small_checkpoint, target="pixel1").latency_ms
    simulate_device(monkeypatch, lambda weight_count: 1.35 * budget_ms)
    with pytest.raises(api.FitFailed, match="over the budget") as failure:
        fit(budget=budget_ms, max_drop=100)
    assert failure.value.result.targets[0].budget_verdict == "missed"
    assert sorted(path.name for path in Path("out").rglob("*")) == [
        f"report.{suffix}" for suffix in ("csv", "html", "json", "md")
    ]


def test_fit_fails_above_drop_limit(fit, monkeypatch):
    monkeypatch.setattr(reconstruction, "fold_pruned_inputs", lambda node, *_: node)
    for module in (reconstruction, candidates):
        monkeypatch.setattr(module, "reconstruct_weights", lambda node, *_: node)
    with pytest.raises(api.FitFailed, match=r"drop of .* points"):
        fit(speedup=2.5)
    assert not Path("out/pixel1").exists()


def test_report_recommends_float_if_faster(fit, monkeypatch):
    simulate_device(monkeypatch, lambda weight_count: 9.0 if weight_count else 5.0)
    fit(budget=10.0)
    assert (
        "Float is faster than int8 here (5.00 ms in float against 9.00 ms in int8"
        in Path("out/report.html").read_text()
    )


def test_fit_does_not_overwrite_foreign_report(fit):
    Path("out").mkdir()
    Path("out/report.html").write_text("user content")
    with pytest.raises(api.MobilefitError, match="force=True"):
        fit(speedup=1.1)
    assert Path("out/report.html").read_text() == "user content"


@pytest.mark.parametrize(
    "constraints",
    [{"budget": 1.0, "speedup": 2.0}, {"budget": -1.0}, {"speedup": 0.5}, {"speedup": float("nan")}, {"max_drop": -1}],
)
def test_fit_rejects_invalid_constraints(fit, constraints):
    with pytest.raises(api.MobilefitError, match=r"`(budget|speedup|max_drop)`"):
        fit(**constraints)
