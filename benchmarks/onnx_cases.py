"""Run the ONNX project's node test cases for every op that the importer supports.

    python benchmarks/onnx_cases.py

Each case is imported, written in both formats, and run. Exits with 1 if any output is incorrect.
"""

import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case import node as node_cases

from mobilefit.errors import MobilefitError
from mobilefit.export.lowering import Lowering, lower_graph
from mobilefit.export.model_writer import write_model
from mobilefit.export.runtimes import open_runtime
from mobilefit.importers.import_graph import ImportGraph, Tensor, to_nchw_order
from mobilefit.importers.onnx.handlers import HANDLERS
from mobilefit.importers.onnx.reader import convert_graph
from mobilefit.importers.simplification import simplify_graph

VERDICTS = ("passes", "passes as constants", "refused", "wrong")
# The cases do not specify layouts, so every image layout of each rank is tried.
_LAYOUTS = {1: ["C"], 2: ["NC"], 3: ["CHW", "NCW", "HWC"], 4: ["NCHW", "NHWC"]}
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 1e-3, 1e-7  # Those of the ONNX suite.
_MULTI_INPUT_OPS = ("Add", "Sub", "Mul", "Sum", "Concat")
_MODULES = {"BatchNormalization": "batch_normalization"}


def load_cases(ops: list[str]) -> list[Any]:
    """Return the single-node cases of `ops`. Importing a module generates its cases, and all ops would take minutes."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for op in ops:
            import_module(f"{node_cases.__name__}.{_MODULES.get(op, op.lower())}")
    single_node_cases = {
        case.name: case for case in node_cases._NodeTestCases if len(case.model.graph.node) == 1
    }.values()
    return [
        case for case in single_node_cases if case.model.graph.node[0].op_type in ops and "expanded" not in case.name
    ]


def run_case(case: Any) -> str:
    """Return one of VERDICTS. A `case` that passes in no image layout may still pass by constant folding."""
    inputs, expected = ([_to_array(value) for value in values] for values in case.data_sets[0])
    if not all(isinstance(value, np.ndarray) for value in inputs):
        return "refused" if _import_outputs(case, [], {}) is None else "wrong"
    verdicts = set()
    for layouts in _generate_layouts(case, inputs):
        if (actual := _import_outputs(case, inputs, layouts)) is not None:
            is_correct = all(_matches_expected(*pair, inputs, layouts) for pair in zip(actual, expected, strict=True))
            verdicts.add("wrong" if not is_correct else "passes" if layouts else "passes as constants")
    return next((verdict for verdict in ("wrong", *VERDICTS) if verdict in verdicts), "refused")


def _generate_layouts(case: Any, inputs: list[Any]) -> Iterator[dict[int, str]]:
    """Yield layouts by input index. Inputs without a layout are treated as constants."""
    op = case.model.graph.node[0].op_type
    yield {}
    # A model never ends in QuantizeLinear here. The tests of quantized imports cover that op.
    if inputs and inputs[0].dtype == np.float32 and inputs[0].size and op != "QuantizeLinear":
        for layout in _LAYOUTS.get(inputs[0].ndim, ()):
            yield {0: layout}
            if op in _MULTI_INPUT_OPS and len(inputs) > 1 and all(value.ndim == len(layout) for value in inputs):
                batches = {value.shape[0] for value in inputs}
                yield from [dict.fromkeys(range(len(inputs)), layout)] if layout[0] != "N" or len(batches) == 1 else []


def _import_outputs(case: Any, inputs: list[Any], layouts: dict[int, str]) -> list[Any] | None:
    """Return None if the importer rejects `case`. Its error must name the op or the opset."""
    import_graph, graph = ImportGraph(), case.model.graph
    input_values = {
        graph_input.name: import_graph.add_input(value.shape, layouts[index]) if index in layouts else value
        for index, (graph_input, value) in enumerate(zip(graph.input, inputs, strict=False))
    }
    try:
        outputs = convert_graph(case.name, case.model, import_graph, input_values)
        for output in outputs:
            if isinstance(output, Tensor):
                simplify_graph(case.name, import_graph, output.name)
    except MobilefitError as error:
        assert graph.node[0].op_type in str(error) or "opset" in str(error), error
        return None
    return outputs


def _matches_expected(actual: Any, expected: Any, inputs: list[Any], layouts: dict[int, str]) -> bool:
    if np.shape(expected) != actual.shape:
        return False
    if not isinstance(actual, Tensor):
        return _is_close(actual, expected)
    import_graph, graph = actual.graph, simplify_graph("", actual.graph, actual.name)
    sources = [
        Tensor(import_graph, name, ()).with_layout(layout)
        for name, layout in zip(import_graph.nodes, layouts.values(), strict=False)
    ]
    feature_maps = {
        source.name: _to_feature_maps(inputs[index], source) for index, source in zip(layouts, sources, strict=True)
    }
    if len(graph.nodes) == 1:  # Only the layout changed.
        return _is_close(feature_maps[actual.name], _to_feature_maps(expected, actual))
    for lowering in (Lowering("tflite", "float32"), Lowering("onnx", "float32")):
        runtime = open_runtime(write_model(lower_graph(graph, lowering), lowering))
        rows = [
            runtime.run(*(feature_maps[name][index : index + 1] for name in graph.inputs))[0]
            for index in range(import_graph.batch)
        ]
        if not _is_close(np.concatenate(rows), _to_feature_maps(expected, actual)):
            return False
    return True


def _to_feature_maps(values: Any, tensor: Tensor) -> Any:
    return to_nchw_order(values[None], tensor.axes).reshape(*tensor.sizes.values())


def _is_close(actual: Any, expected: Any) -> bool:
    if np.asarray(expected).dtype.kind in "OUS":
        return bool(np.array_equal(actual, expected))
    actual, expected = (np.asarray(value, np.float64) for value in (actual, expected))
    return actual.shape == expected.shape and np.allclose(
        actual, expected, _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE, equal_nan=True
    )


def _to_array(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def main() -> None:
    from scoring import Check, print_checks, print_table

    counts: dict[str, Counter[str]] = defaultdict(Counter)
    incorrect_cases = []
    for case in load_cases(list(HANDLERS)):
        verdict = run_case(case)
        counts[case.model.graph.node[0].op_type][verdict] += 1
        incorrect_cases += [case.name] * (verdict == "wrong")
    total = sum(counts.values(), Counter())
    print_table(
        ["Ops", "Cases", *VERDICTS], [[len(HANDLERS), total.total(), *(total[verdict] for verdict in VERDICTS)]]
    )
    print(f"Ops with every case refused: {', '.join(op for op in counts if set(counts[op]) == {'refused'}) or 'none'}.")
    check = Check(
        f"ONNX {onnx.__version__}", "incorrect cases", len(incorrect_cases), "at most", 0, ", ".join(incorrect_cases)
    )
    sys.exit(not print_checks([check]))


if __name__ == "__main__":
    main()
