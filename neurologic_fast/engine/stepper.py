"""One step of the request tables: a shared pass through the model, then each table's search."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..common.tensors import tree_cat
from ..runtime.runner import Chunks, ModelRunner
from ..search.expand import Forward
from ..search.native import NativeSearch
from ..search.plugins import Plugins
from ..search.step import SearchStep
from ..search.task import NotReady
from .feed import Feed
from .request import RequestSlot
from .table import Table
from .texts import Texts, end_to_end


class Stepped(NamedTuple):
    tables: list[Table]  # one token on
    errors: dict[RequestSlot, Exception]  # what their plugins raised
    texts: dict[RequestSlot, Texts]
    answers: dict[RequestSlot, Any]  # of the calls that are in no table


@dataclass
class Stepper:
    """A test may put in a ``search_class`` that compares the kernels with their references."""

    runner: ModelRunner
    search_class: type[SearchStep] = SearchStep

    def step(self, tables: Sequence[Table], feed: Feed) -> Stepped:
        """A table whose tasks are among the calls of the ``feed`` has its logits from there."""
        runner, passes, batches = self.runner, [], []
        for table in tables:
            beams, (active, count) = table.state.beams, table.runnable(runner)
            branches = beams.branches
            if table.slots[0] not in feed.calls:
                branches, rows = runner.pool.extend_beams(branches, active, beams.last, count)
                batches.append(rows)
            passes.append((active, branches))
        chunks, fed = runner.forward_together([*feed.rows, *batches], feed.independent), None
        if feed.rows:  # a graph's next pass would overwrite them
            fed = tree_cat([logits.clone() if runner.graphs else logits for _, logits in next(chunks)])
        texts, answers = feed.finished(fed)
        runner.meter.count(steps=bool(feed.rows or batches))

        stepped: list[Table] = []
        errors: dict[RequestSlot, Exception] = {}
        for table, (active, branches) in zip(tables, passes, strict=True):
            if table.slots[0] in feed.calls:
                own = end_to_end([answers.pop(slot) for slot in table.slots])
                logits: Chunks = iter([(torch.arange(len(own), device=own.device), own)])
            else:
                logits = _biased(next(chunks), table)
            (settings, _, before), tasks, matcher = table.rows, table.tasks, table.matcher
            plugins = Plugins(tasks, runner.meter)
            search = self._search_class()(table.layout, settings, table.special, matcher, plugins, runner)
            try:
                stepped.append(table.advanced(search.step(before, Forward(active, branches, logits))))
            except NotReady:
                stepped.append(table)
            errors |= {table.slots[row]: error for row, error in plugins.errors.items()}
        return Stepped(stepped, errors, texts, answers)

    def _search_class(self) -> type[SearchStep]:
        if self.runner.backend == "torch" or self.search_class is not SearchStep:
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
