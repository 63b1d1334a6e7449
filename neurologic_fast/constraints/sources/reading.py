"""A finished text against its sources. It searches their texts, and uses none of the automata that steer a text."""

import re
from collections.abc import Iterator

from ..characters import is_word, unspaced
from .marks import BEFORE_QUOTE, CLOSERS, OWN_MARKS, SINGLE, WEAK_OPENERS, nests
from .numerals import NUMBER
from .source import Source

SourcePlace = tuple[int, ...]  # a start and an end, and then which text it is, if the source has several
_ITEM = re.compile(r"^[ \t#*>(-]*([1-9]\d{0,5})(?:\)|\.[ *])", re.MULTILINE)


def invented_numbers(text: str, source: Source, opens_line: bool) -> list[str]:
    items, numbering = 0, set()
    for item in _ITEM.finditer(text):
        if int(item[1]) <= items + 1 and (item.start() or opens_line):
            items = max(items, int(item[1]))
            numbering.add(item.span(1))
    return [one[0] for one in NUMBER.finditer(text) if one.span() not in numbering and not source.numerals.has(one[0])]


def quotations(text: str) -> Iterator[tuple[str, bool]]:
    """What stands in quotation marks, and whether they close."""
    at = 0
    while at < len(text):
        mark, before, at = text[at], text[at - 1] if at else " ", at + 1
        if mark in WEAK_OPENERS:
            opens = (before.isspace() or before in BEFORE_QUOTE) and text[at : at + 1].isalpha()
        else:
            opens = mark in CLOSERS and not (mark in '"”' and before in "0123456789")
        if opens:
            end = _end_of_quote(text, at, mark)
            yield text[at:end], end < len(text)
            at = end + 1


def _end_of_quote(text: str, start: int, opener: str) -> int:
    depth = 0
    for at in range(start, len(text)):
        if nests(opener, text[at], at > start and (text[at - 1].isspace() or text[at - 1] == "(")):
            depth += 1
        elif text[at] in CLOSERS[opener] and not (opener in SINGLE and text[at + 1 : at + 2].isalnum()):
            if not depth:
                return at
            depth -= 1
    return len(text)


def place_in(source: Source, text: str, quoted: bool) -> SourcePlace | None:
    """Of the first run of whole words that is ``text``. If it is ``quoted``, it may differ as a quote may."""
    text = " ".join(text.split())
    forms = [text, text[:1].swapcase() + text[1:]] if quoted else [text]
    forms += [form[:-1] for form in forms if quoted and form.endswith(tuple(OWN_MARKS)) and form[-2:-1] != " "]
    for form in forms if any(map(str.isalnum, text)) else ():
        for number, spaced in enumerate(source.spaced):
            start = spaced.find(form)
            while start >= 0 and not (_is_boundary(spaced, start) and _is_boundary(spaced, start + len(form))):
                start = spaced.find(form, start + 1)
            if start >= 0:
                given = source.texts[number]
                place = _given_place(given, start), _given_place(given, start + len(form) - 1) + 1
                return (*place, number) if len(source.texts) > 1 else place
    return None


def _given_place(text: str, at: int) -> int:
    """Where in ``text`` the character is that stands at ``at`` once its white space is made single."""
    for gap in re.finditer(r"\A\s+|\s{2,}", text):
        if gap.start() > at:
            break
        at += len(gap[0]) - bool(gap.start())
    return at


def _is_boundary(text: str, at: int) -> bool:
    def letter(at: int) -> bool:
        return 0 <= at < len(text) and is_word(text[at]) and not unspaced(text[at])

    def inside(at: int) -> bool:
        if not 0 < at < len(text) - 1 or text[at] not in ".,'’":
            return letter(at)
        return (text[at - 1] + text[at + 1]).isdecimal() if text[at] in ".," else letter(at - 1) and letter(at + 1)

    if at in (0, len(text)):
        return True
    if is_word(text[at - 1]) and is_word(text[at]) and not text[at].isalnum() and text[at] != "_":  # a combining mark
        return False
    possessive = text[at : at + 2] in ("'s", "’s") and not letter(at + 2)
    return possessive or not (inside(at - 1) and inside(at))
