"""Trains fusion architectures on the tap features, briefly or fully, and the unimodal and late-fusion baselines."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from mobilefit.encoding import hash_values, stored_as
from mobilefit.execution.step_cache import StepCache
from mobilefit.networks.fusion import FusionArchitecture, FusionLayer, HeadWeights
from mobilefit.networks.graph import Array
from mobilefit.progress import logger
from mobilefit.search.fusion.features import ExtractedFeatures
from mobilefit.search.fusion.heads import BATCH_SIZE, FusionHeads
from mobilefit.search.fusion.request import FusionRequest
from mobilefit.search.fusion.summary import Baseline
from mobilefit.tasks.classification.metrics import compute_wilson_interval, encode_class_labels, softmax
from mobilefit.tasks.classification.selection import compute_calibrated_label_loss

# The default epochs, and the minimum and maximum steps that they are clipped to.
_BRIEF_SCHEDULE, _FULL_SCHEDULE = (3, 100, 400), (15, 400, 4000)


@stored_as("Trial", "loss top1")
@dataclass(frozen=True)
class TrialMetrics:
    """Metrics on the selection split, which are never reported as accuracy."""

    loss: float
    """Cross-entropy after temperature scaling, which is a less noisy ranking metric than top-1."""
    top1: float


@stored_as("Finished", "design trial weights val_logits")
@dataclass(frozen=True)
class TrainedFusion:
    architecture: FusionArchitecture
    metrics: TrialMetrics
    weights: HeadWeights
    val_logits: Array


class TrialRunner:
    """Caches results, so each architecture is trained once for all targets."""

    def __init__(self, request: FusionRequest, extracted: ExtractedFeatures, cache: StepCache, seed: int) -> None:
        self._request, self._space, self._extracted = request, request.config.space, extracted
        self._cache, self._seed = cache, seed
        self.brief_metrics: dict[FusionArchitecture, TrialMetrics] = {}

    def train_briefly(self, architectures: Sequence[FusionArchitecture]) -> list[float]:
        if new := [architecture for architecture in architectures if architecture not in self.brief_metrics]:
            trials = self._cache.get_or_compute(f"brief {hash_values(new)}", partial(self._run_brief_trials, new))
            self.brief_metrics.update(zip(new, trials, strict=True))
            best_loss = min(trial.loss for trial in self.brief_metrics.values())
            logger.info(f"Trained {len(self.brief_metrics)} architectures briefly; the lowest loss is {best_loss:.3f}")
        return [self.brief_metrics[architecture].loss for architecture in architectures]

    def train_fully(self, architectures: Sequence[FusionArchitecture]) -> list[TrainedFusion]:
        step_name = f"full {hash_values(architectures)}"
        return self._cache.get_or_compute(step_name, partial(self._run_full_trials, architectures))

    def train_baselines(self) -> tuple[Baseline, ...]:
        return self._cache.get_or_compute("baselines", self._compute_baselines)

    def _compute_baselines(self) -> tuple[Baseline, ...]:
        """Train each modality alone on its best tap, with the finalists' schedule, and combine those by late fusion."""
        width, best_architectures = max(self._space.widths), []
        for taps in self._request.taps_by_modality:
            architectures = [(FusionLayer((tap,), kind, width),) for tap in taps for kind in self._space.activations]
            losses = [trial.loss for trial in self._run_brief_trials(architectures)]
            best_architectures.append(architectures[int(np.argmin(losses))])
        unimodal = [result.val_logits for result in self._run_full_trials(best_architectures)]
        extractors = self._request.extractors
        scores = {f"{extractor.modality} alone": logits for extractor, logits in zip(extractors, unimodal, strict=True)}
        scores["late fusion, mean of probabilities"] = np.mean(list(map(softmax, unimodal)), 0)
        scores["late fusion, product of probabilities"] = np.sum(unimodal, 0)
        labels = encode_class_labels(self._request.paired_dataset.dataset.val, self._request.labels)
        correct_counts = {name: int((values.argmax(1) == labels).sum()) for name, values in scores.items()}
        return tuple(
            Baseline(name, 100 * count / len(labels), compute_wilson_interval(count, len(labels)))
            for name, count in correct_counts.items()
        )

    def _run_brief_trials(self, architectures: Sequence[FusionArchitecture]) -> list[TrialMetrics]:
        return self._evaluate_heads(self._train_heads(architectures, self._space.brief_epochs, _BRIEF_SCHEDULE))

    def _run_full_trials(self, architectures: Sequence[FusionArchitecture]) -> list[TrainedFusion]:
        heads = self._train_heads(architectures, self._space.full_epochs, _FULL_SCHEDULE)
        metrics, val_logits = self._evaluate_heads(heads), heads.compute_logits(self._extracted.val_taps)
        return [
            TrainedFusion(architecture, metrics[index], heads.get_weights(index), val_logits[index])
            for index, architecture in enumerate(architectures)
        ]

    def _train_heads(
        self, architectures: Sequence[FusionArchitecture], epochs: float | None, schedule: tuple[int, int, int]
    ) -> FusionHeads:
        features, (default_epochs, min_steps, max_steps) = self._extracted.features, schedule
        steps = math.ceil((epochs or default_epochs) * features.train_count / BATCH_SIZE)
        steps = steps if epochs else min(max(steps, min_steps), max_steps)
        return FusionHeads(architectures, features, self._seed).train(steps)

    def _evaluate_heads(self, heads: FusionHeads) -> list[TrialMetrics]:
        features = self._extracted.features
        labels = features.ground_truth[features.train_count :]
        all_logits = heads.compute_logits([tap[features.train_count :] for tap in features.taps])
        losses = (compute_calibrated_label_loss(logits, labels) for logits in all_logits)
        accuracies = (100 * float((logits.argmax(1) == labels).mean()) for logits in all_logits)
        return list(map(TrialMetrics, losses, accuracies, strict=True))
