"""The `report` pipeline: collect the rows, and recommend one for each target."""

import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import get_args

from mobilefit.data.provenance import Provenance, merge_provenances
from mobilefit.deploy.command_line import format_command_line, format_model_spec, get_model_options
from mobilefit.deploy.comparison.fallback_options import apply_fallback
from mobilefit.deploy.comparison.file_rows import build_file_row, complete_row
from mobilefit.deploy.comparison.network_rows import PendingRow, build_network_row, load_compared_network, measure_rows
from mobilefit.deploy.comparison.retargeting import complete_retargeted_rows, list_stored_files
from mobilefit.deploy.comparison.scoring import Scorer
from mobilefit.deploy.stored_runs import StoredResults, read_stored_results
from mobilefit.errors import MobilefitError, format_option
from mobilefit.export.bundle import open_model_file
from mobilefit.export.lowering import Format, Precision
from mobilefit.importers.loading import load_network
from mobilefit.importers.model_import import can_import
from mobilefit.importers.provenance_files import read_provenance
from mobilefit.networks.model import Model
from mobilefit.networks.zoo import ZOO_NAMES
from mobilefit.profilers.targets import Target
from mobilefit.progress import track_progress
from mobilefit.reports.comparison_schema import Comparison, ComparisonRow, Recommendation, StoredRun, list_run_rows
from mobilefit.reports.recommendations import recommend_rows
from mobilefit.tasks import DEFAULT_TASK, Task, get_task

_MAX_NEW_ROWS = 1000
_MAX_DETAILED_TARGETS = 6
_PACKAGES = ("mobilefit", "ai-edge-litert", "onnxruntime", "numpy")


@dataclass(frozen=True)
class ComparisonRequest:
    sources: Sequence[Model]
    targets: Sequence[Target]
    """Empty means the targets of the stored runs, or else the host."""
    known_targets: Mapping[str, Target]
    formats: Sequence[Format]
    precisions: Sequence[Precision]
    widths: Sequence[float]
    resolutions: Sequence[int]
    fallback: Model
    """The mean, std and labels for files that do not embed them."""
    data: Path | None
    budget_ms: float | None
    max_drop: float
    fast: bool
    seed: int


def compare_models(request: ComparisonRequest, *, html_path: Path, devices: Path | None) -> Comparison:
    """Compare the sources of `request`. The keyword arguments only appear in the recorded command line."""
    stored = [read_stored_results(_get_path(source)) for source in request.sources if _is_stored(source)]
    stored_rows = [row for results in stored for row in results.rows]
    targets = request.targets or _get_default_targets(stored_rows, request.known_targets)
    models_by_target = _list_models_by_target(request, stored, targets)
    scorer = None
    if request.data:
        task = _find_task(request, stored_rows)
        provenance = merge_provenances(_list_provenances(request, stored_rows))
        scorer = Scorer(task, task.open_dataset(request.data, request.seed, provenance), request.fast, request.seed)

    if request.targets:
        stored_rows = [row for row in stored_rows if row.target in {target.name for target in targets}]
    rows = [complete_row(row, scorer) for row in track_progress(list(dict.fromkeys(stored_rows)), "Reading the runs")]
    for target, models in models_by_target.items():
        stored_files = list_stored_files(target.name, stored) if request.targets else {}
        for format in get_args(Format):
            if request.targets:
                rows = measure_rows(target, format, (_queue_if_untimed(row, target, format) for row in rows))
            new_rows = measure_rows(target, format, _generate_pending_rows(request, models, target, format, scorer))
            rows += complete_retargeted_rows(new_rows, stored_files, has_data=bool(scorer))
    if not rows:
        raise MobilefitError(f"The runs have no results for that {format_option('target')}, and no file to time on it.")

    runs = list(
        {
            (run.origin, *(target.target for target in run.result.targets)): run
            for results in stored
            for run in results.runs
        }.values()
    )
    is_unmodified_run = len(runs) == 1 and request.budget_ms is None and not scorer and rows == list_run_rows(runs[0])
    constraints = request.budget_ms, request.max_drop
    recommendations = () if is_unmodified_run else tuple(recommend_rows(rows, *constraints))
    runs = [filtered_run for run in runs if (filtered_run := _filter_run_targets(rows, run)).result.targets]
    detailed_runs = _select_detailed_runs(runs, rows, recommendations)
    notes = _list_split_warnings(runs, scorer)
    if len(detailed_runs) < len(runs):
        notes.append(f"Details cover {len(detailed_runs)} of the {len(runs)} runs. Each run has its own report.")
    versions = {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES}
    command = _format_command(request, html_path, devices)
    return Comparison(
        recommendations, tuple(rows), detailed_runs, *constraints, tuple(notes), command, request.seed, versions
    )


def _find_task(request: ComparisonRequest, stored_rows: Sequence[ComparisonRow]) -> Task:
    """The task of the first model that loads. Other load errors are reported in their rows."""
    file_models = (Model(row.file, resolution=row.resolution) for row in stored_rows if row.file)
    for model in (*file_models, *(source for source in request.sources if not _is_stored(source))):
        with suppress(MobilefitError):
            if _get_file_format(model):
                return get_task(open_model_file(_get_path(model), model).metadata.task_spec)
            return get_task(load_network(model, shapes_only=True))
    return DEFAULT_TASK


def _list_provenances(request: ComparisonRequest, stored_rows: Sequence[ComparisonRow]) -> Iterator[Provenance]:
    """All models share one validation split, so it excludes what any of them was trained on."""
    file_models = (Model(file) for file in dict.fromkeys(row.file for row in stored_rows if row.file))
    for model in (*file_models, *(source for source in request.sources if not _is_stored(source))):
        with suppress(MobilefitError):  # Its row reports the error.
            is_file = _get_file_format(model)
            yield read_provenance(_get_path(model)) if is_file else load_network(model, shapes_only=True).provenance


def _get_path(source: Model) -> Path:
    return Path(str(source.name)).expanduser()


def _is_stored(source: Model) -> bool:
    path = _get_path(source)
    return source.name not in ZOO_NAMES and (path.is_dir() or path.suffix.lower() in (".json", ".html"))


def _get_file_format(source: Model) -> str | None:
    suffix = _get_path(source).suffix.lower().removeprefix(".")
    return suffix if suffix in get_args(Format) else None


def _get_default_targets(rows: Sequence[ComparisonRow], known_targets: Mapping[str, Target]) -> list[Target]:
    names = dict.fromkeys(row.target for row in rows if row.target in known_targets)
    return [known_targets[name] for name in names or ["host"]]


def _list_models_by_target(
    request: ComparisonRequest, stored: Sequence[StoredResults], targets: Sequence[Target]
) -> dict[Target, list[Model]]:
    """The models to time on each of `targets`. Raises MobilefitError for an invalid `request`, before any timing."""
    sources = [source for source in request.sources if not _is_stored(source)]
    has_zoo_options = request.widths or (request.resolutions and not any(map(_is_foreign_model, sources)))
    if has_zoo_options and not any(source.name in ZOO_NAMES for source in sources):
        raise MobilefitError(
            f"{format_option('width')} and {format_option('resolution')} apply to zoo names, and none is given. "
            "See `mobilefit models`."
        )
    file_type_count = max(len(request.formats), 1) * max(len(request.precisions), 1)
    variant_count = max(len(request.widths), 1) * max(len(request.resolutions), 1)
    model_count = sum(variant_count if source.name in ZOO_NAMES else 1 for source in sources)
    if (count := model_count * file_type_count * len(targets)) > _MAX_NEW_ROWS:
        raise MobilefitError(f"The request has {count:,} models to time, and the limit is {_MAX_NEW_ROWS:,}.")
    models = [model for source in sources for model in _expand_variants(source, request)]
    for model in models:
        if not _get_file_format(model):
            load_network(model, shapes_only=True)
        elif not _get_path(model).is_file():
            raise MobilefitError(f"{model.name} is not a file. Check the path.")
    return {
        target: list(
            dict.fromkeys([*map(Model, list_stored_files(target.name, stored) if request.targets else ()), *models])
        )
        for target in targets
    }


def _is_foreign_model(source: Model) -> bool:
    return source.name not in ZOO_NAMES and can_import(_get_path(source))


def _expand_variants(source: Model, request: ComparisonRequest) -> list[Model]:
    if _is_foreign_model(source) and not _get_file_format(source):
        resolution = source.resolution or next(iter(request.resolutions), None)
        return [apply_fallback(replace(source, resolution=resolution), request.fallback, request.data is not None)]
    if source.name not in ZOO_NAMES:
        return [source]
    resolutions: Sequence[int | None] = [*request.resolutions] or [source.resolution]
    variants = product(request.widths or [source.width], resolutions)
    return [replace(source, width=width, resolution=resolution) for width, resolution in variants]


def _queue_if_untimed(row: ComparisonRow, target: Target, format: Format) -> PendingRow:
    """Queue the file of `row` if it has no latency, as after an export without a latency table."""
    needs_timing = (row.target, row.format) == (target.name, format) and not (row.latency or row.failure)
    path = Path(row.file) if needs_timing and row.file else None
    return PendingRow(row, path.read_bytes() if path and path.is_file() else None)


def _generate_pending_rows(
    request: ComparisonRequest, models: Sequence[Model], target: Target, format: Format, scorer: Scorer | None
) -> Iterator[PendingRow]:
    """A file keeps its format and precision. Other `models` are converted to each requested combination."""
    file_formats = (format, None) if format in (request.formats or [target.format]) else (format,)
    matching_models = [model for model in models if _get_file_format(model) in file_formats]
    for model in track_progress(matching_models, f"{target.name}, {format}"):
        if _get_file_format(model):
            fallback = replace(request.fallback, resolution=next(iter(request.resolutions), None))
            yield build_file_row(_get_path(model), model, fallback, target, scorer)
            continue
        network = load_compared_network(model, scorer)
        for precision in request.precisions or [target.precision]:
            yield build_network_row(model, network, target, (format, precision), scorer)


def _filter_run_targets(rows: Sequence[ComparisonRow], run: StoredRun) -> StoredRun:
    targets = tuple(target for target in run.result.targets if any(row.target == target.target for row in rows))
    return replace(run, result=replace(run.result, targets=targets))


def _select_detailed_runs(
    runs: Sequence[StoredRun], rows: Sequence[ComparisonRow], recommendations: Sequence[Recommendation]
) -> tuple[StoredRun, ...]:
    """The leading `runs`, recommended ones first, until they cover `_MAX_DETAILED_TARGETS` targets."""
    selected_origins = {rows[item.row].origin for item in recommendations if item.row is not None}
    detailed_runs: list[StoredRun] = []
    for run in sorted(runs, key=lambda run: run.origin not in selected_origins):
        if sum(len(included.result.targets) for included in detailed_runs) < _MAX_DETAILED_TARGETS:
            detailed_runs.append(run)
    return tuple(detailed_runs)


def _list_split_warnings(runs: Sequence[StoredRun], scorer: Scorer | None) -> list[str]:
    if not scorer or scorer.dataset.inherited_provenance.is_complete:
        return []
    return [
        "Some models have no record of their training samples, so the validation samples may be among them.",
        *(
            f"{run.origin} split its dataset with seed {run.result.seed}. If it has no record and this is the same "
            f"dataset, pass {format_option('seed', run.result.seed)}."
            for run in runs
            if run.result.seed != scorer.seed and "content hash" in scorer.dataset.split
        ),
    ]


def _format_command(request: ComparisonRequest, html_path: Path, devices: Path | None) -> str:
    list_options: dict[str, Sequence[object]] = {
        "target": [target.name for target in request.targets],
        "format": request.formats,
        "precision": request.precisions,
        "width": request.widths,
        "resolution": request.resolutions,
    }
    options: dict[str, object] = {name: tuple(values) for name, values in list_options.items() if values}
    options |= get_model_options(request.fallback) | {
        "data": request.data,
        "budget": request.budget_ms,
        "max_drop": None if request.budget_ms else request.max_drop,
        "seed": request.seed or None,
        "devices": devices,
        "out": html_path,
        "fast": request.fast,
    }
    return format_command_line("report", list(map(format_model_spec, request.sources)), options)
