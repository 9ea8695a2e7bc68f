"""Rejects what an Ethos-U NPU cannot run: other file types, and ops that would fall back to the CPU."""

from bisect import bisect_left

from mobilefit.errors import MobilefitError, format_option
from mobilefit.export.lowering import Format, Lowering, Precision
from mobilefit.export.model_writer import write_timing_model
from mobilefit.networks.graph import Graph, Node
from mobilefit.networks.ops import Window
from mobilefit.profilers.ethos.compiler import CompilationError, CompiledModel, compile_batch, compile_model
from mobilefit.profilers.ethos.config import load_vela_config
from mobilefit.profilers.targets import Target

_MAX_LISTED_OPS = 3


class CpuFallback(CompilationError):
    """Some op of the model does not run on the NPU."""


def check_npu_target(target: Target, format: Format, precision: Precision) -> None:
    """Validate `format`, `precision`, the Vela installation and the settings of `target`, without compiling."""
    if (format, precision) != ("tflite", "int8"):
        requested = f"{precision} {format}"
        raise MobilefitError(f"{target.name} is an Ethos-U NPU, which runs only int8 tflite files, not {requested}.")
    load_vela_config(target)


def compile_for_npu(content: bytes, target: Target) -> CompiledModel:
    """Compile `content` for `target`. Raises CpuFallback unless every op runs on the NPU."""
    compiled = compile_model(content, target)
    if not compiled.cpu_ops:
        return compiled
    ops = [
        f"{op.operator} {op.name!r}" + (f" ({op.reason.rstrip('.')})" if op.reason else "")
        for op in compiled.cpu_ops[:_MAX_LISTED_OPS]
    ]
    if unlisted_count := len(compiled.cpu_ops) - len(ops):
        ops.append(f"and {unlisted_count} more")
    raise CpuFallback(
        f"On {target.name}, these ops would fall back to the CPU: {'; '.join(ops)}.\n"
        f"Replace them, or choose another model or {format_option('target')}."
    )


def compile_timing_model(lowered: Graph, lowering: Lowering, target: Target) -> CompiledModel:
    """`compile_for_npu` for `lowered` on `target`, written in `lowering` without calibration, as for timing."""
    try:
        return compile_for_npu(write_timing_model(lowered, lowering), target)
    except CpuFallback:
        raise
    except CompilationError as error:
        if not (node := _find_uncompilable_node(lowered, lowering, target)):
            raise
        window = f" ({node.op.kernel}x{node.op.kernel}, stride {node.op.stride})" if isinstance(node.op, Window) else ""
        raise CpuFallback(
            f"On {target.name}, {type(node.op).__name__} {node.name!r}{window} cannot run on the NPU. {error}.\n"
            f"Replace it, or choose another model or {format_option('target')}."
        ) from error


def _find_uncompilable_node(lowered: Graph, lowering: Lowering, target: Target) -> Node | None:
    """Vela aborts on some ops without naming the layer, so bisect over prefixes of `lowered`."""
    config, nodes = load_vela_config(target), [node for node in lowered.nodes if node.inputs]

    def is_prefix_uncompilable(index: int) -> bool:
        names = [node.name for node in nodes[: index + 1]]
        consumed = {name for node in nodes[: index + 1] for name in node.inputs}
        prefix = lowered.extract_subgraph(*(name for name in names if name not in consumed))
        return isinstance(compile_batch([write_timing_model(prefix, lowering)], config)[0], CompilationError)

    index = bisect_left(range(len(nodes)), True, key=is_prefix_uncompilable)
    return nodes[index] if index < len(nodes) else None
