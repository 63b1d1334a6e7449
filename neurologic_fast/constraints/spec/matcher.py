"""``PackedMatcher`` for a program with a spec. It also knows whether a text can still be completed in time."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..lazy.base import LazyState
from ..lazy.prose import Suffixes
from ..lazy.tokens import Outcomes, TokenTrie, VocabularyWalker
from ..packed import Step
from ..program import Program
from .plans import Plan, Plans
from .states import Reader, State

_STEERED, _OFFERED = 3, 2  # counts whose tokens are offered at one time, and the tokens of each
_BEGUN = 0.01  # the share of a match that the space before it stands for
_IDLE = 4  # tokens that may stay inside a match without getting further
_PUNCTUATION = ".,;:!?'\"’“”¿¡。、，！？"


@dataclass(slots=True)
class Position:
    """A text's state. Its plan is worked out only if someone asks."""

    state: State
    stop: LazyState
    data: bytes = b""  # the text, if there is a format
    length: int = 0
    fresh: bool = False  # the next token's leading space is no part of the text
    idle: int | None = None  # tokens since it last got further with a count's match, if it is inside one
    ended: bool = False
    earlier: bytes = b""  # the last completion that was known on the way here
    gained: bool = False  # it has met more since then
    plan: Plan | None = None
    planned: bool = False
    due: tuple[int, ...] = ()  # tokens that a strategy has decided on


class SpecMatcher:
    """For texts after ``prompt`` of at most ``maximum`` tokens, with an end id among ``ends`` where there is room."""

    def __init__(
        self, program: Program, prompt: Sequence[int], maximum: int, ends: Sequence[int], forced_end: bool = False
    ) -> None:
        self.reader, self.maximum, self.ends, vocabulary = Reader(program), maximum, ends, program.vocabulary
        self.spec, self._phrases, self._pieces = self.reader.spec, self.reader.phrases, vocabulary.pieces
        self._stops = Suffixes(program.stops or ["\ud800"])
        self._walkers = functools.cache(functools.partial(VocabularyWalker, vocabulary=vocabulary))
        self._advancing: dict[tuple[int, LazyState, bool], np.ndarray] = {}
        fresh, state = (
            vocabulary.drops_first_space and not vocabulary.last_character(list(prompt)),
            self.reader.start(prompt),
        )
        self.plans = Plans(
            self.reader, state, maximum, [1] if forced_end else [1, 0] if ends and self.spec.plans_end else [0], fresh
        )
        self.first = Position(state, self._stops.root, fresh=fresh, plan=self.plans.first, planned=True)

        # Where its word is not listed, a model turns to signs and rows of dots, which break no rule.
        words = self.spec.shape.only_words
        self._junk = (
            words
            and not self.spec.format
            and re.compile(rf"[^\w\s\ufffd{re.escape(_PUNCTUATION + words.marks)}]|\.\.|_")
        )
        # Prose mostly has enough of a letter by itself, and a text that is steered to one becomes a row of them.
        self.patient = False  # while it is set, such counts are not wanted
        self._letters = {
            at
            for at, count in enumerate(self.spec.counts)
            if count.minimum > 1
            and count.automaton.root.distance == 1
            and not count.raw
            and at not in self.spec.named.values()
        }
        self._space = vocabulary.byte(ord(" "))

    def start(self, prompt: Sequence[int]) -> Position:
        return self.first

    def advance(self, position: Position, token: int, *, allow_pending: bool = False) -> Step:
        """``allowed`` says that the token breaks no rule. ``viable`` says whether the text can go on from there."""
        plan, closes = position.plan, token in self.ends
        planned = bool(plan and plan.tokens[:1] == (token,))
        piece = self._pieces[token] if token < len(self._pieces) else b""
        data = piece.removeprefix(b" ") if position.fresh else piece
        state: State | None = position.state
        if piece or not closes:  # an end id may be an ordinary token, with a text
            state = self.reader.read(position.state, data, (token,), allow_pending or planned) if piece else None
        if not state:
            return Step(position, False, False, False, False, 0, 0.0, False)
        stop, stops = self._stops.walk(position.stop, (position.state.reading.carry + data).decode(errors="ignore"))
        earlier = (plan.data if plan else position.earlier).removeprefix(data)
        text = position.data + data if self.spec.format else b""
        after = Position(state, stop, text, position.length + 1, earlier=earlier)
        after.gained = (position.gained and not plan) or self._has(state) != self._has(position.state)
        if plan and planned:
            after.plan, after.planned = Plan(earlier, plan.tokens[1:]), True
        need, partial, guided = self._progress(position, after, token == self._space)
        satisfied = self.plans.may_end(state)
        after.ended = (closes or bool(stops)) and satisfied
        # Text that is required may hold a stop string.
        doubtful = stops or (self._junk and self._junk.search(piece.decode(errors="replace")))
        allowed = after.ended or not (closes or (doubtful and not (guided or planned or allow_pending)))
        return Step(
            after, allowed, self.reader.can_end(state), satisfied, bool(stops) and satisfied, need, partial, guided
        )

    def replay(self, tokens: Sequence[int]) -> list[Position]:
        """The first position and one for each token, for as long as the text can be completed."""
        positions = [self.first]
        for token in tokens:
            step = self.advance(positions[-1], token, allow_pending=True)
            if positions[-1].ended or not step.allowed or not self.viable(step.state):
                break
            positions.append(step.state)
        return positions

    def viable(self, position: Position) -> bool:
        return position.ended or self.plan(position) is not None

    def plan(self, position: Position) -> Plan | None:
        """A completion that fits in the tokens left."""
        if not position.planned:
            position.plan = self.plans.after(position.state, position.earlier, self.room(position), position.gained)
            position.planned = True
        return position.plan

    def fresh_plan(self, position: Position) -> Plan | None:
        """For one that is to be written: it has nothing left over from an earlier text."""
        if plan := self.plan(position):
            new = self.plans.after(position.state, plan.data, self.room(position), anew=True)
            position.plan = new if new and len(new.data) < len(plan.data) else plan
        return position.plan

    def room(self, position: Position) -> int:
        return self.maximum - position.length - self.plans.spare

    def met(self, position: Position) -> bytes:
        """1 or 0 for each of the tensors' goals, and for each match that a steered count needs."""
        counts, reading = self.spec.counts, position.state.reading
        totals = ((counts[at].minimum, reading.total(at) * self._steers(at)) for at in self.spec.steered)
        own = ((b"\1" * total).ljust(minimum, b"\0")[:minimum] for minimum, total in totals)
        return self._phrases.met(position.state.phrases.state) + b"".join(own)

    def earned(self, position: Position) -> float:
        return self._phrases.earned(position.state.phrases.state) + self.spec.earned(position.state.reading)

    def under_way(self, position: Position) -> bool:
        return position.idle is not None or self._phrases.under_way(position.state.phrases.state)

    def hopes(self, position: Position) -> tuple[bool, float]:
        clause, bias = self._phrases.hopes(position.state.phrases.state)
        for at in self._wanted(position) if position.idle is not None else ():
            count, reading = self.spec.counts[at], position.state.reading
            if reading.opens or reading.nodes[at].distance < count.automaton.root.distance:
                clause, bias = clause or not count.weight, max(bias, count.weight)
        return clause, bias

    def next_tokens(self, position: Position) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Those that start a wanted phrase; and those that continue one, or begin the plan."""
        plan, state = self.plan(position), position.state
        starts, continues = self._phrases.next_tokens(state.phrases.state) if state.reading.in_prose else ((), ())
        return starts, (*continues, *(plan.tokens[:1] if plan else ()))

    def steering(self, position: Position, scores: np.ndarray) -> list[int]:
        """By ``scores`` [vocab], the best few tokens that get further with a count that is steered towards."""
        reading, found = position.state.reading, list[int]()
        for at in self._wanted(position)[:_STEERED] if reading.in_prose else ():
            glued = not reading.opens and reading.nodes[at].distance >= self.spec.counts[at].automaton.root.distance
            tokens = self._advancing_tokens(at, reading.nodes[at], glued)
            found += [self._space] * (
                glued and self._space >= 0
            )  # some tokenizers write the space before a digit apart
            tokens = tokens[: np.searchsorted(tokens, len(scores))]
            best = np.argpartition(-scores[tokens], _OFFERED)[:_OFFERED] if len(tokens) > _OFFERED else slice(None)
            found += tokens[best].tolist()
        return found

    def outcomes(self, at: int, node: LazyState) -> Outcomes:
        return self._walkers(self.spec.counts[at].automaton).outcomes(node)

    def _advancing_tokens(self, at: int, node: LazyState, apart: bool) -> np.ndarray:
        """With ``apart``, only those that do not go on with the word before them."""
        if (at, node, apart) not in self._advancing:
            nodes, index, matches = self.outcomes(at, node)
            at_end, distance = np.array([(one.at_end, one.distance) for one in nodes]).T[:, index]
            gain = matches + at_end - node.at_end
            advancing = (gain > 0) | ((gain == 0) & (distance < node.distance))
            glued = TokenTrie.of(self.reader.vocabulary).continues_word & apart
            self._advancing[at, node, apart] = np.flatnonzero(advancing & ~glued)
        return self._advancing[at, node, apart]

    def _has(self, state: State) -> tuple[bytes, list[int]]:
        return self._phrases.met(state.phrases.state), self.spec.standing(state.reading).has

    def _wanted(self, position: Position) -> list[int]:
        counts, reading = self.spec.counts, position.state.reading
        return [at for at in self.spec.steered if reading.total(at) < max(1, counts[at].minimum) and self._steers(at)]

    def _steers(self, at: int) -> bool:
        return not (self.patient and at in self._letters)

    def _progress(self, position: Position, following: Position, space: bool) -> tuple[int, float, bool]:
        """``need``, ``partial`` and ``guided`` of a step. It also sets ``idle``."""
        before, (after, own) = position.state.reading, following.state
        need, partial, further, inside, whole = own.need, own.partial, False, False, False
        for at in self._wanted(position):
            count, gained = self.spec.counts[at], after.total(at) - before.total(at)
            was, now, farthest = before.nodes[at].distance, after.nodes[at].distance, count.automaton.root.distance
            need += max(0, count.minimum - after.total(at)) * (1 + farthest // 2)
            whole |= gained > 0
            if space and not before.opens and min(was, now) >= farthest:
                further, partial = True, max(partial, _BEGUN)
            if not gained and now < farthest and now <= was:
                further, inside, partial = further or now < was, True, max(partial, 1 - now / farthest)
        if further and not whole:
            following.idle = 0
        elif inside and not whole and position.idle is not None and position.idle < _IDLE:
            following.idle = position.idle + 1
        return need, partial, own.guided or whole or following.idle is not None
