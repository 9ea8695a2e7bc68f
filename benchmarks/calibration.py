"""Measure int8 files on images unlike their calibration images, in exposure and in color.

    python benchmarks/calibration.py --imagenet IMAGENET --flowers FLOWERS --work DIRECTORY

Files are calibrated on IMAGENET/train, or on dim, very bright or grayscale copies of FLOWERS/train. They are evaluated
on IMAGENET/val, as it is and at 30% brightness. Conversions are cached in DIRECTORY. Exits with 1 if a check fails.
"""

import math
import sys
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path

import numpy as np
from int8 import THRESHOLDS
from int8_routes import REFERENCE, convert_model
from PIL import Image, ImageEnhance
from processes import MODELS
from scoring import Check, create_argument_parser, print_checks, print_table

from mobilefit.data.datasets import open_evaluation_samples, shuffle_balanced
from mobilefit.data.images import load_batch, load_image
from mobilefit.export.accuracy import Accuracy, compare_accuracy
from mobilefit.export.bundle import open_predictor
from mobilefit.export.runtimes import run_model
from mobilefit.tasks.classification.metrics import encode_class_labels

FLOWER_TRANSFORMS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "dim": lambda image: ImageEnhance.Brightness(image).enhance(0.3),
    "bright": lambda image: ImageEnhance.Brightness(image).enhance(3),
    "grayscale": lambda image: image.convert("L"),
}
IMAGE_SETS = ("ordinary", *FLOWER_TRANSFORMS)
ROUTES = {"default": "dotprod", "fast": "dotprod-fast"}
FLOWER_COUNT = 1000
MAX_DROP = 3


def write_flowers(source_directory: Path, image_set: str, output_directory: Path) -> Path:
    """Write unlabelled copies of the images in `source_directory` as `image_set`, unless they exist."""
    output_directory.mkdir(parents=True, exist_ok=True)
    for index, sample in enumerate(shuffle_balanced(open_evaluation_samples(source_directory), 0)[:FLOWER_COUNT]):
        if not (path := output_directory / f"{index}.jpg").exists():
            FLOWER_TRANSFORMS[image_set](load_image(sample.path)).save(path, quality=95)
    return output_directory


class Evaluator:
    """Compares files with the float32 `reference_file` on `val_directory`, at full and at 30% brightness."""

    def __init__(self, reference_file: Path, val_directory: Path) -> None:
        predictor, samples = open_predictor(reference_file), open_evaluation_samples(val_directory)
        self._ground_truth, self._preprocess = encode_class_labels(samples, predictor.labels), predictor.preprocess
        pixels = load_batch([sample.path for sample in samples], self._preprocess)
        self._image_sets = pixels, (np.arange(256) * 0.3).round().astype(np.uint8)[pixels]
        self._references = self._compute_logits(reference_file)

    def _compute_logits(self, file: Path) -> list[np.ndarray]:
        return [run_model(file.read_bytes(), [pixels], self._preprocess) for pixels in self._image_sets]

    def evaluate_file(self, file: Path) -> Iterator[Accuracy]:
        for reference, logits in zip(self._references, self._compute_logits(file), strict=True):
            yield compare_accuracy(reference, logits, self._ground_truth, math.inf, "")


def format_accuracy(accuracy: Accuracy) -> str:
    drop = f"{accuracy.drop:.1f} ± {accuracy.drop_standard_error:.1f}"
    return f"{accuracy.float_top1:.1f} / {drop} / {accuracy.agreement:.1f}"


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--imagenet", type=Path, required=True, help="train/ and val/, of WordNet-id directories")
    parser.add_argument("--flowers", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--efforts", nargs="+", choices=ROUTES, default=list(ROUTES))
    parser.add_argument("--image-sets", nargs="+", choices=IMAGE_SETS, default=IMAGE_SETS)
    options = parser.parse_args()
    directories = {"ordinary": options.imagenet / "train"} | {
        name: write_flowers(options.flowers / "train", name, options.work / name / "images")
        for name in options.image_sets
        if name in FLOWER_TRANSFORMS
    }
    rows, checks = [], []
    for model in options.models:
        reference = convert_model(model, REFERENCE, options.work, directories["ordinary"], None, redo=False)
        assert reference
        evaluator = Evaluator(reference.file, options.imagenet / "val")
        for effort, name in product(options.efforts, options.image_sets):
            case = f"{name}, {effort}"
            conversion = convert_model(model, ROUTES[effort], options.work / name, directories[name], None, redo=False)
            if not conversion:
                checks.append(Check(model, f"{case}: files written", 0, "at least", 1))
                continue
            unchanged, dark = evaluator.evaluate_file(conversion.file)
            rows.append([model, name, effort, format_accuracy(unchanged), format_accuracy(dark)])
            print(*rows[-1], sep="; ", file=sys.stderr)
            if name != "ordinary":
                checks.append(Check(model, f"{case}: top-1 drop", unchanged.drop, "at most", MAX_DROP))
                continue
            checks.append(Check(model, f"{case}: top-1 drop at 30% brightness", dark.drop, "at most", MAX_DROP))
            min_agreement = THRESHOLDS[model].agreement
            checks.append(Check(model, f"{case}: agreement, %", unchanged.agreement, "at least", min_agreement))
    print("Each cell is float top-1 % / accuracy drop in points ± paired standard error / agreement with float %.")
    print_table(["Model", "Calibration images", "Effort", "Validation images", "At 30% brightness"], rows)
    sys.exit(not print_checks(checks))


if __name__ == "__main__":
    main()
