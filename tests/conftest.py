"""Fixtures for every test. The session-wide ones are shared, so copy their files before changing them."""

import pytest

from mobilefit.data.datasets import open_dataset
from mobilefit.networks.checkpoint import serialize_checkpoint
from tests import samples, scenes


@pytest.fixture(autouse=True)
def isolated_directories(tmp_path_factory, monkeypatch):
    """No test sees the user's tables or devices.yaml, or writes into the checkout."""
    monkeypatch.setenv("MOBILEFIT_HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.chdir(tmp_path_factory.mktemp("work"))


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    """train/ with 240 images and val/ with 160, in the four class directories of `samples.CLASSES`."""
    root = tmp_path_factory.mktemp("images")
    samples.write_images(root / "train", 60, seed=0)
    samples.write_images(root / "val", 40, seed=1)
    return root


@pytest.fixture(scope="session")
def tiny_network(image_directory):
    return samples.build_trained_network(image_directory / "train")


@pytest.fixture(scope="session")
def tiny_checkpoint(tiny_network, tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoint") / "tiny.safetensors"
    path.write_bytes(serialize_checkpoint(tiny_network))
    return path


@pytest.fixture(scope="session")
def fusion_config(tmp_path_factory):
    """The configuration of 400 samples with three modalities."""
    return scenes.write_fusion_dataset(tmp_path_factory.mktemp("fusion"), 400)


@pytest.fixture(scope="session")
def evaluator(tiny_network, image_directory, tmp_path_factory):
    from mobilefit.pruning.evaluator import CandidateEvaluator  # Imports torch.
    from mobilefit.pruning.training_split import TrainingSplit

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOBILEFIT_HOME", str(tmp_path_factory.mktemp("home")))
        dataset = open_dataset(image_directory)
    training_split = TrainingSplit.from_dataset(dataset, tiny_network, 48, fast=False, seed=0)
    return CandidateEvaluator.from_networks(training_split, tiny_network)


@pytest.fixture(scope="session")
def sensitivity(evaluator):
    from mobilefit.pruning.candidates import score_sensitivity

    return score_sensitivity(evaluator, evaluator.original)
