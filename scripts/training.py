"""The training loop of train_verifier.py, sized for a CPU."""

import argparse
import itertools
import random
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import get_linear_schedule_with_warmup

Row = TypeVar("Row")
_POOL = 32  # batches that are sorted by length together, so that little of each is padding


def add_arguments(parser: argparse.ArgumentParser, model: str) -> None:
    parser.add_argument("--model", default=model, help=f"the one to start from ({model})")
    parser.add_argument("--output", type=Path, required=True, help="a new folder for the trained model")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seed", type=int, default=0)


def start(arguments: argparse.Namespace) -> None:
    if arguments.output.exists() and (arguments.output.is_file() or any(arguments.output.iterdir())):
        raise SystemExit(f"{arguments.output} is not empty. Name a new folder")
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    torch.manual_seed(arguments.seed)


def batches(rows: Sequence[Row], size: int, length: Callable[[Row], int], seed: int) -> Iterator[list[Row]]:
    """Shuffled, epoch after epoch."""
    if not rows:
        raise SystemExit("there is nothing to train on")
    chance = random.Random(seed)
    while True:
        order = chance.sample(rows, len(rows))
        for at in range(0, len(order), size * _POOL):
            pool = sorted(order[at : at + size * _POOL], key=length)
            lots = [pool[first : first + size] for first in range(0, len(pool), size)]
            yield from chance.sample(lots, len(lots))


def train(model: Any, lots: Iterator[Row], loss: Callable[[Row], Tensor], steps: int, rate: float) -> None:
    """The token embeddings stay frozen: in a small model they are half of the weights."""
    model.get_input_embeddings().requires_grad_(False)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=rate, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, steps // 20, steps)
    model.train()
    began, recent = time.perf_counter(), []
    for step, lot in enumerate(itertools.islice(lots, steps), 1):
        value = loss(lot)
        value.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        recent.append(value.item())
        if step % 20 == 0 or step == steps:
            seconds = time.perf_counter() - began
            print(f"step {step}/{steps}: loss {sum(recent) / len(recent):.3f}, {seconds:.0f} s", flush=True)
            recent.clear()
    model.eval()
