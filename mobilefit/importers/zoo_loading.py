"""Builds a zoo or user-composed network, and loads the requested weights into it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from mobilefit.data.labels import get_imagenet_labels
from mobilefit.data.preprocess import Preprocess
from mobilefit.data.provenance import EMPTY_PROVENANCE, UNKNOWN_PROVENANCE
from mobilefit.errors import MobilefitError, format_option
from mobilefit.importers import state_dicts, timm_hub
from mobilefit.networks.architecture import Architecture
from mobilefit.networks.builder import randomize_weights
from mobilefit.networks.composition import Composition, build_graph_within_limits, check_architecture
from mobilefit.networks.composition_yaml import read_composition
from mobilefit.networks.graph import Array
from mobilefit.networks.initialization import initialize_weights
from mobilefit.networks.model import Model
from mobilefit.networks.network import Network
from mobilefit.networks.output_spec import OutputTraits
from mobilefit.networks.zoo import DETECTORS, MOBILENETS, ZOO, TimmCheckpoint, ZooEntry
from mobilefit.networks.zoo.entry import IMAGENET_PREPROCESS, TimmSpec, TorchvisionSpec
from mobilefit.networks.zoo.ssdlite import RESOLUTION
from mobilefit.storage import hash_file

_HUB_PREFIX = "hf:"


@dataclass(frozen=True)
class _StateDict:
    path: Path
    library: TimmSpec | TorchvisionSpec
    tensors: Mapping[str, Array]
    class_count: int


def load_from_zoo(name: str, model: Model, shapes_only: bool) -> Network:
    """Build the zoo network `name` with `model`'s options. `shapes_only` skips the default weights' download."""
    if detector := DETECTORS.get(name):  # The width and weights options apply to the backbone.
        backbone_model = replace(model, resolution=model.resolution or RESOLUTION)
        backbone = load_from_zoo(detector.backbone, backbone_model, shapes_only)
        return detector.build_network(backbone, _format_name(name, model), model.width)
    entry, weights_option = ZOO[name], str(model.weights or "")
    if weights_option == "none" or (shapes_only and model.weights is None):
        preprocess, labels = _override_resolution(entry.preprocess, model), get_imagenet_labels()
        graph = build_graph_within_limits(entry.get_architecture(model.width), preprocess.size, len(labels))
        if not shapes_only:
            graph = randomize_weights(graph) if name in MOBILENETS else initialize_weights(graph)
        return Network(_format_name(name, model), graph, preprocess, labels, trained=False)
    if weights_option.startswith(_HUB_PREFIX):
        config = _download_hub_config(weights_option)
        _require_same_network(name, config, weights_option)
        return _load_repository(name, model, weights_option, config)
    if (path := Path(weights_option).expanduser()).is_file():
        return _load_weights_file(name, model, path)
    pretrained = _find_pretrained(name, model)
    weights = _read_state_dict(name, timm_hub.download_file(pretrained.repository))
    return _build_network(name, model, weights, pretrained.preprocess, get_imagenet_labels())


def load_from_hub(name: str, model: Model) -> Network:
    """Load `name` (`hf:owner/name`), a timm checkpoint of any zoo architecture, with `model`'s options."""
    reject_zoo_options(model, name)
    config = _download_hub_config(name)
    zoo_name, width = _find_zoo_entry(config.architecture or "")
    if zoo_name is None:
        raise MobilefitError(
            f"{name} is a {config.architecture}, which is not in the zoo (see `mobilefit models`).\n"
            "Export it to ONNX and pass that file, or pass the torch module to mobilefit.api."
        )
    return _load_repository(zoo_name, replace(model, width=width), name, config)


def reject_zoo_options(model: Model, source: str) -> None:
    """Raise MobilefitError if `model` sets a width or weights, which `source` already determines."""
    if model.width != 1 or model.weights:
        options = f"{format_option('width')} and {format_option('weights')}"
        raise MobilefitError(f"{options} apply to zoo names; {source} has its own.")


def load_from_yaml(path: Path, model: Model, shapes_only: bool) -> Network:
    composition = read_composition(path)
    try:
        return _build_untrained(composition, model, shapes_only)
    except MobilefitError as error:
        raise MobilefitError(f"{path}: {error}") from error


def load_from_architecture(architecture: Architecture, model: Model, shapes_only: bool) -> Network:
    check_architecture(architecture)
    return _build_untrained(Composition("composed", architecture), model, shapes_only)


def _build_untrained(composition: Composition, model: Model, shapes_only: bool) -> Network:
    if model.weights not in (None, "none"):
        raise MobilefitError(f"A composed network takes no {format_option('weights')}. Run `mobilefit train`.")
    preprocess = replace(IMAGENET_PREPROCESS, size=model.resolution or composition.resolution)
    architecture = composition.architecture.scale_width(model.width)
    graph = build_graph_within_limits(architecture, preprocess.size, composition.classes)
    graph = graph if shapes_only else initialize_weights(graph)
    return Network(_format_name(composition.name, model), graph, preprocess, composition.labels, trained=False)


def _find_pretrained(name: str, model: Model) -> TimmCheckpoint:
    entry = ZOO[name]
    for pretrained in entry.pretrained:
        if pretrained.width == model.width and model.weights in (None, pretrained.tag):
            return pretrained
    tags = ", ".join(f"{option.tag} (width {option.width:g})" for option in entry.pretrained)
    choices = [f"Choose from {tags}"] if tags else []
    files = [file for file in entry.torchvision_files if file.width == model.width]
    if entry.timm or entry.torchvision:
        download = f"download {files[0].url} and " if files else ""
        choices.append(f"{download}pass {format_option('weights', 'PATH')}")
    hint = ", or ".join([*choices, f"pass {format_option('weights', 'none')} for random weights."])
    requested = f"file or tag '{model.weights}'" if model.weights else "pretrained weights on the Hugging Face Hub"
    raise MobilefitError(f"{name} at width {model.width:g} has no {requested}.\n{hint[0].upper()}{hint[1:]}")


def _load_weights_file(name: str, model: Model, path: Path) -> Network:
    config_path = path.with_name(timm_hub.CONFIG_FILE)
    weights = _read_state_dict(name, path, prefer_timm=config_path.is_file() or not state_dicts.is_torch_file(path))
    if isinstance(weights.library, TorchvisionSpec):
        # Preprocessing and labels are known only for torchvision's published files.
        digest = hash_file(path)
        for file in weights.library.files:
            if file.has_digest(digest):
                return _build_network(name, model, weights, file.preprocess, get_imagenet_labels())
        return replace(_build_network(name, model, weights, IMAGENET_PREPROCESS, ()), knows_preprocess=False)
    preprocess, labels, knows_preprocess = ZOO[name].preprocess, get_imagenet_labels(), True
    if config_path.is_file():
        config = timm_hub.read_config(config_path, "Fix or remove it.")
        _require_same_network(name, config, config_path)
        preprocess, labels = config.preprocess, config.labels or labels
    elif original := _find_pretrained_by_digest(ZOO[name], hash_file(path)):
        preprocess = original.preprocess
    else:  # timm's checkpoints of one architecture differ in normalization, which the tensors do not reveal.
        knows_preprocess = bool(model.mean and model.std)
    network = replace(_build_network(name, model, weights, preprocess, labels), knows_preprocess=knows_preprocess)
    if not (network.labels or model.labels or model.output_kind):
        hint = f"Pass {format_option('labels', 'FILE')}."
        raise MobilefitError(f"{path} has {weights.class_count} unnamed classes. {hint}")
    return network


def _find_pretrained_by_digest(entry: ZooEntry, digest: str) -> TimmCheckpoint | None:
    return next((file for file in entry.pretrained if file.digest and digest.startswith(file.digest)), None)


def _download_hub_config(name: str) -> timm_hub.TimmConfig:
    repository = name.removeprefix(_HUB_PREFIX)
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository, re.ASCII):
        raise MobilefitError(f"'{name}' is not of the form hf:owner/name, such as hf:timm/resnet18.a1_in1k.")
    path = timm_hub.download_file(repository, (timm_hub.CONFIG_FILE,))
    return timm_hub.read_config(path, "Export other libraries' models to ONNX, and pass that file.")


def _load_repository(name: str, model: Model, repository: str, config: timm_hub.TimmConfig) -> Network:
    weights = _read_state_dict(name, timm_hub.download_file(repository.removeprefix(_HUB_PREFIX)))
    labels = config.labels or (get_imagenet_labels() if config.is_imagenet else ())
    return _build_network(name, model, weights, config.preprocess, labels)


def _find_zoo_entry(timm_model: str) -> tuple[str | None, float]:
    """Return the zoo name (None if absent) and the width multiplier of `timm_model`."""
    width_match = re.fullmatch(r"(.+)_(\d{3})", timm_model)
    family, width = (width_match[1], int(width_match[2]) / 100) if width_match else (timm_model, 1.0)
    return next((name for name, entry in ZOO.items() if entry.timm and entry.timm.name == family), None), width


def _require_same_network(name: str, config: timm_hub.TimmConfig, source: str | Path) -> None:
    """Check `config`: networks that differ only in padding, epsilon or activations have the same tensor shapes."""
    if not config.architecture or (zoo_name := _find_zoo_entry(config.architecture)[0]) == name:
        return
    hint = f"Pass {zoo_name} as the model." if zoo_name else "Export it from timm to ONNX, and pass that file."
    raise MobilefitError(f"{source} is for {config.architecture}, not {name}. {hint}")


def _read_state_dict(name: str, path: Path, prefer_timm: bool = True) -> _StateDict:
    """Read `path` with the library whose key names match best. `prefer_timm` breaks ties, as for ResNets."""
    entry = ZOO[name]
    libraries = [library for library in (entry.timm, entry.torchvision)[:: 1 if prefer_timm else -1] if library]
    if not libraries:
        hint = f"Pass {format_option('weights', 'none')}, or pass an ONNX file."
        raise MobilefitError(f"Neither timm nor torchvision has {name}. {hint}")
    raw_tensors, graph = state_dicts.read_state_dict(path), entry.architecture.build()

    def match_library(library: TimmSpec | TorchvisionSpec) -> tuple[int, _StateDict]:
        key_names = library.key_names(graph)
        tensors = state_dicts.normalize_keys(raw_tensors, key_names)
        bias = tensors.get(f"{key_names['head.classifier']}.bias")
        class_count = bias.size if bias is not None and bias.size else len(get_imagenet_labels())
        match_count = sum(f"{key}.weight" in tensors for key in key_names.values())
        return match_count, _StateDict(path, library, tensors, class_count)

    return max(map(match_library, libraries), key=lambda match: match[0])[1]


def _build_network(
    name: str, model: Model, weights: _StateDict, preprocess: Preprocess, labels: tuple[str, ...]
) -> Network:
    preprocess = _override_resolution(preprocess, model)
    architecture = ZOO[name].get_architecture(model.width)
    if isinstance(weights.library, TorchvisionSpec):
        architecture = replace(architecture, epsilon=weights.library.epsilon)
    graph = build_graph_within_limits(architecture, preprocess.size, weights.class_count)
    graph = state_dicts.load_weights(graph, weights.tensors, weights.library.key_names(graph), weights.path)
    labels = labels if len(labels) == weights.class_count else ()
    task_spec = OutputTraits.from_graph(graph, len(labels)).infer_spec()
    # Weights for other classes than ImageNet's may have been trained on the user's images.
    provenance = EMPTY_PROVENANCE if labels == get_imagenet_labels() else UNKNOWN_PROVENANCE
    return Network(_format_name(name, model), graph, preprocess, labels, task_spec=task_spec, provenance=provenance)


def _override_resolution(preprocess: Preprocess, model: Model) -> Preprocess:
    return replace(preprocess, size=model.resolution or preprocess.size)


def _format_name(name: str, model: Model) -> str:
    return name if model.width == 1 else f"{name} x{model.width:g}"
