"""A regular expression in Python's syntax, as a Thompson automaton whose branches keep their order of preference."""

import itertools
import re
import string
import sys
from collections import deque
from collections.abc import Callable
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any, NamedTuple

from ...common import limits
from ...common.pacing import checkpoint
from ...errors import ConstraintError, InputError, LimitError

CHAR, SPLIT, ASSERT, MATCH, SKIP = range(5)
# Takes the characters on either side, which are empty at the text's ends, and whether the second is the text's last.
Assertion = Callable[[str, str, bool], bool]
_REFUSED = {
    "GROUPREF": "a backreference", "GROUPREF_EXISTS": "a conditional group", "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive repeat of a group", "FAILURE": "an empty lookahead",
}  # fmt: skip
ANYTHING = "ǂ"  # a letter that no phrase is likely to hold
_OUTLINES = 32
_WORD, _LINE_BREAK = _parser.parse(r"\w\n")
_SETS = ("LITERAL", "NOT_LITERAL", "ANY", "IN")
_EXAMPLES = (string.ascii_lowercase, string.ascii_uppercase, "1234567890", " \n", string.punctuation, "éÉ中")
# Beside its ops, a regex's size counts a few for an assertion or a new class, and one for so many characters of that.
_SET_SIZE, _FREE_MEMBERS = 3, 32
# An op, where its match began, and the earlier matches as a linked list.
_Thread = tuple[int, int, Any]


class Op(NamedTuple):
    code: int
    next: int = 0
    other: Any = None  # a CHAR's set, a SPLIT's second choice, or an Assertion


class CharSet(NamedTuple):
    holds: Callable[[str], object]
    examples: str


class Nfa:
    """``ops[head]`` tries a match and else skips a character, and a match leads back there, as in ``re.finditer``.

    With ``whole``, only a match of the whole text counts.
    """

    def __init__(self, text: str, whole: bool = False) -> None:
        self._name, self.sets, self._numbers = f"the regex {text!r:.60}", list[CharSet](), dict[Any, int]()
        self.ops, self.whole, self.asserts = [Op(MATCH), Op(SKIP)], whole, whole
        self._size, self._max_size = 0, limits.FORMAT_REGEX_STATES if whole else limits.REGEX_STATES
        try:
            tree = _parser.parse(text)
            end = self._add(ASSERT, 0, lambda _, after, __: not after) if whole else 0
            entry = self._sequence(tree, end, tree.state.flags)
            self.outlines = _outlines(tree) if whole else []
            min_width = tree.getwidth()[0]
        except InputError:
            raise
        except (re.error, ValueError, OverflowError, RecursionError) as error:
            raise ConstraintError(f"{self._name} is malformed: {error}") from None
        if not min_width and not whole:
            raise ConstraintError(f"{self._name} matches the empty string, so any text would hold it")
        self.head = self._add(SPLIT, self._add(ASSERT, entry, lambda before, *_: not before) if whole else entry, 1)
        self.distances = self._distances()
        # The words that every match has.
        literal = "".join(chr(value) if str(name) == "LITERAL" else "\0" for name, value in tree)
        self.words: list[str] = re.findall(r"[^\W\d_]{2,}", literal)
        self.opening = "" if tree.state.flags & re.IGNORECASE else literal.partition("\0")[0]  # of every match

    def can_hold(self, text: str) -> bool:
        """False if ``text`` has a character that no match has."""
        return all(any(one.holds(char) for one in self.sets) for char in set(text))

    def spans(self, text: str, max_steps: int = sys.maxsize) -> list[tuple[int, int]]:
        """Those of ``re.finditer``, without its backtracking: the time is at most the text's length times the size."""
        threads: list[_Thread] = [(self.head, 0, None)]
        steps = 0
        for at in range(len(text) + 1):
            checkpoint()
            before, after, last = text[at - 1 : at], text[at : at + 1], at + 1 == len(text)
            stack, threads, seen = threads[::-1], [], set()
            while True:  # up to the thread that skips the character. It cannot fail, so no later one matters.
                index, start, found = stack.pop()
                if index in seen:
                    continue
                seen.add(index)
                code, following, other = self.ops[index]
                start = at if index == self.head else start
                if code == SKIP:
                    threads.append((self.head, start, found))
                    break
                if code == CHAR and self.sets[other].holds(after):
                    threads.append((following, start, found))
                elif code == SPLIT:
                    stack += (other, start, found), (following, start, found)
                elif code == MATCH:
                    stack.append((self.head, at, ((start, at), found)))
                elif code == ASSERT and other(before, after, last):
                    stack.append((following, start, found))
            if (steps := steps + len(seen)) > max_steps:
                raise LimitError(f"{self._name} takes over {max_steps:,} steps on this text, which is the limit")
        spans = []
        while found:
            span, found = found
            spans.append(span)
        return spans[::-1]

    def _grow(self, size: int = 1) -> None:
        checkpoint()
        self._size += size
        if self._size > self._max_size:
            limits.check(f"the size of {self._name}, with its repeats written out,", self._size, self._max_size)

    def _add(self, code: int, following: int, other: Any) -> int:
        self._grow()
        self.ops.append(Op(code, following, other))
        return len(self.ops) - 1

    def _sequence(self, items: Any, following: int, flags: int) -> int:
        entry = following
        for item in reversed(items.data):
            entry = self._item(item, entry, flags)
        if entry == following:  # an empty group adds no op, but to write it out takes time
            self._grow()
        return entry

    def _item(self, item: Any, following: int, flags: int) -> int:
        name, value = str(item[0]), item[1]
        if name in _SETS:
            return self._add(CHAR, following, self._set(item, flags))
        if name == "SUBPATTERN":
            return self._sequence(value[3], following, (flags | value[1]) & ~value[2])
        if name == "BRANCH":
            *firsts, entry = (self._sequence(branch, following, flags) for branch in value[1])
            for first in reversed(firsts):
                entry = self._add(SPLIT, first, entry)
            return entry
        if name in ("MAX_REPEAT", "MIN_REPEAT"):
            minimum, maximum, body = value
            return self._repeat(minimum, maximum, body, following, flags, greedy=name == "MAX_REPEAT")
        if name == "POSSESSIVE_REPEAT" and _is_set(value[2]):
            minimum, maximum, body = value
            self.asserts = True
            early = self._add(ASSERT, following, self._lookaround(1, body, "ASSERT_NOT", flags))
            return self._repeat(minimum, maximum, body, following, flags, greedy=True, early=early)
        if name in ("AT", "ASSERT", "ASSERT_NOT"):
            self.asserts = True
            self._grow(_SET_SIZE)
            test = (
                self._anchor(str(value), flags) if name == "AT" else self._lookaround(value[0], value[1], name, flags)
            )
            return self._add(ASSERT, following, test)
        raise ConstraintError(f"{self._name} has {_REFUSED.get(name, name)}, which an automaton cannot match")

    def _repeat(
        self, minimum: int, maximum: Any, body: Any, following: int, flags: int, greedy: bool, early: int | None = None
    ) -> int:
        """``early`` is the way out before the ``maximum``, if that is not ``following``."""
        unbounded, entry, out = maximum is _parser.MAXREPEAT, following, following if early is None else early
        limits.check(f"a repeat in {self._name}", minimum if unbounded else maximum, self._max_size)
        if maximum == 0:
            self._grow()
        for _ in range(1 if unbounded else maximum - minimum):
            split = self._add(SPLIT, 0, 0)
            again = self._sequence(body, split if unbounded else entry, flags)
            self.ops[split], entry = Op(SPLIT, again, out) if greedy else Op(SPLIT, out, again), split
        for _ in range(minimum):
            entry = self._sequence(body, entry, flags)
        return entry

    def _set(self, item: Any, flags: int) -> int:
        """``re`` itself tests the characters, so that classes and case mean what they do there."""
        members = tuple(item[1]) if str(item[0]) == "IN" else (item,)
        if len(members) > _FREE_MEMBERS:
            self._grow(len(members) // _FREE_MEMBERS)
        if (key := (members, flags)) not in self._numbers and str(item[0]) == "LITERAL" and not flags & re.IGNORECASE:
            self._numbers[key] = len(self.sets)
            self.sets.append(CharSet(chr(item[1]).__eq__, chr(item[1])))
        elif key not in self._numbers:
            # To compile a range, re visits each of its characters below U+10000.
            ranges = (min(value[1], 0xFFFF) - value[0] for op, value in members if str(op) == "RANGE")
            self._grow(_SET_SIZE + sum(max(0, size) for size in ranges) // _FREE_MEMBERS)
            holds = _compiler.compile(_parser.SubPattern(_parser.State(), [item]), flags).match
            own = "".join(
                chr(v if isinstance(v, int) else v[0]) for op, v in members if str(op) in ("LITERAL", "RANGE")
            )
            found = (next(filter(holds, chars), "") for chars in (*_EXAMPLES[:3], own, *_EXAMPLES[3:]))
            self._numbers[key] = len(self.sets)
            self.sets.append(CharSet(holds, "".join(dict.fromkeys(found))))
        return self._numbers[key]

    def _anchor(self, name: str, flags: int) -> Assertion:
        lines, word = bool(flags & re.MULTILINE), self.sets[self._set(_WORD, flags)].holds
        self._set(_LINE_BREAK, flags)  # a line break is a kind of its own
        tests: dict[str, Assertion] = {
            "AT_BEGINNING": lambda before, after, last: not before or (lines and before == "\n"),
            "AT_BEGINNING_STRING": lambda before, after, last: not before,
            "AT_END": lambda before, after, last: not after or (after == "\n" and (lines or last)),
            "AT_END_STRING": lambda before, after, last: not after,
            "AT_BOUNDARY": lambda before, after, last: bool(word(before)) != bool(word(after)),
            "AT_NON_BOUNDARY": lambda before, after, last: bool(word(before)) == bool(word(after)),
        }
        return tests[name]

    def _lookaround(self, direction: int, body: Any, name: str, flags: int) -> Assertion:
        if not _is_set(body):
            kind = "lookahead" if direction > 0 else "lookbehind"
            raise ConstraintError(f"{self._name} has a {kind} of more than one character, which is not supported")
        holds = self.sets[self._set(body[0], flags)].holds
        return lambda before, after, last: bool(holds(after if direction > 0 else before)) == (name == "ASSERT")

    @staticmethod
    def _targets(op: Op) -> tuple[int, ...]:
        return (op.next, op.other) if op.code == SPLIT else (op.next,) if op.code in (CHAR, ASSERT) else ()

    def _distances(self) -> list[int]:
        """The fewest characters from each op to a match."""
        sources: list[list[int]] = [[] for _ in self.ops]
        for at, op in enumerate(self.ops):
            for target in self._targets(op):
                sources[target].append(at)
        distances, queue = [0] + [len(self.ops)] * (len(self.ops) - 1), deque([0])
        while queue:
            for source in sources[at := queue.popleft()]:
                reads = self.ops[source].code == CHAR
                if distances[at] + reads < distances[source]:
                    distances[source] = distances[at] + reads
                    (queue.append if reads else queue.appendleft)(source)
        return distances


def _outlines(items: Any) -> list[str]:
    """Texts of which each match is one, but that ANYTHING stands for the parts that are not literal."""
    outlines = [""]
    for is_literal, run in itertools.groupby(items, lambda item: str(item[0]) == "LITERAL"):
        for name, value in [("LITERALS", "".join(chr(point) for _, point in run))] if is_literal else run:
            branches = value[1] if str(name) == "BRANCH" else [value[3]] if str(name) == "SUBPATTERN" else []
            ways = [value] if is_literal else [way for branch in branches for way in _outlines(branch)]
            if str(name) in ("MAX_REPEAT", "MIN_REPEAT") and value[:2] == (0, 1):
                ways = ["", *_outlines(value[2])]
            ways = ways if 0 < len(ways) * len(outlines) <= _OUTLINES else [ANYTHING]
            outlines = [start + way for start in outlines for way in ways]
    return outlines


def _is_set(items: Any) -> bool:
    return len(items) == 1 and str(items[0][0]) in _SETS
