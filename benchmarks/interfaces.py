"""Measure the time and peak memory of each command and its API call, on small and large inputs.

    python benchmarks/interfaces.py --data FLOWERS --work DIRECTORY [--only WORD ...] [--no-python]

A command is timed as a whole process, and an API call from after `from mobilefit import api`. Large networks have
random weights, so accuracy is not measured. V3-Small runs at resolution 96, and the others at 224. Commands with data
get --fast where they support it. Phone latencies are simulated. The large datasets are crops and enlargements of
FLOWERS/train. Keep the machine otherwise idle. Results in DIRECTORY/interfaces are reused; delete it to measure again.
"""

import csv
import json
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import chdir
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

from PIL import Image
from processes import MOBILEFIT, CommandError, fetch_weights, measure_once, sample_images
from scoring import create_argument_parser, print_table

SMALL = {"name": "mobilenet_v3_small", "resolution": 96}
RESNET, VGG = ({"name": name, "weights": "none"} for name in ("resnet50", "vgg16"))
SIX_TARGETS = ["pixel1", "pixel2", "pixel3", "pixel6", "rpi4", "host"]
TWELVE_MEGAPIXELS = (4000, 3000)
FAILED, DURATION_PREFIX = "**failed**", "The call took"


@dataclass(frozen=True)
class Case:
    command: str
    label: str
    model: dict | None
    options: dict = field(default_factory=dict)
    command_only: bool = False
    """Skip the API call, whose time would differ only by the process startup."""

    def __str__(self) -> str:
        return f"{self.command} {self.label}"

    def get_arguments(self) -> Iterator[str]:
        model = dict(self.model or {})
        yield self.command
        if model:
            yield "--model=" * (self.command == "profile") + model.pop("name")
        for name, value in (model | self.options).items():
            flag = "--" + name.replace("targets", "target").replace("_", "-")
            for item in value if isinstance(value, list) else [value]:
                yield str(item) if name in ("images", "config") else flag if item is True else f"{flag}={item}"

    def call_api(self) -> None:
        from mobilefit import api

        start_time, models = time.perf_counter(), [api.Model(**self.model)] if self.model else []
        if self.command == "profile":
            api.profile(models=models, **self.options)
        else:
            getattr(api, self.command)(*([models] if self.command == "report" else models), **self.options)
        print(DURATION_PREFIX, time.perf_counter() - start_time)


def generate_images(data_directory: Path, count: int, size: tuple[int, int], work_directory: Path) -> str:
    directory = work_directory / f"generated-{count}-{size[0]}"
    sources = sorted(data_directory.glob("train/*/*"))
    rng = Random(0)
    if not directory.exists():
        partial = directory.with_suffix(".partial")
        for source, copy_count in Counter(rng.choices(sources, k=count)).items():
            (partial / source.parent.name).mkdir(parents=True, exist_ok=True)
            with Image.open(source) as image:
                for copy_index in range(copy_count):
                    box = (30 * rng.random(), 30 * rng.random(), *image.size)
                    path = partial / source.parent.name / f"{source.stem}-{copy_index}.jpg"
                    image.resize(size, Image.Resampling.BILINEAR, box).save(path, quality=90)
        partial.rename(directory)
    return str(directory)


def write_fusion_config(image_directory: str, work_directory: Path) -> str:
    """Write a `fuse` configuration that pairs each image in `image_directory` with two random numbers."""
    config, rng = work_directory / f"pairs-{Path(image_directory).name}.yaml", Random(0)
    rows = [
        (path, rng.random(), rng.random(), path.parent.name) for path in sorted(Path(image_directory).rglob("*.jpg"))
    ]
    with config.with_suffix(".csv").open("w", newline="") as table:
        csv.writer(table).writerows([("image", "tilt_x", "tilt_y", "label"), *rows])
    image = {"kind": "image", "extractor": SMALL["name"], "resolution": SMALL["resolution"]}
    modalities, search = {"image": image, "tilt": {"kind": "vector"}}, {"layers": 2, "samples": 4, "finalists": 2}
    config.write_text(json.dumps({"data": table.name, "modalities": modalities, "search": search}))
    return str(config)


def generate_cases(data_directory: Path, work_directory: Path) -> Iterator[Case]:
    datasets = {
        "50 images": str(sample_images(data_directory, 40, work_directory)),
        "2,000 images": generate_images(data_directory, 2000, (320, 240), work_directory),
        "20,000 images": generate_images(data_directory, 20_000, (320, 240), work_directory),
        "50 images of 12 MP": generate_images(data_directory, 50, TWELVE_MEGAPIXELS, work_directory),
    }
    small_dataset = datasets["50 images"]
    output_directory = work_directory / "exported"
    fast_options = {"fast": True, "max_drop": 100}
    export_options = {"target": "pixel1", "data": small_dataset, "out": output_directory, **fast_options}
    export = Case("export", "", SMALL, export_options)
    measure_once([MOBILEFIT, *export.get_arguments()], output_directory)
    file, fit_options = {"name": str(output_directory / "pixel1/model.tflite")}, {"speedup": 1.3, **fast_options}
    yield from (Case(command, "", None) for command in ("models", "devices"))
    large_images = sorted(map(str, Path(datasets["50 images of 12 MP"]).glob("*/*")))
    yield Case("predict", "1 image of 12 MP", file, {"images": large_images[:1]})
    yield Case("predict", "50 images of 12 MP", file, {"images": large_images})
    yield Case("profile", "V3-Small, host", SMALL, {"target": "host"})
    yield Case("report", "V3-Small, 6 targets", {"name": SMALL["name"]}, {"targets": SIX_TARGETS})
    for command in "search", "prune":
        yield Case(command, "V3-Small, 50 images", SMALL, {"targets": ["pixel1"], "data": small_dataset, **fit_options})
    for label in "50 images", "2,000 images", "50 images of 12 MP":
        yield Case("eval", f"V3-Small, {label}", file, {"data": datasets[label]})
    for label in "50 images", "2,000 images":
        options = {"data": datasets[label], "epochs": 1, "out": "out.safetensors"}
        yield Case("train", f"V3-Small, {label}", SMALL, options, command_only=datasets[label] != small_dataset)
    fuse_options = {
        "config": write_fusion_config(datasets["2,000 images"], work_directory),
        "targets": ["pixel1"],
        **fast_options,
    }
    yield Case("fuse", "V3-Small and a vector, 2,000 pairs, a short search", None, fuse_options)
    yield Case("export", "V3-Small, no data", SMALL, {"target": "pixel1"}, command_only=True)
    for label, model in {"V3-Small": SMALL, "ResNet-50": RESNET, "VGG-16": VGG}.items():
        yield Case("inspect", label, model, {"target": "pixel1"})
        for kind, options in (
            ("float32", {"precision": "float32"}),
            ("50 images", {"data": small_dataset, **fast_options}),
        ):
            yield Case(
                "export", f"{label}, {kind}", model, {"target": "pixel1", **options}, command_only=model != SMALL
            )
    for label in "50 images", "20,000 images", "50 images of 12 MP":
        options = {"targets": ["pixel1"], "data": datasets[label], **fit_options}
        yield Case("fit", f"V3-Small, {label}", SMALL, options, command_only=datasets[label] != small_dataset)
    options = {"targets": SIX_TARGETS, "data": small_dataset, **fit_options}
    yield Case("fit", "V3-Small, 50 images, 6 targets", SMALL, options, command_only=True)


def measure_case(case: Case, include_api: bool, work_directory: Path) -> list[str]:
    commands = {"command": [MOBILEFIT, *case.get_arguments()]}
    if include_api and not case.command_only:
        commands["call"] = [sys.executable, Path(__file__).resolve(), "--call", json.dumps(vars(case))]
    row = [f"`{case.command}`", case.label]
    for interface, command in commands.items():
        try:
            with tempfile.TemporaryDirectory() as directory, chdir(directory):
                measurement = measure_once(
                    command, work_directory / "interfaces" / re.sub(r"\W+", "-", f"{case} {interface}")
                )
        except CommandError as error:
            print(error, file=sys.stderr)
            row.append(FAILED)
        else:
            seconds = measurement.seconds
            if interface == "call":
                seconds = float(measurement.output.rpartition(DURATION_PREFIX)[2].split()[0])
            row.append(f"{seconds:.1f} / {measurement.peak_gb:.2f}")
    print(*row, sep="  ", file=sys.stderr, flush=True)
    return row + ["not timed"] * (include_api and case.command_only)


def main() -> None:
    if sys.argv[1:2] == ["--call"]:
        return Case(**json.loads(sys.argv[2])).call_api()
    parser = create_argument_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="class directories under train/ and val/")
    parser.add_argument("--work", type=Path, required=True, help="where the images and results are cached")
    parser.add_argument("--only", action="append", metavar="WORD", help="run the cases whose name contains WORD")
    parser.add_argument("--no-python", action="store_true", help="skip the API calls")
    options = parser.parse_args()
    fetch_weights(SMALL["name"])
    data_directory, work_directory = options.data.resolve(), options.work.resolve()
    cases = generate_cases(data_directory, work_directory)
    selected = [case for case in cases if any(word in str(case) for word in options.only or [""])]
    rows = sorted(
        (measure_case(case, not options.no_python, work_directory) for case in selected), key=lambda row: row[0]
    )
    print_table(["Command", "Input", "Process, s / GB", *["Python call, s / GB"] * (not options.no_python)], rows)
    sys.exit(any(FAILED in row for row in rows))


if __name__ == "__main__":
    main()
