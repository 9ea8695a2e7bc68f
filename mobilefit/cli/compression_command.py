"""The `fit`, `search` and `prune` commands, which take the same options."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from mobilefit.cli import options as o
from mobilefit.cli.model_spec import parse_model_spec
from mobilefit.cli.output import format_accuracy, format_latency, format_millions, print_json, print_table
from mobilefit.networks.model import Model
from mobilefit.profilers.latency_sources import is_device_timed

if TYPE_CHECKING:
    from mobilefit.deploy.fit import PruneResult
    from mobilefit.reports.schema import FitResult

type ResultPrinter = Callable[[Any, Path], None]

_MODEL_HELP = f"A zoo name or a model file. [default: {o.DEFAULT_MODEL}, with other parents]"
_MAX_DROP_HELP = "Maximum top-1 or mAP drop. [default: 5 with a budget or speedup; else 1, at the lowest latency]"
_Parents = Annotated[
    list[str] | None,
    Option(
        "--parent",
        metavar="MODEL",
        help="Another network to start from, as in mobilenet_v2,width=0.5. May be repeated.",
    ),
]
_ShortFinetune = Annotated[
    int | None, Option(metavar="STEPS", help="Fine-tune every NetAdapt proposal, as in the paper. Much slower.")
]


def _create_command(name: str, summary: str, print_result: ResultPrinter) -> o.Command:
    def run_command(
        model: Annotated[str | None, Argument(metavar="MODEL", help=_MODEL_HELP)] = None,
        *,
        targets: o.Targets,
        data: o.Data,
        out: o.OutputDirectory = Path("out"),
        budget: o.Budget = None,
        speedup: o.Speedup = None,
        max_drop: Annotated[float | None, Option(metavar="POINTS", help=_MAX_DROP_HELP)] = None,
        time_limit: o.TimeLimit = None,
        parents: _Parents = None,
        epochs: o.Epochs = None,
        short_finetune: _ShortFinetune = None,
        ray: Annotated[str | None, Option(metavar="ADDRESS", help="Distribute the work over this Ray cluster.")] = None,
        format: o.Format = None,
        precision: o.Precision = None,
        model_options: Model,
        fast: o.Fast = False,
        force: o.Force = False,
        report_images: o.ReportImages = False,
        report_paths: o.ReportPaths = False,
        seed: o.Seed = 0,
        devices: o.Devices = None,
        json: o.Json = False,
    ) -> None:
        from mobilefit import api

        original = replace(model_options, name=model or o.DEFAULT_MODEL)

        def run_pipeline() -> Any:
            return getattr(api, name)(
                None if model is None and original == Model() else original,
                targets=targets,
                data=data,
                out=out,
                budget=budget,
                speedup=speedup,
                max_drop=max_drop,
                time_limit=time_limit,
                parents=list(map(parse_model_spec, parents or ())),
                epochs=epochs,
                short_finetune=short_finetune,
                ray=ray,
                format=format,
                precision=precision,
                fast=fast,
                force=force,
                report_images=report_images,
                report_paths=report_paths,
                seed=seed,
                devices=devices,
            )

        run_and_print(run_pipeline, print_result, out, json)

    run_command.__name__, run_command.__doc__ = name, summary
    return o.expand_model_options()(run_command)


def run_and_print(run_pipeline: Callable[[], Any], print_result: ResultPrinter, directory: Path, json: bool) -> None:
    """Print `run_pipeline`'s result in `directory`, as `json` or with `print_result`, even if it raises `FitFailed`."""
    from mobilefit.api import FitFailed

    try:
        result = run_pipeline()
    except FitFailed as failure:
        print_json(failure.result) if json else print_result(failure.result, directory)
        raise
    print_json(result) if json else print_result(result, directory)


def _print_fit_result(result: FitResult, directory: Path) -> None:
    from mobilefit.reports.writer import build_fit_table

    print_table(*build_fit_table(result))
    for target in result.targets:
        print(f"{target.target}: {target.models[-1].resolution} pixels; {format_accuracy(target.accuracy)}")
    print_report_summary(result, directory)


def print_report_summary(result: FitResult, directory: Path) -> None:
    from mobilefit.deploy.output_directory import list_run_pages
    from mobilefit.reports.writer import list_latency_notes

    print(*list_latency_notes(result), *(f"Report: {page}" for page in list_run_pages(directory, result)), sep="\n")


def _print_checkpoints(result: PruneResult, directory: Path) -> None:
    for target in result.targets:
        macs, params = format_millions(target.macs), format_millions(target.params)
        print(f"{target.target}: {target.checkpoint}")
        print(f"  {macs} MACs, {params} parameters, {target.resolution} pixels")
        print(f"  {format_latency(target.latency_ms, target.latency_source)}; {target.speedup:.2f}x faster")
        if not is_device_timed(target.latency_source):
            for note in target.latency_notes:
                print(f"    {note}")
        print(f"  in float: {format_accuracy(target.accuracy)}")


fit = _create_command("fit", "Search, prune, fine-tune, quantize and validate a model per target.", _print_fit_result)
search = _create_command("search", "Search for a network per target, and write float checkpoints.", _print_checkpoints)
prune = _create_command("prune", "Prune a model per target, and write float checkpoints.", _print_checkpoints)
