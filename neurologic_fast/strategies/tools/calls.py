"""Writes calls in a model's own form: the name by a choice, and the arguments under the tool's schema."""

import hashlib
import math
import re
from collections.abc import Sequence

from ...engine.calls import Calls
from ...search.parts import CALL_ID, ToolCall, ToolUse
from ...search.task import FinishReason, Hypothesis, Task
from ..own_text import own_text
from .parameters import ParameterWriter
from .transcript import NoRoom, Transcript
from .values import ValueWriter

Frame = tuple[str, str]  # the texts before and after a name
_CERTAIN = math.log(0.5)  # a likelier token is the one that the model would write


class CallWriter:
    def __init__(self, task: Task, use: ToolUse) -> None:
        self._task, self._use, self._vocabulary = task, use, task.program.vocabulary
        self._transcript = Transcript(task)
        self._values, form = ValueWriter(task, use, self._transcript), use.form.parameters
        self._parameters = ParameterWriter(task, use, form, self._transcript, self._values) if form else None

    def write(self, lead: str = "", after_words: bool = False) -> Calls[Hypothesis | None]:
        """None if no call is required, and the model's first is of a tool that does not exist."""
        form, transcript = self._use.form, self._transcript
        middle = self._parameters.middle if self._parameters else form.middle
        frames = [(form.opening.lstrip() if after_words else form.opening, middle), *form.variants]
        frames, closing = [(lead + before, after) for before, after in frames], None
        try:
            while name := (yield from self._name(frames, closing)):
                rest = yield from self._arguments(name)
                closing, joint = (rest + text for text in self._endings())
                frames = [(joint, middle)] if self._use.parallel and form.joint and not transcript.cut else []
        except NoRoom:
            transcript.cut = True
        if not transcript.parts.calls and not transcript.cut:
            return None
        reason: FinishReason = "length" if transcript.cut else "tool_calls"
        return Hypothesis(transcript.tokens, transcript.logprobs, 0.0, [True], reason, parts=transcript.parts)

    def _name(self, frames: Sequence[Frame], closing: str | None) -> Calls[str | None]:
        """Of the next call. None if the model takes the ``closing``, or makes up a tool."""
        transcript, encode, names = self._transcript, self._vocabulary.encode, self._use.programs
        start, number, spare = len(transcript.tokens), len(transcript.parts.calls), self._values.reserved + 2
        frames = [(before, self._with_id(after, number).removesuffix(" ")) for before, after in frames]
        calls = [(name, frame) for frame in frames for name in names]
        ways, endings = [encode(before + name + after) for name, (before, after) in calls], list[list[int]]()
        if closing is not None:  # a line break may lead to another call, or to the end
            blank = frames[0][0].removeprefix(closing) if frames else ""
            texts = sorted({closing, closing + blank[: len(blank) - len(blank.lstrip())]})
            endings = [[*encode(text), end] for text in texts for end in self._values.ends] or [encode(closing)]
        at = yield from transcript.choose(ways + endings, range(len(ways), len(ways + endings)), spare)
        if at >= len(ways):
            return None
        (name, frame), needed = calls[at], self._use.required and closing is None
        if min(transcript.logprobs[start:]) <= _CERTAIN and not (needed and len(names) == 1):
            own = yield from self._own_name(start, frame, name)
            if own is None and not needed:
                transcript.back_to(start)
                if endings:
                    yield from transcript.choose(endings)
                return None
            if own and own != name and not self._task.options.do_sample:  # its token reached beyond the name
                transcript.back_to(start)
                yield from transcript.choose([encode(own.join(frame))], spare=spare)
                name = own
        call = ToolCall(f"call_{self._id(number)}", name, "")
        transcript.parts = transcript.parts._replace(calls=(*transcript.parts.calls, call))
        return name

    def _own_name(self, start: int, frame: Frame, chosen: str) -> Calls[str | None]:
        """The tool that the model names when it is free to, or None for one that does not exist."""
        vocabulary, names, (before, after) = self._vocabulary, self._use.programs, frame
        given = vocabulary.encode(before)[:-1]  # its last token may join the name
        task = self._task.aside(self._transcript.tokens[:start] + given)
        longest = max(len(vocabulary.encode(name)) for name in names)
        own = yield from own_text(task, min(longest + 4, task.options.max_new_tokens), self._values.ends)
        text = vocabulary.shown(given + own.tokens)
        if not text.startswith(before.rstrip()):
            return chosen
        text, end = text[len(before.rstrip()) :].lstrip(), rf"(?:{re.escape(after[:1])}|[^\w.:/-])"
        return max((name for name in names if re.match(re.escape(name) + end, text)), key=len, default=None)

    def _arguments(self, name: str) -> Calls[str]:
        """Gives the end of their text that is not in the transcript yet."""
        program, transcript = self._use.programs[name], self._transcript
        if self._parameters:
            return (yield from self._parameters.write(program))
        text, rest = yield from self._values.json(program, list(filter(None, self._endings())), "arguments")
        transcript.parts = transcript.parts.extended("arguments", text)
        return rest

    def _endings(self) -> list[str]:
        """The last call's closing and joint."""
        form, number = self._use.form, len(self._transcript.parts.calls) - 1
        return [self._with_id(text or "", number) for text in (form.closing, form.joint)]

    def _id(self, number: int) -> str:
        """Another conversation, sample or place gives another."""
        task = self._task
        return hashlib.blake2b(repr((task.prompt, task.seed, number)).encode(), digest_size=12).hexdigest()

    def _with_id(self, text: str, number: int) -> str:
        return text.replace(CALL_ID, self._id(number)[-len(CALL_ID) :])
