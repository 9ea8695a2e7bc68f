"""A step's result as one safetensors file: arrays as tensors, and the rest as JSON. Loading it runs no code."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save

from mobilefit.checksums import compute_checksum
from mobilefit.encoding import SCHEMAS_BY_TAG, SCHEMAS_BY_TYPE

_COLLECTIONS = {"tuple": tuple, "list": list, "frozenset": frozenset}


def serialize_value(value: object) -> bytes:
    """`value` consists of JSON scalars, collections, arrays, tensors, bytes and `@stored_as` records."""
    arrays: dict[str, NDArray[Any]] = {}

    def encode_item(item: Any) -> Any:
        item_type = type(item)
        if schema := SCHEMAS_BY_TYPE.get(item_type):
            return [schema.tag, {name: encode_item(field) for name, field in schema.get_fields(item).items()}]
        if isinstance(item, Mapping):
            return ["mapping", [[encode_item(key), encode_item(entry)] for key, entry in item.items()]]
        if item_type in _COLLECTIONS.values():
            return [item_type.__name__, list(map(encode_item, item))]
        if isinstance(item, torch.Tensor | np.ndarray | bytes):
            array = np.asarray(memoryview(item) if isinstance(item, bytes) else item)
            arrays[name := str(len(arrays))] = np.array(array, order="C")
            return [item_type.__name__, name]
        return item.item() if isinstance(item, np.generic) else item

    structure = json.dumps(encode_item(value))
    return save(arrays, {"structure": structure, "checksum": compute_checksum(arrays, structure)})


def load_value(path: Path) -> Any:
    """Read what `serialize_value` wrote to `path`. Raises ValueError if it is damaged, and KeyError for a tag that no
    imported module registers."""
    with safe_open(path, "numpy") as file:
        metadata, names = file.metadata(), file.keys()
        arrays = {name: file.get_tensor(name) for name in names}
        if "checksum" in metadata and metadata["checksum"] != compute_checksum(arrays, metadata["structure"]):
            raise ValueError("its content does not match its checksum")

        def decode_item(item: Any) -> Any:
            if not isinstance(item, list):
                return item
            tag, content = item
            if tag == "mapping":
                return {decode_item(key): decode_item(entry) for key, entry in content}
            if tag in _COLLECTIONS:
                return _COLLECTIONS[tag](map(decode_item, content))
            if isinstance(content, str):
                array = arrays[content]
                return array.tobytes() if tag == "bytes" else torch.tensor(array) if tag == "Tensor" else array
            schema = SCHEMAS_BY_TAG[tag.rpartition(":")[2]]  # Format version 1 prefixed each tag with "module:".
            return schema.create_record({name: decode_item(field) for name, field in content.items()})

        return decode_item(json.loads(metadata["structure"]))
