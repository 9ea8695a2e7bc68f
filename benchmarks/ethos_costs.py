"""Measure the Ethos-U cost model's error against Vela, on held-out variants of a network.

python benchmarks/ethos_costs.py MODEL TARGET...
"""

import os
import sys
import tempfile
import time
from random import Random

import numpy as np

from mobilefit.export.lowering import create_lowering
from mobilefit.export.model_writer import write_timing_model
from mobilefit.importers.loading import load_network
from mobilefit.networks.model import Model
from mobilefit.profilers.ethos.compiler import compile_batch
from mobilefit.profilers.ethos.config import load_vela_config
from mobilefit.profilers.ethos.costs import build_cost_model
from mobilefit.profilers.tables.cost_model import HeldOutError
from mobilefit.profilers.tables.samples import draw_search_variant
from mobilefit.profilers.targets import find_target

UNSEEN_COUNT = 40


def get_cpu_seconds():
    """Return the CPU time of this process and its finished children."""
    return sum(os.times()[:4])


def evaluate_target(graph, target):
    lowering, rng = create_lowering("tflite", "int8", "ethos"), Random("benchmark")
    start_seconds = get_cpu_seconds()
    costs, profile = build_cost_model(target, lowering, [graph])
    build_seconds = get_cpu_seconds() - start_seconds
    unseen = [draw_search_variant(graph, rng, lowering) for _ in range(UNSEEN_COUNT)]
    compiled = compile_batch([write_timing_model(lowered, lowering) for lowered in unseen], load_vela_config(target))
    start_seconds = time.process_time()
    predicted_ms = np.array([costs.predict_ms(lowered) for lowered in unseen])
    query_ms = 1000 * (time.process_time() - start_seconds) / UNSEEN_COUNT
    print(f"{target.name}: built in {build_seconds:.0f} CPU s, {query_ms:.2f} CPU ms per prediction")
    print(
        f"  unseen: {HeldOutError.from_predictions(predicted_ms, np.array([model.latency.ms for model in compiled]))}"
    )
    print(f"  cross-validated: {profile.held_out}")


def main():
    model_name, *target_names = sys.argv[1:]
    with tempfile.TemporaryDirectory() as os.environ["MOBILEFIT_HOME"]:
        for name in target_names:
            evaluate_target(load_network(Model(model_name), shapes_only=True).graph, find_target(name))


if __name__ == "__main__":
    main()
