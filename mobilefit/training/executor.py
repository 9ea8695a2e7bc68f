"""Runs any float graph in torch."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mobilefit.data.modalities import InputTransform, Records
from mobilefit.data.preprocess import Pixels, Preprocess
from mobilefit.networks import ops
from mobilefit.networks.graph import Graph, Node

Weights = Mapping[str, Tensor]
ForwardHook = Callable[[Node, Tensor], Tensor]
"""A forward hook: takes a node and its output, and returns the tensor to pass to its consumers."""

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "relu6": F.relu6,
    "hard_swish": F.hardswish,
    "hard_sigmoid": F.hardsigmoid,
    "sigmoid": torch.sigmoid,
    "swish": F.silu,
    "tanh": torch.tanh,
}


def _run_convolution(op: ops.Convolution, weights: Weights, x: Tensor) -> Tensor:
    weight, bias = weights["weight"], weights.get("bias")
    groups = op.groups if isinstance(op, ops.Conv) else len(weight)
    if op.kernel == op.stride == 1 and op.padding in (0, "same") and (groups == 1 or isinstance(op, ops.Depthwise)):
        # Several times faster than torch's convolution kernels on a CPU, especially in the backward pass.
        if isinstance(op, ops.Conv):
            return F.linear(x.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)
        gain = weight.view(-1, 1, 1)
        return x * gain if bias is None else torch.addcmul(bias.view(-1, 1, 1), x, gain)
    if groups == op.dilation == 1 and op.padding == 0 and x.shape[2:] == weight.shape[2:]:
        # A dense layer, whose weights torch's convolution would reorder on every call.
        return F.linear(x.flatten(1), weight.flatten(1), bias)[:, :, None, None]
    if op.padding == "same":
        x = pad_input(op, x)
    return F.conv2d(x, weight, bias, op.stride, 0 if op.padding == "same" else op.padding, op.dilation, groups)


def pad_input(op: ops.Window, x: Tensor, value: float = 0.0) -> Tensor:
    pads = (*op.compute_pads(x.shape[3]), *op.compute_pads(x.shape[2]))
    return F.pad(x, pads, value=value) if any(pads) else x


def _run_max_pool(op: ops.MaxPool, weights: Weights, x: Tensor) -> Tensor:
    if op.padding != "same" and op.padding <= op.kernel // 2:
        return F.max_pool2d(x, op.kernel, op.stride, op.padding, op.dilation, op.ceil_mode)
    return F.max_pool2d(pad_input(op, x, -math.inf), op.kernel, op.stride, dilation=op.dilation)


def _run_average_pool(op: ops.AveragePool, weights: Weights, x: Tensor) -> Tensor:
    def compute_window_means(y: Tensor) -> Tensor:
        if op.dilation == 1:
            return F.avg_pool2d(y, op.kernel, op.stride)
        kernel = y.new_full((y.shape[1], 1, op.kernel, op.kernel), 1 / op.kernel**2)
        return F.conv2d(y, kernel, None, op.stride, 0, op.dilation, len(kernel))

    height, width = x.shape[2:]
    means = compute_window_means(pad_input(op, x))
    pads, counted = (
        (*op.compute_pads(width), *op.compute_pads(height)),
        (*op.compute_divisor_pads(width), *op.compute_divisor_pads(height)),
    )
    if pads == counted:
        return means
    ones = F.pad(x.new_ones(1, 1, height, width), counted, value=1.0)
    fractions = compute_window_means(F.pad(ones, [pad - inner for pad, inner in zip(pads, counted, strict=True)]))
    return means / fractions.clamp(min=0.5 / op.kernel**2)


def _run_resize(op: ops.Resize, weights: Weights, x: Tensor) -> Tensor:
    sizes = op.infer_shape(tuple(x.shape[1:]))[1:]
    if op.coordinates != "asymmetric":
        return F.interpolate(x, sizes, mode="bilinear", align_corners=op.coordinates == "align_corners")
    for axis, size in enumerate(sizes, 2):
        numerators, last_index = torch.arange(size, device=x.device) * x.shape[axis], x.shape[axis] - 1
        nearest = x.index_select(axis, numerators // size)
        if op.mode == "bilinear":
            fraction = (numerators % size / size).to(x.dtype).view(-1, *[1] * (3 - axis))
            x = nearest + fraction * (x.index_select(axis, (numerators // size + 1).clamp(max=last_index)) - nearest)
        else:
            x = nearest
    return x


def _run_shuffle(op: ops.Shuffle, weights: Weights, x: Tensor) -> Tensor:
    # Preserves the channels-last memory layout.
    groups = x.movedim(1, 3).reshape(len(x), *x.shape[2:], op.groups, -1)
    return groups.transpose(3, 4).flatten(3).movedim(3, 1)


def _run_per_anchor(op: ops.PerAnchor, weights: Weights, *feature_maps: Tensor) -> Tensor:
    return torch.cat([x.movedim(1, 3).reshape(len(x), -1, op.values) for x in feature_maps], 1).transpose(1, 2)


def _run_batch_norm(op: ops.BatchNorm, weights: Weights, x: Tensor) -> Tensor:
    statistics = weights["running_mean"], weights["running_var"]
    return F.batch_norm(x, *statistics, weights["weight"], weights["bias"], eps=op.epsilon)


KERNELS: dict[type[ops.Op], Callable[..., Tensor]] = {
    ops.Input: lambda op, weights, x: x,
    ops.Conv: _run_convolution,
    ops.Depthwise: _run_convolution,
    ops.BatchNorm: _run_batch_norm,
    ops.Activation: lambda op, weights, x: ACTIVATIONS[op.kind](x),
    ops.Dropout: lambda op, weights, x: x,
    ops.Add: lambda op, weights, x, y: x + y,
    ops.Mul: lambda op, weights, x, y: x * y,
    ops.Offset: lambda op, weights, x: x + op.amount,
    # Channels-last, or its gradient would be channels-first and slow down every preceding layer.
    ops.GlobalPool: lambda op, weights, x: x.movedim(1, 3).mean((1, 2))[:, :, None, None],
    ops.MaxPool: _run_max_pool,
    ops.AveragePool: _run_average_pool,
    ops.Pad: lambda op, weights, x: F.pad(x, (op.left, op.right, op.top, op.bottom)),
    ops.Resize: _run_resize,
    ops.Concat: lambda op, weights, *inputs: torch.cat(inputs, 1),
    ops.Slice: lambda op, weights, x: x[:, op.start : op.stop],
    ops.Shuffle: _run_shuffle,
    ops.Softmax: lambda op, weights, x: x.softmax(1),
    ops.LeakyRelu: lambda op, weights, x: F.leaky_relu(x, op.slope),
    ops.Clip: lambda op, weights, x: F.hardtanh(x, *op.limits),
    ops.Flatten: lambda op, weights, x: x.flatten(1),
    ops.PerAnchor: _run_per_anchor,
}


def run_op(op: ops.Op, weights: Weights, inputs: Sequence[Tensor], *, clamp: bool = True) -> Tensor:
    """Apply `op` with `weights` to `inputs`. `clamp=False` skips its fused clamp."""
    value = KERNELS[type(op)](op, weights, *inputs)
    return apply_clamp(op, value) if clamp else value


def apply_clamp(op: ops.Op, value: Tensor) -> Tensor:
    clamp = ops.get_clamp(op)
    return value if clamp == ops.NO_CLAMP else F.hardtanh(value, *clamp)


def to_tensor(array: Any) -> Tensor:
    return torch.from_numpy(np.array(array, np.float32))


def flatten_positions(value: Tensor) -> Tensor:
    """Reshape `value` to (images, positions, channels). A view, since feature maps are channels-last in memory."""
    return value.movedim(1, -1).reshape(len(value), -1, value.shape[1])


def get_weights(node: Node) -> dict[str, Tensor]:
    return {key: to_tensor(weight) for key, weight in node.weights.items()}


def preprocess_images(pixels: Pixels, preprocess: Preprocess) -> Tensor:
    return torch.from_numpy(preprocess.normalize(pixels))


def preprocess_records(records: Records, feed: InputTransform) -> list[Tensor]:
    return list(map(torch.from_numpy, feed.to_inputs(records)))


class Executor(nn.Module):
    """Runs `graph` in inference mode. Subclasses override `run_node`, to train or to simulate int8."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        self.weights = {node.name: get_weights(node) for node in graph.nodes}

    def run_node(self, node: Node, inputs: Sequence[Tensor]) -> Tensor:
        return run_op(node.op, self.weights[node.name], inputs)

    def forward(self, *inputs: Tensor, visit: ForwardHook | None = None) -> list[Tensor]:
        graph_inputs = dict(zip(self.graph.inputs, inputs, strict=True))
        values: dict[str, Tensor] = {}
        for node in self.graph.nodes:
            value = self.run_node(node, [values[name] for name in node.inputs] or [graph_inputs[node.name]])
            values[node.name] = visit(node, value) if visit else value
            for name in self.graph.get_released_tensors(node):
                del values[name]
        return [values[name] for name in self.graph.outputs]
