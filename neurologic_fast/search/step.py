"""NeuroLogic A*esque: expand, match, look ahead, select, fork."""

from dataclasses import dataclass

from torch import Tensor

from ..constraints.matching import BatchMatcher
from ..runtime.runner import ModelRunner
from .expand import Forward, expand
from .fork import fork
from .lookahead import look_ahead
from .match import match
from .plugins import Plugins, Trace
from .ranking import base_rank
from .selection import finish, select
from .settings import Layout, Settings, SpecialTokens
from .state import Candidates, State


@dataclass(frozen=True)
class Search:
    """A batch of searches with one layout. A subclass may select by another rule."""

    layout: Layout
    settings: Settings
    special: SpecialTokens
    matcher: BatchMatcher
    plugins: Plugins
    runner: ModelRunner

    def step(self, state: State, forward: Forward) -> State:
        """``forward`` brings the model's logits for the beams of ``state``."""
        layout, settings, special = self.layout, self.settings, self.special
        matcher, plugins, runner = self.matcher, self.plugins, self.runner
        phase = runner.meter.phase

        with phase("expand"):
            wanted = matcher.next_tokens(state.beams.match)
            expansion = expand(layout, settings, special, matcher, plugins, runner, state, wanted, forward)
        with phase("match"):
            candidates = match(layout, settings, special.eos_ids, matcher, plugins, state, wanted, expansion)
            candidates = plugins.rescore(state, candidates)
            rank = base_rank(layout, settings, state.length, candidates, runner.model.vocab)
        with phase("lookahead"):
            ahead = look_ahead(layout, settings, special, matcher, runner, state, expansion, candidates, rank)
        with phase("select"):
            finished = finish(settings, state, candidates, ahead.rank, runner.backend)
            columns = self.select(candidates, ahead.rank)
            plugins.observe(Trace(state, candidates, rank, ahead, columns))
        with phase("fork"):
            return fork(layout, settings, state, expansion, candidates, ahead, finished, columns)

    def select(self, candidates: Candidates, rank: Tensor) -> Tensor:
        """[R, K]: the columns of the next beam, filled up with -1."""
        return select(candidates, rank, self.layout.num_beams, self.runner.backend)[0]
