"""One step of the request tables: a shared pass through the model, then each table's search."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..constraints.arena import ConstraintArena
from ..constraints.matching import BatchMatcher
from ..runtime.runner import ModelRunner, compact
from ..search.expand import Forward
from ..search.plugins import Plugins
from ..search.step import Search
from ..tensors import flat, tree_where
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
        for table in tables:
            beams, (active, count) = table.state.beams, table.runnable(runner)
            branches = runner.pool.append(flat(beams.branches), flat(active))
            passes.append((active, branches))
            batches.append(compact(branches, flat(beams.last), flat(active), count))

        stepped: list[Table] = []
        errors: dict[Seat, Exception] = {}
        for table, (active, branches), logits in zip(tables, passes, runner.forward_together(batches), strict=True):
            (settings, constraints, before), tasks = table.rows, table.tasks
            matcher = self.matcher_class([task.program for task in tasks], constraints, self.arena, runner.backend)
            plugins = Plugins(tasks, runner.meter)
            search = self.search_class(table.layout, settings, table.special, matcher, plugins, runner)
            state = search.step(before, Forward(flat(active), branches, logits))
            if active is not before.beams.alive:  # a task that sat the step out stays as it was
                state = state._replace(beams=tree_where(active.any(1), state.beams, before.beams))
            stepped.append(table.advanced(state))
            errors |= {table.seats[row]: error for row, error in plugins.errors.items()}
        return stepped, errors
