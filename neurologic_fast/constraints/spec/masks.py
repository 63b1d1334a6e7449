"""Which tokens of the whole vocabulary break no rule of a spec."""

import functools
from collections.abc import Callable

import numpy as np

from ..lazy.base import LazyState
from ..lazy.tokens import TokenTrie
from .matcher import Position, SpecMatcher

_REMEMBERED = 128


class Masks:
    """Each is [vocab] bool. End ids and stop strings are left to the caller."""

    def __init__(self, matcher: SpecMatcher) -> None:
        self._matcher, self._spec, self._reader = matcher, matcher.spec, matcher.reader
        self._pieces = matcher.reader.vocabulary.pieces
        self._added = functools.lru_cache(_REMEMBERED)(self._matches)

    def of_format(self, position: Position) -> np.ndarray:
        form, state = self._spec.format, position.state.reading.format
        if form and position.fresh:  # llguidance would read the leading space
            pieces = (piece.removeprefix(b" ") for piece in self._pieces)
            return np.array([state.parser.validate_tokens(list(piece)) == len(piece) for piece in pieces])
        return self._masker(position.data) if form else np.ones(len(self._pieces), bool)

    def legal(self, position: Position) -> np.ndarray:
        """It does not know the order of clauses, or a ``Not`` among the tensors' clauses."""
        spec, reading, trie = self._spec, position.state.reading, TokenTrie.of(self._reader.vocabulary)
        allowed = self.of_format(position) & self._written
        # The automata do not see these tokens' own texts, so each is matched for itself.
        apart = trie.partial | self._structural if reading.place else trie.partial
        if reading.carry:
            allowed &= trie.partial
        elif position.fresh or (reading.place and reading.place.escape):
            apart = allowed
        alone = np.flatnonzero(allowed & apart).tolist()
        for rule in spec.limits:
            if reading.in_prose or spec.counts[rule.counts[0]].raw:
                room = ((at, spec.counts[at].maximum - reading.sure[at]) for at in rule.counts)
                allowed &= np.any([self._added(at, reading.nodes[at]) <= maximum for at, maximum in room], axis=0)
        if reading.in_prose and self._reader.program.ban_lists:
            allowed &= ~self._reader.phrases.banned(position.state.phrases.state)
        for token in alone:
            step = self._matcher.advance(position, token)
            allowed[token] = step.allowed
        return allowed

    def _matches(self, at: int, node: LazyState) -> np.ndarray:
        """Those that each token adds, with any that it may not end in."""
        nodes, index, matches = self._matcher.outcomes(at, node)
        return (matches + np.array([self._spec.pending(at, one) for one in nodes])[index]).astype(np.int32)

    @functools.cached_property
    def _masker(self) -> Callable[[bytes], np.ndarray]:
        assert self._spec.format
        return self._spec.format.masker(self._reader.vocabulary)

    @functools.cached_property
    def _written(self) -> np.ndarray:
        return np.array(list(map(bool, self._pieces)))

    @functools.cached_property
    def _structural(self) -> np.ndarray:
        return np.array([b'"' in piece or b"\\" in piece for piece in self._pieces])
