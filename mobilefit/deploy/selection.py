"""Selects the latency to compress to: the user's budget, or the lowest whose accuracy drop is within the limit."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress

from mobilefit.deploy.compression import CompressedNetwork, CompressionResult, TargetCompressor, merge_results
from mobilefit.deploy.drop_curve import DropCurve, DropObservation, check_drop_limit, propose_speedup
from mobilefit.execution.deadline import Deadline
from mobilefit.progress import logger
from mobilefit.pruning.history import CandidateRecord, SearchSummary


def select_network(compressor: TargetCompressor, deadline: Deadline) -> CompressionResult:
    """The network for the constraints of `compressor`'s request, with every candidate evaluated before `deadline`."""
    options, config = compressor.request.options, compressor.request.config.selection
    budget_ms = compressor.request.constraints.get_budget_ms(compressor.original_ms)
    if budget_ms is None:
        return _select_fastest_within_limit(compressor, deadline)
    results = [compressor.compress_to_latency("at the budget", budget_ms, deadline)]
    if results[0].compressed.history and options.stages != "prune" and not options.fast:
        # For the report, which shows the accuracy at neighboring latencies.
        for index, neighbor_ms in enumerate((budget_ms * config.speedup_step, budget_ms / config.speedup_step)):
            if neighbor_ms < compressor.original_ms and deadline.remaining_s > config.min_neighbor_search_s:
                results += compressor.search_finalists(f"near {index}", neighbor_ms, 1, deadline)
    return merge_results(results[0].compressed, results)


def iterate_attempts(compressor: TargetCompressor, result: CompressionResult) -> Iterator[CompressionResult]:
    """`result`, then one for each of its fallbacks. The caller stops at the first that does not fail validation."""
    yield result
    for rejected_count, fallback in enumerate(result.fallbacks, 1):
        speedup = compressor.original_ms / compressor.predict_ms(fallback)
        logger.info(f"{compressor.name}: that network failed validation, so trying a slower one ({speedup:.2f}x)")
        yield replace(result, compressed=fallback, rejected_count=rejected_count)


def _select_fastest_within_limit(compressor: TargetCompressor, deadline: Deadline) -> CompressionResult:
    request = compressor.request
    sweep_deadline = deadline.allocate_fraction(request.config.selection.sweep_time_fraction)
    sweep = _sweep_speedups(compressor, sweep_deadline) if request.options.stages != "prune" else []
    trials = _run_trials(compressor, sweep, deadline)
    # One drop curve covers only networks with the same amount of training.
    groups = [sweep, trials] if request.options.should_train else [sweep + trials]

    def list_passing(*, assume_trained: bool) -> list[CompressedNetwork]:
        passing = list[CompressedNetwork]()
        for group in groups:
            passes = check_drop_limit(_get_drops(compressor, group, assume_trained), request.constraints.drop_limit)
            passing += (result.compressed for result in compress(group, passes))
        return [*sorted(passing, key=compressor.predict_ms), compressor.baseline]

    final, passing = CompressionResult(list_passing(assume_trained=True)[0]), list_passing(assume_trained=False)
    if final.compressed.epochs:
        final = compressor.fine_tune_selected(final.compressed, passing[0], deadline)
    fallbacks = _list_fallbacks(compressor, final.compressed, passing[:-1])
    return replace(merge_results(final.compressed, [*sweep, *trials, final]), fallbacks=fallbacks)


def _list_fallbacks(
    compressor: TargetCompressor, selected: CompressedNetwork, passing: Sequence[CompressedNetwork]
) -> tuple[CompressedNetwork, ...]:
    """Ever slower networks of `passing`, then the baseline. `selected` is near the limit, so it may fail validation."""
    if selected is compressor.baseline:
        return ()
    config, chain = compressor.request.config.selection, [selected]
    for compressed in passing:
        if compressor.predict_ms(compressed) >= config.min_fallback_slowdown * compressor.predict_ms(chain[-1]):
            chain.append(compressed)
    return *chain[1 : 1 + config.max_fallbacks], compressor.baseline


def _sweep_speedups(compressor: TargetCompressor, deadline: Deadline) -> list[CompressionResult]:
    """Search without training at speedups of `speedup_step`**n, until the drop is unrecoverable or time is up."""
    config, sweep = compressor.request.config.selection, list[CompressionResult]()
    for level in range(1, config.max_speedup_levels + 1):
        budget_ms = compressor.original_ms / config.speedup_step**level
        sweep += compressor.search_finalists(f"rung {level}", budget_ms, 1, Deadline())
        drops = _get_drops(compressor, sweep)
        is_unrecoverable = DropCurve(drops).estimate_upper_bound(drops[-1]) > _get_untrained_drop_limit(compressor)
        if is_unrecoverable or deadline.is_expired or drops[-1].speedup < config.speedup_step ** (level - 0.5):
            break
    return sweep


def _run_trials(
    compressor: TargetCompressor, sweep: Sequence[CompressionResult], deadline: Deadline
) -> list[CompressionResult]:
    """Run all stages several times, each at the speedup that the earlier results predict to meet the limit."""
    request, config = compressor.request, compressor.request.config.selection
    should_train, drop_limit = request.options.should_train, request.constraints.drop_limit
    min_gain = config.min_speedup_gain if should_train else config.min_untrained_speedup_gain
    trials, duration_s = list[CompressionResult](), 0.0
    for number in range(1, 1 + (config.max_trials if should_train else config.max_untrained_trials)):
        if should_train and not trials:
            drops, limit = _get_drops(compressor, sweep), _get_untrained_drop_limit(compressor)
        else:
            drops, limit = _get_drops(compressor, trials if should_train else [*sweep, *trials]), drop_limit
        best_speedup, speedup = propose_speedup(drops, limit)
        if trials and speedup < best_speedup * min_gain:
            break
        if trials and deadline.remaining_s < duration_s * (1 + should_train / config.trial_training_fraction):
            return [*trials[:-1], replace(trials[-1], is_truncated=True)]
        start_time, trial_deadline = time.monotonic(), deadline.allocate_fraction(config.trial_time_fraction)
        budget_ms = compressor.original_ms / speedup
        trials.append(
            compressor.compress_to_latency(f"trial {number}", budget_ms, trial_deadline, config.trial_training_fraction)
        )
        duration_s = time.monotonic() - start_time
    return trials


def _get_drops(
    compressor: TargetCompressor, results: Sequence[CompressionResult], assume_trained: bool = True
) -> list[DropObservation]:
    """With `assume_trained`, the drops that are predicted after the final fine-tuning."""
    drops = []
    for result in results:
        speedup, metrics = compressor.original_ms / compressor.predict_ms(result.compressed), result.compressed.metrics
        fraction = _estimate_residual_fraction(compressor, result.compressed) if assume_trained else 1
        drops.append(DropObservation(speedup, fraction * metrics.drop, fraction * metrics.drop_error))
    return drops


def _estimate_residual_fraction(compressor: TargetCompressor, trial: CompressedNetwork) -> float:
    """Assume that the final fine-tuning scales the drop as `trial`'s scaled its excess loss, which has low variance."""
    if not trial.epochs or not trial.untrained_metrics:
        return 1
    baseline_loss = compressor.baseline.metrics.loss
    before, after = trial.untrained_metrics.loss - baseline_loss, trial.metrics.loss - baseline_loss
    return max(after / before, compressor.request.config.selection.min_residual_fraction) if before > 0 else 1


def _get_untrained_drop_limit(compressor: TargetCompressor) -> float:
    request = compressor.request
    residual_fraction = request.config.selection.typical_residual_fraction if request.options.should_train else 1
    return request.constraints.drop_limit / residual_fraction


def summarize_search(compressor: TargetCompressor, result: CompressionResult) -> SearchSummary:
    def is_on_front(record: CandidateRecord) -> bool:
        same_stage = (other for other in result.candidates if other.stage == record.stage)
        return not any(other.predicted_ms < record.predicted_ms and other.score > record.score for other in same_stage)

    split, compressed = compressor.request.training_split, result.compressed
    return SearchSummary(
        changes=compressed.changes,
        tried=tuple(
            replace(record, on_front=is_on_front(record), chosen=record in compressed.history)
            for record in result.candidates
        ),
        score_kind="agreement" if split.ground_truth is None else split.task.metric_key,
        choosing_images=len(split.selection_indices),
        original_score=compressor.baseline.metrics.score,
        epochs=compressed.epochs,
        cut_short=result.is_truncated,
        rejected_count=result.rejected_count,
    )
