"""Distillation under a deadline, and after an interruption."""

import time
from dataclasses import replace

import pytest

from mobilefit.execution.deadline import Deadline
from mobilefit.execution.step_cache import StepCache
from mobilefit.export.lowering import Lowering
from mobilefit.quantization.calibration import CalibrationConfig
from mobilefit.quantization.distillation import distill_graph
from mobilefit.quantization.gate_selection import GateSelector, lower_with_depthwise_gates
from mobilefit.quantization.plan import create_plan
from mobilefit.quantization.statistics import collect_statistics
from mobilefit.quantization.weight_rounding import quantize_weights
from mobilefit.training.executor import preprocess_images

LOWERING = Lowering("tflite", "int8")


@pytest.fixture(scope="module")
def distill(tiny_network, splits):
    """A function that distills, and returns the graph's fingerprint and the steps that it ran."""
    graph, images = tiny_network.graph, splits.train
    batches = [[preprocess_images(pixels, images.preprocess)] for pixels in images.get_batches(4, range(16))]
    statistics = collect_statistics(lower_with_depthwise_gates(graph, LOWERING), batches, 16, 16)
    plan = create_plan(GateSelector(graph, LOWERING, statistics).apply_gates(()), 127, iterations=20)
    student = quantize_weights(plan, batches, LOWERING)

    def run_distillation(step_count, interrupted_step=None, **options):
        steps = []

        def load_batch(step):
            if step == interrupted_step:
                raise KeyboardInterrupt
            steps.append(step)
            return batches[step % len(batches)]

        config = replace(CalibrationConfig(images, "images", fast=False), **options)
        return distill_graph(plan, student, load_batch, step_count, 127, config).fingerprint, steps

    return run_distillation


def test_resumed_distillation_equals_uninterrupted(distill, tmp_path):
    options = {"step_cache": StepCache(tmp_path), "save_interval_s": 0}
    expected, _ = distill(6)
    with pytest.raises(KeyboardInterrupt):
        distill(6, interrupted_step=4, **options)
    assert distill(6, **options) == (expected, [4, 5])
    assert distill(6, **options) == (expected, [])


def test_distillation_ends_at_deadline(distill):
    deadline = Deadline(time.monotonic() + 0.3)
    distill(10**6, deadline=deadline)
    assert deadline.remaining_s > -5


def test_distillation_is_skipped_after_deadline(distill):
    assert distill(6, deadline=Deadline(0))[1] == []
