"""Runs an unlowered graph with trainable weights."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from mobilefit.networks.graph import Graph, Node, replace_weights
from mobilefit.networks.ops import ACTIVATION_CLAMPS, Activation, BatchNorm, Conv, Convolution, Depthwise, Dropout, Op
from mobilefit.training.executor import Executor, run_op
from mobilefit.training.linear_head import get_classifier_node

_PARAMETER_KEYS = ("weight", "bias")


class TrainableGraph(Executor):
    """Trains `graph` on `device`, except the `frozen` nodes. Folds batch norms unless `update_batch_norms`."""

    def __init__(
        self, graph: Graph, device: torch.device, update_batch_norms: bool, frozen: Collection[str] = ()
    ) -> None:
        super().__init__(graph)
        for weights in self.weights.values():
            weights |= {key: weight.contiguous().to(device) for key, weight in weights.items()}
        self.trainable_nodes = [node for node in graph.nodes if node.weights and node.name not in frozen]
        norm_names = {node.name for node in self.trainable_nodes if isinstance(node.op, BatchNorm)}
        self._updated_norms = norm_names if update_batch_norms else set()
        self._folded_norms = {
            node.name: consumers[0]
            for node in graph.nodes
            if isinstance(node.op, Convolution) and node.name not in graph.outputs
            if len(consumers := graph.consumers[node.name]) == 1 and isinstance(consumers[0].op, BatchNorm)
            if consumers[0].name not in self._updated_norms
        }
        convolution_outputs = {node.name for node in graph.nodes if isinstance(node.op, Convolution)}
        convolution_outputs |= {norm.name for norm in self._folded_norms.values()}
        self._in_place_clamps = self.find_in_place_clamps(convolution_outputs)

    def find_in_place_clamps(self, producer_names: Collection[str]) -> dict[str, tuple[float, float]]:
        """Return the limits of the clamps that can overwrite a node in `producer_names`, as its only consumer."""
        graph = self.graph
        return {
            node.name: ACTIVATION_CLAMPS[node.op.kind]
            for node in graph.nodes
            if isinstance(node.op, Activation)
            and node.op.kind in ACTIVATION_CLAMPS
            and node.inputs[0] in producer_names
            if len(graph.consumers[node.inputs[0]]) == 1 and node.inputs[0] not in graph.outputs
        }

    def get_node_parameters(self, node: Node) -> list[Tensor]:
        return [weight for key, weight in self.weights[node.name].items() if key in _PARAMETER_KEYS]

    def get_muon_parameters(self) -> list[Tensor]:
        """Return the trainable weights of the convolutions with over 3 input channels, except the output layers."""
        output_layers = {name for output in self.graph.outputs for name in self.graph[output].inputs}
        output_layers.add(get_classifier_node(self.graph).name)
        hidden = (node for node in self.trainable_nodes if isinstance(node.op, Conv) and node.name not in output_layers)
        filters = (self.weights[node.name]["weight"] for node in hidden)
        return [weight for weight in filters if weight.shape[1] > 3]

    def run_node(self, node: Node, inputs: Sequence[Tensor]) -> Tensor:
        weights = self.weights[node.name]
        if node.name in self._in_place_clamps:
            return _clamp_in_place(inputs[0], *self._in_place_clamps[node.name])
        if isinstance(node.op, Dropout):
            return F.dropout(inputs[0], node.op.rate, self.training)
        if isinstance(node.op, BatchNorm):
            if node.inputs[0] in self._folded_norms:
                return inputs[0]
            if node.name in self._updated_norms and self.training:
                mean, variance, gain, bias = (weights[key] for key in ("running_mean", "running_var", *_PARAMETER_KEYS))
                return F.batch_norm(inputs[0], mean, variance, gain, bias, True, 0.1, node.op.epsilon)
        if node.name in self._folded_norms:
            weights = self._fold_batch_norm(weights, self._folded_norms[node.name])
        if torch.is_grad_enabled() and _is_slow_in_bfloat16(node.op, inputs[0]):
            with torch.autocast("cpu", enabled=False):
                return run_op(node.op, weights, [inputs[0].float()]).bfloat16()
        return run_op(node.op, weights, inputs)

    def _fold_batch_norm(self, weights: dict[str, Tensor], norm: Node) -> dict[str, Tensor]:
        assert isinstance(norm.op, BatchNorm)
        norm_weights = self.weights[norm.name]
        gain = norm_weights["weight"] * torch.rsqrt(norm_weights["running_var"] + norm.op.epsilon)
        bias = norm_weights["bias"] + (weights.get("bias", 0.0) - norm_weights["running_mean"]) * gain
        return {"weight": weights["weight"] * gain.view(-1, 1, 1, 1), "bias": bias}

    def to_graph(self) -> Graph:
        nodes = []
        for node in self.trainable_nodes:
            weights = {key: tensor.detach().cpu().numpy().copy() for key, tensor in self.weights[node.name].items()}
            nodes.append(replace_weights(node, **weights))
        return self.graph.replace_nodes(nodes)

    def get_running_statistics(self) -> list[Tensor]:
        """Return the running means and variances that training updates."""
        norms = (self.weights[name] for name in sorted(self._updated_norms))
        return [tensor for weights in norms for key, tensor in weights.items() if key not in _PARAMETER_KEYS]


class _ClampInPlace(torch.autograd.Function):
    """For a convolution's output, which its backward pass does not read. `hardtanh_` would copy it first."""

    @staticmethod
    def forward(context: Any, value: Tensor, low: float, high: float) -> Tensor:
        output = value.detach().clamp_(low, high)
        context.save_for_backward(output)
        context.limits = low, high
        return output

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return torch.ops.aten.hardtanh_backward(*gradients, *context.saved_tensors, *context.limits), None, None


_clamp_in_place: Callable[[Tensor, float, float], Tensor] = _ClampInPlace.apply


def calibrate_batch_norms(graph: Graph, names: Collection[str], inputs: Sequence[Tensor]) -> Graph:
    """Set the running statistics of `graph`'s batch norms in `names` from one batch of `inputs`, before freezing."""
    executor, calibrated_norms = Executor(graph), []

    def calibrate_consumers(node: Node, value: Tensor) -> Tensor:
        for norm in graph.consumers[node.name]:
            if isinstance(norm.op, BatchNorm) and norm.name in names:
                variance, mean = torch.var_mean(value, (0, 2, 3), correction=0)
                # A small feature map has few samples, which may underestimate a channel's variance.
                statistics = {"running_mean": mean, "running_var": variance + 0.1 * variance.mean()}
                executor.weights[norm.name] |= statistics
                calibrated_norms.append(replace_weights(norm, **{key: statistics[key].numpy() for key in statistics}))
        return value

    executor(*inputs, visit=calibrate_consumers)
    return graph.replace_nodes(calibrated_norms)


def _is_slow_in_bfloat16(op: Op, value: Tensor) -> bool:
    """oneDNN has no optimized bfloat16 backward kernel for these ops, and is up to 100 times slower than in float32."""
    is_unoptimized = isinstance(op, Depthwise) and (op.stride > 1 or op.kernel > 3 or op.dilation > 1)
    return is_unoptimized and value.is_cpu and value.dtype == torch.bfloat16
