"""The `report` function."""

import math
from collections.abc import Sequence
from pathlib import Path

from mobilefit.api.arguments import (
    PathLike,
    find_targets,
    to_model,
    to_optional_path,
    to_path,
    to_sequence,
)
from mobilefit.api.validation import validate_arguments
from mobilefit.errors import MobilefitError, format_option
from mobilefit.export.lowering import Format, Precision
from mobilefit.networks.model import ChannelOrder, Model, OutputKind
from mobilefit.profilers.targets import load_targets
from mobilefit.reports.comparison_schema import Comparison
from mobilefit.reports.privacy import ReportOptions, remove_images
from mobilefit.search.options import check_max_drop


@validate_arguments
def report(
    sources: Sequence[Model | PathLike],
    *,
    out: PathLike = "comparison.html",
    targets: Sequence[str] = (),
    formats: Sequence[Format] = (),
    precisions: Sequence[Precision] = (),
    widths: Sequence[float] = (),
    resolutions: Sequence[int] = (),
    mean: tuple[float, float, float] | None = None,
    std: tuple[float, float, float] | None = None,
    labels: PathLike | Sequence[str] | None = None,
    channel_order: ChannelOrder | None = None,
    output_kind: OutputKind | None = None,
    data: PathLike | None = None,
    budget: float | None = None,
    max_drop: float = 1.0,
    fast: bool = False,
    force: bool = False,
    report_images: bool = False,
    report_paths: bool = False,
    seed: int = 0,
    devices: PathLike | None = None,
) -> Comparison:
    """Compare `sources` (output directories, zoo names, checkpoints, model files) in the HTML page `out`.

    Each runs on `targets` in `formats` and `precisions`, zoo names at `widths` and `resolutions` (pixels), and `data`
    scores it. The most accurate model within `budget` (ms) is recommended, or else the fastest within `max_drop` points
    of the best. `mean`, `std`, `labels`, `channel_order` and `output_kind` are for files that lack them. See
    `mobilefit.api` for the other keywords.
    """
    from mobilefit.deploy.output_directory import regenerate_report
    from mobilefit.deploy.report import ComparisonRequest, compare_models
    from mobilefit.reports.files import REPORT_HTML_FILE, check_report_files
    from mobilefit.reports.writer import write_report_files

    page, models = to_path(out), [to_model(source) for source in to_sequence(sources)]
    if not models or not all(isinstance(model.name, str | Path) and str(model.name).strip() for model in models):
        raise MobilefitError("Give output directories, zoo names or model files. Export an in-memory model first.")
    if page.suffix.lower() != ".html":
        raise MobilefitError(f"{format_option('out')} is the report's path and must end in .html, unlike {out}.")
    if budget is not None and not 0 < budget < math.inf:
        raise MobilefitError(f"{format_option('budget')} is in milliseconds, and must be above 0.")
    check_max_drop(max_drop)
    request = ComparisonRequest(
        sources=models,
        targets=find_targets(targets, devices) if targets else [],
        known_targets=load_targets(to_optional_path(devices)),
        formats=list(dict.fromkeys(to_sequence(formats))),
        precisions=list(dict.fromkeys(to_sequence(precisions))),
        widths=widths,
        resolutions=resolutions,
        fallback=Model(mean=mean, std=std, labels=labels, channel_order=channel_order, output_kind=output_kind),
        data=to_optional_path(data),
        budget_ms=budget,
        max_drop=max_drop,
        fast=fast,
        seed=seed,
    )
    is_run_page = [(to_path(str(model.name)) / REPORT_HTML_FILE).resolve() for model in models] == [page.resolve()]
    is_rerender = is_run_page and not (targets or data or budget)
    if not is_rerender:
        check_report_files(page, force, replaceable_key="rows")
    comparison = compare_models(request, html_path=page, devices=to_optional_path(devices))
    options = ReportOptions(report_images, report_paths)
    # A run's own page stays a run report when it is rendered again.
    if not (is_rerender and regenerate_report(page.parent, options, force)):
        check_report_files(page, force, replaceable_key="rows")
        write_report_files(comparison, page, options)
    return comparison if report_images else remove_images(comparison)
