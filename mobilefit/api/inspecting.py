"""The `inspect`, `eval` and `predict` functions."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mobilefit.api.arguments import (
    DEFAULT_MODEL,
    PathLike,
    find_targets,
    load_model,
    resolve_file_type,
    to_model,
    to_optional_path,
    to_path,
    to_sequence,
)
from mobilefit.api.validation import validate_arguments
from mobilefit.deploy import inspect as pipeline
from mobilefit.deploy.inspect import Inspection
from mobilefit.errors import MobilefitError, format_option
from mobilefit.export.bundle import open_model_file, open_predictor
from mobilefit.export.files.channel_order_check import check_channel_order
from mobilefit.export.files.model_file import is_model_file
from mobilefit.export.files.predictor import Predictor
from mobilefit.export.lowering import Format, Precision
from mobilefit.importers.provenance_files import read_provenance
from mobilefit.networks.model import Model
from mobilefit.networks.network import Network
from mobilefit.profilers.targets import Target
from mobilefit.tasks.classification.evaluation import ClassificationEvaluation, ClassPrediction
from mobilefit.tasks.detection.boxes import CONFIDENCE_THRESHOLD
from mobilefit.tasks.detection.evaluation import DetectionEvaluation, ImageDetections
from mobilefit.tasks.inference import Evaluation, PredictOptions, Printable
from mobilefit.tasks.regression.task import ValuePrediction
from mobilefit.tasks.thresholded.task import ThresholdPrediction


@validate_arguments
def inspect(
    model: Model | PathLike = DEFAULT_MODEL,
    *,
    target: str | None = None,
    format: Format | None = None,
    precision: Precision | None = None,
    data: PathLike | None = None,
    devices: PathLike | None = None,
) -> Inspection:
    """The MACs, parameters and memory of `model` per block, and its latency on `target`, which `devices` may define.

    With `data`, also each layer's channel statistics on those images. Only that downloads a zoo model's weights.
    A .tflite or .onnx file is timed unmodified, unless `format` or `precision` differs from its own.
    """
    options, data_path = to_model(model), to_optional_path(data)
    resolved_target = None if target is None else find_targets([target], devices)[0]
    if (path := options.path) and is_model_file(path):
        return _inspect_file(path, options, resolved_target, format, precision, data_path)
    network = load_model(options, shapes_only=not data_path)
    return _add_analysis(_inspect_network(network, resolved_target, format, precision), network, data_path)


@validate_arguments
def eval(file: Model | PathLike, *, data: PathLike) -> ClassificationEvaluation | DetectionEvaluation | Evaluation:
    """The top-1 or mAP of the .tflite or .onnx `file` in its runtime, on `data`'s validation split or else all of it.

    Samples that the provenance.bin beside the file records as trained on are left out, with their near-duplicates.
    Pass a `Model` with `mean`, `std` and `labels` if neither the file nor a model.json beside it has them.
    """
    predictor = _load_predictor(file)
    provenance = read_provenance(to_path(str(to_model(file).name)))
    dataset = predictor.task.open_evaluation_dataset(to_path(data), provenance)
    if predictor.assumes_rgb:
        check_channel_order(str(to_model(file).name), predictor, dataset.val)
    return predictor.task.evaluate_model(predictor, dataset)


@validate_arguments
def predict(
    file: Model | PathLike,
    images: Sequence[PathLike],
    *,
    top: int = 5,
    min_score: float = CONFIDENCE_THRESHOLD,
    out: PathLike | None = None,
    force: bool = False,
) -> tuple[ClassPrediction | ImageDetections | ThresholdPrediction | ValuePrediction | Printable, ...]:
    """The `top` most probable classes for each of `images`, from a `file` as `eval` takes it.

    A detector returns boxes that score at least `min_score`, and draws them in the directory `out`, where `force`
    replaces other files. A fused model takes one sample, as `"name=path"` or `"name=1.5,2"` per modality.
    """
    predictor, options = _load_predictor(file), PredictOptions(top, min_score, to_optional_path(out), force)
    return predictor.task.predict_inputs(predictor, list(map(str, to_sequence(images))), options)


def _load_predictor(file: Model | PathLike) -> Predictor:
    options = to_model(file)
    return open_predictor(to_path(str(options.name)), options)


def _inspect_network(
    network: Network, target: Target | None, format: Format | None, precision: Precision | None
) -> Inspection:
    if target:
        return pipeline.inspect_on_target(network, target, *resolve_file_type(target, format, precision))
    return pipeline.inspect_network(network, resolve_file_type(Target("", "local"), format, precision or "float32")[1])


def _inspect_file(
    path: Path,
    options: Model,
    target: Target | None,
    format: Format | None,
    precision: Precision | None,
    data_path: Path | None,
) -> Inspection:
    file = open_model_file(path, options)
    inspection = pipeline.inspect_operators(file)
    is_unmodified = (
        format in (None, file.format)
        and precision in (None, inspection.precision)
        and options.resolution in (None, inspection.resolution)
    )
    try:
        network = load_model(options)
    except MobilefitError as error:
        if data_path or not is_unmodified:
            names = ["data"] if is_unmodified else ["data", "format", "precision", "resolution"]
            hint = f"Or omit {', '.join(map(format_option, names))}, to inspect the file without importing it."
            raise MobilefitError(f"{str(error).replace('.\n', '. ', 1)}\n{hint}") from error
        cause = str(error).splitlines()[0]
        inspection = pipeline.add_notes(inspection, f"Its operators are listed, because it cannot be imported: {cause}")
    else:
        if not is_unmodified:
            converted = _add_analysis(_inspect_network(network, target, format, precision), network, data_path)
            return pipeline.add_notes(converted, f"These metrics are for an export of {path.name}, not for that file.")
        inspection = _add_analysis(pipeline.inspect_network(network, inspection.precision), network, data_path)
    if target and target.npu:
        return pipeline.inspect_compiled_file(inspection, file, target)
    return pipeline.measure_file_latency(inspection, file, target) if target else inspection


def _add_analysis(inspection: Inspection, network: Network, data_path: Path | None) -> Inspection:
    if not data_path:
        return inspection
    from mobilefit.pruning.analysis.layers import analyze_channels

    return replace(inspection, analysis=analyze_channels(network, data_path))
