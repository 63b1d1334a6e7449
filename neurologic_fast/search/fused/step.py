"""The step's phases on the kernels. A phase that is too large for their registers is left to its reference."""

import torch
from torch import Tensor

from neurologic_kernels import vocab_scan
from neurologic_kernels.building_blocks import MOST_POPS, Scratch, empty_selection, select_into
from neurologic_kernels.constants import MOST_CANDIDATES

from ...common.tensors import unflat
from ...runtime.runner import Chunks
from .. import lookahead
from ..expand import Forward, Offer, changed_scores, expanded, first_choice
from ..match import capped
from ..state import Candidates, Expansion, Finished, LookaheadResult, State
from ..step import SearchStep
from .common import dense
from .expand import Shortlist
from .fork import fork
from .lookahead import roll_out
from .match import match
from .selection import finish

_WIDEST = 1024  # flags, spellings or finished outputs


class FusedSearch(SearchStep):
    @property
    def _narrow(self) -> bool:
        tables = self.matcher.tables
        return max(tables.goal.shape[1], tables.spellings.length.shape[1], self.layout.places) <= _WIDEST

    def expand(self, state: State, forward: Forward) -> Expansion:
        layout, active, special = self.layout, forward.active.view(-1), self.special
        if layout.filtered or self.plugins.truncates or layout.drawn_from > MOST_POPS or not self._narrow:
            return dense(super().expand(state, forward))
        shortlist = Shortlist(layout, self.settings, special, self.matcher, state)
        offer, faulty, raw = shortlist.offer, shortlist.faulty, layout.penalizes_repeats or self.plugins.changes_scores
        first = Offer(*(part.new_zeros(len(part), 1) for part in offer)) if layout.objective.changes_scores else None

        def scores() -> Chunks:
            for rows, logits, changed in changed_scores(layout, self.settings, self.plugins, state, forward):
                yield rows, changed
                if raw:  # the shortlist has those rows now
                    own = vocab_scan(logits, 0, pick=offer.tokens[rows], backend=self.runner.backend)
                    offer.logprobs[rows] = own.picked
                    faults = (active[rows] & ~own.lse.isfinite()).int()
                    faulty.logical_or_(
                        faults.new_zeros(len(faulty)).index_add_(0, rows // layout.num_beams, faults)[:, None]
                    )
                if first:
                    first.tokens[rows], first.scores[rows] = first_choice(
                        changed, raw, special.blocked, self.runner.backend
                    )

        shortlist.read(scores(), active, raw, Scratch())
        if first:
            first.scores.masked_fill_(~active[:, None], -torch.inf)
            offer = Offer(*(torch.cat(pair, 1) for pair in zip(offer, first, strict=True)))
        parts = layout, self.settings, special, state, forward, shortlist.wanted
        return dense(expanded(*parts, unflat(offer, state.beams.alive.shape), faulty))

    def match(self, state: State, expansion: Expansion) -> tuple[Candidates, Tensor]:
        if not self._narrow:
            return dense(super().match(state, expansion))
        layout, settings, plugins = self.layout, self.settings, self.plugins
        stops = plugins.stops(state, expansion.tokens)
        candidates, rank = match(
            layout, settings, self.special.eos_ids, self.matcher, state, expansion,
            stops.contiguous() if isinstance(stops, Tensor) else None,
            max(plugins.reserved, int(layout.forced_end is not None)), self.runner.model.vocab,
        )  # fmt: skip
        candidates = capped(layout, candidates)
        return self.ranked(state, candidates) if plugins.rescores else (candidates, rank)

    def roll_out(self, plan: lookahead.RolloutPlan) -> lookahead.RolledOut:
        fits = self._narrow and plan.ranking.base.shape[1] <= MOST_CANDIDATES
        return roll_out(plan) if fits and plan.lookahead.kind in ("greedy", "soft") else super().roll_out(plan)

    def finish(self, state: State, candidates: Candidates, rank: Tensor) -> Finished:
        if rank.shape[1] > MOST_CANDIDATES or not self._narrow:
            return super().finish(state, candidates, rank)
        return finish(self.settings, state, candidates, rank)

    def select(self, candidates: Candidates, rank: Tensor) -> Tensor:
        if rank.shape[1] > MOST_CANDIDATES:
            return super().select(candidates, rank)
        out = empty_selection(rank, self.layout.num_beams)
        select_into(out, rank, candidates.group, candidates.valid, candidates.ends)
        return out[0]

    def fork(
        self,
        state: State,
        expansion: Expansion,
        candidates: Candidates,
        ahead: LookaheadResult,
        finished: Finished,
        columns: Tensor,
    ) -> State:
        return fork(self.settings, state, expansion, candidates, dense(ahead), finished, columns)
