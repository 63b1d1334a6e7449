"""Short lines after a text's last sentence, such as "Best regards," and a name. No phrase belongs in or after them."""

import re
from collections.abc import Sequence

from ...constraints.lazy.prose import ends_sentence
from ...constraints.vocabulary import Vocabulary

_MAX_WORDS, _MAX_TOKENS = 4, 40  # of a line, and of all the lines
_NOT_A_NAME = re.compile(r"[!?。:`|{}]|^\s*[-*#\d]")  # a sentence, a heading, code or an item of a list


class SignOff:
    """What may still turn out to be one. ``start`` is the index of its first token, or None."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.start: int | None = None
        self.certain = False  # its first line is whole

    def follow(self, tokens: Sequence[int], settled: int) -> None:
        """It cannot start among the ``settled`` tokens."""
        self.start, self.certain = None, False
        for at in range(max(settled, len(tokens) - _MAX_TOKENS, 1), len(tokens) + 1):
            last = self._text(tokens[at - 1 : at]).strip()
            if last and not last[-1].isalnum() and ends_sentence(before := self._text(tokens[max(0, at - 12) : at])):
                after = before[len(before.rstrip()) :] + self._text(tokens[at:])
                (rest, *lines), (first, whole, _) = after.split("\n"), after.lstrip().partition("\n")
                if not rest.strip() and "." not in first and all(map(_is_short, lines)):
                    self.start, self.certain = at, bool(whole)
                    return

    def apart(self, tokens: list[int]) -> tuple[list[int], list[int]]:
        """The text before it, and its own tokens with the line breaks that lead to it."""
        if self.start is None or not self.certain:
            return tokens, []
        last = self._text(tokens[self.start - 1 : self.start])
        gap = last[len(last.rstrip()) :]  # some tokenizers join it to the full stop
        return tokens[: self.start], [*(self._vocabulary.spell(gap) or () if gap else ()), *tokens[self.start :]]

    def _text(self, tokens: Sequence[int]) -> str:
        return self._vocabulary.decode(list(tokens))


def _is_short(line: str) -> bool:
    return len(line.split()) <= _MAX_WORDS and not _NOT_A_NAME.search(line)
