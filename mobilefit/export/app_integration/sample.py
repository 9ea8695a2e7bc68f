"""The byte layout of the sample tensors beside a model."""

from mobilefit.networks.graph import Array


def serialize_tensors(*tensors: Array) -> bytes:
    """Concatenate `tensors` in row-major order, little-endian."""
    return b"".join(tensor.astype(tensor.dtype.newbyteorder("<")).tobytes() for tensor in tensors)
