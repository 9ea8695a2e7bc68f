from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from mobilefit.cli import options as o
from mobilefit.cli.output import format_accuracy, format_latency, format_millions, format_npu_usage, print_json
from mobilefit.networks.model import Model


@o.expand_model_options()
def export(
    model: o.ModelName = o.DEFAULT_MODEL,
    *,
    target: o.Target,
    format: o.Format = None,
    precision: o.Precision = None,
    data: Annotated[Path | None, Option(help="Calibration and validation images. Labels are optional.")] = None,
    out: o.OutputDirectory = Path("out"),
    max_drop: Annotated[float, Option(metavar="POINTS", help="Maximum drop in top-1, mAP@0.5 or R².")] = 2.0,
    uint8_input: Annotated[bool, Option("--uint8-input", help="Embed the normalization: take RGB bytes.")] = False,
    postprocess: Annotated[
        bool, Option("--postprocess", help="Append TFLite's op for box decoding and non-maximum suppression.")
    ] = False,
    quantizer: Annotated[Literal["mobilefit", "nncf"], Option(help="The source of int8 scales.")] = "mobilefit",
    model_options: Model,
    fast: o.Fast = False,
    force: o.Force = False,
    seed: o.Seed = 0,
    devices: o.Devices = None,
    json: o.Json = False,
) -> None:
    """Convert a model, unpruned, to one validated file."""
    from mobilefit import api

    result = api.export(
        replace(model_options, name=model),
        target=target,
        format=format,
        precision=precision,
        data=data,
        out=out,
        max_drop=max_drop,
        fast=fast,
        uint8_input=uint8_input,
        postprocess=postprocess,
        quantizer=quantizer,
        force=force,
        seed=seed,
        devices=devices,
    )
    if json:
        return print_json(result)
    print(f"{result.file}: {result.precision}, {format_millions(result.macs)} MACs, {result.size_bytes / 1e6:.2f} MB")
    if result.npu:
        print(f"  compiled to {result.compiled_file}: {format_npu_usage(result.npu)}")
    if result.latency_ms and result.latency_source:
        print(f"  {format_latency(result.latency_ms, result.latency_source)}")
        for note in result.latency_notes:
            print(f"    {note}")
    else:
        flags = f"--format {result.format} --precision {result.precision}"
        print(f"  latency not known: see `mobilefit profile --target {target} {flags}`")
    print(f"  {format_accuracy(result.accuracy) if result.accuracy else 'accuracy not measured: that needs --data'}")
    if result.quantization and result.quantization.float_layers:
        reason = "to meet the limit" if result.scale_changes is None else "as in the source; --data finds their scales"
        print(f"  kept in float {reason}: {', '.join(result.quantization.float_layers)}")
    if result.scale_changes is not None:
        print(f"  {'scales kept, except:' if result.scale_changes else 'every scale kept'}")
        for scale_change in result.scale_changes:
            print(f"    {scale_change.layer}: {scale_change.change}")
