"""A GGUF file in our decoder and in llama.cpp, in turns. Also how far quantized logits are from float32's."""

import argparse
import gc
import json
import os
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from bench.common.data import folder, json_lines
from bench.common.journal import Journal
from bench.common.measure import environment, table
from bench.peers.decoder_process import DecoderProcess
from neurologic_fast import Decoder
from neurologic_fast.api.decoder import session_of
from neurologic_fast.runtime.kv_pool import Prompt

from .reply import BANS, ITEMS
from .translation import SENTENCES

_PROMPT_TOKENS, _REPLY_TOKENS, _TURNS = 600, 96, 3
_PROSE = 4, 500  # texts, and the tokens of each
_NO_THOUGHT = {"enable_thinking": False}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="FILE")
    parser.add_argument("--original", metavar="NAME", help="its checkpoint, to run in int4 and int8 too")
    parser.add_argument("--llama-cpp", action="store_true", help="run that too, on the same file")
    parser.add_argument("--data", type=Path, help="the data folder, for KL divergences")
    parser.add_argument("--sets", type=int, help="write only so many replies")
    parser.add_argument("--tokens", type=int, help="the most of a reply")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--resume", type=Path, help="keep each table in this file, and skip those in it")
    parser.add_argument("--json", type=Path, help="write the tables here too")


def run(arguments: argparse.Namespace) -> None:
    torch.set_num_threads(arguments.threads or torch.get_num_threads())
    setting = {"model": arguments.model, "original": arguments.original, **environment(torch.device("cpu"))}
    journal = Journal(arguments.resume, setting)
    if not any("speed" in record for record in journal.records):
        journal.add({"speed": _speed(arguments)})
    if arguments.data and not any("divergence" in record for record in journal.records):
        journal.add({"divergence": list(_divergences(arguments))})
    results = {name: rows for record in journal.records for name, rows in record.items() if name != "setting"}
    print(*map(table, results.values()), json.dumps(setting), sep="\n\n")
    if arguments.json:
        arguments.json.write_text(json.dumps({"setting": setting, **results}, indent=1))


def _speed(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    loadings: dict[str, dict[str, Any]] = {"ours": {"name": arguments.model, "device": "cpu"}}
    if arguments.original:
        loadings |= {
            f"ours, {mode}": {"name": arguments.original, "device": "cpu", "quantize": mode}
            for mode in ("int4", "int8")
        }
    if arguments.llama_cpp:
        loadings["llama.cpp"] = {"name": arguments.model}
    jobs, slot_bytes = _jobs(arguments)
    records: dict[str, dict[str, list[dict[str, Any]]]] = {name: {kind: [] for kind in jobs} for name in loadings}
    processes: dict[str, DecoderProcess] = {}
    try:
        for turn, first in enumerate(jobs["start"]):
            for name, loading in loadings.items():
                if turn and "quantize" in loading:  # rounding takes long, and varies little
                    continue
                if name in processes:
                    processes.pop(name).close()
                process = processes[name] = DecoderProcess(name.partition(",")[0], torch.get_num_threads())
                seconds = process("load", **loading)["seconds"] + process("generate", **first)["seconds"]
                records[name]["start"].append({"seconds": seconds})
        for kind in ("bans", "phrases", "prompt"):
            for job in jobs[kind]:
                for name, process in processes.items():
                    records[name][kind].append(process("generate", **job))
        cached = processes["ours"]("cached_tokens")["tokens"]
    finally:
        for process in processes.values():
            process.close()
    columns = {name: _figures(own) for name, own in records.items()}
    rows: list[dict[str, Any]] = [
        {"": figure, **{name: own[figure] for name, own in columns.items()}} for figure in columns["ours"]
    ]
    for row in rows if arguments.llama_cpp else ():
        row["ours over llama.cpp"] = row["ours"] / row["llama.cpp"]
    held = (
        os.path.getsize(arguments.model) + (_PROMPT_TOKENS + cached) * slot_bytes
    )  # in the pool, and in the prefix cache
    return [*rows, {"": "Of that, the file and the KV cache", "ours": held / 1e9}]


def _figures(records: dict[str, list[dict[str, Any]]]) -> dict[str, float]:
    def per_token(kind: str) -> float:
        return 1000 * sum(one["seconds"] for one in records[kind]) / sum(one["tokens"] for one in records[kind])

    return {
        "A token under bans, ms": per_token("bans"),
        "A token with phrases, ms": per_token("phrases"),
        f"A prompt of {_PROMPT_TOKENS} tokens, s": statistics.median(one["seconds"] for one in records["prompt"]),
        "From the imports to a first token, s": statistics.median(one["seconds"] for one in records["start"]),
        "Peak memory, GB": records["prompt"][-1]["peak_bytes"] / 1e9,
    }


def _jobs(arguments: argparse.Namespace) -> tuple[dict[str, list[dict[str, Any]]], int]:
    """Each is our request, and its prompt's ids for llama.cpp. Also the bytes of a token's keys and values."""
    decoder = Decoder.from_pretrained(arguments.model, device="cpu")  # which brings the file into the page cache
    tokenizer, items, tokens = decoder.tokenizer, ITEMS[: arguments.sets], arguments.tokens or _REPLY_TOKENS

    def reply(question: str, **options: Any) -> dict[str, Any]:
        chat = [{"role": "user", "content": question}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False, **_NO_THOUGHT)
        return {"request": {"prompt": chat, "chat_template_kwargs": _NO_THOUGHT, **options}, "ids": ids}

    def long_prompt(turn: int) -> dict[str, Any]:
        ids = tokenizer(f"{turn}. " + " ".join(SENTENCES * 20))["input_ids"][:_PROMPT_TOKENS]
        return {"request": {"prompt": tokenizer.decode(ids, skip_special_tokens=True), "max_new_tokens": 1}, "ids": ids}

    jobs = {
        "start": [reply("Say hello.", exclude=BANS, max_new_tokens=1)] * _TURNS,
        "bans": [reply(item.name, exclude=BANS, max_new_tokens=tokens) for item in items],
        "phrases": [reply(item.name, include=item.include, max_new_tokens=tokens) for item in items],
        "prompt": [long_prompt(0)],
    }
    return jobs, session_of(decoder).model.slot_bytes


def _divergences(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    texts = _prose(arguments.data, Decoder.from_pretrained(arguments.model, device="cpu").tokenizer)

    def logprobs(name: str, **loading: Any) -> list[torch.Tensor]:
        gc.collect()  # the last model
        return _logprobs(Decoder.from_pretrained(name, device="cpu", **loading), texts)

    def row(weights: str, base: str, ours: list[torch.Tensor], exact: list[torch.Tensor]) -> dict[str, Any]:
        each = [float((p.exp() * (p - q)).sum(1).mean()) for p, q in zip(exact, ours, strict=True)]
        return {"weights": weights, "from float32 of": base, "mean KL divergence": f"{statistics.mean(each):.4f}"}

    in_blocks = logprobs(arguments.model)
    yield row("the file", "the file", in_blocks, logprobs(arguments.model, dtype="float32"))
    if arguments.original:
        exact = logprobs(arguments.original)
        yield row("the file", "the original", in_blocks, exact)
        for mode in ("int4", "int8"):
            yield row(mode, "the original", logprobs(arguments.original, quantize=mode), exact)


def _prose(data: Path, tokenizer: Any) -> list[list[int]]:
    """HotpotQA's paragraphs, which are from Wikipedia."""
    count, length = _PROSE
    questions = json_lines(folder(data, "qa") / "hotpotqa.dev_subsampled.jsonl")
    paragraphs = [one["paragraph_text"] for row in questions for one in row["contexts"] if one["is_supporting"]]
    return [tokenizer("\n\n".join(paragraphs[20 * at : 20 * at + 20]))["input_ids"][:length] for at in range(count)]


def _logprobs(decoder: Decoder, texts: list[list[int]]) -> list[torch.Tensor]:
    """[tokens, vocab] for each, from the decoder's own pass and cache."""
    runner, found = session_of(decoder).engine.runner, []
    with runner.active():
        for ids in texts:
            runner.place({0: (prompt := Prompt(tuple(ids), ()))}, 1, 1)
            chunks = runner.forward(runner.prompt_rows(prompt, 0, ids), independent=False)
            found.append(torch.cat([logits.log_softmax(1) for _, logits in chunks]))
            runner.pool.retain_prompts(())
    return found
