"""Keywords after several openers, in one search: each opener starts as a beam, and then they compete."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..constraints.packed import Phrases
from ..engine.calls import Search, Strategy
from ..search.task import Hypothesis, Task
from .single import rescored
from .unconstrained import wanted

_MAX_OPENERS = 32  # of one search, whose candidates grow with the square of their number


class Opener(NamedTuple):
    prompt: list[int]  # the caller's, with the opener
    search: Task  # its keyword search, after any hint
    alone: Callable[[Task], Strategy]


def strategies_for(openers: Sequence[Opener]) -> list[Callable[[Task], Strategy]]:
    """One for each. The first of a group finds the outputs of all, which ``by_opener`` hands back to them."""
    strategies = [opener.alone for opener in openers]
    for places in _groups([opener.search for opener in openers]):
        group = _Group([openers[at] for at in places])
        for at in places:
            strategies[at] = group.search if at == places[0] else _nothing
    return strategies


def by_opener(tasks: Sequence[Task], found: list[list[Hypothesis]]) -> list[list[Hypothesis]]:
    """``found`` has what the strategy of each task has returned."""
    prompts, handed = [task.prompt for task in tasks], [list[Hypothesis]() for _ in tasks]
    for at, several in enumerate(found):
        for one in several:
            handed[prompts.index(one.prompt) if one.prompt else at].append(one)
    return handed


def _groups(searches: Sequence[Task]) -> list[list[int]]:
    """The places of those that can share a search.

    Their prompts are equally long, so that at every step all beams have paid for as many tokens.
    """
    alike: dict[object, list[int]] = {}
    for at, task in enumerate(searches):
        if _can_share(task):
            alike.setdefault((task.prompt[0], len(task.prompt), task.hint, task.options), []).append(at)
    groups = []
    for places in alike.values():
        phrases = Phrases(searches[places[0]].program)
        common = _common_start([searches[at].prompt for at in places])
        neutral = [at for at in places if _is_neutral(searches[at], common, phrases)]
        groups += [neutral[at : at + _MAX_OPENERS] for at in range(0, len(neutral), _MAX_OPENERS)]
    return [group for group in groups if len(group) > 1]


def _can_share(task: Task) -> bool:
    options, program = task.options, task.program
    in_thought = not set(program.vocabulary.thinking).isdisjoint(task.prompt)
    return program.traits.dense and not (options.do_sample or options.count_penalties or in_thought)


def _common_start(prompts: Sequence[list[int]]) -> int:
    """How many tokens they share."""
    differ = (at for at, tokens in enumerate(zip(*prompts, strict=True)) if len(set(tokens)) > 1)
    return next(differ, len(prompts[0]))


def _is_neutral(task: Task, common: int, phrases: Phrases) -> bool:
    """Whether the constraints are the same after the prompt's rest, read as output, as they are after the prompt.

    An opener is no part of the text, so it must not meet, begin or break any.
    """
    vocabulary = task.program.vocabulary
    state = phrases.start(vocabulary.last_character(task.prompt[:common]))
    for token in task.prompt[common:]:
        if not vocabulary.pieces[token] or token in task.options.eos_token_id:
            return False
        state = phrases.step(state.packed, token, False)
        if not state.allowed or state.stopped:
            return False
    return state.packed == phrases.start(vocabulary.last_character(task.prompt)).packed


def _nothing(task: Task) -> Strategy:
    yield from ()
    return []


class _Group:
    def __init__(self, openers: list[Opener]) -> None:
        self._openers, self._first = openers, openers[0].search
        self._common = _common_start([opener.search.prompt for opener in openers])
        self._depth = len(self._first.prompt) - self._common
        self._by_tokens = {tuple(opener.search.prompt[self._common :]): opener for opener in reversed(openers)}

    def search(self, task: Task) -> Strategy:
        if task.never_first:  # that rule is for a search's first token
            return (yield from self._one_by_one(task))
        search, depth, outputs = self._shared(task), self._depth, []
        for one in wanted(search, (yield Search(search))):
            opener = self._by_tokens.get(tuple(one.tokens[:depth]))
            if not opener:  # a repair has gone back into the opener
                return (yield from self._one_by_one(task))
            rest = one._replace(tokens=one.tokens[depth:], token_logprobs=one.token_logprobs[depth:])
            outputs.append(rest._replace(prompt=opener.prompt))
        if search.hint:
            outputs = yield from rescored(task, outputs)
        return [one.normalized(one.logprob, search.options.length_penalty) for one in outputs]

    def _shared(self, task: Task) -> Task:
        """It writes the openers too, so its limits are that much higher, and its length penalty leaves them out."""
        first, count = self._first, len(self._by_tokens)
        options = first.options.within(task.options).after(-self._depth)
        options = dataclasses.replace(
            options, num_beams=max(options.num_beams, count), tokens_per_beam=max(options.tokens_per_beam, count)
        )
        return task._replace(
            prompt=first.prompt[: self._common],
            options=options,
            hint=first.hint,
            openings=tuple(self._by_tokens),
            counted=task.counted - self._depth,
        )

    def _one_by_one(self, task: Task) -> Strategy:
        outputs = []
        for opener in self._openers:
            found = yield from opener.alone(task._replace(prompt=opener.prompt))
            outputs += [one._replace(prompt=opener.prompt) for one in found]
        return outputs
