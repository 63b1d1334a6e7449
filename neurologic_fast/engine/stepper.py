"""One step of the request tables: a shared pass through the model, then each table's search."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..common.tensors import tree_cat
from ..constraints.arena import ConstraintArena
from ..constraints.matching import BatchMatcher
from ..runtime.rows import Rows
from ..runtime.runner import Chunks, ModelRunner
from ..search.expand import Forward
from ..search.native import NativeSearch
from ..search.plugins import Plugins
from ..search.step import SearchStep
from ..search.task import NotReady
from .request import RequestSlot
from .table import Table


class Stepped(NamedTuple):
    tables: list[Table]  # one token on
    errors: dict[RequestSlot, Exception]  # what their plugins raised
    logits: list[Tensor]  # of the other rows


@dataclass
class Stepper:
    """A benchmark may put in subclasses that select or match by other rules."""

    runner: ModelRunner
    arena: ConstraintArena
    search_class: type[SearchStep] = SearchStep
    matcher_class: type[BatchMatcher] = BatchMatcher

    def step(self, tables: Sequence[Table], extras: Sequence[Rows] = (), lengths: Sequence[int] = ()) -> Stepped:
        """``extras`` share the tables' pass, and have so many ``lengths`` of positions behind them."""
        runner, passes, batches = self.runner, [], []
        runner.expect([
            max(len(task.prompt) + progress.tokens, len(task.source or ()))
            for table in tables
            for task, progress in zip(table.tasks, table.progress, strict=True)
        ] + list(lengths))  # fmt: skip
        for table in tables:
            beams, (active, count) = table.state.beams, table.runnable(runner)
            branches, rows = runner.pool.extend_beams(beams.branches, active, beams.last, count)
            passes.append((active, branches))
            batches.append(rows)

        stepped: list[Table] = []
        errors: dict[RequestSlot, Exception] = {}
        chunks, others = runner.forward_together([*extras, *batches]), []
        for own in itertools.islice(chunks, len(extras)):
            # A graph's next pass would overwrite them.
            others.append(tree_cat([logits.clone() if runner.graphs else logits for _, logits in own]))
        for table, (active, branches), logits in zip(tables, passes, chunks, strict=True):
            (settings, constraints, before), tasks = table.rows, table.tasks
            matcher = table.matcher
            if self.matcher_class is not BatchMatcher:
                matcher = self.matcher_class(matcher.programs, constraints, self.arena, runner.backend)
            plugins = Plugins(tasks, runner.meter)
            search = self._search_class()(table.layout, settings, table.special, matcher, plugins, runner)
            if any(slot.handle.request.logit_bias for slot in table.slots):
                logits = _biased(logits, table)
            try:
                stepped.append(table.advanced(search.step(before, Forward(active, branches, logits))))
            except NotReady:
                stepped.append(table)
            errors |= {table.slots[row]: error for row, error in plugins.errors.items()}
        return Stepped(stepped, errors, others)

    def _search_class(self) -> type[SearchStep]:
        if self.runner.backend == "torch" or (self.search_class, self.matcher_class) != (SearchStep, BatchMatcher):
            return self.search_class
        if self.runner.backend == "native":
            return NativeSearch
        from ..search.fused.step import FusedSearch  # it imports triton

        return FusedSearch


def _biased(chunks: Chunks, table: Table) -> Chunks:
    for places, logits in chunks:
        for row, slot in enumerate(table.slots):
            if bias := slot.handle.request.logit_bias:
                bias.add(logits, places // table.layout.num_beams == row)
        yield places, logits
