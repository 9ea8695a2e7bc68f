import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors import safe_open

from mobilefit import api
from mobilefit.deploy.conversion import convert_float
from mobilefit.execution.step_cache import StepCache
from mobilefit.export.lowering import Lowering
from mobilefit.importers.loading import load_network
from mobilefit.networks.checkpoint import load_checkpoint, serialize_checkpoint
from mobilefit.networks.detector import AnchorLevel, DetectionSpec
from mobilefit.networks.model import Model
from mobilefit.networks.zoo import DETECTORS
from mobilefit.tasks import get_task
from mobilefit.tasks.detection.boxes import PADDING_CLASS, decode_detections
from tests import scenes


# Table 6 of the MobileNetV3 paper, whose first two rows are the MobileNetV2 paper's.
@pytest.mark.parametrize(
    ("backbone", "macs", "params"), [("v1", 1.3e9, 5.1e6), ("v2", 0.8e9, 4.3e6), ("v3_large", 0.62e9, 4.97e6)]
)
def test_sizes_match_the_papers(backbone, macs, params):
    result = api.inspect(f"ssdlite_mobilenet_{backbone}", target="pixel1")
    assert (result.macs, result.params) == (pytest.approx(macs, rel=0.02), pytest.approx(params, rel=0.05))
    assert (result.resolution, result.classes, result.latency_source) == (320, 91, "simulated")


@pytest.mark.parametrize("name", DETECTORS)
def test_detector_output_shapes_follow_resolution(name):
    network = load_network(Model(name, width=0.25, resolution=300, weights="none"))
    assert len(network.task_spec.anchors) == 1917  # As in TensorFlow's SSD at 300 pixels.
    smaller = network.set_resolution(70)
    outputs = convert_float(smaller, Lowering("tflite", "float32")).interface["outputs"]
    assert [spec["shape"] for spec in outputs] == [[1, len(smaller.task_spec.anchors), values] for values in (4, 91)]


def test_task_section_requires_checkpoint_version_2(tiny_checkpoint, tmp_path):
    untrained = scenes.build_untrained_detector()
    network = replace(untrained, graph=get_task(untrained).reset_head(untrained.graph, 2), labels=scenes.SHAPES)
    (path := tmp_path / "ssd.safetensors").write_bytes(serialize_checkpoint(network))
    assert load_checkpoint(path).fingerprint == network.fingerprint
    headers = (json.loads(safe_open(file, "numpy").metadata()["mobilefit"]) for file in (tiny_checkpoint, path))
    assert [header["format_version"] for header in headers] == [1, 2]


def test_detector_round_trips_through_step_cache(tmp_path):
    StepCache(tmp_path).write_step("head", untrained := scenes.build_untrained_detector())
    assert StepCache(tmp_path).read_step("head").fingerprint == untrained.fingerprint


def test_decoding_applies_offsets_and_per_class_nms():
    detector = DetectionSpec((AnchorLevel(1, ((0.4, 0.2), (0.4, 0.2), (0.1, 0.1))),), max_detections=4)
    raw = np.array([[5, -5, 0, 5 * np.log(2), 2, -9], [5, -5, 0, 5 * np.log(1.9), 1, 0], [0, 0, 0, 0, -9, -9]])
    best, other_class, *padding = decode_detections(detector, raw)
    assert best == pytest.approx([0.5, 0.2, 0.9, 0.6, 0, 0.8808], abs=1e-4)
    assert other_class[4:] == pytest.approx([1, 0.5]) and [row[4] for row in padding] == [PADDING_CLASS] * 2
