"""The file beside exported models that holds their provenance, so that an app need not ship it."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from mobilefit.checksums import compute_checksum
from mobilefit.data.provenance import UNKNOWN_PROVENANCE, Provenance
from mobilefit.errors import MobilefitError
from mobilefit.networks.safetensors_io import read_tensors
from mobilefit.storage import MALFORMED_DATA_ERRORS, hash_file, translate_read_errors

PROVENANCE_FILE = "provenance.bin"


def serialize_provenance(provenance: Provenance, model_hashes: Iterable[str]) -> bytes:
    """Serialize `provenance` as that of the model files whose SHA-256 is among `model_hashes`."""
    tensors = provenance.to_tensors() | {"models": np.frombuffer(" ".join(sorted(model_hashes)).encode(), np.uint8)}
    return save(tensors | {"checksum": np.frombuffer(compute_checksum(tensors).encode(), np.uint8)})


def read_provenance(model_path: Path) -> Provenance:
    """Return the provenance stored beside `model_path`, which is unknown unless it was written for that file."""
    path = model_path.parent / PROVENANCE_FILE
    if not (path.is_file() and model_path.is_file()):
        return UNKNOWN_PROVENANCE
    try:
        tensors = read_tensors(path)
        if tensors.pop("checksum").tobytes().decode() != compute_checksum(tensors):
            raise ValueError("the checksum does not match")
        provenance, model_hashes = Provenance.from_tensors(tensors), tensors["models"].tobytes().decode().split()
    except (MobilefitError, *MALFORMED_DATA_ERRORS) as error:
        raise MobilefitError(f"{path} is damaged or not written by mobilefit. Restore it, or remove it.") from error
    with translate_read_errors(model_path):
        return provenance if hash_file(model_path) in model_hashes else UNKNOWN_PROVENANCE
