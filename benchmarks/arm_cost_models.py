"""Evaluates the shipped ARM cost models on unseen networks, against their instruction counts under QEMU.

    python benchmarks/arm_cost_models.py --work DIRECTORY [--refit] [MODEL ...]

A MODEL is a name such as tflite-int8-dotprod. --refit first fits the models on their training samples, and rewrites
them in the package; run arm_scales.py --refit after it. Counts are cached in DIRECTORY.
"""

import json
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
from arm_fitting import CountFit
from arm_rig.cache import count_graphs
from arm_rig.counter import QEMU_CPUS
from arm_samples import Sample, draw_test_samples, draw_training_samples
from scoring import Check, create_argument_parser, print_checks, print_table

from mobilefit.export.lowering import Lowering, create_lowering
from mobilefit.profilers.simulated import get_model_path
from mobilefit.profilers.simulated.kernels import extract_arm_kernels
from mobilefit.profilers.tables.cost_model import HeldOutError, KernelCosts
from mobilefit.storage import write_atomically

LOWERINGS = {
    f"{format}-{precision}-{family}": create_lowering(format, precision, family)
    for format, precision in (("tflite", "int8"), ("tflite", "float32"), ("onnx", "int8"))
    for family in QEMU_CPUS
}


def get_rates_path(lowering: Lowering) -> Path:
    return get_model_path(lowering.format, lowering.precision, lowering.backend)


def load_costs(lowering: Lowering) -> KernelCosts:
    return KernelCosts(json.loads(get_rates_path(lowering).read_bytes())["rates"])


def predict_count(costs: KernelCosts, sample: Sample) -> float:
    return float(costs.predict_kernel_ms(extract_arm_kernels(sample.lowered)).sum())


def refit_model(lowering: Lowering, work_directory: Path) -> None:
    """Rewrite the shipped model of `lowering`. Instruction counts are cached in `work_directory`."""
    samples = list(draw_training_samples(lowering))
    counts = count_graphs((sample.lowered for sample in samples), lowering, work_directory)
    fit, predicted_and_actual = CountFit(samples, counts), []
    for family in fit.network_families:
        costs = KernelCosts(fit.solve_rates(held_out_family=family))
        predicted_and_actual += [
            (predict_count(costs, sample), count)
            for sample, count in zip(samples, counts, strict=True)
            if sample.network_family == family
        ]
    package = "ai-edge-litert" if lowering.format == "tflite" else "onnxruntime"
    model = {
        "runtime": f"{package} {version(package)}",
        "left_out_error": str(HeldOutError.from_predictions(*np.transpose(predicted_and_actual))),
        "rates": fit.solve_rates(),
    }
    write_atomically(get_rates_path(lowering), json.dumps(model, indent=1) + "\n")


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("models", nargs="*", choices=LOWERINGS, metavar="MODEL")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--refit", action="store_true")
    parser.add_argument("--count", type=int, default=200, help="unseen networks")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rows, checks = [], []
    for name in options.models or LOWERINGS:
        lowering = LOWERINGS[name]
        if options.refit:
            refit_model(lowering, options.work)
        samples, costs = list(draw_test_samples(options.seed, options.count, lowering)), load_costs(lowering)
        counts = count_graphs((sample.lowered for sample in samples), lowering, options.work)
        errors = 100 * np.abs(np.divide([predict_count(costs, sample) for sample in samples], counts) - 1)
        held_out_error = json.loads(get_rates_path(lowering).read_bytes())["left_out_error"]
        rows.append([name, f"{errors.mean():.1f}", f"{errors.max():.1f}", held_out_error.partition(",")[0]])
        checks.append(Check(name, f"% of {len(samples)} within 3%", 100 * np.mean(errors <= 3), "at least", 95))
    print_table(["Model", "Mean error, %", "Worst, %", "Leave-one-family-out error"], rows)
    sys.exit(not print_checks(checks))


if __name__ == "__main__":
    main()
