import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from mobilefit.data.annotations.discovery import find_box_layout
from mobilefit.data.datasets import open_dataset, open_evaluation_dataset
from mobilefit.errors import MobilefitError
from tests import scenes


def get_boxes(dataset):
    return [{sample.path.name: sample.boxes for sample in subset} for subset in (dataset.train, dataset.val)]


@pytest.fixture
def voc():
    return scenes.write_voc(Path("voc"), train=6, val=3)


@pytest.mark.parametrize(
    ("annotations", "image_directory"),
    [
        ("annotations/instances_{}2017.json", "{}2017"),
        ("annotations/{}.json", "images/{}"),
        ("{}/_annotations.coco.json", "{}"),
        ("{}.json", "images"),
    ],
)
def test_coco_layouts_match_voc(voc, annotations, image_directory):
    coco = scenes.write_coco(Path("coco"), annotations, image_directory, train=6, val=3)
    expected, actual = open_dataset(voc, find_layout=find_box_layout), open_dataset(coco, find_layout=find_box_layout)
    assert get_boxes(actual) == get_boxes(expected) and (len(actual.train), len(actual.val)) == (6, 3)
    assert (actual.classes, actual.fingerprint) == (scenes.SHAPES, expected.fingerprint)
    assert (
        get_boxes(open_evaluation_dataset(coco / annotations.format("val"), find_layout=find_box_layout))[1]
        == get_boxes(expected)[1]
    )


def test_voc_test_list_is_evaluation_split_and_single_list_opens():
    voc = scenes.write_voc(Path("voc"), train=6, val=3, test=2)
    dataset = open_dataset(voc, find_layout=find_box_layout)
    assert (len(dataset.train), [sample.path.stem for sample in dataset.val]) == (9, ["test000", "test001"])
    assert len(open_evaluation_dataset(voc / "ImageSets/Main/val.txt", find_layout=find_box_layout).val) == 3


def test_voc_flat_directory_is_split_by_content_hash(voc):
    Path("flat").mkdir()
    for path in (*voc.glob("Annotations/*"), *voc.glob("JPEGImages/*")):
        path.rename(Path("flat", path.name))
    dataset = open_dataset(Path("flat"), find_layout=find_box_layout)
    assert (len(dataset.train), len(dataset.val)) == (7, 2) and all(sample.boxes for sample in dataset.val)


def test_voc_invalid_boxes_and_files_are_logged_and_counted(voc, capsys):
    boxes = [("ball", 5, 5, 5, 9), ("ball", 90, 5, 99, 9), ("Ball", -20, 30, 40, 70), ("ball", 0.1, 0.1, 0.4, 0.4)]
    (voc / "Annotations/train001.xml").write_text(scenes.format_voc_xml(boxes, difficult=1))
    (voc / "Annotations/train002.xml").write_text("<annotation><object>")
    (voc / "Annotations/train003.xml").write_text(scenes.format_voc_xml([], size=(60, 80)))
    (voc / "JPEGImages/train004.png").unlink()
    (voc / "Annotations/train005.xml").unlink()
    dataset = open_dataset(voc, find_layout=find_box_layout)
    ((*edges, label, ignored),) = dataset.train[1].boxes
    assert (edges, label.lower(), ignored, len(dataset.classes)) == ([0.5, 0, 1, 0.5], "ball", True, 2)
    assert (len(dataset.train), len(dataset.skipped), len(dataset.skipped_boxes)) == (2, 4, 3)
    messages = capsys.readouterr().err
    for message in (
        "Skipped 3 of the boxes",
        "train001.xml: the ball box from (5, 5) to (5, 9) of train001.png is empty",
        "(99, 9) of train001.png is outside the 80x60 image",
        "is partly outside",
        "give pixels",
        "train002.xml: not a usable Pascal VOC annotation",
        "train003.png: it is 80x60 when upright, but train003.xml states 60x80",
        "no image is named train004",
        "it lists train005, which has no annotation",
    ):
        assert message in messages


def test_boxes_are_invariant_to_resize_and_exif_rotation(voc):
    expected, exif = get_boxes(open_dataset(voc, find_layout=find_box_layout)), Image.Exif()
    exif[0x0112] = 6
    first, second = sorted(voc.glob("JPEGImages/*"))[:2]
    Image.open(first).resize((160, 120)).save(first)
    Image.open(second).rotate(90, expand=True).save(second, exif=exif)
    assert get_boxes(open_dataset(voc, find_layout=find_box_layout)) == expected


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (
            lambda content: content["annotations"][1].update(category_id=3),
            "in annotation 2, the category_id 3 is not listed",
        ),
        (lambda content: content["annotations"][0].update(bbox=[1, 2, 3]), r"not \[x, y, width, height\]"),
        (lambda content: content["annotations"][0].update(bbox=[1, 2, 3, "4,5"]), "'4,5', not a number"),
        (lambda content: content["images"][1].update(id=0), "two images have the id 0"),
        (lambda content: content.pop("categories"), "'categories' is missing"),
    ],
)
def test_coco_errors_name_the_cause(corrupt, message):
    path = scenes.write_coco(Path("coco"), "{}.json", "images", train=4) / "train.json"
    corrupt(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))
    with pytest.raises(MobilefitError, match=f"train.json is not usable COCO JSON: .*{message}"):
        open_dataset(path.parent, find_layout=find_box_layout)


def test_voc_matches_images_when_splits_share_file_names(voc):
    expected = get_boxes(open_dataset(voc, find_layout=find_box_layout))
    for split in "train", "val":
        for kind, source in ("labels", "Annotations"), ("images", "JPEGImages"):
            Path("sets", kind, split).mkdir(parents=True)
            for path in voc.glob(f"{source}/{split}*"):
                Path("sets", kind, split, path.name.removeprefix(split)).write_bytes(path.read_bytes())
    dataset = open_dataset(Path("sets"), find_layout=find_box_layout)
    assert [
        {f"{sample.path.parent.name}{sample.path.name}": sample.boxes for sample in subset}
        for subset in (dataset.train, dataset.val)
    ] == (expected)


def test_voc_without_lists_skips_unannotated_image(voc):
    shutil.rmtree(voc / "ImageSets")
    (voc / "Annotations/train001.xml").unlink()
    (voc / "Annotations/train002.xml").write_text("<annotation><object>")
    Image.new("RGB", scenes.SIZE).save(voc / "overview.png")
    skipped = open_dataset(voc, find_layout=find_box_layout).skipped
    assert sorted(file.path.name for file in skipped) == ["train001.png", "train002.xml"]


def test_coco_skips_image_with_conflicting_annotations():
    path = scenes.write_coco(Path("coco"), "{}.json", "images", train=6) / "train.json"
    content = json.loads(path.read_text())
    content["annotations"][0]["bbox"][0] += 5
    path.with_name("train_fixed.json").write_text(json.dumps(content))
    dataset = open_dataset(path.parent, find_layout=find_box_layout)
    (skipped,) = dataset.skipped
    assert skipped.path.name == "train000.png" and "train.json and train_fixed.json" in skipped.reason
    assert len(dataset.train + dataset.val) == 5
