"""Evaluates the simulated latencies against published latencies of real devices.

    python benchmarks/arm_scales.py [--qed QED_DIRECTORY] [--refit]

--refit first fits each device's milliseconds per instruction on published_times.csv, and rewrites them in the package.
QED_DIRECTORY contains tflite_cnn_e2e.csv and tflite_cnn_ops_gpu.csv of qed-usc/mobile-ml-benchmark.
"""

import csv
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from arm_cost_models import LOWERINGS, load_costs
from arm_samples import get_network_family
from qed_usc import read_qed_networks
from scoring import Check, create_argument_parser, print_checks, print_table

from mobilefit.networks.graph import Array
from mobilefit.networks.zoo import ZOO
from mobilefit.profilers.arm_cores import ARM_CORES, PUBLISHED_DEVICES
from mobilefit.profilers.simulated.kernels import extract_arm_kernels
from mobilefit.profilers.simulated.scales import SCALES_FILE, get_relative_speed, get_thread_speedup
from mobilefit.profilers.tables.cost_model import HeldOutError
from mobilefit.profilers.tables.samples import lower_without_weights
from mobilefit.storage import write_atomically

SOURCES = {
    "v4-paper": "the MobileNetV4 paper, 2024",
    "litert-leaderboard": "the leaderboard of google-ai-edge/litert-samples, LiteRT 2.2",
    "v3-paper": "the MobileNetV3 paper, TFLite of 2019",
    "xnnpack": "the README of google/XNNPACK@75db3c09",
    "qed-usc": "qed-usc/mobile-ml-benchmark, TFLite 2.10",
    "slim-v3": "the V3 tables of tensorflow/models@d318246c slim/nets/mobilenet/README.md",
    "slim-v2": "the V2 table of tensorflow/models@d318246c slim/nets/mobilenet/README.md",
    "tflite-hosted": "tensorflow/tensorflow@397f2fe6 lite/g3doc/models.md",
}
"""A device takes its scale from the first source that it has, so that both precisions share a runtime."""
_RECENT_SOURCES = ("v4-paper", "litert-leaderboard")
_OLD_RUNTIME_MARGIN = 1.5  # MobileNetV2 on a Pixel 1 is published as 49 to 75 ms, depending on the runtime version.
_MIN_MARGIN = 1.15  # For a device with too few latencies to cross-validate.
# (device, reference, precision): the device has published latencies, so its target does not use the reference.
_CORE_RULE_CASES = (
    ("galaxy-s23", "pixel6", "int8"),
    ("galaxy-s25", "pixel9", "float32"),
    ("pixel9", "pixel4", "float32"),
    ("galaxy-a03s", "rpi3", "int8"),
    ("galaxy-a03s", "rpi3", "float32"),
)
_QED_COLUMNS = {"pixel4": "pixel4|1large", "galaxy-a03s": "a03s|1large"}


@dataclass(frozen=True)
class PublishedTime:
    device: str
    precision: str
    threads: int
    source: str
    network: str
    width: float
    resolution: int
    latency_ms: float

    @property
    def ms_per_instruction(self) -> float:
        model_name = get_model_name(self.device, self.precision)
        return self.latency_ms / _predict_count(model_name, self.network, self.width, self.resolution)


def get_model_name(device: str, precision: str) -> str:
    return f"tflite-{precision}-{ARM_CORES[PUBLISHED_DEVICES[device].core].family}"


@cache
def _predict_count(model_name: str, network: str, width: float, resolution: int) -> float:
    # The published latencies are of other converters' files, which keep TFLite's own HARD_SWISH.
    lowering = replace(LOWERINGS[model_name], gate="native")
    lowered = lower_without_weights(ZOO[network].architecture.scale_width(width).build(resolution), lowering)
    return float(load_costs(lowering).predict_kernel_ms(extract_arm_kernels(lowered)).sum())


def read_published_times() -> list[PublishedTime]:
    types = {"threads": int, "width": float, "resolution": int, "latency_ms": float}
    with Path(__file__).with_name("published_times.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [PublishedTime(**{name: types.get(name, str)(text) for name, text in row.items()}) for row in rows]


def get_geometric_mean(values: Sequence[float] | Array) -> float:
    return float(np.exp(np.log(values).mean()))


def compute_held_out_error(scales: Sequence[float], groups: Sequence[object]) -> HeldOutError:
    """The leave-one-group-out error of `scales`, each predicted by the geometric mean of the other `groups`."""
    pairs = list(zip(scales, groups, strict=True))
    predicted = [get_geometric_mean([scale for scale, other in pairs if other != group]) for group in groups]
    return HeldOutError.from_predictions(np.array(predicted), np.array(scales))


def select_scale_times(times: Sequence[PublishedTime]) -> list[PublishedTime]:
    """Of one device and precision, the `times` of the preferred source at its lowest thread count."""
    best = min(times, key=lambda time: (list(SOURCES).index(time.source), time.threads))
    return [time for time in times if (time.source, time.threads) == (best.source, best.threads)]


def fit_device_scale(times: Sequence[PublishedTime]) -> dict[str, Any]:
    selected = select_scale_times(times)
    scales = [time.ms_per_instruction for time in selected]
    families = [get_network_family(time.network) for time in selected]
    scale, source, threads = get_geometric_mean(scales), selected[0].source, selected[0].threads
    error = compute_held_out_error(scales, families) if len(set(families)) > 1 else None
    margin = max(_MIN_MARGIN, 1 + error.worst_percent / 100 if error else 0)
    runtime_margin = 1 if source in _RECENT_SOURCES else _OLD_RUNTIME_MARGIN
    factors = [1 / runtime_margin, runtime_margin]
    for other_source in {time.source for time in times if time.threads == threads}:
        other_times = [time for time in times if (time.source, time.threads) == (other_source, threads)]
        factors.append(get_geometric_mean([time.ms_per_instruction for time in other_times]) / scale)
    return {
        "ms_per_instruction": float(f"{scale:.4g}"),
        "threads": threads,
        "count": len(selected),
        "source": SOURCES[source],
        "left_out_error": error and str(error),
        "interval": [round(min(factors) / margin, 2), round(max(factors) * margin, 2)],
    }


def fit_serial_fraction(times: Sequence[PublishedTime]) -> float:
    """The median of Amdahl's serial fraction over the networks that one source timed on one thread and on more."""
    single_ms = {replace(time, latency_ms=0): time.latency_ms for time in times if time.threads == 1}
    fractions = [
        (time.threads * time.latency_ms / one_thread_ms - 1) / (time.threads - 1)
        for time in times
        if time.threads > 1 and (one_thread_ms := single_ms.get(replace(time, threads=1, latency_ms=0)))
    ]
    return round(float(np.median(fractions)), 3)


def group_times(times: Sequence[PublishedTime]) -> dict[tuple[str, str], list[PublishedTime]]:
    get_key = attrgetter("device", "precision")
    return {key: list(group) for key, group in groupby(sorted(times, key=get_key), get_key)}


def fit_scales() -> dict[str, Any]:
    """The content of the package's scales.json."""
    times, devices = read_published_times(), {}
    for (device, precision), group in group_times(times).items():
        devices.setdefault(device, {})[precision] = fit_device_scale(group)
    return {"serial_fraction": fit_serial_fraction(times), "devices": devices}


def print_published_errors() -> list[Check]:
    rows, checks = [], []
    for (device, precision), group in group_times(read_published_times()).items():
        if len(times := select_scale_times(group)) > 2:
            scales = [time.ms_per_instruction for time in times]
            by_row = compute_held_out_error(scales, range(len(times)))
            by_family = compute_held_out_error(scales, [get_network_family(time.network) for time in times])
            errors = (f"{error.mean_percent:.1f} / {error.worst_percent:.0f}" for error in (by_row, by_family))
            rows.append([device, precision, times[0].source, len(times), *errors])
            if times[0].source == "v4-paper":
                checks.append(Check(device, "leave-one-out mean error, %", by_row.mean_percent, "at most", 5))
    print_table(["Device", "Precision", "Source", "Count", "Leave-one-out", "Leave-one-family-out"], rows)
    return checks


def print_core_rule_errors() -> None:
    scales = json.loads(SCALES_FILE.read_bytes())

    def get_one_thread_scale(device: str, precision: str) -> float:
        calibration = scales["devices"][device][precision]
        return calibration["ms_per_instruction"] * get_thread_speedup(calibration["threads"], scales["serial_fraction"])

    rows = []
    for name, reference, precision in _CORE_RULE_CASES:
        device = PUBLISHED_DEVICES[name]
        speed = get_relative_speed(device.core, device.clock_ghz, PUBLISHED_DEVICES[reference])
        ratio = get_one_thread_scale(reference, precision) / speed / get_one_thread_scale(name, precision)
        rows.append([name, reference, precision, f"{ratio:.2f}"])
    print_table(["Device", "By core and clock, from", "Precision", "Predicted / published"], rows)


def print_qed_errors(directory: Path) -> None:
    networks, rows = read_qed_networks(directory), []
    for device, column in _QED_COLUMNS.items():
        for precision, label in (("int8", "quant"), ("float32", "float")):
            costs, row = load_costs(LOWERINGS[get_model_name(device, precision)]), [device, precision]
            for subset in (networks, [network for network in networks if "mobilenet" in network.name]):
                times_ms = np.array([network.times_ms[f"{column}|{label}"] for network in subset])
                counts = [costs.predict_kernel_ms(network.kernels).sum() for network in subset]
                errors = (
                    compute_held_out_error(times_ms / feature, range(len(subset))).mean_percent
                    for feature in (counts, [network.macs for network in subset])
                )
                row.append(f"{' / '.join(f'{error:.1f}' for error in errors)} ({len(subset)})")
            rows.append(row)
    print_table(["Device", "Precision", "All networks: mean error by counts / by MACs, %", "MobileNets"], rows)


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--qed", type=Path)
    parser.add_argument("--refit", action="store_true")
    options = parser.parse_args()
    if options.refit:
        write_atomically(SCALES_FILE, json.dumps(fit_scales(), indent=1) + "\n")
    checks = print_published_errors()
    print_core_rule_errors()
    if options.qed:
        print_qed_errors(options.qed)
    sys.exit(not print_checks(checks))


if __name__ == "__main__":
    main()
