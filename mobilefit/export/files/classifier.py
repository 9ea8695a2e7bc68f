"""Resolves the preprocessing, labels and kind of output of a file from any tool, without guessing any."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mobilefit.data.label_files import format_labels_source, resolve_labels
from mobilefit.data.preprocess import Preprocess
from mobilefit.errors import MobilefitError, format_option
from mobilefit.export.files.model_file import ModelFile, read_operator_graph
from mobilefit.export.runtimes import find_scores_output, open_runtime, run_model
from mobilefit.importers.input_options import require_srgb_input
from mobilefit.importers.metadata import make_preprocess
from mobilefit.networks.model import Model
from mobilefit.networks.output_spec import FinalActivation, OutputSpec, OutputTraits, is_valid_label_count
from mobilefit.networks.task_spec import TaskSpec
from mobilefit.networks.validation import RESOLUTION_RANGE, check_preprocess

_INPUT_TYPES = ("float16", "float32", "float64", "int8", "int16", "uint8")
_RAW_PIXEL_MEAN, _RAW_PIXEL_STD = (0.0,) * 3, (1 / 255,) * 3
_INSPECT_HINT = "`mobilefit inspect` can still report its size and latency."


def resolve_classifier(file: ModelFile, options: Model) -> tuple[Preprocess, tuple[str, ...], TaskSpec]:
    """The preprocessing, labels and task of `file`, where `options` override its metadata.

    Raises MobilefitError if they are unknown or do not match the file's tensors.
    """
    interface = open_runtime(file.content).get_interface()
    inputs = interface["inputs"]
    size = _get_input_size(file.path, inputs)
    if options.resolution not in (None, size):
        raise MobilefitError(f"{file.path} has a fixed size of {size} pixels. Omit {format_option('resolution')}.")
    require_srgb_input(str(file.path), file.metadata)
    if file.metadata.preprocess and file.metadata.resolution != size and not options.resolution:
        raise create_mismatch_error(file.path)
    preprocess = _resolve_preprocess(file.path, inputs[0], file.metadata.get_preprocess(size), size, options)
    class_count = run_model(file.content, [np.zeros((1, size, size, 3), np.uint8)], preprocess, worker_count=1).shape[1]
    final_activation = _find_final_activation(file)
    labels = resolve_labels(options.labels) if options.labels else file.metadata.labels
    if options.labels and not is_valid_label_count(len(labels), class_count):
        hint = " If it has a background class, give that a line too." if class_count == len(labels) + 1 else ""
        raise MobilefitError(
            f"{format_labels_source(options.labels)} names {len(labels)} classes, but {file.path} has "
            f"{class_count} outputs. Give one name per line, with no header.{hint}"
        )
    if labels and not is_valid_label_count(len(labels), class_count):
        raise create_mismatch_error(file.path)
    traits = OutputTraits(class_count, final_activation, len(labels))
    task_spec = traits.resolve_spec(file.metadata.task_spec, options, str(file.path))
    if task_spec.get_output_shapes(len(labels) or class_count) != [(class_count,)]:
        raise create_mismatch_error(file.path)
    output = interface["outputs"][find_scores_output(interface)]
    if isinstance(task_spec, OutputSpec) and not (output["type"].startswith("float") or "scale" in output):
        raise MobilefitError(
            f"{file.path} outputs integers without a scale, which can only be ranked. "
            f"If they are class scores, pass {format_option('output_kind', 'classes')}."
        )
    return preprocess, labels, task_spec


def _get_input_size(path: Path, inputs: list[dict[str, Any]]) -> int:
    match inputs:
        case [{"shape": [_, height, width, 3] | [_, 3, height, width], "type": dtype}] if (
            height == width and 0 < height <= RESOLUTION_RANGE[1] and dtype in _INPUT_TYPES
        ):
            return int(height)
    description = " and ".join(f"{'x'.join(map(str, spec['shape']))} {spec['type']}" for spec in inputs)
    raise MobilefitError(
        f"{path} takes {description}. Only one square RGB image of up to {RESOLUTION_RANGE[1]} pixels "
        f"is supported.\n{_INSPECT_HINT}"
    )


def _find_final_activation(file: ModelFile) -> FinalActivation:
    """Raises MobilefitError unless the output of `file` is a vector."""
    interface = open_runtime(file.content).get_interface()
    output_index = find_scores_output(interface)
    shape = interface["outputs"][output_index]["shape"]
    if sum(isinstance(dim, int) and dim > 1 for dim in shape[1:]) > 1:
        raise MobilefitError(
            f"{file.path} outputs {'x'.join(map(str, shape))}, which is not one vector of scores or values.\n"
            f"{_INSPECT_HINT}"
        )
    op_type = read_operator_graph(file.content).find_final_op_type(output_index).lower()
    if op_type.endswith("softmax"):
        return "softmax"
    return "sigmoid" if op_type.endswith(("sigmoid", "logistic")) else None


def _resolve_preprocess(
    path: Path, input_spec: Mapping[str, Any], stored: Preprocess | None, size: int, options: Model
) -> Preprocess:
    option_names = f"{format_option('mean')} and {format_option('std')}"
    if any(abs(value) > 1 for value in (*(options.mean or ()), *(options.std or ()))):
        raise MobilefitError(f"{option_names} apply to pixels from 0 to 1: divide by 255.")
    mean, std = options.mean or (stored and stored.mean), options.std or (stored and stored.std)
    if input_spec["type"] == "uint8" and "scale" not in input_spec:  # It can only be raw pixels.
        if not np.allclose(
            [options.mean or _RAW_PIXEL_MEAN, options.std or _RAW_PIXEL_STD], [_RAW_PIXEL_MEAN, _RAW_PIXEL_STD], 0.01
        ):
            raise MobilefitError(f"{path} takes raw pixels. Omit {option_names}.")
        mean, std = _RAW_PIXEL_MEAN, _RAW_PIXEL_STD
    if not (mean and std):
        raise MobilefitError(
            f"{path} does not say how its input is normalized, and a guess would give wrong predictions.\n"
            f"Pass {option_names}, for pixels from 0 to 1, or put its model.json beside it."
            f"{_format_raw_pixel_hint(input_spec)}"
        )
    try:
        preprocess = replace(stored or make_preprocess(size, mean, std), mean=mean, std=std)
        preprocess = replace(
            preprocess,
            crop_pct=preprocess.crop_pct if options.crop_pct is None else options.crop_pct,
            interpolation=options.interpolation or preprocess.interpolation,
        )
        check_preprocess(preprocess)
    except ValueError as error:
        raise MobilefitError(f"Cannot preprocess for {path}: {error}. Correct that option.") from error
    return preprocess


def _format_raw_pixel_hint(input_spec: Mapping[str, Any]) -> str:
    """A hint with the mean and std at which a uint8 input's quantized values equal the pixels, as they usually do."""
    if input_spec["type"] != "uint8":
        return ""
    mean, std = (f"{value:.5g}" for value in (input_spec["zero_point"] / 255, 1 / (255 * input_spec["scale"])))
    return f" If it takes raw pixels: {format_option('mean', mean)} {format_option('std', std)}."


def create_mismatch_error(path: Path) -> MobilefitError:
    return MobilefitError(
        f"The size or the labels in its model.json or metadata do not fit {path}. Restore that, or export again."
    )
