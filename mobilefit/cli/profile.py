from pathlib import Path
from typing import Annotated

from typer import Option

from mobilefit.cli import options as o
from mobilefit.cli.output import print_json
from mobilefit.errors import MobilefitError


def profile(
    *,
    target: o.Target,
    models: Annotated[list[str] | None, Option("--model", help="Cover these models. [default: the zoo]")] = None,
    width: o.Width = 1.0,
    resolution: o.Resolution = None,
    format: o.Format = None,
    precision: o.Precision = None,
    merge: Annotated[Path | None, Option(help="Add this table file, and measure nothing.")] = None,
    imports: Annotated[
        list[Path] | None,
        Option("--import", help="Read Once-for-All or ProxylessNAS tables. May be repeated."),
    ] = None,
    download: o.Download = False,
    devices: o.Devices = None,
    json: o.Json = False,
) -> None:
    """Measure or extend a target's latency table."""
    if not models and (width != 1 or resolution):
        raise MobilefitError("--width and --resolution describe a --model. Name one, or omit them.")
    from mobilefit import api

    result = api.profile(
        target=target,
        models=[api.Model(name, width, resolution) for name in models or ()],
        format=format,
        precision=precision,
        merge=merge,
        imports=imports or (),
        download=download,
        devices=devices,
    )
    if json:
        return print_json(result)
    print(f"{result.path}: {result.entries} entries")
    runs = f"{result.device_runs} device runs in {result.round_trips} round trips, "
    print(f"  {'' if result.source == 'compiler' else runs}{result.seconds:.0f} s")
    for note in result.notes:
        print(f"  {note}")
