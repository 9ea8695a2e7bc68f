"""The commands on Ethos-U targets, against the real Vela."""

import csv
import hashlib
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from mobilefit.deploy import fit
from mobilefit.networks.blocks import ConvBlock
from mobilefit.networks.checkpoint import serialize_checkpoint
from tests.samples import TINY, randomize_all_weights

U55 = "--target", "ethos-u55"


def run_vela(model_path, output_directory):
    """The summary row and the compiled bytes from Vela's own command line, with ethos-u55's documented options."""
    options = "--config Arm/vela.ini --accelerator-config ethos-u55-128 --system-config Ethos_U55_High_End_Embedded"
    command = [sys.executable, "-m", "ethosu.vela", model_path, *options.split(), "--memory-mode", "Shared_Sram"]
    subprocess.run([*command, "--output-dir", output_directory], check=True, capture_output=True)
    (summary_path,) = output_directory.glob("*_summary_*.csv")
    (summary,) = csv.DictReader(summary_path.read_text().splitlines())
    return summary, (output_directory / "model_vela.tflite").read_bytes()


def test_export_writes_vela_file_and_metrics(mobilefit, tiny_checkpoint, image_directory, tmp_path):
    export = "export", tiny_checkpoint, *U55, "--data", image_directory, "--fast"
    result = mobilefit.run_json(*export)
    summary, expected_content = run_vela(result["file"], tmp_path)
    cycles, compiled_path = float(summary["cycles_total"]), Path(result["compiled_file"])
    assert (compiled_path, compiled_path.read_bytes()) == (Path("out/ethos-u55/model_vela.tflite"), expected_content)
    assert (result["npu"]["cycles"], result["npu"]["sram_bytes"]) == (cycles, 1024 * float(summary["sram_memory_used"]))
    assert result["latency_source"] == "compiler"
    assert result["latency_ms"] == pytest.approx(1000 * float(summary["inference_time"]))
    entries = json.loads(Path("out/ethos-u55/model.json").read_text())["files"]
    assert entries["model.tflite"]["latency"]["npu"] == result["npu"]
    assert entries["model_vela.tflite"]["sha256"] == hashlib.sha256(expected_content).hexdigest()

    assert f"{cycles:,.0f} cycles" in mobilefit.run_text("inspect", result["file"], *U55)
    assert "is compiled for an Ethos-U NPU" in mobilefit.run_failing("eval", compiled_path, "--data", image_directory)
    compiled_path.write_bytes(b"edited")
    assert "model_vela.tflite is not the file" in mobilefit.run(*export)[2]


def test_export_removes_stale_compiled_file(mobilefit, tiny_checkpoint, image_directory):
    export = "export", tiny_checkpoint, "--target", "board"
    Path("devices.yaml").write_text("board: {npu: ethos-u65-512}")
    assert "estimated by the Vela compiler" in mobilefit.run_text(*export, "--data", image_directory, "--fast")
    Path("devices.yaml").write_text("board: {transport: local, precision: float32}")
    mobilefit.run_json(*export, "--format", "onnx")
    assert Path("out/board/model_vela.tflite").exists()
    mobilefit.run_json(*export, "--force")
    assert not Path("out/board/model_vela.tflite").exists()
    assert json.loads(Path("out/board/model.json").read_text())["files"].keys() == {"model.tflite", "model.onnx"}


def test_fit_meets_speedup_in_compiler_cycles(mobilefit, tiny_checkpoint, image_directory, tmp_path):
    options = tiny_checkpoint, *U55, "--data", image_directory, "--fast", "--max-drop", 20
    (target,) = mobilefit.run_json("fit", *options, "--speedup", 1.2)["targets"]
    unpruned = mobilefit.run_json("export", *options, "--out", "unpruned")
    summary, expected_content = run_vela("out/ethos-u55/model.tflite", tmp_path)
    cycles, (original, _, fitted) = float(summary["cycles_total"]), target["models"]
    assert Path("out/ethos-u55/model_vela.tflite").read_bytes() == expected_content
    assert fitted["latency"]["npu"]["cycles"] == sum(block["cycles"] for block in fitted["blocks"]) == cycles
    assert 1.2 <= target["speedup"] == pytest.approx(unpruned["npu"]["cycles"] / cycles, rel=0.03)
    assert (target["cost_source"], target["budget_verdict"], original["latency"]) == ("compiler", "unverified", None)
    for name in ("report.html", "report.md"):
        assert "cycles" in (text := Path("out", name).read_text("utf-8")) and "estimated by the Vela compiler" in text
    *_, row = csv.DictReader(Path("out/report.csv").read_text("utf-8-sig").splitlines())
    assert (row["latency_source"], int(row["cycles"])) == ("compiler", cycles)
    assert "compiler" in mobilefit.run_text("report", "out")


def test_inspect_and_report_use_target_settings(mobilefit, tiny_checkpoint):
    Path("devices.yaml").write_text("board: {npu: ethos-u55-32, clock_ghz: 0.1, memory_mode: Sram_Only}")
    inspection = mobilefit.run_json("inspect", tiny_checkpoint, "--target", "board")
    usage = inspection["npu"]
    assert (usage["accelerator"], usage["memory_mode"]) == ("ethos-u55-32", "Sram_Only")
    assert inspection["latency_ms"] == pytest.approx(usage["cycles"] / 1e5)
    for parts in ("stages", "blocks", "npu_layers"):
        assert sum(part["cycles"] for part in inspection[parts]) == usage["cycles"]
    comparison = mobilefit.run_json("report", tiny_checkpoint, "--target", "board", "--precision", "int8,float32")
    int8_row, float_row = comparison["rows"]
    assert int8_row["latency"]["npu"] == usage
    assert "runs only int8 tflite" in float_row["failure"]


def test_fit_rejects_cpu_fallback_before_training(mobilefit, tiny_network, image_directory, monkeypatch):
    monkeypatch.setattr(fit, "build_search_context", lambda *_: pytest.fail("training started"))
    graph = randomize_all_weights(replace(TINY, stem=ConvBlock(16, kernel=11, stride=4)).build(32, 4))
    Path("wide.safetensors").write_bytes(serialize_checkpoint(replace(tiny_network, graph=graph)))
    status, _, stderr = mobilefit.run("fit", "wide.safetensors", *U55, "--data", image_directory, "--speedup", 2)
    assert status == 1
    assert "Conv 'stem.conv' (11x11, stride 4) cannot run on the NPU" in stderr


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("export", "--format", "onnx"), "runs only int8 tflite files, not int8 onnx"),
        (("inspect", "--precision", "float16"), "not float16 tflite"),
        (("fit", "--data", "absent", "--precision", "float32"), "not float32 tflite"),
        (("export", "ssdlite_mobilenet_v2", "--weights", "none", "--postprocess"), "would fall back to the CPU"),
        (("profile", "--merge", "table.json"), "takes its latency from Vela"),
    ],
)
def test_unsupported_requests_are_rejected(mobilefit, arguments, expected):
    assert expected in mobilefit.run_failing(*arguments, *U55)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("npu: ethos-u55-100", "has npu 'ethos-u55-100'. Vela supports ethos-u55-32, "),
        ("system_config: Fast", "has system_config 'Fast'. vela.ini defines Ethos_U55_Deep_Embedded, "),
        ("system_config: Ethos_U65_High_End", "starts with Ethos_U55 for an Ethos-U55"),
        ("memory_mode: Big", "has memory_mode 'Big'. vela.ini defines Sram_Only, "),
        ("vela_config: absent.ini", "Cannot read"),
        ("vela_config: devices.yaml", "is not a valid .ini file"),
    ],
)
def test_invalid_settings_are_rejected(mobilefit, setting, expected):
    Path("devices.yaml").write_text(f"ethos-u55: {{{setting}}}")
    assert expected in mobilefit.run_failing("export", *U55)


def test_missing_extra_is_reported(mobilefit, monkeypatch):
    monkeypatch.setitem(sys.modules, "ethosu", None)
    assert 'pip install "mobilefit[ethos]"' in mobilefit.run_failing("export", *U55)
