"""Compare int8 files for ARM with the peers': instruction counts, Ethos-U cycles, accuracy and export time.

    python benchmarks/arm_int8.py --data IMAGENET --work DIRECTORY --peers PYTHON

Files are calibrated on IMAGENET/train and evaluated on IMAGENET/val. Conversions are cached in DIRECTORY, which int8.py
can share. Only the export times need an idle machine. Exits with 1 if a check fails.
"""

import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from arm_rig.counter import count_files
from int8 import THRESHOLDS, evaluate_conversions
from int8_routes import ARM_ROUTES, REFERENCE, Conversion, convert_model
from processes import MODELS, measure_once
from scoring import Check, create_argument_parser, print_checks, print_table

from mobilefit.data.datasets import open_evaluation_samples, shuffle_balanced
from mobilefit.data.images import load_batch
from mobilefit.export.bundle import open_predictor
from mobilefit.profilers.ethos.compiler import compile_model
from mobilefit.profilers.targets import find_target

MIN_SPEEDUPS = {"mobilenet_v2": 1.0, "mobilenet_v3_large": 1.05, "mobilenet_v3_small": 1.05}
FAMILY_ROUTES = {"armv8": "armv8", "dotprod": "dotprod", "i8mm": "dotprod"}  # The last two are lowered alike.
NPUS = ("ethos-u55", "ethos-u65", "ethos-u85")
PEER_ON_MOBILEFIT_FLOAT = "ai-edge-quantizer on mobilefit's float32"
TFLITE_PEERS = ("ai-edge-quantizer", PEER_ON_MOBILEFIT_FLOAT)
ROUTE_NAMES = (REFERENCE, *ARM_ROUTES, "nncf", "onnxruntime", "ai-edge-quantizer")
_CALIBRATION_IMAGE_COUNT = 128


def quantize_with_peer(float_file: Path, train_directory: Path, peer_python: Path, directory: Path) -> Conversion:
    """Run ai-edge-quantizer on `float_file`, without litert-torch, to separate the quantizer from the converter."""
    directory.mkdir(exist_ok=True)
    preprocess, samples = (
        open_predictor(float_file).preprocess,
        shuffle_balanced(open_evaluation_samples(train_directory), seed=0),
    )
    pixels = load_batch([sample.path for sample in samples[:_CALIBRATION_IMAGE_COUNT]], preprocess)
    np.save(inputs_path := directory / "inputs.npy", preprocess.normalize(pixels).transpose(0, 2, 3, 1))
    script, file = Path(__file__).with_name("peer_quantize.py"), directory / "model.tflite"
    measurement = measure_once([peer_python, script, float_file, inputs_path, file], directory)
    return Conversion(file, measurement.seconds, measurement.peak_gb)


def compare_on_cpus(model: str, conversions: Mapping[str, Conversion], val_directory: Path) -> list[Check]:
    results = evaluate_conversions(model, conversions, val_directory, None)
    contents = [conversion.file.read_bytes() for conversion in conversions.values()]
    counts = {family: dict(zip(conversions, row, strict=True)) for family, row in count_files(contents).items()}
    print_table(
        [model, *(f"{family}, M instructions" for family in counts), "Top-1", "Agreement", "Export, s"],
        (
            [
                name,
                *(f"{family_counts[name] / 1e6:.2f}" for family_counts in counts.values()),
                f"{result.accuracy.top1:.1f}",
                f"{result.accuracy.agreement:.1f}",
                f"{result.conversion.seconds:.0f}",
            ]
            for name, result in results.items()
        ),
    )
    checks = []
    for family, route in FAMILY_ROUTES.items():
        speedup = min(counts[family][peer] for peer in TFLITE_PEERS) / counts[family][route]
        checks.append(
            Check(model, f"{family}: speedup over the faster peer file", speedup, "at least", MIN_SPEEDUPS[model])
        )
    for name in ("armv8", "dotprod", "ethos"):
        agreement = results[name].accuracy.agreement
        checks.append(Check(model, f"{name}: agreement, %", agreement, "at least", THRESHOLDS[model].agreement))
    return checks


def compare_on_npus(model: str, conversions: Mapping[str, Conversion]) -> list[Check]:
    """Compare Vela's cycles. They omit ops that fall back to the CPU, which favors the peers."""
    names, rows, checks = ("ethos", *TFLITE_PEERS), [], []
    for npu in NPUS:
        candidate, *peers = compiled = [
            compile_model(conversions[name].file.read_bytes(), find_target(npu)) for name in names
        ]
        rows.append([npu, *(f"{file.cycles / 1e6:.2f} ({len(file.cpu_ops)})" for file in compiled)])
        fraction = candidate.cycles / min(peer.cycles for peer in peers)
        checks.append(Check(model, f"{npu}: cycles, as a fraction of the faster peer file's", fraction, "at most", 1))
    print_table([f"{model}: M cycles (ops on the CPU)", *names], rows)
    return checks


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="train/ and val/, each of WordNet-id directories")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--peers", type=Path, required=True, help="the interpreter with requirements-peers.txt")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    options = parser.parse_args()
    checks, train_directory = [], options.data / "train"
    for model in options.models:
        conversions = {
            name: convert_model(model, name, options.work, train_directory, options.peers, redo=False) or sys.exit(2)
            for name in ROUTE_NAMES
        }
        conversions[PEER_ON_MOBILEFIT_FLOAT] = quantize_with_peer(
            conversions[REFERENCE].file, train_directory, options.peers, options.work / model / "peer-on-float32"
        )
        checks += [*compare_on_cpus(model, conversions, options.data / "val"), *compare_on_npus(model, conversions)]
    sys.exit(not print_checks(checks))


if __name__ == "__main__":
    main()
