"""Run a model in tflite-runtime or onnxruntime under another interpreter, which executes this script.

That interpreter has only NumPy and the runtimes, so this module must not import mobilefit.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np


def run_in_old_runtime(python: Path, file: Path, inputs: Sequence[Any]) -> tuple[Any, str]:
    """Run `file` on encoded `inputs` under `python`. Return (count, classes) logits and the runtime's version."""
    with tempfile.TemporaryDirectory() as directory:
        array_path = Path(directory, "arrays.npy")
        np.save(array_path, np.stack(inputs))
        environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
        process = subprocess.run([python, __file__, file, array_path], capture_output=True, text=True, env=environment)
        if process.returncode:
            raise RuntimeError(f"{file} does not run under {python}:\n{process.stderr}")
        return np.load(array_path), process.stdout.strip()


def _run_tflite(file: str, inputs: Any) -> list[Any]:
    import tflite_runtime.interpreter

    print("tflite-runtime", tflite_runtime.__version__)
    interpreter = tflite_runtime.interpreter.Interpreter(file)
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    scale, zero_point = result["quantization"]
    rows = []
    for image in inputs:
        interpreter.set_tensor(source["index"], image)
        interpreter.invoke()
        rows.append((interpreter.get_tensor(result["index"]).astype(np.float32) - zero_point) * (scale or 1))
    return rows


def _run_onnx(file: str, inputs: Any) -> list[Any]:
    import onnxruntime

    print("onnxruntime", onnxruntime.__version__)
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    return [session.run(None, {session.get_inputs()[0].name: image})[0] for image in inputs]


if __name__ == "__main__":
    file, array_path = sys.argv[1:]
    rows = (_run_tflite if file.endswith(".tflite") else _run_onnx)(file, np.load(array_path))
    np.save(array_path, np.reshape(rows, (len(rows), -1)))
