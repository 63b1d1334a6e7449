"""Trie match: walk the bytes of tokens through an Aho-Corasick automaton.

The automaton reads *symbols*: the UTF-8 bytes of the (case-folded) text, with ``BEFORE`` and ``AFTER`` around
every character that is a word boundary. No UTF-8 text holds those two bytes, so a whole-word phrase is the plain
pattern ``AFTER phrase BEFORE``, and the end of the text is one more ``BEFORE``. The tables may add other marks.

A character can span tokens. Its bytes wait in the *carry* until it is whole:
``payload bits << 4 | (its size - 1) << 2 | bytes still missing``, or 0 between characters.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from . import native
from .backend import use_native, use_triton

PAD, BEFORE, AFTER = 0xFD, 0xFE, 0xFF  # PAD leaves every node where it is
AT_END = 1 << 29  # the flag fires only if the text ends here, or a boundary comes next
NEVER = 1 << 30
REPLACEMENT = 0xFFFD  # what invalid UTF-8 reads as
REPLACEMENT_SYMBOLS = 5
CHAR_SYMBOLS = 6  # four bytes and two marks. A character that reads as several may take more.
_BLOCK = 32  # symbols walked before the torch reference drops the tokens that have ended


class TokenText(NamedTuple):
    """A vocabulary as symbols. A token is continuation bytes, then whole characters, then an unfinished one."""

    symbols: Tensor  # [total] uint8. A token that opens with continuation bytes has U+FFFD first, for strays.
    offsets: Tensor  # [vocab + 1] int32, into symbols
    # [vocab, 4] int32: the number of opening continuation bytes; the payload of the first three, left-aligned in
    # 18 bits; the carry after the token, or -1 if it has no other bytes; whether those other bytes are invalid.
    edges: Tensor
    # [0x110000] int64: each code point's symbols, first in the lowest byte, filled up with PAD. For one with more than
    # CHAR_SYMBOLS, ~(their offset in symbols << 8 | their number).
    chars: Tensor


class Trie(NamedTuple):
    """An automaton with its failure links resolved, so that a symbol costs one lookup."""

    classes: Tensor  # [256] int32: symbol -> column
    edges: Tensor  # [nodes, columns] int32
    flags: Tensor  # [nodes, flags] bool: what has matched on reaching a node
    accepts: Tensor  # [nodes] bool: any flag


class TrieMatch(NamedTuple):
    node: Tensor  # [rows, tokens] int32
    carry: Tensor  # [rows, tokens] int32
    first: Tensor  # [rows, tokens, flags] int32: the first symbol of the token to fire each flag, AT_END or NEVER
    broken: Tensor  # [rows, tokens] bool: the token made the text invalid UTF-8


def trie_match(
    trie: Trie, text: TokenText, node: Tensor, carry: Tensor, tokens: Tensor, *, backend: str = "auto"
) -> TrieMatch:
    """Advance each row's state (``node`` and ``carry``, [rows] int32) by each of its ``tokens`` [rows, tokens]."""
    return trie_count(trie, text, node, carry, tokens, backend=backend)[0]


def trie_count(
    trie: Trie, text: TokenText, node: Tensor, carry: Tensor, tokens: Tensor, *, backend: str = "auto"
) -> tuple[TrieMatch, Tensor]:
    """Also [rows, tokens, flags] int16: twice the times that each flag fired, plus 1 if it would at a boundary."""
    if use_triton(backend, tokens.device):
        from ._triton import trie as kernels

        return kernels.trie_count(trie, text, node, carry, tokens)
    if use_native(backend, tokens.device):
        *match, counts = native.kernels().trie_count(trie, text, node.int(), carry.int(), tokens.long())
        return TrieMatch(*match), counts
    rows, width = tokens.shape
    parts = _walk(trie, text, node.repeat_interleave(width), carry.repeat_interleave(width), tokens.reshape(-1))
    *match, counts = (part.view(rows, width, *part.shape[1:]) for part in parts)
    return TrieMatch(*match), counts


def ban_mask(trie: Trie, text: TokenText, node: Tensor, carry: Tensor, *, backend: str = "auto") -> Tensor:
    """[rows, vocab] bool: tokens that fire the trie's one flag, now or at a boundary, or that break the UTF-8."""
    if use_triton(backend, node.device):
        from ._triton import trie as kernels

        return kernels.ban_mask(trie, text, node, carry)
    if use_native(backend, node.device):
        return native.kernels().ban_mask(trie, text, node.int(), carry.int())
    # Most rows sit in one of a few states, and each state is walked once, which bounds the memory too.
    states, inverse = torch.unique(node.long() << 32 | carry.long(), return_inverse=True)
    vocab = torch.arange(len(text.edges), device=node.device)
    masks = torch.empty(len(states), len(vocab), dtype=torch.bool, device=node.device)
    for part, mask in zip(states.split(8), masks.split(8), strict=True):
        tokens = vocab.expand(len(part), -1)
        match = trie_match(trie, text, (part >> 32).int(), (part & 0xFFFFFFFF).int(), tokens, backend="torch")
        mask.copy_((match.first[..., 0] != NEVER) | match.broken)
    return masks[inverse]


def _walk(trie: Trie, text: TokenText, node: Tensor, carry: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
    """The torch reference, with one state for each token: all arguments are [n]."""
    device = tokens.device
    edges = text.edges.index_select(0, tokens)
    start, end = text.offsets.index_select(0, tokens), text.offsets.index_select(0, tokens + 1)
    first = torch.full((len(tokens), trie.flags.shape[1]), NEVER, dtype=torch.int32, device=device)
    fired = first, torch.zeros_like(first, dtype=torch.int16)
    place = torch.full_like(start, CHAR_SYMBOLS)  # of the token's own first symbol
    broken, new_carry = edges[:, 3] != 0, edges[:, 2].clamp(min=0)

    joins = (carry | edges[:, 0]).nonzero()[:, 0]
    if len(joins):
        char, new_carry[joins], stray, invalid = _join(carry[joins], edges[joins])
        broken[joins] |= invalid | stray
        start[joins] += ((edges[joins, 0] > 0) & ~stray) * REPLACEMENT_SYMBOLS
        packed = text.chars[char.clamp(min=0)]
        size = torch.where(char < 0, 0, torch.where(packed < 0, ~packed & 0xFF, CHAR_SYMBOLS))
        at = torch.arange(max(1, int(size.max())), device=device)[:, None]
        long = text.symbols[((~packed >> 8) + at).clamp_(0, len(text.symbols) - 1)]
        symbols = torch.where(packed < 0, long, packed >> 8 * at.clamp(max=7) & 0xFF).masked_fill_(at >= size, PAD)
        node[joins] = _feed(trie, node[joins], symbols, fired, joins, place * 0)
        place[joins] = size.clamp(min=CHAR_SYMBOLS).int()

    rows, walked = (start < end).nonzero()[:, 0], 0
    while len(rows):
        at, stop = start.index_select(0, rows) + walked, end.index_select(0, rows)
        steps = min(int((stop - at).max()), _BLOCK)
        at = at + torch.arange(steps, dtype=torch.int32, device=device)[:, None]  # [steps, rows]
        symbols = text.symbols.index_select(0, at.clamp(max=len(text.symbols) - 1).view(-1)).view_as(at)
        symbols = symbols.masked_fill_(at >= stop, PAD)
        node.index_copy_(0, rows, _feed(trie, node.index_select(0, rows), symbols, fired, rows, place + walked))
        rows, walked = rows[at[-1] + 1 < stop], walked + steps

    closed = trie.edges.view(-1).index_select(0, node * trie.edges.shape[1] + trie.classes[BEFORE])
    closes = trie.flags.index_select(0, closed)
    return node, new_carry, first.masked_fill_(closes & (first == NEVER), AT_END), broken, fired[1].add_(closes)


def _join(carry: Tensor, edges: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Join a token's opening bytes to the carry: the character that results or -1, the new carry, and two faults."""
    count, bits, tail, _ = edges.unbind(1)
    missing, size = carry & 3, (carry >> 2) & 3
    taken = torch.minimum(count, missing)
    value = (carry >> 4) << 6 * taken | bits >> 6 * (3 - taken)
    left = missing - taken
    whole = (missing > 0) & (left == 0)
    minimum = torch.where(size == 1, 0x80, torch.where(size == 2, 0x800, 0x10000))
    valid = whole & (value >= minimum) & (value <= 0x10FFFF) & (value >> 11 != 0x1B)  # the last: surrogates
    invalid = (whole & ~valid) | ((left > 0) & (tail >= 0))
    char = torch.where(valid, value, torch.where(invalid, REPLACEMENT, -1))
    waiting = torch.where(left > 0, value << 4 | size << 2 | left, 0)
    return char, torch.where(tail >= 0, tail, waiting), count > missing, invalid


def _feed(
    trie: Trie, node: Tensor, symbols: Tensor, fired: tuple[Tensor, Tensor], rows: Tensor, place: Tensor
) -> Tensor:
    """Feed ``symbols`` [steps, n] to ``node`` [n], and note at ``rows`` where flags first fire, and how often."""
    table, columns = trie.edges.view(-1), trie.edges.shape[1]
    path = trie.classes.index_select(0, symbols.view(-1).int()).view(symbols.shape)
    for step in path:
        node = torch.index_select(table, 0, torch.add(step, node, alpha=columns), out=step)
    when, who = (trie.accepts.index_select(0, path.view(-1)).view_as(path) & (symbols != PAD)).nonzero().unbind(1)
    if len(who):
        flags, who = trie.flags[path[when, who]], rows[who]
        at = torch.where(flags, (when + place[who]).int()[:, None], NEVER)
        fired[0].scatter_reduce_(0, who[:, None].expand_as(at), at, "amin")
        fired[1].index_add_(0, who, 2 * flags.short())
    return node
