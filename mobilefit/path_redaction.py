"""Replacements for absolute paths, in files that users share."""

import getpass
import hashlib
import os
import platform
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath

from mobilefit.errors import MobilefitError
from mobilefit.storage import get_home_directory, write_atomically

_ALIAS = re.compile(r"@[0-9a-f]{8}(?=$|[/\\])")
_PATH_START = r"(?<![\w.~@/\\-])"
_PATH_IN_TEXT = re.compile(_PATH_START + r"""(?:[A-Za-z]:[/\\]|/)[^\s'",;:()]*[^\s'",;:().]""")


def is_private_path(path: str) -> bool:
    """Whether `path` is absolute on any platform, or leaves the working directory and has the user or host name."""
    is_absolute = PurePosixPath(path).is_absolute() or PureWindowsPath(path).is_absolute()
    return is_absolute or (path.startswith("..") and _has_account_name(path))


def redact_path(path: str) -> str:
    """`path` relative to the working directory, the user's home or an alias. `expand_path` reverses it."""
    if not is_private_path(path):
        return path
    if not (Path(path).is_absolute() or path.startswith("..")):  # From another platform.
        return PureWindowsPath(path).name
    # A file's own symbolic link is kept, since its name and its neighbors determine how it loads.
    absolute = Path(os.path.normpath(Path(path).parent.resolve() / Path(path).name))
    with suppress(ValueError):  # On another drive.
        relative = Path(os.path.relpath(absolute)).as_posix()
        # Via the root, a relative path would spell out the absolute one.
        if Path(os.path.commonpath([absolute, Path.cwd()])).name and not _has_account_name(relative):
            return relative
    if (home := Path.home().resolve()).name and absolute.is_relative_to(home):
        return Path("~", absolute.relative_to(home)).as_posix()
    if _has_account_name(absolute.name):
        return create_alias(absolute)
    return f"{create_alias(absolute.parent)}/{absolute.name}"


def redact_text(text: str, known_paths: Iterable[str] = ()) -> str:
    """Apply `redact_path` to each of `known_paths` in `text`, and to any other absolute path of this machine."""
    if "/" not in text and "\\" not in text:
        return text
    for path in sorted((path for path in known_paths if path in text and path.strip("/")), key=len, reverse=True):
        text = re.sub(rf"{_PATH_START}{re.escape(path)}(?![\w-])", redact_path(path).replace("\\", r"\\"), text)
    return _PATH_IN_TEXT.sub(lambda match: redact_path(match[0]) if _is_local_path(match[0]) else match[0], text)


def create_alias(directory: Path) -> str:
    """A name such as `@3fa2b1c0` for the absolute `directory`. Only MOBILEFIT_HOME records the mapping."""
    alias = f"@{hashlib.sha256(bytes(directory)).hexdigest()[:8]}"
    with suppress(MobilefitError, OSError):  # A read-only MOBILEFIT_HOME must not prevent a report.
        if not _get_alias_file(alias).exists():
            write_atomically(_get_alias_file(alias), bytes(directory))
    return alias


def expand_alias(path: str) -> str:
    """Replace a leading alias in `path` by its directory. Raises MobilefitError if the alias is unknown."""
    if not (match := _ALIAS.match(path)) or Path(match[0]).exists():
        return path
    try:
        return os.fsdecode(_get_alias_file(match[0]).read_bytes()) + path[match.end() :]
    except OSError:
        raise MobilefitError(
            f"{match[0]} in {path} is an alias for a directory on the machine that wrote the report. "
            "Replace it with that directory's path."
        ) from None


def expand_path(path: str | Path) -> Path:
    """Expand a leading alias or `~`, which a shell does not expand in `--out=~/models`."""
    return Path(expand_alias(str(path))).expanduser()


def _is_local_path(text: str) -> bool:
    """An ONNX layer name has the syntax of an absolute path, but its leading directories do not exist."""
    parts = Path(text).parts
    return len(parts) > 2 and Path(*parts[:3]).exists()


def _get_alias_file(alias: str) -> Path:
    return get_home_directory() / "aliases" / alias


def _has_account_name(path: str) -> bool:
    names = [platform.node().partition(".")[0], Path.home().name]
    with suppress(OSError):  # A container's user may have no name.
        names.append(getpass.getuser())
    return any(re.search(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", path, re.IGNORECASE) for name in names if name)
