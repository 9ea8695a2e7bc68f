"""A network's decoded predictions, on which accuracy is measured."""

from collections.abc import Iterable

from mobilefit.data.modalities import Records
from mobilefit.export.runtimes import run_model, write_float_model
from mobilefit.networks.graph import Array
from mobilefit.networks.network import Network
from mobilefit.tasks import get_task


def predict_with_file(content: bytes, batches: Iterable[Records], network: Network) -> Array:
    """Run `content`, a model file of `network`, on `batches`."""
    return run_model(content, batches, network.input_transform, decoder=get_task(network).get_output_decoder())


def predict_in_float(network: Network, batches: Iterable[Records]) -> Array:
    return predict_with_file(write_float_model(network.graph), batches, network)
