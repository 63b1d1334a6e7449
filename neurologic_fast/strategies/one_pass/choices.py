"""The tokens that may follow a text, for a strategy that chooses among them on the host."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neurologic_kernels.constants import MAX_POPS

from ...common.tensors import upload
from ...constraints.completion import NOTHING
from ...constraints.exits import Mark
from ...constraints.interface import Aim, Leeway, Likeliest
from ...constraints.lazy.prose import SENTENCE_MARKS
from ...constraints.tracker import Position, Tracker, likeliest_by
from ...search.guess import ScanRequest
from ...search.task import Task
from .scans import Scanner, Scores
from .text import Choice, Text

LIKELIEST, _WANTED = 6, 12  # tokens that are tried: of all, and of those that start a phrase
_UNLIKELY = 3.0  # nats. Under a word list, the mask is needed unless a word has less regret.


class Choices(NamedTuple):
    first: int  # the token that the model would write
    legal: list[Choice]  # those from which the plain phrases can best be met in time
    late: bool = False  # the first is legal, but leaves too few tokens for those
    mark: Mark | None = None


class Chooser:
    """Its rules are those of a search's expand and match, for one row. ``blocked`` [vocab] is never written."""

    def __init__(self, task: Task, tracker: Tracker, blocked: Tensor, backend: str) -> None:
        self._options, self._tracker, self._blocked = task.options, tracker, blocked
        self._vocabulary, self._traits = task.program.vocabulary, task.program.traits
        self._scanner = Scanner(task, len(blocked), backend)
        self._endings = [*task.options.eos_token_id, *self._first_tokens(task.program.stops)]
        spelled = map(self._vocabulary.spell, SENTENCE_MARKS if self._traits.plans_end else ())
        self._marks = [ids[0] for ids in spelled if ids and len(ids) == 1]
        self._scans: dict[tuple[int, ...], ScanRequest] = {}

    def scans(self, texts: Sequence[Text]) -> list[ScanRequest]:
        """For ``Extend``: the first scan that ``choices`` makes after each. Host rules need the whole row for that."""
        self._scans = {text.tokens: self._request(text, list) for text in texts} if self._traits.dense else {}
        fits = self._scans and self._scans[texts[0].tokens].k <= MAX_POPS and not self._options.count_penalties
        return [self._scans[text.tokens] for text in texts] if fits else []

    def choices(self, text: Text, logits: Tensor) -> Choices:
        """Among the likeliest tokens of ``logits`` [1, vocab], the endings, and those of the wanted phrases."""
        scan = self._scans.pop(text.tokens, None)
        scan = scan or self._request(text, list if self._traits.dense else likeliest_by(logits[0].float().numpy()))
        scores = self._scanner.scores(scan, LIKELIEST, text.tokens, logits)
        first = scores.order[0]
        mark = min(
            (Mark(token, scores.regret(token)) for token in self._marks), key=lambda one: one.regret, default=None
        )
        if text.forced and (forced := self._forced(text, scores)):
            return Choices(first, [forced], mark=mark)
        named = self._named(text, scan, scores)
        found = self._legal(text, scores, [*scores.order, *named])
        if text.status.copying:  # more white space only puts the choice off
            found = [one for one in found if one.token == first or not self._is_blank(one.token)]
        likely = [one for one in found if one.token in scores.order]
        if self._traits.sparse and all(one.token != first for one in likely):
            likely = [one for one in likely if one.regret < _UNLIKELY and self.is_word(one.token)]
        if text.guarded and text.position.completion == NOTHING:  # it has no next token to fall back on
            likely = [one for one in likely if one.status.can_end or self._tracker.completion(one.position)]
        if not likely:
            found = self._legal(text, *self._masked(text, scores, logits, named))
        shortfalls = [self._shortfall(text, choice) for choice in found]
        fewest = min(shortfalls, default=0)
        legal = [one for one, shortfall in zip(found, shortfalls, strict=True) if shortfall == fewest < math.inf]
        late = any(one.token == first for one in found) and all(one.token != first for one in legal)
        return Choices(first, legal, late, mark)

    def is_word(self, token: int) -> bool:
        return any(map(str.isalnum, self._vocabulary.decode([token])))

    def _is_blank(self, token: int) -> bool:
        return token < len(self._vocabulary) and self._vocabulary.decode([token]).isspace()

    def _request(self, text: Text, likeliest: Likeliest) -> ScanRequest:
        starts, continues = self._tracker.constraint.candidates(text.position.state, likeliest)
        repeated = self._scanner.repeated(text.tokens)  # a phrase that has begun outranks that rule
        wanted = [*(token for token in starts if token not in repeated), *continues]
        if text.guarded and (completion := self._tracker.completion(text.position)):
            wanted += completion.tokens[:1]
        others = [*self._endings, *self._marks, *(text.forced[0] if text.forced else ())]
        return self._scanner.request(LIKELIEST, self._blocked, wanted, others)

    def _named(self, text: Text, scan: ScanRequest, scores: Scores) -> list[int]:
        """Of many phrases, only the cheapest few could win a row. A bias can outweigh any regret."""
        wanted = list(scan.named[: scan.wanted])
        if len(wanted) > _WANTED and not self._traits.biased:
            needed = wanted[-1:] if text.guarded else []
            needed += self._tracker.constraint.candidates(text.position.state, lambda _: [])[1]
            wanted = [*sorted(wanted, key=scores.logprobs.__getitem__)[-_WANTED:], *needed]
        return [*wanted, *self._endings]

    def _masked(self, text: Text, scores: Scores, logits: Tensor, named: Sequence[int]) -> tuple[Scores, list[int]]:
        """The likeliest of all legal tokens, with their regrets still counted from the model's own choice."""
        legal = self._tracker.constraint.mask(text.position.state)[: len(self._blocked)]
        illegal = np.pad(~legal, (0, len(self._blocked) - len(legal)), constant_values=True)
        illegal[[*text.avoided, *self._scanner.repeated(text.tokens)]] = True
        blocked = self._blocked | upload(torch.from_numpy(illegal), self._blocked.device)
        scan = self._scanner.request(4 * LIKELIEST, blocked, (), ())
        more = self._scanner.scores(scan, 4 * LIKELIEST, text.tokens, logits)
        order = [token for token in more.order if token >= 0]
        return Scores(
            scores.order, more.logprobs | scores.logprobs, more.draws | scores.draws if scores.draws else {}
        ), [*order, *named]

    def _legal(self, text: Text, scores: Scores, tokens: Iterable[int]) -> list[Choice]:
        """The model's own token may count on the next, as long as the text is its own. In JSON, a number always may."""
        may_wait = not text.strict and not (text.steered and text.status.in_text)
        completion = text.position.completion if text.guarded else None
        avoided, found = text.avoided.difference(completion.tokens[:1] if completion else ()), []
        for token in dict.fromkeys(tokens):
            if token >= 0 and token not in avoided:
                choice = self._choice(text, scores, token, Leeway.NONE)
                if not choice and may_wait and token == scores.order[0]:
                    choice = self._choice(text, scores, token, Leeway.PENDING)
                found += [choice] if choice else []
        return found

    def _forced(self, text: Text, scores: Scores) -> Choice | None:
        tokens = sorted(text.forced[0], key=scores.regret)
        choices = filter(None, (self._choice(text, scores, token, Leeway.FORCED) for token in tokens))
        return next((one for one in choices if not text.guarded or self._tracker.completion(one.position)), None)

    def _choice(self, text: Text, scores: Scores, token: int, leeway: Leeway) -> Choice | None:
        regret, position = scores.regret(token), self._tracker.advance(text.position, token, leeway)
        if position is None or regret == math.inf or self._is_early(token, position):
            return None
        ends = position.ended or position.length == self._options.max_new_tokens
        return Choice(token, scores.logprobs[token], regret, position, ends, leeway is Leeway.PENDING)

    def _is_early(self, token: int, position: Position) -> bool:
        minimum = self._options.min_new_tokens
        return position.ended and position.length < minimum + (token in self._options.eos_token_id)

    def _shortfall(self, text: Text, choice: Choice) -> float:
        """The tokens that it would lack for its plain phrases. A guarded text has its completions instead."""
        status, left = choice.status, self._options.max_new_tokens - choice.position.length
        if text.guarded or self._tracker.aim is Aim.FORMAT:
            return 0
        if left > 0:
            return max(0, status.need - left)
        return (status.satisfied and status.need > 0) - 2 * sum(status.met) if status.can_end else math.inf

    def _first_tokens(self, texts: Sequence[str]) -> list[int]:
        return [ids[0] for ids in map(self._vocabulary.spell, texts) if ids]
