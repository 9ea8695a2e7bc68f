"""Check SSDLite's sizes against the papers, and measure its training, int8 export and `fit --speedup 1.5` on BCCD.

    python benchmarks/detection.py --data BCCD --work DIRECTORY

The MobileNetV2 variant is trained on the trainval split. Each mAP is `eval` of the written file on the test split.
Results in DIRECTORY are reused. Keep the machine otherwise idle. Exits with 1 if a check fails.
"""

import sys
from pathlib import Path

from processes import MOBILEFIT, build_host_command, fetch_weights, measure_once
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

# Billions of MACs and millions of parameters, from table 6 of the MobileNetV3 paper.
PUBLISHED = {"v1": (1.3, 5.1), "v2": (0.8, 4.3), "v3_large": (0.62, 4.97)}
ROUND_COUNT = 20


def check_sizes() -> list[Check]:
    checks = []
    for backbone, (macs, params) in PUBLISHED.items():
        inspection = api.inspect(name := f"ssdlite_mobilenet_{backbone}")
        sizes = {"MACs": (inspection.macs / 1e9, macs), "parameters": (inspection.params / 1e6, params)}
        for metric, (actual, published) in sizes.items():
            error_percent, note = 100 * abs(actual / published - 1), f"{actual:.3g} against {published:g}"
            checks.append(Check(name, f"{metric}: difference from the paper, %", error_percent, "at most", 10, note))
    return checks


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="BCCD, in Pascal VOC's layout")
    parser.add_argument("--work", type=Path, required=True, help="where the files and the reports are written")
    options = parser.parse_args()
    work_directory, checkpoint = options.work, options.work / "ssdlite.safetensors"
    fetch_weights("mobilenet_v2")
    train_command = [MOBILEFIT, "train", "ssdlite_mobilenet_v2", "--data", options.data, "--out", checkpoint]
    training = measure_once(train_command, work_directory / "train")
    commands = {
        "float": ["export", "--precision=float32"],
        "int8": ["export"],
        "int8-onnx": ["export", "--format=onnx"],
        "fit": ["fit", "--speedup=1.5"],
    }
    measurements, files, scores = {}, {}, {}
    for name, (subcommand, *extra_options) in commands.items():
        command = build_host_command(subcommand, checkpoint, options.data, work_directory / name, *extra_options)
        measurements[name] = measure_once(command, work_directory / name)
        files[name] = next((work_directory / name / "host").glob("model.[to]*"))
        scores[name] = api.eval(files[name], data=options.data)
    contents = [files[name].read_bytes() for name in ("fit", "int8")]
    fit_timing, unpruned_timing = time_interleaved(contents, "tflite", ROUND_COUNT)
    print_table(
        ["File", "Export or fit, s", "mAP@0.5", "95% interval", "COCO mAP"],
        (
            [
                name,
                f"{measurements[name].seconds:.0f}",
                f"{score.map50:.1f}",
                "{:.1f} to {:.1f}".format(*score.map50_interval),
                f"{score.map:.1f}",
            ]
            for name, score in scores.items()
        ),
    )
    print(f"Measured in int8: {unpruned_timing.latency_ms:.2f} ms unpruned, {fit_timing.latency_ms:.2f} ms pruned.")
    drops = {name: scores["float"].map50 - score.map50 for name, score in scores.items()}
    checks = [
        *check_sizes(),
        Check("train", "minutes", training.seconds / 60, "at most", 30, f"{training.peak_gb:.1f} GB"),
        Check("train", "mAP@0.5", scores["float"].map50, "at least", 80),
        *(Check(name, "mAP@0.5 drop, points", drops[name], "at most", 1.5) for name in ("int8", "int8-onnx")),
        Check("fit", "mAP@0.5 drop, points", drops["fit"], "at most", 3),
        check_speed("fit", "speedup over the unpruned export", fit_timing, unpruned_timing, 1.5),
        check_arm_speed("fit", "speedup over the unpruned export", *contents, 1.5),
    ]
    sys.exit(not print_checks(checks))


if __name__ == "__main__":
    main()
