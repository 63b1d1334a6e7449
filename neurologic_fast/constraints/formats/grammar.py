"""The format ``grammar``. llguidance reads it by the byte, so that any text can be tried without its tokens."""

import functools
import itertools
import os
import re
import string
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from ...common.pacing import checkpoint, in_pieces
from ...errors import ConstraintError, LimitError
from ..interface import FAR, Aim, Constraint, Leeway, Status
from ..vocabulary import Vocabulary

_END = 256  # the token after the bytes
_WIDE = 64  # bytes. Where more may follow, the text is free.
BYTES = [
    bytes([byte])
    for byte in dict.fromkeys([*f"a{string.digits}{string.ascii_letters}\n{string.punctuation} ".encode(), *range(256)])
]
_MARKS = [mark.encode() for mark in "\n" + string.punctuation.replace("\\", "")]
_MAX_STEPS = 2048  # of one walk through the grammar
_MAX_FORCED, _STEP_BYTES = 256, 12  # the bytes of one of those steps: at most, and on average
_SETBACK = "setback"  # counted beside the steps
_SETBACKS, _FEW_SETBACKS = 48, 4  # before a walk gives up; and after one on the way here has
_STALE = 2  # the times that a step is taken at places of one look, before others get a turn
_OUTLINE_STATES = 32
_SUGGESTED = 8  # single steps
_ADVICE = re.compile(r"\.? Enable '\w+' option.*")  # it would give texts that the schema refuses
_tokenizers: "weakref.WeakKeyDictionary[Vocabulary, Any]" = weakref.WeakKeyDictionary()


class GrammarState:
    """After ``text``. Most are only asked whether they are ``whole``, so the copy of the parser is put off."""

    __slots__ = ("_data", "_parser", "closing", "hint", "next_bytes", "pending", "place", "text", "whole")

    def __init__(
        self, parser: Any, data: bytes, text: bytes, whole: bool, hint: bytes | None, place: Any = None
    ) -> None:
        self._parser, self._data, self.text, self.whole, self.place = parser, data, text, whole, place
        self.hint = hint  # the last closing that was known on the way here, or None if a walk has found none
        self.closing: bytes | None = None
        self.next_bytes: bytes | None = None
        self.pending = False  # its place holds a lexeme that the grammar does not have in that spelling

    @property
    def parser(self) -> Any:
        """An ``LLMatcher``, which must not be moved on."""
        if self._data:
            parser = self._parser.deep_copy()
            for piece in in_pieces(list(self._data)):
                checkpoint()
                parser.consume_tokens(piece)
            self._parser, self._data = parser, b""
        return self._parser


class Grammar(Constraint):
    """One thread at a time may use a state. One of its ``literals`` may be what ends a stretch of free text."""

    def __init__(self, vocabulary: Vocabulary, name: str, grammar: str, literals: Sequence[bytes]) -> None:
        checkpoint()
        self.vocabulary, self._name, self._grammar, self._literals = vocabulary, name, grammar, literals
        self._first = _matcher(_byte_tokenizer(), grammar)  # it is only ever copied, so threads may share it
        (first := self._first.deep_copy()).compute_bitmask()
        if first.is_error():
            raise ConstraintError(f"{name} cannot be used: {_cause(first):.500}")
        self._following, self._followed = threading.Lock(), b""

    @property
    def opening(self) -> str:
        """What each of its texts begins with."""
        return self._forced(self.start("")).decode(errors="ignore")

    @property
    def outlines(self) -> list[str]:
        """All its texts, if they are few and short."""
        states, texts = [self.start("")], []
        for state in states:
            if len(states) > _OUTLINE_STATES:
                return []
            texts += [state.text.decode(errors="replace")] * state.whole
            forced, allowed = self._forced(state), self._next_bytes(state)
            steps = [forced] if forced else [bytes([byte]) for byte in range(_END) if allowed[byte]]
            states += filter(None, (self.advance(state, step) for step in steps[: _OUTLINE_STATES + 1]))
        return texts

    def holds(self, text: str, before: str) -> bool:
        """For a whole text, with a parser of its own."""
        return _validated(self._first.deep_copy(), text.encode())[0] > len(text.encode())

    def start(self, before: str) -> GrammarState:
        parser = self._first.deep_copy()
        return GrammarState(parser, b"", b"", parser.is_accepting(), b"")

    def advance(
        self, state: GrammarState, data: bytes, token: int | None = None, leeway: Leeway = Leeway.NONE
    ) -> GrammarState | None:
        if (valid := self._valid(state, data)) < len(data):
            return None
        return GrammarState(state.parser, data, state.text + data, valid > len(data), self._hint(state, data))

    def status(self, state: GrammarState) -> Status:
        return Status(state.whole or _ends_character(state.text), closed=state.whole)

    def mask(self, state: GrammarState) -> np.ndarray:
        return self._mask_after(state.text)

    def suggest(self, state: GrammarState, thorough: bool) -> Iterable[bytes]:
        yield self._closing(state)
        if thorough:
            yield self._closing(state)[:1]
            moves = self._moves(state, False, Counter())
            yield from (step for _, step in itertools.islice(moves, _SUGGESTED))

    def distance(self, state: GrammarState, aim: Aim) -> int:
        return 0 if state.whole or aim is Aim.CLEAN else len(self._closing(state)) or FAR

    def expected(self, state: GrammarState) -> bytes:
        return self._forced(state)

    def _closing(self, state: GrammarState) -> bytes:
        """A short text that makes it whole, or none."""
        if state.closing is None:
            rests = [state.hint[1:], state.hint] if state.hint else []
            known = (rest for rest in rests if (after := self.advance(state, rest)) and after.whole)
            state.closing = b"" if state.whole else next(known, None) or self._walk(state, lambda one: one.whole, True)
        return state.closing

    def _walk(self, state: GrammarState, goal: Callable[[GrammarState], bool], closing: bool) -> bytes:
        """Depth first. Places with the same next bytes look alike, and at each of those the steps take turns."""
        path, stack, taken = list[bytes](), list[Iterator[tuple[GrammarState, bytes]]](), Counter[Any]()
        setbacks = _FEW_SETBACKS if state.hint is None else _SETBACKS
        steps = _MAX_STEPS if closing and state.hint is not None else _WIDE
        farthest = len(state.text) + _STEP_BYTES * steps
        for _ in range(steps):
            stack.append(self._moves(state, closing, taken))
            while not (move := next(stack[-1], None)) and path:
                taken[_SETBACK] += 1
                stack.pop()
                path.pop()
            if not move or taken[_SETBACK] > setbacks:
                break
            state = move[0]
            path.append(move[1])
            if goal(state):
                return b"".join(path)
            if len(state.text) > farthest:
                break
        return b""

    def _moves(self, state: GrammarState, closing: bool, taken: Counter[Any]) -> Iterator[tuple[GrammarState, bytes]]:
        looks = self._next_bytes(state)
        for step in self._ordered(state, closing, looks, taken):
            if looks[step[0]] and (after := self.advance(state, step)):
                taken[looks, step] += 1
                yield after, step
            elif looks[step[0]] and len(step) == 1:  # the grammar has it, but a check of the value refuses it
                taken[_SETBACK] += 1

    def _ordered(self, state: GrammarState, closing: bool, looks: bytes, taken: Counter[Any]) -> Iterator[bytes]:
        if looks.count(0) == _END - 1 and (forced := self._forced(state)):
            yield forced
        if closing:
            yield from self._closers(state, is_wide(looks))
        steps = self._steps(state, closing)
        if closing and is_wide(looks):  # free text ends at some step after which other bytes may follow
            for step in (one for one in steps if one.isascii() and one != b"\\" and taken[looks, one] < _STALE):
                if (after := self.advance(state, step)) and (after.whole or self._next_bytes(after) != looks):
                    yield step
                else:
                    taken[looks, step] = _STALE
            yield from (b" and", b"a")
        if not closing:  # or it would try each digit of each number
            steps = [step for step in steps if taken[looks, step] <= _STALE][:_SUGGESTED]
        yield from sorted(steps, key=lambda step: taken[looks, step] // _STALE)

    def _closers(self, state: GrammarState, wide: bool) -> Sequence[bytes]:
        """The steps that never lead away from the end."""
        return () if wide else (b")", b"]", b"}")

    def _steps(self, state: GrammarState, closing: bool) -> list[bytes]:
        """What may come next, the better first. Unless ``closing``, they lead into the format's optional parts."""
        allowed, steps = self._next_bytes(state), [*self._literals, *(_MARKS if closing else ()), *BYTES]
        return [step for step in dict.fromkeys(steps) if allowed[step[0]]]

    def _forced(self, state: GrammarState, maximum: int = _MAX_FORCED, spaced: bool | None = None) -> bytes:
        """The next bytes, as far as there is no choice. ``spaced`` decides one between a space and one other byte."""
        parser, forced = self._checked(self._parser(state)).deep_copy(), bytearray()
        while len(forced) < maximum and not parser.is_stopped() and not parser.is_accepting():
            checkpoint()
            allowed = parser.compute_logit_bias()[:_END]
            ends = [len(allowed) - len(allowed.lstrip(b"\0")), len(allowed.rstrip(b"\0")) - 1]
            choices = _END - allowed.count(0)
            if choices == 2 and spaced is not None and ord(" ") in ends:
                ends, choices = [byte for byte in ends if (byte == ord(" ")) == spaced], 1
            if choices != 1:
                break
            forced.append(ends[0])
            parser.consume_token(ends[0])
        return bytes(forced)

    def _next_bytes(self, state: GrammarState) -> bytes:
        """[256]: not 0 for each byte that may follow."""
        if state.next_bytes is None:
            parser = self._checked(self._parser(state))
            state.next_bytes = bytes(_END) if parser.is_stopped() else parser.compute_logit_bias()[:_END]
        return state.next_bytes

    def _parser(self, state: GrammarState) -> Any:
        """One that has read all of the state's text."""
        return state.parser

    def _valid(self, state: GrammarState, data: bytes) -> int:
        """How many bytes of ``data`` may follow, and one more if they make the text whole."""
        valid, parser = _validated(state.parser, data)
        if valid < len(data):
            self._checked(parser)
        return valid

    def _hint(self, state: GrammarState, data: bytes) -> bytes | None:
        if state.closing == b"" and not state.whole:
            return None
        known = state.closing or state.hint
        return known and known.removeprefix(data)

    def _mask_after(self, text: bytes) -> np.ndarray:
        size = len(self.vocabulary)
        checkpoint()
        with self._following:
            same, follower = len(os.path.commonprefix([self._followed, text])), self._follower  # noqa: RUF071
            follower.rollback(len(self._followed) - same)
            for piece in in_pieces([size + byte for byte in text[same:]]):  # no checkpoint, since it holds a lock
                follower.consume_tokens(piece)
            self._followed, allowed = text, np.frombuffer(follower.compute_logit_bias(), np.uint8)[:size] > 0
        self._checked(follower)
        return allowed

    @functools.cached_property
    def _follower(self) -> Any:
        """A parser over the model's own tokens."""
        vocabulary = self.vocabulary
        if vocabulary not in _tokenizers:
            weak = weakref.proxy(vocabulary)  # a strong reference would keep the entry for ever
            _tokenizers[vocabulary] = _tokenizer(vocabulary.pieces, lambda text: weak.spell(text))
        return _matcher(_tokenizers[vocabulary], self._grammar)

    def _checked(self, parser: Any) -> Any:
        checkpoint()
        if parser.is_error():
            raise LimitError(f"{self._name} is too complex to follow: {_cause(parser):.300}")
        return parser


def _cause(parser: Any) -> str:
    cause = _ADVICE.sub("", parser.get_error().partition("<backtrace>")[0].strip())
    return cause.replace("panic:", "llguidance has failed on it:")


def is_wide(allowed: bytes) -> bool:
    return _END - allowed.count(0) > _WIDE


def _ends_character(text: bytes) -> bool:
    return text[-1:].isascii() or text[-4:].decode(errors="replace")[-1] != "\ufffd"


def _matcher(tokenizer: Any, grammar: str) -> Any:
    from llguidance import LLMatcher, LLParserLimits

    return LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))


def _tokenizer(pieces: Sequence[bytes], spell: Callable[[str], list[int] | None]) -> Any:
    """``pieces``, then a token for each byte, then an end."""
    from llguidance import LLTokenizer, TokenizerWrapper

    class Tokens(SimpleNamespace):
        def __call__(self, text: str) -> list[int]:
            data = text.encode()  # for bytes it raises, which tells llguidance to send strings
            return spell(text) or [len(pieces) + byte for byte in data]

    tokens = [piece or b"<[%d]>" % at for at, piece in enumerate([*pieces, *(bytes([b]) for b in range(256)), b""])]
    special = [*(at for at, piece in enumerate(pieces) if not piece), len(tokens) - 1]
    own = Tokens(tokens=tokens, eos_token_id=special[-1], bos_token_id=None, special_token_ids=special)
    return LLTokenizer(TokenizerWrapper(own), slices=None if pieces else [])


@functools.cache
def _byte_tokenizer() -> Any:
    return _tokenizer([], lambda text: None)


def _validated(parser: Any, data: bytes) -> tuple[int, Any]:
    """See ``Grammar._valid``. Also the parser that has said so, which is a copy if it had to move on.

    llguidance holds the GIL, and under an ambiguous grammar each byte takes longer than the last.
    """
    done = 0
    for piece in in_pieces(list(data)):
        checkpoint()
        if done + len(piece) == len(data):
            return done + parser.validate_tokens([*piece, _END]), parser
        if (valid := parser.validate_tokens(piece)) < len(piece):
            return done + valid, parser
        parser = parser if done else parser.deep_copy()
        parser.consume_tokens(piece)
        done += len(piece)
    return parser.validate_tokens([_END]), parser
