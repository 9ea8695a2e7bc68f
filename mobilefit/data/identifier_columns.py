"""Recognizes table columns that identify or number their rows. In a sorted table they predict the label."""

import re
from collections.abc import Sequence

import numpy as np

_IDENTIFIER_WORDS = frozenset({"id", "uid", "uuid", "guid", "idx", "rowid", "rownum", "serial", "unnamed", "timestamp"})
_MIN_ROW_COUNT = 20


def has_identifier_name(column: str) -> bool:
    """Whether a word of `column`, as in `sensor_id` or `sensorID`, names an identifier."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", column)
    return not _IDENTIFIER_WORDS.isdisjoint(word.casefold() for word in words)


def has_row_numbers(values: Sequence[float]) -> bool:
    """Whether `values`, a column in table order, are evenly spaced, or distinct integers that are sorted or dense."""
    array = np.array(values)
    if len(array) < _MIN_ROW_COUNT or len(np.unique(array)) < len(array):
        return False
    steps = np.diff(array)
    is_sorted, is_dense = (steps > 0).all() or (steps < 0).all(), np.ptp(array) < 2 * len(array)
    return bool(np.allclose(steps, steps[0], 1e-6, 0) or ((array % 1 == 0).all() and (is_sorted or is_dense)))
