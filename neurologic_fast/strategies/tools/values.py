"""Writes one value of a call under constraints. Each gives the end of its text that is not in the transcript yet."""

import dataclasses
import json
from collections.abc import Sequence

from ...constraints.program import Program
from ...engine.calls import Calls
from ...search.parts import Part, ToolUse
from ...search.task import Hypothesis, Task
from .transcript import NoRoom, Transcript


class ValueWriter:
    def __init__(self, task: Task, use: ToolUse, transcript: Transcript) -> None:
        self._use, self._transcript, self._vocabulary = use, transcript, task.program.vocabulary
        self.ends = [end for end in task.options.eos_token_id if self._vocabulary.shown([end]) != use.mark]
        # Tokens for the end of the last call: its closing, an end id, and the end of a value that is written again.
        self.reserved = len(self._vocabulary.encode(use.form.closing)) + 2

    def json(self, program: Program, following: Sequence[str], writes: Part = "nothing") -> Calls[tuple[str, str]]:
        """One of the texts ``following`` comes after it."""
        transcript = self._transcript
        found = yield from self._write(program.followed_by(following), following, writes)
        text = self._vocabulary.decode(found.tokens)
        try:
            end = json.JSONDecoder().raw_decode(text, len(text) - len(text.lstrip()))[1]
        except (ValueError, RecursionError):
            transcript.add(found.tokens, found.token_logprobs)
            transcript.parts = transcript.parts.extended(writes, text)
            raise NoRoom from None
        return text[:end].lstrip(), transcript.add_within(text[:end], found.tokens, found.token_logprobs)

    def string(self, after: str) -> Calls[tuple[str, str]]:
        """Without escapes. It ends where the model writes the text ``after``."""
        mark = after.strip()
        found = yield from self._write(self._use.bans.with_schema(None, stop=[mark]), [mark], "nothing")
        text = self._vocabulary.decode(found.tokens).partition(mark)[0].removesuffix(after.partition(mark)[0])
        return text, self._transcript.add_within(text, found.tokens, found.token_logprobs)

    def _write(self, program: Program, following: Sequence[str], writes: Part) -> Calls[Hypothesis]:
        """Without its end id. A special token has no text, so one that may follow has to be an end id."""
        task, vocabulary = self._transcript.rest(writes), self._vocabulary
        marks = [token for text in following for token in vocabulary.encode(text)[:1] if token in vocabulary.special]
        if (room := task.options.max_new_tokens - self.reserved) < 1:
            raise NoRoom
        ends = (*self.ends, *marks)
        options = dataclasses.replace(
            task.options, min_new_tokens=0, max_new_tokens=room, no_repeat_ngram_size=0, eos_token_id=ends
        )
        task = task._replace(program=program, options=options, hidden_stops=(), masks=(), rescorer=None, unhinted=())
        (found,) = yield from self._use.write(task)
        self._transcript.cut |= found.finish_reason == "length"
        return found._replace(tokens=[token for token in found.tokens if token not in ends])
