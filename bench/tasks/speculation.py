"""Replies with and without guesses, in turns. Each prompt is cached, so the times are those of the tokens after it."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

from bench.common.measure import table
from bench.peers.llama import with_lookup
from bench.peers.process import in_process
from neurologic_fast import Decoder
from neurologic_fast.api.decoder import session_of

_PARAGRAPHS = [
    "Our new kettle is a very innovative product. It boils a litre of water in under three minutes, switches itself "
    "off when it is empty, and has a handle that stays cool. The lid opens with one button, and the filter comes out "
    "for cleaning. It costs 39 euros and ships from Rotterdam within two working days.",
    "The town library will close on 14 March for repairs to its roof. During the works, which should take six weeks, "
    "readers can utilize the mobile library in the market square on Tuesdays and Fridays. Books that fall due in that "
    "time need not be returned until the building opens again, and no fines will be charged.",
    "Cyclists who cross the old bridge in Bremen must now dismount between seven and nine in the morning. The council "
    "says that the rule is a very small price for safer pavements, and will review it after three months. Traders on "
    "the east bank fear that fewer people will stop at their stalls, and have asked for a second lane.",
]
_BANS = ["very", "innovative", "utilize", "seamless"]
_STRING = {"type": "string"}
_FACTS = {"subject": _STRING, "first_sentence": _STRING, "place_mentioned": _STRING, "duration_mentioned": _STRING}
_SCHEMA = {"type": "object", "properties": _FACTS, "required": list(_FACTS), "additionalProperties": False}
_COMMON: dict[str, Any] = {"reasoning_effort": "none", "max_new_tokens": 96}
_REWRITE = "Correct any mistakes in this paragraph, and change nothing else. Reply with the paragraph alone."
_REWRITES = [f"{_REWRITE}\n\n{one}" for one in _PARAGRAPHS]
_TASKS: dict[str, tuple[list[str], dict[str, Any]]] = {
    "rewriting under bans": (_REWRITES, {"exclude": _BANS}),
    "extraction to a schema": ([f"Extract the facts.\n\n{one}" for one in _PARAGRAPHS], {"json_schema": _SCHEMA}),
    "free prose under bans": (["Describe a walk through a harbour town.", "Why is the sky blue?"], {"exclude": _BANS}),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--quantize", choices=["int4", "int8"])
    parser.add_argument("--llama-cpp", action="store_true", help="rewrite with its prompt lookup too, from a GGUF file")
    parser.add_argument("--batches", action="store_true", help="eight requests at a time, and 24 with phrases")


def run(arguments: argparse.Namespace) -> None:
    decoder = Decoder.from_pretrained(arguments.model, quantize=arguments.quantize)
    if arguments.batches:
        print(table([_eight_at_a_time(decoder)]), table([_phrases(decoder)]), sep="\n\n")
        return
    rows: list[dict[str, Any]] = [
        {"task": name} | _compared(decoder, [[one] for one in prompts], own) for name, (prompts, own) in _TASKS.items()
    ]
    if arguments.llama_cpp:
        prompts = [session_of(decoder).parse({"prompt": _chat(one)}, _COMMON).tasks[0].prompt for one in _REWRITES]
        seconds, tokens = in_process()(with_lookup, arguments.model, prompts, _COMMON["max_new_tokens"])
        rows[0]["x llama.cpp, a token"] = rows[0]["with, s"] / rows[0]["tokens"] / (seconds / tokens)
    print(table(rows))


def _chat(prompt: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}]


def _compared(decoder: Decoder, batches: list[list[str]], options: dict[str, Any]) -> dict[str, Any]:
    seconds, same, tokens = {False: 0.0, True: 0.0}, 0, 0
    with decoder.profile() as profile:
        for at, batch in enumerate(batches):
            requests, texts = [{"prompt": _chat(one)} for one in batch], {}
            decoder.generate_batch(requests, **_COMMON | options | {"max_new_tokens": 8, "speculative": False})
            for speculative in (at % 2 == 0, at % 2 == 1):
                began = time.perf_counter()
                outputs = decoder.generate_batch(requests, speculative=speculative, **_COMMON | options)
                seconds[speculative] += time.perf_counter() - began
                texts[speculative] = [one.text for one in outputs]
            same += sum(map(str.__eq__, texts[False], texts[True]))
            tokens += sum(len(one.token_ids) for one in outputs)
    row = {"tokens": tokens, "with, s": seconds[True], "speed-up": seconds[False] / seconds[True]}
    return row | {
        "guessed": profile.guessed,
        "accepted": profile.accepted,
        "same texts": f"{same} of {sum(map(len, batches))}",
    }


def _eight_at_a_time(decoder: Decoder) -> dict[str, Any]:
    prompts = [prompt for own, _ in _TASKS.values() for prompt in own][:8]
    return _compared(decoder, [prompts, prompts], {"exclude": _BANS, "max_new_tokens": 48})


def _phrases(decoder: Decoder) -> dict[str, Any]:
    """Neither batch finds a prompt of the other's in the prefix cache."""
    lines = map(json.loads, (Path(__file__).parents[1] / "requests/chat.jsonl").read_text("utf-8").splitlines())
    chosen, row = [line for line in lines if len(line.get("include", ())) >= 3][:24], dict[str, float]()
    options = _COMMON | {"max_new_tokens": 256}  # so that they end by themselves
    for name in ("asked", "required"):
        requests = []
        for line in chosen:
            prompt, include = f"{len(row)}. {line['prompt']}", line["include"][:3]
            asked = (
                f"{prompt} Use these words: {', '.join(one if isinstance(one, str) else one[0] for one in include)}."
            )
            requests.append(
                {"prompt": _chat(asked)} if name == "asked" else {"prompt": _chat(prompt), "include": include}
            )
        with decoder.profile() as profile:
            began = time.perf_counter()
            tokens = sum(len(one.token_ids) for one in decoder.generate_batch(requests, **options))
        row |= {f"{name}, s": time.perf_counter() - began, f"{name}, tokens": tokens, f"{name}, rows": profile.rows}
    return {"requests": len(chosen), **row, "ratio": row["required, s"] / row["asked, s"]}
