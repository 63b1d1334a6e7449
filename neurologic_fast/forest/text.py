"""The text format: one rewrite rule on each line."""

import difflib
import re
from collections.abc import Hashable, Iterable

from ..errors import ForestError
from .order import CycleFound, children_first

Part = str | tuple[Hashable]  # a word, or the name of a node in a tuple of one
Rules = dict[Hashable, list[tuple[Part, ...]]]

_NAME = r"""(?:(?!->)[^\s"“”„'‘’|+#])+"""
_LEFT = re.compile(rf"\s*({_NAME})\s*->")
_ITEM = re.compile(rf'\s*(?:(?P<plus>\+\s*)?"(?P<words>(?:[^"\\]|\\.)*)"|(?P<name>{_NAME})|(?P<bar>\|))')
_NOTHING = re.compile(r"\s*(#.*)?", re.DOTALL)
_BROKEN = re.compile("[\0\ud800-\udfff\ufffd]")


def split_words(text: str, attached: bool = False) -> tuple[str, ...]:
    if _BROKEN.search(text):
        raise ForestError(f"{text!r} holds a broken character, so its encoding was lost on the way")
    return tuple(word if attached and not place else " " + word for place, word in enumerate(text.split()))


def read_rules(lines: Iterable[str]) -> Rules:
    """The rules that the root uses, each node after those that it names, and so the root last."""
    rules: Rules = {}
    uses: dict[Hashable, dict[Hashable, int]] = {}  # for each node, those that it names, and on which line
    for number, line in enumerate(lines, 1):
        if _NOTHING.fullmatch(line):
            continue
        try:
            name, alternatives = _rule(line)
        except ForestError as error:
            raise ForestError(f"line {number}: {error}") from None
        rules.setdefault(name, []).extend(alternatives)
        named = uses.setdefault(name, {})
        for part in (part for parts in alternatives for part in parts if not isinstance(part, str)):
            named.setdefault(part[0], number)
    if not rules:
        raise ForestError('line 1: there is no rule, such as S -> "hello"')
    undefined = [(line, str(name)) for named in uses.values() for name, line in named.items() if name not in rules]
    if undefined:
        number, name = min(undefined)
        close = difflib.get_close_matches(name, list(map(str, rules)), 1)
        hint = f"Did you mean {close[0]}?" if close else "A word needs double quotes"
        raise ForestError(f"line {number}: the node {name} has no rule. {hint}")
    try:
        order = list(children_first(rules, uses.__getitem__))
    except CycleFound as cycle:
        number, way = uses[cycle.nodes[-2]][cycle.nodes[-1]], " -> ".join(cycle.nodes)
        raise ForestError(f"line {number}: a forest has no cycles, but here is one: {way}") from None
    return {name: rules[name] for name in order[: order.index(next(iter(rules))) + 1]}


def _rule(line: str) -> tuple[str, list[tuple[Part, ...]]]:
    if not (left := _LEFT.match(line)):
        raise ForestError(f"a rule begins with one name and ->, as in S -> NP VP, not {line.strip()!r:.60}")
    at = left.end()
    alternatives: list[list[tuple[Part, ...]]] = [[]]
    while not _NOTHING.fullmatch(line, at):
        if not (item := _ITEM.match(line, at)):
            raise ForestError(_stray(line[at:].strip()))
        if item["bar"]:
            alternatives.append([])
        elif item["name"]:
            alternatives[-1].append(((item["name"],),))
        else:
            alternatives[-1].append(split_words(re.sub(r'\\(["\\])', r"\1", item["words"]), bool(item["plus"])))
        at = item.end()
    if not all(alternatives):
        raise ForestError('an alternative is missing. Write an empty one as ""')
    return left[1], [tuple(part for item in items for part in item) for items in alternatives]


def _stray(rest: str) -> str:
    if rest.lstrip("+ \t").startswith('"'):
        return f"the quote before {rest.lstrip('+ ')[1:]!r:.40} is not closed"
    if rest.startswith("+"):
        return 'a + goes before quoted words, as in +"."'
    if rest.startswith("->"):
        return "a line holds one rule, and this has a second ->"
    return f'words go in straight double quotes ("), not as in {rest!r:.40}'


def write_rules(rules: Rules) -> str:
    def written(part: Part) -> str:
        if not isinstance(part, str):
            return str(part[0])
        quoted = '"' + re.sub(r'(["\\])', r"\\\1", part.lstrip(" ")) + '"'
        return quoted if part.startswith(" ") else "+" + quoted

    lines = [(name, " ".join(map(written, parts)) or '""') for name, ways in rules.items() for parts in ways]
    return "".join(f"{name} -> {right}\n" for name, right in lines)
