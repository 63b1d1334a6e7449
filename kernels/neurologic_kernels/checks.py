"""Each op on awkward inputs, for comparing a kernel with its torch reference on the device at hand."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .attention import Context, forked_attention
from .embedding import soft_embedding
from .model_checks import ModelSizes, model_cases
from .scan import vocab_scan
from .select import grouped_topk
from .trie import PAD, REPLACEMENT_SYMBOLS, TokenText, Trie, ban_mask, trie_count

Case = Callable[..., Any]  # takes backend=
_TOLERANCE = {torch.float32: 2e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


class Sizes(NamedTuple):
    """By default small, and no multiple of any tile."""

    rows: int = 43
    vocab: int = 4133
    heads: int = 6
    kv_heads: int = 2
    head_dim: int = 24
    prompt: int = 37
    depth: int = 7
    candidates: int = 301
    beam: int = 5


def cases(device: torch.device, dtype: torch.dtype, sizes: Sizes, seed: int = 0) -> dict[str, Case]:
    """By name, a call of each op on seeded random inputs."""
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(seed)

    def normal(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(shape, generator=generator, device=device).to(dtype)

    def below(high: int, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.randint(high, shape, generator=generator, device=device).to(dtype)

    rows, vocab, heads, kv_heads, dim, prompt, depth, candidates, beam = sizes
    logits, table = 3 * normal(rows, vocab), normal(vocab, heads * dim)
    blocked, pick = below(4, rows, vocab) == 0, below(vocab + 1, rows, 9) - 1
    scores, groups = normal(3, candidates, dtype=torch.float32).round(decimals=1), below(7, 3, candidates)
    scores = scores.masked_fill(below(3, 3, candidates) == 0, -torch.inf)

    # Two prompts, then a pool of ancestors, then the rows' own slots. The first 16 rows share the start of a path.
    pool = normal(2 * prompt + 4 * depth + rows, 2, kv_heads, dim)
    row = torch.arange(rows, device=device)
    length = torch.where(row < 16, depth - below(min(2, depth), rows), below(depth, rows) + 1)
    steps = torch.arange(depth, device=device)
    path = 2 * prompt + 4 * steps + below(4, rows, depth) * (steps > depth // 2)
    path = path.scatter(1, length[:, None] - 1, (len(pool) - rows + row)[:, None])
    spans = (row >= 40) * prompt, (prompt - below(3, rows) * (row >= 16)).clamp(min=0), path, length
    qkv = normal(rows, heads, dim), normal(rows, kv_heads, dim), normal(rows, kv_heads, dim)
    extras: dict[str, Any] = {
        "window": prompt // 2 + 1,
        "softcap": 5.0,
        "bias": normal(heads, prompt + depth, dtype=torch.float32),
    }

    def attention(backend: str, fast: bool = False, reads: bool = False, **options: Any) -> Tensor:
        pool[-rows:] = 0  # so that each back end has to write for itself
        context = Context(*spans, independent=fast, shares=fast)
        key, value = (None, None) if reads else qkv[1:]
        out = forked_attention(qkv[0], key, value, pool, context, scale=dim**-0.5, backend=backend, **options)
        return torch.cat([out.flatten(), pool[-rows:].flatten()])

    trie, text, state = _random_trie(below, rows, vocab, 18)
    bans = trie._replace(flags=trie.flags[:, :1].contiguous())
    return {
        "trie_match": functools.partial(trie_count, trie, text, *state, below(vocab, rows, 2 * beam + 1)),
        "ban_mask": functools.partial(ban_mask, bans, text, *(part[:beam] for part in state)),
        "vocab_scan": functools.partial(vocab_scan, logits, 1, blocked=blocked[0], pick=pick),
        "vocab_scan_topk": functools.partial(vocab_scan, logits, beam, blocked=blocked, pick=pick),
        "forked_attention": attention,
        "forked_attention_extras": functools.partial(attention, **extras),
        "shared_attention": functools.partial(attention, fast=True),
        "shared_attention_extras": functools.partial(attention, fast=True, **extras),
        "shared_attention_reads": functools.partial(attention, fast=True, reads=True),
        "soft_embedding": functools.partial(soft_embedding, logits, table, 0.7),
        "grouped_topk": functools.partial(grouped_topk, scores, groups, 4 * beam),
    }


def _random_trie(
    below: Callable[..., Tensor], rows: int, vocab: int, n_flags: int
) -> tuple[Trie, TokenText, tuple[Tensor, Tensor]]:
    """Tables of no real phrases, but of the right form, with characters that span tokens."""
    int32, nodes, columns = torch.int32, 97, 11
    classes = below(columns, 256, dtype=int32)
    index = torch.arange(nodes, dtype=int32, device=classes.device)[:, None]
    classes[PAD] = columns
    flags = below(60, nodes, n_flags) == 0
    trie = Trie(classes, torch.cat([below(nodes, nodes, columns, dtype=int32), index], 1), flags, flags.any(1))

    def carries(n: int) -> Tensor:
        size = below(3, n) + 1
        return (below(2, n) * (below(5, n) << 4 | size << 2 | size)).to(int32)

    opening = below(5, vocab) * (below(4, vocab) == 0)
    tail = torch.where((opening > 0) & (below(2, vocab) == 0), -1, carries(vocab))
    edges = torch.stack([opening, below(1 << 18, vocab), tail, below(30, vocab) == 0], 1).to(int32)
    stride = 24  # room for the longest token, so that the size of the table is known without reading it
    lengths = below(stride - REPLACEMENT_SYMBOLS, vocab) ** 3 // 324 + REPLACEMENT_SYMBOLS * (opening > 0)
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).to(int32)
    long = ~(below(vocab, 0x110000) << 8 | below(9, 0x110000) + 7)
    chars = torch.where(below(4, 0x110000) == 0, long, below(1 << 48, 0x110000))
    text = TokenText(below(256, vocab * stride, dtype=torch.uint8), offsets, edges, chars)
    return trie, text, (below(nodes, rows, dtype=int32), carries(rows))


def _tensors(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else [one for part in result for one in _tensors(part)]


def compare(name: str, case: Case, dtype: torch.dtype, backend: str = "triton") -> None:
    """Raises AssertionError, naming the op, unless the kernel's result is the torch reference's."""
    tolerance = _TOLERANCE[dtype]
    results = case(backend=backend), case(backend="torch")
    for ours, theirs in zip(*map(_tensors, results), strict=True):
        limit = tolerance if theirs.is_floating_point() else 0
        torch.testing.assert_close(ours, theirs, atol=limit, rtol=limit, msg=lambda text: f"{name} in {dtype}: {text}")


def check_kernels(
    device: torch.device, dtype: torch.dtype, sizes: Sizes | None = None, backend: str = "triton"
) -> None:
    for name, case in cases(device, dtype, sizes or Sizes()).items():
        compare(name, case, dtype, backend)


def check_native_kernels() -> None:
    """The vector code, which differs between processors. It takes a few milliseconds."""
    for name, case in model_cases(ModelSizes()).items():
        compare(name, case, torch.float32, "native")
