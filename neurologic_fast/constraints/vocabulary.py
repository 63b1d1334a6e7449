"""The bytes behind each token, and the tokens that spell a text. Worked out once for each tokenizer."""

import codecs
import functools
import itertools
import re
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from neurologic_kernels import TokenText
from neurologic_kernels.constants import ENDING, OPENER

from ..common.pacing import checkpoint
from ..errors import ModelError
from .pieces import pieces_of, target_ids
from .symbols import Normalization, char_table, symbols
from .thought_marks import THOUGHT_MARKS

_PROBE = "the quick brown fox jumps"
_OPENERS = "\"'([{“‘«„¿¡"  # a word follows these without a space
_MARKUP = " \n\t*`#>/-—"
_WORD = re.compile(rb"[\w\x80-\xff]")
_CONTINUATION = bytes(range(0x80, 0xC0))
_REMEMBERED = 2048
_known: "weakref.WeakKeyDictionary[Any, Vocabulary]" = weakref.WeakKeyDictionary()


class Vocabulary:
    """``pieces[id]`` is a token's bytes. Special tokens have none, as in text decoded without them."""

    @staticmethod
    def of(tokenizer: Any) -> "Vocabulary":
        if not hasattr(tokenizer, "all_special_ids"):
            raise ModelError(f"expected a transformers tokenizer, not {type(tokenizer).__name__}")
        if tokenizer not in _known or _known[tokenizer].entries != len(tokenizer):
            _known[tokenizer] = Vocabulary(tokenizer)
        return _known[tokenizer]

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = weakref.ref(tokenizer)  # a strong reference would keep the entry in _known for ever
        self.entries = len(tokenizer)
        self._texts: dict[tuple[Normalization, torch.device], TokenText] = {}
        self._kinds: dict[torch.device, torch.Tensor] = {}
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        pieces, self.special = pieces_of(tokenizer)
        self.pieces = [b"" if index in self.special else pieces.get(index, b"") for index in range(max(pieces) + 1)]
        self.written = np.array(list(map(bool, self.pieces)))  # [vocab]: those that have a text
        self._longest = max(map(len, self.pieces))
        self.spell_bytes = functools.lru_cache(_REMEMBERED)(self._spell_bytes)
        self.holding = functools.lru_cache(_REMEMBERED)(self._holding)
        self.matching = functools.lru_cache(_REMEMBERED // 64)(self._matching)
        self.missing = set(range(len(self.pieces))) - set(pieces)
        wanted = {name for marks in THOUGHT_MARKS for name in marks.tokens}
        found = {piece: index for index, piece in pieces.items() if piece in wanted}
        self.thought_marks = own = next((marks for marks in THOUGHT_MARKS if marks.tokens <= found.keys()), None)
        names = (own.start, own.end) if own else ()
        self.thinking = tuple(found[name.encode()] for name in names)  # its start and end ids

        ids = self._encode(_PROBE)
        decoded = tokenizer.decode(ids, skip_special_tokens=True)
        if self.decode(ids).lstrip(" ") != decoded.lstrip(" "):
            raise ModelError(
                f"the tokens of {type(tokenizer).__name__} do not join up into its text. "
                "Only byte-level BPE and SentencePiece tokenizers are supported"
            )
        spaced = self._encode(" " + _PROBE)
        # SentencePiece begins a text with a space that decoding takes off again.
        self.drops_first_space = self.decode(spaced) != tokenizer.decode(spaced, skip_special_tokens=True)

    def __len__(self) -> int:
        return len(self.pieces)

    def decode(self, ids: list[int]) -> str:
        return b"".join(self.pieces[index] for index in ids).decode(errors="replace")

    def shown(self, ids: Sequence[int]) -> str:
        """With the names of special tokens."""
        return b"".join(map(self.shown_piece, ids)).decode(errors="replace")

    def shown_piece(self, token: int) -> bytes:
        return self._names[token].encode() if token in self._names else self.pieces[token]

    def encode(self, text: str) -> list[int]:
        """The tokens of a text in the middle of another. The name of a special token stands for that token."""
        names = {name: token for token, name in self._names.items() if name in text}
        parts = (
            re.split(f"({'|'.join(map(re.escape, sorted(names, key=len, reverse=True)))})", text) if names else [text]
        )
        return [
            token for part in parts if part for token in ([names[part]] if part in names else self.spell(part) or ())
        ]

    def last_thinking_mark(self, prompt: Sequence[int]) -> int | None:
        """The one that a prompt ends in, but for white space. With channels, a thought can only begin a message."""
        if not (marks := self.thought_marks) or self.awaits_header(prompt):
            return None
        start, end = self.thinking
        if self._ends_with(prompt, marks.opening):
            return start
        if marks.message_start:
            return end
        return next((token for token in reversed(prompt[-4:]) if token in self.thinking), None)

    def awaits_header(self, prompt: Sequence[int]) -> bool:
        """Whether a message has begun, whose channel is still to be named."""
        start = self.thought_marks and self.thought_marks.message_start
        return bool(start and self._ends_with(prompt, start))

    def _ends_with(self, prompt: Sequence[int], text: str) -> bool:
        return self.shown([token for token in prompt[-len(text) :] if token < len(self)]).endswith(text)

    def continuation(self, prompt: list[int], ids: list[int], *, final: bool = True) -> str:
        """The text that ``ids`` add to ``prompt``. Unless ``final``, a character that is not yet whole is left out."""
        text, _ = codecs.utf_8_decode(b"".join(self.pieces[index] for index in ids), "replace", final)
        return text.removeprefix(" ") if self.drops_first_space and not self.last_character(prompt) else text

    def last_character(self, ids: list[int]) -> str:
        """Of the text that ``ids`` spell; empty if that has not begun, or a special token has closed it."""
        return self.decode(ids[-4:])[-1:] if ids and self.pieces[ids[-1]] else ""

    def opens_word(self, ids: list[int]) -> bool:
        """Whether a word after ``ids`` goes without a leading space."""
        char = self.last_character(ids)
        return char.isspace() or char in _OPENERS if char else not self.drops_first_space

    def continues_word(self, before: int, token: int) -> bool:
        return bool(_WORD.match(self.pieces[before][-1:]) and _WORD.match(self.pieces[token]))

    def kinds(self, device: torch.device) -> torch.Tensor:
        """[vocab] int8: OPENER if a word may follow without a leading space, ENDING if it only adds to a word."""
        if device not in self._kinds:
            marks = tuple(char.encode() for char in _OPENERS + _MARKUP)
            kinds = [
                OPENER if piece.endswith(marks) else ENDING * piece.decode(errors="replace").isalpha()
                for piece in self.pieces
            ]
            self._kinds[device] = torch.tensor(kinds, dtype=torch.int8, device=device)
        return self._kinds[device]

    @property
    def edges(self) -> torch.Tensor:
        """``TokenText.edges``, on the host."""
        return torch.from_numpy(self._split[1])

    def special_in(self, texts: list[Any]) -> list[int]:
        """The special tokens whose names, such as ``<|im_end|>``, stand in any of ``texts``."""
        strings = [text for text in texts if isinstance(text, str)]
        return [token for text in strings for token, name in self._names.items() if name in text]

    def _holding(self, data: bytes) -> list[int]:
        return [index for index, piece in enumerate(self.pieces) if data in piece]

    def starting(self, data: bytes) -> list[int]:
        return [token for token in self.holding(data) if self.pieces[token].startswith(data)]

    def _matching(self, expression: str) -> np.ndarray:
        """[vocab] bool, which must not be changed"""
        search = re.compile(expression).search
        return np.array([bool(search(piece.decode(errors="replace"))) for piece in self.pieces])

    def words(self, expression: str, maximum: int) -> list[str]:
        """The first tokens that match a regular expression whole. Tokenizers list the commonest first."""
        return [found[1] for found in itertools.islice(re.finditer(f"\n({expression})(?=\n)", self._lines), maximum)]

    def spell(self, text: str) -> list[int] | None:
        """Tokens whose bytes are exactly ``text``: the tokenizer's own choice if it fits, or else the fewest."""
        checkpoint()
        # The call through transformers takes ten times as long as the tokenizer behind it.
        ids = self._backend.encode(text, add_special_tokens=False).ids if self._backend else self._encode(text)
        return ids if self.decode(ids) == text and self.special.isdisjoint(ids) else self.spell_shortest(text.encode())

    def byte(self, value: int) -> int:
        """The token of that one byte, or -1."""
        return self._ids.get(bytes([value]), -1)

    def _spell_bytes(self, data: bytes) -> tuple[int, ...] | None:
        """``data`` may begin and end inside a character."""
        try:
            tokens = self.spell(data.decode()) if data else []
        except UnicodeDecodeError:
            tokens = self.spell_shortest(data)
        return None if tokens is None else tuple(tokens)

    def spell_shortest(self, data: bytes) -> list[int] | None:
        best: dict[int, list[int]] = {0: []}
        for end in range(1, len(data) + 1):
            starts = (start for start in range(max(0, end - self._longest), end) if start in best)
            ways = [(start, self._ids[data[start:end]]) for start in starts if data[start:end] in self._ids]
            if ways:
                start, token = min(ways, key=lambda way: len(best[way[0]]))
                best[end] = [*best[start], token]
        return best.get(len(data))

    def text(self, normalization: Normalization, device: torch.device) -> TokenText:
        if (normalization, device) not in self._texts:
            texts, edges = self._split
            streams = [symbols(text, normalization) for text in texts]
            chars, long = char_table(normalization)
            offsets = np.cumsum([len(long), *map(len, streams)], dtype=np.int32)
            parts = np.frombuffer(bytearray(long + b"".join(streams)), np.uint8), offsets, edges, chars
            self._texts[normalization, device] = TokenText(*(torch.from_numpy(part).to(device) for part in parts))
        return self._texts[normalization, device]

    def _encode(self, text: str) -> list[int]:
        return target_ids(self._tokenizer(), text)

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        ids = sorted(self.special)
        names = self._tokenizer().convert_ids_to_tokens(ids)  # type: ignore[union-attr]
        return {token: name for name, token in zip(names, ids, strict=True) if name}

    @functools.cached_property
    def _lines(self) -> str:
        return "\n".join(text for text in self._split[0] if "\n" not in text) + "\n"

    @functools.cached_property
    def _ids(self) -> dict[bytes, int]:
        # Later ids win, since SentencePiece lists its fallback bytes before the pieces that repeat them.
        return {piece: index for index, piece in enumerate(self.pieces) if piece}

    @functools.cached_property
    def _split(self) -> tuple[list[str], np.ndarray]:
        """Each token's whole characters, and its row of ``TokenText.edges``."""
        texts = [piece.decode(errors="replace") for piece in self.pieces]
        edges = np.zeros((len(texts), 4), dtype=np.int32)
        edges[~self.written, 2] = -1
        for index in [index for index, text in enumerate(texts) if "\ufffd" in text]:
            texts[index], edges[index] = _split_piece(self.pieces[index])
        return texts, edges


def _split_piece(piece: bytes) -> tuple[str, tuple[int, int, int, bool]]:
    rest = piece.lstrip(_CONTINUATION)
    head = piece[: len(piece) - len(rest)]
    text, used = codecs.utf_8_decode(rest, "replace", False)
    bits = sum((byte & 0x3F) << 6 * (2 - place) for place, byte in enumerate(head[:3]))
    edges = len(head), bits, _carry(rest[used:]) if rest else -1, text.encode() != rest[:used]
    return "\ufffd" + text if head else text, edges


def _carry(tail: bytes) -> int:
    if not tail:
        return 0
    size = 2 if tail[0] < 0xE0 else 3 if tail[0] < 0xF0 else 4
    value = tail[0] & (0x7F >> size)
    for byte in tail[1:]:
        value = value << 6 | byte & 0x3F
    return value << 4 | (size - 1) << 2 | size - len(tail)
