"""Compares an int8 file with its float network on validation images under shifts of exposure, contrast and color."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from mobilefit.data.modalities import Records
from mobilefit.data.photometric import MAX_EXTRA_SHIFT_DROP, SHIFTS, has_images, shift_batches
from mobilefit.export.accuracy import Accuracy, Finding, add_findings
from mobilefit.export.runtimes import compute_raw_outputs, write_float_model
from mobilefit.export.serialized_model import SerializedModel
from mobilefit.export.verdict import DropCheck, check_drop
from mobilefit.networks.graph import Array
from mobilefit.networks.network import Network
from mobilefit.progress import track_progress
from mobilefit.tasks import get_task
from mobilefit.tasks.metrics import Drop

_BATCH_SIZE, _MAX_BATCH_COUNT = 32, 3
# Keeps a few samples from giving a standard error of zero.
_PSEUDO_DROPS = (0.0, 50.0)


def add_shift_checks(
    accuracy: Accuracy, model: SerializedModel, network: Network, batches: Iterable[Records]
) -> Accuracy:
    """Return `accuracy`, which was measured on `batches`, with a check of `model` against `network` for each shift.

    It fails if an expected drop exceeds `accuracy.max_drop` by `MAX_EXTRA_SHIFT_DROP`. `model` must output raw scores.
    """
    if model.lowering.precision != "int8" or accuracy.verdict == "fail" or not has_images(network.input_transform):
        return accuracy
    sampled_batches, float_content = _sample_batches(batches, accuracy.count), write_float_model(network.graph)
    max_drop = accuracy.max_drop + MAX_EXTRA_SHIFT_DROP

    def compute_outputs(content: bytes, batch: Records) -> Array:
        return compute_raw_outputs(content, network.graph, [batch], network.input_transform)

    # A regression's error is relative to the variance of its outputs, which a shift alone may collapse.
    unshifted = compute_outputs(float_content, sampled_batches[0])

    def check_shift(shift: str) -> DropCheck:
        expected, actual = unshifted, unshifted
        for batch in shift_batches(sampled_batches, network.input_transform, shift):
            expected = np.concatenate([expected, compute_outputs(float_content, batch)])
            actual = np.concatenate([actual, compute_outputs(model.content, batch)])
            drops = 100 * get_task(network).compute_expected_drops(expected, actual)[len(unshifted) :]
            standard_error = float(np.append(drops, _PSEUDO_DROPS).std()) / math.sqrt(len(drops))
            drop = Drop(f"{get_task(network).expected_metric} ({shift})", float(drops.mean()), standard_error)
            if (check := check_drop(drop, len(drops), max_drop)).verdict == "pass":
                break
        return check

    checks = {shift: check_shift(shift) for shift in track_progress(SHIFTS, "Checking exposure and color shifts")}
    # An inconclusive check is no finding, because more validation images would not enlarge its sample.
    findings = [_create_finding(shift, check) for shift, check in checks.items() if check.verdict == "fail"]
    return add_findings(replace(accuracy, checks=(*accuracy.checks, *checks.values())), findings)


def _sample_batches(batches: Iterable[Records], sample_count: int) -> list[Records]:
    """Each returned batch spans all `sample_count` samples of `batches`, which are sorted by class."""
    count = min(sample_count, _BATCH_SIZE * _MAX_BATCH_COUNT)
    is_selected = np.isin(np.arange(sample_count), np.arange(count) * sample_count // count)
    selected, start = [], 0
    for batch in batches:
        selected.append(batch[is_selected[start : start + len(batch)]])
        start += len(batch)
    records, batch_count = np.concatenate(selected), math.ceil(count / _BATCH_SIZE)
    return [records[index::batch_count] for index in range(batch_count)]


def _create_finding(shift: str, check: DropCheck) -> Finding:
    message = (
        f"Under the '{shift}' shift of the validation images, its expected drop from the float model is "
        f"{check.drop:.1f} ± {check.standard_error:.1f} points, over the limit of {check.max_drop:g} for shifts."
    )
    return Finding("shift", "fail", message)
