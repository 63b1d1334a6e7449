"""A whole output's format, on llguidance. It reads bytes, so that any text can be tried without its tokens."""

import contextlib
import functools
import json
import os
import re
import string
import weakref
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from ...errors import ConstraintError, LimitError
from ..vocabulary import Vocabulary
from . import schema as schemas
from .json_values import JsonPlace
from .shape import Shape

_END = 256  # the token after the bytes
# One line, with or without spaces. Free white space lets a model loop, and costs tokens.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_WIDE = 64  # bytes. Where more may follow, the text is free.
_PRINTABLE = string.digits + string.ascii_letters + string.punctuation + " \n"
_MARKS_FIRST, _LETTERS_FIRST = (
    [bytes([byte]) for byte in dict.fromkeys([*(first + _PRINTABLE).encode(), *range(256)])]
    for first in ("\n" + string.punctuation.replace("\\", ""), "a")
)
_tokenizers: "weakref.WeakKeyDictionary[Vocabulary, Any]" = weakref.WeakKeyDictionary()


class FormatState:
    """After ``data``. Most are only asked whether they are ``whole``, so the copy of the parser is put off."""

    __slots__ = ("_data", "_parser", "whole")

    def __init__(self, parser: Any, data: bytes, whole: bool) -> None:
        self._parser, self._data, self.whole = parser, data, whole

    @property
    def parser(self) -> Any:
        """An ``LLMatcher``, which must not be moved on."""
        if self._data:
            self._parser = self._parser.deep_copy()
            self._parser.consume_tokens(list(self._data))
            self._data = b""
        return self._parser


class Format:
    """One thread at a time may use a state."""

    def __init__(self, shape: Shape) -> None:
        from llguidance import LLMatcher

        self.name, self.schema, self._literals = str(shape.format), None, list[bytes]()
        if shape.regex is not None:
            self._grammar = LLMatcher.grammar_from_regex(shape.regex)
        elif shape.grammar is not None:
            self._grammar, self._literals = LLMatcher.grammar_from_lark(shape.grammar), _quoted(shape.grammar)
        else:
            self.schema = schemas.checked_schema(shape.json_schema)
            self.narrowed = schemas.closed(self.schema)
            try:
                self._grammar = LLMatcher.grammar_from_json_schema(self.narrowed, defaults=_LAYOUT)
            except (TypeError, ValueError) as error:
                raise ConstraintError(f"json_schema cannot be used: {error}") from None
            self._keys = list(map(_json, schemas.required_keys(self.schema)))
            self._literals = sorted(map(_json, [0, "", None, True, *schemas.constants(self.schema)]), key=len)
        self._first = _matcher(_byte_tokenizer(), self._grammar)  # it is only ever copied, so threads may share it
        (first := self.start().parser).compute_bitmask()
        if first.is_error():
            raise ConstraintError(f"{self.name} cannot be used: {first.get_error().strip():.500}")

    def start(self) -> FormatState:
        parser = self._first.deep_copy()
        return FormatState(parser, b"", parser.is_accepting())

    def read(self, state: FormatState, data: bytes) -> FormatState | None:
        """None if no text of the format begins so."""
        if not data:
            return state
        if (valid := state.parser.validate_tokens([*data, _END])) < len(data):
            self._check(state.parser)
            return None
        return FormatState(state.parser, data, valid > len(data))

    def closes(self, state: FormatState, data: bytes) -> bool:
        """Whether ``data`` would make the text whole."""
        return state.parser.validate_tokens([*data, _END]) > len(data) if data else state.whole

    def steps(
        self, state: FormatState, place: JsonPlace | None, closing: bool
    ) -> tuple[bytes, list[bytes], list[bytes]]:
        """What tells this place from others; the texts that are always best here; and the others, the better first.

        Unless ``closing``, they lead into the format's optional parts, where a phrase may have room.
        """
        if (parser := self._check(state.parser)).is_stopped():
            return b"", [], []
        if forced := parser.compute_ff_bytes():
            return b"", [forced], []
        mask = parser.compute_logit_bias()[:_END]
        wide = _END - mask.count(0) > _WIDE
        always: list[bytes] = []
        if place is None:
            always, others = [b")", b"]", b"}"] * (closing and not wide), self._literals
        elif place.inside:
            always, others = [b'"'], [b" and"] * wide
        elif closing:
            always, others = [b"}", b"]", b",", *(self._keys if place.key else self._literals)], [b"[", b"{", b'"']
        else:
            others = [b'"', b",", b"[", b"{", b"}", b"]", *self._literals]
        others = [*others, *(_LETTERS_FIRST if wide and place else _MARKS_FIRST)]
        return mask, [one for one in always if mask[one[0]]], [one for one in others if mask[one[0]]]

    def masker(self, vocabulary: Vocabulary) -> Callable[[bytes], np.ndarray]:
        """Gives [vocab] bool: the tokens that may follow a text."""
        size, last = len(vocabulary), b""
        if vocabulary not in _tokenizers:
            weak = weakref.proxy(vocabulary)  # a strong reference would keep the entry for ever
            _tokenizers[vocabulary] = _tokenizer(vocabulary.pieces, lambda text: weak.spell(text))
        follower = _matcher(_tokenizers[vocabulary], self._grammar)

        def mask(data: bytes) -> np.ndarray:
            nonlocal last
            same = len(os.path.commonprefix([last, data]))  # noqa: RUF071
            follower.rollback(len(last) - same)
            follower.consume_tokens([size + byte for byte in data[same:]])
            last, allowed = data, np.frombuffer(follower.compute_logit_bias(), np.uint8)[:size] > 0
            self._check(follower)
            return allowed

        return mask

    def _check(self, state: Any) -> Any:
        if state.is_error():
            raise LimitError(f"{self.name} is too complex to follow: {state.get_error().strip():.300}")
        return state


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


def _json(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")


def _quoted(grammar: str) -> list[bytes]:
    """A grammar's literals, the shortest first. One of them may be what ends a stretch of free text."""
    found = []
    for literal in re.findall(r'"(?:\\.|[^"\\\n])+"', grammar):
        with contextlib.suppress(ValueError):
            found.append(json.loads(literal).encode())
    return sorted(dict.fromkeys(found), key=len)
