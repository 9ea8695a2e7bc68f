"""Stored names for records, so that hashes and unfinished runs do not depend on Python names.

A record is a dataclass or named tuple under `@stored_as`. Its tag and field names are a file format: rename the class
and its fields freely, but keep those strings and the field order. To change the fields of a record that unfinished runs
store, pass `migrate`. To add a field to a record that is hashed, end its stored name with "?".
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

type Migration = Callable[[dict[str, Any]], dict[str, Any]]


@dataclass(frozen=True)
class RecordSchema:
    record_type: Any
    tag: str
    attributes: dict[str, str]
    """The Python attribute for each stored field name."""
    optional_fields: frozenset[str]
    migrate: Migration

    def get_fields(self, record: object) -> dict[str, Any]:
        return {name: getattr(record, attribute) for name, attribute in self.attributes.items()}

    def create_record(self, stored_fields: dict[str, Any]) -> Any:
        return self.record_type(**{self.attributes[name]: value for name, value in self.migrate(stored_fields).items()})


SCHEMAS_BY_TYPE: dict[type, RecordSchema] = {}
SCHEMAS_BY_TAG: dict[str, RecordSchema] = {}


def stored_as[T: type[Any]](tag: str, field_names: str = "", migrate: Migration = dict) -> Callable[[T], T]:
    """Register a record under `tag`. `field_names` has one space-separated stored name per field, in field order.

    "_" excludes a field. A trailing "?" omits it from hashes while it has its default value.
    `migrate` converts the stored fields of any earlier release to the current ones.
    """

    def register_record(record_type: T) -> T:
        attributes = record_type._fields if issubclass(record_type, tuple) else [f.name for f in fields(record_type)]  # type: ignore[attr-defined]
        names = field_names.split()
        schema = RecordSchema(
            record_type,
            tag,
            {name.rstrip("?"): attribute for name, attribute in zip(names, attributes, strict=True) if name != "_"},
            frozenset(name[:-1] for name in names if name.endswith("?")),
            migrate,
        )
        if SCHEMAS_BY_TAG.setdefault(tag, schema) is not schema:
            raise ValueError(f"The tag {tag!r} is already registered")
        SCHEMAS_BY_TYPE[record_type] = schema
        return record_type

    return register_record


def encode_literal(value: object) -> str:
    """Version 1 of the text that stored hashes digest: Python literal syntax, with records as `Tag(field=value)`.

    Raises TypeError for a record that is not registered.
    """
    if schema := SCHEMAS_BY_TYPE.get(type(value)):
        arguments = (
            f"{name}={encode_literal(item)}"
            for name, item in schema.get_fields(value).items()
            if name not in schema.optional_fields or item != _get_default(schema, name)
        )
        return f"{schema.tag}({', '.join(arguments)})"
    if hasattr(value, "__dataclass_fields__") or hasattr(value, "_fields"):
        raise TypeError(f"{type(value).__name__} needs @stored_as to be hashed")
    if isinstance(value, tuple):
        return f"({', '.join(map(encode_literal, value))}{',' * (len(value) == 1)})"
    if isinstance(value, list):
        return f"[{', '.join(map(encode_literal, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{encode_literal(key)}: {encode_literal(item)}" for key, item in value.items()) + "}"
    return repr(value)


def encode_ascii(value: object) -> str:
    """`encode_literal(value)` with non-ASCII characters escaped."""
    return encode_literal(value).encode("ascii", "backslashreplace").decode()


def compute_hash(value: object, *, escape_unicode: bool = True) -> str:
    """The SHA-256 of `encode_ascii(value)`, or of `encode_literal(value)` in UTF-8 without `escape_unicode`."""
    return hashlib.sha256((encode_ascii if escape_unicode else encode_literal)(value).encode()).hexdigest()


def _get_default(schema: RecordSchema, name: str) -> object:
    return schema.record_type.__dataclass_fields__[schema.attributes[name]].default


def hash_values(*parts: object) -> str:
    return compute_hash(parts)
