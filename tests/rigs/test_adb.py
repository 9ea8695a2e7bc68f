"""Real adb against real adbd. The benchmark programs are fakes (fake_benchmark.py)."""

import hashlib
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from mobilefit.profilers.devices import add_device, check_device, check_outputs, connect, errors, list_devices
from mobilefit.profilers.devices.connection import open_transport
from mobilefit.profilers.devices.reference_model import build_reference_model
from mobilefit.profilers.targets import find_target
from mobilefit.profilers.timing import Conditions, Delegation, Timing, TimingConfig


def time_reference_model(target, format="tflite", **config_overrides) -> Timing:
    with connect(target, format, config=TimingConfig(pause_s=0.01, **config_overrides)) as device:
        return device.time_models([build_reference_model(format)], rounds=1, seconds_per_round=0.001)[0]


@pytest.mark.parametrize(("build", "runtime"), [("classic", "tflite"), ("litert", "litert")])
def test_batch_is_timed_on_fast_core_and_cleaned_up(phone, build, runtime):
    model = build_reference_model("tflite")
    target = phone.configure(benchmark_model=phone.programs[build])
    with connect(target, "tflite", config=phone.timing_config) as device:
        assert (check_outputs(device, model, "tflite", "float32").error is None) == (build == "litert")
        device.time_models([model], rounds=1)
        latencies_us = [1, 10, 20, 30, 40, 1, 50, 60, 70, 15, 1, 25, 35, 45, 55, 1, 65, 5, 1]
        phone.set_controls(latency_us="\n".join(map(str, latencies_us)))
        initial_trip_count, initial_run_count = device.round_trip_count, device.run_count
        timings = device.time_models([model] * 7, rounds=2, seconds_per_round=0.001)
        assert (device.round_trip_count - initial_trip_count, device.run_count - initial_run_count) == (4, 19)
    assert [round(timing.latency_ms * 1000) for timing in timings] == [10, 20, 30, 40, 50, 60, 5]
    assert timings[0].rounds_ms == (0.010, 0.015)
    assert timings[0].p90_ms is None
    digest = hashlib.sha256(Path(phone.programs[build]).read_bytes()).hexdigest()
    assert device.conditions == Conditions(
        "Pixel",
        "test-rig",
        runtime,
        f"sha256:{digest}",
        "cpu",
        1,
        (phone.fast_core,),
        "adb benchmark_model (0.2 s warm-up)",
    )
    assert phone.read_launch_log()[-1].startswith(f"[{phone.fast_core}] --graph=")
    assert phone.list_leaked_resources() == []


def test_onnx_is_timed_with_configured_perf_test(phone):
    phone.set_controls(latency_us=100)
    timing = time_reference_model(phone.target, "onnx")
    assert (timing.latency_ms, timing.p90_ms) == (pytest.approx(0.1), None)
    assert timing.run_count in (4010, 4011)
    phone.set_controls(unknown_flag="r")
    with pytest.raises(errors.RunFailed, match="ignored -r"):
        time_reference_model(phone.target, "onnx")
    with pytest.raises(errors.ProgramUnavailable, match="onnxruntime_perf_test:"):
        time_reference_model(phone.configure(onnxruntime_perf_test=None), "onnx")


def test_missing_phone_raises_device_absent(adb_server):
    with pytest.raises(errors.DeviceAbsent, match="No phone"):
        time_reference_model(find_target("pixel1"))


def test_unauthorized_phone_raises_device_unavailable(unauthorized_phone):
    with pytest.raises(errors.DeviceUnavailable, match="debugging prompt"):
        time_reference_model(find_target("pixel1"))
    assert [(entry.phone.state, entry.targets) for entry in list_devices().phones] == [("unauthorized", ())]


def test_two_phones_require_serial(phone_factory):
    first, second = phone_factory(), phone_factory()
    with pytest.raises(errors.SeveralDevices, match=second.serial):
        time_reference_model(first.target)
    second.set_controls(latency_us=222)
    assert time_reference_model(first.configure(serial=second.serial)).latency_ms == 0.222


def test_duplicate_adb_entries_count_as_one_phone(phone_factory):
    entries = phone_factory(), phone_factory()
    for entry in entries:
        entry.set_identity("Pixel", "sailfish", serial_number="FA68W0301")
        entry.set_controls(latency_us=222)
    assert time_reference_model(entries[0].target).latency_ms == 0.222


def test_halted_fast_core_falls_back_to_wider_mask(phone, capsys):
    phone.halt_fast_core()
    phone.set_controls(latency_us=222)
    with connect(phone.target, "tflite", config=phone.timing_config) as device:
        assert device.time_models([build_reference_model("tflite")], rounds=1)[0].latency_ms == 0.222
    assert device.conditions.cores == ()
    assert f"rejects the affinity mask [{phone.fast_core}]" in capsys.readouterr().err


def test_other_phone_model_is_rejected_and_can_be_added(phone, tmp_path):
    phone.set_identity(model="Galaxy: S9 #2", codename="starlte")
    with pytest.raises(errors.WrongDevice, match="starlte"):
        time_reference_model(phone.target)
    original_content = f"# A comment.\r\npixel1:\r\n  benchmark_model: {phone.programs['classic']}  # nightly".encode()
    phone.devices_file.write_bytes(original_content)
    added = add_device("s9", phone.devices_file)
    assert phone.devices_file.read_bytes().startswith(original_content + b"\r\n")
    assert added.target == find_target("s9", phone.devices_file)
    assert (added.target.models, added.target.description) == (("starlte",), "Galaxy: S9 #2 (test-rig)")
    assert phone.list_leaked_resources() == []


@pytest.mark.parametrize("emulator_properties", [{"qemu": "1"}, {"abi": "arm64-v8a"}])
def test_emulator_raises_emulated_device(phone, emulator_properties):
    phone.set_identity(model="Pixel", codename="sailfish", **emulator_properties)
    with pytest.raises(errors.EmulatedDevice):
        time_reference_model(phone.target)


@pytest.mark.parametrize(
    ("controls", "error", "message"),
    [
        ({"unknown_flag": "num_threads"}, errors.RunFailed, "ignored --num_threads=1"),
        ({"failure": "\ntruncate"}, errors.UnreadableLog, "no readable result"),
        ({"failure": "\nsilent"}, errors.UnreadableLog, "no readable result"),
        ({"failure": "\nfail_late"}, errors.RunFailed, "Benchmarking failed"),
        ({"failure": "wrong_outputs"}, errors.WrongOutputs, "Do not deploy"),
        ({"failure": "hang"}, errors.RunHung, "over 3 s"),
    ],
)
def test_program_failure_raises_specific_error(phone, controls, error, message):
    phone.set_controls(**controls)
    with pytest.raises(error, match=message):
        time_reference_model(phone.configure(timeout_s=3 if error is errors.RunHung else 60))
    assert phone.list_leaked_resources() == []


def test_malformed_log_is_retried_once(phone):
    phone.set_controls(failure="\ntruncate\nnone", latency_us=123)
    assert time_reference_model(phone.target).latency_ms == 0.123


def test_gpu_delegation_is_reported_and_cpu_fallback_rejected(phone):
    target = phone.configure(delegate="gpu")
    phone.set_controls(gpu="full")
    assert time_reference_model(target).delegation == Delegation("full", 1)
    phone.set_controls(gpu="partial")
    assert time_reference_model(target).delegation == Delegation("partial", 1, 5, 9)
    phone.set_controls(gpu="none")
    with pytest.raises(errors.RunFailed, match="not a GPU latency"):
        time_reference_model(target)


def test_litert_gpu_run_needs_no_delegation_log_and_rejects_cpu_fallback(phone):
    target = phone.configure(delegate="gpu", benchmark_model=phone.programs["litert"])
    phone.set_controls(gpu="full")
    assert time_reference_model(target).delegation == Delegation("full")
    phone.set_controls(gpu="partial")
    with pytest.raises(errors.RunFailed, match="Failed to compile"):
        time_reference_model(target)


def test_disconnect_during_run_raises_device_lost(phone):
    phone.set_controls(failure="\n\n\n\nhang")
    disconnect_thread = threading.Thread(target=lambda: (phone.wait_until_hanging(), phone.disconnect()))
    disconnect_thread.start()
    with pytest.raises(errors.DeviceLost):
        time_reference_model(phone.configure(timeout_s=5))
    disconnect_thread.join()
    phone.wait_until(lambda: not phone.list_leaked_resources())  # The script on the phone cleans up at timeout_s.


def test_sigint_cleans_up_device(phone):
    phone.set_controls(failure="hang")
    program = (
        "import pathlib, signal; from mobilefit.profilers import devices, targets;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        f"devices.check_device(targets.find_target('pixel1', pathlib.Path({str(phone.devices_file)!r})))"
    )
    with subprocess.Popen([sys.executable, "-c", program], start_new_session=True) as process:
        phone.wait_until_hanging()
        assert phone.list_process_ids()
        os.killpg(process.pid, signal.SIGINT)  # Like a terminal, signal the whole group, including adb.
    assert process.returncode == -signal.SIGINT
    assert phone.list_leaked_resources() == []


def test_timing_waits_for_cooldown_until_timeout(phone, capsys):
    phone.set_controls(thermalservice="Thermal Status: 2", latency_us=500)
    with pytest.raises(errors.Throttled, match="thermal status 2"):
        time_reference_model(phone.target, cooldown_timeout_s=0.1)
    capsys.readouterr()
    phone.set_controls(next_thermalservice="Thermal Status: 0")
    assert time_reference_model(phone.target).latency_ms == 0.5
    assert "Waiting for pixel1 to cool down" in capsys.readouterr().err


def test_slowdown_is_retried_or_reported(phone, capsys):
    model = build_reference_model("tflite")
    phone.set_controls(latency_us=500)
    with connect(phone.target, "tflite", config=TimingConfig(pause_s=0.01, max_retries=1)) as device:
        device.time_models([model], rounds=1)
        phone.set_controls(slowdown="1\n2\n2\n1")
        assert device.time_models([model], rounds=1)[0].latency_ms == 0.5
        phone.set_controls(slowdown=2)
        assert device.time_models([model], rounds=1)[0].latency_ms == 1.0
    assert "ran 100% slower than its best speed" in capsys.readouterr().err


def test_unavailable_core_raises_cores_unavailable(phone):
    with pytest.raises(errors.CoresUnavailable, match="1000"):
        time_reference_model(phone.configure(cores=[phone.fast_core, 1000]))


def test_program_for_other_architecture_raises_program_unavailable(phone, rig_directory):
    with pytest.raises(errors.ProgramUnavailable, match="does not start"):
        time_reference_model(phone.configure(benchmark_model=str(rig_directory / "arm64/usr/bin/python3.11")))


def test_shell_metacharacters_are_quoted(phone, tmp_path):
    text = "a b'; touch injected #\"$(touch injected)`touch injected`*"
    with open_transport(phone.target) as transport:
        printf_result, ls_result = transport.execute([["printf", "%s", text], ["ls"]], 10)
    assert (printf_result.output, ls_result.output) == (text, "")
    program = Path(phone.programs["classic"]).rename(tmp_path / text)
    phone.set_controls(latency_us=77)
    assert time_reference_model(phone.configure(benchmark_model=str(program))).latency_ms == 0.077
    with pytest.raises(errors.DeviceAbsent) as error:
        time_reference_model(phone.configure(serial=text))
    assert repr(text) in str(error.value)


def test_execute_returns_exit_codes_of_fast_commands(phone):
    with open_transport(phone.target) as transport:
        results = transport.execute([["true"], ["false"]] * 100, 10, [phone.fast_core])
    assert [result.exit_code for result in results] == [0, 1] * 100


def test_open_removes_only_stale_work_directories(phone):
    old, recent, other = (phone.work_directory / name for name in ("mobilefit-run-1 app", "mobilefit-run-2", "app"))
    for directory in (old, recent, other):
        directory.mkdir()
    for directory in (old, other):
        os.utime(directory, (0, 0))
    with open_transport(phone.target):
        pass
    assert set(phone.list_leaked_resources()) == {recent, other}


def test_check_device_runs_every_step_and_saves_log(phone):
    check = check_device(phone.target)
    details = {step.name: step.detail for step in check.steps}
    assert check.passed
    assert details["temperature"] == "thermal status 0, battery 29.1 C"
    assert details["program"].endswith(", 0 days old")
    assert details["outputs"].startswith("match")
    assert "Running benchmark for at least" in check.log.read_text()
    phone.set_controls(battery="  temperature: 431")
    check = check_device(phone.target)
    assert (check.passed, check.steps[-1].name) == (False, "temperature")
    assert "temperature: 431" in check.log.read_text()
