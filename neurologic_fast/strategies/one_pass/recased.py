"""Where the bans leave one case, the model still reads and writes its usual case, and the output gets the other.

A small model that reads its own capitals soon loses its way.
"""

import functools

from ...constraints.packed import Step
from ...constraints.spec.matcher import Position, SpecMatcher


class RecasedMatcher(SpecMatcher):
    def respell(self, tokens: list[int]) -> list[int]:
        return [own for token in tokens for own in self._recased(token)]

    def advance(self, position: Position, token: int, *, allow_pending: bool = False) -> Step:
        *firsts, last = self._recased(token)
        for own in firsts:
            step = super().advance(position, own, allow_pending=True)
            if not step.allowed or step.state.ended or step.state.length == self.maximum:
                return step._replace(allowed=False)
            position = step.state
        return super().advance(position, last, allow_pending=allow_pending)

    def _recased(self, token: int) -> tuple[int, ...]:
        if token not in self._twins:
            program = self.reader.program
            text = program.vocabulary.decode([token]) if token < len(program.vocabulary) else ""
            changes = program.case and "\ufffd" not in text and program.case(text) != text
            twin = program.case and changes and self.reader.spell(program.case(text).encode())
            self._twins[token] = twin or (token,)
        return self._twins[token]

    @functools.cached_property
    def _twins(self) -> dict[int, tuple[int, ...]]:
        return {}
