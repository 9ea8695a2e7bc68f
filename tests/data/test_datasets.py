import shutil
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mobilefit.data.datasets import Sample, open_dataset, open_evaluation_samples, shuffle_balanced
from mobilefit.errors import MobilefitError
from mobilefit.storage import hash_file


def write_images(root, *names):
    """Write a distinct JPEG for each of `names`."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(zlib.crc32(name.encode())).integers(0, 256, (24, 24, 3), np.uint8)
        Image.fromarray(pixels).save(root / name, "JPEG")


def write_classes(root, **counts):
    write_images(root, *(f"{label}/{index}.jpg" for label, count in counts.items() for index in range(count)))


def count_labels(samples):
    return Counter(sample.label for sample in samples)


def hash_samples(samples):
    return {hash_file(sample.path) for sample in samples}


def test_open_dataset_ignores_non_images_and_skips_damaged_files(tmp_path, capsys):
    write_images(tmp_path, "007/a.JPEG", "007/no_extension", "007/trip/b.png", "猫/a.jpg", "cafe\u0301/a.jpg")
    write_images(tmp_path, ".cache/a.jpg", "__MACOSX/007/a.jpg", "007/._a.JPEG", "猫/truncated.jpg", "stray.jpg")
    (tmp_path / "empty").mkdir()
    (tmp_path / "007/notes.txt").write_text("not an image")
    (tmp_path / "007/zero.png").touch()
    (tmp_path / "007/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    truncated_path = tmp_path / "猫/truncated.jpg"
    truncated_path.write_bytes(truncated_path.read_bytes()[:-100])

    dataset = open_dataset(tmp_path)

    assert count_labels(dataset.train + dataset.val) == {"007": 3, "caf\u00e9": 1, "猫": 1}
    assert dataset.classes == ("007", "caf\u00e9", "猫")
    expected_skipped = {"zero.png", "phone.HEIC", "truncated.jpg", "stray.jpg"}
    assert {file.path.name for file in dataset.skipped} == expected_skipped
    stderr = capsys.readouterr().err
    assert "Skipped 4 of 9" in stderr
    assert all(name in stderr for name in expected_skipped)


def test_classes_use_natural_sort_order(tmp_path):
    write_images(tmp_path, *(f"{name}/a.jpg" for name in ["10", "2", "1", "B", "a10", "a9"]))
    assert open_dataset(tmp_path).classes == ("1", "2", "10", "a9", "a10", "B")


@pytest.mark.parametrize("wrapper", ["", "unpacked"])
@pytest.mark.parametrize(("train", "val"), [("train", "val"), ("Train", "VALID"), ("training", "test")])
def test_split_directories_define_the_splits(tmp_path, wrapper, train, val):
    write_images(tmp_path / wrapper, f"{train}/cat/1.jpg", f"{train}/dog/1.jpg", f"{val}/Dog/1.jpg")
    dataset = open_dataset(tmp_path)
    assert dataset.classes == ("cat", "dog")
    assert (count_labels(dataset.train), count_labels(dataset.val)) == ({"cat": 1, "dog": 1}, {"dog": 1})
    assert hash_samples(open_evaluation_samples(tmp_path)) == hash_samples(dataset.val)


def test_test_directory_is_ignored_when_val_exists(tmp_path):
    write_images(tmp_path, "train/a/1.jpg", "validation/a/2.jpg", "test/a/3.jpg")
    dataset = open_dataset(tmp_path)
    assert [sample.path.name for sample in dataset.train + dataset.val] == ["1.jpg", "2.jpg"]


def test_unlabeled_test_directory_is_not_used_for_validation(tmp_path):
    write_classes(tmp_path / "train", a=5)
    write_images(tmp_path, "test/1.jpg")
    dataset = open_dataset(tmp_path)
    assert (count_labels(dataset.train), count_labels(dataset.val)) == ({"a": 4}, {"a": 1})


def test_train_directory_can_be_a_class(tmp_path):
    write_classes(tmp_path, bus=2, train=2)
    assert open_dataset(tmp_path).classes == ("bus", "train")
    assert len(open_evaluation_samples(tmp_path)) == 4


def test_hold_out_is_stratified_and_depends_only_on_content_and_seed(tmp_path):
    write_classes(tmp_path / "here", a=30, b=10, c=5)
    dataset = open_dataset(tmp_path / "here")
    assert count_labels(dataset.val) == {"a": 6, "b": 2, "c": 1}
    assert dataset.split == "9 of 45 images held out by content hash, seed 0"

    moved = shutil.copytree(tmp_path / "here", tmp_path / "there")
    for index, path in enumerate(sorted(moved.glob("*/*"), reverse=True)):
        path.rename(path.with_name(f"renamed{index:02}.jpg"))
    assert hash_samples(open_dataset(moved).val) == hash_samples(dataset.val)
    assert hash_samples(open_dataset(moved, seed=1).val) != hash_samples(dataset.val)


@pytest.mark.parametrize("images_per_class", [1, 2])
def test_hold_out_pools_small_classes(tmp_path, images_per_class):
    write_classes(tmp_path, **{f"c{index}": images_per_class for index in range(30)})
    dataset = open_dataset(tmp_path)
    assert (len(dataset.classes), len(dataset.val)) == (30, 6 * images_per_class)
    assert max(count_labels(dataset.val).values()) == 1


@pytest.mark.parametrize(("count", "held_out"), [(1, 0), (2, 1), (3, 1), (4, 1), (5, 1)])
def test_hold_out_size_for_few_unlabeled_images(tmp_path, count, held_out):
    write_images(tmp_path, *(f"{index}.jpg" for index in range(count)))
    dataset = open_dataset(tmp_path)
    assert (dataset.classes, count_labels(dataset.train), len(dataset.val)) == (
        (),
        {None: count - held_out},
        held_out,
    )


def test_hold_out_keeps_duplicates_in_one_split(tmp_path):
    write_classes(tmp_path, a=20)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    dataset = open_dataset(tmp_path)
    assert len(dataset.val) == 8
    assert not hash_samples(dataset.train) & hash_samples(dataset.val)


def test_validation_duplicates_are_removed_from_train(tmp_path):
    write_images(tmp_path, "train/a/1.jpg", "val/a/2.jpg")
    shutil.copy(tmp_path / "val/a/2.jpg", tmp_path / "train/a/copy.jpg")
    dataset = open_dataset(tmp_path)
    assert [sample.path.name for sample in dataset.train + dataset.val] == ["1.jpg", "2.jpg"]
    assert dataset.split.endswith("copies of validation images: 1")

    (tmp_path / "train/a/1.jpg").unlink()
    with pytest.raises(MobilefitError, match="Every training image is also"):
        open_dataset(tmp_path)


def test_symlinks_are_followed_without_cycles(tmp_path):
    write_images(tmp_path, "data/a/1.jpg", "elsewhere/2.jpg")
    (tmp_path / "data/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/a/loop").symlink_to(tmp_path / "data")
    (tmp_path / "data/a/gone.jpg").symlink_to(tmp_path / "nothing")
    dataset = open_dataset(tmp_path / "data")
    assert count_labels(dataset.train + dataset.val) == {"a": 1, "b": 1}
    assert [file.path.name for file in dataset.skipped] == ["gone.jpg"]


@pytest.mark.parametrize(
    ("image_names", "relative_root", "message"),
    [
        ([], "missing", "Cannot read the directory"),
        ([], "", "no usable images"),
        (["1.jpg"], "1.jpg", "is a file"),
        (["val/a/1.jpg"], "", "no images in train/"),
        (["1.jpg", "2.jpg", "thumbnails/1.jpg"], "", "2 top-level images and 1 in subdirectories"),
    ],
)
def test_open_dataset_rejects_invalid_directory(tmp_path, image_names, relative_root, message):
    write_images(tmp_path, *image_names)
    with pytest.raises(MobilefitError, match=message):
        open_dataset(tmp_path / relative_root)


def test_shuffle_balanced_balances_every_prefix():
    def create_samples(root):
        return [Sample(Path(root, label, f"{index}.jpg"), label) for label in "abc" for index in range(10)]

    order = shuffle_balanced(create_samples("here"), seed=0)
    assert set(order) == set(create_samples("here"))
    for length in range(3, 31):
        counts = [count_labels(order[:length])[label] for label in "abc"]
        assert max(counts) - min(counts) <= 1
    relocated_order = shuffle_balanced(reversed(create_samples("there")), seed=0)
    assert [sample.path.parts[1:] for sample in relocated_order] == [sample.path.parts[1:] for sample in order]
    assert shuffle_balanced(create_samples("here"), seed=1) != order
