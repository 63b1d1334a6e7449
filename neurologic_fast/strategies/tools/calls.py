"""Writes calls in a model's own form: the name by a choice, and the arguments under the tool's schema."""

import dataclasses
import hashlib
import json
import os
from typing import Any

from ...constraints.program import Program
from ...engine.calls import Calls, Compute
from ...search.parts import CALL_ID, ParameterForm, Part, ToolCall, ToolUse
from ...search.task import FinishReason, Hypothesis, Task
from .transcript import Transcript

_FREE_STRING = {"type", "description", "title", "default", "examples"}  # keywords that leave a string to the model


class _NoRoom(Exception):
    pass


class CallWriter:
    def __init__(self, task: Task, use: ToolUse) -> None:
        self._task, self._use, self._vocabulary = task, use, task.program.vocabulary
        self._transcript, self._cut = Transcript(task), False
        self._ends = [end for end in task.options.eos_token_id if self._vocabulary.shown([end]) != use.mark]
        self._reserved = len(self._vocabulary.encode(use.form.closing)) + 1  # tokens, for the end of the last call

    def write(self, lead: str = "", after_words: bool = False) -> Calls[Hypothesis]:
        form, transcript = self._use.form, self._transcript
        before: str | None = lead + (form.opening.lstrip() if after_words else form.opening)
        closing = None
        try:
            while name := (yield from self._name(before, closing)):
                if form.parameters:
                    begun = yield from self._parameters(name, form.parameters)
                else:
                    begun = yield from self._arguments(name)
                closing, joint = (
                    self._with_id(text, len(transcript.parts.calls) - 1) for text in (form.closing, form.joint)
                )
                closing = closing.removeprefix(begun) if closing.startswith(begun) else ""
                more = self._use.parallel and joint and joint.startswith(begun) and not self._cut
                before = joint.removeprefix(begun) if more else None
        except _NoRoom:
            self._cut = True
        reason: FinishReason = "length" if self._cut else "tool_calls"
        return Hypothesis(transcript.tokens, transcript.logprobs, 0.0, [True], reason, parts=transcript.parts)

    def _name(self, before: str | None, closing: str | None) -> Calls[str | None]:
        """Of the next call, which follows the text ``before``. None if the model takes the ``closing``."""
        transcript, form, encode = self._transcript, self._use.form, self._vocabulary.encode
        names, number = list(self._use.programs) if before is not None else [], len(transcript.parts.calls)
        middle = self._with_id(
            _common(form.middle, form.parameters.without_any) if form.parameters else form.middle, number
        )
        ways = [encode(f"{before}{name}{middle.removesuffix(' ')}") for name in names]
        if closing is not None:  # a line break may lead to another call, or to the end
            blank = (before or "").removeprefix(closing)
            texts = {closing, closing + blank[: len(blank) - len(blank.lstrip())]}
            ways += [[*encode(text), end] for text in sorted(texts) for end in self._ends] or [encode(closing)]
        at = yield from transcript.choose(ways, range(len(names), len(ways)), spare=self._reserved + 2)
        if at is None:
            raise _NoRoom
        if at >= len(names):
            return None
        call = ToolCall(f"call_{self._id(number)}", names[at], "")
        transcript.parts = transcript.parts._replace(calls=(*transcript.parts.calls, call))
        return names[at]

    def _arguments(self, name: str) -> Calls[str]:
        """Gives the text that the model has written after them, in their last token."""
        form, number = self._use.form, len(self._transcript.parts.calls) - 1
        following = [self._with_id(text, number) for text in (form.closing, form.joint) if text is not None]
        text, begun = yield from self._json(self._use.programs[name], following, "arguments")
        self._transcript.parts = self._transcript.parts.extended("arguments", text)
        return begun

    def _parameters(self, name: str, form: ParameterForm) -> Calls[str]:
        transcript, encode, program = self._transcript, self._vocabulary.encode, self._use.programs[name]
        schema, middle = program.shape.json_schema, self._use.form.middle
        properties, written = schema.get("properties", {}), 0
        common = _common(middle, form.without_any)
        before_key, before_end = middle.removeprefix(common), form.without_any.removeprefix(common)
        keys = list(dict.fromkeys([*properties, *schema.get("required", ())]))
        # The end of the keys is where the call's closing differs from the start of a key.
        closing = _common(self._use.form.closing, self._use.form.joint or self._use.form.closing)
        while True:
            ways = [encode(before_key + key + form.before_value) for key in keys]
            ways += [encode(before_end + closing)] if set(keys).isdisjoint(schema.get("required", ())) else []
            if (at := (yield from transcript.choose(ways, spare=self._reserved - len(encode(closing))))) is None:
                raise _NoRoom
            if at == len(keys):
                transcript.parts = transcript.parts.extended("arguments", "}" if written else "{}")
                return closing
            key = keys.pop(at)
            value, begun = yield from self._value(program, properties.get(key, {}), form.after_value)
            member = f"{',' if written else '{'}{json.dumps(key, ensure_ascii=False)}:{value}"
            transcript.parts, written = transcript.parts.extended("arguments", member), written + 1
            rest = form.after_value.removeprefix(begun)
            before_key, before_end = rest + form.before_next_key, rest

    def _value(self, program: Program, schema: Any, after: str) -> Calls[tuple[str, str]]:
        """As JSON, and what the model has written of the text ``after`` it."""
        whole = program.shape.json_schema
        definitions = {name: whole[name] for name in ("$defs", "definitions") if name in whole}
        own = yield Compute(lambda: program.with_schema(definitions | schema if isinstance(schema, dict) else schema))
        if own.host and own.host.json and (texts := own.host.json.schema.only_strings):
            if (
                at := (yield from self._transcript.choose([self._vocabulary.encode(text + after) for text in texts]))
            ) is None:
                raise _NoRoom
            return json.dumps(texts[at], ensure_ascii=False), after
        if not (isinstance(schema, dict) and _is_free_string(schema)):
            return (yield from self._json(own, [after], "nothing"))
        text = yield from self._string(after)
        return json.dumps(None if text == "null" and "anyOf" in schema else text, ensure_ascii=False), after

    def _string(self, after: str) -> Calls[str]:
        """Without quotes or escapes, and then the text ``after`` it."""
        mark, transcript = after.strip(), self._transcript
        task = self._stage(self._use.bans.with_schema(None, stop=[mark]), [mark], "nothing")
        (found,) = yield from self._use.write(task)
        self._cut |= found.finish_reason == "length"
        text = task.whole_text(found.tokens).partition(mark)[0].removesuffix(after.partition(mark)[0])
        tokens = [token for token in found.tokens if token not in task.options.eos_token_id]
        while not text.startswith(task.whole_text(tokens)):  # the last may reach into the mark
            tokens.pop()
        transcript.add(tokens, found.token_logprobs)
        rest = self._vocabulary.encode(text[len(task.whole_text(tokens)) :] + after)
        if (yield from transcript.choose([rest])) is None:
            raise _NoRoom
        return text

    def _json(self, program: Program, following: list[str], writes: Part) -> Calls[tuple[str, str]]:
        """A value, and what the model has written of one of the texts ``following`` it."""
        task = self._stage(program.followed_by(following), following, writes)
        (found,) = yield from self._use.write(task)
        tokens = found.tokens[:-1] if found.tokens and found.tokens[-1] in task.options.eos_token_id else found.tokens
        self._transcript.add(tokens, found.token_logprobs)
        self._cut |= found.finish_reason == "length"
        text = task.whole_text(tokens).lstrip()
        try:
            end = json.JSONDecoder().raw_decode(text)[1]
        except (ValueError, RecursionError):
            self._transcript.parts = self._transcript.parts.extended(writes, text)
            raise _NoRoom from None
        return text[:end], text[end:]

    def _stage(self, program: Program, following: list[str], writes: Part) -> Task:
        """A special token has no text, so one that may follow has to be an end id."""
        task, vocabulary = self._transcript.rest(writes), self._vocabulary
        if (room := task.options.max_new_tokens - self._reserved) < 1:
            raise _NoRoom
        marks = [token for text in following for token in vocabulary.encode(text)[:1] if token in vocabulary.special]
        options = dataclasses.replace(
            task.options,
            min_new_tokens=0,
            max_new_tokens=room,
            no_repeat_ngram_size=0,
            eos_token_id=(*self._ends, *marks),
        )
        return task._replace(program=program, options=options, hidden_stops=(), masks=(), rescorer=None, unhinted=())

    def _id(self, number: int) -> str:
        """Another conversation, sample or place gives another."""
        task = self._task
        return hashlib.blake2b(repr((task.prompt, task.seed, number)).encode(), digest_size=12).hexdigest()

    def _with_id(self, text: str | None, number: int) -> str:
        return (text or "").replace(CALL_ID, self._id(number)[-len(CALL_ID) :])


def _common(first: str, second: str) -> str:
    """Their common start, without a tag that it has only begun."""
    common = os.path.commonprefix([first, second])  # noqa: RUF071
    return common[: common.rindex("<")] if common.rfind("<") > common.rfind(">") else common


def _is_free_string(schema: dict[str, Any]) -> bool:
    """An optional one too, as pydantic writes it."""
    if schema.get("anyOf") in ([{"type": "string"}, {"type": "null"}], [{"type": "null"}, {"type": "string"}]):
        return schema.keys() <= {"anyOf", *_FREE_STRING}
    return schema.get("type") == "string" and schema.keys() <= _FREE_STRING
