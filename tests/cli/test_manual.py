"""The docs' examples, run verbatim. A tiny checkpoint replaces pretrained weights."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import soundfile

from mobilefit import api
from mobilefit.data.datasets import open_dataset
from mobilefit.networks.zoo import ZOO
from mobilefit.profilers.targets import find_target
from mobilefit.search.fusion.config import read_config
from mobilefit.search.fusion.request import FusionRequest
from tests import samples
from tests.pages import ROOT, extract_code_blocks, extract_commands

DOCS = ROOT / "docs"


def save_code_block(page, language, name):
    (text,) = extract_code_blocks(DOCS / page, language)
    Path(name).write_text(text)
    return Path(name)


def execute_code_block(page, **namespace):
    (code,) = extract_code_blocks(DOCS / page, "python")
    exec(code, namespace)
    return namespace


@pytest.fixture
def small_dataset():
    return samples.write_images(Path("photos"), 15)


def test_getting_started_commands_run(mobilefit, tiny_checkpoint, small_dataset):
    inspect_command, fit_command, eval_command = extract_commands(DOCS / "start.md")
    assert mobilefit.run_json(*inspect_command)["latency_source"] == "simulated"
    substitutions = {"96": samples.PREPROCESS.size} | dict.fromkeys(ZOO, tiny_checkpoint)
    result = mobilefit.run_json(*(substitutions.get(token, token) for token in fit_command))
    assert result["targets"][0]["speedup"] >= 1.2 and result["data"]["val_images"] == 12
    assert mobilefit.run_json(*eval_command)["count"] == 12
    assert Path("first/report.html").exists()


def test_api_example_runs(tiny_checkpoint, small_dataset, monkeypatch, capfd):
    # Configured as a detached phone, the host needs no latency table.
    Path("devices.yaml").write_text("host: {transport: adb, published: pixel3}")
    model = api.Model(tiny_checkpoint)
    monkeypatch.setattr(api, "Model", lambda name, resolution: model)
    monkeypatch.setattr(api, "fit", partial(api.fit, fast=True, max_drop=100))
    execute_code_block("commands.md")
    *targets, (top1,) = map(str.split, capfd.readouterr().out.splitlines())
    assert [file for file, *_ in targets] == ["host/model.tflite", "pixel1/model.tflite"]
    assert all(float(speedup) >= 1.5 for _, speedup, _ in targets) and float(top1) > 50


def test_custom_model_imports_from_torch_and_onnx(mobilefit):
    from torch import nn

    module = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))
    execute_code_block("models.md", module=module)
    macs = 56 * 56 * 8 * 3 * 4 * 4 + 8 * 2
    in_onnx = api.export("from-torch/pixel1/model.tflite", target="host", format="onnx", precision="float32")
    in_onnx.file.rename("mine.onnx")
    assert mobilefit.run_json(*extract_commands(DOCS / "models.md")[0])["macs"] == macs


def test_composed_network_matches_in_yaml_and_python():
    in_yaml = api.inspect(save_code_block("zoo.md", "yaml", "net.yaml"))
    in_python = execute_code_block("zoo.md")["network"].build(96, 10)
    assert (in_yaml.macs, in_yaml.params) == (in_python.macs, in_python.params)


def test_devices_example_keeps_builtin_settings():
    save_code_block("devices.md", "yaml", "devices.yaml")
    board = find_target("rpi4")
    assert (board.host, board.python, board.threads) == ("pi@raspberrypi.local", "/home/pi/venv/bin/python", 4)


def test_dataset_csv_example_loads():
    Path("photos").mkdir()
    for label, name in enumerate(["0001", "0002"]):
        samples.generate_image(label, np.random.default_rng(0)).save(f"photos/{name}.jpg")
    dataset = open_dataset(save_code_block("data.md", "csv", "photos.csv"), 0)
    assert [(sample.path.name, sample.label) for sample in (*dataset.train, *dataset.val)] == [
        ("0001.jpg", "rose"),
        ("0002.jpg", "tulip"),
    ]


def test_fusion_example_loads():
    table, rng = save_code_block("fusion.md", "csv", "pairs.csv"), np.random.default_rng(0)
    header, row = table.read_text().splitlines()
    rows = [row.replace("001", f"{n:03}").replace("drill", ("drill", "saw")[n % 2]) for n in range(40)]
    table.write_text("\n".join([header, *rows]))
    for directory in "photos", "clips":
        Path(directory).mkdir()
    for image_path, clip, *_ in (row.split(",") for row in rows):
        samples.generate_image(0, rng).save(image_path)
        soundfile.write(clip, rng.normal(0, 0.1, 800), 4000)
    config = save_code_block("fusion.md", "yaml", "fusion.yaml")
    config.write_text(config.read_text().replace("extractor:", "weights: none, extractor:"))
    assert len(FusionRequest.from_config(read_config(config), 0).taps_by_modality) == 3
