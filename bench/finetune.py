"""Fine-tune a small causal model for CommonGen, or for E2E on 42 examples."""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench import training
from bench.paper.examples import commongen_training, e2e_training
from neurologic_fast.common.tensors import padded

# The pairs, steps, batch size and learning rate.
RECIPES = {"commongen": (commongen_training, 300, 16, 2e-4), "e2e": (e2e_training, 56, 6, 2e-4)}
Pair = tuple[list[int], list[int]]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=RECIPES)
    parser.add_argument("--data", type=Path, required=True)
    training.add_arguments(parser, "distilbert/distilgpt2")
    arguments = parser.parse_args(argv)
    training.start(arguments)
    read, steps, size, rate = RECIPES[arguments.task]
    texts = read(arguments.data)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(arguments.device)
    prompts = tokenizer([prompt for prompt, _ in texts])["input_ids"]
    targets = tokenizer([" " + text for _, text in texts], add_special_tokens=False)["input_ids"]
    pairs = [(prompt, [*target, tokenizer.eos_token_id]) for prompt, target in zip(prompts, targets, strict=True)]

    def length(pair: Pair) -> int:
        return len(pair[0]) + len(pair[1])

    def loss(lot: list[Pair]) -> Tensor:
        width = max(map(length, lot))
        ids = padded([prompt + target for prompt, target in lot], width, 0).to(model.device)
        labels = padded([[-1] * len(prompt) + target for prompt, target in lot], width, -1).to(model.device)[:, 1:]
        states = model.base_model(ids[:, :-1], use_cache=False)[0]  # causal, so padding at the end needs no mask
        # The output head is half of the work, so it sees only the places that are scored.
        return torch.nn.functional.cross_entropy(
            model.get_output_embeddings()(states[labels >= 0]), labels[labels >= 0]
        )

    lots = training.batches(pairs, size, length, arguments.seed)
    training.train(model, lots, loss, arguments.steps or steps, rate)
    model.save_pretrained(arguments.output)
    tokenizer.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
