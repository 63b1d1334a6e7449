"""Preset "auto": choose the strategy from the model and the request."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from neurologic_kernels.constants import MAX_CANDIDATES

from ..common import limits
from ..common.tensors import upload
from ..constraints.program import Program
from ..engine.calls import Strategy
from ..errors import InputError
from ..runtime.families import Family
from ..search.options import Options, resolve
from ..search.settings import layout_of, special_tokens
from ..search.task import Task
from ..strategies.keywords import keywords
from ..strategies.one_pass import BRANCHES, one_pass
from ..strategies.openers import Opener, strategies_for
from ..strategies.reshaped import reshaped
from ..strategies.revision import revision
from ..strategies.single import Hint, single_search, steered
from . import defaults, hints
from .glossary import glossed
from .preamble import EXAMPLES, preambles
from .prompts import Framing, Prompts
from .result import Term

_SHORT = 48  # tokens. Up to here the likeliest text is a sentence; beyond, it is one that stops short.
_GPU_BEAMS = 256  # their forward pass takes a third longer than that of 48
_GPU_CACHE_SHARE = 4  # the wider beam may take one part in so many of the memory budget
_HEARD_PARTIAL_WEIGHT = 2.0
# A wider beam then scores no better. More tokens for each let in a sentence's verb, which is seldom among the first 8.
_AFTER_EXAMPLES: dict[str, Any] = {"num_beams": 32, "tokens_per_beam": 24}
_NARROW = {"tokens_per_beam": 6, "clause_reward": 6.0, "length_penalty": 0.0, "drop_trailing": True}


class Plan(NamedTuple):
    name: str
    task: Task  # with the caller's own prompt
    strategy: Callable[[Task], Strategy]
    largest: Task
    keyword_search: Task | None = None


class PromptRequest(NamedTuple):
    """One opener of a request."""

    prompt: Any
    opener: str | None
    framing: Framing
    hint: bool | str
    terms: Sequence[Term]
    predicted: bool = False  # the caller has given a prediction


class Planner:
    def __init__(
        self, model: Family, config: Any, prompts: Prompts, suppressed: list[int], budget: int, backend: str
    ) -> None:
        self._model, self._config, self._prompts, self._budget = model, config, prompts, budget
        self._suppressed, self._backend = suppressed, backend

    def plan(self, request: PromptRequest, program: Program, given: Mapping[str, Any]) -> Plan:
        """``given`` holds the caller's options, checked."""
        task, lengths = self._task(request, program, given)
        options, text = task.options, isinstance(request.prompt, str)
        short = defaults.one_sentence(program) or options.max_new_tokens <= _SHORT
        traits = program.traits
        short |= 0 < 3 * (traits.stated_words or 0) <= 2 * _SHORT  # 1.5 tokens a word
        one_row = task.source is None and options.num_beams == 1 and task.forced_end is None
        hint, penalty = request.hint if isinstance(request.hint, str) else "", options.length_penalty
        strategy: Callable[[Task], Strategy]
        search: Task | None = None
        # On a GPU only the reply loop takes guesses. Its samples are not a search's, so only greedy text moves there.
        guessed = request.predicted and not options.do_sample
        if program.unconstrained and not (one_row and (guessed or (program.stops and options.min_new_tokens))):
            name, strategy, searched = "plain", single_search, options
        elif traits.requires and short and task.source is None and text and not traits.structured:
            search = self._keyword_search(task, request, defaults.for_repeats(program) | lengths | dict(given))
            searched, penalty = search.options, search.options.length_penalty
            name, strategy = "keywords", functools.partial(keywords, planned=search)
        elif one_row:
            searched = dataclasses.replace(options, num_beams=1 + BRANCHES)
            hint = hints.hint_for(request.prompt, program) if request.hint is True and not text else hint
            # A reply that may have a hint need not be the model's own, even if no hint can say its rules.
            steers = request.hint is True and not text and not traits.dense and not traits.structured
            name, blocked = "one_pass", self.blocked(task)
            strategy = functools.partial(one_pass, blocked=blocked, backend=self._backend, steered=steers)
        elif traits.reshapes:
            searched = self._narrow(program, options, given) if program.clauses else options
            hint = (
                hints.hint_for(request.prompt, program)
                if request.hint is True and not text and not task.source
                else hint
            )
            name, strategy = "search", functools.partial(reshaped, options=searched)
        else:
            searched = self._narrow(program, options, given)
            source = self._glossed(task, request)
            name, strategy = "revision", functools.partial(revision, narrow=searched, glossed=source)
        prompt, hint = self._hinted(task, request, hint)
        largest = task._replace(prompt=prompt, options=searched, program=program)
        own = Hint(hint, hints.wording_of(hint, request.prompt, program) if hint and request.hint is True else "")
        whole = functools.partial(steered, strategy=strategy, prompt=prompt, hint=own, length_penalty=penalty)
        if search and hint:
            search = search._replace(prompt=prompt, hint=hint)
        return Plan(name, task, whole, largest, search)

    def plan_all(self, requests: Sequence[PromptRequest], program: Program, given: Mapping[str, Any]) -> list[Plan]:
        """For the openers of one request, which share a keyword search where they can."""
        plans = [self.plan(request, program, given) for request in requests]
        openers = [Opener(one.task.prompt, one.keyword_search, one.strategy) for one in plans if one.keyword_search]
        if not 1 < len(openers) == len(plans):
            return plans
        return [plan._replace(strategy=own) for plan, own in zip(plans, strategies_for(openers), strict=True)]

    def _task(self, request: PromptRequest, program: Program, given: Mapping[str, Any]) -> tuple[Task, dict[str, int]]:
        """Under the model's own settings. Also the limits on its length."""
        model, (ids, source) = self._model, self._prompts.tokens(*request[:3])
        config = defaults.for_task(self._config, model.config, request.prompt)
        chat = not isinstance(request.prompt, str) or (self._prompts.chats and not defaults.one_sentence(program))
        lengths = defaults.lengths(config, given, program, len(ids), len(source or ()), chat, model.context_length)
        own = defaults.model_settings(config) | defaults.for_repeats(program) | lengths
        if given.get("do_sample") or given.get("temperature") == 0:
            own["num_beams"] = 1
        options = resolve(own | dict(given), "fast", kind="unconstrained", encoder_decoder=False)
        forced = config.forced_eos_token_id
        forced = forced[0] if isinstance(forced, list) else forced
        forced_start = (config.forced_bos_token_id, request.framing.forced_bos_token_id) != (None, None)
        task = Task(
            ids, source, program, options, 0,
            forced_end=forced if forced in options.eos_token_id else None,
            counted=int(source is not None and forced_start),
        )  # fmt: skip
        return task, lengths

    def _fits(self, prompt: list[int], task: Task) -> bool:
        return len(prompt) + task.options.max_new_tokens <= (self._model.context_length or sys.maxsize)

    def _hinted(self, task: Task, request: PromptRequest, hint: str) -> tuple[list[int], str]:
        """Our own hint gives way where the context is full. The caller's is refused with the prompt, later."""
        if not hint:
            return task.prompt, ""
        if task.source is not None:
            raise InputError("a hint in words goes with a causal model. For this one, add it to the prompt")
        prompt, _ = self._prompts.tokens(hints.with_hint(request.prompt, hint), *request[1:3])
        return (prompt, hint) if request.hint is not True or self._fits(prompt, task) else (task.prompt, "")

    def _keyword_search(self, task: Task, request: PromptRequest, given: dict[str, Any]) -> Task:
        options = resolve(given, "fast", kind="clauses", encoder_decoder=False)
        start = self._prompts.joined(*request[:2])
        search = task._replace(options=self._wide(task.program, options, given))
        for text in preambles(start, task.program, options) if request.hint is True else ():
            prompt, _ = self._prompts.tokens(text + request.prompt, request.opener, Framing(), start=True)
            if self._fits(prompt, task):
                if text == EXAMPLES:
                    options = resolve(_AFTER_EXAMPLES | given, "fast", kind="clauses", encoder_decoder=False)
                    search = task._replace(options=options)
                return search._replace(prompt=prompt, hint=text)
        return search

    def _glossed(self, task: Task, request: PromptRequest) -> Sequence[int] | None:
        if not request.terms or task.source is None or not isinstance(request.prompt, str):
            return None
        text = glossed(request.prompt, request.terms, defaults.task_prefixes(self._model.config))
        _, source = self._prompts.tokens(text, *request[1:3])
        fits = source and len(source) <= (self._model.context_length or limits.SOURCE_TOKENS)
        return source if fits and source != task.source else None

    def blocked(self, task: Task) -> Tensor:
        """The tokens that the reply loop never writes."""
        vocab = self._model.vocab
        layout = layout_of(task, vocab)._replace(after_thought=True)
        return upload(special_tokens(layout, vocab, self._suppressed).blocked, self._model.device)

    def _wide(self, program: Program, options: Options, given: Mapping[str, Any]) -> Options:
        fits = (
            _GPU_BEAMS * options.max_new_tokens * self._model.slot_bytes * _GPU_CACHE_SHARE <= self._budget
            and _GPU_BEAMS * (options.tokens_per_beam + program.widths["constraint_tokens"] + 1) <= MAX_CANDIDATES
        )
        free = self._model.device.type == "cuda" and program.traits.dense  # host rules cost time for each beam
        if free and fits and "num_beams" not in given and not options.do_sample:
            return dataclasses.replace(options, num_beams=max(options.num_beams, _GPU_BEAMS))
        return options

    def _narrow(self, program: Program, own: Options, given: Mapping[str, Any]) -> Options:
        """Room for a beam in most groups of met clauses."""
        beams = given.get("num_beams", min(4 + 2 * (len(program.goals) + bool(program.bias)), 12))
        values = _NARROW | {"num_beams": max(beams, 1 if own.do_sample else own.num_return_sequences)}
        values |= {"max_clauses_behind": limits.CLAUSES, "early_stopping": False}
        values |= {name: given[name] for name in ("length_penalty", "early_stopping") if name in given}
        values |= {"tokens_per_beam": 0} if own.do_sample else {}
        if (
            self._model.is_speech_model
        ):  # a spelling that it did not hear is so unlikely that it would begin it again and again
            values["partial_weight"] = _HEARD_PARTIAL_WEIGHT
        return dataclasses.replace(own, **values)  # type: ignore[arg-type]
