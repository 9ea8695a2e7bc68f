"""The base class of the adb and ssh transports, which work through a remote shell."""

import base64
import contextlib
import math
import re
import shlex
import uuid
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

from mobilefit.profilers.devices.errors import DeviceError, DeviceLost, RunFailed
from mobilefit.profilers.devices.transport import SIGKILL_EXIT_CODE, Command, CommandResult, Transport, pin_command
from mobilefit.profilers.targets import Target

_DIRECTORY_PREFIX = "mobilefit-run-"
_SCRIPT_FILE = "steps.sh"
_MAX_INLINE_SCRIPT_LENGTH = 900  # Old versions of adbd limit a command to 1024 bytes.
_CLOSE_TIMEOUT_S = 10


class RemoteTransport(Transport):
    def __init__(self, target: Target, temp_directory: str, transcript: list[str] | None) -> None:
        super().__init__(target, transcript)
        self._token = uuid.uuid4().hex[:12]  # Makes the directory name and the output markers unique.
        self._temp_directory = temp_directory
        self._work_directory = f"{temp_directory}/{_DIRECTORY_PREFIX}{self._token}"
        self._pending_removals: set[str] = set()
        self._is_open = False

    @abstractmethod
    def _build_shell_command(self, script: str) -> list[str]:
        """The host command line that runs `script` in the device's sh."""

    @abstractmethod
    def _upload_files(self, paths: Sequence[Path]) -> CommandResult:
        """Copy `paths` into the device's work directory."""

    def open(self) -> None:
        # A device that was disconnected could not be cleaned up, so its stale directories are removed here.
        find_stale = f"find {self._temp_directory}/ -maxdepth 1 -type d -name '{_DIRECTORY_PREFIX}*' -mtime +1"
        self._check_write(self._run_script(f"{find_stale} -exec rm -rf {{}} +; mkdir -m 700 {self._work_directory}"))
        self._is_open = True

    def put_file(self, name: str, content: bytes) -> None:
        self._pending_removals.discard(name)
        super().put_file(name, content)

    def execute(self, commands: Sequence[Command], timeout_s: float, cores: Sequence[int] = ()) -> list[CommandResult]:
        statements = [
            f"cd {self._work_directory} || exit",
            self._build_step_function(timeout_s),
            shlex.join(["rm", "-f", "--", *self._pending_removals]),
            *(shlex.join(["step", *pin_command(command, cores)]) for command in commands),
        ]
        script = "; ".join(statements)
        if len(script) > _MAX_INLINE_SCRIPT_LENGTH:
            self._append_transcript(script)
            self.put_file(_SCRIPT_FILE, script.encode())
            script = f"sh {self._work_directory}/{_SCRIPT_FILE}"
        self._upload_staged_files()
        result = self._run_script(script)
        self._pending_removals.clear()
        steps = re.findall(rf"(.*?)code-{self._token} (\d+)\n.*?next-{self._token}\n", result.output, re.S)
        if len(steps) != len(commands):
            cause = CommandResult(result.exit_code, re.sub(rf"\S+-{self._token}.*", "", result.output)).last_line
            raise RunFailed(f"The shell on {self.target.name} exited early: {cause}. Try again.")
        return [CommandResult(int(exit_code), output) for output, exit_code in steps]

    def get_file(self, name: str) -> bytes | None:
        # Transferred as text, so that the end marker detects truncation.
        (result,) = self.execute([["base64", name]], self.target.timeout_s)
        return base64.b64decode(result.output) if result.exit_code == 0 else None

    def remove_files(self, names: Sequence[str]) -> None:
        super().remove_files(names)
        self._pending_removals.update(names)

    def read_system_files(self, patterns: Sequence[str]) -> dict[str, str]:
        script = f'for f in {" ".join(patterns)}; do echo "<<$f>>"; cat $f 2>/dev/null; done'
        parts = re.split(r"<<(/\S+)>>\n", self._run_script(script).output)
        return {path: text for path, text in zip(parts[1::2], parts[2::2], strict=True) if text}

    def close(self) -> None:
        # Terminating adb or ssh leaves the remote processes running, so kill those whose cwd is the work directory.
        # The second pass kills any that were forked during the first.
        script = (
            f"for pass in 1 2; do for p in /proc/[0-9]*; do [ $p/cwd -ef {self._work_directory} ] && "
            f"kill -9 ${{p#/proc/}}; done; done; rm -rf {self._work_directory}"
        )
        try:
            if self._is_open:
                with contextlib.suppress(DeviceError):  # A failed cleanup must not mask the original error.
                    self._run_on_host(self._build_shell_command(script), idle_timeout_s=_CLOSE_TIMEOUT_S)
        finally:
            super().close()

    def _build_step_function(self, timeout_s: float) -> str:
        """The shell function `step`, which runs a command within `timeout_s` and prints its exit code."""
        # toybox 0.8.9's `timeout` often exits 127 after a fast command, so an inner shell prints the exit code.
        echo_code = f"echo code-{self._token}"
        wrapper = f'trap "kill -9 \\$!; {echo_code} {SIGKILL_EXIT_CODE}; exit" TERM; "$@" & wait $!; {echo_code} $?'
        # With SIGHUP ignored, `timeout` survives a lost connection and still kills its command. The echo then
        # fails, and the script removes the work directory itself.
        return (
            f"trap '' HUP PIPE; step() {{ timeout {math.ceil(timeout_s)} sh -c '{wrapper}' sh \"$@\" 2>&1; "
            f"echo next-{self._token} || {{ rm -rf {self._work_directory}; exit; }}; }}"
        )

    def _run_script(self, script: str) -> CommandResult:
        """adb exits 0 when a phone disconnects, so only the end marker shows that `script` completed."""
        result = self._run_on_host(self._build_shell_command(f'({script}); echo "done-{self._token} $?"'))
        end_marker = re.search(rf"done-{self._token} (\d+)\n", result.output)
        if end_marker is None:
            raise self._create_connection_error(result)
        return CommandResult(int(end_marker[1]), result.output[: end_marker.start()])

    def _create_connection_error(self, result: CommandResult) -> DeviceError:
        cause = f" ({result.last_line})" if result.exit_code else ""
        return DeviceLost(
            f"The connection to {self.target.name} closed during a command{cause}.\n"
            "Check the cable or network, then run the same command again."
        )

    def _upload_staged_files(self) -> None:
        if paths := sorted(self._staging_directory.iterdir()):
            result = self._upload_files(paths)
            if result.exit_code != 0:
                self._run_script("true")  # Raises DeviceLost if the cause is the connection, not a full disk.
                self._check_write(result)
            for path in paths:
                path.unlink()

    def _check_write(self, result: CommandResult) -> None:
        if result.exit_code != 0:
            location = f"{self._temp_directory} on {self.target.name}"
            raise DeviceError(f"Cannot write to {location}: {result.last_line}. Free disk space.")
