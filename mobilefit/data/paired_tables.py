"""Reads the CSV table of a multimodal dataset: one row per sample, with file paths, numbers and a label."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import chain, compress
from pathlib import Path

from mobilefit.data import csv_files
from mobilefit.data.csv_files import Header, Row, normalize_column
from mobilefit.data.identifier_columns import has_identifier_name, has_row_numbers
from mobilefit.data.modalities import ModalityKind, ModalitySource
from mobilefit.data.splits import SkippedFile
from mobilefit.errors import MobilefitError
from mobilefit.progress import logger
from mobilefit.yaml_files import suggest_choice

MAX_COLUMNS = 4096
_MISSING_VALUES = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?")
_NUMBER_PATTERN = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?", re.IGNORECASE)
_MAX_LISTED_COLUMNS = 20
_MAX_MAGNITUDE = 1e30
_LABEL_KEY, _SPLIT_KEY = "\0label", "\0split"  # No column name can contain a NUL.


@dataclass(frozen=True)
class ColumnSpec:
    """One modality's columns. A vector's may be glob patterns, such as `accel_*`, which match no identifier."""

    name: str
    kind: ModalityKind
    columns: tuple[str, ...]


@dataclass(frozen=True)
class PairedRow:
    line: int
    sources: tuple[ModalitySource, ...]
    label: str | None
    split: str


@dataclass(frozen=True)
class PairedTable:
    path: Path
    columns: dict[str, tuple[str, ...]]
    """Each modality's columns, spelled as in the header."""
    rows: tuple[PairedRow, ...]
    incomplete_rows: tuple[SkippedFile, ...]


def read_paired_table(
    path: Path, specs: Sequence[ColumnSpec], label_column: str | None, needs_labels: bool = True
) -> PairedTable:
    """Read the columns `specs` from `path`, and labels from `label_column` (default: `label` or a synonym).
    Raises `MobilefitError` for a missing column (the label's only if `needs_labels`), or if no row is complete."""
    if path.is_dir():
        raise MobilefitError(f"{path} is a directory. A fused model's data is the CSV file that pairs its inputs.")
    finder = _HeaderFinder(path, specs, label_column, needs_labels)
    if (rows := csv_files.read_rows(path, finder)) is None:
        raise MobilefitError(finder.error_message)
    paired_rows, skipped, labels = [], [], csv_files.LabelRegistry()
    for line, cells in rows:
        if all(normalize_column(cells[name]) == normalize_column(name) for name in chain(*finder.columns.values())):
            continue  # a repeated header, from concatenated tables
        split, label = csv_files.parse_split(path, line, cells.get(_SPLIT_KEY)), cells.get(_LABEL_KEY)
        sources = {spec.name: _parse_source(path, line, spec.kind, finder.columns[spec.name], cells) for spec in specs}
        if missing := [name for name, source in sources.items() if source is None] + ["label"] * (label == ""):
            files = "".join(f" ({source.name})" for source in sources.values() if isinstance(source, Path))
            skipped.append(SkippedFile(path, f"line {line}{files} has no {missing[0]}; fill it in, or remove the row"))
        else:
            label = label and labels.register(label)
            paired_rows.append(
                PairedRow(line, tuple(source for source in sources.values() if source is not None), label, split)
            )
    if not paired_rows:
        example = f"For example, {skipped[0].reason}" if skipped else "List one sample per row"
        raise MobilefitError(f"{path} has no row with every modality. {example}.")
    table = PairedTable(path, finder.columns, tuple(paired_rows), tuple(skipped))
    for index, spec in enumerate(specs):
        if spec.kind == "vector":
            table = _remove_row_numbers(table, index, spec, finder.identifier_columns[spec.name])
    return table


def _remove_row_numbers(table: PairedTable, source_index: int, spec: ColumnSpec, identifiers: list[str]) -> PairedTable:
    """Remove the row-number columns that `spec`, the source at `source_index`, matched only by a pattern. Log them
    with `identifiers`, which were removed by name."""
    columns = table.columns[spec.name]
    vectors = [source for row in table.rows if isinstance(source := row.sources[source_index], tuple)]
    is_kept = [
        _is_named(column, spec) or not has_row_numbers(values)
        for column, values in zip(columns, zip(*vectors, strict=True), strict=True)
    ]
    if not (
        removed := ", ".join([*identifiers, *(name for name, kept in zip(columns, is_kept, strict=True) if not kept)])
    ):
        return table
    message = f"{spec.name}: identifier or row-number columns are used only if `columns:` names them: {removed}"
    if not any(is_kept):
        raise MobilefitError(f"{message}. {table.path} has no other column for it.")
    logger.info(message)
    rows = tuple(
        replace(
            row,
            sources=(*row.sources[:source_index], tuple(compress(vector, is_kept)), *row.sources[source_index + 1 :]),
        )
        for row, vector in zip(table.rows, vectors, strict=True)
    )
    return replace(table, columns=table.columns | {spec.name: tuple(compress(columns, is_kept))}, rows=rows)


def _is_named(column: str, spec: ColumnSpec) -> bool:
    return column in spec.columns or normalize_column(column) in map(normalize_column, spec.columns)


def format_columns(columns: Sequence[str]) -> str:
    if len(columns) <= _MAX_LISTED_COLUMNS:
        return f"the column{'s' * (len(columns) > 1)} {', '.join(columns)}"
    return f"{len(columns)} columns: {', '.join(columns[: _MAX_LISTED_COLUMNS - 1])}, ..., {columns[-1]}"


def parse_number(text: str) -> float:
    """Parse `text` as a decimal number. Raises `ValueError` for anything else, since 1,234 is ambiguous."""
    normalized = text.replace("\N{MINUS SIGN}", "-")
    if not _NUMBER_PATTERN.fullmatch(normalized) or not math.fabs(float(normalized)) < _MAX_MAGNITUDE:
        raise ValueError(f"{text[:40]!r} is not a number. Write it with a decimal point, and no units or separators")
    return float(normalized)


def _parse_source(
    path: Path, line: int, kind: ModalityKind, columns: Sequence[str], cells: Mapping[str, str]
) -> ModalitySource | None:
    if any(cells[name].casefold() in _MISSING_VALUES for name in columns):
        return None
    if kind != "vector":
        return csv_files.resolve_file(path.parent, cells[columns[0]])
    numbers = []
    for name in columns:
        try:
            numbers.append(parse_number(cells[name]))
        except ValueError as error:
            raise MobilefitError(f"{path}, line {line}, column {name}: {error}.") from None
    return tuple(numbers)


def _match_spec_column(name: str, kind: ModalityKind, columns: Mapping[int, str]) -> list[int]:
    """Return the indices of the normalized `columns` equal to `name`, or else, for a vector, matching it as a glob."""
    if (exact := [index for index in columns if columns[index] == normalize_column(name)]) or kind != "vector":
        return exact
    parts = re.split(r"(\[.*?\])", name)  # Normalization would drop the hyphen of a range such as [0-9].
    pattern = "".join(part.casefold() if part.startswith("[") else normalize_column(part) for part in parts)
    return [index for index in columns if fnmatchcase(columns[index], pattern)]


class _HeaderFinder:
    def __init__(self, path: Path, specs: Sequence[ColumnSpec], label_column: str | None, needs_labels: bool) -> None:
        self._path, self._specs, self._label_column, self._needs_labels = path, specs, label_column, needs_labels
        self._best_match_count = 0
        self.columns: dict[str, tuple[str, ...]] = {}
        self.identifier_columns: dict[str, list[str]] = {}
        """Those that a modality's pattern matched, and that are left out of `columns`."""
        names = ", ".join(name for spec in specs for name in spec.columns[:3])
        self.error_message = f"{path} has no header row that names the columns {names}. Add one."
        """Describes the row that matched the most columns."""

    def __call__(self, first_rows: list[Row]) -> Header | None:
        return next(filter(None, map(self._parse_header, first_rows)), None)

    def _parse_header(self, row: Row) -> Header | None:
        line, cells = row
        pattern = self._label_column and re.compile(re.escape(normalize_column(self._label_column)))
        labels = csv_files.match_columns(cells, pattern or csv_files.LABEL_COLUMN_PATTERN)
        splits = csv_files.match_columns(cells, csv_files.SPLIT_COLUMN_PATTERN)
        roles = {*labels, *splits}
        columns = {index: key for index, key in enumerate(map(normalize_column, cells)) if key and index not in roles}
        matches = {name: _match_spec_column(name, spec.kind, columns) for spec in self._specs for name in spec.columns}
        required = matches | ({self._label_column or "label": labels} if self._needs_labels else {})
        if missing := [name for name, indices in required.items() if not indices]:
            if (count := len(required) - len(missing)) > self._best_match_count:
                hint = suggest_choice(missing[0], [cell for cell in cells[:40] if cell])
                self._best_match_count = count
                self.error_message = f"{self._path}, line {line}: no column is named {missing[0]!r}. {hint}"
            return None
        role_columns = csv_files.resolve_columns(self._path, row, {"label": labels, "split": splits})
        indices = {f"\0{role}": index for role, index in role_columns.items()}
        for spec in self._specs:
            spec_indices = list(dict.fromkeys(index for name in spec.columns for index in matches[name]))
            identifiers = [i for i in spec_indices if has_identifier_name(cells[i]) and not _is_named(cells[i], spec)]
            spec_indices = [index for index in spec_indices if index not in identifiers]
            self.identifier_columns[spec.name] = [cells[index] for index in identifiers]
            if len(spec_indices) > MAX_COLUMNS:
                raise MobilefitError(f"{self._path} gives {spec.name} over {MAX_COLUMNS:,} columns. Name fewer.")
            for index in spec_indices:
                duplicates = [other for other in spec_indices if columns[other] == columns[index]]
                csv_files.resolve_columns(self._path, row, {f"column of {spec.name}": duplicates})  # raises for two
                indices[cells[index]] = index
            self.columns[spec.name] = tuple(cells[index] for index in spec_indices)
        return Header(line, indices, len(cells))
