"""Plot accuracy against latency on all 1,000 ImageNet classes, with one training image per class.

    python benchmarks/imagenet_curve.py --data IMAGENET --work DIRECTORY [--speedup 1.6 ...]

Compares `fit mobilenet_v2 --target host --speedup X` with the unpruned network exported at lower resolutions.
Results in DIRECTORY are reused. Keep the machine otherwise idle. Exits with 1 if a check fails.
"""

import json
import sys
from pathlib import Path

from fronts import measure_points, plot_points
from processes import build_host_command, export_unpruned, get_profiled_home, measure_once
from scoring import Check, create_argument_parser, print_checks

MODEL = "mobilenet_v2"
MAIN_SPEEDUP = 1.6
RESOLUTIONS = (224, 192, 176, 160, 144, 128)


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="WordNet-id directories under train/ and val/")
    parser.add_argument("--work", type=Path, required=True, help="where the files and imagenet.svg are written")
    parser.add_argument("--speedup", type=float, action="append", help="extra two-epoch runs; default: 1.3 and 2.2")
    options = parser.parse_args()
    work_directory, home = options.work, get_profiled_home(options.work, MODEL)

    def write_model(name: str, subcommand: str, *extra_options: str) -> Path:
        output_directory = work_directory / f"imagenet-{name}"
        command = build_host_command(subcommand, MODEL, options.data, output_directory, "--max-drop=100")
        measurement = measure_once([*command, *extra_options], output_directory, MOBILEFIT_HOME=home)
        print(f"- `{subcommand} {' '.join(extra_options)}`: {measurement.seconds:.0f} s, {measurement.peak_gb:.1f} GB")
        return output_directory / "host" / "model.tflite"

    speedups = list(dict.fromkeys([MAIN_SPEEDUP, *(options.speedup or (1.3, 2.2))]))
    files = {}
    for speedup in speedups:
        epoch_options = [] if speedup == MAIN_SPEEDUP else ["--epochs=2"]
        label = " ".join([f"{speedup}x", *epoch_options])
        files["mobilefit fit", label] = write_model(f"{speedup}x", "fit", f"--speedup={speedup}", *epoch_options)
    for resolution in RESOLUTIONS:
        file = write_model(str(resolution), "export", "--fast", f"--resolution={resolution}")
        files["Resolution alone", f"{resolution} px"] = file
    points = measure_points(files, options.data, export_unpruned(MODEL, options.data, work_directory / "imagenet"))
    plot_points(points, "MobileNetV2 on 1,000 classes", work_directory / "imagenet.svg")
    (target,) = json.loads((work_directory / f"imagenet-{MAIN_SPEEDUP}x" / "report.json").read_bytes())["targets"]
    accuracy, name = target["accuracy"], f"fit --speedup {MAIN_SPEEDUP}"
    note = f"± {accuracy['drop_standard_error']:.1f}, from {accuracy['float_top1']:.1f}"
    checks = [
        Check(name, "speedup", points[len(speedups)].ms / points[0].ms, "at least", MAIN_SPEEDUP),
        Check(name, "accuracy drop from the float model", accuracy["float_top1"] - points[0].top1, "at most", 3, note),
    ]
    sys.exit(not print_checks(checks))


if __name__ == "__main__":
    main()
