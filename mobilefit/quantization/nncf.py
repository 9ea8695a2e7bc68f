"""Quantizes a network's float ONNX export with NNCF, and imports the result."""

import logging
import os
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec

import numpy as np

from mobilefit.data.sample_stores import ImageStore
from mobilefit.errors import MobilefitError, format_option
from mobilefit.export.lowering import Format, Lowering, lower_graph
from mobilefit.export.model_writer import write_model
from mobilefit.networks.network import Network

_IMAGE_COUNT, _FAST_IMAGE_COUNT = 300, 64


def require_nncf() -> None:
    if not find_spec("nncf"):
        raise MobilefitError(f'{format_option("quantizer", "nncf")} needs NNCF: pip install "mobilefit[nncf]".')


def quantize_with_nncf(network: Network, images: ImageStore, format: Format, fast: bool) -> bytes:
    """Return a QDQ ONNX file of `network` to convert to `format`, calibrated on `images`, or on fewer if `fast`."""
    import onnx

    os.environ.setdefault("NNCF_CI", "1")  # Disables NNCF's telemetry.
    with redirect_stdout(sys.stderr):  # NNCF's logging would corrupt --json output.
        nncf = import_module("nncf")
        nncf.set_log_level(logging.ERROR)
        lowering = Lowering("onnx", "float32")
        model = onnx.load_model_from_string(write_model(lower_graph(network.graph, lowering), lowering))
        # Per-channel scales need opset 13.
        model = onnx.version_converter.convert_version(model, max(13, model.opset_import[0].version))
        indices = range(len(images))[: _FAST_IMAGE_COUNT if fast else _IMAGE_COUNT]
        # No augmentation: NNCF averages the images' extremes, so dark copies would narrow its ranges.
        input_name, normalize = model.graph.input[0].name, network.preprocess.normalize
        dataset = nncf.Dataset(indices, lambda i: {input_name: np.ascontiguousarray(normalize(images.load([i])))})
        # Only ONNX Runtime without VNNI needs 7-bit weights. Its activations, like TFLite's, are asymmetric.
        overflow_fix = nncf.OverflowFix.ENABLE if format == "onnx" else nncf.OverflowFix.DISABLE
        per_tensor = import_module("nncf.quantization.advanced_parameters").QuantizationParameters(per_channel=False)
        options = nncf.AdvancedQuantizationParameters(
            overflow_fix=overflow_fix, activations_quantization_params=per_tensor
        )
        quantized = nncf.quantize(
            model, dataset, preset=nncf.QuantizationPreset.MIXED, subset_size=len(indices), advanced_parameters=options
        )
    return bytes(quantized.SerializeToString())


def import_nncf_scales(network: Network, images: ImageStore, format: Format, fast: bool) -> Network:
    """Return `network` with NNCF's scales and bias-corrected weights. The parameters are `quantize_with_nncf`'s."""
    import onnx

    from mobilefit.importers.model_import import build_classifier
    from mobilefit.importers.onnx.reader import read_onnx

    name = f"NNCF's QDQ model of {network.name}"
    source = read_onnx(name, onnx.load_model_from_string(quantize_with_nncf(network, images, format, fast)), None)
    quantized = build_classifier(name, network.name, source.outputs, source.metadata)
    return replace(network, graph=quantized.graph, scales=quantized.scales)
