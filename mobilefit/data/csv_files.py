"""Reads CSV files as spreadsheets save them: with any delimiter, title rows above the header, and empty rows."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from mobilefit.data.labels import normalize_label
from mobilefit.data.splits import TRAIN_NAMES, VAL_NAMES
from mobilefit.errors import MobilefitError
from mobilefit.storage import read_text_with_limit

SUFFIXES = (".csv", ".tsv", ".txt")
MAX_FILE_BYTES = 200_000_000
LABEL_COLUMN_PATTERN = re.compile(r"(label|class|category)(name)?|labels")
SPLIT_COLUMN_PATTERN = re.compile(r"split|set|subset")
_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 50

Row = tuple[int, list[str]]
"""A line number and that row's cells. `NamedRow` has them by column name."""
NamedRow = tuple[int, dict[str, str]]


@dataclass(frozen=True)
class Header:
    line: int
    """The header's line number, or 0 if there is none."""
    columns: dict[str, int]
    column_count: int


def read_rows(path: Path, find_header: Callable[[list[Row]], Header | None]) -> Iterator[NamedRow] | None:
    """Return the data rows of `path`, or None if `find_header` rejects the first rows under every delimiter."""
    text = read_text_with_limit(path, MAX_FILE_BYTES, "a table", "Save it as 'CSV UTF-8'.")
    for delimiter in _DELIMITERS:
        if header := find_header(list(islice(_iterate_rows(path, text, delimiter, strict=False), _MAX_TITLE_ROWS))):
            rows = (row for row in _iterate_rows(path, text, delimiter, strict=True) if row[0] > header.line)
            return ((line, _map_cells_to_columns(path, line, cells, header)) for line, cells in rows)
    return None


def match_columns(cells: list[str], pattern: re.Pattern[str]) -> list[int]:
    return [index for index, cell in enumerate(cells) if pattern.fullmatch(normalize_column(cell))]


def resolve_columns(path: Path, row: Row, matches: dict[str, list[int]]) -> dict[str, int]:
    """Map each role in `matches` to its column in the header `row` of `path`. Raises `MobilefitError` if ambiguous."""
    line, cells = row
    for role, indices in matches.items():
        if len(indices) > 1:
            names = " and ".join(repr(cells[index]) for index in indices)
            raise MobilefitError(f"{path}, line {line}: {names} could each be the {role}. Rename one.")
    return {role: indices[0] for role, indices in matches.items() if indices}


def normalize_column(cell: str) -> str:
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFC", cell).casefold())


def parse_split(path: Path, line: int, cell: str | None) -> str:
    """Parse `cell` as `train`, `val` or `test`, or "" if it is None. Errors name `path` and `line`."""
    if cell is None:
        return ""
    if cell.casefold() not in TRAIN_NAMES + VAL_NAMES:
        raise MobilefitError(f"{path}, line {line}: the split is {cell!r}. Write train, val or test.")
    return next(name for name in ("train", "val", "test") if cell.casefold().startswith(name))


class LabelRegistry(dict[str, str]):
    def register(self, label: str) -> str:
        """Return the first registered spelling of `label`'s class."""
        return self.setdefault(normalize_label(label), unicodedata.normalize("NFC", " ".join(label.split())))


def resolve_file(directory: Path, name: str) -> Path:
    """Resolve `name` in `directory`, accepting Windows backslashes and macOS's decomposed Unicode."""
    name = name.replace("\\", "/")
    if name.isascii():
        return directory / name
    candidates = [directory / name, *(directory / unicodedata.normalize(form, name) for form in ("NFC", "NFD"))]
    return next(filter(os.path.exists, candidates), candidates[0])


def _map_cells_to_columns(path: Path, line: int, cells: list[str], header: Header) -> dict[str, str]:
    if any(cells[header.column_count :]):
        raise MobilefitError(f"{path}, line {line}: more than {header.column_count} cells. Quote any with a delimiter.")
    return {name: cells[index] if index < len(cells) else "" for name, index in header.columns.items()}


def _iterate_rows(path: Path, text: str, delimiter: str, strict: bool) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise MobilefitError(f"{path}, line {line}: {error}. Check that row's quotes.") from error
