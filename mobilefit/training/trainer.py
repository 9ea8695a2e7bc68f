"""The training loop. It runs in time-limited segments, between which its state can be saved."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from mobilefit.encoding import stored_as
from mobilefit.errors import TrainingDiverged
from mobilefit.networks.graph import Array
from mobilefit.networks.network import Network
from mobilefit.training.batch_sizes import limit_batch_size
from mobilefit.training.class_balance import resample_indices
from mobilefit.training.distributed import SINGLE_PROCESS, ProcessGroup
from mobilefit.training.objectives import TrainingConfig as TrainingConfig
from mobilefit.training.objectives import TrainingObjective, TrainingStep
from mobilefit.training.optimizers import ScheduledOptimizer
from mobilefit.training.torch_runtime import get_autocast_dtype, retain_freed_memory, select_device
from mobilefit.training.trainable import TrainableGraph

_MUON_LR_MULTIPLIER = 10
_WEIGHT_DECAY = 0.05
_STEPS_PER_TIME_CHECK = 4
_MIN_SHARD_SIZE = 2  # Batch norms and the feature loss need a variance.


@stored_as("Training", "network optimizer steps_done progress loss")
@dataclass(frozen=True)
class TrainingState:
    network: Network
    optimizer: Mapping[str, Array] = field(default_factory=dict)
    steps_done: int = 0
    progress: float = 0.0
    """The completed fraction of the learning rate schedule."""
    loss: float = math.nan
    """The mean over the last segment."""

    @property
    def is_done(self) -> bool:
        return self.progress > 1 - 1e-9


@torch.enable_grad()
@retain_freed_memory()
def advance_training(
    objective: TrainingObjective,
    state: TrainingState,
    config: TrainingConfig,
    duration_s: float,
    remaining_s: float = math.inf,
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> TrainingState:
    """Continue training `state` on `objective` for about `duration_s`, in every process of `process_group`.

    The result does not depend on segment boundaries. If the steps of `config` need more than `remaining_s`, the
    schedule is compressed. Raises TrainingDiverged if the loss is not finite.
    """
    trainer = _Trainer(objective, state, config, process_group)
    start_time, step, progress, losses = time.monotonic(), state.steps_done, state.progress, list[Tensor]()
    progress_per_step, elapsed_s = 1 / config.steps, 0.0
    with torch.random.fork_rng([trainer.device] if trainer.device.type == "cuda" else []):
        while progress < 1 - 1e-9 and elapsed_s < duration_s:
            losses.append(trainer.run_step(step, progress, progress + progress_per_step))
            step, progress = step + 1, progress + progress_per_step
            if len(losses) % _STEPS_PER_TIME_CHECK == 0:
                elapsed_s, budget_s = process_group.broadcast_value((time.monotonic() - start_time, remaining_s))
                affordable_steps = max(1, (budget_s - elapsed_s) / elapsed_s * len(losses))
                progress_per_step = max(1 / config.steps, (1 - progress) / affordable_steps)
    process_group.average_tensors(trainer.model.get_running_statistics())
    loss = float(torch.stack(losses).mean())
    if not math.isfinite(loss):
        raise TrainingDiverged(f"Training diverged: the loss is {loss}. Check the model's input mean and std.")
    network = replace(state.network, graph=trainer.model.to_graph(), trained=True)
    return TrainingState(network, trainer.optimizer.get_state(), step, min(progress, 1), loss)


class _Trainer:
    def __init__(
        self, objective: TrainingObjective, state: TrainingState, config: TrainingConfig, process_group: ProcessGroup
    ) -> None:
        self._objective, self._config, self._group = objective, config, process_group
        self._network = state.network
        self.device = device = select_device()
        self.model = TrainableGraph(state.network.graph, device, config.from_scratch, config.frozen)
        teacher = objective.teacher
        self._teacher = TrainableGraph(teacher.graph, device, update_batch_norms=False).eval() if teacher else None
        muon_tensors = [] if config.from_scratch else self.model.get_muon_parameters()
        trainable = (tensor for node in self.model.trainable_nodes for tensor in self.model.get_node_parameters(node))
        adamw_tensors = [tensor for tensor in trainable if not any(tensor is other for other in muon_tensors)]
        self.optimizer = ScheduledOptimizer(
            [(adamw_tensors, config.learning_rate)],
            _WEIGHT_DECAY,
            [(muon_tensors, _MUON_LR_MULTIPLIER * config.learning_rate)],
        )
        self.optimizer.load_state(state.optimizer)
        self._autocast_dtype = get_autocast_dtype(device)
        weights = objective.sample_weights
        self._sample_weights = np.ones(objective.sample_count) if weights is None else weights
        shards = _list_shards(state.network, config, process_group)
        self._shards = [(shard, dict[int, tuple[Tensor, Tensor]]()) for shard in shards]
        self._scaler = torch.amp.GradScaler(device.type, 1024, enabled=self._autocast_dtype == torch.float16)

    def run_step(self, step: int, start: float, stop: float) -> Tensor:
        self.optimizer.begin_step(start, stop)
        batch_index, is_echo = self._config.get_batch_index(step)
        indices = _get_sample_indices(self._sample_weights, self._config, batch_index)
        models = self._network, self.model, self._teacher, self.device, self._autocast_dtype
        sample_count, loss = len(indices[self._group.rank :: self._group.size]), torch.zeros((), device=self.device)
        for shard, cache in self._shards:
            training_step = TrainingStep(batch_index, is_echo, indices[shard], self._config, shard, *models, cache)
            shard_loss = self._objective.compute_loss(training_step) * (len(indices[shard]) / sample_count)
            if is_echo or not self._config.echoes:
                cache.pop(batch_index, None)
            torch.autograd.backward(self._scaler.scale(shard_loss))
            loss += shard_loss.detach()
        self._group.average_tensors([tensor.grad for tensor in self.optimizer.parameters if tensor.grad is not None])
        for optimizer in self.optimizer.optimizers:
            self._scaler.step(optimizer)
        self._scaler.update()
        return loss


def _list_shards(network: Network, config: TrainingConfig, group: ProcessGroup) -> list[slice]:
    """The parts of each batch that this process runs in turn, accumulating their gradients."""
    batch_size = config.batch_size // group.size
    shard_size = limit_batch_size(network.graph, batch_size, config.max_activation_elements, _MIN_SHARD_SIZE)
    count = max(1, min(math.ceil(batch_size / max(shard_size, 1)), batch_size // _MIN_SHARD_SIZE))
    return [slice(group.rank + index * group.size, None, count * group.size) for index in range(count)]


def _get_sample_indices(sample_weights: Array, config: TrainingConfig, batch_index: int) -> list[int]:
    """Each epoch has the samples in proportion to `sample_weights`, in an order that depends only on the seed."""

    def draw_epoch(epoch: int) -> Array:
        rng = np.random.default_rng([config.seed, epoch, 1])
        order = rng.permutation(len(sample_weights))
        return resample_indices(sample_weights, rng.random())[order]

    epochs, offsets = np.divmod(batch_index * config.batch_size + np.arange(config.batch_size), len(sample_weights))
    orders = {epoch: draw_epoch(epoch) for epoch in set(epochs)}
    return [int(orders[epoch][offset]) for epoch, offset in zip(epochs, offsets, strict=True)]
