"""Is the text fit to ship? Replies, translations, summaries and keyword sentences, beside the model's own."""

import argparse
import json
import re
import statistics
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench import judge
from bench.journal import Journal
from bench.measure import environment, measured, steady_seconds, table
from neurologic_fast import Decoder

MODELS = {
    "chat": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "translation": "google-t5/t5-small",
    "summary": "facebook/bart-large-cnn",
    "sentence": "openai-community/gpt2",
}
Record = dict[str, Any]


def requests(kind: str, held_back: bool) -> list[Record]:
    """Every third is held back from tuning."""
    lines = (Path(__file__).parent / "natural_dev" / f"{kind}.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for at, line in enumerate(lines) if (at % 3 == 2) == held_back]


def call(kind: str, system: str, request: Record) -> Record:
    """The arguments of ``generate`` for the model on its own, the model asked to use the words, or our decoder."""
    text, words = request["prompt"], ", ".join(request["include"])
    if system == "asked":
        text = f"Keywords: {words}\n{text}" if kind == "sentence" else f"{text} Use these words: {words}."
    prompts = {"chat": [{"role": "user", "content": text}], "translation": "translate English to German: " + text}
    include = request["include"] if system == "auto" else None
    return {"prompt": prompts.get(kind, text), "include": include, "stop": "." if kind == "sentence" else None}


def repeats(text: str) -> float:
    """The share of runs of four words that have occurred before."""
    words = re.findall(r"\w+", text.lower())
    grams = list(zip(*(words[at:] for at in range(4)), strict=False))
    return 1 - len(set(grams)) / len(grams) if grams else 0.0


def spread(include: list[str], text: str) -> float | None:
    """The share of the text that lies between the first phrase and the last."""
    ends = [end for phrase in include if (end := judge.find(phrase, text)) is not None]
    return (max(ends) - min(ends)) / len(text) if len(ends) > 1 else None


def summary(system: str, records: list[Record], own: list[Record], fluency: list[float]) -> Record:
    pairs = list(zip(records, own, strict=True))
    checks = [
        (
            all(judge.covered(ours["include"], ours["text"])),
            ours["finish_reason"] == "stop",
            ours["tokens"] >= 0.6 * theirs["tokens"],
            repeats(ours["text"]) <= repeats(theirs["text"]),
        )
        for ours, theirs in pairs
    ]
    counts = map(sum, zip(*checks, strict=True))
    spreads = [value for one in records if (value := spread(one["include"], one["text"])) is not None]
    lengths = [ours["tokens"] / theirs["tokens"] for ours, theirs in pairs]
    return {
        "system": system,
        "requests": len(records),
        **dict(zip(("covered", "ended", "long enough", "no more repeats"), counts, strict=True)),
        "all four": sum(map(all, checks)),
        "median length": statistics.median(lengths),
        "least length": min(lengths),
        "repeats %": 100 * statistics.mean(repeats(one["text"]) for one in records),
        "spread": statistics.mean(spreads) if spreads else None,
        "nats a token": statistics.mean(fluency) if fluency else None,
        "time": sum(one["seconds"] for one in records) / sum(one["seconds"] for one in own),
    }


def surprise(name: str, texts: dict[str, list[str]]) -> dict[str, list[float]]:
    """Each text's mean negative log-probability under another model, without its prompt."""
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    limit = model.config.max_position_embeddings - 1

    def nats(text: str) -> float:
        ids = tokenizer(text, add_special_tokens=False)["input_ids"][:limit]
        return -judge.rescore(model, [tokenizer.eos_token_id], ids) / len(ids)

    return {system: [nats(text) for text in some if text] for system, some in texts.items()}


def _key(system: str, request: Record) -> tuple[str, ...]:
    return system, request["prompt"], *request["include"]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=MODELS)
    parser.add_argument("--model")
    parser.add_argument("--held-back", action="store_true", help="the third that is kept for final figures")
    parser.add_argument("--size", type=int, help="take only so many")
    parser.add_argument(
        "--batch-size", type=int, default=1, help="sooner done, but the times are then those of batches"
    )
    parser.add_argument("--no-asked", action="store_true", help="leave out the model asked to use the words")
    parser.add_argument("--judge", metavar="NAME", help="a larger model for fluency, such as gpt2-large")
    parser.add_argument("--resume", type=Path, help="keep each measurement in this file, and skip those in it")
    parser.add_argument("--texts", type=Path, help="write the table and the texts side by side, as Markdown")
    arguments = parser.parse_args(argv)
    kind, name = arguments.kind, arguments.model or MODELS[arguments.kind]
    decoder = Decoder.from_pretrained(name)
    decoder.generate("Warm up", "a", "b", max_new_tokens=2)
    setting = {"model": name, "kind": kind, **environment(decoder.model.device)}
    setting |= {"batch size": arguments.batch_size} if arguments.batch_size > 1 else {}
    journal = Journal(arguments.resume, setting)
    done = {_key(record["system"], record): record for record in journal.records}
    results: dict[str, list[Record]] = {
        s: [] for s in ("own", "asked", "auto") if s != "asked" or not arguments.no_asked
    }
    chosen = requests(kind, arguments.held_back)[: arguments.size]
    for at in range(0, len(chosen), arguments.batch_size):
        batch = chosen[at : at + arguments.batch_size]
        for system, records in results.items():
            missing = [request for request in batch if _key(system, request) not in done]
            with measured(decoder.model.device) as spent:
                outs = decoder.generate_batch([call(kind, system, request) for request in missing])
            for request, out in zip(missing, outs, strict=True):
                figures = {
                    "seconds": steady_seconds(spent, decoder.model.device) / len(outs),
                    "tokens": len(out.token_ids),
                }
                text = request["prompt"] * (kind == "sentence") + out.text
                record = {"system": system, **request, "text": text, "finish_reason": out.finish_reason} | figures
                done[_key(system, request)] = journal.add(record)
            records += [done[_key(system, request)] for request in batch]

    texts = {system: [record["text"] for record in records] for system, records in results.items()}
    fluency = surprise(arguments.judge, texts) if arguments.judge else {}
    rows = [summary(system, records, results["own"], fluency.get(system, [])) for system, records in results.items()]
    report = f"{table(rows)}\n\n{json.dumps(setting)}\n"
    print(report)
    if arguments.texts:
        for group in zip(*results.values(), strict=True):
            report += f"\n## {group[0]['prompt'][:100]}\n\nInclude: {', '.join(group[0]['include'])}\n\n"
            report += "".join(f"- {one['system']}: {json.dumps(one['text'], ensure_ascii=False)}\n" for one in group)
        arguments.texts.write_text(report, encoding="utf-8")


if __name__ == "__main__":
    main()
