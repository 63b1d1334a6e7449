"""The bytes behind the tokens of each kind of tokenizer."""

import codecs
import functools
import re
from typing import Any

_BYTE = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_TIMESTAMP = re.compile(r"<\|\d+\.\d\d\|>")  # Whisper's, which its tokenizer leaves out of the text


def pieces_of(tokenizer: Any) -> tuple[dict[int, bytes], set[int]]:
    """By the ids that the decoder writes, and which of those are special."""
    if is_mistral(tokenizer):
        inner, ids = tokenizer.tokenizer.instruct_tokenizer.tokenizer, range(len(tokenizer))
        special = set(tokenizer.all_special_ids)
        if hasattr(inner, "id_to_byte_piece"):
            return {index: b"" if index in special else inner.id_to_byte_piece(index) for index in ids}, special
        return {index: _piece(inner.id_to_piece(index), False, True, False) for index in ids}, special
    if getattr(tokenizer, "separate_vocabs", False):
        names = tokenizer.target_encoder
        special = {names[name] for name in tokenizer.all_special_tokens if name in names}
        return {index: _piece(name, False, False, False) for name, index in names.items()}, special
    added, decoder = (
        tokenizer.added_tokens_decoder,
        getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None),
    )
    special = {index for index, token in added.items() if token.special or _TIMESTAMP.fullmatch(token.content)}
    recipe = decoder.__getstate__().decode() if decoder is not None else ""
    kinds = "ByteLevel" in recipe, "ByteFallback" in recipe
    pieces = {index: _piece(name, *kinds, index in added) for name, index in tokenizer.get_vocab().items()}
    return pieces, special | set(tokenizer.all_special_ids)


def is_mistral(tokenizer: Any) -> bool:
    """With mistral-common installed, transformers wraps that package's tokenizers, and they take fewer calls."""
    return tokenizer.__class__.__name__.startswith("MistralCommon")


def target_ids(tokenizer: Any, text: str) -> list[int]:
    side = "text" if is_mistral(tokenizer) else "text_target"
    return list(tokenizer(**{side: text}, add_special_tokens=False)["input_ids"])


@functools.cache
def _byte_level_alphabet() -> Any:
    """Byte-level BPE shows a printable byte as itself, and the others as the characters from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = (chr(0x100 + place) for place in range(0x100))
    return codecs.charmap_build("".join(chr(byte) if byte in printable else next(others) for byte in range(0x100)))


def _piece(name: str, byte_level: bool, byte_fallback: bool, added: bool) -> bytes:
    if byte_level:
        try:
            return name.encode() if added else codecs.charmap_encode(name, "strict", _byte_level_alphabet())[0]
        except UnicodeEncodeError:
            return name.encode()
    if byte_fallback and _BYTE.fullmatch(name):
        return bytes([int(name[3:5], 16)])
    return name.replace("▁", " ").encode()
