"""Times files in interleaved rounds, between runs of a reference model that track the device's speed."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from typing import NamedTuple

from mobilefit.profilers.devices.errors import UnreadableLog
from mobilefit.profilers.devices.runner import RoundRequest, Runner, format_check_hint
from mobilefit.profilers.devices.thermal import wait_until_cool
from mobilefit.profilers.devices.transport import Transport
from mobilefit.profilers.timing import Round, TimingConfig
from mobilefit.progress import logger

_BATCH_DURATION_S = 30  # The thermal state is read before each batch of requests.
_MAX_IN_PROCESS_STARTUP_S = 0.02


class _ReferenceSchedule(NamedTuple):
    interval_rounds: int
    duration_s: float


_IN_PROCESS_SCHEDULE = _ReferenceSchedule(interval_rounds=1, duration_s=0.003)
# If each round launches a process, a reference run after every round would double the total time.
_SUBPROCESS_SCHEDULE = _ReferenceSchedule(interval_rounds=4, duration_s=0.02)


class _BracketedRound(NamedTuple):
    """A round, with the lower and the higher of the two reference latencies around it."""

    round: Round
    min_reference_ms: float
    max_reference_ms: float
    tolerance: float

    def is_faster_than(self, reference_ms: float) -> bool:
        return self.min_reference_ms * (1 + self.tolerance) < reference_ms

    def matches_speed(self, reference_ms: float) -> bool:
        """Whether both references are at most `reference_ms`, and within `tolerance` of it."""
        return self.max_reference_ms <= reference_ms and not self.is_faster_than(reference_ms)

    @property
    def is_steady(self) -> bool:
        return self.matches_speed(self.max_reference_ms)


type _RoundsByFile = dict[str, list[_BracketedRound]]


class RoundTimer:
    def __init__(
        self,
        transport: Transport,
        runner: Runner,
        cores: Sequence[int],
        reference_file: str,
        config: TimingConfig | None = None,
    ) -> None:
        self._transport, self._target, self._runner, self._cores = transport, transport.target, runner, cores
        self._config = config or TimingConfig()
        self._schedule = _IN_PROCESS_SCHEDULE if runner.startup_s < _MAX_IN_PROCESS_STARTUP_S else _SUBPROCESS_SCHEDULE
        self._reference_request = RoundRequest(reference_file, self._schedule.duration_s)
        self._best_reference_ms = math.inf
        self._max_common_reference_ms = 0.0

    def time_rounds(
        self, files: Sequence[str], round_count: int, duration_s: float, *, relative: bool = False
    ) -> list[list[Round]]:
        """Time `files` for `round_count` rounds of `duration_s`, without rescaling. `Device` explains `relative`."""
        return (self._time_relative if relative else self._time_at_common_speed)(files, round_count, duration_s)

    def _time_relative(self, files: Sequence[str], round_count: int, duration_s: float) -> list[list[Round]]:
        """Keep the steady rounds at any speed, and retry the files that have none at this call's best speed."""
        by_file: _RoundsByFile = {file: [] for file in files}
        pending_files, limit_ms = list(files), math.inf
        for _ in range(1 + self._config.max_retries):
            best_ms = self._append_rounds(by_file, pending_files * round_count, duration_s)
            # If the slowdown persists, any steady round is accepted.
            limit_ms = math.inf if best_ms > limit_ms else min(limit_ms, best_ms * (1 + self._config.drift_tolerance))
            pending_files = [
                file
                for file in files
                if not any(result.is_steady and result.max_reference_ms <= limit_ms for result in by_file[file])
            ]
            if not pending_files:
                break
        return [_attach_references(by_file[file]) for file in files]

    def _time_at_common_speed(self, files: Sequence[str], round_count: int, duration_s: float) -> list[list[Round]]:
        """Drop the rounds that ran faster than the best speed at which every file has one."""
        is_host = self._target.transport == "local"  # A host is slowed by other processes, so a pause does not help.
        by_file: _RoundsByFile = {file: [] for file in files}
        for attempt in range(1 + (1 if is_host else self._config.max_retries)):
            if attempt and not is_host:
                logger.info(f"{self._target.name} changed speed. Pausing, then timing {len(files)} models again.")
                time.sleep(self._config.pause_s * attempt)
            self._append_rounds(by_file, [*files] * round_count, duration_s)
            common_ms = _find_common_reference_ms(by_file)
            if common_ms and common_ms <= self._best_reference_ms * (1 + self._config.drift_tolerance):
                break
        self._report_drift(common_ms)
        limit_ms = common_ms or 0
        return [[result.round for result in by_file[file] if not result.is_faster_than(limit_ms)] for file in files]

    def _append_rounds(self, by_file: _RoundsByFile, files: Sequence[str], duration_s: float) -> float:
        """Time `files` in order and append each round to its list in `by_file`. Returns the best reference latency."""
        best_ms, schedule, startup_s = math.inf, self._schedule, self._runner.startup_s
        groups = batched(files, schedule.interval_rounds, strict=False)
        group_s = schedule.interval_rounds * (duration_s + startup_s) + schedule.duration_s + startup_s
        for batch in batched(groups, math.ceil(_BATCH_DURATION_S / group_s), strict=False):
            initial_reference_count = 3 if math.isinf(min(best_ms, self._best_reference_ms)) else 1
            requests = [self._reference_request] * initial_reference_count
            for group in batch:
                requests += [*(RoundRequest(file, duration_s) for file in group), self._reference_request]
            results = iter(self._run_requests(requests))
            references_ms = [next(results).typical_ms for _ in range(initial_reference_count)]
            for group in batch:
                group_rounds = [(file, next(results)) for file in group]
                references_ms.append(next(results).typical_ms)
                min_ms, max_ms = sorted(references_ms[-2:])
                for file, result in group_rounds:
                    by_file[file].append(_BracketedRound(result, min_ms, max_ms, self._config.same_speed_tolerance))
            # A median of three, so that one outlier cannot set the best speed.
            for index in range(max(len(references_ms) - 2, 1)):
                best_ms = min(best_ms, statistics.median_high(references_ms[index : index + 3]))
        self._best_reference_ms = min(self._best_reference_ms, best_ms)
        return best_ms

    def _run_requests(self, requests: Sequence[RoundRequest], *, may_retry: bool = True) -> list[Round]:
        wait_until_cool(self._transport, self._config)
        try:
            return self._runner.time_rounds(requests, self._cores)
        except UnreadableLog as error:
            if may_retry:
                return self._run_requests(requests, may_retry=False)
            raise UnreadableLog(f"{error}\n{format_check_hint(self._target)}") from error

    def _report_drift(self, common_ms: float | None) -> None:
        name, hint = self._target.name, "Close other programs and let it cool down."
        if common_ms is None:
            logger.info(f"{name} changed speed throughout the timing, so the latencies may not be comparable. {hint}")
            return
        if (slowdown := common_ms / self._best_reference_ms - 1) > self._config.drift_tolerance:
            logger.info(f"{name} ran {slowdown:.0%} slower than its best speed, so the latencies are inflated. {hint}")
        elif (slowdown := self._max_common_reference_ms / common_ms - 1) > 2 * self._config.drift_tolerance:
            logger.info(f"{name} was {slowdown:.0%} slower earlier, so the earlier latencies are inflated.")
            self._max_common_reference_ms = 0.0
        self._max_common_reference_ms = max(self._max_common_reference_ms, common_ms)


def _find_common_reference_ms(by_file: _RoundsByFile) -> float | None:
    """The lowest reference latency at which every file has a round, if there is one."""
    for reference_ms in sorted({result.max_reference_ms for rounds in by_file.values() for result in rounds}):
        if all(any(result.matches_speed(reference_ms) for result in rounds) for rounds in by_file.values()):
            return reference_ms
    return None


def _attach_references(rounds: Sequence[_BracketedRound]) -> list[Round]:
    """The steady `rounds`, or else the one with the smallest speed change, each with its `reference_ms` set."""
    steadiest = min(rounds, key=lambda result: result.max_reference_ms / result.min_reference_ms)
    steady_rounds = [result for result in rounds if result.is_steady] or [steadiest]
    return [replace(result, reference_ms=(min_ms + max_ms) / 2) for result, min_ms, max_ms, _ in steady_rounds]
