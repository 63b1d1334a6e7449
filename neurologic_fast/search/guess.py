"""One scan for all the texts whose tokens the host chooses, and a guess at what it will choose. N texts."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from neurologic_kernels import vocab_scan
from neurologic_kernels.constants import GUESSES, MAX_POPS, OFFSETS

from ..common.tensors import upload
from ..runtime.families import Family
from ..runtime.runner import ModelRunner
from .noise import gumbel_rows, hash_combine
from .penalties import penalize_repeats
from .task import Task


class Likeliest(NamedTuple):
    """A row of a ``Scan``, on the host."""

    lse: float  # after a penalty it says only whether the logits were finite
    top_ids: list[int]
    top_logprobs: list[float]
    picked: list[float]


@dataclass(eq=False)
class ScanRequest:
    """The ``vocab_scan`` that a strategy will make of one text's logits, after the task's repetition penalty."""

    k: int
    blocked: Tensor  # [vocab]
    named: Sequence[int]
    wanted: int  # so many of the first of those belong to phrases
    found: Likeliest | None = None  # if the engine has made it already


class TextScan(NamedTuple):
    task: Task
    text: tuple[int, ...]
    scan: ScanRequest


class Inputs(NamedTuple):
    """[N, ...]. Tokens are filled up with -1."""

    pick: Tensor
    wanted: Tensor
    drawn_from: Tensor  # 1 without sampling
    noise: Tensor  # its row of ``gumbel_rows``
    temperature: Tensor
    top_p: Tensor
    penalty: Tensor
    seen: Tensor  # no columns unless there is a penalty


class Scanned(NamedTuple):
    guesses: Tensor  # [N, GUESSES]: the model's own choice, and then the likeliest other tokens of phrases
    # [N, any]: the guesses and then the Scan, for one copy to the host. float32 holds any token id exactly.
    packed: Tensor


def own_choice(task: Task, model: Family) -> ScanRequest:
    """For a strategy that makes its scans itself. This one only serves the guess."""
    k = min(task.options.top_k or MAX_POPS, MAX_POPS, model.vocab) if task.options.do_sample else 1
    return ScanRequest(k, _nothing_blocked(model.vocab, model.device), (), 0)


@functools.cache
def _nothing_blocked(vocab: int, device: torch.device) -> Tensor:
    return torch.zeros(vocab, dtype=torch.bool, device=device)


def token_scores(
    logits: Tensor, tokens: Sequence[int], alternatives: Sequence[int], likeliest: int, runner: ModelRunner
) -> list[list[Any]]:
    """For each row: the log-probabilities of its token and of the ``alternatives``, then pairs for the likeliest."""
    picks = upload(torch.tensor([[token, *alternatives] for token in tokens]), logits.device)
    scan = vocab_scan(logits, likeliest, pick=picks, backend=runner.backend)
    scan = runner.checkpoint()(scan)
    rows = zip(scan.picked.tolist(), scan.top_ids.tolist(), scan.top_logprobs.tolist(), strict=True)
    return [[*picked, *zip(ids, logprobs, strict=True)] for picked, ids, logprobs in rows]


def scan_together(logits: Tensor, text_scans: Sequence[TextScan], backend: str) -> Scanned:
    masks = [one.scan.blocked for one in text_scans]
    blocked = masks[0] if all(mask is masks[0] for mask in masks) else torch.stack(masks)
    inputs, k = Inputs(*upload_together(_inputs(text_scans), logits.device)), max(one.scan.k for one in text_scans)
    sampled = any(one.task.options.do_sample for one in text_scans)
    gumbel = gumbel_rows(logits.shape[1], logits.device) if sampled else None
    if backend == "triton":
        from .fused.guess import scan_and_guess as fused  # it imports triton

        return Scanned(*fused(logits, k, blocked, inputs, gumbel))
    return scan_and_guess(logits, k, blocked, inputs, gumbel)


def scan_and_guess(logits: Tensor, k: int, blocked: Tensor, inputs: Inputs, gumbel: Tensor | None) -> Scanned:
    if inputs.seen.shape[1]:
        logits = penalize_repeats(logits, inputs.seen, inputs.penalty[:, None], on_logits=True)
    scan = vocab_scan(logits, k, blocked=blocked, pick=inputs.pick, backend="torch")
    ids, temperature = scan.top_ids.clamp(min=0), inputs.temperature[:, None]
    values = scan.top_logprobs.masked_fill(_beyond(ids, inputs.drawn_from), -torch.inf)
    if gumbel is not None:
        shares = (values / temperature).softmax(1)
        values = values.masked_fill(shares.cumsum(1) - shares >= inputs.top_p[:, None], -torch.inf)
        values = values + temperature * gumbel[inputs.noise[:, None], ids]
    guesses = [ids.gather(1, values.argmax(1, keepdim=True))]
    others = scan.picked.masked_fill(_beyond(inputs.pick, inputs.wanted), -torch.inf)
    while len(guesses) < GUESSES:
        others = others.masked_fill(inputs.pick == guesses[-1], -torch.inf)
        best, column = others.max(1, keepdim=True)
        guesses.append(torch.where(best > -torch.inf, inputs.pick.gather(1, column), guesses[0]))
    return Scanned(torch.cat(guesses, 1), torch.cat([*guesses, scan.lse[:, None], *scan[1:]], 1))


def deliver(packed: Tensor, text_scans: Sequence[TextScan]) -> list[int]:
    """Answer each ``ScanRequest`` from ``packed``, which is on the host by now. Returns the guesses, end to end."""
    k = max(one.scan.k for one in text_scans)
    guesses, lse, ids, top, picked = np.split(packed.numpy(), np.cumsum([GUESSES, 1, k, k]), 1)
    for row, (_, _, scan) in enumerate(text_scans):
        best = ids[row, : scan.k].astype(int).tolist(), top[row, : scan.k].tolist()
        scan.found = Likeliest(float(lse[row, 0]), *best, picked[row, : len(scan.named)].tolist())
    return guesses.astype(int).ravel().tolist()


def upload_together(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """In one copy, which waits for nothing. Each starts at a multiple of 16 bytes, as the kernels expect."""
    if device.type == "cpu":
        return [torch.from_numpy(one.copy()) for one in arrays]
    starts = np.cumsum([0, *(-(-one.nbytes // 16) * 16 for one in arrays)]).tolist()
    whole = np.zeros(starts[-1], np.uint8)
    for one, start in zip(arrays, starts, strict=False):
        whole[start : start + one.nbytes] = one.ravel().view(np.uint8)
    sent = torch.from_numpy(whole)
    sent = (sent.pin_memory() if device.type == "cuda" else sent).to(device, non_blocking=True)
    return [
        sent[start : start + one.nbytes].view(getattr(torch, one.dtype.name)).view(one.shape)
        for one, start in zip(arrays, starts, strict=False)
    ]


def _beyond(like: Tensor, counts: Tensor) -> Tensor:
    return torch.arange(like.shape[1], device=like.device) >= counts[:, None]


def _inputs(text_scans: Sequence[TextScan]) -> list[np.ndarray]:
    whole, real = [], []
    for task, text, scan in text_scans:
        o = task.options
        noise = hash_combine(task.seed, len(text) + 1, 0) % OFFSETS if o.do_sample else 0
        whole.append((scan.wanted, min(o.top_k or scan.k, scan.k) if o.do_sample else 1, noise))
        real.append((o.temperature, o.top_p if o.top_p < 1 else np.inf, o.repetition_penalty))
    penalizes = any(task.options.repetition_penalty != 1 for task, _, _ in text_scans)
    seen = [[*task.prompt, *text] if penalizes else [] for task, text, _ in text_scans]
    pick = _padded([[*scan.named] or [-1] for _, _, scan in text_scans])
    return [pick, *np.array(whole, np.int64).T, *np.array(real, np.float32).T, _padded(seen)]


def _padded(rows: list[list[int]]) -> np.ndarray:
    table = np.full((len(rows), max(map(len, rows))), -1, np.int64)
    for target, row in zip(table, rows, strict=True):
        target[: len(row)] = row
    return table
