"""The rows of a strategy that chooses its own tokens."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch

from ..common.tensors import upload
from ..runtime.kv_pool import Held, KVPool
from ..runtime.rows import Branches, Rows
from .calls import Extend
from .guesses import Guess, Guesser


class Texts(NamedTuple):
    """The texts of the last ``Extend``, and their slots in the KV pool.

    A lone text's path may go on with ``guesses``, which have been through the model in the same pass.
    """

    texts: tuple[tuple[int, ...], ...]
    branches: Branches
    guesser: Guesser | None = None
    guesses: Sequence[Guess] = ()
    logits: torch.Tensor | None = None  # [guesses, vocab]: those that follow each

    @classmethod
    def of(cls, prompt: int, depth: int, device: torch.device) -> Self:
        zero = torch.zeros(1, dtype=torch.int64, device=device)
        return cls(((),), Branches(zero + prompt, zero.new_zeros(1, depth), zero))

    @property
    def held(self) -> Held:
        return Held(self.branches.path, self.branches.length, ones(len(self.texts), self.branches.path.device))

    def extended(self, call: Extend, pool: KVPool, others: int | None = None) -> tuple["Texts", Rows]:
        """A text's last token goes through the model, and for an empty one the prompt's.

        Guesses follow it, if the number of ``others`` in the pass is given.
        """
        texts, branches, device = tuple(call.texts), self.branches, self.branches.path.device
        parents = [next(at for at, old in enumerate(self.texts) if _continues(text, old)) for text in texts]
        guesser, guesses, rows = self.guesser, list[Guess](), texts
        if others is not None and len(texts) == 1 and call.task.speculative:
            guesser, room = guesser or Guesser(call.task), call.task.options.max_new_tokens - len(texts[0]) - 1
            guesses = guesser.guesses(texts[0], call.expected, max(0, room), others)
            chain = (*texts[0], *(guess.token for guess in guesses))
            rows = tuple(chain[:end] for end in range(len(texts[0]), len(chain) + 1))
            parents *= len(rows)
        lasts = [text[-1] if text else call.task.prompt[-1] for text in rows]
        lengths, tokens, index = upload(torch.tensor([list(map(len, rows)), lasts, parents]), device)
        if parents != list(range(len(self.texts))):
            branches = branches.select(index)
        branches, new = pool.extend(Branches(*branches[:2], lengths), ones(len(rows), device), tokens, len(rows))
        if guesses:  # each row has only its own new slot, and must see those of the rows before it
            branches.path[:, lengths] = branches.path[new.places, lengths].unsqueeze(0)
            branches, new = Branches(*(part[-1:] for part in branches)), pool.rows(new.places, branches, tokens)
        return Texts(texts, branches, guesser, guesses), new

    def guessed(self, call: Extend) -> "tuple[Texts, torch.Tensor] | None":
        """Itself a token on and the answer, if the call asks for its first guess."""
        if self.logits is None or not self.guesses or list(call.texts) != [(*self.texts[0], self.guesses[0].token)]:
            return None
        return self._replace(texts=tuple(call.texts), guesses=self.guesses[1:], logits=self.logits[1:]), self.logits[:1]


def _continues(text: tuple[int, ...], old: tuple[int, ...]) -> bool:
    return not text or text[:-1] == old[: len(text) - 1]


@functools.cache
def ones(rows: int, device: torch.device) -> torch.Tensor:
    return torch.ones(rows, dtype=torch.bool, device=device)
