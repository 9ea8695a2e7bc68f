"""The parsers on output from real programs and phones. Skipped without it: it cannot be redistributed."""

import json
import re
from pathlib import Path

import pytest

from mobilefit.profilers.devices import errors
from mobilefit.profilers.devices.adb import Phone, parse_phones
from mobilefit.profilers.devices.hardware import find_fast_cores, parse_hardware
from mobilefit.profilers.devices.log_parsers import parse_benchmark_model, parse_delegation, parse_perf_test
from mobilefit.profilers.devices.transport import CommandResult
from mobilefit.profilers.timing import Delegation

TRANSCRIPTS = Path(__file__).parents[4] / "shared/transcripts"
pytestmark = pytest.mark.skipif(not TRANSCRIPTS.is_dir(), reason="needs the recordings in ../shared/transcripts")


def read_transcript(name):
    return (TRANSCRIPTS / name).read_text()


def parse_commands(name):
    """The (command, result) pairs of the recorded session `name`."""
    matches = re.findall(r"^\$ (.*)\n((?:  (?:out|err)\| .*\n)*)  rc=(\d+)", read_transcript(name), re.M)
    return [
        (command, CommandResult(int(exit_code), re.sub(r"^  (out|err)\| |\^M", "", output, flags=re.M)))
        for command, output, exit_code in matches
    ]


@pytest.mark.parametrize(
    ("name", "parse", "run_count", "typical_ms"),
    [
        ("classic_2019_android.txt", parse_benchmark_model, 15, 66.7676),
        ("classic_2020_android_gpu.txt", parse_benchmark_model, 50, 119.375),
        ("classic_2021_raspberrypi4.txt", parse_benchmark_model, 50, 55.0432),
        ("classic_2022_logcat_nnapi.txt", parse_benchmark_model, 75, 12.1676),
        ("litert_early_android_xnnpack_profile.txt", parse_benchmark_model, 2112, 0.462),
        ("litert_2026_pixel10.txt", parse_benchmark_model, 65, 16.621),
        ("ort_perf_test_android_new.txt", parse_perf_test, 5, 99.5086),
        ("ort_perf_test_2020.txt", parse_perf_test, 10, 144.871),
    ],
)
def test_parsers_read_run_count_and_latency(name, parse, run_count, typical_ms):
    result = parse(read_transcript(name))
    assert (result.run_count, result.typical_ms) == (run_count, pytest.approx(typical_ms))


@pytest.mark.parametrize(
    ("name", "accelerator", "expected"),
    [
        ("classic_2020_android_gpu.txt", True, Delegation("full", 1)),
        ("classic_2022_logcat_nnapi.txt", True, Delegation("partial", 44)),
        ("litert_early_android_xnnpack_profile.txt", False, Delegation("full", 1, 1, 1)),
    ],
)
def test_parse_delegation_reads_recorded_logs(name, accelerator, expected):
    assert parse_delegation(read_transcript(name), accelerator=accelerator) == expected


def test_parse_benchmark_model_edge_cases():
    logs = [result.output for _, result in parse_commands("local_classic_timing_loop.txt")]
    default, single_run, ignored_flag, invalid_flag, dry_run, slow_model = logs
    rounds = [parse_benchmark_model(output) for output in (default, single_run, slow_model)]
    assert [(result.run_count, result.median_ms) for result in rounds] == [(481, 2.07), (1, 2.074), (2, 1101.962)]
    assert rounds[2].mean_ms == 1101.03
    with pytest.raises(errors.RunFailed, match="ignored --num_runs=9"):
        parse_benchmark_model(ignored_flag)
    for output in (invalid_flag, dry_run):
        with pytest.raises(errors.UnreadableLog):
            parse_benchmark_model(output)


@pytest.mark.parametrize(
    "name",
    [
        "classic_profile_no_delegate.txt",
        "local_litert241_profile_aarch64_int8.txt",
        "local_litert241_profile_two_partitions.txt",
        "local_litert_benchmark_py.txt",
        "local_litert_benchmark_py.json",
    ],
)
def test_parse_benchmark_model_rejects_other_output_formats(name):
    with pytest.raises(errors.UnreadableLog):
        parse_benchmark_model(read_transcript(name))


@pytest.mark.parametrize("name", ["local_adb29.txt", "local_adb34.txt"])
def test_parse_phones_reads_recorded_adb_output(name):
    outputs = [result.output for command, result in parse_commands(name) if command == "adb devices -l"]
    no_phones, one_phone, four_phones, _ = map(parse_phones, outputs)
    assert (no_phones, one_phone) == ([], [Phone("127.0.0.1:15555", "device")])
    assert [phone.state for phone in four_phones] == ["device", "unauthorized", "offline", "device"]
    assert four_phones[-1] == Phone("127.0.0.1:15603", "device", "Pixel", "sailfish")


def test_last_line_is_cause_of_ssh_failure():
    causes = [result.last_line for _, result in parse_commands("local_ssh.txt") if result.exit_code == 255]
    assert causes[0] == "Host key verification failed"
    assert causes[2].endswith("Connection refused")


@pytest.mark.parametrize(
    ("phone", "thread_count", "expected_cores"),
    [
        ("pixel", 1, (2, 3)),
        ("pixel-xl", 2, (2, 3)),
        ("pixel-2-xl", 1, (4, 5, 6, 7)),
        ("galaxy-s9-global", 4, (4, 5, 6, 7)),
        ("pixel-8", 1, (8,)),
        ("pixel-8", 2, (4, 5, 6, 7, 8)),
        ("nexus5x", 1, None),
        ("meizu-pro-6", 1, None),
    ],
)
def test_find_fast_cores_on_recorded_phones(phone, thread_count, expected_cores):
    dump = json.loads(read_transcript("android_cpu_dumps.json"))[phone]
    hardware = parse_hardware(dump["files"], dump["getprop"], "Linux", "aarch64")
    assert (hardware.codename, hardware.is_emulated) == (dump["getprop"]["ro.product.device"], False)
    if expected_cores:
        assert find_fast_cores(hardware.core_speeds, thread_count) == expected_cores
    else:
        with pytest.raises(errors.CoresUnavailable, match="offline or report no frequency"):
            find_fast_cores(hardware.core_speeds, thread_count)
