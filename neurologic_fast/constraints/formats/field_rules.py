"""``x-constraints`` in a schema: which of them hold for the value at a path, and how they read in a prompt."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import regex

from .schema import Schema, Subschema, constants_of, list_of, map_of
from .validator import KEYWORD

Step = str | int  # a key or an index
Ways = frozenset[frozenset[str]]  # a value has to keep all the rules of one of them. A rule is named by its JSON.
FREE: Ways = frozenset([frozenset()])
_TYPES = {"string": {"string"}, "number": {"number", "integer"}, "object": {"object"}, "array": {"array"}}
_WAYS = 64  # that steer a value. With more, it is only checked once it is whole.
_PATTERN_SECONDS = 1.0
_WORDING = {
    "min_sentences": "At least {} sentences.",
    "max_sentences": "At most {} sentences.",
    "min_words": "At least {} words.",
    "max_words": "At most {} words.",
    "min_chars": "At least {} characters.",
    "max_chars": "At most {} characters.",
    "span_of": "Copied word for word from the text.",
    "quotes_from": "Any quote is word for word.",
    "numbers_from": "No number that is not in the text.",
}


def ways_at(schema: Schema, path: Sequence[Step], kind: str, written: Any = None) -> Ways:
    """For a "string" or a "number". ``written`` is the document so far, which may rule out branches of a union."""
    layers, values = [_with_branches(schema, [schema.for_grammar])], [written]
    for step in path:
        layers.append(_with_branches(schema, [child for one in layers[-1] for child in _children(one, step)]))
        values.append(None if values[-1] is None else values[-1][step])
    below: dict[int, Ways] = {}
    for depth in reversed(range(len(layers))):  # no recursion, since a recursive schema allows any depth
        layer = _Layer(schema, path[depth] if depth < len(path) else None, kind, values[depth], below)
        below = {id(one): layer.ways(one) for one in layers[depth]}
    return below[id(schema.for_grammar)] or FREE


class _Layer:
    """The subschemas of one value on a path, from which it takes the ``step``. ``below`` has the ways after that."""

    def __init__(self, schema: Schema, step: Step | None, kind: str, value: Any, below: dict[int, Ways]) -> None:
        self._schema, self._step, self._value, self._below = schema, step, value, below
        self._kind = kind if step is None else "object" if isinstance(step, str) else "array"
        self._known: dict[int, Ways] = {}

    def ways(self, one: Any) -> Ways:
        """Empty if the value cannot be one of that subschema's."""
        if not isinstance(one, dict):
            return FREE if one else frozenset()
        if id(one) not in self._known:
            self._known[id(one)] = FREE  # for a reference that leads back to it
            self._known[id(one)] = _combined(self._parts(one)) if self._fits(one) else frozenset()
        return self._known[id(one)]

    def _parts(self, one: Subschema) -> Iterator[Ways]:
        if name := self._schema.rules_of.get(id(one)):
            yield frozenset([frozenset([name])])
        yield from map(self.ways, self._schema.merged(one))
        for branches in filter(None, (list_of(one, "anyOf"), list_of(one, "oneOf"))):
            yield frozenset().union(*map(self.ways, branches))
        for child in () if self._step is None else _children(one, self._step):
            yield self._below[id(child)] if isinstance(child, dict) else self.ways(child)

    def _fits(self, one: Subschema) -> bool:
        """By its type, and by the keys and the constants that an object has so far."""
        types = list_of(one, "type") or [one.get("type")]
        if types != [None] and _TYPES[self._kind].isdisjoint(types):
            return False
        for key, value in self._value.items() if isinstance(self._value, dict) else ():
            for child in _children(one, key) if key != self._step else ():
                parts = [child, *self._schema.merged(child)] if isinstance(child, dict) else []
                lists = (constants_of(part) for part in parts if isinstance(part, dict))
                if child is False or any(constants and value not in constants for constants in lists):
                    return False
        return True


def _combined(parts: Iterator[Ways]) -> Ways:
    ways = FREE
    for part in parts:
        ways = frozenset(one | other for one, other in itertools.product(ways, part))
        if frozenset() in ways or len(ways) > _WAYS:
            ways = FREE
    return ways


def _with_branches(schema: Schema, subschemas: list[Any]) -> list[Subschema]:
    """Also those that speak of the same value."""
    found: dict[int, Subschema] = {}
    while subschemas:
        if isinstance(one := subschemas.pop(), dict) and id(one) not in found:
            found[id(one)] = one
            subschemas += [*schema.merged(one), *list_of(one, "anyOf"), *list_of(one, "oneOf")]
    return list(found.values())


def _children(one: Subschema, step: Step) -> list[Any]:
    if isinstance(step, int):
        firsts = list_of(one, "prefixItems") or list_of(one, "items")
        rest = one.get("additionalItems" if isinstance(one.get("items"), list) else "items", True)
        return [firsts[step] if step < len(firsts) else rest]
    patterns = map_of(one, "patternProperties")
    children = [child for pattern, child in patterns.items() if _matches(pattern, step)]
    children += [map_of(one, "properties")[step]] if step in map_of(one, "properties") else []
    return children or [one.get("additionalProperties", True)]


def _matches(pattern: str, key: str) -> bool:
    try:
        return bool(regex.search(pattern, key, timeout=_PATTERN_SECONDS))
    except (regex.error, TimeoutError):  # the check of the result will say so
        return False


def described(schema: Any) -> Any:
    """For a prompt: with words in place of its rules. A model would take a banned word or a source for a request."""
    if KEYWORD not in (text := json.dumps(schema)):
        return schema

    def describe(one: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(rules := one.get(KEYWORD), dict) or not isinstance(one.get("description", ""), str):
            return one
        words = [phrase for phrase in map(_first_phrase, _as_list(rules.get("include"))) if phrase]
        sentences = [one.get("description", ""), f"Use the words: {', '.join(words)}." if words else ""]
        sentences += [text.format(rules[name]) for name, text in _WORDING.items() if rules.get(name)]
        description = " ".join(filter(None, sentences))
        others = {name: value for name, value in one.items() if name != KEYWORD}
        return others | {"description": description} if description else others

    return json.loads(text, object_hook=describe)


def _first_phrase(clause: Any) -> str:
    phrases = clause.get("phrases") if isinstance(clause, dict) and "at_least" in clause else clause
    return next((phrase for phrase in _as_list(phrases) if isinstance(phrase, str)), "")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
