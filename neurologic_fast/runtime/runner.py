"""The model runner: rows of the search tree in, logits out. With the ops, it alone knows what device it is on."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from neurologic_kernels import vocab_scan
from neurologic_kernels.forward import TOKEN

from ..common import limits
from ..common.profiling import Meter
from ..common.tensors import Tree, scatter_rows, tree_cat, tree_map, upload
from . import graphs
from .attention import ForwardContext
from .cuda import CudaQueue, Read, to_host
from .families import Family
from .graphs import ModelGraphs, Phase
from .kv_pool import Held, KVPool, Placement, Prompt
from .native_pass import NativePass
from .rows import Branches, Rows, tabled

CHUNK_ROWS = {"cpu": 128, "cuda": graphs.MOST_ROWS}  # the most rows whose logits exist at one time
_PREFILL_ROWS = {"cpu": 256, "cuda": 4096}
_FIRST_SLOTS = 1 << 15  # a pool that grows takes the graphs with it, so with graphs it starts large
_SHARED_TOKENS = 128  # from here on it pays to read a common start once for a block of rows
_LONG_PREFILL = {"cpu": 128, "cuda": graphs.MOST_ROWS}  # beyond it, torch's fused attention is the faster


Chunks = Iterator[tuple[Tensor, Tensor]]  # places [rows] and logits [rows, vocab], which hold until the next pass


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
        self._on_host = model.device.type == "cpu"
        self.chunk_rows = CHUNK_ROWS.get(model.device.type, CHUNK_ROWS["cpu"])
        most = budget // model.slot_bytes
        self.pool = KVPool(model, backend, min(_FIRST_SLOTS, most // 2) if queue else 0, most * 3 // 4)
        depth = min(model.context_length or limits.NEW_TOKENS, limits.NEW_TOKENS)
        self.graphs = ModelGraphs(queue, depth) if queue else None
        self._bias: Tensor | None = None
        self._distances = 0
        self._native: NativePass | None = None
        self._rotations: list[Tensor] = []
        self._lengths: Sequence[int] = ()
        self._captured_with: Any = None  # the storage and the bias that the graphs point into

    def active(self) -> contextlib.AbstractContextManager[Any]:
        return torch.inference_mode() if self._on_host and not self.queue else self._on_device()

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        stream = self.queue.active() if self.queue else contextlib.nullcontext()
        with torch.inference_mode(), torch.cuda.device_of(self.model.embedding.weight), stream:
            yield

    def checkpoint(self) -> Read[Any]:
        return self.queue.checkpoint() if self.queue else (lambda tree: tree) if self._on_host else to_host

    def round_up(self, rows: int) -> int:
        """So many rows run for the price of ``rows``."""
        return graphs.bucket(rows) if self.graphs and rows else rows

    def prefill(
        self,
        prompts: Mapping[int, Prompt],
        slots: int,
        depth: int,
        live: Sequence[Held] = (),
        alike: Mapping[int, Collection[int]] | None = None,
    ) -> None:
        """Store ``prompts`` under their numbers, for trees of up to ``depth`` tokens. See ``KVPool.reserve``.

        ``alike`` has, by a new prompt's number, those of stored ones whose start it may share, and copy.
        """
        held, placement = self.pool.placement, self.pool.reserve(prompts, slots, live)
        distances = depth + 1 + max(len(prompt.prefix) for prompt in prompts.values())
        if distances > self._distances:
            distances = max(distances, 2 * limits.NEW_TOKENS if self.graphs else 2 * self._distances)
            self._bias, self._distances = self.model.relative_bias(distances), distances
            self._native = None
        self.choose_pass()
        self._store_sources({ids: at for ids, at in placement.sources.items() if ids and ids not in held.sources})
        new = {prompt: number for number, prompt in prompts.items() if prompt not in held.prefixes}
        copied = {
            one: self.pool.copy_start(one, (alike or {}).get(number, ()), placement) for one, number in new.items()
        }
        self._store_prefixes(copied, placement)
        self.pool.placement = placement

    def choose_pass(self) -> None:
        """The native one, unless the model has hooks by now. Both use the same pool."""
        native = self.model.native_pass() if self.backend == "native" else None
        if native and not self._native:
            self._rotations = native.rotations(self._distances)
        self._native = native

    def expect(self, lengths: Sequence[int]) -> None:
        """The positions that each running task has behind it. They only choose the faster attention."""
        self._lengths = lengths

    def forward(self, rows: Rows, independent: bool = True) -> Chunks:
        """Unless ``independent``, a row may see the slots that others write in its pass."""
        total = len(rows.places)
        size = -(-total // -(-total // self.chunk_rows)) if total else 1
        for at in range(0, max(1, total), size):
            chunk = rows if size >= total else tree_map(lambda x: x[at : at + size], rows)  # noqa: B023
            yield chunk.places, self.logits(chunk, independent)

    def forward_together(self, batches: Sequence[Rows]) -> Iterator[Chunks]:
        """``forward`` for each batch, in one pass for as many as fit in a chunk."""
        if len(batches) == 1:
            yield self.forward(batches[0])
            return
        waiting = list(batches)
        while waiting:
            group = [waiting.pop(0)]
            while waiting and sum(len(rows.places) for rows in (*group, waiting[0])) <= self.chunk_rows:
                group.append(waiting.pop(0))
            if len(group) == 1:
                yield self.forward(group[0])
                continue
            width, pad = max(rows.table.shape[1] for rows in group), torch.nn.functional.pad
            logits = self.logits(
                tree_cat([Rows(at, pad(table, (0, width - table.shape[1]))) for at, table, _ in group])
            )
            logits = logits.clone() if self.graphs else logits  # the first batch's lookahead would overwrite them
            for rows, own in zip(group, logits.split([len(rows.places) for rows in group]), strict=True):
                yield iter([(rows.places, own)])

    def logits(self, rows: Rows, independent: bool = True) -> Tensor:
        count, tasks = len(rows.places), len(self._lengths)
        if not count:
            return torch.zeros(0, self.model.vocab, dtype=self.model.dtype, device=rows.places.device)
        # A block of rows from several tasks has nothing in common.
        shares = max(self._lengths, default=0) >= _SHARED_TOKENS and (tasks == 1 or count >= 16 * tasks)
        return self._run(rows, Phase(True, independent, shares, soft=rows.vectors is not None))

    def score(self, prompt: int, last: int, tokens: Sequence[int], rivals: Sequence[int] = ()) -> list[list[float]]:
        """The log-probability of each token, and of ``rivals`` in its place, after a prompt that ends in ``last``.

        It takes a slot for each token.
        """
        if not tokens:
            return []
        ids = upload(torch.tensor([last, *tokens]), self.model.device)
        picks = upload(torch.tensor([[token, *rivals] for token in tokens]), ids.device)
        index = torch.arange(len(tokens), device=ids.device)
        with self.pool.scratch():
            # A row sees what the others write in its pass, so all of them can run at once.
            singles = self.pool.append(Branches(index, index[:, None], index * 0), index >= 0)
            branches = Branches(torch.full_like(index, prompt), singles.path.T.expand(len(index), -1), index + 1)

            def read(rows: Tensor, logits: Tensor) -> Tensor:
                return vocab_scan(logits, 0, pick=picks[rows], backend=self.backend).picked

            chunks = self.forward(self.pool.rows(index, branches, ids[:-1]), independent=False)
            return reduce_chunks(read, chunks, len(tokens)).tolist()

    def _store_sources(self, sources: Mapping[tuple[int, ...], range]) -> None:
        if not sources:
            return
        device = self.model.device
        slots = upload(torch.tensor([slot for at in sources.values() for slot in at]), device)
        with self.meter.phase("forward"):
            states = torch.cat([self.model.encode(source) for source in sources])
            if self._native:
                self._native.store_sources(self.pool.storage, slots, states)
            else:
                self.model.store_sources(self.pool.storage, slots, states, self.backend, self._bias)
        self.meter.count(rows=1)

    def _store_prefixes(self, prompts: Mapping[Prompt, int], placement: Placement) -> None:
        """From so many tokens on. Each is a row whose prefix is the tokens before it. Short prompts share passes."""
        device = self.model.device
        size, long = (sizes.get(device.type, sizes["cpu"]) for sizes in (_PREFILL_ROWS, _LONG_PREFILL))
        short = []
        for prompt, stored in prompts.items():
            first, source = self.pool.storage.tree + placement.prefixes[prompt].start, placement.sources[prompt.source]
            own = [(first, at, source.start, len(source), token) for at, token in enumerate(prompt.prefix)]
            if len(own) - stored <= long:
                short += own[stored:]
                continue
            for at in range(stored, len(own), size):
                self._prefill(own[at : at + size], range(first, first + min(len(own), at + size)))
        for at in range(0, len(short), min(size, graphs.MOST_ROWS)):
            self._prefill(short[at : at + min(size, graphs.MOST_ROWS)])

    def _prefill(self, tokens: list[tuple[int, int, int, int, int]], run: range | None = None) -> None:
        """Each has its spans, and then its id. With a ``run`` of slots, they are the last of it."""
        columns = torch.tensor(tokens)
        ones = torch.ones_like(columns[:, 0])
        rows = tabled(ones, columns[:, :4], Branches(ones, columns[:, :2].sum(1, keepdim=True), ones), columns[:, 4])
        shares = max(token[1] for token in tokens) >= _SHARED_TOKENS
        self._run(upload(rows, self.model.device), Phase(shares=shares), run)

    def _run(self, rows: Rows, phase: Phase, run: range | None = None) -> Tensor:
        count = len(rows.places)
        with self.meter.phase("forward"):
            # Under autocast a graph would keep the addresses of weights that were cast for one call.
            if not self.graphs or run or count > graphs.MOST_ROWS or torch.is_autocast_enabled(self.model.device.type):
                self.meter.count(rows=count)
                return self._call_model(rows.table, rows.vectors, phase, run)
            addresses = weakref.ref(self.pool.storage), self._distances
            if addresses != self._captured_with:
                self.graphs.captured.clear()
                self._captured_with = addresses
            self.meter.count(rows=graphs.bucket(count, phase.independent))
            return self.graphs.run(self._call_model, rows, phase)

    def _call_model(self, table: Tensor, vectors: Tensor | None, phase: Phase, run: range | None = None) -> Tensor:
        if self._native:
            return self._native(table, vectors, self.pool.storage, self._rotations, self._bias, phase.head)
        vectors = self.model.embedding(table[:, TOKEN]) if vectors is None else vectors
        forked = ForwardContext.of(table, self.pool.storage, self._bias, self.backend, phase.independent, phase.shares)
        return self.model.run(vectors, forked._replace(run=run), phase.head)
