"""Reads a state dict without running code, and loads it into a zoo graph."""

import argparse
import pickle
import re
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from mobilefit.errors import MobilefitError, format_option
from mobilefit.importers.timm_hub import MAX_FILE_BYTES
from mobilefit.networks.graph import Array, Graph, Node, replace_weights
from mobilefit.networks.safetensors_io import read_tensors
from mobilefit.progress import logger
from mobilefit.storage import translate_read_errors

_NESTING_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net")
_EMA_KEYS = ("state_dict_ema", "model_ema")
_TORCH_MAGIC = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")  # A zip archive, or the legacy format's magic number.
_FIRST_DENSE_NODE = "head.hidden1"


def is_torch_file(path: Path) -> bool:
    with translate_read_errors(path), path.open("rb") as file:
        return file.read(4) in _TORCH_MAGIC


def read_state_dict(path: Path) -> dict[str, Array]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise MobilefitError(f"{path} is over the limit of {MAX_FILE_BYTES / 1e9:g} GB. Save the weights alone.")
    tensors = _read_torch_file(path) if is_torch_file(path) else read_tensors(path)
    return {key: value for key, value in tensors.items() if not key.endswith("num_batches_tracked")}


def _read_torch_file(path: Path) -> dict[str, Array]:
    import torch

    hint = "Save it with torch.save(model.state_dict(), PATH)."
    try:
        # Training scripts save their arguments with the weights. Unpickling a Namespace runs no code.
        with (
            path.open("rb") as file,
            torch.serialization.safe_globals([argparse.Namespace]),
            warnings.catch_warnings(action="ignore"),
        ):
            state = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if "zipfile format" in str(error):
            raise MobilefitError(
                f"{path} is in the format from before torch 1.6, which torch {torch.__version__} cannot read safely.\n"
                "If you trust it, save it again: torch.save(torch.load(PATH, weights_only=False), NEW_PATH)."
            ) from error
        raise MobilefitError(f"{path} has non-tensor objects that could run code when loaded. {hint}") from error
    except Exception as error:  # torch.load raises many exception types on malformed bytes.
        raise MobilefitError(f"{path} is damaged, or is not a state dict. {hint}") from error
    while isinstance(state, dict) and (keys := [k for k in _NESTING_KEYS if isinstance(state.get(k), dict)]):
        if any(key in state for key in _EMA_KEYS):
            logger.info(f"{path} also has EMA weights. Using '{keys[0]}'; to use the EMA, save it alone.")
        state = state[keys[0]]
    items = state.items() if isinstance(state, dict) else ()
    tensors = {str(key): value for key, value in items if isinstance(value, torch.Tensor)}
    if not tensors:
        raise MobilefitError(f"{path} has no tensors at the top level or under {', '.join(_NESTING_KEYS)}. {hint}")
    if sum(value.numel() for value in tensors.values()) > MAX_FILE_BYTES // 2:
        raise MobilefitError(f"{path} unpacks to over the limit of {MAX_FILE_BYTES / 1e9:g} GB. {hint}")
    try:
        return {key: value.detach().float().numpy() for key, value in tensors.items()}
    except (RuntimeError, TypeError) as error:
        raise MobilefitError(f"{path} has quantized, sparse or empty tensors. Pass the float weights.") from error


def normalize_keys(tensors: Mapping[str, Array], key_names: Mapping[str, str]) -> dict[str, Array]:
    """Strip a prefix such as DataParallel's `module.` from `tensors`, and restore the classifier's `key_names` key."""
    stem_key = f"{key_names['stem.conv']}.weight"
    prefixes = (key.removesuffix(stem_key) for key in tensors if f".{key}".endswith(f".{stem_key}"))
    prefix = min(prefixes, key=len, default="")
    normalized = {key.removeprefix(prefix): value for key, value in tensors.items()}
    # Fine-tuning often replaces the classifier by Sequential(Dropout, Linear).
    classifier = key_names["head.classifier"]
    nested_keys = [key for key in normalized if re.fullmatch(rf"{re.escape(classifier)}\.\d+\.(weight|bias)", key)]
    if len(nested_keys) == 2:
        for key in nested_keys:
            normalized[f"{classifier}.{key.rpartition('.')[2]}"] = normalized.pop(key)
    return normalized


def load_weights(graph: Graph, tensors: Mapping[str, Array], key_names: Mapping[str, str], path: Path) -> Graph:
    """Return `graph` with `tensors`, matched strictly by `key_names`. Raises MobilefitError, naming `path`."""
    unused, mismatch = set(tensors), f"{path} does not fit this model"
    hint = f"Check the model's name and {format_option('width')}."
    nodes = []
    for node in graph.nodes:
        weights = {}
        for role, placeholder in node.weights.items():
            key = f"{key_names[node.name]}.{role}"
            if key not in tensors:
                raise MobilefitError(f"{mismatch}: missing key {key}. {hint}")
            array = _to_conv_weight(tensors[key], node) if role == "weight" else tensors[key]
            if array.shape != placeholder.shape:
                raise MobilefitError(f"{mismatch}: {key} is {array.shape}, not {placeholder.shape}. {hint}")
            if not np.isfinite(array).all() or (role == "running_var" and array.min() < 0):
                raise MobilefitError(f"{path} has NaN or out-of-range values in {key}. Use an earlier checkpoint.")
            weights[role] = array
            unused.discard(key)
        nodes.append(replace_weights(node, **weights))
    if unused:
        raise MobilefitError(f"{mismatch}: unexpected key {min(unused)}. {hint}")
    return graph.replace_nodes(nodes)


def _to_conv_weight(weight: Array, node: Node) -> Array:
    """Reshape a dense layer's `weight` to that of a convolution whose kernel covers its input."""
    if node.name != _FIRST_DENSE_NODE or weight.ndim < 2 or not weight.size:
        return weight[:, :, None, None] if weight.ndim == 2 else weight
    _, channels, kernel, _ = node.weights["weight"].shape
    stored_kernel = round((weight[0].size / channels) ** 0.5)
    if weight[0].size != channels * stored_kernel**2:
        return weight
    filters = weight.reshape(len(weight), channels, stored_kernel, stored_kernel)
    if kernel == stored_kernel:
        return filters
    # torchvision adaptively pools the feature map to the stored size. Pooling is linear, so fold it into the weights.
    pooling_matrix = np.zeros((stored_kernel, kernel), np.float32)
    for index, row in enumerate(pooling_matrix):
        start, stop = index * kernel // stored_kernel, -(-(index + 1) * kernel // stored_kernel)
        row[start:stop] = 1 / (stop - start)
    folded: Array = filters.reshape(-1, stored_kernel**2) @ np.kron(pooling_matrix, pooling_matrix)
    return folded.reshape(len(weight), channels, kernel, kernel)
