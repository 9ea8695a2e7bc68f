"""The packaged ARM cost models against instruction counts of the real aarch64 runtimes."""

import json

import pytest

from benchmarks.arm_rig.counter import QEMU_CPUS, open_counter
from mobilefit.export.lowering import create_lowering
from mobilefit.export.model_writer import write_timing_model
from mobilefit.networks.zoo import ZOO
from mobilefit.profilers.simulated import get_model_path
from mobilefit.profilers.simulated.kernels import extract_arm_kernels
from mobilefit.profilers.tables.cost_model import KernelCosts
from mobilefit.profilers.tables.samples import lower_without_weights

FORMATS_AND_PRECISIONS = [("tflite", "int8"), ("tflite", "float32"), ("onnx", "int8")]


def build_lowered_graph(name, lowering):
    return lower_without_weights(ZOO[name].architecture.scale_width(0.75).build(104, 10), lowering)


@pytest.mark.parametrize("family", QEMU_CPUS)
def test_packaged_cost_models_predict_instruction_counts(family):
    with open_counter(family, patched=True) as count_instructions:
        for format, precision in FORMATS_AND_PRECISIONS:
            lowering = create_lowering(format, precision, family)
            costs = KernelCosts(json.loads(get_model_path(format, precision, family).read_bytes())["rates"])
            for name in ("mobilenet_v3_small", "mobilenet_v4_conv_small"):
                lowered = build_lowered_graph(name, lowering)
                expected = count_instructions(write_timing_model(lowered, lowering))
                assert costs.predict_kernel_ms(extract_arm_kernels(lowered)).sum() == pytest.approx(
                    expected, rel=0.03
                ), lowering


def test_patched_runtimes_match_real_instruction_counts():
    lowerings = [create_lowering(format, precision, "i8mm") for format, precision in FORMATS_AND_PRECISIONS]
    contents = [
        write_timing_model(build_lowered_graph("mobilenet_v3_small", lowering), lowering) for lowering in lowerings
    ]
    with open_counter("i8mm") as count_real, open_counter("i8mm", patched=True) as count_patched:
        assert list(map(count_patched, contents)) == pytest.approx(list(map(count_real, contents)), rel=0.002)
