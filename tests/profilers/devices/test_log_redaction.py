"""What the log of `devices check` discloses."""

from dataclasses import replace
from pathlib import Path

from mobilefit.profilers.devices.log_redaction import redact_log
from mobilefit.profilers.targets import find_target


def test_log_keeps_the_hardware_and_drops_identifiers():
    entries = [
        "$ adb devices -l\nList of devices attached\nFA6A1234 device model:Pixel device:sailfish\n",
        "$ adb -s FA6A1234 shell getprop",
        "[ro.product.model]: [Pixel]\n[ro.serialno]: [FA6A1234]\n[vendor.radio.imei]: [3520]\n[ro.soc.model]: [S1]",
        f"$ ssh -F {Path.home()}/config ada@board.example\nCPU part\t: 0xd08\nSerial\t: 10000000abcd",
    ]
    assert redact_log(entries, replace(find_target("rpi4"), host="ada@board.example")) == (
        "$ adb devices -l\nList of devices attached\n<redacted> device model:Pixel device:sailfish\n\n"
        "$ adb -s <redacted> shell getprop\n[ro.product.model]: [Pixel]\n[ro.soc.model]: [S1]\n"
        "$ ssh -F ~/config <redacted>\nCPU part\t: 0xd08\nSerial\t: <redacted>"
    )
