"""Runs the quantization stages in order of increasing cost, until the int8 model is close enough to the float one.

Equalization, GPTQ rounding and bias correction always run. Channel splitting, distillation and mixed precision follow.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from torch import Tensor

from mobilefit.data.modalities import Records
from mobilefit.data.photometric import MAX_EXTRA_SHIFT_DROP, has_images
from mobilefit.data.sample_stores import ImageStore
from mobilefit.export.lowering import HARD_SWISH, Lowering
from mobilefit.export.model_writer import write_model
from mobilefit.export.quantization_summary import LayerError, QuantizationSummary
from mobilefit.export.runtimes import compute_float_outputs, compute_raw_outputs
from mobilefit.networks.graph import Array, Graph
from mobilefit.networks.ops import Flatten
from mobilefit.progress import logger
from mobilefit.quantization.augmentation import AugmentedStore
from mobilefit.quantization.calibration import CalibrationConfig
from mobilefit.quantization.channel_splitting import split_outlier_channels
from mobilefit.quantization.distillation import distill_graph
from mobilefit.quantization.gate_selection import GateSelector, lower_with_depthwise_gates
from mobilefit.quantization.plan import QuantizationPlan, create_plan
from mobilefit.quantization.simplification import simplify_graph
from mobilefit.quantization.statistics import Statistics, collect_statistics
from mobilefit.quantization.weight_rounding import quantize_weights
from mobilefit.tasks import DEFAULT_TASK, Task
from mobilefit.training.batch_sizes import MAX_BATCH_SIZE, compute_batch_size, count_largest_tensor
from mobilefit.training.executor import preprocess_records

_RANGE_IMAGE_COUNT, _FAST_RANGE_IMAGE_COUNT = 128, 64
_GRADIENT_IMAGE_COUNT, _FAST_GRADIENT_IMAGE_COUNT = 64, 24
# Weight rounding holds a layer's activations for all of its images in memory.
_ROUNDING_IMAGE_COUNT, _MAX_ROUNDING_ELEMENTS = 64, 200_000_000
_RANGE_ITERATIONS, _FAST_RANGE_ITERATIONS = 200, 120
_HEADROOM, _IMAGE_HEADROOM, _LOW_DIVERSITY_HEADROOM = 0.5, 1.0, 2.0
_FULL_HEADROOM_DEPTH = 0.4
_DISTILLATION_ELEMENT_BUDGET, _DISTILLATION_MAC_BUDGET = 1.6e10, 2e12
_REPORTED_LAYER_COUNT = 8


@dataclass(frozen=True)
class _Candidate:
    plan: QuantizationPlan
    graph: Graph
    stages: tuple[str, ...]
    divergence: float = math.nan
    """On the selection images as they are."""
    mean_divergence: float = math.nan
    """On those and their augmented copies."""
    accuracy_drop: float = math.nan
    """The larger of the drop on the images, and that on the copies less `MAX_EXTRA_SHIFT_DROP`."""
    float_blocks: tuple[str, ...] = ()


class Quantizer:
    """Quantizes the float `graph` of `task` to int8 for `lowering`, with the images and limits of `config`."""

    def __init__(self, graph: Graph, lowering: Lowering, config: CalibrationConfig, task: Task = DEFAULT_TASK) -> None:
        self._graph, self._lowering, self._task, self._config = graph, lowering, task, config
        self._images, self._batch_size = AugmentedStore(config.images, config.sample_count), compute_batch_size(graph)
        self._train_indices, self._selection_indices = self._config.split_indices()
        self._range_indices = self._train_indices[: _FAST_RANGE_IMAGE_COUNT if config.fast else _RANGE_IMAGE_COUNT]
        max_image_count = max(MAX_BATCH_SIZE, _MAX_ROUNDING_ELEMENTS // count_largest_tensor(graph))
        self._rounding_indices = self._range_indices[: min(_ROUNDING_IMAGE_COUNT, max_image_count)]

    def _load_batches(self, indices: Sequence[int]) -> Iterator[list[Tensor]]:
        for batch in self._images.get_batches(self._batch_size, indices):
            yield preprocess_records(batch, self._images.input_transform)

    @cached_property
    def _statistics(self) -> Statistics:
        lowered, indices = lower_with_depthwise_gates(self._graph, self._lowering), self._range_indices
        gradient_image_count = _FAST_GRADIENT_IMAGE_COUNT if self._config.fast else _GRADIENT_IMAGE_COUNT
        is_image_model = isinstance(self._config.images, ImageStore)
        headroom = _IMAGE_HEADROOM if is_image_model else _HEADROOM
        headroom = _LOW_DIVERSITY_HEADROOM if self._config.has_low_diversity else headroom
        batches = self._load_batches(indices)
        statistics = collect_statistics(lowered, batches, len(indices), gradient_image_count, headroom, self._task)
        if not is_image_model:
            return statistics
        # Augmentation covers the edges and colors of the first layers, but not the objects that excite the later ones.
        return {
            name: replace(channels, headroom=headroom * min(1, index / len(statistics) / _FULL_HEADROOM_DEPTH))
            for index, (name, channels) in enumerate(statistics.items())
        }

    @cached_property
    def _float_logits(self) -> Array:
        return compute_float_outputs(self._graph, self._load_selection_batches(), self._images.input_transform)

    def _load_selection_batches(self) -> Iterator[Records]:
        """The selection images, and then augmented copies of half of them."""
        yield from self._config.images.get_batches(32, self._selection_indices)
        yield from self._images.get_batches(32, self._selection_indices[::2])

    def select_depthwise_gates(self, will_distill: bool) -> frozenset[str]:
        return GateSelector(self._graph, self._lowering, self._statistics).select_depthwise_gates(will_distill)

    def quantize(self, depthwise_gates: Collection[str] | None = None) -> tuple[Graph, QuantizationSummary]:
        """Return the int8 graph, with the shapes of `lower_graph(graph, lowering, depthwise_gates)`, and a summary.

        If `depthwise_gates` is None they are selected here, and on Arm backends the graph is simplified first.
        """
        graph, statistics, stages = self._graph, self._statistics, ["equalization", "rounding"]
        if depthwise_gates is None and self._lowering.is_arm:
            graph, statistics = simplify_graph(graph, statistics)
            if graph.macs < self._graph.macs:
                stages.insert(0, "simplification")
        selector = GateSelector(graph, self._lowering, statistics)
        if depthwise_gates is None:
            depthwise_gates = selector.select_depthwise_gates(will_distill=bool(self._selection_indices))
        iterations = _FAST_RANGE_ITERATIONS if self._config.fast else _RANGE_ITERATIONS
        plan = create_plan(selector.apply_gates(depthwise_gates), self._lowering.weight_limit, iterations, self._task)
        best = self._round_weights(plan, tuple(stages))
        if self._selection_indices:
            best = self._recover_accuracy(self._evaluate_candidate(best))
        total_divergence = sum(plan.divergences.values()) or 1.0
        worst_names = plan.rank_tensors()[:_REPORTED_LAYER_COUNT]
        errors = tuple(LayerError(name, 100 * plan.divergences[name] / total_divergence) for name in worst_names)
        description = f"{min(len(self._range_indices), len(self._config.images))} {self._config.description}"
        if has_images(self._images.input_transform):
            description += ", with exposure, contrast and color augmentation"
        return best.graph, QuantizationSummary(description, best.stages, errors, best.float_blocks)

    def _recover_accuracy(self, best: _Candidate) -> _Candidate:
        max_drop = self._config.max_drop

        def select_best(challenger: _Candidate) -> _Candidate:
            return min(best, self._evaluate_candidate(challenger), key=lambda candidate: candidate.mean_divergence)

        # Split channels add latency, so they are used only if the drop exceeds the limit.
        if best.accuracy_drop > max_drop:
            split_plan = split_outlier_channels(best.plan)
            best = select_best(self._round_weights(split_plan, (*best.stages, "channel splitting")))
        if best.accuracy_drop > max_drop or best.divergence > self._task.target_divergence:
            best = select_best(self._distill_candidate(best))
        if best.accuracy_drop > max_drop and self._config.allow_float:
            return self._search_mixed_precision(best) or best
        return best

    def _round_weights(
        self, plan: QuantizationPlan, stages: tuple[str, ...], float_blocks: tuple[str, ...] = ()
    ) -> _Candidate:
        block_nodes = (node for node in plan.graph.nodes if node.block in float_blocks)
        float_names = {node.name for node in block_nodes if not isinstance(node.op, Flatten)}
        batches = self._load_batches(self._rounding_indices)
        graph = quantize_weights(plan, batches, self._lowering, float_names, self._config.max_hessian_size)
        return _Candidate(plan, graph, stages, float_blocks=float_blocks)

    def _evaluate_candidate(self, candidate: _Candidate) -> _Candidate:
        graph, stage = candidate.graph, candidate.stages[-1]
        content = write_model(graph, self._lowering)
        logits = compute_raw_outputs(content, graph, self._load_selection_batches(), self._images.input_transform)
        reference, count = self._float_logits, len(self._selection_indices)
        drops = 100 * self._task.compute_expected_drops(reference, logits)
        accuracy_drop = float(max(drops[:count].mean(), drops[count:].mean() - MAX_EXTRA_SHIFT_DROP))
        divergence = self._task.compute_divergence(reference[:count], logits[:count])
        logger.info(f"int8 after {stage}: KL divergence {divergence:.4f} on {count} selection images")
        mean_divergence = self._task.compute_divergence(reference, logits)
        return replace(candidate, divergence=divergence, mean_divergence=mean_divergence, accuracy_drop=accuracy_drop)

    def _distill_candidate(self, candidate: _Candidate) -> _Candidate:
        graph = candidate.graph

        def load_batch(step: int) -> list[Tensor]:
            generator = np.random.default_rng(step)
            pixels = self._images.load(generator.choice(self._train_indices, self._batch_size).tolist())
            # Horizontal flips only: resampling changes the fine texture on which rounding errors depend.
            if isinstance(self._config.images, ImageStore):
                flipped = slice(generator.integers(2) if len(pixels) == 1 else 0, None, 2)
                pixels[flipped] = pixels[flipped, :, ::-1]
            return preprocess_records(pixels, self._images.input_transform)

        # A native hard-swish takes as long to simulate as a gate and a Mul.
        element_count = sum(math.prod(graph.shapes[node.name]) * (1 + (node.op == HARD_SWISH)) for node in graph.nodes)
        image_budget = min(_DISTILLATION_ELEMENT_BUDGET / element_count, _DISTILLATION_MAC_BUDGET / max(graph.macs, 1))
        step_budget = math.ceil(image_budget / self._batch_size)
        step_count = min(self._config.max_distillation_steps, 2 * len(self._train_indices), step_budget)
        weight_limit = self._lowering.weight_limit
        graph = distill_graph(candidate.plan, graph, load_batch, step_count, weight_limit, self._config, self._task)
        return _Candidate(candidate.plan, graph, (*candidate.stages, "distillation"))

    def _search_mixed_precision(self, baseline: _Candidate) -> _Candidate | None:
        """Keep the fewest of the most sensitive blocks in float that meet `max_drop`, and at most half of all."""
        graph = baseline.plan.graph
        # A tensor stays float only if its consumers do.
        ranked_nodes = (node for name in baseline.plan.rank_tensors() for node in (graph[name], *graph.consumers[name]))
        blocks = list(dict.fromkeys(node.block for node in ranked_nodes if node.block))
        stages = (*(stage for stage in baseline.stages if stage != "distillation"), "float layers")
        max_count = math.ceil(len(blocks) / 2)
        for block_count in sorted({min(count, max_count) for count in (1, 2, 3, 5, 8, max_count)}):
            candidate = self._evaluate_candidate(self._round_weights(baseline.plan, stages, (*blocks[:block_count],)))
            if candidate.accuracy_drop <= self._config.max_drop:
                return candidate
        return None
