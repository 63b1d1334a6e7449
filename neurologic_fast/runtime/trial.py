"""The check that a model of an unlisted type has to pass: our logits against transformers' own."""

import torch

from ..common.profiling import Meter
from ..errors import ModelError
from .families.base import Family
from .kv_pool import Prompt
from .rows import Branches
from .runner import ModelRunner

_TOLERANCE = {torch.float32: 0.002, torch.float16: 0.03, torch.bfloat16: 0.15}  # of the logits' spread
_LENGTHS = (24, 3)


@torch.inference_mode()
def check_logits(family: Family) -> None:
    """Two prompts share each pass, a token at a time, so that state outside attention or a wrong position shows."""
    generator, kind, steps = torch.Generator().manual_seed(0), family.config.model_type, 3
    texts = [torch.randint(family.vocab, (length + steps,), generator=generator).tolist() for length in _LENGTHS]
    try:
        runner = ModelRunner(family, "torch", Meter())
        runner.prefill({at: Prompt(tuple(text[:-steps]), ()) for at, text in enumerate(texts)}, 2 * steps, steps)
        runner.pool.retain()
        prompts = torch.arange(2, device=family.device)
        branches = Branches(prompts, prompts.new_zeros(2, steps), prompts * 0)
        for tokens in prompts.new_tensor([text[-steps:] for text in texts]).T:
            branches, rows = runner.pool.extend(branches, prompts >= 0, tokens, 2)
            ours = runner.logits(rows).float()
        theirs = torch.stack(
            [family.stock(prompts.new_tensor([text]), use_cache=False).logits[0, -1] for text in texts]
        )
    except Exception as error:  # any model's code may raise anything
        raise ModelError(f"a {kind!r} model cannot run on the forked cache: {error!r:.200}") from error
    apart = float((ours - theirs).abs().max() / theirs.float().std())
    if not apart <= _TOLERANCE[torch.bfloat16 if family.quantized else family.dtype]:
        raise ModelError(f"a {kind!r} model runs wrongly on the forked cache: its logits are {apart:.2g} spreads off")
    window = getattr(family.config, "attention_chunk_size", None)
    if not any(layer.last_call.options.window for layer in family.body.modules() if hasattr(layer, "last_call")):
        window = window or getattr(family.config, "sliding_window", None)
    family.checked_length = window  # what only a mask would say is right up to there
