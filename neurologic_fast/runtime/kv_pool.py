"""The KV pool: one slot for each token of a search tree. A fork copies slot numbers, never keys or values."""

import contextlib
import importlib
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from neurologic_kernels import native
from neurologic_kernels.backend import use_native, use_triton

from ..common.ranges import extent, place
from ..common.tensors import flat, rows_of, unflat, upload
from .attention import KVStorage
from .families import Family
from .prefix_cache import PrefixCache, common_start
from .recurrent_states import RecurrentStates
from .rows import Branches, Rows, tabled
from .sharing import Sharing

Ids = tuple[int, ...]


class Held(NamedTuple):
    """Slots that are still needed."""

    path: Tensor  # [..., any]; -1 is none
    length: Tensor | None  # [...]: how much of the path is in use, if not all
    alive: Tensor  # [...]

    def on_host(self) -> list[np.ndarray]:
        """The slots of each live row."""
        paths = self.path[self.alive].cpu().numpy()
        if self.length is None:
            return [path[path >= 0] for path in paths]
        return [path[:length] for path, length in zip(paths, self.length[self.alive].tolist(), strict=True)]


class Prompt(NamedTuple):
    """What all branches of a tree attend to. Equal ones are stored once."""

    prefix: Ids  # the decoder's prompt but for its last token, which the first step runs
    source: Ids  # the encoder's tokens, or none
    sharing: Sharing = Sharing()


class Placement(NamedTuple):
    """Where prompts and sources lie, counted from the start of their regions."""

    numbers: dict[int, Prompt]
    prefixes: dict[Prompt, range]
    sources: dict[Ids, range]


class KVPool:
    """The host places prompts, in runs of slots. The device hands out the tree's slots, and reads nothing back.

    The pool keeps what it has grown to. ``initial`` is its first size, and ``maximum`` bounds what it takes in advance.
    """

    def __init__(
        self, model: Family, backend: str, initial: int = 0, maximum: int = 0, message_ends: Collection[int] = ()
    ) -> None:
        self._model, self._initial, self._maximum = model, initial, maximum
        self._kernels = (
            importlib.import_module(f"{__package__}.pool_kernels") if use_triton(backend, model.device) else None
        )
        self._native = native.kernels() if use_native(backend, model.device) else None
        self.storage = KVStorage(0, 0, 0, model.kv_dtype, model.device)
        self.placement = Placement({}, {}, {})
        self.stored: dict[Prompt, int] = {}  # how many tokens of each placed prefix are there so far
        self.cache = PrefixCache()
        self.states = RecurrentStates(model, message_ends) if model.state_width else None
        self._shapes: dict[nn.Module, torch.Size] = {}  # [kv heads, dim] of each layer, in the order of the cache
        self._spans: tuple[Placement, int, Tensor] | None = None
        self._reserved = 0  # the tree's slots in use are all below this
        self.used = torch.zeros(1, dtype=torch.int64, device=model.device)
        self._free = torch.zeros_like(self.used)  # what follows ``used`` is the free list
        # For the kernels: the number of the last sweep in which each slot was held, and where a sweep counts them.
        self._marks, self._sweeps, self._swept = torch.zeros_like(self.used), itertools.count(1), self.used.clone()

    @property
    def size(self) -> int:
        """In slots."""
        return self.storage.tree + self.storage.prompts + self.storage.sources

    def reserve(self, prompts: Mapping[int, Prompt], slots: int, live: Sequence[Held] = ()) -> Placement:
        """Make room for more ``prompts``, and for ``slots`` tokens in all trees together. ``live`` rows survive.

        The caller stores the new sources and then sets ``placement``, so that a failure leaves no trace.
        """
        numbers, prefixes, sources = self.placement
        self.stored |= {prompt: 0 for prompt in prompts.values() if prompt not in prefixes}
        prefixes = prefixes | place(prefixes, {prompt: len(prompt.prefix) for prompt in prompts.values()})
        sources = sources | place(sources, {source: len(source) for _, source, _ in prompts.values()})
        needed, storage = (max(slots, self._reserved), extent(prefixes), extent(sources)), self.storage
        if any(
            need > size for need, size in zip(needed, (storage.tree, storage.prompts, storage.sources), strict=True)
        ):
            self._grow(needed, live)
        self._reserved = max(self._reserved, slots)
        return Placement({**numbers, **prompts}, prefixes, sources)

    def first_slot(self, prompt: Prompt) -> int:
        return self.storage.tree + self.placement.prefixes[prompt].start

    def copy_start(self, prompt: Prompt, others: Collection[int]) -> None:
        """Fill as much of a prompt's range as one of the placed ``others`` has too."""

        def shared(other: Prompt) -> int:
            same = common_start(prompt.prefix, other.prefix)
            return min(same, self.stored[other]) if other.source == prompt.source else 0

        best = max((self.placement.numbers[number] for number in others), key=shared, default=None)
        if best:
            self.copy(prompt, best, shared(best))

    def copy(self, prompt: Prompt, other: Prompt, n: int) -> None:
        """The first ``n`` tokens, which the two have in common."""
        if (n := self._resumable(prompt, n)) > self.stored[prompt]:
            old, new = self.first_slot(other), self.first_slot(prompt)
            for layer, pool in self.storage.layers.items():
                if not layer.reads_source:
                    pool[new : new + n] = pool[old : old + n]
            self.stored[prompt] = n

    def restore(self, prompt: Prompt) -> None:
        """Fill as much of a prompt's range as the prefix cache has."""
        first = self.first_slot(prompt)
        known = self.cache.restore(
            prompt.sharing.symbols(prompt.prefix),
            self.stored[prompt],
            lambda start, stop: self._layers(slice(first + start, first + stop)),
        )
        self.stored[prompt] = max(self.stored[prompt], self._resumable(prompt, known))

    def _resumable(self, prompt: Prompt, tokens: int) -> int:
        """Of so many first tokens, those up to the last that has its recurrent state."""
        return self.states.known(prompt.prefix, tokens) if self.states and tokens > self.stored[prompt] else tokens

    def remember(self, prompt: Prompt, tokens: Sequence[int] = (), path: Tensor | None = None) -> None:
        """Give the prefix cache what is stored of a prompt, and the ``tokens`` after it, in the slots ``path``."""
        first, known = self.first_slot(prompt), self.stored[prompt]
        self._shapes = self._shapes or {layer: pool.shape[2:] for layer, pool in self.storage.layers.items()}

        def sources(start: int, stop: int) -> list[Tensor]:
            if path is None or stop <= known:
                return self._layers(slice(first + start, first + stop))
            own = torch.arange(first + min(start, known), first + known, device=path.device)
            return self._layers(torch.cat([own, path[max(0, start - known) : stop - known]]))

        if self._shapes:
            symbols = prompt.sharing.symbols((*prompt.prefix, *tokens))
            self.cache.store(symbols[: known + len(tokens)], sources)
        if self.states:
            self.states.remember(prompt.prefix, tokens)

    def clear_cache(self) -> None:
        """Running rows get their recurrent states back by themselves."""
        self.cache.clear()
        if self.states:
            self.states.clear()

    def _layers(self, slots: slice | Tensor) -> list[Tensor]:
        """[slots, width] of each."""
        return [self.storage.of(layer, *shape)[slots].flatten(1) for layer, shape in self._shapes.items()]

    def retain_prompts(self, numbers: Collection[int]) -> None:
        """Release all others."""
        held = self.placement
        kept = {number: held.numbers[number] for number in numbers}
        prefixes = {prompt: held.prefixes[prompt] for prompt in kept.values()}
        self.placement = Placement(kept, prefixes, {source: held.sources[source] for _, source, _ in prefixes})
        self.stored = {prompt: self.stored[prompt] for prompt in prefixes}
        if not kept:
            self._reserved = 0
            self.retain()

    def grow_to_maximum(self, live: Sequence[Held]) -> bool:
        """So that no later growth drops the graphs that point into it. False if it has done so before."""
        if self._initial == self._maximum:
            return False
        self._initial = self._maximum
        self._grow((self._reserved, extent(self.placement.prefixes), extent(self.placement.sources)), live)
        return True

    def trim(self) -> None:
        """If a burst has made it grow beyond ``maximum``, it would leave the prefix cache no room for good."""
        if self._maximum and self.size > self._maximum:
            self.shrink()

    def shrink(self) -> None:
        """Give the memory back, if nothing is stored."""
        if not self.placement.numbers:
            self.storage, self._initial = KVStorage(0, 0, 0, self._model.kv_dtype, self._model.device), 0

    def spans(self) -> Tensor:
        """[prompt numbers, 4]: the first slot and the length of each prompt's prefix, and of its source."""
        placement = self.placement
        if not self._spans or self._spans[0] is not placement or self._spans[1] != self.storage.tree:
            rows = [[0] * 4] * (1 + max(placement.numbers))
            for number, prompt in placement.numbers.items():
                prefix, source = placement.prefixes[prompt], placement.sources[prompt.source]
                rows[number] = [self.storage.tree + prefix.start, len(prefix), source.start, len(source)]
            self._spans = placement, self.storage.tree, upload(torch.tensor(rows), self._model.device)
        return self._spans[2]

    def retain(self, *held: Held) -> None:
        """Free every slot of the tree that is not on one of these rows' paths."""
        slots, device = self._reserved, self._model.device
        if self.states:
            stored = {prompt.prefix: tokens for prompt, tokens in self.stored.items()}
            self.states.retain(stored, (path for some in held for path in some.on_host()))
        if self._kernels:
            if len(self._marks) <= slots:
                self._marks, self._free = self.used.new_zeros(2, 2 * slots + 2)
            sweep = next(self._sweeps)
            for some in held:
                self._kernels.mark(self._marks, sweep, *some)
            self._kernels.sweep(self._marks, sweep, self._free, self._swept, slots)
            self.used = self._swept
            return
        if self._native:
            self.used, self._free = self._native.free_slots(held, slots)
            return
        vacant = ~self._taken(held)
        self.used = (slots - vacant.sum()).view(1)
        places = torch.where(vacant, self.used + vacant.cumsum(0) - 1, slots)
        self._free = places.new_zeros(slots + 1).scatter_(0, places, torch.arange(slots, device=device))

    def append(self, branches: Branches, active: Tensor, known: Tensor | None = None) -> Branches:
        """Give each active row a new slot, or its ``known`` one where that is not -1."""
        fresh = active if known is None else active & (known < 0)
        slots = self._free[(self.used + fresh.cumsum(0) - 1).clamp_(min=0)]
        self.used = self.used + fresh.sum()
        slots = slots if known is None else torch.where(fresh, slots, known)
        at = branches.length.clamp(max=branches.path.shape[1] - 1)[:, None]
        path = branches.path.scatter(1, at, torch.where(active[:, None], slots[:, None], branches.path.gather(1, at)))
        return Branches(branches.prompt, path, branches.length + active)

    def extend(
        self, branches: Branches, active: Tensor, inputs: Tensor, count: int, known: Tensor | None = None
    ) -> tuple[Branches, Rows]:
        """``append``, and the pass of the rows with a new slot. There are at most ``count``; idle rows fill it up."""
        if self._kernels:
            parts = self.spans(), self._free, self.used
            branches, rows, self.used = self._kernels.append(branches, active, known, inputs, count, *parts)
            return branches, rows
        if self._native:
            soft = inputs.is_floating_point()
            path, length, places, table, self.used = self._native.append_slots(
                branches, active, known, None if soft else inputs, count, self.spans(), self._free, self.used
            )
            return Branches(branches.prompt, path, length), Rows(places, table, inputs[places] if soft else None)
        branches, fresh = self.append(branches, active, known), active if known is None else active & (known < 0)
        places = (~fresh).argsort(stable=True)[:count]
        return branches, self.rows(
            places, *rows_of((branches._replace(length=branches.length * fresh), inputs), places)
        )

    def extend_beams(self, branches: Branches, active: Tensor, tokens: Tensor, count: int) -> tuple[Branches, Rows]:
        """``extend`` for rows of [tasks, beams]."""
        if self._native:  # it takes them as they are
            return self.extend(branches, active, tokens, count)
        branches, rows = self.extend(flat(branches), flat(active), flat(tokens), count)
        return unflat(branches, active.shape), rows

    def rows(self, places: Tensor, branches: Branches, inputs: Tensor) -> Rows:
        return tabled(places, self.spans().index_select(0, branches.prompt), branches, inputs)

    def fitting(self, alive: Tensor, count: int) -> Tensor:
        """``alive`` [tasks, beams], without the last tasks that would take it beyond ``count`` rows."""
        if self._kernels:
            return self._kernels.fitting(alive, count)
        return alive & (alive.sum(1, keepdim=True).cumsum(0) <= count)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[None]:
        """The slots that are appended inside the block are free again after it."""
        used = self.used
        yield
        self.used = used

    def _taken(self, held: Sequence[Held]) -> Tensor:
        slots, device = self._reserved, self._model.device
        taken = torch.zeros(slots + 1, dtype=torch.bool, device=device)  # the last takes unwanted writes
        for path, length, alive in held:
            on_path = path >= 0 if length is None else torch.arange(path.shape[-1], device=device) < length[..., None]
            on_path &= alive[..., None]
            taken.index_fill_(0, torch.where(on_path, path, slots).flatten(), True)
        return taken[:slots]

    def _grow(self, needed: tuple[int, int, int], live: Sequence[Held]) -> None:
        """Double what is too small, as far as ``maximum`` allows. Slots keep their numbers within their regions."""
        old, busy = self.storage, bool(self.placement.numbers)
        sizes = old.tree, old.prompts, old.sources
        first = self._initial // 2, self._initial // 4, self._initial // 4 * self._model.encoder_decoder
        minimum = [max(need, size * busy) for need, size in zip(needed, sizes, strict=True)]
        spare = max(0, self._maximum - sum(minimum)) // (2 + self._model.encoder_decoder)
        wanted = [
            max(2 * size if need > size else size, start)
            for need, size, start in zip(needed, sizes, first, strict=True)
        ]
        tree, prompts, sources = (max(low, min(want, low + spare)) for low, want in zip(minimum, wanted, strict=True))
        new = KVStorage(tree, prompts, sources, self._model.kv_dtype, self._model.device)
        if busy:
            # Only the slots in use: on a CPU, pages that were never written take no memory.
            used, held = self._taken(live).nonzero()[:, 0], extent(self.placement.prefixes)
            for layer, pool in old.layers.items():
                target = new.of(layer, *pool.shape[2:])
                if layer.reads_source:
                    target[: len(pool)] = pool
                else:
                    target[used], target[tree : tree + held] = pool[used], pool[old.tree : old.tree + held]
        self.storage = new
