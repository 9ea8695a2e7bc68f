"""The formats that came after 0.1.0, as they were first written, from the samples of tests/scenes.py."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from mobilefit import api
from mobilefit.execution.step_cache import open_step_cache
from mobilefit.networks.checkpoint import load_checkpoint
from mobilefit.training.trainer import TrainingState
from tests import scenes

RELEASED = Path(__file__).parent
FLOAT_ONNX = {"target": "pixel1", "format": "onnx", "precision": "float32"}
FUSED_TOP1, DETECTOR_MAP, FLOAT_DETECTOR_MAP = 100, 63.5, 64.0


def list_manifest_files():
    return json.loads(Path("out/pixel1/model.json").read_text())["files"].keys()


def test_fused_run_supports_eval_report_and_export(fusion_config):
    shutil.copytree(RELEASED / "fused", "out")
    table = fusion_config.with_name("pairs.csv")
    assert api.eval("out/pixel1/model.tflite", data=table).top1 == pytest.approx(FUSED_TOP1, abs=1)
    (target,) = api.report(["out"]).runs[0].result.targets
    assert [source.modality for source in target.fusion.sources] == ["photo", "sound", "tilt"]
    assert api.export("out/pixel1/checkpoint.safetensors", data=table, **FLOAT_ONNX).accuracy.top1 == FUSED_TOP1
    assert list_manifest_files() == {"model.tflite", "model.onnx", "checkpoint.safetensors"}


def test_detector_directory_supports_eval_and_export():
    shutil.copytree(RELEASED / "detector", "out")
    voc = scenes.write_voc(Path("voc"), train=64, test=40)
    assert api.eval("out/pixel1/model.tflite", data=voc).map == pytest.approx(DETECTOR_MAP, abs=2)
    accuracy = api.export("out/checkpoint.safetensors", data=voc, **FLOAT_ONNX).accuracy
    assert accuracy.map.map == pytest.approx(FLOAT_DETECTOR_MAP, abs=0.5)
    assert list_manifest_files() == {"model.tflite", "model.onnx"}


def test_comparison_is_rendered_again():
    stored = json.loads((RELEASED / "comparison.json").read_text())["rows"]
    rows = api.report([RELEASED / "comparison.json"], out="again.html").rows
    assert [(row.model, row.macs) for row in rows] == [(row["model"], row["macs"]) for row in stored]
    assert (rows[-2].score.top1, rows[-1].score.map) == (FUSED_TOP1, pytest.approx(DETECTOR_MAP, abs=0.1))


def test_unfinished_training_state_is_restored():
    directory = Path(shutil.copytree(RELEASED / "unfinished", "unfinished"))
    with open_step_cache(directory, json.loads((directory / "run.json").read_text())["inputs"], force=False) as cache:
        horizontal_flip, training = cache.read_step("mirror"), cache.read_step("Training")
    assert (horizontal_flip, type(training), training.steps_done) == (False, TrainingState, 4)
    start = load_checkpoint(RELEASED / "pixel1/checkpoint.safetensors")
    assert (training.network.graph.shapes, training.network.labels) == (start.graph.shapes, start.labels)
    assert training.optimizer and all(np.isfinite(array).all() for array in training.optimizer.values())
