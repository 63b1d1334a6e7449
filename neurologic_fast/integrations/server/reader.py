"""From a body to the engine's requests, with what holds for all of them and what none may ask for."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from ...api.glossary import Glossary
from ...api.prompts import TokenPrompt
from ...api.result import Term
from ...api.session import Session
from ...common.pacing import Pacer
from ...constraints.banlist import BanList
from ...engine.calls import Strategy
from ...engine.logit_bias import LogitBias
from ...engine.request import Request
from ...errors import InputError
from ...forest.graph import Forest
from ...search.task import Hypothesis, Task
from .bodies import ChatBody, TextBody
from .errors import Refusal
from .fields import fields_of
from .isolation import narrowed, sharing_of

# The others are settings of transformers', and no variables of the template. One of them is the template, a program.
_NOT_VARIABLES = {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "messages"} - {
    "add_generation_prompt",
    "continue_final_message",
}


class ParsedBody(NamedTuple):
    requests: list[Request]  # for each prompt, one for each sample
    samples: int
    best: int  # the choices that one request gives: 1, or the length of an n-best list
    likeliest: int | None  # top log-probabilities for each token; None if there are no log-probabilities
    echoes: list[str]  # each prompt, if the choices begin with it


@dataclass
class Reader:
    session: Session
    bans: BanList
    glossary: Glossary | None
    max_beams: int
    pacer: Pacer

    def read(self, body: ChatBody | TextBody, key: int) -> ParsedBody:
        try:
            return self._read(body, key)
        except InputError:
            raise
        except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            # JSON has forms that the parser's own checks do not foresee.
            raise Refusal(f"a field has a value of the wrong form: {error!s:.200}") from error

    def _read(self, body: ChatBody | TextBody, key: int) -> ParsedBody:
        fields = fields_of(body, self.session.generation_config.top_k or 0)
        prompts, bias = self._prompts(body), self._bias(body.logit_bias)
        if body.echo and body.logprobs is not None and self.session.model.encoder_decoder:
            raise Refusal("echo with logprobs needs a causal model, since an encoder gives no probabilities", "echo")
        fields |= {"glossary": self._glossary(fields.get("glossary")), "forest": _forest(fields.get("forest"))}
        if isinstance(variables := fields.get("chat_template_kwargs"), Mapping):
            for name in _NOT_VARIABLES & variables.keys():
                raise Refusal(f"chat_template_kwargs cannot set {name!r}", "chat_template_kwargs")
        requests: list[Request] = []
        for prompt in prompts:
            request = self.session.parse({"prompt": prompt}, fields, everywhere=self.bans)
            beams = len(prompts) * len(request.tasks) * max(fields.get("num_beams", 1), request.tasks[0].outputs)
            if beams > self.max_beams:
                raise Refusal(f"prompts x choices x openers x num_beams is {beams:,}; the limit is {self.max_beams:,}")
            scored = _likeliest(body) is not None or len(request.openers) > 1  # the likeliest opener wins
            tasks = [task._replace(pacer=self.pacer, scored=scored) for task in request.tasks]
            request = request._replace(tasks=tasks, logit_bias=bias, sharing=sharing_of(body, key, prompt, tasks[0]))
            if body.max_tokens == 0:
                request = request._replace(strategies=[_nothing] * len(tasks))
            requests += _samples(narrowed(request, self.max_beams // (len(prompts) * len(tasks))))
        samples, echoes = len(requests) // len(prompts), prompts if body.echo else []
        return ParsedBody(requests, samples, request.tasks[0].outputs, _likeliest(body), echoes)

    def _prompts(self, body: ChatBody | TextBody) -> list[Any]:
        if isinstance(body, TextBody):
            single = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
            return list(map(self._text, [body.prompt] if single else body.prompt))
        messages = [message.model_dump() for message in body.messages]
        # Chat templates know a developer's message by its older name.
        return [[one | {"role": "system"} if one["role"] == "developer" else one for one in messages]]

    def _text(self, prompt: Any) -> str:
        if isinstance(prompt, str):
            return prompt
        if (highest := max(prompt)) >= self.session.model.vocab:
            raise Refusal(f"prompt takes token ids from 0 to {self.session.model.vocab - 1}, not {highest}", "prompt")
        return TokenPrompt.of(prompt, self.session.parser.text_of(prompt))

    def _bias(self, given: Mapping[str, float]) -> LogitBias | None:
        vocab = self.session.model.vocab
        for token in given:
            if not (token.isdecimal() and len(token) < 10 and int(token) < vocab):
                raise Refusal(f"logit_bias takes token ids from 0 to {vocab - 1}, not {token!r:.40}", "logit_bias")
        by_id = {int(token): value for token, value in given.items() if value}
        return LogitBias(torch.tensor([*by_id]), torch.tensor([*by_id.values()])) if by_id else None

    def _glossary(self, entries: Any) -> Glossary | None:
        if entries is None:
            return self.glossary
        if not isinstance(entries, Mapping):
            raise Refusal("glossary must be an object from source terms to targets. It cannot name a file", "glossary")
        return _Added(entries, self.glossary) if self.glossary else Glossary(entries)


class _Added(Glossary):
    """A request's own terms, which cannot replace those of the server."""

    def __init__(self, entries: Mapping[str, Any], servers: Glossary) -> None:
        super().__init__(entries)
        self._servers = servers

    def terms(self, text: str, *, inflect: bool = False) -> list[Term]:
        terms = self._servers.terms(text, inflect=inflect)
        return terms + [term for term in super().terms(text, inflect=inflect) if term not in terms]


def _forest(rules: Any) -> Forest | None:
    if rules is not None and not isinstance(rules, str):
        raise Refusal("forest must be the text of its rules", "forest")
    return None if rules is None else Forest.parse(rules)


def _nothing(task: Task) -> Strategy:
    yield from ()
    return [Hypothesis([], [], 0.0, [False] * len(task.program.clauses), "length")]


def _likeliest(body: ChatBody | TextBody) -> int | None:
    if isinstance(body, TextBody):
        return body.logprobs
    if body.top_logprobs and not body.logprobs:
        raise Refusal("top_logprobs needs logprobs to be true", "top_logprobs")
    return body.top_logprobs if body.logprobs else None


def _samples(request: Request) -> list[Request]:
    """Each as a request of its own, so that each has a stream."""
    n = len(request.openers)
    return [
        request._replace(tasks=request.tasks[at : at + n], strategies=request.strategies[at : at + n])
        for at in range(0, len(request.tasks), n)
    ]
