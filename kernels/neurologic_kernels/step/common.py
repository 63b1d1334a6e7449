"""What the step's kernels share."""

import triton
import triton.language as tl

from .. import constants
from ..building_blocks import walk

_OFFERED = tl.constexpr(constants.OFFERED)
_PRIME, _SALT, _OFFSETS = tl.constexpr(constants.PRIME), tl.constexpr(constants.SALT), tl.constexpr(constants.OFFSETS)
_MULTIPLIERS = tl.constexpr(constants.MULTIPLIERS)


@triton.jit
def _hashed(key: tl.tensor, part: tl.tensor) -> tl.tensor:
    key = (key + part + _SALT) % _PRIME
    for at in tl.static_range(2):
        key = (key ^ (key >> 15)) * _MULTIPLIERS[at] % _PRIME
    return key


@triton.jit
def noise_row(gumbel: tl.tensor, seed: tl.tensor, written: tl.tensor, beam: tl.tensor) -> tl.tensor:
    """Where the noise of token 0 lies, for the draw of a beam's token number ``written``."""
    return gumbel + _hashed(_hashed(seed, written), beam) % _OFFSETS


@triton.jit
def fired(automaton: tl.tensor, node: tl.tensor, carry: tl.tensor, token: tl.tensor, live: tl.tensor) -> tl.tensor:
    """``walk`` in an automaton with one flag: the new node [lanes], and where the flag first fired [lanes]."""
    trie, text = automaton.trie, automaton.text
    node, first, _ = walk(trie, text, automaton.pitch // 2, 1, node, carry, token, live, tl.arange(0, 1))
    return node, tl.reshape(first, node.shape)


@triton.jit
def among(tokens: tl.tensor, ids: tl.tensor, count: int) -> tl.tensor:
    """Whether each token is one of a few ids."""
    found, at = tokens != tokens, 0
    while at < count:
        found, at = found | (tokens == tl.load(ids + at)), at + 1
    return found


@triton.jit
def gather_columns(x: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """It gathers in one dimension, since in two, triton 3.6 fails to compile some pairs of shapes."""
    places = tl.arange(0, x.shape[0])[:, None] * x.shape[1] + columns.to(tl.int32)
    return tl.reshape(tl.gather(tl.reshape(x, (x.numel,)), tl.reshape(places, (places.numel,)), 0), columns.shape)


@triton.jit
def before(x: tl.tensor) -> tl.tensor:
    """[rows, n], each moved one place on. The first stays."""
    return tl.gather(x, tl.broadcast_to(tl.maximum(tl.arange(0, x.shape[1]) - 1, 0)[None, :], x.shape), 1)


@triton.jit
def wanted(met: tl.tensor, follows: tl.tensor, clause: tl.tensor, weight: tl.tensor, length: tl.tensor) -> tl.tensor:
    """BatchMatcher.wanted. The first two are [rows, clauses], and the others [rows, spellings]."""
    offered = (~met & ((before(met.to(tl.int32)) != 0) | ~follows)).to(tl.int32)
    offered = tl.where(tl.cumsum(offered, 1) <= _OFFERED, offered, 0)
    return ((gather_columns(offered, clause) != 0) | (weight > 0)) & (length > 0)


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return tl.exp(exponent * tl.log(base.to(tl.float32)))


@triton.jit
def copy_rows(target: tl.tensor, source: tl.tensor, to: tl.tensor, row: tl.tensor, mask: tl.tensor, width: int) -> None:
    """Rows ``row`` of ``source`` [any, width] become rows ``to`` of ``target``."""
    done = 0
    while done < width:
        at = done + tl.arange(0, 32)[None, :]
        cell = mask[:, None] & (at < width)
        tl.store(target + to[:, None] * width + at, tl.load(source + row[:, None] * width + at, cell), cell)
        done += 32


@triton.jit
def copy_text(
    target: tl.tensor, source: tl.tensor, to: tl.tensor, row: tl.tensor, mask: tl.tensor, width: int,
    place: tl.tensor, token: tl.tensor, logprob: tl.tensor,
) -> None:  # fmt: skip
    """The same for ``tokens`` and ``token_logprobs``, with one more token at ``place``."""
    done = 0
    while done < width:
        at = done + tl.arange(0, 32)[None, :]
        cell, old, new = mask[:, None] & (at < width), row[:, None] * width + at, to[:, None] * width + at
        tl.store(target.tokens + new, tl.where(at == place, token[:, None], tl.load(source.tokens + old, cell)), cell)
        logprobs = tl.where(at == place, logprob[:, None], tl.load(source.token_logprobs + old, cell))
        tl.store(target.token_logprobs + new, logprobs, cell)
        done += 32
