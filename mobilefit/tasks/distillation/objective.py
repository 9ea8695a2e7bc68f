"""Distillation by a task's own divergence, in torch."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mobilefit.training.augmentation import Crop, crop_images
from mobilefit.training.objectives import ImageObjective, TrainingStep

# Mild, because outputs such as coordinates depend on the framing, and the student should learn the usual one.
_MIN_CROP_AREA = 0.6


@dataclass(frozen=True, kw_only=True)
class DistillationObjective(ImageObjective):
    """The teacher sees the same augmented images as the student, so no augmentation can invalidate a target."""

    compute_batch_loss: Callable[[Tensor, Tensor], Tensor]
    """Maps the outputs of the teacher and the student to the loss."""

    def compute_loss(self, step: TrainingStep) -> Tensor:
        config, resolution = step.config, self.images.preprocess.size
        crops = [
            Crop.sample_random(resolution, _MIN_CROP_AREA, config.horizontal_flip, step.rng)
            for _ in range(config.batch_size)
        ]
        crops, images = crops[step.shard], self.images.load(step.indices)
        step.seed_dropout()
        # In float32: bfloat16 would round away the variation of an output with a large offset.
        step = replace(step, autocast_dtype=None)
        assert step.teacher and self.teacher
        teacher_preprocess = self.teacher.preprocess
        with torch.no_grad():
            inputs = teacher_preprocess.to_inputs(crop_images(images, crops, teacher_preprocess))
            (targets,) = step.run_model(step.teacher, inputs)
        (outputs,) = step.run_model(step.model, step.preprocess.to_inputs(crop_images(images, crops, step.preprocess)))
        return self.compute_batch_loss(targets, outputs)
