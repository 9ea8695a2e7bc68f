"""Parses the metadata conventions of other tools: ONNX's image properties, and those of Ultralytics' exporter."""

import ast
import re
from collections.abc import Mapping
from typing import Any

from mobilefit.networks.validation import RESOLUTION_RANGE

PIXEL_FORMAT_KEY = "Image.BitmapPixelFormat"
_CHANNEL_ORDERS = {"rgb8": "rgb", "rgba8": "rgb", "bgr8": "bgr", "bgra8": "bgr"}
# The mean and std that map pixels from 0 to 1 to each Image.NominalPixelRange.
_NORMALIZATIONS = {
    "nominalrange_0_255": (0.0, 1 / 255),
    "normalized_0_1": (0.0, 1.0),
    "normalized_1_1": (0.5, 0.5),
    "nominalrange_16_235": (-16 / 219, 1 / 219),
}
# From this release on, Ultralytics feeds its classifiers pixels from 0 to 1. YOLOv5 uses ImageNet's mean and std.
_MIN_ULTRALYTICS_VERSION = (8, 1)
_MAX_LITERAL_LENGTH = 10_000_000


def parse_image_properties(properties: Mapping[str, str]) -> dict[str, Any]:
    """The ModelMetadata fields in `properties`, by ONNX's MetadataProps.md. Keys and values are case-insensitive."""
    values = {key.lower(): value.strip().lower() for key, value in properties.items()}
    return {
        "channel_order": _CHANNEL_ORDERS.get(values.get(PIXEL_FORMAT_KEY.lower(), "")),
        "normalization": _NORMALIZATIONS.get(values.get("image.nominalpixelrange", "")),
        "takes_linear_light": values.get("image.colorspacegamma") == "linear",
    }


def parse_ultralytics_properties(properties: Mapping[str, Any]) -> dict[str, Any]:
    """The ModelMetadata fields in `properties`. Values that another tool stored under the same keys are ignored."""
    version = re.match(r"(\d{1,4})\.(\d{1,4})", str(properties.get("version")))
    is_known_classifier = (
        (properties.get("author"), properties.get("task")) == ("Ultralytics", "classify")
        and version is not None
        and tuple(map(int, version.groups())) >= _MIN_ULTRALYTICS_VERSION
    )
    return {
        "labels": _parse_names(parse_literal(properties.get("names"))),
        "default_resolution": _parse_size(parse_literal(properties.get("imgsz"))),
        "normalization": (0.0, 1.0) if is_known_classifier else None,
    }


def parse_literal(value: Any) -> Any:
    """Evaluate `value` if it is the text of a Python literal, which runs no code. Other text gives None."""
    if not isinstance(value, str):
        return value
    try:
        return ast.literal_eval(value) if len(value) <= _MAX_LITERAL_LENGTH else None
    except ValueError, TypeError, SyntaxError, MemoryError, RecursionError:
        return None


def _parse_names(names: Any) -> tuple[str, ...]:
    if isinstance(names, dict):  # The keys are output indices, as strings in JSON, in any order.
        by_index = {str(index): name for index, name in names.items()}
        names = [by_index.get(str(index)) for index in range(len(names))]
    is_valid = isinstance(names, list) and all(isinstance(name, str | int) for name in names)
    return tuple(map(str, names)) if is_valid else ()


def _parse_size(size: Any) -> int | None:
    match size:
        case int(side) | [int(side)]:
            pass
        case [int(side), int(width)] if side == width:
            pass
        case _:
            return None
    return side if RESOLUTION_RANGE[0] <= side <= RESOLUTION_RANGE[1] else None
