"""A short text that takes a state to an end that keeps the rules, found without a model.

It goes depth first: place what is missing, where the format allows it, and else take a step through the format.
"""

import enum
import fnmatch
import functools
import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..formula import Pattern
from ..lazy.base import LazyState
from .json_values import escaped
from .states import Reader, State

Move = tuple[State, bytes]
Used = dict[bytes, Counter[bytes]]  # for each kind of place in a format, the steps taken there
_GLUE = (b" ", b" and", b".", b",", b"\n")  # to part two things that must not touch
_MAX_GLUE = 2  # in a row
_STALE = 4  # the times that a step is taken at one kind of place, before others get a turn
_DETOURS = 24  # states that the search for one match may visit beyond its length
_SPELLINGS, _LISTED, _LONGEST_CUT = 24, 4, 12


class Aim(enum.IntEnum):
    CLEAN = 0  # to break no rule by ending
    FORMAT = 1  # and to close the format
    ALL = 2  # and to meet everything


class Style(NamedTuple):
    """How to come by ``ends_with``."""

    seeks: bool = False  # go through the format to where it can stand, before anything else
    glues: bool = False  # it may go on with the word before it


class Completer:
    def __init__(self, reader: Reader, maximum: int) -> None:
        """A completion has at most so many moves."""
        self._reader, self._spec, self._maximum, program = reader, reader.spec, maximum, reader.program
        self.style = Style()
        self.tries, self._listed_words = 0, dict[int, list[str]]()
        self._known_ways: dict[tuple[int, LazyState, bool | None], list[tuple[bytes, LazyState, int]]] = {}
        texts: list[list[bytes]] = [[] for _ in program.goals]  # for each goal, the shortest first
        if words := self._spec.shape.only_words:  # a pattern's own spellings are seldom listed words
            for own, (clause, _) in zip(texts, program.goals, strict=True):
                patterns = (one.text for one in program.clauses[clause] if isinstance(one, Pattern))
                matching = [word for one in patterns for word in fnmatch.filter(words.words, one)[:_LISTED]]
                own += (self._written(space + word) for word in matching for space in (" ", ""))
        for one in sorted(program.spellings, key=lambda one: (one.opening, len(one.tokens))):
            if one.clause < len(texts):
                text = program.vocabulary.decode(list(one.tokens))
                cases = [text, text.lower(), text.upper()] if program.normalization.ignore_case else [text]
                texts[one.clause] += map(self._written, cases)
        self._texts = [list(dict.fromkeys(own))[:_SPELLINGS] for own in texts]

    def done(self, state: State, aim: Aim) -> bool:
        return self._keeps(state, aim) and (aim is Aim.CLEAN or self._spec.closed(state.reading))

    def leads(self, state: State, data: bytes, aim: Aim) -> bool:
        """Whether ``data`` is a completion."""
        form = self._spec.format if aim is not Aim.CLEAN else None
        if form and not form.closes(state.reading.format, data):
            return False
        after = self._reader.write(state, data, trusted=bool(form))
        return bool(after and self._keeps(after, aim))

    def search(self, state: State, aim: Aim, retreats: int, tries: int) -> list[bytes] | None:
        """The moves of one, or None after so many retreats or tried texts. ``self.tries`` has those left."""
        used, path, self.tries = defaultdict[bytes, Counter[bytes]](Counter), list[bytes](), tries
        stack = [self._moves(state, aim, used, path)]
        while not self.done(state, aim):
            while not (move := next(stack[-1], None) if len(path) < self._maximum else None):
                if (retreats := retreats - 1) < 0 or not path or self.tries < 0:
                    return None
                stack.pop()
                path.pop()
            state = move[0]
            path.append(move[1])
            stack.append(self._moves(state, aim, used, path))
        return path

    def shortened(self, state: State, path: list[bytes], aim: Aim) -> list[bytes]:
        """Without the runs of moves that it can do without."""
        for size in range(min(len(path), _LONGEST_CUT), 0, -1):
            for at in reversed(range(len(path))):
                shorter = path[:at] + path[at + size :]
                if at + size <= len(path) and self.leads(state, b"".join(shorter), aim):
                    path = shorter
        return path

    def _write(self, state: State, data: bytes) -> State | None:
        self.tries -= 1
        return self._reader.write(state, data) if self.tries >= 0 else None

    def _keeps(self, state: State, aim: Aim) -> bool:
        return self._reader.meets_all(state) if aim is Aim.ALL else self._reader.can_end(state)

    def _moves(self, state: State, aim: Aim, used: Used, path: list[bytes]) -> Iterator[Move]:
        spec, counts, reading = self._spec, self._spec.counts, state.reading
        if reading.carry:
            yield from itertools.islice(self._characters(state, b""), 4)
            return
        for at in (rule.counts[0] for rule in spec.standing(reading).exceeded if reading.in_prose):
            if not counts[at].automaton.bans_early:
                yield from self._tried(state, map(self._written, counts[at].automaton.moves(reading.nodes[at])))
        unmet, goals = self.missing(state) if aim is Aim.ALL else ([], [])
        lacks = self._lacks(unmet, goals)
        if self.style.seeks and not lacks and "regex" in spec.named:
            yield from self._spliced(state)
        if (last := spec.named.get("ends_with")) in unmet and (lacks or self.style.seeks):
            if ending := self._match(state, last):
                # What it brings must not be written before it too: that could be once too often, or too long.
                still, wanted = self.missing(ending[0])
                if not self._lacks(still, wanted):
                    yield ending
                unmet = sorted(unmet, key=lambda at: at not in still)
                goals = sorted(goals, key=lambda goal: goal not in wanted) if wanted else []
            elif self.style.seeks and spec.named.get("starts_with") not in unmet:
                yield from self._steps(state, used, closing=False)
        for at in (at for at in unmet if counts[at].raw and not counts[at].last):
            yield from self._matches(state, at)
        for goal in goals if reading.in_prose else ():
            yield from itertools.islice(self._phrases(state, goal), 2)
        for at in unmet if aim is Aim.ALL or "regex" not in spec.named else [spec.named["regex"]]:
            if not lacks if counts[at].last else reading.in_prose and not counts[at].raw:
                yield from self._matches(state, at)
        if not spec.format:
            yield from self._tried(state, _GLUE if sum(move in _GLUE for move in path[-_MAX_GLUE:]) < _MAX_GLUE else ())
            return
        if lacks and spec.shape.only_words and reading.in_prose and not reading.opens:
            yield from self._tried(state, [b" "])
        yield from self._steps(state, used, closing=not lacks)

    def _spliced(self, state: State) -> Iterator[Move]:
        """The regex's own way to its end, with ``ends_with`` in place of the last of it."""
        form, ending = self._spec.format, self._written(self._spec.shape.ends_with or "")
        if form and (move := self._match(state, self._spec.named["regex"])):
            texts = (move[1][:cut] + ending for cut in range(len(move[1]) + 1))
            yield from self._tried(state, (text for text in texts if form.closes(state.reading.format, text)))

    def _steps(self, state: State, used: Used, closing: bool) -> Iterator[Move]:
        assert self._spec.format
        place, always, others = self._spec.format.steps(state.reading.format, state.reading.place, closing)
        if max((taken := used[place]).values(), default=0) >= _STALE:
            others = sorted(others, key=lambda step: taken.get(step, 0) // _STALE)
        for step in itertools.chain(always, others):
            if after := self._write(state, step):
                taken[step] += 1
                yield after, step

    def lacks(self, state: State) -> bool:
        """Whether anything is missing but what only the end can bring."""
        return self._lacks(*self.missing(state))

    def _lacks(self, unmet: list[int], goals: list[int]) -> bool:
        return bool(goals) or any(not self._spec.counts[at].last for at in unmet)

    def missing(self, state: State) -> tuple[list[int], list[int]]:
        """The counts that fall short, and the goals of the tensor automata."""
        met = self._reader.phrases.met(state.phrases.state)
        return self._spec.standing(state.reading).short, [goal for goal in range(len(self._texts)) if not met[goal]]

    def _tried(self, state: State, texts: Iterable[bytes]) -> Iterator[Move]:
        return ((after, text) for text in texts if (after := self._write(state, text)))

    def _written(self, text: str, raw: bool = False) -> bytes:
        return (escaped(text) if self._spec.is_json and not raw else text).encode(errors="replace")

    def _characters(self, state: State, data: bytes) -> Iterator[Move]:
        """Ways to finish the one that has begun. Only a few are tried for each byte but the last."""
        lead, moves = state.reading.carry[0], self._tried(state, (bytes([byte]) for byte in range(0x80, 0xC0)))
        last = len(state.reading.carry) == 1 + (lead >= 0xE0) + (lead >= 0xF0)
        for after, byte in moves if last else itertools.islice(moves, 0, None, 32):
            yield from [(after, data + byte)] if last else self._characters(after, data + byte)

    def _apart(self, state: State, texts: list[bytes]) -> list[bytes]:
        """Without those that would be glued to the text, which could save a word or a sentence and spoil both."""
        if state.reading.opens:
            return sorted(texts, key=lambda text: text.startswith(b" "))
        glues = self._spec.format and not self._spec.is_json
        return texts if glues else [text for text in texts if not text[:1].isalnum()]

    def _phrases(self, state: State, goal: int) -> Iterator[Move]:
        phrases, pieces = self._reader.phrases, self._reader.vocabulary.pieces
        rests = (b"".join(map(pieces.__getitem__, rest)) for rest in phrases.rests(state.phrases.state, goal))
        for after, text in self._tried(state, itertools.chain(rests, self._apart(state, self._texts[goal]))):
            if phrases.met(after.phrases.state)[goal]:
                yield after, text

    def _matches(self, state: State, at: int) -> Iterator[Move]:
        """One more match of a count, and before that all that it lacks, if the same text can be repeated."""
        if move := self._match(state, at):
            minimum = self._spec.counts[at].minimum
            more = move[1] * (minimum - move[0].reading.total(at))
            if more and (after := self._write(move[0], more)) and after.reading.total(at) >= minimum:
                yield after, move[1] + more
            yield move
        had, count = state.reading.total(at), self._spec.counts[at]
        if self._spec.shape.only_words and count.minimum > 0 and not (count.raw or count.last):
            texts = [self._written(space + word) for word in self._listed(at) for space in (" ", "")]
            yield from (one for one in self._tried(state, self._apart(state, texts)) if one[0].reading.total(at) > had)

    def _listed(self, at: int) -> list[str]:
        """A few words of the word list that hold a match. An automaton's own examples are seldom words."""
        if at not in self._listed_words:
            automaton, words = self._spec.counts[at].automaton, getattr(self._spec.shape.only_words, "words", ())
            walks = ((word, *automaton.walk(automaton.root, word)) for word in words)
            matching = (word for word, node, matches in walks if matches + node.at_end > 0)
            self._listed_words[at] = list(itertools.islice(matching, _LISTED))
        return self._listed_words[at]

    def _ways(self, at: int, node: LazyState, apart: State | None) -> list[tuple[bytes, LazyState, int]]:
        """A count's moves from ``node``, where they lead, and their matches. They are not to be glued to ``apart``."""
        key, count = (at, node, apart and apart.reading.opens), self._spec.counts[at]
        if key not in self._known_ways:
            texts = [*count.automaton.moves(node), *self._listed_ways(at, node)]
            if apart:  # a match that begins with a letter would join the word before it, and undo a phrase there
                spaced = [" " + text for text in texts if text[:1].isalnum()]
                texts = [text.decode() for text in self._apart(apart, [text.encode() for text in spaced + texts])]
            self._known_ways[key] = [(self._written(one, count.raw), *count.automaton.walk(node, one)) for one in texts]
        return self._known_ways[key]

    def _listed_ways(self, at: int, node: LazyState) -> list[str]:
        """A few words of the word list that get further with a whole output's regex."""
        words, walk = self._spec.shape.only_words, self._spec.counts[at].automaton.walk
        if not words or at != self._spec.named.get("regex"):
            return []

        def nearer(text: str) -> bool:
            after = walk(node, text)[0]
            return bool(after.at_end) or after.distance < node.distance

        hopeful = (word for first, own in self._by_initial.items() if nearer(first) for word in own)
        return list(itertools.islice(filter(nearer, hopeful), _LISTED))

    @functools.cached_property
    def _by_initial(self) -> dict[str, list[str]]:
        words = sorted(getattr(self._spec.shape.only_words, "words", ()))
        return {first: list(own) for first, own in itertools.groupby(words, lambda word: word[0])}

    def _match(self, state: State, at: int) -> Move | None:
        """Best first, by the automaton's own distance. Other rules are asked only about the step that is taken."""
        count, had, order = self._spec.counts[at], state.reading.total(at), itertools.count()
        automaton, distance = count.automaton, state.reading.nodes[at].distance
        heap: list[tuple[int, int, int, State, bytes, bytes]] = []
        seen, data = set(), b""
        for _ in range(4 * min(distance, self._maximum) + _DETOURS):
            node, sure = state.reading.nodes[at], state.reading.sure[at]
            if state.reading.total(at) > had and (not count.last or self._reader.can_end(state)):
                return state, data
            seen.add((node, sure))
            may_glue = count.raw and (self._spec.format or self.style.glues or not count.last)
            apart = not (data or may_glue or distance < automaton.root.distance)
            for text, after, matches in self._ways(at, node, state if apart else None):
                gains = sure + matches + after.at_end > had
                if gains or (after, sure + matches) not in seen:
                    rank = after.distance * (not gains), -len(data), next(order)
                    heapq.heappush(heap, (*rank, state, data, text))
            for _ in range(_DETOURS):
                if not heap:
                    return None
                *_, parent, before, move = heapq.heappop(heap)
                if child := self._write(parent, move):
                    state, data = child, before + move
                    break
            else:
                return None
        return None
