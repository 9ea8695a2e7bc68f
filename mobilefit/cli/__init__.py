"""The command line. Each command imports `mobilefit.api` lazily, so that --help is fast."""

import io
import sys

import typer

from mobilefit.cli import compression_command as compression
from mobilefit.cli import devices, evaluate, export, fuse, inspect, models, predict, profile, report, train
from mobilefit.errors import MobilefitError, use_interface
from mobilefit.progress import logger

app = typer.Typer(
    help="Fit a vision model to a phone: latency tables, search, pruning, int8 TFLite and ONNX, and a report.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(compression.fit)
app.command()(export.export)
app.command()(profile.profile)
app.command()(compression.search)
app.command()(compression.prune)
app.command()(train.train)
app.command()(fuse.fuse)
app.command()(inspect.inspect)
app.command("eval")(evaluate.evaluate)
app.command()(predict.predict)
app.command()(report.report)
app.command("models")(models.list_models)
app.add_typer(devices.app, name="devices")


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Escape characters that the console's encoding lacks, rather than fail after the work is done.
        sys.stdout.reconfigure(errors="backslashreplace")
    with use_interface("cli"):
        try:
            app(arguments, prog_name="mobilefit")
        except (MobilefitError, OSError) as error:
            logger.info(f"Error: {error}")
            sys.exit(1)
