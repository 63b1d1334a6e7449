"""What the reply loop reads of a row's logits: its likeliest tokens or its draws, and some that it names."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from neurologic_kernels import vocab_scan
from neurologic_kernels.constants import OFFSETS

from ...common.tensors import upload
from ...errors import bad_logits
from ...search.guess import Likeliest, ScanRequest
from ...search.noise import gumbel_rows, hash_combine
from ...search.penalties import penalize_counts, penalize_repeats
from ...search.task import Task

_FEW = 256  # tokens that the host draws among. With more, the kernel does.


class Scores(NamedTuple):
    order: list[int]  # the model's own choice first
    logprobs: dict[int, float]  # of those, and of the named tokens
    draws: dict[int, float]  # with their noise

    def regret(self, token: int) -> float:
        """A draw that has lost by little costs little, but so does a likely token."""
        first = self.order[0]
        regret = max(self.logprobs[first] - self.logprobs[token], 1e-3)
        if token in self.draws:
            regret = max(min(self.draws[first] - self.draws[token], regret + 1), 1e-3)
        return regret if token != first else 0.0


class Scanner:
    def __init__(self, task: Task, vocab: int, backend: str) -> None:
        self._task, self._options, self._vocab, self._backend = task, task.options, vocab, backend
        self._drawn_from = min(task.options.top_k or vocab, vocab) if task.options.do_sample else 0
        self._picks = functools.lru_cache(64)(
            lambda ids, device: upload(torch.tensor([ids], dtype=torch.int64), device)
        )

    def request(self, k: int, blocked: Tensor, wanted: Sequence[int], others: Sequence[int]) -> ScanRequest:
        return ScanRequest(min(max(k, self._drawn_from), self._vocab), blocked, (*wanted, *others), len(wanted))

    def scores(self, scan: ScanRequest, k: int, tokens: tuple[int, ...], logits: Tensor) -> Scores:
        """``logits`` [1, vocab] follow ``tokens``. The order has at most ``k``."""
        repeated, narrowed = self.repeated(tokens), self._drawn_from > _FEW and not scan.found
        lse, ids, top, picked = scan.found or self._scan(scan, k if narrowed else 0, tokens, logits)
        if not math.isfinite(lse):
            raise bad_logits(logits.dtype)
        logprobs = dict(zip(ids, top, strict=True)) | dict(zip(scan.named, picked, strict=True))
        order = [token for token in ids if token >= 0 and token not in repeated] or ids[:1]
        draws = {}
        if self._drawn_from and order[0] >= 0:
            draws = self._draws(
                order[: self._drawn_from], logprobs, len(tokens), 1.0 if narrowed else self._options.top_p
            )
        others = (token for token in order if token not in draws)
        return Scores([*sorted(draws, key=draws.__getitem__, reverse=True), *others][:k], logprobs, draws)

    def repeated(self, tokens: tuple[int, ...]) -> Collection[int]:
        """The tokens that ``no_repeat_ngram_size`` forbids."""
        if not (n := self._options.no_repeat_ngram_size):
            return ()
        text = (*self._task.prompt, *tokens)
        return {
            text[at + n - 1] for at in range(len(text) - n + 1) if text[at : at + n - 1] == text[len(text) - n + 1 :]
        }

    def _scan(self, scan: ScanRequest, draws: int, tokens: tuple[int, ...], logits: Tensor) -> Likeliest:
        """With ``draws``, its tokens are so many of the best with their noise."""
        options, pick = self._options, self._picks(tuple(scan.named), logits.device)
        if (penalty := options.repetition_penalty) != 1:
            seen = upload(torch.tensor([[*self._task.prompt, *tokens]]), logits.device)
            logits = penalize_repeats(logits, seen, seen.new_full((1, 1), penalty, dtype=torch.float32), True)
        if options.count_penalties and tokens:
            logits = penalize_counts(logits, upload(torch.tensor([tokens]), logits.device), *options.count_penalties)
        if not draws:
            found = vocab_scan(logits, scan.k, blocked=scan.blocked, pick=pick, backend=self._backend)
            return Likeliest(*(part.tolist()[0] for part in found))
        blocked = scan.blocked.clone()
        blocked[list(self.repeated(tokens))] = True
        noisy = logits + options.temperature * self._noise(len(tokens), logits.device)
        ids = vocab_scan(noisy, draws, blocked=self._truncated(logits[0], blocked), backend=self._backend).top_ids
        lse, _, _, picked = vocab_scan(logits, 0, pick=torch.cat([ids, pick], 1), backend=self._backend)
        return Likeliest(float(lse[0]), ids[0].tolist(), picked[0, :draws].tolist(), picked[0, draws:].tolist())

    def _truncated(self, logits: Tensor, blocked: Tensor) -> Tensor:
        """[vocab]: the ``blocked`` tokens, and those beyond ``top_k``, ``top_p`` and ``min_p``."""
        options, k = self._options, self._drawn_from
        shares = (logits.float() / options.temperature).masked_fill(blocked, -torch.inf).softmax(0)
        kept = shares.topk(k).values if k < self._vocab else None
        if options.top_p < 1:
            mass = options.top_p * (1.0 if kept is None else kept.sum())
            if kept is None:  # mostly a few tokens have that mass, and to sort all would take longer than the rest
                kept = shares.topk(_FEW).values
                kept = kept if kept.sum() >= mass else shares.sort(descending=True).values
            kept = kept[kept.cumsum(0) - kept < mass]
        blocked = blocked | (shares < options.min_p * shares.max()) if options.min_p else blocked
        return blocked if kept is None or not len(kept) else blocked | (shares < kept[-1])

    def _draws(self, ids: list[int], logprobs: dict[int, float], length: int, top_p: float) -> dict[int, float]:
        """The tokens within ``top_p``, with the noise that a search would add to each."""
        temperature, peak = self._options.temperature, max(map(logprobs.__getitem__, ids))
        shares = [math.exp((logprobs[token] - peak) / temperature) for token in ids]
        left, draws = top_p * sum(shares) if top_p < 1 else math.inf, {}
        noise = self._noise(length, torch.device("cpu")).numpy()[ids].tolist()
        for token, share, own in zip(ids, shares, noise, strict=True):
            if left <= 0:
                break
            if share >= self._options.min_p:
                draws[token] = logprobs[token] + temperature * own
            left -= share
        return draws

    def _noise(self, length: int, device: torch.device) -> Tensor:
        return gumbel_rows(self._vocab, device)[int(hash_combine(self._task.seed, length + 1, 0)) % OFFSETS]
