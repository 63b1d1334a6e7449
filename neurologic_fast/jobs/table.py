"""CSV and TSV as spreadsheets save them: any usual delimiter, a title above the header, empty rows."""

import collections
import csv
import difflib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from .. import limits
from ..textfile import Line, TextFile

_DELIMITERS = "\t;,|"
_ONE_COLUMN = "\x1f"  # a delimiter that never occurs, so that a lone column may hold commas
_TITLE_LINES = 50


class Row(NamedTuple):
    line: int
    cells: dict[str, str]  # of the known columns
    fault: str | None = None


def field_name(name: str, known: Mapping[str, str]) -> str | None:
    """What a header or key stands for, whatever its case and spacing. ``known`` maps spellings to fields."""
    return known.get(_plain(name))


def misspelling(name: str, known: Mapping[str, str]) -> str | None:
    """An unknown name is ignored, unless it is so near a known one that its constraints would be lost unseen."""
    close = difflib.get_close_matches(_plain(name), known, 1, 0.8)
    return f"{name!r} is not a field. Did you mean {known[close[0]]!r}?" if close else None


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


class Table:
    def __init__(self, file: TextFile, known: Mapping[str, str], required: Sequence[str]) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_CHARACTERS))
        self._file = file
        self._line, self._delimiter, self._header = self._find_header(known, required)
        self._fields = [field_name(name, known) for name in self._header]
        self.ignored = [name for name, field in zip(self._header, self._fields, strict=True) if name and not field]
        for cause in filter(None, (misspelling(name, known) for name in self.ignored)):
            raise file.error(self._line, cause)
        for field, count in collections.Counter(filter(None, self._fields)).items():
            if count > 1:
                raise file.error(self._line, f"{count} columns are named {field!r}")

    def __iter__(self) -> Iterator[Row]:
        for line, cells, fault in self._records(itertools.islice(self._file.lines(), self._line, None)):
            cells = [cell.replace("\xa0", " ").strip(" \t") for cell in cells]
            if not fault and (not any(cell.strip() for cell in cells) or cells == self._header):
                continue
            if not fault and any(cell for cell, name in itertools.zip_longest(cells, self._header) if not name):
                fault = f"a cell lies under no column name. Put a cell that holds {self._delimiter!r} in quotes"
            yield Row(line, {field: cell for field, cell in zip(self._fields, cells, strict=False) if field}, fault)

    def _find_header(self, known: Mapping[str, str], required: Sequence[str]) -> tuple[int, str, list[str]]:
        """The line and the delimiter that give the most known names."""
        lines = list(itertools.islice((line for line in self._file.lines() if line.text.strip()), _TITLE_LINES))
        found = []
        for line, delimiter in itertools.product(lines, _DELIMITERS):
            names = [name.strip() for name in next(csv.reader([line.text], delimiter=delimiter, skipinitialspace=True))]
            fields = {field_name(name, known) for name in names} - {None}
            if fields >= set(required):
                rank = len(fields), -line.number, len(names)
                found.append((rank, line.number, delimiter if len(names) > 1 else _ONE_COLUMN, names))
        if not found:
            first = lines[0] if lines else Line(1, "")
            wanted = " and ".join(map(repr, required))
            raise self._file.error(
                first.number, f"expected a header row that names {wanted}, not {first.text.strip()[:60]!r}"
            )
        return max(found, key=lambda header: header[0])[1:]

    def _records(self, lines: Iterator[Line]) -> Iterator[tuple[int, list[str], str | None]]:
        """A record with broken quotes costs its first line; the lines that it swallowed are read again."""
        again: collections.deque[Line] = collections.deque()
        taken: list[Line] = []

        def feed() -> Iterator[str]:
            while line := again.popleft() if again else next(lines, None):
                taken.append(line)
                yield line.text

        while True:
            taken.clear()
            try:
                cells = next(csv.reader(feed(), delimiter=self._delimiter, strict=True, skipinitialspace=True), None)
                fault = next(filter(None, (line.fault for line in taken)), None)
            except csv.Error:
                again.extendleft(reversed(taken[1:]))
                cells, fault = taken[0].text.removesuffix("\n").split(self._delimiter), taken[0].fault
                if self._delimiter not in ("\t", _ONE_COLUMN):  # many programs write those without any quoting
                    fault = 'a quote is not closed, or text follows it. Inside quotes, write a quote as ""'
            if cells is None:
                return
            yield taken[0].number, cells, fault
