"""A latency table and its file: JSON with one timed model per line, so that it diffs and merges.

The field names of these dataclasses are the file's keys.
"""

import json
import math
import operator
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

from mobilefit.encoding import compute_hash
from mobilefit.errors import MobilefitError
from mobilefit.export.lowering import LOWERING_VERSION, Format, GateKind, Lowering, Precision
from mobilefit.profilers.tables.cost_model import HeldOutError, Rates
from mobilefit.profilers.tables.kernels import KERNEL_PATTERN, Kernel
from mobilefit.profilers.tables.terms import TermEvaluator
from mobilefit.profilers.timing import Conditions, Timing
from mobilefit.storage import (
    MALFORMED_DATA_ERRORS,
    check_format_version,
    format_data_error,
    read_with_limit,
    write_atomically,
)

FORMAT_VERSION = 2
MAX_FILE_BYTES = 20_000_000
_MAX_KERNEL_COUNT = 1000  # Occurrences of one kernel in one model.
_MAX_SLOWDOWN_RATIO = 1.1  # Among the rounds that give an entry's latency.
_PLACEHOLDER_KERNEL = Kernel("add", 1, 1, 1, 1, 1, 1, 1, 1, 0)

Role = Literal["network", "stack", "block"]
"""A whole network, a small classifier around one repeated block, or a block of an imported table."""


def compute_entry_key(kernels: Mapping[str, int]) -> str:
    return compute_hash(sorted(kernels.items()))[:16]


def _round_slowdowns(slowdowns: Iterable[float]) -> tuple[float, ...]:
    return tuple(float(f"{slowdown:.5g}") for slowdown in slowdowns)


@dataclass(frozen=True)
class Entry:
    """One timed model."""

    role: Role
    rounds_ms: tuple[float, ...]
    """The median of each round, as measured."""
    count: int
    min_ms: float | None
    p90_ms: float | None
    kernels: Mapping[str, int]
    slowdowns: tuple[float, ...] = ()
    """For each round, the factor by which the device was slower than the table's speed. Empty means all 1."""

    def __post_init__(self) -> None:
        if not self.slowdowns:
            object.__setattr__(self, "slowdowns", (1.0,) * len(self.rounds_ms))

    @classmethod
    def from_timing(cls, role: Role, kernels: Mapping[str, int], timing: Timing, slowdowns: Iterable[float]) -> Entry:
        rounds_ms = tuple(round(ms, 6) for ms in timing.rounds_ms)
        min_ms, p90_ms = round(timing.min_ms, 6), timing.p90_ms and round(timing.p90_ms, 6)
        return cls(role, rounds_ms, timing.run_count, min_ms, p90_ms, kernels, _round_slowdowns(slowdowns))

    @cached_property
    def key(self) -> str:
        return compute_entry_key(self.kernels)

    @property
    def normalized_rounds_ms(self) -> list[float]:
        """The rounds of lowest slowdown, at the table's speed. Contention slows each model by a different factor."""
        max_slowdown = min(self.slowdowns) * _MAX_SLOWDOWN_RATIO
        rounds = zip(self.rounds_ms, self.slowdowns, strict=True)
        return [ms / slowdown for ms, slowdown in rounds if slowdown <= max_slowdown]

    @property
    def latency_ms(self) -> float:
        """The lower median, because the minimum would select rounds whose reference run was slowed."""
        return statistics.median_low(self.normalized_rounds_ms)

    def rescale(self, factor: float) -> Entry:
        """The same rounds, expressed at a speed at which `latency_ms` is `factor` times as high."""
        return replace(self, slowdowns=_round_slowdowns(slowdown / factor for slowdown in self.slowdowns))

    def merge_rounds(self, other: Entry) -> Entry:
        """Add the rounds of `other`. Duplicates, as in two copies of a table, count once."""
        new_indices = [index for index, ms in enumerate(other.rounds_ms) if ms not in self.rounds_ms]
        return replace(
            min(self, other, key=lambda entry: min(entry.rounds_ms)),
            rounds_ms=self.rounds_ms + tuple(other.rounds_ms[index] for index in new_indices),
            slowdowns=self.slowdowns + tuple(other.slowdowns[index] for index in new_indices),
            count=self.count + other.count * len(new_indices) // len(other.rounds_ms),
            min_ms=min(filter(None, (self.min_ms, other.min_ms)), default=None),
        )


@dataclass(frozen=True)
class CostFit:
    rates: Rates
    held_out: HeldOutError
    rounds: int
    """The number of rounds in the fit. A table with more was extended afterwards."""


@dataclass(frozen=True)
class Table:
    conditions: Conditions | None
    """None in an imported table, because those formats specify none."""
    models: tuple[str, ...]
    """The device models of the target that it was built for."""
    lowering: Lowering
    """The fastest lowering, which the entries were timed with."""
    lowerings_ms: Mapping[str, float] = field(default_factory=dict)
    """The latency of one network under each compared lowering."""
    lowering_version: int = LOWERING_VERSION
    fit: CostFit | None = None
    entries: Mapping[str, Entry] = field(default_factory=dict)

    @property
    def is_fitted(self) -> bool:
        """Whether the fit includes every round."""
        return bool(self.fit and self.fit.rounds == count_rounds(self.entries.values()))

    def add_entries(self, entries: Iterable[Entry]) -> Table:
        merged = dict(self.entries)
        for entry in entries:
            merged[entry.key] = merged[entry.key].merge_rounds(entry) if entry.key in merged else entry
        return replace(self, entries=merged)

    def merge(self, other: Table) -> Table:
        """Add the entries of `other`, converted to this table's speed by the models that both have timed."""
        shared_keys = self.entries.keys() & other.entries.keys()
        ratios = [self.entries[key].latency_ms / other.entries[key].latency_ms for key in shared_keys]
        factor = statistics.median(ratios or [1])
        return self.add_entries(entry.rescale(factor) for entry in other.entries.values())

    def rescale_to_median_speed(self) -> Table:
        """The same rounds, expressed at the median speed at which the entries' latencies were measured."""
        factor = statistics.median_low(min(entry.slowdowns) for entry in self.entries.values())
        return replace(self, entries={key: entry.rescale(factor) for key, entry in self.entries.items()})


def count_rounds(entries: Iterable[Entry]) -> int:
    return sum(len(entry.rounds_ms) for entry in entries)


def save_table(table: Table, path: Path) -> None:
    header = {"format_version": FORMAT_VERSION, **asdict(replace(table, entries={})), "entries": None}
    lines = ",\n".join(_serialize_entry(entry) for _, entry in sorted(table.entries.items()))
    write_atomically(path, json.dumps(header, indent=1).removesuffix("null\n}") + f"[\n{lines}\n]}}\n")


def _serialize_entry(entry: Entry) -> str:
    median_ms = statistics.median(entry.normalized_rounds_ms)
    return json.dumps({"latency_ms": round(entry.latency_ms, 6), "median_ms": round(median_ms, 6), **asdict(entry)})


def load_table(path: Path) -> Table:
    """Raises MobilefitError if the file at `path` is unreadable, malformed or of a newer format version."""
    try:
        fields = json.loads(read_with_limit(path, MAX_FILE_BYTES, "a latency table"))
        check_format_version(path, fields.get("format_version"), FORMAT_VERSION)
        return _parse_table(fields)
    except MALFORMED_DATA_ERRORS as error:
        hint = "Restore it, or remove it and run `mobilefit profile`."
        raise MobilefitError(f"{path} is not a valid latency table: {format_data_error(error)}.\n{hint}") from error


def _parse_table(fields: dict[str, Any]) -> Table:
    fit, lowering = fields["fit"], Lowering(**fields["lowering"])
    if lowering.gate not in get_args(GateKind) or lowering.activations not in ("uint8", "int8"):
        raise ValueError("its lowering is unknown")
    if fit:
        # Evaluating the terms validates their names.
        TermEvaluator([term for rates in fit["rates"].values() for term in rates]).evaluate([_PLACEHOLDER_KERNEL])
        _require_positive(cost for rates in fit["rates"].values() for cost in rates.values())
        held_out = HeldOutError(**{name: +value for name, value in fit["held_out"].items()})
        fit = CostFit(fit["rates"], held_out, fit["rounds"])
    if lowering.format not in get_args(Format) or lowering.precision not in get_args(Precision):
        raise ValueError("its format or precision is unknown")
    conditions = None if fields["conditions"] is None else _parse_conditions(**fields["conditions"])
    device_models = tuple(map(str, fields["models"]))
    table = Table(conditions, device_models, lowering, fields["lowerings_ms"], fields["lowering_version"], fit)
    return table.add_entries(_parse_entry(entry, fields["format_version"]) for entry in fields["entries"])


def _parse_conditions(threads: int, cores: list[int], **strings: str) -> Conditions:
    return Conditions(threads=threads, cores=tuple(cores), **{key: str(value) for key, value in strings.items()})


def _parse_entry(fields: dict[str, Any], format_version: int) -> Entry:
    rounds_ms, kernels = tuple(fields["rounds_ms"]), fields["kernels"]
    if fields["role"] not in get_args(Role) or not rounds_ms or not kernels:
        raise ValueError("an entry has no valid role, rounds_ms or kernels")
    for text, count in kernels.items():
        if not KERNEL_PATTERN.fullmatch(text) or not 0 < operator.index(count) <= _MAX_KERNEL_COUNT:
            raise ValueError(f"invalid kernel {text[:80]!r} with count {count}")
    statistics_ms = filter(None, (fields["min_ms"], fields["p90_ms"]))
    _require_positive(rounds_ms)
    # Version 1 took the lowest round as the latency. These slowdowns give its entries the same latency.
    slowdowns = tuple(fields["slowdowns"] if format_version > 1 else (ms / min(rounds_ms) for ms in rounds_ms))
    if len(slowdowns) != len(rounds_ms):
        raise ValueError(f"an entry has {len(slowdowns)} slowdowns for {len(rounds_ms)} rounds_ms")
    _require_positive([*slowdowns, *statistics_ms, fields["count"]])
    return Entry(fields["role"], rounds_ms, fields["count"], fields["min_ms"], fields["p90_ms"], kernels, slowdowns)


def _require_positive(numbers: Iterable[float]) -> None:
    for number in numbers:
        if not 0 < number < math.inf:
            raise ValueError(f"{number} is not a positive number")
