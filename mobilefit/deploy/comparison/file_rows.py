"""Rows for existing model files, with their counts and their score on the comparison's dataset."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from mobilefit.deploy.comparison.network_rows import PendingRow
from mobilefit.deploy.comparison.scoring import Scorer
from mobilefit.deploy.inspect import Inspection, inspect_operators
from mobilefit.deploy.stored_runs import CHECKPOINT_FORMAT
from mobilefit.errors import MobilefitError, format_option
from mobilefit.export.bundle import open_model_file, open_predictor
from mobilefit.export.files.predictor import Predictor, create_float_predictor, create_predictor
from mobilefit.export.serialized_model import AccuracyError
from mobilefit.importers.loading import load_network
from mobilefit.networks.model import Model
from mobilefit.networks.output_spec import VECTOR_SPEC_TYPES, UnknownSpec
from mobilefit.profilers.targets import Target
from mobilefit.reports.comparison_schema import ComparisonRow
from mobilefit.tasks import get_task


def build_file_row(path: Path, model: Model, fallback: Model, target: Target, scorer: Scorer | None) -> PendingRow:
    """The row of the file at `path` on `target`. `fallback` has the options that `model` and the file omit."""
    file = open_model_file(path, replace(model, resolution=model.resolution or fallback.resolution))
    inspection, name = inspect_operators(file), path.as_posix()
    row = ComparisonRow(
        path.name, name, target.name, file.format, inspection.precision, size_bytes=len(file.content), file=name
    )
    row = replace(_add_counts(row, inspection), resolution=inspection.resolution)
    if target.integer_only and inspection.precision != "int8":
        return PendingRow(replace(row, failure=f"{target.name} is marked integer_only."), None)
    options = replace(model, resolution=inspection.resolution)
    has_image_input = isinstance(get_task(file.metadata.task_spec).spec, VECTOR_SPEC_TYPES)
    if has_image_input and not (file.metadata.preprocess or file.metadata.normalization):
        options = replace(options, mean=model.mean or fallback.mean, std=model.std or fallback.std)
    if not (file.metadata.channel_order or file.metadata.is_always_rgb):
        options = replace(options, channel_order=model.channel_order or fallback.channel_order)
    if file.metadata.task_spec in (None, UnknownSpec()):
        options = replace(options, output_kind=model.output_kind or fallback.output_kind)
    if not file.metadata.labels:
        options = replace(options, labels=model.labels or fallback.labels)
    return PendingRow(_add_score(row, scorer, lambda: create_predictor(file, options)), file.content)


def complete_row(row: ComparisonRow, scorer: Scorer | None) -> ComparisonRow:
    """`row` with the counts that a 0.1.0 manifest omits, evaluated again if there is a `scorer`."""
    if row.failure or not row.file:
        return row
    path, is_checkpoint = Path(row.file), row.format == CHECKPOINT_FORMAT
    try:
        if row.macs is None and is_checkpoint:
            graph = load_network(Model(path)).graph
            row = replace(row, macs=graph.macs, params=graph.params)
        elif row.macs is None:
            row = _add_counts(row, inspect_operators(open_model_file(path, Model(path, resolution=row.resolution))))
    except MobilefitError as error:
        return replace(row, failure=str(error))
    return _add_score(
        row,
        scorer,
        lambda: create_float_predictor(load_network(Model(path))) if is_checkpoint else open_predictor(path),
    )


def _add_counts(row: ComparisonRow, inspection: Inspection) -> ComparisonRow:
    return replace(
        row, macs=inspection.macs, params=inspection.params, peak_activation_bytes=inspection.peak_activation_bytes
    )


def _add_score(row: ComparisonRow, scorer: Scorer | None, load_predictor: Callable[[], Predictor]) -> ComparisonRow:
    """`row` with a new score. If evaluation fails, it keeps its stored score and the error becomes its remark."""
    if not scorer:
        return row
    try:
        score = scorer.score_file(load_predictor())
    except AccuracyError as error:
        return replace(row, failure=str(error))
    except MobilefitError as error:
        return replace(row, remark=f"Not evaluated on {format_option('data')}. {error}")
    if row.score and (row.score.images, row.score.count) == (score.images, score.count):
        score = replace(score, original_top1=row.score.original_top1, original_map50=row.score.original_map50)
    return replace(row, score=score)
