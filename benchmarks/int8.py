"""Compare int8 and float16 files with the peers': accuracy, latency, delegation, export time and memory.

    python benchmarks/int8.py --data IMAGENET --work DIRECTORY --peers PYTHON --old PYTHON [--memory]

Files are calibrated on IMAGENET/train, and evaluated on IMAGENET/val in their runtimes. Conversions are cached in
DIRECTORY. Evaluation and timing always run again, on all files together, and need an idle machine.
Exits with 1 if a route or a check fails.
"""

import argparse
import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from int8_routes import REFERENCE, ROUTES, Conversion, convert_model
from old_runtime import run_in_old_runtime
from partitions import Partitioning, get_partitioning
from processes import MODELS
from scoring import Check, check_speed, create_argument_parser, print_checks, print_table, time_interleaved

from mobilefit.data.datasets import open_evaluation_samples
from mobilefit.data.images import load_batch
from mobilefit.export.accuracy import Accuracy, compare_accuracy
from mobilefit.export.bundle import open_predictor
from mobilefit.export.lowering import Format
from mobilefit.export.runtimes import describe_runtime, open_runtime, run_model
from mobilefit.profilers.timing import Timing
from mobilefit.tasks.classification.metrics import encode_class_labels
from mobilefit.tasks.splits import UNKNOWN_CLASS


@dataclass(frozen=True)
class Thresholds:
    agreement: float
    drop: float
    speedup: float
    drop_without_data: float


THRESHOLDS = {
    "mobilenet_v2": Thresholds(98, 0.5, 1.0, 1.5),
    "mobilenet_v3_large": Thresholds(96, 0.7, 1.7, 2),
    "mobilenet_v3_small": Thresholds(93, 1.5, 2.0, 4),
}
FULL_DATA_ROUTES = [name for name, route in ROUTES.items() if not route.image_count]
DEFAULT_ROUTES = ("tflite", "onnx")


@dataclass(frozen=True)
class Result:
    conversion: Conversion
    accuracy: Accuracy
    partitioning: Partitioning | None
    old_runtime: Check | None

    @property
    def size_mb(self) -> float:
        return self.conversion.file.stat().st_size / 1e6


def evaluate_conversions(
    model: str, conversions: Mapping[str, Conversion], val_directory: Path, old_python: Path | None
) -> dict[str, Result]:
    """Evaluate `conversions` on identical inputs against the float32 file, which zoo.py checks against timm."""
    predictor, samples = open_predictor(conversions[REFERENCE].file), open_evaluation_samples(val_directory)
    ground_truth, preprocess = encode_class_labels(samples, predictor.labels), predictor.preprocess
    if UNKNOWN_CLASS in ground_truth:
        sys.exit(f"The directories in {val_directory} must be ImageNet classes.")
    pixels = load_batch([sample.path for sample in samples], preprocess)
    logits = {
        name: run_model(conversion.file.read_bytes(), [pixels], preprocess) for name, conversion in conversions.items()
    }
    results = {}
    for name, conversion in conversions.items():
        content, old_runtime_check = conversion.file.read_bytes(), None
        runtime = open_runtime(content)
        if old_python and name in DEFAULT_ROUTES:
            inputs = [runtime.encode_inputs(preprocess.normalize(image[None]))[0] for image in pixels]
            old_logits, version = run_in_old_runtime(old_python, conversion.file, inputs)
            old_accuracy = compare_accuracy(logits[name], old_logits, ground_truth, math.inf, version)
            max_error = abs(old_logits - logits[name]).max()
            note = f"top-1 {old_accuracy.top1:.1f}; max logit error {max_error:.2g}"
            old_runtime_check = Check(
                model, f"{name}: agreement in {version}, %", old_accuracy.agreement, "at least", 100, note
            )
        accuracy = compare_accuracy(logits[REFERENCE], logits[name], ground_truth, math.inf, describe_runtime(runtime))
        partitioning = get_partitioning(content) if conversion.file.suffix == ".tflite" else None
        results[name] = Result(conversion, accuracy, partitioning, old_runtime_check)
    return results


def check_accuracy(model: str, results: Mapping[str, Result]) -> Iterator[Check]:
    thresholds = THRESHOLDS[model]
    drops = {"tflite": thresholds.drop, "onnx": thresholds.drop, "no-data": thresholds.drop_without_data}
    agreements = {"tflite": thresholds.agreement, "onnx": thresholds.agreement, "float16": 99.5}
    for name, result in results.items():
        accuracy, partitioning = result.accuracy, result.partitioning
        if name in agreements:
            yield Check(model, f"{name}: agreement, %", accuracy.agreement, "at least", agreements[name])
        if name in drops:
            note = f"± {accuracy.drop_standard_error:.2f}"
            yield Check(model, f"{name}: top-1 drop", accuracy.drop, "at most", drops[name], note)
        if partitioning and name in ("tflite", "fast", "no-data"):
            yield Check(model, f"{name}: XNNPACK partitions", partitioning.partitions, "at most", 1)
            fallback_op_count = partitioning.undelegated_ops + partitioning.float_ops
            yield Check(model, f"{name}: undelegated and float ops", fallback_op_count, "at most", 0)
        if name == "float16":
            fraction = result.size_mb / results[REFERENCE].size_mb
            yield Check(model, "float16: size relative to float32", fraction, "at most", 0.51, "half, plus the graph")
        if result.old_runtime:
            yield result.old_runtime


def check_speedups(model: str, timings: Mapping[str, Timing]) -> Iterator[Check]:
    comparisons = [
        ("tflite", "ai-edge-quantizer", THRESHOLDS[model].speedup),
        ("onnx", "nncf", 2),
        ("onnx", "onnxruntime", 1),
    ]
    for route, peer_route, min_speedup in comparisons:
        if route in timings and peer_route in timings:
            yield check_speed(
                model, f"{route}: speedup over {peer_route}", timings[route], timings[peer_route], min_speedup
            )


def check_export_costs(model: str, conversions: Mapping[str, Conversion]) -> Iterator[Check]:
    for name, conversion in conversions.items():
        if name in DEFAULT_ROUTES:
            yield Check(model, f"{name}: export, s", conversion.seconds, "at most", 300)
        if name == "fast" and "ai-edge-quantizer" in conversions:
            fraction = conversion.seconds / conversions["ai-edge-quantizer"].seconds
            yield Check(model, "fast: time, as a fraction of ai-edge-quantizer's", fraction, "at most", 0.5)
        if name == "no-data" and "tflite" in conversions:
            extra_seconds = conversion.seconds - conversions["tflite"].seconds
            yield Check(model, "no-data: time beyond the default's, s", extra_seconds, "at most", 300)
        if small_dataset_conversion := conversions.get(f"{name}-100"):
            growth = conversion.peak_gb / small_dataset_conversion.peak_gb
            metric = f"{name}: memory with all images, relative to 100 images"
            yield Check(model, metric, growth, "at most", 1.05, "no growth, with 5% for the allocator")
    peak_gb = max(conversion.peak_gb for name, conversion in conversions.items() if not ROUTES[name].peer)
    yield Check(model, "max peak memory of mobilefit's routes, GB", peak_gb, "at most", 2)


def format_row(name: str, result: Result, timing: Timing) -> dict[str, object]:
    accuracy, partitioning = result.accuracy, result.partitioning
    return {
        "Route": f"{name} (peer)" if ROUTES[name].peer else name,
        "Top-1": f"{accuracy.top1:.1f}",
        "Drop": "" if name == REFERENCE else f"{accuracy.drop:.2f} ± {accuracy.drop_standard_error:.2f}",
        "Agreement": f"{accuracy.agreement:.1f}",
        "Latency, ms": f"{timing.latency_ms:.2f}",
        "Median round, ms": f"{timing.median_ms:.2f}",
        "Partitions": partitioning.partitions if partitioning else "",
        "Undelegated / float ops": f"{partitioning.undelegated_ops} / {partitioning.float_ops}" if partitioning else "",
        "MB": f"{result.size_mb:.2f}",
        "Export, s": f"{result.conversion.seconds:.1f}",
        "Peak, GB": f"{result.conversion.peak_gb:.2f}",
    }


def compare_routes(
    conversions_by_model: Mapping[str, Mapping[str, Conversion]], options: argparse.Namespace
) -> list[Check]:
    timings: dict[str, dict[str, Timing]] = {model: {} for model in conversions_by_model}
    all_keys = [(model, name) for model, conversions in conversions_by_model.items() for name in conversions]
    for format in get_args(Format):
        if keys := [(model, name) for model, name in all_keys if ROUTES[name].format == format]:
            files = [conversions_by_model[model][name].file.read_bytes() for model, name in keys]
            for (model, name), timing in zip(keys, time_interleaved(files, format, options.rounds), strict=True):
                timings[model][name] = timing
    checks: list[Check] = []
    for model, conversions in conversions_by_model.items():
        results = evaluate_conversions(model, conversions, options.data / "val", options.old)
        rows = [format_row(name, result, timings[model][name]) for name, result in results.items()]
        print(f"\n{model}, on {results[REFERENCE].accuracy.count} images:")
        print_table(list(rows[0]), (list(row.values()) for row in rows))
        checks += check_accuracy(model, results)
        checks += [*check_speedups(model, timings[model]), *check_export_costs(model, conversions)]
    return checks


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="train/ and val/, each of WordNet-id directories")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--peers", type=Path, help="the interpreter with requirements-peers.txt")
    parser.add_argument("--old", type=Path, help="the interpreter with requirements-old.txt")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=FULL_DATA_ROUTES)
    parser.add_argument("--memory", action="store_true", help="also run tflite and fast with only 100 images")
    parser.add_argument("--redo", choices=["mobilefit", "all"], help="discard cached conversions")
    parser.add_argument("--convert-only", action="store_true")
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    requested = {REFERENCE, *options.routes, *(f"{name}-100" for name in options.routes if options.memory)}
    conversions_by_model: dict[str, dict[str, Conversion]] = {model: {} for model in options.models}
    checks = []
    for model in conversions_by_model:
        for name in (name for name in ROUTES if name in requested):
            redo = options.redo == "all" or (options.redo == "mobilefit" and not ROUTES[name].peer)
            if conversion := convert_model(model, name, options.work, options.data / "train", options.peers, redo=redo):
                conversions_by_model[model][name] = conversion
            else:
                checks.append(Check(model, f"{name}: files written", 0, "at least", 1))
    if not options.convert_only:
        complete = {model: routes for model, routes in conversions_by_model.items() if REFERENCE in routes}
        checks += compare_routes(complete, options)
    sys.exit(not print_checks(checks))


if __name__ == "__main__":
    main()
