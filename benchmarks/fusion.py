"""Compare `fuse` with its baselines on AV-MNIST: three seeds, both runtimes, and a budget of half the latency.

    python benchmarks/fusion.py --sources AVMNIST --work DIRECTORY

avmnist.py builds the dataset, and accuracy is on its test split. Results in DIRECTORY are reused.
Keep the machine otherwise idle. Exits with 1 if a check fails.
"""

import json
import sys
from pathlib import Path

from avmnist import build_dataset
from processes import MOBILEFIT, build_host_command, measure_once
from scoring import (
    Check,
    check_arm_speed,
    check_speed,
    create_argument_parser,
    print_checks,
    print_table,
    time_interleaved,
)

SEEDS = (0, 1, 2)
ROUND_COUNT = 30


def run_fuse(config: Path, output_directory: Path, *options: str) -> tuple[dict, float]:
    """Run `fuse` on `config`. Return the host target's report and the duration in minutes."""
    measurement = measure_once([MOBILEFIT, "fuse", config, "--out", output_directory, *options], output_directory)
    return json.loads((output_directory / "report.json").read_bytes())["targets"][0], measurement.seconds / 60


def evaluate_onnx_export(config: Path, run_directory: Path) -> float:
    output_directory, table = run_directory.with_name(f"{run_directory.name}-onnx"), config.with_name("pairs.csv")
    checkpoint = run_directory / "host/checkpoint.safetensors"
    measure_once(build_host_command("export", checkpoint, table, output_directory, "--format=onnx"), output_directory)
    return json.loads((output_directory / "host/model.json").read_bytes())["files"]["model.onnx"]["accuracy"]["top1"]


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--sources", type=Path, required=True, help="see avmnist.py")
    parser.add_argument("--work", type=Path, required=True, help="where the data, files and reports are written")
    options = parser.parse_args()
    work_directory, rows, checks = options.work, [], []
    config = build_dataset(options.sources, work_directory / "avmnist")
    for seed in SEEDS:
        (target, minutes), name = run_fuse(config, work_directory / f"seed{seed}", f"--seed={seed}"), f"seed {seed}"
        baselines = {baseline["name"]: baseline["top1"] for baseline in target["fusion"]["baselines"]}
        float_top1 = target["accuracy"]["float_top1"]
        tflite_top1 = target["accuracy"]["top1"]
        onnx_top1 = evaluate_onnx_export(config, work_directory / f"seed{seed}")
        scores = (*baselines.values(), float_top1, tflite_top1, onnx_top1)
        rows.append([seed, *(f"{top1:.2f}" for top1 in scores), f"{minutes:.1f}"])
        for baseline, top1 in baselines.items():
            min_gain = 5 if baseline.endswith("alone") else 0.01
            checks.append(Check(name, f"points over {baseline}", float_top1 - top1, "at least", min_gain))
        note = f"{len(target['fusion']['candidates'])} architectures trained"
        checks += [
            Check(name, "minutes", minutes, "at most", 10, note),
            Check(name, "int8 accuracy drop in LiteRT", float_top1 - tflite_top1, "at most", 1),
            Check(name, "int8 accuracy drop in ONNX Runtime", float_top1 - onnx_top1, "at most", 1),
        ]
    print_table(["Seed", *baselines, "Searched", "int8 TFLite", "int8 ONNX", "Minutes"], rows)

    budget_ms = run_fuse(config, work_directory / "seed0")[0]["models"][-1]["latency"]["ms"] / 2
    target, minutes = run_fuse(config, work_directory / "half", f"--budget={budget_ms}")
    files = [(work_directory / name / "host/model.tflite").read_bytes() for name in ("half", "seed0")]
    constrained, unconstrained = time_interleaved(files, "tflite", ROUND_COUNT)
    print(f"Measured: {unconstrained.latency_ms:.4f} ms with no budget.")
    print(f"With a budget of {budget_ms:.4f} ms: {constrained.latency_ms:.4f} ms.")
    print(f"The constrained file has top-1 {target['accuracy']['top1']:.2f}.")
    print(f"It took {minutes:.1f} minutes, including its latency table.")
    checks.append(Check("half", "measured ms", constrained.latency_ms, "at most", budget_ms))
    checks.append(check_speed("half", "speedup over the unconstrained file", constrained, unconstrained, 2))
    checks.append(check_arm_speed("half", "speedup over the unconstrained file", *files, 2))
    sys.exit(not print_checks(checks))


if __name__ == "__main__":
    main()
