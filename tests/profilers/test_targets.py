"""Parsing and validating devices.yaml."""

from pathlib import Path

import pytest

from mobilefit.errors import MobilefitError
from mobilefit.profilers.targets import find_target, load_targets


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_load_targets_returns_built_in_targets():
    targets = load_targets()
    assert set(targets) == {
        *("host", "android", "android-low", "android-mid", "android-high", "rpi4", "rpi5"),
        *(f"pixel{number}" for number in (1, 2, 3, 6, 7, 8, 9)),
        *(f"galaxy-{model}" for model in ("s23", "s24", "s25", "a54", "a03s")),
        *(f"ethos-u{number}" for number in (55, 65, 85)),
    }
    backends = [targets[name].backend for name in ("pixel3", "rpi5", "pixel8", "android", "ethos-u55")]
    assert backends == ["armv8", "dotprod", "i8mm", "dotprod", "ethos"]
    pixel = targets["pixel1"]
    assert (pixel.transport, pixel.format, pixel.precision, pixel.threads) == ("adb", "tflite", "int8", 1)
    assert (pixel.models, pixel.published) == (("sailfish", "marlin"), "pixel1")


def test_default_file_overrides_settings_and_adds_targets():
    Path("devices.yaml").write_text(
        "pixel1:\n  threads: 2\n  cores: [3, 2]\n"
        "007:\n  transport: adb\n  serial: 0123\n  onnxruntime_version: 1.20\n  description: no\n"
    )
    pixel, added = find_target("pixel1"), find_target("007")
    assert (pixel.threads, pixel.cores, pixel.published) == (2, (2, 3), "pixel1")
    assert (added.serial, added.onnxruntime_version, added.description) == ("0123", "1.20", "no")


def test_explicit_file_replaces_default_and_resolves_relative_paths(tmp_path):
    Path("devices.yaml").write_text("pixel1:\n  threads: 2\n")
    Path("team").mkdir()
    Path("team/shared.yaml").write_text("pixel1:\n  benchmark_model: bin/program\npixel2:\n  benchmark_model: litert\n")
    targets = load_targets(Path("team/shared.yaml"))
    assert (targets["pixel1"].threads, targets["pixel1"].benchmark_model) == (1, tmp_path / "team/bin/program")
    assert targets["pixel2"].benchmark_model == "litert"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_load_targets_accepts_windows_encodings(encoding):
    Path("devices.yaml").write_bytes("host:\r\n  description: Café\r\n  delegate: GPU\r\n".encode(encoding))
    assert (find_target("host").description, find_target("host").delegate) == ("Café", "gpu")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("host:\n  thraeds: 2", "line 2: unknown setting 'thraeds'. Did you mean 'threads'?"),
        ("host:\n  threads: 2\n  threads: 3", "line 3: 'threads' is already on line 2"),
        ("host:\n  threads: 2\nhost:\n  format: onnx", "line 3: 'host' is already on line 1"),
        ("host:\n  threads: two", "line 2: threads: expected an integer from 1 to 256, not 'two'"),
        ("host:\n  threads: 0", "line 2: threads: expected an integer"),
        ("host:\n  threads: [1]", "line 2: threads: expected one value"),
        ("host:\n  threads:", "line 2: threads: has no usable value"),
        ("host:\n  format: tflte", "Did you mean 'tflite'?"),
        ("host:\n  cores: f0", "such as [2, 3]"),
        ("host:\n  cores: []", "List a core for each thread"),
        ("host:\n  tflite_version: latest", "a version such as 2.14"),
        ("host:\n  integer_only: true\n  precision: float32", "line 1: host is integer_only"),
        ("host:\n  serial: abc", "needs `transport: adb`"),
        ("mine:\n  core: cortex-a76", "line 1: mine needs both `core:` and `clock_ghz:`"),
        ("mine:\n  core: cortex_a76\n  clock_ghz: 2", "Did you mean 'cortex-a76'?"),
        ("mine:\n  core: cortex-a76\n  clock_ghz: 2400", "line 3: clock_ghz: expected a number from 0.01 to 10"),
        ("pixel1:\n  published: pixel10", "line 2: published: 'pixel10' is not allowed"),
        ("pixel8:\n  npu: ethos-u55-128", "Remove its `core:` and `transport:`"),
        ("pixel8:\n  memory_mode: Shared_Sram", "needs an `npu:`"),
        ("pixl1:\n  threads: 2", "line 1: the new target 'pixl1' needs `transport:`"),
        ("pixl1:\n  threads: 2", "Did you mean 'pixel1'?"),
        ("host:\nthreads: 2", "line 2: expected the settings of 'threads'"),
        ("host:\n\tthreads: 2", "line 2"),
        ("- host", "line 1: expected target names"),
        ("../up:\n  transport: adb", "invalid target name"),
        ("My Phone:\n  transport: adb", "'my-phone'"),
        ("nul:\n  transport: adb", "Windows reserves it"),
        pytest.param("[" * 5000, "not readable YAML", id="nested"),
        pytest.param("#" * 300_000, "too large", id="large"),
    ],
)
def test_invalid_file_reports_line_and_cause(text, message):
    Path("devices.yaml").write_text(text)
    with pytest.raises(MobilefitError, match=r"devices\.yaml") as error:
        load_targets()
    assert message in str(error.value)


def test_unknown_target_or_missing_file_raises():
    with pytest.raises(MobilefitError, match="Did you mean 'pixel1'"):
        find_target("Pixel 1")
    with pytest.raises(MobilefitError, match="Cannot read"):
        load_targets(Path("missing.yaml"))
