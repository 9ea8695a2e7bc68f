"""Loading the MODEL argument and its options, with local weights in timm's layout."""

import json
from collections import OrderedDict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from mobilefit.errors import MobilefitError
from mobilefit.importers import timm_hub
from mobilefit.importers.loading import load_network
from mobilefit.networks.model import Model
from mobilefit.networks.zoo import ZOO
from mobilefit.storage import hash_file
from tests import samples
from tests.export.references import assert_close, compute_expected, create_random_inputs

WEIGHTS_PATH = Path("model.safetensors")
PRETRAINED_CONFIG = {
    "input_size": [3, 64, 64],
    "crop_pct": 0.9,
    "interpolation": "bilinear",
    "mean": [0.1] * 3,
    "std": [0.2] * 3,
}


def build_sequential(**modules):
    return nn.Sequential(OrderedDict(modules))


def build_timm_mobilenet_v1():
    """MobileNetV1 at width 0.25 with three classes and timm's module names, built independently of the zoo."""

    def build_separable_block(in_channels, out_channels, stride):
        return build_sequential(
            conv_dw=nn.Conv2d(in_channels, in_channels, 3, stride, 1, groups=in_channels, bias=False),
            bn1=nn.BatchNorm2d(in_channels),
            act1=nn.ReLU6(),
            conv_pw=nn.Conv2d(in_channels, out_channels, 1, bias=False),
            bn2=nn.BatchNorm2d(out_channels),
            act2=nn.ReLU6(),
        )

    torch.manual_seed(0)
    stages = [
        nn.Sequential(
            build_separable_block(width // 2, width, 1 if width == 16 else 2),
            *(build_separable_block(width, width, 1) for _ in range(repeat_count)),
        )
        for width, repeat_count in zip((16, 32, 64, 128, 256), (0, 1, 1, 5, 1), strict=True)
    ]
    model = build_sequential(
        conv_stem=nn.Conv2d(3, 8, 3, 2, 1, bias=False),
        bn1=nn.BatchNorm2d(8),
        act1=nn.ReLU6(),
        blocks=nn.Sequential(*stages),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        classifier=nn.Linear(256, 3),
    )
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            nn.init.uniform_(module.weight, 0.5, 1.5)
            nn.init.uniform_(module.bias, 0, 1)
    model(3 * torch.randn(8, 3, 64, 64))
    return model.eval().requires_grad_(False)


@pytest.fixture(scope="module")
def torch_model():
    return build_timm_mobilenet_v1()


@pytest.fixture
def state_dict(torch_model):
    save_file(torch_model.state_dict(), WEIGHTS_PATH)
    write_config(label_names=["a", "b", "c"])
    return dict(torch_model.state_dict())


def write_config(pretrained_config=PRETRAINED_CONFIG, **fields):
    Path("config.json").write_text(json.dumps({"pretrained_cfg": pretrained_config, **fields}))


def load_local_weights(name="mobilenet_v1", width=0.25, **options):
    return load_network(Model(name, width, weights=WEIGHTS_PATH, **options))


def test_load_network_local_weights_reproduce_torch_logits_and_config_preprocessing(torch_model, state_dict):
    network = load_local_weights()
    inputs = create_random_inputs(network.graph)
    assert_close(compute_expected(network.graph, inputs), [torch_model(torch.tensor(inputs[0])).numpy()], 1e-4)
    assert network.labels == ("a", "b", "c")
    assert tuple(vars(network.preprocess).values()) == (64, 0.9, "bilinear", (0.1,) * 3, (0.2,) * 3)


def test_load_network_options_override_config(state_dict):
    network = load_local_weights(resolution=96, mean=(0.3, 0.4, 0.5))
    assert (network.graph.shapes["image"], network.preprocess.size) == ((3, 96, 96), 96)
    assert (network.preprocess.mean, network.preprocess.std) == ((0.3, 0.4, 0.5), (0.2,) * 3)


def test_load_network_accepts_label_names_keyed_by_index(state_dict):
    write_config(label_names={"2": "c", "0": "a", "1": "b"})
    assert load_local_weights().labels == ("a", "b", "c")


def test_load_network_without_config_requires_labels_and_normalization(state_dict):
    Path("config.json").unlink()
    with pytest.raises(MobilefitError, match=r"3 unnamed classes.*labels='FILE'"):
        load_local_weights()
    Path("labels.txt").write_text("x\ny\nz\n")
    assert load_local_weights(labels="labels.txt").labels == ("x", "y", "z")
    with pytest.raises(MobilefitError, match="`mean` and `std`"):
        load_local_weights(labels="labels.txt").require_preprocess()
    normalized = load_local_weights(labels="labels.txt", mean=(0, 0, 0), std=(1, 1, 1))
    assert (normalized.knows_preprocess, normalized.preprocess.std) == (True, (1, 1, 1))


def test_load_network_identifies_pretrained_file_by_digest(state_dict, monkeypatch):
    Path("config.json").unlink()
    Path("labels.txt").write_text("x\ny\nz\n")
    entry = ZOO["mobilenet_v1"]
    checkpoint = replace(entry.pretrained[0], preprocess=samples.PREPROCESS, digest=hash_file(Path(WEIGHTS_PATH))[:16])
    monkeypatch.setitem(ZOO, "mobilenet_v1", replace(entry, pretrained=(*entry.pretrained, checkpoint)))
    network = load_local_weights(labels="labels.txt")
    assert (network.knows_preprocess, network.preprocess) == (True, samples.PREPROCESS)


def test_load_network_rejects_config_of_other_architecture(state_dict):
    write_config(architecture="mobilenetv1_100h", label_names=["a", "b", "c"])
    with pytest.raises(MobilefitError, match="is for mobilenetv1_100h, not mobilenet_v1"):
        load_local_weights()


@pytest.mark.parametrize(
    "pretrained_config",
    [None, {}, PRETRAINED_CONFIG | {"interpolation": "random"}, PRETRAINED_CONFIG | {"mean": [0.5]}],
)
def test_load_network_rejects_invalid_config(state_dict, pretrained_config):
    write_config(pretrained_config)
    with pytest.raises(MobilefitError, match=r"config\.json is not a timm config"):
        load_local_weights()


def test_load_network_converts_float16_weights_to_float32(state_dict):
    save_file({key: value.half() for key, value in state_dict.items()}, WEIGHTS_PATH)
    weight = load_local_weights().graph["stem.conv"].weights["weight"]
    assert weight.dtype == np.float32
    np.testing.assert_array_equal(weight, state_dict["conv_stem.weight"].half())


@pytest.mark.parametrize(("name", "width"), [("mobilenet_v1", 0.5), ("mobilenet_v2", 0.25), ("mobilenet_v3_small", 1)])
def test_load_network_rejects_weights_of_other_width_or_model(state_dict, name, width):
    with pytest.raises(MobilefitError, match=r"does not fit.*`width`"):
        load_local_weights(name, width)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"bn1.bias": None}, "missing key bn1.bias"),
        ({"aux.weight": torch.zeros(1)}, "unexpected key aux.weight"),
        ({"bn1.bias": torch.full((8,), torch.nan)}, "NaN.*bn1.bias"),
        ({"bn1.running_var": -torch.ones(8)}, "bn1.running_var"),
    ],
)
def test_load_network_names_missing_unexpected_or_invalid_tensor(state_dict, overrides, message):
    save_file({key: value for key, value in (state_dict | overrides).items() if value is not None}, WEIGHTS_PATH)
    with pytest.raises(MobilefitError, match=message):
        load_local_weights()


@pytest.mark.parametrize(
    "content",
    [
        "007\ngreat, white\ncafé\n猫",
        "\ufeff007\r\ngreat, white\r\ncafé\r\n猫\r\n\r\n",
        "007\rgreat, white\rcafé\r猫\r",
        "\n  007 \n\ngreat,\u00a0white\t\ncafé\n猫\n",
    ],
)
def test_load_network_normalizes_label_whitespace_and_line_endings(tiny_checkpoint, content):
    Path("labels.txt").write_bytes(content.encode())
    network = load_network(Model(tiny_checkpoint, labels=Path("labels.txt")))
    assert network.labels == ("007", "great, white", "café", "猫")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"background\na\nb\nc\nd\n", "names 5 classes, but the model has 4"),
        (b"a,b,c,d", "one name per line"),
        (b"", "names 0 classes"),
        ("a\nb\nc\nd".encode("utf-16"), "not UTF-8"),
        ("a\nb\nc\nd".encode("utf-16-le"), "not UTF-8"),
        ("a\nb\nc\né".encode("cp1252"), "not UTF-8"),
        (b"a" * 10_000_001, "too large"),
    ],
    ids=["background", "commas", "empty", "utf-16", "utf-16 with no BOM", "cp1252", "huge"],
)
def test_load_network_rejects_invalid_labels_file(tiny_checkpoint, content, message):
    Path("labels.txt").write_bytes(content)
    with pytest.raises(MobilefitError, match=message):
        load_network(Model(tiny_checkpoint, labels=Path("labels.txt")))


def test_load_network_random_weights_are_seeded_and_marked_untrained():
    first, second = (load_network(Model("mobilenet_v2", 0.35, weights="none")) for _ in range(2))
    assert (first.fingerprint, first.trained) == (second.fingerprint, False)


@pytest.mark.parametrize("name", ["mobilenet_v2", "mobilenet_v3_large", "mobilenet_v3_small"])
def test_load_network_pretrained_weights_classify_sample_image(name):
    from sklearn.datasets import images

    from mobilefit.data.images import load_batch

    try:
        timm_hub.download_file(ZOO[name].pretrained[0].repository)
    except MobilefitError as error:
        pytest.skip(str(error))
    network = load_network(Model(name))
    pixels = load_batch([Path(images.__file__).with_name("china.jpg")], network.preprocess)
    (logits,) = compute_expected(network.graph, [network.preprocess.normalize(pixels)])
    assert "palace" in [network.labels[index] for index in np.argsort(-logits[0])[:5]]
