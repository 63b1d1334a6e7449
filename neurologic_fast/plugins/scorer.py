"""A caller's scorer, whose verdicts are mixed into the ranks and into the final pick."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ..errors import InputError
from ..search.selection import mixed
from ..search.settings import outputs_needed
from ..search.task import Hypothesis, Task

LOWEST = -1e4  # a scorer may say -inf, but the constraints' promises need a way through whatever it says


class Scorer(Protocol):
    """Anything that can be called like this, a plain function included."""

    def __call__(self, texts: list[str], complete: list[bool], /) -> Sequence[float] | Tensor:
        """A log-probability for each text: a whole output where ``complete`` says so, else the start of one."""


class CachedScorer:
    """Asks a scorer about each distinct text of ``task`` once, and checks what it says."""

    def __init__(self, scorer: Any, task: Task, opener: str | None) -> None:
        if not callable(scorer):
            hint = ". A Verifier makes one with .scorer(question, evidence)" * hasattr(scorer, "scorer")
            raise InputError(f"scorer must be a function of (texts, complete), not {scorer!r:.60}{hint}")
        self._scorer, self._task, self._opener = scorer, task, opener or ""
        self._whole: dict[tuple[str, bool], float] = {}  # kept, since the final pick asks for them again

    def rescore(self, outputs: list[list[int]], complete: list[bool]) -> list[float]:
        asked = list(zip(map(self._task.text, outputs), complete, strict=True))
        new = [pair for pair in dict.fromkeys(asked) if pair not in self._whole]
        known = dict(zip(new, self._ask(new), strict=True)) if new else {}
        self._whole |= {pair: value for pair, value in known.items() if pair[1]}
        return [known[pair] if pair in known else self._whole[pair] for pair in asked]

    def conclude(self, found: list[Hypothesis]) -> list[Hypothesis]:
        """Every output gets a verdict of its own, in one call for those that have none yet."""
        options = self._task.options
        if options.scorer_margin:
            found = [one.normalized(one.logprob, options.length_penalty) for one in found]
            needed = min(one.score for one in found[: outputs_needed(self._task)]) - options.scorer_margin
            found = [one for one in found if one.score >= needed]
            if len(found) == 1 and not self._opener:  # it has no contender, here or under another opener
                return found
        verdicts = self.rescore([one.tokens for one in found], [True] * len(found))
        return [
            one._replace(verdict=verdict).normalized(mixed(options.alpha, one.logprob, verdict), options.length_penalty)
            for one, verdict in zip(found, verdicts, strict=True)
        ]

    def _ask(self, pairs: list[tuple[str, bool]]) -> list[float]:
        said = self._scorer([self._opener + text for text, _ in pairs], [whole for _, whole in pairs])
        try:
            values = torch.as_tensor(said, dtype=torch.float64)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"the scorer must return a number for each text, not {said!r:.60}") from None
        if values.shape != (len(pairs),):
            raise InputError(f"the scorer was given {len(pairs)} texts and returned the shape {list(values.shape)}")
        verdicts = values.clamp(min=LOWEST).tolist()
        for (text, _), value in zip(pairs, verdicts, strict=True):
            if not math.isfinite(value):
                raise InputError(f"the scorer returned {value} for {text!r}")
        return verdicts
