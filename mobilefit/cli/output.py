"""Results on stdout, as JSON or as text."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, is_dataclass
from typing import TYPE_CHECKING, Any

from mobilefit.profilers.latency import LatencySource, NpuUsage
from mobilefit.profilers.latency_sources import SOURCE_DESCRIPTIONS
from mobilefit.progress import escape_control_characters

if TYPE_CHECKING:
    from mobilefit.export.accuracy import Accuracy


def print_json(result: Any) -> None:
    def to_json_value(value: Any) -> Any:
        return asdict(value) if is_dataclass(value) and not isinstance(value, type) else str(value)

    print(json.dumps(result, indent=2, default=to_json_value))


def print_text(text: str) -> None:
    """Print `text` with control characters escaped, since it may contain labels or names read from a file."""
    print(escape_control_characters(text))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, wrap_last_only: bool = False) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for title in header:
        table.add_column(title, overflow="fold", no_wrap=wrap_last_only and title != header[-1])
    for row in rows:
        table.add_row(*(escape_control_characters(str(cell)) for cell in row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    console.print(table)


def format_millions(count: int) -> str:
    return f"{count / 1e6:.2f}M" if count < 1e7 else f"{count / 1e6:.1f}M"


def format_latency(ms: float, source: LatencySource) -> str:
    return f"{ms:.3g} ms, {SOURCE_DESCRIPTIONS[source]}"


def format_npu_usage(usage: NpuUsage) -> str:
    memories = {"SRAM": usage.sram_bytes, "DRAM": usage.dram_bytes, "flash": usage.flash_bytes}
    sizes = (f"{size_bytes / 1e3:,.1f} kB of {name}" for name, size_bytes in memories.items() if size_bytes)
    return ", ".join([f"{usage.cycles:,} cycles", *sizes])


def format_accuracy(accuracy: Accuracy, unit: str = "images") -> str:
    """The metrics and the verdict, then indented lines for the classes and for the reasons of "inconclusive"."""
    from mobilefit.tasks.metrics import format_class_values

    pairs = zip(accuracy.metrics, accuracy.float_metrics, strict=True)
    metrics = ", ".join(
        f"{metric.name} {metric.value:.1f}% (float {reference.value:.1f}%)" for metric, reference in pairs
    )
    lines = [
        f"{metrics or 'no labels'}, agreement {accuracy.agreement:.1f}% on {accuracy.count} validation {unit}; "
        f"drop {accuracy.drop:.1f} ± {accuracy.drop_standard_error:.1f}, "
        f"limit {accuracy.max_drop:g}: {accuracy.verdict}"
    ]
    if rows := accuracy.classes:
        lines.append(format_class_values({r.label: r.value for r in rows}, {r.label: r.float_value for r in rows}))
    lines += accuracy.explain_inconclusive(unit)
    return "\n  ".join(map(escape_control_characters, lines))
