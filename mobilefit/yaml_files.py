"""Parses user-written YAML as nodes, which preserve line numbers, duplicate keys and literal text such as 1.20."""

import difflib
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from yaml import Node as Node

from mobilefit.errors import MobilefitError
from mobilefit.storage import read_with_limit

MAX_FILE_BYTES = 200_000

Parser = Callable[[Node], Any]


class NodeError(Exception):
    """An error at one YAML node. `open_document` converts it into a `MobilefitError`."""

    def __init__(self, node: Node | None, message: str) -> None:
        super().__init__(message)
        self.line = node.start_mark.line + 1 if node else 1


def read_file(path: Path, description: str) -> bytes:
    return read_with_limit(path, MAX_FILE_BYTES, description)


@contextmanager
def open_document(content: bytes, path: Path) -> Iterator[Node | None]:
    """Yield the root node of `content`, or None if it is empty.
    A syntax error, or a `NodeError` raised in the context, becomes a `MobilefitError` with `path` and the line."""
    try:
        root = yaml.compose(content, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "Indent with spaces, and put text with special characters in single quotes."
        raise MobilefitError(f"{path}, line {line}: {error.problem}.\n{hint}") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise MobilefitError(f"{path} is not readable YAML. Save it as UTF-8 text.") from error
    try:
        yield root
    except NodeError as error:
        raise MobilefitError(f"{path}, line {error.line}: {error}") from None


def suggest_choice(word: str, choices: Collection[str], *, list_all: bool = False) -> str:
    """Name the closest of `choices` to `word`. List them all if none is close, or with `list_all`."""
    hints = [f"Did you mean {match!r}?" for match in difflib.get_close_matches(word.lower(), choices, n=1)]
    return " ".join([*hints, f"Choose from {', '.join(choices)}."] if list_all or not hints else hints)


def is_null(node: Node) -> bool:
    return node.tag.endswith(":null")


def is_list(node: Node) -> bool:
    return isinstance(node, yaml.SequenceNode)


def get_items(node: Node) -> list[Node]:
    """Return the items of the sequence `node`, or `[node]` for any other node."""
    return list(node.value) if is_list(node) else [node]


def iterate_entries(node: Node | None, expected: str) -> Iterator[tuple[Node, Node]]:
    """Yield the keys and values of the mapping `node`. Raises `NodeError` for a duplicate key or a non-mapping."""
    if node is None or is_null(node):
        return
    if not isinstance(node, yaml.MappingNode):
        raise NodeError(node, f"expected {expected}.")
    line_by_key: dict[str, int] = {}
    for key, value in node.value:
        if (name := parse_text(key)) in line_by_key:
            raise NodeError(key, f"{name!r} is already on line {line_by_key[name]}. Keep one of them.")
        line_by_key[name] = key.start_mark.line + 1
        yield key, value


def parse_settings(node: Node | None, parsers: Mapping[str, Parser], expected: str) -> dict[str, Any]:
    """Parse each value of `node` with its key's entry in `parsers`. `expected` describes the mapping in errors."""
    values = {}
    for key, value in iterate_entries(node, expected):
        if key.value not in parsers:
            raise NodeError(key, f"unknown setting {key.value!r}. {suggest_choice(key.value, parsers)}")
        try:
            values[key.value] = parsers[key.value](value)
        except NodeError as error:
            raise NodeError(key, f"{key.value}: {error}") from None
    return values


def parse_text(node: Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise NodeError(node, "expected one value, not a list or a mapping.")
    if is_null(node) or not node.value.strip() or "\0" in node.value:
        raise NodeError(node, "has no usable value. Give one or remove the line.")
    return str(node.value).strip()


def make_regex_parser(pattern: str, expected: str) -> Callable[[Node], str]:
    def parse(node: Node) -> str:
        if not re.fullmatch(pattern, parse_text(node), re.ASCII):
            raise NodeError(node, f"expected {expected}, not {node.value!r}.")
        return parse_text(node)

    return parse


def make_choice_parser(*choices: str) -> Callable[[Node], str]:
    def parse(node: Node) -> str:
        if parse_text(node).lower() not in choices:
            raise NodeError(
                node, f"{node.value!r} is not allowed. {suggest_choice(node.value, choices, list_all=True)}"
            )
        return parse_text(node).lower()

    return parse


def parse_bool(node: Node) -> bool:
    return make_choice_parser("true", "false", "yes", "no")(node) in ("true", "yes")


def make_int_parser(low: int, high: int) -> Callable[[Node], int]:
    def parse(node: Node) -> int:
        if not re.fullmatch(r"[0-9]{1,9}", parse_text(node)) or not low <= int(node.value) <= high:
            raise NodeError(node, f"expected an integer from {low} to {high}, not {node.value!r}.")
        return int(node.value)

    return parse


def make_float_parser(low: float, high: float) -> Callable[[Node], float]:
    def parse(node: Node) -> float:
        is_decimal = re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", parse_text(node))
        if not is_decimal or not low <= float(node.value) <= high:
            expected = f"a number from {low:g} to {high:g} with a decimal point"
            raise NodeError(node, f"expected {expected}, not {node.value!r}.")
        return float(node.value)

    return parse
