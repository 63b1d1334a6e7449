"""IFEval's prompts with their rules as constraints, beside the model alone, judged by lm-eval's strict checkers.

The decoder is given each rule's arguments, so this is no leaderboard score.
It needs `pip install "lm-eval[ifeval]"`.
"""

import argparse
import json
import re
import statistics
from collections import Counter
from pathlib import Path
from typing import Any

from bench.common import ifeval_rules
from bench.common.data import folder, lines
from bench.common.journal import Journal
from bench.common.measure import environment, table
from neurologic_fast import Decoder, InputError

Record = dict[str, Any]
_BATCH, _RUN, _TIMES = 32, 8, 3


def loops(text: str) -> bool:
    """Whether some run of eight words or marks occurs three times."""
    parts = re.findall(r"\w+|[^\w\s]+", text.lower())
    return max(Counter(zip(*(parts[at:] for at in range(_RUN)), strict=False)).values(), default=0) >= _TIMES


def kept(example: Record, text: str) -> list[bool]:
    import langdetect
    from lm_eval.tasks.ifeval import utils

    langdetect.DetectorFactory.seed = 0
    return utils.test_instruction_following_strict(utils.InputExample(**example), text).follow_instruction_list


def constraints(example: Record) -> Record | None:
    return ifeval_rules.request(example["instruction_id_list"], example["kwargs"])


def written(decoder: Decoder, examples: list[Record], system: str) -> list[Record]:
    """A request that is refused counts as a failure."""
    requests = [
        {"prompt": [{"role": "user", "content": one["prompt"]}]} | (constraints(one) or {} if system == "ours" else {})
        for one in examples
    ]
    try:
        outs = decoder.generate_batch(requests)
    except InputError as error:
        if len(examples) == 1:
            return [{"text": "", "finish_reason": f"refused: {error}", "tokens": 0}]
        half = len(examples) // 2
        return written(decoder, examples[:half], system) + written(decoder, examples[half:], system)
    return [{"text": out.text, "finish_reason": out.finish_reason, "tokens": len(out.token_ids)} for out in outs]


def summary(system: str, examples: list[Record], records: list[Record]) -> Record:
    verdicts = [kept(example, record["text"]) for example, record in zip(examples, records, strict=True)]
    broken = Counter(
        kind.partition(":")[2]
        for example, verdict in zip(examples, verdicts, strict=True)
        for kind, holds in zip(example["instruction_id_list"], verdict, strict=True)
        if not holds
    )
    return {
        "system": system,
        "prompts": len(records),
        "keep every rule": sum(map(all, verdicts)),
        "end": sum(one["finish_reason"] == "stop" for one in records),
        "end with no loop": sum(one["finish_reason"] == "stop" and not loops(one["text"]) for one in records),
        "median tokens": statistics.median(one["tokens"] for one in records),
        "most broken": ", ".join(f"{kind} {n}" for kind, n in broken.most_common(3)),
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, help="the data folder, or IFEval's input_data.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantize", choices=["int8"])
    parser.add_argument("--first", type=int, default=0, help="among the prompts whose rules can all be expressed")
    parser.add_argument("--size", type=int, default=100)
    parser.add_argument("--systems", nargs="+", choices=["alone", "ours"], default=["alone", "ours"])
    parser.add_argument("--resume", type=Path, help="keep each text in this file, and skip those in it")


def run(arguments: argparse.Namespace) -> None:
    path = arguments.data if arguments.data.is_file() else folder(arguments.data, "ifeval") / "dev.jsonl"
    examples = [one for one in map(json.loads, lines(path)) if one["key"] % 2]  # the even keys are held back
    usable = [one for one in examples if constraints(one) is not None]
    kinds = [len({kind for one in some for kind in one["instruction_id_list"]}) for some in (usable, examples)]
    print(f"{kinds[0]} of {kinds[1]} kinds of rule and {len(usable)} of {len(examples)} prompts can be expressed")

    decoder = Decoder.from_pretrained(arguments.model, quantize=arguments.quantize)
    setting = {
        "model": arguments.model,
        "quantize": arguments.quantize,
        "cpu": environment(decoder.model.device)["cpu"],
    }
    journal, chosen, rows = Journal(arguments.resume, setting), usable[arguments.first :][: arguments.size], []
    done = {(record["system"], record["key"]): record for record in journal.records}
    for system in arguments.systems:
        missing = [one for one in chosen if (system, one["key"]) not in done]
        for batch in (missing[at : at + _BATCH] for at in range(0, len(missing), _BATCH)):
            for example, record in zip(batch, written(decoder, batch, system), strict=True):
                done[system, example["key"]] = journal.add({"system": system, "key": example["key"], **record})
        rows.append(summary(system, chosen, [done[system, one["key"]] for one in chosen]))
    print(table(rows))
