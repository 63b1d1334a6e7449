"""How one cell or one flag lists phrases."""

import json
import re
from typing import Any

from ..errors import InputError

_CLAUSE_END = r"[;\n]|,(?!\d)|(?<!\d),"  # the comma of "1,000" parts nothing


def alternatives(text: str) -> list[str]:
    """``catch|caught``"""
    return [_unescaped(part) for part in _split(text, r"\|")]


def mixed_clause(text: str) -> list[Any]:
    """``cat|!dog``"""
    return [{"not": _unescaped(p[1:])} if p.startswith("!") else _unescaped(p) for p in _split(text, r"\|")]


def clauses(text: str, mixed: bool = False) -> Any:
    """``frisbee; catch|caught``, or a JSON list."""
    if re.match(r'\s*\[\s*(["\[\]{]|$)', text):
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{text[:40]!r} starts like a JSON list, but is not one: {error}") from error
    if re.match(r"\s*\[\s*\[?\s*['“]", text):
        raise InputError(f"{text[:40]!r} looks like a list, but JSON needs straight double quotes")
    return [(mixed_clause if mixed else alternatives)(part) for part in _split(text, _CLAUSE_END) if part]


def _split(text: str, separator: str) -> list[str]:
    """At each separator that has no backslash before it."""
    cuts = [found.start() for found in re.finditer(rf"\\.|{separator}", text) if found[0][0] != "\\"]
    return [text[start + 1 : end].strip() for start, end in zip([-1, *cuts], [*cuts, len(text)], strict=True)]


def _unescaped(text: str) -> str:
    return re.sub(r"\\([\\|;,!\[])", r"\1", text)
