"""Discovers the images, classes and splits of a directory tree."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from mobilefit.data.splits import IMAGE_SUFFIX, TRAIN_NAMES, VAL_NAMES, Layout, Sample, Split
from mobilefit.errors import MobilefitError
from mobilefit.progress import logger

_SYSTEM_NAMES = ("__macosx", "@eadir", "thumbs.db")
_OTHER_SPLIT_PATTERN = re.compile(rf"({'|'.join(TRAIN_NAMES + VAL_NAMES)})\d+|unlabell?ed")


def find_layout(root: Path) -> Layout:
    """List the files under `root` by split, each labeled with its class directory.

    Raises `MobilefitError` if a directory such as train/ could be either a split or a class.
    """
    directories = {directory.name.casefold(): directory for directory in _list_subdirectories(root)}
    train = next((directories[name] for name in TRAIN_NAMES if name in directories), None)
    val = next((directories[name] for name in VAL_NAMES if name in directories), None)
    if train or val:
        others = [path for name, path in directories.items() if name not in TRAIN_NAMES + VAL_NAMES]
        return _resolve_split_names(root, train, val, others)
    if len(directories) == 1 and _has_only_subdirectories(root):
        (subdirectory,) = directories.values()
        if _has_only_subdirectories(subdirectory):  # an extra level from unpacking an archive
            return find_layout(subdirectory)
    return Layout(_create_split(root), None)


def list_unused_images(root: Path, layout: Layout) -> tuple[Path, ...]:
    """List the images under the directory `root` that `layout` neither uses nor reports as unusable."""
    splits = list(filter(None, (layout.train, layout.val)))
    listed = {file.path for split in splits for file in split.files}
    listed |= {file.path for split in splits for file in split.unusable}
    return tuple(path for path in _walk_images(root) if path not in listed)


def _resolve_split_names(root: Path, train: Path | None, val: Path | None, others: list[Path]) -> Layout:
    """Decide whether `train` and `val` are splits or classes, from `others`, the remaining directories of `root`."""
    named = list(filter(None, (train, val)))
    others = [directory for directory in others if _may_be_class(directory)]
    class_names = [_list_class_names(directory) for directory in named]
    if (
        val
        and class_names[-1] & {directory.name.casefold() for directory in others}
        and not (train and class_names[0] & class_names[-1])
    ):
        # The classes are at the top level, and val/ repeats them.
        files = tuple(_create_sample(path, root) for path in walk_files(root) if not path.is_relative_to(val))
        return Layout(Split(root, files), _create_split(val))
    # A directory with a split's classes is another split.
    classes = [directory for directory in others if not _list_class_names(directory) & set().union(*class_names)]
    is_nested = any(map(_has_only_subdirectories, named))
    if len(named) == 1 and classes and not is_nested:  # Next to car/ and bus/, a train/ of images is a class.
        return Layout(_create_split(root), None)
    if not classes or (len(named) == 2 and (class_names[0] & class_names[1] or (is_nested and len(classes) == 1))):
        entries = [entry for entry in _list_entries(root) if entry not in named]
        ignored = (path for entry in entries for path in (_walk_images(entry) if entry.is_dir() else [entry]))
        return Layout(_create_split(train), _create_split(val), tuple(filter(_has_image_suffix, ignored)))
    if len(classes) == 1:
        raise MobilefitError(
            f"{named[0]} could be a split, or a class like {classes[0].name}/.\n"
            f"If it is a split, move {classes[0].name}/ out of {root}. If it is a class, rename it, as in "
            f"{named[0].name}s/."
        )
    logger.info(
        f"{named[0]} is read as a class, like {classes[0].name}/ and {classes[1].name}/. "
        f"If it is a split, move those out of {root}."
    )
    return Layout(_create_split(root), None)


def _may_be_class(directory: Path) -> bool:
    """A directory is no class if its name is that of another split, or if it has no images but a model's sample."""
    if _OTHER_SPLIT_PATTERN.fullmatch(directory.name.casefold()):
        return False
    return any(not path.with_name("model.json").exists() for path in _walk_images(directory))


def _list_class_names(directory: Path) -> set[str]:
    return {subdirectory.name.casefold() for subdirectory in _list_subdirectories(directory)}


def _walk_images(directory: Path) -> Iterator[Path]:
    return filter(_has_image_suffix, walk_files(directory))


def _has_image_suffix(path: Path) -> bool:
    return bool(IMAGE_SUFFIX.fullmatch(path.suffix))


def _create_split(directory: Path | None) -> Split | None:
    if directory is None:
        return None
    return Split(directory, tuple(_create_sample(path, directory) for path in walk_files(directory)))


def _create_sample(path: Path, directory: Path) -> Sample:
    parts = path.parts[len(directory.parts) :]
    # macOS stores file names in decomposed Unicode.
    return Sample(path, unicodedata.normalize("NFC", parts[0]) if len(parts) > 1 else None)


def walk_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the non-hidden files under `directory`, and broken symlinks. Follows symlinks, except into `ancestors`."""
    real_path = directory.resolve()
    if real_path in ancestors:
        return
    for entry in _list_entries(directory):
        if entry.is_file() or not entry.exists():
            yield entry
        elif entry.is_dir():
            yield from walk_files(entry, (*ancestors, real_path))


def _list_subdirectories(directory: Path) -> list[Path]:
    return [entry for entry in _list_entries(directory) if entry.is_dir() and any(walk_files(entry))]


def _has_only_subdirectories(directory: Path) -> bool:
    has_images = any(map(_has_image_suffix, _list_entries(directory)))
    return not has_images and bool(_list_subdirectories(directory))


def _list_entries(directory: Path) -> list[Path]:
    try:
        entries = sorted(directory.iterdir(), key=lambda entry: entry.name)
    except OSError as error:
        raise MobilefitError(f"Cannot read the directory {directory}: {error.strerror}. Check the path.") from error
    return [entry for entry in entries if not entry.name.startswith(".") and entry.name.casefold() not in _SYSTEM_NAMES]
