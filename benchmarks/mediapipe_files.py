"""Check which exported files MediaPipe's image classifier accepts standalone, and whether its labels match LiteRT's.

python benchmarks/mediapipe_files.py PYTHON_WITH_MEDIAPIPE IMAGENET
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scoring import print_table

from mobilefit import api
from mobilefit.data.datasets import open_evaluation_samples
from mobilefit.data.images import load_batch
from mobilefit.export.bundle import open_predictor
from mobilefit.export.runtimes import run_model
from mobilefit.tasks.classification.metrics import encode_class_labels, softmax

MODEL = api.Model("mobilenet_v2")
ONE_MEAN = api.Model("mobilenet_v2", mean=(0.45,) * 3, std=(0.225,) * 3)
EXPORTS = {
    "int8": (MODEL, "int8", False),
    "int8, --uint8-input": (MODEL, "int8", True),
    "float32": (MODEL, "float32", False),
    "float32, --uint8-input": (MODEL, "float32", True),
    "float16, one mean and std": (ONE_MEAN, "float16", False),
}


def run_mediapipe(python: Path, file: Path, pixels: np.ndarray, image_paths: list[Path]) -> dict:
    with tempfile.TemporaryDirectory() as directory:
        np.save(Path(directory, "pixels.npy"), pixels)
        script = Path(__file__).with_name("peer_mediapipe.py")
        command = [python, script, shutil.copy(file, directory), Path(directory, "pixels.npy"), *image_paths]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, check=True).stdout)


def compare_with_litert(python: Path, file: Path, samples: tuple) -> Iterator[list[str]]:
    """Yield a table row for `file`, and one for the MediaPipe variant that its manifest names."""
    predictor, image_paths = open_predictor(file), [sample.path for sample in samples]
    pixels, labels = load_batch(image_paths, predictor.preprocess), np.array(predictor.labels)
    logits = run_model(predictor.content, [pixels], predictor.preprocess)
    ground_truth = labels[encode_class_labels(samples, labels.tolist())]
    manifest_entry = json.loads(file.with_name("model.json").read_text())["files"][file.name]["mediapipe"]
    for model_path, expected in (file, logits), (file.with_name(manifest_entry["file"]), softmax(logits)):
        result = run_mediapipe(python, model_path, pixels, image_paths)
        row = [f"{100 * np.mean(labels[logits.argmax(1)] == ground_truth):.1f}", f"`{model_path.name}`"]
        if "rejected" in result:
            print(f"{model_path}: {result['rejected']}", file=sys.stderr)
            yield [*row, "rejected", "", "", ""]
            continue
        (names, scores), (uncropped_names, _) = (
            map(np.array, zip(*result[key], strict=True)) for key in ("cropped", "uncropped")
        )
        # In int8, several classes may tie for the maximum.
        matches = [name in labels[values == values.max()] for name, values in zip(names, logits, strict=True)]
        percentages = (
            f"{100 * np.mean(is_match):.1f}"
            for is_match in (names == ground_truth, uncropped_names == ground_truth, matches)
        )
        yield [*row, *percentages, f"{np.abs(scores - expected.max(1)).max():.2g}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=Path)
    parser.add_argument("data", type=Path, help="with train/ and val/")
    parser.add_argument("--every", type=int, default=1, help="use every nth validation image")
    parser.add_argument("--output-directory", type=Path, help="where to save the exports")
    arguments = parser.parse_args()
    samples, rows = open_evaluation_samples(arguments.data)[:: arguments.every], []
    with tempfile.TemporaryDirectory() as temporary_directory:
        for index, (title, (model, precision, uint8_input)) in enumerate(EXPORTS.items()):
            data_directory = arguments.data if precision == "int8" else None
            output_directory = Path(arguments.output_directory or temporary_directory, str(index))
            options = {"precision": precision, "uint8_input": uint8_input, "fast": True}
            file = api.export(model, target="pixel1", data=data_directory, out=output_directory, **options).file
            rows += ([title, *row] for row in compare_with_litert(arguments.python, file, samples))
    print(f"On {len(samples)} images:")
    header = ["Export", "Top-1 in LiteRT", "File", "Top-1 in MediaPipe", "On uncropped images", "Agreement, %"]
    print_table([*header, "Max score error"], rows)


if __name__ == "__main__":
    main()
