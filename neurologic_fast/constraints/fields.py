"""Rules for single values of JSON: a schema's ``x-constraints``, and ``numbers_from`` for its numbers."""

import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .check import FieldJudge
from .combinators import AnyOf, Wrapper, all_of, merged
from .completion import FIRST_EFFORT, Completer
from .formats.field_rules import Step, Ways, ways_at
from .formats.json_scanner import JsonPlace, Scan, brackets_of, escaped
from .formats.json_strings import escape_endings
from .interface import BREAK, FAR, Aim, Constraint, Leeway, Likeliest, State, Status
from .program import Program
from .sources.numbers import NumbersFrom

_REST_OF_STRING, _REST_OF_NUMBER = re.compile(rb'(?:[^"\\]|\\.)*', re.DOTALL), re.compile(rb"[-+.\deE]*")
_FILLERS = 64  # numbers of a source, or constants of the schema, that a completion tries for one value
_REMEMBERED = 1024


class FieldState(NamedTuple):
    inner: State
    place: JsonPlace = JsonPlace()
    path: tuple[Step, ...] = ()
    text: bytes = b""  # but for the lexeme that the place holds
    field: Constraint | None = None  # of the value that is open
    own: State = None  # the state of that
    met: bytes = b""  # of the values that are finished


class Fields(Wrapper):
    """``inner`` sees to it that the text is JSON of the schema. ``assemble`` is for a field's program."""

    def __init__(self, inner: Constraint, program: Program, assemble: Callable[[Program], Constraint]) -> None:
        super().__init__(inner)
        assert program.host and program.host.json
        self._program, self._schema, self._judge = program, program.host.json.schema, FieldJudge(program)
        self._checks_numbers = program.traits.checks_numbers
        self._assembled = functools.cache(lambda name: assemble(program.fields[name]))
        self._constraint = functools.cache(self._constraint_of)
        self._completer = functools.cache(Completer)
        self._ways = functools.lru_cache(_REMEMBERED)(functools.partial(ways_at, self._schema))

    def start(self, before: str) -> FieldState:
        return FieldState(self.inner.start(before))

    def advance(
        self, state: FieldState, data: bytes, token: int | None = None, leeway: Leeway = Leeway.NONE
    ) -> FieldState | None:
        if (inner := self.inner.advance(state.inner, data, token, leeway)) is None:
            return None
        after = self._read(state, data, token, leeway)
        return after and after._replace(inner=inner)

    def status(self, state: FieldState) -> Status:
        status = self.inner.status(state.inner)
        status = status._replace(met=status.met + state.met) if state.met else status
        if state.field:
            return merged([status, state.field.status(state.own)])
        place = state.place
        is_next = state.text[-2:].rstrip(b" ")[-1:] in b":,[" and not (place.inside or place.key or place.held)
        field = self._field(state, "number") if is_next and self._checks_numbers else None
        return status._replace(numerals=field.status(field.start(" ")).numerals) if field else status

    def mask(self, state: FieldState) -> np.ndarray:
        mask, place = self.inner.mask(state.inner), state.place
        doubtful = mask & self.vocabulary.matching(r'["\\]') if place.inside and not place.held else mask.copy()
        if state.field and place.in_value:
            mask &= state.field.mask(state.own)
        return self.tried(state, mask, doubtful)

    def suggest(self, state: FieldState, thorough: bool) -> Iterable[bytes]:
        yield from (self._filled(state, text) for text in self.inner.suggest(state.inner, thorough))
        yield from (state.field and escape_endings(state.place, state.field, state.own)) or ()
        if state.field and (state.place.in_value or state.place.in_number):
            yield from map(escaped, state.field.suggest(state.own, thorough))

    def distance(self, state: FieldState, aim: Aim) -> int:
        own = state.field.distance(state.own, Aim.ALL) if state.field and aim is not Aim.CLEAN else 0
        return self.inner.distance(state.inner, aim) + own

    def expected(self, state: FieldState) -> bytes:
        own = state.field.expected(state.own) if state.field and state.place.in_value else b""
        return escaped(own) or self.inner.expected(state.inner)

    def candidates(self, state: FieldState, likeliest: Likeliest) -> tuple[Sequence[int], Sequence[int]]:
        starts, continues = self.inner.candidates(state.inner, likeliest)
        own = state.field.candidates(state.own, likeliest) if state.field and state.place.in_value else ((), ())
        return [*starts, *own[0]], [*continues, *own[1]]

    def blame(self, state: FieldState, pieces: Sequence[bytes]) -> int | None:
        own = state.field.blame(state.own, pieces) if state.field and state.place.in_value else None
        return self.inner.blame(state.inner, pieces) if own is None else own

    def dense(self) -> Constraint | None:
        return None

    def _read(self, state: FieldState, data: bytes, token: int | None, leeway: Leeway) -> FieldState | None:
        """It leaves ``inner`` as it is."""
        plain = state.place.in_value and b'"' not in data and b"\\" not in data
        after: FieldState | None = state
        for end, part in enumerate([data] if plain else (bytes([byte]) for byte in data), 1):
            if after is None or (scan := after.place.read(part)) is None:
                return None
            is_last = plain or end == len(data)
            after = self._scanned(after, part, scan, token if plain else None, leeway if is_last else Leeway.FORCED)
        return after

    def _scanned(
        self, state: FieldState, part: bytes, scan: Scan, token: int | None, leeway: Leeway
    ) -> FieldState | None:
        was, now, field, own, met = state.place, scan.place, state.field, state.own, state.met
        if now.in_number and not was.in_number:
            field = self._field(state, "number")
            own = field and field.start(" ")
        content = part if now.in_number else scan.values.removesuffix(BREAK)
        if field and now.in_number and part in b"eE":  # a source's digits would stand for another number
            return None
        if field and content and (own := field.advance(own, content, token, leeway)) is None:
            return None
        if field and escape_endings(now, field, own) == []:
            return None
        if field and not (now.inside or now.in_number):
            if not (status := field.status(own)).satisfied:
                return None
            field, own, met = None, None, met + status.met
        if now.in_value and not was.inside:
            field = self._field(state, "string")
            own = field and field.start("")
        if scan.closed and self._schema.has_rules_in_unions:  # a later value may show that it took the wrong branch
            end, brackets = scan.closed
            if not self._schema.validator.may_hold(state.text + scan.text[:end], brackets, self._judge.faults):
                return None
        return FieldState(state.inner, now, _path_after(state, part, scan), state.text + scan.text, field, own, met)

    def _field(self, state: FieldState, kind: str) -> Constraint | None:
        """For the value that comes next."""
        if not self._schema.has_rules_in_unions:
            return self._constraint(self._ways(state.path, kind), kind)
        try:
            written = json.loads(state.text + b"null" + brackets_of(state.place.frames))
        except (ValueError, RecursionError):
            written = None
        return self._constraint(ways_at(self._schema, state.path, kind, written), kind)

    def _constraint_of(self, ways: Ways, kind: str) -> Constraint | None:
        options = [self._parts(way, kind) for way in sorted(map(sorted, ways))]
        parts: list[Constraint] = [AnyOf(list(map(all_of, options)))] if len(options) > 1 and all(options) else []
        parts = options[0] if len(options) == 1 else parts
        if kind == "number" and (source := self._program.shape.numbers_from):
            parts = [*parts, NumbersFrom(self.vocabulary, source.numerals)]
        return all_of(parts) if parts else None

    def _parts(self, names: list[str], kind: str) -> list[Constraint]:
        if kind == "string":
            return [self._assembled(name) for name in names if not self._program.fields[name].unconstrained]
        sources = (self._program.fields[name].shape.numbers_from for name in names)
        return [NumbersFrom(self.vocabulary, source.numerals) for source in sources if source]

    def _filled(self, state: FieldState, text: bytes) -> bytes:
        """``text`` with another value wherever it has one that breaks its rules, as far as one is found."""
        filled = b""
        while refused := self._first_refused(state, text):
            start, before = refused
            rest = (_REST_OF_STRING if before.place.inside else _REST_OF_NUMBER).match(text, start)
            end = (rest.end() if rest else start) + 1  # after the mark that ends the value
            for filler in self._fillers(before, text[start : end - 1]):
                if after := self.advance(
                    state, head := text[:start] + filler + text[end - 1 : end], None, Leeway.FORCED
                ):
                    break
            else:
                return filled + text[:start]
            filled, state, text = filled + head, after, text[end:]
        return filled + text

    def _first_refused(self, state: FieldState, text: bytes) -> tuple[int, FieldState] | None:
        """Where in ``text`` that value begins, and the state there."""
        start = 0, state
        for at in range(len(text)):
            if (after := self._read(state, text[at : at + 1], None, Leeway.FORCED)) is None:
                return start
            state, place = after, after.place
            start = start if (place.size if place.inside else place.held) else (at + 1, state)
        return None

    def _fillers(self, state: FieldState, refused: bytes) -> Iterator[bytes]:
        if not state.place.inside:
            field = state.field or self._field(state, "number")
            numerals = field.status(state.own or field.start(" ")).numerals if field else ()
            numbers = (number.encode() for own in numerals[:1] for number in own.plain_numbers)
            rests = (number.removeprefix(state.place.held) for number in numbers if number.startswith(state.place.held))
            yield from itertools.islice(rests, _FILLERS)
            yield b"null"
            return
        if state.field and (found := self._completer(state.field).complete(state.own, FAR, effort=FIRST_EFFORT // 10)):
            yield escaped(found.data)
            yield escaped(found.data) + b" " + refused  # for a minLength
        constants = (one for one in self._schema.constants if isinstance(one, str) and not state.place.size)
        yield from (escaped(one.encode(errors="replace")) for one in itertools.islice(constants, _FILLERS))


def _path_after(state: FieldState, part: bytes, scan: Scan) -> tuple[Step, ...]:
    """``part`` is one byte, unless it is all inside a string."""
    path, frames = state.path, scan.place.frames
    if len(frames) != len(path):
        return (*path, 0 if frames[-1] is None else "") if len(frames) > len(path) else path[:-1]
    if scan.keys:
        return (*path[:-1], scan.keys[0].decode(errors="replace"))
    if part == b"," and not state.place.inside and path and isinstance(path[-1], int):
        return (*path[:-1], path[-1] + 1)
    return path
