"""Reads the arguments that a model has written in its own notation, as JSON."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from ...search.parts import ParameterForm

PYTHON_QUOTES = ("'", '"')
_ESCAPED = r""""(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'"""
_WORD = r"""[^\s,:()\[\]{}<"']+"""
_ESCAPE = re.compile(r'\\x(\w\w)|(\\["\\/bfnrtu])|\\(.)|"', re.DOTALL)
_AS_JSON = {"True": "true", "False": "false", "None": "null", "(": "[", ")": "]"}


class Argument(NamedTuple):
    json: str
    source: str  # as it was written


def read_arguments(
    text: str, before_key: str, form: ParameterForm, allows: Callable[[str, str], bool]
) -> tuple[dict[str, Argument], int]:
    """As many as can be read from the start of ``text``, and where they end.

    A value without quotes is a string, unless it reads as another value that the schema ``allows`` for its key.
    """
    arguments, end = dict[str, Argument](), 0
    while found := re.compile(_loosely(before_key) + r"([^\n]+?)" + _loosely(form.before_value, False)).match(
        text, end
    ):
        key, start = found[1].strip(), found.end()
        if form.quote:
            value, stop = _literal(text, start, form.quote)
            source = text[start:stop]
        else:
            mark = form.after_value.strip()
            source, closed, _ = text[start:].partition(mark)
            stop, source = start + len(source + mark), source.removesuffix(form.after_value.partition(mark)[0])
            value = _bare(source, lambda value: allows(key, value)) if closed else None  # noqa: B023
        if value is None or key in arguments or not re.fullmatch(r"[^(){}<>,]+", key):
            break
        arguments[key], end, before_key = Argument(value, source), stop, form.before_next_key
    return arguments, end


def _loosely(text: str, before_key: bool = True) -> str:
    """An expression for it. White space around it is free, but for that at the start of a value."""
    return rf"\s*{re.escape(text.strip())}\s*" if before_key else re.escape(text)


def _bare(source: str, allows: Callable[[str], bool]) -> str:
    value, end = _literal(source, 0, '"')
    is_literal = value is not None and not source[end:].strip() and not value.startswith('"') and allows(value)
    return value if value and is_literal else json.dumps(source, ensure_ascii=False)


def _literal(text: str, start: int, quote: str) -> tuple[str | None, int]:
    """One value of JSON, of Python, or with bare keys and strings between two ``quote``. Also where it ends."""
    raw = "(?!)" if quote in PYTHON_QUOTES else f"{re.escape(quote)}(.*?){re.escape(quote)}"
    lexeme = re.compile(rf"\s*(?:(?P<raw>{raw})|(?P<escaped>{_ESCAPED})|(?P<key>{_WORD})(?=\s*:)|{_WORD}|.)", re.DOTALL)
    parts, depth, at = list[str](), 0, start
    try:
        while (depth or not parts) and (found := lexeme.match(text, at)):
            if found["raw"] or found["key"]:
                part = json.dumps(found["key"] or found["raw"][len(quote) : -len(quote)], ensure_ascii=False)
            elif found["escaped"]:
                part = json.dumps(_unescaped(found["escaped"][1:-1]), ensure_ascii=False)
            else:
                part = _AS_JSON.get(found[0].strip(), found[0].strip())
            if part in ("]", "}") and parts[-1:] == [","]:
                parts.pop()
            depth, at = depth + (part in ("[", "{")) - (part in ("]", "}")), found.end()
            parts.append(part)
        json.loads(" ".join(parts).encode(), parse_constant=int)  # which refuses NaN and half a character too
    except (ValueError, RecursionError):
        return None, start
    return "".join(parts), at


def _unescaped(text: str) -> str:
    def as_json(found: re.Match[str]) -> str:
        if found[1] or found[2]:
            return found[2] or rf"\u00{found[1]}"
        return "'" if found[3] == "'" else "\\" + found[0]

    return json.loads(f'"{_ESCAPE.sub(as_json, text)}"', strict=False)
