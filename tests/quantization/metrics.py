"""Compares an int8 file with its float model on the validation split."""

from typing import NamedTuple

import numpy as np

from mobilefit.export.runtimes import compute_float_outputs, run_model
from mobilefit.tasks import DEFAULT_TASK


class FloatComparison(NamedTuple):
    divergence: float
    agreement: float


def _compute_logits(graph, content, splits):
    batches, preprocess = splits.val.get_batches(64), splits.val.preprocess
    return compute_float_outputs(graph, batches, preprocess), run_model(content, batches, preprocess)


def compare_with_float(network, converted, splits):
    expected, actual = _compute_logits(network.graph, converted.content, splits)
    return FloatComparison(
        DEFAULT_TASK.compute_divergence(expected, actual), (expected.argmax(1) == actual.argmax(1)).mean()
    )


def compute_relative_error(graph, content, splits):
    expected, actual = _compute_logits(graph, content, splits)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected - expected.mean(0))
