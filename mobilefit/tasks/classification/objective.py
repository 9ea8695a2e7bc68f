"""A classifier's losses, in torch."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from mobilefit.data.preprocess import Pixels, Preprocess
from mobilefit.networks.graph import Array
from mobilefit.training.augmentation import Crop, CutMix, crop_images
from mobilefit.training.class_balance import compute_balancing_weights, compute_class_margins
from mobilefit.training.linear_head import get_feature_name
from mobilefit.training.objectives import ImageObjective, TrainingStep
from mobilefit.training.trainable import TrainableGraph

_LABEL_SMOOTHING = 0.1
_LABEL_WEIGHT_WITH_TEACHER = 0.5
# CutMix is used only with a teacher, which can label the mixed images.
_CUTMIX_PROBABILITY = 0.5
_MIN_CROP_AREA = 0.3
_MAX_UNFLIPPED_PROBABILITY = 0.25
_DISTILLATION_TEMPERATURE = 3.0
_FEATURE_WEIGHT = 10.0
# Softening lets confident samples contribute too, which lowers the variance of an estimate from few samples.
_DIVERGENCE_TEMPERATURE = 2.0
_MAX_ADDED_PROBABILITY_MASS = 0.002
_MAX_CLAMPED_LOGIT_FRACTION = 0.05


class ClassificationObjective(ImageObjective):
    @property
    def sample_weights(self) -> Array | None:
        return None if self.ground_truth is None else compute_balancing_weights(self.ground_truth[: self.sample_count])

    def compute_loss(self, step: TrainingStep) -> Tensor:
        config, resolution = step.config, self.images.preprocess.size
        crops = [
            Crop.sample_random(resolution, _MIN_CROP_AREA, config.horizontal_flip, step.rng)
            for _ in range(config.batch_size)
        ]
        crops, images = crops[step.shard], self.images.load(step.indices)
        labels = None
        if self.ground_truth is not None:
            classes = self.ground_truth[step.indices]
            labels = F.one_hot(torch.from_numpy(classes), step.network.class_count).float()
            for index in np.flatnonzero(np.isin(classes, list(self.unflipped_classes))):
                crops[index] = replace(crops[index], is_flipped=False)
        step.seed_dropout()
        cutmix = CutMix.sample_random(len(images), _CUTMIX_PROBABILITY if self.teacher else 0, step.rng)
        if labels is not None:
            labels = labels.roll(1, 0).lerp(labels, torch.from_numpy(cutmix.fractions)[:, None])
        if step.teacher and self.teacher and step.index not in step.teacher_cache:
            teacher_resolution = config.teacher_resolution or self.teacher.preprocess.size
            preprocess = replace(self.teacher.preprocess, size=teacher_resolution)
            with torch.no_grad():
                teacher_pixels = cutmix.mix_images(crop_images(images, crops, preprocess))
                step.teacher_cache[step.index] = _run_model(step, step.teacher, teacher_pixels, preprocess)
        pixels = cutmix.mix_images(crop_images(images, crops, step.preprocess))
        if step.is_echo:
            is_flipped = self._select_echo_flips(step, labels)
            pixels[is_flipped] = pixels[is_flipped, :, ::-1]
        logits, features = _run_model(step, step.model, pixels, step.preprocess)
        loss = torch.zeros((), device=step.device)
        if labels is not None and self.ground_truth is not None:
            margins = torch.from_numpy(compute_class_margins(self.ground_truth[: self.sample_count], logits.shape[1]))
            smoothing = _LABEL_SMOOTHING * config.from_scratch
            loss = F.cross_entropy(logits - margins.to(step.device), labels.to(step.device), label_smoothing=smoothing)
            loss = loss * (_LABEL_WEIGHT_WITH_TEACHER if self.teacher else 1)
        if self.teacher:
            teacher_logits, teacher_features = step.teacher_cache[step.index]
            student, teacher = (F.log_softmax(x / _DISTILLATION_TEMPERATURE, 1) for x in (logits, teacher_logits))
            divergence = F.kl_div(student, teacher, reduction="batchmean", log_target=True)
            loss = loss + _DISTILLATION_TEMPERATURE**2 * divergence
            if config.teacher_features:
                target_features = teacher_features[:, config.teacher_features]
                variance = target_features.var(0, correction=0).mean() + 1e-6
                loss = loss + _FEATURE_WEIGHT * F.mse_loss(features, target_features) / variance
        return loss

    def _select_echo_flips(self, step: TrainingStep, labels: Tensor | None) -> Array:
        """An echo reuses the teacher's outputs, so it flips no image that shows one of `unflipped_classes`."""
        classes = sorted(self.unflipped_classes)
        if labels is not None:
            return (labels[:, classes].sum(1) == 0).numpy()
        probabilities = step.teacher_cache[step.index][0].softmax(1)[:, classes].sum(1)
        return (probabilities < _MAX_UNFLIPPED_PROBABILITY).cpu().numpy()


def _run_model(
    step: TrainingStep, model: TrainableGraph, pixels: Pixels, preprocess: Preprocess
) -> tuple[Tensor, Tensor]:
    """The logits, and the features that the head reads."""
    name, captured = get_feature_name(model.graph), dict[str, Tensor]()
    (logits,) = step.run_model(
        model, preprocess.to_inputs(pixels), lambda node, x: captured.setdefault(name, x) if node.name == name else x
    )
    return logits, captured[name].flatten(1).float()


def compute_divergence_loss(reference: Sequence[Tensor], candidate: Sequence[Tensor]) -> Tensor:
    total = torch.zeros(())
    for pair in zip(candidate, reference, strict=True):
        log_q, log_p = (F.log_softmax(logits / _DIVERGENCE_TEMPERATURE, 1) for logits in pair)
        divergences = F.kl_div(log_q, log_p, reduction="none", log_target=True).flatten(1).sum(1)
        total = total + _DIVERGENCE_TEMPERATURE**2 * divergences
    return total


def sample_curvature_probe(outputs: Sequence[Tensor], generator: torch.Generator) -> Tensor:
    total = torch.zeros(())
    for logits in outputs:
        p = torch.softmax(logits.detach() / _DIVERGENCE_TEMPERATURE, 1)
        direction = p.sqrt() * torch.randn(p.shape, generator=generator)
        total = total + ((direction - p * direction.sum(1, keepdim=True)) * logits).sum()
    return total


def compute_logit_range(logits: Tensor) -> tuple[float, float]:
    """A coarse int8 scale causes ties, so the range excludes logits of negligible probability."""
    low, high = float(logits.min()), float(logits.max())
    log_normalizers = logits.logsumexp(1)
    for floor in torch.linspace(low, float(logits.flatten().quantile(_MAX_CLAMPED_LOGIT_FRACTION)), 32).tolist():
        added_mass = logits.clamp(min=floor).logsumexp(1) - log_normalizers
        if added_mass.mean() < _MAX_ADDED_PROBABILITY_MASS and floor < logits.amax(1).min() - 4:
            low = max(low, floor)
    return low, high + 0.05 * (high - low)
