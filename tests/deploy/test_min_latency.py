"""Every architecture family loads and exports with all edits applied and all layers at their minimum width."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from mobilefit.export.runtimes import open_runtime
from mobilefit.networks.channels import slice_channels
from mobilefit.networks.checkpoint import serialize_checkpoint
from mobilefit.networks.edits import apply_edits, find_edits
from mobilefit.networks.zoo import ZOO
from mobilefit.pruning.edit_plan import get_width_step
from mobilefit.pruning.reconstruction import find_prunable_groups
from tests.export.references import assert_close, compute_expected, create_random_inputs
from tests.samples import randomize_all_weights

FAMILIES = (
    *("mobilenet_v1", "mobilenet_v2", "mobilenet_v3_small", "mobilenet_v4_conv_small", "resnet18"),
    *("resnext50_32x4d", "squeezenet1_1", "shufflenet_v1", "shufflenet_v2", "mnasnet_a1", "efficientnet_b0"),
)
EXPORT_SCRIPT = """
import pathlib
from mobilefit import api
for path in pathlib.Path().glob("*.safetensors"):
    api.export(path, target="host", precision="float32", out=path.stem)
"""


def test_minimal_network_of_every_family_reloads_and_exports(tiny_network):
    minimal_graphs = {}
    for name in FAMILIES:
        full_graph = ZOO[name].architecture.build(64, 4)
        graph = apply_edits(full_graph, find_edits(full_graph))
        groups = find_prunable_groups(graph).values()
        graph = slice_channels(
            graph, {group: np.arange(min(get_width_step(group), graph.shapes[group.name][0])) for group in groups}
        )
        minimal_graphs[name] = graph = randomize_all_weights(graph)
        assert graph.macs < 0.5 * full_graph.macs
        network = replace(tiny_network, graph=graph, image_preprocess=replace(tiny_network.preprocess, size=64))
        Path(f"{name}.safetensors").write_bytes(serialize_checkpoint(network))
    subprocess.run([sys.executable, "-c", EXPORT_SCRIPT], check=True)
    for name, graph in minimal_graphs.items():
        inputs = create_random_inputs(graph)
        actual = open_runtime(Path(name, "host", "model.tflite").read_bytes()).run(*inputs)
        assert_close(actual, compute_expected(graph, inputs), 1e-4)
