"""The `export` function."""

from mobilefit.api.arguments import (
    DEFAULT_MODEL,
    ModelLike,
    PathLike,
    find_targets,
    load_model,
    resolve_file_type,
    to_model,
    to_optional_path,
    to_output_directory,
)
from mobilefit.api.validation import validate_arguments
from mobilefit.deploy.export import ExportOptions, ExportResult, QuantizerName, export_network
from mobilefit.deploy.output_backup import recover_output_directory
from mobilefit.export.lowering import Format, Precision
from mobilefit.profilers.costs import get_fastest_lowering
from mobilefit.search.options import check_max_drop


@validate_arguments
def export(
    model: ModelLike = DEFAULT_MODEL,
    *,
    target: str,
    format: Format | None = None,
    precision: Precision | None = None,
    data: PathLike | None = None,
    out: PathLike = "out",
    max_drop: float = 2.0,
    fast: bool = False,
    uint8_input: bool = False,
    postprocess: bool = False,
    quantizer: QuantizerName = "mobilefit",
    force: bool = False,
    seed: int = 0,
    devices: PathLike | None = None,
) -> ExportResult:
    """Convert `model`, unpruned, to a validated `format` file at `precision`, in `out`/`target`.

    `data` calibrates and validates it: an accuracy drop above `max_drop` points raises `MobilefitError`. `uint8_input`
    embeds the normalization, `postprocess` appends TFLite's detection op, and `quantizer` chooses the int8 scales.
    See `mobilefit.api` for `fast`, `force`, `seed` and `devices`.
    """
    check_max_drop(max_drop)
    (resolved_target,) = find_targets([target], devices)
    output_directory, file_type = to_output_directory(out), resolve_file_type(resolved_target, format, precision)
    options = ExportOptions(
        data=to_optional_path(data),
        max_drop=max_drop,
        fast=fast,
        seed=seed,
        uint8_input=uint8_input,
        quantizer=quantizer,
        postprocess=postprocess,
    )
    recover_output_directory(output_directory)
    network, lowering = load_model(model), get_fastest_lowering(resolved_target, *file_type)
    source = to_model(model).path
    return export_network(network, resolved_target, lowering, options, output_directory, force=force, source=source)
