"""The search's own ops. Like those of neurologic_kernels, each gives the same result on either back end."""

import torch
from torch import Tensor

from neurologic_kernels import Scan, vocab_scan

from ..common.tensors import rows_of, tree_map
from ..constraints.matching import BatchMatcher, BatchState


def among(tokens: Tensor, others: Tensor) -> Tensor:
    """Whether each of ``tokens`` [rows, n] is in its row of ``others`` [rows, m]."""
    return (tokens[:, :, None] == others[:, None, :]).any(2)


def trim_padding(tokens: Tensor, alive: Tensor, backend: str) -> Tensor:
    """Drop the columns of ``tokens`` [rows, n] that are -1 in every live row, where seeing which costs no wait."""
    return tokens if backend == "triton" else tokens[:, ((tokens >= 0) & alive[:, None]).any(0)]


def legal_topk(
    logits: Tensor,
    k: int,
    blocked: Tensor,
    forbidden: Tensor,
    pick: Tensor | None,
    matcher: BatchMatcher | None,
    match: BatchState,
    backend: str,
    wide: int = 0,
) -> Scan:
    """``vocab_scan`` without the tokens that are ``blocked`` [vocab], ``forbidden`` [rows, any] or banned."""
    vocab = logits.shape[1]
    if backend == "triton" or 8 * k > vocab > 1024:
        mask = torch.zeros(len(logits), vocab + 1, dtype=torch.bool, device=logits.device)
        mask = mask.scatter_(1, forbidden % (vocab + 1), True)[:, :vocab] | blocked
        if matcher and len(logits):
            banned = matcher.banned(tree_map(lambda x: x[None], match))[0, :, :vocab]
            mask[:, : banned.shape[1]] |= banned
        return vocab_scan(logits, k, blocked=mask, pick=pick, backend=backend)

    # Walking the whole vocabulary would cost a CPU as much as the model does. Look at a few more tokens than are
    # needed, and at many more only in the rows where too few of them pass.
    wide = wide or k + 4 + k // 4
    scan = vocab_scan(logits, min(wide, vocab), blocked=blocked, pick=pick, backend=backend)
    out = among(scan.top_ids, forbidden) | (scan.top_ids < 0)
    if matcher and len(logits):
        out |= matcher.banned(tree_map(lambda x: x[None], match), scan.top_ids.clamp(min=0)[None])[0]
    order = out.argsort(dim=1, stable=True)[:, :k]
    gap = out.gather(1, order)
    ids = scan.top_ids.gather(1, order).masked_fill_(gap, -1)
    logprobs = scan.top_logprobs.gather(1, order).masked_fill_(gap, -torch.inf)
    short = (gap[:, -1] & (scan.top_ids[:, -1] >= 0)).nonzero()[:, 0]
    if len(short) and wide < vocab:
        logits, forbidden, match = rows_of((logits, forbidden, match), short)
        more = legal_topk(logits, k, blocked, forbidden, None, matcher, match, backend, 8 * wide)
        ids[short], logprobs[short] = more.top_ids, more.top_logprobs
    return Scan(scan.lse, ids, logprobs, scan.picked)
