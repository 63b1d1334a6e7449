"""Request files and ban lists."""

import json
import math
import re
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..constraints.formula import checked_phrase
from ..errors import InputError
from ..textfile import Line, TextFile
from . import cells
from .table import Table, field_name, misspelling

_FIELDS = {name: name for name in ("id", "prompt", "include", "exclude", "clauses")}
_VERIFIED_FIELDS = _FIELDS | {name: name for name in ("question", "evidence")}  # without a verifier these are ignored
_JSON_ENDINGS = (".jsonl", ".ndjson", ".json")


class Entry(NamedTuple):
    """One request of a file, or the reason why it is none."""

    number: int  # counted from 1
    line: int
    id: Any
    request: dict[str, Any]
    fault: str | None


class RequestFile:
    """Can be read any number of times, and holds one request at a time."""

    def __init__(self, file: TextFile, verified: bool = False) -> None:
        self.file, self._known = file, _VERIFIED_FIELDS if verified else _FIELDS
        first = next((line for line in file.lines() if line.text.strip()), Line(1, ""))
        start = first.text.strip()
        is_json = file.path.suffix.lower() in _JSON_ENDINGS or start.startswith("{")
        if is_json and (start.startswith("[") or start == "{"):
            raise file.error(first.number, "this is one JSON document. JSON Lines has one object on each line")
        self._table = None if is_json else Table(file, self._known, ["prompt"])
        self.ignored = self._table.ignored if self._table else []

    def __iter__(self) -> Iterator[Entry]:
        for number, (line, fields, fault) in enumerate(self._table or self._objects(), 1):
            given = fields.get("id")
            usable = type(given) in (str, int) or (type(given) is float and math.isfinite(given))
            if not usable and given is not None:
                fault = fault or f"the id must be a string or a number, not {given!r:.40}"
            request: dict[str, Any] = {}
            try:
                request = {} if fault else _request(fields)
            except InputError as error:
                fault = str(error)
            yield Entry(number, line, given if usable and given != "" else number, request, fault)

    def _objects(self) -> Iterator[tuple[int, dict[str, Any], str | None]]:
        for line in self.file.lines():
            if line.text.strip() or line.fault:
                try:
                    fields, fault = _fields(line.text, self._known)
                except (ValueError, RecursionError) as error:
                    fields, fault = {}, f"it is not JSON: {getattr(error, 'msg', error)}"
                yield line.number, fields, line.fault or fault


def _fields(text: str, known: dict[str, str]) -> tuple[dict[str, Any], str | None]:
    objects: list[list[tuple[str, Any]]] = []  # with the keys that a dict would drop; the outermost comes last

    def build(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        objects.append(pairs)
        return dict(pairs)

    if not isinstance(json.loads(text, object_pairs_hook=build), dict):
        return {}, "it is not a JSON object"
    fields: dict[str, Any] = {}
    fault = None
    for key, value in objects[-1]:
        if not (name := field_name(key, known)):
            fault = fault or misspelling(key, known)
        elif name in fields:
            fault = fault or f"it has {name!r} twice"
        else:
            fields[name] = _composed(value)
    return fields, fault


def _composed(value: Any) -> Any:
    """JSON escapes hide decomposed accents from the reader of lines."""
    if isinstance(value, list):
        return [_composed(item) for item in value]
    if isinstance(value, dict):
        return {key: _composed(item) for key, item in value.items()}
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else value


def _request(fields: dict[str, Any]) -> dict[str, Any]:
    if fields.get("prompt") is None:
        raise InputError("it has no prompt")
    request = {"prompt": fields["prompt"]}
    for name in ("include", "exclude", "clauses"):
        value = fields.get(name)
        request[name] = (
            cells.clauses(value, name == "clauses") if isinstance(value, str) else [] if value is None else value
        )
        if not isinstance(request[name], list):
            raise InputError(f"{name} must be a string or a list, not {value!r:.40}")
    if evidence := fields.get("evidence"):
        listed = isinstance(evidence, str) and re.match(r'\s*\[\s*"', evidence)
        evidence = cells.clauses(evidence) if listed else evidence
        request["evidence"] = evidence if isinstance(evidence, list) else [evidence]
    if fields.get("question"):
        request["question"] = fields["question"]
    return request


def banned_phrases(file: TextFile) -> list[str]:
    """One on each line, as it stands."""
    phrases = []
    for line in file.lines():
        try:
            if line.fault:
                raise InputError(line.fault)
            if line.text.strip():
                phrases.append(checked_phrase(line.text.replace("\xa0", " ").strip(), "the ban list"))
        except InputError as error:
            raise file.error(line.number, str(error)) from error
    return phrases
