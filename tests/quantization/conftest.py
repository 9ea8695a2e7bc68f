import pytest

from mobilefit.data.datasets import open_dataset
from mobilefit.tasks.splits import DatasetSplits


@pytest.fixture(scope="session")
def splits(image_directory, tiny_network):
    return DatasetSplits.from_dataset(open_dataset(image_directory), tiny_network, seed=0)
