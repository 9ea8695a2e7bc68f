"""Format-independent box annotations, and their validation against the image."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from mobilefit.data.csv_files import LabelRegistry
from mobilefit.data.images import ImageError, read_upright_size
from mobilefit.data.splits import Box, Sample, SkippedFile

MAX_CLASSES = 2000
# Tools differ on whether pixel coordinates start at 0 or 1.
_EDGE_TOLERANCE_PIXELS = 1
_ASPECT_RATIO_TOLERANCE = 0.02


class PixelBox(NamedTuple):
    """A bounding box in pixel coordinates."""

    left: float
    top: float
    right: float
    bottom: float
    label: str
    ignored: bool

    def __str__(self) -> str:
        return f"the {self.label} box from ({self.left:g}, {self.top:g}) to ({self.right:g}, {self.bottom:g})"


@dataclass(frozen=True)
class ImageAnnotation:
    annotation_path: Path
    image_path: Path
    size: tuple[float, float] | None
    """The width and height that the coordinates refer to, if the file states them."""
    boxes: tuple[PixelBox, ...]


@dataclass
class AnnotationValidator:
    labels: LabelRegistry
    samples: list[Sample] = field(default_factory=list)
    unusable: list[SkippedFile] = field(default_factory=list)
    skipped_boxes: list[SkippedFile] = field(default_factory=list)
    clipped_boxes: list[SkippedFile] = field(default_factory=list)

    def add_annotation(self, annotation: ImageAnnotation | SkippedFile) -> None:
        if isinstance(annotation, SkippedFile):
            return self.unusable.append(annotation)
        try:
            actual_size = read_upright_size(annotation.image_path)
        except ImageError as error:
            return self.unusable.append(SkippedFile(annotation.image_path, error.reason))
        width, height = annotation.size or actual_size
        # An image resized after annotation keeps its aspect ratio. A rotated or cropped one does not.
        if not math.isclose(width * actual_size[1], height * actual_size[0], rel_tol=_ASPECT_RATIO_TOLERANCE):
            stated = f"{annotation.annotation_path.name} states {width:g}x{height:g}"
            reason = f"it is {actual_size[0]}x{actual_size[1]} when upright, but {stated}; correct one of them"
            return self.unusable.append(SkippedFile(annotation.image_path, reason))
        boxes = (self._normalize_box(annotation, box, width, height) for box in annotation.boxes)
        self.samples.append(Sample(annotation.image_path, None, tuple(filter(None, boxes))))

    def _normalize_box(self, annotation: ImageAnnotation, box: PixelBox, width: float, height: float) -> Box | None:
        left, right = (min(max(x, 0), width) for x in (box.left, box.right))
        top, bottom = (min(max(y, 0), height) for y in (box.top, box.bottom))
        path, description = annotation.annotation_path, f"{box} of {annotation.image_path.name}"
        if not (box.left < box.right and box.top < box.bottom):
            reason = "is empty"
        elif not (left < right and top < bottom):
            reason = f"is outside the {width:g}x{height:g} image"
        elif max(box[:4]) <= 1 < min(width, height):
            reason = "lies within one pixel; give pixels, not fractions of the image"
        else:
            if max(left - box.left, top - box.top, box.right - right, box.bottom - bottom) > _EDGE_TOLERANCE_PIXELS:
                self.clipped_boxes.append(SkippedFile(path, f"{description} is partly outside the image"))
            edges = top / height, left / width, bottom / height, right / width
            return Box(*edges, self.labels.register(box.label), box.ignored)
        self.skipped_boxes.append(SkippedFile(path, f"{description} {reason}"))
        return None


def parse_coordinate(value: object, name: str) -> float:
    """Parse `value` as a finite number. Raises `ValueError`, naming the field `name`."""
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{name} is {'missing' if value is None else repr(value)}, not a number")
    return number


def parse_size(width: object, height: object) -> tuple[float, float] | None:
    """Parse `width` and `height`. Return None if either is missing or zero, as some tools write them."""
    size = parse_coordinate(width or 0, "width"), parse_coordinate(height or 0, "height")
    return size if min(size) > 0 else None
