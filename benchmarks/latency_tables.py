"""Build latency tables from an empty cache, and evaluate them on held-out networks.

    python benchmarks/latency_tables.py [--format F...] [--precision P...] [--speed steady drifting] [--networks N]

With `--speed drifting`, every timing, the reference model's included, is multiplied by a scripted slowdown: a 30% step
and a ramp back, repeated during profiling, and a further 30% afterwards. The held-out networks come from a different
distribution than the table's samples. Keep the device otherwise idle.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import batched, product
from pathlib import Path
from random import Random
from typing import Any
from unittest.mock import patch

import numpy as np
from scoring import Check, create_argument_parser, print_checks, print_table

from mobilefit.export.lowering import Lowering
from mobilefit.export.model_writer import write_timing_model
from mobilefit.networks.blocks import InvertedResidual
from mobilefit.networks.channels import find_channel_groups, resize_channels
from mobilefit.networks.graph import Array, Graph
from mobilefit.networks.zoo import MOBILENETS, ZOO
from mobilefit.profilers.costs import UnsteadyDevice, profile_target
from mobilefit.profilers.devices import connect, connection
from mobilefit.profilers.devices.runner import RoundRequest, Runner
from mobilefit.profilers.devices.session import start_runner
from mobilefit.profilers.tables import samples, store
from mobilefit.profilers.tables.cost_model import HeldOutError
from mobilefit.profilers.tables.fitting import fit_entries
from mobilefit.profilers.tables.kernels import count_kernels, extract_kernels
from mobilefit.profilers.tables.profiling import ZOO_PLAN
from mobilefit.profilers.tables.rescaling import create_current_model
from mobilefit.profilers.tables.samples import lower_without_weights
from mobilefit.profilers.tables.seeded_samples import draw_samples
from mobilefit.profilers.tables.table import Table, compute_entry_key, load_table, save_table
from mobilefit.profilers.targets import Target, find_target
from mobilefit.profilers.timing import Round, Timing

DRIFT = 1.3
DRIFT_PERIOD_ROUNDS = 1500  # A general table takes about two periods.
BATCH_SIZE = 50
CLASS_COUNTS = (2, 5, 10, 100, 1000, 1000)


def draw_network(rng: Random, lowering: Lowering) -> Graph:
    """Draw a random MobileNet. A quarter have random kernel sizes, and half are pruned."""
    architecture = MOBILENETS[rng.choice(sorted(MOBILENETS))].architecture.scale_width(rng.uniform(0.35, 1.4))
    if rng.random() < 0.25:
        stages = [
            [
                replace(block, kernel=rng.choice((3, 5, 7))) if isinstance(block, InvertedResidual) else block
                for block in stage
            ]
            for stage in architecture.stages
        ]
        architecture = replace(architecture, stages=tuple(map(tuple, stages)))
    lowered = lower_without_weights(architecture.build(rng.randrange(96, 257, 4), rng.choice(CLASS_COUNTS)), lowering)
    return prune_randomly(lowered, rng) if rng.random() < 0.5 else lowered


def prune_randomly(lowered: Graph, rng: Random) -> Graph:
    """Resize each channel group of `lowered` to a random width, from 8 channels up to a random fraction of its own."""
    max_width_fraction = rng.uniform(0.3, 1)
    return resize_channels(
        lowered,
        {
            group: 8 * rng.randint(1, max(1, round(max_width_fraction * lowered.shapes[group.name][0] / 8)))
            for group in find_channel_groups(lowered)
        },
    )


def draw_unseen_graphs(table: Table, draw_graph: Callable[[], Graph], count: int) -> list[Graph]:
    graphs: dict[str, Graph] = {}
    while len(graphs) < count:
        graph = draw_graph()
        if (key := compute_entry_key(count_kernels(extract_kernels(graph)))) not in table.entries:
            graphs[key] = graph
    return list(graphs.values())


class ScriptedSpeed:
    """Scales every runner's raw timings, before drift correction. A `drift` of 1 changes nothing."""

    def __init__(self, drift: float) -> None:
        self._drift, self._round_count = drift, 0
        self._final_slowdown: float | None = None

    def finish_profiling(self) -> None:
        self._final_slowdown = self._get_slowdown() * self._drift

    @contextmanager
    def patch_runners(self) -> Iterator[None]:
        with patch.object(connection, "start_runner", self._start_runner):
            yield

    def _start_runner(self, *arguments: Any, **options: Any) -> Runner:
        runner = start_runner(*arguments, **options)
        time_rounds = runner.time_rounds

        def time_scaled(requests: Sequence[RoundRequest], cores: Sequence[int]) -> list[Round]:
            return [self._scale_round(measured) for measured in time_rounds(requests, cores)]

        runner.time_rounds = time_scaled
        return runner

    def _get_slowdown(self) -> float:
        phase = 3 * (self._round_count % DRIFT_PERIOD_ROUNDS) / DRIFT_PERIOD_ROUNDS
        return self._final_slowdown or (1 if phase < 1 else float(np.interp(phase, [2, 3], [self._drift, 1])))

    def _scale_round(self, measured: Round) -> Round:
        slowdown = self._get_slowdown()
        self._round_count += 1
        fields = {name: getattr(measured, name) for name in ("mean_ms", "min_ms", "median_ms", "p90_ms")}
        return replace(measured, **{name: ms and ms * slowdown for name, ms in fields.items()})


def time_graphs(target: Target, lowering: Lowering, graphs: list[Graph]) -> list[Timing]:
    timings = []
    with connect(target, lowering.format) as device:
        for batch in batched(graphs, BATCH_SIZE, strict=False):
            timings += device.time_models([write_timing_model(graph, lowering) for graph in batch], relative=True)
    return timings


def compute_scale_free_error(predicted_ms: Array, timings: Sequence[Timing]) -> HeldOutError:
    """Return the error on latencies relative to the reference model, after the best scale factor, to exclude drift."""
    relative = np.array([statistics.median(np.divide(timing.rounds_ms, timing.references_ms)) for timing in timings])
    return HeldOutError.from_predictions(predicted_ms * np.median(relative / predicted_ms), relative)


def refit_without_classics(table: Table) -> Table:
    """Refit `table` without the samples of the zoo's non-MobileNet networks."""
    classics = [
        *draw_samples(
            "stack",
            samples.draw_non_mobilenet_stack,
            "candidate classic stack",
            ZOO_PLAN.uncertain_count,
            table.lowering,
        )
    ]
    for name in ZOO.keys() - MOBILENETS.keys():
        classics += draw_samples(
            "network", partial(samples.draw_non_mobilenet, name), name, ZOO_PLAN.non_mobilenet_count, table.lowering
        )
    keys = table.entries.keys() - {sample.key for sample in classics}
    entries = {key: table.entries[key] for key in keys}
    return replace(table, entries=entries, fit=fit_entries(list(entries.values())))


def predict_from_macs(graphs: list[Graph], times_ms: Array) -> Array:
    """Predict `times_ms` by linear regression on MACs. It is fitted on the evaluation data, so it is optimistic."""
    columns = np.array([[1, graph.macs / 1e6] for graph in graphs])
    line_ms: Array = columns @ np.linalg.lstsq(columns / times_ms[:, None], np.ones(len(graphs)))[0]
    return line_ms


def format_error(error: HeldOutError) -> str:
    return f"{error.percent_within_5:g} / {error.percent_within_10:g} / {error.mean_percent:.1f}"


def evaluate_table(
    target: Target, default: Lowering, speed: ScriptedSpeed, name: str, options: argparse.Namespace
) -> tuple[dict[str, str], Check]:
    architecture = ZOO[options.only].architecture if options.only else None
    start_time = time.monotonic()
    try:
        result = profile_target(
            target, default.format, default.precision, [architecture.build()] if architecture else []
        )
        table, runs, note = load_table(Path(result.path)), f"{result.device_runs} / {result.round_trips}", ""
    except UnsteadyDevice as unsteady_error:
        print(unsteady_error, file=sys.stderr)
        table, runs, note = unsteady_error.table, "", str(unsteady_error).splitlines()[0]
    build_s, rng = time.monotonic() - start_time, Random(options.seed)
    speed.finish_profiling()
    if options.output_directory:
        save_table(table, options.output_directory / f"{name.replace(' ', '-')}.json")

    def draw_graph() -> Graph:
        if not architecture:
            return draw_network(rng, table.lowering)
        stored = architecture.build(rng.randrange(96, 225, 16), rng.choice(CLASS_COUNTS))
        return prune_randomly(lower_without_weights(stored, table.lowering), rng)

    graphs = draw_unseen_graphs(table, draw_graph, options.networks)
    start_time = time.monotonic()
    costs = create_current_model(table, target)
    rescale_s = time.monotonic() - start_time
    timings = time_graphs(target, table.lowering, graphs)
    measured_ms, median_round_ms = np.transpose([(timing.latency_ms, timing.median_ms) for timing in timings])
    predictions_ms, durations_ms = [], []
    for graph in graphs:
        uncached, start_time = Graph(graph.nodes, graph.outputs), time.perf_counter()
        predictions_ms.append(costs.predict_ms(uncached))
        durations_ms.append(1000 * (time.perf_counter() - start_time))
    predicted_ms = np.array(predictions_ms)
    error = HeldOutError.from_predictions(predicted_ms, measured_ms)
    assert table.fit
    row = {
        "Table": f"{name}, {len(table.entries)} models",
        "Error": format_error(error),
        "Median bias, %": f"{100 * np.median(predicted_ms / measured_ms - 1):+.1f}",
        "Scale-free error": format_error(compute_scale_free_error(predicted_ms, timings)),
        "Cross-validated error": format_error(table.fit.held_out),
        "Measurement noise": format_error(HeldOutError.from_predictions(median_round_ms, measured_ms)),
        "MAC regression error": format_error(
            HeldOutError.from_predictions(predict_from_macs(graphs, measured_ms), measured_ms)
        ),
        "Rescaled by": f"{predicted_ms[0] / store.create_cost_model(table).predict_ms(graphs[0]):.2f}",
        "Seconds to build / rescale": f"{build_s:.0f} / {rescale_s:.1f}",
        "Device runs / round trips": runs,
        "Prediction time, median / max ms": f"{np.median(durations_ms):.2f} / {max(durations_ms):.2f}",
    }
    if options.ablate_classics:
        ablated = refit_without_classics(table)
        assert ablated.fit
        ablated_ms = np.array(list(map(store.create_cost_model(ablated).predict_ms, graphs)))
        row["Scale-free error, no classics"] = format_error(compute_scale_free_error(ablated_ms, timings))
        row["Cross-validated error, no classics"] = format_error(ablated.fit.held_out)
    print(row, file=sys.stderr)  # Progress, in case the run is interrupted.
    return row, Check(name, "unseen networks within 5%", error.percent_within_5, "at least", 95, note)


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--target", default="host")
    parser.add_argument("--format", nargs="+", choices=["tflite", "onnx"], default=["tflite", "onnx"])
    parser.add_argument("--precision", nargs="+", choices=["int8", "float32"], default=["int8", "float32"])
    parser.add_argument("--speed", nargs="+", choices=["steady", "drifting"], default=["steady", "drifting"])
    parser.add_argument("--networks", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=ZOO, help="evaluate the small table that `fit` builds for this network")
    parser.add_argument("--ablate-classics", action="store_true", help="also refit on the MobileNet samples alone")
    parser.add_argument("--output-directory", type=Path, help="where to save the tables")
    options = parser.parse_args()
    rows, checks = [], []
    for format, precision, speed_name in product(options.format, options.precision, options.speed):
        speed, name = ScriptedSpeed(DRIFT if speed_name == "drifting" else 1), f"{format} {precision} {speed_name}"
        with tempfile.TemporaryDirectory() as home, speed.patch_runners():
            os.environ["MOBILEFIT_HOME"] = home
            row, check = evaluate_table(find_target(options.target), Lowering(format, precision), speed, name, options)
        rows.append(row)
        checks.append(check)
    print(f"On {options.networks} unseen networks. Errors are % within 5% / % within 10% / mean %.")
    print_table(list(rows[0]), (list(row.values()) for row in rows))
    sys.exit(0 if print_checks(checks) else 1)


if __name__ == "__main__":
    main()
