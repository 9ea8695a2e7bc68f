"""A small SSDLite through every command."""

import json
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mobilefit import api
from mobilefit.data.annotations.discovery import find_box_layout
from mobilefit.data.datasets import open_dataset
from mobilefit.deploy.heads import reset_head_for_dataset
from mobilefit.networks.checkpoint import serialize_checkpoint
from mobilefit.tasks.detection.boxes import compute_pairwise_iou
from tests import scenes
from tests.export.references import count_delegated_ops, count_optimized_ops


@pytest.fixture(scope="module")
def voc_directory(tmp_path_factory):
    return scenes.write_voc(tmp_path_factory.mktemp("voc"), train=64, test=40)


@pytest.fixture(scope="module")
def train_result(voc_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("detector")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOBILEFIT_HOME", str(directory))
        untrained = reset_head_for_dataset(
            scenes.build_untrained_detector(), open_dataset(voc_directory, find_layout=find_box_layout)
        )
        (directory / "untrained.safetensors").write_bytes(serialize_checkpoint(untrained))
        options = {"epochs": 36, "learning_rate": 0.01}
        return api.train(
            directory / "untrained.safetensors", data=voc_directory, out=directory / "ssd.safetensors", **options
        )


@pytest.fixture
def export(mobilefit, train_result, voc_directory):
    return lambda *options: mobilefit.run_json(
        "export", train_result.checkpoint, "--target=host", "--data", voc_directory, "--fast", *options
    )


def test_train_reaches_expected_map(train_result):
    assert (train_result.top1, train_result.count) == (None, 40)
    assert train_result.map.map50 > 85 and train_result.map.map50 > train_result.map.map > 30


@pytest.mark.parametrize(
    "options", [("--format=tflite",), ("--format=onnx", "--uint8-input"), ("--postprocess",)], ids=" ".join
)
def test_int8_file_manifest_and_snippet_agree(mobilefit, export, train_result, voc_directory, options):
    result = export("--max-drop=10", *options)
    file, accuracy, image_path = Path(result["file"]), result["accuracy"], voc_directory / "JPEGImages/test000.png"
    assert accuracy["float_map"]["map50"] == train_result.map.map50
    assert accuracy["map"]["map50"] > train_result.map.map50 - 5 and accuracy["agreement"] > 80
    assert mobilefit.run_json("eval", file, "--data", voc_directory)["map50"] == pytest.approx(accuracy["map"]["map50"])

    manifest = json.loads(file.with_name("model.json").read_text())
    anchors, outputs = manifest["detection"]["anchor_count"], manifest["files"][file.name]["outputs"]
    assert anchors == sum(level["side"] ** 2 * len(level["shapes"]) for level in manifest["detection"]["levels"])
    if "--postprocess" in options:
        assert [entry["shape"] for entry in outputs] == [[1, 100, 4], [1, 100], [1, 100], [1]]
    else:
        assert [(entry["name"], entry["shape"]) for entry in outputs] == [
            ("boxes", [1, anchors, 4]),
            ("scores", [1, anchors, 2]),
        ]
        ops = (count_delegated_ops if result["format"] == "tflite" else count_optimized_ops)(file.read_bytes())
        assert not {"Conv", "QUANTIZE", "DEQUANTIZE"} & set(ops)

    standalone_path = shutil.copy(file, "alone" + file.suffix)
    (prediction,) = mobilefit.run_json("predict", standalone_path, image_path, "--min-score=0.2")
    snippet = runpy.run_path(str(file.with_name(f"run_{result['format']}.py")))
    reference = snippet["detections"](snippet["run"](snippet["load"](), snippet["preprocess"](image_path)), 0.2)
    assert [entry["index"] for entry in prediction["detections"]] == [index for _, index, _ in reference] != []
    for candidate, (box, _, _) in zip(prediction["detections"], reference, strict=True):
        assert candidate["box"] == pytest.approx(box[[1, 0, 3, 2]] * np.tile(scenes.SIZE, 2), abs=0.01)


def test_postprocess_op_matches_raw_detections(mobilefit, export, voc_directory):
    image_paths = sorted(voc_directory.glob("JPEGImages/test00*"))
    files = (export("--precision=float32", *options)["file"] for options in ((), ["--postprocess", "--out=processed"]))
    raw, processed = (api.predict(file, image_paths, min_score=0.05) for file in files)
    for candidate, reference in zip(raw, processed, strict=True):
        assert [entry.label for entry in candidate.detections] == [entry.label for entry in reference.detections]
        np.testing.assert_allclose(
            *(
                [(*detection.box, detection.score) for detection in entry.detections]
                for entry in (candidate, reference)
            ),
            atol=1e-3,
        )


def test_predict_draws_boxes_at_ground_truth(mobilefit, export):
    file, (image, boxes) = export("--precision=float32")["file"], scenes.generate_scene(np.random.default_rng(5))
    image.resize((400, 300)).save("image.png")
    (result,) = mobilefit.run_json("predict", file, "image.png", "--min-score=0.2")
    best = result["detections"][0]
    same_class = 5 * np.array([box for label, *box in boxes if label == best["label"]])
    assert compute_pairwise_iou(np.array([best["box"]]), same_class).max() > 0.5
    changed = (np.array(Image.open(result["drawn"])) != np.array(Image.open("image.png"))).any(2)
    left, top, right, bottom = map(int, best["box"])
    assert changed[top + 20 : bottom, left + 1].all() and not changed[(top + bottom) // 2, (left + right) // 2]

    assert "drawn in boxes/image.boxes.png" in mobilefit.run_text("predict", file, "image.png")
    image.save("boxes/image.boxes.png")
    assert "--force" in mobilefit.run_failing("predict", file, "image.png")


def test_fit_meets_speedup_and_reports_map(mobilefit, train_result, voc_directory):
    options = "--target=pixel1", "--speedup=1.15", "--max-drop=30", "--epochs=2", "--fast"
    (target,) = mobilefit.run_json("fit", train_result.checkpoint, "--data", voc_directory, *options)["targets"]
    score = target["accuracy"]["map"]["map50"]
    assert target["speedup"] >= 1.15 and score > 60 and target["search"]["score_kind"] == "map50"
    layers = api.arguments.load_model("out/pixel1/checkpoint.safetensors").graph.nodes
    assert max(np.abs(node.weights["weight"]).max() for node in layers if node.name.endswith("predict")) < 100
    assert api.eval("out/pixel1/model.tflite", data=voc_directory).map50 == pytest.approx(score)
    assert {entry["label"] for entry in target["by_class"]["precisions"]} == {*scenes.SHAPES}
    for text in (Path(f"out/report.{suffix}").read_text() for suffix in ("html", "md")):
        assert "mAP@0.5" in text and f"{score:.1f}%" in text and "op-1" not in text
    rows = mobilefit.run_json("report", "out", "out/pixel1/checkpoint.safetensors", "--data", voc_directory, "--fast")[
        "rows"
    ]
    assert rows[2]["score"]["map50"] == pytest.approx(score) and rows[3]["score"]["map50"] > 60
    assert "map50" in Path("comparison.csv").read_text()


def test_export_handles_new_classes_and_unlabeled_images(mobilefit, export, train_result, voc_directory):
    renamed = Path(shutil.copytree(voc_directory, "renamed"))
    for path in renamed.glob("Annotations/*"):
        path.write_text(path.read_text().replace("ball", "thing").replace("brick", "thing"))
    assert export("--precision=float32", "--data", renamed)["accuracy"]["map"]["map50"] > 50
    assert Path("out/host/labels.txt").read_text() == "thing\n"
    assert "knows no class" in mobilefit.run_failing("eval", "out/host/model.tflite", "--data", voc_directory)
    unlabeled = export("--precision=float16", "--data", voc_directory / "JPEGImages", "--force")["accuracy"]
    assert unlabeled["map"] is None and unlabeled["agreement"] > 95


def test_train_distills_without_annotations(train_result, voc_directory, monkeypatch):
    teacher = api.arguments.load_model(train_result.checkpoint)
    student = replace(teacher, labels=(), trained=False, has_backbone=True)
    monkeypatch.setattr("mobilefit.api.training.load_model", lambda model: student)
    result = api.train(
        "student",
        teacher=train_result.checkpoint,
        data=voc_directory / "JPEGImages",
        out="student.safetensors",
        epochs=1,
    )
    assert result.map is None and result.agreement > 40


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("export {tiny} --target host --postprocess", "needs a detector"),
        ("export {ssd} --target host --postprocess --format onnx", "--format tflite"),
        ("export {ssd} --target host --quantizer nncf", "single-image classifiers"),
        ("export {ssd} --target host --crop-pct 0.9", "whole image"),
        ("fit {ssd} --target pixel1 --parent {tiny} --data {voc}", "for classification"),
        ("train ssdlite_mobilenet_v1 --weights none --data {voc}/JPEGImages --out a.safetensors", "has no boxes"),
    ],
)
def test_unsupported_detector_options_are_rejected(
    mobilefit, train_result, tiny_checkpoint, voc_directory, arguments, message
):
    assert message in mobilefit.run_failing(
        *arguments.format(tiny=tiny_checkpoint, ssd=train_result.checkpoint, voc=voc_directory).split()
    )
