"""The errors that a user can act on, and the spelling of options in their messages."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

type Interface = Literal["api", "cli"]

# Not a context variable, because worker threads would not inherit one.
_interface: Interface = "api"


class MobilefitError(Exception):
    """Invalid input or an unmet constraint. The message gives the cause and a hint in one or two lines."""


class ArgumentError(MobilefitError, TypeError):
    """A public function got an unknown keyword, or an argument of the wrong type."""


class TrainingDiverged(MobilefitError):
    """The loss is not finite. A command adds the hints that only it has."""


class ConstraintsNotMet(MobilefitError):
    """A run finished without meeting its constraints, so there is nothing to resume."""


class UnusableFile(MobilefitError):
    """An image or audio file that cannot be decoded. A dataset logs, counts and skips it."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"Cannot use {path}: {reason}.")
        self.path, self.reason = path, reason


def format_option(name: str, value: object = None) -> str:
    """The option `name` as the caller writes it: `--max-drop 2` in the CLI and `max_drop=2` in the API."""
    if _interface == "api":
        return f"`{name}`" if value is None else f"{name}={str(value) if isinstance(value, Path) else value!r}"
    flag = f"--{'no-' * (value is False)}{name.replace('_', '-')}"
    return flag if value is None or isinstance(value, bool) else f"{flag} {value}"


@contextmanager
def append_hint(error_type: type[MobilefitError], hint: str) -> Iterator[None]:
    """Add the line `hint` to an error of `error_type`, from code that does not know the caller's options."""
    try:
        yield
    except error_type as error:
        error.args = (f"{error}\n{hint}",)
        raise


def get_interface() -> Interface:
    return _interface


@contextmanager
def use_interface(interface: Interface) -> Iterator[None]:
    """Make `format_option` spell options for `interface`."""
    global _interface
    previous, _interface = _interface, interface
    try:
        yield
    finally:
        _interface = previous
