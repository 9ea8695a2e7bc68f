import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mobilefit import api
from mobilefit.cli import main
from mobilefit.networks.builder import randomize_weights
from mobilefit.networks.checkpoint import load_checkpoint, serialize_checkpoint
from mobilefit.networks.network import Network
from mobilefit.progress import logger
from mobilefit.training import resumable
from tests import samples


@pytest.fixture
def untrained_checkpoint():
    network = Network(
        "tiny", randomize_weights(samples.TINY.build(32, 2)), samples.PREPROCESS, ("a", "b"), trained=False
    )
    Path("untrained.safetensors").write_bytes(serialize_checkpoint(network))
    return "untrained.safetensors"


def test_train_from_scratch_matches_exported_accuracy(untrained_checkpoint, image_directory):
    result = api.train(untrained_checkpoint, data=image_directory, out="trained.safetensors", epochs=8)
    network = load_checkpoint(result.checkpoint)
    assert (network.labels, network.trained, result.epochs, result.count) == (samples.CLASSES, True, 8, 160)
    model_path = api.export(result.checkpoint, target="host", precision="float32").file
    assert api.eval(model_path, data=image_directory).top1 == result.top1 > 85
    with pytest.raises(api.MobilefitError, match="force=True"):
        api.train(untrained_checkpoint, data=image_directory, out="trained.safetensors")


def test_train_distills_unlabelled_images_and_reports_agreement(
    untrained_checkpoint, tiny_checkpoint, image_directory, capsys
):
    Path("flat").mkdir()
    for path in image_directory.glob("train/*/*"):
        shutil.copy(path, f"flat/{path.parent.name}{path.name}")
    with pytest.raises(api.MobilefitError, match="`teacher`"):
        api.train(untrained_checkpoint, data="flat", out="student.safetensors")
    command = f"train {untrained_checkpoint} --teacher {tiny_checkpoint} --data flat --epochs 8"
    with pytest.raises(SystemExit) as exit_info:
        main([*command.split(), "--out", "student.safetensors"])
    assert exit_info.value.code == 0
    stdout = capsys.readouterr().out
    assert "top-1" not in stdout
    assert float(stdout.partition("teacher ")[2].partition("%")[0]) > 60


def test_train_disables_flips_if_class_depends_on_direction(tiny_checkpoint, untrained_checkpoint, capsys):
    rng = np.random.default_rng(0)
    for index in range(80):
        ramp = np.linspace(40, 200, 40)[None, :: 1 if index % 2 else -1, None] + rng.normal(0, 20, (40, 40, 3))
        (directory := Path("arrows", "left" if index % 2 else "right")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(ramp.clip(0, 255).astype(np.uint8)).save(directory / f"{index}.png")
    assert api.train(tiny_checkpoint, data="arrows", out="arrows.safetensors", epochs=4).top1 > 90
    assert "random flips are disabled" in capsys.readouterr().err
    assert api.train(untrained_checkpoint, data="arrows", out="scratch.safetensors", epochs=20).top1 > 90


def test_interrupted_training_resumes_to_same_weights(untrained_checkpoint, image_directory, monkeypatch):
    options = {"data": image_directory, "epochs": 2}
    expected = api.train(untrained_checkpoint, out="uninterrupted.safetensors", **options).checkpoint.read_bytes()
    monkeypatch.setattr(resumable, "train_resumably", partial(resumable.train_resumably, save_interval_s=1e-9))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(logger, "filters", [lambda record: not record.getMessage().startswith("Training") or 1 / 0])
        api.train(untrained_checkpoint, out="resumed.safetensors", **options)
    with pytest.raises(api.MobilefitError, match="other options"):
        api.train(untrained_checkpoint, out="resumed.safetensors", seed=1, **options)
    assert api.train(untrained_checkpoint, out="resumed.safetensors", **options).checkpoint.read_bytes() == expected
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize(
    "options", [{"epochs": 0}, {"learning_rate": -1}, {"time_limit": 0}, {"seed": -1}, {"out": "."}, {"out": "a.onnx"}]
)
def test_train_rejects_invalid_options(untrained_checkpoint, image_directory, options):
    with pytest.raises(api.MobilefitError, match=f"`{next(iter(options))}`"):
        api.train(untrained_checkpoint, data=image_directory, **{"out": "a.safetensors", **options})
