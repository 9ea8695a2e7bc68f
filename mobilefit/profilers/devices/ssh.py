"""The ssh transport, for Linux boards."""

import shlex
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path

from mobilefit.profilers.devices.errors import DeviceAbsent, DeviceError, DeviceUnavailable
from mobilefit.profilers.devices.remote import RemoteTransport
from mobilefit.profilers.devices.transport import CommandResult
from mobilefit.profilers.targets import Target

# Never prompt, and detect a lost connection within 30 s.
_SSH_OPTIONS = ["-oBatchMode=yes", "-oConnectTimeout=10", "-oServerAliveInterval=10", "-oLogLevel=ERROR"]


class SshTransport(RemoteTransport):
    def __init__(self, target: Target, transcript: list[str] | None = None) -> None:
        if target.host is None:
            raise DeviceAbsent(f"{target.name} has no ssh host. In devices.yaml, set `host: user@address` under it.")
        config_flags = ["-F", str(target.ssh_config)] if target.ssh_config else []
        self._ssh_command = ["ssh", "-T", *_SSH_OPTIONS, *config_flags, "--", target.host]
        super().__init__(target, "/var/tmp", transcript)  # /tmp is often a small tmpfs.

    def _build_shell_command(self, script: str) -> list[str]:
        return [*self._ssh_command, shlex.join(["sh", "-c", script])]  # The login shell may be fish or csh.

    def _upload_files(self, paths: Sequence[Path]) -> CommandResult:
        # One tar stream for all files, which also works on servers without SFTP.
        with tempfile.TemporaryFile() as stream:
            with tarfile.open(fileobj=stream, mode="w", format=tarfile.USTAR_FORMAT) as archive:
                for path in paths:
                    archive.add(path, path.name)
            stream.seek(0)
            # tar -v prints each name on arrival, so that a slow link does not trigger the idle timeout.
            command = self._build_shell_command(f"cd {self._work_directory} && tar -xvmof -")
            return self._run_on_host(command, stdin=stream)

    def _create_connection_error(self, result: CommandResult) -> DeviceError:
        if self._is_open:
            return super()._create_connection_error(result)
        return DeviceUnavailable(
            f"Cannot log in to {self.target.host!r}: {result.last_line}.\n"
            "Check that plain ssh connects without a prompt: the host key must be known, and your key installed."
        )
