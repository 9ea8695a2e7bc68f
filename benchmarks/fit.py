"""Measure `fit MODEL --target host --max-drop 1` from an empty cache: time, memory, speedup and accuracy.

    python benchmarks/fit.py --data FLOWERS --work DIRECTORY [--run MODEL:SEED ...]

Only seed 0 is timed; the other seeds share one latency table. Each file is timed again, interleaved with an unpruned
int8 export, and evaluated on FLOWERS/val. A run that writes no file fails its check, and its metrics come from its
report. Results in DIRECTORY are reused. Keep the machine otherwise idle. Exits with 1 if a check fails.
"""

import sys
from pathlib import Path

from processes import build_host_command, export_unpruned, fetch_weights, get_profiled_home, measure_fit_once
from scoring import (
    Check,
    check_arm_speed,
    check_speed,
    create_argument_parser,
    print_checks,
    print_table,
    time_interleaved,
)

from mobilefit import api

RUNS = ("mobilenet_v2:0", "mobilenet_v2:1", "mobilenet_v2:2", "mobilenet_v3_large:0")
ROUND_COUNT = 30
MIN_SPEEDUP = 3.4


def run_fit(model: str, seed: str, data_directory: Path, work_directory: Path) -> tuple[list[object], list[Check]]:
    fetch_weights(model)
    name, output_directory = f"{model}, seed {seed}", work_directory / f"{model}-{seed}"
    environment_overrides = {} if seed == "0" else {"MOBILEFIT_HOME": get_profiled_home(work_directory, model)}
    command = build_host_command("fit", model, data_directory, output_directory, "--max-drop=1", f"--seed={seed}")
    measurement, target = measure_fit_once(command, output_directory, **environment_overrides)
    accuracy, model_metrics, metric = target["accuracy"], target["models"][-1], "speedup over the unpruned export"
    if target["file"]:
        file = output_directory / target["file"]
        files = [file.read_bytes(), export_unpruned(model, data_directory, work_directory)]
        arm_checks = [check_arm_speed(name, metric, *files, MIN_SPEEDUP)]
        candidate_timing, reference_timing = time_interleaved(files, "tflite", ROUND_COUNT)
        top1 = api.eval(file, data=data_directory).top1
        speed_check = check_speed(name, metric, candidate_timing, reference_timing, MIN_SPEEDUP)
    else:
        arm_checks = []
        top1 = accuracy["top1"]
        speed_check = Check(name, metric, target["speedup"], "at least", MIN_SPEEDUP, "as `fit` timed it")
    drop, standard_error = accuracy["float_top1"] - top1, f"± {accuracy['drop_standard_error']:.1f}"
    minutes = f"{measurement.seconds / 60:.1f}" if seed == "0" else "not timed"
    row = [name, minutes, f"{measurement.cpu_seconds / 60:.0f} / {measurement.peak_gb:.1f}"]
    row += [model_metrics["resolution"], f"{model_metrics['macs'] / 1e6:.0f}"]
    row += [f"{speed_check.value:.2f}x", f"{top1:.1f}", f"{accuracy['float_top1']:.1f}", f"{drop:.1f} {standard_error}"]
    return [*row, "written" if target["file"] else "**rejected**"], [
        *[Check(name, "files written", 0, "at least", 1, "`fit` rejected its model")] * (not target["file"]),
        *[Check(name, "minutes", measurement.seconds / 60, "at most", 20)] * (seed == "0"),
        Check(name, "peak memory, GB", measurement.peak_gb, "at most", 4),
        speed_check,
        *arm_checks,
        Check(name, "accuracy drop from its float parent", drop, "at most", 1, standard_error),
        Check(name, "top-1", top1, "at least", 90.6),
    ]


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="class directories under train/ and val/")
    parser.add_argument("--work", type=Path, required=True, help="where the files and the reports are written")
    parser.add_argument("--run", action="append", metavar="MODEL:SEED", help=f"default: {' '.join(RUNS)}")
    options = parser.parse_args()
    results = [run_fit(*run.split(":"), options.data, options.work) for run in options.run or RUNS]
    header = ["Run", "Minutes", "CPU minutes / peak GB", "Resolution", "MACs, M"]
    header += ["Speedup", "Top-1", "Float parent", "Drop", "File"]
    print_table(header, (row for row, _ in results))
    sys.exit(not print_checks([check for _, checks in results for check in checks]))


if __name__ == "__main__":
    main()
