"""A short text that takes a constraint to an end, found without a model.

It is a best-first search over the constraint's suggestions. To find none proves nothing, unless the search has run out
of texts to try.
"""

import enum
import heapq
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from ..common.pacing import checkpoint
from .interface import FAR, Aim, Constraint, Leeway, State, Status

EFFORT, FIRST_EFFORT = 120, 12_000  # texts that a search may try: in the middle of an output, and at its start
_GLUE = (b" ", b".", b",", b" and", b" a", b"\n")  # to part two things that must not touch, or to add length
_GREED = 1.5  # the weight of the distance left, beside the tokens taken
_EACH, _SHORTENING = 24, 16  # more texts for each thing that is missing; and one in so many may seek a shorter one
_LOST = 48  # a text whose distance was sought in vain has taken as long as so many
_HOPELESS = 8  # tokens beyond twice the budget, in a first completion, that no shorter one will save
_REMEMBERED = 4096
_RESPELLED = 2048  # bytes of a completion that are worth the search for their fewest tokens


class Completion(NamedTuple):
    data: bytes
    tokens: tuple[int, ...]


NOTHING = Completion(b"", ())


class _Path(NamedTuple):
    state: State
    status: Status
    moves: tuple[bytes, ...] = ()
    tokens: int = 0  # of its moves, each spelled alone


class Failure(enum.Enum):
    TOO_LONG = enum.auto()  # it has found completions, but none that fits
    GAVE_UP = enum.auto()
    DEAD_END = enum.auto()  # it has run out of texts to try


class Completer:
    """After each search, ``tried`` and ``rounds`` count its work, and ``failure`` says why it has found nothing.

    A second round of a search puts marks between its moves. While it is ``thorough``, it takes such suggestions too.
    """

    def __init__(self, constraint: Constraint, unusable: Collection[int] = ()) -> None:
        self._constraint, self._vocabulary, self._unusable = constraint, constraint.vocabulary, set(unusable)
        self.tried, self.rounds, self.failure, self.thorough = 0, 0, Failure.DEAD_END, True
        self._limit, self._budget = 0, math.inf  # of the search under way
        self._known: dict[Any, Completion | tuple[Failure, float]] = {}  # the beams of a search share most states

    def complete(
        self, state: State, budget: int, aim: Aim = Aim.ALL, effort: int = EFFORT, minimum: int = 0
    ) -> Completion | None:
        """It has from ``minimum`` to ``budget`` tokens."""
        known = self._known.get(key := (state, aim, effort, minimum, self.thorough))
        if known is None or (len(known.tokens) > budget if isinstance(known, Completion) else known[1] < budget):
            if len(self._known) > _REMEMBERED:
                self._known.clear()
            found = self._search(_Path(state, self._constraint.status(state)), budget, aim, effort, max(0, minimum))
            known = self._known[key] = found or (self.failure, budget if self.failure is Failure.TOO_LONG else math.inf)
        if isinstance(known, Completion):
            return known
        self.failure = known[0]
        return None

    def _search(self, root: _Path, budget: int, aim: Aim, effort: int, minimum: int) -> Completion | None:
        self.tried, self._budget, self.failure = 0, math.inf, Failure.TOO_LONG
        for self.rounds in (1, 2):
            too_long = self._budget == budget
            share = effort // _SHORTENING if too_long else effort * self.rounds // 2
            self._limit = self.tried + share + _EACH * (root.status.missing + minimum) * (not too_long)
            for path in self._paths(root, aim, minimum):
                if found := self.spelled(root.state, path.moves, budget, aim, minimum):
                    return found
                if path.tokens > 2 * budget + _HOPELESS or not path.moves:
                    return None
                if self._budget != budget:  # from here on it only looks for a shorter one
                    self._budget, self._limit = budget, self.tried + effort // _SHORTENING
        if self._budget != budget:
            self.failure = Failure.GAVE_UP if self.tried >= self._limit else Failure.DEAD_END
        return None

    def spelled(
        self, state: State, moves: Sequence[bytes], budget: int, aim: Aim, minimum: int = 0
    ) -> Completion | None:
        """The ``moves`` as tokens, if they are a completion that fits. The tokenizer's usual tokens come first."""
        data = b"".join(moves)
        if (after := self._constraint.advance(state, data, None, Leeway.FORCED)) is None and len(moves) < 2:
            return None
        if after is not None and not self._constraint.status(after).reaches(aim):
            return None
        for tokens in self._spellings(data, moves):
            if tokens is not None and minimum <= len(tokens) <= budget and self._leads(state, tokens, aim):
                return Completion(data, tuple(tokens))
        return None

    def _spellings(self, data: bytes, moves: Sequence[bytes]) -> Iterator[Sequence[int] | None]:
        vocabulary = self._vocabulary
        yield vocabulary.spell_bytes(data)
        if len(moves) > 1:
            yield [token for move in moves for token in vocabulary.spell_bytes(move) or ()]
            if len(data) <= _RESPELLED:
                yield vocabulary.spell_shortest(data)
        if vocabulary.drops_first_space:
            yield vocabulary.spell_bytes(b" " + data)

    def _leads(self, state: State, tokens: Sequence[int], aim: Aim) -> bool:
        """An order of clauses, and a stop string, are judged a token at a time."""
        for token in tokens:
            state = self._constraint.advance(state, self._vocabulary.pieces[token], token, Leeway.FORCED)
            if state is None or token in self._unusable:
                return False
        return self._constraint.status(state).reaches(aim)

    def _paths(self, root: _Path, aim: Aim, minimum: int) -> Iterator[_Path]:
        """Those that reach the aim, about the shortest first."""
        constraint, order, seen = self._constraint, itertools.count(), Counter[Any]()
        heap = [(0.0, 0, root)]
        while heap and self.tried < self._limit:
            path = heapq.heappop(heap)[2]
            if path.status.reaches(aim) and path.tokens >= minimum:
                yield path
                continue
            for child in self._children(path, glues=self.rounds > 1 or minimum > 0 or not path.status.can_end):
                # Spelled as a whole, the moves can save a token at each seam, and phrases can overlap.
                if child.tokens + child.status.need // 2 * (aim is Aim.ALL) > self._budget + len(child.moves):
                    continue
                status, lacking = child.status, max(0, minimum - child.tokens)
                distance = constraint.distance(child.state, aim) + (not status.can_end) + lacking
                self.tried += _LOST * (distance >= FAR)
                # States cannot be compared, so those that look alike are put off, which leads off a plateau.
                looks = status[:6], status.met, distance, child.moves[-1][-1:].isalnum()
                rank = child.tokens + _GREED * distance + seen[looks] / 2
                seen[looks] += 1
                heapq.heappush(heap, (rank, next(order), child))

    def _children(self, path: _Path, glues: bool) -> Iterator[_Path]:
        constraint, status = self._constraint, path.status
        thorough, leeway = self.thorough and self.rounds > 1, Leeway.NONE
        if thorough:  # only a format or a fixed text is reason enough to write a stop string
            leeway = Leeway.PENDING if status.closed and status.has_ending and not status.forced else Leeway.FORCED
        if status.forced:
            moves = [status.forced]
        else:
            moves = [*constraint.suggest(path.state, thorough), *(_GLUE if glues and status.in_text else ())]
            moves += [b"-"] * thorough
        for move in filter(None, dict.fromkeys(moves)):
            checkpoint()
            self.tried += 1
            state = constraint.advance(path.state, move, None, Leeway.FORCED if status.forced else leeway)
            tokens = state is not None and self._vocabulary.spell_bytes(move)
            if tokens and self._unusable.isdisjoint(tokens):
                yield _Path(state, constraint.status(state), (*path.moves, move), path.tokens + len(tokens))
