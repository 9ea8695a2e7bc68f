"""Every command applies the same verdict, and a failure names its cause and a hint that applies."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mobilefit import api
from mobilefit.cli import main
from mobilefit.deploy.export import ExportOptions, convert_network
from mobilefit.deploy.failure_advice import FailureContext, format_accuracy_failure
from mobilefit.export.accuracy import compare_accuracy
from mobilefit.export.lowering import Lowering
from mobilefit.export.serialized_model import SerializedModel
from mobilefit.networks.checkpoint import serialize_checkpoint
from mobilefit.networks.graph import replace_weights
from mobilefit.profilers.targets import Target
from mobilefit.training.linear_head import get_classifier_node
from tests import samples

FLOAT = {"target": "pixel1", "precision": "float32"}


def write_dim_images(directory, classes=samples.CLASSES):
    """Validation images on which pruning costs accuracy, although it costs none on the training images."""
    for path in samples.write_images(directory, 40, seed=1, classes=classes).glob("*/*.png"):
        Image.open(path).point(lambda value: 0.8 * value).save(path)


def create_int8_stub(network):
    return SerializedModel(b"", network.graph, Lowering("tflite", "int8"))


@pytest.fixture
def skyless_checkpoint(small_network):
    """A network that never predicts its last class, "sky"."""
    head, path = get_classifier_node(small_network.graph), Path("skyless.safetensors")
    head = replace_weights(head, bias=head.weights["bias"] - np.float32([0, 0, 0, 1000]))
    path.write_bytes(serialize_checkpoint(replace(small_network, graph=small_network.graph.replace_nodes([head]))))
    return path


def test_float_export_passes_and_reports_each_class(small_checkpoint, small_dataset, capsys):
    main_arguments = ["export", str(small_checkpoint), "--target=pixel1", "--precision=float32"]
    with pytest.raises(SystemExit, match="0"):
        main([*main_arguments, f"--data={small_dataset}"])
    output = capsys.readouterr().out
    assert "agreement 100.0% on 80 validation images; drop 0.0 ± 0.0, limit 2: pass" in output
    accuracy = json.loads(Path("out/pixel1/model.json").read_text())["files"]["model.tflite"]["accuracy"]
    evaluation = api.eval("out/pixel1/model.tflite", data=small_dataset)
    assert {row["label"]: row["value"] for row in accuracy["classes"]} == evaluation.recall_by_class
    assert accuracy["balanced_accuracy"] == evaluation.balanced_accuracy == pytest.approx(evaluation.top1)
    assert f"balanced accuracy {evaluation.top1:.1f}%" in output
    assert f"sky {evaluation.recall_by_class['sky']:.1f}%" in output


def test_unpredicted_class_fails_eval_and_report(skyless_checkpoint, small_dataset, capsys):
    file = api.export(skyless_checkpoint, **FLOAT).file
    with pytest.raises(SystemExit, match="1"):
        main(["eval", str(file), f"--data={small_dataset}"])
    output = capsys.readouterr()
    assert "sky 0.0%" in output.out and "Error: The model never predicts the class 'sky' (20 samples)." in output.err
    comparison = api.report([file], targets=["pixel1"], data=small_dataset, out="report.html")
    assert "'sky'" in comparison.rows[0].failure and comparison.picks[0].kind == "none"


def test_unpredicted_class_fails_export_without_blaming_the_conversion(skyless_checkpoint, small_dataset):
    with pytest.raises(api.MobilefitError, match=r"never predicts the class 'sky'.*\nThe float model has") as failure:
        api.export(skyless_checkpoint, data=small_dataset, max_drop=100, **FLOAT)
    assert "max_drop" not in str(failure.value) and not Path("out/pixel1/model.tflite").exists()


def test_training_at_chance_level_fails_and_keeps_the_checkpoint(small_checkpoint, tmp_path):
    samples.write_images(tmp_path / "train", 6)
    samples.write_images(tmp_path / "val", 10, seed=1, classes=samples.CLASSES[::-1])
    with pytest.raises(api.MobilefitError, match="is at chance level"):
        api.train(small_checkpoint, data=tmp_path, out="trained.safetensors", epochs=1, mirror=False)
    assert Path("trained.safetensors").exists()


def test_untrained_timing_export_is_not_judged_on_labels(small_network, small_dataset):
    network = replace(small_network, graph=samples.randomize_all_weights(small_network.graph, seed=1), trained=False)
    options = ExportOptions(data=small_dataset)
    result = convert_network(network, Target("board", "ssh"), Lowering("tflite", "float32"), options)
    assert (result.accuracy.verdict, result.accuracy.top1) == ("pass", None)


def test_drop_limit_alone_falls_back_to_a_network_that_passes(small_checkpoint, tmp_path, capsys):
    samples.write_images(tmp_path / "train", 10)
    write_dim_images(tmp_path / "val")
    (target,) = api.prune(small_checkpoint, targets=["pixel1"], data=tmp_path, precision="float32", fast=True).targets
    assert target.search.rejected_count == capsys.readouterr().err.count("failed validation, so trying a slower") > 0
    assert target.accuracy.verdict != "fail" and target.checkpoint.exists()


def test_fit_pools_selection_samples_blames_pruning_and_shows_its_criterion(small_checkpoint, tmp_path, capsys):
    samples.write_images(tmp_path / "train", 15, classes="abcd")
    write_dim_images(tmp_path / "val", "abcd")
    with pytest.raises(api.FitFailed) as failure:
        api.fit(small_checkpoint, targets=["pixel1"], data=tmp_path, speedup=2.2, max_drop=1, fast=True)
    (target,) = failure.value.result.targets
    assert target.file is None and target.accuracy.selection_count == 12
    assert "the main cause is compression, not int8. Try a lower `speedup`" in target.failure
    assert "quantization error" not in target.failure
    kept_loss, rejected_loss = re.search(r"lower selection loss: (\S+) against (\S+)", capsys.readouterr().err).groups()
    assert float(kept_loss) <= float(rejected_loss)
    assert f"{target.search.tried[-1].loss:.3f}" in Path("out/report.html").read_text()


def test_chance_level_is_blamed_on_compression_if_that_lost_most(small_network):
    def compare_logits(error_count):
        ground_truth = np.arange(40) % 2
        reference, candidate = (np.eye(2)[ground_truth ^ (np.arange(40) < count)] for count in (10, error_count))
        return compare_accuracy(reference, candidate, ground_truth, 100, "")

    context = FailureContext(Target("board", "ssh"), False, "less pruning", compare_logits(14))
    assert (context.float_accuracy.verdict, compare_logits(17).findings[0].cause) == ("inconclusive", "chance")
    message = format_accuracy_failure(create_int8_stub(small_network), compare_logits(17), context)
    assert message.endswith("compression, not int8. Try less pruning or more training images.")


@pytest.mark.parametrize(
    ("lost_count", "float_lost_count", "target", "fast", "advice"),
    [
        (
            30,
            None,
            {},
            True,
            "Try more calibration samples, omitting `fast`, precision='float16' or a higher `max_drop`.",
        ),
        (30, None, {"integer_only": True}, False, "Try more calibration samples or a higher `max_drop`."),
        (120, None, {}, False, "Try more calibration samples or precision='float16'."),
        (30, 2, {}, False, "the main cause is the conversion to int8. Try more calibration samples, precision"),
        (30, 28, {}, False, "compression, not int8. Try less pruning, more training images or a higher `max_drop`."),
        (120, 110, {}, False, "compression, not int8. Try less pruning or more training images."),
    ],
)
def test_advice_lists_only_hints_that_apply(small_network, lost_count, float_lost_count, target, fast, advice):
    def compare_logits(lost_count):
        ground_truth = np.arange(200) % 4
        candidate = (ground_truth + (np.arange(200) < lost_count)) % 4
        return compare_accuracy(np.eye(4)[ground_truth], np.eye(4)[candidate], ground_truth, 5, "")

    compression = ("less pruning", compare_logits(float_lost_count)) if float_lost_count else ()
    context = FailureContext(Target("board", "ssh", **target), fast, *compression)
    assert advice in format_accuracy_failure(create_int8_stub(small_network), compare_logits(lost_count), context)
