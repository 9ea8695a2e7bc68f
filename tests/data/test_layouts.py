from collections import Counter

import pytest

from mobilefit.data.datasets import open_dataset, open_evaluation_dataset
from mobilefit.data.provenance import EMPTY_PROVENANCE
from mobilefit.errors import MobilefitError
from tests.data.copies import write_scene


def write_directories(root, counts):
    seeds = iter(range(1000))
    for name, count in counts.items():
        for _ in range(count):
            write_scene(root / name, next(seeds), ["original"])
    return root


@pytest.mark.parametrize("name", ["train", "test", "val"])
def test_class_named_like_a_split_keeps_its_subdirectories(tmp_path, name):
    dataset = open_dataset(write_directories(tmp_path, {"bus": 3, "car": 3, f"{name}/steam": 2, f"{name}/diesel": 2}))
    assert Counter(sample.label for sample in dataset.train + dataset.val) == {"bus": 3, "car": 3, name: 4}


def test_two_classes_can_be_named_like_splits(tmp_path):
    dataset = open_dataset(write_directories(tmp_path, {"bus": 2, "car": 2, "train": 2, "test": 2}))
    assert dataset.classes == ("bus", "car", "test", "train")


def test_ambiguous_train_directory_is_an_error(tmp_path):
    with pytest.raises(MobilefitError, match="could be a split, or a class like bus/"):
        open_dataset(write_directories(tmp_path, {"bus": 2, "train/steam": 2, "train/diesel": 2}))


def test_images_outside_the_splits_are_counted(tmp_path, capsys):
    counts = {"train/a": 4, "val/a": 2, "test/a": 3, "extra/a": 2, "": 1}
    dataset = open_dataset(write_directories(tmp_path, counts))
    expected = "ignored images, in neither split: 6 (3 in test/, 2 in extra/, 1 at the top level)"
    assert dataset.split.endswith(expected)
    assert expected in " ".join(capsys.readouterr().err.split())


def test_output_directory_is_not_a_class(tmp_path):
    write_directories(tmp_path, {"train/a": 3, "train/b": 3, "out/pixel1": 1})
    (tmp_path / "out/pixel1/model.json").write_text("{}")
    assert open_dataset(tmp_path).classes == ("a", "b")


def test_unused_test_rows_are_counted(tmp_path):
    write_directories(tmp_path, {"": 3})
    rows = [f"{seed}_original.jpg,a,{split}" for seed, split in enumerate(["train", "val", "test"])]
    (tmp_path / "images.csv").write_text("\n".join(["path,label,split", *rows]))
    assert open_dataset(tmp_path / "images.csv").split.endswith("ignored images, in neither split: 1")


@pytest.mark.parametrize("prefix", ["", "train/"])
def test_tiny_test_directory_is_extended_only_with_images_known_to_be_held_out(tmp_path, prefix):
    write_directories(tmp_path, {f"{prefix}a": 15, f"{prefix}b": 15, "test/a": 1, "test/b": 1})
    assert len(open_evaluation_dataset(tmp_path, EMPTY_PROVENANCE).val) == 32
    without_record = open_evaluation_dataset(tmp_path)
    assert without_record.split.startswith("test/, 2 of 32 images; 30 are outside that split; the model has no record")
    assert "too few" in without_record.split
    assert open_evaluation_dataset(tmp_path, open_dataset(tmp_path).provenance).val == without_record.val
