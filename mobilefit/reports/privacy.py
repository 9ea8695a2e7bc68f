"""Removal of the dataset's images and of absolute paths from a result, before it is written."""

import ast
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

from mobilefit.networks.model import OPTION_SEPARATOR
from mobilefit.path_redaction import is_private_path, redact_path, redact_text

PYTHON_CALL_PREFIX = "api."
_PATH_FIELDS = ("folder", "origin", "file")
_IMAGE_FIELD = "thumbnail"
_STRING_LITERAL = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")


@dataclass(frozen=True)
class ReportOptions:
    """The private content that the user has requested. The field names are keys of report.json."""

    images: bool = False
    paths: bool = False


DEFAULT_REPORT_OPTIONS = ReportOptions()


def redact_result[Result](result: Result, options: ReportOptions) -> Result:
    """`result`, a tree of dataclasses, without the images and absolute paths that `options` do not request."""
    known_paths: set[str] = set()

    def redact_known_path(path: str) -> str:
        if is_private_path(path):
            known_paths.add(path)
        return redact_path(path)

    def redact_path_field(name: str, text: str) -> str:
        if name == "command":
            return _redact_command(text, redact_known_path)
        return redact_known_path(text) if name in _PATH_FIELDS else text

    def redact_text_field(name: str, text: str) -> str:
        return text if name in (_IMAGE_FIELD, "command") else redact_text(text, known_paths)

    if not options.images:
        result = remove_images(result)
    # Two passes, because a path with spaces can be found in a message only if it is already known.
    return result if options.paths else _map_strings(_map_strings(result, redact_path_field), redact_text_field)


def remove_images[Result](result: Result) -> Result:
    without_images: Result = _map_strings(result, lambda name, text: "" if name == _IMAGE_FIELD else text)
    return without_images


def _redact_command(command: str, redact: Callable[[str], str]) -> str:
    with suppress(ValueError, SyntaxError):  # A stored command may have been edited.
        if command.startswith(PYTHON_CALL_PREFIX):
            return _STRING_LITERAL.sub(lambda match: repr(redact(ast.literal_eval(match[0]))), command)
        tokens = shlex.split(command)
        redacted = ["".join(map(redact, re.split(OPTION_SEPARATOR, token))) for token in tokens]
        return command if redacted == tokens else shlex.join(redacted)
    return redact_text(command)


def _map_strings(value: Any, transform: Callable[[str, str], str], field_name: str = "") -> Any:
    """Apply `transform` to the field name and the text of every string in `value`."""
    if isinstance(value, str):
        return transform(field_name, value)
    if type(value) in (tuple, list):
        return type(value)(_map_strings(item, transform, field_name) for item in value)
    if is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in fields(value))
        return replace(value, **{name: _map_strings(getattr(value, name), transform, name) for name in names})
    return value
