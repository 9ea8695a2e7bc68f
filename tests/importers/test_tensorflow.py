"""Keras and SavedModel imports. Skipped without the `tensorflow` extra."""

import numpy as np
import pytest

from mobilefit.errors import MobilefitError
from mobilefit.importers.model_import import import_file
from tests.importers.onnx_models import assert_exports_match, make_image

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")


def test_keras_and_saved_model_imports_match_keras(tmp_path):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    body = [layers.Rescaling(1 / 255), layers.Conv2D(4, 3, 2, "same", activation="relu"), layers.MaxPooling2D()]
    model = keras.Sequential([keras.Input((16, 16, 3)), *body, layers.Flatten(), layers.Dense(3, "softmax")])
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "saved", verbose=False)
    pixels = np.abs(make_image(16)) * 40
    for name in ("saved", "model.keras"):
        network = import_file(tmp_path / name)
        assert_exports_match(network, pixels, model(pixels.transpose(0, 2, 3, 1)).numpy())
    assert network.knows_preprocess and network.preprocess.std == (1 / 255,) * 3


def test_saved_model_with_file_ops_is_rejected(tmp_path):
    class Writer(tf.Module):
        @tf.function(input_signature=[tf.TensorSpec((1, 8, 8, 3))])
        def __call__(self, x):
            tf.io.write_file(str(tmp_path / "written"), "text")
            return tf.reduce_mean(x, (1, 2))

    module = Writer()
    tf.saved_model.save(module, str(tmp_path / "saved"), module.__call__)
    with pytest.raises(MobilefitError, match="WriteFile"):
        import_file(tmp_path / "saved")
    assert not (tmp_path / "written").exists()
