from pathlib import Path
from random import Random

import numpy as np
import pytest
from PIL import ExifTags, Image

from mobilefit.data.datasets import open_dataset, open_evaluation_samples
from mobilefit.data.images import load_batch
from mobilefit.data.preprocess import Preprocess
from mobilefit.errors import MobilefitError

ROWS = [("img/a.png", "007"), ("img/b c.png", "007"), ("img/café.png", "猫"), ("img/d.png", "NA")]
CLEAN_CSV = "path,label\n" + "".join(f"{name},{label}\n" for name, label in ROWS)


@pytest.fixture
def table_writer(tmp_path):
    (tmp_path / "img").mkdir()
    for index, (name, _) in enumerate(ROWS):
        Image.new("RGB", (8, 8), (index, 0, 0)).save(tmp_path / name)

    def write_table(content):
        (tmp_path / "labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "labels.csv"

    return write_table


@pytest.mark.parametrize(
    "content",
    [
        CLEAN_CSV,
        "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
        "sep=;\n" + CLEAN_CSV.replace(",", ";"),
        CLEAN_CSV.replace(",", "\t").replace("\n", "\r"),
        "Photos, spring;\n;\n" + CLEAN_CSV.replace(",", ";").replace("\n", ";;\n;;;\n"),
        "Photos\n" + CLEAN_CSV.replace(",", " , ").replace("path", "File Name").replace("label", "Class"),
        "".join(
            f'{index},"{label}","{name}"\n' for index, (name, label) in enumerate([("image_path", "label"), *ROWS])
        ),
        CLEAN_CSV.replace("/", "\\").replace("é", "e\u0301"),
        CLEAN_CSV.removeprefix("path,label\n"),
        CLEAN_CSV + CLEAN_CSV.replace("NA", "na"),
    ],
)
def test_image_table_accepts_spreadsheet_formatting(table_writer, tmp_path, content):
    actual = [(sample.path, sample.label) for sample in open_evaluation_samples(table_writer(content))]
    assert actual == [(tmp_path / name, label) for name, label in ROWS]


def test_image_table_reports_skipped_rows(table_writer, tmp_path):
    (tmp_path / "img/truncated.png").write_bytes((tmp_path / "img/a.png").read_bytes()[:45])
    dataset = open_dataset(
        table_writer("\ufeff" + CLEAN_CSV.replace("NA", "") + "img/truncated.png,007\nimg/missing,007\nlabels.csv,x\n")
    )
    assert {file.path.name for file in dataset.skipped} == {"d.png", "truncated.png", "missing", "labels.csv"}
    assert (dataset.classes, len(dataset.train + dataset.val)) == (("007", "猫"), 3)


def test_image_table_decodes_mixed_image_formats(table_writer, tmp_path):
    upright = Image.linear_gradient("L").resize((16, 24))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "rotated.JPG", exif=exif, quality=95)
    upright.convert("CMYK").save(tmp_path / "cmyk.jpg", quality=95)
    upright.convert("RGBA").save(tmp_path / "alpha.webp", lossless=True)
    Image.fromarray(np.asarray(upright, np.uint16) * 257).save(tmp_path / "007", "PNG")
    (tmp_path / "truncated.jpg").write_bytes((tmp_path / "cmyk.jpg").read_bytes()[:-40])
    names = ["rotated.JPG", "cmyk.jpg", "alpha.webp", "007"]
    dataset = open_dataset(
        table_writer("\ufeffpath;label\n" + "".join(f"{name};007\n" for name in [*names, "truncated.jpg"]))
    )
    actual = dataset.train + dataset.val
    assert {(sample.path.name, sample.label) for sample in actual} == {(name, "007") for name in names}
    assert [file.path.name for file in dataset.skipped] == ["truncated.jpg"]
    pixels = load_batch([sample.path for sample in actual], Preprocess(16, 1.0, "bilinear", (0, 0, 0), (1, 1, 1)))
    assert np.abs(pixels - np.asarray(upright, int)[4:20, :, None]).max() <= 3


def test_split_column_defines_splits_and_test_rows_are_ignored_with_val(table_writer):
    splits = zip(CLEAN_CSV.splitlines(), ["Split", "train", "Validation", "TRAINING", "test"], strict=True)
    path = table_writer("".join(f"{row},{split}\n" for row, split in splits))
    dataset = open_dataset(path)
    assert [[sample.path.stem for sample in subset] for subset in (dataset.train, dataset.val)] == [
        ["a", "café"],
        ["b c"],
    ]
    assert open_evaluation_samples(path) == dataset.val


def test_path_only_table_is_unlabeled(table_writer):
    assert [sample.label for sample in open_evaluation_samples(table_writer("path\nimg/a.png\nimg/d.png\n"))] == [
        None,
        None,
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN_CSV.encode("utf-16"), "not UTF-8"),
        (CLEAN_CSV.replace("猫", "x").encode("cp1252"), "not UTF-8"),
        ("", "no header"),
        ("path,label\n", "no rows"),
        (CLEAN_CSV.replace("label", "species"), "`label` column"),
        (CLEAN_CSV.replace("label", "label,class"), "'label' and 'class' could each be"),
        (CLEAN_CSV + "img/a.png,dog\n", "line 6.*already labeled '007'"),
        (CLEAN_CSV + "img/e.png,shark, great white\n", "line 6: more than 2 cells"),
        (CLEAN_CSV + ",dog\n", "line 6: the path is empty"),
        (CLEAN_CSV.replace("007", '"007', 1), "line 2.*quotes"),
        ("path,label,split\nimg/a.png,x,0.8\n", "line 2: the split is '0.8'"),
        ("path,label,split\nimg/a.png,x,val\n", "no rows whose split is train"),
        (CLEAN_CSV.replace("img/", ""), "Paths are relative to the table's directory"),
    ],
)
def test_image_table_errors_name_the_cause(table_writer, content, message):
    with pytest.raises(MobilefitError, match=message):
        open_dataset(table_writer(content))


def test_image_table_fuzzing_raises_only_mobilefit_error(table_writer):
    rng, opened_count = Random(0), 0
    for _ in range(200):
        characters = list(CLEAN_CSV)
        for _ in range(3):
            characters[rng.randrange(len(characters))] = rng.choice([*',;"\n\r\t\0/\\é', "", "x" * 5000])
        try:
            samples = open_evaluation_samples(table_writer("".join(characters)))
        except MobilefitError:
            continue
        opened_count += 1
        assert all(Path.is_file(sample.path) for sample in samples)
    assert opened_count
