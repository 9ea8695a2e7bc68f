"""The cost model that guides a search on an Ethos-U target, where compiling each candidate would be too slow."""

import math
import time
from collections.abc import Sequence

from mobilefit.export.lowering import Lowering
from mobilefit.networks.graph import Graph
from mobilefit.profilers.costs import ProfileResult
from mobilefit.profilers.ethos.config import load_vela_config
from mobilefit.profilers.ethos.fitting import cross_validate, fit_cycle_rates
from mobilefit.profilers.ethos.samples import SampleCache
from mobilefit.profilers.ethos.support import compile_timing_model
from mobilefit.profilers.tables.cost_model import FittedCostModel, KernelCosts
from mobilefit.profilers.tables.samples import lower_without_weights
from mobilefit.profilers.targets import Target

_ZOO_SAMPLE_COUNT = 64
_MIN_SAMPLE_COUNT = 40
_MIN_SAMPLES_PER_GRAPH = 16


def build_cost_model(
    target: Target, lowering: Lowering, graphs: Sequence[Graph]
) -> tuple[FittedCostModel, ProfileResult]:
    """A cost model in `lowering` for the unlowered `graphs` and their pruned shapes, or else for the zoo's MobileNets.

    Compiles only the samples that are not cached. Raises CpuFallback if one of `graphs` does not run on `target`.
    """
    start_time, config = time.monotonic(), load_vela_config(target)
    for graph in graphs:
        compile_timing_model(lower_without_weights(graph, lowering), lowering, target)
    cache = SampleCache(config, lowering)
    if graphs:
        zoo_samples = cache.load_zoo_samples()
        count = max(_MIN_SAMPLES_PER_GRAPH, math.ceil((_MIN_SAMPLE_COUNT - len(zoo_samples)) / len(graphs)))
        samples = [sample for graph in graphs for sample in cache.sample_variants(graph, count)]
    else:
        samples, zoo_samples = cache.sample_zoo(_ZOO_SAMPLE_COUNT), []
    training_samples, held_out = [*samples, *zoo_samples], cross_validate(samples, zoo_samples)
    rates = {
        kind: {term: config.convert_to_ms(cycles) for term, cycles in kind_rates.items()}
        for kind, kind_rates in fit_cycle_rates(training_samples).items()
    }
    notes = (
        config.description,
        f"The search's cost model is fitted on {len(training_samples)} compiled networks. "
        f"Its cross-validated error against Vela on {held_out.count}: {held_out}.",
    )
    margin, seconds = 1 + held_out.p95_percent / 100, round(time.monotonic() - start_time, 1)
    return (
        FittedCostModel("compiler", KernelCosts(rates), (1 / margin, margin), notes),
        ProfileResult(str(cache.directory), "compiler", len(training_samples), 0, 0, seconds, held_out, notes),
    )
