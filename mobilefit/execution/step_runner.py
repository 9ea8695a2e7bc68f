"""Runs each step of a pipeline once, on any free worker, and caches its result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Concatenate

from mobilefit.execution.step_cache import StepCache
from mobilefit.execution.workers import Workers


@dataclass(frozen=True)
class StepRunner:
    cache: StepCache
    workers: Workers

    def run_step[Shared, **P, Result](
        self,
        name: str,
        step: Callable[Concatenate[Shared, P], Result],
        shared: Shared,
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Result:
        """The cached result of `step(shared, ...)`. `name` must be unique among runs with the same inputs."""
        return self.cache.get_or_compute(name, lambda: self.workers.run_function(step, shared, *args, **kwargs))
