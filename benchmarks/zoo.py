"""Check the zoo against timm's and torchvision's models, and its sizes against the published ones.

    python benchmarks/zoo.py --peers PYTHON --images DIRECTORY --published CSV [--only REGEX]

Compares every checkpoint's MACs, parameters and preprocessing, and the logits of each network and width. Four models
use their pretrained weights. The others load random weights and batch-norm statistics through `--weights PATH`.
Exits with 1 on a mismatch, or on an unexplained size difference.
"""

import csv
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, get_args

import numpy as np
from processes import MODELS
from scoring import Check, create_argument_parser, print_checks, print_table

from mobilefit import api
from mobilefit.data.datasets import open_evaluation_samples
from mobilefit.data.images import load_batch
from mobilefit.data.preprocess import Preprocess
from mobilefit.export.lowering import Format, Lowering, lower_graph
from mobilefit.export.model_writer import write_model
from mobilefit.export.runtimes import open_runtime
from mobilefit.importers.zoo_loading import load_from_zoo
from mobilefit.networks.zoo import ZOO

IMAGE_COUNT = 4
# At 70 the strided layers see both odd and even sizes, and AlexNet's and VGG's adaptive pools upsample.
RANDOM_WEIGHTS_RESOLUTION = 70
PRETRAINED = (*MODELS, "resnet18")
LOGIT_TOLERANCE = 1e-4
SIZE_TOLERANCE = 0.03

# At width 1 and resolution 224, in millions. The CSV has the papers' other rows.
_COLUMNS = ("model", "width", "resolution", "macs_m", "params_m", "source")
_DEFAULT_ROWS = [
    ("mobilenet_v1", "1", "224", "569", "4.24", "MobileNetV1's published size"),
    ("mobilenet_v2", "1", "224", "300", "3.4", "MobileNetV3 paper"),
    ("mobilenet_v3_large", "1", "224", "219", "5.4", "MobileNetV3 paper"),
    ("mobilenet_v3_small", "1", "224", "56", "2.5", "MobileNetV3 paper"),
]
# Keyed by model, width and the published value.
_EXPLANATIONS = {
    ("mobilenet_v2", 0.35, "11"): "this table rounds down: its MACs are the floor of mobilefit's",
    ("mobilenet_v2", 1.4, "6.9"): "Google's own table of checkpoints gives 6.06",
    ("mobilenet_v3_small", 1.0, "66"): "the paper gives 56",
    ("mobilenet_v3_small", 1.0, "2.9"): "fits a 1280-wide head (2.95); the paper and the weights have 1024",
    ("mobilenet_v3_small", 0.75, "2.4"): "fits a 1280-wide head (2.41); the paper and the weights have 1024",
    ("mobilenet_v3_small_minimalistic", 1.0, "65"): "same table as Small's 66; timm's count equals mobilefit's",
}


@dataclass(frozen=True)
class Case:
    model: str
    width: float
    library: str
    name: str
    """The model's name in that library."""
    weights: str | None
    """`pretrained`, `random`, or None if an earlier case compared this network's logits."""
    resolution: int


@dataclass(frozen=True)
class Comparison:
    case: Case
    logit_errors: list[float]
    """For each format, as a fraction of the image's logit range."""
    same_inputs: bool
    same_sizes: bool


def get_torchvision_name(model: str, width: float) -> str:
    stem = {"mnasnet_b1": "mnasnet", "shufflenet_v2": "shufflenet_v2_x"}.get(model)
    return stem + str(float(width)).replace(".", "_") if stem else model


def generate_cases() -> Iterator[tuple[Case, dict[str, Preprocess]]]:
    """Yield each case with mobilefit's preprocessing for its checkpoints, keyed by the library's tag or URL."""
    for model, entry in ZOO.items():
        if entry.timm and not entry.pretrained:
            yield Case(model, 1, "timm", entry.timm.name, "random", RANDOM_WEIGHTS_RESOLUTION), {}
        for index, checkpoint in enumerate(entry.pretrained):
            name, use_pretrained = checkpoint.repository.removeprefix("timm/"), model in PRETRAINED and not index
            repeated = any(earlier.width == checkpoint.width for earlier in entry.pretrained[:index])
            weights = "pretrained" if use_pretrained else None if repeated else "random"
            resolution = 224 if use_pretrained else RANDOM_WEIGHTS_RESOLUTION
            yield Case(model, checkpoint.width, "timm", name, weights, resolution), {name: checkpoint.preprocess}
        for width in dict.fromkeys(file.width for file in entry.torchvision_files):
            preprocesses = {file.url: file.preprocess for file in entry.torchvision_files if file.width == width}
            resolution = 224 if model == "alexnet" else RANDOM_WEIGHTS_RESOLUTION
            case = Case(model, width, "torchvision", get_torchvision_name(model, width), "random", resolution)
            yield case, preprocesses


def compute_logit_errors(case: Case, reference: Any, weights: Path) -> list[float]:
    inputs, expected = reference["inputs"], reference["logits"]
    assert np.ptp(expected, axis=0).max() > 100 * LOGIT_TOLERANCE * np.ptp(expected), (
        "the logits do not depend on the input"
    )
    weights_path = weights if case.weights == "random" else None
    graph = load_from_zoo(
        case.model, api.Model(case.model, case.width, case.resolution, weights_path), shapes_only=False
    ).graph
    errors = []
    for format in get_args(Format):
        lowering = Lowering(format, "float32")
        runtime = open_runtime(write_model(lower_graph(graph, lowering), lowering))
        actual = np.concatenate([runtime.run(image[None])[0] for image in inputs])
        errors.append((abs(actual - expected).max(1) / np.ptp(expected, axis=1)).max())
    return errors


def compare_case(case: Case, preprocesses: dict[str, Preprocess], directory: Path, image_path: Path) -> Comparison:
    reference, graph = np.load(directory / "reference.npz"), ZOO[case.model].get_architecture(case.width).build()
    errors = compute_logit_errors(case, reference, directory / "weights") if case.weights else []
    inputs = [
        (preprocess.normalize(load_batch([image_path], preprocess))[0], reference[key.replace("/", "_")])
        for key, preprocess in preprocesses.items()
    ]
    same_inputs = all(
        actual.shape == expected.shape and np.allclose(actual, expected, atol=1e-5) for actual, expected in inputs
    )
    same_sizes = (graph.macs, graph.params) == (reference["macs"], reference["params"])
    return Comparison(case, errors, same_inputs, same_sizes)


def check_comparisons(results: list[Comparison]) -> Iterator[Check]:
    for weights in ("pretrained", "random"):
        if group := [result for result in results if result.case.weights == weights]:
            errors = np.max([result.logit_errors for result in group], axis=1)
            name, worst = f"{len(group)} with {weights} weights", group[errors.argmax()].case.name
            yield Check(name, "max logit error / logit range", errors.max(), "at most", LOGIT_TOLERANCE, worst)
    for metric, mismatches in (
        ("different input values", [result.case.name for result in results if not result.same_inputs]),
        ("different MACs or parameters", [result.case.name for result in results if not result.same_sizes]),
    ):
        yield Check(
            f"all {len(results)}", f"models with {metric}", len(mismatches), "at most", 0, ", ".join(mismatches)
        )


def check_against_peers(peer_python: Path, image_paths: list[Path], pattern: str) -> list[Check]:
    selected = [
        (case, preprocesses)
        for case, preprocesses in generate_cases()
        if re.search(pattern, f"{case.library}/{case.name}")
    ]
    job = json.dumps({"cases": [asdict(case) for case, _ in selected], "images": list(map(str, image_paths))})
    results = []
    with tempfile.TemporaryDirectory() as work_directory:
        command: list[str | Path] = [peer_python, Path(__file__).with_name("peer_logits.py"), work_directory, job]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
            assert peer.stdin and peer.stdout
            for case, preprocesses in selected:
                assert peer.stdout.readline().strip() == case.name, "the peer failed"
                results.append(compare_case(case, preprocesses, Path(work_directory), image_paths[0]))
                print(results[-1], file=sys.stderr)
                print(file=peer.stdin, flush=True)
    return list(check_comparisons(results))


def compute_relative_error(actual: float, published: str) -> float:
    """Return the relative error of `actual` beyond the rounding of the `published` decimal."""
    half_unit = 0.5 * 10.0 ** int(Decimal(published).as_tuple().exponent)
    return max(abs(actual - float(published)) - half_unit, 0) / float(published)


def find_size_mismatches(published: list[dict[str, str]]) -> Iterator[tuple[list[object], bool]]:
    for row in published:
        model, width = row["model"], float(row["width"] or 1)
        sizes = api.inspect(api.Model(model, width, int(row["resolution"])))
        cells, explanations = [], []
        for count, published_value in ((sizes.macs, row["macs_m"]), (sizes.params, row["params_m"])):
            relative_error = compute_relative_error(count / 1e6, published_value)
            cells.append(f"{count / 1e6:.2f} / {published_value} / {relative_error:.1%}")
            if relative_error > SIZE_TOLERANCE:
                explanations.append(_EXPLANATIONS.get((model, width, published_value)))
        notes = "; ".join(explanation or "**unexplained**" for explanation in explanations)
        if explanations:
            yield [model, f"{width:g}", row["resolution"], *cells, row["source"], notes], all(explanations)


def check_sizes(table: Path) -> Check:
    with table.open(newline="", encoding="utf-8") as file:
        listed = [row for row in csv.DictReader(file) if row["model"] in ZOO and row["macs_m"]]
    distinct = dict.fromkeys([*_DEFAULT_ROWS, *(tuple(row[column] for column in _COLUMNS) for row in listed)])
    results = list(find_size_mismatches([dict(zip(_COLUMNS, row, strict=True)) for row in distinct]))
    print(
        f"Published rows that differ by over {SIZE_TOLERANCE:.0%}. Cells: mobilefit / published, in millions / error."
    )
    print_table(
        ["Model", "Width", "Resolution", "MACs", "Parameters", "Source", "Explanation"], (row for row, _ in results)
    )
    unexplained = sum(not explained for _, explained in results)
    return Check(f"{len(distinct)} published rows", "unexplained differences", unexplained, "at most", 0)


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="the interpreter with requirements-peers.txt")
    parser.add_argument("--images", type=Path, required=True, help="any directory of images")
    parser.add_argument("--published", type=Path, required=True, help=f"a CSV with the columns {', '.join(_COLUMNS)}")
    parser.add_argument("--only", default="", help="a pattern for the cases to run, such as torchvision/resnet")
    options = parser.parse_args()
    image_paths = [sample.path for sample in open_evaluation_samples(options.images)[:IMAGE_COUNT]]
    checks = [*check_against_peers(options.peers, image_paths, options.only), check_sizes(options.published)]
    sys.exit(not print_checks(checks))


if __name__ == "__main__":
    main()
