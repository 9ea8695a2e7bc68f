"""torchvision and timm state dicts, compared with torch modules that are built independently of the zoo."""

import argparse
import json
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from mobilefit.errors import MobilefitError
from mobilefit.importers import timm_hub
from mobilefit.importers.zoo_loading import load_from_hub, load_from_zoo
from mobilefit.networks.model import Model
from mobilefit.networks.zoo import ZOO
from mobilefit.networks.zoo.entry import TorchvisionCheckpoint
from mobilefit.storage import hash_file
from tests.export.references import assert_close, compute_expected, create_random_inputs

WEIGHTS_PATH = Path("weights.pth")
PRETRAINED_CFG = {
    "input_size": [3, 64, 64],
    "crop_pct": 0.9,
    "interpolation": "bilinear",
    "mean": [0.1] * 3,
    "std": [0.2] * 3,
}


class BasicBlock(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        stride = out_channels // in_channels
        self.conv1, self.bn1 = (
            nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False),
            nn.BatchNorm2d(out_channels),
        )
        self.conv2, self.bn2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False), nn.BatchNorm2d(out_channels)
        shortcut = nn.Conv2d(in_channels, out_channels, 1, stride, bias=False), nn.BatchNorm2d(out_channels)
        self.downsample = nn.Sequential(*shortcut[: 2 * (stride > 1)])

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def make_sequential(**modules):
    model = nn.Sequential()
    for name, module in modules.items():
        model.add_module(name, module)
    return model


@pytest.fixture(scope="module")
def resnet():
    """ResNet-18 at an eighth of its width."""
    torch.manual_seed(0)
    stem = {"conv1": nn.Conv2d(3, 8, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(8), "relu": nn.ReLU()}
    widths = enumerate([(8, 8), (8, 16), (16, 32), (32, 64)], 1)
    stages = {
        f"layer{number}": nn.Sequential(BasicBlock(in_width, out_width), BasicBlock(out_width, out_width))
        for number, (in_width, out_width) in widths
    }
    head = {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(64, 3)}
    model = make_sequential(**stem, maxpool=nn.MaxPool2d(3, 2, 1), **stages, **head)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            nn.init.uniform_(module.weight, 0.5, 1.5)
            nn.init.normal_(module.bias, 0, 0.3)
    model(torch.randn(8, 3, 64, 64))
    return model.eval().requires_grad_(False)


def load_zoo_network(name="resnet18", width=0.125, resolution=64, weights=WEIGHTS_PATH):
    return load_from_zoo(name, Model(name, width, resolution, weights), shapes_only=False)


def assert_same_logits(network, module):
    inputs = create_random_inputs(network.graph)
    assert_close(compute_expected(network.graph, inputs), [module(torch.tensor(inputs[0])).detach().numpy()], 1e-4)


def can_load_legacy_format_safely():
    torch.save({}, "old.pth", _use_new_zipfile_serialization=False)
    try:
        return torch.load("old.pth", weights_only=True) == {}
    except pickle.UnpicklingError:
        return False


def add_prefix(state, prefix):
    return {prefix + key: value for key, value in state.items()}


def make_zero_state_dict(name, library):
    graph = ZOO[name].get_architecture(0.25).build(classes=3)
    keys = getattr(ZOO[name], library).key_names(graph)
    return {
        f"{keys[node.name]}.{role}": torch.zeros(weight.shape)
        for node in graph.nodes
        for role, weight in node.weights.items()
    }


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"state_dict": add_prefix(state, "module."), "epoch": 3, "args": argparse.Namespace(lr=0.1)},
        lambda state: {"model": add_prefix(state, "_orig_mod.backbone."), "optimizer": {"state": {}}},
        lambda state: {key.replace("fc.", "fc.1."): value.double() for key, value in state.items()},
    ],
    ids=["plain", "timm checkpoint", "compiled", "dropout before classifier"],
)
@pytest.mark.parametrize("zipped", [True, False])
def test_state_dict_reproduces_logits_with_unknown_preprocessing(resnet, wrap, zipped):
    torch.save(wrap(resnet.state_dict()), WEIGHTS_PATH, _use_new_zipfile_serialization=zipped)
    if not zipped and not can_load_legacy_format_safely():
        with pytest.raises(MobilefitError, match=r"before torch 1\.6"):
            load_zoo_network()
        torch.save(torch.load(WEIGHTS_PATH, weights_only=False), WEIGHTS_PATH)
    network = load_zoo_network()
    assert_same_logits(network, resnet)
    assert (network.trained, network.knows_preprocess, network.labels) == (True, False, ())


@pytest.mark.parametrize("resolution", [96, 224, 288])
def test_vgg_matches_torchvision_at_any_resolution(resolution):
    torch.manual_seed(0)
    features, in_channels = [], 3
    for stage in [8], [16], [32, 32], [64, 64], [64, 64]:
        for width in stage:
            features += [nn.Conv2d(in_channels, width, 3, padding=1), nn.ReLU()]
            nn.init.kaiming_normal_(features[-2].weight)
            in_channels = width
        features.append(nn.MaxPool2d(2))
    hidden = [layer for fan_in in (64 * 49, 512) for layer in (nn.Linear(fan_in, 512), nn.ReLU(), nn.Dropout())]
    pool, classifier = nn.AdaptiveAvgPool2d(7), nn.Sequential(*hidden, nn.Linear(512, 5))
    vgg = make_sequential(
        features=nn.Sequential(*features), pool=pool, flatten=nn.Flatten(), classifier=classifier
    ).eval()
    torch.save(vgg.state_dict(), WEIGHTS_PATH)
    assert_same_logits(load_zoo_network("vgg11", resolution=resolution), vgg)


def test_torchvision_mobilenet_v3_uses_torchvision_epsilon():
    torch.save(make_zero_state_dict("mobilenet_v3_small", "torchvision"), WEIGHTS_PATH)
    assert load_zoo_network("mobilenet_v3_small", 0.25).graph["stem.conv.norm"].op.epsilon == 1e-3


def test_published_torchvision_file_is_identified_by_hash(resnet, monkeypatch):
    torch.save(resnet.state_dict() | {"fc.weight": torch.zeros(1000, 64), "fc.bias": torch.zeros(1000)}, WEIGHTS_PATH)
    assert load_zoo_network().labels == ()
    entry, file = ZOO["resnet18"], TorchvisionCheckpoint(f"resnet18-{hash_file(WEIGHTS_PATH)[:8]}", 232)
    monkeypatch.setitem(ZOO, "resnet18", replace(entry, torchvision=replace(entry.torchvision, files=(file,))))
    network = load_zoo_network()
    assert (network.knows_preprocess, network.preprocess.crop_pct, network.labels[0]) == (True, 224 / 232, "tench")


class CodeExecutingPickle:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        ({"state_dict": CodeExecutingPickle()}, "could run code"),
        (nn.Linear(1, 1), "could run code"),
        ({"epoch": 3}, "no tensors"),
        ({"conv1.weight": torch.zeros(1).half().expand(2_000_000_000)}, "over the limit"),
        ({"conv1.weight": torch.zeros(3).to_sparse()}, "sparse"),
    ],
)
def test_invalid_torch_file_is_rejected_without_running_code(payload, message):
    torch.save(payload, WEIGHTS_PATH)
    with pytest.raises(MobilefitError, match=message):
        load_zoo_network()
    assert not Path("ran").exists()


def test_truncated_torch_file_is_rejected(resnet):
    torch.save(resnet.state_dict(), WEIGHTS_PATH)
    WEIGHTS_PATH.write_bytes(WEIGHTS_PATH.read_bytes()[:5000])
    with pytest.raises(MobilefitError, match="damaged"):
        load_zoo_network()


@pytest.fixture
def hub_config_writer(monkeypatch):
    """Mock the Hub with a TensorFlow MobileNetV3 in the working directory, and return a writer of its config."""

    def write_config(**config):
        config = {"architecture": "tf_mobilenetv3_small_025", "pretrained_cfg": PRETRAINED_CFG} | config
        Path("config.json").write_text(json.dumps(config))

    save_file(make_zero_state_dict("tf_mobilenet_v3_small", "timm"), "model.safetensors")
    monkeypatch.setattr(timm_hub, "download_file", lambda _, names=("model.safetensors",): Path(names[0]))
    return write_config


def test_hub_config_sets_architecture_width_preprocessing_and_labels(hub_config_writer):
    hub_config_writer(label_names=["a", "b", "c"])
    network = load_from_hub("hf:someone/birds", Model())
    assert (network.name, network.labels) == ("tf_mobilenet_v3_small x0.25", ("a", "b", "c"))
    assert (network.preprocess.mean, network.graph.shapes["image"]) == ((0.1,) * 3, (3, 64, 64))
    hub_config_writer()
    assert load_from_hub("hf:someone/birds", Model()).labels == ()


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("hf:someone/birds", {"architecture": "vit_base_patch16_224"}, "not in the zoo"),
        ("hf:someone/birds", {"model_args": {"act_layer": "gelu"}}, "changes the network's act_layer"),
        ("hf:someone/birds", {"pretrained_cfg": None}, "not a timm config"),
        ("hf:../birds", {}, "hf:owner/name"),
    ],
)
def test_unsupported_hub_model_is_rejected(hub_config_writer, name, config, message):
    hub_config_writer(**config)
    with pytest.raises(MobilefitError, match=message):
        load_from_hub(name, Model())


def test_tensorflow_weights_are_rejected_for_symmetric_padding_network(hub_config_writer):
    hub_config_writer()
    with pytest.raises(MobilefitError, match="Pass tf_mobilenet_v3_small as the model"):
        load_zoo_network("mobilenet_v3_small", 0.25, weights="model.safetensors")
