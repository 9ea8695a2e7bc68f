"""Which files an export may replace."""

import errno
import hashlib
import json
import os
from dataclasses import asdict
from pathlib import Path

import pytest

from mobilefit.export import bundle
from mobilefit.export.lowering import Lowering
from mobilefit.export.model_writer import write_model
from mobilefit.networks.checkpoint import serialize_checkpoint

DIRECTORY = Path("out/host")
OTHER_NETWORK = ("--resolution", 40)


def get_listed_precisions():
    """The precision of each file in the manifest, after verifying the hashes and that no other file exists."""
    manifest = json.loads((DIRECTORY / "model.json").read_text())
    files, app_files = manifest["files"], manifest["app_files"]
    for name, entry in (files | app_files).items():
        assert hashlib.sha256((DIRECTORY / name).read_bytes()).hexdigest() == entry["sha256"]
    assert {path.name for path in DIRECTORY.iterdir()} == {*files, *app_files, "model.json", "labels.txt"}
    for format in "tflite", "onnx":
        assert any(format in name.lower() for name in app_files) == (f"model.{format}" in files)
    return {name: entry.get("precision") for name, entry in files.items()}


def test_same_network_accumulates_files_in_manifest(mobilefit, float_export):
    mobilefit.run_text(*float_export)
    mobilefit.run_text(*float_export, "--format", "onnx")
    assert get_listed_precisions() == {"model.tflite": "float32", "model.onnx": "float32"}
    mobilefit.run_text(*float_export, "--precision", "float16")
    assert get_listed_precisions() == {"model.tflite": "float16", "model.onnx": "float32"}


@pytest.mark.parametrize("change", [OTHER_NETWORK, ("--mean", 0.5), ("--uint8-input",)])
def test_different_network_needs_force_and_removes_stale_files(mobilefit, float_export, change):
    mobilefit.run_text(*float_export, "--format", "onnx")
    message = mobilefit.run_failing(*float_export, *change)
    assert all(part in message for part in ("different network", "--force", "model.onnx"))
    mobilefit.run_text(*float_export, *change, "--force")
    assert get_listed_precisions() == {"model.tflite": "float32"}


@pytest.mark.parametrize("exported_before", [False, True])
@pytest.mark.parametrize(
    "name", ["model.tflite", "model.onnx", "model.json", "labels.txt", "checkpoint.safetensors", "run_tflite.py"]
)
def test_user_file_with_reserved_name_needs_force(mobilefit, float_export, name, exported_before):
    DIRECTORY.mkdir(parents=True)
    if exported_before:
        mobilefit.run_text(*float_export)
    (DIRECTORY / name).write_text("{}")
    assert name in mobilefit.run_failing(*float_export)
    mobilefit.run_text(*float_export, "--force")
    assert get_listed_precisions() == {"model.tflite": "float32"}


def test_legacy_bundle_opens_and_accepts_new_files(mobilefit, float_export, tiny_network, image_directory):
    DIRECTORY.mkdir(parents=True)
    content = write_model(tiny_network.graph, Lowering("tflite", "float32"))
    manifest = {
        "format_version": 1,
        "name": "tiny",
        "network": tiny_network.fingerprint,
        "preprocess": asdict(tiny_network.preprocess),
        "files": {"model.tflite": {"sha256": hashlib.sha256(content).hexdigest(), "precision": "float32"}},
        "labels": tiny_network.labels,
    }
    (DIRECTORY / "model.json").write_text(json.dumps(manifest))
    (DIRECTORY / "model.tflite").write_bytes(content)
    assert mobilefit.run_json("eval", DIRECTORY / "model.tflite", "--data", image_directory)["top1"] > 85
    mobilefit.run_text(*float_export, "--format", "onnx")
    assert get_listed_precisions() == {"model.tflite": "float32", "model.onnx": "float32"}
    assert (DIRECTORY / "model.tflite").read_bytes() == content


def test_force_preserves_unrelated_files(mobilefit, float_export):
    mobilefit.run_text(*float_export)
    (DIRECTORY / "notes.txt").write_text("mine")
    mobilefit.run_text(*float_export, *OTHER_NETWORK, "--force")
    assert (DIRECTORY / "notes.txt").read_text() == "mine"
    (DIRECTORY / "model.onnx").mkdir()
    assert "model.onnx is not a file" in mobilefit.run_failing(*float_export, "--force")


def test_source_checkpoint_is_never_deleted(mobilefit, tiny_network):
    bundle.write_bundle(
        DIRECTORY, tiny_network, {bundle.CHECKPOINT_FILE: (serialize_checkpoint(tiny_network), {})}, force=False
    )
    export = ("export", DIRECTORY / bundle.CHECKPOINT_FILE, "--target", "host", "--precision", "float32")
    mobilefit.run_text(*export)
    assert get_listed_precisions() == {bundle.CHECKPOINT_FILE: None, "model.tflite": "float32"}
    assert "would delete" in mobilefit.run_failing(*export, "--uint8-input", "--force")


def test_full_disk_preserves_previous_export(mobilefit, float_export, monkeypatch):
    mobilefit.run_text(*float_export)

    def raise_for_large_file(descriptor):
        if os.fstat(descriptor).st_size > 10_000:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_for_large_file)
    message = mobilefit.run_failing(*float_export, *OTHER_NETWORK, "--force")
    assert "No space left" in message
    assert "-partial-" not in message


def test_export_is_deterministic(mobilefit, tiny_checkpoint, image_directory):
    export = ("export", tiny_checkpoint, "--target", "host", "--data", image_directory, "--fast")
    first, second = (
        Path(mobilefit.run_json(*export, "--out", directory)["file"]).read_bytes() for directory in ("one", "two")
    )
    assert first == second
