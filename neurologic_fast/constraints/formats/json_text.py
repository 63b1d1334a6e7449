"""The format ``json_schema``: a grammar for most of the schema, and a check of each finished value for the rest."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...errors import ConstraintError
from ..interface import Leeway, Status
from ..vocabulary import Vocabulary
from .grammar import BYTES, Grammar, GrammarState, is_wide
from .json_scanner import SPELLINGS, JsonPlace, Scan, may_be_number, spelled_number
from .schema import Schema

# One line, with or without spaces. Free white space lets a model loop, and costs tokens.
_LAYOUT: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "json_allow_general_unicode_escapes": True,
}
_LITERALS = 32  # that a completion tries whole. It finds the others by their bytes.
_LONGEST_NUMBER = 24  # bytes: that a completion writes, and that the grammar need not have in that spelling
_EXPECTED = 48  # the most bytes of a guess


class JsonText(Grammar):
    """A state's ``text`` is the one that the grammar has read, which leaves out the lexeme that its ``place`` holds."""

    def __init__(self, vocabulary: Vocabulary, schema: Any, banned: Callable[[str], object]) -> None:
        from llguidance import LLMatcher

        self.schema = own = Schema(schema, banned)
        self._keys = list(map(_json, own.required_keys))
        literals = sorted(map(_json, [0, "", None, True, *own.constants]), key=len)[:_LITERALS]
        self._numbers = [_json(number).removesuffix(b".0") for number in own.numbers[:_LITERALS]]
        try:
            grammar = LLMatcher.grammar_from_json_schema(own.for_grammar, defaults=_LAYOUT)
            super().__init__(vocabulary, "json_schema", grammar, literals)
        except (TypeError, ValueError) as error:
            if own.bans_met and "Unsatisfiable" in str(error):
                cause = f"the constraints contradict each other: json_schema; the ban of {own.bans_met[0]!r}"
                raise ConstraintError(cause) from None
            raise ConstraintError(f"json_schema cannot be used: {str(error).split(' used: ', 1)[-1]}") from None

    def start(self, before: str) -> GrammarState:
        state = super().start(before)
        state.place = JsonPlace()
        return state

    def advance(
        self, state: GrammarState, data: bytes, token: int | None = None, leeway: Leeway = Leeway.NONE
    ) -> GrammarState | None:
        scanned = self.scanned(state, data, leeway)
        return scanned and scanned[0]

    def scanned(self, state: GrammarState, data: bytes, leeway: Leeway) -> tuple[GrammarState, Scan] | None:
        """A number or an escape that the grammar refuses may still be a value that it has in another spelling."""
        place, first = state.place, None
        for spelling in range(SPELLINGS if leeway or place.in_number or state.pending else 1):
            scan = place.read(data, spelling)
            if scan is None or (spelling == 1 and not place.in_number and scan.text == first and not place.held):
                return None
            first, held = first or scan.text, scan.place.held
            valid = self._valid(state, scan.text + held)
            pending = leeway and len(held) <= _LONGEST_NUMBER and (scan.place.inside or may_be_number(held))
            if valid >= len(scan.text) + (0 if pending else len(held)):
                text, whole = state.text + scan.text, valid > len(scan.text + held)
                if scan.closed and self.schema.checks_values:
                    end, brackets = scan.closed
                    if not self.schema.validator.may_hold(state.text + scan.text[:end], brackets):
                        return None
                after = GrammarState(state.parser, scan.text, text, whole, self._hint(state, data), scan.place)
                after.pending = valid < len(scan.text + held)
                if scan.place.in_number and not scan.place.frames:
                    after.whole = self._is_whole_number(after)
                return after, scan
        return None

    def status(self, state: GrammarState) -> Status:
        return Status(super().status(state).can_end, closed=state.whole, in_text=state.place.in_value)

    def mask(self, state: GrammarState) -> np.ndarray:
        place, matching = state.place, self.vocabulary.matching
        if state.pending:
            return np.zeros_like(self.vocabulary.written)
        mask = self._mask_after(state.text + place.held)
        if place.in_number:
            return self.tried(state, mask, matching(r"^[,\]}]") | (mask & matching(r"[,\]}]")))
        if self.schema.checks_values or (self.schema.has_open_keys and place.key):
            return self.tried(state, mask, mask & matching(r'[",\]}]'))
        return mask

    def blame(self, state: GrammarState, pieces: Sequence[bytes]) -> int | None:
        """A value or a key that the grammar has, but that is refused when it is whole."""
        data, size = state.place.held + pieces[-1], state.place.size
        if self._valid(state, data) < len(data) or self.advance(state, pieces[-1]):
            return None
        count = 0
        while size > 0 and count + 2 < len(pieces) and (state.place.inside or state.place.held):
            count += 1
            size -= len(pieces[-1 - count])
        return count

    def way_to_text(self, state: GrammarState) -> bytes:
        """A short text that leads into the next free string."""

        def free(one: GrammarState) -> bool:
            return one.place.in_value and not one.place.size and is_wide(self._next_bytes(one))

        return self._walk(state, free, closing=False)

    def _closers(self, state: GrammarState, wide: bool) -> Sequence[bytes]:
        if state.place.inside:
            return (b'"',)
        if state.place.key or state.place.held:
            return b"}", b"]", b",", *(self._keys if state.place.key else ())
        return b"}", b"]", b",", *self._literals, *self._numbers

    def _steps(self, state: GrammarState, closing: bool) -> list[bytes]:
        place, allowed, first = state.place, self._next_bytes(state), [b'"']
        if not place.inside:
            first = [b"[", b"{", b'"'] if closing else [b'"', b",", b"[", b"{", b"}", b"]", *self._literals]
        if not closing and place.in_number:
            first = [b",", b"}", b"]"]
        first = [step for step in first if allowed[step[0]]]
        if place.in_number and (len(place.held) > _LONGEST_NUMBER or (not closing and (first or not place.frames))):
            return first  # more digits lead nowhere new
        return [*first, *(step for step in BYTES if allowed[step[0]] and step not in first)]

    def _parser(self, state: GrammarState) -> Any:
        held = b"" if state.pending else state.place.held
        return GrammarState(state.parser, held, b"", False, b"").parser

    def expected(self, state: GrammarState) -> bytes:
        """What is forced, with a space wherever one may stand, unless the text has done without."""
        if state.place.in_value or state.place.held or state.pending:
            return b""
        return self._forced(state, _EXPECTED, spaced=b'": ' in state.text or b'":' not in state.text[:-1])

    def _is_whole_number(self, state: GrammarState) -> bool:
        """Of a text that is one number."""
        numbers = (spelled_number(state.place.held, spelling) for spelling in range(SPELLINGS))
        whole = any(number and self._valid(state, number) > len(number) for number in numbers)
        return whole and (not self.schema.checks_values or self.schema.validator.may_hold(state.place.held, b""))


def _json(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
