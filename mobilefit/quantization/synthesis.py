"""Data-free calibration, as in ZeroQ: optimizes images to match a network's batch-norm running statistics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.numpy import load_file, save
from torch import Tensor
from torch.nn import functional as F

from mobilefit.data.preprocess import Pixels
from mobilefit.errors import MobilefitError, format_option
from mobilefit.networks.graph import Graph, Node, get_batch_norm_affine
from mobilefit.networks.network import Network
from mobilefit.networks.ops import BatchNorm
from mobilefit.progress import logger, track_progress
from mobilefit.storage import get_home_directory, write_atomically
from mobilefit.tasks import get_task
from mobilefit.training.batch_sizes import compute_batch_size
from mobilefit.training.executor import to_tensor
from mobilefit.training.torch_runtime import get_autocast_dtype, retain_freed_memory
from mobilefit.training.trainable import TrainableGraph

_CACHE_VERSION = 2
_COARSE_STEP_COUNT, _COARSE_LEARNING_RATE = 20, 0.1
_FINE_STEP_COUNT, _FINE_LEARNING_RATE = 12, 0.07
# With so few steps at these learning rates, Adam's default momentum overshoots.
_ADAM_BETAS = 0.6, 0.9
_FINAL_LEARNING_RATE_FRACTION = 0.2
_LEVEL_LEARNING_RATE_EXPONENT = 0.3
_CLASS_LOSS_WEIGHT = 0.02
_MAX_SHIFT = 8
_MAX_LEVEL_COUNT, _MIN_LEVEL_RESOLUTION = 6, 4
# Below this, feature maps at stride 32 are at most 3x3, so nearly every position reads padding.
_MIN_COARSE_RESOLUTION = 80


@dataclass(frozen=True)
class SynthesisConfig:
    image_count: int = 48
    """Rounded down to whole batches."""


def synthesize_images(network: Network, config: SynthesisConfig | None = None) -> Pixels:
    """Synthesize `config`'s images for `network`, caching each batch. Raises MobilefitError without batch norms."""
    if not any(isinstance(node.op, BatchNorm) for node in network.graph.nodes):
        raise MobilefitError(
            f"{network.name} has no batch norms to synthesize calibration images from. "
            f"Pass {format_option('data')} with 20 images or more."
        )
    cache_directory = get_home_directory() / "calibration" / f"{network.fingerprint[:32]}-{_CACHE_VERSION}"
    batches, batch_count = [], (config or SynthesisConfig()).image_count // compute_batch_size(network.graph)
    for index in range(batch_count):
        path = cache_directory / f"{index}.safetensors"
        try:
            pixels = load_file(path)["pixels"]
        except OSError, SafetensorError, KeyError:
            logger.info(f"Synthesizing calibration images from batch-norm statistics, batch {index + 1}/{batch_count}")
            pixels = _synthesize_batch(network, seed=index)
            write_atomically(path, save({"pixels": pixels}))
        batches.append(pixels)
    return np.concatenate(batches)


@retain_freed_memory()
@torch.enable_grad()
def _synthesize_batch(network: Network, seed: int) -> Pixels:
    """Optimize one batch at half resolution, where a step has a quarter of the MACs, then at full resolution."""
    generator = torch.Generator().manual_seed(seed)
    image_count = compute_batch_size(network.graph)
    mean, std = (to_tensor(values).view(3, 1, 1) for values in (network.preprocess.mean, network.preprocess.std))
    pyramid = _create_pyramid(image_count, network.preprocess.size, generator)
    labels = torch.randint(network.class_count, (image_count,), generator=generator)
    matcher = _StatisticsMatcher(network.graph)

    def optimize_levels(levels: Sequence[Tensor], step_count: int, learning_rate: float) -> None:
        optimizer = _create_optimizer(levels, learning_rate)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _compute_cosine_decay(step / step_count))
        for step in track_progress(range(step_count), f"Synthesizing at {levels[0].shape[-1]} pixels"):
            # Shifts and flips prevent overfitting to the phase of the network's strides.
            shifts = torch.randint(-_MAX_SHIFT, _MAX_SHIFT + 1, (2,), generator=generator).tolist()
            images = _render_pyramid(levels).roll(shifts, (2, 3))
            images = images.flip(3) if step % 2 else images
            loss, logits = matcher.compute_loss(((images - mean) / std).contiguous(memory_format=torch.channels_last))
            loss = loss + _CLASS_LOSS_WEIGHT * get_task(network).compute_synthesis_loss(logits, labels)
            torch.autograd.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()

    coarse_levels = pyramid[1:] if _supports_half_resolution(network) else pyramid
    optimize_levels(coarse_levels, _COARSE_STEP_COUNT, _COARSE_LEARNING_RATE)
    optimize_levels(pyramid, _FINE_STEP_COUNT, _FINE_LEARNING_RATE)
    return np.ascontiguousarray((_render_pyramid(pyramid).detach() * 255).round().byte().permute(0, 2, 3, 1).numpy())


def _supports_half_resolution(network: Network) -> bool:
    """False for a low resolution, and for a graph with a fixed input size, such as one that flattens a feature map."""
    resolution = network.preprocess.size // 2
    if resolution < _MIN_COARSE_RESOLUTION:
        return False
    try:
        network.set_resolution(resolution)
    except MobilefitError:
        return False
    return True


def _create_pyramid(image_count: int, resolution: int, generator: torch.Generator) -> list[Tensor]:
    """Random Laplacian pyramid levels, finest first. With pixels as parameters, low frequencies converge slowly."""
    sizes = [size for level in range(_MAX_LEVEL_COUNT) if (size := resolution >> level) >= _MIN_LEVEL_RESOLUTION]
    noise = (torch.randn(image_count, 3, size, size, generator=generator) for size in sizes)
    levels = (level * (_MIN_LEVEL_RESOLUTION / level.shape[-1]) ** 0.5 for level in noise)
    return [level.contiguous(memory_format=torch.channels_last).requires_grad_() for level in levels]


def _render_pyramid(levels: Sequence[Tensor]) -> Tensor:
    """Images in [0, 1], at the resolution of `levels[0]`."""
    images = levels[-1]
    for level in reversed(levels[:-1]):
        images = level + F.interpolate(images, level.shape[-1], mode="bilinear")
    return torch.sigmoid(images)


def _create_optimizer(levels: Sequence[Tensor], learning_rate: float) -> torch.optim.Optimizer:
    """`learning_rate` applies to `levels[0]`. Coarser levels need larger amplitudes, so it is scaled up."""
    groups = [
        {"params": [level], "lr": learning_rate * 2 ** (index * _LEVEL_LEARNING_RATE_EXPONENT)}
        for index, level in enumerate(levels)
    ]
    return torch.optim.Adam(groups, betas=_ADAM_BETAS, eps=1e-12, fused=True)


def _compute_cosine_decay(progress: float) -> float:
    """The cosine learning rate factor for `progress` in [0, 1]."""
    cosine = (1 + math.cos(math.pi * progress)) / 2
    return _FINAL_LEARNING_RATE_FRACTION + (1 - _FINAL_LEARNING_RATE_FRACTION) * cosine


class BatchNormWithStatistics(torch.autograd.Function):
    """An inference batch norm that also returns its input's channel means and variances, with one fused backward."""

    @staticmethod
    def forward(context: Any, x: Tensor, scale: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # float32 running statistics make the batch statistics float32 for any dtype of `x`.
        mean, variance = torch.batch_norm_update_stats(x, torch.zeros_like(scale), torch.zeros_like(scale), 0.0)
        context.save_for_backward(x, mean, scale)
        return _apply_affine(x, scale, bias), mean, variance

    @staticmethod
    def backward(
        context: Any, output_gradient: Tensor, mean_gradient: Tensor, variance_gradient: Tensor
    ) -> tuple[Tensor, None, None]:
        x, mean, scale = context.saved_tensors
        sample_count = x.numel() // len(mean)
        slope = 2 * variance_gradient / sample_count
        gradient = _apply_affine(x, slope, mean_gradient / sample_count - slope * mean)
        return gradient.addcmul_(output_gradient, scale.to(x.dtype).view(-1, 1, 1)), None, None


def _apply_affine(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """Faster than `addcmul`, and rounds a half-precision `x` only once."""
    return F.batch_norm(x, torch.zeros_like(scale), torch.zeros_like(scale), scale, bias, eps=1.0)


class _StatisticsMatcher(TrainableGraph):
    """Compares each batch norm's input with its running statistics, as one vector over all their channels."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph, torch.device("cpu"), update_batch_norms=True)  # Disables batch-norm folding.
        self.eval()
        epsilons = {node.name: node.op.epsilon for node in graph.nodes if isinstance(node.op, BatchNorm)}
        self._affines = {name: tuple(map(to_tensor, get_batch_norm_affine(graph[name]))) for name in epsilons}
        self._in_place_clamps |= self.find_in_place_clamps(epsilons)  # No backward pass reads a batch norm's output.
        self._channel_counts = torch.tensor([graph.shapes[name][0] for name in epsilons])
        self._layer_indices = torch.repeat_interleave(self._channel_counts)
        self._epsilon = to_tensor(list(epsilons.values()))[self._layer_indices]
        self._target_mean = torch.cat([self.weights[name]["running_mean"] for name in epsilons])
        self._target_variance = torch.cat([self.weights[name]["running_var"] for name in epsilons]) + self._epsilon
        self._statistics: list[list[Tensor]] = []

    def compute_loss(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The RMS error of the standardized means and log standard deviations, averaged over layers, and the logits."""
        with torch.autocast("cpu", enabled=get_autocast_dtype(images.device) is not None):
            logits = self(images)[-1]
        mean, variance = map(torch.cat, zip(*self._statistics, strict=True))
        self._statistics.clear()
        mean_errors = (mean - self._target_mean).square() / self._target_variance
        std_errors = ((variance + self._epsilon) / self._target_variance).log().square() / 4
        layer_sums = torch.zeros(len(self._channel_counts)).index_add(0, self._layer_indices, mean_errors + std_errors)
        return (layer_sums / self._channel_counts + 1e-8).sqrt().mean(), logits.float()

    def run_node(self, node: Node, inputs: Sequence[Tensor]) -> Tensor:
        if not isinstance(node.op, BatchNorm):
            return super().run_node(node, inputs)
        scale, bias = self._affines[node.name]
        output, *statistics = BatchNormWithStatistics.apply(inputs[0], scale, bias)  # type: ignore[no-untyped-call]
        self._statistics.append(statistics)
        return cast(Tensor, output)
