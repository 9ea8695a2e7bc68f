"""Quantize a float ONNX file to QDQ with NNCF or ONNX Runtime. Runs in the peers' environment.

python peer_qdq.py nncf|onnxruntime FLOAT_FILE INPUTS.npy OUTPUT_FILE
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx


def quantize_with_nncf(file: Path, samples: list[dict[str, Any]], output_path: Path) -> None:
    import nncf

    onnx.save(nncf.quantize(onnx.load(file), nncf.Dataset(samples), subset_size=len(samples)), output_path)


def quantize_with_onnxruntime(file: Path, samples: list[dict[str, Any]], output_path: Path) -> None:
    from onnxruntime import quantization

    remaining_samples = iter(samples)

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> dict[str, Any] | None:
            return next(remaining_samples, None)

    quantization.quantize_static(file, output_path, Reader(), per_channel=True)


if __name__ == "__main__":
    tool, file, inputs, output_path = sys.argv[1:]
    name = onnx.load(file).graph.input[0].name
    samples = [{name: image[None]} for image in np.load(inputs)]
    {"nncf": quantize_with_nncf, "onnxruntime": quantize_with_onnxruntime}[tool](Path(file), samples, Path(output_path))
