"""A regular expression in Python's syntax, as a Thompson automaton whose branches keep their order of preference."""

import re
import string
from collections import deque
from collections.abc import Callable, Iterator
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any, NamedTuple

from ...common import limits
from ...errors import ConstraintError

CHAR, SPLIT, ASSERT, MATCH, SKIP = range(5)
# Takes the characters on either side, which are empty at the text's ends, and whether the second is the text's last.
Assertion = Callable[[str, str, bool], bool]
_REFUSED = {
    "GROUPREF": "a backreference", "GROUPREF_EXISTS": "a conditional group", "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive repeat", "FAILURE": "an empty lookahead",
}  # fmt: skip
_SETS = ("LITERAL", "NOT_LITERAL", "ANY", "IN")
_EXAMPLES = (string.ascii_lowercase, string.ascii_uppercase, "1234567890", " \n", string.punctuation, "éÉ中")


class Op(NamedTuple):
    code: int
    next: int = 0
    other: Any = None  # a CHAR's set, a SPLIT's second choice, or an Assertion


class CharSet(NamedTuple):
    holds: Callable[[str], object]
    examples: str


class Nfa:
    """``ops[head]`` tries a match and else skips a character, and a match leads back there, as in ``re.finditer``."""

    def __init__(self, text: str, whole: bool = False) -> None:
        self._name, self.sets, self._numbers = f"the regex {text!r:.60}", list[CharSet](), dict[Any, int]()
        try:
            tree = _parser.parse(text)
            self.ops, self.whole, self.asserts = [Op(MATCH), Op(SKIP)], whole, whole
            end = self._add(ASSERT, 0, lambda _, after, __: not after) if whole else 0
            entry = self._sequence(tree, end, tree.state.flags)
        except (re.error, OverflowError, RecursionError) as error:
            raise ConstraintError(f"{self._name} is malformed: {error}") from None
        if not tree.getwidth()[0]:
            raise ConstraintError(f"{self._name} matches the empty string, so any text would hold it")
        self.head = self._add(SPLIT, self._add(ASSERT, entry, lambda before, *_: not before) if whole else entry, 1)
        self.distances = self._distances()
        # The words that every match has.
        literal = "".join(chr(value) if str(name) == "LITERAL" else "\0" for name, value in tree)
        self.words: list[str] = re.findall(r"[^\W\d_]{2,}", literal)

    def can_hold(self, text: str) -> bool:
        """False if no match has ``text`` inside it. Assertions are taken to hold."""
        places = set(range(len(self.ops)))
        for char in text:
            reading = (self.ops[at] for at in self._reachable(places))
            places = {op.next for op in reading if op.code == CHAR and self.sets[op.other].holds(char)}
        return bool(places)

    def _reachable(self, places: set[int]) -> Iterator[int]:
        stack = list(places)
        while stack:
            yield (at := stack.pop())
            if self.ops[at].code in (SPLIT, ASSERT):
                stack += (new := set(self._targets(self.ops[at])) - places)
                places |= new

    def _add(self, code: int, following: int, other: Any) -> int:
        limits.check(f"the size of {self._name}, with its repeats written out,", len(self.ops), limits.REGEX_STATES)
        self.ops.append(Op(code, following, other))
        return len(self.ops) - 1

    def _sequence(self, items: Any, following: int, flags: int) -> int:
        for item in reversed(list(items)):
            following = self._item(item, following, flags)
        return following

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
        if name in ("AT", "ASSERT", "ASSERT_NOT"):
            self.asserts = True
            test = (
                self._anchor(str(value), flags) if name == "AT" else self._lookaround(value[0], value[1], name, flags)
            )
            return self._add(ASSERT, following, test)
        raise ConstraintError(f"{self._name} has {_REFUSED.get(name, name)}, which an automaton cannot match")

    def _repeat(self, minimum: int, maximum: Any, body: Any, following: int, flags: int, greedy: bool) -> int:
        limits.check(
            f"a repeat in {self._name}", minimum if maximum is _parser.MAXREPEAT else maximum, limits.REGEX_STATES
        )
        entry = following
        for _ in range(1 if maximum is _parser.MAXREPEAT else maximum - minimum):
            split = self._add(SPLIT, 0, 0)
            again = self._sequence(body, split if maximum is _parser.MAXREPEAT else entry, flags)
            self.ops[split], entry = Op(SPLIT, again, following) if greedy else Op(SPLIT, following, again), split
        for _ in range(minimum):
            entry = self._sequence(body, entry, flags)
        return entry

    def _set(self, item: Any, flags: int) -> int:
        """``re`` itself tests the characters, so that classes and case mean what they do there."""
        key = repr(item), flags
        if key not in self._numbers:
            holds = _compiler.compile(_parser.SubPattern(_parser.State(), [item]), flags).match
            members = item[1] if str(item[0]) == "IN" else [item]
            own = "".join(
                chr(v if isinstance(v, int) else v[0]) for op, v in members if str(op) in ("LITERAL", "RANGE")
            )
            found = (next(filter(holds, chars), "") for chars in (*_EXAMPLES[:3], own, *_EXAMPLES[3:]))
            self._numbers[key] = len(self.sets)
            self.sets.append(CharSet(holds, "".join(dict.fromkeys(found))))
        return self._numbers[key]

    def _anchor(self, name: str, flags: int) -> Assertion:
        lines, word = bool(flags & re.MULTILINE), self.sets[self._set(_parser.parse(r"\w")[0], flags)].holds
        self._set(_parser.parse(r"\n")[0], flags)  # a line break is a kind of its own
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
        if len(body) != 1 or str(body[0][0]) not in _SETS:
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
