"""Lists targets and attached phones, and adds a device to the user's devices.yaml."""

from dataclasses import dataclass
from pathlib import Path

import yaml

from mobilefit.errors import MobilefitError
from mobilefit.profilers.devices.adb import Phone, list_phones
from mobilefit.profilers.devices.connection import open_transport
from mobilefit.profilers.devices.errors import EmulatedDevice
from mobilefit.profilers.devices.hardware import detect_hardware, matches_device_model
from mobilefit.profilers.targets import (
    DEFAULT_DEVICES_FILE,
    Target,
    load_built_in_targets,
    load_targets,
    parse_targets,
    read_devices_file,
    validate_target_name,
)
from mobilefit.storage import write_atomically


@dataclass(frozen=True)
class AttachedPhone:
    phone: Phone
    targets: tuple[str, ...]  # The names of the targets that it matches.


@dataclass(frozen=True)
class DeviceList:
    targets: tuple[Target, ...]
    phones: tuple[AttachedPhone, ...]


@dataclass(frozen=True)
class AddedDevice:
    target: Target
    file: Path
    entry: str  # The appended YAML text.


def list_devices(devices_file: Path | None = None) -> DeviceList:
    """The targets that `load_targets` gives for `devices_file`, and the phones that adb lists."""
    targets = tuple(load_targets(devices_file).values())
    phones = tuple(
        AttachedPhone(phone, tuple(target.name for target in targets if _matches_phone(target, phone)))
        for phone in list_phones()
    )
    return DeviceList(targets, phones)


def _matches_phone(target: Target, phone: Phone) -> bool:
    is_reachable = target.transport == "adb" and phone.state == "device" and target.serial in (None, phone.serial)
    return is_reachable and matches_device_model(target, phone.codename or "")


def add_device(
    name: str,
    devices_file: Path | None = None,
    *,
    serial: str | None = None,
    host: str | None = None,
    ssh_config: Path | None = None,
) -> AddedDevice:
    """Append target `name` to `devices_file`: the phone (`serial`), or the board at `host` (with `ssh_config`)."""
    validate_target_name(name)
    if (serial and host) or (ssh_config and not host):
        raise MobilefitError("Give either a serial for a phone, or a host (and ssh config) for a board.")
    path, built_in_targets = devices_file or DEFAULT_DEVICES_FILE, load_built_in_targets()
    if name in (load_targets(path) if path.exists() else built_in_targets):
        raise MobilefitError(f"Target {name!r} already exists. Choose another name, or edit it in {path}.")
    probe_target = Target(name, "ssh" if host else "adb", serial=serial, host=host, ssh_config=ssh_config)
    entry = yaml.safe_dump({name: _detect_settings(probe_target)}, sort_keys=False, default_flow_style=None, width=200)
    content = _append_entry(read_devices_file(path) if path.exists() else b"", entry)
    try:
        target = parse_targets(content, path, built_in_targets)[name]
    except (MobilefitError, KeyError) as error:
        raise MobilefitError(f"The YAML layout of {path} prevents appending. Add this manually:\n{entry}") from error
    write_atomically(path.resolve(), content)  # Resolved, so that a symlink to a shared file is not replaced.
    return AddedDevice(target, path, entry)


def _detect_settings(probe_target: Target) -> dict[str, object]:
    with open_transport(probe_target) as transport:
        hardware = detect_hardware(transport)
    if hardware.is_emulated:
        raise EmulatedDevice(f"{hardware.model} is emulated, so it cannot be timed. Add a physical device.")
    core, clock_ghz = hardware.fastest_core or (None, None)
    # The serial is stored only if it was given, so that the entry matches any phone of the same model.
    settings = {
        "description": f"{hardware.model} ({hardware.processor})",
        "transport": probe_target.transport,
        "models": [hardware.codename],
        "core": core,
        "clock_ghz": clock_ghz,
        "serial": probe_target.serial,
        "host": probe_target.host,
        "ssh_config": probe_target.ssh_config and str(probe_target.ssh_config.absolute()),
    }
    return {key: value for key, value in settings.items() if value}


def _append_entry(content: bytes, entry: str) -> bytes:
    """Append as text, to preserve the user's comments, key order and line endings."""
    separator = "" if not content else "\n" if content.endswith(b"\n") else "\n\n"
    return content + (separator + entry).replace("\n", "\r\n" if b"\r\n" in content else "\n").encode()
