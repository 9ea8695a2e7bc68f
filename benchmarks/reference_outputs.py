"""Record seeded outputs of every command, and compare two recordings, to check that a refactoring changed nothing.

    PYTHONPATH=CHECKOUT python benchmarks/reference_outputs.py record DIRECTORY [--inputs DIRECTORY] [--case NAME]...
    python benchmarks/reference_outputs.py compare EXPECTED ACTUAL [--verbose]

Only the documented command line is used, so the script runs against any checkout. Results are bit-exact only on the
same processor and library versions. `compare` exits with 1 if a binary file, a label file, or a JSON or CSV key or
value differs. It ignores wall-clock values and paths, and lists changed prose and snippets without failing.
"""

import argparse
import contextlib
import csv
import difflib
import json
import os
import runpy
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Float sums depend on the thread count, which the numerical libraries read on import.
os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import soundfile
from PIL import Image, ImageDraw

CLASSIFIER = "inputs/classifier.safetensors"
DETECTOR = "inputs/detector.safetensors"
IMAGES = "--data inputs/images"
BOXES = "--data inputs/voc"
CASES = {
    "export_float": [
        f"export {CLASSIFIER} --target pixel1 --precision float32 {IMAGES} --out float32",
        f"export {CLASSIFIER} --target pixel8 --precision float16 --uint8-input --out uint8_input",
        f"export {CLASSIFIER} --target host --precision float32 --format onnx {IMAGES} --out float32",
        f"export {CLASSIFIER} --target pixel8 --precision float16 --format onnx --out float16",
        "export inputs/mixed_blocks.yaml --target pixel1 --precision float32 --out mixed",
        "export inputs/mixed_blocks.yaml --target pixel1 --precision float32 --format onnx --out mixed",
    ],
    "export_int8": [
        *(
            f"export {CLASSIFIER} --target {target} --format {format} {IMAGES} --fast"
            for target in ("host", "pixel1", "pixel8")
            for format in ("tflite", "onnx")
        ),
        f"export {CLASSIFIER} --target pixel6 {IMAGES} --uint8-input --out default_effort",
        f"export {CLASSIFIER} --target host --format onnx {IMAGES} --out default_effort",
        f"export {CLASSIFIER} --target pixel1 --data inputs/renamed --fast --out new_head",
        f"export {CLASSIFIER} --target pixel1 --data inputs/images/train/sky --fast --out unlabeled",
    ],
    "export_without_data": [
        f"export {CLASSIFIER} --target pixel8 --fast --out synthetic",
        "export inputs/mixed_blocks.yaml --target pixel1 --fast --out mixed",
        "export mobilenet_v3_small --weights none --width 0.35 --resolution 32 --target pixel8 --fast --out zoo",
    ],
    "export_ethos": [
        f"export {CLASSIFIER} --target ethos-u55 {IMAGES} --fast",
        "inspect out/ethos-u55/model.tflite --target ethos-u55",
    ],
    "import": [
        f"export inputs/float/model.onnx --target pixel1 {IMAGES} --fast --out from_onnx",
        f"export inputs/int8/model.onnx --target pixel8 {IMAGES} --fast --out from_qdq",
        "export inputs/float/model.tflite --target pixel1 --format onnx --precision float32 --out from_tflite",
    ],
    "train": [
        f"train inputs/classifier.yaml {IMAGES} --epochs 2 --out scratch.safetensors",
        f"train {CLASSIFIER} --data inputs/renamed --epochs 2 --out fine_tuned.safetensors",
        f"train inputs/mixed_blocks.yaml --teacher {CLASSIFIER} {IMAGES} --epochs 1 --out distilled.safetensors",
    ],
    "search": [f"search {CLASSIFIER} --target pixel8 {IMAGES} --speedup 1.5 --max-drop 50 --fast"],
    "prune": [f"prune {CLASSIFIER} --target pixel1 {IMAGES} --speedup 1.2 --max-drop 50 --fast"],
    "fit_speedup": [
        f"fit {CLASSIFIER} --target pixel1 --target pixel8 {IMAGES} --speedup 1.4 --max-drop 30 --fast",
        f"report out {CLASSIFIER} inputs/int8/model.onnx --target pixel1 {IMAGES} --fast",
    ],
    "fit_max_drop": [f"fit {CLASSIFIER} --target pixel1 --data inputs/renamed --max-drop 5 --epochs 2"],
    "detector_train": [f"train {DETECTOR} {BOXES} --epochs 1 --out detector.safetensors"],
    "detector_export": [
        f"export {DETECTOR} --target pixel1 {BOXES} --fast --max-drop 50",
        f"export {DETECTOR} --target pixel1 --precision float32 --format onnx",
        f"export {DETECTOR} --target pixel8 --precision float32 --postprocess",
        f"eval out/pixel1/model.tflite {BOXES}",
        "predict out/pixel1/model.onnx inputs/voc/JPEGImages/test000.png --min-score 0.1",
        "predict out/pixel8/model.tflite inputs/voc/JPEGImages/test001.png --min-score 0.1",
    ],
    "detector_fit": [f"fit {DETECTOR} --target pixel1 {BOXES} --speedup 1.1 --max-drop 80 --epochs 1 --fast"],
    "fuse": [
        "fuse inputs/multimodal/fusion.yaml --target pixel1 --max-drop 10",
        "export out/pixel1/checkpoint.safetensors --target pixel8 --format onnx --precision float32 --out exported",
        "eval out/pixel1/model.tflite --data inputs/multimodal/pairs.csv",
        "predict out/pixel1/model.tflite image=inputs/multimodal/0.png sound=inputs/multimodal/0.wav tilt=1000,0",
    ],
    "queries": [
        f"eval inputs/int8/model.tflite {IMAGES}",
        f"eval inputs/float/model.onnx {IMAGES}",
        "predict inputs/int8/model.onnx inputs/images/val/sky/000.png inputs/images/val/leaf/000.png",
        f"inspect {CLASSIFIER} --target pixel8 {IMAGES}",
        "inspect inputs/int8/model.tflite",
        "inspect mobilenet_v3_small --target rpi4",
        "inspect ssdlite_mobilenet_v2 --target galaxy-s23 --format onnx",
        "devices",
    ],
}

CLASS_COLORS = {"berry": (160, 100, 120), "leaf": (105, 155, 105), "sand": (160, 150, 100), "sky": (105, 125, 165)}
CLASSIFIER_YAML = """\
resolution: 48
classes: [berry, leaf, sand, sky]
stem: {channels: 16, kernel: 3, stride: 2, activation: hard_swish}
stages:
  - {block: inverted_residual, channels: 24, expand: 48, stride: 2, repeat: 2, activation: relu6}
  - {block: inverted_residual, channels: 32, expand: 64, kernel: 5, stride: 2, repeat: 2, activation: hard_swish,
     excite: true}
head: {features: 64, activation: hard_swish}
"""
MIXED_BLOCKS_YAML = """\
resolution: 32
classes: [berry, leaf, sand, sky]
stem: {channels: 16, kernel: 3, stride: 2, activation: swish}
stages:
  - [{block: fire, channels: 32}, {block: max_pool}]
  - {block: shuffle_v2, channels: 32, stride: 2, repeat: 2}
  - {block: bottleneck, channels: 64, groups: 2, excite: true}
head: {hidden: 32}
"""
FUSION_YAML = """\
data: pairs.csv
modalities: {image: {kind: image}, sound: {kind: audio, bands: 8}, tilt: {kind: vector}}
search: {layers: 2, activations: [relu, tanh], widths: [16, 32], samples: 3, rounds: 1, finalists: 2,
         extractor_epochs: 4, brief_epochs: 10, full_epochs: 40}
"""

WALL_CLOCK_KEYS = {"seconds"}
PROSE_KEYS = {
    *("calibration", "description", "failure", "images", "latency_notes", "notes", "reason", "remark", "split"),
    "why_not",
}
TEXT_SUFFIXES = {".py": "snippet", ".kt": "snippet", ".html": "prose", ".md": "prose", ".log": "prose"}


def write_images(directory: Path, count_per_class: int, seed: int, prefix: str = "") -> None:
    """Write class directories of striped images, whose color and stripe angle depend on the class."""
    rng, (y, x) = np.random.default_rng(seed), np.mgrid[:52, :60]
    for label, (class_name, color) in enumerate(CLASS_COLORS.items()):
        (class_directory := directory / (prefix + class_name)).mkdir(parents=True)
        for index in range(count_per_class):
            angle = label * np.pi / 4 + rng.normal(0, 0.3)
            stripes = np.sin((x * np.cos(angle) + y * np.sin(angle)) * rng.uniform(0.4, 0.8) + rng.uniform(0, 6.3))
            pixels = rng.normal(rng.normal(color, 20) + stripes[..., None] * rng.uniform(20, 45), 12)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(class_directory / f"{index:03}.png")


def write_voc_dataset(directory: Path) -> None:
    """Write a Pascal VOC dataset with one red ellipse or blue rectangle in each image."""
    rng = np.random.default_rng(0)
    for name in "Annotations", "JPEGImages", "ImageSets/Main":
        (directory / name).mkdir(parents=True)
    for split, count in ("train", 48), ("test", 24):
        names = [f"{split}{index:03}" for index in range(count)]
        (directory / f"ImageSets/Main/{split}.txt").write_text("\n".join(names))
        for index, name in enumerate(names):
            image = Image.fromarray(rng.integers(90, 130, (60, 80, 3), np.uint8))
            left, top, width, height = rng.integers((0, 0, 22, 22), (40, 20, 40, 40)).tolist()
            box = left, top, left + width, top + height
            if index % 2:
                ImageDraw.Draw(image).ellipse(box, (230, 60, 40))
            else:
                ImageDraw.Draw(image).rectangle(box, (30, 90, 230))
            image.save(directory / f"JPEGImages/{name}.png")
            corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*box)
            (directory / f"Annotations/{name}.xml").write_text(
                f"<annotation><object><name>{('brick', 'ball')[index % 2]}</name>"
                f"<bndbox>{corners}</bndbox></object></annotation>"
            )


def write_multimodal_dataset(directory: Path) -> None:
    """Write samples whose label is the majority of three bits: the image's color, the tone's pitch and the tilt."""
    rng, rows = np.random.default_rng(0), ["image,sound,tilt_x,tilt_y,label"]
    directory.mkdir()
    for index in range(200):
        is_red, is_high, is_tilted = bits = rng.integers(2, size=3).tolist()
        pixels = rng.normal((170, 90, 90) if is_red else (90, 90, 170), 20, (12, 16, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(directory / f"{index}.png")
        tone = np.sin(2 * np.pi * (0.3 if is_high else 0.1) * np.arange(800) + rng.uniform(0, 6))
        soundfile.write(directory / f"{index}.wav", rng.normal(0.4 * tone, 0.05), 4000)
        tilt_x, tilt_y = rng.normal((1000 + 2 * is_tilted, 0), (0.2, 1))
        rows.append(f"{index}.png,{index}.wav,{tilt_x:.3f},{tilt_y:.3f},{'high' if sum(bits) > 1 else 'low'}")
    (directory / "pairs.csv").write_text("\n".join(rows) + "\n")
    (directory / "fusion.yaml").write_text(FUSION_YAML)


def run_command(command: str, output_stem: Path) -> int:
    """Run `mobilefit COMMAND --json` in this process. Save stdout and stderr, and return the exit status."""
    sys.argv = ["mobilefit", *shlex.split(command), "--json"]
    with (
        output_stem.with_suffix(".json").open("w") as stdout,
        output_stem.with_suffix(".log").open("w") as stderr,
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        try:
            runpy.run_module("mobilefit", run_name="__main__")
        except SystemExit as exit_request:
            return int(exit_request.code or 0)
    return 0


def run_commands(commands: list[str], directory: Path, inputs_directory: Path) -> None:
    """Run `commands` in the new `directory`, with an empty MOBILEFIT_HOME. Exit if one fails."""
    directory.mkdir(parents=True)
    (directory / "inputs").symlink_to(inputs_directory)
    with tempfile.TemporaryDirectory() as home, contextlib.chdir(directory):
        # An empty PATH hides adb, so that an attached phone cannot replace a simulated latency.
        os.environ.update(MOBILEFIT_HOME=home, PATH=home, HF_HUB_OFFLINE="1")
        for index, command in enumerate(commands):
            output_stem = Path(f"{index}_{command.split()[0]}")
            if run_command(command, output_stem):
                sys.exit(f"`mobilefit {command}` failed:\n{output_stem.with_suffix('.log').read_text()}")
    (directory / "inputs").unlink()


def write_inputs(directory: Path) -> None:
    """Generate the datasets, and train and export the models that the cases start from."""
    write_images(directory / "images/train", 30, seed=0)
    write_images(directory / "images/val", 20, seed=1)
    write_images(directory / "renamed", 30, seed=2, prefix="new_")
    write_voc_dataset(directory / "voc")
    write_multimodal_dataset(directory / "multimodal")
    (directory / "classifier.yaml").write_text(CLASSIFIER_YAML)
    (directory / "mixed_blocks.yaml").write_text(MIXED_BLOCKS_YAML)
    commands = [
        f"train inputs/classifier.yaml {IMAGES} --epochs 30 --out {CLASSIFIER}",
        f"train ssdlite_mobilenet_v2 --weights none --width 0.1 --resolution 96 {BOXES} --epochs 60 "
        f"--learning-rate 0.01 --out {DETECTOR}",
        *(
            f"export {CLASSIFIER} --target pixel1 --format {format} --precision {precision} {IMAGES} --out {precision}"
            for format in ("tflite", "onnx")
            for precision in ("float32", "int8")
        ),
    ]
    run_commands(commands, directory / "setup", directory)
    (directory / "setup/float32/pixel1").rename(directory / "float")
    (directory / "setup/int8/pixel1").rename(directory / "int8")


def record_cases(directory: Path, inputs_directory: Path, case_names: list[str]) -> None:
    """Write each case to its own subdirectory of `directory`. Generate `inputs_directory` if it does not exist."""
    if not inputs_directory.exists():
        write_inputs(inputs_directory)
    for name in case_names:
        start_time = time.process_time()
        shutil.rmtree(directory / name, ignore_errors=True)
        run_commands(CASES[name], directory / name, inputs_directory)
        print(f"{name}: {time.process_time() - start_time:.1f} CPU s", flush=True)
    print(f"Recorded {Path(sys.modules['mobilefit'].__path__[0]).parent} in {directory}")


@dataclass(frozen=True)
class Difference:
    kind: str
    """`data` fails the comparison. `prose` and `snippet` do not."""
    location: str
    detail: str


def compare_values(expected: Any, actual: Any, location: str, key: str = "") -> Iterator[Difference]:
    """Compare two JSON values recursively. `key` is the innermost object key above them."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        if unmatched_keys := expected.keys() ^ actual.keys():
            yield Difference("data", location, f"keys on one side only: {sorted(unmatched_keys)}")
        for name in expected:
            if name in actual and name not in WALL_CLOCK_KEYS:
                yield from compare_values(expected[name], actual[name], f"{location}.{name}", name)
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for index, (expected_item, actual_item) in enumerate(zip(expected, actual, strict=True)):
            yield from compare_values(expected_item, actual_item, f"{location}[{index}]", key)
    elif json.dumps(expected) != json.dumps(actual):
        kind = "data"
        if isinstance(expected, str) and isinstance(actual, str):
            if key in PROSE_KEYS:
                kind = "prose"
            elif ".app_files." in location and Path(location.removesuffix(".sha256")).suffix in TEXT_SUFFIXES:
                kind = "snippet"
        yield Difference(kind, location, f"{expected!r:.300} != {actual!r:.300}")


def read_text(path: Path, directory: Path) -> str:
    """Read `path`, with a placeholder for the recording's `directory`."""
    return path.read_text().replace(str(directory), "<recording>")


def compare_file(name: Path, expected_directory: Path, actual_directory: Path) -> Iterator[Difference]:
    """Compare the file at the relative path `name` in the two recordings."""
    expected_path, actual_path = expected_directory / name, actual_directory / name
    if not (expected_path.exists() and actual_path.exists()):
        yield Difference("data", str(name), "missing" if expected_path.exists() else "unexpected")
    elif name.suffix in (".json", ".csv", *TEXT_SUFFIXES):
        expected, actual = read_text(expected_path, expected_directory), read_text(actual_path, actual_directory)
        if name.suffix == ".json":
            yield from compare_values(json.loads(expected), json.loads(actual), f"{name}:$")
        elif name.suffix == ".csv":
            expected_rows, actual_rows = (list(csv.DictReader(text.splitlines(True))) for text in (expected, actual))
            yield from compare_values(expected_rows, actual_rows, f"{name}:$")
        elif expected != actual:
            diff_lines = difflib.unified_diff(expected.splitlines(), actual.splitlines(), n=0, lineterm="")
            yield Difference(TEXT_SUFFIXES[name.suffix], str(name), "\n".join(line[:300] for line in diff_lines))
    elif expected_path.read_bytes() != actual_path.read_bytes():
        yield Difference("data", str(name), "bytes differ")


def compare_recordings(expected_directory: Path, actual_directory: Path, verbose: bool) -> bool:
    """Print the differences in the cases that `actual_directory` holds. Return whether all data is equal."""
    case_names = [name for name in CASES if (actual_directory / name).exists()]
    file_names = {
        path.relative_to(directory)
        for directory in (expected_directory, actual_directory)
        for case_name in case_names
        for path in (directory / case_name).rglob("*")
        if path.is_file()
    }
    counts = dict.fromkeys(("data", "prose", "snippet"), 0)
    for name in sorted(file_names):
        for difference in compare_file(name, expected_directory, actual_directory):
            counts[difference.kind] += 1
            if verbose or difference.kind == "data":
                print(f"{difference.kind}: {difference.location}: {difference.detail}")
    print(f"Compared {len(file_names)} files in {len(case_names)} of {len(CASES)} cases. Differences: {counts}")
    return bool(file_names) and not counts["data"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    subparsers = parser.add_subparsers(dest="command", required=True)
    record_parser = subparsers.add_parser("record")
    record_parser.add_argument("directory", type=Path)
    record_parser.add_argument("--inputs", type=Path, help="generated if absent; default: DIRECTORY/inputs")
    record_parser.add_argument("--case", action="append", choices=CASES, help="may be repeated; default: all")
    compare_parser = subparsers.add_parser("compare")
    compare_parser.add_argument("expected", type=Path)
    compare_parser.add_argument("actual", type=Path)
    compare_parser.add_argument("--verbose", action="store_true", help="also print changed prose and snippets")
    arguments = parser.parse_args()
    if arguments.command == "record":
        inputs_directory = arguments.inputs or arguments.directory / "inputs"
        record_cases(arguments.directory.resolve(), inputs_directory.resolve(), arguments.case or list(CASES))
    elif not compare_recordings(arguments.expected.resolve(), arguments.actual.resolve(), arguments.verbose):
        sys.exit(1)


if __name__ == "__main__":
    main()
