"""Image augmentation. Images are decoded once as uncropped squares, and every crop is resized from those."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

from mobilefit.data.preprocess import Pixels, Preprocess
from mobilefit.data.sample_stores import ImageStore
from mobilefit.networks.graph import Array

_MAX_ASPECT_RATIO = 4 / 3


def remove_crop(preprocess: Preprocess) -> Preprocess:
    """The preprocessing that keeps the whole square from which `preprocess` takes its center crop."""
    return replace(preprocess, size=max(preprocess.size, math.floor(preprocess.size / preprocess.crop_pct)), crop_pct=1)


@dataclass(frozen=True)
class Crop:
    top: int
    left: int
    height: int
    width: int
    is_flipped: bool = False

    @classmethod
    def from_center(cls, image_size: int, fraction: float) -> Crop:
        size = min(image_size, round(image_size * fraction))
        return cls((image_size - size) // 2, (image_size - size) // 2, size, size)

    @classmethod
    def from_box(cls, image_size: int, box: Array) -> Crop:
        """The pixels that `box`, as (top, left, bottom, right) in fractions of the image, touches."""
        top, left = np.floor(box[:2] * image_size).astype(int).clip(0, image_size - 1).tolist()
        bottom, right = np.ceil(box[2:] * image_size).astype(int).clip(max=image_size).tolist()
        return cls(top, left, max(bottom - top, 1), max(right - left, 1))

    @classmethod
    def sample_random(cls, image_size: int, min_area: float, allow_flip: bool, rng: np.random.Generator) -> Crop:
        area, aspect = rng.uniform(min_area, 1), _MAX_ASPECT_RATIO ** rng.uniform(-1, 1)
        height, width = (min(image_size, round(image_size * math.sqrt(area * ratio))) for ratio in (aspect, 1 / aspect))
        top, left = (int(rng.integers(image_size - length + 1)) for length in (height, width))
        return cls(top, left, height, width, allow_flip and rng.random() < 0.5)


def crop_images(squares: Pixels, crops: Sequence[Crop], preprocess: Preprocess) -> Pixels:
    """Apply one of `crops` to each of `squares`, and resize it to `preprocess.size`."""
    size = preprocess.size
    pixels = np.empty((len(squares), size, size, 3), np.uint8)
    for square, crop, result in zip(squares, crops, pixels, strict=True):
        region = square[None, crop.top :, crop.left :][:, : crop.height, : crop.width]
        image = torch.from_numpy(np.ascontiguousarray(region)).permute(0, 3, 1, 2)
        # With antialiasing this equals Pillow's filter, and is five times as fast.
        image = F.interpolate(image, (size, size), mode=preprocess.interpolation, antialias=True)
        torch.from_numpy(result).copy_((image.flip(3) if crop.is_flipped else image)[0].permute(1, 2, 0))
    return pixels


@dataclass(frozen=True)
class CutMix:
    """Each image keeps the left `fractions` of its width, and takes the rest from the previous image in the batch."""

    fractions: NDArray[np.float32]

    @classmethod
    def sample_random(cls, batch_size: int, probability: float, rng: np.random.Generator) -> CutMix:
        is_mixed = rng.random(batch_size) < probability
        return cls(np.where(is_mixed, rng.uniform(0.5, 1, batch_size), 1).astype(np.float32))

    def mix_images(self, pixels: Pixels) -> Pixels:
        boundaries = np.rint(self.fractions * pixels.shape[2]).astype(int)
        mixed = pixels.copy() if min(self.fractions) < 1 else pixels
        for index in np.flatnonzero(self.fractions < 1):
            mixed[index, :, boundaries[index] :] = pixels[index - 1, :, boundaries[index] :]
        return mixed


class CenterCropStore(ImageStore):
    """The center crops of `squares`, as a network with `preprocess` receives them."""

    def __init__(self, squares: ImageStore, preprocess: Preprocess) -> None:
        self.squares, self.preprocess = squares, preprocess

    def __len__(self) -> int:
        return len(self.squares)

    def load(self, indices: Sequence[int]) -> Pixels:
        crop = Crop.from_center(self.squares.preprocess.size, self.preprocess.crop_pct)
        return crop_images(self.squares.load(indices), [crop] * len(indices), self.preprocess)
