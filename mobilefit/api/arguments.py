"""Validation and normalization of the public functions' arguments."""

from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path

from mobilefit.errors import MobilefitError, format_option, get_interface
from mobilefit.export.lowering import Format, Precision
from mobilefit.importers.loading import load_network
from mobilefit.networks.model import Model, ModelSource
from mobilefit.networks.network import Network
from mobilefit.path_redaction import expand_alias, expand_path
from mobilefit.profilers.ethos.support import check_npu_target
from mobilefit.profilers.targets import Target, find_target

PathLike = str | Path
type ModelLike = Model | ModelSource
DEFAULT_MODEL = Model()


def to_path(path: PathLike) -> Path:
    return expand_path(path)


def to_optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else to_path(path)


def to_output_directory(path: PathLike) -> Path:
    directory = to_path(path)
    if directory.suffix.lower() in (".tflite", ".onnx") and not directory.is_dir():
        raise MobilefitError(f"{format_option('out')} is a directory, not a file such as {path}.")
    return directory


def to_sequence[Item](items: Sequence[Item]) -> Sequence[Item]:
    """Wrap a single item in a list, so that a string is not iterated character by character."""
    return [items] if isinstance(items, str | Path | Model) else items  # type: ignore[list-item]


def to_model(model: ModelLike) -> Model:
    """Expands the aliases that a report's command has in place of absolute paths."""
    model = model if isinstance(model, Model) else Model(model)
    paths = {key: value for key, value in vars(model).items() if isinstance(value, str | Path)}
    return replace(model, **{key: type(path)(expand_alias(str(path))) for key, path in paths.items()})  # type: ignore[arg-type]


def load_model(model: ModelLike, *, shapes_only: bool = False) -> Network:
    return load_network(to_model(model), shapes_only=shapes_only)


def load_auxiliary_model(model: ModelLike, option_name: str) -> Network:
    """Load a teacher or a parent. The command line's model options do not reach it, so its errors say what does."""
    try:
        (network := load_model(model)).require_preprocess()
    except MobilefitError as error:
        if get_interface() == "api" or not any(format_option(field.name) in str(error) for field in fields(Model)):
            raise
        example = format_option(option_name, f"{to_model(model).name},mean=0.5,std=0.5")
        hint = f"Those flags apply only to MODEL. Append a {option_name}'s options to its name, as in {example}."
        raise MobilefitError(f"{str(error).replace('\n', ' ')}\n{hint}") from error
    return network


def find_targets(names: Sequence[str], devices: PathLike | None) -> list[Target]:
    if not names:
        raise MobilefitError("Give at least one target. `mobilefit devices` lists them.")
    return [find_target(name, to_optional_path(devices)) for name in dict.fromkeys(to_sequence(names))]


def resolve_file_type(target: Target, format: Format | None, precision: Precision | None) -> tuple[Format, Precision]:
    file_type = format or target.format, precision or target.precision
    if target.npu:
        check_npu_target(target, *file_type)
    return file_type
