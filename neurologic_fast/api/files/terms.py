"""Glossaries and ban lists."""

import re
from collections.abc import Iterator
from typing import Any

from ...common.text import TextFile
from ...constraints.characters import visible
from ...constraints.formula import Phrase, checked_phrase, listed
from ...errors import InputError
from . import cells, workbook
from .table import Table

_FIELDS = {name + ending: name for name in ("source", "target") for ending in ("", " term", " terms")}
_DOUBTS = {
    r"\w\s*([;\t]|,(?!\d))\s*\S": "{} is banned as one phrase. Give each a line of its own, or part them with |",
    r"^#.|^//": "{} is banned as it stands, since a ban list has no comments",
    r"\w\*|\*\w": "the star in {} is literal. For any ending, put pattern: before it",
    r"^\[.*\w.*\]$": "{} is banned with its brackets",
}


def read_terms(file: TextFile) -> Iterator[tuple[Phrase, list[Phrase]]]:
    for line, row, fault in Table(file, _FIELDS, ["source", "target"]):
        try:
            if fault:
                raise InputError(fault)
            sources, targets = (_terms(row.get(name, ""), name) for name in ("source", "target"))
        except InputError as error:
            raise file.error(line, str(error)) from error
        if row["target"] in ("NA", "NaN", "nan", "NULL", "#N/A"):
            file.note(line, f"the target {row['target']!r} is taken as a word, not as a missing value", "missing")
        yield from ((source, targets) for source in sources)


def _terms(cell: str, column: str) -> list[Phrase]:
    return [checked_phrase(term, f"the {column} column") for term in cells.as_list(cell) or cells.alternatives(cell)]


def banned_phrases(file: TextFile) -> list[Phrase]:
    """One on each line, or in each cell of a workbook."""
    lines = [] if file.workbook else list(file.lines())
    if file.workbook:
        rows = [row for sheet in workbook.sheets(file).values() for row in sheet]
        lines = [(row.line, cell, row.fault) for row in rows for cell in row.cells]  # type: ignore[misc]
    phrases = []
    for number, text, fault in lines:
        try:
            if fault:
                raise InputError(fault)
            for item in _bans(file, number, visible(text).replace("\xa0", " ").strip()):
                phrases += [checked_phrase(phrase, "the ban list") for phrase in listed(item, "a line")]
        except InputError as error:
            raise file.error(number, str(error)) from error
    return phrases


def _bans(file: TextFile, number: int, text: str) -> list[Any]:
    if not re.search(r"\w", text):  # marks stand as they are, unless a spreadsheet has quoted them or left a row empty
        return [cells.unquoted(text)] * bool(text and not re.fullmatch("[,;]{2,}", text))
    if text[0] == "[" and (items := cells.as_list(text)) is not None:
        return items
    bare = cells.unquoted(re.sub(r"^([-*•]|\d+[.)])\s+|(?<!\\)[\s,;、，；]+$", "", text))
    if bare != text:
        file.note(number, f"{text!r:.60} is read as {bare!r:.60}", "trimmed")
    if re.search("[、，；]", bare):
        return cells.clauses(bare)
    for doubt, note in _DOUBTS.items():
        if re.search(doubt, bare) and not bare.startswith("pattern:"):
            file.note(number, note.format(repr(bare)[:60]), doubt)
    return [phrase for phrase in cells.alternatives(bare) if phrase]
