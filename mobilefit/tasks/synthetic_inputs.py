"""Synthetic inputs, for checking a model file and for the sample beside it. No user data is ever written there."""

import io
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from mobilefit.data.images import load_pixels
from mobilefit.data.modalities import Records
from mobilefit.data.preprocess import Pixels, Preprocess

SAMPLE_IMAGE_NAME = "sample.png"
_SHAPE_COUNT = 24


@dataclass(frozen=True)
class SampleInput:
    files: dict[str, bytes]
    manifest_fields: dict[str, Any]
    records: Records
    """The decoded sample, as a batch of one."""


def create_sample_image(preprocess: Preprocess, is_preprocess_known: bool) -> SampleInput:
    """Unless `is_preprocess_known`, the decoded sample is an arbitrary tensor, so the image file is omitted."""
    files = {SAMPLE_IMAGE_NAME: create_sample_png(preprocess)}
    with write_temporary_files(files) as directory:
        pixels = load_pixels(directory / SAMPLE_IMAGE_NAME, preprocess)[None]
    if not is_preprocess_known:
        return SampleInput({}, {"image": None}, pixels)
    return SampleInput(files, {"image": SAMPLE_IMAGE_NAME}, pixels)


def create_sample_png(preprocess: Preprocess) -> bytes:
    """Oversized, non-square and asymmetric, to expose a wrong resize, crop, rotation or channel order."""
    height = int(preprocess.size / preprocess.crop_pct) * 5 // 4
    image = Image.new("RGB", (height * 4 // 3, height), (70, 130, 200))
    draw, rng = ImageDraw.Draw(image), np.random.default_rng(0)
    for index in range(_SHAPE_COUNT):
        center, radius = rng.uniform(0, image.size), rng.uniform(0.03, 0.2, 2) * height
        draw_shape = draw.ellipse if index % 2 else draw.rectangle
        draw_shape([*(center - radius), *(center + radius)], tuple(rng.integers(0, 256, 3).tolist()))
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def create_test_pattern(resolution: int, image_count: int) -> Pixels:
    """Colored patches plus noise, which activate a network more than noise alone."""
    rng = np.random.default_rng(0)
    patches = rng.integers(0, 192, (image_count, 8, 8, 3), np.uint8)
    cells = np.arange(resolution) * 8 // resolution
    pixels: Pixels = rng.integers(0, 64, (image_count, resolution, resolution, 3), np.uint8)
    pixels += patches[:, cells][:, :, cells]
    return pixels


@contextmanager
def write_temporary_files(files: dict[str, bytes]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as directory:
        for name, content in files.items():
            Path(directory, name).write_bytes(content)
        yield Path(directory)
