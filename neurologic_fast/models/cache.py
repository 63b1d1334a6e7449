"""The forked cache: one slot for each token of a search tree. A fork copies slot numbers, never keys or values."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from neurologic_kernels import Context

from ..errors import InputError, LimitError
from ..profiling import Meter
from ..tensors import Tree, each, exact, rows_of
from .forked import ForkedModel, Pass, Pools

CHUNK_ROWS = {"cpu": 128, "cuda": 1024}  # the most rows whose logits exist at one time
_PREFILL_ROWS = {"cpu": 256, "cuda": 4096}


def chunk_rows(device: torch.device) -> int:
    return CHUNK_ROWS.get(device.type, CHUNK_ROWS["cpu"])


class Branches(NamedTuple):
    """Rows of the tree, each a prompt and the slots of the tokens after it."""

    prompt: Tensor  # [rows]: its index
    path: Tensor  # [rows, max_tokens]
    length: Tensor  # [rows]: how much of the path is in use

    def select(self, rows: Tensor) -> "Branches":
        """Fork, drop or reorder."""
        return rows_of(self, rows)


class ForkedCache:
    """Keys and values for a tree of continuations of ``prompts`` (lists of token ids), each stored once.

    ``slots`` is how many generated tokens can be held at one time, and ``max_tokens`` the depth of the tree. An
    encoder-decoder model takes the encoder's ids as ``sources`` and the decoder's first ids as ``prompts``.
    The last token of a prompt is left for the first ``extend``, which thus gives the first logits.
    """

    def __init__(
        self,
        model: Any,
        prompts: Sequence[Sequence[int]],
        *,
        slots: int,
        max_tokens: int,
        sources: Sequence[Sequence[int]] | None = None,
        backend: str = "auto",
        _size: Callable[[int], int] = exact,
        _meter: Meter | None = None,
    ) -> None:
        self._model = model if isinstance(model, ForkedModel) else ForkedModel(model)
        if not prompts or not all(prompts):
            raise InputError("a forked cache needs one or more prompts, each with at least one token")
        if self._model.encoder_decoder != (sources is not None) or (sources and len(sources) != len(prompts)):
            raise InputError("give sources for an encoder-decoder model, one for each prompt, and for no other model")
        device = self._model.device
        self._backend, self._meter, self._max_tokens = backend, _meter or Meter(), max_tokens
        self._first, source_slots, longest = self._extents(prompts, sources, _size)
        self._pools = Pools(self._first + slots, source_slots)
        self._spans = torch.zeros(len(prompts), 4, dtype=torch.int64, device=device)  # prefix, then source
        self._free = torch.empty(slots + 1, dtype=torch.int64, device=device)  # the last takes unwanted writes
        self._used = torch.zeros(1, dtype=torch.int64, device=device)
        with torch.no_grad():
            self._bias = self._model.relative_bias(longest + max_tokens)
        self._load(prompts, sources)

    @staticmethod
    def _extents(
        prompts: Sequence[Sequence[int]], sources: Sequence[Sequence[int]] | None, size: Callable[[int], int]
    ) -> tuple[int, int, int]:
        """Slots for the prompts, slots for the sources, and the longest prompt."""
        pairs = {(tuple(prompt[:-1]), tuple(sources[row]) if sources else ()) for row, prompt in enumerate(prompts)}
        source_slots = sum(map(len, {source for _, source in pairs}))
        return size(sum(len(prefix) for prefix, _ in pairs)), size(source_slots), size(max(map(len, prompts)))

    def roots(self) -> Branches:
        """A row for each prompt, with nothing after it yet."""
        prompt = torch.arange(len(self._spans), device=self._spans.device)
        return Branches(prompt, prompt.new_zeros(len(prompt), self._max_tokens), torch.zeros_like(prompt))

    @torch.no_grad()
    def extend(self, branches: Branches, tokens: Tensor) -> tuple[Branches, Tensor]:
        """Add one of ``tokens`` [rows] to each row. Returns the longer rows and their next logits [rows, vocab]."""
        if int(self._used) + len(tokens) >= len(self._free):
            raise LimitError(f"all {len(self._free) - 1} slots of the cache are in use: call keep(), or give it more")
        if int(branches.length.max()) >= self._max_tokens:
            raise LimitError(f"a branch already has max_tokens={self._max_tokens} tokens")
        limit = self._model.context_length
        if limit and int((self._spans[branches.prompt, 1] + branches.length).max()) >= limit:
            raise LimitError(f"a branch has reached the model's context of {limit} tokens")
        branches = self._grow(branches, torch.ones_like(tokens, dtype=torch.bool))
        return branches, self._logits(branches, self._model.embedding(tokens))

    def keep(self, *branches: Branches) -> None:
        """Free every slot that is not on one of these rows' paths."""
        slots = len(self._free) - 1
        taken = torch.zeros(slots + 1, dtype=torch.bool, device=self._free.device)
        for _, path, length in branches:
            on_path = torch.arange(path.shape[1], device=path.device) < length[:, None]
            taken.index_fill_(0, torch.where(on_path, path - self._first, slots).flatten(), True)
        vacant = ~taken[:slots]
        self._used.copy_(slots - vacant.sum())
        places = torch.where(vacant, self._used + vacant.cumsum(0) - 1, slots)  # the free list is what follows _used
        self._free.scatter_(0, places, torch.arange(self._first, self._first + slots, device=places.device))

    def _grow(self, branches: Branches, active: Tensor, known: Tensor | None = None) -> Branches:
        """Give each active row a new slot, or its ``known`` one where that is not -1. Reads nothing back."""
        fresh = active if known is None else active & (known < 0)
        slots = self._free[(self._used + fresh.cumsum(0) - 1).clamp_(min=0)]
        self._used += fresh.sum()
        slots = slots if known is None else torch.where(fresh, slots, known)
        at = branches.length.clamp(max=self._max_tokens - 1)[:, None]
        path = branches.path.scatter(1, at, torch.where(active[:, None], slots[:, None], branches.path.gather(1, at)))
        return Branches(branches.prompt, path, branches.length + active)

    def _run(
        self, branches: Branches, inputs: Tensor, active: Tensor, read: Callable[[Tensor, Tensor], Tree], skip: bool
    ) -> Tree:
        """Run the active rows, a chunk at a time, and gather what ``read(logits, rows)`` makes of each chunk.

        ``inputs`` are token ids or embeddings. With ``skip`` the other rows are left out; without it they run as
        padding, which keeps the shapes fixed. Their part of the result means nothing.
        """
        total = len(active)
        rows = active.nonzero()[:, 0] if skip else torch.arange(total, device=active.device)
        parts = []
        for part in rows.tensor_split(max(1, -(-len(rows) // chunk_rows(active.device)))):
            if not len(part):
                logits = torch.zeros(0, self._model.vocab, dtype=self._model.dtype, device=active.device)
            else:
                some, given = rows_of((branches, inputs), part)
                some = some if skip else some._replace(length=some.length * active[part])
                logits = self._logits(some, given if given.is_floating_point() else self._model.embedding(given))
            parts.append(read(logits, part))
            del logits  # before the next chunk's are made
        result = parts[0] if len(parts) == 1 else each(lambda *pieces: torch.cat(pieces), *parts)
        if len(rows) == total:
            return result
        return each(lambda x: x.new_zeros(total, *x.shape[1:]).index_copy_(0, rows, x), result)

    def _logits(self, branches: Branches, vectors: Tensor) -> Tensor:
        spans = self._spans.index_select(0, branches.prompt) * (branches.length > 0)[:, None]
        return self._forward(vectors, spans.T.contiguous(), branches.path, branches.length)

    def _forward(
        self,
        vectors: Tensor,
        spans: Tensor,
        path: Tensor,
        length: Tensor,
        head: bool = True,
        source: Tensor | None = None,
    ) -> Tensor:
        """``spans`` is [4, rows]."""
        crossed = Context(spans[2], spans[3], path, torch.zeros_like(length)) if self._model.encoder_decoder else None
        context = Context(spans[0], spans[1], path, length)
        forked = Pass(self._pools, context, crossed, self._bias, self._backend, source is not None)
        self._meter.profile.rows += len(vectors)
        with self._meter.phase("forward"):
            return self._model.run(vectors, forked, head=head, source=source)

    @torch.no_grad()
    def _load(self, prompts: Sequence[Sequence[int]], sources: Sequence[Sequence[int]] | None) -> None:
        """Store the prompts and free all other slots. They must have the extents that the cache was made for."""
        tensor = functools.partial(torch.tensor, dtype=torch.int64, device=self._model.device)
        pairs = [(tuple(prompt[:-1]), tuple(sources[row]) if sources else ()) for row, prompt in enumerate(prompts)]
        distinct = list(dict.fromkeys(pairs))
        texts = list(dict.fromkeys(source for _, source in distinct))
        prefix_at = dict(zip(distinct, itertools.accumulate((len(p) for p, _ in distinct), initial=0), strict=False))
        source_at = dict(zip(texts, itertools.accumulate(map(len, texts), initial=0), strict=False))
        self._spans.copy_(tensor([(prefix_at[p, s], len(p), source_at[s], len(s)) for p, s in pairs]))
        self.keep()
        if sources:
            with self._meter.phase("forward"):
                states = torch.cat([self._model.encode(list(text)) for text in texts])
            padding = tensor([[0]] * 4)  # a row that sees and writes nothing
            self._forward(states[:1], padding, padding[:1], padding[0], head=False, source=states)
        # Each token of a prompt is a row whose prefix is the tokens before it.
        table = [(prefix_at[p, s], at, source_at[s], len(s), t) for p, s in distinct for at, t in enumerate(p)]
        for part in tensor(table).split(_PREFILL_ROWS.get(self._model.device.type, 256)) if table else ():
            columns = part.T.contiguous()
            path = (columns[0] + columns[1])[:, None]
            self._forward(self._model.embedding(columns[4]), columns[:4], path, torch.ones_like(columns[0]), head=False)
