"""Reads COCO annotations: one JSON file of images, categories and annotations."""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from mobilefit.data.annotations.boxes import ImageAnnotation, PixelBox, parse_coordinate, parse_size
from mobilefit.data.csv_files import resolve_file
from mobilefit.errors import MobilefitError
from mobilefit.storage import MALFORMED_DATA_ERRORS, format_data_error, read_with_limit

_MAX_FILE_BYTES = 1_000_000_000


def read_coco(path: Path) -> list[ImageAnnotation]:
    """Parse the JSON file `path` and locate its images. Raises `MobilefitError` if it is malformed."""
    try:
        content = json.loads(read_with_limit(path, _MAX_FILE_BYTES, "COCO annotations"))
        images = _index_by_id(content["images"], "images")
        categories = _index_by_id(content["categories"], "categories")
        boxes = defaultdict(list)
        for number, annotation in enumerate(content.get("annotations", ()), 1):
            try:
                image_id = _resolve_id(annotation, "image_id", images)
                category = categories[_resolve_id(annotation, "category_id", categories)]
                boxes[image_id].append(_parse_box(annotation, category))
            except MALFORMED_DATA_ERRORS as error:
                raise ValueError(f"in annotation {number}, {format_data_error(error)}") from error
        image_paths = _locate_images(path, [entry["file_name"].strip() for entry in images.values()])
        sizes = (parse_size(entry.get("width"), entry.get("height")) for entry in images.values())
        return [
            ImageAnnotation(path, image_path, size, tuple(boxes[image_id]))
            for image_id, image_path, size in zip(images, image_paths, sizes, strict=True)
        ]
    except MALFORMED_DATA_ERRORS as error:
        raise MobilefitError(f"{path} is not usable COCO JSON: {format_data_error(error)}. Export it again.") from error


def _index_by_id(entries: list[dict[str, Any]], kind: str) -> dict[str, dict[str, Any]]:
    entry_by_id: dict[str, dict[str, Any]] = {}
    for entry in entries:
        if entry_by_id.setdefault(_normalize_id(entry["id"]), entry) != entry:
            raise ValueError(f"two {kind} have the id {entry['id']}")
    return entry_by_id


def _normalize_id(value: object) -> str:
    """Tools write 7, 7.0 or "7"."""
    return str(value).strip().removesuffix(".0")


def _resolve_id(annotation: Mapping[str, Any], key: str, entries: Mapping[str, Any]) -> str:
    if _normalize_id(annotation[key]) not in entries:
        raise ValueError(f"the {key} {annotation[key]!r} is not listed")
    return _normalize_id(annotation[key])


def _parse_box(annotation: Mapping[str, Any], category: Mapping[str, Any]) -> PixelBox:
    if not isinstance(annotation["bbox"], list) or len(annotation["bbox"]) != 4:
        raise ValueError("the bbox is not [x, y, width, height]")
    if category["name"] is None or not str(category["name"]).strip():
        raise ValueError("the category has no name")
    left, top, width, height = (parse_coordinate(value, "a bbox coordinate") for value in annotation["bbox"])
    is_crowd = _normalize_id(annotation.get("iscrowd")).lower() in ("1", "true")
    return PixelBox(left, top, left + width, top + height, str(category["name"]), is_crowd)


def _locate_images(path: Path, names: list[str]) -> list[Path]:
    """COCO does not store the image directory. Use the first conventional one that contains any of `names`."""
    split, root = path.stem.rpartition("_")[2], path.parent.parent
    directories = [
        parent / subdirectory
        for parent in (path.parent, root if path.parent.name else Path(".."))
        for subdirectory in (split, f"images/{split}", "", "images", "data")
    ]
    for candidate_names in names, [PureWindowsPath(name).name for name in names]:
        for directory in directories:
            if directory.is_dir() and any(resolve_file(directory, name).is_file() for name in candidate_names[:100]):
                return [resolve_file(directory, name) for name in candidate_names]
    return [resolve_file(path.parent, name) for name in names]
