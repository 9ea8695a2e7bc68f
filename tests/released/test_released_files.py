"""Files that 0.1.0 wrote, with its metrics for them. tests/cli/test_report.py opens its report.json."""

import json
import shutil
from pathlib import Path

import pytest

from mobilefit import api
from mobilefit.storage import get_home_directory

RELEASED = Path(__file__).parent
CHECKPOINT, MODEL = Path("out/pixel1/checkpoint.safetensors"), Path("out/pixel1/model.tflite")
MACS, PARAMS, TOP1, TABLE_MS = 227392, 3332, 99.375, 0.0975989


@pytest.fixture(autouse=True)
def output_directory():
    shutil.copytree(RELEASED / "pixel1", "out/pixel1")


def test_eval_reads_released_manifest(image_directory):
    assert api.eval(MODEL, data=image_directory).top1 == pytest.approx(TOP1, abs=1)


def test_export_recognizes_released_network(image_directory):
    original_bytes = MODEL.read_bytes()
    result = api.export(CHECKPOINT, target="pixel1", format="onnx", precision="float32", data=image_directory)
    assert (result.macs, result.params, result.accuracy.top1) == (MACS, PARAMS, TOP1)
    files = json.loads(MODEL.with_name("model.json").read_text())["files"]
    assert files.keys() == {MODEL.name, CHECKPOINT.name, "model.onnx"}
    assert MODEL.read_bytes() == original_bytes


def test_released_table_predicts_same_latency():
    shutil.copytree(RELEASED / "tables", get_home_directory() / "tables")
    inspection = api.inspect(CHECKPOINT, target="pixel1")
    assert (inspection.latency_source, inspection.latency_ms) == ("table", pytest.approx(TABLE_MS))


def test_report_computes_counts_missing_from_manifest():
    (row,) = api.report(["out"]).rows
    assert (row.score.top1, row.latency.source) == (TOP1, "published")
    assert row.macs == pytest.approx(MACS, rel=0.2)
