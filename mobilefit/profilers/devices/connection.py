"""Opens a target's transport, and connects to its device."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from mobilefit.profilers.devices.adb import AdbTransport
from mobilefit.profilers.devices.errors import DeviceAbsent
from mobilefit.profilers.devices.hardware import detect_hardware, select_cores, validate_device_model
from mobilefit.profilers.devices.session import DeviceSession, start_runner
from mobilefit.profilers.devices.ssh import SshTransport
from mobilefit.profilers.devices.transport import LocalTransport, Transport
from mobilefit.profilers.targets import Format, Target
from mobilefit.profilers.timing import Device, TimingConfig

_TRANSPORTS: dict[str, Callable[[Target, list[str] | None], Transport]] = {
    "local": LocalTransport,
    "adb": AdbTransport,
    "ssh": SshTransport,
}


@contextmanager
def open_transport(target: Target, transcript: list[str] | None = None) -> Iterator[Transport]:
    """The open transport of `target`. It appends every command and its output to `transcript`."""
    if target.transport == "none":
        raise DeviceAbsent(f"{target.name} has no transport, so there is no device to connect to.")
    with closing(_TRANSPORTS[target.transport](target, transcript)) as transport:
        transport.open()
        yield transport


@contextmanager
def connect(
    target: Target, format: Format, *, download: bool = False, config: TimingConfig | None = None
) -> Iterator[Device]:
    """The device of `target`, ready to time `format` files under `config`. `download` may fetch benchmark_model.

    Raises DeviceAbsent immediately if no such device is attached or configured, and otherwise another DeviceError.
    """
    with open_transport(target) as transport:
        hardware = detect_hardware(transport)
        validate_device_model(target, hardware)
        runner = start_runner(transport, hardware, format, download=download)
        cores = select_cores(transport, hardware)
        yield DeviceSession(transport, hardware, runner, cores, format, config or TimingConfig())
