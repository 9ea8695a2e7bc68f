"""Augments calibration images to cover the exposure, contrast and color that a camera gives, whatever their own.

Ranges, equalization gains and bias corrections hold only for activations like those that they were fitted on.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import Generator
from PIL import Image

from mobilefit.data.modalities import InputTransform, Records
from mobilefit.data.photometric import FloatImage, get_image_views, stretch_levels, to_pixels
from mobilefit.data.preprocess import Pixels
from mobilefit.data.sample_stores import RecordFile, SampleStore

_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
_PATCH_COUNT = 6


class AugmentedStore(SampleStore):
    """`count` samples that cycle through `source`. Each depends only on its index, and is computed once."""

    def __init__(self, source: SampleStore, count: int) -> None:
        self._source, self._count = source, count
        self._record_file = RecordFile(source.input_transform.record_dtype)

    @property
    def input_transform(self) -> InputTransform:
        return self._source.input_transform

    def __len__(self) -> int:
        return self._count

    def load(self, indices: Sequence[int]) -> Records:
        if missing := [index for index in dict.fromkeys(indices) if index not in self._record_file]:
            records = self._source.load([index % len(self._source) for index in missing])
            for images in get_image_views(records, self.input_transform):
                for index, pixels in zip(missing, images, strict=True):
                    pixels[:] = _augment_image(pixels, index)
            self._record_file.write(missing, records)
        return self._record_file.read(indices)


def _augment_image(pixels: Pixels, index: int) -> Pixels:
    # Every block of indices has each transform once, in an order that is independent of the interleaved classes.
    block, offset = divmod(index, len(_TRANSFORMS))
    transform = _TRANSFORMS[np.random.default_rng([0, block]).permutation(len(_TRANSFORMS))[offset]]
    if transform is None:
        return pixels
    generator = np.random.default_rng([1, index])
    image = _randomize_color(_randomize_gamma(stretch_levels(pixels), generator), generator)
    return to_pixels(transform(image, generator))


def _sample_log_uniform(generator: Generator, low: float, high: float) -> float:
    return math.exp(generator.uniform(math.log(low), math.log(high)))


def _randomize_gamma(image: FloatImage, generator: Generator) -> FloatImage:
    """Move the mean toward mid-gray, which stretching does not do for an image with clipped highlights or shadows."""
    gamma = math.log(generator.uniform(0.35, 0.55)) / math.log(min(max(float(image.mean()), 0.05), 0.95))
    return image ** np.float32(min(max(gamma, 0.4), 3))


def _randomize_color(image: FloatImage, generator: Generator) -> FloatImage:
    """Permute the hues and set a random saturation. Missing chroma is synthesized from luma and position."""
    luma = (image @ _LUMA_WEIGHTS)[..., None]
    chroma = (image - luma)[..., generator.permutation(3)]
    actual_std, requested_std = float(chroma.std()), _sample_log_uniform(generator, 0.03, 0.2)
    if actual_std >= requested_std:
        return (luma + chroma * (requested_std / actual_std)).clip(0, 1)
    height, width, _ = image.shape
    palette = _create_color_field(generator, (1, 5), (1, 256))[0]
    noise = palette[to_pixels(luma[..., 0])] + _create_color_field(generator, (4, 4), (height, width))
    noise -= (noise @ _LUMA_WEIGHTS)[..., None]
    chroma = chroma + noise * (0.7 * math.sqrt(requested_std**2 - actual_std**2))
    return np.asarray((luma + chroma).clip(0, 1), np.float32)


def _create_color_field(generator: Generator, grid_shape: tuple[int, int], shape: tuple[int, int]) -> FloatImage:
    """Standard normal colors on a grid of `grid_shape`, interpolated to `shape`."""
    planes = map(Image.fromarray, generator.standard_normal((3, *grid_shape), np.float32))
    return np.stack([np.asarray(plane.resize(shape[::-1], Image.Resampling.BICUBIC)) for plane in planes], 2)


def _underexpose_image(image: FloatImage, generator: Generator) -> FloatImage:
    return image * _sample_log_uniform(generator, 0.18, 0.5)


def _overexpose_image(image: FloatImage, generator: Generator) -> FloatImage:
    return image * generator.uniform(1.3, 2.5)


def _reduce_contrast(image: FloatImage, generator: Generator) -> FloatImage:
    contrast = generator.uniform(0.3, 0.6)
    return image * contrast + generator.uniform(0, 1 - contrast)


def _increase_contrast(image: FloatImage, generator: Generator) -> FloatImage:
    return np.asarray((image - 0.5) * generator.uniform(1, 1.4) + 0.5, np.float32)


def _draw_patches(image: FloatImage, generator: Generator) -> FloatImage:
    """Draw flat, inverted and striped rectangles: the hard edges of text and man-made objects set the early ranges."""
    overlay = image.copy()
    for _ in range(_PATCH_COUNT):
        height, width = (math.ceil(side * _sample_log_uniform(generator, 0.1, 0.5)) for side in image.shape[:2])
        top, left = generator.integers([len(image) - height + 1, image.shape[1] - width + 1])
        patch = overlay[top : top + height, left : left + width]
        colors = np.where(generator.random((2, 1)) < 0.5, generator.integers(2, size=(2, 3)), generator.random((2, 1)))
        angle, frequency = generator.uniform(0, math.pi), _sample_log_uniform(generator, 0.2, 2)
        phases = np.add.outer(np.arange(height) * math.cos(angle), np.arange(width) * math.sin(angle)) * frequency
        patch[:] = (colors[0], 1 - patch, colors[(np.sin(phases) > 0).astype(int)])[generator.integers(3)]
    # Opaque stripes would exceed what a lens resolves, and widen the ranges at the cost of dark images.
    return image + (overlay - image) * generator.uniform(0.4, 0.9)


# None keeps the image as it is. Dark images are frequent because their signal is the weakest against rounding noise.
_TRANSFORMS: tuple[Callable[[FloatImage, Generator], FloatImage] | None, ...] = (
    *[None] * 3,
    *[_underexpose_image] * 3,
    _overexpose_image,
    _reduce_contrast,
    _increase_contrast,
    _draw_patches,
)
