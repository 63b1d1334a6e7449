"""llama.cpp as a peer, on a GGUF file that is written from the same checkpoint."""

import itertools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from bench.common.measure import measured

from .process import in_process

_loaded: list[Any] = []  # in the peer's process
_CONTEXT = 1024


def llama_cpp(
    model: Any, tokenizer: Any, precision: str
) -> Callable[[list[int], int], tuple[dict[str, Any], list[int]]]:
    """Greedy search without constraints for so many tokens after a prompt. ``precision`` is f16 or q8_0."""
    from support.gguf_writer import write_gguf

    call = in_process()
    with tempfile.TemporaryDirectory() as folder:
        path = write_gguf(model, tokenizer, Path(folder) / "model.gguf", lambda _: precision.upper())
        call(_load, str(path), torch.get_num_threads())
    return lambda prompt, tokens: call(_generate, prompt, tokens)


def _load(path: str, threads: int) -> None:
    from llama_cpp import Llama

    _loaded.append(Llama(path, n_ctx=_CONTEXT, n_threads=threads, n_threads_batch=threads, verbose=False))


def _generate(prompt: list[int], tokens: int) -> tuple[dict[str, Any], list[int]]:
    """By its plainest loop, so that its Python sampler is not timed."""
    import llama_cpp
    import numpy as np

    llama, ids = _loaded[0], list[int]()
    llama.reset()
    with measured(torch.device("cpu")) as figures:
        while len(ids) < tokens:
            llama.eval(ids[-1:] or prompt)
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(llama.ctx, -1), (llama.n_vocab(),))
            ids.append(int(logits.argmax()))
    return figures, ids


def with_lookup(path: str, prompts: list[list[int]], maximum: int) -> tuple[float, int]:
    """The seconds and tokens of greedy replies with its prompt lookup, each from its first token on."""
    from llama_cpp import Llama
    from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

    threads, lookup = torch.get_num_threads(), LlamaPromptLookupDecoding(num_pred_tokens=2)  # as its docs say for a CPU
    llama = Llama(path, n_ctx=_CONTEXT, n_threads=threads, n_threads_batch=threads, draft_model=lookup, verbose=False)
    seconds, written = 0.0, 0
    for prompt in prompts:
        tokens = itertools.islice(llama.generate(prompt, temp=0), maximum)
        next(tokens)
        began = time.perf_counter()
        written += 1 + sum(1 for _ in itertools.takewhile(llama.token_eos().__ne__, tokens))
        seconds += time.perf_counter() - began
    return seconds, written
