"""Milliseconds per instruction: from a device's own published latencies, or else from its core and clock."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

from mobilefit.profilers.arm_cores import ARM_CORES, PUBLISHED_DEVICES, PublishedDevice
from mobilefit.profilers.targets import Target

SCALES_FILE = Path(__file__).with_name("scales.json")
"""Written by benchmarks/arm_scales.py."""

ScalePrecision = Literal["int8", "float32"]

# Assumed factors by which an interval widens. benchmarks/arm_scales.py checks the first between published devices.
_CORE_MARGIN, _THREAD_MARGIN = 1.5, 1.3
_MAX_THREADS = 4  # No published latency uses more, and a phone's further threads run on slower cores.


@dataclass(frozen=True)
class DeviceScale:
    ms_per_instruction: float
    interval: tuple[float, float]
    """The lower and upper bound, as multiples of a prediction."""
    notes: tuple[str, ...]


@cache
def _load_scales() -> Any:
    return json.loads(SCALES_FILE.read_bytes())


def get_thread_speedup(threads: int, serial_fraction: float) -> float:
    """Amdahl's law for `threads` and `serial_fraction`."""
    return 1 / (serial_fraction + (1 - serial_fraction) / min(threads, _MAX_THREADS))


def get_relative_speed(core: str, clock_ghz: float, reference: PublishedDevice) -> float:
    """How many times as many instructions per second `core` executes at `clock_ghz` as `reference` does."""
    return ARM_CORES[core].simd_pipes * clock_ghz / (ARM_CORES[reference.core].simd_pipes * reference.clock_ghz)


def find_scale(target: Target, precision: ScalePrecision) -> DeviceScale | None:
    """The scale of `target` for `precision` at its thread count, or None if it specifies no core."""
    if not (target.core and target.clock_ghz):
        return None
    scales, core = _load_scales(), ARM_CORES[target.core]
    name = target.published
    if not (name and PUBLISHED_DEVICES[name].core == target.core and precision in scales["devices"][name]):
        name = core.int8_reference if precision == "int8" else core.float32_reference
    reference, calibration = PUBLISHED_DEVICES[name], scales["devices"][name][precision]
    speed, margin = get_relative_speed(target.core, target.clock_ghz, reference), 1.0
    citation = f"{calibration['source']}; networks: {calibration['count']}"
    basis = f"published {precision} latencies of the {reference.description} ({citation})"
    if name == target.published and target.clock_ghz == reference.clock_ghz:
        notes = [f"The scale is based on {basis}."]
        if error := calibration["left_out_error"]:
            notes.append(f"Leave-one-family-out error against those latencies: {error}.")
    else:
        margin *= _CORE_MARGIN
        notes = [
            f"The scale is based on the core and its clock ({target.core}, {target.clock_ghz:g} GHz), not on "
            f"measurements of this device. Instructions per cycle are derived from {basis}."
        ]
    if target.threads != calibration["threads"]:
        speedup = get_thread_speedup(target.threads, scales["serial_fraction"])
        published_speedup = get_thread_speedup(calibration["threads"], scales["serial_fraction"])
        speed, margin = speed * speedup / published_speedup, margin * _THREAD_MARGIN
        notes.append(
            f"The speed is assumed to change by {speedup / published_speedup:.2g}x from the published thread count "
            f"({calibration['threads']}) to this target's ({target.threads})."
        )
    low, high = calibration["interval"]
    return DeviceScale(calibration["ms_per_instruction"] / speed, (low / margin, high * margin), tuple(notes))
