"""The stages of one output: a draft, a search if the draft will not do, and the scores under the caller's prompt."""

import dataclasses
import functools
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ..search.task import Hypothesis, Regret, Score, Task
from .audit import Audit
from .thinking import after_thinking, extended

# A reply has many good forms, so it need only stay near the model's choices. A translation or a summary has to say what
# the draft says, and there the likelihood is a sound judge.
_REPLY = Regret(stray_penalty=1.0, spacing=12.0)
_FAITHFUL = Regret(stray_penalty=1.5, brevity_penalty=2.0, baseline=0.0)
_SHORTEST_REPLY, _SHORTEST_FAITHFUL = 0.68, 0.82  # of the draft's length
_LOOP = 12  # tokens that occur twice in a row only where a text has begun to go round
_BY_CHANCE = 2  # the most clauses that one sentence is at all likely to meet unasked
_SOFT, _STRICT = 1.0, 6.0  # nats for each token by which a repeat grows


class Plan(NamedTuple):
    """``search`` has the constraints, and may have a hint in its prompt. ``draft`` has only their stop strings."""

    draft: Task
    search: Task
    length_penalty: float  # of the final score

    def first(self, seed: int) -> Task:
        def answer(before: list[int]) -> Task:
            return Plan(extended(self.draft, before), extended(self.search, before), self.length_penalty).drafting(seed)

        return after_thinking(self.drafting(seed), answer, self.search)

    def drafting(self, seed: int) -> Task:
        draft, program = self.draft._replace(seed=seed), self.search.program
        if program.unconstrained:
            return draft._replace(then=lambda found, _: self._final(found))
        audit = Audit(program, self.draft.prompt)
        if not self.search.regret and len(program.goals) > _BY_CHANCE and not program.vocabulary.thinking:
            # This search takes nothing from the draft, whose one row can then share its passes.
            search = self.search._replace(seed=seed, then=functools.partial(self._after_search, [], []))
            draft = draft._replace(beside=search)
        return draft._replace(
            then=functools.partial(self._after_draft, audit, seed),
            kept=audit.kept if self._wanted == 1 else lambda _: 0,
        )

    def _after_draft(self, audit: Audit, seed: int, found: list[Hypothesis], _: Score) -> Task | list[Hypothesis]:
        wanted = found[: self._wanted]
        if len(self._distinct(wanted)) == self._wanted and all(audit.obeys(one.tokens) for one in wanted):
            return self._final([one._replace(met=[True] * len(self.search.program.clauses)) for one in wanted])
        draft, search = found[0], self.search._replace(seed=seed)
        kept = audit.kept(draft.tokens) if self._wanted == 1 else 0
        search = _anchored(search, draft) if search.regret else search
        then = functools.partial(self._after_search, draft.tokens[:kept], draft.token_logprobs[:kept])
        return _continued(search, draft.tokens[:kept])._replace(then=then)

    def _after_search(
        self, before: list[int], logprobs: list[float], found: list[Hypothesis], score: Score
    ) -> list[Hypothesis]:
        found = [
            one._replace(tokens=before + one.tokens, token_logprobs=logprobs + one.token_logprobs) for one in found
        ]
        found = self._distinct(found)[: self._wanted]
        if self.search.hint:
            found = [one._replace(token_logprobs=score(self.draft, one.tokens)) for one in found]
        return self._final(found)

    @property
    def _wanted(self) -> int:
        return 1 if self.draft.options.do_sample else self.draft.options.num_return_sequences

    def _distinct(self, found: list[Hypothesis]) -> list[Hypothesis]:
        texts = [self.draft.text(one.tokens) for one in found]
        return [one for at, one in enumerate(found) if texts.index(texts[at]) == at]

    def _final(self, found: list[Hypothesis]) -> list[Hypothesis]:
        return [one.normalized(one.logprob, self.length_penalty) for one in found[: self._wanted]]


def _anchored(search: Task, draft: Hypothesis) -> Task:
    """The search, held to the draft's length, and to its freedom from repeats."""
    options, length = search.options, _before_loop(draft.tokens)
    regret, shortest = (_FAITHFUL, _SHORTEST_FAITHFUL) if search.source else (_REPLY, _SHORTEST_REPLY)
    least = math.ceil(shortest * length)
    expected = int(1.1 * length) + search.program.tokens_needed
    if search.program.clauses:  # room to end by itself, even if the draft did not
        least, expected = min(least, options.max_new_tokens * 5 // 8), min(expected, options.max_new_tokens * 2 // 3)
    repeats = max(Counter(zip(*(draft.tokens[at:] for at in range(4)), strict=False)).values(), default=1) > 1
    looped = length < len(draft.tokens)
    regret = regret._replace(
        expected_length=expected,
        overrun=max(1, min(max(32, expected // 2), options.max_new_tokens - expected)),
        repeat_penalty=_SOFT if repeats and not looped and (search.source or not search.program.clauses) else _STRICT,
        brevity_penalty=regret.brevity_penalty * (draft.finish_reason == "stop"),
        baseline=1.0 if options.do_sample else regret.baseline,
        spacing=min(regret.spacing, least / (1 + len(search.program.goals))),
        draft_length=len(draft.tokens),
    )
    options = dataclasses.replace(options, min_new_tokens=max(options.min_new_tokens, least))
    return search._replace(options=options, regret=regret, draft=draft.tokens + _quoted(search.source, draft.tokens))


def _quoted(source: Sequence[int] | None, draft: list[int]) -> list[int]:
    """The source, if the draft mostly quotes it. A summary then takes a missing name with the sentence around it."""
    pairs = set(itertools.pairwise(source or ()))
    return [-1, *source] if source and 2 * sum(pair in pairs for pair in itertools.pairwise(draft)) > len(draft) else []


def _before_loop(tokens: list[int]) -> int:
    """The tokens that are no part of a long run which has occurred twice before."""
    seen: Counter[tuple[int, ...]] = Counter()
    for at in range(len(tokens) - _LOOP + 1):
        seen[tuple(tokens[at : at + _LOOP])] += 1
    return len(tokens) if max(seen.values(), default=0) < 3 else len(seen) + _LOOP - 1


def _continued(search: Task, before: list[int]) -> Task:
    n, regret = len(before), search.regret
    return extended(search, before)._replace(
        written=n,
        draft=search.draft[n:],
        regret=regret
        and regret._replace(expected_length=regret.expected_length - n, draft_length=regret.draft_length - n),
    )
