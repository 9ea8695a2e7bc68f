"""The quantizer's calibration images and options."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from mobilefit.data.sample_stores import ImageStore, SampleStore
from mobilefit.execution.deadline import Deadline

if TYPE_CHECKING:
    from mobilefit.execution.step_cache import StepCache  # It imports torch, which a float export does not need.

MIN_CALIBRATION_IMAGES = 8
"""With fewer images, the ranges clip unseen images severely even after augmentation."""
MAX_HESSIAN_SIZE = 2048
_MIN_AUGMENTED_COUNT, _MAX_SELECTION_COUNT = 64, 200


@dataclass(frozen=True)
class CalibrationConfig:
    images: SampleStore
    description: str
    """A plural noun phrase for `images`, for the report."""
    fast: bool
    """Skip the stages that need a selection split or training."""
    synthetic: bool = False
    """Some images are generated. They vary less, and cannot measure a stage's accuracy."""
    max_drop: float = 2.0
    allow_float: bool = False
    max_distillation_steps: int = 800
    max_hessian_size: int = MAX_HESSIAN_SIZE
    """GPTQ partitions a layer with a larger fan-in, since a Hessian's memory is quadratic in it."""
    deadline: Deadline = field(default_factory=Deadline)
    """Distillation shortens its schedule to end by then."""
    step_cache: StepCache | None = None
    """Distillation saves its state there every `save_interval_s`, and resumes from it."""
    save_interval_s: float = 20

    @property
    def sample_count(self) -> int:
        """The number of augmented samples. Images are repeated if they are too few to be representative."""
        count = len(self.images)
        while isinstance(self.images, ImageStore) and 0 < count < _MIN_AUGMENTED_COUNT:
            count *= 2
        return count

    @property
    def has_low_diversity(self) -> bool:
        return self.synthetic or self.sample_count > len(self.images)

    def split_indices(self) -> tuple[list[int], list[int]]:
        """Return the training indices, and those of up to a quarter of `images` held out to select among stages."""
        count = 0 if self.fast or self.has_low_diversity else min(_MAX_SELECTION_COUNT, len(self.images) // 4)
        # Sampled from the start of the store, where the classes are still interleaved.
        held_out = set(np.random.default_rng(0).permutation(4 * count)[:count].tolist())
        return [index for index in range(self.sample_count) if index not in held_out], sorted(held_out)
