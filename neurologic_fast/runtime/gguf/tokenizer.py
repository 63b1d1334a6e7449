"""A GGUF file's vocabulary as a transformers tokenizer that gives llama.cpp's ids (src/llama-vocab.cpp).

transformers' own reading of a file differs between the releases that we support, and leaves out most splitting rules.
"""

import re
from typing import Any

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from .file import GgufFile
from .splitting import SPLITTINGS

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)
_SPACE = "▁"
_DEFAULT_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "t5": {"padding": 0, "eos": 1, "unknown": 2},
    "gpt2": {},
    "gemma4": {},
}
_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}


def checked_kind(file: GgufFile) -> str:
    kind, splitting = file.get("tokenizer.ggml.model", str), file.get("tokenizer.ggml.pre", str, "default")
    if kind not in _DEFAULT_IDS:
        raise ValueError(f"its tokenizer {kind!r:.40} is not supported. These are: {', '.join(_DEFAULT_IDS)}")
    if kind == "gpt2" and splitting not in SPLITTINGS:
        raise ValueError(f"its pre-tokenizer {splitting!r:.40} is not supported. These are: {', '.join(SPLITTINGS)}")
    return kind


def tokenizer_of(file: GgufFile) -> Any:
    kind = checked_kind(file)
    tokens, types = _tokens(file)
    ids = {role: file.get(f"tokenizer.ggml.{role}_token_id", int, _DEFAULT_IDS[kind].get(role)) for role in _ROLES}
    ids = {role: index for role, index in ids.items() if index is not None and 0 <= index < len(tokens)}
    # It would copy a backend that it is given, which takes as long as building one.
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), clean_up_tokenization_spaces=False)
    backend, adds_bos = tokenizer.backend_tokenizer, kind in ("llama", "gemma4")
    if kind == "gpt2":
        adds_bos = _byte_level(backend, file, tokens)
    else:
        (_unigram if kind == "t5" else _sentencepiece)(backend, file, tokens, ids.get("unknown"))
    backend.add_tokens(_whole_tokens(file, tokens, types))
    for role, index in ids.items():
        setattr(tokenizer, _ROLES[role], tokens[index])
    wanted = {"bos": adds_bos, "eos": kind == "t5"}
    added = [
        role for role in wanted if role in ids and file.get(f"tokenizer.ggml.add_{role}_token", bool, wanted[role])
    ]
    _add_around(backend, {role: (tokens[ids[role]], ids[role]) for role in added})
    tokenizer.chat_template = _chat_template(file)
    return tokenizer


def _tokens(file: GgufFile) -> tuple[list[str], np.ndarray]:
    """Without those at the end that only fill up the embedding."""
    tokens = file.get("tokenizer.ggml.tokens", list)
    types = _for_each(file, "token_type", len(tokens), np.full(len(tokens), _NORMAL))
    size = len(tokens)
    while size and (types[size - 1] == _UNUSED or re.fullmatch(r"\[PAD\d+\]", tokens[size - 1])):
        size -= 1
    return [token or f"[EMPTY_{index}]" for index, token in enumerate(tokens[:size])], types[:size]


def _for_each(file: GgufFile, name: str, tokens: int, default: np.ndarray) -> np.ndarray:
    values = file.get(f"tokenizer.ggml.{name}", np.ndarray, default)
    if len(values) < tokens:
        raise ValueError(f"its key 'tokenizer.ggml.{name}' has {len(values):,} values for {tokens:,} tokens")
    return values[:tokens]


def _byte_level(backend: Any, file: GgufFile, tokens: list[str]) -> bool:
    """Returns whether a text begins with the BOS token, unless the file says."""
    splitting = SPLITTINGS[file.get("tokenizer.ggml.pre", str, "default")]
    backend.model = models.BPE(_numbered(tokens), _merges(file), ignore_merges=splitting.whole_words)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()
    if file.get("tokenizer.ggml.normalizer.nfc", bool, False):
        backend.normalizer = normalizers.NFC()
    return splitting.adds_bos


def _sentencepiece(backend: Any, file: GgufFile, tokens: list[str], unknown: int | None) -> None:
    vocab = _numbered(tokens)
    merges = _merges(file) if checked_kind(file) == "gemma4" else _merges_by_score(file, tokens, vocab)
    unknown_token = None if unknown is None else tokens[unknown]
    backend.model = models.BPE(vocab, merges, unk_token=unknown_token, fuse_unk=True, byte_fallback=True)
    prefix = file.get("tokenizer.ggml.add_space_prefix", bool, True)
    spaces = normalizers.Replace(" ", _SPACE)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), spaces]) if prefix else spaces
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)] if prefix else steps)


def _merges(file: GgufFile) -> list[Any]:
    return [tuple(merge.split(" ", 1)) for merge in file.get("tokenizer.ggml.merges", list)]


def _merges_by_score(file: GgufFile, tokens: list[str], vocab: dict[str, int]) -> list[Any]:
    """SentencePiece joins the neighbours that make the token of the best score: BPE with every way to make each."""
    scores = _for_each(file, "scores", len(tokens), np.zeros(len(tokens)))
    return [
        (token[:cut], token[cut:])
        for token in map(tokens.__getitem__, np.argsort(-scores, kind="stable").tolist())
        for cut in range(min(len(token), 256) - 1, 0, -1)
        if token[:cut] in vocab and token[cut:] in vocab
    ]


def _unigram(backend: Any, file: GgufFile, tokens: list[str], unknown: int | None) -> None:
    scores = _for_each(file, "scores", len(tokens), np.zeros(len(tokens)))
    backend.model = models.Unigram(list(zip(tokens, scores.tolist(), strict=True)), unknown)
    characters = file.get("tokenizer.ggml.precompiled_charsmap", np.ndarray, None)
    steps: list[Any] = [] if characters is None else [normalizers.Precompiled(characters.tobytes())]
    if file.get("tokenizer.ggml.remove_extra_whitespaces", bool, False):
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    scheme = "always" if file.get("tokenizer.ggml.add_space_prefix", bool, False) else "never"
    backend.normalizer = normalizers.Sequence(steps)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)


def _numbered(tokens: list[str]) -> dict[str, int]:
    return dict(zip(tokens, range(len(tokens)), strict=True))


def _whole_tokens(file: GgufFile, tokens: list[str], types: np.ndarray) -> list[AddedToken]:
    """Those that are found in a text before it is split. Phi-3's marks take the white space after them."""
    strips = bool(re.search("phi-?3", file.get("general.name", str, "").lower()))
    gemma4 = checked_kind(file) == "gemma4"  # the converter shows its special marks, for llama.cpp's own parser
    return [
        AddedToken(
            tokens[index],
            special=bool(types[index] != _USER_DEFINED or (gemma4 and "|" in tokens[index])),
            normalized=False,
            rstrip=strips and tokens[index] not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for index in np.isin(types, (_UNKNOWN, _CONTROL, _USER_DEFINED)).nonzero()[0].tolist()
    ]


def _add_around(backend: Any, added: dict[str, tuple[str, int]]) -> None:
    special = [{"id": role, "ids": [index], "tokens": [token]} for role, (token, index) in added.items()]
    template = [part for part in ("bos", "$A", "eos") if part == "$A" or part in added]
    backend.post_processor = processors.TemplateProcessing(single=template, special_tokens=special)


def _chat_template(file: GgufFile) -> Any:
    """One, or several by name."""
    names = file.get("tokenizer.chat_templates", list, [])
    templates = {name: file.get(f"tokenizer.chat_template.{name}", str) for name in names}
    default = file.get("tokenizer.chat_template", str, None)
    return templates | {"default": default} if templates and default else templates or default
