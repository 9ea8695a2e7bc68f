"""Compare ONNX to float TFLite conversion with onnx2tf's: process time and the files' latency.

    python benchmarks/onnx_to_tflite.py --onnx2tf PYTHON FILE.onnx ...

imports.py writes suitable files. Keep the machine otherwise idle. Exits with 1 if a check fails.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import onnx
from processes import build_export_command, measure_command
from scoring import Check, check_arm_speed, check_speed, create_argument_parser, print_checks, time_interleaved


def compare_conversions(file: Path, python: Path, directory: Path, rounds: int) -> list[Check]:
    # onnx2tf rewrites its input, and is fastest with a fixed batch size.
    name, source_copy = f"{file.parent.name}/{file.name}", directory / "model.onnx"
    onnx.save(onnx.load(file), source_copy)
    command, candidate_file = build_export_command(str(source_copy), "tflite", "float32", directory / "mobilefit")
    measure_command(command)  # Warm-up: both converters are timed on their second run.
    candidate_measurement = measure_command(command)
    peer_measurements = []
    for _ in range(2):
        peer_input = shutil.copy(source_copy, directory / "peer.onnx")
        peer_command = [python, "-m", "onnx2tf", "-i", peer_input, "-o", directory / "peer", "-b", "1"]
        peer_measurements.append(measure_command(peer_command, PATH=f"{python.parent}{os.pathsep}{os.environ['PATH']}"))
    peer_file = directory / "peer" / "peer_float32.tflite"
    files = [candidate_file.read_bytes(), peer_file.read_bytes()]
    timings = time_interleaved(files, "tflite", rounds)
    seconds, peer_seconds = candidate_measurement.seconds, peer_measurements[1].seconds
    note = f"{seconds:.2f} s against {peer_seconds:.2f} s"
    return [
        Check(name, "time, as a fraction of onnx2tf's", seconds / peer_seconds, "at most", 1 / 3, note),
        check_speed(name, "speedup over onnx2tf's file", timings[0], timings[1], 1),
        check_arm_speed(name, "speedup over onnx2tf's file", *files, 1),
    ]


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--onnx2tf", type=Path, required=True, help="the interpreter with requirements-onnx2tf.txt")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("files", nargs="+", type=Path)
    options = parser.parse_args()
    checks = []
    for file in options.files:
        with tempfile.TemporaryDirectory() as directory:
            checks += compare_conversions(file, options.onnx2tf, Path(directory), options.rounds)
        print(*checks[-3:], sep="\n", file=sys.stderr, flush=True)
    sys.exit(not print_checks(checks))


if __name__ == "__main__":
    main()
