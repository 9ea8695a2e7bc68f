"""The `fuse` function."""

import time
from collections.abc import Sequence

from mobilefit.api.arguments import PathLike, find_targets, resolve_file_type, to_output_directory, to_path
from mobilefit.api.validation import validate_arguments
from mobilefit.deploy.command_line import format_command_line
from mobilefit.errors import TrainingDiverged, append_hint
from mobilefit.export.lowering import Format, Precision
from mobilefit.reports.privacy import ReportOptions
from mobilefit.reports.schema import FitResult
from mobilefit.search.fusion.config import read_config
from mobilefit.search.options import Constraints, SearchOptions


@validate_arguments
def fuse(
    config: PathLike,
    *,
    out: PathLike = "out",
    targets: Sequence[str] = ("host",),
    budget: float | None = None,
    max_drop: float = 2.0,
    format: Format | None = None,
    precision: Precision | None = None,
    fast: bool = False,
    force: bool = False,
    report_images: bool = False,
    report_paths: bool = False,
    seed: int = 0,
    devices: PathLike | None = None,
) -> FitResult:
    """Search for a fusion of the modalities in the YAML file `config`, and write a model per target to `out`.

    Raises `FitFailed`, with the full result in `.result`, if one of `targets` exceeds `budget` (ms) or `max_drop`
    (points). See `mobilefit.api` for the other keywords.
    """
    start_time = time.monotonic()
    constraints = Constraints(None if budget is None else float(budget), None, float(max_drop))
    search_options = SearchOptions(fast=fast, seed=seed)
    file_types = {target: resolve_file_type(target, format, precision) for target in find_targets(targets, devices)}
    output_directory, fusion_config = to_output_directory(out), read_config(to_path(config))
    from mobilefit.deploy.output_directory import check_run_reports

    check_run_reports(output_directory, [target.name for target in file_types], force)
    from mobilefit.deploy.artifacts import RunConfig
    from mobilefit.deploy.fuse import fuse_targets

    options = {"target": [target.name for target in file_types], "out": out, "budget": budget, "max_drop": max_drop}
    options |= {"format": format, "precision": precision, "fast": fast, "seed": seed, "devices": devices}
    options |= {"report_images": report_images, "report_paths": report_paths}
    report_options = ReportOptions(report_images, report_paths)
    run_config = RunConfig(file_types, output_directory, force, None, start_time, report_options)
    command_line = format_command_line("fuse", [config], options)
    with append_hint(
        TrainingDiverged, f"They are `mean:` and `std:` in {config}. Check its data for extreme values too."
    ):
        return fuse_targets(fusion_config, constraints, search_options, run_config, command_line)
