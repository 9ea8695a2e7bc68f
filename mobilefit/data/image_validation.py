"""Validates and hashes image files, and caches the results so that each file is decoded once across runs."""

import hashlib
import json
import os
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from mobilefit.cores import get_thread_count
from mobilefit.data.images import ImageError, NotAnImageError, UnreadableError, describe_decoders, load_pixels
from mobilefit.data.near_duplicates import SIGNATURE_DTYPE, SIGNATURE_PREPROCESS, compute_signature
from mobilefit.errors import MobilefitError
from mobilefit.progress import track_progress
from mobilefit.storage import MALFORMED_DATA_ERRORS, get_home_directory, hash_file, write_atomically

_FORMAT_VERSION = 2
_MTIME_RESOLUTION_NS = 2_000_000_000  # FAT's. A newer file could change again without changing its mtime.

_Status = Literal["photo", "damaged", "other", "unreadable"]  # stored in the cache; "photo" is a valid image
_IDENTITY_PATTERN = re.compile(f"[0-9a-f]{{64}} [0-9a-f]{{{2 * SIGNATURE_DTYPE.itemsize}}}")


class ImageIdentity(NamedTuple):
    """Both fields are hexadecimal."""

    content_hash: str
    signature: str


class ValidationResult(NamedTuple):
    kind: _Status
    detail: str
    """The content hash of a valid image, otherwise the reason that the file is unusable."""
    signature: str = ""

    @property
    def identity(self) -> ImageIdentity | None:
        return ImageIdentity(self.detail, self.signature) if self.kind == "photo" else None

    def is_well_formed(self) -> bool:
        if self.identity:
            return bool(_IDENTITY_PATTERN.fullmatch(" ".join(self.identity)))
        return self.kind in get_args(_Status) and isinstance(self.detail, str)


_CacheEntries = dict[str, tuple[str, ValidationResult]]
"""By path: the file's signature, and its result at that signature."""


def validate_images(paths: Sequence[Path], source_name: str) -> list[ValidationResult]:
    """Validate `paths`, which are all the files of the directory or table `source_name`, the cache's key."""
    cache_key = ascii((str(Path.cwd()) if paths and not paths[0].is_absolute() else "", source_name))
    cache_path = get_home_directory() / "photos" / f"{hashlib.sha256(cache_key.encode()).hexdigest()[:32]}.json"
    cached = _load_cache(cache_path)
    signatures = {str(path): _get_file_signature(path) for path in paths}
    entries = {name: entry for name, entry in cached.items() if entry[0] and entry[0] == signatures.get(name)}
    pending = [name for name in signatures if name not in entries]
    executor = ThreadPoolExecutor(get_thread_count())
    try:
        results = executor.map(_validate_image, map(Path, pending))
        for name, result in zip(track_progress(pending, f"Checking {source_name}"), results, strict=True):
            entries[name] = signatures[name], result
    finally:  # An interrupted run keeps its results so far.
        executor.shutdown(cancel_futures=True)
        cacheable = {name: entry for name, entry in entries.items() if entry[0] and entry[1].kind != "unreadable"}
        if cacheable != cached:
            _save_cache(cache_path, cacheable)
    return [entries[str(path)][1] for path in paths]


def _validate_image(path: Path) -> ValidationResult:
    try:
        signature = compute_signature(load_pixels(path, SIGNATURE_PREPROCESS))
        return ValidationResult("photo", hash_file(path), signature.hex())
    except NotAnImageError as error:
        return ValidationResult("other", error.reason)
    except ImageError as error:
        return ValidationResult("unreadable" if isinstance(error, UnreadableError) else "damaged", error.reason)
    except OSError as error:
        return ValidationResult("unreadable", str(error.strerror))


def _get_file_signature(path: Path) -> str:
    """Return the file's size, mtime and ctime, or "" if they cannot reliably detect a change."""
    try:
        stat = os.stat(path)  # noqa: PTH116 - faster, and runs for every image
    except OSError:
        return ""
    if abs(time.time_ns() - stat.st_mtime_ns) < _MTIME_RESOLUTION_NS:
        return ""
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def _load_cache(cache_path: Path) -> _CacheEntries:
    """A cache that is missing, damaged or written with other decoders is treated as empty."""
    with suppress(OSError, *MALFORMED_DATA_ERRORS):
        cached = json.loads(cache_path.read_bytes())
        if (cached["format_version"], cached["decoders"]) == (_FORMAT_VERSION, describe_decoders()):
            entries = {name: (entry[0], ValidationResult(*entry[1])) for name, entry in cached["files"].items()}
            return {name: entry for name, entry in entries.items() if entry[1].is_well_formed()}
    return {}


def _save_cache(cache_path: Path, entries: _CacheEntries) -> None:
    """With concurrent runs, the last writer wins. An unwritable home directory only disables the cache."""
    with suppress(MobilefitError):
        content = {"format_version": _FORMAT_VERSION, "decoders": describe_decoders(), "files": entries}
        write_atomically(cache_path, json.dumps(content))
