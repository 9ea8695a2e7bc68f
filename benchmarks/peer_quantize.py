"""Quantize a float TFLite file with ai-edge-quantizer. Runs in the peers' environment, which has no mobilefit.

python peer_quantize.py FLOAT_FILE CALIBRATION_INPUTS.npy OUTPUT_FILE
"""

import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import quantizer, recipe

if __name__ == "__main__":
    float_path, inputs_path, output_path = sys.argv[1:]
    ((signature, tensors),) = Interpreter(float_path).get_signature_list().items()
    samples = [{tensors["inputs"][0]: image[None]} for image in np.load(inputs_path)]
    tool = quantizer.Quantizer(float_path, recipe.static_wi8_ai8())
    Path(output_path).write_bytes(tool.quantize(tool.calibrate({signature: samples})).quantized_model)
