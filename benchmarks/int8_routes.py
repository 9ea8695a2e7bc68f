"""The conversion routes that int8.py and arm_int8.py compare. Results are cached in the work directory."""

import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from processes import CommandError, build_export_command, build_peer_command, fetch_weights, measure_command

from mobilefit.data.datasets import open_evaluation_samples, shuffle_balanced
from mobilefit.export.lowering import Format, Precision
from mobilefit.storage import write_atomically


@dataclass(frozen=True)
class Route:
    format: Format
    precision: Precision = "int8"
    peer: bool = False
    calibrated: bool = True
    image_count: int | None = None
    """Training images to calibrate on. None means all."""
    options: tuple[str, ...] = ()
    target: str = "host"


# `--fast` has no accuracy threshold, so measure its file even where the default --max-drop would reject it.
_FAST = ("--fast", "--max-drop", "50")
REFERENCE = "float32"
ROUTES = {
    REFERENCE: Route("tflite", "float32", calibrated=False),
    "float16": Route("tflite", "float16", calibrated=False),
    "tflite": Route("tflite"),
    "fast": Route("tflite", options=_FAST),
    "no-data": Route("tflite", calibrated=False),
    "ai-edge-quantizer": Route("tflite", peer=True),
    "onnx": Route("onnx"),
    "nncf": Route("onnx", peer=True),
    "onnxruntime": Route("onnx", peer=True),
    "tflite-100": Route("tflite", image_count=100),
    "fast-100": Route("tflite", image_count=100, options=_FAST),
}
ARM_ROUTES = {
    "armv8": Route("tflite", target="android-low"),
    "dotprod": Route("tflite", target="android-mid"),
    "ethos": Route("tflite", target="ethos-u55"),
    "dotprod-fast": Route("tflite", options=_FAST, target="android-mid"),
    "armv8-no-data": Route("tflite", calibrated=False, target="android-low"),
    "onnx-armv8-fast": Route("onnx", options=_FAST, target="android-low"),
    "onnx-dotprod-fast": Route("onnx", options=_FAST, target="android-mid"),
}
"""Used only by arm_int8.py."""


@dataclass(frozen=True)
class Conversion:
    file: Path
    seconds: float
    peak_gb: float


def convert_model(
    model: str, name: str, work_directory: Path, train_directory: Path, peer_python: Path | None, *, redo: bool
) -> Conversion | None:
    """Convert `model` by the route `name`, unless it is cached and `redo` is false. Return None if the route fails."""
    route, directory = (ROUTES | ARM_ROUTES)[name], work_directory / model / name
    cache_path = directory / "conversion.json"
    if redo or not cache_path.exists():
        if route.peer and not peer_python:
            sys.exit(f"{directory} has no result yet. Pass --peers, or omit {name} from --routes.")
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        fetch_weights(model)
        if route.peer and peer_python:
            file = directory / f"model.{route.format}"
            command = build_peer_command(peer_python, name, model, file, train_directory)
        else:
            data_directory = train_directory
            if route.image_count:
                data_directory = _copy_images(train_directory, route.image_count, directory / "images")
            options = (*route.options, *(("--data", str(data_directory)) if route.calibrated else ()))
            command, file = build_export_command(
                model, route.format, route.precision, directory, *options, target=route.target
            )
        try:
            measurement = measure_command(command)
        except CommandError as error:
            print(f"{model}, {name}: failed.\n{error}", file=sys.stderr)
            return None
        print(f"{model}, {name}: {measurement.seconds:.1f} s, {measurement.peak_gb:.2f} GB", file=sys.stderr)
        metrics = {
            "file": str(file.relative_to(directory)),
            "seconds": measurement.seconds,
            "peak_gb": measurement.peak_gb,
        }
        write_atomically(cache_path, json.dumps(metrics))
    cached = json.loads(cache_path.read_bytes())
    return Conversion(directory / cached["file"], cached["seconds"], cached["peak_gb"])


def _copy_images(train_directory: Path, count: int, directory: Path) -> Path:
    for sample in shuffle_balanced(open_evaluation_samples(train_directory), seed=0)[:count]:
        (directory / sample.path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(sample.path, directory / sample.path.parent.name)
    return directory
