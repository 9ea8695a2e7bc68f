"""The `fit`, `search` and `prune` pipelines."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path

from mobilefit.deploy import artifacts
from mobilefit.deploy.artifacts import Artifact, Run, RunConfig, TimedModel, ValidationSet
from mobilefit.deploy.budget import find_budget_error
from mobilefit.deploy.compression import CompressedNetwork, CompressionResult, TargetCompressor
from mobilefit.deploy.conversion import convert_float
from mobilefit.deploy.failure_advice import FailureContext, format_hints
from mobilefit.deploy.fit_request import FitRequest
from mobilefit.deploy.search_context import build_search_context
from mobilefit.deploy.selection import iterate_attempts, select_network, summarize_search
from mobilefit.errors import MobilefitError, format_option
from mobilefit.execution.deadline import Deadline
from mobilefit.execution.step_runner import StepRunner
from mobilefit.execution.workers import open_workers
from mobilefit.export import bundle
from mobilefit.export.accuracy import Accuracy, SelectionDrops
from mobilefit.export.lowering import Format, Lowering
from mobilefit.export.serialized_model import AccuracyError, SerializedModel
from mobilefit.networks.checkpoint import serialize_checkpoint
from mobilefit.networks.edits import apply_edits, find_edits
from mobilefit.networks.network import Network
from mobilefit.profilers.latency import LatencySource
from mobilefit.profilers.latency_estimator import LatencyEstimator
from mobilefit.profilers.latency_sources import SOURCE_DESCRIPTIONS
from mobilefit.profilers.target_profiler import TargetProfiler
from mobilefit.progress import logger
from mobilefit.pruning.history import PruningStep, SearchSummary, WidthChange
from mobilefit.pruning.netadapt import NetAdapt
from mobilefit.pruning.reconstruction import get_widths
from mobilefit.quantization.calibration import CalibrationConfig
from mobilefit.reports.block_costs import compute_peak_activation_bytes
from mobilefit.reports.schema import FitResult, TargetResult
from mobilefit.search.architecture.resolutions import list_resolutions
from mobilefit.search.options import Constraints, ImpossibleBudget
from mobilefit.tasks.splits import create_image_store


@dataclass(frozen=True)
class PrunedTarget:
    target: str
    checkpoint: Path
    macs: int
    params: int
    latency_ms: float
    latency_source: LatencySource
    speedup: float
    accuracy: Accuracy
    """Of the float network."""
    widths: tuple[WidthChange, ...]
    resolution: int
    steps: tuple[PruningStep, ...]
    search: SearchSummary
    latency_notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class PruneResult:
    targets: tuple[PrunedTarget, ...]


def fit_targets(request: FitRequest, config: RunConfig, command: str) -> FitResult:
    """Write a model for each target of `config`, and a report that quotes `command`. Raises FitFailed if one fails."""

    @cache
    def convert_original(network: Network, format: Format) -> SerializedModel:
        return convert_float(network, Lowering(format, "float32"))

    def finalize_targets(
        run: Run, selections: list[tuple[TargetCompressor, CompressionResult]], deadline: Deadline
    ) -> Iterator[TargetResult]:
        for index, (compressor, result) in enumerate(selections):
            remaining_count = len(selections) - index
            distillation_deadline = deadline.reserve_seconds(
                request.config.finalization_s * remaining_count
            ).allocate_fraction(1 / remaining_count)
            float_model = convert_original(compressor.context.reference, compressor.profiler.lowering.format)
            for attempt in iterate_attempts(compressor, result):
                target_result = _write_model(
                    run, compressor, *_build_artifact(compressor, attempt, float_model, deadline, distillation_deadline)
                )
                if not target_result.accuracy.fails_beyond_float_model:
                    break
            yield target_result

    with _compress_targets(request, config) as (run, selections, deadline):
        original = request.networks[0]
        return artifacts.finalize_run(
            run,
            original.name,
            original.resolution,
            request.dataset,
            finalize_targets(run, selections, deadline),
            new_head=request.needs_new_heads[0],
            command=command,
            seed=request.options.seed,
        )


def write_target_checkpoints(request: FitRequest, config: RunConfig) -> PruneResult:
    """Write a float checkpoint for each target of `config`, and then raise the errors of those that failed."""
    with _compress_targets(request, config) as (run, selections, _):
        results = [_write_first_valid_checkpoint(run, compressor, result) for compressor, result in selections]
    if errors := [result for result in results if isinstance(result, MobilefitError)]:
        raise type(errors[0])("\n".join(map(str, errors)))
    return PruneResult(tuple(result for result in results if isinstance(result, PrunedTarget)))


@contextmanager
def _compress_targets(
    request: FitRequest, config: RunConfig
) -> Iterator[tuple[Run, list[tuple[TargetCompressor, CompressionResult]], Deadline]]:
    """Select each target's network, and keep the run open. All checks of `request` precede the expensive steps."""
    deadline = Deadline.from_time_limit(config.start_time, request.options.time_limit_minutes)
    with (
        artifacts.open_run(config, request.input_hashes, request.options.time_limit_minutes) as run,
        open_workers(config.ray_address) as workers,
    ):
        profilers, graphs = [], [network.graph for network in request.networks]
        for target, file_type in config.targets.items():
            logger.info(f"{target.name}: preparing its latency model")
            profilers.append(TargetProfiler.from_target(target, *file_type, graphs))
            _check_budget(request, profilers[-1])
        context = build_search_context(request, StepRunner(run.cache, workers), deadline)
        max_reserved_s = request.config.max_finalization_time_fraction * deadline.remaining_s
        search_deadline = deadline.reserve_seconds(min(request.config.finalization_s * len(profilers), max_reserved_s))

        def compress_target(index: int) -> tuple[TargetCompressor, CompressionResult]:
            runner = StepRunner(run.cache.create_scope(profilers[index].target.processor_key), workers)
            compressor = TargetCompressor(request, profilers[index], context, runner)
            time_fraction = 1 if workers.is_parallel else 1 / (len(profilers) - index)
            return compressor, select_network(compressor, search_deadline.allocate_fraction(time_fraction))

        # Files are timed only after all workers finish, because a worker may run on a target's machine.
        yield run, workers.map_items(compress_target, range(len(profilers))), deadline


def _check_budget(request: FitRequest, profiler: TargetProfiler) -> None:
    """Raise ImpossibleBudget if no edit or pruning meets the budget. It needs only shapes, so it precedes training."""
    estimator, options = LatencyEstimator(profiler.lowering, profiler.cost_model), request.options
    original_ms = estimator.predict_ms(request.networks[0].graph)
    if (budget_ms := request.constraints.get_budget_ms(original_ms)) is None:
        return
    graphs = [network.set_resolution(list_resolutions(network, options)[-1]).graph for network in request.networks]
    if options.stages != "prune":
        graphs = [apply_edits(graph, find_edits(graph)) for graph in graphs]
    if budget_ms < (min_ms := min(NetAdapt(graph, estimator).min_latency_ms for graph in graphs)):
        raise ImpossibleBudget(
            f"{budget_ms:.3g} ms is out of reach on {profiler.target.name}: the latency with every layer at its "
            f"minimum is {min_ms:.3g} ms ({original_ms / min_ms:.1f}x), "
            f"{SOURCE_DESCRIPTIONS[profiler.cost_model.source]}.\n" + _format_budget_hint(request.constraints)
        )


def _build_artifact(
    compressor: TargetCompressor,
    result: CompressionResult,
    float_model: SerializedModel,
    deadline: Deadline,
    distillation_deadline: Deadline,
) -> tuple[CompressionResult, Artifact]:
    """Convert and time `result`, and prune it while its file is over the budget. `float_model` is the original."""
    request, profiler, original = compressor.request, compressor.profiler, compressor.context.reference

    def convert_network(compressed: CompressedNetwork) -> SerializedModel:
        network, gates = compressed.network, compressor.estimators[compressed.parent_index].depthwise_gates
        fast = request.options.fast or deadline.remaining_s < request.config.full_quantization_s
        # It allows no float blocks, which would invalidate the predicted latency.
        calibration = CalibrationConfig(
            request.training_split.get_images(network),
            "photos",
            fast,
            max_drop=request.constraints.drop_limit,
            deadline=distillation_deadline,
            step_cache=compressor.runner.cache,
        )
        return compressor.runner.cache.get_or_compute(
            f"{compressor.name} file {network.fingerprint}",
            lambda: artifacts.convert_for_target(network, profiler.target, profiler.lowering, calibration, gates),
        )

    float_files = () if profiler.target.npu else (float_model.content,)
    result, timing = compressor.finalize_network(
        result.format_label("file"),
        result,
        lambda compressed: compressor.time_network(compressed, convert_network(compressed).content, *float_files),
    )
    unpruned_graph = compressor.estimators[0].lower_graph(original.graph)
    return result, Artifact(
        profiler.target,
        profiler.cost_model,
        replace(result.compressed.network, provenance=request.dataset.provenance),
        convert_network(result.compressed),
        timing.latency,
        original=TimedModel(original, float_model.lowered, float_model.content, next(iter(timing.others), None)),
        unpruned=TimedModel(original, unpruned_graph, compressor.unpruned_file, timing.unpruned),
    )


def _write_model(run: Run, compressor: TargetCompressor, result: CompressionResult, artifact: Artifact) -> TargetResult:
    target_result = artifacts.finalize_target(
        run,
        artifact,
        compressor.request.constraints,
        _create_validation_set(compressor, result.compressed),
        compressor.request.training_split.get_images(artifact.network).load([0]),
        budget_hint=_format_budget_hint(compressor.request.constraints),
        failure_context=_create_failure_context(compressor, result.compressed),
    )
    widths, summary = _list_width_changes(compressor, result.compressed), summarize_search(compressor, result)
    return replace(target_result, widths=widths, steps=result.compressed.steps, search=summary)


def _write_first_valid_checkpoint(
    run: Run, compressor: TargetCompressor, result: CompressionResult
) -> PrunedTarget | MobilefitError:
    for attempt in iterate_attempts(compressor, result):
        if not isinstance(outcome := _write_checkpoint(run, compressor, attempt), AccuracyError):
            break
    return outcome


def _write_checkpoint(
    run: Run, compressor: TargetCompressor, result: CompressionResult
) -> PrunedTarget | MobilefitError:
    constraints, name, profiler = compressor.request.constraints, compressor.name, compressor.profiler
    result, timing = compressor.finalize_network(result.format_label("checkpoint"), result, compressor.time_network)
    budget_ms = constraints.get_budget_ms(timing.unpruned.ms)
    network = replace(result.compressed.network, provenance=compressor.request.dataset.provenance)
    if budget_error := find_budget_error(timing.latency, budget_ms, _format_budget_hint(constraints)):
        return MobilefitError(f"{name}: {budget_error}")
    converted = convert_float(network, Lowering("tflite", "float32"))
    validation_set = _create_validation_set(compressor, result.compressed)
    accuracy, _ = validation_set.evaluate_file(converted, network, constraints.drop_limit)
    if accuracy.verdict == "fail":
        context = _create_failure_context(compressor, result.compressed)
        return AccuracyError(f"{name}: {validation_set.explain_failure(converted, network, accuracy, context)}")
    summary = summarize_search(compressor, result)
    entry: dict[str, object] = {
        "target": name,
        "accuracy": asdict(accuracy),
        "latency": asdict(timing.latency),
        "search": asdict(summary),
        "latency_notes": list(profiler.cost_model.notes),
        "peak_activation_bytes": compute_peak_activation_bytes(converted.lowered, "float32"),
    }
    run.write_bundle(profiler.target, network, {bundle.CHECKPOINT_FILE: (serialize_checkpoint(network), entry)})
    return PrunedTarget(
        target=name,
        checkpoint=run.config.output_directory / name / bundle.CHECKPOINT_FILE,
        macs=network.graph.macs,
        params=network.graph.params,
        latency_ms=timing.latency.ms,
        latency_source=timing.latency.source,
        speedup=timing.unpruned.ms / timing.latency.ms,
        accuracy=accuracy,
        widths=_list_width_changes(compressor, result.compressed),
        resolution=network.preprocess.size,
        steps=result.compressed.steps,
        search=summary,
        latency_notes=profiler.cost_model.notes,
    )


def _create_validation_set(compressor: TargetCompressor, compressed: CompressedNetwork) -> ValidationSet:
    request, context, selection = compressor.request, compressor.context, None
    samples, drops = request.dataset.val, compressed.metrics.observed_drops
    # A head that the model came with may have been trained on the selection images, which would inflate their drop.
    if compressed.history and drops and request.needs_new_heads[0]:
        selection = SelectionDrops(drops, len(request.training_split.selection_indices))
    batches, reference = create_image_store(samples, compressed.network).get_batches(32), compressor.context.reference
    return ValidationSet(samples, batches, context.val_predictions, context.val_ground_truth, reference, selection)


def _create_failure_context(compressor: TargetCompressor, compressed: CompressedNetwork) -> FailureContext:
    options, hint = compressor.request.options, None
    if compressed.history:
        hint = _format_latency_hint(compressor.request.constraints)
        if not options.should_train:
            hint += f", fine-tuning with {format_option('epochs', 10)}"
    return FailureContext(compressor.profiler.target, options.fast, hint)


def _list_width_changes(compressor: TargetCompressor, compressed: CompressedNetwork) -> tuple[WidthChange, ...]:
    parent_shapes = compressor.context.parents[compressed.parent_index].network.graph.shapes
    widths = get_widths(compressed.network.graph)
    return tuple(WidthChange(layer, parent_shapes[layer][0], width) for layer, width in widths.items())


def _format_latency_hint(constraints: Constraints) -> str:
    return f"a higher {format_option('budget')}" if constraints.budget_ms else f"a lower {format_option('speedup')}"


def _format_budget_hint(constraints: Constraints) -> str:
    # A speedup is relative to the model at its given resolution, so a smaller model does not help to reach it.
    smaller_models = [f"a lower {format_option('resolution')}", "a smaller model"] if constraints.budget_ms else []
    return format_hints([_format_latency_hint(constraints), *smaller_models])
