"""NeuroLogic A*esque: expand, match, look ahead, select, fork."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..models.cache import Branches
from ..tensors import assign, choose, flat, take
from . import phrases
from .expand import expand
from .graphs import Eager
from .lookahead import Outlook, look_ahead, ranks
from .selection import finish, mixed, parents, select, settled, trailing, written
from .shortlist import shortlist, unstarted
from .state import Beams, Candidates, Expansion, Setup, State
from .verdicts import judged

_CHECK_EVERY = 4  # steps between two looks at whether a fixed-shape search is over


class Proposal(NamedTuple):
    expansion: Expansion
    candidates: Candidates
    outlook: Outlook | None


Observer = Callable[[State, Proposal, Tensor, Tensor], None]  # also takes the ranks and the selected columns


class Search:
    """A batch of searches in step. All its state is in tensors that are updated in place."""

    def __init__(self, setup: Setup, state: State, graphs: Eager, observer: Observer | None = None) -> None:
        self.setup, self.state, self._graphs, self._observer = setup, state, graphs, observer

    def run(self) -> None:
        for step in range(1, self.setup.options.max_new_tokens + 1):
            self.step()
            if (not self.setup.fixed or step % _CHECK_EVERY == 0) and not self.state.beams.alive.any():
                break

    def step(self) -> None:
        setup, graphs = self.setup, self._graphs
        proposal = graphs.run("propose", self.propose)
        # The one read from the device, and only with phrases of several tokens: padding for every phrase that
        # might need a fork would multiply the model's work.
        while proposal.outlook and proposal.outlook.sites and (pending := int(proposal.outlook.sites.pending)):
            size = phrases.lot_size(setup, pending)
            graphs.run(size, lambda: self.score_phrases(proposal, size))  # noqa: B023
        graphs.run("commit", lambda: self.commit(proposal))
        setup.meter.profile.steps += 1

    def propose(self) -> Proposal:
        setup, state, phase = self.setup, self.state, self.setup.meter.phase
        with phase("expand"):
            expansion = expand(setup, state)
        with phase("match"):
            candidates = shortlist(setup, state, expansion)
        if state.beams.verdict is not None:
            with phase("judge"):
                candidates = judged(setup, state, candidates)
        if not setup.options.lookahead:
            return Proposal(expansion, candidates, None)
        with phase("lookahead"):
            outlook = look_ahead(setup, state, expansion, candidates)
            if outlook.sites:
                phrases.prune(setup, state, candidates, outlook)
        return Proposal(expansion, candidates, outlook)

    def score_phrases(self, proposal: Proposal, size: int) -> None:
        assert proposal.outlook
        with self.setup.meter.phase("phrases"):
            phrases.score_lot(self.setup, self.state, proposal.candidates, proposal.outlook, size)

    def commit(self, proposal: Proposal) -> None:
        setup, state, phase = self.setup, self.state, self.setup.meter.phase
        _, candidates, outlook = proposal
        with phase("select"):
            rank = ranks(setup, state, candidates, outlook.estimate) if outlook else candidates.rank
            state.faulty.logical_or_((candidates.valid & rank.isnan()).any(1))
            assign(state.finished, finish(setup, state, candidates, rank))
            columns = self.select(candidates, rank)
        if self._observer:
            self._observer(state, proposal, rank, columns)
        with phase("fork"):
            self.fork(proposal, columns)

    def select(self, candidates: Candidates, rank: Tensor) -> Tensor:
        return select(self.setup, candidates, rank)[0]

    def fork(self, proposal: Proposal, columns: Tensor) -> None:
        """Make the candidates at ``columns`` the beams, and free the slots of all others."""
        setup, state, (expansion, candidates, outlook) = self.setup, self.state, proposal
        alive, columns = columns >= 0, columns.clamp(min=0)
        parts = candidates.token, candidates.logprob, candidates.verdict, candidates.match.state
        token, logprob, verdict, match = take(parts, columns)
        score = mixed(setup.options, logprob, verdict)
        branches = take(expansion.branches, parents(state, candidates, columns))
        memo = take(outlook.memo, columns) if outlook and outlook.memo else None
        moved = alive[:, 0]
        # A request with nowhere to go keeps its last tokens, for the repair.
        tokens = choose(moved, written(state, candidates, columns), state.beams.tokens)
        state.length.add_(moved)
        best = score.masked_fill(~alive, -torch.inf).amax(1)
        alive &= ~(settled(setup, state.finished, best, state.length) | state.faulty)[:, None]
        if setup.options.drop_trailing:
            lacking = unstarted(match.met, candidates.match.partial.gather(1, columns))
            hope = score - setup.options.alpha * setup.options.clause_reward * lacking
            alive &= ~trailing(setup, state.finished, hope, state.length)
        assign(state.beams, Beams(alive, token, tokens, logprob, match, branches, memo, verdict))

        held = [branches._replace(length=branches.length * alive)]
        if memo:
            held.append(Branches(branches.prompt, memo.slots, (memo.slots >= 0).sum(2) * alive))
        setup.cache.keep(*map(flat, held))
