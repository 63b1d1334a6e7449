"""Judge outputs by regular expressions and a plain forward pass. No code is shared with the decoder."""

import re
from typing import Any

import torch

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u4e00-\u9fff"


def find(
    phrase: str, text: str, before: str = "", ignore_case: bool = True, whole_words: bool = True, ban: bool = False
) -> int | None:
    """Where the first occurrence of ``phrase`` in ``text`` ends. ``before`` is the prompt."""
    word = f"[^\\W{_UNSPACED}]" if ban else r"\w"
    left = f"(?<!{word})" if whole_words and not re.match(f"[{_UNSPACED}]", phrase[0]) else ""
    right = f"(?!{word})" if whole_words and not re.match(f"[{_UNSPACED}]", phrase[-1]) else ""
    pattern = re.compile(left + re.escape(phrase) + right, re.IGNORECASE if ignore_case else 0)
    found = pattern.search(before[-1:] + text, len(before[-1:]))
    return found.end() if found else None


def has(phrase: str, text: str, before: str = "", **rules: bool) -> bool:
    return find(phrase, text, before, **rules) is not None


def covered(include: list[Any], text: str, before: str = "") -> list[bool]:
    clauses = [[clause] if isinstance(clause, str) else clause for clause in include]
    return [any(has(phrase, text, before) for phrase in clause) for clause in clauses]


@torch.no_grad()
def rescore(model: Any, prompt: list[int], tokens: list[int]) -> float:
    def row(ids: list[int]) -> torch.Tensor:
        return torch.tensor([ids], device=model.device)

    if model.config.is_encoder_decoder:
        start = model.generation_config.decoder_start_token_id
        logits = model(row(prompt), decoder_input_ids=row([start, *tokens[:-1]])).logits[0]
    else:
        logits = model(row(prompt + tokens[:-1])).logits[0, len(prompt) - 1 :]
    return float(logits.float().log_softmax(1).gather(1, row(tokens).T).sum())
