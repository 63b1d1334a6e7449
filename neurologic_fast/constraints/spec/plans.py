"""Whether a text can still be completed in the tokens that are left, and how."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from .completion import Aim, Completer, Style
from .states import Reader, State

_RETREATS, _FIRST_RETREATS = 6, 400  # of the search for a completion: after a token, and at the start
_SHORT_RETREATS = 12
_TRIES, _FIRST_TRIES = 64, 20_000  # texts that it may try, likewise
_SKIPPED = 48  # bytes of an earlier completion that a token may have made needless
_REMEMBERED, _SHORTENED, _RESPELLED = 4096, 256, 2048  # completions; the moves of one; and its bytes


class Plan(NamedTuple):
    """A completion."""

    data: bytes
    tokens: tuple[int, ...]


NOTHING = Plan(b"", ())


class Plans:
    """It aims at the most that fits in ``maximum`` tokens, with ``spares`` of them left for an end id, in that order.

    If the text is ``fresh``, its first token's leading space is no part of it.
    """

    def __init__(self, reader: Reader, start: State, maximum: int, spares: list[int], fresh: bool) -> None:
        self._reader, self._completer, self._known = (
            reader,
            Completer(reader, 8 * maximum + 64),
            dict[Any, Plan | None](),
        )
        self._tries = _TRIES
        self.aim, self.spare, self.first = next(self._aims(start, maximum, spares, fresh))

    def may_end(self, state: State) -> bool:
        """A format that leaves no room for the rest still ends when it is whole."""
        return self._completer.done(state, Aim.FORMAT if self.aim is Aim.FORMAT else Aim.ALL)

    def lacks(self, state: State) -> bool:
        return self.aim is Aim.ALL and self._completer.lacks(state)

    def after(self, state: State, earlier: bytes, room: int, anew: bool) -> Plan | None:
        """``earlier`` was a completion a few tokens ago. What is left of it is found sooner, but may be too long."""
        if self._completer.done(state, self.aim):
            return NOTHING if room >= 0 else None
        ways = functools.partial(self._rest, state, earlier), functools.partial(self._new, state)
        found = (way() for way in (reversed(ways) if anew else ways))
        return next((plan for plan in found if plan and len(plan.tokens) <= room), None)

    def _aims(self, state: State, maximum: int, spares: list[int], fresh: bool) -> Iterator[tuple[Aim, int, Plan]]:
        completer, spec = self._completer, self._reader.spec
        other = [Style(seeks=True) if spec.format else Style(glues=True)] * bool(spec.shape.ends_with)
        # A style that suits the rules needs few retreats, so each has a short try before any has a long one.
        rounds = [_SHORT_RETREATS] * bool(other and spec.format) + [_FIRST_RETREATS]
        attempts = [(Aim.ALL, style, retreats) for retreats in rounds for style in [Style(), *other]]
        found = set[tuple[Aim, Style]]()  # a longer try would find the same
        for aim, completer.style, retreats in attempts + [(Aim.FORMAT, Style(), _FIRST_RETREATS)] * bool(spec.format):
            if (aim, completer.style) in found or (
                path := completer.search(state, aim, retreats, _FIRST_TRIES)
            ) is None:
                continue
            found.add((aim, completer.style))
            # A later text needs about as much, and a search that takes far longer is going to fail.
            self._tries = _TRIES + 2 * min(_FIRST_TRIES - completer.tries, sum(map(len, path)))
            data = b"".join(path)
            tokens = self._reader.spell(b" " * (fresh and bool(data)) + data)
            if tokens is None or len(tokens) > maximum - spares[0]:
                data = b"".join(completer.shortened(state, path, aim) if len(path) <= _SHORTENED else path)
                text = " " * fresh + data.decode()
                fewest = self._reader.vocabulary.spell_shortest(text) if len(data) <= _RESPELLED else None
                tokens = tokens if fewest is None else tuple(fewest)
            if tokens is not None and completer.leads(state, data, aim):
                yield from ((aim, spare, Plan(data, tokens)) for spare in spares if len(tokens) <= maximum - spare)
        yield Aim.CLEAN, spares[-1], NOTHING

    def _rest(self, state: State, earlier: bytes) -> Plan | None:
        rests = (earlier[skipped:] for skipped in range(min(len(earlier), _SKIPPED if self._reader.spec.format else 1)))
        return next((self._spelled(rest) for rest in rests if self._completer.leads(state, rest, self.aim)), None)

    def _new(self, state: State) -> Plan | None:
        key = None if self._reader.spec.format else (state.reading, state.phrases.state)
        if key is None or key not in self._known:
            if len(self._known) > _REMEMBERED:
                self._known.clear()
            path = self._completer.search(state, self.aim, _RETREATS, self._tries)
            # The whole is spelled in other tokens than its moves were, and order is judged by tokens.
            whole = path is not None and self._completer.leads(state, b"".join(path), self.aim)
            self._known[key] = self._spelled(b"".join(path or ())) if whole else None
        return self._known[key]

    def _spelled(self, data: bytes) -> Plan | None:
        tokens = self._reader.spell(data)
        return None if tokens is None else Plan(data, tokens)
