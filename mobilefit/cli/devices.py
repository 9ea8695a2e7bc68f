from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from mobilefit.cli import options as o
from mobilefit.cli.output import print_json, print_table
from mobilefit.errors import MobilefitError

if TYPE_CHECKING:
    from mobilefit.profilers.targets import Target

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def list_devices(context: typer.Context, *, devices: o.Devices = None, json: o.Json = False) -> None:
    """List the targets and attached phones, add a device, or check one."""
    if context.invoked_subcommand:
        context.default_map = {context.invoked_subcommand: {"devices": devices, "json": json}}
        return
    from mobilefit import api

    result = api.devices(devices)
    if json:
        return print_json(result)
    header = ["target", "processor", "via", "file", "description"]
    print_table(header, map(_format_target_row, result.targets), wrap_last_only=True)
    for attached in result.phones:
        names = ", ".join(attached.targets) or "no target"
        print(f"Attached: {attached.phone.serial} ({attached.phone.state}), as {names}")
    if not result.phones:
        print("No phone is attached.")


def _format_target_row(target: Target) -> list[str]:
    frequency = f"{target.clock_ghz:g} GHz" if target.clock_ghz else None
    processor = ["GPU"] if target.delegate == "gpu" else [target.npu or target.core, frequency]
    threads = f"{target.threads} threads" if target.threads > 1 else None
    return [
        target.name,
        ", ".join(filter(None, [*processor, threads])) or "-",
        "-" if target.transport == "none" else target.transport,
        f"{target.precision} {target.format}",
        target.description,
    ]


@app.command("add")
def add_device(
    name: Annotated[str, Argument(metavar="NAME", help="The new target's name.")],
    *,
    serial: Annotated[str | None, Option(help="The phone's serial number, if several are attached.")] = None,
    host: Annotated[str | None, Option(metavar="[USER@]HOST", help="A board to reach over ssh.")] = None,
    ssh_config: Annotated[Path | None, Option(help="An ssh configuration file for that host.")] = None,
    devices: o.Devices = None,
    json: o.Json = False,
) -> None:
    """Detect the attached phone or an ssh board, and add it to devices.yaml."""
    from mobilefit import api

    added = api.devices_add(name, serial=serial, host=host, ssh_config=ssh_config, devices=devices)
    print_json(added) if json else print(f"Added to {added.file}:\n{added.entry}", end="")


@app.command("check")
def check_device(
    target: Annotated[str, Argument(metavar="TARGET")],
    *,
    format: o.Format = None,
    download: o.Download = False,
    devices: o.Devices = None,
    json: o.Json = False,
) -> None:
    """Check the connection, benchmark program, cores and temperature."""
    from mobilefit import api

    result = api.devices_check(target, format=format, download=download, devices=devices)
    if json:
        print_json(result)
    else:
        rows = ([step.name, "ok" if step.passed else "FAILED", step.detail] for step in result.steps)
        print_table(["step", "", ""], rows)
        print(f"Raw output, for a bug report: {result.log}")
    if not result.passed:
        raise MobilefitError(f"{target} failed the {result.steps[-1].name} check.")
