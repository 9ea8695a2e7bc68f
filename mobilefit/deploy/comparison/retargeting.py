"""Rows for a stored run on a target for which it has no results."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mobilefit.deploy.stored_runs import CHECKPOINT_FORMAT, StoredResults
from mobilefit.errors import format_option
from mobilefit.export.bundle import CHECKPOINT_FILE
from mobilefit.reports.comparison_schema import ComparisonRow
from mobilefit.reports.schema import FitResult


@dataclass(frozen=True)
class StoredFile:
    """A run's model file or checkpoint."""

    row: ComparisonRow
    """The stored row with its accuracy. For a checkpoint, that of a file exported from it."""
    run: FitResult | None
    has_checkpoint_row: bool = False
    """Whether this is a model file whose checkpoint gets its own row."""


def list_stored_files(target_name: str, stored: Sequence[StoredResults]) -> dict[str, StoredFile]:
    """By path, the checkpoints and model files of those `stored` results that have no row for `target_name`."""
    files: dict[str, StoredFile] = {}
    for results in stored:
        if any(row.target == target_name for row in results.rows):
            continue
        for row in results.rows:
            if not (row.file and (path := Path(row.file)).is_file()):
                continue
            runs = (run.result for run in results.runs if run.origin == row.origin)
            run = next((run for run in runs if any(target.target == row.target for target in run.targets)), None)
            if has_checkpoint := (checkpoint := path.with_name(CHECKPOINT_FILE)).is_file():
                files.setdefault(checkpoint.as_posix(), StoredFile(row, run))
            files.setdefault(path.as_posix(), StoredFile(row, run, has_checkpoint))
    return files


def complete_retargeted_rows(
    rows: Sequence[ComparisonRow], files: dict[str, StoredFile], *, has_data: bool
) -> Iterator[ComparisonRow]:
    """Add the stored accuracy to the new `rows` of `files`, unless `has_data`.

    A model file without a latency on the target is omitted if its checkpoint gives a prediction.
    """
    for row in rows:
        stored = files.get(row.origin)
        if stored and stored.has_checkpoint_row and not row.latency:
            continue
        yield _add_stored_results(row, stored) if stored and not (has_data or row.failure) else row


def _add_stored_results(row: ComparisonRow, stored: StoredFile) -> ComparisonRow:
    source = stored.row
    if row.file:  # The same bytes have the same accuracy.
        return replace(row, score=source.score)
    if row.command and stored.run:
        data_options = ["--data", stored.run.data.folder, "--seed", str(stored.run.seed)]
        row = replace(row, command=f"{row.command} {shlex.join(data_options)}")
    if not source.score:
        return row
    hint = f"Pass {format_option('data')} to measure this export's."
    # Quantization can lose any amount of accuracy, so a float result says nothing about an int8 export.
    if row.precision == "int8" and source.precision != "int8":
        return replace(row, remark=f"Only the float accuracy is stored. {hint}")
    kind = CHECKPOINT_FORMAT if source.format == CHECKPOINT_FORMAT else f"{source.precision} file"
    return replace(row, score=source.score, remark=f"The accuracy is that of the {kind} for {source.target}. {hint}")
