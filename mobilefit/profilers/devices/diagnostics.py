"""Tests each prerequisite of timing on a target, and saves the command output for a bug report."""

import platform
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mobilefit.errors import MobilefitError
from mobilefit.profilers.devices.connection import open_transport
from mobilefit.profilers.devices.errors import Throttled
from mobilefit.profilers.devices.hardware import detect_hardware, select_cores, validate_device_model
from mobilefit.profilers.devices.log_redaction import redact_log
from mobilefit.profilers.devices.output_check import check_outputs
from mobilefit.profilers.devices.program_runners import ProgramRunner
from mobilefit.profilers.devices.reference_model import build_reference_model
from mobilefit.profilers.devices.session import DeviceSession, start_runner
from mobilefit.profilers.devices.thermal import read_thermal_state
from mobilefit.profilers.targets import Format, Target
from mobilefit.profilers.timing import TimingConfig
from mobilefit.storage import get_home_directory, write_atomically

_STEP_NAMES = ("connection", "device", "program", "cores", "temperature", "outputs", "timing")


@dataclass(frozen=True)
class CheckStep:
    name: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class DeviceCheck:
    target: str
    passed: bool
    steps: tuple[CheckStep, ...]  # Up to and including the first failure.
    log: Path


def check_device(target: Target, format: Format | None = None, *, download: bool = False) -> DeviceCheck:
    """Check `target` for `format`; `download` is as in `connect`. An error is returned as a failed step."""
    transcript = [f"Python {platform.python_version()} on {platform.platform()}", repr(target)]
    steps: list[CheckStep] = []
    try:
        for detail in _run_steps(target, format or target.format, download, transcript):
            steps.append(CheckStep(_STEP_NAMES[len(steps)], True, detail))
    except MobilefitError as error:
        steps.append(CheckStep(_STEP_NAMES[len(steps)], False, str(error)))
    log_path = get_home_directory() / "checks" / f"{target.name}.txt"
    write_atomically(log_path, redact_log([*transcript, *map(repr, steps), ""], target))
    return DeviceCheck(target.name, steps[-1].passed, tuple(steps), log_path)


def _run_steps(target: Target, format: Format, download: bool, transcript: list[str]) -> Iterator[str]:
    """Yield the detail text of each step in _STEP_NAMES."""
    with open_transport(target, transcript) as transport:
        yield target.transport

        hardware = detect_hardware(transport)
        validate_device_model(target, hardware)
        yield f"{hardware.model} ({hardware.processor})"

        runner = start_runner(transport, hardware, format, download=download)
        age_text = f", {runner.age_days} days old" if isinstance(runner, ProgramRunner) else ""
        yield f"{runner.launcher}: {runner.runtime} {runner.version}{age_text}"

        cores = select_cores(transport, hardware)
        yield f"pinned to {list(cores)}" if cores else "not pinned"

        thermal_state = read_thermal_state(transport)
        if thermal_state.is_hot:
            raise Throttled(f"Too hot to time ({thermal_state}). Let it cool down; `profile` waits automatically.")
        yield str(thermal_state)

        session = DeviceSession(transport, hardware, runner, cores, format, TimingConfig())
        reference_model = build_reference_model(format)
        yield str(check_outputs(session, reference_model, format, "float32"))

        (timing,) = session.time_models([reference_model])
        delegation = timing.delegation.extent if timing.delegation else "not reported"
        yield f"the reference model measured {timing.latency_ms:.3f} ms; delegation: {delegation}"
