"""The record of the samples that a network was trained, selected or calibrated on, without their paths or pixels."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mobilefit.data.near_duplicates import SIGNATURE_DTYPE, Signatures

_DIGEST_DTYPE = np.dtype("<u8")
_TENSOR_PREFIX = "provenance/"


def encode_digests(content_hashes: Iterable[str]) -> NDArray[np.uint64]:
    """Return the first 64 bits of each of the hexadecimal `content_hashes`."""
    return np.array([int(content_hash[:16], 16) for content_hash in content_hashes], _DIGEST_DTYPE)


@dataclass(frozen=True, eq=False)
class Provenance:
    """The default describes a network that has seen no user data, such as one from the zoo."""

    trained_digests: NDArray[np.uint64] = field(default_factory=lambda: encode_digests(()))
    trained_signatures: Signatures = field(default_factory=lambda: np.empty(0, SIGNATURE_DTYPE))
    held_out_digests: NDArray[np.uint64] = field(default_factory=lambda: encode_digests(()))
    """Earlier validation samples, which a new split holds out again."""
    is_complete: bool = True
    """False if the network, or a parent or teacher of it, was also trained on samples that were not recorded."""

    @property
    def is_empty(self) -> bool:
        return not (len(self.trained_digests) or len(self.held_out_digests))

    def merge(self, *others: Provenance) -> Provenance:
        """Return the provenance of a network that derives from this one's and from those of `others`."""
        parts = (self, *others)
        trained_digests = np.unique(np.concatenate([part.trained_digests for part in parts]))
        signatures = np.concatenate([part.trained_signatures for part in parts])
        return Provenance(
            trained_digests,
            np.unique(signatures.view(f"V{SIGNATURE_DTYPE.itemsize}")).view(SIGNATURE_DTYPE),
            np.setdiff1d(np.concatenate([part.held_out_digests for part in parts]), trained_digests),
            all(part.is_complete for part in parts),
        )

    def to_tensors(self) -> dict[str, NDArray[Any]]:
        tensors: dict[str, NDArray[Any]] = {
            "trained_digests": self.trained_digests,
            "trained_signatures": np.ascontiguousarray(self.trained_signatures).view(np.uint8),
            "held_out_digests": self.held_out_digests,
            "is_complete": np.array([self.is_complete], np.uint8),
        }
        return {_TENSOR_PREFIX + name: tensor for name, tensor in tensors.items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, NDArray[Any]]) -> Provenance:
        """Read what `to_tensors` added to `tensors`. Raises KeyError or ValueError if it is malformed."""
        if not any(name.startswith(_TENSOR_PREFIX) for name in tensors):
            return UNKNOWN_PROVENANCE

        def read_array(name: str, dtype: np.dtype[Any]) -> NDArray[Any]:
            return np.frombuffer(tensors[_TENSOR_PREFIX + name].tobytes(), dtype)

        return cls(
            read_array("trained_digests", _DIGEST_DTYPE),
            read_array("trained_signatures", SIGNATURE_DTYPE),
            read_array("held_out_digests", _DIGEST_DTYPE),
            bool(read_array("is_complete", np.dtype(np.uint8)).item()),
        )


EMPTY_PROVENANCE = Provenance()
UNKNOWN_PROVENANCE = Provenance(is_complete=False)
"""That of another tool's model, or of a checkpoint from a release that kept no record."""


def merge_provenances(provenances: Iterable[Provenance]) -> Provenance:
    return EMPTY_PROVENANCE.merge(*provenances)
