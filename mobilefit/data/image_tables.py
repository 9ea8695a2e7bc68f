"""Discovers the images, classes and splits that a CSV file lists."""

import re
from collections import defaultdict
from functools import partial
from pathlib import Path

from mobilefit.data import csv_files
from mobilefit.data.csv_files import Header, Row, normalize_column
from mobilefit.data.splits import IMAGE_SUFFIX, Layout, Sample, Split
from mobilefit.errors import MobilefitError
from mobilefit.progress import logger

_COLUMN_PATTERNS = {
    "path": re.compile(r"(image|img|photo|file)?(path|file|filename)|(image|img|photo)(name)?"),
    "label": csv_files.LABEL_COLUMN_PATTERN,
    "split": csv_files.SPLIT_COLUMN_PATTERN,
}


def read_image_table(path: Path) -> Layout:
    """Read the path, label and split columns of `path`. Raises `MobilefitError` with the line of an invalid row."""
    if (rows := csv_files.read_rows(path, partial(_find_header, path))) is None:
        raise MobilefitError(f"{path} has no header row that names a `path` and a `label` column. Add one.")
    splits: dict[str, dict[Path, str | None]] = defaultdict(dict)
    label_registry = csv_files.LabelRegistry()
    for line, cells in rows:
        if _COLUMN_PATTERNS["path"].fullmatch(normalize_column(name := cells["path"])):
            continue  # a repeated header, from concatenated tables
        if not name:
            raise MobilefitError(f"{path}, line {line}: the path is empty. Fill it in, or remove the row.")
        split = csv_files.parse_split(path, line, cells.get("split"))
        label = label_registry.register(cells.get("label", "")) or None
        if (first := splits[split].setdefault(csv_files.resolve_file(path.parent, name), label)) != label:
            raise MobilefitError(f"{path}, line {line}: {name} is already labeled {first!r}. Keep one of its rows.")
    if not splits:
        raise MobilefitError(f"{path} has a header and no rows. List one image per row.")

    def create_split(*names: str) -> Split | None:
        name = next((name for name in names if name in splits), None)
        return None if name is None else Split(path, tuple(Sample(*row) for row in splits[name].items()), name)

    ignored = tuple(splits.get("test", ())) if "val" in splits else ()
    return Layout(create_split("", "train"), create_split("val", "test"), ignored)


def _find_header(path: Path, first_rows: list[Row]) -> Header | None:
    """Return None unless `first_rows` were split at the correct delimiter."""
    for index, (line, cells) in enumerate(first_rows):
        matches = {role: csv_files.match_columns(cells, pattern) for role, pattern in _COLUMN_PATTERNS.items()}
        only_paths = all(sum(map(bool, row)) == 1 and _is_image_name(max(row)) for _, row in first_rows[index + 1 :])
        if matches["path"] and (matches["label"] or (only_paths and sum(map(bool, cells)) == 1)):
            return Header(line, csv_files.resolve_columns(path, (line, cells), matches), len(cells))
    if first_rows and all(len(cells) == 2 and _is_image_name(cells[0]) for _, cells in first_rows):
        logger.info(f"{path} has no header: reading its columns as path and label.")
        return Header(0, {"path": 0, "label": 1}, 2)
    return None


def _is_image_name(cell: str) -> bool:
    return bool(IMAGE_SUFFIX.fullmatch(f".{cell.rpartition('.')[2]}"))
