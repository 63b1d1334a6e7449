"""The tokens that may follow a text, for a strategy that chooses among them on the host."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from neurologic_kernels import vocab_scan
from neurologic_kernels.constants import MAX_POPS, OFFSETS

from ...common.tensors import upload
from ...constraints.matching import BatchMatcher
from ...constraints.packed import PackedMatcher, Step
from ...errors import bad_logits
from ...search.guess import Likeliest, ScanRequest
from ...search.noise import gumbel_rows, hash_combine
from ...search.penalties import penalize_repeats
from ...search.task import Task

LIKELIEST = 6


class Choice(NamedTuple):
    token: int
    logprob: float  # with the repetition penalty, if there is one
    regret: float  # how far it falls short of the token that the model would write, legal or not
    step: Step
    ends: bool


class Choices(NamedTuple):
    first: int  # the token that the model would write
    legal: list[Choice]  # those from which the clauses can best be met in time


class Chooser:
    """Its rules are those of a search's expand and match, for one row."""

    def __init__(self, task: Task, blocked: Tensor, backend: str, matcher: Any = None) -> None:
        self._task, self._options, self._blocked, self._backend = task, task.options, blocked, backend
        self.matcher: Any = matcher or PackedMatcher(BatchMatcher.of([task.program]))
        spelled = (task.program.vocabulary.spell(stop) for stop in task.program.stops)
        self._endings = [*task.options.eos_token_id, *(ids[0] for ids in spelled if ids)]
        self._picks = functools.lru_cache(64)(
            lambda ids: upload(torch.tensor([ids], dtype=torch.int64), blocked.device)
        )
        self._asks: dict[tuple[int, ...], ScanRequest] = {}

    def scans(self, texts: Sequence[tuple[tuple[int, ...], Any]]) -> list[ScanRequest]:
        """For ``Extend``: the first scan that ``choices`` makes after each of these tokens and states."""
        scans = [self._ask(LIKELIEST, self._blocked, *self.matcher.next_tokens(state)) for _, state in texts]
        self._asks = {tokens: ask for (tokens, _), ask in zip(texts, scans, strict=True)}
        return scans if scans[0].k <= MAX_POPS else []

    def choices(self, tokens: tuple[int, ...], state: Any, logits: Tensor) -> Choices:
        """Among the likeliest tokens of ``logits`` [1, vocab], the endings, and those of the wanted phrases."""
        k, wanted = LIKELIEST, self.matcher.next_tokens(state)
        while True:
            found, likely = self._among(tokens, state, logits, k, self._blocked, *wanted)
            if likely or k >= len(self._blocked):
                return found
            k *= 8

    def _among(
        self,
        tokens: tuple[int, ...],
        state: Any,
        logits: Tensor,
        k: int,
        blocked: Tensor,
        starts: Sequence[int],
        continues: Sequence[int],
    ) -> tuple[Choices, bool]:
        """Also whether one of the ``k`` likeliest is legal."""
        options, ask = self._options, self._asks.pop(tokens, None) or self._ask(k, blocked, starts, continues)
        named, drawn = ask.named, self._drawn_from(k)
        lse, ids, top, picked = ask.found or self._scan(ask, tokens, logits)
        if not math.isfinite(lse):
            raise bad_logits(logits.dtype)
        logprobs = dict(zip(ids, top, strict=True)) | dict(zip(named, picked, strict=True))
        repeated = self._repeated(tokens)
        order = [token for token in ids if token >= 0 and token not in repeated]
        values = self._drawn(order[:drawn], logprobs, len(tokens)) if options.do_sample else {}
        order = [*sorted(values, key=values.__getitem__, reverse=True), *order[len(values) :]][:k]
        first = order[0] if order else ids[0]

        found = []
        for token in dict.fromkeys([*order, *(one for one in named if one not in repeated or one in continues)]):
            regret = max(logprobs[first] - logprobs[token], 1e-3 * (token != first))
            if token in values:  # a draw that has lost by little costs little, but so does a likely token
                regret = max(min(values[first] - values[token], regret + 1), 1e-3 * (token != first))
            step = self.matcher.advance(state, token)
            if regret < math.inf and (shortfall := self._shortfall(token, step, len(tokens) + 1)) is not None:
                ends = token in options.eos_token_id or step.stopped or len(tokens) + 1 == options.max_new_tokens
                found.append((shortfall, Choice(token, logprobs[token], regret, step, ends)))
        minimum = min((shortfall for shortfall, _ in found), default=0)
        legal = [choice for shortfall, choice in found if shortfall == minimum]
        return Choices(first, legal), any(choice.token in order for _, choice in found)

    def _drawn_from(self, k: int) -> int:
        vocab = len(self._blocked)
        return min((self._options.top_k or vocab) if self._options.do_sample else k, vocab)

    def _ask(self, k: int, blocked: Tensor, starts: Sequence[int], continues: Sequence[int]) -> ScanRequest:
        named = (*starts, *continues, *self._endings)
        return ScanRequest(max(k, self._drawn_from(k)), blocked, named, len(starts) + len(continues))

    def _scan(self, ask: ScanRequest, tokens: tuple[int, ...], logits: Tensor) -> Likeliest:
        if (penalty := self._options.repetition_penalty) != 1:
            seen = upload(torch.tensor([[*self._task.prompt, *tokens]]), logits.device)
            logits = penalize_repeats(logits, seen, seen.new_full((1, 1), penalty, dtype=torch.float32), True)
        scan = vocab_scan(logits, ask.k, blocked=ask.blocked, pick=self._picks(ask.named), backend=self._backend)
        return Likeliest(*(part.tolist()[0] for part in scan))

    def _drawn(self, ids: list[int], logprobs: dict[int, float], length: int) -> dict[int, float]:
        """The tokens within ``top_p``, with the noise that a search would add to each."""
        options = self._options
        shares = [math.exp((logprobs[token] - logprobs[ids[0]]) / options.temperature) for token in ids]
        left, values = options.top_p * sum(shares) if options.top_p < 1 else math.inf, {}
        key = int(hash_combine(self._task.seed, length + 1, 0)) % OFFSETS
        noise = gumbel_rows(len(self._blocked), torch.device("cpu"))[key].numpy()[ids].tolist()
        for token, share, own in zip(ids, shares, noise, strict=True):
            if left <= 0:
                break
            values[token], left = logprobs[token] + options.temperature * own, left - share
        return values

    def _repeated(self, tokens: tuple[int, ...]) -> Collection[int]:
        """The tokens that ``no_repeat_ngram_size`` forbids."""
        if not (n := self._options.no_repeat_ngram_size):
            return ()
        text = (*self._task.prompt, *tokens)
        return {
            text[at + n - 1] for at in range(len(text) - n + 1) if text[at : at + n - 1] == text[len(text) - n + 1 :]
        }

    def _shortfall(self, token: int, step: Step, length: int) -> int | None:
        """The tokens that it would lack to meet every clause, or None if it is not legal."""
        options, closes = self._options, token in self._options.eos_token_id
        early = (closes and length <= options.min_new_tokens) or (step.stopped and length < options.min_new_tokens)
        if not step.allowed or early or (closes and not step.satisfied):
            return None
        if length < options.max_new_tokens:
            return max(0, step.need - (options.max_new_tokens - length))
        return (step.satisfied and step.need > 0) - 2 * sum(self.matcher.met(step.state)) if step.can_end else None
