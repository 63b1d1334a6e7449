"""What each tuned rule of the strategies is worth: the dev requests with one rule off at a time."""

import argparse
import contextlib
import statistics
import sys
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.measure import table
from bench.natural import MODELS, call, repeats, requests
from neurologic_fast import Decoder, Result
from neurologic_fast.search import objectives
from neurologic_fast.strategies import one_pass, revision

_ONE_PASS: dict[str, Any] = {
    "price": 0.0, "rise": 0.0, "lookahead": 0, "misfit": 0.0, "echo": 0.0, "repeat": 0.0, "ending": 0.0,
    "quote": 0.0, "article": 0.0, "third_use": 1.0, "last_sentence": False, "back_up": False,
    "opener": 0.0, "sign_off": False,
}  # fmt: skip
REVISION = {
    "stray": (revision, "_STRAY_PENALTY", 0.0),
    "brevity": (revision, "_BREVITY_PENALTY", 0.0),
    "shortest": (revision, "_SHORTEST", 0.0),
    "repeat": (revision, "_STRICT", 0.0),
    "margin of a place": (revision, "_NEARLY_AS_LIKELY", 0.0),
    "end bonus": (objectives, "_END_BONUS", 0.0),
    "quoted source": (revision, "_quoted", lambda *_: []),
}


def _row(name: str, outs: list[Result], usual: list[Result], rows: int) -> dict[str, Any]:
    tokens = sum(len(out.token_ids) for out in outs)
    placed = [(out, span) for out in outs for span in out.matches if span]
    return {
        "without": name,
        "changed": sum(out.text != other.text for out, other in zip(outs, usual, strict=True)),
        "ended": sum(out.finish_reason == "stop" for out in outs),
        "forced": sum(len(out.forced) for out in outs),
        "opens with a phrase": sum(span[0] < 2 for _, span in placed),
        "ends with one": sum(span[1] == len(out.text.rstrip()) for out, span in placed),
        "repeats %": 100 * statistics.mean(repeats(out.text) for out in outs),
        "nats a token": -sum(out.logprob for out in outs) / tokens,
        "tokens": tokens // len(outs),
        "rows a token": rows / tokens,
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["chat", "translation", "summary"])
    parser.add_argument("--model")
    parser.add_argument("--quantize", choices=["int8"])
    parser.add_argument("--size", type=int, help="take only so many")
    parser.add_argument("--max-new-tokens", type=int, default=300)
    arguments = parser.parse_args(argv)
    decoder = Decoder.from_pretrained(arguments.model or MODELS[arguments.kind], quantize=arguments.quantize)
    batch = [call(arguments.kind, "auto", request) for request in requests(arguments.kind, False)[: arguments.size]]
    off: dict[str, Any] = {"nothing": contextlib.nullcontext()}
    if arguments.kind == "chat":
        off |= {n: mock.patch.object(one_pass, "RULES", one_pass.Rules(**{n: value})) for n, value in _ONE_PASS.items()}
        off["hint"] = contextlib.nullcontext()
    else:
        off |= {name: mock.patch.object(*target) for name, target in REVISION.items()}
    rows, usual = [], list[Result]()
    for name, patch in off.items():
        with patch, decoder.profile() as profile:
            outs = decoder.generate_batch(batch, max_new_tokens=arguments.max_new_tokens, hint=name != "hint")
        usual = usual or outs
        rows.append(_row(name, outs, usual, profile.rows))
    print(table(rows))


if __name__ == "__main__":
    main()
