"""The local transport, against the real runtimes."""

import sys
import tempfile
from dataclasses import replace

import numpy as np
import pytest

from mobilefit.export.lowering import Lowering
from mobilefit.export.model_writer import write_model
from mobilefit.networks.builder import Builder
from mobilefit.networks.ops import Add, Input
from mobilefit.profilers.devices import check_device, check_outputs, connect, errors
from mobilefit.profilers.devices.reference_model import build_reference_model
from mobilefit.profilers.devices.transport import run_process
from mobilefit.profilers.targets import Target
from mobilefit.profilers.timing import Delegation, Round, Timing, TimingConfig

HOST = Target("host", "local")


def build_add_model(format):
    builder = Builder()
    inputs = [builder.add_node(name, Input((4, 1, 1))) for name in "ab"]
    return write_model(builder.to_graph(builder.add_node("sum", Add(), *inputs)), Lowering(format, "float32"))


@pytest.mark.parametrize("format", ["tflite", "onnx"])
def test_host_runs_and_times_without_logs_or_temp_files(format, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with connect(HOST, format) as device:
        raw_output = device.run_model(build_add_model(format), np.arange(8, dtype=np.float32).tobytes())
        assert device.time_models([]) == []
        timings = device.time_models(
            [build_add_model(format), build_reference_model(format)], rounds=2, seconds_per_round=0
        )
    assert np.frombuffer(raw_output, np.float32).tolist() == [4, 6, 8, 10]
    for timing in timings:
        assert 0 < timing.min_ms <= timing.latency_ms <= timing.median_ms <= timing.p90_ms
        assert timing.run_count == 3 * len(timing.rounds_ms) >= 3
        assert timing.delegation == (Delegation("full", 1) if format == "tflite" else None)
    assert "INFO" not in "".join(capfd.readouterr())
    assert list(tmp_path.iterdir()) == []
    with connect(HOST, format) as reconnected:
        assert reconnected.conditions == device.conditions


def test_large_batch_is_split_by_size_into_few_round_trips():
    model = build_add_model("tflite")
    with connect(HOST, "tflite", config=TimingConfig(max_staged_bytes=150 * len(model))) as device:
        initial_trip_count = device.round_trip_count
        assert len(device.time_models([model] * 300, rounds=1, seconds_per_round=0)) == 300
        assert 2 <= device.round_trip_count - initial_trip_count <= 4


def test_invalid_model_or_input_raises_run_failed():
    with connect(HOST, "onnx") as device:
        with pytest.raises(errors.RunFailed, match="onnxruntime failed"):
            device.time_models([b"not a model"])
        with pytest.raises(errors.RunFailed, match="takes 32 bytes of input, not 40"):
            device.run_model(build_add_model("onnx"), bytes(40))


@pytest.mark.parametrize("corrupt", [lambda raw: raw[:-4], lambda raw: bytes(len(raw)), lambda raw: b"\xff" * len(raw)])
def test_check_outputs_rejects_corrupt_outputs(corrupt):
    model = build_reference_model("tflite")
    with connect(HOST, "tflite") as device:
        run_model = device.run_model
        device.run_model = lambda *arguments: corrupt(run_model(*arguments))
        with pytest.raises(errors.WrongOutputs):
            check_outputs(device, model, "tflite", "float32")


def test_check_device_reports_steps_and_writes_log(tmp_path, monkeypatch):
    monkeypatch.setenv("MOBILEFIT_HOME", str(tmp_path))
    check = check_device(HOST)
    assert check.passed
    assert check.steps[-1].detail.endswith("delegation: full")
    assert '"runtime": "ai_edge_litert"' in check.log.read_text()
    failed_check = check_device(replace(HOST, delegate="gpu"), "onnx")
    assert [(step.name, step.passed) for step in failed_check.steps[1:]] == [("device", True), ("program", False)]


def test_run_process_times_out_only_without_output():
    printing_script = "import time\nfor _ in range(30): print(end='.', flush=True); time.sleep(0.05)"
    assert run_process([sys.executable, "-c", printing_script], 1).output == "." * 30
    with pytest.raises(errors.RunHung):
        run_process([sys.executable, "-c", "import time; time.sleep(600)"], 0.2)


def test_timing_latency_is_minimum_round_median():
    rounds = [Round(10, median_ms + 1, median_ms - 1, median_ms, median_ms + 2) for median_ms in (11, 10, 30)]
    assert Timing.from_rounds(rounds) == Timing(10, 9, 11, 13, 30, (11, 10, 30))
