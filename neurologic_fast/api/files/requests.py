"""Request files."""

import json
import math
import re
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...common.text import Line, TextFile
from ...errors import InputError
from . import cells
from .options import OPTIONS, option
from .table import FileTable, field_name, misspelling

_CONSTRAINTS = ("include", "exclude", "clauses")
_JSON_ENDINGS = (".jsonl", ".ndjson", ".json")
_MISSING = ("NA", "NaN", "nan", "NULL", "#N/A", "<NA>", "character(0)")  # how R, pandas and Excel write no value


class FileEntry(NamedTuple):
    """One request of a file, or the reason why it is none."""

    number: int  # counted from 1
    line: int
    id: Any
    request: dict[str, Any]  # with the line's own "options", if it has any
    fault: str | None


class RequestFile:
    """Can be read any number of times, and holds one request at a time. Fields that are not read are named."""

    def __init__(self, file: TextFile, verified: bool = False, options: bool = True) -> None:
        names = ["id", "prompt", *_CONSTRAINTS, *("question", "evidence") * verified, *OPTIONS * options]
        self.file, self._known = file, {name.replace("_", " "): name for name in names}
        self._known |= {"opener": "openers"} if options else {}
        self._guarded = {"prompt", *_CONSTRAINTS, *("evidence",) * verified}
        first = (
            Line(1, "") if file.workbook else next((line for line in file.lines() if line.text.strip()), Line(1, ""))
        )
        start = first.text.strip()
        is_json = (file.path.suffix.lower() in _JSON_ENDINGS and not file.workbook) or start.startswith("{")
        if is_json and (start.startswith("[") or start == "{"):
            raise file.error(first.number, "this is one JSON document. JSON Lines has one object on each line")
        self._table = None if is_json else FileTable(file, self._known, ["prompt"], self._guarded)

    def __iter__(self) -> Iterator[FileEntry]:
        for number, (line, fields, fault) in enumerate(self._table or self._objects(), 1):
            given = fields.get("id")
            usable = type(given) in (str, int) or (type(given) is float and math.isfinite(given))
            if not usable and given is not None:
                fault = fault or f"the id must be a string or a number, not {given!r:.40}"
            request: dict[str, Any] = {}
            try:
                request = {} if fault else self._request(line, fields)
            except InputError as error:
                fault = str(error)
            yield FileEntry(number, line, given if usable and given != "" else number, request, fault)

    def _objects(self) -> Iterator[tuple[int, dict[str, Any], str | None]]:
        for line in self.file.lines():
            if line.text.strip() or line.fault:
                try:
                    fields, fault = self._fields(line)
                except (ValueError, RecursionError) as error:
                    fields, fault = {}, f"it is not JSON: {getattr(error, 'msg', error)}"
                yield line.number, fields, line.fault or fault

    def _fields(self, line: Line) -> tuple[dict[str, Any], str | None]:
        objects: list[list[tuple[str, Any]]] = []  # with the keys that a dict would drop; the outermost comes last

        def build(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            objects.append(pairs)
            return dict(pairs)

        if not isinstance(json.loads(line.text, object_pairs_hook=build), dict):
            return {}, "it is not a JSON object"
        named = [(key, field_name(key, self._known), value) for key, value in objects[-1]]
        absent, fault = self._guarded - {name for _, name, _ in named}, None
        fields: dict[str, Any] = {}
        for key, name, value in named:
            if name:
                fault = fault or (f"it has {name!r} twice" if name in fields else None)
                fields[name] = _composed(value)
            elif not (fault := fault or misspelling(key, absent)):
                self.file.note(line.number, f"the field {key!r:.60} is ignored, here and in any later line")
        return fields, fault

    def _request(self, line: int, fields: dict[str, Any]) -> dict[str, Any]:
        if fields.get("prompt") is None:
            raise InputError("it has no prompt")
        if self._table and not fields["prompt"]:
            self.file.note(line, "the prompt is empty, so the model starts from nothing", "empty prompt")
        request, given = {"prompt": fields["prompt"]}, {}
        for name, value in fields.items():
            if self._table and value in _MISSING and name not in ("id", "prompt"):
                self.file.note(line, f'{value} is read as an empty cell. For the word, write ["{value}"]')
            elif value is not None and value != "" and value == value:  # pandas writes NaN for an empty cell
                given[name] = value
        for name in _CONSTRAINTS:
            value = given.get(name, [])
            request[name] = cells.clauses(value, name == "clauses") if isinstance(value, str) else value
            request[name] = [value] if isinstance(value, dict) else request[name]
            if not isinstance(request[name], list):
                raise InputError(f"{name} must be a string or a list, not {value!r:.40}")
            if isinstance(value, str) and re.fullmatch(r"\[[^\[\]]+\]", value) and request[name] == [[value]]:
                self.file.note(line, f"{value!r:.60} is read as a phrase, with its brackets", "brackets")
        if evidence := given.get("evidence"):
            listed = isinstance(evidence, str) and re.match(r"""\s*\[\s*["']""", evidence)
            evidence = cells.clauses(evidence) if listed else evidence
            request["evidence"] = evidence if isinstance(evidence, list) else [evidence]
        if given.get("question"):
            request["question"] = given["question"]
        if options := {name: option(name, value) for name, value in given.items() if name in OPTIONS}:
            request["options"] = options
        if self._known.get("lookahead") in fields and fields["lookahead"] is None:
            self.file.note(line, 'a lookahead of null is read as not given. For no lookahead, write "none"')
        return request


def _composed(value: Any) -> Any:
    """JSON escapes hide decomposed accents from the reader of lines."""
    if isinstance(value, list):
        return [_composed(item) for item in value]
    if isinstance(value, dict):
        return {key: _composed(item) for key, item in value.items()}
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else value
