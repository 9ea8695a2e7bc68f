"""Samples and splits, independent of the dataset's format."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mobilefit.data.image_validation import ImageIdentity, validate_images
from mobilefit.encoding import stored_as
from mobilefit.errors import MobilefitError
from mobilefit.progress import logger

TRAIN_NAMES = ("train", "training")
VAL_NAMES = ("val", "valid", "validation", "test", "testing")  # in order of preference
# Images are detected by content. The suffix only distinguishes a damaged image from an unrelated file.
IMAGE_SUFFIX = re.compile(r"\.(jpe?g|jfif|png|bmp|gif|p[bgp]m|tiff?|webp|avif|hei[cf]|jxl)", re.IGNORECASE)
_MAX_LOGGED_FILES = 20


@stored_as("Box", "top left bottom right label ignored")
class Box(NamedTuple):
    """A bounding box whose edges are fractions of the upright image's height and width."""

    top: float
    left: float
    bottom: float
    right: float
    label: str
    ignored: bool = False
    """COCO's `iscrowd` or VOC's `difficult`: neither a detection nor a miss is counted."""


@dataclass(frozen=True)
class Sample:
    path: Path
    label: str | None
    boxes: tuple[Box, ...] | None = None
    """None unless the image is annotated for detection."""

    @property
    def has_image_suffix(self) -> bool:
        return bool(IMAGE_SUFFIX.fullmatch(self.path.suffix))

    @property
    def classes(self) -> set[str]:
        return {box.label for box in self.boxes or ()} if self.label is None else {self.label}


@dataclass(frozen=True)
class SkippedFile:
    path: Path
    reason: str


@dataclass(frozen=True)
class Split:
    source: Path
    """The directory, table or annotation root."""
    files: tuple[Sample, ...]
    split_name: str | None = None
    """None for a directory. Otherwise the split's name, or "" if the source defines no splits."""
    unusable: tuple[SkippedFile, ...] = ()
    """Images whose annotations are unusable."""
    skipped_boxes: tuple[SkippedFile, ...] = ()
    item_noun: str = "rows"

    @property
    def name(self) -> str:
        return f"{self.source.name}/" if self.split_name is None else f"the {self.split_name} {self.item_noun}"

    def __str__(self) -> str:
        return f"{self.source} ({self.split_name} {self.item_noun})" if self.split_name else str(self.source)


@dataclass(frozen=True)
class Layout:
    """A dataset's splits before validation. Data without splits is all `train`."""

    train: Split | None
    val: Split | None
    ignored: tuple[Path, ...] = ()
    """The images of the source that are in neither split."""


def log_skipped_files(summary: str, files: Sequence[SkippedFile], directory: Path) -> None:
    """Log `summary`, then the first `files`, relative to `directory`, with their reasons."""
    if files:
        logger.info(f"{summary}:")
    for file in files[:_MAX_LOGGED_FILES]:
        path = file.path.relative_to(directory) if file.path.is_relative_to(directory) else file.path
        logger.info(f"  {path}: {file.reason}")
    if len(files) > _MAX_LOGGED_FILES:
        logger.info(f"  and {len(files) - _MAX_LOGGED_FILES} more")


def scan_split(split: Split) -> tuple[dict[Sample, ImageIdentity], list[SkippedFile]]:
    """Return the identities of `split`'s usable images, and the files that were skipped."""
    is_listed = split.split_name is not None
    identities, skipped = {}, list(split.unusable)
    results = validate_images([sample.path for sample in split.files], str(split))
    for sample, result in zip(split.files, results, strict=True):
        if result.identity:
            identities[sample] = result.identity
        elif is_listed or result.kind != "other" or sample.has_image_suffix:
            skipped.append(SkippedFile(sample.path, result.detail))

    unlabeled = [sample for sample in identities if sample.label is None]
    if len(unlabeled) == len(identities):
        return identities, skipped
    if len(unlabeled) > len(identities) / 2 and not is_listed:
        raise MobilefitError(
            f"{split} has {len(unlabeled)} top-level images and {len(identities) - len(unlabeled)} in subdirectories. "
            "Put every image in a class directory, or none."
        )
    reason = "its row has no label; give it one" if is_listed else "outside every class directory; move it into one"
    skipped += [SkippedFile(sample.path, reason) for sample in unlabeled]
    return {sample: identity for sample, identity in identities.items() if sample.label is not None}, skipped
