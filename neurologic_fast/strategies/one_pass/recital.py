"""A model may recite its hint. The text then goes back to the start of that sentence, and on without the hint."""

import re

from ...constraints.exits import is_sentence_end
from ...search.task import Task
from .text import Text

_TAIL, _LONGEST = 12, 24  # tokens: that hold a recital's words; and of its sentence that can be taken back


class Recitals:
    def __init__(self, task: Task) -> None:
        self._vocabulary, self._decode = task.program.vocabulary, task.program.vocabulary.decode
        self.wording = re.compile(task.hint_wording, re.IGNORECASE) if task.hint_wording else None

    def start(self, main: Text, settled: int) -> int | None:
        """Where the sentence begins, if the text ends in a recital."""
        if not self.wording or not self.wording.search(self._decode(list(main.tokens[-_TAIL:]))):
            return None
        starts = reversed(range(len(main.tokens)))
        at = next(at for at in starts if self.wording.search(self._decode(list(main.tokens[at:]))))
        return max(settled, self.sentence_start(main, at))

    def sentence_start(self, main: Text, at: int) -> int:
        """Of the one that has the token at ``at``. In JSON, a string is one too, and so is what lies between two."""
        in_text, floor = not at or main.choices[at - 1].status.in_text, max(0, len(main.tokens) - _LONGEST)
        while at > floor:
            last = self._decode([main.tokens[at - 1]])
            if "\n" in last or (at > 1 and main.choices[at - 2].status.in_text != in_text):
                break
            if not last[-1:].isalnum() and is_sentence_end(self._vocabulary, main.tokens, at):
                break
            at -= 1
        return at
