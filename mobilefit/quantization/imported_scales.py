"""Converts a QDQ model to int8 with its imported scales, and lists the scales that had to change."""

from dataclasses import dataclass, replace

import numpy as np

from mobilefit.data.sample_stores import ImageStore
from mobilefit.errors import MobilefitError, format_option
from mobilefit.export.app_integration.metadata import add_metadata
from mobilefit.export.int8_constraints import get_fixed_qparams
from mobilefit.export.lowering import Lowering, lower_graph, rescale_outputs
from mobilefit.export.model_writer import write_model
from mobilefit.export.quantization_summary import QuantizationSummary
from mobilefit.export.runtimes import compute_float_outputs, open_runtime, prepare_input, run_model
from mobilefit.export.serialized_model import AccuracyError, SerializedModel
from mobilefit.networks.graph import Array, Graph, Node, QuantizationParams, replace_weights
from mobilefit.networks.network import ImportedScales, Network, PerChannelParams
from mobilefit.networks.ops import BatchNorm, Convolution, DataMovementOp, Depthwise, Input, get_clamp
from mobilefit.quantization.logit_check import find_correlation_error
from mobilefit.tasks import get_task
from mobilefit.tasks.synthetic_inputs import create_test_pattern

_CALIBRATION_IMAGE_COUNT = 64
# TFLite's ARM kernels add two products in 16 bits, so weights exclude -128.
_WEIGHT_LIMIT = 127
# Half of the int32 accumulator's range is reserved for the products. XNNPACK rejects scales far below this minimum.
_BIAS_LIMIT, _MIN_REQUANTIZATION_SCALE = 2**30, 2.0**-30
_FOLDED_MESSAGE = "per-channel scales were folded into the weight scales, with the same quantized values"
_MERGED_MESSAGE = "per-channel scales were merged into one per-tensor scale"


@dataclass(frozen=True)
class ScaleChange:
    layer: str
    change: str


def convert_with_scales(
    network: Network,
    scales: ImportedScales,
    lowering: Lowering,
    images: ImageStore | None,
    allow_float: bool,
    runtime_version: str | None = None,
) -> tuple[SerializedModel, tuple[ScaleChange, ...]]:
    """Write `network` in int8 with `scales`, for `lowering` and `runtime_version`. Raises AccuracyError if broken.

    A tensor with no scale is calibrated on `images`, else stays float if `allow_float`, else raises MobilefitError.
    """
    # An ADD gate would rescale the layer before the hard-swish.
    lowered = lower_graph(network.graph, replace(lowering, gate="depthwise") if lowering.gate == "add" else lowering)
    qparams, changes = _match_imported_qparams(network.graph, lowered, scales)
    weight_scales = dict(scales.weight_scales)
    changes += _follow_fused_gains(network.graph, lowered, weight_scales)
    for name, imported in qparams.items():
        if isinstance(imported, PerChannelParams):
            qparams[name] = QuantizationParams(imported.scale, imported.zero_point)
            if can_fold := _can_fold_scales(lowered, name, imported):
                lowered = _fold_channel_scales(lowered, name, imported, weight_scales)
            changes.append(ScaleChange(name, _FOLDED_MESSAGE if can_fold else _MERGED_MESSAGE))
    propagated = _propagate_qparams(lowered, qparams)
    requantizing_names = (node.name for node in lowered.nodes if not isinstance(node.op, DataMovementOp))
    missing = [name for name in requantizing_names if name not in propagated]
    if missing and images:
        qparams |= _calibrate_min_max(lowered, missing, images)
        changes += [ScaleChange(name, "had no scale, and was calibrated on the images") for name in missing]
    elif missing and not allow_float:
        raise MobilefitError(
            f"{network.name} has no scales for {', '.join(missing[:3])}, and this target runs only int8. "
            f"Pass {format_option('data')} with calibration images."
        )
    qparams, nodes = _propagate_qparams(lowered, qparams), []
    for node in lowered.nodes:
        is_quantized = {node.name, *node.inputs} <= qparams.keys()
        node = replace(node, quantization=qparams.get(node.name), is_quantized=is_quantized)
        if node.is_quantized and isinstance(node.op, Convolution):
            input_scale, is_imported = qparams[node.inputs[0]].scale, node.name in network.graph
            node, change = _quantize_layer(node, input_scale, weight_scales.get(node.name), is_imported)
            changes += [ScaleChange(node.name, change)] if change else []
        nodes.append(node)
    graph = Graph(tuple(nodes), lowered.outputs)
    content = add_metadata(write_model(graph, lowering, runtime_version), network)
    _check_logits(content, network, images)
    float_layers = tuple(node.name for node in nodes if not node.is_quantized)
    summary = QuantizationSummary("the source model's scales", ("kept scales",), (), float_layers)
    return SerializedModel(content, graph, lowering, summary), tuple(changes)


def _match_imported_qparams(
    source: Graph, lowered: Graph, scales: ImportedScales
) -> tuple[dict[str, QuantizationParams], list[ScaleChange]]:
    """A lowered node gets the parameters of the last `source` node that was fused into it."""
    qparams, matched, imported = {}, set(), scales.activation_params
    for node in lowered.nodes:
        name = node.name
        while name in source and len(consumers := source.consumers[name]) == 1 and consumers[0].name not in lowered:
            name = consumers[0].name
        if name in imported:
            qparams[node.name] = imported[name][0]
            matched.add(name)
        elif isinstance(node.op, Input) and node.op.pixels:
            qparams[node.name] = QuantizationParams(1.0, -128)
        elif fixed_qparams := get_fixed_qparams(node.op):
            qparams[node.name] = fixed_qparams
        elif get_clamp(node.op) == (0, 1):
            qparams[node.name] = QuantizationParams.from_range(0, 1)
    changes = [ScaleChange(name, "lost its scale inside a fused op") for name in imported if name not in matched]
    changes += [ScaleChange(name, "kept the first of its scales") for name in matched if len(imported[name]) > 1]
    return qparams, changes


def _follow_fused_gains(source: Graph, lowered: Graph, weight_scales: dict[str, Array]) -> list[ScaleChange]:
    """Update `weight_scales` by the gain that lowering folded into each filter, which keeps the quantized weights."""
    changes = []
    for name in (node.name for node in lowered.nodes if node.name in weight_scales):
        before, after = (np.abs(graph[name].weights["weight"]).max((1, 2, 3)) for graph in (source, lowered))
        if not np.array_equal(before, after):
            weight_scales[name] = weight_scales[name] * np.divide(after, before, np.ones_like(after), where=after > 0)
            fused = "batch norm" if isinstance(source.consumers[name][0].op, BatchNorm) else "HardSigmoid"
            changes.append(
                ScaleChange(name, f"its {fused} was folded into the weight scales, with the same int8 weights")
            )
    return changes


def _can_fold_scales(graph: Graph, name: str, qparams: PerChannelParams) -> bool:
    op = graph[name].op
    return (
        isinstance(op, Convolution)
        and op.clamp[0] in (0, -np.inf)
        and qparams.max_value <= op.clamp[1] + qparams.scale / 2  # Each channel's range implements the clamp.
        and all(channel.zero_point == qparams.zero_point for channel in qparams.channels)
        and all(isinstance(consumer.op, Depthwise) for consumer in graph.consumers[name])
        and name not in graph.outputs
    )


def _fold_channel_scales(graph: Graph, name: str, qparams: PerChannelParams, weight_scales: dict[str, Array]) -> Graph:
    """Equalize tensor `name` to its per-tensor scale, and undo that in its consumers. Updates `weight_scales`."""
    gain = qparams.scale / np.array([channel.scale for channel in qparams.channels])
    nodes = [rescale_outputs(graph[name], gain)]
    for consumer in graph.consumers[name]:
        nodes.append(replace_weights(consumer, weight=consumer.weights["weight"] / gain.reshape(-1, 1, 1, 1)))
    for node in nodes:
        if node.name in weight_scales:
            weight_scales[node.name] = weight_scales[node.name] * (gain if node.name == name else 1 / gain)
    return graph.replace_nodes(nodes)


def _propagate_qparams(graph: Graph, qparams: dict[str, QuantizationParams]) -> dict[str, QuantizationParams]:
    """Extend `qparams` in both directions through data-movement ops, which commute with quantization."""
    qparams, movement_nodes = dict(qparams), [node for node in graph.nodes if isinstance(node.op, DataMovementOp)]
    for node in movement_nodes:
        distinct = {qparams.get(name) for name in node.inputs}
        if len(distinct) == 1 and (input_qparams := distinct.pop()):
            qparams.setdefault(node.name, input_qparams)
    for node in reversed(movement_nodes):
        if node.name in qparams:
            qparams = {name: qparams[node.name] for name in node.inputs if len(graph.consumers[name]) == 1} | qparams
    for node in movement_nodes:
        inputs = [qparams[name] for name in node.inputs if name in qparams]
        if node.name not in qparams and len(inputs) == len(node.inputs):
            low, high = min(params.min_value for params in inputs), max(params.max_value for params in inputs)
            qparams[node.name] = inputs[0] if len({*inputs}) == 1 else QuantizationParams.from_range(low, high)
    return qparams


def _calibrate_min_max(lowered: Graph, names: list[str], images: ImageStore) -> dict[str, QuantizationParams]:
    runtime = open_runtime(write_model(lowered.extract_subgraph(*names), Lowering("tflite", "float32")))
    extremes = []
    for pixels in images.get_batches(1, range(len(images))[:_CALIBRATION_IMAGE_COUNT]):
        outputs = runtime.run(prepare_input(runtime, pixels, images.preprocess))
        extremes.append([(output.min(), output.max()) for output in outputs])
    minima, maxima = np.min(extremes, 0)[:, 0].tolist(), np.max(extremes, 0)[:, 1].tolist()
    return dict(zip(names, map(QuantizationParams.from_range, minima, maxima, strict=True), strict=True))


def _quantize_layer(node: Node, input_scale: float, source_scale: Array | None, is_imported: bool) -> tuple[Node, str]:
    """Return the int8 convolution, and a description of how its weight scales differ from `source_scale`."""
    assert node.quantization
    weight, bias = node.weights["weight"].reshape(len(node.weights["bias"]), -1), node.weights["bias"]
    min_bias_scale = np.maximum(np.abs(bias) / _BIAS_LIMIT, _MIN_REQUANTIZATION_SCALE * node.quantization.scale)
    min_scale = min_bias_scale / input_scale
    scale = np.maximum(np.abs(weight).max(1) / _WEIGHT_LIMIT, min_scale).astype(np.float32)
    change = "had no weight scales, so they were computed" if is_imported else ""
    if source_scale is not None:
        with np.errstate(all="ignore"):
            scaled_weight = weight / source_scale[:, None]
            is_int8 = (np.abs(scaled_weight - np.rint(scaled_weight).clip(-128, _WEIGHT_LIMIT)) < 0.01).all(1)
        is_kept = is_int8 & (source_scale >= min_scale)
        scale = np.where(is_kept, source_scale, scale).astype(np.float32)
        masks = {
            "filters got new scales: they were not symmetric int8": ~is_int8,
            "nearly dead filters got wider scales, so that their biases fit": is_int8 & ~is_kept,
            "weights of -128 became -127, at the same scale": scaled_weight[is_kept] < -127.5,
        }
        change = "; ".join(f"{mask.sum()} {message}" for message, mask in masks.items() if mask.any())
    quantized_weight = np.rint(weight / scale[:, None]).clip(-_WEIGHT_LIMIT, _WEIGHT_LIMIT).astype(np.int8)
    weights = {
        "weight": quantized_weight.reshape(node.weights["weight"].shape),
        "weight_scale": scale,
        "bias": np.rint(bias / (scale.astype(np.float64) * input_scale)).astype(np.int32),
    }
    return replace(node, weights=weights), change


def _check_logits(content: bytes, network: Network, images: ImageStore | None) -> None:
    batches = [images.load(range(len(images))[:8]) if images else create_test_pattern(network.preprocess.size, 8)]
    int8_logits = run_model(content, batches, network.preprocess)
    # An imported range may also clip the largest logits.
    float_logits = np.minimum(compute_float_outputs(network.graph, batches, network.preprocess), int8_logits.max())
    if error_message := find_correlation_error(int8_logits, float_logits, get_task(network)):
        hint = f"Pass the float model instead, without {format_option('quantizer')}."
        raise AccuracyError(f"{error_message}\nIt uses the scales of {network.name}. {hint}")
