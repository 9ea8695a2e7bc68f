"""Resolves the MODEL argument to a network, and applies its options."""

import difflib
import sys
from dataclasses import replace
from pathlib import Path

from mobilefit.data.label_files import format_labels_source, resolve_labels
from mobilefit.errors import MobilefitError, format_option
from mobilefit.importers import zoo_loading
from mobilefit.importers.input_options import apply_input_options
from mobilefit.importers.metadata import ModelMetadata
from mobilefit.importers.model_import import can_import, import_file, import_torch_module
from mobilefit.networks.architecture import Architecture
from mobilefit.networks.checkpoint import load_checkpoint
from mobilefit.networks.model import Model
from mobilefit.networks.network import Network
from mobilefit.networks.output_spec import OutputTraits, is_valid_label_count, remove_final_sigmoid
from mobilefit.networks.task_spec import ClassificationSpec
from mobilefit.networks.validation import RESOLUTION_RANGE
from mobilefit.networks.zoo import ZOO_NAMES
from mobilefit.progress import logger

WIDTH_RANGE = (0.1, 4.0)


def load_network(model: Model, *, shapes_only: bool = False) -> Network:
    """Load `model`, or raise MobilefitError. `shapes_only` skips the download of a zoo model's default weights."""
    for name, (low, high), unit in ("resolution", RESOLUTION_RANGE, " pixels"), ("width", WIDTH_RANGE, ""):
        if (value := getattr(model, name)) is not None and not low <= value <= high:
            raise MobilefitError(f"{format_option(name)} must be between {low} and {high}{unit}.")
    if not all(-1 <= mean <= 1 for mean in model.mean or ()) or not all(0 < std <= 1 for std in model.std or ()):
        options = f"{format_option('mean')} and {format_option('std')}"
        raise MobilefitError(f"{options} apply to pixels from 0 to 1, and std is positive: divide by 255.")
    network = _override_labels(_load_with_input_options(model, shapes_only), model)
    network = _resolve_output_kind(network, model)
    return network.set_resolution(model.resolution) if model.resolution else network


def _load_with_input_options(model: Model, shapes_only: bool) -> Network:
    name, path = model.name, model.path
    if path and name not in ZOO_NAMES and _is_model_path(path) and can_import(path):
        zoo_loading.reject_zoo_options(model, "an imported file")
        return import_file(path, model.resolution, model)
    network = _load_source(model, shapes_only)
    is_external = str(model.weights or name).startswith("hf:") or Path(model.weights or "").expanduser().is_file()
    is_module = not isinstance(name, str | Path | Architecture)
    return apply_input_options(network, model, ModelMetadata(is_always_rgb=not (is_external or is_module)))


def _is_model_path(path: Path) -> bool:
    return path.is_file() or (path / "saved_model.pb").is_file()


def _load_source(model: Model, shapes_only: bool) -> Network:
    name = model.name
    if isinstance(name, Architecture):
        return zoo_loading.load_from_architecture(name, model, shapes_only)
    if isinstance(name, str) and name in ZOO_NAMES:
        return zoo_loading.load_from_zoo(name, model, shapes_only)
    if isinstance(name, str) and name.startswith("hf:"):
        return zoo_loading.load_from_hub(name, model)
    if isinstance(name, str | Path):
        return _load_path(model, shapes_only)
    # A caller that passes a module has already imported torch, which is slow to import.
    if "torch" not in sys.modules or not isinstance(name, sys.modules["torch"].nn.Module):
        raise MobilefitError(f"A {type(name).__name__} is not a model. Pass a name, a path or a torch.nn.Module.")
    zoo_loading.reject_zoo_options(model, "a module")
    return import_torch_module(name, model.resolution)


def _load_path(model: Model, shapes_only: bool) -> Network:
    path = model.path
    if not path or not _is_model_path(path):
        matches = difflib.get_close_matches(str(model.name).lower(), ZOO_NAMES, 1)
        hint = f"Did you mean {matches[0]}? " if matches else ""
        raise MobilefitError(f"'{model.name}' is neither a zoo model nor a file. {hint}See `mobilefit models`.")
    suffix = path.suffix.lower()
    if suffix in (".yaml", ".yml"):
        return zoo_loading.load_from_yaml(path, model, shapes_only)
    if suffix in (".pt", ".pth", ".ckpt", ".bin", ".pkl"):
        hint = f"Pass a zoo name and {format_option('weights')} for a state dict, or export to ONNX."
        raise MobilefitError(f"{path} may be a pickle, which could run code. {hint}")
    if suffix in (".h5", ".hdf5"):
        raise MobilefitError(f"{path} is in Keras's legacy format, which could run code. Save it as .keras.")
    if suffix == ".pb":
        raise MobilefitError(f"{path} is not part of a SavedModel. Export a SavedModel, or a float .tflite.")
    zoo_loading.reject_zoo_options(model, "a checkpoint")
    return load_checkpoint(path)


def _resolve_output_kind(network: Network, model: Model) -> Network:
    graph = network.graph
    traits = OutputTraits.from_graph(graph, len(network.labels), network.had_softmax)
    task_spec = traits.resolve_spec(network.task_spec, model, network.name)
    if isinstance(task_spec, ClassificationSpec) and traits.final_activation == "sigmoid":
        logger.info(f"The final sigmoid of {network.name} is removed, so that its class scores are logits.")
        graph = remove_final_sigmoid(graph)
    return replace(network, graph=graph, task_spec=task_spec)


def _override_labels(network: Network, model: Model) -> Network:
    if not model.labels:
        return network
    labels = resolve_labels(model.labels)
    if not is_valid_label_count(len(labels), network.class_count):
        raise MobilefitError(
            f"{format_labels_source(model.labels)} names {len(labels)} classes, but the model has "
            f"{network.class_count} outputs. Give one name per line, with no header."
        )
    return replace(network, labels=labels)
