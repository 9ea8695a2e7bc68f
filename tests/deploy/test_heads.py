"""When a head is kept or replaced, and what it is fitted on."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from mobilefit import api
from mobilefit.data.datasets import open_dataset
from mobilefit.deploy.fit_request import FitRequest
from mobilefit.deploy.heads import choose_new_head
from mobilefit.deploy.search_context import build_search_context, fit_split_head
from mobilefit.execution.deadline import Deadline
from mobilefit.execution.step_cache import StepCache
from mobilefit.execution.step_runner import StepRunner
from mobilefit.execution.workers import Workers
from mobilefit.networks.checkpoint import load_checkpoint, serialize_checkpoint
from mobilefit.networks.graph import replace_weights
from mobilefit.search.options import Constraints, SearchOptions
from mobilefit.tasks import DEFAULT_TASK
from mobilefit.training.linear_head import get_classifier_node
from tests.samples import CLASSES

FLOAT = {"target": "pixel1", "precision": "float32"}


def write_checkpoint(network):
    Path("model.safetensors").write_bytes(serialize_checkpoint(network))
    return "model.safetensors"


def add_classes(network, labels, extra_logit):
    """`network` with the `labels`, and then 96 more outputs that have the constant `extra_logit`."""
    weights, graph = get_classifier_node(network.graph).weights, DEFAULT_TASK.reset_head(network.graph, 100)
    weight = np.pad(weights["weight"], ((0, 96), (0, 0), (0, 0), (0, 0)))
    bias = np.pad(weights["bias"], (0, 96), constant_values=extra_logit)
    graph = graph.replace_nodes([replace_weights(get_classifier_node(graph), weight=weight, bias=bias)])
    return replace(network, graph=graph, labels=(*labels, *(f"other {index}" for index in range(96))))


@pytest.mark.parametrize(
    ("labels", "extra_logit", "action"),
    [(CLASSES, -50, "Keeping"), (CLASSES[::-1], -50, "Replacing"), (CLASSES, 50, "Replacing")],
)
def test_general_purpose_head_is_kept_only_if_accurate(
    small_network, small_dataset, capsys, labels, extra_logit, action
):
    checkpoint = write_checkpoint(add_classes(small_network, labels, extra_logit))
    assert api.export(checkpoint, data=small_dataset, **FLOAT).accuracy.top1 > 85
    assert len(Path("out/pixel1/labels.txt").read_text().splitlines()) == (100 if action == "Keeping" else 4)
    log = capsys.readouterr().err
    assert f"{action} the head of tiny" in log and "on 100 training images its balanced accuracy is" in log


def test_own_head_is_kept_even_if_inaccurate(small_network, small_dataset, capsys):
    assert choose_new_head(replace(small_network, labels=CLASSES[::-1]), open_dataset(small_dataset)) is None
    assert "Keeping the head of tiny: its labels include all 4 classes" in capsys.readouterr().err


def test_replacement_names_unmatched_classes_and_labels(small_network, small_dataset, capsys):
    network = replace(small_network, labels=("berries", *CLASSES[1:]))
    assert choose_new_head(network, open_dataset(small_dataset)).labels == CLASSES
    expected = "no output matches the class 'berry', and no class matches its label 'berries'"
    assert expected in capsys.readouterr().err


def test_indexed_labels_keep_head_and_output_order(small_network, small_dataset):
    names = ("d", "c", "b", "a")
    for old, new in zip(CLASSES, names, strict=True):
        shutil.copytree(small_dataset / "train" / old, Path("renamed", new))
    Path("labels.txt").write_text("".join(f"{index} {name}\n" for index, name in enumerate(names)))
    model = api.Model(write_checkpoint(small_network), labels="labels.txt")
    assert api.export(model, data="renamed", **FLOAT).accuracy.top1 > 80
    assert tuple(Path("out/pixel1/labels.txt").read_text().split()) == names


def test_unpruned_result_has_same_head_as_export(small_network, small_dataset):
    checkpoint = write_checkpoint(replace(small_network, labels=tuple("abcd")))
    (target,) = api.prune(checkpoint, targets=["pixel1"], data=small_dataset, budget=1e3, fast=True).targets
    expected = api.export(checkpoint, data=small_dataset, out="expected", **FLOAT)
    assert load_checkpoint(target.checkpoint).labels == CLASSES
    assert api.export(target.checkpoint, out="actual", **FLOAT).file.read_bytes() == expected.file.read_bytes()
    assert target.accuracy.float_top1 == expected.accuracy.top1


def test_selection_split_is_scored_with_head_that_excludes_it(small_network, small_dataset):
    network, options = replace(small_network, labels=tuple("abcd")), SearchOptions("prune", fast=True)
    request = FitRequest.from_options([network], small_dataset, Constraints(speedup=2), options)
    context = build_search_context(request, StepRunner(StepCache(Path("steps")), Workers()), Deadline())
    split = request.training_split
    ground_truth = split.ground_truth.copy()
    ground_truth[split.selection_indices] = 0
    expected = fit_split_head(replace(split, ground_truth=ground_truth), request.networks[0])
    assert context.evaluator.original.fingerprint == expected.fingerprint != context.reference.fingerprint
