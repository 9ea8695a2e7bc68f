import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from mobilefit.data import image_validation
from mobilefit.data.datasets import open_dataset
from mobilefit.data.images import load_pixels
from mobilefit.storage import get_home_directory


def write_image(path, gray_level):
    Image.new("L", (8, 8), gray_level).save(path)
    os.utime(path, (1e9 + gray_level, 1e9 + gray_level))


@pytest.fixture
def image_directory(tmp_path):
    for gray_level in range(5):
        write_image(tmp_path / f"{gray_level}.bmp", gray_level)
    (tmp_path / "truncated.bmp").write_bytes(b"BM")
    os.utime(tmp_path / "truncated.bmp", (1e9, 1e9))
    return tmp_path


@pytest.fixture
def decoded_names(monkeypatch):
    names = []

    def record_and_load(path, preprocess):
        names.append(path.name)
        return load_pixels(path, preprocess)

    monkeypatch.setattr(image_validation, "load_pixels", record_and_load)
    return names


def test_cache_skips_unchanged_files(image_directory, decoded_names):
    first = open_dataset(image_directory)
    assert (open_dataset(image_directory), len(decoded_names), len(first.skipped)) == (first, 6, 1)
    write_image(image_directory / "3.bmp", 200)
    assert open_dataset(image_directory).fingerprint != first.fingerprint
    assert decoded_names[6:] == ["3.bmp"]


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda text: text[:100],
        lambda _: "[]",
        lambda text: text.replace('"photo"', "7"),
        lambda text: text.replace("Pil", ""),
    ],
    ids=["truncated", "wrong structure", "unknown status", "other decoders"],
)
def test_invalid_cache_is_rebuilt(image_directory, decoded_names, corrupt):
    first = open_dataset(image_directory)
    (cache_path,) = (get_home_directory() / "photos").iterdir()
    original_text = cache_path.read_text()
    cache_path.write_text(corrupt(original_text))
    assert open_dataset(image_directory) == first
    assert len(decoded_names) >= 11
    assert len(cache_path.read_text()) == len(original_text)


def test_concurrent_runs_agree_and_write_complete_cache(image_directory, decoded_names):
    with ThreadPoolExecutor(4) as executor:
        (dataset,) = set(executor.map(open_dataset, [image_directory] * 4))
    decoded_names.clear()
    assert (open_dataset(image_directory), decoded_names) == (dataset, [])


def test_unwritable_home_directory_only_disables_cache(image_directory, monkeypatch):
    monkeypatch.setenv("MOBILEFIT_HOME", str(image_directory / "0.bmp"))
    assert len(open_dataset(image_directory).train) == 4
