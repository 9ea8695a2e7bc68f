"""MFAS's surrogate: an LSTM over an architecture's layers that predicts its rank after training."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from scipy.stats import rankdata
from torch import Tensor, nn

from mobilefit.networks.fusion import FusionArchitecture
from mobilefit.networks.graph import Array
from mobilefit.training.optimizers import minimize_loss

_HIDDEN_SIZE = 100
_STEPS, _LEARNING_RATE = 60, 5e-3


class Surrogate(nn.Module):
    """A layer's embedding is the sum of its choices' embeddings, so a tap's value generalizes across layers."""

    def __init__(self, choices: Sequence[object]) -> None:
        super().__init__()
        self._index_by_choice = {choice: index for index, choice in enumerate(choices, 1)}
        self.embedding = nn.Embedding(len(choices) + 1, _HIDDEN_SIZE)
        nn.init.normal_(self.embedding.weight, std=0.05)
        self.lstm, self.score = nn.LSTM(_HIDDEN_SIZE, _HIDDEN_SIZE, batch_first=True), nn.Linear(_HIDDEN_SIZE, 1)

    @classmethod
    def from_losses(cls, choices: Sequence[object], losses: Mapping[FusionArchitecture, float], seed: int) -> Surrogate:
        """Regress on the ranks of `losses`, whose raw values vary far more among bad architectures than good ones."""
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            surrogate = cls(choices)
        targets = torch.tensor(1 - rankdata(list(losses.values())) / len(losses), dtype=torch.float32)
        encoded = surrogate._encode_architectures(list(losses))
        parameter_groups = [([*surrogate.parameters()], _LEARNING_RATE)]
        minimize_loss(lambda _: (surrogate(*encoded) - targets).square().mean(), parameter_groups, _STEPS)
        return surrogate

    @torch.no_grad()
    def predict_percentiles(self, architectures: Sequence[FusionArchitecture]) -> Array:
        """Predict the percentage of trained architectures that each of `architectures` outperforms."""
        return np.asarray(100 * self(*self._encode_architectures(architectures)))

    def forward(self, choices: Tensor, depths: Tensor) -> Tensor:
        states, _ = self.lstm(self.embedding(choices).sum(2))
        scores: Tensor = self.score(states[torch.arange(len(states)), depths - 1])[:, 0] + 0.5
        return scores

    def _encode_architectures(self, architectures: Sequence[FusionArchitecture]) -> tuple[Tensor, Tensor]:
        depths = list(map(len, architectures))
        choices = np.zeros((len(architectures), max(depths), len(architectures[0][0].choices)), np.int64)
        for rows, architecture in zip(choices, architectures, strict=True):
            for row, layer in zip(rows, architecture, strict=False):
                row[:] = [self._index_by_choice[choice] for choice in layer.choices]
        return torch.from_numpy(choices), torch.tensor(depths)
