"""The stages that `fit` and `fuse` share: open a run, convert, validate and write each target's model, and report."""

import math
import platform
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path

from mobilefit.data.datasets import Dataset, Sample
from mobilefit.data.modalities import Records
from mobilefit.deploy.budget import find_budget_error
from mobilefit.deploy.conversion import (
    build_manifest_entry,
    check_runtime_support,
    convert_float,
    convert_int8,
    list_model_files,
)
from mobilefit.deploy.failure_advice import FailureContext, format_accuracy_failure
from mobilefit.deploy.output_backup import recover_output_directory
from mobilefit.deploy.output_directory import (
    PendingBundle,
    has_bundle,
    write_failure_report,
    write_run_target,
    write_target_files,
)
from mobilefit.encoding import hash_values
from mobilefit.execution.step_cache import StepCache, open_step_cache
from mobilefit.export import bundle
from mobilefit.export.accuracy import Accuracy, SelectionDrops, compare_accuracy
from mobilefit.export.app_integration.sample import serialize_tensors
from mobilefit.export.lowering import Format, Lowering, Precision
from mobilefit.export.predictions import predict_with_file
from mobilefit.export.runtimes import describe_runtime, encode_samples, open_runtime
from mobilefit.export.serialized_model import SerializedModel
from mobilefit.export.shift_check import add_shift_checks
from mobilefit.networks.checkpoint import serialize_checkpoint
from mobilefit.networks.graph import Array, Graph
from mobilefit.networks.network import Network
from mobilefit.profilers.costs import CostModel
from mobilefit.profilers.devices.errors import WrongOutputs
from mobilefit.profilers.latency import Latency
from mobilefit.profilers.latency_sources import get_budget_verdict
from mobilefit.profilers.target_profiler import check_device_outputs, compile_if_npu, find_cost_model
from mobilefit.profilers.targets import Target
from mobilefit.progress import SizedIterable, logger, track_progress
from mobilefit.quantization.calibration import CalibrationConfig
from mobilefit.reports.model_metrics import compute_model_metrics
from mobilefit.reports.privacy import DEFAULT_REPORT_OPTIONS, ReportOptions, remove_images
from mobilefit.reports.schema import DataSummary, FitFailed, FitResult, ModelMetrics, Role, TargetResult
from mobilefit.reports.writer import check_report_directory
from mobilefit.search.options import Constraints
from mobilefit.tasks import get_task

_STEP_CACHE_DIRECTORY = ".unfinished"
_REPORTED_PACKAGES = ("mobilefit", "torch", "ai-edge-litert", "onnxruntime", "numpy")


@dataclass(frozen=True)
class RunConfig:
    targets: dict[Target, tuple[Format, Precision]]
    output_directory: Path
    force: bool
    ray_address: str | None
    start_time: float
    """In `time.monotonic` seconds."""
    report_options: ReportOptions = DEFAULT_REPORT_OPTIONS


@dataclass(frozen=True)
class Run:
    config: RunConfig
    cache: StepCache
    request_hashes: dict[Target, str]
    """Without `force`, a target's files replace only those that were written under the same hash."""
    staged_bundles: dict[str, PendingBundle] = field(default_factory=dict)
    """By target name, the validated files that `finalize_run` writes with the report."""

    def stage_bundle(self, target: Target, network: Network, files: dict[str, tuple[bytes, dict[str, object]]]) -> None:
        self.staged_bundles[target.name] = PendingBundle(network, files, self.request_hashes[target], self.config.force)

    def write_bundle(self, target: Target, network: Network, files: dict[str, tuple[bytes, dict[str, object]]]) -> None:
        """Write `files` at once, for a command without a report."""
        self.stage_bundle(target, network, files)
        write_target_files(self.config.output_directory, target.name, self.staged_bundles.pop(target.name))


@dataclass(frozen=True)
class TimedModel:
    network: Network
    lowered: Graph
    content: bytes
    latency: Latency | None
    """If None, the report predicts it where a cost model exists."""


@dataclass(frozen=True)
class Artifact:
    """One target's converted network and its latency, with the two models that the report compares it to."""

    target: Target
    cost_model: CostModel | None
    network: Network
    converted: SerializedModel
    latency: Latency | None
    original: TimedModel
    """In float32."""
    unpruned: TimedModel
    """In the target's precision."""


@dataclass(frozen=True)
class ValidationSet:
    samples: Sequence[Sample]
    """Those whose images the report may show."""
    batches: SizedIterable[Records]
    reference_predictions: Array
    ground_truth: Array | None
    reference: Network
    """The float network that made `reference_predictions`."""
    selection: SelectionDrops | None = None

    def evaluate_file(self, model: SerializedModel, network: Network, max_drop: float) -> tuple[Accuracy, Array]:
        """The accuracy of `model`, a file of `network`, against a limit of `max_drop` points, and its predictions."""
        predictions = predict_with_file(model.content, track_progress(self.batches, "Validating the file"), network)
        accuracy = compare_accuracy(
            self.reference_predictions,
            predictions,
            self.ground_truth,
            max_drop,
            describe_runtime(open_runtime(model.content)),
            get_task(network),
            labels=network.labels,
            is_float_copy=model.lowering.precision != "int8" and network.fingerprint == self.reference.fingerprint,
            selection=self.selection,
        )
        return add_shift_checks(accuracy, model, network, self.batches), predictions

    def explain_failure(
        self, model: SerializedModel, network: Network, accuracy: Accuracy, context: FailureContext
    ) -> str:
        """The message for `model`, whose `accuracy` failed. Running `network` in float32 separates the two causes."""
        if context.compression_hint and model.lowering.precision != "float32":
            float_model = convert_float(network, Lowering(model.lowering.format, "float32"))
            float_accuracy, _ = replace(self, selection=None).evaluate_file(float_model, network, accuracy.max_drop)
            context = replace(context, float_accuracy=float_accuracy)
        return format_accuracy_failure(model, accuracy, context)


@contextmanager
def open_run(config: RunConfig, input_hashes: dict[str, str], time_limit_minutes: float | None = None) -> Iterator[Run]:
    """Raises MobilefitError for an unsupported file type, or for existing output of other `input_hashes`."""
    recover_output_directory(config.output_directory)
    request_hashes = {
        target: _hash_request(config, target, input_hashes, time_limit_minutes) for target in config.targets
    }
    for target, file_type in config.targets.items():
        check_runtime_support(target, *file_type)
        bundle.check_output_directory(
            config.output_directory / target.name, request_hash=request_hashes[target], force=config.force
        )
    inputs = input_hashes | {"targets": hash_values(*config.targets.items())}
    scopes = {target.name: target.processor_key for target in config.targets}
    with open_step_cache(config.output_directory / _STEP_CACHE_DIRECTORY, inputs, config.force, scopes) as cache:
        yield Run(config, cache, request_hashes)


def _hash_request(
    config: RunConfig, target: Target, input_hashes: dict[str, str], time_limit_minutes: float | None
) -> str:
    """The time limit affects the result, but an unfinished run may be resumed with another one."""
    base_hash = hash_values(input_hashes, *config.targets[target])
    stored_hash = bundle.read_request_hash(config.output_directory / target.name) or ""
    if stored_hash.startswith(base_hash) and (config.output_directory / _STEP_CACHE_DIRECTORY).is_dir():
        return stored_hash
    return base_hash if time_limit_minutes is None else f"{base_hash}-{time_limit_minutes:g}"


def convert_for_target(
    network: Network,
    target: Target,
    lowering: Lowering,
    calibration: CalibrationConfig,
    depthwise_gates: Collection[str] | None = None,
) -> SerializedModel:
    """Convert `network` for `target`'s runtime version. `calibration` and `depthwise_gates` apply only to int8."""
    runtime_version = check_runtime_support(target, lowering.format, lowering.precision)
    logger.info(f"{target.name}: converting to {lowering.precision} {lowering.format}")
    if lowering.precision != "int8":
        return convert_float(network, lowering, runtime_version)
    return convert_int8(network, lowering, calibration, runtime_version, depthwise_gates, target.integer_only)


def finalize_target(
    run: Run,
    artifact: Artifact,
    constraints: Constraints,
    validation_set: ValidationSet,
    example: Records,
    *,
    budget_hint: str,
    failure_context: FailureContext,
) -> TargetResult:
    """Stage `artifact` if it meets `constraints` and the device's outputs for `example` match the host's.

    Otherwise the result has a `failure`, which includes `budget_hint` or the advice for `failure_context`.
    """
    target, network, converted, cost_model = artifact.target, artifact.network, artifact.converted, artifact.cost_model
    accuracy, predictions = validation_set.evaluate_file(converted, network, constraints.drop_limit)
    _, unpruned, fitted = models = _compute_metrics(artifact, accuracy)
    budget_ms = constraints.get_budget_ms(unpruned.latency.ms if unpruned.latency else math.inf)
    failure = budget_error = find_budget_error(fitted.latency, budget_ms, budget_hint)
    if not failure and accuracy.verdict == "fail":
        failure = validation_set.explain_failure(converted, network, accuracy, failure_context)
    notes = latency_notes = cost_model.notes if cost_model else ()
    try:
        inputs = next(encode_samples(open_runtime(converted.content), example, network.input_transform))
        notes = (*notes, check_device_outputs(target, converted, serialize_tensors(*inputs)))
    except WrongOutputs as error:
        failure = str(error)
    if not failure:
        entry = build_manifest_entry(converted, target, accuracy, fitted.latency, latency_notes)
        files = list_model_files(converted, entry, compile_if_npu(converted.content, target))
        run.stage_bundle(target, network, files | {bundle.CHECKPOINT_FILE: (serialize_checkpoint(network), {})})
    return TargetResult(
        target=target.name,
        format=converted.lowering.format,
        precision=converted.lowering.precision,
        file=None if failure else f"{target.name}/{converted.file_name}",
        failure=failure,
        budget_ms=budget_ms,
        budget_verdict=get_budget_verdict(fitted.latency, is_over_budget=bool(budget_error)) if budget_ms else None,
        speedup=unpruned.latency.ms / fitted.latency.ms if unpruned.latency and fitted.latency else None,
        cost_source=cost_model.source if cost_model else None,
        accuracy=accuracy,
        models=models,
        widths=(),
        steps=(),
        quantization=converted.quantization,
        notes=notes,
        by_class=get_task(network).analyze_errors(
            validation_set.samples,
            network.labels,
            validation_set.ground_truth,
            validation_set.reference_predictions,
            predictions,
        ),
    )


def _compute_metrics(artifact: Artifact, accuracy: Accuracy) -> tuple[ModelMetrics, ModelMetrics, ModelMetrics]:
    target, converted, original = artifact.target, artifact.converted, artifact.original

    def compute_row(role: Role, model: TimedModel, cost_model: CostModel | None) -> ModelMetrics:
        return compute_model_metrics(
            role,
            model.network,
            model.lowered,
            "float32" if role == "original" else converted.lowering.precision,
            size_bytes=len(model.content),
            costs=cost_model,
            measured=model.latency,
            accuracy=None if role == "unpruned" else accuracy,
            compiled=None if role == "original" else compile_if_npu(model.content, target),
        )

    fitted = TimedModel(artifact.network, converted.lowered, converted.content, artifact.latency)
    float_cost_model = find_cost_model(original.lowered, target, converted.lowering.format, "float32")
    return (
        compute_row("original", original, float_cost_model),
        compute_row("unpruned", artifact.unpruned, artifact.cost_model),
        compute_row("fitted", fitted, artifact.cost_model),
    )


def finalize_run(
    run: Run,
    model_name: str,
    resolution: int | None,
    dataset: Dataset,
    results: Iterable[TargetResult],
    *,
    new_head: bool,
    command: str,
    seed: int,
) -> FitResult:
    """Write each of `results` as it is produced: its staged files together with the report of the open `run`.

    A failed target keeps its earlier files and their report. Raises FitFailed at the end if any target failed.
    """
    data = DataSummary(
        folder=str(dataset.root),
        classes=len(dataset.classes),
        train_images=len(dataset.train),
        val_images=len(dataset.val),
        skipped_images=len(dataset.skipped),
        split=dataset.split,
        new_head=new_head,
        fingerprint=dataset.fingerprint,
        skipped_boxes=len(dataset.skipped_boxes),
    )
    versions = {"python": platform.python_version()} | {package: version(package) for package in _REPORTED_PACKAGES}
    directory, options = run.config.output_directory, run.config.report_options

    def build_report(targets: Sequence[TargetResult]) -> FitResult:
        duration_s = round(time.monotonic() - run.config.start_time, 1)
        report = FitResult(model_name, resolution, data, tuple(targets), command, seed, versions, duration_s)
        return report if options.images else remove_images(report)

    all_results, reported_results, failures = [], [], []
    for result in results:
        all_results.append(result)
        # Checked again, because the user may have added files during the run.
        check_report_directory(directory, run.config.force)
        if result.failure and has_bundle(directory, result.target):
            page = write_failure_report(directory, build_report([result]), options)
            hint = f"The files in {directory / result.target} are unchanged. This failure is reported in {page}."
            failures.append(f"{result.target}: {result.failure} {hint}")
            continue
        reported_results.append(result)
        pending = run.staged_bundles.pop(result.target, None)
        write_run_target(directory, build_report(reported_results), None if result.failure else pending, options)
        failures += [f"{result.target}: {result.failure}"] if result.failure else []
    if failures:
        raise FitFailed("\n".join(failures), build_report(all_results))
    return build_report(all_results)
