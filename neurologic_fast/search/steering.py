"""The two ways to steer a search from the host: a guide says which tokens may come, a scorer how good a text is.

Both read the beams back from the device, so a search that has one runs without CUDA graphs.
"""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ..errors import InputError

LOWEST = -1e4  # a scorer may say -inf, but the constraints' promises need a way through whatever it says


class Guide(Protocol):
    def next_tokens(self, written: list[int], least: int, most: int) -> list[int]:
        """Those that may follow ``written`` in an output of ``least`` to ``most`` tokens. Each must lead to an end."""


class Scorer(Protocol):
    """Anything that can be called like this, a plain function included."""

    def __call__(self, texts: list[str], complete: list[bool], /) -> Sequence[float] | Tensor:
        """A log-probability for each text: a whole output where ``complete`` says so, else the start of one."""


class Judge:
    """Asks a scorer about each distinct text once, and checks what it says."""

    def __init__(self, scorer: Any, opener: str | None) -> None:
        if not callable(scorer):
            hint = ". A Verifier makes one with .scorer(question, evidence)" * hasattr(scorer, "scorer")
            raise InputError(f"scorer must be a function of (texts, complete), not {scorer!r:.60}{hint}")
        self._scorer, self.opener = scorer, opener or ""
        self._whole: dict[tuple[str, bool], float] = {}  # kept, since the final pick asks for them again

    def verdicts(self, texts: list[str], complete: list[bool]) -> list[float]:
        asked = list(zip(texts, complete, strict=True))
        new = [pair for pair in dict.fromkeys(asked) if pair not in self._whole]
        known = dict(zip(new, self._ask(new), strict=True)) if new else {}
        self._whole |= {pair: value for pair, value in known.items() if pair[1]}
        return [known[pair] if pair in known else self._whole[pair] for pair in asked]

    def _ask(self, pairs: list[tuple[str, bool]]) -> list[float]:
        said = self._scorer([self.opener + text for text, _ in pairs], [whole for _, whole in pairs])
        try:
            values = torch.as_tensor(said, dtype=torch.float64)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"the scorer must return a number for each text, not {said!r:.60}") from None
        if values.shape != (len(pairs),):
            raise InputError(f"the scorer was given {len(pairs)} texts and returned the shape {list(values.shape)}")
        verdicts = values.clamp(min=LOWEST).tolist()
        for (text, _), value in zip(pairs, verdicts, strict=True):
            if not math.isfinite(value):
                raise InputError(f"the scorer returned {value} for {text!r}")
        return verdicts
