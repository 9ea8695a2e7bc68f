"""Models whose outputs are not class scores: how their kind is found, and which metric checks them."""

import json
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from mobilefit import api
from mobilefit.data.images import load_batch
from mobilefit.export.accuracy import compare_accuracy
from mobilefit.export.predictions import predict_in_float
from mobilefit.export.runtimes import run_model
from mobilefit.importers.loading import load_network
from mobilefit.networks.checkpoint import load_checkpoint, serialize_checkpoint
from mobilefit.networks.graph import replace_weights
from mobilefit.networks.ops import Conv
from mobilefit.networks.output_spec import BinarySpec, EmbeddingSpec, MultiLabelSpec, RegressionSpec, UnknownSpec
from mobilefit.networks.task_spec import ClassificationSpec
from mobilefit.tasks import get_task
from tests import samples
from tests.importers.onnx_models import OnnxBuilder

FLOAT = {"target": "pixel1", "precision": "float32"}
INT8 = {"target": "pixel1", "fast": True}
# Heads on the mean color. The first is positive for `leaf` and negative for `berry`.
GREEN_OVER_RED = [[-20.0, 20, 0]]
THREE_COLORS = [[-20.0, 20, 0], [20, 0, -20], [0, -20, 20]]
OFFSETS = [-700.0, 3, 250]


def write_model(weight, bias=None, activation=None, labels=(), **options):
    """A dense layer with `weight` and `bias` on each channel's mean, and then the ONNX op `activation`."""
    builder = OnnxBuilder((1, 3, 32, 32))
    colors = builder.Flatten(builder.GlobalAveragePool(builder.Relu(builder.Conv("x", np.eye(3)[..., None, None]))))
    output = builder.Gemm(colors, weight, np.zeros(len(weight)) if bias is None else bias, transB=1)
    path = builder.save(getattr(builder, activation)(output) if activation else output, Path("source.onnx"))
    Path("names.txt").write_text("\n".join(labels))
    return api.Model(path, mean=(0, 0, 0), std=(1, 1, 1), labels=Path("names.txt") if labels else None, **options)


def run_files(model, file, directory):
    """The outputs of the source `model` and of the exported `file` on the validation images in `directory`."""
    preprocess = load_network(model).preprocess
    pixels = load_batch(sorted((directory / "val").rglob("*.png")), preprocess)
    return [run_model(path.read_bytes(), [pixels], preprocess) for path in (model.path, file)]


def read_manifest(file):
    manifest = json.loads(file.with_name("model.json").read_text())
    return manifest, manifest["files"][file.name]


def run_snippet(file, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["snippet"])
    capsys.readouterr()
    runpy.run_path(str(file.with_name(f"run_{file.suffix[1:]}.py")), run_name="__main__")
    return capsys.readouterr().out.splitlines()[:-1]


@pytest.fixture(scope="module")
def unlabelled_images(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("unlabelled"), np.random.default_rng(0)
    for split, count in ("train", 64), ("val", 120):
        (root / split).mkdir()
        for index in range(count):
            samples.generate_image(index % 4, rng).save(root / split / f"{index}.png", compress_level=1)
    return root


@pytest.fixture(scope="module")
def two_classes(tmp_path_factory):
    root = tmp_path_factory.mktemp("two_classes")
    for seed, split in enumerate(("train", "val")):
        samples.write_images(root / split, 20, seed, classes=("berry", "leaf"))
    return root


@pytest.mark.parametrize(
    ("output_count", "activation", "labels", "output_kind", "expected"),
    [
        (3, "Softmax", "", None, ClassificationSpec()),
        (3, None, "abc", None, ClassificationSpec()),
        (1000, None, "", None, ClassificationSpec()),
        (3, None, "", "classes", ClassificationSpec()),
        (1, "Sigmoid", "", None, BinarySpec("probabilities")),
        (1, None, "ab", None, BinarySpec("logits")),
        (3, "Sigmoid", "abc", None, MultiLabelSpec("probabilities")),
        (3, None, "abc", "multi-label", MultiLabelSpec("logits")),
        (1, "Sigmoid", "", "regression", RegressionSpec()),
        (3, None, "", "embedding", EmbeddingSpec()),
        (3, None, "", None, UnknownSpec()),
        (1, None, "a", None, UnknownSpec()),
        (4, "Sigmoid", "", None, UnknownSpec()),
    ],
)
def test_kind_is_inferred_and_survives_checkpoints_and_files(output_count, activation, labels, output_kind, expected):
    model = write_model(np.arange(3.0 * output_count).reshape(-1, 3) / 9, None, activation, labels)
    network = load_network(model := replace(model, output_kind=output_kind))
    assert network.task_spec == expected
    Path("saved.safetensors").write_bytes(serialize_checkpoint(network))
    assert load_checkpoint(Path("saved.safetensors")).task_spec == expected
    file = api.export(model, format="onnx" if output_count % 2 else "tflite", **FLOAT).file
    assert load_network(api.Model(file.copy(Path(file.name)))).task_spec == expected
    # Released versions would take any other kind for class scores.
    assert read_manifest(file)[0]["format_version"] == (1 if expected == ClassificationSpec() else 2)


@pytest.mark.parametrize(
    ("activation", "options", "message"),
    [
        ("Softmax", {"output_kind": "regression"}, "ends in a softmax"),
        (None, {"output_kind": "binary"}, "needs one output"),
        (None, {"output_kind": "landmarks"}, "landmarks"),
        (None, {"output_kind": "regression", "threshold": 0.3}, "applies to binary and multi-label"),
        (None, {"output_kind": "multi-label", "threshold": 30}, "between 0 and 1"),
    ],
)
def test_contradictory_options_are_rejected(activation, options, message):
    with pytest.raises(api.MobilefitError, match=message):
        api.export(write_model(THREE_COLORS, activation=activation, **options), **FLOAT)


def test_unknown_kind_is_asked_for_where_it_matters(unlabelled_images):
    model = write_model(THREE_COLORS)
    for run_command in (
        lambda: api.export(model, **INT8),
        lambda: api.export(model, data=unlabelled_images, **INT8),
        lambda: api.prune(model, targets=["pixel1"], data=unlabelled_images, speedup=1.2),
        lambda: api.predict(model, [unlabelled_images / "val/0.png"]),
        lambda: api.eval(model, data=unlabelled_images),
    ):
        with pytest.raises(api.MobilefitError, match="output_kind"):
            run_command()


def test_float_export_of_unknown_kind_claims_no_classes(monkeypatch, capsys):
    file = api.export(write_model(THREE_COLORS, OFFSETS), **FLOAT).file
    manifest, entry = read_manifest(file)
    assert manifest["output"] == {"kind": "unknown"}
    assert (entry["scores"], entry["sample"]["top"], entry["mediapipe"]) == (None, None, None)
    assert b"TFLITE_METADATA" not in file.read_bytes()
    assert "exp(" not in file.with_name("TfliteModel.kt").read_text()
    (line,) = run_snippet(file, monkeypatch, capsys)
    expected = np.fromfile(file.with_name(entry["sample"]["output"]), np.float32)
    assert np.float32(line.strip("[]").split()) == pytest.approx(expected)


def test_class_directories_identify_an_unlabelled_classifier(two_classes):
    result = api.export(write_model([[20.0, 0, 0], [0, 20, 0]]), data=two_classes, **FLOAT)
    assert read_manifest(result.file)[0]["output"] == {"kind": "classes"}


def test_one_output_sigmoid_is_compared_at_its_threshold(unlabelled_images):
    # Many probabilities are within one int8 step of the threshold.
    model = write_model([[-0.1, 0.1, 0]], [-0.402], "Sigmoid", threshold=0.4)
    result = api.export(model, data=unlabelled_images, max_drop=10, **INT8)
    reference, actual = run_files(model, result.file, unlabelled_images)
    is_changed = (reference > 0.4) != (actual > 0.4)
    assert is_changed.any()
    assert result.accuracy.agreement == pytest.approx(100 - 100 * is_changed.mean())
    assert 0 < result.accuracy.drop < 100 * is_changed.mean()


@pytest.mark.parametrize(("labels", "activation"), [(("berry", "leaf"), None), (("leaf",), "Sigmoid")])
def test_binary_output_is_scored_on_two_classes(two_classes, monkeypatch, capsys, labels, activation):
    model = write_model(GREEN_OVER_RED, None, activation, labels)
    result = api.export(model, data=two_classes, **FLOAT)
    assert result.accuracy.top1 == api.eval(result.file, data=two_classes).top1 == 100
    assert [row.label for row in result.accuracy.classes] == ["berry" if len(labels) == 2 else "not leaf", "leaf"]
    (prediction,) = api.predict(model, [two_classes / "val/leaf/000.png"])
    assert (prediction.guesses[0].label, prediction.positives) == ("leaf", (0,))
    (top,) = read_manifest(result.file)[1]["sample"]["top"]
    decision = "yes" if top["probability"] > 0.5 else "no"
    assert run_snippet(result.file, monkeypatch, capsys) == [f"{top['probability']:.4f} leaf {decision}"]


def test_binary_output_with_reversed_labels_fails(two_classes):
    with pytest.raises(api.MobilefitError, match="chance level"):
        api.export(write_model(GREEN_OVER_RED, None, "Sigmoid", ("leaf", "berry")), data=two_classes, **FLOAT)


def test_multi_label_probabilities_are_independent(unlabelled_images):
    model = write_model(THREE_COLORS, [20.0, 20, -20], labels="abc", output_kind="multi-label")
    (prediction,) = api.predict(model, [unlabelled_images / "val/0.png"], top=1)
    assert prediction.positives == (0, 1)
    assert [guess.probability for guess in prediction.guesses] == pytest.approx([1, 1], abs=1e-3)


def test_one_broken_label_fails_a_multi_label_file():
    task, reference = get_task(MultiLabelSpec("logits")), np.random.default_rng(0).normal(0, 4, (400, 50))
    reference[:, 0] = 30  # The top output never changes.
    candidate = reference.copy()
    assert compare_accuracy(reference, candidate, None, 2, "", task).verdict == "pass"
    candidate[:40, 7] *= -1
    accuracy = compare_accuracy(reference, candidate, None, 2, "", task)
    assert (accuracy.verdict, accuracy.agreement) == ("fail", 90)
    assert "output 7" in accuracy.findings[0].message


def test_lost_rare_label_fails_a_multi_label_file():
    reference = np.full((400, 2), -5.0)
    reference[:4, 1] = 3
    task = get_task(MultiLabelSpec("logits"))
    accuracy = compare_accuracy(reference, np.full((400, 2), -5.0), None, 2, "", task, labels=("dent", "crack"))
    assert accuracy.drop < 2 and accuracy.verdict == "fail" and "'crack'" in accuracy.findings[0].message


@pytest.mark.parametrize(("spec", "expected_drop"), [(RegressionSpec(), 25), (EmbeddingSpec(), 25 / 4)])
def test_error_is_relative_to_each_outputs_own_variation(spec, expected_drop):
    reference = np.random.default_rng(0).normal([0, 10, 100, 1000], [1, 2, 1, 1], (500, 4))
    candidate = reference + np.array([0, 0, 0, reference[:, 3].std() / 2])
    accuracy = compare_accuracy(reference, candidate, None, 2, "", get_task(spec))
    assert (accuracy.drop, accuracy.verdict) == (pytest.approx(expected_drop), "fail")


@pytest.mark.parametrize(("format", "output_kind"), [("tflite", None), ("onnx", "regression")])
def test_int8_regression_preserves_outputs_with_large_offsets(unlabelled_images, format, output_kind):
    model = write_model(np.array(THREE_COLORS) / 40, OFFSETS, output_kind=output_kind)
    result = api.export(model, data=unlabelled_images, format=format, **INT8)
    reference, actual = run_files(model, result.file, unlabelled_images)
    relative_errors = np.square(actual - reference).mean(0) / reference.var(0)
    assert relative_errors.max() < 0.01
    assert (result.accuracy.drop, result.accuracy.verdict) == (pytest.approx(100 * relative_errors.max(), 0.1), "pass")
    (prediction,) = api.predict(replace(model, output_kind="regression"), [unlabelled_images / "val/0.png"])
    assert prediction.values == pytest.approx(reference[0])


def test_regression_that_an_integer_only_target_loses_fails(unlabelled_images):
    Path("devices.yaml").write_text("dsp:\n  transport: adb\n  integer_only: true\n")
    model = write_model(np.array(THREE_COLORS) / 40, OFFSETS, output_kind="regression")
    with pytest.raises(api.MobilefitError, match="one int8 scale"):
        api.export(model, data=unlabelled_images, target="dsp", fast=True)


@pytest.mark.parametrize("spec", [RegressionSpec(), MultiLabelSpec("logits")])
def test_training_distills_and_keeps_the_head(tiny_network, two_classes, spec):
    teacher = replace(tiny_network, labels=(), task_spec=spec)
    student = replace(teacher, graph=teacher.graph.replace_nodes(_add_noise(teacher.graph)))
    for name, network in ("teacher", teacher), ("student", student):
        Path(f"{name}.safetensors").write_bytes(serialize_checkpoint(network))
    options = {"data": two_classes, "out": "trained.safetensors", "epochs": 8}
    with pytest.raises(api.MobilefitError, match="only by distillation"):
        api.train("student.safetensors", **options)
    trained = load_checkpoint(api.train("student.safetensors", teacher="teacher.safetensors", **options).checkpoint)
    assert (trained.task_spec, trained.class_count) == (spec, teacher.class_count)
    batches = [load_batch(sorted(two_classes.glob("val/*/*")), teacher.preprocess)]
    expected, before, after = (predict_in_float(network, batches) for network in (teacher, student, trained))
    compute_divergence = get_task(spec).compute_divergence
    assert compute_divergence(expected, after) < 0.8 * compute_divergence(expected, before)


def test_fit_prunes_a_regression_and_reports_its_error(tiny_network, unlabelled_images):
    head = [node for node in tiny_network.graph.nodes if isinstance(node.op, Conv)][-1]
    graph = tiny_network.graph.replace_nodes([replace_weights(head, bias=np.array([*OFFSETS, 0]))])
    network = replace(tiny_network, graph=graph, labels=(), task_spec=RegressionSpec())
    Path("source.safetensors").write_bytes(serialize_checkpoint(network))
    model = api.Model("source.safetensors", resolution=32)
    (result,) = api.fit(model, targets=["pixel1"], data=unlabelled_images, speedup=1.1, max_drop=20, fast=True).targets
    batches = [load_batch(sorted(unlabelled_images.glob("val/*")), network.preprocess)]
    reference = predict_in_float(network, batches)
    actual = run_model(Path("out", result.file).read_bytes(), batches, network.preprocess)
    expected_drop = 100 * (np.square(actual - reference).mean(0) / reference.var(0)).max()
    assert result.speedup >= 1.1 and result.accuracy.drop == pytest.approx(expected_drop, 0.05)
    assert load_checkpoint(Path("out/pixel1/checkpoint.safetensors")).task_spec == RegressionSpec()
    assert "top-1" not in Path("out/report.md").read_text().lower()


def _add_noise(graph):
    node = [node for node in graph.nodes if isinstance(node.op, Conv)][-2]
    gains = np.random.default_rng(0).normal(1, 0.5, node.weights["weight"].shape)
    return [replace_weights(node, weight=node.weights["weight"] * gains)]
