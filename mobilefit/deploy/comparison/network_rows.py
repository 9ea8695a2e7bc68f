"""Rows for zoo models and checkpoints, which are converted for a target and timed on it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from mobilefit.deploy.command_line import format_command_line, get_model_options
from mobilefit.deploy.comparison.scoring import Scorer
from mobilefit.deploy.conversion import check_runtime_support
from mobilefit.deploy.head_decision import decide_head
from mobilefit.deploy.heads import reset_head_for_dataset
from mobilefit.errors import MobilefitError
from mobilefit.export.lowering import Format, Lowering, Precision, lower_graph
from mobilefit.export.model_writer import write_timing_model
from mobilefit.export.serialized_model import AccuracyError
from mobilefit.importers.loading import load_network
from mobilefit.networks.model import Model
from mobilefit.networks.network import Network
from mobilefit.networks.zoo import DETECTORS, ZOO
from mobilefit.profilers.costs import get_fastest_lowering
from mobilefit.profilers.ethos.support import check_npu_target, compile_for_npu, compile_timing_model
from mobilefit.profilers.target_profiler import find_cost_model, measure_files
from mobilefit.profilers.targets import Target
from mobilefit.reports.block_costs import compute_block_costs, compute_peak_activation_bytes
from mobilefit.reports.comparison_schema import ComparisonRow
from mobilefit.tasks import get_task

# Interleaved timings are comparable, and this many models fit in a phone's memory.
_TIMING_BATCH_SIZE = 12


@dataclass(frozen=True)
class PendingRow:
    row: ComparisonRow
    content: bytes | None
    """The serialized model to time, or None to skip timing."""


def load_compared_network(model: Model, scorer: Scorer | None) -> Network:
    """Load `model`, with weights only if `scorer` will evaluate them."""
    return load_network(model, shapes_only=not (scorer and _has_weights(model)))


def build_network_row(
    model: Model, network: Network, target: Target, file_type: tuple[Format, Precision], scorer: Scorer | None
) -> PendingRow:
    lowering, graph = get_fastest_lowering(target, *file_type), network.graph
    scorer = scorer if scorer and scorer.can_score(get_task(network)) else None
    if scorer and decide_head(network, scorer.dataset).is_replaced:
        graph = reset_head_for_dataset(network, scorer.dataset).graph
    row = ComparisonRow(
        network.name, str(model.name), target.name, *file_type, None, network.resolution, graph.macs, graph.params
    )
    lowered = lower_graph(graph, lowering)
    try:
        check_runtime_support(target, *file_type)
        compiled = compile_timing_model(lowered, lowering, target) if target.npu else None
    except MobilefitError as error:
        return PendingRow(replace(row, failure=str(error)), None)
    cost_model = find_cost_model(lowered, target, *file_type)
    predicted = cost_model.estimate_latency(lowered) if cost_model else None
    row = replace(
        row,
        peak_activation_bytes=compute_peak_activation_bytes(lowered, lowering.precision),
        latency=predicted,
        predicted=predicted,
        command=_format_export_command(model, target, lowering, scorer) if _has_weights(model) else None,
        blocks=compute_block_costs(graph, lowered, cost_model, compiled),
        latency_notes=cost_model.notes if cost_model else (),
    )
    if scorer and (network.trained or network.has_backbone):
        return _convert_and_score(row, scorer, network, target, lowering)
    content = write_timing_model(lowered, lowering)
    remark = None if _has_weights(model) else "There are no pretrained weights at this width, so it needs training."
    return PendingRow(replace(row, size_bytes=len(content), remark=remark), content)


def _convert_and_score(
    row: ComparisonRow, scorer: Scorer, network: Network, target: Target, lowering: Lowering
) -> PendingRow:
    try:
        scored_model = scorer.score_network(network, target, lowering)
    except AccuracyError as error:
        return PendingRow(replace(row, failure=str(error)), None)
    row = replace(row, score=scored_model.score, size_bytes=len(scored_model.content))
    if scored_model.float_layers:  # No latency table covers mixed precision.
        remark = f"Not full-integer. Kept in float: {', '.join(scored_model.float_layers)}."
        row = replace(row, latency=None, predicted=None, blocks=(), latency_notes=(), remark=remark)
    return PendingRow(row, scored_model.content)


def measure_rows(target: Target, format: Format, pending_rows: Iterable[PendingRow]) -> list[ComparisonRow]:
    """`pending_rows` with latencies measured in `format` on `target`, or unchanged if it is not attached."""
    if target.npu:
        return [_compile_row(pending_row, target, format) for pending_row in pending_rows]
    rows: list[ComparisonRow] = []
    batch: dict[int, bytes] = {}
    is_attached = True

    def measure_batch() -> bool:
        latencies = measure_files(target, format, list(batch.values())) if is_attached and batch else None
        for index, latency in zip(batch, latencies or (), strict=False):
            rows[index] = replace(rows[index], latency=latency, latency_notes=())
        batch.clear()
        return latencies is not None

    for pending_row in pending_rows:
        if pending_row.content:
            batch[len(rows)] = pending_row.content
        rows.append(pending_row.row)
        if len(batch) == _TIMING_BATCH_SIZE:
            is_attached = measure_batch()
    measure_batch()
    return rows


def _compile_row(pending_row: PendingRow, target: Target, format: Format) -> ComparisonRow:
    if not pending_row.content:
        return pending_row.row
    try:
        check_npu_target(target, format, "int8")
        compiled = compile_for_npu(pending_row.content, target)
    except MobilefitError as error:
        return replace(pending_row.row, failure=str(error))
    return replace(pending_row.row, latency=compiled.latency, latency_notes=(compiled.config.description,))


def _has_weights(model: Model) -> bool:
    name = (
        DETECTORS[model.name].backbone if isinstance(model.name, str) and model.name in DETECTORS else str(model.name)
    )
    if name not in ZOO or model.weights:
        return model.weights != "none"
    return any(weights.width == model.width for weights in ZOO[name].pretrained)


def _format_export_command(model: Model, target: Target, lowering: Lowering, scorer: Scorer | None) -> str:
    options = get_model_options(model) | {
        "target": target.name,
        "format": None if lowering.format == target.format else lowering.format,
        "precision": None if lowering.precision == target.precision else lowering.precision,
    }
    if scorer:
        options |= {"data": scorer.dataset.root, "seed": scorer.seed or None, "fast": scorer.fast}
    return format_command_line("export", [model], options)
