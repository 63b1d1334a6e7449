"""The step's phases on the kernels. A phase that is too large for their registers is left to its reference."""

from torch import Tensor

from neurologic_kernels.building_blocks import empty_selection, select_into
from neurologic_kernels.constants import MAX_CANDIDATES, MAX_POPS

from ...common.tensors import unflat
from .. import lookahead
from ..expand import Forward, changed_scores
from ..match import capped
from ..state import Candidates, Expansion, Finished, LookaheadResult, State
from ..step import SearchStep
from .common import dense, widths
from .expand import Shortlist
from .fork import fork
from .lookahead import roll_out
from .match import match
from .selection import MAX_PLACES, finish


class FusedSearch(SearchStep):
    @property
    def _narrow(self) -> bool:
        return all(widths(self.matcher))

    def expand(self, state: State, forward: Forward) -> Expansion:
        layout, settings, plugins = self.layout, self.settings, self.plugins
        lacking = layout.filtered or plugins.truncates or layout.min_p or layout.count_penalties
        if lacking or layout.drawn_from > MAX_POPS or not self._narrow:
            return dense(super().expand(state, forward))
        shortlist = Shortlist(layout, settings, self.special, self.matcher, state, forward.active)
        for chunk in (
            changed_scores(layout, settings, plugins, state, forward) if plugins.changes_scores else forward.logits
        ):
            shortlist.read(*chunk)
        offer = unflat(shortlist.offer(), forward.active.shape)
        return dense(Expansion(forward.active, forward.branches, shortlist.wanted, *offer, shortlist.faulty))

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
        fits = self._narrow and plan.ranking.base.shape[1] <= MAX_CANDIDATES
        return roll_out(plan) if fits and plan.lookahead.kind in ("greedy", "soft") else super().roll_out(plan)

    def finish(self, state: State, candidates: Candidates, rank: Tensor) -> Finished:
        if rank.shape[1] > MAX_CANDIDATES or self.layout.places > MAX_PLACES:
            return dense(super().finish(state, candidates, rank))
        return finish(self.settings, state, candidates, rank)

    def select(self, candidates: Candidates, rank: Tensor) -> Tensor:
        if rank.shape[1] > MAX_CANDIDATES:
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
