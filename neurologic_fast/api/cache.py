"""The public face of the KV pool and the model runner, for other decoders."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..common.profiling import Meter
from ..errors import InputError, LimitError
from ..runtime.adapt import adapt
from ..runtime.kv_pool import Held, Prompt
from ..runtime.rows import Branches
from ..runtime.runner import ModelRunner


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
    ) -> None:
        self._runner = ModelRunner(*adapt(model, backend), Meter())
        if not prompts or not all(prompts):
            raise InputError("a forked cache needs one or more prompts, each with at least one token")
        if self._runner.model.encoder_decoder != (sources is not None) or (sources and len(sources) != len(prompts)):
            raise InputError("give sources for an encoder-decoder model, one for each prompt, and for no other model")
        self._slots, self._max_tokens, self._prompts = slots, max_tokens, len(prompts)
        stored = [Prompt(tuple(ids[:-1]), tuple(sources[row]) if sources else ()) for row, ids in enumerate(prompts)]
        with torch.no_grad():
            self._runner.prefill(dict(enumerate(stored)), slots, max_tokens)
        self.keep()

    def roots(self) -> Branches:
        """A row for each prompt, with nothing after it yet."""
        prompt = torch.arange(self._prompts, device=self._runner.model.device)
        return Branches(prompt, prompt.new_zeros(len(prompt), self._max_tokens), torch.zeros_like(prompt))

    @torch.no_grad()
    def extend(self, branches: Branches, tokens: Tensor) -> tuple[Branches, Tensor]:
        """Add one of ``tokens`` [rows] to each row. Returns the longer rows and their next logits [rows, vocab]."""
        pool, limit = self._runner.pool, self._runner.model.context_length
        if int(pool.used) + len(tokens) > self._slots:
            raise LimitError(f"all {self._slots} slots of the cache are in use: call keep(), or give it more")
        if int(branches.length.max()) >= self._max_tokens:
            raise LimitError(f"a branch already has max_tokens={self._max_tokens} tokens")
        if limit and int((pool.spans()[branches.prompt, 1] + branches.length).max()) >= limit:
            raise LimitError(f"a branch has reached the model's context of {limit} tokens")
        tokens = tokens if tokens.is_floating_point() else tokens.long()
        branches, rows = pool.extend(branches, torch.ones_like(tokens, dtype=torch.bool), tokens, len(tokens))
        self._runner.choose_pass()
        return branches, self._runner.logits(rows)

    def keep(self, *branches: Branches) -> None:
        """Free every slot that is not on one of these rows' paths."""
        self._runner.pool.retain(*(Held(path, length, length > 0) for _, path, length in branches))
