"""Reference implementations of the ops, using torch in float64, and helpers that list the kernels a runtime executes.

They are independent of mobilefit's executor, quantizer and padding arithmetic.
"""

import tempfile
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from torch.nn import functional as F

from mobilefit.export.model_writer import write_model
from mobilefit.export.runtimes import TfliteRuntime, open_runtime
from mobilefit.networks import ops
from mobilefit.networks.graph import Graph, QuantizationParams

_ACTIVATIONS = {"relu": F.relu, "relu6": F.relu6, "hard_swish": F.hardswish, "hard_sigmoid": F.hardsigmoid}
_ACTIVATIONS |= {"sigmoid": torch.sigmoid, "swish": F.silu, "tanh": torch.tanh}


def _compute_pads(op, x):
    if op.padding != "same":
        return [op.padding] * 4
    extent = op.dilation * (op.kernel - 1) + 1
    totals = [max(extent - (size % op.stride or op.stride), 0) for size in (x.shape[3], x.shape[2])]
    return [pad for total in totals for pad in (total // 2, total - total // 2)]


def _convolve(op, weights, x):
    groups = x.shape[1] if isinstance(op, ops.Depthwise) else op.groups
    return F.conv2d(
        F.pad(x, _compute_pads(op, x)), weights["weight"], weights.get("bias"), op.stride, 0, op.dilation, groups
    )


def _pool(op, weights, x):
    is_max = isinstance(op, ops.MaxPool)
    if op.padding != "same" and op.padding <= op.kernel // 2:
        if is_max:
            return F.max_pool2d(x, op.kernel, op.stride, op.padding, op.dilation, op.ceil_mode)
        if op.dilation == 1:
            return F.avg_pool2d(x, op.kernel, op.stride, op.padding, op.ceil_mode, op.counts_padding)
    assert op.padding == "same" or not op.ceil_mode
    x = F.pad(x, _compute_pads(op, x), value=-np.inf if is_max else 0 if op.counts_padding else np.nan)
    extent = op.dilation * (op.kernel - 1) + 1
    windows = x.unfold(2, extent, op.stride).unfold(3, extent, op.stride)[..., :: op.dilation, :: op.dilation]
    return windows.amax((4, 5)) if is_max else windows.nanmean((4, 5))


def _resize(op, weights, x):
    size = round(x.shape[2] * op.height_factor), round(x.shape[3] * op.width_factor)
    if op.mode == "nearest":
        return F.interpolate(x, size)
    if op.coordinates != "asymmetric":
        return F.interpolate(x, size, mode="bilinear", align_corners=op.coordinates == "align_corners")
    x = x.numpy()
    for axis, output_size in enumerate(size, 2):
        positions = np.arange(output_size) * x.shape[axis] / output_size
        x = np.apply_along_axis(partial(np.interp, positions, np.arange(x.shape[axis])), axis, x)
    return torch.tensor(x)


def _split_anchors(op, weights, *feature_maps):
    cells = [x[:, :, row, column] for x in feature_maps for row, column in np.ndindex(*x.shape[2:])]
    return torch.stack([anchor for cell in cells for anchor in cell.split(op.values, 1)], 2)


def _normalize_batch(op, weights, x):
    return F.batch_norm(
        x, weights["running_mean"], weights["running_var"], weights["weight"], weights["bias"], eps=op.epsilon
    )


TORCH = {
    ops.Input: lambda op, weights, x: x,
    ops.Conv: _convolve,
    ops.Depthwise: _convolve,
    ops.BatchNorm: _normalize_batch,
    ops.Activation: lambda op, weights, x: _ACTIVATIONS[op.kind](x),
    ops.Dropout: lambda op, weights, x: F.dropout(x, op.rate, training=False),
    ops.Add: lambda op, weights, x, y: torch.add(x, y),
    ops.Mul: lambda op, weights, x, y: torch.mul(x, y),
    ops.Offset: lambda op, weights, x: torch.add(x, op.amount),
    ops.GlobalPool: lambda op, weights, x: F.adaptive_avg_pool2d(x, 1),
    ops.MaxPool: _pool,
    ops.AveragePool: _pool,
    ops.Pad: lambda op, weights, x: F.pad(x, (op.left, op.right, op.top, op.bottom)),
    ops.Resize: _resize,
    ops.Concat: lambda op, weights, *inputs: torch.cat(inputs, 1),
    ops.Slice: lambda op, weights, x: torch.narrow(x, 1, op.start, op.stop - op.start),
    ops.Shuffle: lambda op, weights, x: F.channel_shuffle(x, op.groups),
    ops.Softmax: lambda op, weights, x: F.softmax(x, 1),
    ops.LeakyRelu: lambda op, weights, x: F.leaky_relu(x, op.slope),
    ops.Clip: lambda op, weights, x: torch.clamp(x, op.low, op.high),
    ops.Flatten: lambda op, weights, x: torch.flatten(x, 1),
    ops.PerAnchor: _split_anchors,
}


def _fake_quantize(value, qparams):
    scale, zero_point = qparams.scale, qparams.zero_point
    return ((value / scale).round() + zero_point).clamp(-128, 127).sub(zero_point) * scale


def compute_tensors(graph, inputs):
    """All tensors by name. An int8 node computes exactly on its dequantized inputs, then rounds once."""
    values = {name: torch.tensor(value).double() for name, value in zip(graph.inputs, inputs, strict=True)}
    for node in graph.nodes:
        weights = {role: torch.tensor(np.array(weight)).double() for role, weight in node.weights.items()}
        operands = [
            _fake_quantize(values[name], graph[name].quantization) if node.is_quantized else values[name]
            for name in node.inputs
        ]
        if "weight_scale" in weights:
            weights["weight"] *= weights["weight_scale"].view(-1, 1, 1, 1)
            weights["bias"] *= weights["weight_scale"] * graph[node.inputs[0]].quantization.scale
        value = TORCH[type(node.op)](node.op, weights, *(operands or [values[node.name]]))
        value = value.clamp(*ops.get_clamp(node.op))
        values[node.name] = _fake_quantize(value, node.quantization) if node.is_quantized else value
    return {name: value.numpy() for name, value in values.items()}


def compute_expected(graph, inputs):
    values = compute_tensors(graph, inputs)
    return [values[name] for name in graph.outputs]


def create_random_inputs(graph, seed=0):
    """Wide enough to extent both breakpoints of ReLU6 and hard-swish."""
    rng = np.random.default_rng(seed)
    return [
        np.float32(rng.integers(0, 256, (1, *op.shape)) if op.pixels else rng.normal(0, 3, (1, *op.shape)))
        for op in (graph[name].op for name in graph.inputs)
    ]


_FIXED_QPARAMS = dict.fromkeys((ops.Softmax(), ops.Activation("sigmoid")), QuantizationParams(1 / 256, -128))
_FIXED_QPARAMS[ops.Activation("tanh")] = QuantizationParams(1 / 128, 0)


def quantize_min_max(lowered, inputs, lowering, float_nodes=(), unconstrained=False):
    """Min-max quantization of all nodes except `float_nodes`. `unconstrained` ignores the kernels' required qparams."""
    values, nodes = compute_tensors(lowered, inputs), {}
    for node in lowered.nodes:
        value, weights = values[node.name], node.weights
        qparams = QuantizationParams.from_range(value.min(), max(value.max(), 0.5))
        if node.op in _FIXED_QPARAMS and not unconstrained:
            qparams = _FIXED_QPARAMS[node.op]
        elif isinstance(node.op, ops.DataMovementOp) and len(node.inputs) == 1 and not unconstrained:
            qparams = nodes[node.inputs[0]].quantization
        elif isinstance(node.op, ops.Input) and node.op.pixels:
            qparams = QuantizationParams(1.0, -128)
        if isinstance(node.op, ops.Convolution) and node.name not in float_nodes:
            scale = (np.abs(weights["weight"]).max((1, 2, 3)).clip(1e-3) / lowering.weight_limit).astype(np.float32)
            weights = {
                "weight": np.rint(weights["weight"] / scale[:, None, None, None]).astype(np.int8),
                "weight_scale": scale,
                "bias": np.rint(weights["bias"] / scale / nodes[node.inputs[0]].quantization.scale).astype(np.int32),
            }
        nodes[node.name] = replace(
            node, quantization=qparams, weights=weights, is_quantized=node.name not in float_nodes
        )
    return Graph(tuple(nodes.values()), lowered.outputs)


def run_file(graph, lowering, inputs):
    content = write_model(graph, lowering)
    if lowering.format == "onnx":
        onnx.checker.check_model(content, full_check=True)
    file_inputs = [
        np.ascontiguousarray(value.transpose(0, 2, 3, 1), np.uint8) if graph[name].op.pixels else value
        for name, value in zip(graph.inputs, inputs, strict=True)
    ]
    return open_runtime(content).run(*file_inputs)


def assert_close(actual_outputs, expected_outputs, range_fraction):
    for actual, reference in zip(actual_outputs, expected_outputs, strict=True):
        assert actual.shape == reference.shape
        np.testing.assert_allclose(actual, reference, rtol=0, atol=range_fraction * max(np.ptp(reference), 1))


def count_delegated_ops(content):
    """Count a TFLite file's ops by name, after checking that one XNNPACK partition spans its inputs to its outputs."""
    interpreter = TfliteRuntime(content).interpreter
    details = interpreter._get_ops_details()
    (partition,) = [op for op in details if op["op_name"] == "DELEGATE"]
    assert {tensor["index"] for tensor in interpreter.get_input_details()} <= set(partition["inputs"])
    assert {tensor["index"] for tensor in interpreter.get_output_details()} == set(partition["outputs"])
    return Counter(op["op_name"] for op in details if op is not partition)


def count_optimized_ops(content, **config_entries):
    """Count the kernels that ONNX Runtime executes after its graph optimizations."""
    with tempfile.TemporaryDirectory() as directory:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        for key, value in config_entries.items():
            options.add_session_config_entry(key, value)
        options.optimized_model_filepath = str(Path(directory, "optimized.onnx"))
        onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        return Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)
