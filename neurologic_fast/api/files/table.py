"""A table with a header, as spreadsheets, pandas and R save it: a title above it, an index column, empty rows."""

import collections
import difflib
import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from ...common.text import TextFile
from ...constraints.characters import visible
from . import delimited, workbook
from .workbook import Record

_DELIMITERS = "\t;,|"
_TITLE_LINES = 50


class Row(NamedTuple):
    line: int
    cells: dict[str, str]  # of the known columns
    fault: str | None = None


class _Header(NamedTuple):
    line: int
    names: list[str]
    source: str  # the delimiter, or the sheet


def field_name(name: str, known: Mapping[str, str]) -> str | None:
    """What a header or key stands for, whatever its case and spacing. ``known`` maps spellings to fields."""
    return known.get(_plain(name))


def misspelling(name: str, absent: Collection[str]) -> str | None:
    """A name so near that of an ``absent`` field that its constraints would be lost."""
    close = difflib.get_close_matches(_plain(name), absent, 1, 0.8)
    return f"{name!r} is not a field. Did you mean {close[0]!r}?" if close else None


def _plain(name: str) -> str:
    return " ".join(re.sub("[_.-]", " ", visible(name)).casefold().split())


class FileTable:
    """A column whose name is near one of the ``guarded`` fields is refused, unless that field is there too."""

    def __init__(
        self, file: TextFile, known: Mapping[str, str], required: Sequence[str], guarded: Collection[str] = ()
    ) -> None:
        self._file, self._sheets = file, workbook.sheets(file) if file.workbook else {}
        self._header = header = self._find_header(known, required)
        if others := [title for title in self._sheets if title != header.source]:
            file.note(header.line, f"the sheet {header.source!r} is read, and {', '.join(map(repr, others))} ignored")
        # R's write.table names no column for its row numbers.
        first = [cells for _, cells, _ in itertools.islice(self._records(), _TITLE_LINES) if any(cells)]
        numbered = [cells[0] for cells in first[:2]] == ["1", "2"][: len(first)] and _plain(header.names[0]) != "id"
        if first and numbered and all(len(cells) == len(header.names) + 1 and cells[-1] for cells in first):
            self._header = header = header._replace(names=["", *header.names])
        self._fields = [field_name(name, known) for name in header.names]
        ignored = [name for name, field in zip(header.names, self._fields, strict=True) if name and not field]
        for cause in filter(None, (misspelling(name, set(guarded) - set(self._fields)) for name in ignored)):
            raise file.error(header.line, cause)
        for field, count in collections.Counter(filter(None, self._fields)).items():
            if count > 1:
                raise file.error(header.line, f"{count} columns are named {field!r}")
        if ignored:
            file.note(header.line, f"these columns are ignored: {', '.join(map(repr, ignored))}")

    def __iter__(self) -> Iterator[Row]:
        names = self._header.names
        index = next(at for at, name in enumerate(names) if name)  # the columns of an index have no names
        for line, cells, fault in self._records():
            cells = [cell.replace("\xa0", " ").strip(" \t") for cell in cells]
            if not fault and (not any(cell.strip() for cell in cells[index:]) or cells == names):
                continue
            if not fault and any(
                cell for cell, name in itertools.zip_longest(cells[index:], names[index:]) if not name
            ):
                fault = "a cell lies under no column name"
                fault += "" if self._sheets else f". Put a cell that holds {self._header.source!r} in quotes"
            if not all(cell.isdecimal() for cell in cells[:index] if cell):
                self._file.note(line, "the first column has no name, and is ignored as an index")
            yield Row(line, {field: cell for field, cell in zip(self._fields, cells, strict=False) if field}, fault)

    def _records(self) -> Iterator[Record]:
        line, names, source = self._header
        if self._sheets:
            return (record for record in self._sheets[source] if record.line > line)
        return delimited.records(self._file, itertools.islice(self._file.lines(), line, None), source, len(names))

    def _find_header(self, known: Mapping[str, str], required: Sequence[str]) -> _Header:
        """The line, and the delimiter or the sheet, that give the most known names."""
        rows = [_Header(*row[:2], title) for title, some in self._sheets.items() for row in some[:_TITLE_LINES]]
        if not self._file.workbook:
            lines = itertools.islice((line for line in self._file.lines() if line.text.strip()), _TITLE_LINES)
            for line, delimiter in itertools.product(lines, _DELIMITERS):
                names = delimited.cells_of(line.text, delimiter)
                rows.append(_Header(line.number, names, delimiter if len(names) > 1 else delimited.ONE_COLUMN))

        def fields(row: _Header) -> set[str | None]:
            return {field_name(name, known) for name in row.names} - {None}

        found = [row for row in rows if fields(row) >= set(required)]
        if not found:
            line_number, names, _ = rows[0] if rows else _Header(1, [], "")
            wanted, got = " and ".join(map(repr, required)), "\t".join(names).strip()[:60]
            raise self._file.error(line_number, f"expected a header row that names {wanted}, not {got!r}")
        best = max(found, key=lambda row: (len(fields(row)), -row.line, len(row.names) * (not self._sheets)))
        return best._replace(names=[name.strip() for name in best.names])
