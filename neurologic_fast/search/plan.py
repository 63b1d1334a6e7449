"""The sizes of a search, known before anything large is allocated, and its first state."""

from collections.abc import Sequence

import torch

from .. import limits
from ..constraints.matcher import Matcher
from ..constraints.tables import count_guides
from ..models.cache import chunk_rows
from ..models.forked import ForkedModel
from ..tensors import each, take
from .expand import tokens_per_beam
from .options import Options
from .phrases import LOTS
from .selection import places
from .state import Beams, Finished, Memo, Setup, State, Task


def cache_size(options: Options, requests: int, candidates: int, longest: int, fixed: bool) -> tuple[int, int]:
    """Slots that the tree can need at one time, and its depth. ``longest`` is the longest spelling."""
    slots = requests * options.num_beams * options.max_new_tokens
    if options.lookahead:
        slots += requests * (candidates * _sites(options) + options.num_beams * options.lookahead_steps)
        slots += LOTS[fixed][-1] * (longest - 1)
    return slots, options.max_new_tokens  # no rollout or phrase goes past the token budget


def count_candidates(options: Options, free: bool, vocab: int, guides: int) -> int:
    candidates = options.num_beams * (min(tokens_per_beam(options, free), vocab) + guides)
    limits.check("the number of candidates in a step (beams x tokens offered to each)", candidates, limits.CANDIDATES)
    return candidates


def _sites(options: Options) -> int:
    return 1 + (options.lookahead_steps - 1) * options.lookahead_width


def memory(model: ForkedModel, options: Options, tasks: Sequence[Task], fixed: bool) -> int:
    """An estimate from above, in bytes, of what a batch takes besides the weights."""
    free = tasks[0].constraints._free
    spellings = [task.constraints._spellings for task in tasks]
    longest = max((len(spelling.tokens) for some in spellings for spelling in some), default=1)
    candidates = count_candidates(options, free, model.vocab, max(count_guides(task.constraints) for task in tasks))
    slots, depth = cache_size(options, len(tasks), candidates, longest, fixed)
    slots += sum(len(task.prompt) + len(task.source or ()) for task in tasks)
    per_candidate = 64 * (4 + max(map(len, spellings)))
    if options.lookahead:
        per_candidate += _sites(options) * 24 * (depth + max(map(len, spellings))) + 8 * options.num_beams
    rows = min(chunk_rows(model.device), len(tasks) * (candidates if options.lookahead else options.num_beams))
    total = slots * model.slot_bytes + len(tasks) * candidates * per_candidate + 12 * rows * model.vocab
    return total * 3 // 2 if fixed else total  # its shapes are rounded up


def first_state(setup: Setup, matcher: Matcher, tasks: Sequence[Task]) -> State:
    """Every beam is a copy of its prompt, and only the first is alive."""
    options, device = setup.options, setup.inputs.seeds.device
    shape = len(tasks), options.num_beams
    copies = torch.zeros(shape, dtype=torch.int64, device=device)
    match = matcher.start([task.prompt for task in tasks])
    alive = torch.zeros_like(copies, dtype=torch.bool)
    alive[:, 0] = True
    memo = None
    if options.lookahead == "greedy" and options.lookahead_steps > 1 and not setup.fixed:  # padding costs the same
        steps = (*shape, options.lookahead_steps)
        starts = torch.zeros(*steps, 0 if setup.free else match.progress.shape[2], device=device)
        memo = Memo(copies.new_full(steps, -1), copies.new_full(steps, -1), starts.new_zeros(steps), starts)
    beams = Beams(
        alive=alive,
        last=copies + torch.tensor([task.prompt[-1:] for task in tasks], device=device),
        tokens=copies.new_full((*shape, options.max_new_tokens), -1),
        logprob=torch.zeros(shape, device=device),
        match=match.select(copies),
        branches=take(each(lambda x: x[:, None], setup.cache.roots()), copies),
        memo=memo,
        verdict=torch.zeros(shape, device=device) if tasks[0].judge else None,
    )
    none = copies.new_zeros(len(tasks), places(options, setup.free))
    logprob, tokens, met = take((beams.logprob, beams.tokens, beams.match.met), none)
    finished = Finished(none - 1, logprob - torch.inf, logprob, none, tokens, met)
    return State(beams, finished, copies.new_zeros(len(tasks)), alive.new_zeros(len(tasks)))
