"""How each byte-level tokenizer splits a text before its merges. A file has only the rule's name.

The names and patterns are those of llama.cpp's src/llama-vocab.cpp, and of the models' own tokenizer.json.
"""

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each splits what the one before it left
    whole_words: bool = False  # a piece that is a token is taken without merging
    adds_bos: bool = False


_ENDING = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


def _by_letters(digits: str, marks: str = "") -> str:
    word, others = rf"[\p{{L}}{marks}]+", rf" ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*"
    return "|".join((_ENDING, _BEFORE_WORD + word, digits, others, _SPACES))


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{ending}", f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{ending}"
    return "|".join((*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES))


_ONE_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_NAMES = {
    Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")): "default",
    Splitting((_GPT2,)): "gpt-2 phi-2 mpt olmo mellum trillion gigachat a.x-4.0 granite-docling",
    Splitting((_ONE_DIGIT, _GPT2)): "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2",
    Splitting((_by_letters(_THREE_DIGITS),), True, True): "llama-bpe llama3 llama-v3 falcon3 midm-2.0 lfm2",
    Splitting((_by_letters(_THREE_DIGITS),)): "smaug-bpe dbrx",
    Splitting((_by_letters(_ONE_DIGIT),)): "qwen2 deepseek-r1-qwen megrez kormo stablelm2",
    Splitting((_by_letters(_ONE_DIGIT, r"\p{M}"),)): "qwen35",
    Splitting((_by_case(_ONE_DIGIT),), True, True): "tekken pixtral",
    Splitting((_by_case(_THREE_DIGITS, f"{_ENDING}?"),)): "gpt-4o llama4 kanana2",
    Splitting(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", _ONE_DIGIT)
    ): "deepseek-coder",
}
SPLITTINGS = {name: splitting for splitting, names in _NAMES.items() for name in names.split()}
