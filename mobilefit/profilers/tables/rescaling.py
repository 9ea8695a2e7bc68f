"""Rescales a stored table to the current speed of its device, if that is attached.

It times some of the table's own networks. They have the table's precision and a real network's memory traffic,
which the small float reference model lacks, and tables of format version 1 have them too.
"""

import math
import statistics
import time
from dataclasses import replace
from itertools import islice

from mobilefit.profilers.devices import DeviceAbsent, DeviceError, WrongDevice, connect
from mobilefit.profilers.tables import store
from mobilefit.profilers.tables.cost_model import FittedCostModel
from mobilefit.profilers.tables.profiling import DEFAULT_CONFIG, ProfilingConfig
from mobilefit.profilers.tables.seeded_samples import draw_networks, time_samples
from mobilefit.profilers.tables.table import Table
from mobilefit.profilers.targets import Target
from mobilefit.profilers.timing import Device
from mobilefit.progress import logger

_ANCHOR_COUNT = 5
_CANDIDATE_COUNT = 20
_NOISE_TOLERANCE = 0.02  # Within it the table is not rescaled, so that a steady device gives reproducible estimates.

_slowdown_cache: dict[str, tuple[float, float | None]] = {}
"""The time of measurement and the slowdown, by target and fit. It is never written to a file."""


def create_current_model(table: Table, target: Target, config: ProfilingConfig = DEFAULT_CONFIG) -> FittedCostModel:
    """The cost model of `table`, at the current speed of `target` if it is attached, cached as `config` sets."""
    slowdown = _get_slowdown(table, target, config.slowdown_cache_ttl_s) if table.conditions else None
    if slowdown is None or abs(slowdown - 1) <= _NOISE_TOLERANCE:
        return store.create_cost_model(table)
    model = store.create_cost_model(table, slowdown)
    note = f"Rescaled by {slowdown:.2f}: the ratio of current latencies on {target.name} to those in its table."
    return replace(model, notes=(*model.notes, note))


def _get_slowdown(table: Table, target: Target, cache_ttl_s: float) -> float | None:
    key = repr((target, table.conditions, table.fit))
    measured_time, slowdown = _slowdown_cache.get(key, (-math.inf, None))
    if time.monotonic() - measured_time < cache_ttl_s:
        return slowdown
    try:
        with connect(target, table.lowering.format) as device:
            slowdown = _measure_slowdown(device, table)
    except DeviceAbsent, WrongDevice:
        slowdown = None
    except DeviceError as error:
        reason = str(error).splitlines()[0]
        logger.info(f"Not rescaling the latency table to the current speed of {target.name}: {reason}")
        slowdown = None
    _slowdown_cache[key] = time.monotonic(), slowdown
    return slowdown


def _measure_slowdown(device: Device, table: Table) -> float | None:
    """The ratio of current latencies on `device` to those in `table`, or None if they are not comparable."""
    if device.conditions != table.conditions:
        return None
    candidates = draw_networks(_CANDIDATE_COUNT, table.lowering)
    anchors = list(islice((sample for sample in candidates if sample.key in table.entries), _ANCHOR_COUNT))
    if not anchors:
        return None
    timings = time_samples(device, anchors, table.lowering)
    stored_ms = [table.entries[anchor.key].latency_ms for anchor in anchors]
    return statistics.median(timing.latency_ms / ms for timing, ms in zip(timings, stored_ms, strict=True))
