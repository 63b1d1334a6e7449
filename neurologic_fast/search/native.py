"""The step's phases on the native kernels. What they do not cover is left to the torch phases, which use native ops."""

from torch import Tensor

from neurologic_kernels import native

from ..constraints.matching import BatchState, NextTokens
from ..runtime.rows import Branches
from .expand import Forward, Offer, changed_scores, expanded
from .match import capped, label_weights
from .state import Beams, Candidates, Expansion, Finished, LookaheadResult, RolloutCache, State
from .step import SearchStep


class NativeSearch(SearchStep):
    def expand(self, state: State, forward: Forward) -> Expansion:
        layout, kernels, matcher = self.layout, native.kernels(), self.matcher.native
        if layout.filtered or self.plugins.truncates or layout.min_p or layout.drawn_from > layout.tokens_per_beam:
            return super().expand(state, forward)
        required = self.matcher.max_constraint_tokens
        width = layout.tokens_per_beam + required + (layout.forced_end is not None) + layout.objective.changes_scores
        wanted, offer, faulty = kernels.empty_offer(matcher, state.beams.match, width)
        parts = layout, self.settings, self.special, state
        wanted, offer = NextTokens(*wanted), Offer(*offer)
        for chunk in changed_scores(layout, self.settings, self.plugins, state, forward):
            kernels.fill_offer(matcher, *parts, wanted, offer, required, faulty, forward.active, *chunk)
            del chunk  # or two chunks of logits would exist at once
        return expanded(*parts, forward, wanted, offer, faulty)

    def match(self, state: State, expansion: Expansion) -> tuple[Candidates, Tensor]:
        layout, plugins = self.layout, self.plugins
        outcome, stops = (
            self.matcher.advance(state.beams.match, expansion.tokens),
            plugins.stops(state, expansion.tokens),
        )
        *before, ends, group, unmet, rank = native.kernels().rank_candidates(
            self.matcher.native, self.settings, state, expansion, outcome, self.special.eos_ids,
            label_weights(outcome.state.met.shape[2], outcome.need.device), None if stops is False else stops,
            max(plugins.reserved, int(layout.forced_end is not None)), not layout.unconstrained,
        )  # fmt: skip
        candidates = Candidates._make((*before, outcome, ends, group, unmet))
        candidates = capped(layout, candidates)
        again = layout.do_sample or plugins.rescores
        return self.ranked(state, candidates) if again else (candidates, rank)

    def finish(self, state: State, candidates: Candidates, rank: Tensor) -> Finished:
        parts = native.kernels().finish(self.settings, state, candidates, rank)
        return Finished(*parts) if parts else state.finished

    def select(self, candidates: Candidates, rank: Tensor) -> Tensor:
        masks = candidates.valid, candidates.ends
        return native.kernels().grouped_topk(rank, candidates.group, self.layout.num_beams, *masks)[0]

    def fork(
        self,
        state: State,
        expansion: Expansion,
        candidates: Candidates,
        ahead: LookaheadResult,
        finished: Finished,
        columns: Tensor,
    ) -> State:
        if expansion.active is not state.beams.alive:  # some tasks sat the step out
            return super().fork(state, expansion, candidates, ahead, finished, columns)
        rollout = ahead.rollout if state.beams.rollout else None
        beams, match, branches, rollout, length, faulty = native.kernels().fork_beams(
            self.settings, state, expansion, candidates, ahead.rank, rollout, finished, columns
        )
        rest = BatchState(*match), Branches(*branches), rollout and RolloutCache(*rollout)
        return State(Beams._make((*beams, *rest)), finished, length, faulty)
