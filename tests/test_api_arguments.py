"""Arguments of other types than the annotated ones work, or raise MobilefitError."""

import dataclasses
import inspect
import json
from pathlib import Path, PurePosixPath

import numpy as np
import pytest
from PIL import Image
from torch.utils.data import DataLoader

from mobilefit import api
from mobilefit.api.fitting import Options

FUNCTIONS = [name for name in api.__all__ if inspect.isfunction(getattr(api, name))]
REQUIRED = {"target": "host", "targets": ["host"], "images": ["a.png"], "sources": ["a"]}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_argument_rejects_a_wrong_type_by_name(name):
    parameters = dict(inspect.signature(getattr(api, name)).parameters)
    required = [key for key, parameter in parameters.items() if parameter.default is parameter.empty]
    if parameters.pop("options", None):
        parameters, required = parameters | Options.__annotations__, Options.__required_keys__
    arguments = {key: REQUIRED.get(key, "a") for key in required}
    for key in parameters:
        for value in object(), {"a": 1}, [[object()]], b"a", 1j:
            with pytest.raises(api.MobilefitError, match=f"`{key}` must be"):
                getattr(api, name)(**arguments | {key: value})


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(api.Model)])
def test_every_model_option_rejects_a_wrong_type_by_name(field):
    for value in object(), {"a": 1}, [[object()]], b"a":
        with pytest.raises(api.MobilefitError, match=f"`{field}` must be"):
            api.inspect(api.Model(**{field: value}))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": DataLoader([1, 2])}, "`data` must be a path, but is of type DataLoader. Save the images"),
        ({"model": api.Model(resolution=(240, 320))}, r"but is \(240, 320\). Inputs are square"),
        ({"model": api.Model(resolution=223.5)}, "`resolution` must be an integer"),
        ({"model": api.Model(labels={"a", "b"})}, "no order"),
        ({"model": api.Model(labels=[0, 1])}, "each item is a string"),
        ({"model": api.Model(mean=(0.5, 0.5))}, "one number or 3"),
        ({"labels": ["a", "b"]}, r"Pass it as Model\(name, labels=...\)"),
        ({"fast": "false"}, "True or False"),
        ({"max_drop": "2"}, "a number"),
        ({"out": "a\0b"}, "a path"),
    ],
)
def test_error_says_what_is_expected(arguments, message):
    with pytest.raises(api.MobilefitError, match=message):
        api.export(target="host", **arguments)


def test_in_memory_image_is_rejected_with_a_hint():
    for image in Image.new("RGB", (8, 8)), np.zeros((8, 8, 3), np.uint8):
        with pytest.raises(api.MobilefitError, match="Save in-memory images"):
            api.predict("model.tflite", image)


def test_unknown_keyword_is_still_a_type_error():
    with pytest.raises(TypeError, match="budget_ms"):
        api.fit(targets=["host"], data="a", budget_ms=3)


def test_equivalent_types_work(tiny_checkpoint, image_directory):
    labels = ["w", "x", "y", "0 z"]
    model = api.Model(PurePosixPath(tiny_checkpoint), resolution=(48, 48), labels=labels, mean=0.5, std=np.ones(3))
    file = api.export(model, target="pixel1", precision="float32", seed=np.int64(1), force=np.True_).file
    manifest = json.loads(file.with_name("model.json").read_text())
    assert manifest["labels"] == labels
    assert [manifest["preprocess"][key] for key in ("size", "mean", "std")] == [48, [0.5] * 3, [1] * 3]
    images = Path(image_directory, "val/sky").glob("00[01].png")
    predictions = api.predict(api.Model(file, labels=np.array([*"abcd"])), images, top=4.0)
    assert [sorted(guess.label for guess in prediction.guesses) for prediction in predictions] == [[*"abcd"]] * 2
    with pytest.raises(api.MobilefitError, match="`labels` names 2 classes"):
        api.inspect(api.Model(tiny_checkpoint, labels=["a", "b"]))
