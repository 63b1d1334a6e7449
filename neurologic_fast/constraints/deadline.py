"""What each token of the vocabulary would do to a program's tensors, as the tokens run out. U states."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..common.tensors import tree_cat, tree_map, upload
from .classes import token_classes
from .completion import FIRST_EFFORT, Completer
from .matching import BatchMatcher, BatchState, Match, unstarted
from .packed import Phrases
from .planning import Plans
from .program import Program
from .tables import UNREACHABLE

# A token's cost is 0 while there is time. The cheapest tokens that other processors have left are the ones to keep.
LATE, LAST_RESORT, FORBIDDEN = 1 << 12, 1 << 29, 1 << 30
_REMEMBERED_MASKS = 1024


class Verdicts(NamedTuple):
    """[U, vocab]"""

    cost: Tensor
    gain: Tensor | None  # the bias and the boost


def deadline_of(program: Program, ends: tuple[int, ...], device: torch.device) -> "Deadline":
    """It lives as long as the program, so what it has worked out serves every later request."""
    if (key := (Deadline, ends, device)) not in program.derived:
        program.derived[key] = Deadline(program, ends, device)
    return program.derived[key]


class Deadline:
    def __init__(self, program: Program, ends: Sequence[int], device: torch.device) -> None:
        self.matcher, self._program = BatchMatcher.of([program], device, "auto"), program
        self.ends = torch.tensor(ends, dtype=torch.int64, device=device)
        self._classes = token_classes(program, list(ends), device)
        examples = self._classes.examples
        self._is_end = torch.isin(examples, self.ends)
        silent = [not program.vocabulary.pieces[token] and not program.unconstrained for token in examples.tolist()]
        self._silent = torch.tensor(silent, device=device) & ~self._is_end
        self._plans = Plans(program) if program.negated or program.ordered > 1 else None
        self._spare = int(bool(program.ban_lists or program.negated))
        self._longest = max((len(one.tokens) for one in program.spellings), default=0)
        self._ban_mask = functools.lru_cache(_REMEMBERED_MASKS)(functools.partial(_ban_mask, self.matcher))

    def check(self, rows: Sequence[BatchState], remaining: int | None, boost: float = 0.0) -> Verdicts:
        """``rows`` are [1, 1] each, on the host. ``remaining`` tokens may follow the next one."""
        state = upload(tree_cat(list(rows), 1), self.ends.device)
        matcher, (of_token, examples, whole), states = self.matcher, self._classes, state.carry.shape[1]
        n = len(examples) if state.carry.any() else whole
        nodes = state.nodes.clone()
        nodes[..., matcher.ban_columns] = 0  # the sink: a token does not share its bans with its class
        match = matcher.advance(state._replace(nodes=nodes), examples[:n].expand(1, states, n))
        allowed, can_end, satisfied = (x.view(states, n) for x in (match.allowed, match.can_end, match.satisfied))
        need = (self._planned(match) if self._plans else match.need).view(states, n)
        allowed, cost = allowed & ~(match.stopped & ~match.satisfied).view(states, n), torch.zeros_like(need)
        allowed &= ~_no_character(match.state.carry).view(states, n)
        if remaining is not None:
            # It aims to be done a token early, since the last may be a forced end id. Where a ban might stand between
            # two phrases, it leaves another token to step round it.
            spare = self._spare * unstarted(match.state.met, match.partial).view(states, n)
            hurried = torch.where(satisfied, 0, need.clamp(min=1) + spare + 1 - remaining).clamp(0, LATE - 1)
            cost = (need - remaining).clamp(0, UNREACHABLE) * LATE + hurried
            allowed &= can_end | (remaining > 0)
            need = need.masked_fill((match.state.carry & 3).view(states, n) > remaining, UNREACHABLE)
        cost += LAST_RESORT * (self._silent[:n] | (need >= UNREACHABLE))  # a forced start id has no text
        ending = torch.where(satisfied, 0, torch.where(can_end & (remaining == 0), 2 * LAST_RESORT - 1, FORBIDDEN))
        cost = torch.where(self._is_end[:n], ending, cost.masked_fill(~allowed, FORBIDDEN)).int()
        cost, gain = _spread(cost, of_token, len(examples), FORBIDDEN), None
        if self._spare and remaining is not None:
            slack = remaining - torch.where(allowed, need, 0).clamp(max=self._program.tokens_needed).amax(1)
            self._step_round(state, cost, slack <= self._longest + (~state.met[0]).sum(1) + 1, remaining)
        if matcher.ban_columns:
            cost.masked_fill_(self._banned(state, remaining), FORBIDDEN)
        if boost or matcher.biased:
            earned = (match.state.earned + match.state.credit).view(states, n) - (state.earned + state.credit).T
            gain = _spread(earned + boost * match.guided.view(states, n), of_token, len(examples), 0)
        return Verdicts(cost, gain)

    def _step_round(self, state: BatchState, cost: Tensor, soon: Tensor, remaining: int) -> None:
        """Where a ban stands in the way of a phrase that is due ``soon`` [U], only a way round it stays cheap."""
        matcher, following = self.matcher, self.matcher.next_tokens(state)
        which, kind, spelling = ((torch.stack(following, 2)[0] >= 0) & soon[:, None, None]).nonzero().T
        at, ahead, blocked = state.progress[0, which, spelling] * kind, state.select(which[None]), set()
        while len(which):
            match = matcher.advance(ahead, matcher.tables.spellings.tokens[0, spelling, at][None, :, None])
            blocked.update(which[~match.allowed[0]].tolist())
            more = (match.allowed[0] & (at + 1 < matcher.tables.spellings.length[0, spelling])).nonzero()[:, 0]
            which, spelling, at, ahead = which[more], spelling[more], at[more] + 1, match.state.select(more[None])
        for one in blocked:
            start = self._phrases.state_of(tree_map(Tensor.cpu, state.select(which.new_tensor([[one]]))))
            completer, budget, first = Completer(self._phrases), remaining + 1, tuple[int, ...]()
            while budget > 0 and (way := completer.complete(start, budget, effort=FIRST_EFFORT // 2)):
                budget, first = len(way.tokens) - 1, way.tokens[:1]  # until it has the shortest
            if first:
                cost[one].clamp_(min=LATE)[first[0]] = 0

    @functools.cached_property
    def _phrases(self) -> Phrases:
        return Phrases(self._program)

    def _planned(self, match: Match) -> Tensor:
        plans, state = self._plans, match.state
        assert plans
        parts = state.seen[0, :, : plans.flags], self.matcher.pending(state)[0, :, : plans.flags], state.progress[0]
        distinct, which = torch.cat([part.short() for part in parts], 1).unique(dim=0, return_inverse=True)
        flags = plans.flags
        needs = [plans.need(one[:flags], one[flags : 2 * flags], one[2 * flags :]) for one in distinct.tolist()]
        return match.need.new_tensor(needs)[which] + (state.carry[0] & 3) * (match.partial[0] == 0)

    def _banned(self, state: BatchState, remaining: int | None) -> Tensor:
        matcher, columns = self.matcher, self.matcher.ban_columns
        if state.carry.is_cpu:  # a walk of the whole vocabulary is too slow there to make twice
            keys = torch.cat([state.nodes[0][:, columns], state.carry.T], 1).tolist()
            banned = torch.stack([self._ban_mask(state.nodes.shape[2], *key) for key in keys])
        else:
            banned = matcher.banned(state)[0]
        # A required phrase may pass through a banned word.
        guides = matcher.constraint_tokens(matcher.next_tokens(state)).clamp(min=0)
        if guides.numel() and remaining != 0:
            allowed = matcher.advance(state, guides).allowed.view(guides.shape[1:])
            banned.scatter_(1, guides[0], banned.gather(1, guides[0]) & ~allowed)
        return banned


def _no_character(carry: Tensor) -> Tensor:
    """Whether these first bytes can only become an overlong form, a surrogate or a number past Unicode's last."""
    bits, size = 6 * (carry & 3), carry >> 2 & 3
    low, high = carry >> 4 << bits, ((carry >> 4) + 1 << bits) - 1
    minimum = torch.where(size == 1, 0x80, torch.where(size == 2, 0x800, 0x10000))
    return (carry != 0) & ((high < minimum) | (low > 0x10FFFF) | ((low >= 0xD800) & (high <= 0xDFFF)))


def _spread(values: Tensor, of_token: Tensor, classes: int, others: float) -> Tensor:
    values = torch.nn.functional.pad(values, (0, classes - values.shape[1]), value=others)
    return values.gather(1, of_token.expand(len(values), -1))


def _ban_mask(matcher: BatchMatcher, automata: int, *key: int) -> Tensor:
    """``key`` is the nodes of the bans, and the carry."""
    nodes = torch.zeros(1, 1, automata, dtype=torch.int32)
    nodes[..., matcher.ban_columns] = nodes.new_tensor(key[:-1])
    return matcher.banned(matcher.start([[]])._replace(nodes=nodes, carry=nodes.new_tensor([key[-1:]])))[0, 0]
