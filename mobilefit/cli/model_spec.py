"""A model with its own options in one argument, as in `mobilenet_v2,width=0.5,resolution=160`."""

import inspect
import re
from dataclasses import replace
from pathlib import Path

from mobilefit.cli.options import parse_model_options
from mobilefit.errors import MobilefitError
from mobilefit.networks.model import OPTION_SEPARATOR, Model


def parse_model_spec(text: str) -> Model:
    """An existing path is never split. Raises MobilefitError for an unknown option or an invalid value."""
    name, *parts = re.split(OPTION_SEPARATOR, text)
    if not parts or Path(text).expanduser().exists():
        return Model(text)
    from pydantic import TypeAdapter, ValidationError

    parameters, values = inspect.signature(parse_model_options).parameters, {}
    for separator, value in zip(parts[::2], parts[1::2], strict=True):
        option = separator.strip(",=")
        if (key := option.replace("-", "_")) not in parameters:
            choices = ", ".join(parameters).replace("_", "-")
            raise MobilefitError(f"'{option}' in '{text}' is not a model option. Choose from {choices}.")
        try:
            values[key] = TypeAdapter(parameters[key].annotation).validate_python(value)
        except ValidationError as error:
            raise MobilefitError(f"Invalid {option} in '{text}': {error.errors()[0]['msg'].lower()}.") from None
    return replace(parse_model_options(**values), name=name)
