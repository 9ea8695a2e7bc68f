"""Interleaved timing on a device whose speed changes."""

from types import SimpleNamespace

import pytest

from mobilefit.profilers.devices.round_timer import RoundTimer
from mobilefit.profilers.devices.transport import CommandResult
from mobilefit.profilers.targets import Target
from mobilefit.profilers.timing import Timing, TimingConfig
from tests.profilers.scripted_runner import REFERENCE_FILE, REFERENCE_MS, ScriptedRunner

LATENCIES_MS = {"pruned": 10, "unpruned": 20}
STARTUPS_S = [0.005, 0.1]


def create_timer(runner, transport_name="local") -> RoundTimer:
    """A timer that never pauses, on a transport with empty thermal readings."""
    transport = SimpleNamespace(
        target=Target("device", transport_name), execute=lambda commands, timeout_s: [CommandResult(0, "")] * 2
    )
    return RoundTimer(transport, runner, (), REFERENCE_FILE, TimingConfig(pause_s=0))


def time_pair(get_slowdown, startup_s, transport_name="local", **options):
    timer = create_timer(ScriptedRunner(LATENCIES_MS, get_slowdown, startup_s), transport_name)
    return [Timing.from_rounds(rounds) for rounds in timer.time_rounds(list(LATENCIES_MS), 7, 0.1, **options)]


@pytest.mark.parametrize("startup_s", STARTUPS_S)
@pytest.mark.parametrize(("before", "after"), [(1, 1.3), (1.3, 1)])
def test_speed_step_at_any_round_preserves_speedup(startup_s, before, after):
    for step_index in range(34):
        pruned, unpruned = time_pair(lambda index, step=step_index: before if index < step else after, startup_s)
        assert unpruned.latency_ms / pruned.latency_ms == pytest.approx(2, rel=1e-4)
        assert round(pruned.latency_ms, 3) in (10, 13)


@pytest.mark.parametrize("startup_s", STARTUPS_S)
def test_speed_ramp_preserves_speedup_within_tolerance(startup_s):
    pruned, unpruned = time_pair(lambda index: 1 + 0.01 * index, startup_s)
    assert unpruned.latency_ms / pruned.latency_ms == pytest.approx(2, rel=0.02)


def test_persistent_slowdown_is_returned_with_warning(capsys):
    pruned, _ = time_pair(lambda index: 1 if index < 3 else 2, 0.1, "adb")
    assert pruned.latency_ms == pytest.approx(20, rel=1e-4)
    assert "ran 100% slower than its best speed" in capsys.readouterr().err


def test_temporary_slowdown_is_retried(capsys):
    pruned, _ = time_pair(lambda index: 2 if 3 <= index < 21 else 1, 0.1, "adb")
    assert pruned.latency_ms == pytest.approx(10, rel=1e-4)
    assert "slower" not in capsys.readouterr().err


def test_missing_common_speed_logs_warning(capsys):
    time_pair(lambda index: 1 + index % 3 / 5, 0.005)
    assert "may not be comparable" in capsys.readouterr().err


@pytest.mark.parametrize("startup_s", STARTUPS_S)
def test_relative_rounds_record_reference_latency(startup_s):
    pruned, _ = time_pair(lambda index: 1 if index < 10 else 1.3, startup_s, relative=True)
    assert {round(latency_ms, 3) for latency_ms in pruned.rounds_ms} == {10, 13}
    for latency_ms, reference_ms in zip(pruned.rounds_ms, pruned.references_ms, strict=True):
        assert latency_ms / reference_ms == pytest.approx(10 / REFERENCE_MS, rel=1e-4)


def test_relative_timing_retries_model_under_contention():
    runner = ScriptedRunner(dict.fromkeys("abcd", 10), lambda index: 1.4 if 6 <= index < 9 else 1, startup_s=0.005)
    timings = map(Timing.from_rounds, create_timer(runner).time_rounds(list("abcd"), 1, 0.01, relative=True))
    assert [round(timing.latency_ms, 3) for timing in timings] == [10] * 4
