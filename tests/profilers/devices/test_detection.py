"""Phone selection, hardware detection and thermal readings."""

from contextlib import nullcontext

import pytest

from mobilefit.errors import MobilefitError
from mobilefit.profilers.devices import add_device, connect, discovery, errors, list_devices
from mobilefit.profilers.devices.adb import Phone, parse_phones, select_phone
from mobilefit.profilers.devices.hardware import find_fast_cores, list_phone_masks, matches_device_model, parse_hardware
from mobilefit.profilers.devices.thermal import ThermalState, parse_dumpsys
from mobilefit.profilers.targets import load_built_in_targets

TARGETS = load_built_in_targets()
ADB_OUTPUT = """* daemon started successfully
List of devices attached
FA68W0301      device usb:1-2 product:marlin model:Pixel_XL device:marlin transport_id:1
a b;$(c)       device product:oriole model:Pixel_6 device:oriole transport_id:2
9A2            no permissions (user in plugdev group; are your udev rules wrong?); see [url] usb:1-3
"""


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ANDROID_SERIAL", raising=False)


def test_select_phone_matches_model_or_serial(monkeypatch):
    phones = parse_phones(ADB_OUTPUT)
    assert select_phone(TARGETS["pixel1"], phones).model == "Pixel XL"
    assert select_phone(TARGETS["pixel6"], phones).serial == "a b;$(c)"
    with pytest.raises(errors.SeveralDevices):
        select_phone(TARGETS["android"], phones)
    with pytest.raises(errors.WrongDevice, match="walleye or taimen"):
        select_phone(TARGETS["pixel2"], phones[:2])
    monkeypatch.setenv("ANDROID_SERIAL", "9A2")
    with pytest.raises(errors.DeviceUnavailable, match="udev"):
        select_phone(TARGETS["android"], phones)


def test_list_devices_reports_matching_targets(monkeypatch):
    monkeypatch.setattr(discovery, "list_phones", lambda: parse_phones(ADB_OUTPUT))
    assert [phone.targets for phone in list_devices().phones] == [
        ("pixel1", "android"),
        ("pixel6", "android"),
        (),
    ]


@pytest.mark.parametrize("name", ["pixel1", "rpi4"])
def test_connect_raises_device_absent_without_adb_or_host(name, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert list_devices().phones == ()
    with pytest.raises(errors.DeviceAbsent), connect(TARGETS[name], "tflite"):
        pass


def test_add_device_errors_leave_file_unchanged(tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "open_transport", nullcontext)
    monkeypatch.setattr(discovery, "detect_hardware", lambda transport: parse_hardware({}, {}, "Linux", "aarch64"))
    path = tmp_path / "devices.yaml"
    path.write_text("{host: {threads: 2}}")
    for name, message in [("host", "already exists"), ("../x", "invalid target name"), ("new", "Add this manually")]:
        with pytest.raises(MobilefitError, match=message):
            add_device(name)
    assert path.read_text() == "{host: {threads: 2}}"


@pytest.mark.parametrize(("model", "is_rpi4"), [("4 Model B", True), ("400", True), ("5 Model B", False)])
def test_parse_hardware_reads_board_model_from_device_tree(model, is_rpi4):
    files = {
        "/proc/device-tree/model": f"Raspberry Pi {model} Rev 1.4\0",
        "/proc/cpuinfo": "CPU part\t: 0xd08\n",
    }
    hardware = parse_hardware(files, {}, "Linux", "aarch64")
    assert (hardware.model, hardware.processor) == (f"Raspberry Pi {model}", "ARM part 0xd08")
    assert matches_device_model(TARGETS["rpi4"], hardware.codename) == is_rpi4


def test_find_fast_cores_uses_capacity_for_equal_clocks():
    cpu = "/sys/devices/system/cpu"
    files = {f"{cpu}/present": "0-3\n"} | {
        f"{cpu}/cpu{core}/cpufreq/cpuinfo_max_freq": "1800000\n" for core in range(4)
    }
    assert find_fast_cores(parse_hardware(files, {}, "Linux", "aarch64").core_speeds, 1) == ()
    files |= {f"{cpu}/cpu{core}/cpu_capacity": "1024\n" if core < 2 else "400\n" for core in range(4)}
    assert find_fast_cores(parse_hardware(files, {}, "Linux", "aarch64").core_speeds, 1) == (0, 1)


@pytest.mark.parametrize(
    ("speeds", "thread_count", "expected"),
    [
        ([280] * 3 + [855] * 4 + [1024], 1, [(3, 4, 5, 6, 7)]),
        ([160] * 4 + [498] * 2 + [1024] * 2, 1, [(6, 7), (4, 5, 6, 7)]),
        ([160] * 4 + [498] * 2 + [1024] * 2, 4, [(4, 5, 6, 7)]),
        ([1024] * 4, 1, []),
    ],
)
def test_list_phone_masks_avoids_single_core_mask(speeds, thread_count, expected):
    assert list_phone_masks(dict(enumerate(speeds)), thread_count) == expected


def test_select_phone_prefers_usb_to_wireless():
    serials = "192.0.2.1:5555", "adb-FA68-x1._adb-tls-connect._tcp", "FA68"
    phones = [Phone(serial, "device", "Pixel", "sailfish") for serial in serials]
    assert select_phone(TARGETS["pixel1"], phones, lambda phone: "FA68").serial == "FA68"


@pytest.mark.parametrize(
    ("implementer", "part", "expected"),
    [("0x41", "0xd4e", ("cortex-x3", 2.91)), ("0x51", "0x001", ("oryon", 2.91)), ("0x53", "0x001", None)],
)
def test_parse_hardware_identifies_fastest_core(implementer, part, expected):
    cpu, files = "/sys/devices/system/cpu", {"/proc/cpuinfo": ""}
    for index, (*ids, clock_khz) in enumerate([("0x41", "0xd46", 1704000), (implementer, part, 2914000)]):
        files["/proc/cpuinfo"] += f"processor\t: {index}\nCPU implementer\t: {ids[0]}\nCPU part\t: {ids[1]}\n\n"
        files[f"{cpu}/cpu{index}/cpufreq/cpuinfo_max_freq"] = f"{clock_khz}\n"
    assert parse_hardware(files | {f"{cpu}/present": "0-1"}, {}, "Linux", "aarch64").fastest_core == expected


def test_thermal_state_parsing_and_limits():
    assert parse_dumpsys("Can't find service: thermalservice", "  temperature: 405\n") == ThermalState(None, 40.5)
    assert parse_dumpsys("Thermal Status: 0\n", "  (UPDATES STOPPED)\n  temperature: 450\n") == ThermalState(0, None)
    readings = [
        ThermalState(),
        ThermalState(0, 39.9, 74),
        ThermalState(1),
        ThermalState(battery_c=40.5),
        ThermalState(board_c=80),
    ]
    assert [state.is_hot for state in readings] == [False, False, True, True, True]
