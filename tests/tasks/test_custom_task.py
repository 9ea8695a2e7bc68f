"""A task that mobilefit does not know, defined in this directory and used through public functions."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from mobilefit import api
from mobilefit.encoding import stored_as
from mobilefit.networks.checkpoint import load_checkpoint, serialize_checkpoint
from mobilefit.networks.task_spec import TaskSpec
from mobilefit.tasks import get_task, register_task
from mobilefit.tasks.classification.metrics import compute_top1
from mobilefit.tasks.classification.task import ClassificationTask
from mobilefit.tasks.inference import run_image_files
from mobilefit.tasks.metrics import Metric, MetricComparison


@stored_as("RankingSpec", "k")
@dataclass(frozen=True)
class RankingSpec(TaskSpec):
    section_key = "ranking"

    k: int

    def validate(self):
        if self.k < 1:
            raise ValueError("k is not positive")


@dataclass(frozen=True)
class RankingEvaluation:
    metrics: tuple[Metric, ...]
    failure: str | None = None

    def format_lines(self):
        return [f"{metric.name} {metric.value:.1f}%" for metric in self.metrics]


class RankingTask(ClassificationTask):
    """Predicts the indices of the k best classes."""

    spec_type = RankingSpec
    name = "ranking"
    metric_key = "recall"

    def get_output_decoder(self):
        return lambda outputs: np.argsort(-outputs[0].ravel())[: self.spec.k]

    def compute_recall(self, predictions, ground_truth):
        return Metric(f"Recall@{self.spec.k}", *compute_top1((predictions == ground_truth[:, None]).any(1)))

    def compare_predictions(self, reference, candidate, ground_truth):
        baseline, recall = (self.compute_recall(predictions, ground_truth) for predictions in (reference, candidate))
        agreement = self.compute_recall(candidate, reference[:, 0]).value
        return MetricComparison((recall,), (baseline,), agreement, baseline.value - recall.value, 0.0)

    def evaluate_model(self, model, dataset):
        predictions = run_image_files(model, [sample.path for sample in dataset.val], "Ranking")
        return RankingEvaluation((self.compute_recall(predictions, self.encode_labels(dataset.val, model.labels)),))

    def get_snippet_variables(self, network):
        return {"k": self.spec.k}


register_task(RankingTask)


def write_checkpoint(network, k):
    path = Path("ranking.safetensors")
    path.write_bytes(serialize_checkpoint(replace(network, task_spec=RankingSpec(k))))
    return path


def test_checkpoint_stores_the_task_section(tiny_network):
    network = load_checkpoint(write_checkpoint(tiny_network, k=2))
    assert get_task(network) == RankingTask(RankingSpec(2))
    assert network.fingerprint != tiny_network.fingerprint


def test_checkpoint_validates_the_task_section(tiny_network):
    with pytest.raises(api.MobilefitError, match="k is not positive"):
        load_checkpoint(write_checkpoint(tiny_network, k=0))


@pytest.mark.parametrize("file_format", ["tflite", "onnx"])
def test_export_eval_and_report_use_the_task(tiny_network, image_directory, file_format):
    checkpoint = write_checkpoint(tiny_network, k=2)
    result = api.export(checkpoint, target="pixel1", format=file_format, precision="float32", data=image_directory)
    assert (result.accuracy.metric, result.accuracy.verdict) == ("Recall@2", "pass")
    assert json.loads(result.file.with_name("model.json").read_text())["ranking"] == {"k": 2}
    assert "np.argsort(-values)[:2]" in result.file.with_name(f"run_{file_format}.py").read_text()

    (row,) = api.report([result.file.parent], out="report.html").rows
    assert (row.score.primary_metric.name, row.score.value) == ("Recall@2", result.accuracy.score)
    assert "Recall@2" in Path("report.html").read_text()

    # Without the manifest, the task comes from the metadata inside the file.
    (metric,) = api.eval(result.file.copy(Path(result.file.name)), data=image_directory).metrics
    assert metric.name == "Recall@2" and metric.value > 90
