"""Times and runs models with a Python runtime, on the host or on a board. It is the only module copied to boards.

It may import only NumPy (1 or 2) and a runtime, and must run on Python 3.7. Its argument is the path of a JSON
job. It prints one JSON line that identifies the runtime, then one per step, each after RESULT_PREFIX.
"""

from __future__ import annotations

import faulthandler
import importlib
import json
import os
import platform
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

MIN_RUN_COUNT = 3
WARMUP_FRACTION = 0.25
RESULT_PREFIX = "mobilefit-result "

# Per format, the packages in order of preference, each with the module to import.
_RUNTIME_MODULES = {
    "tflite": {"ai_edge_litert": "ai_edge_litert.interpreter", "tflite_runtime": "tflite_runtime.interpreter"},
    "onnx": {"onnxruntime": "onnxruntime"},
}


class _TfliteModel:
    def __init__(self, runtime: Any, path: str, thread_count: int) -> None:
        self._interpreter = runtime.Interpreter(model_path=path, num_threads=thread_count)
        self._interpreter.allocate_tensors()
        inputs = self._interpreter.get_input_details()
        self._input_indices = [tensor["index"] for tensor in inputs]
        self._output_indices = [tensor["index"] for tensor in self._interpreter.get_output_details()]
        self.input_specs = [(tuple(tensor["shape"]), np.dtype(tensor["dtype"])) for tensor in inputs]
        self.invoke = self._interpreter.invoke

    def set_inputs(self, arrays: list[Any]) -> None:
        for tensor_index, array in zip(self._input_indices, arrays):
            self._interpreter.set_tensor(tensor_index, array)

    def get_outputs(self) -> list[Any]:
        return [self._interpreter.get_tensor(tensor_index) for tensor_index in self._output_indices]

    def get_delegation(self) -> dict[str, Any] | None:
        partitions = [op for op in self._interpreter._get_ops_details() if op["op_name"] == "DELEGATE"]
        io_indices = {*self._input_indices, *self._output_indices}
        is_full = len(partitions) == 1 and io_indices <= {*partitions[0]["inputs"], *partitions[0]["outputs"]}
        return {"extent": "full" if is_full else "partial" if partitions else "none", "partitions": len(partitions)}


class _OnnxModel:
    def __init__(self, runtime: Any, path: str, thread_count: int) -> None:
        options = runtime.SessionOptions()
        options.intra_op_num_threads = thread_count
        self._session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        # I/O binding keeps the Python call overhead small relative to a 10-microsecond kernel.
        self._binding = self._session.io_binding()
        self.input_specs = [
            (
                tuple(size if isinstance(size, int) else 1 for size in tensor.shape),
                np.dtype("float32" if tensor.type == "tensor(float)" else tensor.type[len("tensor(") : -1]),
            )
            for tensor in self._session.get_inputs()
        ]

    def set_inputs(self, arrays: list[Any]) -> None:
        self._arrays = arrays  # The binding holds no reference to them.
        for tensor, array in zip(self._session.get_inputs(), arrays):
            self._binding.bind_cpu_input(tensor.name, array)
        for tensor in self._session.get_outputs():
            self._binding.bind_output(tensor.name)

    def invoke(self) -> None:
        self._session.run_with_iobinding(self._binding)

    def get_outputs(self) -> list[Any]:
        return list(self._binding.copy_outputs_to_cpu())

    def get_delegation(self) -> dict[str, Any] | None:
        return None


def import_runtime(format: str) -> tuple[str, Any]:
    """The package name and module of the first importable runtime for `format`. Exits if there is none."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    error_messages = []
    for package, module in _RUNTIME_MODULES[format].items():
        try:
            return package, importlib.import_module(module)
        except (ImportError, OSError) as error:
            error_messages.append(str(error))
    raise SystemExit("; ".join(error_messages))


def _decode_inputs(model: _TfliteModel | _OnnxModel, raw_input: bytes) -> list[Any]:
    arrays, offset = [], 0
    for shape, dtype in model.input_specs:
        arrays.append(np.frombuffer(raw_input, dtype, int(np.prod(shape)), offset).reshape(shape).copy())
        offset += arrays[-1].nbytes
    if offset != len(raw_input):
        raise ValueError(f"the model takes {offset} bytes of input, not {len(raw_input)}")
    return arrays


def _generate_random_inputs(model: _TfliteModel | _OnnxModel) -> list[Any]:
    # Tiling a short random sequence is much faster than sampling a whole feature map.
    noise = np.random.default_rng(0).uniform(-1, 1, 4099)
    noise_by_kind = {"f": noise, "i": noise * 127, "u": (noise + 1) * 127}
    return [np.resize(noise_by_kind[dtype.kind].astype(dtype), shape) for shape, dtype in model.input_specs]


def _run_model(model: _TfliteModel | _OnnxModel, input_path: Path, output_path: Path) -> dict[str, Any]:
    """Run one inference. If `input_path` does not exist, random inputs are written to it first."""
    if not input_path.exists():
        input_path.write_bytes(b"".join(array.tobytes() for array in _generate_random_inputs(model)))
    model.set_inputs(_decode_inputs(model, input_path.read_bytes()))
    model.invoke()
    outputs = model.get_outputs()
    output_path.write_bytes(b"".join(array.tobytes() for array in outputs))
    return {"outputs": [(array.dtype.str, array.nbytes) for array in outputs]}


def _measure_latencies_ms(model: _TfliteModel | _OnnxModel, duration_s: float, min_run_count: int) -> list[float]:
    invoke, get_time = model.invoke, time.perf_counter
    timestamps = [get_time()]
    deadline = timestamps[0] + duration_s
    while timestamps[-1] < deadline or len(timestamps) <= min_run_count:
        invoke()
        timestamps.append(get_time())
    return sorted((np.diff(timestamps) * 1000).tolist())


def _time_round(model: _TfliteModel | _OnnxModel, duration_s: float, min_warmup_s: float) -> dict[str, Any]:
    """Warm up and time `model`. The keys of the result are the fields of `timing.Round`."""
    model.set_inputs(_generate_random_inputs(model))
    _measure_latencies_ms(model, max(duration_s * WARMUP_FRACTION, min_warmup_s), 1)
    latencies_ms = _measure_latencies_ms(model, duration_s, MIN_RUN_COUNT)  # Ascending.
    run_count = len(latencies_ms)
    return {
        "run_count": run_count,
        "mean_ms": sum(latencies_ms) / run_count,
        "min_ms": latencies_ms[0],
        "median_ms": (latencies_ms[(run_count - 1) // 2] + latencies_ms[run_count // 2]) / 2,
        "p90_ms": latencies_ms[run_count * 9 // 10],
        "delegation": model.get_delegation(),
    }


def _print_result(result: dict[str, Any]) -> None:
    print(RESULT_PREFIX + json.dumps(result), flush=True)


def _run_job(job: dict[str, Any]) -> None:
    package, runtime = import_runtime(job["format"])
    _print_result({"runtime": package, "version": sys.modules[package].__version__, "machine": platform.machine()})
    model_class = _TfliteModel if job["format"] == "tflite" else _OnnxModel
    for step in job["steps"]:
        # This watchdog terminates the process even if a kernel hangs in native code.
        faulthandler.dump_traceback_later(job["timeout_s"], exit=True)
        model = model_class(runtime, step["model"], job["threads"])
        if "input" in step:
            _print_result(_run_model(model, Path(step["input"]), Path(step["output"])))
        else:
            _print_result(_time_round(model, step["duration_s"], step.get("min_warmup_s", 0.0)))
        del model


if __name__ == "__main__":
    _run_job(json.loads(Path(sys.argv[1]).read_bytes()))
