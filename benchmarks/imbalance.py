"""Measure `fit` on two classes with a 20:1 imbalance: the rare class's recall and balanced accuracy on new images.

    python benchmarks/imbalance.py --data FLOWERS --work DIRECTORY [--pair COMMON:RARE ...] [--seeds 2]

Each run takes 300 images of the common class and 15 of the rare one from FLOWERS/train, sampled by its seed. The
written file is evaluated on both classes in FLOWERS/val. A run that writes no file must say why. Results in DIRECTORY
are reused. Exits with 1 if a check fails.
"""

import random
import shutil
import sys
from pathlib import Path

import numpy as np
from processes import MOBILEFIT, fetch_weights, measure_fit_once
from scoring import FAILED_VERDICT, Check, create_argument_parser, print_table

from mobilefit import api

MODEL = "mobilenet_v3_small"
OPTIONS = ("--resolution=64", "--target=pixel1", "--speedup=2", "--fast")
PAIRS = ("tulips:roses", "dandelion:sunflowers", "sunflowers:daisy")
IMAGE_COUNTS = {"ok": 300, "defect": 15}
MIN_RARE_RECALL, MIN_BALANCED_ACCURACY = 50, 70


def sample_classes(sources: dict[str, str], data_directory: Path, seed: int, directory: Path) -> Path:
    for label, source in sources.items():
        (directory / label).mkdir(parents=True, exist_ok=True)
        paths = sorted((data_directory / "train" / source).iterdir())
        for path in random.Random(seed).sample(paths, IMAGE_COUNTS[label]):
            shutil.copyfile(path, directory / label / path.name)
    return directory


def measure_recall(file: Path, label: str, directory: Path) -> float:
    predictions = api.predict(file, sorted(directory.iterdir()), top=1)
    return 100 * float(np.mean([prediction.guesses[0].label == label for prediction in predictions]))


def run_fit(pair: str, seed: int, data_directory: Path, work_directory: Path) -> tuple[list[object], list[Check]]:
    sources, name = dict(zip(IMAGE_COUNTS, pair.split(":"), strict=True)), f"{pair}, seed {seed}"
    run_directory = work_directory / f"{pair.replace(':', '-')}-{seed}"
    images, output_directory = (
        sample_classes(sources, data_directory, seed, run_directory / "images"),
        run_directory / "out",
    )
    command = [MOBILEFIT, "fit", MODEL, *OPTIONS, f"--seed={seed}", "--data", images, "--out", output_directory]
    _, target = measure_fit_once(command, output_directory)
    if not target["file"]:
        row = [name, "", "", "", f"failed: {target['failure'].splitlines()[0]}"]
        return row, [Check(name, "reasons given for failing", len(target["failure"].splitlines()), "at least", 1)]
    common, rare = (
        measure_recall(output_directory / target["file"], label, data_directory / "val" / source)
        for label, source in sources.items()
    )
    return [name, f"{rare:.1f}", f"{common:.1f}", f"{(common + rare) / 2:.1f}", target["accuracy"]["verdict"]], [
        Check(name, "recall of the rare class", rare, "at least", MIN_RARE_RECALL),
        Check(name, "balanced accuracy", (common + rare) / 2, "at least", MIN_BALANCED_ACCURACY),
    ]


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="class directories under train/ and val/")
    parser.add_argument("--work", type=Path, required=True, help="where the images and the files are written")
    parser.add_argument("--pair", action="append", metavar="COMMON:RARE", help=f"default: {' '.join(PAIRS)}")
    parser.add_argument("--seeds", type=int, default=2, help="the number of runs per pair")
    options = parser.parse_args()
    fetch_weights(MODEL)
    runs = [(pair, seed) for pair in options.pair or PAIRS for seed in range(options.seeds)]
    results = [run_fit(*run, options.data, options.work) for run in runs]
    print_table(["Run", "Rare recall", "Common recall", "Balanced accuracy", "Verdict"], (row for row, _ in results))
    sys.exit(any(check.verdict == FAILED_VERDICT for _, checks in results for check in checks))


if __name__ == "__main__":
    main()
