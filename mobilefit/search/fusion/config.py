"""Parses the YAML configuration of `fuse`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from mobilefit import yaml_files as yaml
from mobilefit.data.modalities import MAX_MODALITIES, MODALITY_NAME_PATTERN, ModalityKind
from mobilefit.data.paired_tables import MAX_COLUMNS, ColumnSpec
from mobilefit.encoding import stored_as
from mobilefit.errors import MobilefitError
from mobilefit.importers.loading import WIDTH_RANGE
from mobilefit.networks.model import ChannelOrder
from mobilefit.networks.ops import ActivationKind
from mobilefit.networks.validation import MAX_SPECTROGRAM, RESOLUTION_RANGE
from mobilefit.networks.zoo import ZOO_NAMES

SMALL_EXTRACTOR = "small"
MAX_TAPS = 16


@stored_as("Space", "layers activations widths samples rounds finalists brief_epochs full_epochs extractor_epochs")
@dataclass(frozen=True)
class SearchSpace:
    """The search space and the training budget. The field names are the keys of `search:`."""

    layers: int = 3
    activations: tuple[ActivationKind, ...] = ("relu", "sigmoid", "tanh")
    widths: tuple[int, ...] = (32, 64, 128)
    samples: int = 8
    rounds: int = 3
    finalists: int = 4
    brief_epochs: float | None = None
    full_epochs: float | None = None
    extractor_epochs: float | None = None


@dataclass(frozen=True)
class ModalityConfig:
    column_spec: ColumnSpec
    location: str
    """The file and line, for error messages."""
    extractor: str | Path = SMALL_EXTRACTOR
    taps: tuple[str, ...] = ()
    model_options: Mapping[str, Any] = field(default_factory=dict)
    """Keyword arguments of `Model`."""
    audio_options: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class FusionConfig:
    name: str
    data: Path
    label: str | None
    modalities: tuple[ModalityConfig, ...]
    space: SearchSpace


def read_config(path: Path) -> FusionConfig:
    """Parse the file at `path`. Raises MobilefitError, with the line number, for an invalid setting."""
    parsers: dict[str, yaml.Parser] = {"name": yaml.parse_text, "data": yaml.parse_text, "label": yaml.parse_text}
    parsers |= dict.fromkeys(("modalities", "search"), lambda node: node)
    with yaml.open_document(yaml.read_file(path, "a fusion configuration"), path) as root:
        values = yaml.parse_settings(root, parsers, "the settings `data:` and `modalities:`")
        entries = list(yaml.iterate_entries(values.get("modalities"), "names, each followed by its indented settings"))
        if "data" not in values:
            raise yaml.NodeError(root, "add `data:`, with the CSV file that pairs the samples.")
        if not 2 <= len(entries) <= MAX_MODALITIES:
            message = f"`modalities:` lists {len(entries)}, and fusion takes from 2 to {MAX_MODALITIES}."
            raise yaml.NodeError(values.get("modalities", root), message)
        modalities = tuple(_parse_modality(path, name, body) for name, body in entries)
        search = yaml.parse_settings(values.get("search"), _SEARCH_PARSERS, "indented settings, such as `layers: 3`")
    if len({modality.column_spec.name.lower() for modality in modalities}) < len(modalities):
        raise MobilefitError(f"{path} has two modalities whose names differ only in case. Rename one.")
    name, data = values.get("name", path.stem), _resolve_path(path, values["data"])
    return FusionConfig(name, data, values.get("label"), modalities, SearchSpace(**search))


def _parse_modality(path: Path, key: yaml.Node, body: yaml.Node) -> ModalityConfig:
    if not re.fullmatch(MODALITY_NAME_PATTERN, name := yaml.parse_text(key)):
        message = f"{name!r} cannot name a modality. Use letters, digits and _, and set its `column:`."
        raise yaml.NodeError(key, message)
    parsers = _COMMON_PARSERS | _MODEL_PARSERS | _AUDIO_PARSERS
    values = yaml.parse_settings(body, parsers, f"the settings of {name}, such as `kind: image`")
    if "kind" not in values:
        raise yaml.NodeError(key, f"{name} needs `kind:` image, audio or vector.")
    kind, extractor = values["kind"], values.get("extractor", SMALL_EXTRACTOR)
    keys_by_kind = {"image": _MODEL_PARSERS, "audio": [*_AUDIO_PARSERS, "width", "weights"], "vector": ()}
    allowed = {*_COMMON_PARSERS, *keys_by_kind[kind]}
    allowed -= {"width", "weights", "channel_order"} if extractor == SMALL_EXTRACTOR else set()
    if invalid := next((setting for setting in values if setting not in allowed), None):
        raise yaml.NodeError(key, f"`{invalid}:` does not apply to {name}, of kind {kind} with extractor {extractor}.")
    if kind == "vector" and extractor != SMALL_EXTRACTOR:
        raise yaml.NodeError(key, f"{name} is a vector, so its extractor is trained from scratch. Remove `extractor:`.")
    columns = (*values.get("column", ()), *values.get("columns", ())) or (f"{name}*" if kind == "vector" else name,)
    if kind != "vector" and len(columns) > 1:
        raise yaml.NodeError(key, f"{name} takes one file column. Define one modality per column.")
    if extractor not in (SMALL_EXTRACTOR, *ZOO_NAMES) and (local_path := _resolve_path(path, extractor)).exists():
        extractor = local_path
    if "weights" in values and (local_path := _resolve_path(path, values["weights"])).is_file():
        values["weights"] = local_path
    model, audio = ({key: values[key] for key in group if key in values} for group in (_MODEL_PARSERS, _AUDIO_PARSERS))
    location = f"{path}, line {key.start_mark.line + 1}"
    return ModalityConfig(ColumnSpec(name, kind, columns), location, extractor, values.get("taps", ()), model, audio)


def _resolve_path(config_path: Path, name: str) -> Path:
    return config_path.parent / (Path.home() / name[2:] if name.startswith("~/") else name.replace("\\", "/"))


def _make_list_parser(parse: yaml.Parser, max_count: int) -> yaml.Parser:
    def parse_list(node: yaml.Node) -> tuple[Any, ...]:
        if not 0 < len(yaml.get_items(node)) <= max_count:
            raise yaml.NodeError(node, f"expected from 1 to {max_count} values.")
        return tuple(dict.fromkeys(map(parse, yaml.get_items(node))))

    return parse_list


def _parse_channel_values(node: yaml.Node) -> tuple[float, ...]:
    values = tuple(map(yaml.make_float_parser(0, 1), yaml.get_items(node)))
    if len(values) not in (1, 3):
        raise yaml.NodeError(node, "expected one number or three, as in [0.485, 0.456, 0.406].")
    return values * (3 // len(values))


def _parse_weights(node: yaml.Node) -> str:
    return "none" if yaml.parse_text(node).lower() == "none" else yaml.parse_text(node)


_COMMON_PARSERS: dict[str, yaml.Parser] = {
    "kind": yaml.make_choice_parser(*get_args(ModalityKind)),
    "column": _make_list_parser(yaml.parse_text, MAX_COLUMNS),
    "columns": _make_list_parser(yaml.parse_text, MAX_COLUMNS),
    "extractor": yaml.parse_text,
    "taps": _make_list_parser(yaml.parse_text, MAX_TAPS),
}
_MODEL_PARSERS: dict[str, yaml.Parser] = {
    "width": yaml.make_float_parser(*WIDTH_RANGE),
    "weights": _parse_weights,
    "resolution": yaml.make_int_parser(8, RESOLUTION_RANGE[1]),
    "mean": _parse_channel_values,
    "std": _parse_channel_values,
    "crop_pct": yaml.make_float_parser(0.25, 1),
    "interpolation": yaml.make_choice_parser("bilinear", "bicubic"),
    "channel_order": yaml.make_choice_parser(*get_args(ChannelOrder)),
}
_AUDIO_PARSERS: dict[str, yaml.Parser] = {
    "sample_rate": yaml.make_int_parser(100, 384_000),
    "seconds": yaml.make_float_parser(0.01, 60),
    "window_ms": yaml.make_float_parser(1, 1000),
    "hop_ms": yaml.make_float_parser(0.5, 1000),
    "bands": yaml.make_int_parser(2, MAX_SPECTROGRAM[0]),
}
_SEARCH_PARSERS: dict[str, yaml.Parser] = {
    "layers": yaml.make_int_parser(1, 8),
    "activations": _make_list_parser(yaml.make_choice_parser(*get_args(ActivationKind)), 16),
    "widths": _make_list_parser(yaml.make_int_parser(2, 2048), 16),
    "samples": yaml.make_int_parser(2, 200),
    "rounds": yaml.make_int_parser(1, 50),
    "finalists": yaml.make_int_parser(1, 50),
    **dict.fromkeys(("brief_epochs", "full_epochs", "extractor_epochs"), yaml.make_float_parser(0.01, 10_000)),
}
