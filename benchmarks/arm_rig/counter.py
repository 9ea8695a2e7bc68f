"""Counts the instructions of one inference. Counts do not depend on the host or on its load."""

import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from mobilefit.export.lowering import KernelFamily
from mobilefit.export.runtimes import detect_format

from .install import RIG_DIRECTORY, get_python_command, install_rig

# The runtimes select kernels by the core's features and its ID. Phones have neither SME nor wide SVE vectors.
QEMU_CPUS: dict[KernelFamily, str] = {
    "armv8": "cortex-a53",
    "dotprod": "cortex-a76",
    "i8mm": "max,sme=off,sve128=on,pauth=off",
}


@contextmanager
def open_counter(family: KernelFamily, *, patched: bool = False) -> Iterator[Callable[[bytes], int]]:
    """A function that counts a TFLite or ONNX file's instructions in one warm, single-threaded inference on `family`.

    `patched` selects the runtimes without their vector multiplications, which give the same counts in less time.
    """
    install_rig()
    command = get_python_command(QEMU_CPUS[family], "-plugin", RIG_DIRECTORY / "plugin.so")
    environment = {
        "PYTHONPATH": str(RIG_DIRECTORY / ("patched-packages" if patched else "packages")),
        "PYTHONHASHSEED": "0",
        "OPENBLAS_NUM_THREADS": "1",
        "ORT_DISABLE_TELEMETRY": "1",
    }
    with (
        tempfile.TemporaryDirectory() as directory,
        (log_path := Path(directory, "stderr")).open("w") as log,
        subprocess.Popen(
            [*command, Path(__file__).with_name("guest.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=environment,
            text=True,
        ) as guest,
    ):

        def count_instructions(content: bytes) -> int:
            path = Path(directory, f"model.{detect_format(content)}")
            path.write_bytes(content)
            print(path, file=guest.stdin, flush=True)
            guest.stdout.readline()  # The instructions up to the first marker.
            if not (line := guest.stdout.readline()):
                raise RuntimeError(f"The emulated {family} runtime exited:\n{log_path.read_text()[-2000:]}")
            path.unlink()  # LiteRT maps the file, so the next model must not overwrite it.
            return int(line)

        yield count_instructions


def count_files(contents: Sequence[bytes]) -> dict[KernelFamily, list[int]]:
    """The instruction count of each of `contents` on each kernel family, in the unmodified runtimes."""
    counts = {}
    for family in QEMU_CPUS:
        with open_counter(family) as count_instructions:
            counts[family] = list(map(count_instructions, contents))
    return counts
