"""Muon (Jordan et al., 2024) for full convolutions, with updates proportional to each filter's norm."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mobilefit.training.torch_runtime import get_autocast_dtype

_MOMENTUM = 0.9
# The paper's quintic Newton-Schulz iteration, which brings every singular value to about 1.
_COEFFICIENTS, _ITERATIONS = (3.4445, -4.775, 2.0315), 5
# The cost is quadratic in the row count, and for a wide dense layer would exceed that of the whole training step.
_MAX_ROWS = 160


class Muon(torch.optim.Optimizer):
    """The learning rate is the update's norm relative to the filter's, so it applies with or without batch norms.

    `torch.optim.Muon` takes only matrices, and always uses bfloat16, which most CPUs emulate.
    """

    def __init__(self, filters: Sequence[Tensor], peak_lr: float) -> None:
        super().__init__([weight.requires_grad_() for weight in filters], {"lr": 0.0, "peak_lr": peak_lr})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in group["params"]:
            state = self.state[weight]
            if not state:
                state["momentum"] = torch.zeros_like(weight)
            momentum = state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
            rms = weight.flatten(1).square().mean(1, keepdim=True).sqrt()
            direction = _orthogonalize_matrix(weight.grad.lerp(momentum, _MOMENTUM).flatten(1) * rms)
            weight.sub_((direction * rms).reshape(weight.shape), alpha=group["lr"] * max(direction.shape) ** 0.5)


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    if len(matrix) > matrix.shape[1]:
        return _orthogonalize_matrix(matrix.T).T
    return torch.cat([_run_newton_schulz(rows) for rows in matrix.chunk(math.ceil(len(matrix) / _MAX_ROWS))])


def _run_newton_schulz(matrix: Tensor) -> Tensor:
    x: Tensor = (matrix / (matrix.norm() + 1e-20)).to(get_autocast_dtype(matrix.device) or matrix.dtype)
    linear, cubic, quintic = _COEFFICIENTS
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.float()
