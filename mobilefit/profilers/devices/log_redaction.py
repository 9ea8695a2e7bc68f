"""Removes what identifies a device or its owner from a log that users attach to bug reports."""

import re
from pathlib import Path

from mobilefit.profilers.devices.adb import parse_phones
from mobilefit.profilers.targets import Target

_PLACEHOLDER = "<redacted>"
# An allowlist, since vendors store serial numbers, IMEIs and account names under their own keys.
_PUBLIC_PROPERTY = r"ro\.(?:product\.|soc\.|build\.version\.|board\.platform|hardware|kernel\.qemu|boot\.qemu)"
_PRIVATE_PROPERTY = re.compile(rf"^\[(?!{_PUBLIC_PROPERTY}(?![^\]]*serial))[^\]\n]+\]: \[[^\]]*\].*\n?", re.MULTILINE)
_CPU_SERIAL = re.compile(r"^(Serial\s*: ).+", re.MULTILINE)


def redact_log(entries: list[str], target: Target) -> str:
    """Join `entries` without serial numbers, most Android properties, the address of `target` or the home directory."""
    serials = [phone.serial for entry in entries for phone in parse_phones(entry)]
    text = _CPU_SERIAL.sub(rf"\1{_PLACEHOLDER}", _PRIVATE_PROPERTY.sub("", "\n".join(entries)))
    if Path.home().name:
        text = re.sub(rf"(?<![\w/]){re.escape(str(Path.home()))}(?![\w.-])", "~", text)
    host = target.host or ""
    for identifier in filter(None, (*serials, target.serial, host, host.rpartition("@")[2])):
        text = re.sub(rf"(?<![\w-]){re.escape(identifier)}(?![\w-])", _PLACEHOLDER, text)
    return text
