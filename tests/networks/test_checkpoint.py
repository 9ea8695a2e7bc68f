import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from mobilefit.errors import MobilefitError
from mobilefit.importers.loading import load_network
from mobilefit.networks.channels import find_channel_groups, slice_channels
from mobilefit.networks.checkpoint import load_checkpoint, serialize_checkpoint
from mobilefit.networks.model import Model
from mobilefit.networks.zoo import ZOO

FILE = Path("network.safetensors")


def assert_round_trip(network):
    FILE.write_bytes(serialize_checkpoint(network))
    loaded = load_checkpoint(FILE)
    assert (loaded.fingerprint, loaded.name, loaded.trained) == (network.fingerprint, network.name, network.trained)
    assert [(entry.stage, entry.block) for entry in loaded.graph.nodes] == [
        (entry.stage, entry.block) for entry in network.graph.nodes
    ]


@pytest.mark.parametrize("name", ZOO)
def test_zoo_networks_round_trip(name):
    assert_round_trip(load_network(Model(name, width=0.25, weights="none")))


def test_pruned_widths_unicode_labels_and_pixel_input_round_trip(tiny_network):
    graph = slice_channels(
        tiny_network.graph, {group: np.array([4, 1, 2]) for group in find_channel_groups(tiny_network.graph)}
    )
    assert_round_trip(
        replace(tiny_network, graph=graph, labels=("007", "猫", 'a "b"\n', "\udce9")).embed_normalization()
    )


def assert_rejected(match):
    with pytest.raises(MobilefitError, match=match) as error_info:
        load_checkpoint(FILE)
    assert str(FILE) in str(error_info.value)
    assert "\n" not in str(error_info.value)


@pytest.mark.parametrize("length", [0, 5, 300, -1])
def test_truncated_file_is_rejected(tiny_checkpoint, length):
    FILE.write_bytes(tiny_checkpoint.read_bytes()[:length])
    assert_rejected("Cannot read")


def test_state_dict_error_suggests_weights_option():
    save_file({"conv_stem.weight": np.zeros(3, np.float32)}, FILE)
    assert_rejected("pass weights=")


def write_edited_checkpoint(checkpoint, header_edit=lambda header: None, **tensors):
    with safe_open(checkpoint, "numpy") as file:
        header = json.loads(file.metadata()["mobilefit"])
    header_edit(header)
    save_file(load_file(checkpoint) | tensors, FILE, {"mobilefit": json.dumps(header)})


def test_newer_format_version_is_reported_before_other_errors(tiny_checkpoint):
    write_edited_checkpoint(tiny_checkpoint, lambda header: header.update(format_version=99, nodes=None))
    assert_rejected("Upgrade mobilefit")


@pytest.mark.parametrize(
    ("node", "change"),
    [
        ("image", {"attributes": {"shape": [3, 40, 40]}}),
        ("image", {"attributes": {"shape": [3, 32.0, 32.0]}}),
        ("stem.conv", {"op": "Softmax"}),
        ("stem.conv", {"inputs": []}),
        ("stem.conv", {"inputs": ["head.logits"]}),
        ("stem.conv", {"weights": []}),
        ("stem.conv", {"block": 7}),
        *(
            ("stem.conv", {"attributes": {"channels": 16, "kernel": 3, "stride": 2, "padding": 1} | override})
            for override in (
                {"stride": 0},
                {"stride": 1.5},
                {"kernel": 5},
                {"channels": 24},
                {"padding": "valid"},
                {"padding": -1},
                {"padding": 10**9},
                {"clamp": [-1, 1]},
                {"dilation": 0},
                {"groups": 2},
                {"stencil": 2},
            )
        ),
        ("stem.conv.norm", {"attributes": {"epsilon": "small"}}),
        ("stem.conv.norm", {"attributes": None}),
        ("stem.conv.norm", {"weights": ["weight", "bias"]}),
        ("stem.conv.hard_swish", {"attributes": {"kind": "gelu"}}),
        ("stage2.block2.skip", {"inputs": ["stage2.block1.project"]}),
        ("stage2.block2.skip", {"inputs": ["stage2.block1.project", "stem.conv"]}),
        ("stage3.block1.gated", {"inputs": ["stage3.block1.depthwise", "stage3.block1.squeeze"]}),
        ("head.dropout", {"name": "head.pool"}),
        *(
            ("head.dropout", {"op": op, "attributes": attributes})
            for op, attributes in (
                ("Shuffle", {"groups": 5}),
                ("Slice", {"start": 8, "stop": 104}),
                ("Clip", {"low": 2, "high": 1}),
                ("Pad", {"top": -1, "bottom": 1, "left": 0, "right": 0}),
                ("Resize", {"height_factor": 1, "width_factor": 1, "mode": "cubic"}),
                ("MaxPool", {"kernel": 2}),
            )
        ),
    ],
    ids=str,
)
def test_inconsistent_node_is_rejected(tiny_checkpoint, node, change):
    write_edited_checkpoint(
        tiny_checkpoint, lambda header: next(entry for entry in header["nodes"] if entry["name"] == node).update(change)
    )
    assert_rejected("is damaged")


@pytest.mark.parametrize(
    "edit",
    [
        lambda header: header.clear(),
        lambda header: header.update(nodes=[]),
        lambda header: header.update(outputs=["absent"]),
        lambda header: header.update(format_version="1"),
        lambda header: header.update(labels=["only one"]),
        lambda header: header.update(labels=[0, 1, 2, 3]),
        lambda header: header["preprocess"].update(size=64),
        lambda header: header["preprocess"].update(crop_pct=0),
        lambda header: header["preprocess"].update(interpolation="nearest"),
        lambda header: header["preprocess"].update(mean=[0.5]),
        lambda header: header["preprocess"].update(std=[1, 0, 1]),
    ],
)
def test_inconsistent_header_is_rejected(tiny_checkpoint, edit):
    write_edited_checkpoint(tiny_checkpoint, edit)
    assert_rejected("damaged")


@pytest.mark.parametrize(
    ("key", "tensor"),
    [
        ("stem.conv:weight", np.zeros((16, 4, 3, 3), np.float32)),
        ("stem.conv:weight", np.zeros((16, 3, 3, 3), np.int8)),
        ("stem.conv.norm:bias", np.zeros(1, np.float32)),
        ("stem.conv.norm:bias", np.full(16, np.nan, np.float32)),
        ("stem.conv.norm:running_var", np.full(16, -1, np.float32)),
    ],
)
def test_invalid_tensor_error_names_its_node(tiny_checkpoint, key, tensor):
    write_edited_checkpoint(tiny_checkpoint, **{key: tensor})
    assert_rejected("is damaged.*stem.conv")
