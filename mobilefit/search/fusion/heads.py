"""Trains the fusion layers of many architectures at once, on precomputed tap features.

The weights of all layers that read one tap are concatenated, so each tap needs one matrix product per step. The
architectures share batches and initial values but no gradients, so a result is independent of the other architectures.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mobilefit.networks.fusion import CLASSIFIER_NODE, FusionArchitecture, HeadWeights, get_dense_name
from mobilefit.networks.graph import Array
from mobilefit.networks.ops import Activation
from mobilefit.training.class_balance import compute_balancing_weights, resample_indices
from mobilefit.training.executor import run_op
from mobilefit.training.optimizers import minimize_loss
from mobilefit.training.torch_runtime import retain_freed_memory

BATCH_SIZE = 256
_LEARNING_RATE, _WEIGHT_DECAY = 1e-2, 0.1
_DROPOUT = 0.2
# Low-dimensional features have no redundancy for dropout to exploit.
_MIN_DROPOUT_WIDTH = 16
# Extractors are overconfident on their training samples. To regularize the fusion layers, a modality's features are
# randomly interpolated with another sample's.
_MIXUP_PROBABILITY, _MAX_MIXUP_WEIGHT = 0.4, 0.65
_INFERENCE_BATCH_SIZE = 1024


@dataclass(frozen=True)
class TapFeatures:
    taps: tuple[Array, ...]
    """Standardized features, each of shape (samples, channels)."""
    modalities: tuple[int, ...]
    """The modality index of each tap."""
    ground_truth: Array
    class_count: int
    train_count: int
    """The first `train_count` samples are for training, and the rest are the selection split."""


class FusionHeads:
    def __init__(self, architectures: Sequence[FusionArchitecture], features: TapFeatures, seed: int) -> None:
        self._architectures, self._features, self._seed = architectures, features, seed
        self._consumers: dict[int, list[tuple[int, int]]] = {}
        """For each tap, the (architecture index, depth) of the layers that read it."""
        self._hidden_weights: dict[tuple[int, int], Tensor] = {}
        self._biases: dict[tuple[int, int], Tensor] = {}
        for index, architecture in enumerate(architectures):
            widths = [*(layer.width for layer in architecture), features.class_count]
            for depth, width in enumerate(widths):
                self._biases[index, depth] = torch.zeros(width)
                if depth:
                    key = (1, len(architecture) - depth)
                    self._hidden_weights[index, depth] = _initialize_weight(seed, key, widths[depth - 1], width)
                for tap in architecture[depth].taps if depth < len(architecture) else ():
                    self._consumers.setdefault(tap, []).append((index, depth))
        self._tap_weights = {
            tap: torch.cat([self._create_tap_weight(tap, architectures[index], depth) for index, depth in consumers], 1)
            for tap, consumers in self._consumers.items()
        }

    def _create_tap_weight(self, tap: int, architecture: FusionArchitecture, depth: int) -> Tensor:
        layer, tap_width = architecture[depth], self._features.taps[tap].shape[1]
        return _initialize_weight(self._seed, (0, tap, depth), tap_width, layer.width) / math.sqrt(len(layer.taps))

    @retain_freed_memory()
    def train(self, steps: int) -> FusionHeads:
        weights = compute_balancing_weights(self._features.ground_truth[: self._features.train_count])

        def compute_loss(step: int) -> Tensor:
            rng = np.random.default_rng([self._seed, step])
            positions = rng.integers(len(weights), size=BATCH_SIZE)
            indices = resample_indices(weights, rng.random())[positions]
            logits = self._run_heads({tap: self._augment_features(tap, indices, step) for tap in self._consumers})
            labels = torch.from_numpy(self._features.ground_truth[indices])
            return -logits.log_softmax(2)[:, torch.arange(BATCH_SIZE), labels].sum() / BATCH_SIZE

        tensors = [*self._tap_weights.values(), *self._hidden_weights.values(), *self._biases.values()]
        minimize_loss(compute_loss, [(tensors, _LEARNING_RATE)], steps, weight_decay=_WEIGHT_DECAY)
        return self

    @torch.no_grad()
    def compute_logits(self, taps: Sequence[Array]) -> Array:
        """Return the logits for the features `taps`, as (architectures, samples, classes)."""
        logits = []
        for start in range(0, len(taps[0]), _INFERENCE_BATCH_SIZE):
            batch = {tap: torch.tensor(taps[tap][start : start + _INFERENCE_BATCH_SIZE]) for tap in self._consumers}
            logits.append(self._run_heads(batch))
        return torch.cat(logits, 1).numpy()

    @torch.no_grad()
    def get_weights(self, index: int) -> HeadWeights:
        architecture, tap_weights, weights = self._architectures[index], self._split_by_layer(self._tap_weights), {}
        for depth, name in enumerate([*map(get_dense_name, range(len(architecture))), CLASSIFIER_NODE]):
            taps = architecture[depth].taps if depth < len(architecture) else ()
            parts = [tap_weights[index, depth][tap] for tap in taps]
            weight = torch.cat([*parts, *([self._hidden_weights[index, depth]] if depth else [])]).T.contiguous()
            bias = self._biases[index, depth].clone()
            weights[name] = {"weight": weight.numpy()[:, :, None, None], "bias": bias.numpy()}
        return weights

    def _augment_features(self, tap: int, indices: Array, step: int) -> Tensor:
        features = self._features
        generator = np.random.default_rng([self._seed, step, 0, features.modalities[tap] + 1])
        values, others = features.taps[tap][indices], features.taps[tap][generator.permutation(indices)]
        is_mixed = generator.random(BATCH_SIZE) < _MIXUP_PROBABILITY
        mixup_weights = is_mixed * generator.uniform(0, _MAX_MIXUP_WEIGHT, BATCH_SIZE)
        values += (others - values) * mixup_weights[:, None].astype(np.float32)
        if values.shape[1] >= _MIN_DROPOUT_WIDTH:
            kept = np.random.default_rng([self._seed, step, tap + 1]).random(values.shape, np.float32) >= _DROPOUT
            values *= kept / np.float32(1 - _DROPOUT)
        return torch.from_numpy(values)

    def _split_by_layer(self, concatenated: dict[int, Tensor]) -> dict[tuple[int, int], dict[int, Tensor]]:
        parts: dict[tuple[int, int], dict[int, Tensor]] = {}
        for tap, consumers in sorted(self._consumers.items()):
            widths = [self._architectures[index][depth].width for index, depth in consumers]
            for consumer, part in zip(consumers, torch.split(concatenated[tap], widths, 1), strict=True):
                parts.setdefault(consumer, {})[tap] = part
        return parts

    def _run_heads(self, taps: dict[int, Tensor]) -> Tensor:
        products = self._split_by_layer({tap: values @ self._tap_weights[tap] for tap, values in taps.items()})
        logits = []
        for index, architecture in enumerate(self._architectures):
            hidden = self._biases[index, 0]
            for depth, layer in enumerate(architecture):
                hidden = run_op(Activation(layer.activation), {}, [sum(products[index, depth].values(), hidden)])
                hidden = torch.addmm(self._biases[index, depth + 1], hidden, self._hidden_weights[index, depth + 1])
            logits.append(hidden)
        return torch.stack(logits)


def _initialize_weight(seed: int, key: tuple[int, ...], fan_in: int, fan_out: int) -> Tensor:
    weight = np.random.default_rng([seed, len(key), *key]).standard_normal((fan_out, fan_in), np.float32)
    return torch.from_numpy(weight.T / np.float32(math.sqrt(fan_in))).contiguous()
