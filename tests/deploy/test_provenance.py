import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from mobilefit import api
from mobilefit.data.datasets import open_dataset
from mobilefit.data.provenance import EMPTY_PROVENANCE
from mobilefit.deploy.fit_request import FitRequest
from mobilefit.errors import MobilefitError
from mobilefit.networks.checkpoint import load_checkpoint, serialize_checkpoint
from mobilefit.search.options import Constraints, SearchOptions
from tests import samples
from tests.data.copies import list_scenes, write_scene, write_scene_classes

FLOAT = {"target": "pixel1", "precision": "float32"}
RELEASED_CHECKPOINT = Path(__file__).parents[1] / "released/pixel1/checkpoint.safetensors"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return samples.write_images(tmp_path_factory.mktemp("unsplit"), 15, seed=5)


@pytest.fixture(scope="module")
def checkpoint(data, tiny_checkpoint, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOBILEFIT_HOME", str(tmp_path_factory.mktemp("home")))
        return api.train(
            tiny_checkpoint, data=data, out=tmp_path_factory.mktemp("t") / "t.safetensors", epochs=1
        ).checkpoint


def test_record_has_no_path_and_does_not_change_the_fingerprint(checkpoint, data):
    network = load_checkpoint(checkpoint)
    without_record = replace(network, provenance=EMPTY_PROVENANCE)
    assert network.fingerprint == without_record.fingerprint
    assert data.name.encode() not in checkpoint.read_bytes()
    assert checkpoint.stat().st_size - len(serialize_checkpoint(without_record)) < 60 * 70


@pytest.mark.parametrize("role", ["original", "parent"])
def test_other_seed_holds_out_the_original_images(checkpoint, tiny_network, data, role):
    networks = [load_checkpoint(checkpoint)] if role == "original" else [tiny_network, load_checkpoint(checkpoint)]
    request = FitRequest.from_options(networks, data, Constraints(speedup=1.2), SearchOptions(seed=1))
    assert request.dataset.val == open_dataset(data, 0).val != open_dataset(data, 1).val


def test_student_inherits_the_record_of_its_teacher(checkpoint, tiny_checkpoint, data):
    other = samples.write_images(Path("other"), 5, seed=6)
    student = api.train(tiny_checkpoint, teacher=checkpoint, data=other, out="s.safetensors", epochs=1).checkpoint
    assert open_dataset(data, 1, load_checkpoint(student).provenance).val == open_dataset(data, 0).val


def test_export_eval_and_report_score_only_held_out_images(checkpoint, data):
    exported = api.export(checkpoint, data=data, seed=1, out="out", **FLOAT)
    evaluation = api.eval(exported.file, data=data)
    assert (evaluation.count, evaluation.top1) == (12, exported.accuracy.top1)
    assert "Split: all the data, 12 of 60 images; 48 left out" in "\n".join(evaluation.format_lines())
    comparison = api.report(["out", checkpoint], data=data, seed=2, precisions=["float32"], out="report.html")
    assert {(row.score.count, row.score.top1) for row in comparison.rows} == {(12, evaluation.top1)}
    assert all(
        "12 were held out by an earlier run" in open_dataset(data, seed, load_checkpoint(checkpoint).provenance).split
        for seed in (1, 2)
    )

    moved = api.eval(shutil.copy(exported.file, "moved.tflite"), data=data)
    assert moved.count == 60 and "no record" in moved.split


def test_export_records_the_images_of_a_new_head(tiny_checkpoint):
    data = samples.write_images(Path("renamed"), 10, seed=7, classes=("w", "x", "y", "z"))
    assert api.eval(api.export(tiny_checkpoint, data=data, out="out", **FLOAT).file, data=data).count == 8


def test_data_with_only_training_images_is_refused(checkpoint, data):
    copy = Path(shutil.copytree(data, "copy"))
    for sample in open_dataset(copy).val:
        sample.path.unlink()
    with pytest.raises(MobilefitError, match="were used to train or calibrate the model"):
        api.export(checkpoint, data=copy, out="out", **FLOAT)


def test_copies_of_training_images_are_never_validated_on():
    first = open_dataset(write_scene_classes(Path("first"), 20, ["original"]))
    second = write_scene_classes(Path("second"), 20, ["recompressed", "resized"])
    assert list_scenes(open_dataset(second, 3, first.provenance).val) <= list_scenes(first.val)

    write_scene_classes(Path("given/val"), 20, ["shifted"])
    write_scene(Path("given/train/a"), 100)
    assert list_scenes(open_dataset(Path("given"), 0, first.provenance).val) == list_scenes(first.val)


def test_released_checkpoint_is_not_said_to_have_held_out_images(data):
    dataset = open_dataset(data, 0, load_checkpoint(RELEASED_CHECKPOINT).provenance)
    assert "no record of its training images" in dataset.split and "held out" not in dataset.split
    assert not dataset.provenance.is_complete


@pytest.mark.parametrize("part", ["weights", "labels"])
def test_damaged_checkpoint_fails_its_checksum(checkpoint, part):
    content, middle = checkpoint.read_bytes(), checkpoint.stat().st_size // 2
    zeroed = content[:middle] + bytes(64) + content[middle + 64 :]
    Path("damaged.safetensors").write_bytes(zeroed if part == "weights" else content.replace(b"berry", b"ferry"))
    with pytest.raises(MobilefitError, match="does not match its checksum"):
        load_checkpoint(Path("damaged.safetensors"))
