"""Builds a latency table on a device. Each step skips the models that are already timed, so profiling resumes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from random import Random

import numpy as np

from mobilefit.errors import MobilefitError
from mobilefit.export.lowering import Lowering
from mobilefit.export.model_writer import write_timing_model
from mobilefit.networks.graph import Graph
from mobilefit.networks.zoo import MOBILENETS, ZOO
from mobilefit.profilers.tables import fitting, samples, store
from mobilefit.profilers.tables.cost_model import HeldOutError
from mobilefit.profilers.tables.seeded_samples import Sample, draw_networks, draw_samples, time_samples
from mobilefit.profilers.tables.slowdown_curve import SlowdownCurve
from mobilefit.profilers.tables.table import Entry, Table, load_table, save_table
from mobilefit.profilers.targets import Target
from mobilefit.profilers.timing import Device
from mobilefit.progress import track_progress

_MAX_BATCH_MACS = 2e10  # Keeps a batch of large networks within memory.
_MAX_VARIANT_MACS = 1e11  # Summed over one network's variants, so a very large network gets fewer.
_MAX_ROUND_COUNT = 16
_OUTLIER_THRESHOLD = 0.02  # A relative residual.
_MAX_OUTLIER_FRACTION = 0.15
_REPEATABILITY_SAMPLE_COUNT = 40
MIN_PERCENT_TO_RETRY = 50  # With fewer repeated networks, retiming the outliers cannot repair the table.
MIN_PERCENT_PREDICTED = 90  # Within 10%, by cross-validation.
_MAX_LOWERING_LATENCY_RATIO = 0.97  # Another lowering replaces the default only below this fraction of its latency.


class UnsteadyDevice(MobilefitError):
    """The device's timings are not repeatable, even relative to the reference model, so no table was stored."""

    table: Table
    """The rejected table, with its fit."""


@dataclass(frozen=True)
class SamplingPlan:
    """How many models of each type to time. A smaller count selects a prefix of a larger count's models."""

    network_count: int
    stack_count: int
    variant_count: int = 0
    """Search variants of the user's networks, divided equally among them."""
    uncertain_count: int = 0
    """Additional models, selected by the fit's predictive variance."""
    non_mobilenet_count: int = 0
    """Pruned shapes of each zoo network that is not a MobileNet."""


ZOO_PLAN = SamplingPlan(network_count=240, stack_count=160, uncertain_count=120, non_mobilenet_count=2)


@dataclass(frozen=True)
class ProfilingConfig:
    zoo_plan: SamplingPlan = ZOO_PLAN
    network_plan: SamplingPlan = SamplingPlan(network_count=20, stack_count=80, variant_count=100)
    batch_size: int = 40
    """Models that are timed interleaved and saved together."""
    anchor_count: int = 7
    """Networks that are retimed to calibrate each new device speed."""
    max_outlier_retimings: int = 3
    """Before each repeatability check."""
    max_repeatability_checks: int = 3
    min_percent_repeated: float = 85
    """The networks whose second timing must be within 5% of the first."""
    slowdown_cache_ttl_s: float = 30.0
    """`report` requests a cost model for each of its rows."""


DEFAULT_CONFIG = ProfilingConfig()


def build_table(
    device: Device, target: Target, lowering: Lowering, graphs: Sequence[Graph], path: Path, config: ProfilingConfig
) -> Table:
    """Build, extend or resume the table of `target` at `path`, by timing the samples for `graphs` on `device`.

    A new table uses the fastest variant of `lowering`. `path` is written only if the timings are consistent, or
    repeatable as `config` defines it. Otherwise this raises UnsteadyDevice.
    """
    pending_path = store.get_pending_path(path)
    tables = [_load_matching_table(file, device, target, lowering) for file in (path, pending_path) if file.exists()]
    table = tables[-1] if tables else Table(device.conditions, target.models, *_compare_lowerings(device, lowering))
    builder = _TableBuilder(device, table, pending_path, config)
    repeat_error = builder.extend_table(graphs)
    if repeat_error is None:
        path.touch()  # `find_table` prefers the most recently modified table.
        return table
    assert builder.table.fit
    # A burst of noise may affect only the repeat. In an extended table, the old entries would mask noise in the new.
    is_consistent = not path.exists() and builder.table.fit.held_out.percent_within_10 >= MIN_PERCENT_PREDICTED
    if is_consistent or repeat_error.percent_within_5 >= config.min_percent_repeated:
        save_table(builder.table, path)
        pending_path.unlink(missing_ok=True)
        return builder.table
    pending_path.unlink(missing_ok=True)
    error = UnsteadyDevice(
        f"The timings of {target.name} are unsteady and were not stored: {repeat_error.percent_within_5:.0f}% of "
        f"{repeat_error.count} networks repeated within 5%, below the required {config.min_percent_repeated}%.\n"
        "Close other programs, let the device cool and run `mobilefit profile` again."
        + (f" If that fails too, remove {path} first." if path.exists() else "")
    )
    error.table = builder.table
    raise error


def _load_matching_table(path: Path, device: Device, target: Target, lowering: Lowering) -> Table:
    table = load_table(path)
    if table.conditions != device.conditions or store.find_mismatch(table, target, lowering.format, lowering.precision):
        raise store.TableMismatch(f"The conditions in {path} do not match its file name. Move it and try again.")
    return table


def _compare_lowerings(device: Device, default: Lowering) -> tuple[Lowering, dict[str, float]]:
    """The fastest int8 lowering on `device`, and the latency of one network under each candidate."""
    if default.precision != "int8":
        return default, {}
    if default.format == "onnx":
        alternative = replace(default, activations="uint8" if default.activations == "int8" else "int8")
    else:
        alternative = replace(default, paired_stem=not default.paired_stem)
    options = [default, replace(default, gate="depthwise"), alternative, replace(alternative, gate="depthwise")]
    graph = ZOO["mobilenet_v3_large"].architecture.build(160)
    files = [write_timing_model(samples.lower_without_weights(graph, option), option) for option in options]
    timings = device.time_models(files, rounds=4)
    latencies_ms = {option: timing.latency_ms for option, timing in zip(options, timings, strict=True)}
    adjusted_ms = latencies_ms | {default: latencies_ms[default] * _MAX_LOWERING_LATENCY_RATIO}
    fastest = min(options, key=lambda option: adjusted_ms[option])
    return fastest, {_describe_lowering(option): round(ms, 4) for option, ms in latencies_ms.items()}


def _describe_lowering(lowering: Lowering) -> str:
    stem = "paired stem" if lowering.paired_stem else "plain stem"
    return f"{lowering.gate} gate, {lowering.activations if lowering.format == 'onnx' else stem}"


def _split_batches(all_samples: Sequence[Sample], max_size: int, max_macs: float) -> Iterator[list[Sample]]:
    batch, macs = list[Sample](), 0.0
    for sample in all_samples:
        batch.append(sample)
        macs += samples.estimate_timing_macs(sample.lowered)
        if len(batch) == max_size or macs > max_macs:
            yield batch
            batch, macs = [], 0.0
    if batch:
        yield batch


class _TableBuilder:
    """Extends `table` on `device`, and saves it to `pending_path` after each batch."""

    def __init__(self, device: Device, table: Table, pending_path: Path, config: ProfilingConfig) -> None:
        self._device, self._pending_path, self._config = device, pending_path, config
        self.table = table
        self._samples: list[Sample] = []
        """The plan's samples, then the candidates of uncertainty sampling."""
        self._curve = SlowdownCurve()

    def extend_table(self, graphs: Sequence[Graph]) -> HeldOutError | None:
        """Time the samples for the unlowered `graphs`, or else for the zoo, and fit the table.

        Returns the error of its entries against a second timing, or None if the table was already complete.
        """
        plan = self._config.network_plan if graphs else self._config.zoo_plan
        # Shuffled by hash, so that a temporary slowdown is not attributed to one type of model.
        self._samples = sorted(_draw_planned_samples(plan, graphs, self.table.lowering), key=lambda sample: sample.key)
        self._time_and_save(self._filter_untimed(self._samples), "Timing models")
        if plan.uncertain_count:
            self._time_uncertain_samples(plan.uncertain_count)
        if self.table.is_fitted:
            return None
        for check_index in range(self._config.max_repeatability_checks):
            self._retime_outliers()
            repeat_error = self._measure_repeat_error(seed=check_index)
            if not MIN_PERCENT_TO_RETRY <= repeat_error.percent_within_5 < self._config.min_percent_repeated:
                break
        table = self.table.rescale_to_median_speed()
        self.table = replace(table, fit=fitting.fit_entries(list(table.entries.values())))
        return repeat_error

    def _find_timed_networks(self) -> list[Sample]:
        networks_by_key = {sample.key: sample for sample in self._samples if sample.role == "network"}
        return [sample for key, sample in networks_by_key.items() if key in self.table.entries]

    def _filter_untimed(self, candidates: Sequence[Sample]) -> list[Sample]:
        samples_by_key = {sample.key: sample for sample in candidates}
        return [sample for key, sample in samples_by_key.items() if key not in self.table.entries]

    def _time_uncertain_samples(self, count: int) -> None:
        lowering = self.table.lowering
        candidates = [
            *draw_samples("stack", samples.draw_stack, "candidate stack", 4 * count, lowering),
            *draw_samples("stack", samples.draw_non_mobilenet_stack, "candidate classic stack", count, lowering),
            *draw_samples("network", samples.draw_mobilenet, "candidate network", count, lowering),
        ]
        untimed = self._filter_untimed(candidates)
        if (remaining_count := count - (len(candidates) - len(untimed))) > 0:
            entries = list(self.table.entries.values())
            indices = fitting.select_by_uncertainty(entries, [sample.kernels for sample in untimed], remaining_count)
            self._time_and_save([untimed[index] for index in indices], "Timing the most uncertain models")
        self._samples += candidates

    def _retime_outliers(self) -> None:
        """Time the outliers again, until their latencies stop changing."""
        for _ in range(self._config.max_outlier_retimings):
            old_entries, outliers = self.table.entries, self._find_outliers()
            self._time_and_save(outliers, "Retiming outliers")
            keys = [outlier.key for outlier in outliers]
            changes = [abs(self.table.entries[key].latency_ms / old_entries[key].latency_ms - 1) for key in keys]
            if sum(changes) <= _OUTLIER_THRESHOLD * len(changes):
                break

    def _measure_repeat_error(self, seed: int) -> HeldOutError:
        """Compare the entries of some networks, sampled with `seed`, against a new timing. Needs no fit."""
        networks = self._find_timed_networks()
        selected = Random(seed).sample(networks, min(_REPEATABILITY_SAMPLE_COUNT, len(networks)))
        batches = _split_batches(selected, self._config.batch_size, _MAX_BATCH_MACS)
        repeats = [entry for batch in batches for entry in self._measure_entries(batch)]
        stored_ms = np.array([self.table.entries[entry.key].latency_ms for entry in repeats])
        self._save_entries(repeats)
        return HeldOutError.from_predictions(stored_ms, np.array([entry.latency_ms for entry in repeats]))

    def _find_outliers(self) -> list[Sample]:
        """The samples with the largest residuals of either sign: a slowed reference run makes an entry too low."""
        entries = list(self.table.entries.values())
        samples_by_key = {sample.key: sample for sample in self._samples}
        residuals = abs(fitting.compute_relative_residuals(entries)).tolist()
        return [
            samples_by_key[entry.key]
            for residual, entry in sorted(zip(residuals, entries, strict=True), key=lambda pair: -pair[0])
            if residual > _OUTLIER_THRESHOLD and entry.key in samples_by_key and len(entry.rounds_ms) < _MAX_ROUND_COUNT
        ][: math.ceil(_MAX_OUTLIER_FRACTION * len(entries))]

    def _time_and_save(self, requested: Sequence[Sample], description: str) -> None:
        batches = list(_split_batches(requested, self._config.batch_size, _MAX_BATCH_MACS))
        for batch in track_progress(batches, description):
            self._save_entries(self._measure_entries(batch))

    def _measure_entries(self, batch: Sequence[Sample]) -> list[Entry]:
        timings = time_samples(self._device, batch, self.table.lowering)
        if not self._curve.is_calibrated_for(timings):
            if anchors := self._find_timed_networks()[: self._config.anchor_count]:
                stored_ms = [self.table.entries[anchor.key].latency_ms for anchor in anchors]
                self._curve.add_point(time_samples(self._device, anchors, self.table.lowering), stored_ms)
            else:
                self._curve.add_first_point(timings)
        return [
            Entry.from_timing(sample.role, sample.kernels, timing, self._curve.get_slowdowns(timing))
            for sample, timing in zip(batch, timings, strict=True)
        ]

    def _save_entries(self, entries: Sequence[Entry]) -> None:
        self.table = self.table.add_entries(entries)
        save_table(self.table, self._pending_path)


def _draw_planned_samples(plan: SamplingPlan, graphs: Sequence[Graph], lowering: Lowering) -> Iterator[Sample]:
    yield from draw_networks(plan.network_count, lowering)
    yield from draw_samples("stack", samples.draw_stack, "stack", plan.stack_count, lowering)
    for name in sorted(ZOO.keys() - MOBILENETS.keys()):
        draw_network = partial(samples.draw_non_mobilenet, name)
        yield from draw_samples("network", draw_network, name, plan.non_mobilenet_count, lowering)
    for graph in graphs:
        for lowered in samples.build_extreme_variants(graph, lowering):
            yield Sample.from_graph("network", lowered)
        count = math.ceil(plan.variant_count / len(graphs))
        draw_variant = partial(samples.draw_search_variant, graph)
        variants = list(draw_samples("network", draw_variant, "variant", count, lowering))
        max_count = len(next(_split_batches(variants, count, _MAX_VARIANT_MACS), []))
        yield from variants[: max(max_count, fitting.MIN_VALIDATION_ENTRIES)]
