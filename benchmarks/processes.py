"""Measure the time and peak memory of mobilefit's and the peers' commands as whole processes, on Linux or macOS."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from mobilefit.importers.timm_hub import download_file
from mobilefit.networks.zoo import ZOO

MODELS = ("mobilenet_v2", "mobilenet_v3_large", "mobilenet_v3_small")
MOBILEFIT = Path(sysconfig.get_path("scripts"), "mobilefit")
SCRIPT_DIRECTORY = Path(__file__).parent

Command = Sequence[str | Path]

_NO_TELEMETRY = dict.fromkeys(("DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY", "NNCF_CI", "ORT_DISABLE_TELEMETRY"), "1")
# A child inherits its parent's peak RSS, so a minimal launcher process starts the command.
_LAUNCHER = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=sys.stderr)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
sys.exit(status)
"""
_BYTES_PER_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


@dataclass(frozen=True)
class Measurement:
    seconds: float
    cpu_seconds: float
    peak_gb: float
    output: str


class CommandError(Exception):
    """A command exited with a nonzero status. The message is the tail of its output."""

    def __init__(self, measurement: Measurement) -> None:
        super().__init__("\n".join(measurement.output.splitlines()[-12:]))
        self.measurement = measurement


def measure_command(command: Command, **environment_overrides: str) -> Measurement:
    """Run `command`, or raise CommandError. MOBILEFIT_HOME is empty unless `environment_overrides` sets it."""
    with tempfile.TemporaryDirectory() as home:
        environment = os.environ | _NO_TELEMETRY | {"MOBILEFIT_HOME": home} | environment_overrides
        launcher_command = [sys.executable, "-S", "-c", _LAUNCHER, *command]
        process = subprocess.run(launcher_command, capture_output=True, text=True, env=environment)
    # The launcher prints nothing if the command cannot start.
    seconds, cpu_seconds, peak_rss = map(float, process.stdout.split() or [0, 0, 0])
    measurement = Measurement(seconds, cpu_seconds, peak_rss * _BYTES_PER_RSS_UNIT / 1e9, process.stderr)
    if process.returncode:
        raise CommandError(measurement)
    return measurement


def measure_once(command: Command, output_path: Path, **environment_overrides: str) -> Measurement:
    """`measure_command`, cached in a JSON file beside `output_path`, for commands that take minutes."""
    return _load_or_measure(output_path, lambda: measure_command(command, **environment_overrides))


def measure_fit_once(command: Command, output_path: Path, **environment_overrides: str) -> tuple[Measurement, dict]:
    """`measure_once` for a single-target `fit`, with that target's report. A failure that wrote a report is cached."""
    report_path = output_path / "report.json"

    def measure_fit() -> Measurement:
        report_path.unlink(missing_ok=True)
        try:
            return measure_command(command, **environment_overrides)
        except CommandError as error:
            if not report_path.exists():
                raise
            return error.measurement

    measurement = _load_or_measure(output_path, measure_fit)
    (target,) = json.loads(report_path.read_bytes())["targets"]
    return measurement, target


def _load_or_measure(output_path: Path, measure_uncached: Callable[[], Measurement]) -> Measurement:
    cache_path = output_path.with_name(f"{output_path.name}.run.json")
    if not cache_path.exists():
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        cache_path.write_text(json.dumps(asdict(measure_uncached())))
    return Measurement(**json.loads(cache_path.read_bytes()))


def list_imports(command: Command) -> list[str]:
    """Run `command`, and return the top-level package of each module that it imports."""
    log = measure_command(command, PYTHONPROFILEIMPORTTIME="1").output
    packages = re.findall(r"^import time:.*\| +(\w+)", log, re.M)
    assert "mobilefit" in packages, "could not parse the import log"
    return packages


def get_profiled_home(work_directory: Path, *models: str) -> str:
    """Return a MOBILEFIT_HOME in `work_directory` whose host latency table covers `models`."""
    home = str(work_directory / "home")
    for model in models:
        fetch_weights(model)
        profile = [MOBILEFIT, "profile", "--target=host", "--model", model]
        measure_once(profile, work_directory / f"profile-{model}", MOBILEFIT_HOME=home)
    return home


def sample_images(data_directory: Path, count: int, work_directory: Path) -> Path:
    """Copy a seeded sample of `count` training and `count // 4` validation images into `work_directory`."""
    directory = work_directory / f"images-{count}"
    for split, split_count in (("train", count), ("val", count // 4)) * (not directory.exists()):
        for path in random.Random(0).sample(sorted(data_directory.glob(f"{split}/*/*")), split_count):
            (destination := directory / path.relative_to(data_directory)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, destination)
    return directory


def export_unpruned(model: str, data_directory: Path, work_directory: Path, format: str = "tflite") -> bytes:
    """Return `model`'s unpruned int8 file in `format`, which is the reference for speedups."""
    output_path = work_directory / f"unpruned-{model}-{format}"
    options = f"--format={format}", "--fast", "--max-drop=100"
    measure_once(build_host_command("export", model, data_directory, output_path, *options), output_path)
    return (output_path / "host" / f"model.{format}").read_bytes()


def build_host_command(
    subcommand: str, model: str | Path, data_directory: Path, output_path: Path, *options: str | Path
) -> Command:
    """Return a mobilefit command for the host target that overwrites `output_path`."""
    path_options = "--data", data_directory, "--out", output_path
    return [MOBILEFIT, subcommand, model, "--target=host", *path_options, "--force", *options]


def build_export_command(
    model: str, format: str, precision: str, output_path: Path, *options: str | Path, target: str = "host"
) -> tuple[Command, Path]:
    """Return the `mobilefit export` command for these arguments, and the path of the file that it writes."""
    target_options = ["--target", target, "--format", format, "--precision", precision]
    command = [MOBILEFIT, "export", model, *target_options, "--out", output_path, *options]
    return command, output_path / target / f"model.{format}"


def build_peer_command(python: Path, route: str, model: str, file: Path, image_directory: Path = Path()) -> Command:
    """Return the command of `route` in peer_convert.py, on the checkpoint that mobilefit uses for `model`."""
    name = ZOO[model].pretrained[0].repository.removeprefix("timm/")
    return [python, SCRIPT_DIRECTORY / "peer_convert.py", route, name, fetch_weights(model), image_directory, file]


def fetch_weights(model: str) -> Path:
    """Download `model`'s default checkpoint. Call it before a timed run, to exclude the download."""
    return download_file(ZOO[model].pretrained[0].repository)
