"""A backup of the models and the report that a command replaces, since several files cannot be renamed atomically."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mobilefit.errors import MobilefitError
from mobilefit.export.bundle import BUNDLE_FILES, MANIFEST_FILE
from mobilefit.progress import logger
from mobilefit.reports.files import REPORT_HTML_FILE, list_report_files
from mobilefit.storage import PARTIAL_PREFIX, create_file_lock, translate_write_errors

BACKUP_DIRECTORY = ".previous"
_PARTIAL_BACKUP_DIRECTORY = f"{PARTIAL_PREFIX}previous"
# Not an empty directory, which a copy of the output directory may omit.
_TARGET_MARKER_FILE = ".replaced"


@contextmanager
def lock_output_directory(directory: Path) -> Iterator[None]:
    """Exclude other writers of `directory`, and restore its backup if a killed command left one."""
    with create_file_lock(directory / BACKUP_DIRECTORY):
        if (directory / BACKUP_DIRECTORY).is_dir():
            logger.info(f"A command was interrupted while writing {directory}, so its previous files are restored")
            _restore_backup(directory)
        shutil.rmtree(directory / _PARTIAL_BACKUP_DIRECTORY, ignore_errors=True)
        yield


def recover_output_directory(directory: Path) -> None:
    if (directory / BACKUP_DIRECTORY).is_dir():
        with lock_output_directory(directory):
            pass


@contextmanager
def back_up_outputs(directory: Path, target_name: str) -> Iterator[None]:
    """Restore the report and the files of `target_name` unless the block completes. `directory` must be locked."""
    existing_names = [name for name in _list_output_names([target_name]) if (directory / name).is_file()]
    if not existing_names:
        yield
        return
    partial_backup = directory / _PARTIAL_BACKUP_DIRECTORY
    with translate_write_errors(directory):
        (partial_backup / target_name).mkdir(parents=True)
        (partial_backup / target_name / _TARGET_MARKER_FILE).touch()
        for name in existing_names:
            _link_or_copy(directory / name, partial_backup / name)
        partial_backup.replace(directory / BACKUP_DIRECTORY)
    try:
        yield
    except BaseException:
        with suppress(MobilefitError):  # The backup remains, and the next command restores it.
            _restore_backup(directory)
        raise
    _delete_backup(directory)


def _list_output_names(target_names: list[str]) -> list[Path]:
    """In the order of creation: a manifest precedes the files that it lists, and a report follows them."""
    bundle_names = dict.fromkeys((MANIFEST_FILE, *BUNDLE_FILES))
    bundle_paths = (Path(target_name, name) for target_name in target_names for name in bundle_names)
    return [*bundle_paths, *list_report_files(Path(REPORT_HTML_FILE))]


def _restore_backup(directory: Path) -> None:
    """Idempotent, so that it may be interrupted too."""
    backup = directory / BACKUP_DIRECTORY
    if not (target_names := [path.parent.name for path in backup.glob(f"*/{_TARGET_MARKER_FILE}")]):
        raise MobilefitError(f"{backup} was not written by mobilefit, which needs that name. Rename it.")
    names = _list_output_names(target_names)
    with translate_write_errors(directory):
        for name in reversed(names):
            (directory / name).unlink(missing_ok=True)
        for name in names:
            if (backup / name).is_file():
                (directory / name).parent.mkdir(exist_ok=True)
                _link_or_copy(backup / name, directory / name)
    _delete_backup(directory)


def _delete_backup(directory: Path) -> None:
    # Renamed first, so that a subset of it is never restored.
    with translate_write_errors(directory):
        shutil.rmtree(directory / _PARTIAL_BACKUP_DIRECTORY, ignore_errors=True)
        shutil.rmtree((directory / BACKUP_DIRECTORY).replace(directory / _PARTIAL_BACKUP_DIRECTORY))


def _link_or_copy(source: Path, destination: Path) -> None:
    """A hard link is a valid backup, because no output is modified in place."""
    try:
        destination.hardlink_to(source)
    except OSError:
        shutil.copy2(source, destination)
