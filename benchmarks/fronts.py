"""Plot and compare Pareto fronts of top-1 accuracy against measured latency."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scoring import ARM_COLUMN, describe_arm_counts, print_table, time_interleaved

from mobilefit import api

ROUND_COUNT = 20


@dataclass(frozen=True)
class Point:
    method: str
    label: str
    ms: float
    top1: float


def measure_points(files: Mapping[tuple[str, str], Path], data_directory: Path, unpruned: bytes) -> list[Point]:
    """Time the TFLite `files`, keyed by (method, label), interleaved with `unpruned`, and evaluate their top-1."""
    contents = [path.read_bytes() for path in files.values()]
    reference, *timings = time_interleaved([unpruned, *contents], "tflite", ROUND_COUNT)
    points = [
        Point(*names, timing.latency_ms, api.eval(file, data=data_directory).top1)
        for (names, file), timing in zip(files.items(), timings, strict=True)
    ]
    rows = (
        [
            point.method,
            point.label,
            f"{point.ms:.2f}",
            f"{reference.latency_ms / point.ms:.2f}",
            f"{point.top1:.1f}",
            counts,
        ]
        for point, counts in zip(points, describe_arm_counts(contents), strict=True)
    )
    print_table(["Method", "Run", "Measured ms", "Speedup", "Top-1", ARM_COLUMN], rows)
    return points


def compute_pareto_front(points: Sequence[Point]) -> list[Point]:
    """Return the nondominated `points`, fastest first."""
    nondominated = (
        point for point in points if not any(other.ms < point.ms and other.top1 >= point.top1 for other in points)
    )
    return sorted(nondominated, key=lambda point: point.ms)


def interpolate_latency(points: Sequence[Point], top1: float) -> float:
    """Interpolate log latency at `top1` on the front of `points`. Clamped above the front's range, NaN below it."""
    front = compute_pareto_front(points)
    return float(
        np.exp(np.interp(top1, [point.top1 for point in front], [np.log(point.ms) for point in front], left=np.nan))
    )


def plot_points(points: Sequence[Point], title: str, file: Path) -> None:
    from matplotlib import pyplot, ticker

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": 0, "axes.spines.right": 0}
    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    for method, marker in zip(dict.fromkeys(point.method for point in points), "os^Dv", strict=False):
        method_points = sorted((point for point in points if point.method == method), key=lambda point: point.ms)
        axes.plot(
            [point.ms for point in method_points], [point.top1 for point in method_points], marker=marker, label=method
        )
        for point in method_points:
            axes.annotate(point.label, (point.ms, point.top1), (5, -11), textcoords="offset points", fontsize=7)
    axes.set(title=title, xscale="log", xlabel="Measured latency of the int8 file, ms", ylabel="Top-1, %")
    axes.xaxis.set(major_formatter="{x:g}", minor_formatter="", major_locator=ticker.LogLocator(subs=(1, 2, 3, 5, 7)))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(file, metadata={"Date": None} if file.suffix == ".svg" else None)
    print(f"![Top-1 against measured latency: {title}](images/{file.name})\n")
