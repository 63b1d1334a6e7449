"""jsonschema on a caller's own schema. Its patterns run under a deadline, and its numbers are exact."""

import contextvars
import datetime
import functools
import json
import re
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import jsonschema
import referencing
import regex

KEYWORD = "x-constraints"
Judge = Callable[[str, str | float], list[str]]  # from the JSON of x-constraints and a value to what that breaks
_SECONDS = 1.0  # for one text, and as much again for each so many characters
_CHARACTERS = 10_000
_REMEMBERED = 256
_deadline = contextvars.ContextVar[float]("deadline")
_judge = contextvars.ContextVar[Judge | None]("judge")
_FORMATS = jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])


@_FORMATS.checks("date-time", raises=ValueError)
def _is_date_time(value: Any) -> bool:
    return not isinstance(value, str) or bool(datetime.datetime.fromisoformat(value.upper()).tzinfo)


def dialect_of(text: str) -> Any:
    """The one that a schema names, or else the newest that has its keywords in the forms that it uses."""
    default = jsonschema.Draft202012Validator
    if re.search(r'"exclusiveM(ax|in)imum": (true|false)', text):
        default = jsonschema.Draft4Validator
    elif '"items": [' in text and '"prefixItems"' not in text:
        default = jsonschema.Draft201909Validator
    named = json.loads(text).get("$schema")
    return jsonschema.validators.validator_for({"$schema": named} if isinstance(named, str) else {}, default)


class Validator:
    """``text`` is the schema, as ``json.dumps`` writes it."""

    def __init__(self, text: str) -> None:
        # At a subschema that names its dialect, jsonschema would go back to its own keywords. With a registry of its
        # own, it fetches no $ref from the network.
        schema = json.loads(text, object_hook=_without_dialect)
        self._validator = _guarded(dialect_of(text))(schema, format_checker=_FORMATS, registry=referencing.Registry())
        self.may_hold = functools.lru_cache(_REMEMBERED)(self._may_hold)

    def fault(self, text: str, judge: Judge | None = None) -> str | None:
        """Why ``text`` is no JSON that the schema allows. Without a ``judge``, x-constraints play no part."""
        try:
            value = json.loads(text, object_pairs_hook=_with_distinct_keys, parse_constant=int)
        except (ValueError, RecursionError) as caught:
            return f"it is not JSON: {caught}"
        try:
            error = next(self._errors(value, len(text), judge), None)
        except Exception as caught:  # a deadline, or a schema that jsonschema cannot follow
            return f"it could not be checked: {caught!r:.100}"
        return error and f"at {error.json_path:.60}, {error.message:.200}"

    def _may_hold(self, start: bytes, brackets: bytes, judge: Judge | None = None) -> bool:
        """False if the finished values of ``start``, whose open ``brackets`` would close it, break the schema."""
        try:
            value = inner = json.loads(start + brackets)
            path = []  # to the innermost that is open
            for _ in brackets[1:]:
                path.append(len(inner) - 1 if isinstance(inner, list) else next(reversed(inner)))
                inner = inner[path[-1]]
            errors = self._errors(value, len(start), judge)
            return not any(not brackets or _is_final(error, path) for error in errors)
        except Exception:  # the check of the result will say so
            return True

    def _errors(self, value: Any, size: int, judge: Judge | None) -> Iterator[Any]:
        _judge.set(judge)
        _deadline.set(time.monotonic() + _SECONDS * (1 + size / _CHARACTERS))
        return self._validator.iter_errors(value)


@functools.cache
def _guarded(dialect: Any) -> Any:
    """jsonschema gives patterns to ``re``, which can backtrack for ever, and a ``$ref`` can multiply its work."""

    def reference(*arguments: Any) -> Iterator[Any]:
        _seconds_left()
        return dialect.VALIDATORS["$ref"](*arguments)

    own = {"pattern": _pattern, "patternProperties": _by_pattern, "additionalProperties": _additional}
    return jsonschema.validators.extend(
        dialect, own | {"$ref": reference, "multipleOf": _multiple_of, KEYWORD: _field_rules}
    )


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[Any]:
    if isinstance(value, str) and not _search(pattern, value):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _by_pattern(validator: Any, patterns: Any, value: Any, schema: Any) -> Iterator[Any]:
    for key in value if isinstance(value, dict) else ():
        for pattern in (pattern for pattern in patterns if _search(pattern, key)):
            yield from validator.descend(value[key], patterns[pattern], path=key, schema_path=pattern)


def _additional(validator: Any, inner: Any, value: Any, schema: Any) -> Iterator[Any]:
    listed, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
    for key in value if isinstance(value, dict) else ():
        if key not in listed and not any(_search(pattern, key) for pattern in patterns):
            yield from validator.descend(value[key], inner, path=key)


def _search(pattern: str, text: str) -> bool:
    return bool(regex.search(pattern, text, timeout=_seconds_left(), concurrent=True))


def _seconds_left() -> float:
    if (left := _deadline.get() - time.monotonic()) <= 0:
        raise TimeoutError
    return left


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> Iterator[Any]:
    """As doubles, 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield jsonschema.ValidationError(f"{value!r} is not a multiple of {step}")


def _field_rules(validator: Any, rules: Any, value: Any, schema: Any) -> Iterator[Any]:
    """On an array or an object, they are for each value inside it."""
    judge, stack = _judge.get(), list[tuple[list[Any], Any]]([([], value)])
    while judge and stack:
        path, inner = stack.pop()
        if isinstance(inner, list | dict):
            items = inner.items() if isinstance(inner, dict) else enumerate(inner)
            stack += reversed([([*path, step], child) for step, child in items])
        elif type(inner) in (str, int, float) and (faults := judge(json.dumps(rules), inner)):
            yield jsonschema.ValidationError(f"{KEYWORD} are not kept: {', '.join(faults)}", path=path)


def _is_final(error: Any, open_path: list[Any]) -> bool:
    """Whether no more text can mend it. The arrays and objects along ``open_path`` may still grow."""
    path = list(error.absolute_path)
    if path != open_path[: len(path)] or error.validator == "type":
        return True
    if error.validator == "uniqueItems":
        return len(path) == len(open_path)
    of_branches = [one for one in error.context if one.relative_schema_path]  # of anyOf or oneOf
    failed = {one.relative_schema_path[0] for one in of_branches if _is_final(one, open_path)}
    return bool(failed) and all(one.relative_schema_path[0] in failed for one in of_branches)


def _without_dialect(one: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in one.items() if name != "$schema" or not isinstance(value, str)}


def _with_distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(one := dict(pairs)) < len(pairs):
        raise ValueError("an object has a key twice")
    return one
