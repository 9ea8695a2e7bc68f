"""The command line or Python call that reproduces an API call, for reports."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from mobilefit.networks.model import Model
from mobilefit.reports.privacy import PYTHON_CALL_PREFIX


def format_command_line(command: str, arguments: Sequence[object], options: Mapping[str, object]) -> str:
    """Quote `command`, `arguments` and `options`. A list repeats its option, and None or False omits it."""
    tokens = ["mobilefit", command, *map(_format_argument, arguments)]
    for name, values in options.items():
        for value in values if isinstance(values, list) else [values]:
            if value is not None and value is not False:
                tokens += [f"--{name.replace('_', '-')}", *([] if value is True else [_format_argument(value)])]
    return shlex.join(tokens)


def format_model_spec(model: Model) -> str:
    """`model` and its options in one argument, as `--parent` and `report` take it."""
    options = (f"{key.replace('_', '-')}={_format_argument(value)}" for key, value in get_model_options(model).items())
    return ",".join([_format_argument(model), *options])


def format_python_call(function: str, model: Model, keywords: Mapping[str, object]) -> str:
    """The API call, for in-memory models, which no command can name. A comment explains their variables."""
    variables: list[str] = []

    def format_value(value: object) -> str:
        if isinstance(value, Model):
            if not is_in_memory(value):
                name = repr(str(value.name))
            else:
                name = f"model_{len(variables) + 1}"
                variables.append(f"{name} is your {type(value.name).__name__}")
            options = get_model_options(value)
            return f"{PYTHON_CALL_PREFIX}Model({name}, {format_keywords(options)})" if options else name
        if isinstance(value, list):
            return f"[{', '.join(map(format_value, value))}]"
        return repr(str(value) if isinstance(value, Path) else value)

    def format_keywords(values: Mapping[str, object]) -> str:
        return ", ".join(f"{key}={format_value(value)}" for key, value in values.items() if value is not None)

    call = f"{PYTHON_CALL_PREFIX}{function}({format_value(model)}, {format_keywords(keywords)})"
    return f"{call}  # {', '.join(variables)}"


def is_in_memory(model: Model) -> bool:
    return not isinstance(model.name, str | Path)


def get_model_options(model: Model) -> dict[str, object]:
    """The loading options of `model` that differ from their defaults."""
    options = {key: value for key, value in vars(model).items() if key != "name" and value != getattr(Model, key)}
    return {key: tuple(value) if isinstance(value, list) else value for key, value in options.items()}


def _format_argument(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    if isinstance(value, Model):
        return str(value.name)
    return str(value)
