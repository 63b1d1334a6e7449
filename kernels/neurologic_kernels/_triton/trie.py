"""Trie match. One lane walks one token; ``..trie`` describes the tables."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import trie as reference
from ..backend import interpreting
from ..trie import TokenText, Trie, TrieMatch
from .common import kernel, launch

AT_END = tl.constexpr(reference.AT_END)
NEVER = tl.constexpr(reference.NEVER)
_PAD = tl.constexpr(reference.PAD)
_BEFORE = tl.constexpr(reference.BEFORE)
_REPLACEMENT = tl.constexpr(reference.REPLACEMENT)
_REPLACEMENT_SYMBOLS = tl.constexpr(reference.REPLACEMENT_SYMBOLS)
_CHAR_SYMBOLS = tl.constexpr(reference.CHAR_SYMBOLS)


@triton.jit
def join(edges: tl.tensor, carry: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Join a token's opening bytes to the carry: the character or -1, the new carry, symbols to skip, and any fault."""
    count = tl.load(edges + token * 4)
    tail = tl.load(edges + token * 4 + 2)
    missing = carry & 3
    size = (carry >> 2) & 3
    taken = tl.minimum(count, missing)
    value = ((carry >> 4) << (6 * taken)) | (tl.load(edges + token * 4 + 1) >> (6 * (3 - taken)))
    left = missing - taken
    whole = (missing > 0) & (left == 0)
    minimum = tl.where(size == 1, 0x80, tl.where(size == 2, 0x800, 0x10000))
    valid = whole & (value >= minimum) & (value <= 0x10FFFF) & ((value >> 11) != 0x1B)
    invalid = (whole & ~valid) | ((left > 0) & (tail >= 0))
    stray = count > missing
    carry = tl.where(tail >= 0, tail, tl.where(left > 0, (value << 4) | (size << 2) | left, 0))
    broken = invalid | stray | (tl.load(edges + token * 4 + 3) != 0)
    char = tl.where(valid, value, tl.where(invalid, _REPLACEMENT, -1))
    return char, carry, tl.where((count > 0) & ~stray, _REPLACEMENT_SYMBOLS, 0), broken


@triton.jit
def walk(
    trie: tl.tensor, text: tl.tensor, columns: int, n_flags: int,
    node: tl.tensor, carry: tl.tensor, token: tl.tensor, live: tl.tensor, flag: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The node after each token [lanes], and ``first`` and the counts of ``flag`` [lanes, flags]."""
    point, _, skipped, _ = join(text.edges, carry, token)
    char = tl.load(text.chars + point, live & (point >= 0), 0)
    size = tl.where(live & (point >= 0), tl.where(char < 0, ~char & 0xFF, _CHAR_SYMBOLS), 0).to(tl.int32)
    start = tl.load(text.offsets + token) + skipped
    steps = size + tl.where(live, tl.load(text.offsets + token + 1) - start, 0)
    shift = tl.maximum(_CHAR_SYMBOLS - size, 0)
    wanted = live[:, None] & (flag < n_flags)[None, :]
    first = tl.where(wanted, NEVER, NEVER)
    count = tl.where(wanted, 0, 0)
    node = node.to(tl.int64)
    step, maximum = 0, tl.max(steps)
    while step < maximum:  # the joined character takes the first steps
        packed = (step < size) & (char >= 0)
        at = tl.where(step < size, (~char >> 8) + step, start + (step - size))
        symbol = tl.load(text.symbols + at, (step < steps) & ~packed, _PAD).to(tl.int32)
        symbol = tl.where(packed, (char & 0xFF).to(tl.int32), symbol)
        char = tl.where(packed, char >> 8, char)
        node = tl.load(trie.edges + node * columns + tl.load(trie.classes + symbol)).to(tl.int64)
        fired = (tl.load(trie.accepts + node) != 0) & (symbol != _PAD)
        hit = tl.load(trie.flags + node[:, None] * n_flags + flag[None, :], wanted & fired[:, None], 0) != 0
        first = tl.where(hit, tl.minimum(first, (step + shift)[:, None]), first)
        count += tl.where(hit, 2, 0)
        step += 1
    closed = tl.load(trie.edges + node * columns + tl.load(trie.classes + _BEFORE)).to(tl.int64)
    closes = tl.load(trie.flags + closed[:, None] * n_flags + flag[None, :], wanted, 0) != 0
    return node.to(tl.int32), tl.where(closes, tl.minimum(first, AT_END), first), count + closes.to(tl.int32)


@kernel
def _trie_kernel(
    nodes: tl.tensor, carries: tl.tensor, tokens: tl.tensor, trie: tl.tensor, text: tl.tensor, out: tl.tensor,
    out_counts: tl.tensor, total: int, width: int, columns: int, n_flags: int,
    MASK_ONLY: tl.constexpr, BLOCK: tl.constexpr, FLAGS: tl.constexpr,
) -> None:  # fmt: skip
    lane = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    flag = tl.program_id(1) * FLAGS + tl.arange(0, FLAGS)
    live = lane < total
    if MASK_ONLY:  # noqa: SIM108
        token = lane % width
    else:
        token = tl.load(tokens + lane, live, 0)
    carry = tl.load(carries + lane // width, live, 0)
    node = tl.load(nodes + lane // width, live, 0)
    node, first, count = walk(trie, text, columns, n_flags, node, carry, token, live, flag)
    _, carry, _, broken = join(text.edges, carry, token)
    if MASK_ONLY:
        tl.store(out.broken + lane, broken | (tl.min(first, 1) != NEVER), live)
    else:
        cell, wanted = lane[:, None] * n_flags + flag[None, :], live[:, None] & (flag < n_flags)[None, :]
        tl.store(out.first + cell, first, wanted)
        tl.store(out_counts + cell, count, wanted)
        if tl.program_id(1) == 0:
            tl.store(out.node + lane, node, live)
            tl.store(out.carry + lane, carry, live)
            tl.store(out.broken + lane, broken, live)


def _run(
    trie: Trie, text: TokenText, node: Tensor, carry: Tensor, tokens: Tensor | None, out: TrieMatch, counts: Tensor
) -> None:
    n_flags, total = trie.flags.shape[1], out.broken.numel()
    block = 4096 if interpreting() else 128  # the interpreter pays by the program, a GPU by the register
    flags = 1 if n_flags == 1 else 16
    launch(
        _trie_kernel, (triton.cdiv(total, block), triton.cdiv(n_flags, flags)),
        node.contiguous(), carry.contiguous(), node if tokens is None else tokens.contiguous(), trie, text, out, counts,
        total, out.broken.shape[1], trie.edges.shape[1], n_flags,
        MASK_ONLY=tokens is None, BLOCK=block, FLAGS=flags,
    )  # fmt: skip


def trie_count(trie: Trie, text: TokenText, node: Tensor, carry: Tensor, tokens: Tensor) -> tuple[TrieMatch, Tensor]:
    shape = tokens.shape
    first = node.new_empty(*shape, trie.flags.shape[1])
    out = TrieMatch(node.new_empty(shape), node.new_empty(shape), first, node.new_empty(shape, dtype=torch.bool))
    counts = torch.empty_like(first, dtype=torch.int16)
    _run(trie, text, node, carry, tokens, out, counts)
    return out, counts


def ban_mask(trie: Trie, text: TokenText, node: Tensor, carry: Tensor) -> Tensor:
    mask = node.new_empty(len(node), len(text.edges), dtype=torch.bool)
    _run(trie, text, node, carry, None, TrieMatch(node, node, node, mask), node)  # only the mask is written
    return mask
