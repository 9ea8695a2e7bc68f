from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mobilefit.cli import options as o
from mobilefit.cli.model_spec import parse_model_spec
from mobilefit.cli.output import print_json, print_table, print_text
from mobilefit.errors import MobilefitError
from mobilefit.networks.model import Model

_Repeated = list[str] | None
_OutputPath = Annotated[Path, Option(metavar="FILE.html", help="The page. JSON, CSV and Markdown go beside it.")]


@o.expand_model_options(exclude=("width", "resolution", "weights", "crop_pct", "interpolation", "threshold"))
def report(
    sources: Annotated[
        list[str], Argument(metavar="OUT|MODEL...", help="Output directories, zoo names, checkpoints and model files.")
    ],
    *,
    out: _OutputPath = Path("comparison.html"),
    targets: Annotated[_Repeated, Option("--target", help="May be repeated. [default: the runs' own, or host]")] = None,
    formats: Annotated[_Repeated, Option("--format", metavar="tflite,onnx", help="[default: the target's]")] = None,
    precisions: Annotated[
        _Repeated, Option("--precision", metavar="int8,float16,float32", help="[default: the target's]")
    ] = None,
    widths: Annotated[_Repeated, Option("--width", metavar="W,W", help="Width multipliers of the zoo names.")] = None,
    resolutions: Annotated[_Repeated, Option("--resolution", metavar="PX,PX", help="Their input sizes.")] = None,
    model_options: Model,
    data: Annotated[Path | None, Option(help="A dataset whose validation split scores every model.")] = None,
    budget: Annotated[float | None, Option(metavar="MS", help="Recommend the best model within it.")] = None,
    max_drop: Annotated[
        float, Option(metavar="POINTS", help="Without a budget, recommend the fastest model within this accuracy drop.")
    ] = 1.0,
    fast: o.Fast = False,
    force: Annotated[bool, Option("--force", help="Replace files that are not an earlier comparison's.")] = False,
    report_images: o.ReportImages = False,
    report_paths: o.ReportPaths = False,
    seed: o.Seed = 0,
    devices: o.Devices = None,
    json: o.Json = False,
) -> None:
    """Compare runs, zoo models and model files in one page."""
    from mobilefit import api
    from mobilefit.reports.writer import format_comparison

    try:
        width_values = list(map(float, _split_values(widths)))
        resolution_values = list(map(int, _split_values(resolutions)))
    except ValueError:
        raise MobilefitError("Give numbers, as in --width 0.5,0.75,1 --resolution 160,224.") from None
    result = api.report(
        list(map(parse_model_spec, sources)),
        out=out,
        targets=_split_values(targets),
        formats=_split_choices(formats),
        precisions=_split_choices(precisions),
        widths=width_values,
        resolutions=resolution_values,
        mean=model_options.mean,
        std=model_options.std,
        labels=model_options.labels,
        channel_order=model_options.channel_order,
        output_kind=model_options.output_kind,
        data=data,
        budget=budget,
        max_drop=max_drop,
        fast=fast,
        force=force,
        report_images=report_images,
        report_paths=report_paths,
        seed=seed,
        devices=devices,
    )
    if json:
        return print_json(result)
    table, remarks = format_comparison(result)
    print_table(*table)
    print_text("\n".join([*remarks, f"Report: {out}"]))


def _split_choices(values: _Repeated) -> list[Any]:
    """The API validates the values."""
    return [token.lower() for token in _split_values(values)]


def _split_values(values: _Repeated) -> list[str]:
    """Flatten an option that is repeated or comma-separated."""
    return [token for value in values or () for token in value.replace(",", " ").split()]
