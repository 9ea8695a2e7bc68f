"""Reads .safetensors files."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import load_file

from mobilefit.errors import MobilefitError
from mobilefit.networks.graph import Array


def read_tensors(path: Path) -> dict[str, Array]:
    try:
        return load_file(path)
    except (SafetensorError, OSError, TypeError, AttributeError) as error:
        hint = "Pass a complete float32 or float16 .safetensors file."
        raise MobilefitError(f"Cannot read {path} as safetensors ({error}). {hint}") from error
