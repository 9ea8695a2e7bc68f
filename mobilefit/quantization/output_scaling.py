"""Per-output offsets and scales, which the one int8 scale of an output tensor cannot represent.

The last layer is quantized with standardized outputs, and a float layer after it restores them.
"""

import functools
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from mobilefit.export.lowering import Lowering
from mobilefit.export.quantization_summary import QuantizationSummary
from mobilefit.export.runtimes import compute_float_outputs
from mobilefit.export.serialized_model import AccuracyError
from mobilefit.networks.graph import Array, Graph, Node, replace_weights
from mobilefit.networks.network import Network
from mobilefit.networks.ops import BatchNorm, Convolution, Depthwise
from mobilefit.quantization.calibration import CalibrationConfig
from mobilefit.quantization.quantizer import Quantizer
from mobilefit.tasks import get_task

_STATISTICS_IMAGE_COUNT = 256
# Outputs are standardized if a shared int8 scale alone would cost this fraction of the limit on the drop.
_MAX_ROUNDING_FRACTION = 0.05


def quantize_network(
    network: Network,
    lowering: Lowering,
    calibration: CalibrationConfig,
    depthwise_gates: Collection[str] | None,
    integer_only: bool,
) -> tuple[Graph, QuantizationSummary]:
    """`Quantizer.quantize` for `network`, with float output scaling if its task needs it, unless `integer_only`."""
    task, images = get_task(network), calibration.images

    @functools.cache
    def compute_outputs(graph: Graph) -> Array:
        batches = images.get_batches(32, range(len(images))[:_STATISTICS_IMAGE_COUNT])
        return compute_float_outputs(graph, batches, images.input_transform)

    find_scaling = functools.partial(task.find_output_scaling, lambda: compute_outputs(network.graph))
    scaling = find_scaling(_MAX_ROUNDING_FRACTION * calibration.max_drop)
    standardized = standardize_outputs(network.graph, *scaling) if scaling and not integer_only else None
    if integer_only and find_scaling(calibration.max_drop):
        raise AccuracyError(
            f"The outputs of {network.name} vary too little for one int8 scale to cover their offsets, and the target "
            "runs no float op that could restore those.\nRemove each output's mean and standard deviation "
            "in the source model, and apply them in the app."
        )
    graph = standardized or network.graph
    task = task.calibrate_outputs(lambda: compute_outputs(graph))
    graph, summary = Quantizer(graph, lowering, calibration, task).quantize(depthwise_gates)
    if not (scaling and standardized):
        return graph, summary
    return restore_outputs(graph, *scaling), replace(summary, stages=(*summary.stages, "float output scaling"))


def standardize_outputs(graph: Graph, means: Array, stds: Array) -> Graph | None:
    """`graph` with `(output - means) / stds` folded into its last layer, or None if that layer is not affine."""
    layer = graph[graph[graph.outputs[0]].inputs[0]]
    if not isinstance(layer.op, Convolution | BatchNorm) or graph.shapes[layer.name][1:] != (1, 1):
        return None
    weight, bias = layer.weights["weight"], layer.weights.get("bias", np.zeros(len(means)))
    weight = weight / stds.reshape(-1, *[1] * (weight.ndim - 1))
    return graph.replace_nodes([replace_weights(layer, weight=weight, bias=(bias - means) / stds)])


def restore_outputs(graph: Graph, means: Array, stds: Array) -> Graph:
    """The int8 `graph` of `standardize_outputs`, with float outputs that have `means` and `stds` again."""
    output = graph[graph.outputs[0]]
    scaling = Node(f"{output.block}.output_scaling", Depthwise(), output.inputs, stage=output.stage, block=output.block)
    scaling = replace_weights(scaling, weight=stds.reshape(-1, 1, 1, 1), bias=means)
    body = [node for node in graph.nodes if node is not output]
    output = replace(output, inputs=(scaling.name,), quantization=None, is_quantized=False)
    return Graph((*body, scaling, output), graph.outputs)
