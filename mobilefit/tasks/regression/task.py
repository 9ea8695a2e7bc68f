"""The regression and embedding tasks.

An output's error is its squared difference from the float model, as a fraction of its variance over the images.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from mobilefit.data.datasets import Dataset
from mobilefit.errors import MobilefitError, format_option
from mobilefit.networks.graph import Array
from mobilefit.networks.network import Network
from mobilefit.networks.output_spec import EmbeddingSpec, RegressionSpec
from mobilefit.networks.task_spec import TaskSpec
from mobilefit.tasks.distillation.task import DistillationTask, run_inputs
from mobilefit.tasks.inference import Evaluation, ModelRunner, PredictOptions
from mobilefit.tasks.metrics import Z_TWO_SIDED_95, Metric, MetricComparison

if TYPE_CHECKING:
    from torch import Generator, Tensor

FLOAT_R2 = "R² against float"

# Variation below this fraction of an output's magnitude is float32 rounding, which differs between runtimes.
_MIN_RELATIVE_STD = 4e-6
_MIN_STD = 1e-9
# A nearly dead dimension of an embedding changes no distance, so its standard deviation has this floor,
# as a fraction of the root mean square over all dimensions.
_MIN_EMBEDDING_STD = 0.25
# Unseen images exceed the calibration range. As a fraction of that range, on each side.
_OUTPUT_HEADROOM = 0.25
_MAX_PRINTED_VALUES = 20


@dataclass(frozen=True)
class ValuePrediction:
    image: Path
    values: tuple[float, ...]
    labels: tuple[str, ...]
    """Empty if the model has none."""

    def format_lines(self) -> Iterator[str]:
        texts = [f"{value:.7g}" for value in self.values]
        if self.labels:
            texts = [f"{label} {text}" for label, text in zip(self.labels, texts, strict=True)]
        if (omitted_count := len(texts) - _MAX_PRINTED_VALUES) > 0:
            texts[_MAX_PRINTED_VALUES:] = [f"and {omitted_count} more in the JSON"]
        yield f"{self.image}: {', '.join(texts)}"


@dataclass(frozen=True)
class RegressionTask(DistillationTask):
    """The drop is that of the worst output, since each has a meaning of its own."""

    output_stds: Array | None = field(default=None, compare=False)
    """From `calibrate_outputs`. A batch is too small to estimate them."""

    spec_type: ClassVar[type[TaskSpec]] = RegressionSpec
    name = "regression"
    metric_key = "r2"
    expected_metric = FLOAT_R2
    target_divergence = 0.002

    def compute_stds(self, reference: Array) -> Array:
        """Each output's standard deviation over the samples of `reference`, which is never zero."""
        reference = reference.astype(np.float64)
        stds = reference.std(0)
        # A constant output has no scale of its own.
        stds = np.where(stds > 0, stds, stds[stds > 0].min(initial=math.inf) if stds.any() else _MIN_STD)
        floored: Array = np.maximum(stds, _MIN_RELATIVE_STD * np.abs(reference).mean(0))
        return floored

    def _compute_errors(self, reference: Array, candidate: Array) -> Array:
        errors = np.square((candidate.astype(np.float64) - reference) / self.compute_stds(reference))
        return np.nan_to_num(errors, nan=1e12, posinf=1e12)

    def _select_errors(self, errors: Array) -> tuple[Array, str]:
        """Per sample, the error that the limit applies to, and the name of its metric."""
        worst = int(errors.mean(0).argmax())
        return errors[:, worst], f"{FLOAT_R2} of output {worst}" if errors.shape[1] > 1 else FLOAT_R2

    def compare_predictions(self, reference: Array, candidate: Array, ground_truth: Array | None) -> MetricComparison:
        errors, metric_name = self._select_errors(self._compute_errors(reference, candidate))
        drop = 100 * float(errors.mean())
        # The variance of an output is estimated from the same samples, with a relative error of sqrt(2 / count).
        standard_error = math.hypot(100 * float(errors.std()), math.sqrt(2) * drop) / math.sqrt(len(errors))
        # Above 100 points the file is worse than a constant, and the excess says nothing more.
        scale = 100 / max(drop, 100)
        drop, standard_error = scale * drop, scale * standard_error
        score, margin = 100 - drop, Z_TWO_SIDED_95 * standard_error
        metric = Metric(FLOAT_R2, score, (max(score - margin, 0), min(score + margin, 100)))
        reference_metric = Metric(FLOAT_R2, 100.0, (100.0, 100.0))
        return MetricComparison((metric,), (reference_metric,), score, drop, standard_error, drop_metric=metric_name)

    def compute_divergence(self, reference: Array, candidate: Array) -> float:
        """The KL divergence between normal distributions with each output's variance, averaged over the outputs."""
        return float(self._compute_errors(reference, candidate).mean()) / 2

    def compute_expected_drops(self, reference: Array, candidate: Array) -> Array:
        return self._select_errors(self._compute_errors(reference, candidate))[0]

    def calibrate_outputs(self, compute_outputs: Callable[[], Array]) -> Self:
        return replace(self, output_stds=self.compute_stds(compute_outputs()).astype(np.float32))

    def find_output_scaling(self, compute_outputs: Callable[[], Array], max_drop: float) -> tuple[Array, Array] | None:
        outputs = compute_outputs()
        stds, span = self.compute_stds(outputs), max(outputs.max(), 0) - min(outputs.min(), 0)
        step = span * (1 + 2 * _OUTPUT_HEADROOM) / 255
        errors, _ = self._select_errors(np.square(step / stds)[None] / 12)
        return (outputs.mean(0, np.float64), stds) if 100 * errors[0] > max_drop else None

    def _scale_outputs(self, outputs: Tensor) -> Tensor:
        assert self.output_stds is not None, "calibrate_outputs was not called"
        return outputs / outputs.new_tensor(self.output_stds * math.sqrt(len(self.output_stds)))

    def compute_divergence_loss(self, reference: Sequence[Tensor], candidate: Sequence[Tensor]) -> Tensor:
        return self._scale_outputs(candidate[0] - reference[0]).square().sum(1) / 2

    def compute_batch_loss(self, reference: Tensor, candidate: Tensor) -> Tensor:
        task = self if self.output_stds is not None else self.calibrate_outputs(lambda: reference.cpu().numpy())
        return task.compute_divergence_loss([reference], [candidate]).mean()

    def sample_curvature_probe(self, outputs: Sequence[Tensor], generator: Generator) -> Tensor:
        import torch

        return (self._scale_outputs(outputs[0]) * torch.randn(outputs[0].shape, generator=generator)).sum()

    def compute_output_range(self, outputs: Tensor) -> tuple[float, float]:
        low, high = float(outputs.min()), float(outputs.max())
        headroom = _OUTPUT_HEADROOM * (high - low)
        return low - headroom * (low != 0), high + headroom  # A minimum of exactly 0 is a ReLU's.

    def normalize_outputs(self, outputs: Array, reference: Array) -> Array:
        normalized: Array = (outputs - reference.mean(0)) / self.compute_stds(reference)
        return normalized

    def require_synthetic_calibration(self, network: Network) -> None:
        raise MobilefitError(
            f"The int8 ranges of {network.name} must cover its {self.name} outputs on real images.\n"
            f"Pass {format_option('data')} with typical images, which need no labels."
        )

    def evaluate_model(self, model: ModelRunner, dataset: Dataset) -> Evaluation:
        raise MobilefitError(
            f"The model has {self.name} outputs, which class directories cannot score. "
            f"`export` with {format_option('data')} measures each output's error against the float model."
        )

    def predict_inputs(
        self, model: ModelRunner, inputs: Sequence[str], options: PredictOptions
    ) -> tuple[ValuePrediction, ...]:
        rows = run_inputs(model, inputs)
        return tuple(ValuePrediction(path, tuple(values.tolist()), model.labels) for path, values in rows)


class EmbeddingTask(RegressionTask):
    """The drop is the mean over the dimensions, since distances sum them."""

    spec_type: ClassVar[type[TaskSpec]] = EmbeddingSpec
    name = "embedding"

    def compute_stds(self, reference: Array) -> Array:
        stds = super().compute_stds(reference)
        floored: Array = np.maximum(stds, _MIN_EMBEDDING_STD * np.sqrt(np.square(stds).mean()))
        return floored

    def _select_errors(self, errors: Array) -> tuple[Array, str]:
        return errors.mean(1), FLOAT_R2
