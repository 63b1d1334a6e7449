"""transformers' and OpenAI's rules against early ends and repeats."""

import torch
from torch import Tensor

from .settings import Layout, Settings
from .state import State


def history(settings: Settings, state: State) -> Tensor:
    """[R, K, any]: each beam's prompt and tokens, with -1 at both ends."""
    tokens = state.beams.tokens
    return torch.cat([settings.history.flip(1)[:, None].expand(-1, tokens.shape[1], -1), tokens], 2)


def forbidden_tokens(layout: Layout, settings: Settings, eos_ids: Tensor, state: State) -> Tensor:
    """[R, K, any], filled up with -1: end ids while it is too early, and tokens that would repeat an n-gram."""
    beams, n, prompt = state.beams, layout.no_repeat_ngram_size, settings.history.shape[1]
    early = ~beams.match.met.all(2) | (state.length < settings.min_new_tokens)
    forbidden = torch.where(early[..., None], eos_ids, -1)
    if not n or prompt + beams.tokens.shape[2] < n:
        return forbidden
    tokens = history(settings, state)
    at = (state.length[..., None] + torch.arange(prompt - n + 1, prompt, device=early.device)).clamp_(min=0)
    recent, grams = tokens.gather(2, at.expand(-1, early.shape[1], -1)), tokens.unfold(2, n, 1)
    same = (grams[..., :-1] == recent[:, :, None]).all(3) & (grams[..., 0] >= 0)
    return torch.cat([forbidden, torch.where(same, grams[..., -1], -1)], 2)


def penalize_repeats(logits: Tensor, seen: Tensor, penalty: Tensor, on_logits: bool) -> Tensor:
    """Log-probabilities [rows, vocab], lowered for the tokens ``seen`` [rows, any].

    As in transformers, ``penalty`` [rows, 1] scales the logits with one beam, and the log-probabilities with more.
    """
    seen = torch.where(seen < 0, seen.amax(1, keepdim=True), seen)
    scores = logits.float() if on_logits else logits.float().log_softmax(1)
    values = scores.gather(1, seen)
    scores = scores.scatter(1, seen, torch.where(values < 0, values * penalty, values / penalty))
    return scores.log_softmax(1) if on_logits else scores


def penalize_counts(scores: Tensor, written: Tensor, frequency: float, presence: float) -> Tensor:
    """OpenAI's rule. ``scores`` [rows, vocab] fall for the output's tokens ``written`` [rows, any]; -1 is none."""
    counts = scores.new_zeros(scores.shape, dtype=torch.float32)
    counts.scatter_add_(1, written.clamp(min=0), (written >= 0).float())
    return scores - frequency * counts - presence * (counts > 0)
