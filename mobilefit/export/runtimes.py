"""Runs a model file on the host, in LiteRT or ONNX Runtime."""

import math
import platform
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from mobilefit.cores import get_thread_count
from mobilefit.data.modalities import InputTransform, Modalities, Records
from mobilefit.data.preprocess import Pixels, Preprocess
from mobilefit.errors import MobilefitError, format_option
from mobilefit.export.lowering import Format, Lowering, lower_graph
from mobilefit.export.model_writer import write_model
from mobilefit.export.native_logging import hide_delegate_log
from mobilefit.networks.graph import Array, Graph
from mobilefit.networks.ops import PerAnchor

_MAX_TOTAL_MODEL_BYTES = 500_000_000  # Each thread's runtime holds its own copy of the weights.
_ONNX_DTYPES = {"float": "float32", "double": "float64"}
_ORT_SEVERITY_FATAL = 4  # Errors are raised as exceptions too.


class InferenceError(MobilefitError):
    def __init__(self, runtime: str, error: Exception) -> None:
        super().__init__(
            f"{runtime} cannot run the model: {' '.join(str(error).split())}\n"
            f"Export it again with standard ops. If mobilefit wrote it, export in another {format_option('precision')} "
            f"or {format_option('format')}, and report this with the command that you ran."
        )


class TfliteRuntime:
    package = "ai-edge-litert"

    def __init__(self, content: bytes) -> None:
        from ai_edge_litert.interpreter import Interpreter

        try:
            with hide_delegate_log():
                self.interpreter = Interpreter(model_content=content, num_threads=1)
                self.interpreter.allocate_tensors()
        except (RuntimeError, ValueError) as error:
            raise InferenceError("LiteRT", error) from error
        self._inputs = self.interpreter.get_input_details()
        self._outputs = self.interpreter.get_output_details()
        self.has_uint8_input = self._inputs[0]["dtype"] == np.uint8

    def get_interface(self) -> dict[str, Any]:
        """The specs of the "inputs" and "outputs": name, shape, type and, if quantized, scale and zero point."""

        def get_spec(tensor: dict[str, Any]) -> dict[str, Any]:
            scale, zero_point = tensor["quantization"]
            spec = {"name": tensor["name"], "shape": tensor["shape"].tolist(), "type": tensor["dtype"].__name__}
            return spec | ({"scale": scale, "zero_point": zero_point} if scale else {})

        return {"inputs": list(map(get_spec, self._inputs)), "outputs": list(map(get_spec, self._outputs))}

    def encode_inputs(self, *inputs: Array) -> list[Array]:
        """Convert channels-first float `inputs` to the file's layout and dtypes. uint8 pixels are unchanged."""
        return [
            _cast_input(spec, np.moveaxis(value, 1, -1)) if value.dtype != np.uint8 else value
            for spec, value in zip(self.get_interface()["inputs"], inputs, strict=True)
        ]

    def invoke(self, *tensors: Array) -> list[Array]:
        """Run on encoded `tensors`, and return the dequantized outputs in the file's layout."""
        try:
            for tensor, value in zip(self._inputs, tensors, strict=True):
                self.interpreter.set_tensor(tensor["index"], value)
            self.interpreter.invoke()
        except RuntimeError as error:
            raise InferenceError("LiteRT", error) from error
        outputs = []
        for tensor in self._outputs:
            value = self.interpreter.get_tensor(tensor["index"]).astype(np.float32)
            scale, zero_point = tensor["quantization"]
            outputs.append((value - zero_point) * scale if scale else value)
        return outputs

    def to_channels_first(self, output: Array) -> Array:
        return np.moveaxis(output, -1, 1) if output.ndim > 2 else output

    def run(self, *inputs: Array) -> list[Array]:
        """Run on `inputs` of batch size 1. Inputs and outputs are channels first."""
        return list(map(self.to_channels_first, self.invoke(*self.encode_inputs(*inputs))))


class OnnxRuntime:
    package = "onnxruntime"

    def __init__(self, content: bytes) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = _ORT_SEVERITY_FATAL
        try:
            self.session = onnxruntime.InferenceSession(
                content, options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # ONNX Runtime's exceptions have no more specific base class.
            raise InferenceError("ONNX Runtime", error) from error
        self._inputs, self._outputs = self.session.get_inputs(), self.session.get_outputs()
        self.has_uint8_input = self._inputs[0].type == "tensor(uint8)"

    def get_interface(self) -> dict[str, Any]:
        def get_spec(tensor: Any) -> dict[str, Any]:
            dtype = tensor.type.removeprefix("tensor(").removesuffix(")")
            return {"name": tensor.name, "shape": tensor.shape, "type": _ONNX_DTYPES.get(dtype, dtype)}

        return {"inputs": list(map(get_spec, self._inputs)), "outputs": list(map(get_spec, self._outputs))}

    def encode_inputs(self, *inputs: Array) -> list[Array]:
        return [np.ascontiguousarray(value) for value in inputs]

    def invoke(self, *tensors: Array) -> list[Array]:
        inputs = {tensor.name: value for tensor, value in zip(self._inputs, tensors, strict=True)}
        try:
            return list(self.session.run(None, inputs))
        except Exception as error:
            raise InferenceError("ONNX Runtime", error) from error

    def to_channels_first(self, output: Array) -> Array:
        """Only a detector's outputs, which have rank 3, are channels last."""
        return np.moveaxis(output, -1, 1) if output.ndim == 3 else output

    def run(self, *inputs: Array) -> list[Array]:
        return list(map(self.to_channels_first, self.invoke(*self.encode_inputs(*inputs))))


Runtime = TfliteRuntime | OnnxRuntime
OutputDecoder = Callable[[list[Array]], Array]
"""Reduces one sample's outputs, which are in the file's layout, to the array to return."""


def detect_format(content: bytes) -> Format:
    return "tflite" if content[4:8] == b"TFL3" else "onnx"


def open_runtime(content: bytes) -> Runtime:
    """Load the model `content` on one thread. Raises InferenceError if its runtime rejects it."""
    return TfliteRuntime(content) if detect_format(content) == "tflite" else OnnxRuntime(content)


def describe_runtime(runtime: Runtime) -> str:
    """Name `runtime`'s version and the processor, since the rounding of int8 kernels depends on both."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text("utf-8").splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{runtime.package} {version(runtime.package)} on {next(names, platform.processor())} {platform.machine()}"


def prepare_input(runtime: Runtime, pixels: Pixels, preprocess: Preprocess) -> Array:
    """`pixels` as the input of `runtime.run`: normalized by `preprocess`, unless the model takes uint8."""
    return pixels if runtime.has_uint8_input else preprocess.normalize(pixels)


def _encode_image(spec: Mapping[str, Any], pixels: Pixels, preprocess: Preprocess) -> Array:
    """One image in the layout and dtype of the input `spec`, repeated to fill a fixed batch size."""
    value = preprocess.normalize(pixels)
    batch_size, *_, last_dim = spec["shape"]
    if last_dim == 3:
        value = value.transpose(0, 2, 3, 1)
    shape = batch_size if isinstance(batch_size, int) else 1, *value.shape[1:]
    return _cast_input(spec, np.broadcast_to(value, shape))


def encode_samples(runtime: Runtime, records: Records, transform: InputTransform) -> Iterator[list[Array]]:
    """The arguments of `runtime.invoke` for each sample in `records`, preprocessed by `transform`."""
    if isinstance(transform, Modalities):
        tensors = runtime.encode_inputs(*transform.to_inputs(records))
        return ([tensor[index : index + 1] for tensor in tensors] for index in range(len(records)))
    spec = runtime.get_interface()["inputs"][0]
    return ([_encode_image(spec, image[None], transform)] for image in records)


def concat_anchor_outputs(outputs: list[Array]) -> Array:
    """Concatenate a detector's raw box and score `outputs` into one row per anchor."""
    return np.hstack([output[0] for output in outputs])


def find_scores_output(interface: Mapping[str, Any]) -> int:
    """The index of `interface`'s first output with several values per image. Some files output the argmax first."""
    for index, spec in enumerate(interface["outputs"]):
        is_label = spec["type"] in ("int32", "int64", "string") and "scale" not in spec
        if not is_label and count_values_per_image(spec) != 1:
            return index
    return 0


def count_values_per_image(spec: Mapping[str, Any]) -> int | None:
    """The element count of the tensor `spec` without its batch axis, or None if it is dynamic."""
    dims = spec["shape"][1:] or spec["shape"]
    return math.prod(dims) if dims and all(isinstance(dim, int) for dim in dims) else None


def run_model(
    content: bytes,
    batches: Iterable[Records],
    transform: InputTransform,
    worker_count: int | None = None,
    decoder: OutputDecoder | None = None,
) -> Array:
    """Run the model `content` on `batches`, preprocessed by `transform`, with one runtime per worker thread.

    Returns one row per sample: its decoded outputs, or by default its flattened scores.
    """
    worker_count = worker_count or min(get_thread_count(), math.ceil(_MAX_TOTAL_MODEL_BYTES / len(content)))
    runtimes = [open_runtime(content) for _ in range(worker_count)]
    scores_index = find_scores_output(runtimes[0].get_interface())

    def run_sample(runtime: Runtime, inputs: list[Array]) -> Array:
        outputs = runtime.invoke(*inputs)
        if decoder:
            return decoder(outputs)
        scores: Array = runtime.to_channels_first(outputs[scores_index]).reshape(len(inputs[0]), -1)[0]
        return scores

    def run_shard(runtime: Runtime, shard: Records) -> list[Array]:
        return (
            [run_sample(runtime, inputs) for inputs in encode_samples(runtime, shard, transform)] if len(shard) else []
        )

    rows = []
    with ThreadPoolExecutor(worker_count) as executor:
        for records in batches:
            for shard_rows in executor.map(run_shard, runtimes, np.array_split(records, worker_count)):
                rows += shard_rows
    return np.stack(rows)


def compute_raw_outputs(
    content: bytes, graph: Graph, batches: Iterable[Records], transform: InputTransform, worker_count: int | None = None
) -> Array:
    """Run `graph`'s file, `content`. Returns (samples, values), or for a detector (samples, anchors, 4 + classes)."""
    decoder = concat_anchor_outputs if isinstance(graph[graph.outputs[0]].op, PerAnchor) else None
    return run_model(content, batches, transform, worker_count, decoder)


def write_float_model(graph: Graph) -> bytes:
    """Serialize `graph` as float32 TFLite, since LiteRT is faster at inference than torch."""
    lowering = Lowering("tflite", "float32")
    return write_model(lower_graph(graph, lowering), lowering)


def compute_float_outputs(graph: Graph, batches: Iterable[Records], transform: InputTransform) -> Array:
    """The raw float32 outputs of the stored `graph` on `batches`, preprocessed by `transform`."""
    return compute_raw_outputs(write_float_model(graph), graph, batches, transform)


def _cast_input(spec: Mapping[str, Any], value: Array) -> Array:
    if np.issubdtype(spec["type"], np.integer):
        limits = np.iinfo(spec["type"])
        quantized = np.rint(value / np.float32(spec.get("scale", 1))) + np.float32(spec.get("zero_point", 0))
        value = np.clip(quantized, limits.min, limits.max)
    return np.ascontiguousarray(value, spec["type"])
