"""The stages of `fit`: search, fine-tuning, resuming and the time limit."""

import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from mobilefit import api
from mobilefit.data.datasets import open_dataset
from mobilefit.deploy import search_context, selection
from mobilefit.deploy.artifacts import RunConfig
from mobilefit.deploy.compression import CompressedNetwork, CompressionResult, TargetCompressor
from mobilefit.deploy.fit import write_target_checkpoints
from mobilefit.deploy.fit_config import CompressionConfig, FitConfig, SelectionConfig
from mobilefit.deploy.fit_request import FitRequest
from mobilefit.execution.deadline import Deadline
from mobilefit.networks.checkpoint import load_checkpoint, serialize_checkpoint
from mobilefit.profilers.targets import find_target
from mobilefit.pruning.training_split import TrainingSplit
from mobilefit.search.architecture.context import ScoredParent, SearchContext, score_parent
from mobilefit.search.architecture.search import ArchitectureSearch
from mobilefit.search.options import Constraints, SearchOptions
from mobilefit.tasks.metrics import SelectionMetrics
from mobilefit.training import resumable
from tests import samples


@pytest.fixture
def options(small_dataset):
    return {"targets": ["pixel1"], "data": small_dataset, "fast": True, "max_drop": 100}


def write_checkpoint(network, file_name):
    Path(file_name).write_bytes(serialize_checkpoint(network))
    return file_name


def create_metrics(loss):
    return SelectionMetrics(0, (0, 0), loss, 0, 0, 0)


def create_context(evaluator, loss_by_resolution):
    metrics = {resolution: create_metrics(loss) for resolution, loss in loss_by_resolution.items()}
    return SearchContext(
        evaluator, (ScoredParent(evaluator.original, None, metrics, True),), evaluator.original, None, None
    )


def test_search_lowers_resolution_unless_specified(small_network, options):
    large_checkpoint = write_checkpoint(small_network.set_resolution(48), "large.safetensors")
    (unconstrained,) = api.search(large_checkpoint, speedup=2, **options).targets
    assert load_checkpoint(unconstrained.checkpoint).preprocess.size == unconstrained.resolution < 48
    assert ("resolution", "48", str(unconstrained.resolution)) in [
        (change.kind, change.before, change.after) for change in unconstrained.search.changes
    ]
    (fixed,) = api.search(api.Model(large_checkpoint, resolution=48), speedup=2, out="fixed", **options).targets
    assert fixed.resolution == 48
    assert min(unconstrained.speedup, fixed.speedup) >= 2
    assert not unconstrained.steps


def test_search_selects_better_parent_and_scores_it_once(small_network, options, monkeypatch):
    scored_names = []

    def record_scoring(evaluator, parent, resolutions):
        scored_names.append(parent.name)
        return score_parent(evaluator, parent, resolutions)

    monkeypatch.setattr(search_context, "score_parent", record_scoring)
    untrained = replace(small_network, name="untrained", graph=samples.randomize_all_weights(small_network.graph))
    parents = [write_checkpoint(small_network, "trained.safetensors")]
    two_targets = options | {"targets": ["pixel1", "pixel3"]}
    for target in api.search(
        write_checkpoint(untrained, "untrained.safetensors"), parents=parents, speedup=1.2, **two_targets
    ).targets:
        assert (target.search.changes[0].kind, target.search.changes[0].after) == ("parent", "tiny")
        assert target.accuracy.top1 > 80 > target.accuracy.float_top1
    assert scored_names == ["untrained", "tiny"]


def test_fine_tuning_recovers_accuracy_after_heavy_pruning(tiny_checkpoint, image_directory, options):
    (target,) = api.fit(tiny_checkpoint, speedup=3, epochs=10, **options | {"data": image_directory}).targets
    history = [record for record in target.search.tried if record.chosen]
    assert [record.stage for record in history] == ["search", "netadapt", "fine-tuning"]
    assert history[0].predicted_ms > history[1].predicted_ms == history[2].predicted_ms == target.models[-1].latency.ms
    assert target.search.epochs == 10
    assert target.accuracy.top1 > 90


def test_parent_with_new_head_trains_at_search_resolutions(small_network, options, monkeypatch):
    configs, train = [], resumable.train_resumably
    monkeypatch.setattr(
        resumable, "train_resumably", lambda *args, **kwargs: configs.append(args[4]) or train(*args, **kwargs)
    )
    large_checkpoint = write_checkpoint(
        replace(small_network.set_resolution(64), labels=tuple("abcd")), "large.safetensors"
    )
    (target,) = api.search(large_checkpoint, speedup=3, epochs=1, **options).targets
    parent, student = configs
    assert (max(parent.resolutions), min(parent.resolutions), student.resolutions) == (64, 32, ())
    assert target.resolution < student.teacher_resolution <= 64


@pytest.mark.parametrize(
    ("resolution", "loss", "expected"), [(96, 1.2, 160), (96, 9, 128), (96, 0.1, 224), (224, 9, 224)]
)
def test_teacher_uses_lowest_resolution_that_keeps_its_advantage(evaluator, resolution, loss, expected):
    context = create_context(evaluator, {224: 0.2, 160: 0.3, 128: 0.5, 96: 0.6})
    student = evaluator.original.set_resolution(resolution)
    assert context.select_teacher_resolution(student, create_metrics(loss)) == expected


@pytest.mark.parametrize(("max_loss_ratio", "epochs"), [(10, 8), (0, 2)])
def test_final_fine_tuning_is_kept_unless_loss_increases(
    tiny_network, image_directory, monkeypatch, max_loss_ratio, epochs
):
    monkeypatch.setattr(selection, "propose_speedup", lambda *_: (1, 2.7))
    config = FitConfig(
        CompressionConfig(max_loss_ratio=max_loss_ratio), SelectionConfig(max_speedup_levels=0, max_trials=1)
    )
    options = SearchOptions("search", fast=True, epochs=6)
    request = FitRequest.from_options([tiny_network], image_directory, Constraints(max_drop=20), options, config)
    run_config = RunConfig({find_target("pixel1"): ("tflite", "int8")}, Path("out"), False, None, time.monotonic())
    (target,) = write_target_checkpoints(request, run_config).targets
    assert target.search.epochs == pytest.approx(epochs, abs=0.3)
    assert target.speedup >= 2.7
    assert target.accuracy.drop < 20


def test_short_fine_tuning_evaluates_every_proposal(small_checkpoint, options):
    (target,) = api.prune(small_checkpoint, speedup=1.0001, short_finetune=1, **options).targets
    assert target.speedup > 1.02
    assert all(step.divergence is not None for step in target.steps)
    latencies_ms = [step.predicted_ms for step in target.steps]
    assert latencies_ms == sorted(latencies_ms, reverse=True)


def test_validation_images_affect_only_reported_accuracy(small_checkpoint, options, small_dataset):
    shutil.copytree(small_dataset / "train", "other/train")
    samples.write_images(Path("other/val"), 10, seed=9)
    for name, other_name in zip(samples.CLASSES, samples.CLASSES[::-1], strict=True):
        for path in sorted(Path("other/val", name).glob("0*.png"))[:3]:
            path.rename(Path("other/val", other_name, f"mislabelled-{path.name}"))
    first, second = (
        api.prune(small_checkpoint, **options | {"data": data, "out": Path(data).name + "-out"}, speedup=1.3).targets[0]
        for data in (small_dataset, "other")
    )
    assert load_checkpoint(first.checkpoint).fingerprint == load_checkpoint(second.checkpoint).fingerprint
    assert first.accuracy.top1 > 80 > second.accuracy.top1


def test_expired_time_limit_still_meets_budget(small_checkpoint, options):
    (target,) = api.fit(small_checkpoint, speedup=1.5, epochs=1e6, time_limit=1e-6, **options).targets
    assert (target.search.cut_short, target.search.epochs, target.file) == (True, 0, "pixel1/model.tflite")
    assert target.speedup >= 1.5


def test_killed_run_resumes_to_same_file_and_rejects_other_inputs(small_checkpoint, options, small_dataset, capsys):
    command = ["fit", small_checkpoint, "--target=pixel1", "--data", small_dataset]
    command += ["--fast", "--max-drop=100", "--speedup=1.5"]
    with subprocess.Popen([sys.executable, "-m", "mobilefit", *command]) as process:
        while len(list(Path("out/.unfinished").glob("*.safetensors"))) < 4:
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    with pytest.raises(api.MobilefitError, match="unfinished run with other options"):
        api.fit(small_checkpoint, speedup=1.4, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search_context, "score_parent", pytest.fail)
        api.fit(small_checkpoint, speedup=1.5, **options)
    assert "Resuming" in capsys.readouterr().err
    assert not Path("out/.unfinished").exists()
    api.fit(small_checkpoint, speedup=1.5, out="uninterrupted", **options)
    assert Path("out/pixel1/model.tflite").read_bytes() == Path("uninterrupted/pixel1/model.tflite").read_bytes()


def test_selection_split_excludes_only_image_of_class(small_network, small_dataset):
    dataset = open_dataset(small_dataset)
    by_class = [[sample for sample in dataset.train if sample.label == label] for label in samples.CLASSES]
    dataset = replace(dataset, train=(*by_class[0], *(members[0] for members in by_class[1:])))
    for seed in range(10):
        split = TrainingSplit.from_dataset(dataset, small_network, 10, fast=True, seed=seed)
        assert np.bincount(split.ground_truth).tolist() == [len(by_class[0]), 1, 1, 1]
        assert set(split.ground_truth[split.selection_indices]) == {0}


class ScriptedCompressor(TargetCompressor):
    """Search and pruning return fixed results, whose `network` is its latency in milliseconds."""

    def __init__(self, finalists, pruned):
        self.request = SimpleNamespace(constraints=Constraints(), options=SearchOptions())
        self.config, self.estimators, self.baseline, self.original_ms = CompressionConfig(), [None], None, 10
        self.name, self.finalists, self.pruned = "target", finalists, pruned

    def search_finalists(self, *_):
        return list(map(CompressionResult, self.finalists))

    def prune_channels(self, *_):
        return CompressionResult(self.pruned)

    def predict_ms(self, compressed):
        return compressed.network

    def estimate_trained_loss(self, compressed):
        return compressed.metrics.loss


@pytest.mark.parametrize(("ms", "loss", "is_selected"), [(7, 1.2, True), (7, 2, False), (7.6, 1.2, False)])
def test_runner_up_within_budget_replaces_worse_pruned_winner(ms, loss, is_selected):
    winner, pruned = CompressedNetwork(7.8, 0, create_metrics(1)), CompressedNetwork(7.3, 0, create_metrics(1.5))
    runner_up = CompressedNetwork(ms, 0, create_metrics(loss))
    result = ScriptedCompressor([winner, runner_up], pruned).compress_to_latency("", 7.5, Deadline())
    assert result.compressed is (runner_up if is_selected else pruned)


@pytest.mark.parametrize(
    ("should_train", "has_labels", "expected"), [(True, True, 2), (True, False, 3), (False, True, 3)]
)
def test_pruning_loss_is_discounted_only_with_labelled_training(evaluator, should_train, has_labels, expected):
    if not has_labels:
        evaluator = replace(evaluator, training_split=replace(evaluator.training_split, ground_truth=None))
    search = ArchitectureSearch("", create_context(evaluator, {32: 1}), [], None, should_train)
    assert search.estimate_loss(0, 32, create_metrics(3)) == expected
