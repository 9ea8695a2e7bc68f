"""Import 14 models as their own libraries saved them, and check float outputs in both formats, int8 and pruning.

    python benchmarks/imports.py --peers PYTHON --tensorflow PYTHON --data IMAGENET --work DIRECTORY [--prune [DATA]]

The models are cached in DIRECTORY. `--prune DATA` fits a new head on labeled images: with random weights the 1,000
logits are so close that `prune` may reject its result for low agreement. Exits with 1 if a check fails.
"""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from processes import measure_command
from scoring import Check, create_argument_parser, print_checks

from mobilefit import api
from mobilefit.errors import MobilefitError
from mobilefit.export.runtimes import open_runtime

TORCH_MODELS = (
    *("mobilenet_v2", "mobilenet_v3_small", "mnasnet1_0", "shufflenet_v2_x1_0", "squeezenet1_1", "resnet18"),
    *("resnext50_32x4d", "regnet_y_400mf", "efficientnet_b0", "efficientnet_lite0", "mobilenetv4_conv_small"),
    "lcnet_100",
)
KERAS_MODELS = ("MobileNet", "MobileNetV3Small")
# The first file that exists is the one that is quantized and pruned.
MODEL_FILES = (
    "dynamo.onnx",
    "torchscript.onnx",
    "program.pt2",
    "float.tflite",
    "tf2onnx.onnx",
    "model.keras",
    "saved_model",
)
TENSORFLOW_FILES = ("model.keras", "saved_model")
IMAGE_COUNT = 40
SPEEDUP = 1.3


def find_model_files(directory: Path) -> list[Path]:
    readable = (name for name in MODEL_FILES if name not in TENSORFLOW_FILES or find_spec("tensorflow"))
    return [directory / name for name in readable if (directory / name).exists()]


def check_float_outputs(directory: Path) -> Iterator[Check]:
    sample, errors = np.load(directory / "sample.npz"), {}
    for model_file in find_model_files(directory):
        for format in ("tflite", "onnx"):
            with tempfile.TemporaryDirectory() as output_directory:
                file = api.export(
                    model_file, target="host", format=format, precision="float32", out=output_directory
                ).file
                (actual,) = open_runtime(file.read_bytes()).run(sample["input"])
            errors[model_file.name, format] = np.abs(actual - sample["output"]).max() / np.ptp(sample["output"])
    model_files = ", ".join(dict.fromkeys(model_file for model_file, _ in errors))
    yield Check(
        directory.name, "max error in both formats / output range", max(errors.values()), "at most", 1e-4, model_files
    )


def create_model(directory: Path) -> api.Model:
    sample = np.load(directory / "sample.npz")
    mean, std = (tuple(sample[key].tolist()) for key in ("mean", "std"))
    return api.Model(find_model_files(directory)[0], mean=mean, std=std, crop_pct=0.875)


def check_int8_export(directory: Path, image_directory: Path) -> Iterator[Check]:
    """Most models have random weights, so accuracy is not checked. The export checks the logit correlation."""
    with tempfile.TemporaryDirectory() as output_directory:
        result = api.export(
            create_model(directory), target="host", data=image_directory, fast=True, max_drop=100, out=output_directory
        )
    assert result.quantization and result.accuracy
    note = f"agreement {result.accuracy.agreement:.0f}% on {result.accuracy.count} images"
    yield Check(directory.name, "int8 layers left in float", len(result.quantization.float_layers), "at most", 0, note)


def check_pruning(directory: Path, image_directory: Path) -> Iterator[Check]:
    with tempfile.TemporaryDirectory() as output_directory:
        prune_result = api.prune(
            create_model(directory),
            targets=["host"],
            data=image_directory,
            speedup=SPEEDUP,
            fast=True,
            max_drop=100,
            out=output_directory,
        )
    (result,) = prune_result.targets
    note = f"{result.latency_ms:.2f} ms, {result.latency_source}; {result.macs / 1e6:.0f} M MACs"
    yield Check(directory.name, "speedup of `prune`", result.speedup, "at least", SPEEDUP, note)


def copy_unlabeled_images(data_directory: Path, directory: Path) -> Path:
    """Copy IMAGE_COUNT training images into a single class directory, which counts as unlabeled."""
    if not directory.exists():
        (directory / "images").mkdir(parents=True)
        for index, path in enumerate(sorted(data_directory.glob("train/*/*"))[::20][:IMAGE_COUNT]):
            shutil.copyfile(path, directory / "images" / f"{index}{path.suffix}")
    return directory


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="the interpreter with requirements-peers.txt")
    parser.add_argument(
        "--tensorflow", type=Path, required=True, help="the interpreter with requirements-tensorflow.txt"
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--models", nargs="+", choices=TORCH_MODELS + KERAS_MODELS, default=TORCH_MODELS + KERAS_MODELS)
    parser.add_argument("--steps", nargs="*", choices=("float", "int8"), default=("float", "int8"))
    parser.add_argument("--prune", nargs="?", type=Path, const=True, metavar="DATA", help="default: unlabeled images")
    options = parser.parse_args()
    image_directory, checks = copy_unlabeled_images(options.data, options.work / "unlabeled"), []
    for name in options.models:
        directory = options.work / name
        if not (directory / "sample.npz").exists():
            python, library = (options.peers, "torch") if name in TORCH_MODELS else (options.tensorflow, "keras")
            script = Path(__file__).with_name("peer_models.py")
            measure_command([python, script, library, options.data / "train", options.work, name])
        steps = {"float": check_float_outputs(directory), "int8": check_int8_export(directory, image_directory)}
        steps["prune"] = check_pruning(directory, options.prune if isinstance(options.prune, Path) else image_directory)
        for step in [*options.steps, *["prune"] * bool(options.prune)]:
            try:
                checks += steps[step]
            except MobilefitError as error:
                checks.append(Check(name, f"{step}: failures", 1, "at most", 0, " ".join(str(error).split())))
            print(checks[-1], file=sys.stderr, flush=True)
    sys.exit(not print_checks(checks))


if __name__ == "__main__":
    main()
