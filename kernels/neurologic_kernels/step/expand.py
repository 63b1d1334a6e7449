"""Expand: the constraint tokens, one pass over the logits, and a shortlist. Only tokens that reach it meet the bans."""

import triton
import triton.language as tl

from .. import constants
from ..building_blocks import NEVER, join, kernel, merged, normaliser, own_rows, pop
from .common import among, fired, wanted

_BATCH, _GRAMS, _STOP = tl.constexpr(16), tl.constexpr(32), tl.constexpr(constants.STOP)


@kernel
def required_kernel(
    length: tl.tensor, minimum: tl.tensor, match: tl.tensor, tables: tl.tensor, following: tl.tensor, out: tl.tensor,
    offer: tl.tensor, faulty: tl.tensor, rows: int, beams: int, clauses: int, n_spellings: int, longest: int, n: int,
    width: int, ROWS: tl.constexpr, CLAUSES: tl.constexpr, SPELLINGS: tl.constexpr,
) -> None:  # fmt: skip
    """It also leaves every beam without an offer, as those stay that do not run."""
    row, real, _ = own_rows(None, rows, ROWS)
    task, spellings = row // beams, tables.spellings
    c, s = tl.arange(0, CLAUSES)[None, :], tl.arange(0, SPELLINGS)[None, :]
    met = tl.load(match.met + row[:, None] * clauses + c, c < clauses, 1) != 0
    follows = tl.load(tables.follows + task[:, None] * clauses + c, c < clauses, 0) != 0
    own, has = task[:, None] * n_spellings + s, s < n_spellings
    usable = wanted(
        met, follows, tl.load(spellings.clause + own, has, 0), tl.load(spellings.weight + own, has, 0.0),
        tl.load(spellings.length + own, has, 0),
    )  # fmt: skip
    usable &= (tl.load(match.opening + row) != 0)[:, None] | (tl.load(spellings.opening + own, has, 0) == 0)
    cell = row[:, None] * n_spellings + s
    progress = tl.load(match.progress + cell, has, 0)
    starts = tl.load(spellings.tokens + own * longest, usable, -1).to(tl.int32)
    continues = tl.load(spellings.tokens + own * longest + progress, progress > 0, -1).to(tl.int32)
    tl.store(following.starts + cell, starts, real[:, None] & has)
    tl.store(following.continues + cell, continues, real[:, None] & has)
    tl.store(
        out.early + row, (tl.min(met.to(tl.int32), 1) == 0) | (tl.load(length + task) < tl.load(minimum + task)), real
    )
    tl.store(faulty + task, 0, real)

    # Twice the token, plus 1 if it continues a phrase, so that one reduction gives both.
    starts = tl.where(tl.load(spellings.offered + own, has, 0) != 0, starts, -1) * 2
    continues = continues * 2 + 1
    last, done = tl.full((ROWS,), 1 << 30, tl.int32), 0
    while done < n:
        below = (last & -2)[:, None]
        last = tl.max(tl.maximum(tl.where(starts < below, starts, -1), tl.where(continues < below, continues, -1)), 1)
        tl.store(out.tokens + row * n + done, last >> 1, real)
        tl.store(out.under_way + row * n + done, (last & 1) != 0, real)
        done += 1
    done = 0
    while done < width:
        at = done + tl.arange(0, _GRAMS)[None, :]
        mask, place = real[:, None] & (at < width), row[:, None] * width + at
        tl.store(offer.tokens + place, 0, mask)
        tl.store(offer.scores + place, float("-inf"), mask)
        tl.store(offer.logprobs + place, 0.0, mask)
        done += _GRAMS


@triton.jit
def _token_at(text: tl.tensor, at: tl.tensor) -> tl.tensor:
    """In a beam's prompt, which is stored backwards, and its own tokens; -1 outside them."""
    prompt, prompt_width, written, length = text
    earlier = tl.load(prompt + (prompt_width - 1 - at), (at >= 0) & (at < prompt_width), -1)
    own = (at >= prompt_width) & (at < prompt_width + length)
    return tl.where(own, tl.load(written + (at - prompt_width), own, -1), earlier).to(tl.int32)


@triton.jit
def _repeats(tokens: tl.tensor, text: tl.tensor, n: int) -> tl.tensor:
    """Which of ``tokens`` [rows, batch] would repeat an n-gram."""
    found, end = tokens != tokens, text[1] + text[3]
    done, maximum = 0, tl.where(n > 0, tl.max(end), 0)
    while done < maximum:
        at = done + tl.arange(0, _GRAMS)[None, :] + end * 0
        follower, back = _token_at(text, at), 1
        while back < n:
            earlier = _token_at(text, at - back)
            follower = tl.where((earlier == _token_at(text, end - back)) & (earlier >= 0), follower, -1)
            back += 1
        found |= tl.max((tokens[:, :, None] == follower[:, None, :]).to(tl.int32), 2) != 0
        done += _GRAMS
    return found


@triton.jit
def _banned(tokens: tl.tensor, closed: tl.tensor, bans: tl.tensor, nodes: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Which of ``tokens`` [rows, batch] complete a banned phrase, or break the UTF-8."""
    LANES: tl.constexpr = tokens.shape[0] * tokens.shape[1]
    token = tl.reshape(tokens, (LANES,))
    carry = tl.reshape(tl.load(closed.carry + row[:, None] + tokens * 0), (LANES,))
    _, _, _, found = join(closed.edges, carry, tl.maximum(token, 0))
    for at in tl.static_range(len(bans)):
        if bans[at].used != 0:
            node = tl.reshape(tl.load(nodes[:, None] + (_STOP + at) * (at > 0) + tokens * 0), (LANES,))
            found |= fired(bans[at], node, carry, tl.maximum(token, 0), token >= 0)[1] != NEVER
    return tl.reshape(found, tokens.shape)


@triton.jit
def _logprobs(own_logits: tl.tensor, lse: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    x = tl.load(own_logits[:, None] + tokens, tokens >= 0, float("-inf")).to(tl.float32)
    return tl.where(x == float("-inf"), x, x - lse[:, None])


@kernel
def shortlist_kernel(
    logits: tl.tensor, parts: tl.tensor, plain: tl.tensor, plain_parts: tl.tensor, closed: tl.tensor, places: tl.tensor,
    active: tl.tensor, lengths: tl.tensor, written: tl.tensor, nodes: tl.tensor, bans: tl.tensor, settings: tl.tensor,
    eos_ids: tl.tensor, required: tl.tensor, out: tl.tensor, faulty: tl.tensor,
    row_pitch: int, plain_pitch: int, rows: int, vocab: int, tiles: int, beams: int, k: int, n_required: int,
    width: int, n_eos: int, automata: int, prompt_width: int, depth: int, ngram: int, forced_end: int, raw: int,
    sampled: int, ROWS: tl.constexpr, TILES: tl.constexpr, TOP: tl.constexpr,
) -> None:  # fmt: skip
    """Takes tokens a batch at a time, best first, until ``k`` have passed.

    ``logits`` give the scores, which if ``raw`` are not normalised. ``plain`` are the model's own, before any penalty.
    """
    row, real, beam = own_rows(places, rows, ROWS)
    real &= tl.load(active + beam) != 0
    task, own_logits, own_plain = beam // beams, logits + row * row_pitch, plain + row * plain_pitch
    lse, peaks = merged(parts, row, tiles, TILES)
    plain_lse = normaliser(plain_parts, row, tiles, TILES)
    sound = (tl.abs(plain_lse) < float("inf")) & (lse < float("inf"))  # a processor may close every token
    lse = tl.where(raw != 0, 0.0, lse)
    tl.store(faulty + task, 1, real & ~sound)
    length = tl.load(lengths + task)[:, None]
    text = settings.history + task[:, None] * prompt_width, prompt_width, written + beam[:, None] * depth, length
    early, nodes = (tl.load(required.early + beam) != 0)[:, None], nodes + beam * automata
    last = length + 1 == tl.where(forced_end >= 0, tl.load(settings.max_new_tokens + task), 0)[:, None]

    lane, place = tl.arange(0, _BATCH)[None, :], tl.arange(0, TOP)[None, :]
    top, top_values = tl.full((ROWS, TOP), -1, tl.int32), tl.full((ROWS, TOP), float("-inf"), tl.float32)
    token, value = tl.full((ROWS,), -1, tl.int32), tl.full((ROWS,), float("inf"), tl.float32)
    found = tl.where(real, 0, k)
    lacking = k - tl.min(found)
    while lacking > 0:
        batch, values = tl.full((ROWS, _BATCH), -1, tl.int32), tl.zeros((ROWS, _BATCH), tl.float32)
        at = 0
        while at < tl.minimum(lacking + 1, _BATCH):
            token, value, peaks = pop(own_logits, closed, row * 0, beam, vocab, peaks, token, value)
            batch, values = tl.where(lane == at, token[:, None], batch), tl.where(lane == at, value[:, None], values)
            at += 1
        legal = (batch >= 0) & ~(early & among(batch, eos_ids, n_eos)) & ~_repeats(batch, text, ngram)
        if closed.strict != 0:
            legal &= ~_banned(batch, closed, bans, nodes, beam)
        goes = (
            tl.where(legal, found[:, None] + tl.cumsum(legal.to(tl.int32), 1) - 1, -1)[:, :, None] == place[:, None, :]
        )
        top = tl.maximum(top, tl.max(tl.where(goes, batch[:, :, None], -1), 1))
        top_values = tl.maximum(top_values, tl.max(tl.where(goes, values[:, :, None], float("-inf")), 1))
        found = tl.where(token >= 0, found + tl.sum(legal.to(tl.int32), 1), k)
        lacking = k - tl.min(found)

    logprobs = tl.where((top >= 0) & (place < k), top_values - lse[:, None], float("-inf"))
    scores = tl.where(last, float("-inf"), logprobs)
    if sampled != 0:
        warmed = logprobs / tl.load(settings.temperature + task)[:, None]
        shares = tl.exp(warmed - tl.max(warmed, 1)[:, None])
        shares /= tl.sum(shares, 1)[:, None]
        scores = tl.where(
            tl.cumsum(shares, 1) - shares >= tl.load(settings.top_p + task)[:, None], float("-inf"), scores
        )
    cell, mask = beam[:, None] * width + place, real[:, None] & (place < k)
    tl.store(out.tokens + cell, tl.maximum(top, 0), mask)
    tl.store(out.scores + cell, scores, mask)
    tl.store(out.logprobs + cell, _logprobs(own_plain, plain_lse, top), mask)

    top, done = tl.where(scores == float("-inf"), -1, top), 0
    while done < width - k:
        column = done + lane
        source, listed = beam[:, None] * n_required + column, (column < n_required) & ~last
        forced = last & (column == n_required)
        named = tl.where(forced, forced_end, tl.load(required.tokens + source, listed, -1)).to(tl.int32)
        picked = _logprobs(own_logits, lse, named)
        # A required phrase outranks no_repeat_ngram_size once begun, or a phrase of the prompt could never recur.
        barred = (early & among(named, eos_ids, n_eos)) | _repeats(named, text, ngram)
        barred &= tl.load(required.under_way + source, listed, 0) == 0
        barred |= tl.load(closed.blocked + named, named >= 0, 1) != 0
        barred |= tl.max((named[:, :, None] == top[:, None, :]).to(tl.int32), 2) != 0
        target, inside = beam[:, None] * width + k + column, real[:, None] & (column < width - k)
        tl.store(out.tokens + target, tl.maximum(named, 0), inside)
        tl.store(out.scores + target, tl.where(forced, 0.0, tl.where(barred, float("-inf"), picked)), inside)
        tl.store(out.logprobs + target, _logprobs(own_plain, plain_lse, named), inside)
        done += _BATCH
