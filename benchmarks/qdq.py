"""Convert MobileNetV2 to int8 TFLite with other quantizers' scales, and measure agreement with the source QDQ model.

    python benchmarks/qdq.py --peers PYTHON --data IMAGENET --work DIRECTORY

Needs the `nncf` extra. Exits with 1 if a check fails.
"""

import re
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from processes import SCRIPT_DIRECTORY, measure_command
from scoring import Check, create_argument_parser, print_checks, print_table

from mobilefit.data.datasets import open_dataset
from mobilefit.data.sample_stores import ImageStore
from mobilefit.export.lowering import Lowering, lower_graph
from mobilefit.export.model_writer import write_model
from mobilefit.export.runtimes import run_model
from mobilefit.importers.loading import load_network
from mobilefit.importers.model_import import import_file
from mobilefit.networks.graph import Array
from mobilefit.networks.model import Model
from mobilefit.networks.network import Network
from mobilefit.quantization.imported_scales import convert_with_scales
from mobilefit.quantization.nncf import quantize_with_nncf
from mobilefit.tasks.splits import DatasetSplits

CALIBRATION_IMAGE_COUNT = 64
BUILT_IN_NNCF = "--quantizer nncf"


def write_quantized_onnx(
    route: str, network: Network, image_store: ImageStore, peer_python: Path, work_directory: Path
) -> Path:
    file = work_directory / f"{route.strip('-').replace(' ', '-')}.onnx"
    if not file.exists() and route == BUILT_IN_NNCF:
        file.write_bytes(quantize_with_nncf(network, image_store, "tflite", fast=True))
    elif not file.exists():
        float_path, inputs_path = work_directory / "float.onnx", work_directory / "inputs.npy"
        lowering = Lowering("onnx", "float32")
        model = onnx.load_model_from_string(write_model(lower_graph(network.graph, lowering), lowering))
        onnx.save(onnx.version_converter.convert_version(model, 17), float_path)
        pixels = image_store.load(range(CALIBRATION_IMAGE_COUNT))
        np.save(inputs_path, np.ascontiguousarray(network.preprocess.normalize(pixels)))
        measure_command([peer_python, SCRIPT_DIRECTORY / "peer_qdq.py", route, float_path, inputs_path, file])
    return file


def predict_with_onnxruntime(file: Path, image_store: ImageStore, fused: bool) -> Array:
    """Return the top class of each image in `image_store`: with int8 kernels if `fused`, else with unfused QDQ ops."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.disable_quant_qdq", "0" if fused else "1")
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(file, options)
    name = session.get_inputs()[0].name
    images = (np.ascontiguousarray(image_store.preprocess.normalize(pixels)) for pixels in image_store.get_batches(1))
    return np.array([session.run(None, {name: image})[0].argmax() for image in images])


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="the interpreter with requirements-peers.txt")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True, help="where quantized files are cached")
    parser.add_argument("--routes", nargs="+", default=["onnxruntime", "nncf", BUILT_IN_NNCF])
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    original = load_network(Model("mobilenet_v2"))
    splits = DatasetSplits.from_dataset(open_dataset(options.data, 0), original, 0)
    checks, rows = [], []
    for route in options.routes:
        file = write_quantized_onnx(route, original, splits.train, options.peers, options.work)
        expected = predict_with_onnxruntime(file, splits.val, fused=True)
        fused_agreement = 100 * np.mean(expected == predict_with_onnxruntime(file, splits.val, fused=False))
        network = replace(import_file(file), image_preprocess=original.preprocess)
        assert network.scales
        for data_label, image_store in (("without --data", None), ("with --data", splits.train)):
            converted, changes = convert_with_scales(
                network, network.scales, Lowering("tflite", "int8"), image_store, True
            )
            actual = run_model(converted.content, splits.val.get_batches(32), original.preprocess).argmax(1)
            note = f"{len(actual)} images; ONNX Runtime fused and unfused agree on {fused_agreement:.1f}"
            checks.append(
                Check(route, f"agreement {data_label}, %", 100 * np.mean(actual == expected), "at least", 98, note)
            )
            change_counts = Counter(
                re.sub(r"\d+ (?=[a-z])", "", part) for change in changes for part in change.change.split("; ")
            )
            summary = "; ".join(f"{count} layers: {kind}" for kind, count in change_counts.items()) or "none"
            rows.append([route, data_label, sum(not node.is_quantized for node in converted.lowered.nodes), summary])
    print_table(["Scales from", "Export", "Layers in float", "Changes"], rows)
    sys.exit(not print_checks(checks))


if __name__ == "__main__":
    main()
