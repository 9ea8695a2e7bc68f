"""Adapts a TFLite classifier to MediaPipe's image classifier.

MediaPipe rejects int8 inputs and outputs, and float inputs whose normalization differs by channel. It applies no
softmax. So the adapted model wraps the same operators and weights, takes uint8 pixels and returns probabilities.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mobilefit.data.preprocess import Preprocess
from mobilefit.export.app_integration.metadata import embed_metadata, get_score_kind
from mobilefit.export.tflite.model_extender import ModelExtender
from mobilefit.networks.network import Network


def find_incompatibility(network: Network, interface: Mapping[str, Any]) -> str | None:
    """Why MediaPipe rejects `network`'s unadapted file, which has this `interface`, or None if it loads it."""
    input_type, output_type = interface["inputs"][0]["type"], interface["outputs"][0]["type"]
    if "int8" in (input_type, output_type):
        return "MediaPipe takes no int8 input or output"
    if input_type == "float32" and len({*zip(network.preprocess.mean, network.preprocess.std, strict=True)}) > 1:
        return "MediaPipe cannot normalize each channel differently"
    return None


def adapt_for_mediapipe(content: bytes, network: Network, interface: Mapping[str, Any]) -> bytes:
    """Adapt `content`, the TFLite file of `network`, whose inputs and outputs `interface` describes."""
    model = ModelExtender(content)
    (input_spec,), (output_spec,) = interface["inputs"], interface["outputs"]
    pixels = model.base_input
    if input_spec["type"] != "uint8":
        pixels = _prepend_normalization(model, input_spec, network.preprocess)
        network = network.embed_normalization()
    model.add_base_operators()
    scores = model.dequantize_output(0, output_spec, "mediapipe.scores")
    if get_score_kind(network) == "logits":
        probabilities = model.add_tensor("probabilities", output_spec["shape"], "float32")
        scores = model.add_operator("SOFTMAX", 1, [scores], probabilities, "Softmax", beta=1.0)
    return embed_metadata(model.serialize([pixels], [scores]), network, "probabilities")


def _prepend_normalization(model: ModelExtender, input_spec: Mapping[str, Any], preprocess: Preprocess) -> int:
    """Compute the base model's input from a new uint8 input, and return the new input's index."""

    def add_float(name: str) -> int:
        return model.add_tensor(f"mediapipe.{name}", input_spec["shape"], "float32")

    mean, std = np.array(preprocess.mean, np.float32), np.array(preprocess.std, np.float32)
    gain = model.add_constant("mediapipe.gain", 1 / (255 * std))
    shift = model.add_constant("mediapipe.shift", -mean / std)
    is_int8 = input_spec["type"] == "int8"
    pixels = model.add_tensor("pixels", input_spec["shape"], "uint8", 1.0)
    x = model.add_operator("DEQUANTIZE", 1, [pixels], add_float("pixels"))
    x = model.add_operator("MUL", 1, [x, gain], add_float("scaled"), "Mul")
    x = model.add_operator("ADD", 1, [x, shift], add_float("normalized") if is_int8 else model.base_input, "Add")
    if is_int8:
        model.add_operator("QUANTIZE", 1, [x], model.base_input)
    return pixels
