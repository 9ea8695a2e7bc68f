"""A lowered graph as the kernels whose ARM instructions the shipped cost models predict."""

from mobilefit.export.tflite.pixel_packing import get_fold_factor
from mobilefit.networks.graph import Graph
from mobilefit.networks.ops import Activation, Mul, Offset, Shuffle
from mobilefit.profilers.tables.kernels import Kernel, extract_kernels

_MAX_STEM_CHANNELS = 4
_MAX_DEPTHWISE_KERNEL_SIZE = 5  # XNNPACK runs a larger one as a grouped convolution, tens of times slower.


def extract_arm_kernels(lowered: Graph) -> list[Kernel]:
    """One kernel for each node of `lowered`, as in a measured table, but with a separate family for each code path."""
    kernels = dict(zip((node.name for node in lowered.nodes), extract_kernels(lowered), strict=True))
    for node in lowered.nodes:
        kernel = kernels[node.name]
        is_gate = kernel.kind == "depthwise k1 s1"
        if kernel.family == "conv" and kernel.input_channels <= _MAX_STEM_CHANNELS:
            kernels[node.name] = kernel._replace(family="stem")
        elif kernel.family == "depthwise" and kernel.kernel_size > _MAX_DEPTHWISE_KERNEL_SIZE:
            kernels[node.name] = kernel._replace(family="wide_depthwise")
        elif is_gate and (fold := get_fold_factor(kernel.output_width, kernel.output_channels)) > 1:
            # As int8 TFLite runs it. With `groups`, the other formats' terms recover the unfolded shape.
            shape = kernel.output_channels * fold, kernel.output_height, kernel.output_width // fold
            kernels[node.name] = Kernel("folded_depthwise", 1, 1, *shape, *shape, kernel.clamp, fold)
        elif isinstance(node.op, Shuffle):
            kernels[node.name] = kernel._replace(groups=node.op.groups)
        elif isinstance(node.op, Mul):
            gate = lowered[node.inputs[1]]
            # XNNPACK fuses an int8 `x * gate(x)` into one lookup table, which is cheaper than the MUL alone.
            if isinstance(gate.op, Offset | Activation) and gate.inputs == node.inputs[:1]:
                kernels[node.name] = kernel._replace(family=f"{kernels[gate.name].family}_product")
                kernels[gate.name] = kernels[gate.name]._replace(family="gate")
    return list(kernels.values())
