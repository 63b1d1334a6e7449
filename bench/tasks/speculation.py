"""Replies with and without guesses, in turns. Each prompt is cached, so the times are those of the tokens after it."""

import argparse
import time
from typing import Any

from bench.common.measure import table
from neurologic_fast import Decoder

_PARAGRAPHS = [
    "Our new kettle is a very innovative product. It boils a litre of water in under three minutes, switches itself "
    "off when it is empty, and has a handle that stays cool. The lid opens with one button, and the filter comes out "
    "for cleaning. It costs 39 euros and ships from Rotterdam within two working days.",
    "The town library will close on 14 March for repairs to its roof. During the works, which should take six weeks, "
    "readers can utilize the mobile library in the market square on Tuesdays and Fridays. Books that fall due in that "
    "time need not be returned until the building opens again, and no fines will be charged.",
]
_BANS = ["very", "innovative", "utilize", "seamless"]
_STRING = {"type": "string"}
_FACTS = {"subject": _STRING, "first_sentence": _STRING, "place_mentioned": _STRING, "duration_mentioned": _STRING}
_SCHEMA = {"type": "object", "properties": _FACTS, "required": list(_FACTS), "additionalProperties": False}
_TASKS: dict[str, tuple[list[str], dict[str, Any]]] = {
    "rewriting under bans": (
        [
            f"Correct any mistakes in this paragraph, and change nothing else. Reply with the paragraph alone.\n\n{one}"
            for one in _PARAGRAPHS
        ],
        {"exclude": _BANS},
    ),
    "extraction to a schema": ([f"Extract the facts.\n\n{one}" for one in _PARAGRAPHS], {"json_schema": _SCHEMA}),
    "free prose under bans": (["Describe a walk through a harbour town.", "Why is the sky blue?"], {"exclude": _BANS}),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--quantize", choices=["int4", "int8"])


def run(arguments: argparse.Namespace) -> None:
    rows = []
    decoder = Decoder.from_pretrained(arguments.model, quantize=arguments.quantize)
    for name, (prompts, options) in _TASKS.items():
        seconds, same, options = (
            {False: 0.0, True: 0.0},
            0,
            options | {"reasoning_effort": "none", "max_new_tokens": 96},
        )
        with decoder.profile() as profile:
            for prompt in prompts:
                chat, texts = [{"role": "user", "content": prompt}], set()
                decoder.generate(chat, **options | {"max_new_tokens": 2, "speculative": False})
                for speculative in seconds:
                    began = time.perf_counter()
                    texts.add(decoder.generate(chat, speculative=speculative, **options).text)
                    seconds[speculative] += time.perf_counter() - began
                same += len(texts) == 1
        row = {
            "task": name,
            "without, s": seconds[False],
            "with, s": seconds[True],
            "speed-up": seconds[False] / seconds[True],
        }
        rows.append(
            row | {"guessed": profile.guessed, "accepted": profile.accepted, "same texts": f"{same} of {len(prompts)}"}
        )
    print(table(rows))
