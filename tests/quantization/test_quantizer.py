import shutil
from dataclasses import replace

import numpy as np
import pytest

from mobilefit import api
from mobilefit.data.sample_stores import ImageStore
from mobilefit.deploy.conversion import convert_int8
from mobilefit.deploy.heads import train_new_head
from mobilefit.export.lowering import Lowering, fuse_ops
from mobilefit.export.serialized_model import AccuracyError
from mobilefit.networks.checkpoint import serialize_checkpoint
from mobilefit.networks.graph import get_batch_norm_affine, replace_weights
from mobilefit.networks.ops import ACTIVATION_CLAMPS
from mobilefit.quantization.calibration import CalibrationConfig
from mobilefit.quantization.synthesis import SynthesisConfig, synthesize_images
from mobilefit.storage import get_home_directory
from tests.export.references import count_delegated_ops
from tests.quantization.metrics import compare_with_float

TFLITE = Lowering("tflite", "int8")


@pytest.fixture(scope="module")
def ill_conditioned_network(tiny_network, splits):
    """One bottleneck has a large component that its consumers cancel, which needs more precision than int8 has."""
    graph, direction = tiny_network.graph, np.ones(24) / np.sqrt(24)
    project, gain = graph["stage2.block1.project"], get_batch_norm_affine(graph["stage2.block1.project.norm"])[0]
    perturbation = 300 * (direction / gain)[:, None] * np.random.default_rng(0).normal(size=64)

    def project_out_direction(name):
        weight = graph[name].weights["weight"][:, :, 0, 0]
        return replace_weights(graph[name], weight=(weight - np.outer(weight @ direction, direction))[:, :, None, None])

    project = replace_weights(project, weight=project.weights["weight"] + perturbation[:, :, None, None])
    graph = graph.replace_nodes(
        [project, project_out_direction("stage2.block2.expand"), project_out_direction("stage3.block1.expand")]
    )
    return train_new_head(replace(tiny_network, graph=graph), splits)


@pytest.mark.parametrize(
    "lowering",
    [TFLITE, replace(TFLITE, gate="depthwise"), Lowering("onnx", "int8"), Lowering("onnx", "int8", activations="int8")],
)
def test_int8_file_matches_float_model(tiny_network, splits, lowering):
    converted = convert_int8(tiny_network, lowering, CalibrationConfig(splits.train, "images", fast=True))
    kl_divergence, agreement = compare_with_float(tiny_network, converted, splits)
    assert kl_divergence < 0.01
    assert agreement >= 0.97
    assert all(node.is_quantized for node in converted.lowered.nodes)
    weights = [node.weights["weight"] for node in converted.lowered.nodes if node.weights]
    assert max(np.abs(weight.astype(int)).max() for weight in weights) == lowering.weight_limit


@pytest.mark.parametrize("format", ["tflite", "onnx"])
def test_dead_channels_keep_biases_within_int32(tiny_network, splits, format):
    graph = fuse_ops(tiny_network.graph)
    layer = graph["stage2.block2.expand"]
    weight, bias = layer.weights["weight"].copy(), layer.weights["bias"].copy()
    weight[0], bias[0] = 0, 0
    weight[1], bias[1] = 1e-8, 2
    network = replace(tiny_network, graph=graph.replace_nodes([replace_weights(layer, weight=weight, bias=bias)]))
    converted = convert_int8(network, Lowering(format, "int8"), CalibrationConfig(splits.train, "images", fast=True))
    assert 2**20 < converted.lowered[layer.name].weights["bias"][1] < 2**31 - 2**24
    assert compare_with_float(network, converted, splits).divergence < 0.02


@pytest.mark.parametrize("gate", ["add", "depthwise"])
@pytest.mark.parametrize(
    ("layer", "gain", "bias"),
    [
        ("stage2.block2.depthwise", 1, -1e4),
        ("stage2.block2.project", 0, 0),
        ("stage3.block2.depthwise", 1, -1e4),
        ("stage3.block2.squeeze", 1, -1e4),
        ("stage3.block2.excite", 1, -1e4),
    ],
)
def test_dead_layer_is_delegated_to_xnnpack(tiny_network, splits, layer, gain, bias, gate):
    graph = fuse_ops(tiny_network.graph)
    node = graph[layer]
    node = replace_weights(node, weight=node.weights["weight"] * gain, bias=np.full_like(node.weights["bias"], bias))
    network = replace(tiny_network, graph=graph.replace_nodes([node]))
    images = ImageStore.from_pixels(splits.train.load(range(16)), network.preprocess)
    converted = convert_int8(network, replace(TFLITE, gate=gate), CalibrationConfig(images, "images", fast=True))
    assert compare_with_float(network, converted, splits).divergence < 0.05
    assert "CONV_2D" in count_delegated_ops(converted.content)


@pytest.mark.parametrize("format", ["tflite", "onnx"])
@pytest.mark.parametrize("gain", [1e5, 1e7])
def test_large_filter_before_clamp_stays_within_kernel_limits(tiny_network, splits, format, gain):
    graph = fuse_ops(tiny_network.graph)
    node = graph["stage2.block2.expand"]
    weight, bias = node.weights["weight"].copy(), node.weights["bias"].copy()
    weight[0], bias[0] = gain * weight[0], gain * bias[0]
    node = replace_weights(
        replace(node, op=replace(node.op, clamp=ACTIVATION_CLAMPS["relu6"])), weight=weight, bias=bias
    )
    network = replace(tiny_network, graph=graph.replace_nodes([node]))
    converted = convert_int8(network, Lowering(format, "int8"), CalibrationConfig(splits.train, "images", fast=True))
    assert compare_with_float(network, converted, splits).divergence < 0.05


def test_quantizer_stops_early_at_low_divergence(tiny_network, splits):
    converted = convert_int8(
        tiny_network, TFLITE, CalibrationConfig(splits.train, "images", fast=False, allow_float=True)
    )
    assert converted.quantization.stages == ("equalization", "rounding")


@pytest.mark.parametrize("format", ["tflite", "onnx"])
def test_mixed_precision_keeps_sensitive_blocks_in_float(ill_conditioned_network, splits, format):
    config = CalibrationConfig(splits.train, "images", fast=False, allow_float=True, max_distillation_steps=5)
    converted = convert_int8(ill_conditioned_network, Lowering(format, "int8"), config)
    assert converted.quantization.stages[-1] == "float layers"
    assert "stage2.block1" in converted.quantization.float_layers
    assert converted.quantization.worst_layers[0].layer.startswith("stage2")
    assert compare_with_float(ill_conditioned_network, converted, splits).agreement >= 0.95


def test_integer_only_export_error_names_most_sensitive_layers(ill_conditioned_network, image_directory, tmp_path):
    # Distillation takes two steps per training image.
    data_directory = shutil.copytree(image_directory, tmp_path / "data")
    for class_directory in data_directory.glob("train/*"):
        for path in sorted(class_directory.iterdir())[16:]:
            path.unlink()
    (tmp_path / "model.safetensors").write_bytes(serialize_checkpoint(ill_conditioned_network))
    (tmp_path / "devices.yaml").write_text("host:\n  integer_only: true\n")
    with pytest.raises(AccuracyError, match=r"layers with the largest .* stage2"):
        api.export(
            tmp_path / "model.safetensors",
            target="host",
            data=data_directory,
            out=tmp_path / "out",
            devices=tmp_path / "devices.yaml",
        )
    assert not list(tmp_path.glob("out/*/*"))


def test_calibration_image_count_is_independent_of_dataset_size(tiny_network, splits):
    class RecordingStore(ImageStore):
        def load(self, indices):
            loaded_indices.update(indices)
            return super().load(indices)

    pixels, counts = splits.train.load(range(200)), []
    for copy_count in (1, 5):
        loaded_indices = set()
        images = RecordingStore.from_pixels(np.tile(pixels, (copy_count, 1, 1, 1)), tiny_network.preprocess)
        convert_int8(tiny_network, TFLITE, CalibrationConfig(images, "images", fast=True))
        counts.append(len(loaded_indices))
    assert counts[0] == counts[1] < 200


def test_synthetic_images_calibrate_and_are_cached(tiny_network, splits):
    synthesis_config = SynthesisConfig(image_count=16)
    pixels = synthesize_images(tiny_network, synthesis_config)
    config = CalibrationConfig(
        ImageStore.from_pixels(pixels, tiny_network.preprocess), "images", fast=False, synthetic=True
    )
    assert compare_with_float(tiny_network, convert_int8(tiny_network, TFLITE, config), splits).agreement >= 0.95
    inodes = {path: path.stat().st_ino for path in get_home_directory().glob("calibration/*/*.safetensors")}
    assert np.array_equal(synthesize_images(tiny_network, synthesis_config), pixels)
    assert len(inodes) == 2
    assert {path: path.stat().st_ino for path in inodes} == inodes  # An atomic rewrite would change the inode.


@pytest.mark.parametrize("image_count", [2, 12])
def test_calibration_on_few_images_of_one_class_keeps_accuracy(tiny_checkpoint, image_directory, tmp_path, image_count):
    for path in sorted(image_directory.glob("train/sand/*"))[:image_count]:
        shutil.copy(path, tmp_path)
    exports = (
        api.export(tiny_checkpoint, target="host", precision=precision, data=tmp_path, out=precision)
        for precision in ("float32", "int8")
    )
    results = [api.eval(export.file, data=image_directory) for export in exports]
    assert results[1].top1 >= results[0].top1 - 3


def test_synthesis_without_batch_norms_requires_data(tiny_network):
    with pytest.raises(api.MobilefitError, match="`data`"):
        synthesize_images(replace(tiny_network, graph=fuse_ops(tiny_network.graph)))
