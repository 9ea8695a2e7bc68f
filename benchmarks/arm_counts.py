"""Prints the ARM instructions of one inference of each TFLite or ONNX file, for each kernel family.

    python benchmarks/arm_counts.py FILE ...

The first run installs QEMU and the aarch64 runtimes into the user's cache directory.
"""

from pathlib import Path

from arm_rig.counter import count_files
from scoring import create_argument_parser, print_table


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    paths = parser.parse_args().files
    counts = count_files([path.read_bytes() for path in paths])
    print_table(["File", *counts], zip(paths, *counts.values(), strict=True))


if __name__ == "__main__":
    main()
