"""A forest as the tokens that may come next in a search."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..constraints.interface import Aim, Constraint, Leeway, Status
from ..constraints.program import Program
from ..errors import ConstraintError, ForestError, LimitError
from ..forest.graph import Forest
from ..forest.language import END, Languages
from .intersection import intersect


class ForestTokens(Constraint):
    """The sentences of ``forest`` that keep the constraints, each as its words' usual tokens and then an end id.

    A state is what is left of them.
    """

    def __init__(
        self,
        forest: Forest,
        constraints: Program,
        prompt: list[int],
        ends: Sequence[int],
        unusable: Collection[int],
    ) -> None:
        if not isinstance(forest, Forest):
            raise ForestError(f"forest must be a Forest, not {forest!r:.60}. See Forest.parse and Forest.load")
        if not ends:
            raise ForestError("a sentence of a forest is closed by an end id, and eos_token_id names none")
        vocabulary, words = constraints.vocabulary, Languages()
        self.vocabulary, self._ends = vocabulary, set(ends)
        root = forest.__wrapped__.language(words)
        if vocabulary.opens_word(prompt):
            starts = [words.then(words.symbol(word.lstrip(" ")), rest) for word, rest in words.moves(root).items()]
            root = words.either([*starts, *[END] * (words.lengths[root] & 1)])

        def spell(word: str) -> list[int]:
            tokens = vocabulary.spell(word)
            if not tokens or any(token in ends or token in unusable for token in tokens):
                raise ConstraintError(f"the model cannot write {word.strip()!r}, which the forest holds")
            return tokens

        self._tokens, root = words.translated(root, spell)
        root = self._tokens.then(root, self._tokens.either(map(self._tokens.symbol, ends)))
        self._root = root if constraints.unconstrained else intersect(self._tokens, root, constraints, prompt)

    def start(self, before: str) -> int:
        return self._root

    def advance(self, state: int, data: bytes, token: int | None = None, leeway: Leeway = Leeway.NONE) -> int | None:
        tokens = self.vocabulary.spell_bytes(data) if token is None else (token,)
        after: int | None = None if tokens is None else state
        for one in tokens or ():
            after = None if after is None else self._tokens.moves(after).get(one)
        return after

    def status(self, state: int) -> Status:
        return Status(closed=state == END or not self._ends.isdisjoint(self._tokens.moves(state)))

    def mask(self, state: int) -> np.ndarray:
        return np.isin(np.arange(len(self.vocabulary)), list(self._tokens.moves(state))) & self.vocabulary.written

    def suggest(self, state: int, thorough: bool) -> Iterable[bytes]:
        """The shortest way to an end."""
        text = b""
        while not self.status(state).closed:
            token, state = min(self._tokens.moves(state).items(), key=lambda move: self.distance(move[1], Aim.ALL))
            text += self.vocabulary.pieces[token]
        return [text]

    def distance(self, state: int, aim: Aim) -> int:
        lengths = self._tokens.lengths[state]
        return (lengths & -lengths).bit_length() - 1

    @property
    def longest(self) -> int:
        return self._tokens.lengths[self._root].bit_length() - 1

    def check_fit(self, minimum: int, maximum: int) -> None:
        if not self._fits(self._root, minimum, maximum):
            raise LimitError(
                f"no sentence of the forest fits between min_new_tokens={minimum} and max_new_tokens={maximum}: "
                f"they take from {self.distance(self._root, Aim.ALL)} to {self.longest} tokens with the end id"
            )

    def next_tokens(self, written: list[int], minimum: int, maximum: int) -> list[int]:
        state = self._root
        for token in written:
            state = self._tokens.moves(state)[token]
        used = len(written) + 1
        return [t for t, rest in self._tokens.moves(state).items() if self._fits(rest, minimum - used, maximum - used)]

    def _fits(self, state: int, minimum: int, maximum: int) -> bool:
        """As in transformers, an end id comes only after ``minimum`` other tokens."""
        return bool((self._tokens.lengths[state] & (2 << maximum) - 1) >> max(0, minimum + 1))


class ForestFilter(NamedTuple):
    """Lets a search write only the sentences that have from ``minimum`` to ``maximum`` tokens."""

    tokens: ForestTokens
    minimum: int
    maximum: int

    def allowed(self, written: list[int]) -> list[int]:
        return self.tokens.next_tokens(written, self.minimum, self.maximum)
