"""The boundary of the public functions: arguments are converted to their annotated types, or rejected."""

import errno
import functools
import inspect
import os
import reprlib
import sys
import tempfile
from annotationlib import Format, get_annotations
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import fields, replace
from pathlib import Path
from types import NoneType
from typing import Any, Literal, NotRequired, TypeAliasType, Union, get_args, get_origin

from mobilefit.errors import ArgumentError, MobilefitError, format_option, get_interface
from mobilefit.networks.architecture import Architecture
from mobilefit.networks.model import Model, ModelSource

_MODEL_TYPES = {field.name: field.type for field in fields(Model)}
_DESCRIPTIONS = {bool: "True or False", int: "an integer", float: "a number", str: "a string", Path: "a path"}
_HINTS = {
    "data": "Save the images in one directory per class, or list them in a CSV file. An ImageFolder's path is `.root`.",
    "images": "Save in-memory images as PNG files first.",
    "resolution": "Inputs are square, so pass one side.",
}


class _Mismatch(Exception):
    """A value cannot be converted to one type. Another member of its union may still take it."""


def validate_arguments[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Convert `function`'s arguments by its annotations, and report exhausted memory or disk as a MobilefitError."""

    @functools.wraps(function)
    def call_validated(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        signature = _expand_signature(function)
        try:
            arguments = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            misplaced = sorted((kwargs.keys() - signature.parameters.keys()) & _MODEL_TYPES.keys())
            hint = f" Pass it as Model(name, {misplaced[0]}=...)." if misplaced else ""
            raise ArgumentError(f"{function.__name__}(): {error}.{hint}") from None
        converted = {
            name: _convert_argument(name, arguments[name], signature.parameters[name].annotation)
            for name in kwargs | arguments  # In the caller's order, which a report's command line repeats.
        }
        untyped_function: Callable[..., Result] = function
        try:
            return untyped_function(**converted)
        except MemoryError as error:
            raise MobilefitError("Out of memory. Free some, or use a smaller model or input size.") from error
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise MobilefitError(
                f"Cannot write {error.filename or 'a file'}: {error.strerror}.\n"
                f"Free some space, or set TMPDIR if {tempfile.tempdir or 'the temporary directory'} is full."
            ) from error

    return call_validated


@functools.cache
def _expand_signature(function: Callable[..., Any]) -> inspect.Signature:
    """`function`'s signature, with `**options: Unpack[Options]` replaced by the keys of `Options`."""
    parameters = []
    for parameter in inspect.signature(function, annotation_format=Format.FORWARDREF).parameters.values():
        if parameter.kind is not parameter.VAR_KEYWORD:
            parameters.append(parameter)
            continue
        (options,) = get_args(parameter.annotation)
        for name, annotation in get_annotations(options).items():
            default = parameter.empty if name in options.__required_keys__ else None
            parameters.append(inspect.Parameter(name, parameter.KEYWORD_ONLY, default=default, annotation=annotation))
    return inspect.Signature(parameters)


def _convert_argument(name: str, value: Any, annotation: Any) -> Any:
    if isinstance(value, Set) and name in ("labels", "mean", "std"):
        raise ArgumentError(f"{format_option(name)} is a set, which has no order. Pass a list.")
    alternatives = _list_alternatives(annotation)
    if value is None and NoneType in alternatives:
        return None
    if get_interface() == "cli" and get_origin(annotation) is Sequence:  # A repeated flag has the singular name.
        return tuple(_convert_argument(name.removesuffix("s"), item, get_args(annotation)[0]) for item in value)
    for alternative in alternatives:
        try:
            return _convert_value(value, alternative)
        except _Mismatch:
            continue
    is_plain = isinstance(value, str | bytes | int | float | tuple | list | NoneType)
    actual = reprlib.repr(value) if is_plain else f"of type {type(value).__name__}"
    expected = " or ".join(_describe_type(alternative) for alternative in alternatives if alternative is not NoneType)
    raise ArgumentError(f"{format_option(name)} must be {expected}, but is {actual}. {_HINTS.get(name, '')}".strip())


def _list_alternatives(annotation: Any) -> list[Any]:
    """The members of the union `annotation`, less those that another member includes."""
    if annotation is ModelSource:  # Evaluating this alias would need torch.
        return [ModelSource]
    if isinstance(annotation, TypeAliasType):
        return _list_alternatives(annotation.__value__)
    if get_origin(annotation) not in (Union, NotRequired):
        return [annotation]
    members = [member for argument in get_args(annotation) for member in _list_alternatives(argument)]
    included = (ModelSource, str, Path) if Model in members else (str,) if Path in members else ()
    return [member for member in members if member not in included]


def _convert_value(value: Any, expected: Any) -> Any:
    if expected in (Model, ModelSource):
        return _convert_model(value) if expected is Model and isinstance(value, Model) else _convert_source(value)
    if hasattr(value, "tolist") and not isinstance(value, type):  # NumPy's and torch's scalars and arrays
        value = value.tolist()
    if expected is Path:
        return _convert_path(value)
    if get_origin(expected) is Literal:
        _require(isinstance(value, str) and value in get_args(expected))
    elif get_origin(expected) is Sequence:
        return _convert_sequence(value, get_args(expected)[0])
    elif get_origin(expected) is tuple:  # One value per channel, or one for all.
        values = _convert_sequence(value, get_args(expected)[0])
        _require(len(values) in (1, len(get_args(expected))))
        return values * (len(get_args(expected)) // len(values))
    elif expected is bool:
        _require(isinstance(value, int) and value in (0, 1))
        return bool(value)
    elif expected in (int, float):
        _require(isinstance(value, int | float) and not isinstance(value, bool))
        _require(expected is float or value.is_integer())
        return int(value) if expected is int else value
    else:
        _require(isinstance(value, expected))
    return value


def _convert_sequence(value: Any, item_type: Any) -> tuple[Any, ...]:
    """A single item counts as a sequence of one, and None as an empty one."""
    if value is None:
        return ()

    def convert_item(item: Any) -> Any:
        (alternative,) = _list_alternatives(item_type)
        return _convert_value(item, alternative)

    try:
        return (convert_item(value),)
    except _Mismatch:
        _require(isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping))
        return tuple(map(convert_item, value))


def _convert_path(value: Any) -> str | Path:
    _require(isinstance(value, str | os.PathLike) and "\0" not in os.fsdecode(value))
    return value if isinstance(value, str) else Path(os.fsdecode(value))


def _convert_source(value: Any) -> Any:
    # A caller that passes a module has already imported torch, which is slow to import.
    is_module = (torch := sys.modules.get("torch")) and isinstance(value, torch.nn.Module)
    return value if is_module or isinstance(value, Architecture) else _convert_path(value)


def _convert_model(model: Model) -> Model:
    values = dict(vars(model))
    match values["resolution"]:
        case [int(height), int(width)] if height == width:
            values["resolution"] = height
    return replace(
        model, **{name: _convert_argument(name, value, _MODEL_TYPES[name]) for name, value in values.items()}
    )


def _describe_type(expected: Any) -> str:
    if expected in (Model, ModelSource):
        return (
            "a zoo name, a path or a torch.nn.Module"
            if expected is ModelSource
            else "a model's name or path, or a Model"
        )
    if get_origin(expected) is Literal:
        return f"one of {', '.join(get_args(expected))}"
    if get_origin(expected) is Sequence:
        return f"a list in which each item is {_describe_type(_list_alternatives(get_args(expected)[0])[0])}"
    if get_origin(expected) is tuple:
        return f"one number or {len(get_args(expected))}"
    return _DESCRIPTIONS.get(expected) or f"a {expected.__name__}"


def _require(condition: bool) -> None:
    if not condition:
        raise _Mismatch
