"""From tasks to finished hypotheses: batches within a memory budget, on the path that suits the device."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..constraints.matcher import Matcher
from ..errors import LimitError, ModelError
from ..models.cache import ForkedCache
from ..models.forked import ForkedModel
from ..profiling import Meter
from ..tensors import assign, bucket, each, exact, padded
from . import plan
from .graphs import CudaRecorder, Eager, Graphs
from .options import Options
from .repair import conclude, repair
from .scheduler import Observer, Search
from .state import Hooks, Hypothesis, Inputs, Setup, Task
from .verdicts import final

_KEPT_SEARCHES = 8


def _out_of_memory(error: Exception) -> bool:
    """The CPU allocator, cuBLAS and Triton say so only in words."""
    words = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(word in str(error) for word in words)


class Engine:
    """Not safe for threads: the decoder holds a lock."""

    def __init__(self, model: ForkedModel, backend: str, budget: int, suppressed: Sequence[int]) -> None:
        self.model, self.backend, self.budget, self.suppressed = model, backend, budget, list(suppressed)
        self._batch_budget = budget  # lowered when a batch runs out of memory all the same
        self.meter = Meter()
        self.fixed = backend == "triton"
        self.recorder: Callable[[torch.device], Any] | None = CudaRecorder if model.device.type == "cuda" else None
        self.search_class, self.matcher_class = Search, Matcher
        self._kept: collections.OrderedDict[Any, tuple[Search, int]] = collections.OrderedDict()

    def run(
        self, tasks: Sequence[Task], options: Options, hooks: Hooks | None = None, observer: Observer | None = None
    ) -> list[list[Hypothesis]]:
        """Each task's hypotheses, best first. The tasks are all of one kind."""
        with torch.inference_mode(), torch.cuda.device_of(self.model.embedding.weight), self.meter.phase("other"):
            # A caller's processors and an observer expect to see the whole batch.
            whole = len(tasks) == 1 or bool(hooks or observer)
            needed = plan.memory(self.model, options, tasks, self.fixed)
            if whole or needed <= self._batch_budget:
                try:
                    return self._search(tasks, options, hooks, observer)
                except (MemoryError, RuntimeError) as error:
                    if not _out_of_memory(error):
                        raise
                torch.cuda.empty_cache()  # out here, where the traceback no longer holds the search's tensors
                if whole:
                    raise LimitError("the search ran out of memory. Lower num_beams, max_new_tokens or the lookahead")
                self._batch_budget = needed * 3 // 4
        return self.run(tasks[: len(tasks) // 2], options) + self.run(tasks[len(tasks) // 2 :], options)

    def check_memory(self, tasks: Sequence[Task], options: Options) -> None:
        needed = plan.memory(self.model, options, tasks, self.fixed)
        if needed > self.budget:
            raise LimitError(
                f"this search could take {needed / 2**20:,.0f} MiB, and max_memory is {self.budget / 2**20:,.0f} MiB. "
                "Lower num_beams, max_new_tokens or the lookahead, or raise max_memory"
            )

    def _search(
        self, tasks: Sequence[Task], options: Options, hooks: Hooks | None, observer: Observer | None
    ) -> list[list[Hypothesis]]:
        self.check_memory(tasks, options)
        try:
            with self.meter.phase("prepare"):
                search = self.prepare(tasks, options, hooks, observer)
            search.run()
        except BaseException:
            self._kept.clear()  # a search that was cut short may hold a half-made graph
            raise
        state = search.state
        if state.faulty.any():
            advice = " float16 overflows in some models; try bfloat16 or float32." * (self.model.dtype == torch.float16)
            raise ModelError(f"the model gave NaN or infinite logits.{advice}")
        finished = each(torch.Tensor.tolist, state.finished)  # type: ignore[arg-type]
        results = []
        for row, task in enumerate(tasks):
            clauses = len(task.constraints.clauses)
            found = [
                Hypothesis(tokens[:length], logprob, score, met[:clauses])
                for count, score, logprob, length, tokens, met in zip(*(part[row] for part in finished), strict=True)
                if count >= 0
            ]
            if task.guide and not found:  # the repair knows nothing of guides
                raise ModelError("the model gives no chance to any sentence of the forest that the search reached")
            if not found or not all(found[0].met):
                tokens = found[0].tokens if found else state.beams.tokens[row, 0, : state.length[row]].tolist()
                found = self._repaired(task, tokens, search.setup, found)
            if task.judge:
                with self.meter.phase("judge"):
                    found = final(options, task, found)
            results.append(found)
        return results

    def prepare(
        self, tasks: Sequence[Task], options: Options, hooks: Hooks | None = None, observer: Observer | None = None
    ) -> Search:
        """A search at its first step. With CUDA graphs, one of the same shapes is refilled, and its graphs serve."""
        model, free = self.model, tasks[0].constraints._free
        steered = tasks if tasks[0].guide or tasks[0].judge else ()
        fixed = self.fixed and not hooks and not observer and not steered
        size = bucket if fixed else exact
        constraints = [task.constraints for task in tasks]
        matcher = self.matcher_class(constraints, model.device, backend=self.backend, _size=size)
        inputs, tables = self._inputs(tasks, options, size), matcher._tables
        prompts = [task.prompt for task in tasks]
        sources = [task.source or [] for task in tasks] if model.encoder_decoder else None

        shapes: Any = each(lambda x: tuple(x.shape), (tables, inputs))  # type: ignore[arg-type, return-value]
        key = options, free, shapes, ForkedCache._extents(prompts, sources, size)
        if fixed and key in self._kept:
            self._kept.move_to_end(key)
            search = self._kept[key][0]
            assign((search.setup.matcher._tables, search.setup.inputs), (tables, inputs))
            search.setup.cache._load(prompts, sources)
            assign(search.state, plan.first_state(search.setup, matcher, tasks))
            return search

        needed = plan.memory(model, options, tasks, fixed)
        while self._kept and (
            len(self._kept) >= _KEPT_SEARCHES or needed + sum(held for _, held in self._kept.values()) > self.budget
        ):
            self._kept.popitem(last=False)
        candidates = plan.count_candidates(options, free, model.vocab, tables.guides)
        slots, depth = plan.cache_size(options, len(tasks), candidates, tables.spellings.tokens.shape[2], fixed)
        cache = ForkedCache(
            model, prompts, sources=sources, slots=slots, max_tokens=depth,
            backend=self.backend, _size=size, _meter=self.meter,
        )  # fmt: skip
        if fixed and self.recorder:  # it will be refilled, and a ban list's table is not its own
            matcher._tables = each(torch.clone, tables)
        setup = Setup(options, cache, matcher, inputs, hooks, self.meter, self.backend, free, fixed, steered)
        graphs = (
            Graphs(self.recorder(model.device), self.meter, self._no_graphs) if fixed and self.recorder else Eager()
        )
        search = self.search_class(setup, plan.first_state(setup, matcher, tasks), graphs, observer)
        if isinstance(graphs, Graphs):
            self._kept[key] = search, needed
        return search

    def _no_graphs(self, _: Exception) -> None:
        self.recorder = None

    def _inputs(self, tasks: Sequence[Task], options: Options, size: Callable[[int], int]) -> Inputs:
        vocabulary, vocab = tasks[0].constraints._vocabulary, self.model.vocab
        # A special token has no text, so it could stand in for an end that is not allowed yet.
        never = {*vocabulary.missing, *self.suppressed, *(() if tasks[0].constraints._free else vocabulary.special)}
        blocked = torch.arange(vocab) >= len(vocabulary)
        blocked[[token for token in never - set(options.eos_token_id) if token < vocab]] = True
        history = padded([task.prompt[::-1] for task in tasks], size(max(len(task.prompt) for task in tasks)), -1)
        ends = torch.tensor(options.eos_token_id, dtype=torch.int64)
        inputs = Inputs(history.flip(1), torch.tensor([task.seed for task in tasks]), blocked, ends)
        return each(lambda x: x.to(self.model.device), inputs)

    def _repaired(self, task: Task, tokens: list[int], setup: Setup, found: list[Hypothesis]) -> list[Hypothesis]:
        """One that meets every clause if it can be made; else those found; else the text up to the dead end."""
        with self.meter.phase("repair"):
            # A caller's processors and criteria may have closed the other ways, and cannot be overruled.
            better = None if setup.hooks else repair(setup, task, tokens)
            return found if found and better is None else [conclude(setup, task, better or tokens)]
