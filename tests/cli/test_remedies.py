"""A message's hint is an option that its command accepts, and that works."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

from mobilefit import api
from mobilefit.data.images import load_batch
from mobilefit.export.runtimes import write_float_model
from tests.importers.onnx_models import OnnxBuilder
from tests.samples import CLASSES, PREPROCESS, write_images
from tests.scenes import write_fusion_dataset

NORMALIZATION = "--mean", ",".join(map(str, PREPROCESS.mean)), "--std", ",".join(map(str, PREPROCESS.std))


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("hints"), 15)


def test_diverged_training_advises_a_lower_learning_rate(mobilefit, tiny_checkpoint, images):
    options = "--data", images, "--out", "trained.safetensors", "--epochs", 2, "--no-mirror"
    status, _, stderr = mobilefit.run("train", tiny_checkpoint, *options, "--learning-rate", 1e30)
    assert status == 1 and "Training diverged" in stderr
    assert re.findall(r"--[\w-]+", stderr.partition("Error: ")[2]) == ["--learning-rate"]
    mobilefit.run_text("train", tiny_checkpoint, *options, "--learning-rate", 1e-3)


def test_diverged_fusion_advises_its_configuration(mobilefit, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "stack", lambda *args, stack=torch.stack, **kwargs: stack(*args, **kwargs) * torch.nan)
    status, _, stderr = mobilefit.run("fuse", write_fusion_dataset(tmp_path, 60), "--target", "pixel1", "--fast")
    message = stderr.partition("Error: ")[2]
    assert status == 1 and "Training diverged" in message and "fusion.yaml" in message and "--epochs" not in message


def test_inspect_of_an_int8_file_with_data_advises_to_omit_it(mobilefit, images):
    builder = OnnxBuilder()

    def add_qdq(x):
        return builder.DequantizeLinear(builder.QuantizeLinear(x, 0.05, np.int8(0)), 0.05, np.int8(0))

    logits = builder.Flatten(add_qdq(builder.Conv(add_qdq("x"), builder.make_weights(5, 3, 8, 8))))
    file = api.export(builder.save(logits, Path("qdq.onnx")), target="pixel1").file
    message = mobilefit.run_failing("inspect", file, "--data", images)
    assert "already quantized" in message and "omit --data" in message
    mobilefit.run_text("inspect", file)


def test_teacher_without_normalization_takes_it_after_its_name(mobilefit, tiny_network, tiny_checkpoint, images):
    Path("teacher.tflite").write_bytes(write_float_model(tiny_network.graph))
    Path("labels.txt").write_text("\n".join(CLASSES))
    command = "train", tiny_checkpoint, "--data", images, "--out", "student.safetensors", "--epochs", 1, "--teacher"
    assert "as in --teacher teacher.tflite,mean=" in mobilefit.run_failing(*command, "teacher.tflite")
    mobilefit.run_text(*command, "teacher.tflite,mean={1},std={3},labels=labels.txt".format(*NORMALIZATION))


def test_report_applies_its_model_options_to_an_imported_source(mobilefit, images):
    batches = (load_batch(sorted((images / name).iterdir()), PREPROCESS) for name in CLASSES)
    colors = torch.tensor(np.array([PREPROCESS.normalize(pixels).mean((0, 2, 3)) for pixels in batches]))
    nearest_color = torch.nn.Linear(3, 4)
    nearest_color.load_state_dict({"weight": colors, "bias": -colors.square().sum(1) / 2})
    layers = torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), nearest_color
    torch.export.save(torch.export.export(torch.nn.Sequential(*layers), (torch.zeros(1, 3, 32, 32),)), "mine.pt2")
    Path("labels.txt").write_text("\n".join(CLASSES))
    command = "report", "mine.pt2", "--target", "pixel1", "--precision", "float32", "--data", images
    assert "Pass --mean and --std" in mobilefit.run_failing(*command)
    (row,) = mobilefit.run_json(*command, *NORMALIZATION, "--labels", "labels.txt")["rows"]
    assert row["score"]["top1"] > 90
