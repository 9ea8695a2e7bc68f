"""The adb transport, and the selection of an Android phone for a target."""

import os
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

from mobilefit.profilers.devices.errors import DeviceAbsent, DeviceUnavailable, SeveralDevices, WrongDevice
from mobilefit.profilers.devices.hardware import matches_device_model
from mobilefit.profilers.devices.remote import RemoteTransport
from mobilefit.profilers.devices.transport import CommandResult, run_process
from mobilefit.profilers.targets import Target

_QUERY_TIMEOUT_S = 20
_FILES_PER_PUSH = 200  # Keeps the command line within Windows' length limit.
_HINTS_BY_STATE = {
    "unauthorized": "Unlock it and accept the USB debugging prompt.",
    "no permissions": "Add a udev rule for it, or join the plugdev group.",
    "offline": "Reconnect the cable, or run `adb reconnect`.",
}
_OTHER_STATES = "device|authorizing|connecting|bootloader|recovery|rescue|sideload|host|unknown"


@dataclass(frozen=True)
class Phone:
    serial: str
    state: str  # adb's connection state: "device" when ready.
    model: str | None = None
    codename: str | None = None


def parse_phones(adb_output: str) -> list[Phone]:
    """Parse `adb_output`, from `adb devices -l`. Serials and states can both contain spaces."""
    phones = []
    for line in adb_output.partition("List of devices attached")[2].splitlines():
        if match := re.match(rf"([^*].*?)\s+({'|'.join(_HINTS_BY_STATE)}|{_OTHER_STATES})(?=\s|$)(.*)", line):
            tags = dict(re.findall(r" (model|device):(\S+)", match[3]))
            model = tags.get("model", "").replace("_", " ")
            phones.append(Phone(match[1], match[2], model or None, tags.get("device")))
    return phones


def list_phones(transcript: list[str] | None = None) -> list[Phone]:
    """The phones that adb lists, in any state, or [] without adb. Its output is appended to `transcript`."""
    if shutil.which("adb") is None:
        return []
    result = run_process(["adb", "devices", "-l"], _QUERY_TIMEOUT_S)
    if transcript is not None:
        transcript.append(f"$ adb devices -l\n{result.output}")
    if result.exit_code != 0:
        raise DeviceUnavailable(f"`adb devices` failed: {result.last_line}. Try `adb kill-server`.")
    return parse_phones(result.output)


def _read_identity(phone: Phone) -> str | None:
    """Equal for one phone's USB and wireless entries. The boot id distinguishes phones with equal serial numbers."""
    script = "getprop ro.serialno; cat /proc/sys/kernel/random/boot_id"
    result = run_process(["adb", "-s", phone.serial, "shell", script], _QUERY_TIMEOUT_S)
    return result.output if result.exit_code == 0 and len(result.output.split()) == 2 else None


def _deduplicate_phones(phones: Sequence[Phone], get_identity: Callable[[Phone], str | None]) -> list[Phone]:
    """Keep one entry per physical phone, preferring USB to wireless."""
    phones_by_identity: dict[object, Phone] = {}
    for phone in sorted(phones, key=lambda phone: bool(re.search(r":\d+$|\._adb", phone.serial))):
        identity = get_identity(phone) if phone.state == "device" else None
        phones_by_identity.setdefault(identity or object(), phone)
    return list(phones_by_identity.values())


def select_phone(
    target: Target, phones: Sequence[Phone], get_identity: Callable[[Phone], str | None] = lambda phone: None
) -> Phone:
    """The one ready entry of `phones` that matches `target`, or a DeviceError. `get_identity` detects duplicates."""
    serial = target.serial or os.environ.get("ANDROID_SERIAL")
    phones = [phone for phone in phones if not serial or phone.serial == serial]
    if not phones:
        subject = f"Phone {serial!r} is not" if serial else "No phone is"
        raise DeviceAbsent(f"{subject} attached for {target.name}. Connect it with USB debugging enabled.")
    # A phone listed without a codename is checked after connecting.
    candidates = [phone for phone in phones if phone.codename is None or matches_device_model(target, phone.codename)]
    if not candidates:
        raise WrongDevice(
            f"{_format_phones(phones)} is attached, but {target.name} requires {' or '.join(target.models)}.\n"
            "Add it as a new target with `mobilefit devices add NAME`."
        )
    if target.models:
        candidates = [phone for phone in candidates if phone.codename] or candidates
    if len(candidates) > 1:
        candidates = _deduplicate_phones(candidates, get_identity)
    if len(candidates) > 1:
        raise SeveralDevices(
            f"Several phones match {target.name}: {_format_phones(candidates)}.\n"
            "Disconnect the others, or select one with ANDROID_SERIAL or the target's `serial:`."
        )
    (phone,) = candidates
    if phone.state != "device":
        hint = _HINTS_BY_STATE.get(phone.state, "Wait until Android has booted.")
        raise DeviceUnavailable(f"adb reports phone {phone.serial!r} as {phone.state!r}. {hint}")
    return phone


def _format_phones(phones: Sequence[Phone]) -> str:
    return ", ".join(f"{phone.serial!r} ({phone.model or phone.state})" for phone in phones)


class AdbTransport(RemoteTransport):
    def __init__(self, target: Target, transcript: list[str] | None = None) -> None:
        if shutil.which("adb") is None:
            raise DeviceAbsent(f"{target.name} requires adb. Install Android's platform tools and add them to PATH.")
        self._adb_command = ["adb", "-s", select_phone(target, list_phones(transcript), _read_identity).serial]
        super().__init__(target, "/data/local/tmp", transcript)

    def _build_shell_command(self, script: str) -> list[str]:
        return [*self._adb_command, "shell", script]

    def _upload_files(self, paths: Sequence[Path]) -> CommandResult:
        for batch in batched(map(str, paths), _FILES_PER_PUSH, strict=False):
            result = self._run_on_host([*self._adb_command, "push", *batch, f"{self._work_directory}/"])
            if result.exit_code != 0:
                # The error is not always the last line: adb 34 prints "1 file pushed" even after a failure.
                error_lines = re.findall(r".*error.*", result.output)
                return CommandResult(result.exit_code, "\n".join(error_lines) or result.output)
        return CommandResult(0, "")
