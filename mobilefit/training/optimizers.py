"""AdamW and Muon under one learning rate schedule."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mobilefit.networks.graph import Array
from mobilefit.progress import track_progress
from mobilefit.training.muon import Muon

_WARMUP_FRACTION = 0.05

ParameterGroups = Sequence[tuple[Sequence[Tensor], float]]
"""Groups of parameters, with their peak learning rates."""


class ScheduledOptimizer:
    """AdamW for `groups` and Muon for `muon_groups`, with linear warm-up and cosine decay of the learning rates."""

    def __init__(self, groups: ParameterGroups, weight_decay: float = 0.0, muon_groups: ParameterGroups = ()) -> None:
        adam_groups: list[dict[str, Any]] = [
            {"params": selected, "peak_lr": learning_rate, "weight_decay": weight_decay if is_weight else 0.0}
            for parameters, learning_rate in groups
            for is_weight in (True, False)  # Biases and gains get no weight decay.
            if (selected := [tensor.requires_grad_() for tensor in parameters if (tensor.dim() > 1) == is_weight])
        ]
        self.optimizers: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(adam_groups, betas=(0.9, 0.99), eps=1e-12, fused=True),
            *(Muon(parameters, learning_rate) for parameters, learning_rate in muon_groups if parameters),
        ]
        all_groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        self.parameters: list[Tensor] = [tensor for group in all_groups for tensor in group["params"]]

    def begin_step(self, start: float, stop: float) -> None:
        """Zero the gradients and set the learning rates for a step from `start` to `stop`, in [0, 1] of training."""
        factor = min(1, stop / _WARMUP_FRACTION) * (1 + math.cos(math.pi * start)) / 2
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * factor
            optimizer.zero_grad()

    def get_state(self) -> dict[str, Array]:
        return {
            f"{optimizer_index}:{parameter_index}:{key}": value.cpu().numpy()
            for optimizer_index, optimizer in enumerate(self.optimizers)
            for parameter_index, moments in optimizer.state_dict()["state"].items()
            for key, value in moments.items()
        }

    def load_state(self, state: Mapping[str, Array]) -> None:
        states: list[dict[int, dict[str, Tensor]]] = [{} for _ in self.optimizers]
        for name, value in state.items():
            optimizer_index, parameter_index, key = name.split(":")
            states[int(optimizer_index)].setdefault(int(parameter_index), {})[key] = torch.tensor(value)
        for optimizer, moments in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})


@torch.enable_grad()
def minimize_loss(
    loss: Callable[[int], Tensor], groups: ParameterGroups, steps: int, description: str = "", weight_decay: float = 0.0
) -> None:
    """Minimize `loss(step)` over `groups` in `steps` AdamW steps. Progress is shown only with a `description`."""
    scheduled = ScheduledOptimizer(groups, weight_decay)
    for step in track_progress(range(steps), description) if description else range(steps):
        scheduled.begin_step(step / steps, (step + 1) / steps)
        torch.autograd.backward(loss(step))
        for optimizer in scheduled.optimizers:
            optimizer.step()
