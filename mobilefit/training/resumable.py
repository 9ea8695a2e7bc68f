"""The training loop that saves its state to the step cache, so that an interrupted run resumes."""

from dataclasses import replace
from typing import Protocol, runtime_checkable

from mobilefit.execution.deadline import Deadline
from mobilefit.execution.step_runner import StepRunner
from mobilefit.networks.network import Network
from mobilefit.progress import logger
from mobilefit.training.distributed import SINGLE_PROCESS, ProcessGroup
from mobilefit.training.objectives import TrainingObjective
from mobilefit.training.trainer import TrainingConfig, TrainingState, advance_training


@runtime_checkable
class ObjectiveSource(Protocol):
    """Data that a worker may already hold. Its objective is created there, so the data is transferred once."""

    @property
    def objective(self) -> TrainingObjective: ...


def train_resumably(
    runner: StepRunner,
    step_name: str,
    source: ObjectiveSource | TrainingObjective,
    network: Network,
    config: TrainingConfig,
    deadline: Deadline,
    group: ProcessGroup = SINGLE_PROCESS,
    save_interval_s: float = 20,
    description: str | None = None,
) -> TrainingState:
    """Train `network` on `source` within `deadline`, saving it as `step_name` every `save_interval_s`.

    Progress is logged under `description`, by default the step name.
    """
    state: TrainingState = group.broadcast_value(runner.cache.read_step(step_name)) or TrainingState(network)
    while not state.is_done and not (group.broadcast_value(deadline.is_expired) and not state.steps_done):
        state = runner.workers.run_function(
            _train_interval, source, state, config, save_interval_s, deadline.remaining_s, group
        )
        state = replace(state, optimizer={}) if state.is_done else state
        runner.cache.write_step(step_name, state)
        if group.is_main_process:
            logger.info(f"{description or step_name}: {state.progress:.0%} done, loss {state.loss:.3f}")
    return state


def _train_interval(
    source: ObjectiveSource | TrainingObjective,
    state: TrainingState,
    config: TrainingConfig,
    duration_s: float,
    remaining_s: float,
    group: ProcessGroup,
) -> TrainingState:
    objective = source.objective if isinstance(source, ObjectiveSource) else source
    return advance_training(objective, state, config, duration_s, remaining_s, group)
