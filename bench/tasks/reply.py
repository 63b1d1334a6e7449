"""The time of a chat reply under bans or with phrases, beside llama.cpp's without constraints."""

import argparse
from typing import Any

from bench.common.data import Item
from bench.common.quality import phases
from bench.common.systems import Bench, System, add_common_arguments, profiled
from bench.peers.llama import llama_cpp
from bench.peers.roofline import inside_the_model

BANS = ["very", "great", "important", "perfect", "beautiful", "essential", "unique", "excited"]
_QUESTIONS = {
    "How do I keep my houseplants alive?": ["drainage", "sunlight"],
    "Write a product description for a canvas backpack.": ["laptop", "waxed", "commute"],
    "Explain why bees matter.": ["almonds", "pesticides"],
    "Describe a mountain village.": ["bakery", "cable car", "goats"],
    "Explain how to save money on groceries.": ["freezer", "lentils"],
    "Write a post announcing our new note-taking app.": ["offline", "students"],
}
ITEMS = [Item(question, [[phrase] for phrase in phrases], []) for question, phrases in _QUESTIONS.items()]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common_arguments(parser)
    parser.add_argument("--phrases", action="store_true", help="require phrases, in place of the bans")
    parser.add_argument("--llama-cpp", action="store_true", help="run that too: in f16, or beside int8 in q8_0")
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")


def run(arguments: argparse.Namespace) -> None:
    bench, tokens = Bench(arguments, ITEMS), arguments.tokens or 48
    options = {"preset": arguments.preset, "max_new_tokens": tokens, **dict(arguments.option)}

    def ours(item: Item) -> dict[str, Any]:
        constraints = {"include": item.include} if arguments.phrases else {"exclude": BANS}
        return profiled(bench.decoder, _chat(item), **constraints, **options)

    precision = "q8_0" if arguments.quantize else "f16"
    peer = {f"llama.cpp {precision}": _llama_cpp(bench, precision, tokens)} if arguments.llama_cpp else {}
    compare(bench, peer | {"ours": ours})


def compare(bench: Bench, systems: dict[str, System]) -> None:
    """Ours comes last, after at most one other."""
    results, rows = bench.run(systems), list[dict[str, Any]]()
    for name, records in results.items():
        seconds, model_rows = (sum(record[figure] for record in records) for figure in ("seconds", "rows"))
        tokens = sum(len(record["token_ids"]) for record in records)
        rows.append({"decoder": name, "seconds": seconds, "tokens": tokens, "ms/token": 1000 * seconds / tokens})
        rows[-1] |= {"rows/token": model_rows / tokens}
    if len(rows) > 1:
        rows[1] |= {f"x {figure}": rows[1][figure] / rows[0][figure] for figure in ("seconds", "ms/token")}
        rows[1] |= {"same text": sum(a["token_ids"] == b["token_ids"] for a, b in zip(*results.values(), strict=True))}
    rows[-1] |= inside_the_model(bench.decoder, results["ours"])
    bench.report(rows, phases=phases(results["ours"]))


def _chat(item: Item) -> list[dict[str, str]]:
    return [{"role": "user", "content": item.name}]


def _llama_cpp(bench: Bench, precision: str, tokens: int) -> System:
    tokenizer = bench.decoder.tokenizer
    generate = llama_cpp(bench.stock_model(), tokenizer, precision)

    def reply(item: Item) -> dict[str, Any]:
        prompt = tokenizer.apply_chat_template(_chat(item), add_generation_prompt=True, return_dict=False)
        figures, ids = generate(prompt, tokens)
        return figures | {"rows": len(ids), "token_ids": ids}

    return reply
