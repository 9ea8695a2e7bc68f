import numpy as np
import pytest
from PIL import Image, ImageDraw

from mobilefit.data.annotations.discovery import find_box_layout
from mobilefit.data.datasets import open_dataset
from mobilefit.data.modalities import Modalities, Modality, Vector
from mobilefit.data.near_duplicates import SIGNATURE_DTYPE, compute_signature, group_signatures
from mobilefit.data.paired_datasets import open_paired_dataset, read_modalities_table
from mobilefit.pruning.selection_split import choose_selection_groups
from tests.data.copies import generate_scene, list_scenes, write_scene_classes
from tests.samples import PREPROCESS

VARIANTS = ("original", "recompressed", "resized", "shifted")


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    return write_scene_classes(tmp_path_factory.mktemp("copies"), 20, VARIANTS)


def open_fusion_table(path):
    members = Modality("photo", ("photo",), PREPROCESS), Modality("tilt", ("tilt",), Vector((0,), (1,)))
    modalities = Modalities(members)
    return open_paired_dataset(read_modalities_table(path, modalities), modalities, 0)


@pytest.mark.parametrize("source", ["directory", "table", "detection"])
def test_copies_stay_on_one_side_and_are_counted(copies, tmp_path, source, capsys):
    table = tmp_path / "images.csv"
    table.write_text("path,label\n" + "".join(f"{path},{path.parent.name}\n" for path in copies.glob("*/*")))
    options = {"find_layout": find_box_layout} if source == "detection" else {}
    dataset = open_dataset(table if source == "table" else copies, **options)
    assert (len(dataset.train), len(dataset.val), len(list_scenes(dataset.val))) == (64, 16, 4)
    assert not list_scenes(dataset.train) & list_scenes(dataset.val)
    assert "80 near-duplicate images in 20 groups" in dataset.split
    assert dataset.split in " ".join(capsys.readouterr().err.split())


def test_selection_split_has_whole_groups(copies):
    dataset = open_dataset(copies)
    selected = choose_selection_groups(dataset.train, dataset.groups, 12, seed=0)
    assert len(selected) == 12
    assert not list_scenes(selected) & list_scenes(set(dataset.train) - selected)


def test_fusion_rows_with_copies_stay_in_one_split(copies, tmp_path):
    rows = (f"{path},{index},{path.parent.name}\n" for index, path in enumerate(sorted(copies.glob("*/*"))))
    (tmp_path / "pairs.csv").write_text("photo,tilt,label\n" + "".join(rows))
    paired = open_fusion_table(tmp_path / "pairs.csv")
    train, count = paired.dataset.train, paired.selection_count
    scene_counts = [len(list_scenes(subset)) for subset in (train[:-count], train[-count:], paired.dataset.val)]
    assert (sum(scene_counts), min(scene_counts) > 0) == (20, True)


def test_fusion_copies_of_given_test_rows_are_not_trained_on(copies, tmp_path):
    test_names = ("0_original", "1_original")
    rows = (
        f"{path},{index},{path.parent.name},{'test' if path.stem in test_names else 'train'}\n"
        for index, path in enumerate(sorted(copies.glob("*/*")))
    )
    (tmp_path / "pairs.csv").write_text("photo,tilt,label,split\n" + "".join(rows))
    assert list_scenes(open_fusion_table(tmp_path / "pairs.csv").dataset.train) == set(range(2, 20))


def test_copies_of_given_validation_images_are_not_trained_on(tmp_path):
    write_scene_classes(tmp_path / "train", 12, VARIANTS[1:])
    write_scene_classes(tmp_path / "val", 4, VARIANTS[:1])
    dataset = open_dataset(tmp_path)
    assert (list_scenes(dataset.train), len(dataset.val)) == (set(range(4, 12)), 4)
    assert dataset.split.endswith("copies of validation images: 12")


def test_frames_of_a_pan_are_one_group(tmp_path):
    for seed in range(5):
        for frame in range(12):  # The first and last frames are not alike.
            generate_scene(seed, 128).crop((2 * frame, 0, 2 * frame + 96, 96)).save(tmp_path / f"{seed}_{frame}.jpg")
    dataset = open_dataset(tmp_path)
    assert (len(list_scenes(dataset.val)), len(dataset.val)) == (1, 12)


def draw_distinct_image(kind, rng):
    if kind == "color":  # One texture under different tints.
        texture = np.asarray(generate_scene(0, 48).convert("L"))[..., None]
        return Image.fromarray((texture * 0.5 + rng.uniform(0, 127, 3)).astype(np.uint8))
    image = generate_scene(0, 48) if kind == "product" else Image.new("RGB", (48, 48), "white")
    x, y, radius = *rng.uniform(14, 34, 2), rng.uniform(3, 6) if kind == "product" else rng.uniform(6, 13)
    color = tuple(rng.integers(0, 256, 3).tolist()) if kind == "product" else "black"
    ImageDraw.Draw(image).circle((x, y), radius, color)
    return image


@pytest.mark.parametrize("kind", ["shape", "product", "color"])
def test_similar_but_distinct_images_keep_their_validation_split(tmp_path, kind):
    rng = np.random.default_rng(0)
    for index in range(100):
        draw_distinct_image(kind, rng).save(tmp_path / f"{index}.bmp")
    dataset = open_dataset(tmp_path)
    assert 19 <= len(dataset.val) <= 22
    assert len(set(dataset.groups.values())) >= 0.75 * len(dataset.train)


def test_class_that_is_one_burst_is_validated_with_a_note(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(20):
        pixels = np.asarray(generate_scene(0, 48)) + rng.normal(0, 3, (48, 48, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(tmp_path / f"{index}.bmp")
    dataset = open_dataset(tmp_path)
    assert len(dataset.val) == 4 and "nearly all alike" in dataset.split


def test_split_without_copies_is_the_released_one(tmp_path):
    for seed in range(20):
        (directory := tmp_path / "ab"[seed % 2]).mkdir(exist_ok=True)
        pixels = bytes((seed + 3) * (index + seed) ** 2 // 7 % 256 for index in range(192))
        (directory / f"{seed}.ppm").write_bytes(b"P6 8 8 255\n" + pixels)
    assert open_dataset(tmp_path).fingerprint == "a84d321de1dbde19e27e3ce03220482790ab1628bf534900bc468b8bd4799158"


def test_copies_are_found_in_a_bucket_of_equal_hashes():
    """Comparing all pairs of this bucket would take minutes."""
    signatures = np.zeros(10_000, SIGNATURE_DTYPE)
    signatures["sketch"] = np.tile(np.random.default_rng(0).normal(0, 50, (5000, 24)), (2, 1))
    signatures["sketch"][5000:] += 0.01
    signatures["radius"] = 10
    assert group_signatures(signatures, [None] * 10_000).groups.tolist() == 2 * [*range(5000)]


def test_signature_format_is_stable():
    pixels = (np.arange(32 * 32 * 3).reshape(32, 32, 3) ** 2 // 701 % 256).astype(np.uint8)
    assert compute_signature(pixels).hex()[:32] == "d843657b29071e1fa35533c6d9546dd0"
