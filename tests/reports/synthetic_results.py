"""Synthetic results with known, distinct values."""

import base64
import io
import random
from dataclasses import replace

from PIL import Image

from mobilefit.export.accuracy import Accuracy
from mobilefit.export.quantization_summary import LayerError, QuantizationSummary
from mobilefit.profilers.latency import Latency
from mobilefit.pruning.history import ArchitectureChange, CandidateRecord, PruningStep, SearchSummary, WidthChange
from mobilefit.reports.schema import BlockCost, DataSummary, FitResult, ModelMetrics, TargetResult
from mobilefit.tasks.error_analysis import ClassAccuracy, Disagreement, ErrorAnalysis


def create_target(name="board", latencies_ms=(20.0, 9.0, 5.5), source="measured", top1=87.92, **overrides):
    """`latencies_ms` are for the original, unpruned and fitted models. `name` fills every text field."""
    original, unpruned, fitted = (ms and Latency(ms, source, (ms, ms * 1.04)) for ms in latencies_ms)
    kept_block, removed_block = f"{name}.kept", f"{name}.old"
    unpruned_blocks = (
        BlockCost(name, kept_block, (32, 56, 56), 40_000_000, 900, 2.0),
        BlockCost(name, removed_block, (32, 7, 7), 9, 9, 0.5),
    )
    fitted_blocks = (
        BlockCost(name, kept_block, (24, 56, 56), 30_000_000, 700, 1.25),
        BlockCost(name, f"{name}.new", (16, 56, 56), 3_300_000, 700, 0.37),
    )
    width_change, interval = WidthChange(name, 96, 48), (top1 - 2.78, top1 + 2.32)
    original_metrics = ModelMetrics(
        "original", "float32", 300_000_000, 2_230_000, 8_870_000, original, 89.03, (86.3, 91.2), ()
    )
    predicted = fitted and Latency(fitted.ms * 1.02, "table", (fitted.ms * 0.95, fitted.ms * 1.1))
    fitted_metrics = ModelMetrics(
        "fitted", "int8", 171_000_000, 1_510_000, 940_000, fitted, top1, interval, fitted_blocks
    )
    result = TargetResult(
        target=name,
        format="tflite",
        precision="int8",
        file=f"{name}/model.tflite",
        failure=None,
        budget_ms=6.0,
        budget_verdict="met",
        speedup=1.636,
        cost_source="table",
        accuracy=Accuracy(629, top1, interval, 89.03, 94.3, 1.11, 0.9, 5.0, "pass", name),
        models=(
            original_metrics,
            ModelMetrics("unpruned", "int8", 300_000_000, 2_230_000, 2_710_000, unpruned, None, None, unpruned_blocks),
            replace(fitted_metrics, resolution=192, peak_activation_bytes=602_112, predicted=predicted),
        ),
        widths=(width_change, WidthChange("head", 1280, 1280)),
        steps=(
            PruningStep(WidthChange(name, 96, 72), 7.3, 240_000_000),
            PruningStep(width_change, 5.6, 171_000_000, 0.042),
        ),
        quantization=QuantizationSummary(name, (name,), (LayerError(name, 41.26),)),
        notes=(name,),
        search=_create_search_summary(name),
        by_class=ErrorAnalysis(
            (ClassAccuracy(name, 121, 92.56, 84.31, (76.8, 89.7)),),
            disagreements=36,
            lost=19,
            gained=13,
            examples=(Disagreement(name, name, name, 0.83, "other", 0.57, create_thumbnail()),),
        ),
    )
    return replace(result, **overrides)


def _create_search_summary(name):
    candidates = (
        CandidateRecord("search", name, 160, 120_000_000, 1_900_000, 4.13, 93.27, (90.4, 95.3), True, False),
        CandidateRecord("netadapt", name, 192, 171_000_000, 1_510_000, 5.61, 97.73, (95.8, 98.9), True, True),
    )
    changes = (ArchitectureChange("resolution", "", "224", "192"), ArchitectureChange("block", name, "kept", "removed"))
    return SearchSummary(changes, candidates, "top1", 400, 98.47, 2.6, cut_short=False)


def create_thumbnail(seed=0):
    """Random pixels, so the JPEG is at least as large as a real thumbnail."""
    jpeg = io.BytesIO()
    Image.frombytes("RGB", (128, 128), random.Random(seed).randbytes(128 * 128 * 3)).save(jpeg, "JPEG", quality=70)
    return base64.b64encode(jpeg.getvalue()).decode()


def create_result(*targets, name="net"):
    data = DataSummary(name, 5, 2114, 629, 0, name, new_head=True)
    return FitResult(name, 224, data, targets, f"mobilefit fit {name}", 7, {name: name}, 312.4)
