"""A target's cost model: fitted on a latency table if it has one, and otherwise simulated."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from mobilefit.errors import MobilefitError
from mobilefit.export.lowering import Lowering, create_lowering
from mobilefit.networks.graph import Graph
from mobilefit.profilers.devices import DeviceAbsent, WrongDevice, connect
from mobilefit.profilers.latency import Latency, LatencySource
from mobilefit.profilers.simulated import load_simulated_costs
from mobilefit.profilers.tables import store
from mobilefit.profilers.tables.cost_model import HeldOutError, MissingKernel
from mobilefit.profilers.tables.fitting import fit_entries
from mobilefit.profilers.tables.importing import fit_blocks, read_blocks
from mobilefit.profilers.tables.merge_check import check_mergeable
from mobilefit.profilers.tables.profiling import DEFAULT_CONFIG, ProfilingConfig, UnsteadyDevice, build_table
from mobilefit.profilers.tables.rescaling import create_current_model
from mobilefit.profilers.tables.samples import lower_without_weights
from mobilefit.profilers.tables.store import TableMismatch
from mobilefit.profilers.tables.table import Table, load_table, save_table
from mobilefit.profilers.targets import Format, Precision, Target
from mobilefit.progress import logger
from mobilefit.storage import get_home_directory

_unstored_lowerings: dict[tuple[Path, str, Format, Precision], Lowering] = {}
"""The lowering of each rejected table that this process still uses, so that files are written as they were timed."""


class NoCosts(MobilefitError):
    """The target has no attached device, latency table or simulation."""


class CostModel(Protocol):
    """Predicts latency from a lowered graph's ops and shapes. Raises MissingKernel for an unknown kernel kind."""

    source: LatencySource
    notes: tuple[str, ...]
    """The model's held-out error and limitations."""

    def predict_ms(self, lowered: Graph) -> float: ...

    def predict_node_ms(self, lowered: Graph) -> dict[str, float]:
        """Each node's contribution to `predict_ms`, by node name."""

    def estimate_latency(self, lowered: Graph) -> Latency: ...


@dataclass(frozen=True)
class ProfileResult:
    path: str
    source: LatencySource
    entries: int
    device_runs: int
    round_trips: int
    seconds: float
    held_out: HeldOutError
    notes: tuple[str, ...]


def load_cost_model(
    target: Target, format: Format, precision: Precision, config: ProfilingConfig = DEFAULT_CONFIG
) -> CostModel | None:
    """The cost model of `target` for `format` and `precision`, without profiling: measured, imported or simulated."""
    table, mismatches = store.find_table(target, format, precision)
    if mismatches and not (table and table.conditions):
        logger.info(f"Ignoring a latency table: {mismatches[0]} `mobilefit profile` builds a new one.")
    return create_current_model(table, target, config) if table else load_simulated_costs(target, format, precision)


def resolve_cost_model(
    target: Target,
    format: Format,
    precision: Precision,
    graphs: Sequence[Graph],
    config: ProfilingConfig = DEFAULT_CONFIG,
) -> CostModel:
    """A cost model for the unlowered `graphs` and their pruned shapes, in `format` and `precision`.

    Profiles `target` with `config` if it is attached. Raises TableMismatch or NoCosts if no model applies.
    """
    try:
        result = profile_target(target, format, precision, graphs, config=config)
    except UnsteadyDevice as error:
        logger.info(str(error))
        return _select_fallback_model(error, target, graphs, config)
    except (DeviceAbsent, WrongDevice) as error:
        if stored_model := load_cost_model(target, format, precision, config):
            return stored_model
        _, mismatches = store.find_table(target, format, precision)
        reason = mismatches[0] if mismatches else f"No table or simulation predicts {precision} {format} latencies."
        raise (TableMismatch if mismatches else NoCosts)(
            f"{reason}\nAttach {target.name} and run `mobilefit profile --target {target.name} "
            f"--format {format} --precision {precision}`."
        ) from error
    return create_current_model(load_table(Path(result.path)), target, config)


def can_predict_latency(cost_model: CostModel, lowered: Graph) -> bool:
    """Whether `cost_model` covers every kernel of `lowered`. If not, logs the missing kernel."""
    try:
        cost_model.predict_ms(lowered)
    except MissingKernel as error:
        logger.info(str(error))
        return False
    return True


def _select_fallback_model(
    error: UnsteadyDevice, target: Target, graphs: Sequence[Graph], config: ProfilingConfig
) -> CostModel:
    """The stored table of `target` if it can predict all `graphs`, else the table that `error` rejected."""
    lowering, reason = error.table.lowering, str(error).splitlines()[0]
    stored_table, _ = store.find_table(target, lowering.format, lowering.precision)
    if stored_table and stored_table.conditions == error.table.conditions:
        model = create_current_model(stored_table, target, config)
        if all(can_predict_latency(model, lower_without_weights(graph, lowering)) for graph in graphs):
            logger.info("Continuing with the stored table.")
            return replace(model, notes=(*model.notes, f"{reason} The previously stored table is used."))
    logger.info("Continuing with those timings, for this run only. The final latency is still measured.")
    _unstored_lowerings[get_home_directory(), target.name, lowering.format, lowering.precision] = lowering
    model = store.create_cost_model(error.table)
    return replace(model, notes=(*model.notes, f"{reason} They are used for this run only."))


def get_fastest_lowering(target: Target, format: Format, precision: Precision) -> Lowering:
    """The lowering that the table of `target` for `format` and `precision` was timed with, or else the default."""
    if unstored_lowering := _unstored_lowerings.get((get_home_directory(), target.name, format, precision)):
        return unstored_lowering
    table, _ = store.find_table(target, format, precision)
    if table:
        return replace(table.lowering, backend=target.backend)
    return create_lowering(format, precision, target.backend)


def profile_target(
    target: Target,
    format: Format,
    precision: Precision,
    graphs: Sequence[Graph] = (),
    *,
    download: bool = False,
    config: ProfilingConfig = DEFAULT_CONFIG,
) -> ProfileResult:
    """Build or extend the table of `target` for `format` and `precision`: for the unlowered `graphs`, or else the zoo.

    `download` allows downloading the benchmark program. Raises DeviceError, or UnsteadyDevice as set by `config`.
    """
    start_time = time.monotonic()
    _unstored_lowerings.pop((get_home_directory(), target.name, format, precision), None)
    with connect(target, format, download=download) as device, store.lock_tables(target):
        path = store.get_table_path(target, format, precision, device.conditions)
        table = build_table(device, target, create_lowering(format, precision, target.backend), graphs, path, config)
        return _create_result(path, table, start_time, device.run_count, device.round_trip_count)


def merge_table(target: Target, source_path: Path) -> ProfileResult:
    """Merge the table at `source_path` into that of `target` with the same conditions, or copy it if there is none.

    Raises TableMismatch if it does not apply to `target`, or if the two tables have different lowerings, and
    MobilefitError if its timings are not repeatable.
    """
    start_time, source = time.monotonic(), load_table(source_path)
    format, precision = source.lowering.format, source.lowering.precision
    if reason := store.find_mismatch(source, target, format, precision):
        raise TableMismatch(f"{source_path} {reason}, so it does not apply to {target.name}. Choose another target.")
    with store.lock_tables(target):
        path = store.get_table_path(target, format, precision, source.conditions)
        table = load_table(path) if path.exists() else source
        if replace(table.lowering, gate=source.lowering.gate, backend=source.lowering.backend) != source.lowering:
            raise TableMismatch(f"{source_path} and {path} were timed with different lowerings. Keep one of them.")
        check_mergeable(source, source_path, None if table is source else table)
        result = _refit_and_save(table.merge(source), path, start_time)
        store.get_pending_path(path).unlink(missing_ok=True)  # Resuming it would overwrite the merged entries.
        return result


def import_tables(target: Target, format: Format, precision: Precision, paths: Sequence[Path]) -> ProfileResult:
    """Convert one device's Once-for-All or ProxylessNAS `paths` to a table of `target` for `format` and `precision`."""
    start_time, lowering = time.monotonic(), Lowering(format, precision)
    blocks = [block for path in paths for block in read_blocks(path, lowering)]
    with store.lock_tables(target):
        table = Table(None, target.models, lowering).add_entries(blocks)
        return _refit_and_save(table, store.get_table_path(target, format, precision, None), start_time)


def _refit_and_save(table: Table, path: Path, start_time: float) -> ProfileResult:
    table = replace(table, fit=(fit_entries if table.conditions else fit_blocks)(list(table.entries.values())))
    save_table(table, path)
    return _create_result(path, table, start_time)


def _create_result(path: Path, table: Table, start_time: float, runs: int = 0, round_trips: int = 0) -> ProfileResult:
    assert table.fit
    model, seconds = store.create_cost_model(table), round(time.monotonic() - start_time, 1)
    entry_count, error = len(table.entries), table.fit.held_out
    return ProfileResult(str(path), model.source, entry_count, runs, round_trips, seconds, error, model.notes)
