"""The report as Markdown, for a pull request or a wiki: tables only, without charts or images."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import starmap

from mobilefit.reports import breakdown, findings
from mobilefit.reports.comparison_schema import Comparison, ComparisonRow
from mobilefit.reports.contents import Panel, ReportContents
from mobilefit.reports.formatting import format_millions, format_ms, format_percent, format_size, format_tenths
from mobilefit.reports.privacy import PYTHON_CALL_PREFIX
from mobilefit.reports.schema import BlockCost, FitResult, TargetResult
from mobilefit.reports.terminal import build_fit_table, format_latency

_MODEL_COLUMNS = (
    *("#", "Model", "Source", "Input", "Target", "File"),
    *("MACs", "Parameters", "Size", "Peak activations", "Latency"),
)


def render_markdown(contents: ReportContents) -> str:
    return "\n\n".join(filter(None, _render_paragraphs(contents))) + "\n"


def _render_paragraphs(contents: ReportContents) -> Iterator[str]:
    yield f"# mobilefit report: {_escape_text(contents.title)}"
    if comparison := contents.comparison:
        for recommendation in comparison.picks:
            index = recommendation.row
            prefix = "" if index is None else f"#{index + 1}, {contents.rows[index].title}. "
            badges = ", ".join(text for text, _ in findings.list_recommendation_badges(recommendation))
            yield f"**{_escape_text(recommendation.target)}: {badges}.** {_escape_text(prefix + recommendation.reason)}"
            yield _render_list(recommendation.notes)
        yield _render_list(comparison.notes)
    for run in contents.runs:
        yield f"## {_escape_text(run.origin)}" if run.origin else ""
        yield _render_table(*build_fit_table(run.result))
        yield _render_list(
            f"{target.target}: {note}"
            for target in run.result.targets
            for note in filter(None, [target.failure, *findings.list_warnings(target)])
        )
    yield "## All models"
    rows = starmap(_format_model_cells, enumerate(contents.rows))
    yield _render_table((*_MODEL_COLUMNS, contents.metric_title), rows)
    for panel in contents.panels:
        yield from _render_details(panel)
    for index, row in contents.breakdown_rows.items():
        yield f"## {_escape_text(f'#{index + 1} {row.model} on {row.target}')}"
        yield _render_stage_table(row.blocks)
    yield "## Reproduce"
    if comparison:
        yield from _render_reproduction(comparison)
    for run in contents.runs:
        yield from _render_reproduction(run.result)


def _format_model_cells(index: int, row: ComparisonRow) -> Sequence[object]:
    latency, score = format_latency(row.latency), ""
    if row.latency and not row.latency.npu:
        latency += " ({} to {})".format(*map(format_ms, row.latency.interval_ms))
    if row.score:
        score = "{}% ({} to {})".format(*map(format_tenths, (row.score.value, *row.score.interval)))
        score += f" of {row.score.count:,}"
        score += "".join(f", {metric.name} {format_percent(metric.value)}" for metric in row.score.secondary_metrics)
    return (
        *(index + 1, row.title + ", failed" * bool(row.failure), row.file or row.origin, row.resolution or ""),
        *(row.target, f"{row.format} {row.precision}"),
        *("" if count is None else format_millions(count) for count in (row.macs, row.params)),
        *("" if size is None else format_size(size) for size in (row.size_bytes, row.peak_activation_bytes)),
        *(latency, score),
    )


def _render_details(panel: Panel) -> Iterator[str]:
    target = panel.target
    yield f"## {_escape_text(panel.title)}"
    yield _render_stage_table(findings.get_models_by_role(target)["fitted"].blocks)
    yield _render_table(("Change", "Layer", "Before", "After"), _list_changes(target))
    layers = target.quantization.worst_layers if target.quantization else ()
    yield _render_table(("Layer", "int8 error fraction"), ((row.layer, format_percent(row.share)) for row in layers))
    for table in findings.list_class_tables(target.by_class):
        rows = ((label, count, format_percent(old), format_percent(new)) for label, count, old, new, _ in table.rows)
        yield _render_table(("Class", table.count_title, f"Original {table.metric_title}", table.metric_title), rows)
    if fusion := target.fusion:
        columns = ((source.modality, ", ".join(source.columns)) for source in fusion.sources if source.columns)
        yield _render_table(("Modality", "Columns"), columns)
        header = "Fusion layer", *(_escape_text(source.modality) for source in fusion.sources), "Units", "Activation"
        cells = ((number, *layer.taps, layer.width, layer.activation) for number, layer in enumerate(fusion.layers, 1))
        yield _render_table(header, cells)
        yield _render_table(("Baseline", "Top-1"), ((row.name, format_percent(row.top1)) for row in fusion.baselines))
    yield _render_list(target.notes)


def _list_changes(target: TargetResult) -> Iterator[Sequence[object]]:
    for change in target.search.changes if target.search else ():
        yield change.kind, change.layer, change.before, change.after
    for width in target.widths:
        if width.before != width.after:
            yield "channels", width.layer, width.before, width.after


def _render_stage_table(blocks: Sequence[BlockCost]) -> str:
    rows = (
        (cost.stage, "unknown" if cost.latency_ms is None else format_ms(cost.latency_ms), format_millions(cost.macs))
        for cost in breakdown.sum_by_stage(blocks)
    )
    return _render_table(("Stage", "Predicted ms", "MACs"), rows)


def _render_reproduction(result: FitResult | Comparison) -> Iterator[str]:
    fence = "```" + max(re.findall("`+", result.command), key=len, default="")
    language = "python" if result.command.startswith(PYTHON_CALL_PREFIX) else "sh"
    yield f"{fence}{language}\n{result.command}\n{fence}"
    versions = ", ".join(f"{name} {version}" for name, version in result.versions.items())
    yield _escape_text(f"Seed {result.seed}. {versions}")


def _render_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    body = [map(_escape_text, row) for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body)) if body else ""


def _render_list(lines: Iterable[str]) -> str:
    return "\n".join(f"- {_escape_text(line)}" for line in lines)


def _escape_text(value: object) -> str:
    """`value` on one line, with Markdown syntax escaped. An underscore inside a word needs no escape."""
    return re.sub(r"[\\`*\[\]<>|&~$]|^[#+-](?= )|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(str(value).split()))
