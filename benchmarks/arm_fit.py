"""Compare the speedup that `fit --speedup 2` reports for absent ARM devices with the written files' counted speedup.

    python benchmarks/arm_fit.py --data DATA --work DIRECTORY [--time-limit MINUTES]

The reference is `export --fast` of the same network for the same target. CPUs are compared by instruction count under
QEMU, and the NPU by Vela's cycles. Exits with 1 if a check fails.
"""

import json
import sys
from pathlib import Path

from arm_rig.counter import open_counter
from processes import MOBILEFIT, build_export_command, fetch_weights, measure_once
from scoring import Check, create_argument_parser, print_checks, print_table

from mobilefit.profilers.ethos.compiler import compile_model
from mobilefit.profilers.targets import Target, find_target

MODEL, TARGETS = "mobilenet_v3_large", ("pixel8", "rpi5", "ethos-u55")


def count_instructions_or_cycles(files: list[Path], target: Target) -> list[int]:
    if target.npu:
        return [compile_model(file.read_bytes(), target).cycles for file in files]
    with open_counter(target.backend) as count_instructions:
        return [count_instructions(file.read_bytes()) for file in files]


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="class directories under train/ and val/")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--time-limit", help="minutes, passed to `fit`")
    options = parser.parse_args()
    fetch_weights(MODEL)
    output_directory, targets = options.work / "fit", [f"--target={name}" for name in TARGETS]
    command = [MOBILEFIT, "fit", MODEL, *targets, "--data", options.data, "--speedup=2", "--out", output_directory]
    command += [f"--time-limit={options.time_limit}"] if options.time_limit else []
    measurement = measure_once(command, output_directory)
    print(f"The run took {measurement.cpu_seconds / 60:.0f} CPU minutes and {measurement.peak_gb:.1f} GB.")
    rows, checks = [], []
    for result in json.loads((output_directory / "report.json").read_bytes())["targets"]:
        name, accuracy = result["target"], result["accuracy"]
        directory = options.work / f"unpruned-{name}"
        export_options = ("--data", options.data, "--fast", "--max-drop=100")
        command, unpruned_file = build_export_command(MODEL, "tflite", "int8", directory, *export_options, target=name)
        measure_once(command, directory)
        unpruned_count, count = count_instructions_or_cycles(
            [unpruned_file, output_directory / result["file"]], find_target(name)
        )
        speedup, reported = unpruned_count / count, result["speedup"]
        row = [name, result["models"][-1]["resolution"], f"{reported:.2f}", f"{speedup:.2f}"]
        rows.append([*row, f"{accuracy['top1']:.1f}", f"{accuracy['float_top1']:.1f}"])
        checks.append(Check(name, "error of the reported speedup, %", 100 * abs(speedup / reported - 1), "at most", 5))
    print_table(["Target", "Resolution", "Reported speedup", "Counted", "Top-1", "Float parent"], rows)
    sys.exit(not print_checks(checks))


if __name__ == "__main__":
    main()
