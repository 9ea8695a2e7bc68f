"""Identifies a device's model and processor, and selects the cores to pin a runner to."""

import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from mobilefit.profilers.arm_cores import ARM_CORES
from mobilefit.profilers.devices.errors import CoresUnavailable, ProgramUnavailable, WrongDevice
from mobilefit.profilers.devices.transport import Transport, pin_command
from mobilefit.profilers.targets import Target
from mobilefit.progress import logger

_CPU_DIRECTORY = "/sys/devices/system/cpu"
_BOARD_MODEL_PATH = "/proc/device-tree/model"
_SPEED_FILES = ("cpu_capacity", "cpufreq/cpuinfo_max_freq")  # Capacity also distinguishes microarchitectures.
_ARCHITECTURE_PATTERNS = ("arm|aarch64", "x86|amd64|i.86")
_ARM_IMPLEMENTER, _QUALCOMM_IMPLEMENTER = 0x41, 0x51
_FIRST_CORTEX_PART = 0xD00


@dataclass(frozen=True)
class Hardware:
    model: str
    codename: str  # Android's ro.product.device. Equal to `model` on a board.
    processor: str
    machine: str  # The output of `uname -m`.
    abi: str  # Android's ABI. Empty on other systems.
    is_emulated: bool
    core_speeds: Mapping[int, int | None]  # Capacity or maximum frequency by core index. None if unreported.
    fastest_core: tuple[str, float] | None = None  # Its key in ARM_CORES, and its clock in GHz.


def detect_hardware(transport: Transport) -> Hardware:
    speed_patterns = [f"{_CPU_DIRECTORY}/cpu[0-9]*/{name}" for name in _SPEED_FILES]
    patterns = ["/proc/cpuinfo", _BOARD_MODEL_PATH, f"{_CPU_DIRECTORY}/present", *speed_patterns]
    files = transport.read_system_files(patterns)
    if transport.target.transport == "local":
        hardware = parse_hardware(files, {}, platform.system(), platform.machine())
        return hardware if files else replace(hardware, processor=_detect_processor_without_procfs(transport))
    uname, getprop = transport.execute([["uname", "-sm"], ["getprop"]], transport.target.timeout_s)
    system, _, machine = uname.last_line.partition(" ")
    return parse_hardware(files, dict(re.findall(r"^\[(.+?)\]: \[(.*)\]", getprop.output, re.M)), system, machine)


def _detect_processor_without_procfs(transport: Transport) -> str:
    if platform.system() != "Darwin":
        return platform.processor()
    # On macOS, platform.processor() is "arm" for every Apple chip.
    return transport.execute([["sysctl", "-n", "machdep.cpu.brand_string"]], transport.target.timeout_s)[0].last_line


def parse_hardware(files: Mapping[str, str], properties: Mapping[str, str], system: str, machine: str) -> Hardware:
    """Identify a device from /proc and /sys `files`, getprop `properties`, and uname's `system` and `machine`."""
    cpuinfo = files.get("/proc/cpuinfo", "")
    board_model = files.get(_BOARD_MODEL_PATH, "").strip("\0\n ")
    # The revisions of a board have the same latencies, so they share a table.
    model = properties.get("ro.product.model") or re.sub(r" Rev [\d.]+$", "", board_model) or f"{system} {machine}"
    abi = properties.get("ro.product.cpu.abi", "")
    part_numbers = sorted(set(re.findall(r"^CPU part\s*: (\w+)", cpuinfo, re.M)))
    cpu_names = re.findall(r"^model name\s*: (.+)", cpuinfo, re.M)
    processor = f"ARM part {'+'.join(part_numbers)}" if part_numbers else cpu_names[0].strip() if cpu_names else machine
    is_qemu = "1" in (properties.get("ro.kernel.qemu"), properties.get("ro.boot.qemu")) or "dummy-virt" in board_model
    core_speeds = _parse_core_speeds(files)
    return Hardware(
        model=model,
        codename=properties.get("ro.product.device") or model,
        processor=properties.get("ro.soc.model") or properties.get("ro.board.platform") or processor,
        machine=machine,
        abi=abi,
        is_emulated=is_qemu or requires_emulation(abi, machine),
        core_speeds=core_speeds,
        fastest_core=_find_fastest_core(files, core_speeds),
    )


def _find_fastest_core(files: Mapping[str, str], core_speeds: Mapping[int, int | None]) -> tuple[str, float] | None:
    if not core_speeds or None in core_speeds.values():
        return None
    index = max(core_speeds, key=lambda index: core_speeds[index] or 0)
    clock_khz = files.get(f"{_CPU_DIRECTORY}/cpu{index}/cpufreq/cpuinfo_max_freq", "").strip()
    pattern = rf"^processor\s*: {index}\n(?:.+\n)*?CPU implementer\s*: (0x\w+)\n(?:.+\n)*?CPU part\s*: (0x\w+)"
    match = re.search(pattern, files.get("/proc/cpuinfo", ""), re.M)
    if not match or not clock_khz.isdecimal():
        return None
    implementer, part_number = int(match[1], 16), int(match[2], 16)
    # Part numbers are unique only per implementer: 0x001 is both Qualcomm's Oryon and Samsung's M1.
    if implementer != (_ARM_IMPLEMENTER if part_number >= _FIRST_CORTEX_PART else _QUALCOMM_IMPLEMENTER):
        return None
    core_names = [name for name, core in ARM_CORES.items() if part_number in core.part_numbers]
    return (core_names[0], round(int(clock_khz) / 1e6, 2)) if core_names else None


def requires_emulation(build_machine: str | None, machine: str) -> bool:
    """Whether one of `build_machine`, which a binary was compiled for, and `machine` is ARM and the other x86."""
    names = build_machine or "", machine
    return all(any(re.match(pattern, name, re.I) for name in names) for pattern in _ARCHITECTURE_PATTERNS)


def matches_device_model(target: Target, codename: str) -> bool:
    """Whether `codename` starts with the words of one of `target.models`. An empty list matches any device."""
    return not target.models or any(f"{codename} ".startswith(f"{model} ") for model in target.models)


def validate_device_model(target: Target, hardware: Hardware) -> None:
    if not matches_device_model(target, hardware.codename):
        raise WrongDevice(
            f"The device is a {hardware.model} ({hardware.codename}), but {target.name} requires "
            f"{' or '.join(target.models)}.\nAdd it as a new target with `mobilefit devices add NAME`."
        )


def _parse_core_list(text: str) -> tuple[int, ...]:
    """Parse the kernel's CPU list format: "0-2,5" is cores 0, 1, 2 and 5."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", text)
    return tuple(core for first, last in ranges for core in range(int(first), int(last or first) + 1))


def _parse_core_speeds(files: Mapping[str, str]) -> dict[int, int | None]:
    cores = _parse_core_list(files.get(f"{_CPU_DIRECTORY}/present", ""))
    for name in _SPEED_FILES:
        texts = {core: files.get(f"{_CPU_DIRECTORY}/cpu{core}/{name}", "").strip() for core in cores}
        speeds = {core: int(text) if text.isdecimal() else None for core, text in texts.items()}
        if None not in speeds.values() and len(set(speeds.values())) > 1:
            break
    return speeds


def find_fast_cores(core_speeds: Mapping[int, int | None], thread_count: int) -> tuple[int, ...]:
    """The fastest tiers of `core_speeds` that have at least `thread_count` cores, or () if that is every core."""
    known_speeds = {core: speed for core, speed in core_speeds.items() if speed is not None}
    if not known_speeds:
        return ()
    if unknown_cores := sorted(set(core_speeds) - set(known_speeds)):
        raise CoresUnavailable(
            f"Cores {unknown_cores} are offline or report no frequency, so the fast cores cannot be identified.\n"
            "Wake the device and try again, or set the target's `cores:` to a list or to all."
        )
    min_speed = sorted(known_speeds.values(), reverse=True)[:thread_count][-1]
    cores = tuple(core for core, speed in sorted(known_speeds.items()) if speed >= min_speed)
    return cores if len(cores) < len(known_speeds) else ()


def select_cores(transport: Transport, hardware: Hardware) -> tuple[int, ...]:
    """The core indices for the target's `cores` setting, or () for no pinning. Raises CoresUnavailable."""
    target = transport.target
    if target.cores == "all":
        return ()
    if isinstance(target.cores, tuple):
        _verify_affinity(transport, target.cores)
        return target.cores
    if target.transport == "adb":
        return _select_phone_cores(transport, hardware)
    try:
        cores = find_fast_cores(hardware.core_speeds, target.threads)
        _verify_affinity(transport, cores)
    except CoresUnavailable, ProgramUnavailable:
        if target.transport == "local":  # Containers hide cores, and a desktop's scheduler prefers fast ones.
            return ()
        raise
    return cores


def list_phone_masks(core_speeds: Mapping[int, int | None], thread_count: int) -> list[tuple[int, ...]]:
    """The affinity masks for `thread_count` threads, narrowest first. All exclude the slowest tier of `core_speeds`.

    Snapdragon kernels can halt an idle prime core at any time, and then reject a mask of only that core. So a
    single-core mask is listed only if there is no wider one.
    """
    core_counts = range(thread_count, len(core_speeds) + 1)
    masks = [mask for mask in dict.fromkeys(find_fast_cores(core_speeds, count) for count in core_counts) if mask]
    return [mask for mask in masks if len(mask) > 1] or masks


def _select_phone_cores(transport: Transport, hardware: Hardware) -> tuple[int, ...]:
    for mask in list_phone_masks(hardware.core_speeds, transport.target.threads):
        try:
            _verify_affinity(transport, mask)
            return mask
        except CoresUnavailable:
            logger.info(f"{transport.target.name} rejects the affinity mask {list(mask)}, so a wider one is used.")
    return ()


def _verify_affinity(transport: Transport, cores: tuple[int, ...]) -> None:
    """Read the mask back, because taskset silently drops cores that are offline or outside the cpuset."""
    if not cores:
        return
    command = pin_command(["grep", "Cpus_allowed_list", "/proc/self/status"], cores)
    (result,) = transport.execute([command], transport.target.timeout_s)
    if result.exit_code != 0 or _parse_core_list(result.last_line) != cores:
        raise CoresUnavailable(
            f"{transport.target.name} cannot run on cores {list(cores)}: {result.last_line}.\n"
            "Wake the device and try again, or change the target's `cores:`."
        )
