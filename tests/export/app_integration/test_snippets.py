import re
from dataclasses import astuple

from mobilefit.data.modalities import Modalities, Modality
from mobilefit.data.preprocess import Stretch
from mobilefit.export.app_integration.app_files import build_app_files
from mobilefit.export.runtimes import write_float_model
from mobilefit.networks.fusion import Extractor, FusionLayer, build_fused_graph, build_small_extractor, build_tap_graph
from mobilefit.networks.network import Network
from tests.samples import PREPROCESS


def test_kotlin_defines_all_resize_functions_for_mixed_crop_and_stretch_inputs():
    members = Modality("near", ("a",), PREPROCESS), Modality("far", ("b",), Stretch(*astuple(PREPROCESS)))
    extractors = [
        Extractor(modality.name, "", build_small_extractor(modality.recipe.shape), {"input": "input"}, True)
        for modality in members
    ]
    graph = build_fused_graph(build_tap_graph(extractors), (FusionLayer((0, 1), "relu", 4),), 2)
    network = Network.from_modalities("two", graph, Modalities(members), ("a", "b"))
    code = build_app_files(write_float_model(graph), network).files["TfliteModel.kt"].decode()
    assert {*re.findall(r"resizeRows\w*", code)} == {*re.findall(r"fun (resizeRows\w*)", code)} != set()
