"""Save models with their own libraries, each with a sample input and output. Runs in the peers' environments.

    python peer_models.py torch|keras IMAGES DIRECTORY NAME ...

DIRECTORY/NAME/ gets the model in every format that its library writes, and `sample.npz`.
"""

import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

SIZE = 224
IMAGE_COUNT = 12
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PRETRAINED = ("efficientnet_lite0", "mobilenetv4_conv_small")


def read_pixels(image_directory: Path) -> Any:
    paths = sorted(image_directory.glob("*/*"))[::37][:IMAGE_COUNT]
    return np.stack([np.asarray(Image.open(path).convert("RGB").resize((SIZE, SIZE)), np.float32) for path in paths])


def create_torch_model(name: str, images: Any) -> Any:
    """Create `name`. Unless it is in PRETRAINED, it has random weights and batch norms calibrated on `images`."""
    import timm
    import torch
    import torchvision

    if name in PRETRAINED:
        return timm.create_model(name, pretrained=True).eval()
    torch.manual_seed(0)
    model = (timm.create_model(name) if name == "lcnet_100" else torchvision.models.get_model(name)).eval()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            torch.nn.init.uniform_(layer.weight, 0.4, 0.8)
            torch.nn.init.normal_(layer.bias, 0.5, 0.3)
            layer.train().momentum = None
    with torch.no_grad():
        model(images)
    return model.eval()


def save_torch(name: str, pixels: Any, directory: Path) -> None:
    import torch

    images = torch.from_numpy(((pixels / 255 - MEAN) / STD).astype(np.float32)).permute(0, 3, 1, 2).contiguous()
    model, sample = create_torch_model(name, images), images[:2].clone()
    batch = {"input_names": ["image"], "dynamic_axes": {"image": {0: "batch"}}}
    torch.onnx.export(model, (sample,), directory / "torchscript.onnx", dynamo=False, **batch)
    program = torch.export.export(model, (sample,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    torch.export.save(program, directory / "program.pt2")
    torch.onnx.export(program, f=directory / "dynamo.onnx", dynamo=True, external_data=True)
    with torch.no_grad():
        np.savez(directory / "sample.npz", input=sample[:1], output=model(sample[:1]), mean=MEAN, std=STD)


def save_keras(name: str, pixels: Any, directory: Path) -> None:
    """Save `name` with random weights and batch norms calibrated on `pixels`. MobileNetV3 rescales its own input."""
    import keras
    import tensorflow as tf

    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, name)(input_shape=(SIZE, SIZE, 3), weights=None)
    mean, std = (0.0, 1 / 255) if name.startswith("MobileNetV3") else (0.5, 0.5)
    images, rng = ((pixels / 255 - mean) / std).astype(np.float32), np.random.default_rng(0)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.gamma.assign(rng.uniform(0.4, 0.8, layer.gamma.shape))
            layer.beta.assign(rng.normal(0.5, 0.3, layer.beta.shape))
            layer.momentum = 0.0
    model(images, training=True)
    model.save(directory / "model.keras")
    model.export(directory / "saved_model", verbose=False)
    (directory / "float.tflite").write_bytes(tf.lite.TFLiteConverter.from_keras_model(model).convert())
    to_onnx = [
        "-m",
        "tf2onnx.convert",
        "--saved-model",
        directory / "saved_model",
        "--output",
        directory / "tf2onnx.onnx",
    ]
    subprocess.run([sys.executable, *to_onnx], check=True)
    sample = {"input": images[:1].transpose(0, 3, 1, 2), "output": model(images[:1]).numpy()}
    np.savez(directory / "sample.npz", **sample, mean=[mean] * 3, std=[std] * 3)


if __name__ == "__main__":
    library, image_directory, root, *names = sys.argv[1:]
    for name in names:
        Path(root, name).mkdir(parents=True, exist_ok=True)
        {"torch": save_torch, "keras": save_keras}[library](name, read_pixels(Path(image_directory)), Path(root, name))
