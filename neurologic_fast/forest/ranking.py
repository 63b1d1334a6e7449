"""Langkilde's bottom-up ranking, exact for an n-gram model of any order.

With h = order - 1, a phrase's *internal* score covers its words after the first h, whose context lies within it.
The first h get their *external* score when a phrase is put before them. All that the rest of a sentence can see of
a phrase is its *edges*, the first and last h words, so for each pair of edges only the N best phrases are kept.
"""

import functools
import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..common import limits
from ..search.options import whole_number
from .ngrams import END, START, NGrams, Words
from .nodes import Node
from .order import children_first

Edges = tuple[Words, Words]  # both are the whole phrase while it has at most h words
Best = list[tuple[float, Words]]  # distinct phrases with their internal scores, best first
Chart = dict[Edges, Best]
Rules = dict[Node, list[list[str | Node]]]
Product = tuple[Best, Best, float]  # each of the first before each of the second, and a score to add
_NOTHING: Best = [(0.0, ())]


class Sentence(NamedTuple):
    text: str
    score: float  # log10, with the start and end of the sentence


class _Use(NamedTuple):
    """A node where it stands. At either end of the sentence its neighbour is known, so that side has one edge."""

    node: Node
    opens: bool
    closes: bool

    def alternatives(self, rules: Rules) -> Iterator[list["str | _Use"]]:
        for parts in rules[self.node]:
            placed = [
                part
                if isinstance(part, str)
                else _Use(part, self.opens and not at, self.closes and at == len(parts) - 1)
                for at, part in enumerate(parts)
            ]
            start = [START] * (self.opens and (not parts or isinstance(parts[0], str)))
            yield [*start, *placed, *[END] * (self.closes and (not parts or isinstance(parts[-1], str)))]


def _spliced(forest: Node) -> Rules:
    """A plain sequence that is used once joins its parent, where it may be built up from a side with one edge."""
    uses = Counter(child for node in forest.nodes() for child in node.children())
    rules: Rules = {}

    def spliced(part: str | Node) -> list[str | Node]:
        return [part] if isinstance(part, str) or uses[part] > 1 or len(rules[part]) > 1 else rules.pop(part)[0]

    for node, alternatives in forest.flattened().items():
        rules[node] = [[inner for part in parts for inner in spliced(part)] for parts in alternatives]
    return rules


def rank(forest: Node, lm: Any, nbest: int) -> list[Sentence]:
    limits.check("nbest", whole_number("nbest", nbest, 1), limits.FOREST_NBEST)
    ranker, root = _Ranker(NGrams(lm), nbest), _Use(forest, True, True)
    rules = _spliced(forest)

    def children(use: _Use) -> list[_Use]:
        return [part for parts in use.alternatives(rules) for part in parts if isinstance(part, _Use)]

    order = list(children_first([root], children))
    waiting = Counter(child for use in order for child in children(use))
    charts: dict[_Use, Chart] = {}
    for use in order:
        ways = [
            [ranker.word(p) if isinstance(p, str) else charts[p] for p in parts] for parts in use.alternatives(rules)
        ]
        charts[use] = ranker.node(ways, use.opens, use.closes)
        for child in children(use):
            waiting[child] -= 1
            if not waiting[child]:
                del charts[child]
    (best,) = charts[root].values()
    return [Sentence("".join(words[:-1]).lstrip(" "), score) for score, words in best]


class _Ranker:
    def __init__(self, lm: NGrams, nbest: int) -> None:
        self._score, self._h, self._nbest = lm.score, lm.order - 1, nbest  # kenlm's order is 2 or more

    def word(self, word: str) -> Chart:
        if word == START:
            return {((START,) * self._h, (START,) * self._h): _NOTHING}
        return {((word,), () if word == END else (word,)): [(0.0, (word,))]}

    def node(self, alternatives: list[list[Chart]], opens: bool, closes: bool) -> Chart:
        """An OR of ANDs. The children of an AND are joined two at a time, from the side that has one edge."""
        found: dict[Edges, list[Product]] = defaultdict(list)
        for parts in alternatives:
            chart: Chart = {((), ()): _NOTHING}
            if parts and closes and not opens:
                chart = functools.reduce(lambda rest, part: self.join(part, rest), reversed(parts))
            elif parts:
                chart = functools.reduce(self.join, parts)
            for edges, phrases in chart.items():
                found[edges].append((phrases, _NOTHING, 0.0))
        return self._pruned(found)

    def join(self, first: Chart, second: Chart) -> Chart:
        """Each phrase of ``first`` before each of ``second``.

        The seam is scored and pruned before the right edges come in, which takes the cube of the number of edges
        on one side in place of its fourth power.
        """
        h, by_opening = self._h, defaultdict(list)
        for (opening, closing), phrases in second.items():
            by_opening[opening].append((closing, phrases))
        found: dict[Edges, list[Product]] = defaultdict(list)
        for opening, endings in by_opening.items():
            seams: dict[Edges, list[Product]] = defaultdict(list)
            for (left, right), phrases in first.items():
                seam = right + opening
                external = sum([self._score(seam[at - h : at], seam[at]) for at in range(h, len(seam))])
                seams[(left + opening)[:h], seam[-h:]].append((phrases, _NOTHING, external))
            for (left, right), heads in self._pruned(seams).items():
                for closing, phrases in endings:
                    # Behind a short phrase the words before it show, unless it has ended the sentence.
                    found[left, closing if len(opening) == h or END in opening else right].append((heads, phrases, 0.0))
            limits.check("the number of combinations of boundary words at a node", len(found), limits.FOREST_STATES)
        return self._pruned(found)

    def _pruned(self, found: dict[Edges, list[Product]]) -> Chart:
        return {edges: self._best(products) for edges, products in found.items()}

    def _best(self, products: list[Product]) -> Best:
        """The N best distinct phrases of all these products, made in order of score and no further."""
        heap = [(-(heads[0][0] + tails[0][0] + more), k, 0, 0) for k, (heads, tails, more) in enumerate(products)]
        heapq.heapify(heap)
        best: dict[Words, float] = {}
        while heap and len(best) < self._nbest:
            cost, k, i, j = heapq.heappop(heap)
            heads, tails, more = products[k]
            best.setdefault(heads[i][1] + tails[j][1], -cost)
            if j + 1 < len(tails):
                heapq.heappush(heap, (-(heads[i][0] + tails[j + 1][0] + more), k, i, j + 1))
            if not j and i + 1 < len(heads):
                heapq.heappush(heap, (-(heads[i + 1][0] + tails[0][0] + more), k, i + 1, 0))
        return [(score, words) for words, score in best.items()]
