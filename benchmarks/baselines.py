"""Compare `fit` with resolution and width scaling and with Torch-Pruning, on MobileNetV2 at equal CPU time.

    python benchmarks/baselines.py --peers PEERS/bin/python --data FLOWERS --work DIRECTORY [--seconds 300]

The baselines spend all of that time on training; their int8 export, by mobilefit's default quantizer, is excluded.
For `fit` it covers everything but the latency table, which is built once per device. Files are timed on the host and
evaluated on FLOWERS/val. Results in DIRECTORY are reused. Exits with 1 if a check fails.
"""

import re
import sys
from pathlib import Path

from fronts import interpolate_latency, measure_points, plot_points
from processes import (
    SCRIPT_DIRECTORY,
    build_host_command,
    export_unpruned,
    fetch_weights,
    get_profiled_home,
    measure_fit_once,
    measure_once,
)
from scoring import Check, create_argument_parser, print_checks

from mobilefit.networks.zoo import ZOO

MODEL = "mobilenet_v2"
# Method, resolution, pruning mode, and the fraction of MACs that remains.
BASELINES = (
    ("Resolution", 128, None, 1),
    ("Resolution", 96, None, 1),
    ("Resolution", 64, None, 1),
    ("Width and resolution", 128, "uniform", 0.5),
    ("Torch-Pruning", 128, "global", 0.5),
)
SPEEDUPS = (5, 10)
# --time-limit is wall-clock time. With one torch thread, the runtimes still use a second core at times.
CPU_SECONDS_PER_SECOND = 1.05


def train_baseline(
    resolution: int,
    pruning: str | None,
    mac_fraction: float,
    seconds: float,
    peer_python: Path,
    data_directory: Path,
    work_directory: Path,
) -> tuple[Path, str]:
    """Train for `seconds` of CPU time at `resolution`, and export. Return the int8 file and the epochs trained."""
    output_directory = work_directory / f"baseline-{resolution}-{pruning}-{mac_fraction}"
    source = output_directory.with_name(f"{output_directory.name}.onnx")
    train_command = [peer_python, SCRIPT_DIRECTORY / "peer_train.py", fetch_weights(MODEL), data_directory, source]
    train_command += [f"--resolution={resolution}", f"--seconds={seconds}"]
    if pruning:
        train_command += [f"--pruning={pruning}", f"--macs={mac_fraction}"]
    # One thread is the most efficient per CPU second. The malloc settings avoid page faults on every new tensor.
    measurement = measure_once(
        train_command, source, OMP_NUM_THREADS="1", MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_="2000000000"
    )
    (epochs,) = re.findall(r"[\d.]+ epochs", measurement.output)
    preprocess = ZOO[MODEL].pretrained[0].preprocess
    model_options = [f"--{name}={','.join(map(str, getattr(preprocess, name)))}" for name in ("mean", "std")]
    model_options += [f"--crop-pct={preprocess.crop_pct}", f"--interpolation={preprocess.interpolation}"]
    model_options += ["--labels", source.with_suffix(".txt")]
    command = build_host_command("export", source, data_directory, output_directory, *model_options, "--max-drop=100")
    measure_once([*command, "--format=tflite"], output_directory)
    return output_directory / "host" / "model.tflite", epochs


def run_fit(speedup: float, seconds: float, data_directory: Path, work_directory: Path) -> tuple[Path | None, str]:
    """Run `fit --speedup` within `seconds` of CPU time. Return the file, or None if it failed, and a summary."""
    output_directory, minutes = work_directory / f"equal-time-{speedup}", seconds / CPU_SECONDS_PER_SECOND / 60
    constraints = [f"--speedup={speedup}", "--max-drop=100", f"--time-limit={minutes}"]
    command = build_host_command("fit", MODEL, data_directory, output_directory, *constraints)
    home = get_profiled_home(work_directory, MODEL)
    measurement, target = measure_fit_once(command, output_directory, MOBILEFIT_HOME=home, OMP_NUM_THREADS="1")
    epochs = target["search"]["epochs"]
    summary = f"{measurement.cpu_seconds:.0f} CPU seconds, with {epochs:.1f} epochs after parent fine-tuning"
    return target["file"] and output_directory / target["file"], summary


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="the Python of requirements-peers.txt")
    parser.add_argument("--data", type=Path, required=True, help="class directories under train/ and val/")
    parser.add_argument("--work", type=Path, required=True, help="where the files and fronts.svg are written")
    parser.add_argument("--seconds", type=float, default=300, help="CPU seconds per model")
    options = parser.parse_args()
    seconds, directories = options.seconds, (options.data, options.work)
    files, checks = {}, []
    for speedup in SPEEDUPS:
        file, summary = run_fit(speedup, seconds, *directories)
        print(f"- `fit --speedup {speedup}`: {summary}")
        if file:
            files["mobilefit fit", f"{speedup}x"] = file
        else:
            checks.append(Check(f"{speedup}x", "files written", 0, "at least", 1, "`fit` rejected its model"))
    for method, resolution, pruning, mac_fraction in BASELINES:
        label = f"{resolution} px" + f", {mac_fraction:.0%} of MACs" * bool(pruning)
        files[method, label], epochs = train_baseline(
            resolution, pruning, mac_fraction, seconds, options.peers, *directories
        )
        print(f"- {method}, {label}: {epochs}")
    points = measure_points(files, options.data, export_unpruned(MODEL, *directories))
    plot_points(points, f"MobileNetV2, {seconds:.0f} CPU seconds for each model", options.work / "fronts.svg")
    fit_points, baseline_points = points[: -len(BASELINES)], points[-len(BASELINES) :]
    metric = "speedup over the baselines' Pareto front, at equal top-1"
    checks += [
        Check(point.label, metric, interpolate_latency(baseline_points, point.top1) / point.ms, "at least", 2)
        for point in fit_points
    ]
    sys.exit(not print_checks(checks))


if __name__ == "__main__":
    main()
