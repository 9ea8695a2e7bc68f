"""Latency tables measured through adb and ssh."""

import json
from pathlib import Path

import pytest

from mobilefit.cli import main
from mobilefit.importers.loading import load_network
from mobilefit.networks.model import Model
from mobilefit.profilers import costs
from mobilefit.profilers.devices import connection, errors
from mobilefit.profilers.devices.session import DeviceSession
from mobilefit.profilers.tables.profiling import ProfilingConfig, SamplingPlan
from mobilefit.profilers.tables.table import load_table
from tests.profilers.small_tables import use_profiling_config


@pytest.fixture(autouse=True)
def small_tables(monkeypatch):
    """Two batches of models, since the fake benchmark_model starts Python for every round."""
    plan = SamplingPlan(network_count=0, stack_count=12, variant_count=32)
    # With the default limits, the number of outlier retimings depends on the host's load.
    config = ProfilingConfig(network_plan=plan, max_outlier_retimings=1, min_percent_repeated=0)
    use_profiling_config(monkeypatch, config)


def profile_small_network(target):
    graph = load_network(Model("mobilenet_v1", width=0.25, resolution=32), shapes_only=True).graph
    return costs.profile_target(target, "tflite", "int8", [graph])


def run_cli(capsys, rig, *arguments):
    with pytest.raises(SystemExit) as exit_info:
        main([*map(str, arguments), "--target", rig.name, "--devices", str(rig.devices_file), "--json"])
    output = capsys.readouterr()
    assert exit_info.value.code == 0, output.err
    return json.loads(output.out)


@pytest.mark.parametrize(
    ("name", "launcher"), [("phone", "adb benchmark_model (0.2 s warm-up)"), ("board", "ssh python")]
)
def test_profile_and_fit_measure_on_device(
    name, launcher, request, capsys, monkeypatch, tiny_checkpoint, image_directory
):
    rig = request.getfixturevalue(name)
    # The CLI has no option for the session's last argument, the timing config.
    monkeypatch.setattr(connection, "DeviceSession", lambda *args: DeviceSession(*args[:-1], rig.timing_config))
    result = run_cli(capsys, rig, "profile", "--model", tiny_checkpoint)
    table = load_table(Path(result["path"]))
    assert table.conditions.launcher == launcher
    assert result["device_runs"] >= len(table.entries) > 2 * result["round_trips"] / 3
    assert costs.load_cost_model(rig.target, "tflite", "int8").source == "table"

    (target_result,) = run_cli(
        capsys, rig, "fit", tiny_checkpoint, "--data", image_directory, "--budget", 1000, "--fast"
    )["targets"]
    assert (target_result["cost_source"], target_result["budget_verdict"]) == ("table", "met")
    assert [model["latency"]["source"] for model in target_result["models"]] == ["measured"] * 3
    assert target_result["notes"][-1].startswith("Outputs on the device: match the host's")
    assert rig.list_leaked_resources() == []


def test_fit_ignores_attached_phone_of_other_model(phone, capsys, tiny_checkpoint, image_directory):
    phone.set_identity("Pixel 6", "oriole")
    (target_result,) = run_cli(
        capsys, phone, "fit", tiny_checkpoint, "--data", image_directory, "--budget", 1000, "--fast"
    )["targets"]
    assert (target_result["cost_source"], target_result["budget_verdict"]) == ("simulated", "unverified")


def test_profile_stores_no_table_after_unreadable_log(phone, tmp_path):
    phone.set_controls(failure="\nsilent")
    with pytest.raises(errors.UnreadableLog):
        profile_small_network(phone.target)
    assert list((tmp_path / "home").rglob("*.json")) == []
    assert costs.load_cost_model(phone.target, "tflite", "int8").source == "simulated"
