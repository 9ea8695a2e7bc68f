"""Real ssh against real sshd."""

import os
import signal
import sys
import threading
from pathlib import Path

import pytest

from mobilefit.profilers.devices import add_device, check_outputs, connect, errors
from mobilefit.profilers.devices.connection import open_transport
from mobilefit.profilers.devices.reference_model import build_reference_model
from mobilefit.profilers.devices.runner import RoundRequest
from mobilefit.profilers.devices.script_runner import ScriptRunner


@pytest.mark.parametrize(("format", "runtime"), [("tflite", "ai-edge-litert"), ("onnx", "onnxruntime")])
def test_board_script_times_and_runs_models(board, format, runtime):
    model, core = build_reference_model(format), max(os.sched_getaffinity(0))
    with connect(board.configure(cores=[core]), format, config=board.timing_config) as device:
        assert check_outputs(device, model, format, "float32").error == 0
        timings = device.time_models([model] * 20, rounds=2, seconds_per_round=0.001)
    assert [len(timing.rounds_ms) for timing in timings] == [2] * 20
    conditions = device.conditions
    assert (conditions.runtime, conditions.launcher, conditions.cores) == (runtime, "ssh python", (core,))
    assert board.list_leaked_resources() == []


def test_board_script_warms_up_core_before_first_round(board, tmp_path):
    """Uses a fake onnxruntime whose inferences take 20 ms for the first 0.1 s, and 1 ms after it."""
    (tmp_path / "onnxruntime.py").write_text(
        "import time\nfrom unittest.mock import MagicMock\n"
        "__version__, SessionOptions, InferenceSession = '1', MagicMock(), MagicMock()\n"
        "slow_runs = [0.02] * 5\n"
        "InferenceSession().run_with_iobinding = lambda _: time.sleep(slow_runs.pop() if slow_runs else 0.001)\n"
    )
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH={tmp_path} exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    with open_transport(board.configure(python=str(python))) as transport:
        transport.put_file("model.onnx", b"")
        (first_round,) = ScriptRunner(transport, "onnx").time_rounds([RoundRequest("model.onnx", 0.001)], ())
    assert first_round.min_ms < 20


def test_missing_python_runtime_falls_back_to_benchmark_model(board, tmp_path):
    target = board.configure(python="/no/python")
    with pytest.raises(errors.ProgramUnavailable, match=r"(?s)ai-edge-litert.*--download"), connect(target, "tflite"):
        pass
    cached_program = tmp_path / "home/programs/classic/linux_x86-64/benchmark_model"
    cached_program.parent.mkdir(parents=True)
    header = f"#!{sys.executable}\nBUILD, CONTROL_DIRECTORY = 'classic', {str(tmp_path)!r}\n"
    cached_program.write_text(header + Path(__file__).with_name("fake_benchmark.py").read_text())
    (tmp_path / "latency_us").write_text("2500000")
    with connect(target, "tflite", config=board.timing_config) as device:
        assert device.time_models([build_reference_model("tflite")], rounds=1)[0].latency_ms == 2500
    assert device.conditions.launcher == "ssh benchmark_model (0.2 s warm-up)"
    assert board.list_leaked_resources() == []


def test_unknown_host_key_fails_without_prompt(board):
    board.known_hosts.write_text("")
    with pytest.raises(errors.DeviceUnavailable, match="Host key verification"), connect(board.target, "onnx"):
        pass


@pytest.mark.parametrize("host", ["board; touch injected", "$(touch injected)", "-oProxyCommand=touch injected"])
def test_shell_metacharacters_in_host_are_quoted(board, tmp_path, monkeypatch, host):
    monkeypatch.chdir(tmp_path)
    # The rig's ssh config maps any host name to the board. Newer clients reject such names instead.
    try:
        with open_transport(board.configure(host=host)) as transport:
            assert transport.execute([["echo", host]], 10)[0].output == f"{host}\n"
    except errors.DeviceUnavailable as error:
        assert "invalid characters" in str(error)
    assert not list(tmp_path.rglob("injected"))


def test_lost_connection_raises_device_lost_and_cleans_up(board):
    def kill_ssh_sessions():
        board.wait_until(lambda: len(board.list_process_ids()) >= 3)
        for process_id in Path(f"/proc/{board.sshd.pid}/task/{board.sshd.pid}/children").read_text().split():
            os.kill(int(process_id), signal.SIGKILL)

    kill_thread = threading.Thread(target=kill_ssh_sessions)
    with open_transport(board.target) as transport:
        kill_thread.start()
        with pytest.raises(errors.DeviceLost):
            transport.execute([["sleep", "600"]], 600)
        assert board.list_process_ids()
    kill_thread.join()
    assert board.list_leaked_resources() == []


def test_add_device_writes_connectable_target(board, tmp_path):
    added = add_device("new-board", tmp_path / "new.yaml", host="board", ssh_config=board.ssh_config)
    assert (added.target.transport, added.target.ssh_config) == ("ssh", board.ssh_config)
    with open_transport(added.target) as transport:
        assert transport.execute([["uname", "-sm"]], 10)[0].last_line == added.target.models[0]
