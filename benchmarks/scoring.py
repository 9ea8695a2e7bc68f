"""Markdown tables, interleaved timing, and checks of metrics against thresholds."""

import argparse
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

from arm_rig.counter import QEMU_CPUS, count_files

from mobilefit.export.lowering import Format
from mobilefit.profilers.devices import connect
from mobilefit.profilers.targets import find_target
from mobilefit.profilers.timing import Timing

SECONDS_PER_ROUND = 0.05
FAILED_VERDICT = "**no**"
CHECK_COLUMNS = ("Model", "Metric", "Value", "Threshold", "Passed", "Note")
ARM_COLUMN = f"M instructions: {' / '.join(QEMU_CPUS)}"

_print_once = cache(print)


@dataclass(frozen=True)
class Check:
    """One `metric` of `model`, whose `value` must be at least or at most `limit`."""

    model: str
    metric: str
    value: float
    bound: Literal["at least", "at most"]
    limit: float
    note: str = ""
    is_tie: bool = False
    """The limit is a speedup of 1, and the latencies differ by less than the noise between rounds."""

    @property
    def verdict(self) -> str:
        passed = self.value >= self.limit if self.bound == "at least" else self.value <= self.limit
        return "tie" if self.is_tie else "yes" if passed else FAILED_VERDICT

    def format_row(self) -> list[str]:
        return [self.model, self.metric, f"{self.value:.4g}", f"{self.bound} {self.limit:g}", self.verdict, self.note]


def check_speed(model: str, metric: str, candidate: Timing, reference: Timing, min_speedup: float) -> Check:
    """Check that `candidate` is at least `min_speedup` times as fast as `reference`, by measured latency."""
    note = f"{reference.median_ms / candidate.median_ms:.2f} by median rounds"
    within_noise = candidate.latency_ms <= reference.median_ms and reference.latency_ms <= candidate.median_ms
    is_tie = min_speedup == 1 and within_noise
    return Check(model, metric, reference.latency_ms / candidate.latency_ms, "at least", min_speedup, note, is_tie)


def check_arm_speed(model: str, metric: str, content: bytes, reference: bytes, limit: float) -> Check:
    """Check that `content` runs `limit` times fewer ARM instructions than `reference` on every kernel family."""
    speedups = {
        family: reference_count / count
        for family, (count, reference_count) in count_files([content, reference]).items()
    }
    note = ", ".join(f"{family} {speedup:.3f}" for family, speedup in speedups.items())
    return Check(model, f"{metric}, by ARM instructions", min(speedups.values()), "at least", limit, note)


def describe_arm_counts(contents: Sequence[bytes]) -> list[str]:
    """Format one ARM_COLUMN cell for each serialized model in `contents`."""
    return [
        " / ".join(f"{count / 1e6:.1f}" for count in row) for row in zip(*count_files(contents).values(), strict=True)
    ]


def time_interleaved(files: Sequence[bytes], format: Format, rounds: int) -> list[Timing]:
    """Time the serialized `files` of `format` on the host, alternating between them for `rounds` rounds."""
    with connect(find_target("host"), format) as device:
        conditions = device.conditions
        runtime = f"{conditions.runtime} {conditions.runtime_version}"
        _print_once(f"\nTimed in {runtime}, {conditions.threads} thread, {rounds} rounds.")
        return device.time_models(files, rounds=rounds, seconds_per_round=SECONDS_PER_ROUND)


def create_argument_parser(description: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


def print_checks(checks: Sequence[Check]) -> bool:
    """Print `checks` and return whether all pass. Call it last: figures.py takes this table to end the output."""
    print_table(CHECK_COLUMNS, (check.format_row() for check in checks))
    return all(check.verdict != FAILED_VERDICT for check in checks)
