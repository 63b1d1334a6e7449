"""What a token adds to its beam's total. A task's objective is one of these values."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from neurologic_kernels.constants import END_BONUS as _END_BONUS
from neurologic_kernels.constants import FREE_RUN, FULL_RUN, LONGEST_RUN


@dataclass(frozen=True)
class Likelihood:
    """Its log-probability. A sample's noise goes into the rank alone."""

    changes_scores: ClassVar[bool] = False

    @staticmethod
    def scores(
        settings: Any, state: Any, tokens: Tensor, ends: Tensor, logprobs: Tensor, noise: Tensor | None
    ) -> Tensor:
        return logprobs


@dataclass(frozen=True)
class NearBaseline:
    """Its log-probability, less what it costs to leave the wording and length of a baseline: the unconstrained output.

    A sample is scored by its regret instead: how far a token falls short of the first choice, under the baseline's
    noise. The baseline is then again the path that costs nothing.
    """

    expected_length: int = 0  # beyond it, ending earns a bonus
    overrun: int = 1  # the tokens over which that bonus grows to its full size
    repeat_penalty: float = 0.0  # for each token by which a repeat grows
    stray_penalty: float = 0.0  # for each token that does not go on as the baseline does
    brevity_penalty: float = 0.0  # for each token by which it ends sooner than the baseline
    baseline_length: int = 0  # after so many tokens, the task's baseline may hold other text to follow

    changes_scores: ClassVar[bool] = True

    @staticmethod
    def scores(
        settings: Any, state: Any, tokens: Tensor, ends: Tensor, logprobs: Tensor, noise: Tensor | None
    ) -> Tensor:
        """[R, K, n], at most 0. ``settings`` has this value's fields for each task.

        The last of ``tokens`` is the model's first choice, legal or not.
        """
        written, length = state.beams.tokens, state.length
        overdue = (length - settings.expected_length).clamp(min=0) / settings.overrun
        repeats = (_runs(written, length, tokens, written) - FREE_RUN).clamp_(min=0)
        strays = 1 - _runs(written, length, tokens, settings.baseline[:, None]).clamp_(max=FULL_RUN) / FULL_RUN
        lacking = (settings.baseline_length - 1 - length).clamp(min=0)
        scores = logprobs + (_END_BONUS * overdue - settings.brevity_penalty * lacking)[..., None] * ends
        scores = scores - settings.repeat_penalty[..., None] * repeats - settings.stray_penalty[..., None] * strays
        if noise is not None:
            scores = scores + settings.temperature[..., None] * noise
            scores = scores - scores.amax(2, keepdim=True).nan_to_num(neginf=0.0)
        return scores.clamp_(max=0)


Objective = Likelihood | NearBaseline


def _runs(written: Tensor, length: Tensor, tokens: Tensor, text: Tensor) -> Tensor:
    """[R, K, n]: each token's longest run in ``text`` [R, K or 1, any]."""

    def windows(ids: Tensor) -> Tensor:
        return torch.nn.functional.pad(ids, (LONGEST_RUN, 0), value=-2).unfold(2, LONGEST_RUN, 1)

    at = length[..., None, None].expand(-1, tokens.shape[1], 1, LONGEST_RUN)
    runs = (windows(text)[:, :, :-1] == windows(written).gather(2, at)).flip(3).cumprod(3).sum(3)
    return ((tokens[..., None] == text[:, :, None]) * runs[:, :, None].to(torch.int8)).amax(3)
