"""The hashes that stored files contain, as commit 2f01005 computed them."""

from dataclasses import dataclass
from pathlib import Path

import pytest

from mobilefit.deploy.train import TrainingOverrides
from mobilefit.encoding import compute_hash, encode_literal, stored_as
from mobilefit.networks import ops
from mobilefit.networks.checkpoint import load_checkpoint
from mobilefit.networks.graph import Graph, Node
from mobilefit.profilers.tables.store import get_table_path
from mobilefit.profilers.targets import find_target
from mobilefit.profilers.timing import Conditions

FINGERPRINTS = {
    "pixel1": "b354900047c374e5e49398fcb7b5eede2df75698df92e3dafc4cda1199acc080",
    "detector": "bb514769cb300bd8e2de5dfb48183bbcea0d12844c5c2d66107d5337ee06114a",
    "fused/pixel1": "bd832da02e4fe48c25aa2adad0d0b098f628aa1fc3cc92e380e3898512deb3f8",
}


@pytest.mark.parametrize(("directory", "expected"), FINGERPRINTS.items())
def test_network_fingerprint(directory, expected):
    assert load_checkpoint(Path(__file__).parent / directory / "checkpoint.safetensors").fingerprint == expected


def test_graph_fingerprint_with_every_op():
    released_ops = (
        *(ops.Input((3, 4, 4), True), ops.Conv(2, groups=2, dilation=2), ops.Depthwise(clamp=(0.0, 6.0))),
        *(ops.BatchNorm(), ops.Activation("relu"), ops.LeakyRelu(0.1), ops.Clip(None, 1.0), ops.Dropout(0.2)),
        *(ops.Add(), ops.Mul(), ops.Offset(3.0), ops.Softmax(), ops.GlobalPool(), ops.MaxPool(), ops.AveragePool()),
        *(ops.Pad(0, 1, 2, 3), ops.Resize(2.0, 2.0), ops.Concat(), ops.Slice(0, 1), ops.Shuffle(1), ops.Flatten()),
        ops.PerAnchor(4),
    )
    graph = Graph(tuple(Node(f"é{index}", op) for index, op in enumerate(released_ops)), ("é0",))
    assert graph.fingerprint == "a5782de6888ab17ef3aa4a65522a801b50845c9b22bdc3a64f0665f17549c911"


def test_latency_table_file_name():
    conditions = Conditions("Téléphone", "Kryo", "litert", "2.1", "cpu", 1, (2, 3), "script")
    assert get_table_path(find_target("pixel1"), "tflite", "int8", conditions).name == "tflite-int8-c20559f4a8.json"


def test_run_identity_of_the_released_targets():
    names = "host", "pixel1", "pixel2", "pixel3", "pixel6", "android", "rpi4"
    targets = tuple((find_target(name), ("tflite", "int8")) for name in names)
    assert compute_hash(targets) == "976892a69b3a34a11c0097e8aa66fb9b4e63377d00fffbb95d3e94c51e472cdb"


def test_run_identity_of_training_options():
    overrides = TrainingOverrides(2.0, 0.01, True, 3)
    assert compute_hash((overrides,)) == "bafe041b271b53fb351158cf6c9a359b3a9e25923263906d07033432948554af"


def test_encoding_uses_stored_names_only():
    @stored_as("Stored", "first second? _")
    @dataclass
    class Renamed:
        width: int
        height: int = 1
        note: str = ""

    assert encode_literal([Renamed(2, note="excluded"), {"key": (Renamed(2, 3),)}]) == (
        "[Stored(first=2), {'key': (Stored(first=2, second=3),)}]"
    )


def test_encoding_rejects_an_unregistered_record():
    @dataclass
    class Unregistered:
        width: int

    with pytest.raises(TypeError, match="needs @stored_as"):
        compute_hash((Unregistered(1),))
