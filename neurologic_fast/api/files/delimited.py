"""The records of CSV and TSV, quoted or not."""

import collections
import csv
from collections.abc import Iterator

from ...common import limits
from ...common.text import Line, TextFile
from .workbook import Record

ONE_COLUMN = "\x1f"  # a delimiter that never occurs, so that a lone column may hold commas


def cells_of(text: str, delimiter: str) -> list[str]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.LINE_CHARACTERS))
    return next(csv.reader([text], delimiter=delimiter, skipinitialspace=delimiter != " "))


def records(file: TextFile, lines: Iterator[Line], delimiter: str, width: int) -> Iterator[Record]:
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
            cells = next(csv.reader(feed(), delimiter=delimiter, strict=True, skipinitialspace=True), None)
            if cells is None:
                return
            if len(taken) == 1 or not _separate_rows(file, taken, delimiter, width):
                yield Record(taken[0].number, cells, next(filter(None, (line.fault for line in taken)), None))
                continue
        except csv.Error:
            pass
        again.extendleft(reversed(taken[1:]))
        fault = taken[0].fault
        if delimiter not in ("\t", ONE_COLUMN):  # many programs write those without any quoting
            fault = 'a quote is not closed, or text follows it. Inside quotes, write a quote as ""'
        yield Record(taken[0].number, taken[0].text.removesuffix("\n").split(delimiter), fault)


def _separate_rows(file: TextFile, lines: list[Line], delimiter: str, width: int) -> bool:
    """Whether a quotation that opens in one line and closes in another is only text, in a file without quoting."""
    span = f"a quotation opens here and closes in line {lines[-1].number}"
    if delimiter == ONE_COLUMN:
        separate = file.path.suffix.lower() in (".tsv", ".tab")
        reading = "Each line is read as a row" if separate else "The lines are read as one cell"
        file.note(lines[0].number, f"{span}. {reading}", "quotation")
        return separate
    if delimiter != "\t":
        return False
    tabs = [line.text.count("\t") for line in lines if line.text.strip()]
    whole = tabs[0] + 1 == width or "\t" in lines[0].text.rpartition('"')[2]
    separate = whole and max(tabs) < width and sum(tabs) >= width
    if not separate and any(tabs[1:-1]):
        file.note(lines[0].number, f"{span}. The lines are read as one row", "quotation")
    return separate
