"""The sheets of an .xlsx file, as rows of text."""

import datetime
import io
import unicodedata
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...common import limits
from ...common.text import TextFile
from ...errors import InputError


class Record(NamedTuple):
    line: int
    cells: list[str]
    fault: str | None = None


def sheets(file: TextFile) -> dict[str, list[Record]]:
    """The rows that hold anything, of each visible sheet that has any."""
    import openpyxl  # only now, since it is slow to import

    data = file.workbook or b""
    try:
        size = sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).infolist())
        limits.check(f"the unpacked size of {file.path}, in bytes,", size, limits.WORKBOOK_BYTES)
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which hold no text
            values, formulas = (
                openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=only, keep_links=False)
                for only in (True, False)
            )
            visible = [sheet for sheet in values.worksheets if sheet.sheet_state == "visible"]
            found = {sheet.title: list(_records(sheet, formulas[sheet.title])) for sheet in visible}
    except InputError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl each have errors of their own
        raise InputError(f"{file.path} is not a workbook that can be read: {error!r:.100}") from error
    return {title: records for title, records in found.items() if records}


def _records(values: Any, formulas: Any) -> Iterator[Record]:
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # some programs state them wrongly
    cells = 0
    for number, (row, written) in enumerate(zip(values.rows, formulas.values, strict=True), 1):
        cells += len(row) + 1
        limits.check("the number of cells in a sheet", cells, limits.WORKBOOK_CELLS)
        faults = [
            f"cell {at} holds the error {cell.value}"
            if cell.data_type == "e"
            else f"the formula in cell {at} has no value"
            for at, (cell, formula) in enumerate(zip(row, written, strict=True), 1)
            if cell.data_type == "e" or (cell.value is None and cell.data_type == "n" and formula is not None)
        ]
        texts = [_text(cell.value) for cell in row]
        if faults or any(map(str.strip, texts)):
            yield Record(number, texts, next(iter(faults), None))


def _text(value: Any) -> str:
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    text = "" if value is None else f"{value:.15g}" if isinstance(value, float) else str(value)
    return unicodedata.normalize("NFC", text.replace("_x000D_", "\r").replace("\r\n", "\n"))
