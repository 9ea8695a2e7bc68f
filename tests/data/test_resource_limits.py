"""Large images, exhausted memory and a full temporary directory."""

import subprocess
import sys
import textwrap
import warnings

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile, ImageOps

from mobilefit.data.datasets import open_dataset
from mobilefit.data.images import load_pixels
from mobilefit.errors import MobilefitError
from tests.samples import PREPROCESS, write_images

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")


def run_python(code):
    process = subprocess.run([sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True, check=False)
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout


@linux_only
def test_large_transparent_images_are_decoded_one_at_a_time_without_copies():
    Image.new("RGBA", (4200, 4000), (255, 0, 0, 128)).save("large.png", compress_level=1)
    peak_growth_kb, *color = run_python("""
        import re
        from pathlib import Path
        from mobilefit.data.images import load_batch
        from mobilefit.data.preprocess import Preprocess

        def get_peak_kb():
            return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

        before = get_peak_kb()
        pixels = load_batch([Path("large.png")] * 2, Preprocess(32, 1.0, "bilinear", (0, 0, 0), (1, 1, 1)))
        print(get_peak_kb() - before, *pixels[1, 16, 16])
    """).split()
    assert color == ["255", "127", "127"]
    assert int(peak_growth_kb) * 1024 < 2.5 * 4200 * 4000 * 4  # The allocator may retain one image per thread.


def test_large_image_is_rotated_and_resized_like_a_small_one(tmp_path):
    patches = Image.fromarray(np.random.default_rng(0).integers(0, 256, (5, 7), np.uint8))
    exif, path = Image.Exif(), tmp_path / "large.png"
    exif[ExifTags.Base.Orientation] = 6
    patches.resize((4800, 3400), Image.Resampling.NEAREST).save(path, exif=exif, compress_level=1)
    expected = ImageOps.exif_transpose(Image.open(path)).resize((36, 50), Image.Resampling.BICUBIC).crop((2, 9, 34, 41))
    assert np.abs(load_pixels(path, PREPROCESS)[..., 0] - np.int16(expected)).mean() < 1


def test_pillow_size_warning_is_not_shown(tmp_path, monkeypatch):
    Image.new("RGB", (40, 40)).save(path := tmp_path / "image.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1500)
    with warnings.catch_warnings(action="error"):
        load_pixels(path, PREPROCESS)


def test_image_that_exhausts_memory_is_an_error_and_is_not_cached_as_damaged(tmp_path, monkeypatch):
    def raise_memory_error(_):
        raise MemoryError

    write_images(tmp_path, 5)
    with monkeypatch.context() as patch:
        patch.setattr(ImageFile.ImageFile, "load", raise_memory_error)
        with pytest.raises(MobilefitError, match=r"Out of memory while decoding .*png"):
            open_dataset(tmp_path)
    assert not open_dataset(tmp_path).skipped


@linux_only
def test_full_temporary_directory_is_one_clear_error():
    stdout = run_python("""
        import resource
        import numpy as np
        from mobilefit.data.sample_stores import RecordFile
        from mobilefit.errors import MobilefitError

        resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))
        record_file = RecordFile(np.dtype((np.uint8, 1000)))
        try:
            record_file.write([0, 1], np.ones((2, 1000), np.uint8))
        except MobilefitError as error:
            print(0 in record_file, 1 in record_file, error)
    """)
    assert stdout.startswith("True False Cannot cache decoded images") and "set TMPDIR" in stdout
