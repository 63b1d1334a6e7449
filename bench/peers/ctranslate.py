"""CTranslate2 as a peer, on a copy of the same checkpoint."""

import functools
import tempfile
from collections.abc import Callable
from typing import Any

import torch

from bench.common.data import PROMPT, Item
from bench.common.measure import measured
from bench.common.systems import COMMON, STOP, System
from support.judge import covered

from .process import in_process

_generators: list[Any] = []  # in the peer's process


def ctranslate2_process(name: str, device: torch.device, compute_type: str, kind: str) -> Callable[..., Any]:
    """``kind`` is Generator or Translator. It has as many threads as torch."""
    from ctranslate2.converters import TransformersConverter

    call = in_process()
    with tempfile.TemporaryDirectory() as folder:
        TransformersConverter(name).convert(folder, force=True)
        call(_load, kind, folder, device.type, compute_type, torch.get_num_threads())
    return functools.partial(call, _generate if kind == "Generator" else _translate)


def ctranslate2(
    name: str, tokenizer: Any, device: torch.device, compute_type: str, beams: int, **lengths: int
) -> System:
    """Its beam search without constraints."""
    generate = ctranslate2_process(name, device, compute_type, "Generator")
    prompt, own = tokenizer.tokenize(PROMPT), COMMON | lengths
    settings = {name: own[name] for name in ("length_penalty", "no_repeat_ngram_size")}
    settings |= {"max_length": own["max_new_tokens"], "min_length": own.get("min_new_tokens", 0), "beam_size": beams}

    def run(item: Item) -> dict[str, Any]:
        figures, ids = generate(prompt, end_token=[tokenizer.eos_token, STOP], **settings)
        text, steps = tokenizer.decode(ids), max(1, len(ids))
        return figures | {"steps": steps, "rows": steps * beams, "text": text, "covered": covered(item.include, text)}

    return run


def _load(kind: str, folder: str, device: str, compute_type: str, threads: int) -> None:
    import ctranslate2

    _generators.append(getattr(ctranslate2, kind)(folder, device, compute_type=compute_type, intra_threads=threads))


def _generate(prompt: list[str], **settings: Any) -> tuple[dict[str, Any], list[int]]:
    with measured(torch.device("cpu")) as figures:
        (out,) = _generators[0].generate_batch([prompt], include_prompt_in_result=False, **settings)
    return figures, out.sequences_ids[0]


def _translate(source: list[str], **settings: Any) -> tuple[dict[str, Any], list[str]]:
    with measured(torch.device("cpu")) as figures:
        (out,) = _generators[0].translate_batch([source], **settings)
    return figures, out.hypotheses[0]
