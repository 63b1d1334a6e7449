"""Trie match. One lane walks one token; ``..trie`` describes the tables."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import trie as spec
from ..backend import interpreting
from ..trie import TokenText, Trie, TrieMatch
from .common import launch

_PAD = tl.constexpr(spec.PAD)
_BEFORE = tl.constexpr(spec.BEFORE)
_AT_END = tl.constexpr(spec.AT_END)
_NEVER = tl.constexpr(spec.NEVER)
_REPLACEMENT = tl.constexpr(spec.REPLACEMENT)
_REPLACEMENT_SYMBOLS = tl.constexpr(spec.REPLACEMENT_SYMBOLS)
_CHAR_SYMBOLS = tl.constexpr(spec.CHAR_SYMBOLS)


@triton.jit(do_not_specialize=["total", "width", "columns", "n_flags"])
def _trie_kernel(
    classes: tl.tensor, table: tl.tensor, flags: tl.tensor, accepts: tl.tensor,
    symbols: tl.tensor, offsets: tl.tensor, edges: tl.tensor, chars: tl.tensor,
    nodes: tl.tensor, carries: tl.tensor, tokens: tl.tensor,
    out_node: tl.tensor, out_carry: tl.tensor, out_first: tl.tensor, out_broken: tl.tensor,
    total: int, width: int, columns: int, n_flags: int,
    MASK_ONLY: tl.constexpr, BLOCK: tl.constexpr, FLAGS: tl.constexpr,
) -> None:  # fmt: skip
    lane = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    flag = tl.program_id(1) * FLAGS + tl.arange(0, FLAGS)
    live = lane < total
    wanted = live[:, None] & (flag < n_flags)[None, :]
    if MASK_ONLY:  # noqa: SIM108
        token = lane % width
    else:
        token = tl.load(tokens + lane, live, 0)
    node = tl.load(nodes + lane // width, live, 0).to(tl.int64)
    carry = tl.load(carries + lane // width, live, 0)
    count = tl.load(edges + token * 4)
    tail = tl.load(edges + token * 4 + 2)

    # Join the token's opening bytes to the character that waits in the carry.
    missing = carry & 3
    size = (carry >> 2) & 3
    taken = tl.minimum(count, missing)
    value = ((carry >> 4) << (6 * taken)) | (tl.load(edges + token * 4 + 1) >> (6 * (3 - taken)))
    left = missing - taken
    whole = (missing > 0) & (left == 0)
    least = tl.where(size == 1, 0x80, tl.where(size == 2, 0x800, 0x10000))
    valid = whole & (value >= least) & (value <= 0x10FFFF) & ((value >> 11) != 0x1B)
    invalid = (whole & ~valid) | ((left > 0) & (tail >= 0))
    stray = count > missing
    carry = tl.where(tail >= 0, tail, tl.where(left > 0, (value << 4) | (size << 2) | left, 0))
    broken = invalid | stray | (tl.load(edges + token * 4 + 3) != 0)
    joined = live & (valid | invalid)
    char = tl.load(chars + tl.where(valid, value, _REPLACEMENT), joined, 0)

    start = tl.load(offsets + token) + tl.where((count > 0) & ~stray, _REPLACEMENT_SYMBOLS, 0)
    length = tl.where(live, tl.load(offsets + token + 1) - start, 0)
    first = tl.full((BLOCK, FLAGS), _NEVER, tl.int32)
    step = tl.min(tl.where(joined, 0, _CHAR_SYMBOLS))  # the joined character takes the first steps
    steps = _CHAR_SYMBOLS + tl.max(length)
    while step < steps:
        at = tl.zeros((BLOCK,), tl.int32) + (step - _CHAR_SYMBOLS)
        symbol = tl.load(symbols + start + at, (at >= 0) & (at < length), _PAD).to(tl.int32)
        symbol = tl.where(joined & (at < 0), (char & 0xFF).to(tl.int32), symbol)
        char = char >> 8
        node = tl.load(table + node * columns + tl.load(classes + symbol)).to(tl.int64)
        fired = (tl.load(accepts + node) != 0) & (symbol != _PAD)
        hit = tl.load(flags + node[:, None] * n_flags + flag[None, :], wanted & fired[:, None], 0)
        first = tl.where(hit != 0, tl.minimum(first, step), first)
        step += 1

    closed = tl.load(table + node * columns + tl.load(classes + _BEFORE)).to(tl.int64)
    hit = tl.load(flags + closed[:, None] * n_flags + flag[None, :], wanted, 0)
    first = tl.where(hit != 0, tl.minimum(first, _AT_END), first)
    if MASK_ONLY:
        tl.store(out_broken + lane, broken | (tl.min(first, 1) != _NEVER), live)
    else:
        tl.store(out_first + lane[:, None] * n_flags + flag[None, :], first, wanted)
        if tl.program_id(1) == 0:
            tl.store(out_node + lane, node.to(tl.int32), live)
            tl.store(out_carry + lane, carry, live)
            tl.store(out_broken + lane, broken, live)


def _run(trie: Trie, text: TokenText, node: Tensor, carry: Tensor, tokens: Tensor | None, out: TrieMatch) -> None:
    n_flags, total = trie.flags.shape[1], out.broken.numel()
    block = 4096 if interpreting() else 128  # the interpreter pays by the program, a GPU by the register
    flags = 1 if n_flags == 1 else 16
    launch(
        _trie_kernel, (triton.cdiv(total, block), triton.cdiv(n_flags, flags)),
        *trie, *text, node.contiguous(), carry.contiguous(), node if tokens is None else tokens.contiguous(), *out,
        total, out.broken.shape[1], trie.edges.shape[1], n_flags,
        MASK_ONLY=tokens is None, BLOCK=block, FLAGS=flags,
    )  # fmt: skip


def trie_match(trie: Trie, text: TokenText, node: Tensor, carry: Tensor, tokens: Tensor) -> TrieMatch:
    shape = tokens.shape
    first = node.new_empty(*shape, trie.flags.shape[1])
    out = TrieMatch(node.new_empty(shape), node.new_empty(shape), first, node.new_empty(shape, dtype=torch.bool))
    _run(trie, text, node, carry, tokens, out)
    return out


def ban_mask(trie: Trie, text: TokenText, node: Tensor, carry: Tensor) -> Tensor:
    mask = node.new_empty(len(node), len(text.edges), dtype=torch.bool)
    _run(trie, text, node, carry, None, TrieMatch(node, node, node, mask))  # only the mask is written
    return mask
