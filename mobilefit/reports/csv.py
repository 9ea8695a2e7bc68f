"""The table of models as CSV, unrounded."""

import csv
import io
from collections.abc import Sequence

from mobilefit.reports.comparison_schema import ComparisonRow

_ROW_FIELDS = (
    *("model", "origin", "role", "target", "format", "precision", "resolution"),
    *("macs", "params", "size_bytes", "peak_activation_bytes", "file", "failure", "remark"),
)
_LATENCY_FIELDS = ("latency_ms", "latency_source", "latency_low_ms", "latency_high_ms")
_SCORE_FIELDS = ("top1", "top1_low", "top1_high", "original_top1", "image_count", "images")
_MAP_FIELDS = ("map50", "map50_low", "map50_high", "map", "original_map50")
_NPU_FIELDS = ("cycles", "sram_bytes", "dram_bytes", "flash_bytes")


def render_csv(rows: Sequence[ComparisonRow]) -> str:
    # Without the byte-order mark, Excel misreads names that are not ASCII.
    buffer = io.StringIO()
    buffer.write("\N{BYTE ORDER MARK}")
    writer = csv.writer(buffer)
    writer.writerow(
        (
            *_ROW_FIELDS,
            *_LATENCY_FIELDS,
            "predicted_ms",
            *_SCORE_FIELDS,
            *_MAP_FIELDS,
            "latency_notes",
            *_NPU_FIELDS,
            "balanced_accuracy",
        )
    )
    writer.writerows(map(_escape_formula, _list_cells(row)) for row in rows)
    return buffer.getvalue()


def _list_cells(row: ComparisonRow) -> list[object]:
    latency, score = row.latency, row.score
    return [
        *(getattr(row, field) for field in _ROW_FIELDS),
        *((latency.ms, latency.source, *latency.interval_ms) if latency else [None] * len(_LATENCY_FIELDS)),
        row.predicted and row.predicted.ms,
        *((score.top1, *score.interval, score.original_top1) if score and score.top1 is not None else [None] * 4),
        *((score.count, score.images) if score else [None] * 2),
        *(
            (score.map50, *score.interval, score.map, score.original_map50)
            if score and score.map50 is not None
            else [None] * 5
        ),
        " ".join(row.latency_notes),
        *(getattr(latency.npu, field) if latency and latency.npu else None for field in _NPU_FIELDS),
        score and score.balanced_accuracy,
    ]


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe to a `cell` that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
