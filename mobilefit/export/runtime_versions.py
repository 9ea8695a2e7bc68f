"""The minimum runtime versions that load the operators which the writers emit."""

from collections.abc import Mapping

from mobilefit.errors import MobilefitError

# The first TFLite release with each op version, from tensorflow/lite/tools/versioning/runtime_version.cc.
_TFLITE_RELEASES = {
    "ADD": {1: "1.5", 2: "1.14"},
    "AVERAGE_POOL_2D": {1: "1.5", 2: "1.14"},
    "CONCATENATION": {1: "1.5", 2: "1.14"},
    "CONV_2D": {1: "1.5", 3: "1.14", 6: "2.9", 7: "2.11"},
    "DEPTHWISE_CONV_2D": {1: "1.5", 2: "1.12", 3: "1.14"},
    "DEQUANTIZE": {1: "1.13.1", 2: "1.14", 3: "1.15"},
    "GATHER": {1: "1.6", 2: "1.14"},
    "HARD_SWISH": {1: "1.15"},
    "LEAKY_RELU": {1: "1.13.1", 2: "2.3"},
    "LOGISTIC": {1: "1.14", 2: "1.14"},
    "MAX_POOL_2D": {1: "1.5", 2: "1.14"},
    "MAXIMUM": {1: "1.14", 2: "1.14"},
    "MEAN": {1: "1.6", 2: "1.14"},
    "MINIMUM": {1: "1.14", 2: "1.14"},
    "MUL": {1: "1.5", 2: "1.14", 3: "1.15"},
    "PAD": {1: "1.5", 2: "1.14"},
    "QUANTIZE": {1: "1.14"},
    "RELU": {1: "1.5"},
    "RELU6": {1: "1.5"},
    "RESHAPE": {1: "1.5"},
    "RESIZE_BILINEAR": {1: "1.7", 2: "1.14", 3: "2.2"},
    "SLICE": {1: "1.14", 2: "1.14"},
    "SOFTMAX": {1: "1.5", 2: "1.14"},
    "STRIDED_SLICE": {1: "1.6", 2: "1.14"},
    "TANH": {1: "1.14", 2: "1.14"},
    "TRANSPOSE": {1: "1.6", 2: "1.14"},
}
_FEATURES = {
    ("CONV_2D", 6): " (grouped convolution)",
    ("CONV_2D", 7): " (int8 grouped convolution, 1x1)",
    ("RESIZE_BILINEAR", 3): " (half-pixel centers)",
}


def _parse_version(version: str) -> list[int]:
    return [*map(int, version.split(".")), 0, 0][:3]


def check_tflite_version(op_versions: Mapping[str, int], runtime_version: str) -> None:
    """Raise MobilefitError if TFLite `runtime_version` lacks one of the operator versions in `op_versions`."""
    for op, version in op_versions.items():
        if _parse_version(runtime_version) < _parse_version(min_version := _TFLITE_RELEASES[op][version]):
            raise MobilefitError(
                f"This model needs {op} version {version}{_FEATURES.get((op, version), '')}, from TFLite {min_version}"
                f", but the target has {runtime_version}. Update the app's runtime and the target's tflite_version."
            )


def select_onnx_versions(is_quantized: bool, runtime_version: str | None) -> tuple[int, int]:
    """The IR version and opset. Raises MobilefitError if ONNX Runtime `runtime_version` is too old for them."""
    # Per-channel scales need opset 13, and Clip takes its limits as inputs from opset 11.
    ir_version, opset, op, min_version = (
        (7, 13, "per-channel DequantizeLinear", "1.6") if is_quantized else (6, 11, "Clip", "1.0")
    )
    if runtime_version and _parse_version(runtime_version) < _parse_version(min_version):
        raise MobilefitError(
            f"This model needs {op} (opset {opset}), from ONNX Runtime {min_version}, but the target has "
            f"{runtime_version}. Update the app's runtime and the target's onnxruntime_version."
        )
    return ir_version, opset
