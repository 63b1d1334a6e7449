"""The rows of a strategy that chooses its own tokens."""

import functools
from typing import NamedTuple, Self

import torch

from ..common.tensors import upload
from ..runtime.kv_pool import Held, KVPool
from ..runtime.rows import Branches, Rows
from .calls import Extend


class Texts(NamedTuple):
    """The texts of the last ``Extend``, and their slots in the KV pool."""

    texts: tuple[tuple[int, ...], ...]
    branches: Branches

    @classmethod
    def of(cls, prompt: int, depth: int, device: torch.device) -> Self:
        zero = torch.zeros(1, dtype=torch.int64, device=device)
        return cls(((),), Branches(zero + prompt, zero.new_zeros(1, depth), zero))

    @property
    def held(self) -> Held:
        return Held(self.branches.path, self.branches.length, ones(len(self.texts), self.branches.path.device))

    def extended(self, call: Extend, pool: KVPool) -> tuple["Texts", Rows]:
        """A text's last token goes through the model, and for an empty one the prompt's."""
        texts, branches, device = tuple(call.texts), self.branches, self.branches.path.device
        parents = [next(at for at, old in enumerate(self.texts) if _continues(text, old)) for text in texts]
        lasts = [text[-1] if text else call.task.prompt[-1] for text in texts]
        lengths, tokens, index = upload(torch.tensor([list(map(len, texts)), lasts, parents]), device)
        if parents != list(range(len(self.texts))):
            branches = branches.select(index)
        branches, rows = pool.extend(Branches(*branches[:2], lengths), ones(len(texts), device), tokens, len(texts))
        return Texts(texts, branches), rows


def _continues(text: tuple[int, ...], old: tuple[int, ...]) -> bool:
    return not text or text[:-1] == old[: len(text) - 1]


@functools.cache
def ones(rows: int, device: torch.device) -> torch.Tensor:
    return torch.ones(rows, dtype=torch.bool, device=device)
