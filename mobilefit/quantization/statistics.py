"""Calibration: observes each channel's range and its sensitivity to noise, in one pass over the images."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mobilefit.networks.graph import Array, Graph, Node
from mobilefit.networks.ops import Flatten, Softmax
from mobilefit.progress import track_progress
from mobilefit.tasks import DEFAULT_TASK, Task
from mobilefit.training.executor import Executor, apply_clamp, flatten_positions, run_op
from mobilefit.training.torch_runtime import retain_freed_memory

_SAMPLE_COUNT = 512


@dataclass(frozen=True)
class ChannelStatistics:
    """Statistics of one tensor before its clamp. The last axis is channels, and extremes and means are per image."""

    minima: Tensor
    maxima: Tensor
    means: Tensor
    samples: Tensor
    """The values at a few random positions of each image."""
    variance: Tensor
    """After the clamp."""
    curvature: Tensor
    """Twice the KL divergence that unit-variance noise on every element causes."""
    active_curvature: Tensor
    """The same for unclamped elements only. Clamped elements are exact in int8."""
    headroom: float
    """How far unseen images may exceed the largest peak, in units of its distance from the median peak."""

    def apply_gain(self, gain: Tensor | float) -> ChannelStatistics:
        minima, maxima, means, samples = (x * gain for x in (self.minima, self.maxima, self.means, self.samples))
        second_order = self.variance * gain**2, self.curvature / gain**2, self.active_curvature / gain**2
        return ChannelStatistics(minima, maxima, means, samples, *second_order, self.headroom)

    def add_shift(self, shift: Tensor) -> ChannelStatistics:
        minima, maxima, means, samples = (x + shift for x in (self.minima, self.maxima, self.means, self.samples))
        return replace(self, minima=minima, maxima=maxima, means=means, samples=samples)

    def select_channels(self, channels: Array) -> ChannelStatistics:
        tensors = {name: value[..., channels] for name, value in vars(self).items() if isinstance(value, Tensor)}
        return ChannelStatistics(**tensors, headroom=self.headroom)


Statistics = dict[str, ChannelStatistics]


def get_logit_names(graph: Graph) -> tuple[str, ...]:
    """Return `graph`'s outputs, with the input of the softmax in place of any that holds probabilities."""

    def skip_softmax(name: str) -> str:
        node = graph[graph[name].inputs[0]] if isinstance(graph[name].op, Flatten) else graph[name]
        return node.inputs[0] if isinstance(node.op, Softmax) else name

    return tuple(map(skip_softmax, graph.outputs))


@retain_freed_memory()
def collect_statistics(
    graph: Graph,
    batches: Iterable[Sequence[Tensor]],
    image_count: int,
    gradient_count: int,
    headroom: float = 0.0,
    task: Task = DEFAULT_TASK,
) -> Statistics:
    """Observe `graph` on the `image_count` images of `batches`, and store `headroom` in the result.

    Only the first `gradient_count` images, rounded up to whole batches, get a backward pass from the loss of `task`.
    """
    observer = _Observer(Graph(graph.nodes, get_logit_names(graph)), image_count)
    generator, remaining_batches, gradient_end = torch.Generator().manual_seed(0), iter(batches), 0
    for index in track_progress(range(image_count), "Calibrating"):
        if index < observer.batch_slice.stop:
            continue
        batch = next(remaining_batches)
        observer.batch_slice = slice(index, index + len(batch[0]))
        with torch.set_grad_enabled(index < gradient_count):
            outputs = observer(*(x.detach().requires_grad_() for x in batch))
            if index < gradient_count:
                torch.autograd.backward(task.sample_curvature_probe(outputs, generator))
                gradient_end = observer.batch_slice.stop
    for buffers in observer.observations.values():
        buffers["samples"] = buffers["samples"].flatten(0, 1)
        for field in "variance", "curvature", "active_curvature":
            buffers[field] = _compute_winsorized_mean(buffers[field][:gradient_end])
    return {name: ChannelStatistics(**buffers, headroom=headroom) for name, buffers in observer.observations.items()}


class _Observer(Executor):
    def __init__(self, graph: Graph, image_count: int) -> None:
        super().__init__(graph)
        self.batch_slice, self.generator = slice(0, 0), torch.Generator().manual_seed(0)
        # Preallocated: small allocations between large feature maps would fragment the heap.
        fields = "minima", "maxima", "means", "variance", "curvature", "active_curvature"
        self.observations: dict[str, dict[str, Tensor]] = {}
        for name, (width, *_) in graph.shapes.items():
            self.observations[name] = {field: torch.zeros(image_count, width) for field in fields}
            self.observations[name]["samples"] = torch.zeros(image_count, math.ceil(_SAMPLE_COUNT / image_count), width)

    def run_node(self, node: Node, inputs: Sequence[Tensor]) -> Tensor:
        unclamped = run_op(node.op, self.weights[node.name], inputs, clamp=False)
        output = apply_clamp(node.op, unclamped)
        buffers = {field: buffer[self.batch_slice] for field, buffer in self.observations[node.name].items()}
        rows = flatten_positions(unclamped.detach())
        torch.amin(rows, 1, out=buffers["minima"])
        torch.amax(rows, 1, out=buffers["maxima"])
        torch.mean(rows, 1, out=buffers["means"])
        positions = torch.randint(rows.shape[1], buffers["samples"].shape[:2], generator=self.generator)
        buffers["samples"].copy_(rows[torch.arange(len(rows))[:, None], positions])
        if output.requires_grad:
            rows = flatten_positions(output.detach())
            torch.mean((rows - rows.mean((0, 1))).square_(), 1, out=buffers["variance"])
            _register_curvature_hook(output, buffers["curvature"])
            _register_curvature_hook(unclamped, buffers["active_curvature"])
        return output


def _register_curvature_hook(value: Tensor, buffer: Tensor) -> None:
    def record_curvature(gradient: Tensor) -> None:
        torch.sum(flatten_positions(gradient).square(), 1, out=buffer)

    value.register_hook(record_curvature)  # type: ignore[no-untyped-call]


def _compute_winsorized_mean(per_image: Tensor) -> Tensor:
    """Average over images, after scaling down those whose total exceeds the third quartile."""
    totals = per_image.sum(1, keepdim=True) + 1e-30
    return (per_image * (totals.quantile(0.75) / totals).clamp(max=1)).mean(0)
