"""How one cell or one flag lists phrases."""

import ast
import json
import re
from typing import Any

from ...constraints.formula import Pattern, Regex
from ...errors import InputError

_CLAUSE_END = r"[;\n、，；]|,(?!\d)|(?<!\d),"  # the comma of "1,000" parts nothing
_LIST_START = re.compile(r"""\s*(\[|c\(\s*["']|[({]\s*["'])""")
_LIST_PART = re.compile(
    r"""(?P<open>[\[({]|c\(|array\()|(?P<close>(,\s*dtype=[^)]*)?[\])}])|[\s,;、，]+"""
    r"""|(?P<quoted>"(\\.|[^"\\])*"|'(\\.|[^'\\])*')|[“„‘](?P<curly>.*?)[”“’](?=\s*[,;\]])"""
    r"""|(?P<bare>[^\[\]"',;、，][^\[\]",;、，]*)"""
)
_REGEX = "regex:"
_QUOTES = {'"': '"', "'": "'", "“": "”", "‘": "’", "„": "“", "«": "»"}


def phrase(text: str) -> Any:
    """``pattern:recycl*``, ``regex:\\d+``, or a phrase with escapes."""
    if is_regex(text):
        return Regex(text.removeprefix(_REGEX))
    if re.fullmatch(r"(\\n)+", text):
        return text.replace("\\n", "\n")
    plain = re.sub(r"\\([\\|;,、，；!\[])", r"\1", text)
    return Pattern(plain.removeprefix("pattern:")) if re.match(r"pattern:.*\*", text) else plain


def is_regex(text: str) -> bool:
    """Such a text is one expression to its end, whatever marks it has."""
    return text.startswith(_REGEX) and text[len(_REGEX) : len(_REGEX) + 1].strip() != ""


def alternatives(text: str) -> list[Any]:
    """``catch|caught``"""
    return [phrase(part) for part in _split(text, r"\|")]


def mixed_clause(text: str) -> list[Any]:
    """``cat|!dog``"""
    return [{"not": phrase(p[1:])} if p.startswith("!") and p != "!" else phrase(p) for p in _split(text, r"\|")]


def unquoted(text: str) -> str:
    closing = _QUOTES.get(text[:1])
    return text[1:-1] if len(text) > 2 and text[-1] == closing and closing not in text[1:-1] else text


def clauses(text: str, mixed: bool = False) -> Any:
    """``frisbee; catch|caught``, or a list."""
    if (items := as_list(text)) is not None:
        return items
    parts = [unquoted(part) for part in _split(text, _CLAUSE_END) if part]
    return [(mixed_clause if mixed else alternatives)(part) for part in parts]


def as_list(text: str) -> list[Any] | None:
    """A list as JSON, Python, NumPy or R writes it, or as people type it: ``[dog, cat]``. ``[sic]`` is none."""
    if not _LIST_START.match(text):
        return None
    try:
        return value if isinstance(value := json.loads(text), list) else [value]
    except (ValueError, RecursionError) as error:
        cause = error
    stack: list[list[Any]] = [[]]
    at, quoted = 0, False
    while (part := _LIST_PART.match(text, at)) and len(stack) <= 3:
        at, quoted = part.end(), quoted or bool(part["quoted"] or part["curly"])
        if part["open"]:
            stack.append([])
        elif part["close"] and len(stack) > 1:
            stack[-2].append(stack.pop())
        elif part["quoted"] or part["curly"] or part["bare"]:
            stack[-1].append(_item(part))
    whole = at == len(text) and len(stack) == len(stack[0]) == 1 and not re.search(r"""["']\s*:""", text)
    if whole and (quoted or len(stack[0][0]) > 1):
        return stack[0][0]
    if re.match(r"""\s*\[\s*(["'“\[{]|$)""", text):
        raise InputError(f"{text[:40]!r} starts like a list, but is not one: {cause}")
    return None


def _item(part: re.Match[str]) -> Any:
    if part["bare"]:
        found = alternatives(part["bare"].strip())
        return found if len(found) > 1 else found[0]
    try:
        return part["curly"] or ast.literal_eval(part["quoted"])
    except (SyntaxError, ValueError):
        return part["quoted"][1:-1]


def weights(text: str) -> dict[Any, Any]:
    """``Kubernetes=4; delve=-6``, or a dict as JSON or Python writes it."""
    try:
        if text.lstrip().startswith("{"):
            return {phrase(key): value for key, value in ast.literal_eval(text).items()}
        return dict(weighted(part) for part in _split(text, _CLAUSE_END) if part)
    except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"expected phrases with weights, such as 'delve=-6; kite=4', not {text[:40]!r}") from error


def weighted(text: str) -> tuple[Any, float]:
    name, _, weight = text.rpartition("=")
    return phrase(name.strip() or name), float(weight.replace("−", "-"))


def _split(text: str, separator: str) -> list[str]:
    """At each separator that has no backslash before it. Separators alone are the phrase."""
    if is_regex(text.removeprefix("!")):
        return [text]
    cuts = [found.start() for found in re.finditer(rf"\\.|{separator}", text) if found[0][0] != "\\"]
    parts = [text[start + 1 : end].strip() for start, end in zip([-1, *cuts], [*cuts, len(text)], strict=True)]
    return parts if any(parts) else [text.strip(" ")]
