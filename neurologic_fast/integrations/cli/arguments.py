"""The flags. Those of the search are made from its options, so that the two cannot drift apart."""

import argparse
import dataclasses
import json
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ... import __version__
from ...constraints.shape import LENGTHS
from ...search.options import CHOICES, PRESETS, Options

API_KEY = "NEUROLOGIC_API_KEY"
_HELP = {
    "max_new_tokens": "the most tokens to write",
    "min_new_tokens": "the fewest tokens to write",
    "num_beams": "the width of the search",
    "num_return_sequences": "how many outputs to give",
    "length_penalty": "outputs compete by logprob / length ** this",
    "no_repeat_ngram_size": "no run of so many tokens occurs twice; 0 allows repeats",
    "repetition_penalty": "as in transformers",
    "early_stopping": "as in transformers",
    "eos_token_id": "a token that ends the output; may be repeated",
    "do_sample": "sample, in place of taking the best",
    "temperature": "of sampling; 0 is greedy",
    "top_k": "sample from so many of the likeliest tokens",
    "top_p": "sample from the likeliest tokens that hold this much probability",
    "lookahead": "how to continue each candidate",
    "lookahead_steps": "how far to look ahead",
    "lookahead_weight": "the lookahead's weight in the rank",
    "lookahead_width": "rollouts of each candidate, for beam and sample",
    "lookahead_temperature": "for soft and sample",
    "lookahead_score": "how a phrase ahead is scored",
    "partial_weight": "the reward for a phrase that is partly written",
    "clause_reward": "the reward for each met clause, in nats",
    "max_clauses_behind": "drop candidates that have met so many fewer clauses than the best",
    "drop_trailing": "drop beams that already trail a finished output",
    "tokens_per_beam": "how many likely tokens each beam offers",
    "max_candidates": "keep only so many of the likeliest candidates of a step",
    "alpha": "the model's share of the score beside the verifier's (0.5)",
    "scorer_every": "ask the verifier at every so many steps (1); 0 asks only about the finished outputs",
    "scorer_margin": "with --scorer-every 0, ask only about outputs whose score is so close to the best",
    "frequency_penalty": "taken from a token's logit for each time that the output has it",
    "presence_penalty": "taken from a token's logit once the output has it",
    "min_p": "sample from the tokens that are at least this share as likely as the likeliest",
}
_SWITCHES = {
    "ordered": "the --include clauses first appear in the order given",
    "inflect": "English inflections of a phrase count as the phrase",
    "ignore_case": "match in any case (the default)",
    "whole_words": "match whole words only (the default)",
    "include_stop": "keep the stop string in the text (the default)",
    "speculative": "check guesses at several tokens in one pass (the default)",
    "hint": "let preset auto add to the prompt for its search (the default)",
}
_SHAPE = {
    "regex": "the whole output matches this",
    "starts_with": "the output begins with exactly this",
    "ends_with": "the output ends with exactly this",
}
_SOURCES = {
    "span_of": "the output is a run of this source's words. Alone, the flag means the prompt",
    "quotes_from": "likewise for whatever stands in quotation marks",
    "numbers_from": "likewise, every number in digits is one of the source's",
}
OPTIONS = (
    *_HELP,
    *_SWITCHES,
    *_SHAPE,
    *LENGTHS,
    "preset",
    "seed",
    "stop",
    "allow",
    "openers",
    "language",
    "max_thinking_tokens",
    "reasoning_effort",
    "prediction",
    "chat_template_kwargs",
)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="neurologic-fast", description="Text that has some phrases and avoids others.")
    top.add_argument("--version", action="version", version=__version__)
    commands = top.add_subparsers(required=True, dest="command")
    _add_generate(commands)
    _add_forest(commands)
    _add_serve(commands)
    return top


def _add_generate(commands: Any) -> None:
    # Without abbreviations, since a flag added later could take one away.
    command = commands.add_parser(
        "generate",
        help="continue one prompt, or a file of them",
        usage="%(prog)s --model NAME (--prompt TEXT | --input FILE --output FILE) [options]",
        allow_abbrev=False,
        epilog="Exit status: 0 all satisfied; 1 some request failed or has unmet clauses; 2 refused; "
        "3 stopped early, and the same command resumes; 130 interrupted.",
    )
    add = _add_request(command)
    add("--forest", type=Path, metavar="FILE", help="rules: the output is one of their sentences")
    add("--json", action="store_true", help="print the result as a JSON line")
    add("--explain", type=count, nargs="?", const=8, metavar="N", help="show the search, N candidates a step (8)")

    add = command.add_argument_group("files of requests").add_argument
    add("--input", type=Path, metavar="FILE", help="JSON Lines, CSV, TSV or .xlsx: prompt, constraints, options")
    add("--output", type=Path, metavar="FILE", help="JSON Lines; a job that stopped resumes from it")
    add("--overwrite", action="store_true", help="start afresh, discarding the output file")
    add("--encoding", help="of the files that are read; by default it is detected")
    add(
        "--batch-size", type=count, metavar="N", help="the most requests that run at one time (8 on a CPU, 32 on a GPU)"
    )
    add("--workers", type=count, metavar="N", help="run on so many Ray workers, with a GPU each if there are any")
    add("--ray-address", metavar="ADDRESS", help="a running cluster; by default one is started on this machine")

    _add_model(command, required=True)


def _add_forest(commands: Any) -> None:
    command = commands.add_parser(
        "forest",
        help="find the most fluent sentences of a forest",
        usage="%(prog)s FILE (--arpa LM | --model NAME | --count) [options]",
        allow_abbrev=False,
        epilog="It prints JSON lines. Exit status: 0 done; 2 refused; 130 interrupted.",
    )
    command.add_argument("file", type=Path, metavar="FILE", help='rewrite rules, one on each line: S -> NP "sleeps"')
    add = command.add_mutually_exclusive_group(required=True).add_argument
    add("--arpa", type=Path, metavar="LM", help="rank exactly, by an n-gram model in ARPA or KenLM's binary format")
    add("--model", metavar="NAME", help="search with a Hugging Face model; the groups below are for this")
    add("--count", action="store_true", help="count the sentences")
    command.add_argument("--nbest", type=count, metavar="N", help="how many sentences to give (1)")
    command.add_argument("--encoding", help="of the rules; by default it is detected")
    _add_request(command)
    _add_model(command, required=False)
    command.set_defaults(forest=None, batch_size=None)
    command.set_defaults(defaults=vars(command.parse_args(["FILE", "--count"])))


def _add_serve(commands: Any) -> None:
    command = commands.add_parser(
        "serve",
        help="answer OpenAI's clients over HTTP",
        usage="%(prog)s --model NAME [options]",
        allow_abbrev=False,
        epilog="On SIGTERM it takes no more requests, lets the running ones end, and exits with status 0.",
    )
    add = command.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (%(default)s)")
    add("--port", type=int, default=8000, metavar="N", help="0 takes any free one (%(default)s)")
    add(
        "--api-key",
        metavar="KEY",
        action="append",
        help=f"guards every route but /health. Give one for each client; or set {API_KEY}, which ps does not show",
    )
    add("--served-model-name", metavar="NAME", help="what clients call the model; by default as in --model")

    add = command.add_argument_group("for every request").add_argument
    add("--exclude", **_repeated("PHRASE"), help="must not appear")
    add("--exclude-file", type=Path, action="append", default=[], metavar="FILE", help="a banned phrase on each line")
    add("--glossary", type=Path, metavar="FILE", help="a table with the columns source and target")
    add("--encoding", help="of those files; by default it is detected")
    add("--source-language", metavar="CODE", help="that mBART, M2M100 or NLLB reads")

    add = command.add_argument_group("limits").add_argument
    add("--max-body", type=_size, default="2M", metavar="SIZE", help="a larger body gets 413 (%(default)s)")
    add("--max-queue", type=count, default=256, metavar="N", help="open requests; one more gets 429 (%(default)s)")
    add("--max-compile-seconds", type=_seconds, default=10, metavar="X", help="a slower request gets 400 (%(default)s)")
    add("--max-beams", type=count, default=256, metavar="N", help="of all choices of one request (%(default)s)")
    _add_loading(command, required=True)


def _add_request(command: argparse.ArgumentParser) -> Callable[..., Any]:
    add = command.add_argument_group("what to write").add_argument
    add("--prompt", type=_text, metavar="TEXT")
    add("--include", **_repeated("A|B"), help="a clause: one of these phrases must appear")
    add("--exclude", **_repeated("PHRASE"), help="must not appear")
    add("--clause", **_repeated("A|!B"), help="a clause in which ! marks a phrase that does not appear")
    add("--include-pattern", **_repeated("A*|B*"), help="as --include, where * is any run of word characters")
    add("--exclude-pattern", **_repeated("A*"), help="as --exclude, likewise. Anywhere else, write pattern:A*")
    add(
        "--at-least", nargs=2, type=_text, action="append", default=[], metavar=("N", "A|B"), help="so many must appear"
    )
    add("--at-most", nargs=2, type=_text, action="append", default=[], metavar=("N", "A|B"), help="no more may appear")
    add("--include-regex", **_repeated("REGEX"), help="a match of this must appear")
    add("--exclude-regex", **_repeated("REGEX"), help="no match may appear. Anywhere else, write regex:A+")
    for name, text in _SHAPE.items():
        add(_flag(name), type=_text, metavar="TEXT", help=text)
    add("--json-schema", metavar="JSON|FILE", help="the output is JSON with this schema")
    add("--grammar", metavar="LARK|FILE", help="the output is a text of this grammar")
    for name in LENGTHS:
        add(_flag(name), type=int, metavar="N")
    for name, text in _SOURCES.items():
        add(_flag(name), type=_text, action="append", nargs="?", metavar="TEXT|FILE", help=text)
    add("--allow", type=_text, action="append", metavar="PHRASE", help="bans do not apply inside this")
    add("--only-words", type=Path, metavar="FILE", help="the output has no word but those of this file")
    add(
        "--keep",
        type=_text,
        action="append",
        nargs="?",
        metavar="SPAN",
        help="the source's placeholders, tags and URLs come out unchanged, and so does SPAN",
    )
    add("--bias", **_repeated("PHRASE=X"), help="X nats for each occurrence: a preference, and no promise")
    add("--exclude-file", type=Path, action="append", default=[], metavar="FILE", help="a banned phrase on each line")
    add("--glossary", type=Path, metavar="FILE", help="a table with the columns source and target")
    add("--stop", type=_text, action="append", metavar="TEXT", help="ends the output")
    add("--opener", dest="openers", type=_text, action="append", metavar="TEXT", help="try each; keep the best")
    add("--prefix", type=_text, default="", metavar="TEXT", help="put before every prompt")
    add("--chat", action="store_true", help="send each prompt as a user's message, through the chat template")
    add("--chat-template-kwargs", type=json.loads, metavar="JSON", help="""such as '{"enable_thinking": false}'""")
    add("--max-thinking-tokens", type=int, metavar="N", help="a thinking model's thought is closed after so many")
    add("--reasoning-effort", metavar="LEVEL", help="the same in words: none, minimal, low, medium, high or xhigh")
    add("--prediction", type=_text, metavar="TEXT", help="a text that the output will mostly repeat, for speed")
    add("--language", metavar="CODE", help="that mBART, M2M100 or NLLB is to write, such as deu_Latn")
    add("--source-language", metavar="CODE", help="that it reads")
    for name, text in _SWITCHES.items():
        add(_flag(name), action=argparse.BooleanOptionalAction, help=text)
    add("--hint-text", dest="hint", type=_text, metavar="TEXT", help="what to add to the prompt, in your own words")
    return add


def _add_loading(command: argparse.ArgumentParser, required: bool) -> None:
    add = command.add_argument_group("model").add_argument
    if required:
        add("--model", required=True, metavar="NAME", help="a Hugging Face name, a folder, or a GGUF file")
    add("--gguf-file", metavar="NAME", help="the file to take from the repository or folder of --model")
    add("--revision")
    add("--device", help="by default the GPU if there is one")
    add("--dtype", choices=["float32", "float16", "bfloat16"])
    add("--backend", choices=["auto", "triton", "native", "torch"], default="auto")
    add("--quantize", choices=["int8", "int4"], help="round the weights to so many bits, on a CPU")
    add("--compile", action="store_true", help="run the layers through torch.compile")
    add(
        "--allow-unlisted", action="store_true", help="try a model type that is not listed, after a check of its logits"
    )
    add("--max-memory", type=_size, metavar="SIZE", help="for the search, besides the weights, such as 4G")
    add("--trust-remote-code", action="store_true", help="let the model's repository run its own code")


def _add_model(command: argparse.ArgumentParser, required: bool) -> None:
    _add_loading(command, required)
    add = command.add_argument_group("verifier").add_argument
    add("--verifier", metavar="NAME", help="a sequence-classification model that weighs outputs against the evidence")
    add("--evidence", type=_text, action="append", metavar="TEXT", help="a passage; up to five")
    add("--question", type=_text, metavar="TEXT", help="what the output answers; by default the prompt")
    add("--verifier-label", metavar="LABEL", help="the class that means support, where its name does not show it")

    add = command.add_argument_group("search (a preset supplies what is not given)").add_argument
    add("--preset", choices=PRESETS, help="auto by default")
    add("--seed", type=int, metavar="N")
    for field in dataclasses.fields(Options):
        kind: dict[str, Any] = {"type": field.type, "metavar": "N" if field.type is int else "X"}
        if field.name in CHOICES:
            kind = {"choices": [str(choice).lower() for choice in CHOICES[field.name]]}
        elif field.type is bool:
            kind = {"action": argparse.BooleanOptionalAction}
        elif field.name == "eos_token_id":
            kind = {"type": int, "action": "append", "metavar": "ID"}
        add(_flag(field.name), help=_HELP[field.name], **kind)


def options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those that were given, as ``Decoder.generate`` takes them."""
    given = {name: value for name in OPTIONS if (value := getattr(arguments, name)) is not None}
    for name in given.keys() & CHOICES.keys():
        given[name] = {str(choice).lower(): choice for choice in CHOICES[name]}[given[name]]
    return given


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _repeated(metavar: str) -> dict[str, Any]:
    return {"type": _text, "action": "append", "default": [], "metavar": metavar}


def _text(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    if not re.fullmatch(r"\d{0,6}\.?\d+", text) or not float(text):
        raise argparse.ArgumentTypeError(f"expected seconds above 0, not {text!r}")
    return float(text)


def _size(text: str) -> int:
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)(?:I?B)?", text.upper())):
        raise argparse.ArgumentTypeError(f"expected a size such as 512M or 4G, not {text!r}")
    return int(float(found[1]) * 1024 ** " KMGT".index(found[2] or " "))
