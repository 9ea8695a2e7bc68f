"""Run the benchmarks, and write each one's output into its block of docs/figures.md.

    python benchmarks/figures.py [SECTION ...] --work DIRECTORY [--flowers FLOWERS ...]

A section is a script's name with optional extra arguments: "fit --run mobilenet_v2:0". Only the selected sections'
inputs are required. A script that fails a check still updates its block. One that crashes leaves its block unchanged,
and the exit status is then 1. Results in DIRECTORY are reused, so start from an empty one after a code change.
"""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from scoring import CHECK_COLUMNS, create_argument_parser

from mobilefit.profilers.devices import connect
from mobilefit.profilers.targets import find_target
from mobilefit.storage import write_atomically

SCRIPT_DIRECTORY = Path(__file__).parent
_ONNX_FILES = ("mobilenet_v2", "mobilenet_v3_small", "resnet18", "shufflenet_v2_x1_0", "efficientnet_b0")
_EXPORTS = " ".join(f"WORK/exports/{index}" for index in range(5))
# Each script's arguments, in execution order. The last three read earlier scripts' outputs in WORK.
SECTIONS = {
    "arm_int8": "--peers PEERS --data IMAGENET --work WORK/int8",
    "arm_fit": "--data FOOD --work WORK/arm-fit",
    "arm_cost_models": "--work WORK/arm-counts",
    "arm_scales": "--qed QED",
    "ethos_costs": "mobilenet_v3_large ethos-u55 ethos-u65 ethos-u85",
    "int8": "--peers PEERS --old OLD --data IMAGENET --work WORK/int8 --memory",
    "calibration": "--imagenet IMAGENET --flowers FLOWERS --work WORK/calibration",
    "float_export": "--peers PEERS",
    "zoo": "--peers PEERS --images IMAGENET/val --published SIZES",
    "fit": "--data FLOWERS --work WORK",
    "baselines": "--peers PEERS --data FLOWERS --work WORK",
    "imagenet_curve": "--data IMAGENET --work WORK",
    "stages": "--data FLOWERS --work WORK",
    "budgets": "--data FLOWERS --work WORK",
    "imbalance": "--data FLOWERS --work WORK/imbalance",
    "verdicts": "",
    "fit_scaling": "--data FLOWERS --work WORK",
    "interfaces": "--data FLOWERS --work WORK",
    "near_duplicates": "FLOWERS FOOD PETS BCCD --mnist AVMNIST/mnist --pairs WORK/merged_pairs.png",
    "fusion": "--sources AVMNIST --work WORK/fusion",
    "fusion_surrogate": "--sources AVMNIST --work WORK/fusion",
    "detection": "--data BCCD --work WORK/detection",
    "imports": "--peers PEERS --tensorflow TENSORFLOW --data IMAGENET --work WORK/imports --prune",
    "onnx_cases": "",
    "qdq": "--peers PEERS --data IMAGENET --work WORK/qdq",
    "mediapipe_files": "MEDIAPIPE IMAGENET --every 2 --output-directory WORK/exports",
    "latency_tables": "",
    "real_phones": "NOTE10",
    "onnx_to_tflite": "--onnx2tf ONNX2TF " + " ".join(f"WORK/imports/{name}/dynamo.onnx" for name in _ONNX_FILES),
    "kotlin_snippets": f"--kotlin KOTLIN --images IMAGENET/val {_EXPORTS}",
    "report": "WORK/exports/0 WORK/budget-0",
}
PATH_NAMES = ("WORK", "IMAGENET", "FLOWERS", "FOOD", "PETS", "QED", "AVMNIST", "BCCD", "SIZES", "NOTE10", "KOTLIN")
INTERPRETER_NAMES = ("PEERS", "OLD", "TENSORFLOW", "MEDIAPIPE", "ONNX2TF")
_PACKAGES = ("mobilefit", "torch", "ai-edge-litert", "onnxruntime")
_VERSIONS_SCRIPT = """
import sys, importlib.metadata as metadata
print(*(f"{name} {dist.version}" for name in sys.argv[1:] for dist in metadata.distributions(name=name)), sep=", ")
"""


@dataclass(frozen=True)
class Suite:
    """The directory of the benchmark scripts, and each script's argument template."""

    directory: Path = SCRIPT_DIRECTORY
    sections: Mapping[str, str] = field(default_factory=SECTIONS.copy)


def replace_block(page: str, section: str, content: str) -> str:
    """Return `page` with `content` between the markers of `section`. Raise ValueError if they are missing."""
    start, end = f"<!-- {section} -->\n", f"<!-- /{section} -->\n"
    if page.count(start) != 1 or page.count(end) != 1 or page.index(start) > page.index(end):
        raise ValueError(f"The page needs one {start.strip()} and, after it, one {end.strip()}.")
    return f"{page.partition(start)[0]}{start}\n{content.strip()}\n\n{end}{page.partition(end)[2]}"


def run_benchmark(command: Sequence[str | Path]) -> str | None:
    """Return the stdout of `command`, or None if it crashes. A failed check also exits with 1, after a bold cell."""
    process = subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8", env=os.environ | {"PYTHONUTF8": "1"})
    print(process.stdout, flush=True)
    finished = process.returncode == 0 or (process.returncode == 1 and "| **" in process.stdout)
    return re.sub(r"\n{3,}", "\n\n", process.stdout) if finished else None


def remove_thresholds(output: str) -> str:
    """Drop the Threshold and Passed columns from the table of checks that ends a script's `output`."""
    before, header, rows = output.partition(f"| {' | '.join(CHECK_COLUMNS)} |")
    return before + re.sub(r"(?m)^((?:\|[^|]*){3})(?:\|[^|]*){2}", r"\1", header + rows)


def get_input_names(template: str) -> list[str]:
    return [name for name in (*PATH_NAMES, *INTERPRETER_NAMES) if re.search(rf"\b{name}\b", template)]


def describe_machine(interpreters: Mapping[str, Path]) -> str:
    with connect(find_target("host"), "tflite") as device:
        processor = device.conditions.processor
    versions = ", ".join(f"{package} {version(package)}" for package in _PACKAGES)
    text = f"{processor}, {os.cpu_count()} cores, {platform.system()}, Python {platform.python_version()}, {versions}."
    for name, python in interpreters.items():
        requirements = (SCRIPT_DIRECTORY / f"requirements-{name.lower()}.txt").read_text("utf-8")
        command = [python, "-c", _VERSIONS_SCRIPT, *re.findall(r"^[\w-]+", requirements, re.M)]
        text += f" {name} has {subprocess.check_output(command, text=True).strip()}."
    return text


def regenerate_section(suite: Suite, request: Sequence[str], paths: Mapping[str, Path], page: Path) -> bool:
    """Run `request`, a section and its extra arguments, on `paths`, and update `page`. Return False if it crashes."""
    section, *extra_arguments = request
    template, input_names = suite.sections[section].split(), get_input_names(suite.sections[section])
    arguments = [re.sub(r"^[A-Z0-9]+(?=/|$)", lambda name: str(paths.get(name[0], name[0])), word) for word in template]
    machine = describe_machine({name: paths[name] for name in input_names if name in INTERPRETER_NAMES})
    output = run_benchmark([sys.executable, suite.directory / f"{section}.py", *arguments, *extra_arguments])
    if output is None:
        return False
    for plot in re.findall(r"\]\(images/([\w.]+)\)", output):
        (page.parent / "images").mkdir(exist_ok=True)
        shutil.copyfile(paths["WORK"] / plot, page.parent / "images" / plot)
    provenance = f"`{shlex.join([f'{section}.py', *template, *extra_arguments])}`, on {machine}"
    provenance = textwrap.fill(provenance, 120, break_long_words=False, break_on_hyphens=False)
    content = f"{remove_thresholds(output).strip()}\n\n{provenance}"
    write_atomically(page, replace_block(page.read_text("utf-8"), section, content))
    return True


def main(suite: Suite, arguments: Sequence[str] | None = None) -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("sections", nargs="*", type=shlex.split, metavar="SECTION", help="default: all")
    parser.add_argument("--page", type=Path, default=SCRIPT_DIRECTORY.parent / "docs/figures.md")
    for name in PATH_NAMES:
        parser.add_argument(f"--{name.lower()}", dest=name, type=Path)
    for name in INTERPRETER_NAMES:
        help_text = f"the Python of requirements-{name.lower()}.txt"
        parser.add_argument(f"--{name.lower()}", dest=name, type=Path, help=help_text)
    options = parser.parse_intermixed_args(arguments)
    paths = {name: path.absolute() for name in (*PATH_NAMES, *INTERPRETER_NAMES) if (path := getattr(options, name))}
    requested = options.sections or [[section] for section in suite.sections]
    for section, *_ in requested:
        if section not in suite.sections:
            parser.error(f"{section} is not one of {', '.join(suite.sections)}")
        for name in get_input_names(suite.sections[section]):
            if name not in paths or (name != "WORK" and not paths[name].exists()):
                parser.error(f"{section} needs --{name.lower()}, a path that exists")
        # Validate the markers before hours of measurement.
        replace_block(options.page.read_text("utf-8"), section, "")
    if crashed := [request[0] for request in requested if not regenerate_section(suite, request, paths, options.page)]:
        sys.exit(f"These scripts crashed, so their blocks are unchanged: {', '.join(crashed)}.")


if __name__ == "__main__":
    main(Suite())
