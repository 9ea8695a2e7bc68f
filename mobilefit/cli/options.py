"""The options that several commands share."""

import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from mobilefit.errors import MobilefitError
from mobilefit.networks.model import ChannelOrder, Model, OutputKind

type Command = Callable[..., None]

DEFAULT_MODEL = str(Model.name)
_TARGET_DEFAULT = Option(case_sensitive=False, help="[default: the target's]")

ModelName = Annotated[str, Argument(metavar="MODEL", help="A zoo name, a checkpoint, or a model file to import.")]
Width = Annotated[float, Option(help="Width multiplier of a zoo model.")]
Resolution = Annotated[int | None, Option(help="Input size in pixels. [default: the weights' own]")]
_CropPct = Annotated[float | None, Option(metavar="FRACTION", help="Fraction of the short side in the center crop.")]
_Interpolation = Annotated[Literal["bilinear", "bicubic"] | None, Option(case_sensitive=False, help="Resize filter.")]
_ChannelOrder = Annotated[
    ChannelOrder | None,
    Option(
        case_sensitive=False, help="The source model's, and that of --mean and --std. [default: its metadata, or rgb]"
    ),
]
_OutputKind = Annotated[
    OutputKind | None, Option(case_sensitive=False, help="What the outputs are. [default: inferred from the model]")
]
_Threshold = Annotated[
    float | None, Option(metavar="P", help="A binary or multi-label output is positive above it. [default: 0.5]")
]

Target = Annotated[str, Option("--target", help="A name from `mobilefit devices`.")]
Targets = Annotated[list[str], Option("--target", help="A name from `mobilefit devices`. May be repeated.")]
Format = Annotated[Literal["tflite", "onnx"] | None, _TARGET_DEFAULT]
Precision = Annotated[Literal["int8", "float16", "float32"] | None, _TARGET_DEFAULT]
Devices = Annotated[Path | None, Option("--devices", help="More targets. [default: ./devices.yaml]")]
Download = Annotated[bool, Option("--download", help="Fetch Google's benchmark_model if it is needed.")]

Data = Annotated[Path, Option(help="Class directories or a CSV. For a detector, Pascal VOC or COCO data.")]
OutputDirectory = Annotated[Path, Option(help="The output directory.")]
Budget = Annotated[float | None, Option(metavar="MS", help="The latency budget on each target.")]
Speedup = Annotated[
    float | None, Option(metavar="X", help="Instead of a budget, the speedup over the unpruned export.")
]
Epochs = Annotated[float | None, Option(help="Fine-tuning epochs. [default: by dataset size]")]
TimeLimit = Annotated[float | None, Option(metavar="MINUTES", help="Finish by then, with the best result so far.")]
Fast = Annotated[bool, Option("--fast", help="Use fewer images, and no training.")]
Force = Annotated[bool, Option("--force", help="Replace validated files, or another network's files.")]
ReportImages = Annotated[bool, Option("--report-images", help="Embed thumbnails of validation images in the report.")]
ReportPaths = Annotated[bool, Option("--report-paths", help="Keep absolute paths in the report.")]
Seed = Annotated[int, Option(help="Seeds the split and image sampling.")]

File = Annotated[Path, Argument(metavar="FILE", help="A .tflite or .onnx file, beside its model.json.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def parse_model_options(
    *,
    width: Width = 1.0,
    resolution: Resolution = None,
    weights: Annotated[str | None, Option(metavar="TAG|PATH|none", help="A zoo model's weights.")] = None,
    mean: Annotated[str | None, Option(metavar="R,G,B", help="Input mean, for pixels from 0 to 1.")] = None,
    std: Annotated[str | None, Option(metavar="R,G,B", help="Input standard deviation.")] = None,
    labels: Annotated[Path | None, Option(help="Class names in output order, one per line.")] = None,
    crop_pct: _CropPct = None,
    interpolation: _Interpolation = None,
    channel_order: _ChannelOrder = None,
    output_kind: _OutputKind = None,
    threshold: _Threshold = None,
) -> Model:
    normalization = _parse_rgb("--mean", mean), _parse_rgb("--std", std)
    model = Model(DEFAULT_MODEL, width, resolution, weights, *normalization, labels, crop_pct, interpolation)
    return replace(model, channel_order=channel_order, output_kind=output_kind, threshold=threshold)


def expand_model_options(exclude: Collection[str] = ()) -> Callable[[Command], Command]:
    """Replace a command's `model_options: Model` parameter by one option per `Model` field, except `exclude`."""
    all_options = inspect.signature(parse_model_options).parameters
    options = {name: option for name, option in all_options.items() if name not in exclude}

    def wrap_command(command: Command) -> Command:
        @functools.wraps(command)
        def run_command(**arguments: Any) -> None:
            model_options = parse_model_options(**{name: arguments.pop(name) for name in options})
            command(model_options=model_options, **arguments)

        parameters: list[inspect.Parameter] = []
        for name, parameter in inspect.signature(command).parameters.items():
            parameters += options.values() if name == "model_options" else [parameter]
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return run_command

    return wrap_command


def _parse_rgb(option: str, text: str | None) -> tuple[float, float, float] | None:
    if text is None:
        return None
    try:
        values = [float(part) for part in text.strip("[]() ").replace(",", " ").split()]
        red, green, blue = values * 3 if len(values) == 1 else values
    except ValueError:
        raise MobilefitError(f"{option} takes one number or three, as in 0.485,0.456,0.406, not '{text}'.") from None
    return red, green, blue
