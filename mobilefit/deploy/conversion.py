"""Conversion of a network to a model file: lower, quantize, serialize, then compare with the float graph."""

from collections.abc import Collection, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from mobilefit.deploy.failure_advice import format_hints, format_worst_layers
from mobilefit.errors import MobilefitError, format_option
from mobilefit.export.accuracy import Accuracy
from mobilefit.export.app_integration.metadata import add_metadata
from mobilefit.export.bundle import COMPILED_MODEL_FILE
from mobilefit.export.lowering import Format, Lowering, Precision, lower_graph
from mobilefit.export.model_writer import write_model
from mobilefit.export.runtimes import compute_float_outputs, compute_raw_outputs
from mobilefit.export.serialized_model import AccuracyError, SerializedModel
from mobilefit.networks.network import Network
from mobilefit.profilers.ethos.compiler import CompiledModel
from mobilefit.profilers.ethos.support import check_npu_target
from mobilefit.profilers.latency import Latency
from mobilefit.profilers.targets import Target
from mobilefit.quantization.calibration import CalibrationConfig
from mobilefit.quantization.logit_check import find_correlation_error
from mobilefit.reports.block_costs import compute_peak_activation_bytes
from mobilefit.tasks import get_task

# The maximum error of a logit, as a fraction of the logits' range.
_TOLERANCES = {"float32": 1e-3, "float16": 0.1}
_INT8_CHECK_IMAGE_COUNT = 16


def convert_float(network: Network, lowering: Lowering, runtime_version: str | None = None) -> SerializedModel:
    """Serialize `network` with `lowering` for `runtime_version`, without importing torch.

    Raises `AccuracyError` if it differs from the unlowered graph, run through the other format's writer and runtime.
    """
    reference_lowering = Lowering("onnx" if lowering.format == "tflite" else "tflite", "float32")
    batches, graph = [get_task(network).create_check_records(network, 2)], network.graph
    # The reference runs first, so that the two files are never in memory together.
    expected = compute_raw_outputs(write_model(graph, reference_lowering), graph, batches, network.input_transform, 1)
    lowered = lower_graph(graph, lowering)
    content = add_metadata(write_model(lowered, lowering, runtime_version), network)
    actual = compute_raw_outputs(content, graph, batches, network.input_transform, 1)
    # One saturated output has no range.
    error = np.abs(actual - expected).max() / max(np.ptp(expected), 0.01 * np.abs(expected).max(), 1e-6)
    if not error <= _TOLERANCES[lowering.precision]:
        hint = "Check its weights."
        if lowering.precision == "float16":
            hint = f"Use {format_option('precision', 'float32')}."
        raise AccuracyError(
            f"The {lowering.precision} file differs from {network.name} by {error:.2g} of its output range. {hint}"
        )
    return SerializedModel(content, lowered, lowering)


def convert_int8(
    network: Network,
    lowering: Lowering,
    calibration: CalibrationConfig,
    runtime_version: str | None = None,
    depthwise_gates: Collection[str] | None = None,
    integer_only: bool = False,
) -> SerializedModel:
    """Quantize `network` on `calibration`, and serialize it with `lowering` for `runtime_version`.

    `depthwise_gates` and `integer_only` go to `quantize_network`. Raises `AccuracyError` if the file is broken.
    """
    from mobilefit.quantization.output_scaling import quantize_network

    graph, summary = quantize_network(network, lowering, calibration, depthwise_gates, integer_only)
    content = add_metadata(write_model(graph, lowering, runtime_version), network)
    model = SerializedModel(content, graph, lowering, summary)
    indices = range(len(calibration.images))[-_INT8_CHECK_IMAGE_COUNT:]
    batches = calibration.images.get_batches(_INT8_CHECK_IMAGE_COUNT, indices)
    actual = compute_raw_outputs(content, graph, batches, network.input_transform)
    expected = compute_float_outputs(network.graph, batches, network.input_transform)
    if error_message := find_correlation_error(actual, expected, get_task(network)):
        hints = ["more calibration samples", *[f"omitting {format_option('fast')}"] * calibration.fast]
        advice = format_hints([*hints, f"{format_option('precision', 'float16')} if the target runs float"])
        raise AccuracyError(f"{error_message}\n{format_worst_layers(model)}{advice}")
    return model


def check_runtime_support(target: Target, format: Format, precision: Precision) -> str:
    """The runtime version that must load `target`'s file. Raises if it cannot run `format` at `precision`."""
    if target.npu:
        check_npu_target(target, format, precision)
    if target.integer_only and precision != "int8":
        raise MobilefitError(f"{target.name} is marked integer_only and cannot run {precision}. Use int8.")
    return target.tflite_version if format == "tflite" else target.onnxruntime_version


def build_manifest_entry(
    converted: SerializedModel,
    target: Target,
    accuracy: Accuracy | None,
    latency: Latency | None,
    latency_notes: Sequence[str],
) -> dict[str, Any]:
    return {
        "target": target.name,
        "format": converted.lowering.format,
        "precision": converted.lowering.precision,
        **converted.interface,
        "file_macs": converted.lowered.macs,
        "peak_activation_bytes": compute_peak_activation_bytes(converted.lowered, converted.lowering.precision),
        "accuracy": asdict(accuracy) if accuracy else "not measured",
        "latency": latency and asdict(latency),
        "latency_notes": list(latency_notes) if latency and latency.source != "measured" else [],
        "quantization": converted.quantization and asdict(converted.quantization),
    }


def list_model_files(
    converted: SerializedModel, entry: dict[str, Any], compiled: CompiledModel | None
) -> dict[str, tuple[bytes, dict[str, Any]]]:
    """The content and the manifest entry of `converted` and of its `compiled` form, by file name."""
    files = {converted.file_name: (converted.content, entry)}
    if compiled:
        files[COMPILED_MODEL_FILE] = compiled.content, {"compiled_from": converted.file_name}
    return files
