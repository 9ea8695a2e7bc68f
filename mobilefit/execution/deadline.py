"""The time limit of a run, or of one of its stages."""

import math
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Deadline:
    end_time: float = math.inf
    """In `time.monotonic` seconds."""

    @classmethod
    def from_time_limit(cls, start_time: float, minutes: float | None) -> Deadline:
        return cls(start_time + 60 * (minutes or math.inf))

    @property
    def remaining_s(self) -> float:
        return self.end_time - time.monotonic()

    @property
    def is_expired(self) -> bool:
        return self.remaining_s <= 0

    def allocate_fraction(self, fraction: float) -> Deadline:
        """The deadline of a stage that starts now and may use `fraction` of the remaining time."""
        return Deadline(time.monotonic() + fraction * self.remaining_s)

    def reserve_seconds(self, seconds: float) -> Deadline:
        return Deadline(self.end_time - seconds)
