"""The values of the strings in JSON that is being written. Phrases, bans and counts are about those alone."""

import json
from typing import NamedTuple

from ..lazy.base import BREAK


class JsonPlace(NamedTuple):
    brackets: str = ""  # those that are open
    key: bool = False  # the string that is open, or that comes next, is a key
    inside: bool = False
    escape: str = ""  # as much of one as is written

    @property
    def in_value(self) -> bool:
        return self.inside and not self.key and not self.escape

    def read(self, text: str) -> tuple["JsonPlace", str]:
        """Also what ``text`` adds to the values, with ``BREAK`` at the end of each. It is valid JSON so far."""
        brackets, key, inside, escape = self
        if inside and not escape and '"' not in text and "\\" not in text:
            return self, "" if key else text
        values = ""
        for char in text:
            if escape or (inside and char == "\\"):
                escape += char
                if len(escape) == (6 if escape[1:2] == "u" else 2):
                    values, escape = values + json.loads(f'"{escape}"') * (not key), ""
            elif char == '"':
                values, inside = values + BREAK * (inside and not key), not inside
            elif inside:
                values += char * (not key)
            elif char in "{[":
                brackets, key = brackets + char, char == "{"
            elif char in "}]":
                brackets = brackets[:-1]
            elif char in ",:":
                key = char == "," and brackets.endswith("{")
        return JsonPlace(brackets, key, inside, escape), values


def values_of(text: str) -> tuple[str, list[tuple[int, int]]]:
    """The values, and the span of ``text`` behind each of their characters."""
    place, values, spans = JsonPlace(), "", []
    for at, char in enumerate(text):
        start, (place, more) = at - len(place.escape), place.read(char)
        values += more
        spans += [(start, at + 1)] * len(more)
    return values, spans


def escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
