"""Applies the acceptance criteria of profiling to a table from another machine."""

from pathlib import Path

import numpy as np

from mobilefit.errors import MobilefitError
from mobilefit.profilers.tables.cost_model import HeldOutError
from mobilefit.profilers.tables.fitting import MIN_VALIDATION_ENTRIES, fit_entries
from mobilefit.profilers.tables.profiling import DEFAULT_CONFIG, MIN_PERCENT_PREDICTED, MIN_PERCENT_TO_RETRY
from mobilefit.profilers.tables.table import Table

_MIN_COMPARED_NETWORKS = 10


def check_mergeable(source: Table, source_path: Path, stored: Table | None) -> None:
    """Raise MobilefitError if the timings of `source`, read from `source_path`, do not repeat.

    They are compared with those of the same networks in `stored`, or else with their own other rounds.
    """
    networks = [entry for entry in source.entries.values() if entry.role == "network"]
    stored_entries = stored.entries if stored else {}
    shared = [entry for entry in networks if entry.key in stored_entries]
    if uses_stored := len(shared) >= _MIN_COMPARED_NETWORKS:
        ratios = np.array([entry.latency_ms / stored_entries[entry.key].latency_ms for entry in shared])
        ratios /= np.median(ratios)  # The merge converts between the speeds of the tables.
        baseline, min_percent = "the stored table", DEFAULT_CONFIG.min_percent_repeated
    else:
        rounds = (entry.normalized_rounds_ms for entry in networks)
        ratios = np.array([rounds_ms[0] / rounds_ms[-1] for rounds_ms in rounds if len(rounds_ms) > 1])
        # A single round is noisier than an entry, so the threshold is lower.
        baseline, min_percent = "their own other rounds", MIN_PERCENT_TO_RETRY
    if len(ratios) < _MIN_COMPARED_NETWORKS:
        return
    error = HeldOutError.from_predictions(ratios, np.ones(len(ratios)))
    # As in profiling, a low cross-validated error is enough, unless most networks contradict the stored table.
    is_contradicted = uses_stored and error.percent_within_5 < MIN_PERCENT_TO_RETRY
    if is_contradicted or (error.percent_within_5 < min_percent and not _is_consistent(source)):
        raise MobilefitError(
            f"The timings in {source_path} are not repeatable, and were not merged: {error.percent_within_5:.0f}% of "
            f"{error.count} networks are within 5% of {baseline}, below the required {min_percent:g}%.\n"
            "Run `mobilefit profile` on an idle device instead."
        )


def _is_consistent(table: Table) -> bool:
    entries = list(table.entries.values())
    if sum(entry.role != "stack" for entry in entries) < MIN_VALIDATION_ENTRIES:
        return False
    return fit_entries(entries).held_out.percent_within_10 >= MIN_PERCENT_PREDICTED
