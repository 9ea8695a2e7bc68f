import numpy as np
import pytest

from mobilefit.errors import MobilefitError
from mobilefit.importers.zoo_loading import load_from_zoo
from mobilefit.networks import ops
from mobilefit.networks.blocks import Bottleneck, ConvBlock, round_channels
from mobilefit.networks.builder import Builder
from mobilefit.networks.initialization import initialize_weights
from mobilefit.networks.model import Model
from mobilefit.networks.zoo import MOBILENETS, ZOO
from tests.export.references import compute_expected, create_random_inputs


def count_millions(name, width=1.0, resolution=224):
    graph = ZOO[name].get_architecture(width).build(resolution)
    return graph.macs / 1e6, graph.params / 1e6


def approx_published(value, precision):
    """Match `value` within 3%, plus half of the `precision` that it was rounded to."""
    return pytest.approx(value, abs=0.03 * value + precision / 2)


# The MobileNet papers, and for the minimalistic model the README of tensorflow/models' slim/nets/mobilenet.
@pytest.mark.parametrize(
    ("name", "width", "macs", "params"),
    [
        ("mobilenet_v1", 1, 569, 4.2),
        ("mobilenet_v2", 1, 300, 3.4),
        ("mobilenet_v3_large", 1, 219, 5.4),
        ("mobilenet_v3_large", 0.75, 155, 4.0),
        ("mobilenet_v3_small", 1, 56, 2.5),
        ("mobilenet_v3_small", 0.75, 44, 2.0),
        ("mobilenet_v3_large_minimalistic", 1, 209, 3.9),
    ],
)
def test_mobilenet_macs_and_params_match_papers(name, width, macs, params):
    assert count_millions(name, width) == (approx_published(macs, 1), approx_published(params, 0.1))


def test_small_minimalistic_params_match_published_value():
    """The README's 65M MACs are not comparable: it also gives 66M for V3-Small, where the paper gives 56M."""
    macs, params = count_millions("mobilenet_v3_small_minimalistic")
    assert params == approx_published(2.0, 0.1)
    assert macs < count_millions("mobilenet_v3_small")[0]


# The MobileNetV2 table of the same README, which rounds MACs down.
@pytest.mark.parametrize(
    ("width", "params", "macs_by_resolution"),
    [
        (1.4, 6.06, {224: 582}),
        (1.0, 3.47, {224: 300, 192: 221, 128: 99, 96: 56}),
        (0.75, 2.61, {224: 209, 192: 153, 128: 69, 96: 39}),
        (0.5, 1.95, {224: 97, 192: 71, 128: 32, 96: 18}),
        (0.35, 1.66, {224: 59, 192: 43, 128: 20, 96: 11}),
    ],
)
def test_mobilenet_v2_macs_and_params_match_published_table(width, params, macs_by_resolution):
    for resolution, macs in macs_by_resolution.items():
        assert count_millions("mobilenet_v2", width, resolution) == (
            approx_published(macs + 0.5, 1),
            approx_published(params, 0.01),
        )


# timm's results/results-imagenet.csv.
@pytest.mark.parametrize(
    ("name", "params"),
    [("mobilenet_v1", 4.23), ("mobilenet_v2", 3.50), ("mobilenet_v3_large", 5.48), ("mobilenet_v3_small", 2.54)],
)
def test_param_counts_match_timm(name, params):
    assert round(count_millions(name)[1], 2) == params


@pytest.mark.parametrize("name", MOBILENETS)
@pytest.mark.parametrize(("width", "resolution"), [(0.1, 32), (0.6, 97), (4, 1024)])
def test_mobilenets_build_with_aligned_channels_at_any_width(name, width, resolution):
    graph = ZOO[name].architecture.scale_width(width).build(resolution, 7)
    assert graph.shapes[graph.outputs[0]] == (7,)
    assert [node.name for node in graph.nodes if graph.shapes[node.name][0] % 8] == [
        "image",
        "head.classifier",
        "head.logits",
    ]


@pytest.mark.parametrize("name", [name for name in ZOO if name.endswith("minimalistic")])
def test_minimalistic_models_use_only_relu_and_small_kernels(name):
    graph_ops = [node.op for node in ZOO[name].architecture.build().nodes]
    assert {op.kind for op in graph_ops if isinstance(op, ops.Activation)} == {"relu"}
    assert {(op.kernel, op.padding) for op in graph_ops if isinstance(op, ops.Convolution)} == {(1, 0), (3, "same")}
    assert ops.Mul() not in graph_ops


def test_round_channels_rounds_down_by_at_most_10_percent():
    assert [round_channels(channels) for channels in (1, 8.4, 11.2, 18, 20, 34, 100)] == [8, 8, 16, 24, 24, 32, 104]


# The `_ops` and `num_params` that torchvision 0.29 records for its weights.
@pytest.mark.parametrize(
    ("name", "width", "giga_macs", "params"),
    [
        ("alexnet", 1, 0.714, 61100840),
        ("efficientnet_b0", 1, 0.386, 5288548),
        ("mnasnet_b1", 0.5, 0.104, 2218512),
        ("mnasnet_b1", 1, 0.314, 4383312),
        ("mnasnet_b1", 1.3, 0.526, 6282256),
        ("resnet18", 1, 1.814, 11689512),
        ("resnet34", 1, 3.664, 21797672),
        ("resnet50", 1, 4.089, 25557032),
        ("resnet101", 1, 7.801, 44549160),
        ("resnet152", 1, 11.514, 60192808),
        ("resnext50_32x4d", 1, 4.23, 25028904),
        ("resnext101_32x8d", 1, 16.414, 88791336),
        ("shufflenet_v2", 0.5, 0.04, 1366792),
        ("shufflenet_v2", 1, 0.145, 2278604),
        ("shufflenet_v2", 1.5, 0.296, 3503624),
        ("shufflenet_v2", 2, 0.583, 7393996),
        ("squeezenet1_0", 1, 0.819, 1248424),
        ("squeezenet1_1", 1, 0.349, 1235496),
        ("vgg11", 1, 7.609, 132863336),
        ("vgg13_bn", 1, 11.308, 133053736),
        ("vgg16", 1, 15.47, 138357544),
        ("vgg19_bn", 1, 19.632, 143678248),
    ],
)
def test_macs_and_params_match_torchvision(name, width, giga_macs, params):
    graph = ZOO[name].get_architecture(width).build()
    assert (round(graph.macs / 1e9, 3), graph.params) == (giga_macs, params)


def test_bottleneck_has_17_144ths_of_a_full_convolutions_macs():
    def count_block_macs(block):
        builder = Builder()
        return builder.to_graph(block.build(builder, builder.add_node("features", ops.Input((2048, 7, 7))))).macs

    assert count_block_macs(ConvBlock(2048, kernel=3)) * 17 == count_block_macs(Bottleneck(2048, inner=512)) * 144


@pytest.mark.parametrize("name", sorted(ZOO.keys() - MOBILENETS.keys()))
def test_other_networks_build_at_any_width(name):
    for width, resolution in (0.1, 64), (0.6, 97), (4, 224):
        graph = ZOO[name].get_architecture(width).build(resolution, 7)
        assert graph.shapes[graph.outputs[0]] == (7,)


@pytest.mark.parametrize("name", ZOO)
def test_key_mappers_give_each_layer_a_unique_key(name):
    graph = ZOO[name].architecture.build()
    layers = [node.name for node in graph.nodes if node.weights]
    for library in filter(None, (ZOO[name].timm, ZOO[name].torchvision)):
        keys = library.key_names(graph)
        assert len({keys[layer] for layer in layers}) == len(layers)


@pytest.mark.parametrize("name", ["resnet152", "seresnext50_32x4d", "vgg19", "squeezenet1_1", "shufflenet_v1"])
def test_initialize_weights_keeps_activation_rms_near_one(name):
    graph = initialize_weights(ZOO[name].get_architecture(0.25).build(64, 10))
    features = graph.extract_subgraph(graph["head.classifier"].inputs[0])
    inputs = [np.random.default_rng(0).standard_normal(create_random_inputs(graph)[0].shape, np.float32)]
    assert 0.1 < np.sqrt(np.mean(compute_expected(features, inputs)[0] ** 2)) < 10


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Model("alexnet", resolution=32, weights="none"), "larger resolution"),
        (Model("vgg16", resolution=1024, weights="none"), "parameters are over the limit"),
        (Model("squeezenet1_1"), r"squeezenet1_1-b8a52dc0\.pth and pass weights='PATH'"),
        (Model("shufflenet_v1"), "Pass weights='none'"),
    ],
)
def test_from_zoo_rejects_unavailable_model_with_hint(model, message):
    with pytest.raises(MobilefitError, match=message):
        load_from_zoo(model.name, model, shapes_only=False)
