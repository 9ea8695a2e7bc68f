"""Installs QEMU, an arm64 sysroot and the aarch64 runtimes into a cache directory.

Needs x86-64 Debian 12, gcc and micromamba. The runtimes have the versions that are installed beside mobilefit.
"""

import hashlib
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
from elftools.elf.elffile import ELFFile
from filelock import FileLock
from platformdirs import user_cache_path

RIG_DIRECTORY = user_cache_path("mobilefit-arm-rig")
RUNTIMES = [f"{package}=={version(package)}" for package in ("ai-edge-litert", "onnxruntime")]

_PLUGIN_SOURCE = Path(__file__).with_name("plugin.c")
# Debian's QEMU is built without plugins. The package's other dependencies serve only to build it.
_QEMU_PACKAGES = ("qemu-execve-aarch64=10.2.2", "libcapstone=5.0.7", "libglib", "libzlib", "pcre2", "libiconv")
_NOP = 0xD503201F
# (mask, value) of the vector multiplications in the kernels' inner loops, from the A64 encoding index.
_MULTIPLICATIONS = {
    "FMLA (vector)": (0xBFE0FC00, 0x0E20CC00),
    "FMLA (by element)": (0xBFC0F400, 0x0F801000),
    "SDOT, UDOT (vector)": (0x9FE0FC00, 0x0E809400),
    "SDOT, UDOT (by element)": (0x9FC0F400, 0x0F80E000),
    "SMMLA, UMMLA, USMMLA": (0xDFE0F400, 0x4E80A400),
    "SMLAL (vector, 8 and 16 bits)": (0xBFA0FC00, 0x0E208000),
    "SMLAL (by element, 16 bits)": (0xBFC0F400, 0x0F402000),
    "SMULL (vector, 8 bits)": (0xBFE0FC00, 0x0E20C000),
    "SADALP (16 bits)": (0xBFFFFC00, 0x0E606800),
}


def install_rig() -> None:
    """Does nothing if RIG_DIRECTORY was built by this source for these runtime versions."""
    digest = hashlib.sha256(Path(__file__).read_bytes() + _PLUGIN_SOURCE.read_bytes() + str(RUNTIMES).encode())
    stamp = RIG_DIRECTORY / digest.hexdigest()
    with FileLock(RIG_DIRECTORY.with_suffix(".lock")):
        if stamp.exists():
            return
        shutil.rmtree(RIG_DIRECTORY, ignore_errors=True)
        _install_sysroot(RIG_DIRECTORY / "sysroot")
        _install_runtimes(RIG_DIRECTORY / "packages", *RUNTIMES, "numpy")
        _install_runtimes(RIG_DIRECTORY / "old-packages", "tflite-runtime==2.14.0", "numpy<2")
        _copy_without_multiplications(RIG_DIRECTORY / "packages", RIG_DIRECTORY / "patched-packages")
        _run(
            "micromamba",
            "create",
            "-qy",
            "-p",
            RIG_DIRECTORY / "qemu",
            "-c",
            "conda-forge",
            "--no-deps",
            *_QEMU_PACKAGES,
        )
        _run("gcc", "-O2", "-shared", "-fPIC", _PLUGIN_SOURCE, "-o", RIG_DIRECTORY / "plugin.so")
        stamp.touch()


def get_python_command(cpu: str, *qemu_options: str | Path) -> list[str | Path]:
    """The command that starts the aarch64 Python on QEMU's `cpu`. PYTHONPATH selects a directory of runtimes."""
    qemu, sysroot = RIG_DIRECTORY / "qemu/bin/qemu-execve-aarch64", RIG_DIRECTORY / "sysroot"
    return [qemu, "-L", sysroot, "-cpu", cpu, *qemu_options, sysroot / "usr/bin/python3.11"]


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr)


def _install_sysroot(sysroot: Path) -> None:
    sysroot.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as apt_directory:
        for name in ("lists", "archives"):
            Path(apt_directory, name, "partial").mkdir(parents=True)
        settings = {
            "APT::Architecture": "arm64",
            "APT::Architectures": "arm64",
            "APT::Sandbox::User": "root",
            "Acquire::Retries": "3",
            "Dir::Cache": apt_directory,
            "Dir::State::Lists": f"{apt_directory}/lists",
            "Dir::State::status": "/dev/null",
        }
        apt = ["apt-get", "-qq", *(f"--option={name}={value}" for name, value in settings.items())]
        _run(*apt, "update")
        _run(*apt, "install", "--yes", "--download-only", "--no-install-recommends", "python3.11", "libstdc++6")
        for package in Path(apt_directory, "archives").glob("*.deb"):
            _run("dpkg", "--extract", package, sysroot)


def _install_runtimes(directory: Path, *requirements: str) -> None:
    platforms = [f"--platform=manylinux{tag}_aarch64" for tag in ("_2_34", "_2_28", "_2_27", "2014")]
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-warn-conflicts",
        "--no-compile",
        "--only-binary=:all:",
    ]
    _run(*pip, "--python-version=3.11", *platforms, "--target", directory, *requirements)


def _copy_without_multiplications(source: Path, destination: Path) -> None:
    """Replace the runtimes' vector multiplications with NOPs, which QEMU executes many times faster.

    Kernels do not branch on their data, so the copy executes as many instructions. Its outputs are meaningless.
    """
    shutil.copytree(source, destination)
    for library in (*destination.glob("ai_edge_litert/*.so"), *destination.glob("onnxruntime/capi/*.so")):
        with library.open("rb") as file:
            text = ELFFile(file).get_section_by_name(".text")
            offset, size = text["sh_offset"], text["sh_size"]
        instructions = np.memmap(library, "<u4", "r+", offset, size // 4)
        for mask, value in _MULTIPLICATIONS.values():
            instructions[instructions & mask == value] = _NOP
        instructions.flush()


if __name__ == "__main__":
    install_rig()
