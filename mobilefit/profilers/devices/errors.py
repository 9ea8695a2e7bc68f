"""Device errors. Their class names are documented in docs/devices.md."""

from mobilefit.errors import MobilefitError


class DeviceError(MobilefitError):
    """The base class of all device errors."""


class DeviceAbsent(DeviceError):
    """No such device is attached or configured, so only a stored table or a simulation can give a latency."""


class DeviceUnavailable(DeviceError):
    """The device is attached or configured, but unauthorized, offline or unreachable."""


class SeveralDevices(DeviceError):
    """More than one attached phone matches the target."""


class WrongDevice(DeviceError):
    """The attached device matches none of the target's `models`."""


class EmulatedDevice(DeviceError):
    """The device is emulated, so its latencies do not represent hardware."""


class DeviceLost(DeviceError):
    """The connection closed during a command."""


class ProgramUnavailable(DeviceError):
    """No runtime or benchmark program is available to run models."""


class CoresUnavailable(DeviceError):
    """The requested cores cannot be identified or used."""


class RunFailed(DeviceError):
    """The runner failed, or ignored an option."""


class RunHung(RunFailed):
    """A run exceeded its timeout."""


class UnreadableLog(RunFailed):
    """The runner's output contains no valid result."""


class Throttled(DeviceError):
    """The device is too hot to time, or did not cool down within the timeout."""


class WrongOutputs(DeviceError):
    """The device's outputs differ from the host's by more than the tolerance."""
