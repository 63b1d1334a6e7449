"""Judge outputs by the rule in docs/constraints.md, and by a plain forward pass. No code is shared with the decoder."""

import functools
import re
import unicodedata
from typing import Any

import torch

_SCRIPTS = (
    "CJK",
    "HIRAGANA",
    "KATAKANA",
    "THAI",
    "LAO",
    "KHMER",
    "MYANMAR",
    "TIBETAN",
    "YI ",
    "BOPOMOFO",
    "IDEOGRAPHIC",
)
_HIDDEN = ("ZERO WIDTH", "SOFT HYPHEN", "VARIATION SELECTOR-", "WORD JOINER", "LEFT-TO-RIGHT", "RIGHT-TO-LEFT")
_ALIKE = str.maketrans("‘’‚‛ʼ´‹›“”„‟«»‐‑", "'" * 8 + '"' * 6 + "--")


def _in_word(letter: str) -> bool:
    return unicodedata.category(letter[0])[0] in "LMN" or letter[0] == "_"


def _unspaced(letter: str) -> bool:
    return unicodedata.name(letter[0], "").startswith(_SCRIPTS)


@functools.lru_cache(1 << 12)
def _letters(text: str, ignore_case: bool) -> list[tuple[str, int]]:
    """Each letter with its accents, or other character, and where it ends in ``text``."""
    found: list[tuple[str, int]] = []
    for end, char in enumerate(text.translate(_ALIKE), 1):
        if unicodedata.name(char, "").startswith(_HIDDEN):
            continue
        parts = unicodedata.normalize("NFKD", char)
        parts = parts if {*map(_in_word, parts)} == {_in_word(char)} else char
        if ignore_case:
            parts = "i" if char in "İı" else unicodedata.normalize("NFD", parts.casefold())
        for part in parts:
            name = unicodedata.name(part, "")
            if found and _in_word(found[-1][0]) and name.startswith(("COMBINING", "HANGUL JUNG", "HANGUL JONG")):
                part = unicodedata.normalize("NFD", found.pop()[0] + part)
            found.append((part, end))
    return found


def _ends(phrase: list[str], text: list[str], at: int, starred: bool, exact_spaces: bool) -> set[int]:
    """Where in ``text`` the phrase can end, if it begins at ``at``."""
    places = {at}
    for index, letter in enumerate(phrase):
        if letter.isspace() and index and phrase[index - 1].isspace() and not exact_spaces:
            continue
        repeats = (
            _in_word if starred and letter == "*" else str.isspace if letter.isspace() and not exact_spaces else None
        )
        following = set(places) if repeats is _in_word else set()
        for place in places:
            while repeats and place < len(text) and repeats(text[place]):
                following.add(place := place + 1)
            if not repeats and text[place : place + 1] and _line(text[place]) == _line(letter):
                following.add(place + 1)
        places = following
    return places


def _line(letter: str) -> str:
    return "\n" if letter.splitlines() == [""] else letter


def spans(
    phrase: Any, text: str, before: str = "", ignore_case: bool = True, whole_words: bool = True, ban: bool = False
) -> list[tuple[int, int]]:
    """Every occurrence of a phrase or ``Pattern``, the first to end first. ``before`` is the prompt."""
    starred, given = not isinstance(phrase, str), getattr(phrase, "text", phrase)
    wanted = [letter for letter, _ in _letters(given.strip() or given, ignore_case)]
    read = _letters(text, ignore_case)
    letters, offsets = [letter for letter, _ in read], [0, *(end for _, end in read)]
    outside = [([" "] + [letter for letter, _ in _letters(before[-1:], False)])[-1], *letters, " "]

    def parted(edge: str, neighbour: str, last: bool) -> bool:
        if starred and edge == "*":
            return not last or ban or not _in_word(neighbour)
        needs = whole_words and _in_word(edge) and not _unspaced(edge)
        return not needs or not _in_word(neighbour) or (ban and _unspaced(neighbour))

    found = [
        (offsets[at], offsets[end])
        for at in range(len(letters))
        if parted(wanted[0], outside[at], False)
        for end in _ends(wanted, letters, at, starred, given.isspace())
        if parted(wanted[-1], outside[end + 1], True)
    ]
    return sorted(found, key=lambda span: (span[1], -span[0]))


def find(phrase: Any, text: str, before: str = "", **rules: bool) -> int | None:
    """Where the first occurrence ends."""
    return next((end for _, end in spans(phrase, text, before, **rules)), None)


def count(phrases: list[Any], text: str, before: str = "", **rules: bool) -> int:
    """The most occurrences that do not overlap."""
    total, reach = 0, 0
    for start, end in sorted((s for one in phrases for s in spans(one, text, before, **rules)), key=lambda s: s[1]):
        total, reach = (total + 1, end) if start >= reach else (total, reach)
    return total


def has(phrase: Any, text: str, before: str = "", **rules: bool) -> bool:
    return find(phrase, text, before, **rules) is not None


def covered(include: list[Any], text: str, before: str = "") -> list[bool]:
    clauses = [clause if isinstance(clause, list) else [clause] for clause in include]
    return [any(has(phrase, text, before) for phrase in clause) for clause in clauses]


def repeats(text: str) -> float:
    """The share of runs of four words that have occurred before."""
    words = re.findall(r"\w+", text.lower())
    grams = list(zip(*(words[at:] for at in range(4)), strict=False))
    return 1 - len(set(grams)) / len(grams) if grams else 0.0


@torch.no_grad()
def rescore(model: Any, prompt: list[int], tokens: list[int]) -> float:
    def row(ids: list[int]) -> torch.Tensor:
        return torch.tensor([ids], device=model.device)

    if model.config.is_encoder_decoder:
        start = model.generation_config.decoder_start_token_id
        logits = model(row(prompt), decoder_input_ids=row([start, *tokens[:-1]])).logits[0]
    else:
        logits = model(row(prompt + tokens[:-1])).logits[0, len(prompt) - 1 :]
    return float(logits.float().log_softmax(1).gather(1, row(tokens).T).sum())
