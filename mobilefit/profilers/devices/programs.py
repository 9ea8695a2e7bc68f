"""Locates the native benchmark programs, and downloads Google's benchmark_model on request."""

import hashlib
import http.client
import importlib.metadata
import time
import urllib.error
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mobilefit.profilers.devices.errors import ProgramUnavailable
from mobilefit.profilers.devices.hardware import Hardware
from mobilefit.profilers.targets import Target
from mobilefit.progress import logger
from mobilefit.storage import get_home_directory, write_atomically

_URL_TEMPLATES = {
    "classic": "https://storage.googleapis.com/tensorflow-nightly-public/prod/tensorflow/release/lite/tools/"
    "nightly/latest/{platform}_benchmark_model",
    "litert": "https://storage.googleapis.com/litert/binaries/{version}/{platform}/benchmark_model",
}
_FALLBACK_LITERT_VERSION = "2.2.0"  # Google does not publish the program for every release.
_MAX_NIGHTLY_AGE_DAYS = 30
_SECONDS_PER_DAY = 86400
_PLATFORMS_BY_ARCHITECTURE = {  # Keyed by Android's ABI or, on Linux, `uname -m`.
    "arm64-v8a": {"classic": "android_aarch64", "litert": "android_arm64"},
    "armeabi-v7a": {"classic": "android_arm"},
    "aarch64": {"classic": "linux_aarch64", "litert": "linux_arm64"},
    "armv7l": {"classic": "linux_arm"},
    "x86_64": {"classic": "linux_x86-64", "litert": "linux_x86_64"},
}
_ELF_MAGIC = b"\x7fELF"
_ELF_MACHINES = {3: "i386", 40: "arm", 62: "x86_64", 183: "aarch64"}
_LIBRARY_PATTERNS = ("libonnxruntime*.so*", "libLiteRt*.so")


@dataclass(frozen=True)
class Program:
    content: bytes
    libraries: dict[str, bytes]  # The runtime's shared libraries in the program's directory, by file name.
    age_days: int  # Since the file's modification time.

    @property
    def version(self) -> str:
        """A content hash, because the programs print no version and Google replaces the file behind a URL."""
        return "sha256:" + hashlib.sha256(b"".join([self.content, *self.libraries.values()])).hexdigest()

    @property
    def machine(self) -> str | None:
        machine_id = int.from_bytes(self.content[18:20], "little")  # The ELF header's e_machine.
        return _ELF_MACHINES.get(machine_id) if self.content.startswith(_ELF_MAGIC) else None


def read_program(path: Path) -> Program:
    libraries = sorted(library for pattern in _LIBRARY_PATTERNS for library in path.parent.glob(pattern))
    try:
        age_days = int((time.time() - path.stat().st_mtime) / _SECONDS_PER_DAY)
        return Program(path.read_bytes(), {library.name: library.read_bytes() for library in libraries}, age_days)
    except OSError as error:
        hint = "Correct the program's path in devices.yaml."
        raise ProgramUnavailable(f"Cannot read {error.filename}: {error.strerror}. {hint}") from error


def find_benchmark_model(
    target: Target, hardware: Hardware, *, download: bool, url_templates: Mapping[str, str] = _URL_TEMPLATES
) -> Program:
    """The program at `target`'s path, or else the cached build for `hardware`. Raises ProgramUnavailable.

    With `download`, a missing build or an outdated nightly is fetched from `url_templates`.
    """
    if isinstance(target.benchmark_model, Path):
        return read_program(target.benchmark_model)
    kind, architecture = target.benchmark_model or "classic", hardware.abi or hardware.machine
    platform = _PLATFORMS_BY_ARCHITECTURE.get(architecture, {}).get(kind, "")
    if not platform or platform.startswith("android") != (target.transport == "adb"):
        raise ProgramUnavailable(
            f"Google publishes no {kind} benchmark_model for {target.name} ({architecture}). "
            "Build one, and set the target's `benchmark_model:` to its path."
        )
    path = get_home_directory() / "programs" / kind / platform / "benchmark_model"
    if kind == "litert" and (release_path := _find_litert_release(path, url_templates[kind], platform, download)):
        return read_program(release_path)
    url = url_templates[kind].format(platform=platform, version=_FALLBACK_LITERT_VERSION)
    command = f"`mobilefit devices check {target.name} --download`"
    if not path.exists():
        if not download:
            raise ProgramUnavailable(
                f"{target.name} requires Google's benchmark_model. Download it with {command},\n"
                "or set the target's `benchmark_model:` to the path of a copy."
            )
        _download_program(url, path)
    program = read_program(path)
    if kind == "litert" or program.age_days <= _MAX_NIGHTLY_AGE_DAYS:
        return program
    if not download:
        logger.info(f"The nightly benchmark_model is {program.age_days} days old. {command} replaces it.")
        return program
    try:
        _download_program(url, path)
    except ProgramUnavailable as error:
        logger.info(f"{str(error).splitlines()[0]} Using the copy that is {program.age_days} days old.")
    return read_program(path)


def _find_litert_release(fallback_path: Path, url_template: str, platform: str, download: bool) -> Path | None:
    """The program of the installed ai-edge-litert version, or None if it is neither cached nor published."""
    version = importlib.metadata.version("ai-edge-litert")
    path = fallback_path.parent / version / fallback_path.name
    if download and not path.exists():
        try:
            _download_program(url_template.format(platform=platform, version=version), path)
        except ProgramUnavailable as error:
            if not (fallback_path.exists() or isinstance(error.__cause__, urllib.error.HTTPError)):
                raise
            logger.info(f"{str(error).splitlines()[0]} Using version {_FALLBACK_LITERT_VERSION}.")
    return path if path.exists() else None


def _download_program(url: str, path: Path) -> None:
    logger.info(f"Downloading {url}")
    hint = "Download it manually, and set the target's `benchmark_model:` to its path."
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            content: bytes = response.read()
    except (OSError, http.client.HTTPException) as error:
        raise ProgramUnavailable(f"Cannot download {url}: {error}.\n{hint}") from error
    if not content.startswith(_ELF_MAGIC):
        raise ProgramUnavailable(f"{url} did not return an ELF executable.\n{hint}")
    write_atomically(path, content)
