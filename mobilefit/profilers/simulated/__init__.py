"""Latency of an ARM device that is not attached: predicted instruction counts, times the device's scale."""

import json
from pathlib import Path

from mobilefit.export.lowering import Backend
from mobilefit.profilers.simulated.kernels import extract_arm_kernels
from mobilefit.profilers.simulated.scales import ScalePrecision, find_scale
from mobilefit.profilers.tables.cost_model import FittedCostModel, KernelCosts, scale_rates
from mobilefit.profilers.targets import Format, Precision, Target

_FAMILY_NAMES = {"armv8": "ARMv8.0", "dotprod": "dot-product", "i8mm": "i8mm"}
_ONNX_MARGIN = 1.3  # Assumed: all published latencies are from TFLite or XNNPACK.


def get_model_path(format: Format, precision: ScalePrecision, backend: Backend) -> Path:
    """The instruction rates for `format`, `precision` and `backend`, which benchmarks/arm_cost_models.py writes."""
    return Path(__file__).with_name("models") / f"{format}-{precision}-{backend}.json"


def load_simulated_costs(target: Target, format: Format, precision: Precision) -> FittedCostModel | None:
    """The simulation of `target` for `format` and `precision`. None without a `core`, for a GPU, or for float ONNX."""
    # A CPU converts float16 weights to float32 when it loads them.
    kernel_precision: ScalePrecision = "int8" if precision == "int8" else "float32"
    path = get_model_path(format, kernel_precision, target.backend)
    if not path.exists() or not (scale := find_scale(target, kernel_precision)):
        return None
    model = json.loads(path.read_bytes())
    rates = scale_rates(model["rates"], scale.ms_per_instruction)
    notes = [
        f"Simulated from the instruction counts of {model['runtime']} with {_FAMILY_NAMES[target.backend]} kernels. "
        f"Leave-one-family-out error against the counts: {model['left_out_error']}.",
        *scale.notes,
    ]
    low, high = scale.interval
    if format == "onnx":
        low, high = low / _ONNX_MARGIN, high * _ONNX_MARGIN
        notes.append("ONNX Runtime is assumed to execute as many instructions per cycle as TFLite.")
    notes.append("Counts omit cache misses, memory traffic and throttling. `mobilefit profile` measures a real device.")
    return FittedCostModel("simulated", KernelCosts(rates), (low, high), tuple(notes), extract_arm_kernels)
