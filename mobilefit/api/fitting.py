"""The `fit`, `search` and `prune` functions."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Literal, NotRequired, TypedDict, Unpack

from mobilefit.api.arguments import (
    DEFAULT_MODEL,
    ModelLike,
    PathLike,
    find_targets,
    load_auxiliary_model,
    load_model,
    resolve_file_type,
    to_model,
    to_output_directory,
    to_path,
    to_sequence,
)
from mobilefit.api.validation import validate_arguments
from mobilefit.deploy.command_line import (
    format_command_line,
    format_model_spec,
    format_python_call,
    get_model_options,
    is_in_memory,
)
from mobilefit.errors import MobilefitError, TrainingDiverged, append_hint, format_option
from mobilefit.export.lowering import Format, Precision
from mobilefit.reports.privacy import ReportOptions
from mobilefit.reports.schema import FitResult
from mobilefit.search.options import Constraints, SearchOptions

# These import torch. Public annotations quote them, or `inspect.signature` would raise NameError.
if TYPE_CHECKING:
    from mobilefit.deploy.artifacts import RunConfig
    from mobilefit.deploy.fit import PruneResult
    from mobilefit.deploy.fit_request import FitRequest

_DEFAULT_PARENTS = ("mobilenet_v2", "mobilenet_v3_small")


class Options(TypedDict):
    """The keywords of `fit`, `search` and `prune`.

    `budget` is a latency in ms, `speedup` a ratio to the unpruned export, and `max_drop` an accuracy drop in points.
    `time_limit` is in minutes, `short_finetune` in steps per NetAdapt proposal, and `ray` is a cluster's address.
    """

    targets: Sequence[str]
    data: PathLike
    out: NotRequired[PathLike]
    budget: NotRequired[float | None]
    speedup: NotRequired[float | None]
    max_drop: NotRequired[float | None]
    parents: NotRequired[Sequence[ModelLike] | None]
    epochs: NotRequired[float | None]
    short_finetune: NotRequired[int | None]
    time_limit: NotRequired[float | None]
    format: NotRequired[Format | None]
    precision: NotRequired[Precision | None]
    fast: NotRequired[bool]
    force: NotRequired[bool]
    report_images: NotRequired[bool]
    report_paths: NotRequired[bool]
    seed: NotRequired[int]
    devices: NotRequired[PathLike | None]
    ray: NotRequired[str | None]


@validate_arguments
def fit(model: ModelLike | None = None, **options: Unpack[Options]) -> FitResult:
    """Search, prune, fine-tune, quantize and validate `model` for each target, and write a report.

    `options` are the keys of `Options`. With no `model`, MobileNetV3-Large and two other parents are searched.
    Raises `FitFailed`, with the full result in `.result`, if a target misses its constraints.
    """
    request, run_config = _build_request("fit", model, options)
    from mobilefit.deploy.fit import fit_targets

    with _explain_divergence(options):
        return fit_targets(request, run_config, _format_fit_command(model, options, run_config))


@validate_arguments
def search(model: ModelLike | None = None, **options: Unpack[Options]) -> "PruneResult":  # noqa: UP037
    """`fit` for `model` and `options`, without NetAdapt and conversion. Writes a float checkpoint per target."""
    if options.get("short_finetune"):
        raise MobilefitError(f"{format_option('short_finetune')} applies only to NetAdapt, in `fit` and `prune`.")
    request, run_config = _build_request("search", model, options)
    from mobilefit.deploy.fit import write_target_checkpoints

    with _explain_divergence(options):
        return write_target_checkpoints(request, run_config)


@validate_arguments
def prune(model: ModelLike | None = None, **options: Unpack[Options]) -> "PruneResult":  # noqa: UP037
    """`fit` for `model` and `options`, changing only widths, without conversion. Writes float checkpoints."""
    if options.get("parents"):
        raise MobilefitError("`prune` takes a single model. Parents apply only to `fit` and `search`.")
    request, run_config = _build_request("prune", DEFAULT_MODEL if model is None else model, options)
    from mobilefit.deploy.fit import write_target_checkpoints

    with _explain_divergence(options):
        return write_target_checkpoints(request, run_config)


def _explain_divergence(options: Options) -> AbstractContextManager[None]:
    omission = f" and no {format_option('short_finetune')}" if options.get("short_finetune") else ""
    return append_hint(TrainingDiverged, f"Or pass {format_option('epochs', 0)}{omission}, to skip fine-tuning.")


def _format_fit_command(model: ModelLike | None, options: Options, run_config: RunConfig) -> str:
    original = to_model(DEFAULT_MODEL if model is None else model)
    parents, targets = list(map(to_model, _get_parents(model, options))), [target.name for target in run_config.targets]
    keywords = {key: value for key, value in options.items() if key not in ("targets", "parents", "force", "ray")}
    if any(is_in_memory(source) or isinstance(source.labels, tuple) for source in (original, *parents)):
        return format_python_call("fit", original, {"targets": targets, "parents": parents or None, **keywords})
    command_options = {"target": targets, "parent": list(map(format_model_spec, parents)), **keywords}
    return format_command_line("fit", [original], get_model_options(original) | command_options)


def _get_parents(model: ModelLike | None, options: Options) -> Sequence[ModelLike]:
    parents = to_sequence(options.get("parents") or ())
    return _DEFAULT_PARENTS if model is None and not parents and not options.get("fast") else parents


def _build_request(
    stages: Literal["fit", "search", "prune"], model: ModelLike | None, options: Options
) -> tuple[FitRequest, RunConfig]:
    start_time, original = time.monotonic(), to_model(DEFAULT_MODEL if model is None else model)
    constraints = Constraints(options.get("budget"), options.get("speedup"), options.get("max_drop"))
    search_options = SearchOptions(
        stages,
        fast=options.get("fast", False),
        seed=options.get("seed", 0),
        epochs=options.get("epochs"),
        short_finetune=options.get("short_finetune"),
        time_limit_minutes=options.get("time_limit"),
        keeps_resolution=original.resolution is not None,
    )
    targets = find_targets(options["targets"], options.get("devices"))
    file_types = {
        target: resolve_file_type(target, options.get("format"), options.get("precision")) for target in targets
    }
    output_directory, force = to_output_directory(options.get("out", "out")), options.get("force", False)
    report_options = ReportOptions(options.get("report_images", False), options.get("report_paths", False))
    if stages == "fit":
        from mobilefit.deploy.output_directory import check_run_reports

        check_run_reports(output_directory, [target.name for target in targets], force)
    elif report_options.images or report_options.paths:
        names = f"{format_option('report_images')} and {format_option('report_paths')}"
        raise MobilefitError(f"`{stages}` writes no report, so {names} do not apply. Omit them.")
    networks = [
        load_model(original),
        *(load_auxiliary_model(parent, "parent") for parent in _get_parents(model, options)),
    ]
    if original.resolution:
        networks = [network.set_resolution(original.resolution) for network in networks]
    from mobilefit.deploy.artifacts import RunConfig
    from mobilefit.deploy.fit_request import FitRequest

    request = FitRequest.from_options(networks, to_path(options["data"]), constraints, search_options)
    return request, RunConfig(file_types, output_directory, force, options.get("ray"), start_time, report_options)
