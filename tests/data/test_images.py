import io
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from mobilefit.data.images import ImageError, iterate_batches, load_batch, load_pixels
from mobilefit.data.preprocess import Preprocess


def create_preprocess(size=32, crop_pct=1.0, interpolation="bilinear"):
    return Preprocess(size, crop_pct, interpolation, (0.5, 0.25, 0.0), (0.5, 0.25, 2.0))


def create_gradient(width=32, height=32):
    y, x = np.mgrid[:height, :width]
    return Image.fromarray(np.dstack([255 * x // width, 255 * y // height, 0 * x + 90]).astype(np.uint8))


def create_noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def encode_image(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def create_png_with_size(width, height):
    png = encode_image(create_gradient(), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "image.JPG"  # The format is detected from content, not from the suffix.


# The sizes and crop offsets are those of torchvision's Resize and CenterCrop, which timm uses.
@pytest.mark.parametrize(
    ("source", "crop_pct", "interpolation", "resized", "corner"),
    [
        ((500, 375), 0.875, "bicubic", (341, 256), (58, 16)),
        ((333, 500), 0.95, "bilinear", (235, 352), (6, 64)),
        ((100, 101), 0.9, "bicubic", (248, 250), (12, 13)),
    ],
)
def test_load_pixels_matches_timm_resize_and_crop(path, source, crop_pct, interpolation, resized, corner):
    path.write_bytes(encode_image(create_noise(*source), "JPEG"))
    with Image.open(path) as image:
        resized_pixels = np.asarray(image.resize(resized, Image.Resampling[interpolation.upper()]))
    left, top = corner
    pixels = load_pixels(path, create_preprocess(224, crop_pct, interpolation))
    np.testing.assert_array_equal(pixels, resized_pixels[top : top + 224, left : left + 224])


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(path, format, orientation):
    image = create_gradient()
    image.getexif()[ExifTags.Base.Orientation] = orientation
    path.write_bytes(encode_image(image, format, exif=image.getexif(), lossless=True))
    np.testing.assert_array_equal(load_pixels(path, create_preprocess()), ImageOps.exif_transpose(image))


@pytest.mark.parametrize(
    ("mode", "format", "expected_mode"),
    [
        ("CMYK", "JPEG", "RGB"),
        ("RGBA", "PNG", "RGB"),
        ("RGB", "WEBP", "RGB"),
        ("RGB", "AVIF", "RGB"),
        ("RGB", "BMP", "RGB"),
        ("L", "JPEG", "L"),
        ("LA", "PNG", "L"),
        ("P", "GIF", "P"),
    ],
)
def test_color_modes_decode_to_same_rgb(path, mode, format, expected_mode):
    path.write_bytes(encode_image(create_gradient().convert(mode), format, quality=98))
    expected = np.asarray(create_gradient().convert(expected_mode).convert("RGB"), int)
    assert np.abs(load_pixels(path, create_preprocess()) - expected).mean() < 3


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_16_bit_grayscale_is_scaled_not_clipped(path, format):
    gray = np.asarray(create_gradient().convert("L"))
    path.write_bytes(encode_image(Image.fromarray(gray.astype(np.uint16) * 257), format))
    np.testing.assert_array_equal(load_pixels(path, create_preprocess()), np.dstack([gray] * 3))


@pytest.mark.parametrize(
    ("image", "options"),
    [(Image.new("RGBA", (32, 32), (9, 99, 0, 0)), {}), (Image.new("P", (32, 32)), {"transparency": 0})],
)
def test_transparency_becomes_white(path, image, options):
    path.write_bytes(encode_image(image, "PNG", **options))
    assert load_pixels(path, create_preprocess()).min() == 255


def test_jpeg_draft_decode_matches_full_decode(path):
    image = create_gradient(1200, 900)
    path.write_bytes(encode_image(image, "JPEG", quality=95))
    expected = np.asarray(image.resize((42, 32), Image.Resampling.BILINEAR), int)[:, 5:37]
    assert np.abs(load_pixels(path, create_preprocess()) - expected).max() <= 3


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        pytest.param(b"", "not an image", id="empty"),
        pytest.param(create_png_with_size(20_000, 20_000), "150 megapixels", id="huge"),
        pytest.param(encode_image(create_gradient(1, 200), "PNG"), "crop it", id="strip"),
        pytest.param(encode_image(create_gradient().convert("F"), "TIFF"), "floating-point", id="float"),
        pytest.param(encode_image(create_noise(64, 64), "JPEG")[:-300], "damaged", id="truncated jpeg"),
        pytest.param(
            encode_image(create_noise(64, 64), "JPEG", progressive=True)[:-300], "damaged", id="truncated progressive"
        ),
        pytest.param(encode_image(create_noise(64, 64), "PNG")[:-300], "damaged", id="truncated png"),
        pytest.param(encode_image(create_noise(64, 64), "WEBP")[:-300], "damaged", id="truncated webp"),
    ],
)
def test_unusable_file_error_names_file_and_reason(path, content, reason):
    path.write_bytes(content)
    with pytest.raises(ImageError, match=f"image.JPG.*{reason}"):
        load_pixels(path, create_preprocess())
    with pytest.raises(ImageError, match=reason):
        load_batch([path], create_preprocess())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
def test_corrupted_file_loads_or_raises_image_error(path, format):
    rng = np.random.default_rng(0)
    original = np.frombuffer(encode_image(create_noise(48, 48), format), np.uint8)
    rejected_count = 0
    for trial in range(60):
        content = original[: rng.integers(1, len(original)) if trial % 2 else None].copy()
        content[rng.integers(0, len(content), 2)] = rng.integers(0, 256, 2)
        path.write_bytes(content.tobytes())
        try:
            assert load_pixels(path, create_preprocess()).shape == (32, 32, 3)
        except ImageError:
            rejected_count += 1
    assert rejected_count >= 25


def test_iterate_batches_is_ordered_and_lazy(tmp_path):
    paths = [tmp_path / f"{gray_level}.png" for gray_level in range(6)]
    for gray_level in range(5):
        Image.new("L", (8, 8), gray_level).save(paths[gray_level])
    assert [batch[:, 0, 0, 0].tolist() for batch in iterate_batches(paths[:5], create_preprocess(), 2)] == [
        [0, 1],
        [2, 3],
        [4],
    ]
    stream = iterate_batches(paths, create_preprocess(), 5)
    assert next(stream).shape == (5, 32, 32, 3)
    with pytest.raises(ImageError, match=r"5\.png.*check the path"):
        next(stream)


def test_normalize_applies_mean_and_std_per_channel(path):
    path.write_bytes(encode_image(Image.new("RGB", (32, 32), (255, 0, 51)), "PNG"))
    inputs = create_preprocess().normalize(load_batch([path], create_preprocess()))
    np.testing.assert_allclose(inputs[0, :, 3, 7], [1, -1, 0.1], atol=1e-6)


def test_heic_without_decoder_raises_with_hint(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    path.write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    with pytest.raises(ImageError, match=r"HEIC.*pip install pillow-heif.*convert it to JPEG"):
        load_pixels(path, create_preprocess())


def test_heic_orientation_is_applied_once(path):
    heif = pytest.importorskip("pillow_heif")
    upright = np.zeros((64, 64, 3), np.uint8)
    upright[:32, :32] = 200, 40, 40
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    rotated = np.ascontiguousarray(np.rot90(upright))
    with path.open("wb") as file:
        heif.encode("RGB", (64, 64), rotated.tobytes(), file, quality=95, exif=exif.tobytes())
    actual = load_pixels(path, Preprocess(64, 1.0, "bilinear", (0, 0, 0), (1, 1, 1)))
    assert abs(actual.astype(int) - upright).mean() < 3
