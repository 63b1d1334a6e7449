"""Writes arguments that are no JSON object.

A grammar holds only JSON. So the model first writes them freely in its own notation, and they stand if they are valid.
If not, they are written again one by one: a valid one as it was, and any other under its own schema and the bans.
"""

import functools
import json
import os
from typing import Any

from ...constraints.check import check
from ...constraints.formats.validator import Validator
from ...constraints.program import Program
from ...engine.calls import Calls, Compute
from ...search.parts import ParameterForm, ToolUse
from ...search.task import Hypothesis, Task
from ..own_text import own_text
from .notation import PYTHON_QUOTES, Argument, read_arguments
from .transcript import Transcript
from .values import ValueWriter

_FREE_STRING = {"type", "description", "title", "default", "examples"}  # keywords that leave a string to the model
_BY_KEYS = {"properties", "required", "additionalProperties", "$defs", "definitions", "$schema", *_FREE_STRING}


class ParameterWriter:
    def __init__(self, task: Task, use: ToolUse, form: ParameterForm, transcript: Transcript, values: ValueWriter):
        self._task, self._use, self._form, self._transcript, self._values = task, use, form, transcript, values
        self._vocabulary = task.program.vocabulary
        self.middle = _common(use.form.middle, form.without_any)  # it follows the name, with arguments or without
        self._before_key = use.form.middle.removeprefix(self.middle)
        self._own = Hypothesis([], [], 0.0, [], "stop")  # the model's last free text, from the first call's start

    def write(self, program: Program) -> Calls[str]:
        """Gives the end of their text that is not in the transcript yet."""
        transcript, schema = self._transcript, program.shape.json_schema
        # The model's own last token may join the end of the middle to what follows it.
        start = len(transcript.tokens) - 1
        own, last = (yield from self._own_text(start)), self._vocabulary.shown(transcript.tokens[start:])
        text = self._vocabulary.shown(own.tokens)
        rest = text[len(last) :] if text.startswith(last) else ""
        arguments, end = yield Compute(
            lambda: read_arguments(rest, self._before_key, self._form, functools.partial(_allows, schema))
        )
        whole = "{" + ",".join(_member(key, one.json) for key, one in arguments.items()) + "}"
        none = "" if arguments else self._form.without_any.removeprefix(self.middle)
        if self._closes(rest[end:], none) and (yield Compute(lambda: _is_valid(program, whole))):
            transcript.back_to(start)
            transcript.parts = transcript.parts.extended("arguments", whole)
            return transcript.add_within(last + rest[:end], own.tokens, own.token_logprobs) + none
        if schema.keys() <= _BY_KEYS and (schema.get("properties") or schema.get("additionalProperties") is False):
            return (yield from self._by_keys(program, arguments))
        whole, rest = yield from self._values.json(program, self._endings, "arguments")
        transcript.parts = transcript.parts.extended("arguments", whole)
        return rest

    @property
    def _endings(self) -> list[str]:
        return [text for text in (self._use.form.closing, self._use.form.joint) if text]

    def _closes(self, text: str, lead: str) -> bool:
        return "".join(text.split()).startswith(tuple("".join((lead + end).split())[:2] for end in self._endings))

    def _own_text(self, start: int) -> Calls[Hypothesis]:
        """From that token on. Where one mark closes several calls, it has been written with an earlier one."""
        transcript, vocabulary = self._transcript, self._vocabulary
        tokens, logprobs = transcript.tokens[:start], transcript.logprobs[:start]
        if self._own.tokens[:start] != tokens or len(self._own.tokens) <= start:
            closing, task = self._use.form.closing.strip(), self._task.aside(tokens)
            marks = [token for token in vocabulary.encode(closing)[-1:] if token in vocabulary.special]
            room, ends = task.options.max_new_tokens - 1, [*self._values.ends, *marks]
            found = yield from own_text(task, room, ends, () if marks else [closing])
            self._own = found.after(tokens, logprobs)
        return self._own._replace(tokens=self._own.tokens[start:], token_logprobs=self._own.token_logprobs[start:])

    def _by_keys(self, program: Program, own: dict[str, Argument]) -> Calls[str]:
        transcript, form, encode = self._transcript, self._form, self._vocabulary.encode
        schema, written = program.shape.json_schema, 0
        keys = list(dict.fromkeys([*schema.get("properties", ()), *schema.get("required", ())]))
        before_key, before_end = self._before_key, form.without_any.removeprefix(self.middle)
        while keys:
            ways, start = [encode(before_key + key + form.before_value) for key in keys], len(transcript.tokens)
            if set(keys).isdisjoint(schema.get("required", ())):
                ways.append(encode(before_end + self._use.form.closing))
            at = yield from transcript.choose(ways, [len(keys)], spare=self._values.reserved + 2)
            if at == len(keys):
                transcript.back_to(start)  # another call may follow in place of that closing
                break
            key = keys.pop(at)
            value, before_end = yield from self._value(program, key, own.get(key))
            transcript.parts = transcript.parts.extended("arguments", ("," if written else "{") + _member(key, value))
            before_key, written = before_end + form.before_next_key, written + 1
        transcript.parts = transcript.parts.extended("arguments", "}" if written else "{}")
        return before_end

    def _value(self, program: Program, key: str, own: Argument | None) -> Calls[tuple[str, str]]:
        """As JSON, and the end of its text and of the mark after it, which are not in the transcript yet."""
        form, encode, schema = self._form, self._vocabulary.encode, _schema_of(program.shape.json_schema, key)
        program = yield Compute(lambda: program.with_schema(schema))
        if own and (yield Compute(lambda: _is_valid(program, own.json))):
            return own.json, own.source + form.after_value
        if form.quote not in PYTHON_QUOTES:  # else a string of JSON is in the model's own notation
            after = form.quote + form.after_value
            if program.host and program.host.json and (texts := program.host.json.schema.only_strings):
                at = yield from self._transcript.choose([encode(form.quote + text + after) for text in texts])
                return json.dumps(texts[at], ensure_ascii=False), ""
            if _is_free_string(schema):
                yield from self._transcript.choose([encode(form.quote)])
                text, rest = yield from self._values.string(after)
                is_null = not form.quote and "anyOf" in schema and text in ("null", "None")
                return json.dumps(None if is_null else text, ensure_ascii=False), rest + after
        following = [form.after_value] if form.after_value else [form.before_next_key, *self._endings]
        value, rest = yield from self._values.json(program, following)
        return value, rest + form.after_value


def _member(key: str, value: str) -> str:
    return f"{json.dumps(key, ensure_ascii=False)}:{value}"


def _schema_of(whole: dict[str, Any], key: str) -> Any:
    own = whole.get("properties", {}).get(key, whole.get("additionalProperties", {}))
    definitions = {name: whole[name] for name in ("$defs", "definitions") if name in whole}
    return definitions | own if isinstance(own, dict) else definitions


def _allows(whole: dict[str, Any], key: str, value: str) -> bool:
    return not Validator(json.dumps(_schema_of(whole, key))).fault(value)


def _is_valid(program: Program, text: str) -> bool:
    """As if it had been written under the grammar, which has no key that the schema does not list."""
    assert program.host and program.host.json
    closed = Validator(json.dumps(program.host.json.schema.for_grammar))
    return not check(program, text, "").unmet and not closed.fault(text)


def _common(first: str, second: str) -> str:
    """Their common start, without a tag that it has only begun."""
    common = os.path.commonprefix([first, second])  # noqa: RUF071
    return common[: common.rindex("<")] if common.rfind("<") > common.rfind(">") else common


def _is_free_string(schema: dict[str, Any]) -> bool:
    """An optional one too, as pydantic writes it."""
    keywords = schema.keys() - {"$defs", "definitions"}
    if schema.get("anyOf") in ([{"type": "string"}, {"type": "null"}], [{"type": "null"}, {"type": "string"}]):
        return keywords <= {"anyOf", *_FREE_STRING}
    return schema.get("type") == "string" and keywords <= _FREE_STRING
