"""Match: one lane for each candidate walks its token through every automaton, and scores and ranks it."""

import triton
import triton.language as tl

from .. import constants
from ..building_blocks import AT_END, NEVER, join, kernel, own_rows, walk
from .common import among, before, fired, gather_columns, noise_row, wanted

_UNREACHABLE, _REPEAT_BIAS = tl.constexpr(constants.UNREACHABLE), tl.constexpr(constants.REPEAT_BIAS)
_OPENER, _ENDING = tl.constexpr(constants.OPENER), tl.constexpr(constants.ENDING)
_FORMULA, _STOP = tl.constexpr(constants.FORMULA), tl.constexpr(constants.STOP)
_FAR, _FILTERED = tl.constexpr(1 << 60), tl.constexpr(1024)


@triton.jit
def _formula(
    first: tl.tensor, counts: tl.tensor, earlier: tl.tensor, tables: tl.tensor, task: tl.tensor, follows: tl.tensor,
    cost: tl.tensor, clauses: int, flags: int, negated: int,
) -> tl.tensor:  # fmt: skip
    """From a token's occurrences [lanes, flags]: ``seen``, ``met``, ``earned``, any breach, and ``need``."""
    f = tl.arange(0, first.shape[1])[None, :]
    flag, clause = task[:, None] * flags + f, task[:, None] * clauses + f
    goal, weight = tl.load(tables.goal + flag, f < flags, 1).to(tl.int32), tl.load(tables.weight + flag, f < flags, 0.0)
    seen = tl.minimum(earlier + (counts >> 1), goal)
    so_far = seen + (counts & 1)
    earned = weight * tl.minimum(so_far, 1) + tl.minimum(weight, _REPEAT_BIAS) * tl.maximum(so_far - 1, 0)
    padding = tl.load(tables.padding + clause, f < clauses, 1) != 0
    met, kept, negates = (so_far >= goal) | padding, (seen >= goal) | padding, padding != padding
    down, at = (so_far < goal).to(tl.int32) + (seen < goal).to(tl.int32) * 2, 0
    while at < negated:
        its = tl.sum(tl.where(f == at, down, 0), 1)[:, None]
        counts_here = tl.load(tables.negates + clause * negated + at, f < clauses, 0) != 0
        met, kept = met | (counts_here & ((its & 1) != 0)), kept | (counts_here & (its > 1))
        negates, at = negates | counts_here, at + 1
    lost = (cost == _UNREACHABLE) & negates
    breach = tl.where(lost & ~kept, 0, tl.where(lost & ~met, AT_END, NEVER))
    came = tl.where(earlier >= goal, -1, tl.where(seen >= goal, first, tl.where(so_far >= goal, AT_END, NEVER)))
    breach = tl.minimum(breach, tl.where(follows & (came >= 0) & (came <= before(came)), came, NEVER))
    ending = tl.load(tables.ending + clause, f < clauses, 0).to(tl.int32)
    need = tl.where(met, ((seen < goal) & (ending > 0)).to(tl.int32), cost + ending)
    return seen, met, tl.sum(earned, 1), tl.min(breach, 1), tl.sum(need, 1)


@kernel
def match_kernel(
    tokens: tl.tensor, given: tl.tensor, old: tl.tensor, following: tl.tensor, tables: tl.tensor, settings: tl.tensor,
    bans: tl.tensor, formula: tl.tensor, stop: tl.tensor, out: tl.tensor, rank: tl.tensor, shortfalls: tl.tensor,
    lanes: int, beams: int, width: int, automata: int, clauses: int, flags: int, trie_flags: int, negated: int,
    n_spellings: int, longest: int, n_eos: int, reserved: int, strict: int, opens_anywhere: int,
    ROWS: tl.constexpr, FLAGS: tl.constexpr, SPELLINGS: tl.constexpr,
) -> None:  # fmt: skip
    lane, real, _ = own_rows(None, lanes, ROWS)
    beam, task, token, new = lane // width, lane // (width * beams), tl.load(tokens + lane), out.match.state
    f, s = tl.arange(0, FLAGS)[None, :], tl.arange(0, SPELLINGS)[None, :]

    # The automata.
    nodes, new_nodes, old_carry = old.nodes + beam * automata, new.nodes + lane * automata, tl.load(old.carry + beam)
    carry, dead, pending, hit_stop = old_carry * 0, lane < 0, lane < 0, lane < 0
    if given.walks != 0:
        joined = join(formula.text.edges, old_carry, token)
        carry, dead = joined[1], joined[3] & (strict != 0)
    for at in tl.static_range(len(bans)):
        node, column = old_carry * 0, (_STOP + at) * (at > 0)
        if bans[at].used != 0:
            node, where = fired(bans[at], tl.load(nodes + column), old_carry, token, real)
            dead, pending = dead | (where < AT_END), pending | (where == AT_END)
        if column < automata:
            tl.store(new_nodes + column, node, real)
    node = old_carry * 0
    if stop.used != 0:
        node, where = fired(stop, tl.load(nodes + _STOP), old_carry, token, real)
        hit_stop = where < AT_END
    tl.store(new_nodes + _STOP, node, real)
    node, first, counts = old_carry * 0, tl.full((ROWS, FLAGS), NEVER, tl.int32), tl.zeros((ROWS, FLAGS), tl.int32)
    if formula.used != 0:
        node, first, counts = walk(
            formula.trie, formula.text, formula.pitch // 2, trie_flags, tl.load(nodes + _FORMULA), old_carry, token,
            real, tl.arange(0, FLAGS),
        )  # fmt: skip
    tl.store(new_nodes + _FORMULA, node, real)

    # The clauses.
    earlier = tl.load(old.seen + beam[:, None] * flags + f, f < flags, 0).to(tl.int32)
    follows = tl.load(tables.follows + task[:, None] * clauses + f, f < clauses, 0) != 0
    cost = tl.load(tables.cost + task[:, None] * clauses + f, f < clauses, 0).to(tl.int32)
    seen, met, earned, breach, need = _formula(
        first, counts, earlier, tables, task, follows, cost, clauses, flags, negated
    )
    dead, pending = dead | (breach < AT_END), pending | (breach == AT_END)
    unmet = tl.sum((~met).to(tl.int32), 1)
    group = tl.sum(tl.where(met, tl.load(given.labels + f, f < clauses, 0), 0), 1)
    tl.store(new.seen + lane[:, None] * flags + f, seen, real[:, None] & (f < flags))
    tl.store(new.met + lane[:, None] * clauses + f, met, real[:, None] & (f < clauses))

    # The spellings under way.
    spellings, has, kind = tables.spellings, s < n_spellings, tl.load(given.kinds + token)
    own, cell = task[:, None] * n_spellings + s, beam[:, None] * n_spellings + s
    length, clause = tl.load(spellings.length + own, has, 0).to(tl.int32), tl.load(spellings.clause + own, has, 0)
    weight, so_far = tl.load(spellings.weight + own, has, 0.0), tl.load(old.progress + cell, has, 0).to(tl.int32)
    progress = tl.where(tl.load(following.starts + cell, has, -1) == token[:, None], 1, 0)
    progress = tl.where(tl.load(following.continues + cell, has, -1) == token[:, None], so_far + 1, progress)
    waits = tl.load(spellings.gap + own * longest + so_far, has & (kind == _ENDING)[:, None], 0) != 0
    progress = tl.maximum(progress, tl.where(waits, so_far, 0))
    guided = tl.max(progress, 1) > 0
    progress = tl.where((progress < length) & wanted(met, follows, clause, weight, length), progress, 0)
    tl.store(new.progress + lane[:, None] * n_spellings + s, progress, real[:, None] & has)
    share = progress.to(tl.float32) / tl.maximum(length, 1).to(tl.float32)
    again = gather_columns(seen, tl.load(spellings.flag + own, has, 0)) > 0
    credit = tl.max(share * tl.where(again, tl.minimum(weight, _REPEAT_BIAS), weight), 1)
    partial = tl.max(tl.where(weight == 0, share, 0.0), 1)
    minimum = tl.load(tables.cost + task[:, None] * clauses + clause, has, 0).to(tl.int32)
    saved = tl.maximum(tl.max(tl.where((progress > 0) & (weight == 0), minimum - length + progress, 0), 1), 0)
    long = ((minimum > 1) & (tl.load(settings.groups_started + task) != 0)[:, None]) | (weight > 0)
    group += tl.max((long & (progress > 0)).to(tl.int64), 1) << 62
    excused = tl.max(tl.load(spellings.inside + own * longest + progress, has, 0).to(tl.int32), 1) != 0

    # BatchMatcher.advance's verdicts.
    need += tl.where((strict != 0) & (saved == 0), carry & 3, 0) - saved
    can_end = ~(dead | pending) & ((strict == 0) | (carry == 0))
    satisfied = can_end & (unmet == 0)
    allowed, stopped = ~dead & (~pending | excused) & (~hit_stop | satisfied | guided), hit_stop & satisfied
    opening = (kind == _OPENER) & (opens_anywhere != 0)
    _store((new.carry, new.opening, new.earned, new.credit), (carry, opening, earned, credit), lane, real)
    _store(
        (out.match.allowed, out.match.can_end, out.match.satisfied, out.match.stopped, out.match.need,
         out.match.partial, out.match.guided),
        (allowed, can_end, satisfied, stopped, need, partial, guided), lane, real,
    )  # fmt: skip

    # The candidate.
    written = tl.load(given.length + task) + 1
    remaining = tl.load(settings.max_new_tokens + task) - written
    last, stops = remaining == 0, among(token, given.eos_ids, n_eos)
    if given.has_stops != 0:
        stops |= tl.load(given.stops + lane) != 0
    ends, verdict = stops | stopped | last, tl.load(given.verdict + beam)
    total = tl.load(given.total + beam) + tl.load(given.scores + lane)
    total += earned + tl.where(ends, 0.0, credit) - (tl.load(old.earned + beam) + tl.load(old.credit + beam))
    valid = (total > float("-inf")) & allowed & (satisfied | ~stops) & (can_end | ~last)
    valid &= ~(stopped & (written < tl.load(settings.min_new_tokens + task)))
    at_limit = (satisfied & (need > 0)).to(tl.int64) + 2 * unmet
    shortfall = tl.where(last, at_limit, tl.maximum(need - (remaining - reserved), 0))
    shortfall = tl.where(valid, (shortfall << 16) | unmet, _FAR)

    alpha = tl.load(settings.alpha + task)
    score = alpha * total + (1 - alpha) * verdict
    if given.sampled != 0:
        noise = noise_row(given.gumbel, tl.load(settings.seed + task), written, beam % beams)
        score += tl.load(settings.temperature + task) * tl.load(noise + token)
    score -= tl.load(settings.clause_reward + task) * (unmet - (partial > 0).to(tl.int32)).to(tl.float32)
    score = score / written.to(tl.float32) + tl.load(settings.partial_weight + task) * partial
    _store(
        (out.valid, out.total, out.verdict, out.ends, out.group, out.unmet, rank, shortfalls),
        (valid, total, verdict, ends, group, unmet, score, shortfall), lane, real,
    )  # fmt: skip


@triton.jit
def _store(targets: tl.tensor, values: tl.tensor, lane: tl.tensor, mask: tl.tensor) -> None:
    for at in tl.static_range(len(targets)):
        tl.store(targets[at] + lane, values[at], mask)


@kernel
def filter_kernel(shortfalls: tl.tensor, behind: tl.tensor, valid: tl.tensor, n: int) -> None:
    """Keep the candidates of a task with the least shortfall, unless they are too many clauses behind."""
    task, at = tl.program_id(0).to(tl.int64), tl.arange(0, _FILTERED)
    minimum, done = tl.full((), _FAR, tl.int64), 0
    while done < n:
        minimum = tl.minimum(minimum, tl.min(tl.load(shortfalls + task * n + done + at, done + at < n, _FAR)))
        done += _FILTERED
    done = 0
    while done < n:
        own = tl.load(shortfalls + task * n + done + at, done + at < n, _FAR)
        tl.store(valid + task * n + done + at, (own < _FAR) & (own <= minimum + tl.load(behind + task)), done + at < n)
        done += _FILTERED
