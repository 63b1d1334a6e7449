"""A caller's JSON schema, and a copy of it that llguidance can compile."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import referencing
import referencing.exceptions
import referencing.jsonschema

from ...common import limits
from ...common.pacing import checkpoint
from ...errors import ConstraintError
from .depth import check_depth, unfolded_size
from .validator import KEYWORD, Validator, dialect_of

Subschema = dict[str, Any]
_MAPS = ("properties", "patternProperties", "dependentSchemas")
_NESTED = (
    "items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf", "propertyNames",
    "not", "if", "then", "else", "contains", "unevaluatedItems", "unevaluatedProperties",
)  # fmt: skip
_COMBINED = {"allOf", "anyOf", "oneOf", "$ref"}
_OPEN = {"additionalProperties", "patternProperties", "minProperties"}
_COUNTS = [bound + unit for bound in ("min", "max") for unit in ("Items", "Length", "Properties")]
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_EXACT = 1 << 53  # llguidance keeps numbers as doubles
# Its formats have a 29th of February in each year, a year 0, and a 61st second in each minute.
_YEAR, _FOURTH = r"(\d{3}[1-9]|\d\d[1-9]0|\d[1-9]00|[1-9]000)", r"(0[48]|[2468][048]|[13579][26])"
_DAY = rf"^({_YEAR}-(0[13-9]-\d\d|1\d-\d\d|02-[01]\d|02-2[0-8])|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_CALENDAR = {"date": _DAY, "date-time": _DAY + r".\d\d:\d\d:[0-5]", "time": r"^\d\d:\d\d:[0-5]"}
_PATTERN_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|.", re.DOTALL)


class Schema:
    """``given`` is a copy of a dict, of its JSON text, or of a pydantic model's schema. ``banned`` finds a ban.

    With ``checks_values``, ``for_grammar`` allows more than ``given`` does, and ``validator`` has to see to the rest.
    """

    def __init__(self, schema: Any, banned: Callable[[str], object]) -> None:
        text = _text_of(schema)
        self.given, self.for_grammar = json.loads(text), json.loads(text)
        self.bans_met: list[object] = []  # those that have ruled out a value of an enum
        self.rules_of: dict[int, str] = {}  # the JSON of each subschema's x-constraints, by its id
        self._banned, self._targets = banned, dict[int, Any]()
        self.checks_values = "x-guidance" in self.given  # which can switch the grammar's checks off
        self.parts = self._reachable(referencing.jsonschema.specification_with(dialect_of(text).META_SCHEMA["$schema"]))
        self.validator = Validator(text)
        self.required_keys = list(dict.fromkeys(str(name) for one in self.parts for name in list_of(one, "required")))
        listed = [name for one in self.parts for name in map_of(one, "properties")] + self.required_keys
        # Schemas that are merged each list only some of the properties.
        merges = any(
            len(list_of(one, "allOf")) > 1 or ("properties" in one and one.keys() & _COMBINED) for one in self.parts
        )
        for one in self.parts:
            listed += self._rewrite_keys(one)
        for one in self.parts:
            self._rewrite(one)
            # A model would invent more properties than those that are listed.
            if not merges and map_of(one, "properties") and _OPEN.isdisjoint(one):
                one["additionalProperties"] = any(str(key) not in one["properties"] for key in list_of(one, "required"))
        unions = [list_of(one, name) for one in self.parts for name in ("anyOf", "oneOf")] if self.rules_of else []
        self.has_rules_in_unions = any(sum(one != {"type": "null"} for one in union) > 1 for union in unions)
        self.constants = [value for one in self.parts for value in constants_of(one)]
        listed += [key for value in _leaves(self.constants) if isinstance(value, dict) for key in value]
        self.named_keys = {name.encode(errors="replace") for name in listed}
        self.numbers = list(dict.fromkeys(number for one in self.parts for number in _multiples(one)))
        self.has_open_keys = self._leaves_free("object")
        self.has_free_strings = self._leaves_free("string")  # else its only strings are its constants

    @property
    def only_strings(self) -> list[str]:
        """Its values, if it lists them all and they are strings."""
        plain = all(one.keys() & {"enum", "const", "$ref", "allOf"} for one in self.parts)
        values = [one for one in self.constants if isinstance(one, str) and not self.validator.fault(json.dumps(one))]
        return values if plain and all(isinstance(one, str) for one in self.constants) else []

    def _leaves_free(self, kind: str) -> bool:
        """Whether it has a place for a string, or for an object with keys, of the model's own."""
        for one in self.parts:
            inner = [*map_of(one, "properties").values(), *map_of(one, "patternProperties").values()]
            inner += [part for name in _NESTED for part in list_of(one, name)]
            inner += [one.get("additionalProperties", True)] if "object" in _kinds(one) else []
            inner += [one.get("items", True)] if "array" in _kinds(one) else []
            closed = kind == "object" and one.get("additionalProperties") is False and "patternProperties" not in one
            if (kind in _kinds(one) and not closed) or any(part is True for part in inner):
                return True
        return False

    def _reachable(self, dialect: Any) -> list[Subschema]:
        """The subschemas of ``for_grammar`` that play a part."""
        parts, references = list[Subschema](), dict[Any, list[int]]()
        try:
            root = referencing.Registry().resolver_with_root(dialect.create_resource(self.for_grammar))
            stack = [(self.for_grammar, root)]
            while stack:
                one, resolver = stack.pop()
                if id(one) in references:
                    continue
                inner = [(part, resolver.in_subresource(dialect.create_resource(part))) for part in _inner(one)]
                if "$ref" in one:
                    with contextlib.suppress(referencing.exceptions.Unresolvable):  # llguidance names it
                        target = resolver.lookup(one["$ref"])
                        self._targets[id(one)] = target.contents
                        inner += [(target.contents, target.resolver)] if isinstance(target.contents, dict) else []
                parts.append(one)
                references[id(one)] = [id(part) for part, _ in inner]
                stack += reversed(inner)
        except (AttributeError, TypeError, ValueError, LookupError) as error:
            raise ConstraintError(f"json_schema has a malformed $ref, $id or subschema: {error!s:.200}") from None
        check_depth("json_schema", references, limits.SCHEMA_DEPTH, limits.RECURSIVE_PARTS)
        merged = {id(one): [id(part) for part in self.merged(one)] for one in parts}
        limits.check(
            "the size of an allOf in json_schema, with its references written out,",
            unfolded_size(merged),
            limits.MERGED_SCHEMAS,
        )
        return parts

    def merged(self, one: Subschema) -> list[Any]:
        """llguidance copies these into it, once for each way that leads to them."""
        members = one["allOf"] if isinstance(one.get("allOf"), list) else []
        return [*members, self._targets[id(one)]] if id(one) in self._targets else members

    def _rewrite_keys(self, one: Subschema) -> list[str]:
        """``propertyNames`` as a pattern, where it can be. Returns the keys that it names."""
        names = one.get("propertyNames")
        names = self._targets.get(id(names), names) if isinstance(names, dict) and len(names) == 1 else names
        if not isinstance(names, dict) or one.keys() & {"properties", "patternProperties"}:
            return []
        keywords = names.keys() - {"type", "title", "description"}
        keys = [key for key in constants_of(names) if isinstance(key, str)]
        if keys and keywords <= {"enum", "const"}:
            pattern = "^(" + "|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", key) for key in keys) + ")$"
        elif keywords == {"pattern"}:
            pattern = str(names["pattern"])
        elif keywords <= {"minLength", "maxLength"}:
            pattern = rf"^(.|\n){{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
        else:
            return []
        del one["propertyNames"]
        one |= {"patternProperties": {pattern: one.get("additionalProperties", True)}, "additionalProperties": False}
        return keys

    def _rewrite(self, one: Subschema) -> None:
        checkpoint()
        limits.check(
            "the number of properties of an object in json_schema", len(map_of(one, "properties")), limits.PROPERTIES
        )
        if KEYWORD in one:
            self.rules_of[id(one)] = _checked_rules(one, one.pop(KEYWORD))
        one |= {name: int(one[name]) for name in _COUNTS if isinstance(one.get(name), float) and one[name].is_integer()}
        self.checks_values |= bool(one.pop("uniqueItems", False)) or "oneOf" in one
        if isinstance(pattern := one.get("pattern"), str):
            one["pattern"] = _without_lookarounds(pattern)
            self.checks_values |= one["pattern"] != pattern
        if calendar := _CALENDAR.get(str(one.get("format"))):
            one["allOf"] = [*list_of(one, "allOf"), {"pattern": calendar}]
        for name, side in _BOUNDS.items():
            if isinstance(one.get(name), int | float) and one[name] * side > _EXACT:
                del one[name]
                self.checks_values = True
        for name in (*_BOUNDS, "multipleOf", "enum", "const"):
            for value in _leaves([one.get(name)]):
                if isinstance(value, int | float) and abs(value) > _EXACT:
                    raise ConstraintError(
                        f"json_schema cannot be used: {name} has {value!s:.40}, and beyond 2^53 a number would lose "
                        "its last digits. Make it a string"
                    )
        if values := constants_of(one):
            bans = [next(filter(None, map(self._ban_in, _leaves([value]))), None) for value in values]
            if any(bans):
                self.bans_met += filter(None, bans)
                one["enum"] = [value for value, ban in zip(values, bans, strict=True) if not ban]

    def _ban_in(self, value: Any) -> object:
        return isinstance(value, str) and self._banned(value)


def _text_of(schema: Any) -> str:
    schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False)
        if (length := len(text)) <= limits.FORMAT_CHARACTERS:
            text = json.dumps({} if schema is True else json.loads(text.encode()), allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ConstraintError(f"json_schema is not JSON: {error}") from None
    limits.check("the length of json_schema", length, limits.FORMAT_CHARACTERS)
    if not text.startswith("{"):
        raise ConstraintError(f"json_schema must be a dict or a pydantic model, not {schema!r:.60}")
    return text


def _checked_rules(one: Subschema, rules: Any) -> str:
    if not isinstance(rules, dict):
        raise ConstraintError(f"{KEYWORD} must be an object, not {rules!r:.60}")
    types = set(map(str, list_of(one, "type") or [one.get("type", "string")]))
    counts = types & {"number", "integer"} and rules.keys() <= {"numbers_from"}
    if not counts and types.isdisjoint(["string", "array", "object"]):
        raise ConstraintError(
            f"{KEYWORD} are for strings, and numbers_from for numbers too, but the type is {one['type']!r:.40}"
        )
    return json.dumps(rules)


def _without_lookarounds(pattern: str) -> str:
    """It matches all that ``pattern`` does."""
    kept, depth = [], 0
    for part in _PATTERN_PART.findall(pattern):
        if part.startswith("(?") or (depth and part == "("):
            depth += 1
        elif depth:
            depth -= part == ")"
        elif part not in (r"\b", r"\B"):
            kept.append(part)
    return pattern if depth else "".join(kept)


def _inner(one: Subschema) -> Iterator[Subschema]:
    for name, value in one.items():
        parts = (
            map_of(one, name).values() if name in _MAPS else (list_of(one, name) or [value]) if name in _NESTED else ()
        )
        yield from (part for part in parts if isinstance(part, dict))


def _kinds(one: Subschema) -> list[Any]:
    """The types of value that it leaves to the model."""
    if one.keys() & {"enum", "const"}:
        return []
    kinds = one.get("type") or ([] if one.keys() & _COMBINED else ["string", "object", "array"])
    return kinds if isinstance(kinds, list) else [kinds]


def constants_of(one: Subschema) -> list[Any]:
    return [one["const"]] if "const" in one else list_of(one, "enum")


def _multiples(one: Subschema) -> list[float]:
    """Those next to its bounds. A search by digits would seldom hit on one."""
    step, bounds = one.get("multipleOf"), [one[name] for name in _BOUNDS if isinstance(one.get(name), int | float)]
    if not isinstance(step, int | float) or not 1e-9 < step < _EXACT:
        return []
    return [round((bound // step + more) * step, 9) for bound in bounds for more in (0, 1, -1)]


def _leaves(values: list[Any]) -> Iterator[Any]:
    """The values, and all that they hold."""
    stack = list(values)
    while stack:
        yield (value := stack.pop())
        stack += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def list_of(one: Subschema, name: str) -> list[Any]:
    return value if isinstance(value := one.get(name), list) else []


def map_of(one: Subschema, name: str) -> Subschema:
    return value if isinstance(value := one.get(name), dict) else {}
