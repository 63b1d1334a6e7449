"""What is read from a JSON schema besides its grammar."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from ...common import limits
from ...errors import ConstraintError

_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_COMBINED = {"allOf", "anyOf", "oneOf", "$ref"}
_OPEN = {"additionalProperties", "patternProperties", "minProperties"}


def checked_schema(schema: Any) -> dict[str, Any]:
    """A copy of a dict, of its JSON text, or of a pydantic model's schema."""
    schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
        copy = {} if schema is True else json.loads(text)
    except (TypeError, ValueError, RecursionError) as error:
        raise ConstraintError(f"json_schema is not JSON: {error}") from None
    limits.check("the length of json_schema", len(text), limits.FORMAT_CHARACTERS)
    if not isinstance(copy, dict):
        raise ConstraintError(f"json_schema must be a dict or a pydantic model, not {schema!r:.60}")
    return copy


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    stack = [schema]
    while stack:
        if isinstance(one := stack.pop(), list):
            stack += reversed(one)
        elif isinstance(one, dict):
            yield one
            stack += [one[name] for name in _NESTED if name in one]
            stack += [list(one[name].values()) for name in _MAPS if isinstance(one.get(name), dict)]


def closed(schema: dict[str, Any]) -> dict[str, Any]:
    """Its objects have only the properties that they list, unless they say otherwise: a model would invent more."""
    copy = json.loads(json.dumps(schema))
    parts = list(subschemas(copy))
    # Schemas that are merged each list only some of the properties.
    if not any(len(_list(one, "allOf")) > 1 or ("properties" in one and one.keys() & _COMBINED) for one in parts):
        for one in parts:
            listed = one.get("properties")
            if listed and isinstance(listed, dict) and _OPEN.isdisjoint(one):
                one["additionalProperties"] = any(str(name) not in listed for name in _list(one, "required"))
    return copy


def required_keys(schema: Mapping[str, Any]) -> list[str]:
    return list(dict.fromkeys(str(name) for one in subschemas(schema) for name in _list(one, "required")))


def constants(schema: Mapping[str, Any]) -> list[Any]:
    parts = list(subschemas(schema))
    return [value for one in parts for value in _list(one, "enum")] + [one["const"] for one in parts if "const" in one]


def has_free_strings(schema: Mapping[str, Any]) -> bool:
    """False if its only strings are its ``constants``."""
    for one in subschemas(schema):
        kinds = one.get("type") or ([] if one.keys() & _COMBINED else ["string"])
        kinds = [] if one.keys() & {"enum", "const"} else kinds if isinstance(kinds, list) else [kinds]
        parts = [*(one.get("properties") or {}).values(), *_list(one, "prefixItems")]
        parts += [
            one.get(name, True)
            for kind, name in (("object", "additionalProperties"), ("array", "items"))
            if kind in kinds
        ]
        if "string" in kinds or True in parts:
            return True
    return False


def _list(schema: Mapping[str, Any], name: str) -> list[Any]:
    return value if isinstance(value := schema.get(name), list) else []
