"""Ablate the search, NetAdapt and the target's latency table, on MobileNetV2 with a new head and no fine-tuning.

    python benchmarks/stages.py --data FLOWERS --work DIRECTORY [--speedup 2 ...]

Each variant produces one network per speedup. All are exported as int8, timed interleaved in LiteRT and ONNX Runtime,
and evaluated on FLOWERS/val. A few hundred images resolve top-1 to about a point, which corresponds to a third of the
latency, so variants are also compared at equal divergence from the original's predictions, which has lower variance.
Keep the machine otherwise idle. Exits with 1 if a check fails.
"""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from processes import get_profiled_home
from scoring import (
    ARM_COLUMN,
    Check,
    create_argument_parser,
    describe_arm_counts,
    print_checks,
    print_table,
    time_interleaved,
)

from mobilefit.api.arguments import load_model
from mobilefit.deploy.compression import TargetCompressor
from mobilefit.deploy.conversion import convert_int8
from mobilefit.deploy.fit_request import FitRequest
from mobilefit.deploy.search_context import build_search_context
from mobilefit.execution.deadline import Deadline
from mobilefit.execution.step_cache import StepCache
from mobilefit.execution.step_runner import StepRunner
from mobilefit.execution.workers import Workers
from mobilefit.export.runtimes import run_model
from mobilefit.networks.graph import Graph
from mobilefit.networks.network import Network
from mobilefit.profilers.target_profiler import TargetProfiler
from mobilefit.profilers.targets import find_target
from mobilefit.quantization.calibration import CalibrationConfig
from mobilefit.search.architecture.context import SearchContext
from mobilefit.search.options import Constraints, SearchOptions
from mobilefit.tasks.classification.metrics import compute_kl_divergence
from mobilefit.tasks.splits import create_image_store

MODEL = "mobilenet_v2"
FORMATS = ("tflite", "onnx")
# The command whose stages run, and the cost model that guides them.
VARIANTS = {
    "TFLite table": ("fit", "tflite"),
    "ONNX table": ("fit", "onnx"),
    "MACs": ("fit", "macs"),
    "Search alone": ("search", "tflite"),
    "NetAdapt alone": ("prune", "tflite"),
}
ROUND_COUNT = 15


class MacCosts:
    source, notes = "table", ()

    def predict_node_ms(self, lowered: Graph) -> dict[str, float]:
        return {node.name: lowered.count_macs(node) / 1e8 for node in lowered.nodes}

    def predict_ms(self, lowered: Graph) -> float:
        return lowered.macs / 1e8


@dataclass(frozen=True)
class VariantResult:
    variant: str
    network: Network
    ms: float
    top1: float
    divergence: float


def compress_variants(
    request: FitRequest,
    context: SearchContext,
    runner: StepRunner,
    profilers: Mapping[str, TargetProfiler],
    speedups: Sequence[float],
) -> Iterator[tuple[str, Network]]:
    for variant, (stages, cost_model) in VARIANTS.items():
        variant_request = replace(request, constraints=Constraints(), options=replace(request.options, stages=stages))
        compressor = TargetCompressor(variant_request, profilers[cost_model], context, runner)
        for speedup in speedups:
            budget_ms = compressor.original_ms / speedup
            result = compressor.compress_to_latency(f"{variant} {speedup}", budget_ms, Deadline())
            yield variant, result.compressed.network


def evaluate_variants(
    networks: Sequence[tuple[str, Network]], request: FitRequest, context: SearchContext, profiler: TargetProfiler
) -> list[VariantResult]:
    files = [
        convert_int8(
            network,
            profiler.lowering,
            CalibrationConfig(request.training_split.get_images(network), "photos", fast=True),
        ).content
        for _, network in networks
    ]
    timings, results = time_interleaved(files, profiler.lowering.format, ROUND_COUNT), []
    for (variant, network), file, timing in zip(networks, files, timings, strict=True):
        logits = run_model(file, create_image_store(request.dataset.val, network).get_batches(32), network.preprocess)
        top1 = 100 * float((logits.argmax(1) == context.val_ground_truth).mean())
        divergence = compute_kl_divergence(context.val_predictions, logits)
        results.append(VariantResult(variant, network, timing.latency_ms, top1, divergence))
    rows = (
        [
            result.variant,
            result.network.preprocess.size,
            result.network.graph.macs // 10**6,
            f"{result.ms:.3f}",
            f"{result.top1:.1f}",
            f"{result.divergence:.3f}",
            counts,
        ]
        for result, counts in zip(results, describe_arm_counts(files), strict=True)
    )
    print_table(["Variant", "Resolution", "MACs, M", "Measured ms", "Top-1", "Divergence", ARM_COLUMN], rows)
    return results


def compute_speedup_at_equal_metric(
    metric: str, results: Sequence[VariantResult], candidate: str, reference: str
) -> float:
    """Fit parallel lines of `metric` against log latency, and return the speedup of `candidate` over `reference`."""
    compared = [result for result in results if result.variant in (candidate, reference)]
    terms = [[1, np.log(result.ms), result.variant == candidate] for result in compared]
    values = [result.top1 if metric == "top-1" else np.log(result.divergence) for result in compared]
    _, slope, offset = np.linalg.lstsq(np.array(terms, float), values)[0]
    return float(np.exp(offset / slope))


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="class directories under train/ and val/")
    parser.add_argument("--work", type=Path, required=True, help="where tables and completed steps are cached")
    parser.add_argument("--speedup", type=float, action="append", help="two or more; default: 2, 3.2 and 5")
    options = parser.parse_args()
    os.environ["MOBILEFIT_HOME"] = get_profiled_home(options.work, MODEL)
    request = FitRequest.from_options(
        [load_model(MODEL)], options.data, Constraints(speedup=1), SearchOptions(epochs=0)
    )
    profilers = {
        format: TargetProfiler.from_target(find_target("host"), format, "int8", [request.networks[0].graph])
        for format in FORMATS
    }
    profilers["macs"] = replace(profilers["tflite"], cost_model=MacCosts())
    runner = StepRunner(StepCache(options.work / "stages"), Workers())
    context = build_search_context(request, runner, Deadline())
    networks = list(compress_variants(request, context, runner, profilers, options.speedup or (2, 3.2, 5)))
    checks = []
    for format, variant in zip(FORMATS, VARIANTS, strict=False):
        references = [
            name
            for name, (stages, _) in VARIANTS.items()
            if name != variant and (stages == "fit" or format == "tflite")
        ]
        compared = [(name, network) for name, network in networks if name in (variant, *references)]
        results = evaluate_variants(compared, request, context, profilers[format])
        for reference in references:
            by_top1 = compute_speedup_at_equal_metric("top-1", results, variant, reference)
            by_divergence = compute_speedup_at_equal_metric("divergence", results, variant, reference)
            note = f"{by_divergence:.2f} at equal divergence"
            checks.append(
                Check(variant, f"speedup in {format} over {reference}, at equal top-1", by_top1, "at least", 1, note)
            )
    sys.exit(not print_checks(checks))


if __name__ == "__main__":
    main()
