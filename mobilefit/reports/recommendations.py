"""The recommended row for each target, and its caveats."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter, sub

from mobilefit.errors import format_option
from mobilefit.profilers.latency import Latency
from mobilefit.profilers.latency_sources import BudgetVerdict, get_budget_verdict, get_untimed_note, is_device_timed
from mobilefit.reports.comparison_schema import ComparisonRow, Recommendation, Score, group_by_target
from mobilefit.tasks.metrics import Interval

_MAX_LISTED_ROWS = 6


def has_overlap(first: Interval, second: Interval) -> bool:
    return first[0] <= second[1] and second[0] <= first[1]


def get_comparable_scores(rows: Mapping[int, ComparisonRow]) -> dict[int, Score]:
    """The scores of `rows` on the validation set that is most common among the deployable rows."""
    scores = {index: row.score for index, row in rows.items() if row.score}
    deployable_scores = [score for index, score in scores.items() if rows[index].is_deployable] or list(scores.values())
    modal_keys = [key for key, _ in Counter((score.images, score.count) for score in deployable_scores).most_common(1)]
    return {index: score for index, score in scores.items() if (score.images, score.count) in modal_keys}


def recommend_rows(rows: Sequence[ComparisonRow], budget_ms: float | None, max_drop: float) -> list[Recommendation]:
    """Per target, the most accurate of `rows` within `budget_ms`, or else the fastest within `max_drop` points."""
    return [_recommend_row(target, group, budget_ms, max_drop) for target, group in group_by_target(rows).items()]


def _recommend_row(
    target: str, rows: Mapping[int, ComparisonRow], budget_ms: float | None, max_drop: float
) -> Recommendation:
    latencies = {index: row.latency for index, row in rows.items() if row.is_deployable and row.latency}
    if not latencies:
        reason = "Every model failed."
        if any(row.is_deployable for row in rows.values()):
            reason = f"No latency is known. Attach the device and pass {format_option('target', target)}."
        return Recommendation(target, None, "none", reason, None, ())
    scores, notes = get_comparable_scores(rows), _list_target_notes(rows, latencies)
    verdicts = {index: _check_budget(latency, budget_ms) for index, latency in latencies.items()}
    feasible = [index for index in latencies if index in scores and verdicts[index] != "missed"]
    if not feasible:
        best = min(latencies, key=lambda index: latencies[index].ms)
        cause = "It was not evaluated on the same validation set" if rows[best].score else "Its accuracy is unknown"
        hint = f"{cause}: pass {format_option('data')}."
        if verdicts[best] == "missed":
            hint = "No model is within the budget."
        if tied := _find_ties(best, {index: latency.interval_ms for index, latency in latencies.items()}):
            notes.insert(0, f"Its latency ties within noise with {_format_rows(tied)}.")
        reason = f"The fastest of {len(latencies)}. {hint}"
        return Recommendation(target, best, "fastest", reason, verdicts[best], tuple(notes))

    values = _list_ranked_values({index: scores[index] for index in feasible})
    best = max(feasible, key=lambda index: (sum(values[index]), -latencies[index].ms))
    reason = f"The most accurate of {len(feasible)} within the budget."
    if budget_ms is None:
        within_drop = [
            index for index in feasible if max(map(sub, values[best], values[index], strict=True)) <= max_drop
        ]
        best = min(within_drop, key=lambda index: latencies[index].ms)
        unit = "point" if max_drop == 1 else "points"
        reason = f"The fastest within {max_drop:g} {unit} of the most accurate of {len(feasible)}."
    if len(feasible) == 1:
        reason = "The only model with a known latency and accuracy" + (" within the budget." if budget_ms else ".")
    if unscored := _format_rows([index for index in latencies if index not in scores]):
        hint = f"See {format_option('data')}."
        notes.append(f"Not ranked, because not evaluated on the same validation set: {unscored}. {hint}")
    accuracy_ties = _find_ties(best, {index: scores[index].interval for index in feasible})
    tie_notes = _describe_ties(best, {index: latencies[index].interval_ms for index in (best, *accuracy_ties)})
    return Recommendation(target, best, "recommended", reason, verdicts[best], (*tie_notes, *notes))


def _list_ranked_values(scores: Mapping[int, Score]) -> dict[int, tuple[float, ...]]:
    """The primary metric of each of `scores`, and its balanced accuracy if all have one."""
    balanced = {i: score.balanced_accuracy for i, score in scores.items() if score.balanced_accuracy is not None}
    if len(balanced) < len(scores):
        return {index: (score.value,) for index, score in scores.items()}
    return {index: (score.value, balanced[index]) for index, score in scores.items()}


def _check_budget(latency: Latency, budget_ms: float | None) -> BudgetVerdict | None:
    return None if budget_ms is None else get_budget_verdict(latency, is_over_budget=latency.ms > budget_ms)


def _find_ties(best: int, intervals: Mapping[int, Interval]) -> list[int]:
    return [index for index, interval in intervals.items() if index != best and has_overlap(interval, intervals[best])]


def _describe_ties(best: int, intervals_ms: Mapping[int, Interval]) -> Iterator[str]:
    """`intervals_ms` has the latency intervals of row `best` and of the rows that tie with it in accuracy."""
    if tied := _find_ties(best, intervals_ms):
        yield f"It ties within noise, in both latency and accuracy, with {_format_rows(tied)}."
    if faster := [index for index, interval in intervals_ms.items() if interval[1] < intervals_ms[best][0]]:
        yield f"Its accuracy ties within noise with the faster {_format_rows(faster)}. Use more validation samples."


def _list_target_notes(rows: Mapping[int, ComparisonRow], latencies: Mapping[int, Latency]) -> list[str]:
    notes = []
    get_network_key = attrgetter("model", "resolution", "macs", "format")
    float_latencies = {
        get_network_key(row): row.latency for row in rows.values() if row.precision == "float32" and row.latency
    }
    slower_indices = [
        index
        for index, row in rows.items()
        if row.precision == "int8"
        and row.latency
        and (float_latency := float_latencies.get(get_network_key(row)))
        and float_latency.interval_ms[1] < row.latency.interval_ms[0]
    ]
    if slower_indices:
        notes.append(f"Float is faster than int8 here: {_format_rows(slower_indices)} would run faster in float32.")
    sources = sorted({latency.source for latency in latencies.values()})
    if len(sources) > 1:
        notes.append(f"The latencies have mixed sources ({', '.join(sources)}), so small differences are unreliable.")
    elif not is_device_timed(sources[0]):
        notes.append(get_untimed_note(sources[0]))
    untimed_rows = (rows[index] for index, latency in latencies.items() if not is_device_timed(latency.source))
    return [*notes, *dict.fromkeys(note for row in untimed_rows for note in row.latency_notes)]


def _format_rows(indices: Sequence[int]) -> str:
    numbers = ", ".join(f"#{index + 1}" for index in indices[:_MAX_LISTED_ROWS])
    return numbers + (f" and {len(indices) - _MAX_LISTED_ROWS} more" if len(indices) > _MAX_LISTED_ROWS else "")
