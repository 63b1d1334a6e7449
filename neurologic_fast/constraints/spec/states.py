"""A program's tensor automata and its spec, side by side over one text."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from ..formula import AtMost
from ..lazy.base import BREAK
from ..matching import BatchMatcher
from ..packed import PackedMatcher, Step
from ..program import Program
from .spec import Reading

_CONTINUATION = bytes(range(0x80, 0xC0))


class State(NamedTuple):
    reading: Reading
    phrases: Step  # of the tensor automata, after the last token that they saw


class Reader:
    """It knows what a text has met and broken, and nothing of the tokens that are left."""

    def __init__(self, program: Program) -> None:
        assert program.spec
        self.program, self.spec, self.vocabulary = program, program.spec, program.vocabulary
        self.phrases = PackedMatcher(BatchMatcher.of([program.tensors_only()]))
        self._idle = not (program.automaton or program.ban_lists)
        self.spell = functools.lru_cache(1024)(self._spell)
        # No phrase holds it, so none reaches from one string of JSON into the next.
        self._break = (
            next((char for char in '\0|"' if self.spell(char.encode())), "") + " " if self.spec.is_json else ""
        )
        ordered = zip(program.places, program.given[: program.in_order], strict=False)
        self._order = [place for place, clause in ordered if not isinstance(clause, AtMost)]
        if all(place < len(program.clauses) for place in self._order):  # the tensor automata see to it
            self._order = []

    def start(self, prompt: Sequence[int]) -> State:
        reading = self.spec.start(self.vocabulary.last_character(list(prompt)))
        state = self.phrases.start([] if self.spec.is_json else prompt)
        return State(reading, Step(state, True, True, all(self.phrases.met(state)), False, 0, 0.0, False))

    def read(
        self, state: State, data: bytes, tokens: Sequence[int], pending: bool = True, trusted: bool = False
    ) -> State | None:
        """After ``data``, which ``tokens`` spell. With ``pending``, it may end in a ban that one more letter undoes."""
        if self._order and len(tokens) > 1:  # order is judged a token at a time
            after: State | None = state
            for token in tokens:
                after = after and self.read(after, self.vocabulary.pieces[token], [token], pending, trusted)
            return after
        if not (read := self.spec.read(state.reading, data, trusted)):
            return None
        (reading, seen), step = read, state.phrases
        if self.spec.is_json and not self._idle and seen.encode(errors="replace") != data:
            tokens, step = self.spell(seen.replace(BREAK, self._break).encode()) or (), step._replace(guided=False)
        for place, token in enumerate(() if self._idle else tokens, 1):
            step = self.phrases.advance(step.state, token, allow_pending=pending or place < len(tokens))
            if not step.allowed:
                return None
        if not pending and self.spec.ends_in_ban(reading):
            return None
        after = State(reading, step)
        return after if not self._order or self._in_order(state, after) else None

    def write(self, state: State, data: bytes, trusted: bool = False) -> State | None:
        """The same in the usual tokens. None too if the tokenizer cannot spell it."""
        tokens = self.spell(data)
        return None if tokens is None else self.read(state, data, tokens, trusted=trusted)

    def can_end(self, state: State) -> bool:
        return state.phrases.can_end and not state.reading.carry and not self.spec.standing(state.reading).exceeded

    def meets_all(self, state: State) -> bool:
        """The format aside."""
        return state.phrases.satisfied and not state.reading.carry and self.spec.standing(state.reading).holds

    def kept(self, state: State) -> list[bool]:
        """For each of the program's clauses, then each rule, and then the format."""
        own = map(bool, self.phrases.met(state.phrases.state)[: len(self.program.clauses)])
        spec, reading = self.spec, state.reading
        return [*own, *(spec.holds(rule, reading) for rule in spec.rules), spec.closed(reading)]

    def _in_order(self, before: State, after: State) -> bool:
        was, now = ([kept[place] for place in self._order] for kept in map(self.kept, (before, after)))
        return all(was[at] or not now[at] or (was[at - 1] and now[at - 1]) for at in range(1, len(now)))

    def _spell(self, data: bytes) -> tuple[int, ...] | None:
        """``data`` may begin and end inside a character."""
        start = len(data) - len(data.lstrip(_CONTINUATION))
        text = data[start:].decode(errors="ignore")
        text = text if data.startswith(text.encode(), start) else ""
        head, tail = (
            [self.vocabulary.byte(b) for b in end] for end in (data[:start], data[start + len(text.encode()) :])
        )
        middle = self.vocabulary.spell(text) if text else []
        return None if middle is None or -1 in (*head, *tail) else (*head, *middle, *tail)
