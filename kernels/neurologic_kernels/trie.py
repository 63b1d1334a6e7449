"""Trie match: walk the bytes of tokens through an Aho-Corasick automaton.

The automaton reads *symbols*: the UTF-8 bytes of the (case-folded) text, with ``BEFORE`` and ``AFTER`` around
every character that is a word boundary. No UTF-8 text holds those two bytes, so a whole-word phrase is the plain
pattern ``AFTER phrase BEFORE``, and the end of the text is one more ``BEFORE``.

A character can span tokens. Its bytes wait in the *carry* until it is whole:
``payload bits << 4 | (its size - 1) << 2 | bytes still missing``, or 0 between characters.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .backend import use_triton

PAD, BEFORE, AFTER = 0xFD, 0xFE, 0xFF  # PAD leaves every node where it is
AT_END = 1 << 29  # the flag fires only if the text ends here, or a boundary comes next
NEVER = 1 << 30
REPLACEMENT = 0xFFFD  # what invalid UTF-8 reads as
REPLACEMENT_SYMBOLS = 5
CHAR_SYMBOLS = 6  # at most: four bytes and two marks
_BLOCK = 16  # symbols walked before the torch reference drops the tokens that have ended


class TokenText(NamedTuple):
    """A vocabulary as symbols. A token is continuation bytes, then whole characters, then an unfinished one."""

    symbols: Tensor  # [total] uint8. A token that opens with continuation bytes has U+FFFD first, for strays.
    offsets: Tensor  # [vocab + 1] int32, into symbols
    # [vocab, 4] int32: the number of opening continuation bytes; the payload of the first three, left-aligned in
    # 18 bits; the carry after the token, or -1 if it has no other bytes; whether those other bytes are invalid.
    edges: Tensor
    chars: Tensor  # [0x110000] int64: each code point's symbols, first in the lowest byte, filled up with PAD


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
    if use_triton(backend, tokens.device):
        from ._triton import trie as kernels

        return kernels.trie_match(trie, text, node, carry, tokens)
    rows, width = tokens.shape
    match = _walk(trie, text, node.repeat_interleave(width), carry.repeat_interleave(width), tokens.reshape(-1))
    return TrieMatch(*(part.view(rows, width, *part.shape[1:]) for part in match))


def ban_mask(trie: Trie, text: TokenText, node: Tensor, carry: Tensor, *, backend: str = "auto") -> Tensor:
    """[rows, vocab] bool: tokens that fire the trie's one flag, now or at a boundary, or that break the UTF-8."""
    if use_triton(backend, node.device):
        from ._triton import trie as kernels

        return kernels.ban_mask(trie, text, node, carry)
    # Most rows sit in one of a few states, and each state is walked once, which bounds the memory too.
    states, inverse = torch.unique(node.long() << 32 | carry.long(), return_inverse=True)
    vocab = torch.arange(len(text.edges), device=node.device)
    masks = torch.empty(len(states), len(vocab), dtype=torch.bool, device=node.device)
    for part, mask in zip(states.split(8), masks.split(8), strict=True):
        tokens = vocab.expand(len(part), -1)
        match = trie_match(trie, text, (part >> 32).int(), (part & 0xFFFFFFFF).int(), tokens, backend="torch")
        mask.copy_((match.first[..., 0] != NEVER) | match.broken)
    return masks[inverse]


def _walk(trie: Trie, text: TokenText, node: Tensor, carry: Tensor, tokens: Tensor) -> TrieMatch:
    """The torch reference, with one state for each token: all arguments are [n]."""
    device = tokens.device
    edges = text.edges.index_select(0, tokens)
    start, end = text.offsets.index_select(0, tokens), text.offsets.index_select(0, tokens + 1)
    first = torch.full((len(tokens), trie.flags.shape[1]), NEVER, dtype=torch.int32, device=device)
    broken, new_carry = edges[:, 3] != 0, edges[:, 2].clamp(min=0)

    joins = (carry | edges[:, 0]).nonzero()[:, 0]
    if len(joins):
        char, new_carry[joins], stray, invalid = _join(carry[joins], edges[joins])
        broken[joins] |= invalid | stray
        start[joins] += ((edges[joins, 0] > 0) & ~stray) * REPLACEMENT_SYMBOLS
        shifts = 8 * torch.arange(CHAR_SYMBOLS, device=device)[:, None]
        symbols = torch.where(char >= 0, text.chars[char.clamp(min=0)] >> shifts & 0xFF, PAD)
        node[joins] = _feed(trie, node[joins], symbols, first, joins, 0)

    rows, walked = (start < end).nonzero()[:, 0], 0
    while len(rows):
        at, stop = start.index_select(0, rows) + walked, end.index_select(0, rows)
        steps = min(int((stop - at).max()), _BLOCK)
        at = at + torch.arange(steps, dtype=torch.int32, device=device)[:, None]  # [steps, rows]
        symbols = text.symbols.index_select(0, at.clamp(max=len(text.symbols) - 1).view(-1)).view_as(at)
        symbols = symbols.masked_fill_(at >= stop, PAD)
        node.index_copy_(0, rows, _feed(trie, node.index_select(0, rows), symbols, first, rows, CHAR_SYMBOLS + walked))
        rows, walked = rows[at[-1] + 1 < stop], walked + steps

    closed = trie.edges.view(-1).index_select(0, node * trie.edges.shape[1] + trie.classes[BEFORE])
    first.masked_fill_(trie.flags.index_select(0, closed) & (first == NEVER), AT_END)
    return TrieMatch(node, new_carry, first, broken)


def _join(carry: Tensor, edges: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Join a token's opening bytes to the carry: the character that results or -1, the new carry, and two faults."""
    count, bits, tail, _ = edges.unbind(1)
    missing, size = carry & 3, (carry >> 2) & 3
    taken = torch.minimum(count, missing)
    value = (carry >> 4) << 6 * taken | bits >> 6 * (3 - taken)
    left = missing - taken
    whole = (missing > 0) & (left == 0)
    least = torch.where(size == 1, 0x80, torch.where(size == 2, 0x800, 0x10000))
    valid = whole & (value >= least) & (value <= 0x10FFFF) & (value >> 11 != 0x1B)  # the last: surrogates
    invalid = (whole & ~valid) | ((left > 0) & (tail >= 0))
    char = torch.where(valid, value, torch.where(invalid, REPLACEMENT, -1))
    waiting = torch.where(left > 0, value << 4 | size << 2 | left, 0)
    return char, torch.where(tail >= 0, tail, waiting), count > missing, invalid


def _feed(trie: Trie, node: Tensor, symbols: Tensor, first: Tensor, rows: Tensor, offset: int) -> Tensor:
    """Feed ``symbols`` [steps, n] to ``node`` [n], and note in ``first[rows]`` where flags fire."""
    table, columns = trie.edges.view(-1), trie.edges.shape[1]
    path = trie.classes.index_select(0, symbols.view(-1).int()).view(symbols.shape)
    for step in path:
        node = torch.index_select(table, 0, torch.add(step, node, alpha=columns), out=step)
    fired = trie.accepts.index_select(0, path.view(-1)).view_as(path) & (symbols != PAD)
    when, who = fired.nonzero().unbind(1)
    if len(who):
        at = torch.where(trie.flags[path[when, who]], (when + offset).int()[:, None], NEVER)
        first.scatter_reduce_(0, rows[who, None].expand_as(at), at, "amin")
    return node
