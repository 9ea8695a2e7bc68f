from itertools import product
from pathlib import Path

import pytest

from mobilefit.errors import MobilefitError
from mobilefit.export.lowering import Lowering, lower_graph
from mobilefit.networks.architecture import Architecture, Head
from mobilefit.networks.blocks import ConvBlock, InvertedResidual
from mobilefit.networks.zoo import ZOO
from mobilefit.profilers.costs import import_tables, load_cost_model
from mobilefit.profilers.tables.importing import read_blocks
from mobilefit.profilers.targets import load_built_in_targets

ANDROID = load_built_in_targets()["android"]
FLOAT = Lowering("tflite", "float32")
NOTE10_DIRECTORY = Path(__file__).parents[4] / "shared/data/latency/ofa_note10"
BLOCK_KEY = "expanded_conv-input:28x28x40-output:14x14x80-expand:{}-kernel:5-stride:2-idskip:0"


@pytest.fixture(autouse=True)
def home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("MOBILEFIT_HOME", str(tmp_path))


def write_block_table(tmp_path, times_ms, encoding="utf-8"):
    text = "".join(f"{key}:\n  count: 9\n  mean: {ms}\n" for key, ms in times_ms.items())
    (tmp_path / "blocks.yaml").write_text(text, encoding, newline="\r\n")
    return tmp_path / "blocks.yaml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("key", [BLOCK_KEY.format(3), BLOCK_KEY.format(120) + "-se:0-hs:0"])
def test_expand_is_a_ratio_in_proxylessnas_and_a_count_in_once_for_all(tmp_path, key, encoding):
    (entry,) = read_blocks(write_block_table(tmp_path, {key: 1.5}, encoding), FLOAT)
    assert (entry.latency_ms, entry.count) == (1.5, 9)
    assert list(entry.kernels) == [
        "pointwise k1 s1 28x28x40>28x28x120 capped",
        "depthwise k5 s2 28x28x120>14x14x120 capped",
        "pointwise k1 s1 14x14x120>14x14x80",
    ]


def test_imported_table_predicts_blocks_with_source_published(tmp_path):
    key = "expanded_conv-input:{0}x{0}x{1}-output:{0}x{0}x{1}-expand:{2}-kernel:{3}-stride:1-idskip:1"
    times_ms = {
        key.format(size, channels, ratio, kernel_size): size**2
        * channels
        * ratio
        * (2 * channels + 3 * kernel_size**2)
        * 1e-7
        for size, channels, ratio, kernel_size in product((7, 14, 28), (24, 48, 96), (3, 6), (3, 5))
    }
    result = import_tables(ANDROID, "tflite", "float32", [write_block_table(tmp_path, times_ms)])
    model = load_cost_model(ANDROID, "tflite", "float32")
    assert result.source == model.source == "published"
    node_ms = model.predict_node_ms(lower_graph(ZOO["mobilenet_v2"].architecture.build(), FLOAT))
    block_ms = sum(ms for name, ms in node_ms.items() if name.startswith("stage4.block2."))
    assert block_ms == pytest.approx(14**2 * 384 * (2 * 64 + 27) * 1e-7, rel=0.05)
    assert min(model.predict_node_ms(lower_graph(ZOO["mobilenet_v3_small"].architecture.build(), FLOAT)).values()) > 0


@pytest.mark.parametrize(
    ("times_ms", "message"),
    [
        ({}, "contains no blocks"),
        ({BLOCK_KEY.format(3): 0}, "invalid entry 'expanded_conv"),
        ({BLOCK_KEY.format(3): "1,5"}, "invalid entry"),
        ({BLOCK_KEY.format(99999): 1}, "invalid entry"),
        ({"Attention-input:7x7x8-output:7x7x8": 1}, "invalid entry 'Attention"),
        ({BLOCK_KEY.format(3): "[1"}, "not valid UTF-8 YAML"),
        ({BLOCK_KEY.format(3): 1}, "too few"),
    ],
)
def test_import_rejects_an_invalid_file_and_stores_nothing(tmp_path, times_ms, message):
    with pytest.raises(MobilefitError, match=message):
        import_tables(ANDROID, "tflite", "float32", [write_block_table(tmp_path, times_ms)])
    assert load_cost_model(ANDROID, "tflite", "float32") is None


@pytest.mark.skipif(not NOTE10_DIRECTORY.exists(), reason="Once-for-All's Note10 tables are missing")
def test_four_note10_resolutions_predict_a_block_of_the_fifth():
    import_tables(
        ANDROID, "tflite", "float32", [NOTE10_DIRECTORY / f"{size}_lookup_table.yaml" for size in (160, 176, 192, 208)]
    )
    block = InvertedResidual(136, 544, 5, 1, "hard_swish", excite=True)
    lowered = lower_graph(Architecture(ConvBlock(136, "relu"), ((block,),), Head()).build(14), FLOAT)
    node_ms = load_cost_model(ANDROID, "tflite", "float32").predict_node_ms(lowered)
    (entry,) = [
        entry
        for entry in read_blocks(NOTE10_DIRECTORY / "224_lookup_table.yaml", FLOAT)
        if "depthwise k5 s1 14x14x544>14x14x544" in entry.kernels
    ]
    block_ms = sum(ms for name, ms in node_ms.items() if name.startswith("stage1."))
    assert block_ms == pytest.approx(entry.latency_ms, rel=0.03)
