"""The `inspect` pipeline: the costs of a network or model file, per block or operator."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from mobilefit.export.files.model_file import ModelFile, read_operator_graph, translate_parse_errors
from mobilefit.export.files.operator_graph import sum_optional
from mobilefit.export.lowering import Format, Lowering, Precision, lower_graph
from mobilefit.export.model_writer import write_timing_model
from mobilefit.export.runtimes import open_runtime
from mobilefit.networks.graph import Graph
from mobilefit.networks.network import Network
from mobilefit.networks.ops import Shape
from mobilefit.profilers.costs import CostModel, get_fastest_lowering
from mobilefit.profilers.ethos.compiler import CompiledLayer, CompiledModel
from mobilefit.profilers.ethos.support import check_npu_target, compile_for_npu, compile_timing_model
from mobilefit.profilers.latency import Latency, LatencySource, NpuUsage
from mobilefit.profilers.latency_sources import is_device_timed
from mobilefit.profilers.target_profiler import find_cost_model, measure_files
from mobilefit.profilers.targets import Target
from mobilefit.pruning.analysis.results import Analysis
from mobilefit.reports.block_costs import compute_block_costs, compute_live_bytes
from mobilefit.tasks.metrics import Interval


@dataclass(frozen=True)
class PartCost:
    """A block, a stage, or one operator of a file that cannot be imported. None means unknown."""

    stage: str
    """For an operator, its type."""
    block: str
    shape: Shape | None
    """The output shape: (channels, height, width), or for an operator the file's own layout."""
    macs: int | None
    params: int | None
    latency_ms: float | None
    """None where the latency was measured, since a measurement has no per-part times."""
    activation_bytes: int | None
    """The peak size of the live tensors while it runs."""
    cycles: int | None = None
    """This and the peak SRAM use are Vela's estimates, for an NPU target."""
    sram_bytes: int | None = None


@dataclass(frozen=True)
class Inspection:
    model: str
    resolution: int | None
    classes: int | None
    macs: int | None
    params: int | None
    blocks: tuple[PartCost, ...]
    stages: tuple[PartCost, ...]
    precision: Precision
    """The precision that the memory and latency refer to."""
    peak_activation_bytes: int | None
    latency_ms: float | None = None
    latency_source: LatencySource | None = None
    latency_interval_ms: Interval | None = None
    analysis: Analysis | None = None
    notes: tuple[str, ...] = ()
    npu: NpuUsage | None = None
    npu_layers: tuple[CompiledLayer, ...] = ()
    """The layers that Vela schedules, in order."""


def inspect_network(network: Network, precision: Precision) -> Inspection:
    return _build_inspection(network, lower_graph(network.graph, Lowering("tflite", precision)), precision, None)


def inspect_on_target(network: Network, target: Target, format: Format, precision: Precision) -> Inspection:
    """Inspect `network` as a `format` file at `precision` on `target`: by its table, a measurement or a cost model."""
    lowering = get_fastest_lowering(target, format, precision)
    lowered = lower_graph(network.graph, lowering)
    if target.npu:
        compiled = compile_timing_model(lowered, lowering, target)
        inspection = _add_compiled_totals(_build_inspection(network, lowered, precision, None, compiled), compiled)
        return add_notes(inspection, "It was compiled with random weights. `export` gives the real file's metrics.")
    cost_model = find_cost_model(lowered, target, format, precision)
    should_measure = not cost_model or not is_device_timed(cost_model.source)
    if should_measure and (measured := measure_files(target, format, [write_timing_model(lowered, lowering)])):
        return _set_latency(_build_inspection(network, lowered, precision, None), measured[0])
    inspection = _build_inspection(network, lowered, precision, cost_model)
    if cost_model:
        return add_notes(_set_latency(inspection, cost_model.estimate_latency(lowered)), *cost_model.notes)
    command = f"mobilefit profile --target {target.name} --format {format} --precision {precision}"
    return add_notes(inspection, f"No latency is known. Attach the device and run `{command}`.")


def inspect_operators(file: ModelFile) -> Inspection:
    """Inspect `file` without a runtime or an importer, so any op is accepted."""
    with translate_parse_errors(file.path):
        graph = read_operator_graph(file.content)
        layers, input_shape = graph.list_layers(), graph.get_tensor(graph.inputs[0]).shape or ()
        output_shape = (graph.get_tensor(graph.outputs[0]).shape or ())[1:]
    # ONNX Runtime fuses the QDQ pairs around each op, so the declared float tensors are never allocated.
    knows_memory = not (file.format == "onnx" and graph.precision == "int8")
    parts = tuple(
        PartCost(op.op_type, op.name, op.shape, op.macs, op.params, None, op.activation_bytes if knows_memory else None)
        for op in layers
    )
    total = _sum_costs("", parts)
    unknown = sorted({part.stage for part in parts if part.macs is None})
    is_square = len(input_shape) == 4 and input_shape[2] in (input_shape[1], input_shape[3])
    is_vector = sum(size > 1 for size in output_shape) == 1
    return Inspection(
        model=file.path.name,
        resolution=input_shape[2] if len(graph.inputs) == 1 and is_square else None,
        classes=max(output_shape) if len(graph.outputs) == 1 and is_vector else None,
        macs=total.macs,
        params=total.params,
        blocks=parts,
        stages=(),
        precision=graph.precision,
        peak_activation_bytes=total.activation_bytes,
        notes=(f"The MACs of these ops are not known: {', '.join(unknown)}.",) if unknown else (),
    )


def measure_file_latency(inspection: Inspection, file: ModelFile, target: Target) -> Inspection:
    """Add the latency of `file` on `target` to `inspection`, if measurable: no table covers other converters' ops."""
    batch_size = 1
    if target.transport == "local":  # The runtime's load error is clearer than the timing subprocess's.
        batch_size = open_runtime(file.content).get_interface()["inputs"][0]["shape"][0]
    if not (measured := measure_files(target, file.format, [file.content])):
        return add_notes(inspection, f"No latency is known. To measure the file, attach {target.name}.")
    if isinstance(batch_size, int) and batch_size > 1:
        inspection = add_notes(inspection, f"The latency is for the file's batch size of {batch_size}.")
    return _set_latency(inspection, measured[0])


def inspect_compiled_file(inspection: Inspection, file: ModelFile, target: Target) -> Inspection:
    """`inspection` of `file`, with Vela's estimate for it on `target`."""
    check_npu_target(target, file.format, inspection.precision)
    return _add_compiled_totals(inspection, compile_for_npu(file.content, target))


def _add_compiled_totals(inspection: Inspection, compiled: CompiledModel) -> Inspection:
    inspection = replace(_set_latency(inspection, compiled.latency), npu_layers=compiled.layers)
    return add_notes(inspection, compiled.config.description)


def add_notes(inspection: Inspection, *notes: str) -> Inspection:
    return replace(inspection, notes=(*inspection.notes, *notes))


def _build_inspection(
    network: Network,
    lowered: Graph,
    precision: Precision,
    cost_model: CostModel | None,
    compiled: CompiledModel | None = None,
) -> Inspection:
    graph, live_bytes = network.graph, compute_live_bytes(lowered, precision)
    live_bytes_by_block = defaultdict(list)
    for name, size in live_bytes.items():
        live_bytes_by_block[lowered[name].block].append(size)
    blocks = tuple(
        PartCost(
            cost.stage,
            cost.block,
            cost.shape,
            cost.macs,
            cost.params,
            cost.latency_ms,
            max(live_bytes_by_block[cost.block], default=None),
            cost.cycles,
            cost.sram_bytes,
        )
        for cost in compute_block_costs(graph, lowered, cost_model, compiled)
    )
    spatial_shape = graph.shapes[graph.outputs[0]][1:]
    return Inspection(
        model=network.name,
        resolution=network.resolution,
        classes=network.class_count if len(spatial_shape) < 2 or spatial_shape == (1, 1) else None,
        macs=graph.macs,
        params=graph.params,
        blocks=blocks,
        stages=tuple(_sum_costs(stage, list(parts)) for stage, parts in groupby(blocks, lambda part: part.stage)),
        precision=precision,
        peak_activation_bytes=max(live_bytes.values()),
    )


def _sum_costs(stage: str, parts: Sequence[PartCost]) -> PartCost:
    latencies, sizes = [part.latency_ms for part in parts], [part.activation_bytes for part in parts]
    return PartCost(
        stage=stage,
        block="",
        shape=parts[-1].shape if parts else None,
        macs=sum_optional(part.macs for part in parts),
        params=sum_optional(part.params for part in parts),
        latency_ms=None if None in latencies else sum(ms or 0.0 for ms in latencies),
        activation_bytes=None if None in sizes else max((size or 0 for size in sizes), default=None),
        cycles=sum_optional(part.cycles for part in parts),
        sram_bytes=max((part.sram_bytes for part in parts if part.sram_bytes is not None), default=None),
    )


def _set_latency(inspection: Inspection, latency: Latency) -> Inspection:
    return replace(
        inspection,
        latency_ms=latency.ms,
        latency_source=latency.source,
        latency_interval_ms=latency.interval_ms,
        npu=latency.npu,
    )
