"""torch's device, autocast dtype and CPU allocator settings."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

# glibc's `mallopt` parameters, with the values for training and those that glibc's dynamic tuning converges to.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_RETAINING_OPTIONS = {_TRIM_THRESHOLD: 2**31 - 1, _MMAP_MAX: 0}
_DEFAULT_OPTIONS = {_TRIM_THRESHOLD: 2**26, _MMAP_THRESHOLD: 2**25, _MMAP_MAX: 2**16}
_is_retaining = ContextVar("is_retaining", default=False)


def select_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def get_autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the autocast dtype for `device`, or None for a CPU without bfloat16 instructions."""
    if device.type == "cpu":
        return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else None
    lacks_bfloat16 = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.float16 if lacks_bfloat16 else torch.bfloat16


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Stop glibc from unmapping freed tensors, since the resulting page faults can double a step's time."""
    if _is_retaining.get() or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for option in _RETAINING_OPTIONS.items():
        libc.mallopt(*option)
    try:
        with _is_retaining.set(True):
            yield
    finally:
        for option in _DEFAULT_OPTIONS.items():
            libc.mallopt(*option)
        libc.malloc_trim(0)
