"""A token under bans on random weights in a released model's shape, beside its matmuls alone and transformers."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights

from bench.common.measure import table
from bench.tasks.reply import BANS
from neurologic_fast import Decoder
from neurologic_fast.api.decoder import session_of
from neurologic_kernels.linear import linear
from support.hybrid_models import RELEASED, released_config
from support.synthetic import WORDS, byte_level_tokenizer

_TOKENS, _TURNS = 16, 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shape", choices=RELEASED, default="Qwen3.5-0.8B")
    parser.add_argument("--quantize", choices=["int4", "int8"], help="ours; transformers stays in bfloat16")


@torch.no_grad()
def run(arguments: argparse.Namespace) -> None:
    config = released_config(arguments.shape)
    with no_init_weights():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.tie_weights()
    noise = 0.02 * torch.randn(1 << 22, dtype=torch.bfloat16)  # drawing billions would take minutes
    for part in (part for weight in model.parameters() for part in weight.view(-1).split(len(noise) - 1)):
        part.copy_(noise[: len(part)] + (len(part) < 4096))
    tokenizer, prompt = byte_level_tokenizer(pad_to=config.vocab_size), " ".join(WORDS[:30])
    decoder, ids = (
        Decoder(model, tokenizer, quantize=arguments.quantize),
        tokenizer(prompt, return_tensors="pt").input_ids,
    )
    matmuls = [one for some in session_of(decoder).model.matmuls.values() for one in some]
    products = [functools.partial(linear, torch.randn(1, one.weights[0].shape[1]), one) for one in matmuls]
    systems: dict[str, Callable[[int], Any]] = {
        "ours": lambda n: decoder.generate(prompt, exclude=BANS, speculative=False, min_new_tokens=n, max_new_tokens=n),
        "matmuls": lambda n: [product() for product in products * n],
        "transformers": lambda n: model.generate(ids[:, :2], do_sample=False, min_new_tokens=n, max_new_tokens=n),
    }
    systems["ours"](2)
    turns = [
        {name: _seconds(work, 2 + _TOKENS) - _seconds(work, 2) for name, work in systems.items()} for _ in range(_TURNS)
    ]
    row = {f"{name}, ms": 1000 * statistics.median(turn[name] for turn in turns) / _TOKENS for name in systems}
    ratios = {f"x {name}": row["ours, ms"] / row[f"{name}, ms"] for name in ("matmuls", "transformers")}
    print(table([{"shape": arguments.shape, **row, **ratios}]))


def _seconds(work: Callable[[int], Any], tokens: int) -> float:
    began = time.perf_counter()
    work(tokens)
    return time.perf_counter() - began
