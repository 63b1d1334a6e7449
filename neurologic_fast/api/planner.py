"""Choose the method from the model and the request."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

from ..common import limits
from ..constraints.program import Program
from ..runtime.families import Family
from ..search.options import Options, resolve
from ..search.task import Regret, Task
from ..strategies.plan import Plan
from . import defaults, hints
from .prompts import Framing, Prompts

_SHORT = 48  # tokens. Up to here the likeliest text is a sentence; beyond, it is one that stops short.
_GPU_BEAMS = 256  # their forward pass takes a third longer than that of 48
_GPU_CACHE_SHARE = 4  # the wider beam may take one part in so many of the memory budget
_HEARD_PARTIAL_WEIGHT = 2.0
_REGRET = {"tokens_per_beam": 6, "clause_reward": 6.0, "length_penalty": 0.0, "drop_trailing": True}


class Planner:
    def __init__(self, model: Family, config: Any, prompts: Prompts, budget: int) -> None:
        self._model, self._config, self._prompts, self._budget = model, config, prompts, budget

    def plan(
        self, prompt: Any, opener: str | None, program: Program, given: Mapping[str, Any], framing: Framing, hint: bool
    ) -> Plan:
        """``given`` holds the caller's options, checked."""
        model, (ids, source) = self._model, self._prompts.tokens(prompt, opener, framing)
        config = defaults.for_task(self._config, model.config, prompt)
        chat = not isinstance(prompt, str) or (self._prompts.chats and not defaults.one_sentence(program))
        lengths = defaults.lengths(config, given, program, len(ids), len(source or ()), chat, model.context_length)
        own = defaults.model_settings(config) | lengths
        if given.get("do_sample"):
            own["num_beams"] = 1
        options = resolve(own | dict(given), "fast", kind="unconstrained", encoder_decoder=False)
        forced = config.forced_eos_token_id
        forced = forced[0] if isinstance(forced, list) else forced
        forced_start = (config.forced_bos_token_id, framing.forced_bos_token_id) != (None, None)
        draft = Task(
            ids, source, program.stops_only(), options, 0,
            forced_end=forced if forced in options.eos_token_id else None,
            counted=int(source is not None and forced_start),
        )  # fmt: skip
        short = defaults.one_sentence(program) or options.max_new_tokens <= _SHORT
        if program.clauses and short and source is None and isinstance(prompt, str):
            search = draft._replace(program=program, options=self._wide(program, lengths | dict(given)))
            search = self._hinted(search, prompt, opener) if hint else search
            return Plan(draft, search, search.options.length_penalty)
        narrow = _narrow(program, options, given)
        if model.listens:  # a spelling that it did not hear is so unlikely that it would begin it again and again
            narrow = dataclasses.replace(narrow, partial_weight=_HEARD_PARTIAL_WEIGHT)
        search = draft._replace(program=program.anywhere(), options=narrow, regret=Regret())
        return Plan(draft, search, options.length_penalty)

    def _wide(self, program: Program, given: dict[str, Any]) -> Options:
        options = resolve(given, "fast", kind="clauses", encoder_decoder=False)
        fits = (
            _GPU_BEAMS * options.max_new_tokens * self._model.slot_bytes * _GPU_CACHE_SHARE <= self._budget
            and _GPU_BEAMS * (options.tokens_per_beam + program.widths["constraint_tokens"]) <= limits.CANDIDATES // 16
        )
        if self._model.device.type == "cuda" and fits and "num_beams" not in given and not options.do_sample:
            return dataclasses.replace(options, num_beams=max(options.num_beams, _GPU_BEAMS))
        return options

    def _hinted(self, search: Task, prompt: str, opener: str | None) -> Task:
        hint = hints.context(self._prompts.joined(prompt, opener), search.program)
        if not hint:
            return search
        ids, _ = self._prompts.tokens(hint + prompt, opener, Framing(), start=True)
        fits = len(ids) + search.options.max_new_tokens <= (self._model.context_length or sys.maxsize)
        return search._replace(prompt=ids, hint=hint) if fits else search


def _narrow(program: Program, own: Options, given: Mapping[str, Any]) -> Options:
    """Room for a beam in most groups of met clauses."""
    beams = given.get("num_beams", min(4 + 2 * (len(program.goals) + bool(program.bias)), 12))
    values = _REGRET | {"num_beams": max(beams, 1 if own.do_sample else own.num_return_sequences)}
    values |= {"max_clauses_behind": limits.CLAUSES, "early_stopping": False}
    values |= {name: given[name] for name in ("length_penalty", "early_stopping") if name in given}
    values |= {"tokens_per_beam": 0} if own.do_sample else {}
    return dataclasses.replace(own, **values)  # type: ignore[arg-type]
