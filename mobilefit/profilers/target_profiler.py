"""One target's latencies: predicted by a cost model, and measured when its device is attached."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

from mobilefit.export.lowering import Lowering
from mobilefit.export.serialized_model import SerializedModel
from mobilefit.networks.graph import Graph
from mobilefit.profilers.costs import (
    CostModel,
    can_predict_latency,
    get_fastest_lowering,
    load_cost_model,
    resolve_cost_model,
)
from mobilefit.profilers.devices import DeviceAbsent, WrongDevice, check_outputs, connect
from mobilefit.profilers.ethos.compiler import CompiledModel
from mobilefit.profilers.ethos.support import compile_for_npu
from mobilefit.profilers.latency import Latency
from mobilefit.profilers.targets import Format, Precision, Target

_ROUND_COUNT, _SECONDS_PER_ROUND = 7, 0.1
# Serializes measurements, because two targets may share a device.
_DEVICE_LOCK = threading.Lock()


def measure_files(target: Target, format: Format, files: Sequence[bytes]) -> list[Latency] | None:
    """Time `files` in `format` interleaved on `target`; None if it is absent. An NPU's compiler estimates instead."""
    if target.npu:
        return [compile_for_npu(content, target).latency for content in files]
    try:
        with _DEVICE_LOCK, connect(target, format) as device:
            timings = device.time_models(files, rounds=_ROUND_COUNT, seconds_per_round=_SECONDS_PER_ROUND)
    except DeviceAbsent, WrongDevice:
        return None
    return [Latency(timing.latency_ms, "measured", (timing.latency_ms, timing.median_ms)) for timing in timings]


def find_cost_model(lowered: Graph, target: Target, format: Format, precision: Precision) -> CostModel | None:
    """Return the stored cost model for `target`, `format` and `precision`, if it covers the graph `lowered`."""
    cost_model = None if target.npu else load_cost_model(target, format, precision)
    return cost_model if cost_model and can_predict_latency(cost_model, lowered) else None


def prepare_cost_model(target: Target, format: Format, precision: Precision, graphs: Sequence[Graph]) -> CostModel:
    """Return a cost model for the unlowered `graphs` and their pruned shapes, profiling `target` first if needed."""
    if not target.npu:
        return resolve_cost_model(target, format, precision, graphs)
    from mobilefit.profilers.ethos.costs import build_cost_model

    return build_cost_model(target, get_fastest_lowering(target, format, precision), graphs)[0]


def compile_if_npu(content: bytes, target: Target) -> CompiledModel | None:
    return compile_for_npu(content, target) if target.npu else None


@dataclass(frozen=True)
class TargetProfiler:
    """A target with its fastest lowering and the cost model for that lowering."""

    target: Target
    lowering: Lowering
    cost_model: CostModel

    @classmethod
    def from_target(
        cls, target: Target, format: Format, precision: Precision, graphs: Sequence[Graph]
    ) -> TargetProfiler:
        cost_model = prepare_cost_model(target, format, precision, graphs)
        return cls(target, get_fastest_lowering(target, format, precision), cost_model)

    def measure_files(self, files: Sequence[bytes]) -> list[Latency] | None:
        return measure_files(self.target, self.lowering.format, files)


def check_device_outputs(target: Target, converted: SerializedModel, raw_input: bytes) -> str:
    """Run the model on `raw_input` on `target` and return a report note. Raises WrongOutputs if the host differs."""
    if target.npu:
        return "Accuracy was measured on the host, before compilation. The compiled file was not run."
    if target.transport == "local":
        return "Accuracy was measured on the target device."
    format, precision = converted.lowering.format, converted.lowering.precision
    try:
        with connect(target, format) as device:
            return f"Outputs on the device: {check_outputs(device, converted.content, format, precision, raw_input)}."
    except DeviceAbsent, WrongDevice:
        return "The device was not attached, so neither its latency nor its outputs were checked."
