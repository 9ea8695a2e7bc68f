"""Locates a target's latency tables, checks that they apply to it, and creates their cost models."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from mobilefit.encoding import compute_hash
from mobilefit.errors import MobilefitError
from mobilefit.export.lowering import LOWERING_VERSION
from mobilefit.profilers.devices import board_script
from mobilefit.profilers.devices.connection import open_transport
from mobilefit.profilers.devices.hardware import detect_hardware, matches_device_model
from mobilefit.profilers.tables.cost_model import FittedCostModel, KernelCosts, scale_rates
from mobilefit.profilers.tables.table import Table, load_table
from mobilefit.profilers.targets import Format, Precision, Target
from mobilefit.profilers.timing import Conditions
from mobilefit.progress import logger
from mobilefit.storage import get_home_directory

_IMPORTED_MARGIN = 0.5  # How much published latencies of one network on one phone differ.


class TableMismatch(MobilefitError):
    """The table was measured under different conditions from the requested ones."""


def get_table_path(target: Target, format: Format, precision: Precision, conditions: Conditions | None) -> Path:
    """The table file of `target` for `format` and `precision`. Its name hashes `conditions`, so tables never mix."""
    key = compute_hash((conditions, LOWERING_VERSION), escape_unicode=False)[:10]
    return _get_tables_directory(target) / f"{format}-{precision}-{key if conditions else 'imported'}.json"


def get_pending_path(path: Path) -> Path:
    """Where the table at `path` is saved while it is profiled. `find_table` never reads it."""
    return path.with_suffix(".pending")


def _get_tables_directory(target: Target) -> Path:
    return get_home_directory() / "tables" / target.name


@contextmanager
def lock_tables(target: Target) -> Iterator[None]:
    """Allow one writer for the tables of `target`. Concurrent profilers would also distort each other's timings."""
    directory = _get_tables_directory(target)
    lock = FileLock(directory / ".lock")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        logger.info(f"Waiting for another process that is profiling {target.name}.")
        lock.acquire()
    except OSError as error:
        hint = "Set MOBILEFIT_HOME to a writable directory."
        raise MobilefitError(f"Cannot write in {directory}: {error.strerror}. {hint}") from error
    try:
        yield
    finally:
        lock.release()


def find_table(target: Target, format: Format, precision: Precision) -> tuple[Table | None, list[str]]:
    """The newest fitted table of `target` for `format` and `precision`, imported last, and why any were skipped."""
    paths = _get_tables_directory(target).glob(f"{format}-{precision}-*.json")
    imported_path = get_table_path(target, format, precision, None)
    mismatches = []
    for path in sorted(paths, key=lambda path: (path == imported_path, -path.stat().st_mtime_ns)):
        table = load_table(path)
        if reason := find_mismatch(table, target, format, precision):
            mismatches.append(f"{path} {reason}.")
        elif table.fit:
            return table, mismatches
    return None, mismatches


def find_mismatch(table: Table, target: Target, format: Format, precision: Precision) -> str | None:
    """Why `table` does not apply to `target`, `format` and `precision`, or None. Contacts no remote device."""
    comparisons: dict[str, tuple[object, object]] = {
        "format": (table.lowering.format, format),
        "precision": (table.lowering.precision, precision),
        "lowering version": (table.lowering_version, LOWERING_VERSION),
    }
    if conditions := table.conditions:
        if not any(matches_device_model(target, model) for model in (conditions.device, *table.models)):
            comparisons["device"] = conditions.device, " or ".join(target.models)
        comparisons["transport"] = conditions.launcher.partition(" ")[0], target.transport
        comparisons["delegate"] = conditions.delegate, target.delegate
        comparisons["threads"] = conditions.threads, target.threads
        if target.cores != "fast":
            expected_cores = "all" if target.cores == "all" else list(target.cores)
            comparisons["cores"] = list(conditions.cores) or "all", expected_cores
        if target.transport == "local":
            comparisons |= _get_host_comparisons(conditions, target, format)
    for name, (actual, expected) in comparisons.items():
        if actual != expected:
            return f"was built with {name} {actual}, not {expected}"
    return None


def _get_host_comparisons(conditions: Conditions, target: Target, format: Format) -> dict[str, tuple[object, object]]:
    with open_transport(target) as transport:
        hardware = detect_hardware(transport)
    program = target.benchmark_model if format == "tflite" else target.onnxruntime_perf_test
    uses_python = conditions.launcher.endswith(" python")
    comparisons: dict[str, tuple[object, object]] = {
        "processor": (conditions.processor, hardware.processor),
        "system": (conditions.device, hardware.model),
        "runner": ("Python" if uses_python else "program", "program" if program else "Python"),
    }
    if uses_python:
        package, _ = board_script.import_runtime(format)
        installed_runtime = f"{package.replace('_', '-')} {sys.modules[package].__version__}"
        comparisons["runtime"] = f"{conditions.runtime} {conditions.runtime_version}", installed_runtime
    return comparisons


def create_cost_model(table: Table, slowdown: float = 1.0) -> FittedCostModel:
    """The cost model of `table`, with every latency multiplied by `slowdown`."""
    assert table.fit
    costs, error, conditions = KernelCosts(scale_rates(table.fit.rates, slowdown)), table.fit.held_out, table.conditions
    margin = 1 + error.p95_percent / 100
    if not conditions:
        margin += _IMPORTED_MARGIN
        notes = (
            f"Fitted on {len(table.entries)} imported blocks. Cross-validated error: {error}.",
            "The imported table specifies no device, runtime, precision or thread count, and has no whole networks. "
            "Missing ops use the costs of a typical mobile core. `mobilefit profile` measures the real device.",
        )
        return FittedCostModel("published", costs, (1 / margin, margin), notes)
    latencies_ms = [entry.latency_ms for entry in table.entries.values() if entry.role == "network"]
    notes = (
        f"Fitted on {len(table.entries)} models timed on {conditions.device} ({conditions.processor}) with "
        f"{conditions.runtime} {conditions.runtime_version}, {conditions.delegate}, threads: {conditions.threads}.",
        f"Cross-validated error on {error.count} networks of {min(latencies_ms):.2g} to {max(latencies_ms):.3g} ms: "
        f"{error}. It may not hold for dissimilar networks, or on a hot or busy device.",
    )
    return FittedCostModel("table", costs, (1 / margin, margin), notes)
