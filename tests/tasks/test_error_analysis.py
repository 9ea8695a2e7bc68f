import base64
import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from mobilefit.data.datasets import Sample
from mobilefit.export.accuracy import Accuracy
from mobilefit.export.lowering import Lowering, lower_graph
from mobilefit.networks.zoo import ZOO
from mobilefit.profilers.costs import load_cost_model
from mobilefit.profilers.latency import Latency
from mobilefit.profilers.targets import find_target
from mobilefit.reports.block_costs import compute_peak_activation_bytes
from mobilefit.reports.model_metrics import compute_model_metrics
from mobilefit.tasks import DEFAULT_TASK
from mobilefit.tasks.classification.metrics import compute_wilson_interval

LABELS = ("cat", "dog", "fox")


@pytest.fixture
def sample(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Artist] = "secret"
    (tmp_path / "cat").mkdir()
    Image.new("RGB", (300, 200), (200, 30, 30)).save(tmp_path / "cat/1.jpg", exif=exif, comment="secret", xmp=b"secret")
    return Sample(tmp_path / "cat/1.jpg", "cat")


def create_logits(*class_indices):
    return np.log(8) * np.eye(3)[list(class_indices)]


def test_classes_and_disagreements_are_counted(sample):
    ground_truth = np.array([0, 0, 1, 1, 1, 1])
    analysis = DEFAULT_TASK.analyze_errors(
        [sample] * 6, LABELS, ground_truth, create_logits(0, 2, 1, 1, 1, 0), create_logits(0, 0, 0, 0, 1, 2)
    )
    assert [(row.label, row.count, row.original_top1, row.top1) for row in analysis.classes] == [
        ("dog", 4, 75, 25),
        ("cat", 2, 50, 100),
    ]
    assert (analysis.disagreements, analysis.lost, analysis.gained, len(analysis.examples)) == (4, 2, 1, 4)
    first = analysis.examples[0]
    assert (first.image, first.truth, first.original_label, first.label) == ("cat/1.jpg", "cat", "fox", "cat")
    assert first.probability == pytest.approx(0.8)


def test_thumbnails_are_limited_and_have_no_metadata(sample):
    assert sample.path.read_bytes().count(b"secret") == 3
    analysis = DEFAULT_TASK.analyze_errors(
        [sample] * 30, LABELS, None, create_logits(*[0] * 30), create_logits(*[1] * 30)
    )
    assert (analysis.classes, analysis.disagreements, analysis.lost, len(analysis.examples)) == ((), 30, None, 12)
    jpeg = base64.b64decode(analysis.examples[0].thumbnail)
    assert b"secret" not in jpeg
    assert Image.open(io.BytesIO(jpeg)).getpixel((64, 64)) == pytest.approx((200, 30, 30), abs=4)


def test_full_agreement_has_no_examples(sample):
    assert (
        DEFAULT_TASK.analyze_errors([sample], LABELS, np.array([0]), create_logits(0), create_logits(0)).examples == ()
    )


@pytest.mark.parametrize(("precision", "element_bytes"), [("int8", 1), ("float16", 4), ("float32", 4)])
def test_mobilenet_v2_peaks_at_its_first_strided_depthwise(precision, element_bytes):
    lowered = lower_graph(ZOO["mobilenet_v2"].architecture.build(), Lowering("tflite", precision))
    assert compute_peak_activation_bytes(lowered, precision) == 96 * (112 * 112 + 56 * 56) * element_bytes


def test_model_metrics_keep_predicted_and_measured_latency(tiny_network):
    lowered = lower_graph(tiny_network.graph, Lowering("tflite", "int8"))
    costs, measured = load_cost_model(find_target("pixel1"), "tflite", "int8"), Latency(1.0, "measured", (1.0, 1.1))
    arguments = "fitted", tiny_network, lowered, "int8"
    accuracy = Accuracy(50, 90.0, compute_wilson_interval(45, 50), 90.0, 100, 0, 0, 1, "pass", "")
    timed = compute_model_metrics(*arguments, size_bytes=9, costs=costs, measured=measured, accuracy=accuracy)
    assert (timed.latency, timed.predicted, timed.resolution) == (measured, costs.estimate_latency(lowered), 32)
    assert timed.top1_interval == compute_wilson_interval(45, 50)
    assert sum(block.latency_ms for block in timed.blocks) == pytest.approx(timed.predicted.ms)
    assert compute_model_metrics(*arguments, size_bytes=9, costs=costs, measured=None).latency == timed.predicted
