"""The interface to a device (put files, run commands with a timeout, get files), and its local implementation."""

import contextlib
import os
import shlex
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, Popen, TimeoutExpired
from typing import IO

from mobilefit.profilers.devices.errors import DeviceError, ProgramUnavailable, RunHung
from mobilefit.profilers.targets import Target

GRACE_PERIOD_S = 15  # A device enforces its own timeout. No output for this much longer means that it hangs.
SIGKILL_EXIT_CODE = 137

type Command = Sequence[str]


@dataclass(frozen=True)
class CommandResult:
    exit_code: int
    output: str  # stdout and stderr, interleaved.

    @property
    def last_line(self) -> str:
        lines = self.output.strip().splitlines()
        return lines[-1].strip().rstrip(".")[:300] if lines else f"exit code {self.exit_code} and no output"


def run_process(
    command: Command, idle_timeout_s: float, *, stdin: IO[bytes] | int = DEVNULL, cwd: Path | None = None
) -> CommandResult:
    """Run `command` on the host in `cwd`, reading `stdin`. Raises RunHung after `idle_timeout_s` without output."""
    with tempfile.TemporaryFile() as output:
        try:
            process = Popen(command, stdin=stdin, stdout=output, stderr=output, cwd=cwd)
        except OSError as error:
            hint = "Check that it is installed and built for this computer."
            raise ProgramUnavailable(f"Cannot start {command[0]}: {error.strerror}. {hint}") from error
        try:
            output_size = 0
            while process.returncode is None:
                try:
                    process.wait(idle_timeout_s)
                except TimeoutExpired:
                    previous_size, output_size = output_size, os.fstat(output.fileno()).st_size
                    if output_size == previous_size:
                        raise RunHung(
                            f"{Path(command[0]).name} printed no output for {idle_timeout_s:.0f} s and was killed. "
                            "Check the device, or increase the target's timeout_s."
                        ) from None
        finally:  # Also on KeyboardInterrupt.
            process.kill()
            process.wait()
        output.seek(0)
        return CommandResult(process.returncode, output.read().decode(errors="replace").replace("\r\n", "\n"))


def pin_command(command: Command, cores: Sequence[int]) -> list[str]:
    # A hex mask without "0x" is the only format that both toybox and util-linux accept.
    return ["taskset", f"{sum(1 << core for core in cores):x}", *command] if cores else list(command)


class Transport(ABC):
    """Access to a private work directory on a device. `close` removes its files and kills its processes."""

    def __init__(self, target: Target, transcript: list[str] | None = None) -> None:
        self.target = target
        self.round_trip_count = 0
        self._transcript = transcript
        self._staging_directory = Path(tempfile.mkdtemp(prefix="mobilefit-"))

    def open(self) -> None:  # noqa: B027
        """Connect and create the work directory, if the device is remote."""

    def put_file(self, name: str, content: bytes) -> None:
        """Stage `content`, so that it is file `name` in the work directory before the next `execute`."""
        path = self._staging_directory / name
        try:
            path.write_bytes(content)
            path.chmod(0o700)
        except OSError as error:
            raise DeviceError(f"Cannot write {path}: {error.strerror}. Free disk space, or set TMPDIR.") from error

    @abstractmethod
    def execute(self, commands: Sequence[Command], timeout_s: float, cores: Sequence[int] = ()) -> list[CommandResult]:
        """Run `commands` sequentially in the work directory, pinned to `cores`, each within `timeout_s`."""

    @abstractmethod
    def get_file(self, name: str) -> bytes | None:
        """The content of `name` in the work directory, or None if it does not exist."""

    def remove_files(self, names: Sequence[str]) -> None:
        """Remove `names` from the work directory before the next `execute`."""
        for name in names:
            (self._staging_directory / name).unlink(missing_ok=True)

    @abstractmethod
    def read_system_files(self, patterns: Sequence[str]) -> dict[str, str]:
        """The text of each readable file that matches `patterns`: absolute globs, which a shell gets unquoted."""

    def close(self) -> None:
        shutil.rmtree(self._staging_directory, ignore_errors=True)

    def _run_on_host(
        self, command: Command, *, stdin: IO[bytes] | int = DEVNULL, cwd: Path | None = None, idle_timeout_s: float = 0
    ) -> CommandResult:
        self.round_trip_count += 1
        self._append_transcript(f"$ {shlex.join(command)}")
        result = run_process(command, idle_timeout_s or self.target.timeout_s + GRACE_PERIOD_S, stdin=stdin, cwd=cwd)
        self._append_transcript(f"{result.output}[exit code {result.exit_code}]")
        return result

    def _append_transcript(self, text: str) -> None:
        if self._transcript is not None:
            self._transcript.append(text)


class LocalTransport(Transport):
    """The host. Models run in a child process, isolated from this process's threads and terminal."""

    def execute(self, commands: Sequence[Command], timeout_s: float, cores: Sequence[int] = ()) -> list[CommandResult]:
        return [self._run_on_host(pin_command(command, cores), cwd=self._staging_directory) for command in commands]

    def get_file(self, name: str) -> bytes | None:
        path = self._staging_directory / name
        return path.read_bytes() if path.exists() else None

    def read_system_files(self, patterns: Sequence[str]) -> dict[str, str]:
        files = {}
        for pattern in patterns:
            for path in Path("/").glob(pattern.lstrip("/")):
                with contextlib.suppress(OSError):
                    files[path.as_posix()] = path.read_text(errors="replace")
        return files
