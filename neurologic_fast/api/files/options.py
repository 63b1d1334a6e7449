"""The options of one request, from the text of a cell or a value in JSON."""

import contextlib
import dataclasses
import json
import re
import unicodedata
from typing import Any

from ...constraints.formula import listed
from ...constraints.shape import SOURCES, Shape
from ...errors import InputError
from ...search.options import CHOICES, Options
from . import cells

_SWITCHES = (
    "ordered",
    "inflect",
    "ignore_case",
    "whole_words",
    "hint",
    "include_stop",
    "parallel_tool_calls",
    "speculative",
)
_TYPES = {field.name: field.type for field in dataclasses.fields(Options)} | dict.fromkeys(_SWITCHES, bool)
OPTIONS = (
    *_TYPES,
    "preset",
    "seed",
    "stop",
    "openers",
    "bias",
    "language",
    "forced_bos_token_id",
    "chat_template_kwargs",
    "keep",
    "max_thinking_tokens",
    "reasoning_effort",
    "tools",
    "tool_choice",
    "prediction",
    "allow",
    *Shape._fields,
)
_TRUTH = {"true": True, "yes": True, "t": True, "1": True, "false": False, "no": False, "f": False, "0": False}


def option(name: str, value: Any) -> Any:
    """As ``Decoder.generate`` takes it, which checks its range."""
    if name == "bias":
        return {cells.phrase(key): weight for key, weight in value.items()} if isinstance(value, dict) else _bias(value)
    if name in ("keep", *SOURCES) and type(value) in (int, float) and value in (0, 1):
        return bool(value)
    if not isinstance(value, str):
        return int(value) if isinstance(value, float) and value.is_integer() else value  # pandas, beside an empty cell
    if name in ("stop", "openers", "eos_token_id") and (items := cells.as_list(value)) is not None:
        return items
    if name in ("stop", "openers"):
        return [cells.phrase(value)] if name == "stop" else cells.alternatives(value)
    if name in ("language", "reasoning_effort") or (name == "tool_choice" and not value.lstrip().startswith("{")):
        return value.strip()
    if name in ("regex", "grammar", "starts_with", "ends_with", "prediction"):
        return value
    if name == "keep" and value.strip().lower() in _TRUTH:
        return _TRUTH[value.strip().lower()]
    if name in SOURCES:
        return _source(value)
    if name in ("keep", "only_words", "allow"):
        return [phrase for part in cells.clauses(value) for phrase in listed(part, name)]
    if name in ("chat_template_kwargs", "json_schema", "tools", "tool_choice"):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            raise InputError(f"{name} must be a JSON object, not {value!r:.40}") from None
    text = unicodedata.normalize("NFKC", value).strip().lower()
    if _TYPES.get(name, int) is int and re.fullmatch(r"\d{1,3}([,. ']\d{3})+", text):
        if re.fullmatch(r"\d+\.000", text):
            raise InputError(f"{name} is {value!r}, which may mean thousands or not. Write it without the point")
        text = re.sub(r"\D", "", text)
    if name == "hint" and text.removesuffix(".0") not in _TRUTH:
        return value
    if name in CHOICES or name == "preset":
        return {str(choice).lower(): choice for choice in CHOICES.get(name, ())}.get(text, text)
    with contextlib.suppress(KeyError, ValueError):
        if _TYPES.get(name) is bool:
            return _TRUTH[text.removesuffix(".0")]
        if text.isdecimal():
            return int(text)
        return option(name, float(text.replace(",", ".") if _TYPES.get(name) is float else text))
    raise InputError(f"{name} must be {'true or false' if _TYPES.get(name) is bool else 'a number'}, not {value!r:.40}")


def _source(text: str) -> Any:
    """A source may well begin with a bracket, so only JSON makes a list of it."""
    with contextlib.suppress(ValueError, RecursionError):
        items = json.loads(text)
        if isinstance(items, list) and all(item is True or isinstance(item, str) for item in items):
            return items
    return {"true": True, "false": False}.get(text.strip().lower(), text)


def _bias(value: Any) -> Any:
    return cells.weights(value) if isinstance(value, str) else value
