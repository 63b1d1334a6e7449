"""Counts of a lazy automaton's matches: regexes, lengths, word lists, kept spans and a text's ends."""

import codecs
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from neurologic_kernels.constants import REPEAT_BIAS

from .interface import BREAK, Aim, Constraint, Leeway, Likeliest, Status, character_endings
from .lazy.base import DEAD, TEXT_BREAK, LazyAutomaton, LazyState
from .lazy.nfa import Nfa
from .lazy.regex import RegexAutomaton
from .lazy.tokens import Outcomes, TokenTrie, VocabularyWalker
from .vocabulary import Vocabulary

_OPENERS = "\"'([{“‘«„¿¡<>"
_BEGUN = 0.01  # the share of a match that the space before it stands for
_IDLE = 4  # tokens that may stay inside a match without getting further
_REMEMBERED = 128  # walks of the whole vocabulary


class CountState(NamedTuple):
    node: LazyState
    sure: int = 0  # the matches that no later text can undo
    carry: bytes = b""  # of a character that is not yet whole
    opens: bool = True  # a word may follow without a space
    idle: int | None = None  # tokens since it last got further with a wanted match, if it is inside one
    gained: bool = False  # its last token has completed one

    @property
    def total(self) -> int:
        """If the text ended here."""
        return self.sure + self.node.at_end


@dataclass(eq=False)
class Count(Constraint):
    """Bounds on the matches. With a ``maximum`` of 0 it is a ban."""

    vocabulary: Vocabulary
    automaton: LazyAutomaton
    minimum: int = 0
    maximum: int = DEAD - 1

    def __post_init__(self) -> None:
        self.reserved = 0  # the matches that a fixed ending will bring, and that a completion had better leave to it
        self._outcomes = functools.lru_cache(_REMEMBERED)(self._walk_vocabulary)

    def holds(self, text: str, before: str) -> bool:
        """For a whole text, read afresh."""
        return self.minimum <= self.automaton.count(text, before) <= self.maximum

    def start(self, before: str) -> CountState:
        return CountState(self.automaton.start(before), opens=not before or _opens(before))

    def advance(
        self, state: CountState, data: bytes, token: int | None = None, leeway: Leeway = Leeway.NONE
    ) -> CountState | None:
        try:
            text, carry = _decoded(state.carry + data, breaks=token is None)
        except UnicodeDecodeError:
            return None
        node, matches = self.automaton.walk(state.node, text)
        sure = state.sure + matches
        if sure > self.maximum or (
            carry and self.automaton.is_narrow(node) and not self.automaton.may_begin(node, carry)
        ):
            return None
        if node.at_end and not leeway and sure + self._pending(node) > self.maximum:
            return None
        return CountState(node, sure, carry, _opens(text[-1]) if text else state.opens)

    def status(self, state: CountState) -> Status:
        return Status(self._can_end(state), missing=max(0, self.minimum - state.total))

    def mask(self, state: CountState) -> np.ndarray:
        trie = TokenTrie.of(self.vocabulary)
        if state.carry:
            return self.tried(state, np.zeros_like(trie.valid), trie.continues_character)
        if self.maximum == DEAD - 1 and not self.automaton.can_die:
            return trie.valid.copy()
        nodes, index, matches = self._outcomes(state.node)
        pending = np.array([self._pending(node) for node in nodes])
        mask = trie.valid & (state.sure + matches + pending[index] <= self.maximum)
        narrow = np.array(list(map(self.automaton.is_narrow, nodes)))
        return (
            self.tried(state, mask, mask & narrow[index] & self.vocabulary.matching("\ufffd")) if narrow.any() else mask
        )

    def suggest(self, state: CountState, thorough: bool) -> Iterable[bytes]:
        if state.carry:
            steps = [step.encode() for step in self.automaton.moves(state.node)]
            yield from (step.removeprefix(state.carry) for step in steps if step.startswith(state.carry))
            size = 2 + (state.carry[0] >= 0xE0) + (state.carry[0] >= 0xF0)
            yield from character_endings(size - len(state.carry), thorough)
        elif state.total < self.minimum - self.reserved * (not thorough):
            yield from map(str.encode, self._matches(state, thorough))
        elif state.total > self.maximum and not self.automaton.bans_early:
            yield from map(str.encode, self.automaton.moves(state.node))

    def distance(self, state: CountState, aim: Aim) -> int:
        missing = self.minimum - self.reserved - state.total
        if missing <= 0 or aim is not Aim.ALL:
            return 0
        return 1 + state.node.distance + (missing - 1) * (1 + self.automaton.root.distance)

    def blame(self, state: CountState, pieces: Sequence[bytes]) -> int | None:
        return None if self.advance(state, pieces[-1]) else self._last_match(pieces)

    def _last_match(self, pieces: Sequence[bytes]) -> int:
        for at in reversed(range(1, len(pieces))):
            before, text = pieces[at - 1].decode(errors="ignore"), b"".join(pieces[at:]).decode(errors="ignore")
            if self.automaton.count(text, before[-1:]):
                return len(pieces) - 1 - at
        return 0

    def _matches(self, state: CountState, thorough: bool) -> Iterable[str]:
        """One more match, and all that are missing. A match is not glued to the word before it, if it can help it."""
        automaton, node = self.automaton, state.node
        apart = " " + automaton.path(automaton.walk(node, " ")[0])
        own = automaton.path(node)
        if thorough or state.opens or node.distance < automaton.root.distance or not own[:1].isalnum():
            yield own
        yield apart
        if self.minimum - state.total > 1:
            yield apart * (self.minimum - state.total)
        if thorough:
            yield from automaton.moves(node)

    def _can_end(self, state: CountState) -> bool:
        return not state.carry and state.total <= self.maximum

    def _pending(self, node: LazyState) -> int:
        """The matches that only more letters could undo. Like a banned phrase, they count at once."""
        if not (node.at_end and self.automaton.bans_early):
            return 0
        after, matches = self.automaton.walk(node, " ")
        return min(node.at_end, matches + after.at_end)

    def _walk_vocabulary(self, node: LazyState) -> Outcomes:
        return self._walker.outcomes(node)

    @functools.cached_property
    def _walker(self) -> VocabularyWalker:
        return VocabularyWalker(self.automaton, self.vocabulary)


@dataclass(eq=False)
class Steered(Count):
    """A text is drawn towards its matches, as towards a phrase: ``minimum`` times, or by a ``weight``."""

    weight: float = 0.0

    def advance(
        self, state: CountState, data: bytes, token: int | None = None, leeway: Leeway = Leeway.NONE
    ) -> CountState | None:
        after = super().advance(state, data, token, leeway)
        if after is None or not self._wanted(state):
            return after
        was, now, farthest = state.node.distance, after.node.distance, self.automaton.root.distance
        if after.total > state.total:
            return after._replace(gained=True)
        inside = after.total == state.total and now < farthest and now <= was
        # Some tokenizers write the space before a digit apart.
        if (inside and now < was) or (data == b" " and not state.opens and min(was, now) >= farthest):
            return after._replace(idle=0)
        if inside and state.idle is not None and state.idle < _IDLE:
            return after._replace(idle=state.idle + 1)
        return after

    def status(self, state: CountState) -> Status:
        total, can_end = state.total, self._can_end(state)
        missing = max(0, self.minimum - total)
        if self._is_letter:
            return Status(can_end, missing=missing, letters=min(total, self.minimum))
        under_way = state.idle is not None
        share = max(_BEGUN, 1 - state.node.distance / self.automaton.root.distance)
        return Status(
            can_end,
            missing=missing,
            met=(b"\1" * total).ljust(self.minimum, b"\0")[: self.minimum],
            guided=state.gained or under_way,
            partial=share if under_way and self.minimum else 0.0,
            bias=self.weight + min(self.weight, REPEAT_BIAS) * (total - 1) if total else 0.0,
            prospect=self.weight if under_way else 0.0,
        )

    def candidates(self, state: CountState, likeliest: Likeliest) -> tuple[Sequence[int], Sequence[int]]:
        if not self._wanted(state) or state.carry:
            return (), ()
        apart = not state.opens and state.node.distance >= self.automaton.root.distance
        starts, space = likeliest(self._advancing(state.node, apart)), self.vocabulary.byte(ord(" "))
        return [*starts, space] if apart and space >= 0 else starts, ()

    def blame(self, state: CountState, pieces: Sequence[bytes]) -> int | None:
        after = self.advance(state, pieces[-1])
        return self._last_match(pieces) if not after or (self.weight < 0 and after.total > state.total) else None

    @property
    def _is_letter(self) -> bool:
        return self.minimum > 1 and self.automaton.root.distance == 1

    def _wanted(self, state: CountState) -> bool:
        return self.weight >= 0 and state.total < max(1, self.minimum)

    def _advancing(self, node: LazyState, apart: bool) -> np.ndarray:
        """The tokens that get further. With ``apart``, only those that do not go on with the word before them."""
        nodes, index, matches = self._outcomes(node)
        at_end, distance = np.array([(one.at_end, one.distance) for one in nodes]).T[:, index]
        gain = matches + at_end - node.at_end
        advancing = (gain > 0) | ((gain == 0) & (distance < node.distance))
        return np.flatnonzero(advancing & ~(TokenTrie.of(self.vocabulary).continues_word & apart))

    def __post_init__(self) -> None:
        super().__post_init__()
        self._advancing = functools.lru_cache(_REMEMBERED)(self._advancing)  # type: ignore[method-assign]


class Length(Count):
    """Of words or sentences. No one word is to blame for a text that is too long."""

    def status(self, state: CountState) -> Status:
        return Status(self._can_end(state), missing=max(0, self.minimum - state.total), spent=state.sure / self.maximum)

    def blame(self, state: CountState, pieces: Sequence[bytes]) -> int | None:
        return None

    def _matches(self, state: CountState, thorough: bool) -> Iterable[str]:
        steps = [step for step in self.automaton.moves(state.node) if thorough or state.opens or not step[0].isalnum()]
        missing = self.minimum - state.total
        return [*steps, *(step * (missing - 1) for step in steps[:4] if missing > 2)]


class CharacterCount(Length):
    def distance(self, state: CountState, aim: Aim) -> int:
        """Less than they are, so that a completion writes the phrases before it fills up."""
        return (max(0, self.minimum - state.total) + 3) // 4 if aim is Aim.ALL else 0

    def _matches(self, state: CountState, thorough: bool) -> Iterable[str]:
        """Words, and a text of them that has exactly the characters that are missing."""
        missing, words = self.minimum - state.total, list(self.automaton.moves(state.node))
        return [(word * (missing // len(word))).ljust(missing, ".") for word in words[:2]] + words


class Faults(Count):
    """Its automaton dies of a fault, and has a match at its end while the text cannot end there."""

    def __init__(self, vocabulary: Vocabulary, automaton: LazyAutomaton) -> None:
        super().__init__(vocabulary, automaton, maximum=0)

    def distance(self, state: CountState, aim: Aim) -> int:
        return 4 * state.node.at_end

    def blame(self, state: CountState, pieces: Sequence[bytes]) -> int | None:
        return None


class Anchored(Count):
    """One match, which is tied to the text's start, its end, or both. It reads the text as it stands, even JSON."""

    def blame(self, state: CountState, pieces: Sequence[bytes]) -> int | None:
        return None


class Opening(Anchored):
    def status(self, state: CountState) -> Status:
        (rest,) = self.automaton.moves(state.node)
        return Status(self._can_end(state), missing=bool(rest), forced=rest.encode().removeprefix(state.carry))

    def _matches(self, state: CountState, thorough: bool) -> Iterable[str]:
        return self.automaton.moves(state.node)


class Ending(Anchored):
    def status(self, state: CountState) -> Status:
        return Status(self._can_end(state), has_ending=state.total > 0)

    def _matches(self, state: CountState, thorough: bool) -> Iterable[str]:
        *apart, rest = self.automaton.moves(state.node)
        # A text that ends in only a few of the ending's first characters has most likely not begun it.
        begun = len(state.node.key) >= min(4, len(rest))
        texts = [*apart, rest] if thorough or begun else apart
        return [text for text in texts if thorough or state.opens or not text[0].isalnum() or (begun and text == rest)]


class FullMatch(Anchored):
    """The format ``regex``."""

    def __init__(self, vocabulary: Vocabulary, nfa: Nfa) -> None:
        super().__init__(vocabulary, RegexAutomaton(nfa), 1)
        self.opening, self.outlines = nfa.opening, nfa.outlines

    def status(self, state: CountState) -> Status:
        return Status(not state.carry, closed=state.total == 1)

    def distance(self, state: CountState, aim: Aim) -> int:
        return 0 if aim is Aim.CLEAN else super().distance(state, Aim.ALL)

    def suggest(self, state: CountState, thorough: bool) -> Iterable[bytes]:
        yield from super().suggest(state, thorough)
        if thorough and not state.carry:  # they may lead to where a phrase has room
            yield from map(str.encode, self.automaton.moves(state.node))

    def _matches(self, state: CountState, thorough: bool) -> Iterable[str]:
        path = self.automaton.path(state.node)
        return path, path[:1]


def _opens(char: str) -> bool:
    return char.isspace() or char in _OPENERS or char == TEXT_BREAK


def _decoded(data: bytes, breaks: bool) -> tuple[str, bytes]:
    """The whole characters, and the start of one more."""
    *ended, last = data.split(BREAK) if breaks else [data]
    text, used = codecs.utf_8_decode(last, "strict", False)
    return TEXT_BREAK.join([*map(bytes.decode, ended), text]) if ended else text, last[used:]
