from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mobilefit.cli import options as o
from mobilefit.cli.compression_command import print_report_summary, run_and_print
from mobilefit.cli.output import format_accuracy, print_table

if TYPE_CHECKING:
    from mobilefit.reports.schema import FitResult


def fuse(
    config: Annotated[Path, Argument(metavar="CONFIG.yaml", help="The sample table and modality settings.")],
    *,
    out: o.OutputDirectory = Path("out"),
    targets: Annotated[list[str] | None, Option("--target", help="May be repeated. [default: host]")] = None,
    budget: o.Budget = None,
    max_drop: Annotated[float, Option(metavar="POINTS", help="Maximum top-1 drop against float.")] = 2.0,
    format: o.Format = None,
    precision: o.Precision = None,
    fast: Annotated[bool, Option("--fast", help="One search round, and only the fast int8 passes.")] = False,
    force: o.Force = False,
    report_images: o.ReportImages = False,
    report_paths: o.ReportPaths = False,
    seed: o.Seed = 0,
    devices: o.Devices = None,
    json: o.Json = False,
) -> None:
    """Search for a fusion of images, audio and vectors, and write one model with several inputs."""
    from mobilefit import api

    def run_pipeline() -> FitResult:
        return api.fuse(
            config,
            out=out,
            targets=targets or ["host"],
            budget=budget,
            max_drop=max_drop,
            format=format,
            precision=precision,
            fast=fast,
            force=force,
            report_images=report_images,
            report_paths=report_paths,
            seed=seed,
            devices=devices,
        )

    run_and_print(run_pipeline, _print_result, out, json)


def _print_result(result: FitResult, directory: Path) -> None:
    from mobilefit.reports.writer import build_fit_table

    print_table(*build_fit_table(result))
    for target in result.targets:
        assert target.fusion
        print(f"{target.target}: {format_accuracy(target.accuracy, 'samples')}")
        for number, layer in enumerate(target.fusion.layers, 1):
            pairs = zip(target.fusion.sources, layer.taps, strict=True)
            taps = ", ".join(f"{source.modality} {tap}" for source, tap in pairs)
            print(f"  layer {number}: {taps} to {layer.width} units of {layer.activation}")
        print("  " + "; ".join(f"{baseline.name} {baseline.top1:.1f}%" for baseline in target.fusion.baselines))
    print_report_summary(result, directory)
