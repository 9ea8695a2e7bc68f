"""mobilefit's home directory, atomic writes, size-limited reads and file locks."""

import hashlib
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import platformdirs
from filelock import FileLock

from mobilefit.errors import MobilefitError

MALFORMED_DATA_ERRORS = (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError)
"""The exceptions raised by reading JSON with an unexpected structure."""
PARTIAL_PREFIX = ".mobilefit-partial-"
"""The name prefix of files and directories that are still being written."""
_STALE_AGE_S = 3600


def get_home_directory() -> Path:
    """Return the directory of latency tables and caches: `MOBILEFIT_HOME`, or the platform's user data directory."""
    return Path(os.environ.get("MOBILEFIT_HOME") or platformdirs.user_data_path("mobilefit")).expanduser()


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` from writing `path` into a `MobilefitError`."""
    try:
        yield
    except OSError as error:
        hint = "Choose a writable directory with free space."
        raise MobilefitError(f"Cannot write {path}: {error.strerror}. {hint}") from error


def write_and_sync(path: Path, content: bytes) -> None:
    """Write `content` to `path` and fsync it."""
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_atomically(path: Path, content: bytes | str) -> None:
    """Replace `path` with `content`, or leave it unchanged if the process dies. Raises `MobilefitError` on failure."""
    partial_path = path.parent / f"{PARTIAL_PREFIX}{uuid.uuid4().hex}"
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_stale_partials(path.parent.absolute())
        try:
            write_and_sync(partial_path, content.encode() if isinstance(content, str) else content)
            partial_path.replace(path)
        finally:
            partial_path.unlink(missing_ok=True)


@cache
def _remove_stale_partials(directory: Path) -> None:
    """Delete killed writers' files, once per process. Goes by age, since a live writer may be on another host."""
    for partial_path in directory.glob(f"{PARTIAL_PREFIX}*"):
        with suppress(OSError):
            if time.time() - partial_path.stat().st_mtime > _STALE_AGE_S:
                partial_path.unlink()


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` from reading `path` into a `MobilefitError`."""
    try:
        yield
    except OSError as error:
        raise MobilefitError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_with_limit(path: Path, limit_bytes: int, description: str) -> bytes:
    """Read `path`. Raises `MobilefitError`, naming the file type `description`, if it exceeds `limit_bytes`."""
    with translate_read_errors(path), path.open("rb") as file:
        content = file.read(limit_bytes + 1)
    if len(content) > limit_bytes:
        raise MobilefitError(f"{path} is over {limit_bytes / 1e6:g} MB, too large for {description}.")
    return content


def read_text_with_limit(path: Path, limit_bytes: int, description: str, hint: str) -> str:
    """Decode `read_with_limit(path, limit_bytes, description)`. Raises `MobilefitError` with `hint` unless UTF-8."""
    content = read_with_limit(path, limit_bytes, description)
    with suppress(UnicodeError):
        if b"\0" not in content:  # UTF-16 without a BOM can be valid UTF-8.
            return content.decode("utf-8-sig")
    raise MobilefitError(f"{path} is not UTF-8 text. {hint}")


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def format_data_error(error: Exception) -> str:
    """Format `error`, one of `MALFORMED_DATA_ERRORS`, for an error message."""
    return f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)


def check_format_version(path: Path, version: object, max_version: int) -> None:
    """Raise `MobilefitError` unless `version`, read from `path`, is an integer from 1 to `max_version`."""
    if not isinstance(version, int) or version < 1:
        raise MobilefitError(f"{path} has no valid format_version, so it is damaged or not written by mobilefit.")
    if version > max_version:
        hint = "Upgrade mobilefit."
        raise MobilefitError(f"{path} has format version {version}, and this release reads up to {max_version}. {hint}")


def create_file_lock(path: Path) -> FileLock:
    """Return an inter-process lock on `path`. The lock file stays out of the user's directory, which may be shipped."""
    lock_directory = get_home_directory() / "locks"
    with translate_write_errors(lock_directory):
        lock_directory.mkdir(parents=True, exist_ok=True)
    return FileLock(lock_directory / hashlib.sha256(bytes(path.resolve())).hexdigest()[:32])
