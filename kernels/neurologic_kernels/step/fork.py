"""Fork: the beams' new state, with their paths in the KV pool."""

import triton
import triton.language as tl

from .. import constants
from ..building_blocks import kernel
from .common import copy_rows, copy_text, power

_EMPTY, _FREE_TOKENS = tl.constexpr(constants.EMPTY), tl.constexpr(constants.FREE_TOKENS)
_BEAMS, _CHECKED = tl.constexpr(256), tl.constexpr(1024)


@triton.jit
def _copy_all(
    targets: tl.tensor, sources: tl.tensor, to: tl.tensor, row: tl.tensor, mask: tl.tensor, widths: tl.tensor
) -> None:
    for at in tl.static_range(len(widths)):
        copy_rows(targets[at], sources[at], to, row, mask, widths[at])


@triton.jit
def _settled(
    settings: tl.tensor, finished: tl.tensor, task: tl.tensor, places: int, to_beat: tl.tensor, best: tl.tensor,
    length: tl.tensor,
) -> tl.tensor:  # fmt: skip
    penalty, worst = tl.load(settings.length_penalty + task), task * places + places - 1
    longest = tl.load(settings.max_new_tokens + task) + tl.load(settings.counted + task)
    full = tl.load(finished.unmet + worst) < _EMPTY
    hoped = tl.where((tl.load(settings.never_stop_early + task) != 0) & (penalty > 0), longest, length)
    done = full & (best / power(hoped, penalty) <= tl.load(finished.score + worst))
    reach = best / power(tl.where(penalty > 0, longest, length + 1), penalty)
    done |= (tl.load(settings.scores_only_fall + task) != 0) & (
        reach < to_beat - tl.load(settings.scorer_margin + task)
    )
    return tl.where(tl.load(settings.stop_when_full + task) != 0, full, done)


@triton.jit
def _chosen(
    columns: tl.tensor, candidates: tl.tensor, alpha: tl.tensor, to: tl.tensor, mask: tl.tensor,
    first: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """For the new beams ``to``: whether each is alive, its candidate, its total, and its score."""
    column = tl.load(columns + to, mask, -1)
    at = first + tl.maximum(column, 0)
    total = tl.load(candidates.total + at)
    return column >= 0, at, total, alpha * total + (1 - alpha) * tl.load(candidates.verdict + at)


@kernel
def fork_kernel(
    columns: tl.tensor, active: tl.tensor, rank: tl.tensor, rollouts: tl.tensor, faults: tl.tensor,
    settings: tl.tensor, candidates: tl.tensor, branches: tl.tensor, finished: tl.tensor, old: tl.tensor,
    new: tl.tensor, n: int, beams: int, places: int, depth: int, automata: int, flags: int, clauses: int,
    spellings: int, steps: int, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    task = tl.program_id(0).to(tl.int64)
    beam = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    to, real, alpha = task * beams + beam, beam < beams, tl.load(settings.alpha + task)
    best, ran, done = tl.full((), float("-inf"), tl.float32), 0, 0
    while done < beams:
        every = done + tl.arange(0, _BEAMS)
        lives, _, _, scores = _chosen(columns, candidates, alpha, task * beams + every, every < beams, task * n)
        best = tl.maximum(best, tl.max(tl.where(lives, scores, float("-inf"))))
        ran, done = ran + tl.sum(tl.load(active + task * beams + every, every < beams, 0).to(tl.int32)), done + _BEAMS
    alive, at, total, score = _chosen(columns, candidates, alpha, to, real, task * n)
    moved, written = tl.load(columns + task * beams) >= 0, tl.load(old.length + task)
    length = written + moved.to(tl.int64)
    faulty, done = (tl.load(old.faulty + task) != 0) | (tl.load(faults + task) != 0), 0
    while done < n:
        some = done + tl.arange(0, _CHECKED)
        ranks = tl.load(rank + task * n + some, tl.load(candidates.valid + task * n + some, some < n, 0) != 0, 0.0)
        faulty, done = faulty | (tl.max((ranks != ranks).to(tl.int32)) != 0), done + _CHECKED
    if tl.program_id(1) == 0:
        tl.store(new.length + task, length)
        tl.store(new.faulty + task, faulty)

    to_beat = tl.load(finished.score + task * places + tl.load(settings.outputs_needed + task) - 1)
    counted, penalty = length + tl.load(settings.counted + task), tl.load(settings.length_penalty + task)
    over = faulty | _settled(settings, finished, task, places, to_beat, best, counted)
    unstarted = tl.load(candidates.unmet + at) - (tl.load(candidates.match.partial + at) > 0).to(tl.int64)
    optimistic = score - tl.load(settings.clause_reward + task) * unstarted.to(tl.float32)
    trails = optimistic / power(counted + tl.where(penalty > 0, _FREE_TOKENS, 0), penalty) < to_beat
    alive &= ~over & ~(trails & (tl.load(settings.drop_trailing + task) != 0))

    # A search with nowhere to go keeps its last tokens, for the repair.
    parent, was, now = at // (n // beams), old.beams, new.beams
    token, logprob = tl.load(candidates.token + at), tl.load(candidates.token_logprob + at)
    copy_text(now, was, to, tl.where(moved, parent, to), real, depth, tl.where(moved, written, -1), token, logprob)
    match_widths, rollout_widths = (
        (automata, 1, flags, clauses, spellings, 1, 1, 1),
        (steps, steps, steps, steps * spellings),
    )
    if ran != 0:
        tl.store(now.alive + to, alive, real)
        tl.store(now.last + to, token, real)
        tl.store(now.total + to, total, real)
        tl.store(now.verdict + to, tl.load(candidates.verdict + at), real)
        _copy_all(now.match, candidates.match.state, to, at, real, match_widths)
        _copy_all(now.branches, branches, to, parent, real, (1, depth, 1))
        if rollouts is not None:
            _copy_all(now.rollout, rollouts, to, at, real, rollout_widths)
    else:  # the task sat this step out
        _copy_all(
            (now.alive, now.last, now.total, now.verdict), (was.alive, was.last, was.total, was.verdict), to, to, real,
            (1, 1, 1, 1),
        )  # fmt: skip
        _copy_all(now.match, was.match, to, to, real, match_widths)
        _copy_all(now.branches, was.branches, to, to, real, (1, depth, 1))
        if rollouts is not None:
            _copy_all(now.rollout, was.rollout, to, to, real, rollout_widths)
