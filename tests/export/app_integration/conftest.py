import functools

import pytest

from mobilefit.data.images import load_batch
from mobilefit.data.sample_stores import ImageStore
from mobilefit.deploy.conversion import convert_float, convert_int8
from mobilefit.export.lowering import Lowering
from mobilefit.quantization.calibration import CalibrationConfig


@pytest.fixture(scope="session")
def converter(tiny_network, image_directory):
    """A cached function that returns the network and its file's content for a format and precision."""
    pixels = load_batch(sorted(image_directory.glob("train/*/00?.png")), tiny_network.preprocess)

    @functools.cache
    def convert(format, precision, uint8_input=False):
        network, lowering = (
            tiny_network.embed_normalization() if uint8_input else tiny_network,
            Lowering(format, precision),
        )
        if precision != "int8":
            return network, convert_float(network, lowering).content
        calibration = CalibrationConfig(ImageStore.from_pixels(pixels, network.preprocess), "photos", fast=True)
        return network, convert_int8(network, lowering, calibration).content

    return convert
