"""Counts the matches that ``re.finditer`` would find, a character at a time."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from .base import DEAD, TEXT_BREAK, LazyAutomaton, LazyState
from .nfa import ASSERT, CHAR, MATCH, SKIP, SPLIT, Nfa

Threads = tuple[tuple[int, int], ...]  # an op, and the matches before it; the one that re would try first comes first


class _Key(NamedTuple):
    threads: Threads
    before: str  # a character of the last one's kind, where an assertion may ask for that
    at_end: int


class RegexAutomaton(LazyAutomaton):
    """A Pike machine. A match is certain once every thread that is left has it."""

    def __init__(self, nfa: Nfa) -> None:
        self._nfa, self._like = nfa, dict[Hashable, str]()
        self.bans_early, self.can_die = not nfa.whole, nfa.whole
        threads = ((nfa.head, 0),)
        super().__init__(_Key(threads, "", self._closure(threads, "", "")[-1][1] if nfa.whole else 0))

    def kind(self, char: str) -> Hashable:
        return tuple(bool(one.holds(char)) for one in self._nfa.sets)

    def moves(self, node: LazyState) -> Iterable[str]:
        ops, sets = self._nfa.ops, self._nfa.sets
        threads = [one for after in ("a", " ", "\n") for one in self._closure(node.key[0], node.key[1], after)]
        examples = (char for at, _ in threads if ops[at].code == CHAR for char in sets[ops[at].other].examples)
        return dict.fromkeys([*examples, " ", "\n"])

    def _edge(self, node: LazyState, char: str) -> tuple[LazyState, int]:
        like = char if char in ("\n", TEXT_BREAK) else self._like.setdefault(self.kind(char), char)
        return super()._edge(node, char) if like == char else node.edges.setdefault(char, self.walk(node, like))

    def _step(self, key: _Key, char: str) -> tuple[Hashable, int]:
        before = char if self._nfa.asserts else ""
        threads = self._read(key, char, last=False)
        # `$` also matches before a line break that ends the text.
        ending = self._read(key, char, last=True) if char == "\n" else threads
        sure = min(matches for _, matches in threads)
        at_end = self._closure(ending, before, "")[-1][1] - sure
        if self._nfa.whole and len(threads) == 1 and not at_end:  # only the thread that skips is left
            return _Key(threads, before, 0), DEAD
        return _Key(tuple((at, matches - sure) for at, matches in threads), before, at_end), sure

    def _read(self, key: _Key, char: str, last: bool) -> Threads:
        nfa = self._nfa
        *reading, (_, matches) = self._closure(key.threads, key.before, char, last)
        passed = ((nfa.ops[at].next, own) for at, own in reading if nfa.sets[nfa.ops[at].other].holds(char))
        return *passed, (nfa.head, matches)

    def _closure(self, threads: Threads, before: str, after: str, last: bool = False) -> list[tuple[int, int]]:
        """Those that read a character. The last skips it; it cannot fail, so no thread after it matters."""
        ops, found, seen, stack = self._nfa.ops, list[tuple[int, int]](), set[int](), list(reversed(threads))
        while True:
            at, matches = stack.pop()
            if at in seen:
                continue
            seen.add(at)
            code, following, other = ops[at]
            if code in (CHAR, SKIP):
                found.append((at, matches))
                if code == SKIP:
                    return found
            elif code == SPLIT:
                stack += (other, matches), (following, matches)
            elif code == MATCH and self._nfa.whole:
                return [(at, 1)]
            elif code == MATCH:
                stack.append((self._nfa.head, matches + 1))
            elif code == ASSERT and other(before, after, last):
                stack.append((following, matches))

    def _at_end(self, key: _Key) -> int:
        return key.at_end

    def _distance(self, key: _Key) -> int:
        distances, head = self._nfa.distances, self._nfa.head
        # A whole text cannot begin again, so its last thread is as good as lost.
        threads = key.threads[:-1] if self._nfa.whole and key.before else key.threads
        again = 0 if self._nfa.whole else distances[head]
        ways = (distances[at] + max(0, key.at_end - matches) * again for at, matches in threads)
        return max(1, min(ways, default=len(distances)))
