"""Connects to physical devices, and times or runs model files on them."""

from mobilefit.profilers.devices.connection import connect
from mobilefit.profilers.devices.diagnostics import DeviceCheck, check_device
from mobilefit.profilers.devices.discovery import AddedDevice, DeviceList, add_device, list_devices
from mobilefit.profilers.devices.errors import DeviceAbsent, DeviceError, WrongDevice
from mobilefit.profilers.devices.output_check import check_outputs

__all__ = [
    "AddedDevice",
    "DeviceAbsent",
    "DeviceCheck",
    "DeviceError",
    "DeviceList",
    "WrongDevice",
    "add_device",
    "check_device",
    "check_outputs",
    "connect",
    "list_devices",
]
