"""Save timm's and torchvision's reference outputs for zoo.py. Runs in the peers' environment, which has no mobilefit.

    python peer_logits.py DIRECTORY JOB_JSON

The job has "images", a list of paths, and "cases", each a `Case` of zoo.py. After each case the script prints its name
and waits for a line on stdin, so that only one case's weights are on disk at a time.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file
from torch.utils.flop_counter import FlopCounterMode


def create_model(case: dict[str, Any], pretrained: bool = False) -> Any:
    if case["library"] == "timm":
        return timm.create_model(case["name"], pretrained=pretrained)
    return torchvision.models.get_model(case["name"])


def randomize_weights(model: Any, inputs: torch.Tensor) -> Any:
    """Randomize all weights and biases, and calibrate batch norms on `inputs` so that activations do not vanish."""
    model.to_empty(device="cpu")
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.reset_running_stats()
            # With unscaled residual branches, a random ResNet-152 amplifies float32 rounding into its logits.
            layer.weight.uniform_(0.3, 1).mul_(0.3 if name.startswith("layer") and name.endswith("bn3") else 1)
            layer.momentum = 1.0
        elif isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            torch.nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
        if getattr(layer, "bias", None) is not None:
            layer.bias.normal_(0, 0.2)
    model.train()(inputs)
    return model


def count_macs_and_params(model: Any) -> dict[str, int]:
    with FlopCounterMode(display=False) as counter:
        model.eval()(torch.empty(1, 3, 224, 224, device="meta"))
    return {
        "macs": counter.get_total_flops() // 2,
        "params": sum(parameter.numel() for parameter in model.parameters()),
    }


def get_transforms(case: dict[str, Any], model: Any) -> dict[str, Any]:
    """Return the evaluation transform of each of the model's checkpoints, keyed by tag or URL."""
    if case["library"] == "torchvision":
        return {weights.url: weights.transforms() for weights in torchvision.models.get_model_weights(case["name"])}
    config = timm.data.resolve_model_data_config(model)
    return {case["name"]: timm.data.create_transform(**config)}


@torch.no_grad()
def save_reference(case: dict[str, Any], images: list[Any], directory: Path) -> None:
    torch.manual_seed(0)
    with torch.device("meta"):
        model = create_model(case)
    reference: dict[str, Any] = count_macs_and_params(model)
    reference |= {key: transform(images[0]).numpy() for key, transform in get_transforms(case, model).items()}
    if case["weights"]:
        resized = [image.resize((case["resolution"],) * 2) for image in images]
        inputs = torch.stack([torchvision.transforms.functional.to_tensor(image) * 4 - 2 for image in resized])
        model = (
            create_model(case, pretrained=True) if case["weights"] == "pretrained" else randomize_weights(model, inputs)
        )
        reference |= {"inputs": inputs.numpy(), "logits": model.eval()(inputs).numpy()}
        if case["library"] == "timm":
            save_file(model.state_dict(), directory / "weights")
        else:
            torch.save(model.state_dict(), directory / "weights")
    np.savez(directory / "reference.npz", **{key.replace("/", "_"): value for key, value in reference.items()})


if __name__ == "__main__":
    job = json.loads(sys.argv[2])
    images = [Image.open(path).convert("RGB") for path in job["images"]]
    for case in job["cases"]:
        save_reference(case, images, Path(sys.argv[1]))
        print(case["name"], flush=True)
        input()
