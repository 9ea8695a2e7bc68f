"""Read the reports and manifests of earlier runs, without running a model."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from mobilefit.deploy.output_backup import recover_output_directory
from mobilefit.errors import MobilefitError, format_option
from mobilefit.export import bundle
from mobilefit.export.accuracy import Accuracy, NamedAccuracy
from mobilefit.path_redaction import expand_path
from mobilefit.profilers.latency import Latency
from mobilefit.reports import comparison_schema
from mobilefit.reports.comparison_schema import Comparison, ComparisonRow, Score, StoredRun, join_origin, list_run_rows
from mobilefit.reports.directory_schema import MULTI_RUN_FORMAT_VERSION, DirectoryReport, group_targets_by_run
from mobilefit.reports.schema import FitResult, TargetResult
from mobilefit.storage import MALFORMED_DATA_ERRORS, check_format_version, format_data_error, read_with_limit

CHECKPOINT_FORMAT = "checkpoint"
_REPORT_FILE = "report.json"
_MAX_JSON_BYTES = 100_000_000


@dataclass(frozen=True)
class StoredResults:
    rows: tuple[ComparisonRow, ...]
    runs: tuple[StoredRun, ...] = ()


@dataclass(frozen=True)
class _ManifestMetrics:
    accuracy: Accuracy | NamedAccuracy | None
    latency: Latency | None = None
    macs: int | None = None
    params: int | None = None
    peak_activation_bytes: int | None = None
    latency_notes: tuple[str, ...] = ()


_get_adapter = cache(TypeAdapter)


def read_stored_results(path: Path) -> StoredResults:
    """Read `path`: an output directory, a target directory, or a report's JSON or HTML. Raises MobilefitError."""
    if path.name == bundle.MANIFEST_FILE:
        path = path.parent
    if not path.is_dir():
        return _read_report_rows(path.with_suffix(".json"))
    recover_output_directory(path)
    stored = _read_report_rows(path / _REPORT_FILE) if (path / _REPORT_FILE).is_file() else StoredResults(())
    manifest_rows = [row for manifest in _list_manifests(path) for row in _read_manifest_rows(manifest, path)]
    # An earlier release may have replaced a file without updating the report.
    run_rows = [row for row in stored.rows if row.role or not stored.runs]
    report_rows = [mark_replaced(row) if row.role and _is_replaced(row, manifest_rows) else row for row in run_rows]
    unreported_rows = list_unreported_rows(manifest_rows, report_rows)
    if not report_rows and not unreported_rows:
        raise MobilefitError(
            f"{path} contains no {_REPORT_FILE} and no {bundle.MANIFEST_FILE}. "
            f"Pass the {format_option('out')} directory of fit, export, search or prune."
        )
    return StoredResults((*report_rows, *unreported_rows), stored.runs)


def read_report(path: Path) -> DirectoryReport | Comparison:
    """Read the report.json at `path`. A comparison's paths are made valid from the working directory."""
    report: DirectoryReport | Comparison
    with _open_json(path, "report") as content:
        if "rows" in content:
            check_format_version(path, content["format_version"], comparison_schema.FORMAT_VERSION)
            report = comparison = _locate_files(_get_adapter(Comparison).validate_python(content))
            runs, is_empty = tuple(run.result for run in comparison.runs), not comparison.rows
        else:
            check_format_version(path, content["format_version"], MULTI_RUN_FORMAT_VERSION)
            report = directory_report = _get_adapter(DirectoryReport).validate_python(group_targets_by_run(content))
            runs, is_empty = directory_report.runs, not content["targets"]
        targets = [target for run in runs for target in run.targets]
        if is_empty or not all(any(model.role == "fitted" for model in target.models) for target in targets):
            raise ValueError("it lists no fitted model")
    return report


def read_available_manifest_rows(directory: Path) -> list[ComparisonRow]:
    """The rows of the manifests in `directory`, except those that are damaged or the user's own."""
    rows = []
    for manifest in _list_manifests(directory):
        with suppress(MobilefitError):
            rows += _read_manifest_rows(manifest, directory)
    return rows


def list_unreported_rows(
    manifest_rows: Sequence[ComparisonRow], report_rows: Sequence[ComparisonRow]
) -> list[ComparisonRow]:
    """The `manifest_rows` that are neither a file of `report_rows` nor the checkpoint beside one."""
    reported_paths = {Path(row.file) for row in report_rows if row.file}
    reported_paths |= {path.with_name(bundle.CHECKPOINT_FILE) for path in reported_paths}
    return [row for row in manifest_rows if Path(row.file or "") not in reported_paths]


def remove_stale_targets(
    directory: Path, runs: Sequence[FitResult], is_superseded: Callable[[TargetResult], bool] = lambda _: False
) -> tuple[FitResult, ...]:
    """`runs` without the targets that are superseded, or whose file in `directory` was replaced or deleted."""
    manifest_rows, current_runs = read_available_manifest_rows(directory), []
    for run in runs:
        stale_names = {
            row.target
            for row in list_run_rows(StoredRun(directory.as_posix(), run))
            if row.file and (not Path(row.file).is_file() or _is_replaced(row, manifest_rows))
        }
        targets = tuple(target for target in run.targets if not (target.target in stale_names or is_superseded(target)))
        if targets:
            current_runs.append(replace(run, targets=targets))
    return tuple(current_runs)


def mark_replaced(row: ComparisonRow) -> ComparisonRow:
    return replace(row, file=None, failure="The file was replaced after the report was written.")


def _is_replaced(row: ComparisonRow, manifest_rows: Sequence[ComparisonRow]) -> bool:
    def get_identity(described: ComparisonRow) -> tuple[object, ...]:
        return described.precision, described.size_bytes, described.latency, described.score and described.score.value

    same_file_rows = (other for other in manifest_rows if row.file and Path(other.file or "") == Path(row.file))
    return any(get_identity(other) != get_identity(row) for other in same_file_rows)


def _list_manifests(directory: Path) -> list[Path]:
    paths = directory / bundle.MANIFEST_FILE, *sorted(directory.glob(f"*/{bundle.MANIFEST_FILE}"))
    return list(filter(Path.is_file, paths))


def _read_report_rows(path: Path) -> StoredResults:
    if isinstance(report := read_report(path), Comparison):
        return StoredResults(tuple(map(_invalidate_if_resized, report.rows)), report.runs)
    origin = path.parent.as_posix()
    runs = tuple(StoredRun(origin, run) for run in report.runs)
    other_rows = (replace(row, origin=origin, file=join_origin(origin, row.file or "")) for row in report.other_files)
    return StoredResults((*(row for run in runs for row in list_run_rows(run)), *other_rows), runs)


def _invalidate_if_resized(row: ComparisonRow) -> ComparisonRow:
    """A comparison may have timed or evaluated its files again, so only their sizes identify them."""
    path = Path(row.file or "")
    return mark_replaced(row) if path.is_file() and row.size_bytes not in (None, path.stat().st_size) else row


def _locate_files(comparison: Comparison) -> Comparison:
    def locate_path(path: str) -> str:
        with suppress(MobilefitError, RuntimeError):  # An alias or a user of another machine.
            expanded, base = expand_path(path), expand_path(comparison.working_directory or Path.cwd())
            if expanded.is_absolute() or (base != Path.cwd() and (base / expanded).exists()):
                return (base / expanded).as_posix()
        return path

    rows = (
        replace(row, origin=locate_path(row.origin), file=row.file and locate_path(row.file)) for row in comparison.rows
    )
    runs = (replace(run, origin=locate_path(run.origin)) for run in comparison.runs)
    return replace(comparison, rows=tuple(rows), runs=tuple(runs))


def _read_manifest_rows(path: Path, origin: Path) -> list[ComparisonRow]:
    with _open_json(path, "manifest") as manifest:
        check_format_version(path, manifest["format_version"], bundle.FORMAT_VERSION)
        # The checkpoint beside a model file has no metrics.
        entries = {name: entry for name, entry in manifest["files"].items() if "target" in entry}
        return [_build_manifest_row(path.with_name(name), manifest, entry, origin) for name, entry in entries.items()]


def _build_manifest_row(file: Path, manifest: dict[str, Any], entry: dict[str, Any], origin: Path) -> ComparisonRow:
    accuracy_entry = entry.get("accuracy") if isinstance(entry.get("accuracy"), dict) else None
    metrics = _get_adapter(_ManifestMetrics).validate_python(entry | {"accuracy": accuracy_entry})
    score, is_checkpoint = None, file.name == bundle.CHECKPOINT_FILE
    if (accuracy := metrics.accuracy) and accuracy.score is not None:
        labels = manifest["labels"]
        images = f"{accuracy.count} validation images of {len(labels)} classes, {labels[0]} to {labels[-1]}"
        score = Score.from_metrics(accuracy.metrics, accuracy.float_metrics, accuracy.count, images)
    return ComparisonRow(
        model=str(manifest["name"]),
        origin=origin.as_posix(),
        target=str(entry["target"]),
        format=CHECKPOINT_FORMAT if is_checkpoint else str(entry["format"]),
        precision="float32" if is_checkpoint else str(entry["precision"]),
        resolution=int(manifest["preprocess"]["size"]) if manifest["preprocess"] else None,
        macs=metrics.macs,
        params=metrics.params,
        peak_activation_bytes=metrics.peak_activation_bytes,
        size_bytes=file.stat().st_size if file.is_file() else None,
        latency=metrics.latency,
        latency_notes=metrics.latency_notes,
        score=score,
        file=file.as_posix(),
        failure=None if file.is_file() else "The file no longer exists.",
        remark="Checkpoint: float accuracy, and the latency of its export format." if is_checkpoint else None,
    )


@contextmanager
def _open_json(path: Path, kind: str) -> Iterator[dict[str, Any]]:
    """Yield the JSON at `path`. A data error inside the block becomes a MobilefitError that names `path`."""
    content = read_with_limit(path, _MAX_JSON_BYTES, f"a {kind}")
    try:
        yield json.loads(content, parse_constant=_reject_constant)
    except MALFORMED_DATA_ERRORS as error:
        reason = format_data_error(error)
        if isinstance(error, ValidationError):
            first_error = error.errors()[0]
            reason = f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg'].lower()}"
        raise MobilefitError(f"{path} is damaged or not a mobilefit {kind} ({reason}). Regenerate it.") from error


def _reject_constant(name: str) -> None:
    raise ValueError(f"{name} is not a finite number")
