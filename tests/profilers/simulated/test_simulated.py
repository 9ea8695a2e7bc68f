from dataclasses import replace
from pathlib import Path

import pytest

from mobilefit import api
from mobilefit.export.lowering import create_lowering
from mobilefit.networks import ops
from mobilefit.networks.builder import Builder
from mobilefit.networks.channels import find_channel_groups, resize_channels
from mobilefit.networks.zoo import ZOO
from mobilefit.profilers.arm_cores import ARM_CORES, PUBLISHED_DEVICES
from mobilefit.profilers.simulated import load_simulated_costs
from mobilefit.profilers.tables.samples import lower_without_weights
from mobilefit.profilers.targets import Target, find_target, load_built_in_targets

TARGETS = load_built_in_targets()
FILE_TYPES = [("tflite", "int8"), ("tflite", "float32"), ("onnx", "int8")]
parametrize_cost_models = pytest.mark.parametrize(
    ("target", "format", "precision"),
    [
        (TARGETS[name], *file_type)
        for name in ("android-low", "android-mid", "android-high")
        for file_type in FILE_TYPES
    ],
    ids=lambda value: getattr(value, "name", value),
)


def estimate_latency(target, network="mobilenet_v2", format="tflite", precision="int8", resolution=224):
    lowered = lower_without_weights(
        ZOO[network].architecture.build(resolution), create_lowering(format, precision, target.backend)
    )
    return load_simulated_costs(target, format, precision).estimate_latency(lowered)


@pytest.mark.parametrize(
    ("name", "network", "resolution", "precision", "published_ms"),
    [
        ("pixel6", "mobilenet_v2", 224, "int8", 5.0),
        ("pixel6", "mobilenet_v4_conv_small", 224, "int8", 2.4),
        ("pixel6", "mobilenet_v4_conv_medium", 256, "int8", 11.4),
        ("galaxy-s23", "mobilenet_v1", 224, "int8", 4.6),
        ("galaxy-s23", "mobilenet_v4_conv_small", 224, "int8", 1.8),
        ("pixel9", "mobilenet_v2", 224, "float32", 10.135),
        ("rpi4", "mobilenet_v2", 224, "int8", 17),
    ],
)
def test_simulation_predicts_published_latencies(name, network, resolution, precision, published_ms):
    latency = estimate_latency(TARGETS[name], network, precision=precision, resolution=resolution)
    assert latency.source == "simulated"
    assert latency.ms == pytest.approx(published_ms, rel=0.1)
    assert latency.interval_ms[0] < published_ms < latency.interval_ms[1]


def test_interval_covers_other_published_sources():
    low_ms, high_ms = estimate_latency(TARGETS["pixel2"], precision="float32").interval_ms
    assert low_ms < 53 and high_ms > 117


@pytest.mark.parametrize("name", [name for name, target in TARGETS.items() if target.core])
def test_notes_state_the_source_of_the_scale(name):
    notes = " ".join(load_simulated_costs(TARGETS[name], "tflite", "int8").notes)
    has_int8_times = TARGETS[name].published not in (None, "pixel9", "galaxy-s25")
    assert (
        f"The scale is based on {'published int8 latencies' if has_int8_times else 'the core and its clock'}" in notes
    )
    assert "Simulated" in notes and "Leave-one-family-out" in notes


@pytest.mark.parametrize("core", ARM_CORES)
@pytest.mark.parametrize("precision", ["int8", "float32"])
def test_derived_latency_is_inversely_proportional_to_the_clock(core, precision):
    slow, fast = (Target("phone", "none", core=core, clock_ghz=clock_ghz) for clock_ghz in (1.0, 2.0))
    assert estimate_latency(slow, precision=precision).ms == pytest.approx(
        2 * estimate_latency(fast, precision=precision).ms
    )


def test_derived_scale_has_a_wider_interval_than_a_published_one():
    published, derived = (estimate_latency(TARGETS[name]) for name in ("pixel6", "pixel7"))
    assert derived.ms == pytest.approx(published.ms * 2.8 / 2.85)
    assert (
        derived.interval_ms[0] < 0.7 * published.interval_ms[0]
        and derived.interval_ms[1] > 1.4 * published.interval_ms[1]
    )


def test_thread_speedup_is_sublinear_and_saturates_at_four():
    one, two, four, eight = (estimate_latency(replace(TARGETS["rpi5"], threads=count)).ms for count in (1, 2, 4, 8))
    assert 1.6 < one / two < 2 and 2.5 < one / four < 3.5 and eight == four


def test_float16_latency_equals_float32_latency():
    assert estimate_latency(TARGETS["pixel8"], precision="float16") == estimate_latency(
        TARGETS["pixel8"], precision="float32"
    )


def test_yaml_target_is_simulated_from_core_and_clock():
    Path("devices.yaml").write_text("my-phone:\n  core: Cortex-X1\n  clock_ghz: 1.4\n")
    phone, pixel6 = (api.inspect("mobilenet_v2", target=name) for name in ("my-phone", "pixel6"))
    assert (phone.latency_source, phone.latency_ms) == ("simulated", pytest.approx(2 * pixel6.latency_ms))


@pytest.mark.parametrize("name", ["rpi4", "nonsense"])
def test_unknown_published_device_is_an_error_that_lists_the_names(name):
    Path("devices.yaml").write_text(f"pixel1:\n  published: {name}\n")
    with pytest.raises(api.MobilefitError, match=f"line 2: .*Choose from {', '.join(PUBLISHED_DEVICES)}"):
        find_target("pixel1")


def test_report_names_the_device_whose_latencies_were_borrowed(tiny_checkpoint):
    Path("devices.yaml").write_text("board:\n  published: rpi4_arm64\n")
    api.report([tiny_checkpoint], targets=["board"], precisions=["float32"])
    for page in "comparison.html", "comparison.md":
        assert PUBLISHED_DEVICES["rpi4_arm64"].description in Path(page).read_text()


def test_yaml_published_device_selects_its_core():
    Path("devices.yaml").write_text("pixel1:\n  published: pixel6\n")
    assert estimate_latency(find_target("pixel1")) == estimate_latency(TARGETS["pixel6"])


@parametrize_cost_models
def test_every_op_has_a_positive_cost(target, format, precision):
    builder = Builder()
    x = builder.add_conv("stem", builder.add_node("image", ops.Input((3, 64, 64))), 16, 3, 2)
    unary_ops = [
        *map(ops.Activation, ("sigmoid", "relu", "tanh", "relu6", "hard_swish", "hard_sigmoid", "swish")),
        *(ops.LeakyRelu(0.1), ops.Clip(-1, 1), ops.Softmax(), ops.Pad(1, 1, 1, 1), ops.Shuffle(2), ops.Slice(0, 8)),
        *(ops.MaxPool(kernel=5), ops.AveragePool(kernel=4), ops.Resize(2, 2), ops.Resize(2, 2, "bilinear")),
    ]
    for index, op in enumerate(unary_ops):
        x = builder.add_node(f"op{index}", op, x)
    x = builder.add_conv(
        "grouped", builder.add_depthwise("wide", builder.add_conv("conv", x, 8, 9), 9, 1), 8, 5, groups=2
    )
    gate = builder.add_dense("dense", builder.add_node("pool", ops.GlobalPool(), x), 8)
    for index, op in enumerate((ops.Mul(), ops.Add())):
        x = builder.add_node(f"elementwise{index}", op, x, builder.add_node(f"broadcast{index}", op, x, gate))
    lowered = lower_without_weights(
        builder.to_graph(builder.add_node("concat", ops.Concat(), x, x)),
        create_lowering(format, precision, target.backend),
    )
    node_ms = load_simulated_costs(target, format, precision).predict_node_ms(lowered)
    assert [name for name, ms in node_ms.items() if ms <= 0 and name != "image" and not name.endswith(".gate")] == []


@parametrize_cost_models
def test_removing_16_channels_reduces_latency(target, format, precision):
    costs = load_simulated_costs(target, format, precision)
    lowered = lower_without_weights(
        ZOO["mobilenet_v3_small"].architecture.build(), create_lowering(format, precision, target.backend)
    )
    for group in find_channel_groups(lowered):
        if (width := lowered.shapes[group.name][0]) > 16:
            assert costs.predict_ms(resize_channels(lowered, {group: width - 16})) < costs.predict_ms(lowered)


@pytest.mark.parametrize(
    ("target", "format", "precision"),
    [
        (TARGETS["pixel1"], "onnx", "float32"),
        (replace(TARGETS["pixel1"], delegate="gpu"), "tflite", "float32"),
        (TARGETS["android"], "tflite", "int8"),
        (TARGETS["host"], "tflite", "int8"),
        (TARGETS["ethos-u55"], "tflite", "int8"),
    ],
)
def test_simulation_is_unavailable_without_a_core_or_instruction_rates(target, format, precision):
    assert load_simulated_costs(target, format, precision) is None
