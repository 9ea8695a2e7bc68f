"""Compare the float TFLite export with litert-torch's: process time, peak memory and the files' latency.

    python benchmarks/float_export.py --peers PYTHON [--models NAME ...]

Keep the machine otherwise idle. Exits with 1 if a check fails.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from processes import (
    MOBILEFIT,
    MODELS,
    build_export_command,
    build_peer_command,
    fetch_weights,
    list_imports,
    measure_command,
)
from scoring import (
    Check,
    check_arm_speed,
    check_speed,
    create_argument_parser,
    print_checks,
    print_table,
    time_interleaved,
)

REPEAT_COUNT = 5


def compare_exports(model: str, peer_python: Path, directory: Path, rounds: int) -> list[Check]:
    fetch_weights(model)
    command, candidate_file = build_export_command(model, "tflite", "float32", directory)
    peer_file = directory / "peer.tflite"
    peer = measure_command(build_peer_command(peer_python, "litert-torch", model, peer_file))
    measurements = [measure_command(command) for _ in range(REPEAT_COUNT)]
    candidate = sorted(measurements, key=lambda measurement: measurement.seconds)[REPEAT_COUNT // 2]
    imported = list_imports(command)
    files = [candidate_file.read_bytes(), peer_file.read_bytes()]
    timings = time_interleaved(files, "tflite", rounds)
    print_table(
        [model, "Export, s", "Peak, GB", "Latency, ms", "Median round, ms"],
        (
            [
                name,
                f"{measurement.seconds:.2f}",
                f"{measurement.peak_gb:.2f}",
                f"{timing.latency_ms:.2f}",
                f"{timing.median_ms:.2f}",
            ]
            for name, measurement, timing in zip(("mobilefit", "litert-torch"), (candidate, peer), timings, strict=True)
        ),
    )
    return [
        Check(model, "export time, as a fraction of litert-torch's", candidate.seconds / peer.seconds, "at most", 0.1),
        Check(model, "torch modules imported", imported.count("torch"), "at most", 0),
        check_speed(model, "speedup over litert-torch's file", timings[0], timings[1], 1),
        check_arm_speed(model, "speedup over litert-torch's file", *files, 1),
    ]


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="the interpreter with requirements-peers.txt")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--rounds", type=int, default=40)
    options = parser.parse_args()
    help_seconds = statistics.median(measure_command([MOBILEFIT, "--help"]).seconds for _ in range(REPEAT_COUNT))
    checks = [Check("", "`mobilefit --help`, s", help_seconds, "at most", 0.3)]
    for model in options.models:
        with tempfile.TemporaryDirectory() as directory:
            checks += compare_exports(model, options.peers, Path(directory), options.rounds)
    sys.exit(not print_checks(checks))


if __name__ == "__main__":
    main()
