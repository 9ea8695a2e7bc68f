"""Scatter plots: their points, Pareto fronts and label placement."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

from mobilefit.pruning.history import SearchSummary
from mobilefit.reports.axes import Axis, create_axis, create_cost_axis
from mobilefit.reports.comparison_schema import ComparisonRow
from mobilefit.reports.contents import ReportContents, get_metric_title
from mobilefit.reports.formatting import format_ms, format_tenths
from mobilefit.reports.recommendations import get_comparable_scores
from mobilefit.search.fusion.summary import FusionSummary
from mobilefit.tasks.metrics import Interval

_MAX_LABELLED_POINTS = 16
"""Above this count, only selected and Pareto-optimal points have error bars and labels."""
_LABEL_WIDTH, _LABEL_HEIGHT = 12, 9  # In percent of the plot.


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    series: str
    title: str
    label: str = ""
    x_interval: Interval | None = None
    y_interval: Interval | None = None
    is_hollow: bool = False
    is_selected: bool = False
    is_dimmed: bool = False


@dataclass(frozen=True)
class Plot:
    x_title: str
    y_title: str
    x: Axis
    y: Axis
    points: Sequence[Point]
    front: Sequence[tuple[float, float]] = ()
    """The vertices of the Pareto front's step line."""
    budget: float | None = None
    original: float | None = None
    has_diagonal: bool = False


def find_pareto_front(points: Sequence[Point]) -> list[Point]:
    """The `points` that are not dominated in cost (x) and score (y), by ascending cost."""
    front: list[Point] = []
    for point in sorted(points, key=lambda point: (point.x, -point.y)):
        if not front or point.y > front[-1].y:
            front.append(point)
    return front


def build_trade_off_plots(contents: ReportContents, rows: Mapping[int, ComparisonRow]) -> list[Plot]:
    """The plots for one target's `rows`. Accuracy comes first if at least half of them have a score."""
    scores = get_comparable_scores(rows)
    score_by_latency, score_by_macs, latency_by_macs = [], [], []
    for index, row in rows.items():
        create_point, score = partial(_create_point, contents, index), scores.get(index)
        if score and row.latency:
            score_by_latency.append(create_point(row.latency.ms, score.value, score.interval, row.latency.interval_ms))
        if score and row.macs:
            score_by_macs.append(replace(create_point(row.macs / 1e6, score.value, score.interval), is_hollow=False))
        if row.macs and row.latency:
            latency_by_macs.append(create_point(row.macs / 1e6, row.latency.ms, row.latency.interval_ms))
    score_title = f"{get_metric_title(rows[index] for index in scores)}, %"
    budget_ms = contents.get_budget_ms(next(iter(rows.values())).target)
    plots = [
        _build_pareto_plot("latency, ms", score_title, score_by_latency, budget_ms),
        _build_pareto_plot("MACs, millions", score_title, score_by_macs),
    ]
    if latency_by_macs:
        x, y = create_cost_axis(point.x for point in latency_by_macs), create_cost_axis(_list_y_values(latency_by_macs))
        cost_plot = Plot("MACs, millions", "Latency, ms", x, y, _assign_labels(latency_by_macs, x, y, []))
        is_mostly_scored = 2 * sum(bool(row.score) for row in rows.values()) >= len(rows)
        plots = [*plots, cost_plot] if is_mostly_scored else [cost_plot, *plots]
    return [plot for plot in plots if plot]


def build_search_plot(search: SearchSummary) -> Plot | None:
    """The candidates of `search`, by predicted latency and selection accuracy."""
    points = [
        Point(
            candidate.predicted_ms,
            candidate.score,
            candidate.stage,
            f"{candidate.parent}, {candidate.resolution} px: "
            f"{format_ms(candidate.predicted_ms)} ms, {format_tenths(candidate.score)}",
            y_interval=candidate.score_interval,
            is_selected=candidate.chosen,
        )
        for candidate in search.tried
    ]
    return _build_pareto_plot("predicted latency, ms", "Selection accuracy, %", points, original=search.original_score)


def build_fusion_plot(fusion: FusionSummary) -> Plot | None:
    """The candidates of `fusion`, by selection accuracy and predicted latency, or MACs if a latency is missing."""
    has_latencies = all(candidate.predicted_ms for candidate in fusion.candidates)
    points = [
        Point(
            candidate.predicted_ms if has_latencies and candidate.predicted_ms else candidate.macs / 1e6,
            candidate.score,
            "finalist" if candidate.finalist else "candidate",
            "; ".join(f"{' + '.join(layer.taps)}, {layer.width} {layer.activation}" for layer in candidate.layers),
            is_selected=candidate.chosen,
        )
        for candidate in fusion.candidates
    ]
    x_title = "predicted latency, ms" if has_latencies else "MACs, millions"
    return _build_pareto_plot(x_title, "Selection accuracy, %", points)


def build_prediction_plot(contents: ReportContents, rows: Mapping[int, ComparisonRow]) -> Plot | None:
    points = [
        _create_point(contents, index, row.latency.ms, row.predicted.ms, row.predicted.interval_ms)
        for index, row in filter_measured_rows(rows).items()
        if row.latency and row.predicted
    ]
    if not points:
        return None
    axis = create_cost_axis([*(point.x for point in points), *_list_y_values(points)])
    return Plot("measured, ms", "Predicted, ms", axis, axis, _assign_labels(points, axis, axis, []), has_diagonal=True)


def filter_measured_rows(rows: Mapping[int, ComparisonRow]) -> dict[int, ComparisonRow]:
    """The `rows` that have both a predicted and a measured latency."""
    return {
        index: row for index, row in rows.items() if row.predicted and row.latency and row.latency.source == "measured"
    }


def _create_point(
    contents: ReportContents, index: int, x: float, y: float, y_interval: Interval, x_interval: Interval | None = None
) -> Point:
    row = contents.rows[index]
    return Point(
        x,
        y,
        series=row.precision,
        title=f"#{index + 1} {row.title}, {row.format} {row.precision}",
        label=row.role if contents.single_run and row.role else f"#{index + 1}",
        x_interval=x_interval,
        y_interval=y_interval,
        is_hollow=row.latency is not None and row.latency.source != "measured",
        is_selected=index in contents.selected_indices,
        is_dimmed=row.failure is not None,
    )


def _build_pareto_plot(
    x_title: str, y_title: str, points: Sequence[Point], budget: float | None = None, original: float | None = None
) -> Plot | None:
    if not points:
        return None
    x = create_cost_axis(
        [*(value for point in points for value in (point.x, *(point.x_interval or ()))), *filter(None, [budget])]
    )
    y = create_axis([*_list_y_values(points), *filter(None, [original])], min_step=0.5)
    front = find_pareto_front([point for point in points if not point.is_dimmed])
    vertices = [(step_x, point.y) for point, next_point in pairwise(front) for step_x in (point.x, next_point.x)]
    if vertices:
        vertices.append((front[-1].x, front[-1].y))
    return Plot(x_title, y_title, x, y, _assign_labels(points, x, y, front), vertices, budget, original)


def _list_y_values(points: Sequence[Point]) -> list[float]:
    return [value for point in points for value in (point.y, *(point.y_interval or ()))]


def _assign_labels(points: Sequence[Point], x_axis: Axis, y_axis: Axis, front: Sequence[Point]) -> list[Point]:
    """Drop overlapping labels, preferring selected points and then `front`. Preferred points are drawn last."""
    front_points, positions, visible_points = set(front), list[tuple[float, float]](), []
    for point in sorted(points, key=lambda point: (not point.is_selected, point not in front_points)):
        x, y = x_axis.to_percent(point.x), y_axis.to_percent(point.y)
        if len(points) > _MAX_LABELLED_POINTS and not (point.is_selected or point in front_points):
            point = replace(point, label="", x_interval=None, y_interval=None, is_dimmed=bool(front))
        elif any(abs(x - used_x) < _LABEL_WIDTH and abs(y - used_y) < _LABEL_HEIGHT for used_x, used_y in positions):
            point = replace(point, label="")
        else:
            positions.append((x, y))
        visible_points.append(point)
    return visible_points[::-1]
