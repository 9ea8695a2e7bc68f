"""A target's Vela options, validated against the installed Vela."""

import configparser
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from mobilefit.errors import MobilefitError
from mobilefit.profilers.targets import Target
from mobilefit.storage import read_with_limit

# (system config, memory mode) by NPU family: sections of the Arm/vela.ini that Vela ships.
_DEFAULT_SECTIONS = {
    "ethos-u55": ("Ethos_U55_High_End_Embedded", "Shared_Sram"),
    "ethos-u65": ("Ethos_U65_High_End", "Dedicated_Sram"),
    "ethos-u85": ("Ethos_U85_SYS_DRAM_Mid", "Dedicated_Sram"),
}
_MAX_INI_BYTES = 1_000_000

type _Sections = Mapping[str, Mapping[str, str]]


@dataclass(frozen=True)
class VelaConfig:
    accelerator: str
    system_config: str
    memory_mode: str
    ini_content: bytes
    vela_version: str
    clock_ghz: float
    """Only converts cycles to time: Vela gives memory speeds relative to the NPU's clock."""

    def __str__(self) -> str:
        return f"{self.accelerator}, {self.system_config}, {self.memory_mode}"

    @property
    def description(self) -> str:
        return (
            f"Cycles and memory are Vela {self.vela_version}'s estimate for {self}, at {1000 * self.clock_ghz:g} MHz. "
            "Nothing was measured on hardware."
        )

    @property
    def has_weights_in_sram(self) -> bool:
        """Then Vela reports the weights as on-chip flash."""
        sections = _parse_ini(self.ini_content, Path("vela.ini"))
        port = _get_option(sections, f"Memory_Mode.{self.memory_mode}", "const_mem_area") or "Axi0"
        area = _get_option(sections, f"System_Config.{self.system_config}", f"{port.lower()}_port")
        return area in (None, "Sram")

    def convert_to_ms(self, cycles: float) -> float:
        return cycles / (self.clock_ghz * 1e6)


def load_vela_config(target: Target) -> VelaConfig:
    """Raises MobilefitError if Vela is not installed, or does not support one of the settings of `target`."""
    if not find_spec("ethosu") or not find_spec("ethosu.vela"):
        raise MobilefitError(f'{target.name} needs Arm\'s Vela compiler: pip install "mobilefit[ethos]".')
    from ethosu.vela.architecture_features import CONFIG_FILES_PATH, Accelerator

    accelerator, accelerators = target.npu or "", Accelerator.member_list()
    if accelerator not in accelerators:
        raise MobilefitError(f"{target.name} has npu {accelerator!r}. Vela supports {', '.join(accelerators)}.")
    default_system_config, default_memory_mode = _DEFAULT_SECTIONS.get(accelerator.rpartition("-")[0], ("", ""))
    system_config = target.system_config or default_system_config
    memory_mode = target.memory_mode or default_memory_mode
    ini_path = target.vela_config or Path(CONFIG_FILES_PATH, "Arm", "vela.ini")
    ini_content = read_with_limit(ini_path, _MAX_INI_BYTES, "a Vela configuration file")
    sections = _parse_ini(ini_content, ini_path)
    for prefix, name in (("System_Config.", system_config), ("Memory_Mode.", memory_mode)):
        if prefix + name not in sections:
            names = [section.removeprefix(prefix) for section in sections if section.startswith(prefix)]
            setting, choices = prefix.lower().removesuffix("."), ", ".join(names) or "none"
            raise MobilefitError(f"{target.name} has {setting} {name!r}. {ini_path.name} defines {choices}.")
    # Vela 5.3 selects the memory bus width by this name, not by the accelerator, so a mismatch gives wrong cycles.
    if accelerator.startswith("ethos-u55") != system_config.startswith("Ethos_U55"):
        raise MobilefitError(
            f"{target.name} has npu {accelerator} and system_config {system_config!r}. "
            "Vela needs a system_config whose name starts with Ethos_U55 for an Ethos-U55, and for no other NPU."
        )
    clock_ghz = target.clock_ghz or _get_core_clock_hz(sections, f"System_Config.{system_config}", ini_path) / 1e9
    return VelaConfig(accelerator, system_config, memory_mode, ini_content, version("ethos-u-vela"), clock_ghz)


def _get_option(sections: _Sections, name: str, option: str) -> str | None:
    section = sections[name]
    for _ in sections:  # Bounds a cycle of `inherit` options.
        if option not in section:
            section = sections.get(section.get("inherit", ""), {})
    return section.get(option)


def _get_core_clock_hz(sections: _Sections, name: str, ini_path: Path) -> float:
    with suppress(ValueError):
        if 0 < (clock_hz := float(_get_option(sections, name, "core_clock") or "")) < math.inf:
            return clock_hz
    raise MobilefitError(f"[{name}] in {ini_path} needs a positive core_clock, in Hz.")


def _parse_ini(ini_content: bytes, ini_path: Path) -> _Sections:
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read_string(ini_content.decode())
    except (configparser.Error, UnicodeDecodeError) as error:
        raise MobilefitError(f"{ini_path} is not a valid .ini file: {str(error).splitlines()[0]}") from error
    return {name: parser[name] for name in parser.sections()}
