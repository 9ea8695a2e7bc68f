"""Reads a file of class names: one per line, with or without output indices, or a JSON or Python list or mapping."""

import ast
import csv
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mobilefit.data import csv_files
from mobilefit.data.labels import normalize_label
from mobilefit.errors import MobilefitError, format_option
from mobilefit.progress import logger
from mobilefit.storage import read_text_with_limit

_MAX_FILE_BYTES = 10_000_000
_INDEX = r"""["']?(?P<index>\d{1,6})(?:\.0)?["']?"""
# These separators are rare after a number that is part of a name. A space is not: "5 euro".
_DELIMITED_PATTERNS = (
    re.compile(rf"(?:- +)?{_INDEX}(?: *[\t:,;|=]|[.)]\s| +- )\s*(?P<name>.+)"),
    re.compile(rf"(?P<name>.+?) *[\t:,;|=]\s*{_INDEX},?"),
)
_SPACED_PATTERN = re.compile(rf"{_INDEX}\s+(?P<name>.+)")
_COLUMN = r"""["']?(?:index|idx|id|no|number|#|(?:class|label|category|display)(?:[ _]?(?:id|index|name))?|name)["']?"""
_HEADER_PATTERN = re.compile(rf"(?:{_COLUMN})?(?:[\s:,;|]+{_COLUMN})+|names:", re.IGNORECASE)
_COLUMN_PATTERNS = {
    "index": re.compile(r"(class|label|category|output)?(index|idx|id)"),
    "name": re.compile(r"(class|label|category|display)?name|class|label|category"),
}


class _Entry(NamedTuple):
    line: int
    number: int
    name: str


def resolve_labels(labels: str | Path | Sequence[str]) -> tuple[str, ...]:
    """The class names that the option `labels` gives: a file's, or its own items."""
    return read_labels(Path(labels).expanduser()) if isinstance(labels, str | Path) else tuple(labels)


def format_labels_source(labels: str | Path | Sequence[str] | None) -> str:
    return str(labels) if isinstance(labels, str | Path) else format_option("labels")


def read_labels(path: Path) -> tuple[str, ...]:
    """The class names in `path`, in output order. Raises MobilefitError for non-UTF-8 text or inconsistent indices."""
    text = read_text_with_limit(path, _MAX_FILE_BYTES, "a list of labels", "Save it as UTF-8, one class per line.")
    lines = {number: line.strip() for number, line in enumerate(text.splitlines(), 1) if line.strip(" \t,;\xa0")}
    entries = _parse_literal(text) or _read_table(path) or _parse_indexed_lines(path, lines)
    names = _order_by_index(path, entries) if entries else lines.values()
    return tuple(" ".join(name.split()) for name in names)


def _parse_literal(text: str) -> list[_Entry]:
    """A list of names, or a mapping between indices and names. Keras's values are [WordNet id, name]."""
    value = None
    with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        value = ast.literal_eval(text.strip()) if text.lstrip().startswith(("[", "{")) else None
    pairs = list(value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ())
    if isinstance(value, dict) and all(isinstance(index, int) for _, index in pairs):
        pairs = [(index, name) for name, index in pairs]
    if not all(re.fullmatch(_INDEX, str(index)) for index, _ in pairs):
        return []
    return [
        _Entry(0, int(index), " ".join(map(str, name)) if isinstance(name, list) else str(name))
        for index, name in pairs
    ]


def _read_table(path: Path) -> list[_Entry]:
    """The rows of a CSV file whose header names one index column and one name column."""

    def find_header(rows: list[csv_files.Row]) -> csv_files.Header | None:
        for line, cells in rows:
            matches = {role: csv_files.match_columns(cells, pattern) for role, pattern in _COLUMN_PATTERNS.items()}
            if all(matches.values()):
                return csv_files.Header(line, csv_files.resolve_columns(path, (line, cells), matches), len(cells))
        return None

    entries = []
    for line, cells in csv_files.read_rows(path, find_header) or ():
        if not ((match := re.fullmatch(_INDEX, cells["index"])) and cells["name"]):
            raise MobilefitError(
                f"{path}, line {line}: a row needs an integer index and a name. Complete or remove it."
            )
        entries.append(_Entry(line, int(match["index"]), cells["name"]))
    return entries


def _parse_indexed_lines(path: Path, lines: dict[int, str]) -> list[_Entry]:
    """The index and name on each of `lines` after any header, or nothing if the lines are plain names."""
    if lines and _HEADER_PATTERN.fullmatch(lines[min(lines)]):
        lines = {number: line for number, line in lines.items() if number != min(lines)}
    for pattern in (*_DELIMITED_PATTERNS, _SPACED_PATTERN):
        matches = {number: match for number, line in lines.items() if (match := pattern.fullmatch(line))}
        entries = [_Entry(number, int(match["index"]), _unquote(match["name"])) for number, match in matches.items()]
        if len(entries) < 2:
            continue
        # "1 star" and "2 stars" differ only in their numbers, which are therefore part of the names.
        has_names = len({normalize_label(entry.name).removesuffix("s") for entry in entries}) > len(entries) / 2
        is_sequence = has_names and _find_invalid_entry(entries) is None
        if len(entries) == len(lines):
            is_delimited = pattern is not _SPACED_PATTERN and has_names and all(e.name[:1].isalpha() for e in entries)
            if is_sequence or is_delimited:
                return entries
        elif is_sequence and min(entry.number for entry in entries) == 0 and len(entries) > len(lines) / 2:
            number = min(lines.keys() - matches.keys())
            raise MobilefitError(
                f"{path}, line {number}: {lines[number]!r} has no index, unlike the other lines. "
                "Remove it, or give every line an index and a name."
            )
    return []


def _unquote(name: str) -> str:
    """Remove the quotes and trailing empty cells that CSV, YAML or source code put around `name`."""
    name = name.strip(" \t,;")
    if len(name) > 1 and name[0] == name[-1] and name[0] in "\"'":
        return ",".join(next(csv.reader([name], quotechar=name[0])))
    return name


def _find_invalid_entry(entries: Sequence[_Entry]) -> _Entry | None:
    """The first entry by index that breaks the sequence 0, 1, 2, ... or 1, 2, 3, ..."""
    ordered = sorted(entries, key=lambda entry: entry.number)
    numbered = enumerate(ordered, min(ordered[0].number, 1))
    return next((entry for expected, entry in numbered if entry.number != expected), None)


def _order_by_index(path: Path, entries: Sequence[_Entry]) -> list[str]:
    if invalid := _find_invalid_entry(entries):
        location = f"{path}, line {invalid.line}" if invalid.line else path
        problem = "is repeated" if sum(entry.number == invalid.number for entry in entries) > 1 else "follows a gap"
        raise MobilefitError(
            f"{location}: the index {invalid.number} of {invalid.name!r} {problem}. Number the outputs "
            "consecutively from 0 or 1, or write only the names, one per line in output order."
        )
    ordered = sorted(entries, key=lambda entry: entry.number)
    if ordered[0].number:
        logger.info(f"The indices in {path} start at 1, so output 0 is {ordered[0].name!r}")
    return [entry.name for entry in ordered]
