"""The model runner: rows of the search tree in, logits out. With the ops, it alone knows what device it is on."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from neurologic_kernels import Context, vocab_scan

from .. import limits
from ..profiling import Meter
from ..tensors import Tree, rows_of, scatter_rows, tree_cat, tree_map, upload
from . import graphs
from .attention import ForwardContext
from .cuda import CudaQueue, Read, to_host
from .families import Family
from .graphs import Inputs, ModelGraphs
from .kv_pool import Branches, KVPool, Placement, Prompt

CHUNK_ROWS = {"cpu": 128, "cuda": graphs.MOST_ROWS}  # the most rows whose logits exist at one time
_PREFILL_ROWS = {"cpu": 256, "cuda": 4096}
_FIRST_SLOTS = 1 << 15  # a pool that grows takes the graphs with it, so with graphs it starts large


class Rows(NamedTuple):
    """The rows of a batch that go through the model."""

    places: Tensor  # [n]: in the batch
    branches: Branches  # each ends in the slot of its input. One of length 0 is padding.
    inputs: Tensor  # token ids [n], or embeddings [n, dim]


Chunks = Iterator[tuple[Tensor, Tensor]]  # places [rows] and logits [rows, vocab], which hold until the next pass


def compact(branches: Branches, inputs: Tensor, active: Tensor, count: int) -> Rows:
    """The ``active`` rows, of which there are at most ``count``, and idle ones as padding. It reads nothing back."""
    index = (~active).argsort(stable=True)[:count]
    return Rows(index, *rows_of((branches._replace(length=branches.length * active), inputs), index))


def reduce_chunks(read: Callable[[Tensor, Tensor], Tree], chunks: Chunks, total: int) -> Tree:
    """What ``read(places, logits)`` makes of each chunk, in a batch of ``total`` rows. The other rows mean nothing."""
    # Unlike a loop's variable, starmap lets go of one chunk's logits before the next is made.
    index, parts = tree_cat(list(itertools.starmap(lambda rows, logits: (rows, read(rows, logits)), chunks)))
    return scatter_rows(parts, index, total)


class ModelRunner:
    """``queue`` brings graphs, and reads that come a step late. ``budget`` is the bytes that the pool may take."""

    def __init__(
        self, model: Family, backend: str, meter: Meter, budget: int = 0, queue: CudaQueue | None = None
    ) -> None:
        self.model, self.backend, self.meter, self.queue = model, backend, meter, queue
        self.chunk_rows = CHUNK_ROWS.get(model.device.type, CHUNK_ROWS["cpu"])
        most = budget // model.slot_bytes
        self.pool = KVPool(model, min(_FIRST_SLOTS, most // 2) if queue else 0, most * 3 // 4)
        depth = min(model.context_length or limits.NEW_TOKENS, limits.NEW_TOKENS)
        self.graphs = ModelGraphs(queue, depth) if queue else None
        self._bias: Tensor | None = None
        self._distances = 0
        self._captured_with: Any = None  # the storage and the bias that the graphs point into

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        stream = self.queue.active() if self.queue else contextlib.nullcontext()
        with torch.inference_mode(), torch.cuda.device_of(self.model.embedding.weight), stream:
            yield

    def checkpoint(self) -> Read[Any]:
        return self.queue.checkpoint() if self.queue else to_host

    def round_up(self, rows: int) -> int:
        """So many rows run for the price of ``rows``."""
        return graphs.bucket(rows) if self.graphs and rows else rows

    def prefill(self, prompts: Mapping[int, Prompt], slots: int, depth: int, live: Sequence[Branches] = ()) -> None:
        """Store ``prompts`` under their numbers, for trees of up to ``depth`` tokens. See ``KVPool.reserve``."""
        held, placement = self.pool.placement, self.pool.reserve(prompts, slots, live)
        distances = depth + 1 + max(len(prompt.prefix) for prompt in prompts.values())
        if distances > self._distances:
            distances = max(distances, 2 * limits.NEW_TOKENS if self.graphs else 2 * self._distances)
            self._bias, self._distances = self.model.relative_bias(distances), distances
        self._store_sources({ids: at for ids, at in placement.sources.items() if ids and ids not in held.sources})
        self._store_prefixes([prompt for prompt in placement.prefixes if prompt not in held.prefixes], placement)
        self.pool.placement = placement

    def forward(self, rows: Rows) -> Chunks:
        total = len(rows.places)
        size = -(-total // -(-total // self.chunk_rows)) if total else 1
        for at in range(0, max(1, total), size):
            index, branches, inputs = tree_map(lambda x: x[at : at + size], rows)  # noqa: B023
            yield index, self.logits(branches, inputs)

    def forward_together(self, batches: Sequence[Rows]) -> Iterator[Chunks]:
        """``forward`` for each batch, in one pass for as many as fit in a chunk."""
        waiting = list(batches)
        while waiting:
            group = [waiting.pop(0)]
            while waiting and sum(len(rows.places) for rows in (*group, waiting[0])) <= self.chunk_rows:
                group.append(waiting.pop(0))
            if len(group) == 1:
                yield self.forward(group[0])
                continue
            depth = max(rows.branches.path.shape[1] for rows in group)
            branches, inputs = tree_cat([(_deepened(rows.branches, depth), rows.inputs) for rows in group])
            logits = self.logits(branches, inputs)
            logits = logits.clone() if self.graphs else logits  # the first batch's lookahead would overwrite them
            for rows, own in zip(group, logits.split([len(rows.places) for rows in group]), strict=True):
                yield iter([(rows.places, own)])

    def logits(self, branches: Branches, inputs: Tensor) -> Tensor:
        if not len(inputs):
            return torch.zeros(0, self.model.vocab, dtype=self.model.dtype, device=inputs.device)
        spans = self.pool.spans().index_select(0, branches.prompt) * (branches.length > 0)[:, None]
        vectors = inputs if inputs.is_floating_point() else self.model.embedding(inputs)
        return self._run(Inputs(vectors, spans.T.contiguous(), branches.path, branches.length), head=True)

    def score(self, prompt: int, last: int, tokens: list[int]) -> list[float]:
        """The log-probability of each token after a prompt whose last token is ``last``. It takes a slot for each."""
        if not tokens:
            return []
        ids = upload(torch.tensor([last, *tokens]), self.model.device)
        index = torch.arange(len(tokens), device=ids.device)
        with self.pool.scratch():
            # A row sees what the others write in its pass, so all of them can run at once.
            singles = self.pool.append(Branches(index, index[:, None], index * 0), index >= 0)
            branches = Branches(torch.full_like(index, prompt), singles.path.T.expand(len(index), -1), index + 1)

            def read(rows: Tensor, logits: Tensor) -> Tensor:
                return vocab_scan(logits, 0, pick=ids[rows + 1, None], backend=self.backend).picked[:, 0]

            return reduce_chunks(read, self.forward(Rows(index, branches, ids[:-1])), len(tokens)).tolist()

    def _store_sources(self, sources: Mapping[tuple[int, ...], range]) -> None:
        if not sources:
            return
        device = self.model.device
        slots = upload(torch.tensor([slot for at in sources.values() for slot in at]), device)
        padding = slots.new_zeros(4, 1)  # a row that sees and writes nothing
        with self.meter.phase("forward"):
            states = torch.cat([self.model.encode(upload(torch.tensor(ids), device)) for ids in sources])
            forked = self._context(Inputs(states[:1], padding, padding[:1], padding[0]))
            self.model.run(states[:1], forked._replace(source_slots=slots), head=False, source=states)
        self.meter.count(rows=1)

    def _store_prefixes(self, prompts: list[Prompt], placement: Placement) -> None:
        """Each token is a row whose prefix is the tokens before it."""
        first, device = self.pool.storage.tree, self.model.device
        table = [
            (first + placement.prefixes[prompt].start, at, source.start, len(source), token)
            for prompt in prompts
            for source in [placement.sources[prompt.source]]
            for at, token in enumerate(prompt.prefix)
        ]
        size = _PREFILL_ROWS.get(device.type, _PREFILL_ROWS["cpu"])
        for part in upload(torch.tensor(table), device).split(size) if table else ():
            columns = part.T.contiguous()
            path, length = (columns[0] + columns[1])[:, None], torch.ones_like(columns[0])
            self._run(Inputs(self.model.embedding(columns[4]), columns[:4], path, length), head=False)

    def _run(self, inputs: Inputs, head: bool) -> Tensor:
        rows = len(inputs.length)
        with self.meter.phase("forward"):
            # Under autocast a graph would keep the addresses of weights that were cast for one call.
            if not self.graphs or rows > graphs.MOST_ROWS or torch.is_autocast_enabled(self.model.device.type):
                self.meter.count(rows=rows)
                return self._call_model(inputs, head)
            addresses = weakref.ref(self.pool.storage), self._distances
            if addresses != self._captured_with:
                self.graphs.captured.clear()
                self._captured_with = addresses
            self.meter.count(rows=graphs.bucket(rows, head))
            return self.graphs.run(self._call_model, inputs, head)

    def _call_model(self, inputs: Inputs, head: bool) -> Tensor:
        return self.model.run(inputs.vectors, self._context(inputs), head)

    def _context(self, inputs: Inputs) -> ForwardContext:
        _, spans, path, length = inputs
        source = Context(spans[2], spans[3], path, torch.zeros_like(length)) if self.model.encoder_decoder else None
        context = Context(spans[0], spans[1], path, length)
        return ForwardContext(self.pool.storage, context, source, self._bias, self.backend)


def _deepened(branches: Branches, depth: int) -> Branches:
    return branches._replace(path=torch.nn.functional.pad(branches.path, (0, depth - branches.path.shape[1])))
