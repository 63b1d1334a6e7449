"""One step of the request tables: a shared pass through the model, then each table's search."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..constraints.arena import ConstraintArena
from ..constraints.matching import BatchMatcher
from ..runtime.runner import ModelRunner
from ..search.expand import Forward
from ..search.native import NativeSearch
from ..search.plugins import Plugins
from ..search.step import Search
from .request import Seat
from .table import Table


@dataclass
class Stepper:
    """A benchmark may put in subclasses that select or match by other rules."""

    runner: ModelRunner
    arena: ConstraintArena
    search_class: type[Search] = Search
    matcher_class: type[BatchMatcher] = BatchMatcher

    def step(self, tables: Sequence[Table]) -> tuple[list[Table], dict[Seat, Exception]]:
        """The tables one token on, and what their plugins raised."""
        runner, passes, batches = self.runner, [], []
        runner.expect([
            max(len(task.prompt) + progress.tokens, len(task.source or ()))
            for table in tables
            for task, progress in zip(table.tasks, table.progress, strict=True)
        ])  # fmt: skip
        for table in tables:
            beams, (active, count) = table.state.beams, table.runnable(runner)
            branches, rows = runner.pool.extend_beams(beams.branches, active, beams.last, count)
            passes.append((active, branches))
            batches.append(rows)

        stepped: list[Table] = []
        errors: dict[Seat, Exception] = {}
        for table, (active, branches), logits in zip(tables, passes, runner.forward_together(batches), strict=True):
            (settings, constraints, before), tasks = table.rows, table.tasks
            matcher = table.matcher
            if self.matcher_class is not BatchMatcher:
                matcher = self.matcher_class(matcher.programs, constraints, self.arena, runner.backend)
            plugins = Plugins(tasks, runner.meter)
            search = self._search_class()(table.layout, settings, table.special, matcher, plugins, runner)
            state = search.step(before, Forward(active, branches, logits))
            stepped.append(table.advanced(state))
            errors |= {table.seats[row]: error for row, error in plugins.errors.items()}
        return stepped, errors

    def _search_class(self) -> type[Search]:
        if self.runner.backend == "torch" or (self.search_class, self.matcher_class) != (Search, BatchMatcher):
            return self.search_class
        if self.runner.backend == "native":
            return NativeSearch
        from ..search.fused.step import FusedSearch  # it imports triton

        return FusedSearch
