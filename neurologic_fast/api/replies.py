"""What a request has around its words: a thought before them, and calls beside them or in their place."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from ..constraints.banlist import BanList
from ..constraints.formats.field_rules import described
from ..constraints.formula import listed
from ..constraints.program import Program
from ..constraints.shape import FORMATS
from ..constraints.vocabulary import Vocabulary
from ..engine.request import Request
from ..errors import ConstraintError, InputError
from ..runtime.families import Family
from ..search.parts import ToolUse
from ..search.task import Task
from ..strategies.one_pass import one_pass
from .hints import with_hint
from .prompts import Framing, Prompts, is_chat
from .reasoning import template_variables, thinking_limit, thinking_of
from .tools import argument_programs, call_mark, tool_choice_of


class ReplyParts:
    """For one request. ``given`` becomes what the parser of its words reads. Bans ``everywhere`` cannot be lifted."""

    def __init__(self, given: Mapping[str, Any], prompts: Prompts, model: Family, everywhere: BanList | None) -> None:
        self._prompts, self._model, self._everywhere = prompts, model, everywhere
        self._choice, self._limit = tool_choice_of(given), thinking_limit(given)
        self._mark: str | None = None
        self._hidden: list[str] = []  # that mark, if the words could show it
        self.given: dict[str, Any] = dict(given) | {"tools": self._choice and described(self._choice.tools)}
        if everywhere:
            self.given["exclude"] = [*listed(given.get("exclude"), "exclude"), everywhere]
        variables, vocabulary = given.get("chat_template_kwargs") or {}, Vocabulary.of(prompts.tokenizer)
        self._stops = listed(given.get("stop"), "stop")
        self.ends: list[int] = []  # more end ids
        if (marks := vocabulary.thought_marks) and is_chat(given["prompt"]) and isinstance(variables, Mapping):
            self.given["chat_template_kwargs"] = template_variables(given, vocabulary) | dict(variables)
            self.ends = vocabulary.encode("".join(marks.message_ends))
        if not self._choice:
            return
        if model.encoder_decoder or not is_chat(given["prompt"]):
            raise InputError("tools go with a causal model, and a prompt of messages")
        if other := [name for name in ("openers", "forest", "scorer") if given.get(name)]:
            raise InputError(f"tools do not go with {other[0]}")
        self._mark, token = call_mark(prompts.abilities.form, vocabulary)
        if self._mark and all(given.get(name) is None for name in FORMATS):  # words end where a call begins
            self.ends += [] if token is None else [token]
            self._hidden = [] if token in vocabulary.special else [self._mark]
            self.given["stop"] = [*self._stops, self._mark] if token is None else self._stops

    def added(self, request: Request, blocked: Callable[[Task], Tensor], backend: str) -> Request:
        program, first, use = request.program, request.tasks[0], None
        if choice := self._choice:
            bans, write = (
                program.with_schema(None),
                functools.partial(one_pass, blocked=blocked(first), backend=backend),
            )
            programs = argument_programs(choice, bans)
            form, bare = self._prompts.abilities.form, self._without_tools
            use = ToolUse(form, programs, bans, choice.required, choice.parallel, write, self._mark, bare)
        self._check_keys([program, *(use.programs.values() if use else ())], list(use.programs) if use else [])
        if not use and not program.vocabulary.thinking:
            return request
        longest = max(len(task.prompt) for task in request.largest)
        room = (self._model.context_length or 1 << 30) - longest if self.given.get("max_new_tokens") is None else None
        bans = Program(self._prompts.tokenizer, exclude=self._everywhere)
        hidden = [one for one in dict.fromkeys([*program.stops, *self._hidden]) if one not in self._stops]
        tasks = [task._replace(tools=use, hidden_stops=[*task.hidden_stops, *hidden]) for task in request.tasks]
        return request._replace(
            tasks=[task._replace(thinking=thinking_of(task, bans, self._limit, room)) for task in tasks]
        )

    def _without_tools(self, hint: str) -> list[int]:
        messages, variables = self.given["prompt"], dict(self.given.get("chat_template_kwargs") or {})
        variables |= {"enable_thinking": False} if Vocabulary.of(self._prompts.tokenizer).thinking else {}
        return self._prompts.tokens(with_hint(messages, hint) if hint else messages, None, Framing(variables))[0]

    def _check_keys(self, programs: list[Program], names: list[str]) -> None:
        """A caller's own bans leave the keys of a schema alone, but these must not be written at all."""
        schemas = [one.host.json.schema for one in programs if one.host and one.host.json] if self._everywhere else []
        for text in [
            *names,
            *(key.decode(errors="replace") for schema in schemas for key in sorted(schema.named_keys)),
        ]:
            if self._everywhere and (ban := self._everywhere.find(text)):
                raise ConstraintError(f"the name {json.dumps(text):.80} holds {ban!r}, which this server bans")
