"""Reads an in-memory torch module through torch.export."""

import io
from dataclasses import replace

import torch

from mobilefit.data.labels import get_imagenet_labels
from mobilefit.errors import MobilefitError
from mobilefit.importers.metadata import ModelMetadata
from mobilefit.importers.source_model import SourceModel
from mobilefit.importers.torch.reader import read_exported_program


def read_module(module: torch.nn.Module, resolution: int | None) -> SourceModel:
    """Convert `module` at `resolution` (default: its timm config's), and restore its training flags."""
    name, metadata = type(module).__name__, _read_timm_metadata(module)
    resolution = resolution or metadata.resolution
    if not resolution:
        raise MobilefitError(f"{name} declares no input resolution. Pass Model(module, resolution=...).")
    parameter = next(module.parameters(), torch.zeros(()))
    training_flags = {submodule: submodule.training for submodule in module.modules()}
    archive = io.BytesIO()
    try:
        example_input = parameter.new_zeros(1, 3, resolution, resolution)
        torch.export.save(torch.export.export(module.eval(), (example_input,)), archive)
    except Exception as error:  # Tracing runs the user's forward(), which can raise anything.
        reason = str(error).strip().partition("\n")[0]
        raise MobilefitError(f"torch.export cannot trace {name} at resolution {resolution}: {reason}") from error
    finally:
        for submodule, is_training in training_flags.items():
            submodule.training = is_training
    source = read_exported_program(name, archive.getvalue(), resolution)
    # pretrained_cfg keeps the old labels after the head is replaced.
    labels_match = [output.shape[-1] for output in source.outputs] == [len(metadata.labels)]
    return replace(source, metadata=metadata if labels_match else replace(metadata, labels=()))


def _read_timm_metadata(module: torch.nn.Module) -> ModelMetadata:
    config = getattr(module, "pretrained_cfg", None)
    if not isinstance(config, dict) or not {"input_size", "mean", "std"} <= config.keys():
        return ModelMetadata()
    preprocess = {"crop_pct": 1.0, "interpolation": "bilinear", **config, "size": config["input_size"][-1]}
    is_imagenet = "in1k" in (config.get("tag") or "") and config.get("num_classes") == len(get_imagenet_labels())
    labels = config.get("label_names") or (get_imagenet_labels() if is_imagenet else ())
    return ModelMetadata.from_json({"preprocess": preprocess, "labels": list(labels)})
