"""Measure how the time and memory of `fit` scale with a tenfold increase in training images.

    python benchmarks/fit_scaling.py --data FLOWERS --work DIRECTORY [--image-count 200]

Runs `fit mobilenet_v3_small --speedup 2` with default options. Exits with 1 if a check fails.
"""

import sys
from pathlib import Path

from processes import build_host_command, get_profiled_home, measure_fit_once, sample_images
from scoring import Check, create_argument_parser, print_checks, print_table

MODEL = "mobilenet_v3_small"
MAX_MEMORY_GROWTH = 1.2


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="class directories under train/ and val/")
    parser.add_argument("--work", type=Path, required=True, help="where the files and the reports are written")
    parser.add_argument("--image-count", type=int, default=200, help="training images in the smaller run")
    options = parser.parse_args()
    home, measurements, rows = get_profiled_home(options.work, MODEL), [], []
    for count in (options.image_count, 10 * options.image_count):
        data_directory = sample_images(options.data, count, options.work)
        output_directory = options.work / f"scaling-{count}"
        command = build_host_command("fit", MODEL, data_directory, output_directory, "--speedup=2", "--max-drop=100")
        measurement, target = measure_fit_once(command, output_directory, MOBILEFIT_HOME=home)
        measurements.append(measurement)
        status = "written" if target["file"] else "**rejected**"
        rows.append([count, f"{measurement.seconds:.0f}", f"{measurement.peak_gb:.2f}", status])
    print_table(["Training images", "Seconds", "Peak, GB", "File"], rows)
    small, large = measurements
    checks = [
        Check(MODEL, "growth in time", large.seconds / small.seconds, "at most", 10),
        Check(MODEL, "growth in memory", large.peak_gb / small.peak_gb, "at most", MAX_MEMORY_GROWTH),
    ]
    sys.exit(not print_checks(checks))


if __name__ == "__main__":
    main()
