"""A smaller network and dataset than the shared ones, because these tests run whole pipelines."""

from dataclasses import replace

import pytest

from mobilefit.deploy.search_context import fit_split_head
from mobilefit.networks.checkpoint import serialize_checkpoint
from mobilefit.networks.edits import apply_edits, find_edits
from tests import samples


@pytest.fixture(scope="session")
def small_dataset(tmp_path_factory):
    """train/ with 100 images and val/ with 80."""
    root = tmp_path_factory.mktemp("small_dataset")
    samples.write_images(root / "train", 25, seed=0)
    samples.write_images(root / "val", 20, seed=1)
    return root


@pytest.fixture(scope="session")
def small_network(tiny_network, evaluator):
    """`tiny_network` without its residual blocks, with a refitted head."""
    graph = apply_edits(tiny_network.graph, [edit for edit in find_edits(tiny_network.graph) if edit.kind == "block"])
    return fit_split_head(evaluator.training_split, replace(tiny_network, graph=graph))


@pytest.fixture(scope="session")
def small_checkpoint(small_network, tmp_path_factory):
    path = tmp_path_factory.mktemp("small_checkpoint") / "small.safetensors"
    path.write_bytes(serialize_checkpoint(small_network))
    return path
