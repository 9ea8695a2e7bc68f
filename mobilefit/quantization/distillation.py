"""Quantization-aware distillation: learns scales, biases and weight rounding from the float graph, without labels."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from mobilefit.encoding import stored_as
from mobilefit.export.int8_constraints import find_qparams_groups, get_fixed_qparams
from mobilefit.networks.graph import Array, Graph, Node
from mobilefit.networks.ops import ACTIVATION_CLAMPS, NO_CLAMP, Convolution, Input, Mul, Offset, get_clamp
from mobilefit.progress import logger
from mobilefit.quantization.affine import build_integer_node, dequantize_weights, get_qparams
from mobilefit.quantization.calibration import CalibrationConfig
from mobilefit.quantization.plan import QuantizationPlan
from mobilefit.quantization.statistics import get_logit_names
from mobilefit.quantization.swish_rescaling import ExactSwishExecutor
from mobilefit.tasks import DEFAULT_TASK, Task
from mobilefit.training.executor import Executor, run_op
from mobilefit.training.optimizers import ScheduledOptimizer
from mobilefit.training.torch_runtime import retain_freed_memory

# Peak learning rates, in quantization steps of the weight and of the layer's output. A quantized weight changes only
# when its latent value crosses a rounding threshold, which filters out gradient noise.
_WEIGHT_LEARNING_RATE, _BIAS_LEARNING_RATE = 0.018, 0.003
_LOG_GAIN_LEARNING_RATE, _LOG_SCALE_LEARNING_RATE = 2e-4, 5e-4
_FEATURE_LOSS_WEIGHT = 0.2


@stored_as("DistillationState", "parameters optimizer steps_done progress")
@dataclass(frozen=True)
class DistillationState:
    parameters: tuple[Array, ...] = ()
    optimizer: Mapping[str, Array] = field(default_factory=dict)
    steps_done: int = 0
    progress: float = 0.0
    """Through the learning rate schedule, from 0 to 1."""

    @property
    def is_done(self) -> bool:
        return self.progress > 1 - 1e-9


@torch.enable_grad()
@retain_freed_memory()
def distill_graph(
    plan: QuantizationPlan,
    student: Graph,
    load_batch: Callable[[int], Sequence[Tensor]],
    steps: int,
    weight_limit: int,
    config: CalibrationConfig,
    task: Task = DEFAULT_TASK,
) -> Graph:
    """Train `student`, the int8 graph of `plan`, on `load_batch(step)` for `steps`, with |weights| <= `weight_limit`.

    `config` has the deadline and the step cache. Returns `student` itself if the deadline allows no step.
    """
    # The key covers the student, since a resumed run may round differently, as with another thread count.
    step_name = f"distillation {student.fingerprint} {steps}"
    state = (config.step_cache and config.step_cache.read_step(step_name)) or DistillationState()
    if config.deadline.is_expired and not state.steps_done:
        return student
    logit_names = get_logit_names(student)
    teacher = ExactSwishExecutor(Graph(plan.graph.nodes, logit_names), plan.rescalings)
    simulator = _FakeQuantExecutor(Graph(student.nodes, logit_names), weight_limit)
    block_outputs = {node.block: node.name for node in plan.graph.nodes if node.block}.values()
    feature_names = {name for name in block_outputs if len(plan.graph.shapes[name]) == 3 and name not in logit_names}

    def compute_loss(step: int) -> Tensor:
        inputs = load_batch(step)
        teacher_features: dict[str, Tensor] = {}
        feature_losses = []

        def record_feature(node: Node, value: Tensor) -> Tensor:
            return teacher_features.setdefault(node.name, value) if node.name in feature_names else value

        def compare_feature(node: Node, quantized: Tensor) -> Tensor:
            if node.name in feature_names:
                error = quantized * simulator.get_scale(node.name) - teacher_features[node.name]
                feature_losses.append(error.square().mean((2, 3)) @ plan.statistics[node.name].curvature)
            return quantized

        with torch.no_grad():
            teacher_logits = teacher(*inputs, visit=record_feature)
        outputs = simulator(*inputs, visit=compare_feature)
        loss = _FEATURE_LOSS_WEIGHT * sum(feature_losses, torch.zeros(())) / max(len(feature_losses), 1)
        logits = [output * simulator.get_scale(name) for name, output in zip(logit_names, outputs, strict=True)]
        loss = loss + task.compute_divergence_loss(teacher_logits, logits)
        # The square root stops outlier images from dominating the gradient.
        return (loss + 1e-4).sqrt().mean()

    parameter_groups = [
        (list(simulator.latent_weights.values()), _WEIGHT_LEARNING_RATE),
        (list(simulator.log_gains.values()), _LOG_GAIN_LEARNING_RATE),
        (list(simulator.biases.values()), _BIAS_LEARNING_RATE),
        (list(dict.fromkeys(simulator.log_scales.values())), _LOG_SCALE_LEARNING_RATE),
    ]
    optimizer = ScheduledOptimizer(parameter_groups)
    optimizer.load_state(state.optimizer)
    for parameter, value in zip(optimizer.parameters, state.parameters, strict=False):
        parameter.data.copy_(torch.tensor(value))
    while not state.is_done:
        state = _train_interval(compute_loss, optimizer, state, steps, config)
        if config.step_cache:
            config.step_cache.write_step(step_name, replace(state, optimizer={}) if state.is_done else state)
        logger.info(f"Distilling: {state.progress:.0%} done, {state.steps_done} steps")
    with torch.no_grad():
        return Graph(simulator.to_integer_graph().nodes, student.outputs)


def _train_interval(
    compute_loss: Callable[[int], Tensor],
    optimizer: ScheduledOptimizer,
    state: DistillationState,
    steps: int,
    config: CalibrationConfig,
) -> DistillationState:
    """Train for `config.save_interval_s`. If `steps` would end after the deadline, each advances the schedule more."""
    start_time, first_step, step_s = time.monotonic(), state.steps_done, 0.0
    while True:
        affordable_steps = config.deadline.remaining_s / step_s if step_s else math.inf
        stride = max(1 / steps, (1 - state.progress) / max(affordable_steps, 1))
        optimizer.begin_step(state.progress, state.progress + stride)
        torch.autograd.backward(compute_loss(state.steps_done))
        for adam in optimizer.optimizers:
            adam.step()
        progress = 1.0 if config.deadline.is_expired else min(state.progress + stride, 1.0)
        state = replace(state, steps_done=state.steps_done + 1, progress=progress)
        elapsed_s = time.monotonic() - start_time
        step_s = elapsed_s / (state.steps_done - first_step)
        if state.is_done or elapsed_s >= config.save_interval_s:
            parameters = tuple(parameter.detach().numpy() for parameter in optimizer.parameters)
            return replace(state, parameters=parameters, optimizer=optimizer.get_state())


def _round_straight_through(value: Tensor, low: float, high: float) -> Tensor:
    value = F.hardtanh(value, low, high)
    value.data.round_()
    return value


def _has_learnable_scale(graph: Graph, node: Node) -> bool:
    """False for a range that implements a clamp, a kernel's fixed scale, and the graph's inputs and outputs."""
    is_clamped = get_clamp(node.op) not in (NO_CLAMP, ACTIVATION_CLAMPS["relu"])
    return not (is_clamped or get_fixed_qparams(node.op) or isinstance(node.op, Input) or node.name in graph.outputs)


class _FakeQuantExecutor(Executor):
    """Simulates an int8 graph differentiably. Its tensors hold quantized values minus the zero point."""

    def __init__(self, graph: Graph, weight_limit: int) -> None:
        super().__init__(graph)
        self.weight_limit = weight_limit
        layers = [node for node in graph.nodes if isinstance(node.op, Convolution)]
        self.latent_weights = {node.name: self.weights[node.name]["weight"] for node in layers}
        self.log_gains = {name: torch.zeros(len(weight)) for name, weight in self.latent_weights.items()}
        self.biases = {node.name: dequantize_weights(graph, node)["bias"] / get_qparams(node).scale for node in layers}
        self.log_scales: dict[str, Tensor] = {}
        for names in find_qparams_groups(graph):
            if all(_has_learnable_scale(graph, graph[name]) for name in names):
                self.log_scales |= dict.fromkeys(names, torch.zeros(()))

    def get_scale(self, name: str) -> Tensor:
        return get_qparams(self.graph[name]).scale * self.log_scales.get(name, torch.zeros(())).exp()

    def _quantize_layer(self, node: Node) -> tuple[Tensor, Tensor, Tensor]:
        limit = self.weight_limit + 0.49
        quantized_weight = _round_straight_through(self.latent_weights[node.name], -limit, limit)
        weight_scale = self.weights[node.name]["weight_scale"] * self.log_gains[node.name].exp()
        return quantized_weight, weight_scale, self.biases[node.name] * get_qparams(node).scale

    def run_node(self, node: Node, inputs: Sequence[Tensor]) -> Tensor:
        scale, qparams = self.get_scale(node.name), get_qparams(node)
        if isinstance(node.op, Convolution):
            # Folding all scales into the weights saves two passes over the feature maps.
            quantized_weight, weight_scale, bias = self._quantize_layer(node)
            multiplier = weight_scale * self.get_scale(node.inputs[0]) / scale
            weights = {"weight": quantized_weight * multiplier.view(-1, 1, 1, 1), "bias": bias / scale}
            value = run_op(node.op, weights, inputs, clamp=False)
        elif isinstance(node.op, Mul):
            smaller, larger = sorted(inputs, key=Tensor.numel)
            value = larger * (smaller * (self.get_scale(node.inputs[0]) * self.get_scale(node.inputs[1]) / scale))
        elif isinstance(node.op, Offset):
            value = torch.addcmul(node.op.amount / scale, inputs[0], self.get_scale(node.inputs[0]) / scale)
        else:
            dequantized = [x * self.get_scale(name) for x, name in zip(inputs, node.inputs, strict=False)] or inputs
            value = run_op(node.op, {}, dequantized, clamp=False) / scale
        low, high = (qparams.quantize(limit) - qparams.zero_point for limit in get_clamp(node.op))
        return _round_straight_through(value, low, high)

    def to_integer_graph(self) -> Graph:
        nodes = self.graph.nodes
        qparams = {node: replace(get_qparams(node), scale=float(self.get_scale(node.name))) for node in nodes}
        graph = self.graph.replace_nodes(replace(node, quantization=qparams[node]) for node in nodes)
        layers = ((graph[name], self._quantize_layer(self.graph[name])) for name in self.latent_weights)
        return graph.replace_nodes(build_integer_node(graph, node, *weights) for node, weights in layers)
