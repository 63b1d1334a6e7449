"""NeuroLogic A*esque: expand, match, look ahead, select, fork."""

from dataclasses import dataclass

from torch import Tensor

from ..constraints.matching import BatchMatcher
from ..runtime.runner import ModelRunner
from .expand import Forward, expand
from .fork import fork
from .lookahead import RolledOut, RolloutPlan, look_ahead, roll_out
from .match import match
from .plugins import Plugins, Trace
from .ranking import base_rank
from .selection import finish, select
from .settings import Layout, Settings, SpecialTokens
from .state import Candidates, Expansion, Finished, LookaheadResult, State


@dataclass(frozen=True)
class SearchStep:
    """A batch of searches with one layout. Its phases are torch ops; a subclass may fuse them, or change a rule."""

    layout: Layout
    settings: Settings
    special: SpecialTokens
    matcher: BatchMatcher
    plugins: Plugins
    runner: ModelRunner

    def step(self, state: State, forward: Forward) -> State:
        """``forward`` brings the model's logits for the beams of ``state``."""
        phase = self.runner.meter.phase
        with phase("expand"):
            expansion = self.plugins.open(state, self.expand(state, forward))
        with phase("match"):
            candidates, rank = self.match(state, expansion)
        with phase("lookahead"):
            ahead = self.look_ahead(state, expansion, candidates, rank)
        with phase("select"):
            finished = self.finish(state, candidates, ahead.rank)
            columns = self.select(candidates, ahead.rank)
            self.plugins.observe(Trace(state, candidates, rank, ahead, columns))
        with phase("fork"):
            return self.fork(state, expansion, candidates, ahead, finished, columns)

    def expand(self, state: State, forward: Forward) -> Expansion:
        parts = self.layout, self.settings, self.special, self.matcher, self.plugins
        return expand(*parts, self.runner.backend, state, forward)

    def match(self, state: State, expansion: Expansion) -> tuple[Candidates, Tensor]:
        """Also their ranks, before lookahead."""
        parts = self.layout, self.settings, self.special.eos_ids, self.matcher, self.plugins
        return self.ranked(state, match(*parts, state, expansion))

    def ranked(self, state: State, candidates: Candidates) -> tuple[Candidates, Tensor]:
        candidates = self.plugins.rescore(state, candidates)
        return candidates, base_rank(self.layout, self.settings, state.length, candidates, self.runner.model.vocab)

    def look_ahead(self, state: State, expansion: Expansion, candidates: Candidates, rank: Tensor) -> LookaheadResult:
        parts = self.layout, self.settings, self.special, self.matcher, self.runner
        return look_ahead(*parts, state, expansion, candidates, rank, self.roll_out)

    def roll_out(self, plan: RolloutPlan) -> RolledOut:
        return roll_out(plan)

    def finish(self, state: State, candidates: Candidates, rank: Tensor) -> Finished:
        return finish(self.settings, state, candidates, rank, self.runner.backend)

    def select(self, candidates: Candidates, rank: Tensor) -> Tensor:
        """[R, K]: the columns of the next beam, filled up with -1."""
        return select(candidates, rank, self.layout.num_beams, self.runner.backend)[0]

    def fork(
        self,
        state: State,
        expansion: Expansion,
        candidates: Candidates,
        ahead: LookaheadResult,
        finished: Finished,
        columns: Tensor,
    ) -> State:
        return fork(self.layout, self.settings, state, expansion, candidates, ahead, finished, columns)
