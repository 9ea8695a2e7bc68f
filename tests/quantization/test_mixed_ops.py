"""The quantizer on pools, concatenations, splits, shuffles, grouped layers and smooth activations."""

import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from mobilefit.data.photometric import stretch_levels, to_pixels
from mobilefit.data.sample_stores import ImageStore
from mobilefit.export.lowering import Lowering, lower_graph
from mobilefit.export.model_writer import write_model
from mobilefit.export.runtimes import run_model
from mobilefit.networks.checkpoint import load_checkpoint, serialize_checkpoint
from mobilefit.networks.zoo import ZOO
from mobilefit.quantization.calibration import CalibrationConfig
from mobilefit.quantization.channel_splitting import split_outlier_channels
from mobilefit.quantization.distillation import distill_graph
from mobilefit.quantization.equalization import equalize_layers
from mobilefit.quantization.gate_selection import GateSelector, lower_with_depthwise_gates
from mobilefit.quantization.plan import create_plan
from mobilefit.quantization.quantizer import Quantizer
from mobilefit.quantization.statistics import collect_statistics
from mobilefit.quantization.weight_rounding import quantize_weights
from mobilefit.training.batch_sizes import compute_batch_size
from mobilefit.training.executor import Executor, preprocess_images
from tests.export.references import count_delegated_ops, count_optimized_ops
from tests.quantization.metrics import compute_relative_error
from tests.quantization.mixed_ops import build_mixed_op_graph, create_random_gains

TFLITE, ONNX = Lowering("tflite", "int8"), Lowering("onnx", "int8")
SWISH_GATES = {"excite.conv.swish"}


@pytest.fixture(scope="module")
def splits(splits):
    """At full contrast, since the ranges cover that, and the error is relative to the variation between images."""

    def stretch_store(store):
        pixels = np.stack([to_pixels(stretch_levels(image)) for image in store.load(range(len(store)))])
        return ImageStore.from_pixels(pixels, store.preprocess)

    return replace(splits, train=stretch_store(splits.train), val=stretch_store(splits.val))


def quantize_to_bytes(graph, lowering, splits, gates=(), fast=True, **options):
    config = CalibrationConfig(splits.train, "images", fast, **options)
    return write_model(Quantizer(graph, lowering, config).quantize(gates)[0], lowering)


@pytest.mark.parametrize("depthwise", [False, True])
def test_equalization_propagates_through_data_movement_ops(depthwise):
    unlowered = build_mixed_op_graph()
    graph = lower_with_depthwise_gates(unlowered, TFLITE) if depthwise else lower_graph(unlowered, TFLITE)
    gains, x = create_random_gains(graph), torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    assert {"stem.pool", "fire.join", "split.shuffle", "split.branch"} <= set(gains)
    assert ("excite.conv" in gains) == depthwise
    torch.testing.assert_close(Executor(equalize_layers(graph, gains))(x), Executor(unlowered)(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("gates", [(), SWISH_GATES], ids=["shared", "depthwise"])
def test_tflite_file_is_one_partition_without_requantization(splits, gates):
    content = quantize_to_bytes(build_mixed_op_graph(), TFLITE, splits, gates)
    assert compute_relative_error(build_mixed_op_graph(), content, splits) < 0.15
    kernels = count_delegated_ops(content)
    assert not {"QUANTIZE", "DEQUANTIZE"} & set(kernels)
    assert kernels["TRANSPOSE"] == 1  # The shuffle.


def test_onnx_file_is_integer_only(splits):
    content = quantize_to_bytes(build_mixed_op_graph(), ONNX, splits)
    assert compute_relative_error(build_mixed_op_graph(), content, splits) < 0.15
    kernels = count_optimized_ops(content)
    assert kernels["QuantizeLinear"] == kernels["DequantizeLinear"] == 1


@pytest.mark.parametrize("softmax", [False, True])
def test_channel_splitting_and_distillation_keep_qparams_tied(splits, softmax):
    graph, images = build_mixed_op_graph(softmax), splits.train
    batches = [[preprocess_images(pixels, images.preprocess)] for pixels in images.get_batches(8, range(64))]
    statistics = collect_statistics(lower_with_depthwise_gates(graph, TFLITE), batches, 64, 64, headroom=0.5)
    plan = create_plan(GateSelector(graph, TFLITE, statistics).apply_gates(()), 127, iterations=120)
    split_plan = split_outlier_channels(plan)
    rounded, split = quantize_weights(plan, batches, TFLITE), quantize_weights(split_plan, batches, TFLITE)
    config = CalibrationConfig(images, "images", fast=False)
    distilled = distill_graph(split_plan, split, lambda step: batches[step % 8], 10, 127, config)
    for quantized in rounded, split, distilled:
        assert quantized["fire.left"].quantization == quantized["split.shuffle"].quantization
        assert compute_relative_error(graph, write_model(quantized, TFLITE), splits) < 0.2


def test_quantizer_runs_every_stage_in_order_if_max_drop_is_unmet(splits, capsys):
    quantize_to_bytes(build_mixed_op_graph(), TFLITE, splits, fast=False, max_drop=-1, max_distillation_steps=2)
    stages = re.findall(r"int8 after (.+?):", capsys.readouterr().err)
    assert stages == ["rounding", "channel splitting", "distillation"]


def test_gptq_partitions_layers_above_max_hessian_size(splits):
    content = quantize_to_bytes(build_mixed_op_graph(), TFLITE, splits, max_hessian_size=20)
    assert content != quantize_to_bytes(build_mixed_op_graph(), TFLITE, splits)
    assert compute_relative_error(build_mixed_op_graph(), content, splits) < 0.15


INFERENCE_SCRIPT = """
import sys, numpy as np
from ai_edge_litert.interpreter import Interpreter
interpreter = Interpreter(sys.argv[1])
interpreter.allocate_tensors()
(input_tensor,), (output_tensor,) = interpreter.get_input_details(), interpreter.get_output_details()
assert {tensor["dtype"] for tensor in interpreter.get_tensor_details()} == {np.int8, np.int32}
scale, zero_point = input_tensor["quantization"]
for image in np.load(sys.argv[2]):
    quantized = np.rint(image.transpose(1, 2, 0) / np.float32(scale)) + zero_point
    interpreter.set_tensor(input_tensor["index"], quantized.clip(-128, 127).astype(np.int8)[None])
    interpreter.invoke()
    print(interpreter.get_tensor(output_tensor["index"]).argmax())
"""


def test_branching_file_gives_same_predictions_in_new_process(splits, tmp_path):
    content, pixels = quantize_to_bytes(build_mixed_op_graph(), TFLITE, splits), splits.val.load(range(40))
    (tmp_path / "model.tflite").write_bytes(content)
    np.save(tmp_path / "images.npy", splits.val.preprocess.normalize(pixels))
    command = [sys.executable, "-c", INFERENCE_SCRIPT, tmp_path / "model.tflite", tmp_path / "images.npy"]
    predictions = list(map(int, subprocess.check_output(command, text=True).split()))
    assert predictions == run_model(content, [pixels], splits.val.preprocess).argmax(1).tolist()


def test_checkpoint_round_trips_every_op(tiny_network, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(
        serialize_checkpoint(replace(tiny_network, graph=build_mixed_op_graph(softmax=True)))
    )
    assert (
        load_checkpoint(tmp_path / "model.safetensors").graph.fingerprint
        == build_mixed_op_graph(softmax=True).fingerprint
    )


def test_selection_split_is_class_balanced(tiny_network):
    """Four classes are interleaved for 800 images, and the largest class fills the rest."""
    labels = np.concatenate([np.arange(800) % 4, np.zeros(1200, int)])
    images = ImageStore.from_pixels(np.zeros((2000, 32, 32, 3), np.uint8), tiny_network.preprocess)
    train_indices, selection_indices = CalibrationConfig(images, "images", fast=False).split_indices()
    assert sorted(train_indices + selection_indices) == list(range(2000))
    assert np.bincount(labels[selection_indices], minlength=4).min() > 35


def test_batch_size_decreases_with_resolution():
    sizes = [compute_batch_size(ZOO["mobilenet_v2"].architecture.build(size)) for size in (224, 448, 1024)]
    assert sizes == [8, 2, 1]
