"""Our results in the forms that generate() returns."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import generation

from ...api.result import Result


def output(model: Any, config: Any, sequences: Tensor, results: Sequence[Result], lengths: Tensor, **steps: Any) -> Any:
    """``lengths`` counts each row's new tokens, and ``steps`` holds the scores and the logits that were asked for."""
    kind = "EncoderDecoder" if model.config.is_encoder_decoder else "DecoderOnly"
    if config.num_beams == 1:
        return getattr(generation, f"Generate{kind}Output")(sequences=sequences, **steps)
    # The rows of the scores are the returned sequences, so each has been its own beam all along.
    rows, places = (torch.arange(size, device=lengths.device) for size in (len(lengths), int(lengths.max())))
    scores = torch.tensor([result.score for result in results], device=lengths.device)
    return getattr(generation, f"GenerateBeam{kind}Output")(
        sequences=sequences,
        sequences_scores=scores if config.output_scores else None,
        beam_indices=torch.where(places < lengths[:, None], rows[:, None], -1),
        **steps,
    )


def step_logits(model: Any, sequences: Tensor, start: int, mask: Tensor | None, source: dict[str, Any]) -> Tensor:
    """[rows, new tokens, vocab], by one pass of the caller's model. ``mask`` covers the first ``start`` tokens."""
    ids = sequences[:, :-1]
    mask = torch.ones_like(ids) if mask is None else torch.nn.functional.pad(mask, (0, ids.shape[1] - start), value=1)
    if source:
        return (
            model(decoder_input_ids=ids, decoder_attention_mask=mask, use_cache=False, **source)
            .logits[:, start - 1 :]
            .float()
        )
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    return (
        model(input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=False)
        .logits[:, start - 1 :]
        .float()
    )


def step_scores(logits: Tensor, sequences: Tensor, processors: Any, config: Any) -> tuple[Tensor, ...]:
    """As the processors leave them. A token that only a phrase brought in, and that they mask, keeps its own."""
    start, scores = sequences.shape[1] - logits.shape[1], []
    copies = max(config.num_beams, config.num_return_sequences)  # the processors expect so many rows for each prompt
    rows = torch.arange(len(logits), device=logits.device).view(-1, config.num_return_sequences)
    every = rows[:, torch.arange(copies, device=rows.device) % rows.shape[1]]
    for at, own in enumerate(logits.unbind(1), start):
        own, chosen = own.log_softmax(1) if config.num_beams > 1 else own, sequences[:, at, None]
        changed = processors(sequences[every.flatten(), :at], own[every.flatten()])
        changed = changed.unflatten(0, every.shape)[:, : rows.shape[1]].flatten(0, 1)
        kept = changed.gather(1, chosen)
        scores.append(changed.scatter(1, chosen, torch.where(kept > -torch.inf, kept, own.gather(1, chosen))))
    return tuple(scores)
