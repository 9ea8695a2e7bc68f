import numpy as np
import pytest

from mobilefit.profilers.tables.cost_model import HeldOutError, KernelCosts
from mobilefit.profilers.tables.fitting import fit_entries, select_by_uncertainty
from mobilefit.profilers.tables.kernels import expand_kernel_counts
from mobilefit.profilers.tables.table import Entry


def create_pointwise(channels):
    return {f"pointwise k1 s1 14x14x64>14x14x{channels}": 1}


def create_entry(kernels, ms):
    return Entry("network", (ms,), 5, ms, ms, kernels)


def test_fit_reports_out_of_fold_error():
    """Each model has a unique kernel kind, so its latency cannot be predicted out of fold."""
    latencies_ms = np.random.default_rng(0).uniform(1, 3, 20)
    entries = [
        create_entry({f"depthwise k3 s{stride} 9x9x8>9x9x8": 1}, ms) for stride, ms in enumerate(latencies_ms, 1)
    ]
    fit = fit_entries(entries)
    in_sample_ms = [
        KernelCosts(fit.rates).predict_kernel_ms(expand_kernel_counts(entry.kernels)).sum() for entry in entries
    ]
    assert in_sample_ms == pytest.approx(latencies_ms, rel=0.05)
    assert fit.held_out.mean_percent > 20


def test_fit_gives_every_kernel_a_positive_cost():
    add = {"add k1 s1 14x14x64>14x14x64": 1}
    entries = [
        create_entry(create_pointwise(8 * index) | (add if index % 2 else {}), 0.1 * index) for index in range(1, 30)
    ]
    assert 0 < KernelCosts(fit_entries(entries).rates).predict_kernel_ms(expand_kernel_counts(add))[0] < 0.01


def test_uncertainty_sampling_selects_novel_and_diverse_candidates():
    entries = [create_entry(create_pointwise(16 * index), 0.1 * index) for index in range(1, 30, 2)]
    depthwise, pool = {"depthwise k5 s1 14x14x64>14x14x64": 1}, {"globalpool k1 s1 7x7x64>1x1x64": 1}
    candidates = [create_pointwise(64), depthwise, depthwise, create_pointwise(128), pool]
    selected = [candidates[index] for index in select_by_uncertainty(entries, candidates, 2)]
    assert selected in ([depthwise, pool], [pool, depthwise])


def test_held_out_error_computes_its_statistics():
    error = HeldOutError.from_predictions(np.array([10, 10.4, 9.2, 12]), np.full(4, 10.0))
    assert error == HeldOutError(4, 8.0, 20.0, 20.0, 50.0, 75.0)
