"""Compresses one target's network to a latency: architecture search, NetAdapt, timing on the device, fine-tuning."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count
from typing import Literal

from mobilefit.deploy.budget import LatencyComparison, retry_until_within_budget
from mobilefit.deploy.fit_request import FitRequest
from mobilefit.deploy.search_context import fit_split_head
from mobilefit.encoding import encode_literal, stored_as
from mobilefit.execution.deadline import Deadline
from mobilefit.execution.step_runner import StepRunner
from mobilefit.export.lowering import Lowering
from mobilefit.networks.edits import SWISH_ACTIVATIONS
from mobilefit.networks.network import Network
from mobilefit.profilers.latency_estimator import LatencyEstimator
from mobilefit.profilers.target_profiler import TargetProfiler
from mobilefit.progress import logger
from mobilefit.pruning import schedules
from mobilefit.pruning.candidates import evaluate_as_exported, regress_classifier, score_sensitivity
from mobilefit.pruning.evaluator import CandidateEvaluator
from mobilefit.pruning.history import ArchitectureChange, CandidateRecord, PruningStep, WidthChange
from mobilefit.pruning.netadapt import NetAdapt
from mobilefit.pruning.pruner import evaluate_proposal, prune_to_latency
from mobilefit.pruning.reconstruction import ReconstructedGraph, get_widths
from mobilefit.quantization.calibration import CalibrationConfig
from mobilefit.quantization.quantizer import Quantizer
from mobilefit.search.architecture.context import SearchContext
from mobilefit.search.architecture.search import ArchitectureSearch
from mobilefit.tasks.metrics import SelectionMetrics
from mobilefit.training import resumable
from mobilefit.training.linear_head import is_linear_head
from mobilefit.training.trainer import TrainingConfig

type Stage = Literal["search", "netadapt", "fine-tuning"]


@stored_as("Tailored", "network parent mark student teacher_features changes steps epochs untrained trail")
@dataclass(frozen=True)
class CompressedNetwork:
    network: Network
    parent_index: int
    metrics: SelectionMetrics
    reconstruction: ReconstructedGraph | None = None
    """None if the layers are not regressed on the parent's: the network is the parent, or has been trained."""
    teacher_features: tuple[int, ...] = ()
    """Taken from `reconstruction` at the first fine-tuning."""
    changes: tuple[ArchitectureChange, ...] = ()
    steps: tuple[PruningStep, ...] = ()
    epochs: float = 0.0
    untrained_metrics: SelectionMetrics | None = None
    history: tuple[CandidateRecord, ...] = ()
    """One record per stage that it passed. Empty for the baseline."""


@dataclass(frozen=True)
class CompressionResult:
    compressed: CompressedNetwork
    candidates: tuple[CandidateRecord, ...] = ()
    """Every network that was evaluated so far, in order, including those that were discarded."""
    is_truncated: bool = False
    """Whether a deadline ended a stage early."""
    fallbacks: tuple[CompressedNetwork, ...] = ()
    """Slower networks to validate in turn if `compressed` fails validation."""
    rejected_count: int = 0
    """The number of faster networks that failed validation."""

    def format_label(self, label: str) -> str:
        """`label`, made unique to this network among the fallbacks, for step names."""
        return f"{label} fallback {self.rejected_count}" if self.rejected_count else label


def merge_results(selected: CompressedNetwork, results: Sequence[CompressionResult]) -> CompressionResult:
    """A result for `selected` that has the candidates of all `results`."""
    candidates = tuple(record for result in results for record in result.candidates)
    return CompressionResult(selected, candidates, any(result.is_truncated for result in results))


class TargetCompressor:
    """Holds no state between calls. A `label` is part of the step names, so it must be unique and stable."""

    def __init__(
        self, request: FitRequest, profiler: TargetProfiler, context: SearchContext, runner: StepRunner
    ) -> None:
        self.request, self.profiler, self.context, self.runner = request, profiler, context, runner
        self.name, self.config = profiler.target.name, request.config.compression
        self.estimators = [
            LatencyEstimator(profiler.lowering, profiler.cost_model, self._find_depthwise_gates(parent_index))
            for parent_index in range(len(context.parents))
        ]
        original, scorer = context.evaluator.original, context.evaluator.scorer
        self.baseline = CompressedNetwork(original, 0, scorer.score_outputs(scorer.original_outputs, original))
        self.original_ms = self.predict_ms(self.baseline)
        self._search = ArchitectureSearch(self.name, context, self.estimators, runner, request.options.should_train)

    @cached_property
    def unpruned_file(self) -> bytes:
        return self.estimators[0].build_timing_model(self.baseline.network.graph)

    def predict_ms(self, compressed: CompressedNetwork) -> float:
        return self.estimators[compressed.parent_index].predict_ms(compressed.network.graph)

    def estimate_trained_loss(self, compressed: CompressedNetwork) -> float:
        resolution = compressed.network.preprocess.size
        return self._search.estimate_loss(compressed.parent_index, resolution, compressed.metrics)

    def compress_to_latency(
        self, label: str, budget_ms: float, deadline: Deadline, training_fraction: float = 1
    ) -> CompressionResult:
        """Run all stages for a predicted latency of `budget_ms`, with `training_fraction` of the fine-tuning steps.

        The request's own budget, if it has one, is also checked on the device.
        """
        config, options, result = self.config, self.request.options, CompressionResult(self.baseline)
        if budget_ms < self.original_ms:
            target_ms, finalists = budget_ms * config.budget.margin, [result]
            if options.stages != "prune":
                finalists = self.search_finalists(
                    label,
                    target_ms * (config.search_slack if options.stages == "fit" else 1),
                    max(config.fast_finalist_count if options.fast else config.finalist_count, len(self.estimators)),
                    deadline.allocate_fraction(config.search_time_fraction),
                )
            winner, *runners_up = (finalist.compressed for finalist in finalists)
            result = merge_results(winner, finalists)
            if options.stages != "search":
                pruning_deadline = deadline.allocate_fraction(config.pruning_time_fraction)
                result = self.prune_channels(label, result, target_ms, pruning_deadline)
            # A runner-up that needs no pruning may be better than the pruned winner.
            eligible = (runner_up for runner_up in runners_up if self.predict_ms(runner_up) <= target_ms)
            best = min((result.compressed, *eligible), key=self.estimate_trained_loss)
            if best is not result.compressed:
                losses = [self.estimate_trained_loss(compressed) for compressed in (best, result.compressed)]
                self._log_decision("a runner-up of the search", "predicted selection loss", *losses)
            result = replace(result, compressed=best)
        if self.request.constraints.has_latency_budget:
            safety_factor = config.budget.margin**-0.5
            result, _ = self.enforce_latency_budget(f"{label} shapes", result, self.time_network, safety_factor)
        if not result.compressed.history:
            return result
        return self._recover_accuracy(f"{self.name} {label}", result, training_fraction, deadline)

    def search_finalists(
        self, label: str, budget_ms: float, max_count: int, deadline: Deadline
    ) -> list[CompressionResult]:
        """Up to `max_count` architectures for a predicted latency of `budget_ms`, the most promising first."""
        finalists = []
        for match in self._search.find_candidates(label, budget_ms, max_count, deadline):
            candidate, changes = match.candidate, tuple(self._search.list_changes(match.spec))
            compressed = CompressedNetwork(
                candidate.network, match.spec.parent_index, candidate.metrics, candidate.reconstruction, changes=changes
            )
            finalists.append(self._record_stage("search", CompressionResult(compressed, (), deadline.is_expired)))
        return finalists

    def time_network(self, compressed: CompressedNetwork, *files: bytes) -> LatencyComparison:
        """Time `compressed` against the baseline. `files` are its file, by default a timing model, and any others."""
        estimator, graph = self.estimators[compressed.parent_index], compressed.network.graph
        content, *other_files = files or [estimator.build_timing_model(graph)]
        lowered = estimator.lower_graph(graph), self.estimators[0].lower_graph(self.baseline.network.graph)
        measured = self.profiler.measure_files([content, self.unpruned_file, *other_files])
        latency, unpruned, *others = measured or map(self.profiler.cost_model.estimate_latency, lowered)
        return LatencyComparison(latency, unpruned, tuple(others))

    def enforce_latency_budget(
        self,
        label: str,
        result: CompressionResult,
        measure: Callable[[CompressedNetwork], LatencyComparison],
        safety_factor: float = 1.0,
    ) -> tuple[CompressionResult, LatencyComparison]:
        """Prune `result` further while its latency by `measure`, times `safety_factor`, is over the budget."""

        def iterate_attempts(
            result: CompressionResult,
        ) -> Iterator[tuple[tuple[CompressionResult, LatencyComparison], bool]]:
            for attempt in count():
                step_name = f"{self.name} {label} {attempt} time"
                timing = self.runner.cache.get_or_compute(step_name, partial(measure, result.compressed))
                budget_ratio = timing.compute_budget_ratio(self.request.constraints) * safety_factor
                yield (result, timing), budget_ratio <= 1
                latency = timing.latency
                logger.info(f"{self.name}: {latency.ms:.3g} ms ({latency.source}) is too slow, so pruning further")
                target_ms = self.predict_ms(result.compressed) / budget_ratio * self.config.budget.margin**0.5
                if (pruned := self.prune_channels(f"{label} {attempt}", result, target_ms, Deadline())) is result:
                    return
                result = pruned

        return retry_until_within_budget(iterate_attempts(result), self.config.budget)

    def finalize_network(
        self, label: str, result: CompressionResult, measure: Callable[[CompressedNetwork], LatencyComparison]
    ) -> tuple[CompressionResult, LatencyComparison]:
        """`enforce_latency_budget` for the network to write, whose new head is refitted on all training images."""
        result, timing = self.enforce_latency_budget(label, result, lambda other: measure(self._refit_head(other)))
        return replace(result, compressed=self._refit_head(result.compressed)), timing

    def _refit_head(self, compressed: CompressedNetwork) -> CompressedNetwork:
        """Repeat the kind of fit that selection chose. `metrics` stay those of the head that it was chosen with."""
        network, context = compressed.network, self.context
        if not compressed.history:
            return replace(compressed, network=context.reference)
        if compressed.epochs or not self.request.needs_new_heads[0]:
            return compressed
        name, split = f"final head {network.fingerprint}", context.evaluator.training_split.merge_selection_split()
        if is_linear_head(network.graph) and not compressed.untrained_metrics and context.parents[0].is_teacher:
            network = self.runner.run_step(name, regress_classifier, context.evaluator, network, context.reference)
        else:
            network = self.runner.run_step(name, fit_split_head, split, network)
        return replace(compressed, network=network)

    def prune_channels(
        self, label: str, result: CompressionResult, target_ms: float, deadline: Deadline
    ) -> CompressionResult:
        """Run NetAdapt down to a predicted latency of `target_ms`. Returns `result` itself if it has no proposal."""
        name, evaluator, graph = f"{self.name} {label}", self.context.evaluator, result.compressed.network.graph
        estimator = self.estimators[result.compressed.parent_index]
        if not NetAdapt(graph, estimator).generate_proposals(get_widths(graph), target_ms):
            return result
        if step_count := self.request.options.short_finetune:
            result = self._prune_with_short_fine_tuning(name, result, target_ms, step_count, deadline)
            if self.predict_ms(result.compressed) <= target_ms:
                return self._record_stage("netadapt", result)
        compressed, network = result.compressed, result.compressed.network
        parent = self.context.parents[compressed.parent_index]
        reference, scores = parent.network.set_resolution(network.preprocess.size), parent.sensitivity
        # By fingerprint: the step cache and Ray return copies.
        if is_trained := compressed.reconstruction is None and network.fingerprint != parent.network.fingerprint:
            reference, scores = network, self.runner.run_step(f"{name} scores", score_sensitivity, evaluator, network)
        fast = self.request.training_split.fast or deadline.is_expired
        arguments = reference, scores, compressed.reconstruction, estimator, target_ms, fast
        pruned = self.runner.run_step(f"{name} pruned", prune_to_latency, evaluator, *arguments)
        compressed = replace(
            compressed,
            network=pruned.candidate.network,
            metrics=pruned.candidate.metrics,
            reconstruction=None if is_trained else pruned.candidate.reconstruction,
            steps=(*compressed.steps, *pruned.steps),
        )
        return self._record_stage("netadapt", replace(result, compressed=compressed))

    def fine_tune_selected(
        self, selected: CompressedNetwork, fallback: CompressedNetwork, deadline: Deadline
    ) -> CompressionResult:
        """Fine-tune `selected` in full, also on the selection split. If that raises its loss, return `fallback`."""
        name, evaluator = f"{self.name} chosen", self.context.evaluator
        evaluator = replace(evaluator, training_split=evaluator.training_split.merge_selection_split())
        network, epochs, is_truncated = self._fine_tune(name, selected, evaluator, 1, deadline)
        # It has now trained on these images, so a higher loss on them means that training failed.
        loss = self._evaluate_network(name, network, selected.parent_index).loss
        if loss > self.config.max_loss_ratio * selected.metrics.loss:
            self._log_decision(
                "the weights before the final fine-tuning", "selection loss", selected.metrics.loss, loss
            )
            return CompressionResult(fallback, (), is_truncated)
        metrics = replace(selected.metrics, observed_drops=())  # They describe the earlier weights.
        trained = replace(selected, network=network, metrics=metrics, epochs=round(selected.epochs + epochs, 1))
        return CompressionResult(trained, (), is_truncated)

    def _find_depthwise_gates(self, parent_index: int) -> frozenset[str]:
        network, lowering = self.context.parents[parent_index].network, self.profiler.lowering
        if lowering.precision != "int8" or all(node.op not in SWISH_ACTIVATIONS for node in network.graph.nodes):
            return frozenset()
        name, will_distill = f"gates {parent_index} {encode_literal(lowering)}", not self.request.options.fast
        return self.runner.run_step(name, _select_gates, self.context.evaluator, network, lowering, will_distill)

    def _record_stage(self, stage: Stage, result: CompressionResult) -> CompressionResult:
        compressed, ms = result.compressed, self.predict_ms(result.compressed)
        network, metrics, resolution = compressed.network, compressed.metrics, compressed.network.preprocess.size
        costs = network.graph.macs, network.graph.params, ms
        record = CandidateRecord(
            stage, network.name, resolution, *costs, metrics.score, metrics.score_interval, False, False
        )
        predicted_loss = None if stage == "fine-tuning" else self.estimate_trained_loss(compressed)
        record = replace(record, loss=metrics.loss, predicted_loss=predicted_loss, drop=metrics.drop)
        logger.info(
            f"{self.name}: {stage} gives {ms:.3g} ms ({self.profiler.cost_model.source}; "
            f"{self.original_ms / ms:.2f}x) at resolution {resolution}, with a loss of {metrics.loss:.3f} and an "
            f"accuracy drop of {metrics.drop:.1f} ± {metrics.drop_error:.1f} points on the selection split"
        )
        compressed = replace(compressed, history=(*compressed.history, record))
        return replace(result, compressed=compressed, candidates=(*result.candidates, record))

    def _log_decision(self, choice: str, criterion: str, value: float, rejected_value: float) -> None:
        logger.info(f"{self.name}: keeping {choice}, for a lower {criterion}: {value:.3f} against {rejected_value:.3f}")

    def _prune_with_short_fine_tuning(
        self, name: str, result: CompressionResult, target_ms: float, step_count: int, deadline: Deadline
    ) -> CompressionResult:
        """The NetAdapt paper's procedure. If `deadline` expires, the caller finishes by reconstruction."""
        compressed, evaluator, workers = result.compressed, self.context.evaluator, self.runner.workers
        netadapt = NetAdapt(compressed.network.graph, self.estimators[compressed.parent_index])
        config = replace(self._create_training_config(compressed, evaluator), steps=step_count)

        def apply_best_proposal(current: CompressedNetwork, proposals: dict[WidthChange, float]) -> CompressedNetwork:
            def evaluate_change(change: WidthChange) -> tuple[Network, SelectionMetrics]:
                return workers.run_function(evaluate_proposal, evaluator, current.network, change, config)

            results = dict(zip(proposals, workers.map_items(evaluate_change, proposals), strict=True))
            best = min(
                proposals, key=lambda change: (results[change][1].drop - current.metrics.drop) / proposals[change]
            )
            network, metrics = results[best]
            step = replace(netadapt.create_step(get_widths(current.network.graph), best), divergence=metrics.divergence)
            logger.info(f"{self.name}: pruned {best.layer} to {best.after} channels, for {step.predicted_ms:.3g} ms")
            return replace(current, network=network, metrics=metrics, reconstruction=None, steps=(*current.steps, step))

        while (
            proposals := netadapt.generate_proposals(get_widths(compressed.network.graph), target_ms)
        ) and not deadline.is_expired:
            compressed = self.runner.cache.get_or_compute(
                f"{name} step {len(compressed.steps)}", partial(apply_best_proposal, compressed, proposals)
            )
        return replace(result, compressed=compressed, is_truncated=result.is_truncated or bool(proposals))

    def _recover_accuracy(
        self, name: str, result: CompressionResult, training_fraction: float, deadline: Deadline
    ) -> CompressionResult:
        """Fine-tune with a teacher, and keep the weights with the lower selection loss."""
        untrained, evaluator = result.compressed, self.context.evaluator
        if untrained.reconstruction and self.context.parents[untrained.parent_index].is_teacher:
            untrained = replace(untrained, teacher_features=untrained.reconstruction.parent_feature_indices)
        network, epochs, is_truncated = untrained.network, 0.0, False
        if self.request.options.should_train:
            network, epochs, is_truncated = self._fine_tune(name, untrained, evaluator, training_fraction, deadline)
        result = replace(result, compressed=untrained, is_truncated=result.is_truncated or is_truncated)
        if not epochs:
            # Any other head was reconstructed with the other layers.
            if not (self.request.needs_new_heads[0] and is_linear_head(network.graph)):
                return result
            network = self.runner.run_step(f"{name} head", fit_split_head, evaluator.training_split, network)
        trained = replace(
            untrained,
            network=network,
            metrics=self._evaluate_network(name, network, untrained.parent_index),
            reconstruction=None,
            epochs=epochs,
            untrained_metrics=untrained.metrics,
        )
        result = replace(result, compressed=trained)
        if epochs:
            result = self._record_stage("fine-tuning", result)
        kept, rejected = sorted((result.compressed, untrained), key=lambda compressed: compressed.metrics.loss)
        choice = (
            f"the weights {'before' if kept is untrained else 'after'} {'fine-tuning' if epochs else 'the head fit'}"
        )
        self._log_decision(choice, "selection loss", kept.metrics.loss, rejected.metrics.loss)
        return replace(result, compressed=kept)

    def _fine_tune(
        self,
        name: str,
        compressed: CompressedNetwork,
        evaluator: CandidateEvaluator,
        training_fraction: float,
        deadline: Deadline,
    ) -> tuple[Network, float, bool]:
        """The trained network, its epochs, and whether `deadline` shortened the schedule."""
        config = self._create_training_config(compressed, evaluator)
        step_count = math.ceil(config.steps * training_fraction)
        config = replace(config, steps=step_count, teacher_features=compressed.teacher_features)
        state = resumable.train_resumably(
            self.runner,
            f"{name}: fine-tuning",
            evaluator,
            compressed.network,
            config,
            deadline.allocate_fraction(self.config.fine_tuning_time_fraction),
            description=f"{self.name}: fine-tuning",
        )
        epochs = schedules.count_epochs(config, evaluator.training_split, state.steps_done)
        return state.network, epochs, state.steps_done < step_count

    def _create_training_config(self, compressed: CompressedNetwork, evaluator: CandidateEvaluator) -> TrainingConfig:
        options, network, split = self.request.options, compressed.network, evaluator.training_split
        metrics = compressed.untrained_metrics or compressed.metrics
        config = schedules.create_recovery_config(
            network, metrics.divergence, split, True, options.seed, options.epochs
        )
        return replace(config, teacher_resolution=self.context.select_teacher_resolution(network, metrics))

    def _evaluate_network(self, name: str, network: Network, parent_index: int) -> SelectionMetrics:
        estimator = self.estimators[parent_index]
        return self.runner.run_step(f"{name} mark", evaluate_as_exported, self.context.evaluator, network, estimator)


def _select_gates(
    evaluator: CandidateEvaluator, network: Network, lowering: Lowering, will_distill: bool
) -> frozenset[str]:
    split = evaluator.training_split
    calibration = CalibrationConfig(split.get_images(network), "photos", fast=True)
    return Quantizer(network.graph, lowering, calibration, split.task).select_depthwise_gates(will_distill)
