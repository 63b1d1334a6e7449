"""The tokens that may follow a text under a spec."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...common.tensors import upload
from ...constraints.packed import Step
from ...constraints.spec.budget import Budget
from ...constraints.spec.masks import Masks
from ...constraints.spec.matcher import Position, SpecMatcher
from ...search.task import Task
from .choices import LIKELIEST, Choice, Choices, Chooser
from .recased import RecasedMatcher

_SHORTEST_BODY = 8  # tokens before ``ends_with``, for the model's own use of it to end the text
_UNLIKELY, _MARK = 3.0, 2.0  # nats, under a word list: a regret that calls for the mask; and against a mark for a word


class SpecChooser(Chooser):
    """Whether a text can be completed after a choice is left open, since that takes longer to find out."""

    def __init__(self, task: Task, blocked: Tensor, backend: str) -> None:
        super().__init__(
            task, blocked, backend, task.spec_matcher(RecasedMatcher if task.program.case else SpecMatcher)
        )
        self.budget, self._masks, self._vocabulary = Budget(self.matcher), Masks(self.matcher), task.program.vocabulary
        self.marks = [ids[0] for ids in map(self._vocabulary.spell, ".!?。") if ids and len(ids) == 1]

    def choices(self, tokens: tuple[int, ...], state: Any, logits: Tensor) -> Choices:
        if (due := state.due or self._opening(state) or self._closing(tokens, state)) and (
            choice := self._decided(tokens, state, logits, due)
        ):
            return Choices(choice.token, [choice])
        scores, (starts, continues) = logits[0].float().cpu().numpy(), self.matcher.next_tokens(state)
        marks = self.marks if self.budget.near(state) else ()
        wanted = (*starts, *self.matcher.steering(state, scores), *marks), continues
        (first, legal), likely = self._among(tokens, state, logits, LIKELIEST, self._blocked, *wanted)
        refused = all(choice.token != first for choice in legal)
        # With no word left, the model would write marks until the tokens run out.
        spent = self.budget.out_of_words(state) and (refused or self.budget.ends_sentence(tokens))
        if spent and (choice := self._decided(tokens, state, logits, self._rest(state))):
            return Choices(choice.token, [choice])
        if refused:
            if first in self.matcher.ends and (choice := self._decided(tokens, state, logits, self._instead(state))):
                return Choices(choice.token, [choice])
            if self.matcher.spec.shape.only_words:  # a mark is seldom a way to say what a word would have said
                likely = any(self._is_word(one.token) and one.regret < _UNLIKELY for one in legal)
        for mask in [self._masks.of_format] * bool(self.matcher.spec.format) + [self._masks.legal]:
            if not likely:
                blocked = self._blocked | self._padded(~mask(state))
                (best, legal), likely = self._among(tokens, state, logits, 4 * LIKELIEST, blocked, *wanted)
                legal = [
                    one._replace(regret=one.regret + max(0.0, float(scores[first] - scores[best]))) for one in legal
                ]
        if self.matcher.spec.shape.only_words:
            legal = [
                one._replace(regret=one.regret + _MARK * (one.regret > 0 and not self._is_word(one.token)))
                for one in legal
            ]
        going = [choice for choice in legal if choice.token == first or choice.token not in self.matcher.ends]
        # An end that the model has not asked for must not cut a sentence.
        cuts = not self.matcher.spec.format and not self.budget.ends_sentence(tokens) and self.budget.slack(state) > 0
        return self._on_one_line(tokens, state, logits, Choices(first, going if cuts and going else legal))

    def _on_one_line(self, tokens: tuple[int, ...], state: Position, logits: Tensor, found: Choices) -> Choices:
        """In JSON, a bracket takes the mark after it into its token.

        A model writes a bare bracket only before a line break. Denied that, it is lost, and escapes its quotes.
        """
        place = state.state.reading.place
        if not place or place.inside or not found.legal:
            return found
        bare = min(found.legal, key=lambda one: one.regret)
        text = self._vocabulary.pieces[bare.token].decode(errors="replace")
        marks = ['"'] if text.endswith("{") else ['"', '{"', "{"] if text.endswith("[") and not tokens else []
        for joined in (self._vocabulary.spell(text + mark) or () for mark in marks):
            if len(joined) == 1 and (choice := self._decided(tokens, state, logits, tuple(joined))):
                others = [one for one in found.legal if one.token not in (bare.token, choice.token)]
                first = choice.token if found.first == bare.token else found.first
                return Choices(first, [choice._replace(regret=bare.regret), *others])
        return found

    def _shortfall(self, token: int, step: Step, length: int) -> int | None:
        closes, minimum = token in self._options.eos_token_id, self._options.min_new_tokens
        return None if not step.allowed or (closes and length <= minimum) or (step.stopped and length < minimum) else 0

    def _is_word(self, token: int) -> bool:
        return any(map(str.isalnum, self._vocabulary.decode([token])))

    def _padded(self, mask: np.ndarray) -> Tensor:
        mask = np.pad(mask[: len(self._blocked)], (0, max(0, len(self._blocked) - len(mask))))
        return upload(torch.from_numpy(mask), self._blocked.device)

    def _decided(self, tokens: tuple[int, ...], state: Position, logits: Tensor, due: tuple[int, ...]) -> Choice | None:
        """The first of ``due``, with the others to follow, if the text can go on so."""
        legal = self._among(tokens, state, logits, 1, self._blocked, (), due[:1])[0].legal if due else []
        choice = next((one for one in legal if one.token == due[0] and self.matcher.viable(one.step.state)), None)
        if choice:
            choice.step.state.due = due[1:]
        return choice

    def _opening(self, state: Position) -> tuple[int, ...]:
        """``starts_with`` in its usual tokens. A space at its end is left to begin the model's next word."""
        text = self.matcher.spec.shape.starts_with
        return (
            tuple(self._vocabulary.spell(" " * state.fresh + text.rstrip(" ")) or ())
            if text and not state.length
            else ()
        )

    def _closing(self, tokens: tuple[int, ...], state: Position) -> tuple[int, ...]:
        """The end, once the model has come to ``ends_with`` by itself."""
        text, plan = self.matcher.spec.shape.ends_with, state.plan
        whole = text and plan and not plan.data and len(text.split()) > 1
        return self._options.eos_token_id[:1] if whole and len(tokens) > _SHORTEST_BODY + len(text) // 3 else ()

    def _rest(self, state: Position) -> tuple[int, ...]:
        """Its plan and the end, if the text still lacks something."""
        plan = self.matcher.plans.lacks(state.state) and not self.matcher.spec.format and self.matcher.fresh_plan(state)
        return (*plan.tokens, *self._options.eos_token_id[:1]) if plan else ()

    def _instead(self, state: Position) -> tuple[int, ...]:
        """For a model that would end: the marks that the format needs next, or ``ends_with`` if only that is left."""
        if not (plan := self.matcher.fresh_plan(state)):
            return ()
        if not self.matcher.spec.format:
            return () if self.matcher.plans.lacks(state.state) else (*plan.tokens, *self._options.eos_token_id[:1])
        worded = (at for at, token in enumerate(plan.tokens) if self._is_word(token))
        return plan.tokens[: next(worded, None)]
