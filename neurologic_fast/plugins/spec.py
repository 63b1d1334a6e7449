"""A spec as the scores of a search: each beam keeps a few tokens, from which its text can still be completed."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..constraints.packed import Step
from ..constraints.spec.budget import Budget
from ..constraints.spec.masks import Masks
from ..constraints.spec.matcher import Position, SpecMatcher
from ..search.task import Processors

_PRICE, _LAST_PRICE = 6.0, 12.0  # nats for a clause that the search's own groups do not know: at first, and more later
_WIDER = 4  # times as many tokens are looked at as are kept


class SpecScores:
    """For the texts of one prompt. Each keeps about ``width`` of its likeliest tokens, and those of what it wants.

    With ``whole``, the search matches no phrase itself, so these scores steer towards those too.
    """

    def __init__(self, matcher: SpecMatcher, width: int, whole: bool, price: float | None = None) -> None:
        self.matcher, self._width, self._whole, self._fixed_price = matcher, width, whole, price
        self._masks, self._budget = Masks(matcher), Budget(matcher)
        self._steps: dict[tuple[int, ...], dict[int, Step]] = {}  # after the texts of the last two lengths

    def position(self, tokens: tuple[int, ...]) -> Position | None:
        """None if no completion is known."""
        step = self.step(tokens) if tokens else None
        return step.state if step else None if tokens else self.matcher.first

    def step(self, tokens: tuple[int, ...]) -> Step | None:
        if known := self._steps.get(tokens[:-1], {}).get(tokens[-1]):
            return known
        positions = self.matcher.replay(tokens[:-1])
        step = self.matcher.advance(positions[-1], tokens[-1]) if len(positions) == len(tokens) else None
        return step if step and step.allowed and self.matcher.viable(step.state) else None

    def stopped(self, tokens: tuple[int, ...]) -> bool:
        step = self._steps.get(tokens[:-1], {}).get(tokens[-1])
        return bool(step and step.stopped)

    def scores(self, tokens: tuple[int, ...], scores: np.ndarray) -> np.ndarray:
        """``scores`` [vocab], with -inf for every token that is not kept."""
        out, position = np.full_like(scores, -np.inf), self.position(tokens)
        if len(tokens) > 1 and tokens[:-2] in self._steps:
            self._steps = {text: steps for text, steps in self._steps.items() if len(text) >= len(tokens) - 1}
        if position is None or position.ended:
            return out
        steps = self._steps.setdefault(tokens, {})
        likely = self._likeliest(position, scores, steps) or self._likeliest(
            position, self._masked(position, scores), steps
        )
        starts, continues = self.matcher.next_tokens(position)
        named = (*starts, *continues, *self.matcher.steering(position, scores), *self.matcher.ends)
        price = _PRICE + _LAST_PRICE * max(position.length / self.matcher.maximum, self._budget.spent(position)) ** 2
        price = price if self._fixed_price is None else self._fixed_price
        for token in dict.fromkeys([*likely, *named]):
            if token < len(scores) and (step := self._viable(position, token, steps)):
                out[token] = scores[token] + self._worth(step.state, step.partial, price)
        out -= self._worth(position, last.partial if tokens and (last := self.step(tokens)) else 0.0, price)
        return self._with_ends(tokens, position, scores, out)

    def _with_ends(
        self, tokens: tuple[int, ...], position: Position, scores: np.ndarray, out: np.ndarray
    ) -> np.ndarray:
        """Near a limit, a text may end at any sentence's end for nothing, and elsewhere only if the model would."""
        ends = [token for token in self.matcher.ends if token < len(out) and out[token] > -np.inf]
        plan, near = position.plan, self._budget.near(position) and not self.matcher.spec.format
        if near and plan and not self.matcher.plans.lacks(position.state) and self._budget.ends_sentence(tokens):
            plan = self.matcher.fresh_plan(position) or plan
            if self._budget.tight(position) or self._budget.spent(position) > 0.5:
                out[list(plan.tokens[:1]) or ends[:1]] = out.max()
        elif near and ends and scores.argmax() not in ends and np.isfinite(out).sum() > len(ends):
            out[ends] = -np.inf
        return out

    def _worth(self, position: Position, partial: float, price: float) -> float:
        matcher, own = self.matcher, position.state.phrases
        met, earned = sum(matcher.met(position)) + partial, matcher.earned(position)
        if not self._whole:
            met -= sum(matcher.reader.phrases.met(own.state)) + min(partial, own.partial)
            earned -= matcher.reader.phrases.earned(own.state)
        return price * met + earned

    def _masked(self, position: Position, scores: np.ndarray) -> np.ndarray:
        legal = self._masks.legal(position)[: len(scores)]
        return np.where(np.pad(legal, (0, len(scores) - len(legal))), scores, -np.inf)

    def _likeliest(self, position: Position, scores: np.ndarray, steps: dict[int, Step]) -> list[int]:
        """Empty only if none of them is legal, so that a mask could find others."""
        top = torch.from_numpy(scores).topk(min(len(scores), _WIDER * self._width))
        kept, legal = list[int](), list[int]()
        for token in top.indices[top.values > -torch.inf].tolist():
            if len(legal) < 2 * self._width and len(kept) < self._width:
                step = steps.get(token) or self.matcher.advance(position, token)
                legal += [token] * step.allowed
                if step.allowed and self.matcher.viable(step.state):
                    steps[token] = step
                    kept.append(token)
        return kept or legal[:1]

    def _viable(self, position: Position, token: int, steps: dict[int, Step]) -> Step | None:
        step = steps.get(token) or self.matcher.advance(position, token)
        return steps.setdefault(token, step) if step.allowed and self.matcher.viable(step.state) else None


class SpecProcessors:
    """The specs of the tasks of one batch, by their rows, after any ``callers`` processors."""

    changes_scores = True

    def __init__(self, callers: Processors | None = None) -> None:
        self._callers, self._rows = callers, dict[int, SpecScores]()
        self.reserved, self.truncates = (callers.reserved, callers.truncates) if callers else (0, False)
        self.stops_outputs = bool(callers and callers.stops_outputs)

    def add(self, row: int, scores: SpecScores) -> None:
        self._rows[row] = scores
        self.stops_outputs |= bool(scores.matcher.reader.program.stops)

    def process(self, rows: Sequence[int], tokens: Tensor, logprobs: Tensor) -> Tensor:
        idle = (logprobs.amax(2) == logprobs.amin(2)).tolist()  # a beam that did not run has no logits
        if self._callers and self._callers.changes_scores:
            logprobs = self._callers.process(rows, tokens, logprobs)
        scores = logprobs.cpu().numpy().copy()
        for at, (row, beams) in enumerate(zip(rows, tokens.tolist(), strict=True)):
            for beam, text in enumerate(beams if row in self._rows else ()):
                scores[at, beam] = -np.inf if idle[at][beam] else self._rows[row].scores(tuple(text), scores[at, beam])
        return torch.from_numpy(scores).to(logprobs.device)

    def truncated(self, logprobs: Tensor) -> Tensor:
        assert self._callers
        return self._callers.truncated(logprobs)

    def stops(self, rows: Sequence[int], tokens: Tensor) -> Tensor:
        own = [
            [row in self._rows and self._rows[row].stopped(tuple(text)) for text in texts]
            for row, texts in zip(rows, tokens.tolist(), strict=True)
        ]
        stops = torch.tensor(own, device=tokens.device)
        return stops | self._callers.stops(rows, tokens) if self._callers and self._callers.stops_outputs else stops
