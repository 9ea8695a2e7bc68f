"""Measure `mobilefit report` on 200 stored models, as a whole process.

    python benchmarks/report.py OUTPUT_DIRECTORY ...

Each argument is the output of a `fit` or an `export`, and is replicated up to 200 model files. A `fit` also contributes
its original and unpruned rows. Keep the machine otherwise idle. Exits with 1 if a check fails.
"""

import json
import math
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from processes import MOBILEFIT, list_imports, measure_command
from scoring import Check, create_argument_parser, print_checks

MODEL_COUNT = 200
REPEAT_COUNT = 5


def check_report(run_directory: Path) -> list[Check]:
    copy_count = math.ceil(
        MODEL_COUNT / len([*run_directory.glob("*/model.tflite"), *run_directory.glob("*/model.onnx")])
    )
    with tempfile.TemporaryDirectory() as directory:
        directories = [Path(directory, f"run{index}") for index in range(copy_count)]
        for destination in directories:
            shutil.copytree(
                run_directory, destination, copy_function=lambda source, link: Path(link).symlink_to(source)
            )
        page = Path(directory, "all.html")
        command = [MOBILEFIT, "report", *directories, "--out", page]
        seconds = statistics.median(measure_command(command).seconds for _ in range(REPEAT_COUNT))
        imported = list_imports(command)
        rows = json.loads(page.with_suffix(".json").read_bytes())["rows"]
        subcommand = "fit" if (run_directory / "report.json").exists() else "export"
        name = f"{copy_count} `{subcommand}` directories, {len(rows)} rows"
        return [
            Check(name, "process time, s", seconds, "at most", 2),
            Check(name, "page, MB", page.stat().st_size / 1e6, "at most", 3),
            Check(name, "torch modules imported", imported.count("torch"), "at most", 0),
        ]


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="OUTPUT_DIRECTORY")
    checks = [check for directory in parser.parse_args().runs for check in check_report(directory.resolve())]
    sys.exit(not print_checks(checks))


if __name__ == "__main__":
    main()
