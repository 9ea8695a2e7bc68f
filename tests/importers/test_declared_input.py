"""The channel order, pixel range, resolution and labels that a source model declares, or that options give."""

import json
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from mobilefit import api
from mobilefit.export.runtimes import open_runtime, write_float_model
from mobilefit.importers.loading import load_network
from mobilefit.importers.metadata import read_metadata
from mobilefit.networks.checkpoint import serialize_checkpoint
from tests.importers.onnx_models import OnnxBuilder, assert_exports_match, make_image, run_onnx

COLORS = ("red", "green", "blue")
BGR = {"Image.BitmapPixelFormat": "Bgr8"}
ULTRALYTICS = {"task": "classify", "names": "{2: 'blue', 0: 'red', 1: 'green'}", "imgsz": "[32, 32]"}
# In B, G, R order. Applied in the reverse order, this mean makes blue win on every image.
NORMALIZATION = {"mean": (0.9, 0.5, 0.1), "std": (1.0, 1.0, 1.0)}


def save_model(builder, output, properties):
    model = builder.build_model(output)
    onnx.helper.set_model_props(model, properties)
    onnx.save(model, "source.onnx")
    return Path("source.onnx")


def write_color_model(properties, shape=(1, 3, 16, 16), is_bgr=True, mean=(0, 0, 0)):
    """Logit i is ten times the mean of COLORS[i], for an input from which `mean` was subtracted."""
    builder, order = OnnxBuilder(shape), np.eye(3)[:: -1 if is_bgr else 1]
    x = builder.Conv("x", np.eye(3).reshape(3, 3, 1, 1), np.float64(mean))
    features = builder.Flatten(builder.GlobalAveragePool(builder.Relu(x)))
    return save_model(builder, builder.Gemm(features, 10 * order, np.zeros(3), transB=1), properties)


@pytest.fixture
def colors():
    rng = np.random.default_rng(0)
    for channel, name in enumerate(COLORS):
        Path("colors", name).mkdir(parents=True)
        for index in range(10):
            pixels = rng.uniform(30, 110, (16, 16, 3)) + 120 * np.eye(3)[channel]
            Image.fromarray(pixels.astype(np.uint8)).save(f"colors/{name}/{index}.png")
    Path("labels.txt").write_text("\n".join(COLORS))
    return Path("colors")


def predict_colors(model):
    predictions = api.predict(model, [f"colors/{name}/0.png" for name in COLORS])
    return tuple(prediction.guesses[0].label for prediction in predictions)


@pytest.mark.parametrize(
    ("properties", "channel_order"),
    [
        (BGR, None),
        ({"image.bitmappixelformat": "BGR8"}, None),
        ({}, "bgr"),
        ({"Image.BitmapPixelFormat": "Rgb8"}, "bgr"),
    ],
)
def test_bgr_source_file_is_fed_bgr(colors, properties, channel_order):
    path = write_color_model(properties, mean=NORMALIZATION["mean"])
    model = api.Model(path, labels=Path("labels.txt"), channel_order=channel_order, **NORMALIZATION)
    assert predict_colors(model) == COLORS
    assert api.eval(model, data=colors).top1 == 100


def test_rgb_option_overrides_bgr_metadata(colors):
    path = write_color_model(BGR, is_bgr=False)
    model = api.Model(path, labels=Path("labels.txt"), channel_order="rgb", mean=(0, 0, 0), std=(1, 1, 1))
    assert predict_colors(model) == COLORS
    api.export(model, target="pixel1", precision="float32")
    assert predict_colors("out/pixel1/model.tflite") == COLORS


@pytest.mark.parametrize(("format", "precision", "uint8_input"), [("tflite", "int8", False), ("onnx", "float32", True)])
def test_files_written_from_a_bgr_model_take_rgb(colors, format, precision, uint8_input, capsys):
    model = api.Model(write_color_model(BGR, mean=NORMALIZATION["mean"]), labels=Path("labels.txt"), **NORMALIZATION)
    options = {"format": format, "precision": precision, "uint8_input": uint8_input, "data": colors, "fast": True}
    api.export(model, target="pixel1", **options)
    assert "takes BGR" in capsys.readouterr().err
    manifest, path = json.loads(Path("out/pixel1/model.json").read_text()), Path(f"out/pixel1/model.{format}")
    assert (manifest["channel_order"], manifest["labels"]) == ("rgb", list(COLORS))
    assert predict_colors(path) == COLORS
    if format == "tflite":
        assert manifest["preprocess"]["mean"] == [0.1, 0.5, 0.9]
        mediapipe, red = open_runtime(Path("out/pixel1/mediapipe.tflite").read_bytes()), Image.open("colors/red/0.png")
        assert mediapipe.invoke(np.array(red)[None])[0].argmax() == 0
    else:
        assert {entry.key: entry.value for entry in onnx.load(path).metadata_props}["Image.BitmapPixelFormat"] == "Rgb8"
    with pytest.raises(api.MobilefitError, match="takes RGB"):
        predict_colors(api.Model(path, channel_order="bgr"))


def test_channels_are_not_swapped_twice(colors):
    model = api.Model(write_color_model(BGR), labels=Path("labels.txt"), **NORMALIZATION)
    network = load_network(model)
    Path("saved.safetensors").write_bytes(serialize_checkpoint(network))
    assert load_network(api.Model("saved.safetensors")).graph.fingerprint == network.graph.fingerprint
    for source in api.Model("saved.safetensors"), api.Model("mobilenet_v3_small", weights="none"):
        with pytest.raises(api.MobilefitError, match="takes RGB"):
            load_network(replace(source, channel_order="bgr"))


def add_normalization(builder):
    return builder.Div(builder.Sub("x", builder.make_weights(1, 3, 1, 1)), np.reshape([0.5, 1.0, 2.0], (1, 3, 1, 1)))


def add_batch_norm(builder):
    return builder.Relu(builder.BatchNormalization("x", *builder.rng.uniform(0.5, 2, (4, 3))))


def add_channel_split(builder):
    first, second, third = builder.Split("x", np.int64([1, 1, 1]), axis=1, outputs=3)
    return builder.Concat(second, builder.Relu(first), third, axis=1)


def add_input_residual(builder):
    return builder.Add("x", builder.add_stem(channels=3))


@pytest.mark.parametrize(
    ("add_layers", "added_node_count"),
    [(lambda _: "x", 0), (add_normalization, 0), (add_batch_norm, 0), (add_channel_split, 4), (add_input_residual, 4)],
)
def test_swapped_network_matches_its_source(add_layers, added_node_count):
    builder, x = OnnxBuilder(), make_image()
    path = save_model(builder, builder.add_classifier(builder.add_stem(add_layers(builder)), 8 * 8 * 8), BGR)
    network, unswapped = load_network(api.Model(path)), load_network(api.Model(path, channel_order="rgb"))
    replace(network, labels=("",) * 5).validate()
    assert_exports_match(network, x, run_onnx(path.read_bytes(), x[:, ::-1].copy()))
    assert len(network.graph.nodes) == len(unswapped.graph.nodes) + added_node_count


@pytest.mark.parametrize(
    ("pixel_range", "black", "white"),
    [
        ("NominalRange_0_255", 0, 255),
        ("Normalized_0_1", 0, 1),
        ("Normalized_1_1", -1, 1),
        ("NominalRange_16_235", 16, 235),
    ],
)
def test_nominal_pixel_range_sets_the_normalization(pixel_range, black, white):
    path = write_color_model({"Image.NominalPixelRange": pixel_range})
    for preprocess in load_network(api.Model(path)).preprocess, read_metadata(path.read_bytes()).get_preprocess(16):
        values = preprocess.normalize(np.uint8([0, 255]).repeat(3).reshape(1, 1, 2, 3))
        assert values[0, :, 0] == pytest.approx(np.tile([black, white], (3, 1)), abs=1e-3)
    assert load_network(api.Model(path, **NORMALIZATION)).preprocess.mean == NORMALIZATION["mean"]


def test_linear_light_model_is_not_fed_srgb(colors):
    model = api.Model(write_color_model({"Image.ColorSpaceGamma": "Linear"}), **NORMALIZATION)
    for use_model in load_network, predict_colors:
        with pytest.raises(api.MobilefitError, match="ColorSpaceGamma=Linear"):
            use_model(model)


def test_ultralytics_properties_give_resolution_and_labels_but_no_guessed_normalization(colors):
    path = write_color_model(ULTRALYTICS, ("batch", 3, "height", "width"), is_bgr=False)
    network = load_network(api.Model(path))
    assert (network.resolution, network.labels, network.knows_preprocess) == (32, COLORS, False)
    with pytest.raises(api.MobilefitError, match="does not say how its input is normalized"):
        predict_colors(path)
    assert predict_colors(api.Model(path, mean=(0, 0, 0), std=(1, 1, 1))) == COLORS


@pytest.mark.parametrize(("version", "is_known"), [("8.3.10", True), ("8.0.3", False), ("unknown", False)])
def test_ultralytics_normalization_is_known_from_its_version(version, is_known):
    network = load_network(api.Model(write_color_model(ULTRALYTICS | {"author": "Ultralytics", "version": version})))
    assert network.knows_preprocess == is_known
    assert not is_known or (network.preprocess.mean, network.preprocess.std) == ((0, 0, 0), (1, 1, 1))


def test_ultralytics_tflite_archive_is_read(tiny_network):
    Path("source.tflite").write_bytes(write_float_model(tiny_network.graph))
    properties = {"author": "Ultralytics", "version": "8.4.0", "task": "classify", "names": dict(enumerate("abcd"))}
    with zipfile.ZipFile("source.tflite", "a") as archive:
        archive.writestr("metadata.json", json.dumps(properties))
    network = load_network(api.Model("source.tflite"))
    assert (network.labels, network.knows_preprocess) == (tuple("abcd"), True)


@pytest.mark.parametrize("value", ["red, green", "{0: 'a', 2: 'b'}", "[[1]]", "__import__('os')", "(" * 999, "\0", ""])
def test_other_tools_values_under_the_same_keys_are_ignored(value):
    metadata = read_metadata(write_color_model({"names": value, "imgsz": value}).read_bytes())
    assert (metadata.labels, metadata.resolution) == ((), None)


@pytest.mark.parametrize("splits_channels", [False, True])
def test_quantized_bgr_model_keeps_its_scales(splits_channels):
    builder, x = OnnxBuilder(), make_image()

    def add_qdq(value, scale, axis=1):
        qparams = scale, np.zeros(np.shape(scale), np.int8)
        return builder.DequantizeLinear(builder.QuantizeLinear(value, *qparams, axis=axis), *qparams, axis=axis)

    def add_conv(value, weight, **attributes):
        weight = add_qdq(weight, np.abs(weight).max((1, 2, 3)) / 127, 0)
        return add_qdq(builder.Conv(value, weight, **attributes), 0.1)

    image = add_qdq("x", 0.05)
    if splits_channels:
        image = builder.Concat(*builder.Split(image, np.int64([1, 2]), axis=1, outputs=2)[::-1], axis=1)
    features = add_conv(image, builder.make_weights(3, 1, 3, 3), group=3)
    path = save_model(builder, builder.Flatten(add_conv(features, builder.make_weights(20, 3, 6, 6))), BGR)
    result = api.export(path, target="pixel1")
    assert result.scale_changes == () and not result.quantization.float_layers
    (actual,) = open_runtime(result.file.read_bytes()).run(x)
    assert np.abs(actual - run_onnx(path.read_bytes(), x[:, ::-1].copy())).max() <= 0.101


@pytest.mark.parametrize("command", ["eval", "export", "train"])
def test_undeclared_bgr_model_is_detected_on_labeled_images(colors, command):
    model = api.Model(write_color_model({}), labels=Path("labels.txt"), mean=0, std=1)
    options = {"eval": {}, "export": {"target": "pixel1", "precision": "float32"}, "train": {"out": "a.safetensors"}}
    with pytest.raises(api.MobilefitError, match=r"100\.0% in BGR and 33\.3% in RGB"):
        getattr(api, command)(model, data=colors, **options[command])


def test_channel_order_check_accepts_an_rgb_model_and_an_explicit_order(colors):
    model = api.Model(write_color_model({}, is_bgr=False), labels=Path("labels.txt"), mean=0, std=1)
    assert api.eval(model, data=colors).top1 == 100
    write_color_model({})
    assert api.eval(replace(model, channel_order="rgb"), data=colors).top1 == pytest.approx(100 / 3)
