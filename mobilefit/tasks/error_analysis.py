"""Where an exported model and the original differ on the validation split. The fields are keys of report.json."""

import base64
import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

from mobilefit.tasks.metrics import Interval


@dataclass(frozen=True)
class ClassAccuracy:
    label: str
    count: int
    original_top1: float
    top1: float
    top1_interval: Interval


@dataclass(frozen=True)
class ClassPrecision:
    """The average precision, at an IoU of 0.5, on `count` boxes."""

    label: str
    count: int
    original_ap50: float
    ap50: float
    ap50_interval: Interval


@dataclass(frozen=True)
class AnnotatedImage:
    """An image with the exported model's boxes drawn on it, and its counts of predicted and ground-truth boxes."""

    image: str
    found: int
    true: int | None
    thumbnail: str


@dataclass(frozen=True)
class Disagreement:
    """An image for which the exported model and the original predict different classes."""

    image: str
    """Its directory and file name."""
    truth: str | None
    original_label: str
    original_probability: float
    label: str
    probability: float
    thumbnail: str


@dataclass(frozen=True)
class ErrorAnalysis:
    """A task fills the sections that apply to it. Classes are sorted by accuracy drop, largest first."""

    classes: tuple[ClassAccuracy, ...]
    disagreements: int
    lost: int | None
    """The count of samples on which only the original is correct. None without labels."""
    gained: int | None
    examples: tuple[Disagreement, ...]
    precisions: tuple[ClassPrecision, ...] = ()
    drawn: tuple[AnnotatedImage, ...] = ()


def encode_thumbnail(image: Image.Image) -> str:
    """A base64 JPEG of the pixels of `image`, without metadata such as location, time and camera."""
    jpeg = io.BytesIO()
    Image.fromarray(np.asarray(image)).save(jpeg, "JPEG", quality=70)
    return base64.b64encode(jpeg.getvalue()).decode()
