"""Reads a device's thermal state, and waits for it to cool down."""

import re
import time
from dataclasses import dataclass

from mobilefit.profilers.devices.errors import Throttled
from mobilefit.profilers.devices.transport import Transport
from mobilefit.profilers.timing import TimingConfig
from mobilefit.progress import logger

_BATTERY_LIMIT_C = 40.0
_BOARD_LIMIT_C = 75.0  # A Raspberry Pi starts to throttle at 80 C.
_BOARD_SENSOR_PATH = "/sys/class/thermal/thermal_zone0/temp"


@dataclass(frozen=True)
class ThermalState:
    """Temperatures are in degrees Celsius. A field is None if the device does not report it."""

    thermal_status: int | None = None  # Android's throttling level. 0 is no throttling.
    battery_c: float | None = None
    board_c: float | None = None

    @property
    def is_hot(self) -> bool:
        exceeds_limit = (self.battery_c or 0) >= _BATTERY_LIMIT_C or (self.board_c or 0) >= _BOARD_LIMIT_C
        return bool(self.thermal_status) or exceeds_limit

    def __str__(self) -> str:
        templates = "thermal status {}", "battery {:.1f} C", "processor {:.1f} C"
        readings = zip(templates, (self.thermal_status, self.battery_c, self.board_c), strict=True)
        return ", ".join(text.format(value) for text, value in readings if value is not None) or "no sensor read"


def parse_dumpsys(thermal_output: str, battery_output: str) -> ThermalState:
    status = re.search(r"^Thermal Status: (\d+)", thermal_output, re.M)
    is_stale = "UPDATES STOPPED" in battery_output
    decidegrees = None if is_stale else re.search(r"^ +temperature: (-?\d+)", battery_output, re.M)
    return ThermalState(int(status[1]) if status else None, int(decidegrees[1]) / 10 if decidegrees else None)


def read_thermal_state(transport: Transport) -> ThermalState:
    target = transport.target
    if target.transport == "adb":
        thermal, battery = transport.execute([["dumpsys", "thermalservice"], ["dumpsys", "battery"]], target.timeout_s)
        return parse_dumpsys(thermal.output, battery.output)
    if target.transport == "ssh":
        millidegrees = transport.read_system_files([_BOARD_SENSOR_PATH]).get(_BOARD_SENSOR_PATH, "").strip()
        return ThermalState(board_c=int(millidegrees) / 1000 if millidegrees.isdecimal() else None)
    return ThermalState()  # Desktop processors run at full speed well above _BOARD_LIMIT_C.


def wait_until_cool(transport: Transport, config: TimingConfig) -> None:
    """Poll `transport` every `config.pause_s`. Raises Throttled after `config.cooldown_timeout_s`."""
    deadline = time.monotonic() + config.cooldown_timeout_s
    while (state := read_thermal_state(transport)).is_hot:
        if time.monotonic() > deadline:
            raise Throttled(
                f"{transport.target.name} is still hot after {config.cooldown_timeout_s:.0f} s ({state}). "
                "Let it cool down out of its case with the screen off, then run the same command again."
            )
        logger.info(f"Waiting for {transport.target.name} to cool down ({state})")
        time.sleep(config.pause_s)
