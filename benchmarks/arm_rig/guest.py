"""Runs under QEMU. For each model path on stdin: one warm-up inference, then one between two markers."""

import ctypes
import gc
import sys
from collections.abc import Callable
from functools import partial

import numpy as np

MARKER = 0x4D464954  # As in plugin.c.


def load_tflite(path: str) -> Callable[[], object]:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(path, num_threads=1)
    interpreter.allocate_tensors()
    for tensor in interpreter.get_input_details():
        interpreter.set_tensor(tensor["index"], np.ones(tensor["shape"], tensor["dtype"]))
    return interpreter.invoke


def load_onnx(path: str) -> Callable[[], object]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    inputs = {
        tensor.name: np.ones(tensor.shape, np.uint8 if tensor.type == "tensor(uint8)" else np.float32)
        for tensor in session.get_inputs()
    }
    return partial(session.run, None, inputs)


if __name__ == "__main__":
    send_marker = partial(ctypes.CDLL(None).getsid, MARKER)
    gc.disable()  # A collection between the markers would be counted.
    for line in sys.stdin:
        path = line.rstrip("\n")
        run_inference = load_onnx(path) if path.endswith(".onnx") else load_tflite(path)
        run_inference()
        send_marker()
        run_inference()
        send_marker()
        del run_inference
        gc.collect(0)
