import re
from pathlib import Path
from random import Random

import pytest

from mobilefit.errors import MobilefitError
from mobilefit.export.lowering import Lowering, lower_graph
from mobilefit.importers.zoo_loading import load_from_architecture, load_from_yaml
from mobilefit.networks.architecture import Architecture
from mobilefit.networks.blocks import Basic, ConvBlock
from mobilefit.networks.composition_yaml import BLOCKS
from mobilefit.networks.model import Model
from tests.export.references import assert_close, compute_expected, create_random_inputs, run_file
from tests.samples import randomize_all_weights

ZOO_DOCS = (Path(__file__).parents[2] / "docs" / "zoo.md").read_text("utf-8")
YAML_EXAMPLE, PYTHON_EXAMPLE = (
    re.search(rf"```{language}\n(.*?)```", ZOO_DOCS, re.DOTALL)[1] for language in ("yaml", "python")
)
ALL_BLOCKS_YAML = """
resolution: 50
classes: [007, no, two words]
stem: {channels: 12, kernel: 3, activation: swish, norm: false}
stages:
  - [{block: shuffle_v1, channels: 24, stride: 2, repeat: 2}, {block: shuffle_v2, channels: 32, stride: 2, repeat: 2}]
  - [{block: separable, channels: 16}, {block: inverted_residual, channels: 16, excite: yes, excite_style: mnasnet}]
  - [{block: fused_inverted, channels: 16, expand: 24}, {block: universal_inverted, channels: 16, first_kernel: 5}]
  - [{block: basic, channels: 24, excite: true}, {block: bottleneck, channels: 32, groups: 2}]
  - [{block: max_pool, ceil_mode: true}, {block: fire, channels: 16}, {block: average_pool}, {block: conv, channels: 8}]
head: {kind: dense, channels: 16}
"""


def load_yaml(content, shapes_only=False):
    Path("net.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_from_yaml(Path("net.yaml"), Model(), shapes_only)


def test_documented_yaml_and_python_build_the_same_network():
    namespace = {}
    exec(PYTHON_EXAMPLE, namespace)
    from_file, from_python = (
        load_yaml(YAML_EXAMPLE),
        load_from_architecture(namespace["network"], Model(resolution=96), False),
    )
    assert (
        from_file.graph.extract_subgraph("head.dropout").fingerprint
        == from_python.graph.extract_subgraph("head.dropout").fingerprint
    )
    assert (from_file.name, from_file.class_count, from_file.trained, from_python.trained) == ("net", 10, False, False)


@pytest.mark.parametrize("format", ["tflite", "onnx"])
def test_all_blocks_export_matches_torch(format):
    assert set(re.findall(r"block: (\w+)", ALL_BLOCKS_YAML)) == set(BLOCKS)
    network, lowering = load_yaml(ALL_BLOCKS_YAML), Lowering(format, "float32")
    assert network.labels == ("007", "no", "two words")
    graph = randomize_all_weights(network.graph)
    inputs = create_random_inputs(graph)
    assert_close(run_file(lower_graph(graph, lowering), lowering, inputs), compute_expected(graph, inputs), 1e-4)


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + YAML_EXAMPLE.replace("\n", " \r\n"),
        f"---\n# comment\n{YAML_EXAMPLE}...\n",
        YAML_EXAMPLE.encode("utf-16"),
    ],
)
def test_yaml_accepts_bom_crlf_document_markers_and_utf16(content):
    assert load_yaml(content).fingerprint == load_yaml(YAML_EXAMPLE).fingerprint


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("block: fire", "block: fier", "line 6.*Did you mean 'fire'"),
        ("groups: 4", "group: 4", "line 8.*Did you mean 'groups'"),
        ("groups: 4", "groups: 5", "stage3.block1: 5 groups must divide"),
        ("expand_ratio: 4", "expand: 4", "line 5.*write `expand_ratio: 4`"),
        ("fire, channels: 64", "fire", "line 6.*needs `channels:`"),
        ("kernel: 3", "kernel: 0", "line 3.*kernel must be"),
        ("dropout: 0.1", "dropout: '0,1'", "line 9.*with a decimal point"),
        ("  - {block: bottleneck", "\t- {block: bottleneck", "Indent with spaces"),
        ("max_pool", "max_pool, repeat: 9", "larger resolution"),
        ("repeat: 2", "repeat: 1000", "limit of 1000 blocks"),
        ("fire, channels: 64", "basic, channels: 16384, repeat: 9", "parameters are over the limit"),
        pytest.param("classes: 10", "#" * 200_001, "too large", id="huge"),
        pytest.param(YAML_EXAMPLE, "", "needs `stem:`", id="empty"),
    ],
)
def test_yaml_error_names_line_and_cause(old, new, message):
    with pytest.raises(MobilefitError, match=rf"(?s)net\.yaml.*{message}"):
        load_yaml(YAML_EXAMPLE.replace(old, new))


@pytest.mark.parametrize(
    ("stages", "message"),
    [((Basic(8),), "tuple of blocks"), (((Basic(8.5),),), "an integer"), (((ConvBlock(8, 3),),), "activation must")],
)
def test_python_architecture_error_names_cause(stages, message):
    with pytest.raises(MobilefitError, match=message):
        load_from_architecture(Architecture(ConvBlock(8), stages), Model(), False)


def test_yaml_fuzzing_raises_only_mobilefit_error():
    rng, tokens, built_count = Random(0), re.split(r"(\w+)", ALL_BLOCKS_YAML), 0
    for _ in range(80):
        mutated_tokens = list(tokens)
        mutated_tokens[rng.randrange(len(mutated_tokens))] = rng.choice(
            [*tokens, "0", "1", "~", "[]", "{}", "*a", "-1"]
        )
        try:
            graph = load_yaml("".join(mutated_tokens), shapes_only=True).graph
        except MobilefitError:
            continue
        built_count += 1
        assert len(graph.shapes[graph.outputs[0]]) == 1
    assert built_count
