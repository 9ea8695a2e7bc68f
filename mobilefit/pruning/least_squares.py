"""Layer-wise weight reconstruction by ridge regression, and channel ranking by Optimal Brain Surgeon."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mobilefit.encoding import stored_as
from mobilefit.networks.graph import Array, Node, replace_weights
from mobilefit.training.executor import to_tensor

# Each ranking iteration removes about one in this many of the remaining channels.
_REMOVAL_DIVISOR = 24
_DEAD_CHANNEL_STD_RATIO = 8


@stored_as("Moments", "mean covariance ridge")
@dataclass(frozen=True)
class InputMoments:
    """The first and second moments of a layer's input channels."""

    mean: Tensor
    covariance: Tensor
    ridge: Tensor
    """Added to the diagonal. It grows with the channels per sample, to suppress spurious correlations."""

    @classmethod
    def from_samples(cls, samples: Tensor, min_ridge: float = 0.0) -> InputMoments:
        """`samples` has shape (samples, channels). `min_ridge` is added to every channel's ridge."""
        mean = samples.mean(0)
        centered = samples - mean
        covariance = centered.T @ centered / len(samples)
        variances = covariance.diagonal().double()
        damping = 1e-3 + samples.shape[1] / len(samples) / 4
        return cls(mean.double(), covariance, damping * (variances + 0.05 * variances.mean()) + 1e-12 + min_ridge)

    @property
    def damped_covariance(self) -> Tensor:
        return self.covariance.double() + self.ridge.diag()


def _get_affine(node: Node) -> tuple[Tensor, Tensor]:
    """Return the weight as (outputs, kernel positions, inputs), and the bias."""
    weight = to_tensor(node.weights["weight"]).flatten(2).transpose(1, 2)
    return weight, to_tensor(node.weights.get("bias", np.zeros(len(weight))))


def _replace_affine(node: Node, weight: Tensor, bias: Tensor) -> Node:
    weight = weight.transpose(1, 2).reshape(node.weights["weight"].shape)
    return replace_weights(node, weight=weight.contiguous().numpy(), bias=bias.numpy())


def _solve_ridge_regression(inputs: Tensor, residual: Tensor, moments: InputMoments) -> tuple[Tensor, Tensor]:
    mean = residual.mean(0)
    coefficients = torch.linalg.solve(
        moments.damped_covariance, (inputs.T @ (residual - mean)).double() / len(inputs)
    ).T
    return coefficients.float(), mean - (coefficients @ moments.mean).float()


def reconstruct_weights(node: Node, inputs: Tensor, targets: Tensor, moments: InputMoments) -> Node:
    """Regress the 1x1 `node` from `inputs`, with their `moments`, to `targets`, regularized to its current weights."""
    weight, bias = _get_affine(node)
    update, shift = _solve_ridge_regression(inputs, targets - inputs @ weight[:, 0].T - bias, moments)
    return _replace_affine(node, weight + update[:, None], bias + shift)


def recombine_filters(node: Node, outputs: Tensor, targets: Tensor) -> Node:
    """Replace `node`'s filters by the linear combinations of them that best map its `outputs` to `targets`.

    Fitting every weight would need the covariance of whole patches: 81 times the work for a 3x3 kernel.
    """
    weight, bias = _get_affine(node)
    update, shift = _solve_ridge_regression(outputs, targets - outputs, InputMoments.from_samples(outputs))
    return _replace_affine(node, weight + torch.tensordot(update, weight, 1), bias + update @ bias + shift)


def match_output_moments(node: Node, mean: Tensor, std: Tensor, target_mean: Tensor, target_std: Tensor) -> Node:
    """Rescale `node`'s outputs from `mean` and `std` to `target_mean` and `target_std`, like recalibrating a norm."""
    weight, bias = _get_affine(node)
    ratio = (target_std + 1e-12) / (std + 1e-12)
    # No gain restores a dead channel, and each further reconstruction would double its weights again.
    gain = torch.where(ratio < _DEAD_CHANNEL_STD_RATIO, ratio.clamp(0.5, 2), 1)
    return _replace_affine(node, weight * gain[:, None, None], (bias - mean) * gain + target_mean)


def fold_pruned_inputs(node: Node, kept_channels: Array, input_moments: InputMoments) -> Node:
    """Fold `node`'s weights on pruned input channels into `kept_channels`, by ridge regression on `input_moments`."""
    weight, bias = _get_affine(node)
    covariance, kept = input_moments.damped_covariance, torch.from_numpy(kept_channels)
    folded = torch.zeros_like(weight)
    folded[..., kept] = weight @ torch.linalg.solve(covariance[kept][:, kept], covariance[kept]).T.float()
    return _replace_affine(node, folded, bias + (weight - folded).sum(1) @ input_moments.mean.float())


@dataclass(frozen=True)
class ChannelConsumer:
    """A full convolution that consumes a channel group, as the `channels` of its input."""

    node: Node
    moments: InputMoments
    sensitivities: Tensor
    """The cost per squared error in each output channel."""
    channels: slice


def rank_channels(consumers: Sequence[ChannelConsumer], unit: int = 1) -> tuple[Array, Array]:
    """Return `consumers`' channels by increasing saliency, in aligned blocks of `unit`, and the error of pruning n.

    Optimal Brain Surgeon (Hassibi and Stork, 1993) updates the remaining weights and the inverse covariance after each
    removal. Removing several channels per iteration saves most of the time, at little cost in accuracy.
    """
    weights = [_scale_by_sensitivity(consumer) for consumer in consumers]
    inverses = [
        torch.linalg.inv(layer.moments.damped_covariance)[layer.channels, layer.channels] for layer in consumers
    ]
    remaining = torch.arange(len(inverses[0]))
    order, errors = [], [torch.zeros(1).double()]
    while len(remaining):
        layers = list(zip(weights, inverses, strict=True))
        saliencies = torch.stack([weight.square().sum(0) / inverse.diagonal() for weight, inverse in layers]).sum(0)
        ranked = (saliencies.view(-1, unit).sum(1).argsort()[:, None] * unit + torch.arange(unit)).flatten()
        removed_count = (1 + len(remaining) // unit // _REMOVAL_DIVISOR) * unit
        removed, kept = ranked[:removed_count], ranked[removed_count:].sort().values
        errors.append(torch.zeros(removed_count).double())
        for index, (weight, inverse) in enumerate(layers):
            cholesky = torch.linalg.cholesky(inverse[removed][:, removed])
            residual = torch.linalg.solve_triangular(cholesky, weight[:, removed].T, upper=False)
            coupling = torch.linalg.solve_triangular(cholesky, inverse[removed][:, kept], upper=False)
            errors[-1] += residual.square().sum(1)
            weights[index] = weight[:, kept].addmm_(residual.T, coupling, alpha=-1)
            inverses[index] = inverse[kept[:, None], kept].addmm_(coupling.T, coupling, alpha=-1)
        order.append(remaining[removed])
        remaining = remaining[kept]
    return torch.cat(order).numpy(), torch.cat(errors).cumsum(0).numpy()


def _scale_by_sensitivity(consumer: ChannelConsumer) -> Tensor:
    weight = _get_affine(consumer.node)[0][..., consumer.channels]
    weight = (weight * consumer.sensitivities.sqrt()[:, None, None]).flatten(0, 1)
    # Only the columns' inner products matter, and the R of a QR decomposition has the same ones in fewer rows.
    return (torch.linalg.qr(weight, mode="r").R if len(weight) > 2 * weight.shape[1] else weight).double()
