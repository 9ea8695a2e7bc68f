from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from mobilefit.cli import options as o
from mobilefit.cli.output import format_latency, format_millions, format_npu_usage, print_json, print_table
from mobilefit.networks.model import Model

if TYPE_CHECKING:
    from mobilefit.deploy.inspect import Inspection, PartCost
    from mobilefit.pruning.analysis.results import Analysis


@o.expand_model_options()
def inspect(
    model: o.ModelName = o.DEFAULT_MODEL,
    *,
    target: Annotated[str | None, Option("--target", help="Also give the latency on this target.")] = None,
    format: o.Format = None,
    precision: o.Precision = None,
    data: Annotated[Path | None, Option(help="Images on which to analyze layer layer's channels.")] = None,
    model_options: Model,
    devices: o.Devices = None,
    json: o.Json = False,
) -> None:
    """Show a model's stages and blocks, with their MACs, parameters, memory and latency."""
    from mobilefit import api

    source = replace(model_options, name=model)
    result = api.inspect(source, target=target, format=format, precision=precision, data=data, devices=devices)
    if json:
        return print_json(result)
    if result.stages:
        _print_parts(["block"], [([part.block], part) for part in result.blocks])
        _print_parts(["stage"], [([part.stage], part) for part in result.stages])
    else:
        _print_parts(["operator", "kind"], [([part.block, part.stage], part) for part in result.blocks])
        if result.npu_layers:
            layers = (layer for layer in result.npu_layers if layer.cycles)
            rows = ([op.name, op.operator, f"{op.cycles:,}", _format_kilobytes(op.sram_bytes)] for op in layers)
            print_table(["NPU layer", "kind", "cycles", "SRAM"], rows)
            print()
    if result.analysis:
        _print_analysis(result.analysis)
    print(_format_summary(result))
    if result.latency_ms and result.latency_source:
        print(f"{target}: {format_latency(result.latency_ms, result.latency_source)}")
    if result.npu:
        print(f"{target}: {format_npu_usage(result.npu)}")
    for note in result.notes:
        print(note)


def _print_parts(titles: Sequence[str], rows: Sequence[tuple[list[str], PartCost]]) -> None:
    is_timed = any(part.latency_ms is not None for _, part in rows)
    is_compiled = any(part.cycles is not None for _, part in rows)
    print_table(
        [*titles, "output", "MACs", "parameters", "activations", *["ms"] * is_timed, *["cycles", "SRAM"] * is_compiled],
        (
            [
                *names,
                "x".join(map(str, part.shape)) if part.shape else "?",
                _format_optional(part.macs, ",", "?"),
                _format_optional(part.params, ",", "?"),
                _format_kilobytes(part.activation_bytes),
                *[_format_optional(part.latency_ms, ".3f", "?")] * is_timed,
                *[_format_optional(part.cycles, ",", "?"), _format_kilobytes(part.sram_bytes)] * is_compiled,
            ]
            for names, part in rows
        ),
    )
    print()


def _print_analysis(analysis: Analysis) -> None:
    print_table(
        ["layer", "activation", "width", "rank", "dead", "correlation", "projection", "kept", "with ReLU"],
        (
            [
                layer.layer,
                layer.activation or "",
                layer.width,
                _format_optional(layer.effective_rank, ".1f"),
                layer.dead_channels,
                _format_optional(layer.correlation, ".2f"),
                _format_optional(layer.survives_projection, ".0%"),
                _format_optional(layer.survives_activation, ".0%"),
                _format_optional(layer.would_survive_relu, ".0%"),
            ]
            for layer in analysis.layers
        ),
    )
    print(
        f"\nOn {analysis.images} images. rank is the effective rank. The percentages are the recoverable fraction of\n"
        "the input to the projection, to the activation (kept), or to a ReLU if one followed the projection.\n"
        "A blank cell does not apply, or needs more images.\n"
    )


def _format_summary(result: Inspection) -> str:
    name = f"{result.model} at {result.resolution} px" if result.resolution else result.model
    macs, params = ("unknown" if count is None else format_millions(count) for count in (result.macs, result.params))
    memory = "unknown" if result.peak_activation_bytes is None else _format_kilobytes(result.peak_activation_bytes)
    return f"{name}: {macs} MACs, {params} parameters, peak activations in {result.precision} {memory}"


def _format_kilobytes(size_bytes: int | None) -> str:
    return "?" if size_bytes is None else f"{size_bytes / 1e3:,.1f} kB"


def _format_optional(value: float | None, format_spec: str, default: str = "") -> str:
    return default if value is None else format(value, format_spec)
