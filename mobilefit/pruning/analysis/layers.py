"""Runs images through a float graph, and accumulates channel statistics for each layer."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mobilefit.data.datasets import open_evaluation_samples, shuffle_balanced
from mobilefit.data.images import iterate_batches
from mobilefit.export.lowering import fuse_ops
from mobilefit.networks import ops
from mobilefit.networks.graph import Array, Graph, Node
from mobilefit.networks.network import Network
from mobilefit.progress import track_progress
from mobilefit.pruning.analysis.moments import StreamingMoments, compute_effective_rank, compute_mean_correlation
from mobilefit.pruning.analysis.results import Analysis, LayerAnalysis
from mobilefit.training.batch_sizes import compute_inference_batch_size
from mobilefit.training.executor import Executor, apply_clamp, flatten_positions, preprocess_images, run_op

MAX_IMAGES = 512
_POSITIONS_PER_IMAGE = 64
# A least-squares fit to half of the samples has an excess error of about 2 / (_MIN_SAMPLES_PER_CHANNEL - 2).
_MIN_SAMPLES_PER_CHANNEL = 10
_CLAMP_NAMES = {clamp: name for name, clamp in ops.ACTIVATION_CLAMPS.items()} | {(0.0, 1.0): "hard_sigmoid"}


def analyze_channels(network: Network, data: Path) -> Analysis:
    network.require_preprocess()
    paths = [sample.path for sample in shuffle_balanced(open_evaluation_samples(data), seed=0)[:MAX_IMAGES]]
    executor = _ProbingExecutor(fuse_ops(network.graph), len(paths))
    batch_size = compute_inference_batch_size(network.graph)
    batches = iterate_batches(paths, network.preprocess, batch_size)
    with torch.inference_mode():
        for _ in track_progress(range(0, len(paths), batch_size), "Analyzing layers"):
            executor(preprocess_images(next(batches), network.preprocess))
    return Analysis(len(paths), tuple(probe.summarize_layer() for probe in executor.probes.values()))


class _ProbingExecutor(Executor):
    def __init__(self, graph: Graph, image_count: int) -> None:
        super().__init__(graph)
        self.probes = {
            node.name: _LayerProbe(graph, node, image_count)
            for node in graph.nodes
            if isinstance(node.op, ops.Convolution | ops.Add | ops.Concat) or _is_activation(node)
        }

    def run_node(self, node: Node, inputs: Sequence[Tensor]) -> Tensor:
        linear = run_op(node.op, self.weights[node.name], inputs, clamp=False)
        output = apply_clamp(node.op, linear)
        if probe := self.probes.get(node.name):
            probe.add_batch(inputs[0], linear if isinstance(node.op, ops.Clamped) else inputs[0], output)
        return output


class _LayerProbe:
    def __init__(self, graph: Graph, node: Node, image_count: int) -> None:
        self._node, self._activation = node, _get_activation_name(node.op)
        self._width, *spatial_shape = graph.shapes[node.name]
        self._position_count = math.prod(spatial_shape)
        self._generator = np.random.default_rng(0)
        self._min, self._max = torch.full([self._width], math.inf), torch.full([self._width], -math.inf)
        self._moments: dict[str, StreamingMoments] = {}
        sample_count = image_count * min(self._position_count, _POSITIONS_PER_IMAGE)
        if image_count < 2 or sample_count < _MIN_SAMPLES_PER_CHANNEL * self._width:
            return
        self._moments["output"] = StreamingMoments(self._width, self._width if self._activation else 0)
        fan_in, *input_spatial_shape = graph.shapes[node.inputs[0]]
        is_pointwise = isinstance(node.op, ops.Conv) and node.op.kernel == 1 and spatial_shape == input_spatial_shape
        if is_pointwise and self._width < fan_in:
            self._moments["projection"] = StreamingMoments(self._width, fan_in)
            if not self._activation and not any(map(_is_activation, graph.consumers[node.name])):
                self._moments["relu"] = StreamingMoments(self._width, self._width)

    def add_batch(self, inputs: Tensor, linear: Tensor, output: Tensor) -> None:
        """Accumulate the layer's `inputs` and its output before (`linear`) and after (`output`) the activation."""
        flattened = flatten_positions(output).flatten(0, 1)
        self._min = torch.minimum(self._min, flattened.amin(0))
        self._max = torch.maximum(self._max, flattened.amax(0))
        if not self._moments:
            return
        # Adjacent positions are strongly correlated, so large feature maps are subsampled.
        positions = self._generator.permutation(self._position_count)[:_POSITIONS_PER_IMAGE]

        def sample_positions(value: Tensor) -> Array:
            return flatten_positions(value)[:, positions].numpy()

        preactivation = sample_positions(linear)
        columns = {"output": [sample_positions(output), preactivation] if self._activation else [preactivation]}
        if "projection" in self._moments:
            columns["projection"] = [preactivation, sample_positions(inputs)]
            columns["relu"] = [np.maximum(preactivation, 0), preactivation]
        for name, moments in self._moments.items():
            samples = np.concatenate(columns[name], -1)
            for fold in range(min(2, len(samples))):
                moments.add_samples(fold, samples[fold::2].reshape(-1, samples.shape[-1]))

    def summarize_layer(self) -> LayerAnalysis:
        correlations = self._moments["output"].compute_correlations() if self._moments else None
        r_squared = {name: moments.compute_r_squared() for name, moments in self._moments.items()}
        return LayerAnalysis(
            layer=self._node.name,
            block=self._node.block,
            kind=type(self._node.op).__name__,
            activation=self._activation,
            width=self._width,
            dead_channels=int((self._min == self._max).sum()),
            correlation=None if correlations is None else compute_mean_correlation(correlations),
            effective_rank=None if correlations is None else compute_effective_rank(correlations),
            survives_projection=r_squared.get("projection"),
            survives_activation=r_squared.get("output"),
            would_survive_relu=r_squared.get("relu"),
        )


def _is_activation(node: Node) -> bool:
    """Whether `node` is a standalone activation, which could not be fused into its producer."""
    return isinstance(node.op, ops.Activation | ops.LeakyRelu | ops.Offset) and bool(_get_activation_name(node.op))


def _get_activation_name(op: ops.Op) -> str | None:
    if isinstance(op, ops.Activation):
        return op.kind
    if isinstance(op, ops.LeakyRelu):
        return "leaky_relu"
    clamp = ops.get_clamp(op)
    return None if clamp == ops.NO_CLAMP else _CLAMP_NAMES.get(clamp, "clip")
