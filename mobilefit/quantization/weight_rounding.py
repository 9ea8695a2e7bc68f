"""Quantizes weights layer by layer, by GPTQ and empirical bias correction on the preceding int8 layers' outputs."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mobilefit.export.lowering import Lowering
from mobilefit.networks.graph import Graph, Node
from mobilefit.networks.ops import Conv, Convolution
from mobilefit.progress import track_progress
from mobilefit.quantization import affine
from mobilefit.quantization.affine import dequantize_tensor, get_qparams, quantize_tensor
from mobilefit.quantization.calibration import MAX_HESSIAN_SIZE
from mobilefit.quantization.plan import QuantizationPlan
from mobilefit.training.executor import pad_input, run_op, to_tensor
from mobilefit.training.layerwise import LayerwiseExecutor
from mobilefit.training.torch_runtime import retain_freed_memory

_PATCH_COUNT, _DEPTHWISE_PATCH_COUNT = 4096, 512
_GPTQ_BLOCK_SIZE = 64


@retain_freed_memory()
def quantize_weights(
    plan: QuantizationPlan,
    batches: Iterable[Sequence[Tensor]],
    lowering: Lowering,
    float_names: Collection[str] = (),
    max_hessian_size: int = MAX_HESSIAN_SIZE,
) -> Graph:
    """Quantize `plan`'s nodes, except `float_names`, for `lowering`. `batches` are its first calibration images."""

    def pack_tensor(node: Node, value: Tensor) -> Tensor:
        return value.half() if node.name in float_names else quantize_tensor(value, get_qparams(node))

    def unpack_tensor(producer: Node, consumer: Node, packed: Tensor) -> Tensor:
        if producer.name in float_names:
            if consumer.name in float_names:
                return packed.float()
            packed = quantize_tensor(packed.float(), get_qparams(producer))
        return dequantize_tensor(packed, get_qparams(producer))

    graph, nodes = plan.graph, []
    executor = LayerwiseExecutor(graph, batches, pack_tensor, unpack_tensor)
    for node in track_progress(graph.nodes, "Quantizing weights"):
        if node.name not in float_names:
            node = replace(node, is_quantized=True)
            if isinstance(node.op, Convolution):
                weight_limit = lowering.dense_weight_limit if graph.is_dense(node) else lowering.weight_limit
                node = _quantize_layer(plan, node, executor, weight_limit, max_hessian_size)
        executor.run_node(node, affine.dequantize_weights(graph, node))
        nodes.append(node)
    return graph.replace_nodes(nodes)


def _quantize_layer(
    plan: QuantizationPlan, node: Node, executor: LayerwiseExecutor, limit: int, max_hessian_size: int
) -> Node:
    graph, weight, bias = plan.graph, to_tensor(node.weights["weight"]), to_tensor(node.weights["bias"])
    scale = affine.compute_weight_scales(graph, node, limit)
    scaled_weight = weight.flatten(1) / scale[:, None]
    fan_in, has_one_position = scaled_weight.shape[1], graph.shapes[node.name][1:] == (1, 1)
    if fan_in == 1:
        # One weight per scale is exact, and a gate's bias must not correct for inputs clipped where it is closed.
        return affine.build_integer_node(graph, node, scaled_weight.round(), scale, bias)
    if has_one_position and fan_in > max_hessian_size:
        quantized = scaled_weight.round_()  # One sample per image cannot estimate a Hessian of this size.
    else:
        quantized = _round_layer(graph, node, executor, scaled_weight, limit, max_hessian_size)
    dequantized, expected_means = (quantized * scale[:, None]).view_as(weight), plan.statistics[node.name].means
    if has_one_position:
        # One sample per image cannot estimate the preceding layers' bias, so only this layer's is corrected.
        dequantized, expected_means = dequantized.sub_(weight), bias.expand_as(expected_means)
    corrected_bias = _correct_bias(node, executor, dequantized, expected_means)
    return affine.build_integer_node(graph, node, quantized, scale, corrected_bias)


def _correct_bias(node: Node, executor: LayerwiseExecutor, weight: Tensor, expected_means: Tensor) -> Tensor:
    """Return the bias that restores the per-image `expected_means`, with less weight on images with outliers."""
    assert isinstance(node.op, Convolution)
    actual_means = torch.cat([compute_output_means(node.op, weight, batch) for batch in executor.iterate_inputs(node)])
    errors = expected_means[: len(actual_means)] - actual_means
    distances = (errors - errors.median(0).values).square().sum(1)
    image_weights = distances.clamp(min=float(distances.median()) + 1e-24).reciprocal()
    return image_weights / image_weights.sum() @ errors


def compute_output_means(op: Convolution, weight: Tensor, x: Tensor) -> Tensor:
    """Return the spatial means of `op` with `weight` on `x`. By linearity, only the mean patch is convolved."""
    x = pad_input(op, x).movedim(1, 3)
    for _ in "rows", "columns":
        x = x.unfold(1, op.effective_kernel, op.stride)[..., :: op.dilation].movedim(-1, -2).mean(1)
    dense_op = replace(op, stride=1, padding=0, dilation=1)
    return run_op(dense_op, {"weight": weight}, [x.movedim(3, 1)], clamp=False).flatten(1)


def _round_layer(
    graph: Graph, node: Node, executor: LayerwiseExecutor, weight: Tensor, limit: int, max_size: int
) -> Tensor:
    """Run GPTQ on `weight`, of shape (filters, fan-in), in equal channel partitions of at most `max_size` inputs."""
    groups, channel_count, fan_in = graph.count_groups(node), graph.get_weight_shape(node)[1], weight.shape[1]
    divisors = (count for count in range(1, channel_count) if channel_count % count == 0)
    partition_count = next((count for count in divisors if fan_in <= count * max_size), channel_count)
    hessians = _estimate_hessians(node, executor, get_qparams(graph[node.inputs[0]]).scale, groups * partition_count)
    partitions = weight.view(groups, -1, partition_count, fan_in // partition_count).transpose(1, 2)
    quantized = round_with_gptq(partitions.flatten(0, 1), hessians, limit)
    return quantized.view(partitions.shape).transpose(1, 2).reshape(weight.shape)


def _estimate_hessians(node: Node, executor: LayerwiseExecutor, input_scale: float, partition_count: int) -> Tensor:
    """Return the damped covariance of sampled input patches, in quantization steps, for each channel partition."""
    op = node.op
    assert isinstance(op, Convolution)
    generator, samples = torch.Generator().manual_seed(0), []
    patches_per_batch = (_PATCH_COUNT if isinstance(op, Conv) else _DEPTHWISE_PATCH_COUNT) // len(executor) + 1
    for x in executor.iterate_inputs(node):
        windows = pad_input(op, x).unfold(2, op.effective_kernel, op.stride).unfold(3, op.effective_kernel, op.stride)
        windows = windows[..., :: op.dilation, :: op.dilation]
        image_count, _, height, width, *_ = windows.shape
        indices = torch.randperm(image_count * height * width, generator=generator)[:patches_per_batch]
        samples.append(windows[indices // (height * width), :, indices // width % height, indices % width])
    patches = torch.cat(samples).flatten(2) / input_scale
    patches = patches.reshape(len(patches), partition_count, -1).transpose(0, 1)
    patches = patches - patches.mean(1, keepdim=True)
    covariance = patches.mT @ patches / patches.shape[1]
    # Fewer samples per input give noisier correlations, which need more damping.
    damping = 0.01 + covariance.shape[1] / patches.shape[1] / 4
    variances = covariance.diagonal(dim1=1, dim2=2)
    variances += damping * variances.mean(1, keepdim=True) + 1 / 12
    return covariance


def round_with_gptq(weight: Tensor, hessians: Tensor, limit: int) -> Tensor:
    """Round `weight`, of shape (groups, filters, fan-in), to integers within `limit` (Frantar et al., 2023).

    Each input's rounding error is compensated by the weights of the inputs that `hessians` show to be correlated.
    """
    # With hessian = L D L', the optimal next weight is its own value plus the preceding errors, weighted by L.
    cholesky = torch.linalg.cholesky(hessians)
    feedback = (cholesky / cholesky.diagonal(dim1=1, dim2=2)[:, None]).numpy()
    unrounded = weight.mT.contiguous().numpy()
    errors = np.zeros_like(unrounded)
    for end in range(unrounded.shape[1], 0, -_GPTQ_BLOCK_SIZE):
        start = max(end - _GPTQ_BLOCK_SIZE, 0)
        compensation = torch.from_numpy(feedback[:, end:, start:end]).mT @ torch.from_numpy(errors[:, end:])
        targets = unrounded[:, start:end] + compensation.numpy()
        for row in reversed(range(start, end)):
            target = targets[:, row - start] + np.einsum("gk,gkf->gf", feedback[:, row:end, row], errors[:, row:end])
            errors[:, row] = unrounded[:, row] - np.clip(np.rint(target), -limit, limit)
    return torch.from_numpy(unrounded - errors).round().mT.contiguous()
