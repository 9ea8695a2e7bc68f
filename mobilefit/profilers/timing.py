"""Timing results, their conditions and settings, and the `Device` interface that produces them."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from mobilefit.encoding import stored_as

DEFAULT_ROUND_COUNT = 3
DEFAULT_ROUND_DURATION_S = 0.02


@dataclass(frozen=True)
class TimingConfig:
    drift_tolerance: float = 0.10  # Models are timed again if the slowdown from the best speed exceeds this fraction.
    same_speed_tolerance: float = 0.05  # Reference latencies within this fraction count as the same speed.
    max_retries: int = 2
    pause_s: float = 10.0  # Between thermal readings, and the backoff step between retries.
    cooldown_timeout_s: float = 300.0
    max_staged_bytes: int = 500_000_000  # Of the model files on the device at one time.


@stored_as("Conditions", "device processor runtime runtime_version delegate threads cores launcher")
@dataclass(frozen=True)
class Conditions:
    """Everything besides the model that a latency depends on. It is stable across runs, so tables are keyed on it."""

    device: str
    processor: str
    runtime: str
    runtime_version: str  # For a native program, which prints no version: "sha256:" and its hash.
    delegate: str
    threads: int
    cores: tuple[int, ...]  # Empty when not pinned.
    launcher: str


@dataclass(frozen=True)
class Delegation:
    """How much of a model was delegated to XNNPACK or the GPU. A count is None if the runtime does not report it."""

    extent: Literal["full", "partial", "none"]
    partitions: int | None = None
    nodes: int | None = None
    total_nodes: int | None = None


@dataclass(frozen=True)
class Round:
    """Statistics of a model's runs after one load and warm-up. A field is None if the runner does not report it."""

    run_count: int
    mean_ms: float
    min_ms: float | None = None
    median_ms: float | None = None
    p90_ms: float | None = None
    delegation: Delegation | None = None
    reference_ms: float | None = None  # The reference model's latency around this round, in relative timing.

    @property
    def typical_ms(self) -> float:
        return self.mean_ms if self.median_ms is None else self.median_ms


@dataclass(frozen=True)
class Timing:
    latency_ms: float  # The minimum of the per-round medians: the typical latency without contention.
    min_ms: float
    median_ms: float  # The median of the per-round medians.
    p90_ms: float | None  # The median of the per-round 90th percentiles. benchmark_model prints none.
    run_count: int
    rounds_ms: tuple[float, ...] = ()
    delegation: Delegation | None = None
    references_ms: tuple[float, ...] = ()  # One reference latency per item of rounds_ms, in relative timing.

    @classmethod
    def from_rounds(cls, rounds: Sequence[Round]) -> Timing:
        typical_ms = tuple(result.typical_ms for result in rounds)
        p90s_ms = [result.p90_ms for result in rounds if result.p90_ms is not None]
        return cls(
            latency_ms=min(typical_ms),
            min_ms=min(result.typical_ms if result.min_ms is None else result.min_ms for result in rounds),
            median_ms=statistics.median(typical_ms),
            p90_ms=statistics.median(p90s_ms) if p90s_ms else None,
            run_count=sum(result.run_count for result in rounds),
            rounds_ms=typical_ms,
            delegation=rounds[0].delegation,
            references_ms=tuple(result.reference_ms for result in rounds if result.reference_ms),
        )


class Device(Protocol):
    @property
    def conditions(self) -> Conditions: ...

    @property
    def run_count(self) -> int:
        """How many times a model has been loaded and timed or run. On a phone, every load starts a process."""

    @property
    def round_trip_count(self) -> int:
        """How many times adb, ssh or a local process has been started."""

    def time_models(
        self,
        models: Sequence[bytes],
        *,
        rounds: int = DEFAULT_ROUND_COUNT,
        seconds_per_round: float = DEFAULT_ROUND_DURATION_S,
        relative: bool = False,
    ) -> list[Timing]:
        """Time `models`, interleaved, for `rounds` rounds each. Raises DeviceError.

        A round loads a model, warms it up, and runs it for `seconds_per_round` and at least three times.
        Each item of `models` is read once, so a lazy sequence keeps a large batch out of memory.

        By default the latencies are comparable: all come from the best speed at which every model was timed.
        With `relative`, rounds at any speed are kept, and `references_ms` records the speed of each round.
        """

    def run_model(self, model: bytes, raw_input: bytes) -> bytes | None:
        """Run `model` on `raw_input`. Tensors are concatenated as bytes. None if the runner cannot return outputs."""
