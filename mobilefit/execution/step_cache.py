"""The completed steps of a run, on disk, so that the same command resumes an interrupted one."""

import copy
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import Timeout
from safetensors import SafetensorError

from mobilefit.encoding import compute_hash
from mobilefit.errors import ConstraintsNotMet, MobilefitError, format_option
from mobilefit.execution.serialization import load_value, serialize_value
from mobilefit.progress import logger
from mobilefit.storage import (
    MALFORMED_DATA_ERRORS,
    check_format_version,
    create_file_lock,
    translate_write_errors,
    write_atomically,
)

FORMAT_VERSION = 2
_RUN_FILE = "run.json"


class StepCache:
    def __init__(self, directory: Path, inputs: dict[str, str] | None = None, is_writable: bool = True) -> None:
        self._directory, self._is_writable = directory, is_writable
        # Part of each key: runs with different home directories share no lock, and may write to one `directory`.
        self._inputs = sorted((inputs or {}).items())
        self._used_paths: set[Path] = set()

    def create_scope(self, key: str) -> StepCache:
        """A view whose steps are found only under the same `key`. An empty `key` gives this cache's own steps."""
        scope = copy.copy(self)
        scope._inputs = [*self._inputs, ("scope", key)] if key else self._inputs
        return scope

    def get_or_compute[T](self, name: str, compute: Callable[[], T]) -> T:
        result: T | None = self.read_step(name)
        if result is None:
            self.write_step(name, result := compute())
        return result

    def read_step(self, name: str) -> Any:
        """The result of the step `name`, or None if it is missing or unreadable."""
        path = self._get_path(name)
        self._used_paths.add(path)
        try:
            return load_value(path) if path.exists() else None
        except (OSError, SafetensorError, *MALFORMED_DATA_ERRORS):
            self._discard_later_steps(f"A step in {self._directory} cannot be read, so the run resumes from before it")
            return None

    def discard_outdated_steps(self, names: Iterable[str], description: str) -> None:
        """Redo all steps not read so far if an earlier release left any of `names`, which `description` explains."""
        if any(self._get_path(name).exists() for name in names):
            self._discard_later_steps(
                f"An earlier release started this run, so {description} and later steps are redone"
            )

    def write_step(self, name: str, value: object) -> None:
        if self._is_writable:
            self._used_paths.add(path := self._get_path(name))
            write_atomically(path, serialize_value(value))

    def _discard_later_steps(self, message: str) -> None:
        """They may depend on a step that is recomputed with a different result."""
        if self._is_writable:
            logger.info(message)
            for path in set(self._directory.glob("*.safetensors")) - self._used_paths:
                path.unlink(missing_ok=True)

    def _get_path(self, name: str) -> Path:
        return self._directory / f"{compute_hash((self._inputs, name))[:24]}.safetensors"


@contextmanager
def open_step_cache(
    directory: Path, inputs: dict[str, str], force: bool, scopes: Mapping[str, str] = {}
) -> Iterator[StepCache]:
    """The cache in `directory` for a run whose `inputs` have these hashes. `scopes` has each target's scope key.

    The directory is removed when the block ends normally or with `ConstraintsNotMet`. Other errors keep its steps.
    Raises MobilefitError if another run has locked it or, without `force`, left steps for other `inputs`.
    """
    try:
        lock = create_file_lock(directory).acquire(timeout=0)
    except Timeout:
        message = f"Another run is using {directory}. Wait for it, or choose another {format_option('out')}."
        raise MobilefitError(message) from None
    with lock:
        created_directories = [path for path in (directory, *directory.parents) if not path.exists()]
        _prepare_directory(directory, inputs, force, scopes)
        is_finished = False
        try:
            yield StepCache(directory, inputs)
            is_finished = True
        except ConstraintsNotMet:
            is_finished = True
            raise
        finally:
            if is_finished or not any(directory.glob("*.safetensors")):
                _remove_directory(directory)
                for path in created_directories:
                    with suppress(OSError):
                        path.rmdir()


def _remove_directory(directory: Path) -> None:
    # The run file goes first, so that no run resumes from a subset of the steps.
    (directory / _RUN_FILE).unlink(missing_ok=True)
    shutil.rmtree(directory, ignore_errors=True)


def _prepare_directory(directory: Path, inputs: dict[str, str], force: bool, scopes: Mapping[str, str]) -> None:
    run_file = directory / _RUN_FILE
    has_steps = run_file.exists() and any(directory.glob("*.safetensors"))
    changed_inputs = _find_changed_inputs(run_file, inputs, force) if has_steps else []
    if changed_inputs and not force:
        raise MobilefitError(
            f"{directory} has an unfinished run with other {' and '.join(changed_inputs)}, which this one cannot "
            f"resume.\nRun that command again to finish it, choose another {format_option('out')}, or pass "
            f"{format_option('force', True)} to discard it."
        )
    if has_steps and not changed_inputs:
        logger.info(f"Resuming the run in {directory}")
        stored_scopes = json.loads(run_file.read_bytes()).get("scopes", {})
        if names := ", ".join(name for name, key in scopes.items() if stored_scopes.get(name, "") != key):
            logger.info(f"The lowering or the latency model of {names} has changed, so its steps are redone")
    else:
        with translate_write_errors(directory):
            _remove_directory(directory)
    write_atomically(
        run_file, json.dumps({"format_version": FORMAT_VERSION, "inputs": inputs, "scopes": scopes}, indent=2)
    )


def _find_changed_inputs(run_file: Path, inputs: dict[str, str], force: bool) -> list[str]:
    try:
        stored = json.loads(run_file.read_bytes())
        if force and stored["format_version"] not in range(1, FORMAT_VERSION + 1):
            return ["format"]
        check_format_version(run_file, stored["format_version"], FORMAT_VERSION)
        changed_keys = [key for key, value in inputs.items() if stored["inputs"].get(key) != value]
        return ["images" if key == "photos" else key for key in changed_keys]  # The stored key is part of the hashes.
    except (OSError, *MALFORMED_DATA_ERRORS):
        return ["or damaged inputs"]
