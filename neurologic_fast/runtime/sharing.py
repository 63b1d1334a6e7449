"""Which requests may reuse each other's keys and values, and in what pieces."""

import array
import hashlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple


class Sharing(NamedTuple):
    """Nothing is shared between two scopes. Within one, any common start is, unless there are ``cuts`` or a ``block``.

    Then only whole pieces are. A guess that gets part of another client's piece right meets nothing in the cache, so
    neither a count of cached tokens, nor the cache's size, nor the time tells it from a wrong one.
    """

    scope: bytes = b""
    cuts: tuple[int, ...] | None = None  # the positions at which a piece ends
    block: int = 0  # the tokens of each piece. A last, shorter one is not shared.

    def symbols(self, tokens: Sequence[int]) -> tuple[int, ...]:
        """What the prefix cache knows ``tokens`` by: each with a digest of its scope, and of its whole piece."""
        if self.block:
            cuts = list(range(0, len(tokens) + 1, self.block))
        elif self.cuts is not None:
            cuts = sorted({0, *(cut for cut in self.cuts if cut < len(tokens)), len(tokens)})
        else:
            return tuple(self._salted(tokens, b"")) if self.scope else tuple(tokens)
        pieces = (tokens[start:end] for start, end in itertools.pairwise(cuts))
        return tuple(symbol for piece in pieces for symbol in self._salted(piece, array.array("q", piece).tobytes()))

    def _salted(self, tokens: Sequence[int], piece: bytes) -> list[int]:
        digest = hashlib.blake2b(piece, digest_size=16, key=self.scope)
        salt = int.from_bytes(digest.digest()) << 32
        return [salt + token for token in tokens]
