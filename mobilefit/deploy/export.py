"""The `export` pipeline: convert one unmodified network to one validated model file."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from mobilefit.data.sample_stores import ImageStore
from mobilefit.deploy.conversion import (
    build_manifest_entry,
    check_runtime_support,
    convert_float,
    convert_int8,
    list_model_files,
)
from mobilefit.deploy.failure_advice import FailureContext, format_accuracy_failure
from mobilefit.deploy.heads import choose_new_head, train_new_head
from mobilefit.deploy.output_directory import PendingBundle, write_target_files
from mobilefit.encoding import hash_values, stored_as
from mobilefit.errors import MobilefitError, format_option
from mobilefit.export import bundle
from mobilefit.export.accuracy import Accuracy, compare_accuracy
from mobilefit.export.lowering import Format, Lowering, Precision, lower_graph
from mobilefit.export.predictions import predict_in_float, predict_with_file
from mobilefit.export.quantization_summary import QuantizationSummary
from mobilefit.export.runtimes import describe_runtime, open_runtime
from mobilefit.export.serialized_model import AccuracyError, SerializedModel
from mobilefit.export.shift_check import add_shift_checks
from mobilefit.networks.graph import Array
from mobilefit.networks.network import ImportedScales, Network
from mobilefit.profilers.ethos.compiler import CompiledModel
from mobilefit.profilers.ethos.support import compile_timing_model
from mobilefit.profilers.latency import Latency, LatencySource, NpuUsage
from mobilefit.profilers.target_profiler import compile_if_npu, find_cost_model
from mobilefit.profilers.targets import Target
from mobilefit.progress import logger, track_progress
from mobilefit.quantization.calibration import MIN_CALIBRATION_IMAGES, CalibrationConfig
from mobilefit.quantization.imported_scales import ScaleChange, convert_with_scales
from mobilefit.quantization.nncf import import_nncf_scales, require_nncf
from mobilefit.tasks import get_task
from mobilefit.tasks.splits import DatasetSplits
from mobilefit.tasks.synthetic_inputs import create_test_pattern

QuantizerName = Literal["mobilefit", "nncf"]

_IDENTIFICATION_IMAGE_COUNT = 1024


@dataclass(frozen=True)
class ExportResult:
    target: str
    file: Path
    format: str
    precision: str
    size_bytes: int
    macs: int
    params: int
    latency_ms: float | None
    latency_source: LatencySource | None
    accuracy: Accuracy | None
    """None without data."""
    quantization: QuantizationSummary | None
    scale_changes: tuple[ScaleChange, ...] | None = None
    """The imported scales, from a quantized source or NNCF, that had to change. None if none were imported."""
    skipped_images: int = 0
    skipped_boxes: int = 0
    latency_notes: tuple[str, ...] = ()
    """The basis and the error of `latency_ms`."""
    compiled_file: Path | None = None
    """Vela's output, for an NPU target."""
    npu: NpuUsage | None = None


@stored_as("ExportOptions", "_ max_drop fast seed uint8_input quantizer postprocess")
@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The options of `api.export` that determine the file's content."""

    data: Path | None = None
    max_drop: float = 2.0
    fast: bool = False
    seed: int = 0
    uint8_input: bool = False
    quantizer: QuantizerName = "mobilefit"
    postprocess: bool = False


@dataclass(frozen=True)
class ValidatedModel:
    model: SerializedModel
    compiled: CompiledModel | None
    accuracy: Accuracy | None
    """None without data."""
    scale_changes: tuple[ScaleChange, ...] | None


@dataclass(frozen=True)
class _PreparedNetwork:
    base: Network
    """With a head for the dataset's classes, if it needed one."""
    reference: Network
    """`base`, with the normalization embedded for a uint8 input. It outputs logits."""
    exported: Network
    """`reference`, with its original softmax restored for a float file."""
    splits: DatasetSplits | None


def convert_network(network: Network, target: Target, lowering: Lowering, options: ExportOptions) -> ValidatedModel:
    """Convert `network` with `lowering` for `target` and validate it on `options.data`, without writing any file.

    Raises `AccuracyError` if the accuracy drop exceeds `options.max_drop` points, and `MobilefitError` for bad options.
    """
    _check_options(network, target, lowering, options)
    return _convert_prepared(_prepare_network(network, target, lowering, options), target, lowering, options)


def export_network(
    network: Network,
    target: Target,
    lowering: Lowering,
    options: ExportOptions,
    output_directory: Path,
    *,
    force: bool,
    source: Path | None = None,
) -> ExportResult:
    """Like `convert_network`, but write the bundle to `output_directory / target.name`.

    `force` replaces a validated file or another network's, but never `source`, the checkpoint that `network` came from.
    """
    directory = output_directory / target.name
    _check_options(network, target, lowering, options)
    bundle.check_writable(directory)
    prepared = _prepare_network(network, target, lowering, options)
    exported, dataset = prepared.exported, prepared.splits.dataset if prepared.splits else None
    if source:
        bundle.check_checkpoint_preserved(source, directory, exported.fingerprint)
    request_hash = hash_values(
        network.fingerprint,
        dataset and dataset.fingerprint,
        lowering.format,
        lowering.precision,
        replace(options, max_drop=float(options.max_drop)),
    )
    bundle.check_output_directory(directory, fingerprint=exported.fingerprint, force=force)
    if not force:
        known_fields: dict[str, object] = {"precision": lowering.precision, "accuracy": {} if dataset else None}
        bundle.check_validated_files(
            directory, exported.fingerprint, {f"model.{lowering.format}": known_fields}, request_hash
        )
    validated = _convert_prepared(prepared, target, lowering, options)
    model, compiled = validated.model, validated.compiled
    # No table covers the post-processing op, whose latency depends on the image.
    latency, latency_notes = (None, ()) if options.postprocess else _estimate_latency(target, model, compiled)
    entry = build_manifest_entry(model, target, validated.accuracy, latency, latency_notes)
    if validated.scale_changes is not None:
        entry["scale_changes"] = list(map(asdict, validated.scale_changes))
    pending = PendingBundle(exported, list_model_files(model, entry, compiled), request_hash, force)
    write_target_files(output_directory, target.name, pending)
    return ExportResult(
        target=target.name,
        file=directory / model.file_name,
        format=lowering.format,
        precision=lowering.precision,
        size_bytes=len(model.content),
        macs=exported.graph.macs,
        params=exported.graph.params,
        latency_ms=latency.ms if latency else None,
        latency_source=latency.source if latency else None,
        accuracy=validated.accuracy,
        quantization=model.quantization,
        scale_changes=validated.scale_changes,
        skipped_images=len(dataset.skipped) if dataset else 0,
        skipped_boxes=len(dataset.skipped_boxes) if dataset else 0,
        latency_notes=latency_notes,
        compiled_file=directory / bundle.COMPILED_MODEL_FILE if compiled else None,
        npu=latency.npu if latency else None,
    )


def _check_options(network: Network, target: Target, lowering: Lowering, options: ExportOptions) -> None:
    check_runtime_support(target, lowering.format, lowering.precision)
    _check_quantizer(options.quantizer, lowering.precision, network)
    if options.postprocess:
        _check_postprocess(network, target, lowering.format)


def _check_postprocess(network: Network, target: Target, format: Format) -> None:
    get_task(network).get_postprocess_op(network)
    option = format_option("postprocess", True)
    if format != "tflite":
        raise MobilefitError(f"{option} adds TFLite's detection op, so it needs {format_option('format', 'tflite')}.")
    if target.npu:
        raise MobilefitError(f"{option} adds an op that would fall back to the CPU on {target.name}. Omit it.")
    if target.integer_only:
        raise MobilefitError(f"{target.name} is marked integer_only, and {option} adds float ops. Omit it.")


def _check_quantizer(quantizer: QuantizerName, precision: Precision, network: Network) -> None:
    if quantizer not in get_args(QuantizerName):
        raise MobilefitError(f"'{quantizer}' is not one of {', '.join(get_args(QuantizerName))}.")
    option = format_option("quantizer", quantizer)
    if quantizer not in get_task(network).quantizers:
        raise MobilefitError(f"{option} supports only single-image classifiers, not {network.name}. Omit it.")
    if quantizer == "nncf":
        if precision != "int8":
            raise MobilefitError(
                f"{option} produces int8 files, not {precision}. Pass {format_option('precision', 'int8')}."
            )
        require_nncf()


def _prepare_network(network: Network, target: Target, lowering: Lowering, options: ExportOptions) -> _PreparedNetwork:
    if target.npu:  # Fail on an unsupported op before the slow steps.
        compile_timing_model(lower_graph(network.graph, lowering), lowering, target)
    is_int8 = lowering.precision == "int8"
    splits = get_task(network).open_splits(network, options.data, options.seed) if options.data else None
    network = _identify_outputs(network, splits, is_required=is_int8 and bool(splits or not network.scales))
    if not splits and is_int8 and not network.scales:
        get_task(network).require_synthetic_calibration(network)
    if network.has_backbone and not splits:
        logger.info(
            f"Only the backbone of {network.name} is trained, so this file is only good for timing. "
            f"Pass {format_option('data')}."
        )
    if splits and network.trained and not network.labels and get_task(network).trains_on_labels:
        logger.info(
            f"{network.name} has no class names, so only agreement with it is measured. "
            f"{format_option('labels')} names them."
        )
    elif splits and (reset := choose_new_head(network, splits.dataset)):
        network = replace(train_new_head(reset, splits), scales=None, provenance=splits.dataset.provenance)
    if splits and is_int8:  # The quantizer fits and selects its stages on the training split.
        network = replace(network, provenance=splits.dataset.provenance)
    reference = network.embed_normalization() if options.uint8_input else network
    if splits and options.uint8_input:
        splits = DatasetSplits.from_dataset(splits.dataset, reference, options.seed)
    return _PreparedNetwork(network, reference, reference if is_int8 else reference.restore_softmax(), splits)


def _identify_outputs(network: Network, splits: DatasetSplits | None, is_required: bool) -> Network:
    samples = splits.train_samples[:_IDENTIFICATION_IMAGE_COUNT] if splits else ()

    def compute_outputs() -> Array:
        assert splits
        return predict_in_float(network, splits.train.get_batches(32, range(len(samples))))

    return get_task(network).identify_outputs(network, samples, compute_outputs, is_required)


def _convert_prepared(
    prepared: _PreparedNetwork, target: Target, lowering: Lowering, options: ExportOptions
) -> ValidatedModel:
    runtime_version = check_runtime_support(target, lowering.format, lowering.precision)
    exported, allow_float, scale_changes = prepared.exported, not target.integer_only, None
    if lowering.precision != "int8":
        model = convert_float(exported, lowering, runtime_version)
    elif prepared.base.scales or options.quantizer == "nncf":
        network, scales, images = _import_scales(prepared, lowering.format, options)
        model, scale_changes = convert_with_scales(network, scales, lowering, images, allow_float, runtime_version)
    else:
        calibration = _select_calibration(prepared, options.fast)
        calibration = replace(calibration, max_drop=options.max_drop, allow_float=allow_float)
        model = convert_int8(exported, lowering, calibration, runtime_version, integer_only=target.integer_only)
    raw_model = model
    if options.postprocess:
        from mobilefit.export.app_integration.postprocess import add_postprocess_op

        model = replace(model, content=add_postprocess_op(model.content, exported))
    if exported.had_softmax:
        logger.info(
            f"The int8 file outputs logits. The softmax of {prepared.base.name} would round probabilities to 1/256."
        )
    compiled = compile_if_npu(model.content, target)
    accuracy = _measure_accuracy(model, prepared, options.max_drop)
    if accuracy and prepared.splits:
        accuracy = add_shift_checks(accuracy, raw_model, prepared.reference, prepared.splits.val.get_batches(32))
    if accuracy and accuracy.verdict == "fail":
        hint = "exporting the model as it was before quantization" if prepared.base.scales else None
        hint = f"omitting {format_option('quantizer', 'nncf')}" if options.quantizer == "nncf" else hint
        context = FailureContext(target, options.fast, calibration_hint=hint)
        raise AccuracyError(format_accuracy_failure(model, accuracy, context))
    return ValidatedModel(model, compiled, accuracy, scale_changes)


def _import_scales(
    prepared: _PreparedNetwork, format: Format, options: ExportOptions
) -> tuple[Network, ImportedScales, ImageStore | None]:
    """The network to convert, its scales from the quantized source or from NNCF, and the images to check it on."""
    network = prepared.base
    images = prepared.splits.train if prepared.splits else None
    if options.quantizer == "nncf":
        images = _select_calibration(prepared, options.fast).images
        assert isinstance(images, ImageStore)
        network = import_nncf_scales(network, images, format, options.fast)
    assert network.scales and (images is None or isinstance(images, ImageStore))
    scales = network.scales
    if options.uint8_input:
        # The source's input scale now belongs to the output of the embedded normalization.
        input_name = network.graph.inputs[0]
        network = network.embed_normalization()
        renames = {input_name: network.graph.consumers[input_name][0].name}
        activation_params = {renames.get(name, name): params for name, params in scales.activation_params.items()}
        scales = replace(scales, activation_params=activation_params)
    return network, scales, images


def _measure_accuracy(model: SerializedModel, prepared: _PreparedNetwork, max_drop: float) -> Accuracy | None:
    network, splits = prepared.reference, prepared.splits
    if not splits:
        return None
    task, batches = get_task(network), splits.val.get_batches(32)
    reference_logits = predict_in_float(network, track_progress(batches, "Running the float model"))
    ground_truth = task.encode_known_labels(splits.dataset.val, network.labels) if network.trained else None
    outputs = predict_with_file(model.content, track_progress(batches, "Validating the file"), network)
    has_softmax = prepared.exported is not network
    logits = np.log(outputs + np.finfo(np.float32).tiny) if has_softmax else outputs
    runtime = describe_runtime(open_runtime(model.content))
    is_float_copy = model.lowering.precision != "int8"
    return compare_accuracy(
        reference_logits,
        logits,
        ground_truth,
        max_drop,
        runtime,
        task,
        labels=network.labels,
        is_float_copy=is_float_copy,
    )


def _select_calibration(prepared: _PreparedNetwork, fast: bool) -> CalibrationConfig:
    """Calibrate on the training split, and add synthetic images if it is absent or too small."""
    network, splits = prepared.base, prepared.splits
    # Synthesis needs known preprocessing.
    if splits and (len(splits.train) >= MIN_CALIBRATION_IMAGES or not network.knows_preprocess):
        return CalibrationConfig(splits.train, get_task(network).calibration_source, fast)
    if network.trained:
        from mobilefit.quantization.synthesis import synthesize_images

        pixels, source = synthesize_images(network), "made from the batch-norm statistics"
    else:
        pixels, source, fast = create_test_pattern(network.preprocess.size, 16), "test patterns", True
    if splits:
        pixels, source = np.concatenate([splits.train.load(range(len(splits.train))), pixels]), f"photos or {source}"
    images = ImageStore.from_pixels(pixels, prepared.reference.preprocess)
    return CalibrationConfig(images, source, fast, synthetic=True)


def _estimate_latency(
    target: Target, model: SerializedModel, compiled: CompiledModel | None
) -> tuple[Latency | None, tuple[str, ...]]:
    """The latency and its notes. A file with float blocks has none: no cost model covers both precisions."""
    if compiled:
        return compiled.latency, (compiled.config.description,)
    if model.quantization and model.quantization.float_layers:
        return None, ()
    cost_model = find_cost_model(model.lowered, target, model.lowering.format, model.lowering.precision)
    return (cost_model.estimate_latency(model.lowered), cost_model.notes) if cost_model else (None, ())
