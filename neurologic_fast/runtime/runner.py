"""The model runner: rows of the search tree in, logits out. With the ops, it alone knows what device it is on."""

import contextlib
import itertools
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from neurologic_kernels.forward import TOKEN
from neurologic_kernels.recurrent import StateRows

from ..common import limits
from ..common.profiling import Meter
from ..common.tensors import Tree, scatter_rows, tree_cat, tree_map, upload
from ..errors import InputError
from . import graphs
from .attention import ForwardContext
from .cuda import CudaQueue, Read, to_host
from .families import Family
from .graphs import ModelGraphs, Phase
from .kv_pool import Held, KVPool, Prompt
from .native_pass import NativePass
from .recurrent_states import RecurrentStates
from .row_cost import row_cost
from .rows import Branches, Rows, tabled
from .shared_weights import has_hooks, hook_tables

CHUNK_ROWS = {"cpu": 128, "cuda": graphs.MAX_ROWS}  # the most rows whose logits exist at one time
CACHED_STATES = 32  # of recurrent layers, in the prefix cache
_PREFILL_ROWS = {"cpu": 256, "cuda": 4096}
_SHARED_PREFILL_ROWS = {"cpu": 64, "cuda": 512}  # in a step that streams wait for. Fewer would cost more for each.
_FIRST_SLOTS = 1 << 15  # a pool that grows takes the graphs with it, so with graphs it starts large
_SHARED_TOKENS = 128  # from here on it pays to read a common start once for a block of rows
_LONG_PREFILL = {"cpu": 128, "cuda": graphs.MAX_ROWS}  # beyond it, torch's fused attention is the faster

_Token = tuple[int, int, int, int, int]  # of a prompt: the spans of its prefix and source, and its id
Chunks = Iterator[tuple[Tensor, Tensor]]  # places [rows] and logits [rows, vocab], which hold until the next pass


def reduce_chunks(read: Callable[[Tensor, Tensor], Tree], chunks: Chunks, total: int) -> Tree:
    """What ``read(places, logits)`` makes of each chunk, in a batch of ``total`` rows. The other rows mean nothing."""
    # Unlike a loop's variable, starmap lets go of one chunk's logits before the next is made.
    index, parts = tree_cat(list(itertools.starmap(lambda rows, logits: (rows, read(rows, logits)), chunks)))
    return scatter_rows(parts, index, total)


class ModelRunner:
    """``queue`` brings graphs, and reads that come a step late.

    ``budget`` is the bytes that the pool may take, and ``cache`` the most of them that go to the prefix cache.
    That keeps the recurrent state after tokens that are ``message_ends``.
    """

    def __init__(
        self,
        model: Family,
        backend: str,
        meter: Meter,
        budget: int = 0,
        queue: CudaQueue | None = None,
        cache: int = 0,
        message_ends: Collection[int] = (),
    ) -> None:
        self.model, self.backend, self.meter, self.queue = model, backend, meter, queue
        self.row_cost = row_cost(model, bool(queue))
        self._on_host = model.device.type == "cpu"
        self.chunk_rows = CHUNK_ROWS.get(model.device.type, CHUNK_ROWS["cpu"])
        maximum, self.budget = budget // model.slot_bytes, budget
        maximum //= 2 if model.state_width else 1  # the pool must leave room for the states
        self.pool = KVPool(
            model, backend, min(_FIRST_SLOTS, maximum // 2) if queue else 0, maximum * 3 // 4, message_ends
        )
        depth = min(model.context_length or limits.NEW_TOKENS, limits.NEW_TOKENS)
        self.graphs = ModelGraphs(queue, depth, model, budget) if queue else None
        self._cache_bytes, self._hooks = 0 if model.encoder_decoder else cache, hook_tables(model.body)
        self._reusable = False  # all that the pool holds depends on its tokens alone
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
        with torch.inference_mode(), torch.cuda.device_of(self.pool.used), stream:
            yield

    def checkpoint(self) -> Read[Any]:
        return self.queue.checkpoint() if self.queue else (lambda tree: tree) if self._on_host else to_host

    def round_up(self, rows: int) -> int:
        """So many rows run for the price of ``rows``."""
        return graphs.bucket(rows) if self.graphs and rows else rows

    def prefill_rows(self, shared: bool) -> int:
        """The most for one step, if it is ``shared`` with running tasks or not."""
        return self._for_device(_SHARED_PREFILL_ROWS if shared else _PREFILL_ROWS)

    def limit_cache(self, spare: int) -> None:
        """The prefix cache gives way to running tasks, which leave it so many bytes."""
        room, each = min(spare, self._cache_bytes), self.model.state_bytes
        if self.pool.states:
            states = max(0, min(CACHED_STATES, room * 3 // 4 // each))
            self.pool.states.resize_cache(states)
            room -= states * each
        self.pool.cache.resize(room // self.model.slot_bytes)

    def limit_states(self, wanted: int) -> None:
        """Those of the running rows."""
        if self.pool.states and self.budget:
            self.pool.states.resize(min(wanted, self.budget // self.model.state_bytes))

    def prefill(self, prompts: Mapping[int, Prompt], slots: int, depth: int, live: Sequence[Held] = ()) -> None:
        """``place``, and ``fill`` them whole."""
        self.place(prompts, slots, depth, live)
        self.fill(list(prompts.values()), sys.maxsize)

    def place(self, prompts: Mapping[int, Prompt], slots: int, depth: int, live: Sequence[Held] = ()) -> None:
        """Give ``prompts`` room under their numbers, for trees of up to ``depth`` tokens. See ``KVPool.reserve``."""
        held, placement = self.pool.placement, self.pool.reserve(prompts, slots, live)
        distances = depth + 1 + max(len(prompt.prefix) for prompt in prompts.values())
        if distances > self._distances:
            distances = max(distances, 2 * limits.NEW_TOKENS if self.graphs else 2 * self._distances)
            self._bias, self._distances = self.model.relative_bias(distances), distances
            self._native = None
        self.choose_pass()
        self._store_sources({ids: at for ids, at in placement.sources.items() if ids and ids not in held.sources})
        self._reusable = self._reusable or not held.numbers
        self.pool.placement = placement
        if self.pool.states and not self._caches():
            self.pool.states.resize_cache(0)

    def fill(self, prompts: Sequence[Prompt], rows: int) -> dict[Prompt, int]:
        """Store the placed ``prompts``, in at most ``rows`` rows. Returns the rows that each took.

        Those that lack least go first, so that a long prompt holds up no short one. Short ones share passes.
        """
        pool, long, caches = self.pool, self._for_device(_LONG_PREFILL), self._caches()
        needed = {prompt: len(prompt.prefix) for prompt in prompts}
        for prompt in needed if caches else ():
            pool.restore(prompt)
        ran, short, starts = dict.fromkeys(needed, 0), dict[Prompt, range](), set[tuple[int, ...]]()
        for prompt in sorted(needed, key=lambda prompt: needed[prompt] - pool.stored[prompt]):
            if caches and pool.stored[prompt] + long // 4 <= needed[prompt]:
                if (start := prompt.prefix[: pool.stored[prompt] + long // 4]) in starts:
                    self._fill_short(short)  # one of them begins alike, and then the cache has that start
                    short, starts = {}, set()
                pool.restore(prompt)
                starts |= {start} if start == prompt.prefix[: pool.stored[prompt] + long // 4] else set()
            positions = range(pool.stored[prompt], min(needed[prompt], pool.stored[prompt] + rows))
            ran[prompt], rows = len(positions), rows - len(positions)
            if len(positions) > long:
                self._fill_long(prompt, positions)
            elif positions:
                short[prompt] = positions
        self._fill_short(short)
        return ran

    def remember(self, prompt: Prompt, tokens: Sequence[int] = (), path: Tensor | None = None) -> None:
        """See ``KVPool.remember``."""
        if self._caches():
            self.pool.remember(prompt, tokens, path)

    def _caches(self) -> bool:
        """A hook may do otherwise at each call, and autocast changes the precision of what is stored."""
        plain = self._cache_bytes and not has_hooks(self._hooks)
        self._reusable = bool(self._reusable and plain and not torch.is_autocast_enabled(self.model.device.type))
        return self._reusable

    def _for_device(self, sizes: Mapping[str, int]) -> int:
        return sizes.get(self.model.device.type, sizes["cpu"])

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

    def forward_together(self, batches: Sequence[Rows], independent: bool = True) -> Iterator[Chunks]:
        """``forward`` for each batch, in one pass for as many as fit in a chunk."""
        waiting = list(batches)
        while waiting:
            group = [waiting.pop(0)]
            while waiting and sum(len(rows.places) for rows in (*group, waiting[0])) <= self.chunk_rows:
                group.append(waiting.pop(0))
            if len(group) == 1:
                yield self.forward(group[0], independent)
                continue
            width, pad = max(rows.table.shape[1] for rows in group), torch.nn.functional.pad
            padded = [Rows(at, pad(table, (0, width - table.shape[1]))) for at, table, _ in group]
            logits = self.logits(tree_cat(padded), independent)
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

    def prompt_rows(self, prompt: Prompt, start: int, tokens: Sequence[int]) -> Rows:
        """For ``tokens`` in place of a causal model's prompt's own, from ``start`` on."""
        first = self.pool.first_slot(prompt)
        return self._prefill_rows([(first, at, 0, 0, token) for at, token in enumerate(tokens, start)])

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

    def _fill_long(self, prompt: Prompt, positions: range) -> None:
        first, size = self.pool.first_slot(prompt), self._for_device(_PREFILL_ROWS)
        for at in range(0, len(positions), size):
            some = positions[at : at + size]
            self._prefill(self._tokens(prompt, some), range(first, first + some.stop))
        self._filled(prompt, positions.stop)

    def _fill_short(self, prompts: Mapping[Prompt, range]) -> None:
        tokens = [token for prompt, positions in prompts.items() for token in self._tokens(prompt, positions)]
        size = min(self._for_device(_PREFILL_ROWS), graphs.MAX_ROWS)
        for at in range(0, len(tokens), size):
            self._prefill(tokens[at : at + size])
        for prompt, positions in prompts.items():
            self._filled(prompt, positions.stop)

    def _filled(self, prompt: Prompt, tokens: int) -> None:
        self.pool.stored[prompt] = max(tokens, self.pool.stored[prompt])
        self.remember(prompt)

    def _tokens(self, prompt: Prompt, positions: range) -> list[_Token]:
        """Each is a row whose prefix is the tokens before it."""
        first, source = self.pool.first_slot(prompt), self.pool.placement.sources[prompt.source]
        return [(first, at, source.start, len(source), prompt.prefix[at]) for at in positions]

    def _prefill_rows(self, tokens: list[_Token]) -> Rows:
        columns, places = torch.tensor(tokens), torch.arange(len(tokens))
        branches = Branches(places, columns[:, :2].sum(1, keepdim=True), torch.ones_like(places))
        return upload(tabled(places, columns[:, :4], branches, columns[:, 4]), self.model.device)

    def _prefill(self, tokens: list[_Token], run: range | None = None) -> None:
        """With a ``run`` of slots, they are the last of it."""
        shares = max(token[1] for token in tokens) >= _SHARED_TOKENS
        self._run(self._prefill_rows(tokens), Phase(shares=shares), run)

    def _run(self, rows: Rows, phase: Phase, run: range | None = None) -> Tensor:
        count = len(rows.places)
        with self.meter.phase("forward"):
            if self.pool.states:
                return self._run_recurrent(self.pool.states, rows, phase, run)
            # Under autocast a graph would keep the addresses of weights that were cast for one call.
            eager = run or torch.is_autocast_enabled(self.model.device.type)
            if eager or not self.graphs or not self.graphs.serves(count, phase, rows.table.shape[1]):
                self.meter.count(rows=count)
                return self._call_model(rows.table, rows.vectors, phase, run)
            addresses = weakref.ref(self.pool.storage), self._distances
            if addresses != self._captured_with:
                self.graphs.captured.clear()
                self._captured_with = addresses
            self.meter.count(rows=graphs.bucket(count, phase.independent))
            return self.graphs.run(self._call_model, rows, phase)

    def _run_recurrent(self, states: RecurrentStates, rows: Rows, phase: Phase, run: range | None) -> Tensor:
        """After the passes that bring back the states which the rows go on from."""
        pool, outputs = self.pool, []
        prefixes = {pool.first_slot(prompt): prompt.prefix for prompt in pool.placement.prefixes if prompt.prefix}
        try:
            for table, vectors, own, replays in states.passes(rows.table, rows.vectors, phase.head, prefixes):
                self.meter.count(rows=len(table))
                if replays:
                    self._call_model(table, vectors, Phase(), None, own)
                else:
                    whole = len(table) == len(rows.table)
                    outputs.append(self._call_model(table, vectors, phase, run if whole else None, own))
        except BaseException:
            states.clear()  # some are only half written
            raise
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _call_model(
        self,
        table: Tensor,
        vectors: Tensor | None,
        phase: Phase,
        run: range | None = None,
        states: StateRows | None = None,
    ) -> Tensor:
        if vectors is not None and self.model.layer_embedding is not None:
            raise InputError(
                "this model has embeddings for each layer, so it takes no soft tokens. Use another lookahead"
            )
        if self._native:
            return self._native(table, vectors, self.pool.storage, self._rotations, self._bias, phase.head, states)
        vectors = self.model.embedding(table[:, TOKEN]) if vectors is None else vectors
        forked = ForwardContext.of(table, self.pool.storage, self._bias, self.backend, phase.independent, phase.shares)
        return self.model.run(vectors, forked._replace(run=run, states=states), phase.head)
