"""Glossaries and ban lists."""

import re
from collections.abc import Iterator
from typing import Any

from ...common.text import TextFile
from ...constraints.characters import visible
from ...constraints.formula import Phrase, checked_phrase, listed
from ...errors import InputError
from . import cells, delimited, workbook
from .table import FileTable, field_name

_FIELDS = {name + ending: name for name in ("source", "target") for ending in ("", " term", " terms")}
_BAN_HEADERS = {
    (kind + name + ending).strip(): "phrase"
    for kind in ("", "banned ", "bad ", "blocked ", "excluded ", "forbidden ", "stop ")
    for name in ("word", "phrase", "term", "keyword")
    for ending in ("", "s")
} | dict.fromkeys(("ban", "bans", "banned", "ban list", "exclude", "blacklist", "blocklist", "stopwords"), "phrase")
_TABLES = (".csv", ".tsv", ".tab")
_TITLE_ROWS = 5
_SEVERAL = r"\w\s*([;\t\n、，；]|,(?!\d))\s*\S|\w\s+/\s*\w|\w/\s+\w|[^\W\d]{3}/[^\W\d]{3}"
_TERM_DOUBTS = {
    _SEVERAL: "{} is read as one phrase. Part alternatives with |",
    r"\w\*|\*\w": "the star in {} is literal. For any ending of a target, put pattern: before it",
    r"\w \(.+\)$": "{} is read as one phrase, with its brackets",
}
_DOUBTS = {
    _SEVERAL: "{} is banned as one phrase. Give each a line of its own, or part them with |",
    r"^#.|^//": "{} is banned as it stands, since a ban list has no comments",
    r"\w\*|\*\w": "the star in {} is literal. For any ending, put pattern: before it",
    r"^\[.*\w.*\]$": "{} is banned with its brackets",
}


def read_terms(file: TextFile) -> Iterator[tuple[Phrase, list[Phrase]]]:
    for line, row, fault in FileTable(file, _FIELDS, ["source", "target"]):
        try:
            if fault:
                raise InputError(fault)
            sources, targets = (_terms(file, line, row.get(name, ""), name) for name in ("source", "target"))
        except InputError as error:
            raise file.error(line, str(error)) from error
        if row["target"] in ("NA", "NaN", "nan", "NULL", "#N/A"):
            file.note(line, f"the target {row['target']!r} is taken as a word, not as a missing value", "missing")
        yield from ((source, targets) for source in sources)


def _terms(file: TextFile, line: int, cell: str, column: str) -> list[Phrase]:
    if not (terms := cells.as_list(cell)):
        terms = cells.alternatives(cell)
        _note_doubts(file, line, cell, _TERM_DOUBTS)
    return [checked_phrase(term, f"the {column} column") for term in terms]


def _note_doubts(file: TextFile, line: int, text: str, doubts: dict[str, str]) -> None:
    for doubt, note in doubts.items():
        if re.search(doubt, text) and "pattern:" not in text and not cells.is_regex(text):
            file.note(line, note.format(repr(text)[:60]), doubt)


def banned_phrases(file: TextFile) -> list[Phrase]:
    """One on each line, or in each cell of a workbook."""
    phrases = []
    for number, text, fault in _ban_cells(file):
        try:
            if fault:
                raise InputError(fault)
            for item in _bans(file, number, visible(text).replace("\xa0", " ").strip()):
                phrases += [checked_phrase(phrase, "the ban list") for phrase in listed(item, "a line")]
        except InputError as error:
            raise file.error(number, str(error)) from error
    if not phrases:
        file.note(1, "the ban list is empty")
    return phrases


def listed_words(file: TextFile) -> list[str]:
    """Parted by white space, commas, semicolons or bars."""
    words: list[str] = []
    for number, text, fault in _ban_cells(file):
        if fault:
            raise file.error(number, fault)
        words += filter(None, re.split(r"[\s;|、，；]+|,(?!\d)", visible(text)))
    return words


def _ban_cells(file: TextFile) -> Iterator[tuple[int, str, str | None]]:
    """Without a table's header, and under one only the column that it names."""
    if file.workbook:
        rows = [row for sheet in workbook.sheets(file).values() for row in sheet]
    else:
        rows = [workbook.Record(number, [text], fault) for number, text, fault in file.lines() if text.strip() or fault]
    table = bool(file.workbook) or file.path.suffix.lower() in _TABLES
    rows = rows[bool(table and rows and re.fullmatch("sep=.", rows[0].cells[0].strip())) :]  # Excel's first line
    for at, row in enumerate(rows[: _TITLE_ROWS if table else 1]):
        names = row.cells
        if table and not file.workbook:
            names = max((delimited.cells_of(names[0], delimiter) for delimiter in ",;\t"), key=len)
        if not (header := next((name.strip() for name in names if field_name(name, _BAN_HEADERS)), None)):
            continue
        if table and len(names) > 1 and not at:
            return (
                (line, own.get("phrase", ""), fault) for line, own, fault in FileTable(file, _BAN_HEADERS, ["phrase"])
            )
        if table and not at:
            file.note(row.line, f"{header!r} is read as a header, and is left out")
            rows = rows[1:]
        else:
            file.note(row.line, f"{header!r} is banned, like every line. If it is a header, delete it and any above it")
        break
    return ((row.line, cell, row.fault) for row in rows for cell in row.cells)


def _bans(file: TextFile, number: int, text: str) -> list[Any]:
    if cells.is_regex(text):
        return [cells.phrase(text)]
    if not re.search(r"\w", text):  # marks stand as they are, unless a spreadsheet has quoted them or left a row empty
        return [cells.unquoted(text)] * bool(text and not re.fullmatch("[,;]{2,}", text))
    if text[0] == "[" and (items := cells.as_list(text)) is not None:
        return items
    bare = cells.unquoted(re.sub(r"^([-*•]|\d+[.)])\s+|(?<!\\)[\s,;、，；]+$", "", text))
    if bare != text:
        file.note(number, f"{text!r:.60} is read as {bare!r:.60}", "trimmed")
    if re.search("[、，；]", bare):
        return cells.clauses(bare)
    _note_doubts(file, number, bare, _DOUBTS)
    return [phrase for phrase in cells.alternatives(bare) if phrase]
