"""The checksum that detects damage in a stored file of tensors."""

import hashlib
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray


def compute_checksum(tensors: Mapping[str, NDArray[Any]], text: str = "") -> str:
    """The SHA-256 of `text`, and of the names, types, shapes and values of `tensors`."""
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(ascii((name, tensor.dtype.name, tensor.shape)).encode())
        digest.update(tensor.tobytes())
    return digest.hexdigest()
