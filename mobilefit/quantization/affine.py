"""Affine int8 quantization of activations, weights and biases."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mobilefit.networks.graph import Graph, Node, QuantizationParams
from mobilefit.training.executor import get_weights, to_tensor

# Half of the int32 accumulator's range is reserved for the sum of products.
_BIAS_LIMIT = 2**30
# XNNPACK rejects a convolution whose input_scale * weight_scale / output_scale is below 2^-32.
_MIN_REQUANTIZATION_SCALE = 2.0**-28


def get_qparams(node: Node) -> QuantizationParams:
    assert node.quantization
    return node.quantization


def quantize_tensor(value: Tensor, qparams: QuantizationParams) -> Tensor:
    return (value / qparams.scale).round_().add_(qparams.zero_point).clamp_(-128, 127).to(torch.int8)


def dequantize_tensor(quantized: Tensor, qparams: QuantizationParams) -> Tensor:
    return quantized.float().sub_(qparams.zero_point).mul_(qparams.scale)


def compute_weight_scales(graph: Graph, node: Node, weight_limit: int) -> Tensor:
    """Per-channel scales that map `node`'s weights to `weight_limit`, widened where a bias would overflow int32."""
    weight, bias = to_tensor(node.weights["weight"]), to_tensor(node.weights["bias"])
    min_bias_scale = (bias.abs() / _BIAS_LIMIT).clamp(min=_MIN_REQUANTIZATION_SCALE * get_qparams(node).scale)
    abs_max_scale = weight.flatten(1).abs().amax(1) / weight_limit
    return torch.maximum(abs_max_scale, min_bias_scale / get_qparams(graph[node.inputs[0]]).scale)


def build_integer_node(graph: Graph, node: Node, quantized_weight: Tensor, scale: Tensor, bias: Tensor) -> Node:
    """Return `node` of `graph` with `quantized_weight`, its per-channel `scale`, and the float `bias` in int32."""
    scaled_bias = bias.double() / (scale * get_qparams(graph[node.inputs[0]]).scale)
    weights = {
        "weight": quantized_weight.reshape(graph.get_weight_shape(node)).numpy().astype(np.int8),
        "weight_scale": scale.numpy(),
        "bias": scaled_bias.round().clamp(-1.5 * _BIAS_LIMIT, 1.5 * _BIAS_LIMIT).numpy().astype(np.int32),
    }
    return replace(node, weights=weights, is_quantized=True)


def dequantize_weights(graph: Graph, node: Node) -> dict[str, Tensor]:
    weights = get_weights(node)
    if "weight_scale" not in weights:
        return weights
    scale, input_scale = weights["weight_scale"], get_qparams(graph[node.inputs[0]]).scale
    return {"weight": weights["weight"] * scale.view(-1, 1, 1, 1), "bias": weights["bias"] * scale * input_scale}
