"""Check on the host that each of twenty `fit --budget` runs meets its budget, or fails with a message that says so.

    python benchmarks/budgets.py --data FLOWERS --work DIRECTORY

The runs cycle through the models, with budgets at speedups of 1.2 to 6. They use --fast and 200 images, which affect
the weights but not how the budget is enforced. Every file is timed again afterwards. Results in DIRECTORY are reused.
Keep the machine otherwise idle. Exits with 1 if a check fails.
"""

import json
import sys
from pathlib import Path

import numpy as np
from processes import (
    MODELS,
    CommandError,
    build_host_command,
    export_unpruned,
    get_profiled_home,
    measure_once,
    sample_images,
)
from scoring import Check, create_argument_parser, print_checks, print_table, time_interleaved

RUN_COUNT, ROUND_COUNT = 20, 20


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="class directories under train/ and val/")
    parser.add_argument("--work", type=Path, required=True, help="where the files and the reports are written")
    options = parser.parse_args()
    work_directory, data_directory = options.work, sample_images(options.data, 200, options.work)
    home = get_profiled_home(work_directory, *MODELS)
    unpruned_files = [export_unpruned(model, data_directory, work_directory) for model in MODELS]
    unpruned_timings = time_interleaved(unpruned_files, "tflite", ROUND_COUNT)
    completed_runs, rejected_count = [], 0
    for seed, speedup in enumerate(np.exp(np.random.default_rng(0).uniform(np.log(1.2), np.log(6), RUN_COUNT))):
        model, output_directory = MODELS[seed % len(MODELS)], work_directory / f"budget-{seed}"
        budget_ms = unpruned_timings[seed % len(MODELS)].latency_ms / speedup
        fit_options = f"--budget={budget_ms:.3f}", "--max-drop=100", "--fast", f"--seed={seed}"
        command = build_host_command("fit", model, data_directory, output_directory, *fit_options)
        try:
            measurement = measure_once(command, output_directory, MOBILEFIT_HOME=home)
            completed_runs.append((model, output_directory, measurement.seconds))
        except CommandError as error:
            print(f"Run {seed} failed:\n{error}", file=sys.stderr)
            rejected_count += "budget" in str(error)
    files = [(directory / "host/model.tflite").read_bytes() for _, directory, _ in completed_runs]
    timings = time_interleaved(files, "tflite", ROUND_COUNT)
    rows, met_count = [], 0
    for (model, output_directory, seconds), timing in zip(completed_runs, timings, strict=True):
        (target,) = json.loads((output_directory / "report.json").read_bytes())["targets"]
        times = target["budget_ms"], target["models"][-1]["latency"]["ms"], timing.latency_ms
        rows.append([model, *(f"{ms:.3f}" for ms in times), f"{seconds:.0f}"])
        met_count += timing.latency_ms <= target["budget_ms"]
    print_table(["Model", "Budget, ms", "Measured by fit", "Measured again", "Seconds"], rows)
    checks = [
        Check("all", "runs that met the budget or reported a miss", met_count + rejected_count, "at least", RUN_COUNT),
        Check("all", "runs that met the budget", met_count, "at least", RUN_COUNT - 1),
    ]
    sys.exit(not print_checks(checks))


if __name__ == "__main__":
    main()
