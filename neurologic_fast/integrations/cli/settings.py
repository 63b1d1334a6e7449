"""From the flags to what holds for every request."""

import argparse
import os
import re
from pathlib import Path
from typing import Any

from ...api.files import cells
from ...api.files.terms import banned_phrases, listed_words, read_terms
from ...api.glossary import Glossary
from ...common.text import TextFile
from ...constraints.formula import AtLeast, AtMost, Pattern, Regex, as_json
from ...constraints.lazy.wordlist import WordList
from ...constraints.shape import SOURCES
from ...errors import InputError
from ...forest.graph import read_forest
from ...plugins.verifier import passages
from ..jobs.worker import Verifying, WorkerSettings
from .arguments import options
from .common import bars_only_on_a_terminal, open_text

_VERIFIER_FLAGS = ("verifier_label", "question", "evidence", "alpha", "scorer_every", "scorer_margin")


def read_settings(arguments: argparse.Namespace) -> tuple[WorkerSettings, dict[str, Any]]:
    """Also all that decides the texts besides the requests, and nothing that only decides where they are made.

    What was not given is left out of that, so that a flag added in a later release does not disturb a stored job.
    """
    stray = [name for name in _VERIFIER_FLAGS if getattr(arguments, name) is not None]
    if stray and not arguments.verifier:
        raise InputError(f"--{stray[0].replace('_', '-')} needs --verifier")
    bars_only_on_a_terminal()
    bans = [open_text(path, arguments) for path in arguments.exclude_file]
    glossary, forest = (open_text(path, arguments) if path else None for path in (arguments.glossary, arguments.forest))
    words = open_text(arguments.only_words, arguments) if arguments.only_words else None
    shared = {name: getattr(arguments, name) for name in ("device", "dtype", "trust_remote_code")}
    loading = {"name": arguments.model, "backend": arguments.backend, "max_memory": arguments.max_memory, **shared}
    loading |= {name: getattr(arguments, name) for name in ("quantize", "compile", "allow_unlisted")}
    loading |= {"gguf_file": arguments.gguf_file} if arguments.gguf_file else {}
    loading |= {"src_lang": arguments.source_language} if arguments.source_language else {}
    settings = WorkerSettings(
        loading=loading | ({"revision": arguments.revision} if arguments.revision else {}),
        options=options(arguments) | _formats(arguments),
        shared={
            "include": [
                *map(cells.alternatives, arguments.include),
                *_patterns(arguments.include_pattern),
                *_regexes(arguments.include_regex),
            ],
            "exclude": [
                *map(cells.alternatives, arguments.exclude),
                *_patterns(arguments.exclude_pattern),
                *_regexes(arguments.exclude_regex),
            ],
            "clauses": [
                *map(cells.mixed_clause, arguments.clause),
                *(_counted(AtLeast, "--at-least", *one) for one in arguments.at_least),
                *(_counted(AtMost, "--at-most", *one) for one in arguments.at_most),
            ],
        },
        bias=dict(map(_weighted, arguments.bias)),
        banned=[phrase for file in bans for phrase in banned_phrases(file)],
        glossary=Glossary(read_terms(glossary)) if glossary else None,
        prefix=arguments.prefix,
        chat=arguments.chat,
        batch_size=arguments.batch_size,
        forest=read_forest(forest) if forest else None,
    )
    if arguments.verifier:
        if arguments.evidence:
            passages(arguments.evidence)  # what is wrong with every request should stop a job before its first line
        loading = {"name": arguments.verifier, "label": arguments.verifier_label, **shared}
        settings.verifying = Verifying(loading, arguments.question, arguments.evidence or [])
    flags = ("revision", "dtype", "encoding", "prefix", "chat", "verifier_label", "question", "evidence", "bias")
    given = {
        "model": _model_name(arguments.model),
        "verifier": arguments.verifier and _model_name(arguments.verifier),
        "exclude_file": [file.digest for file in bans],
        "glossary": glossary and glossary.digest,
        "forest": forest and forest.digest,
        "only_words": words and words.digest,
        "quantize": arguments.quantize,
        "gguf_file": arguments.gguf_file,
        "source_language": arguments.source_language,
        **{name: getattr(arguments, name) for name in flags},
        **{name: as_json(clauses) for name, clauses in settings.shared.items()},
    }
    stored = {name: value for name, value in given.items() if value} | settings.options
    if words:
        settings.options["only_words"] = WordList(listed_words(words))
    return settings, stored


def _patterns(flags: list[str]) -> list[list[Pattern]]:
    return [[one if isinstance(one, Pattern) else Pattern(one) for one in cells.alternatives(flag)] for flag in flags]


def _regexes(flags: list[str]) -> list[list[Regex]]:
    return [[Regex(flag)] for flag in flags]


def _formats(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options that are more than a flag's value, as JSON can hold them."""
    given: dict[str, Any] = {}
    for name, mark in (("json_schema", "{"), ("grammar", ":")):
        if (text := getattr(arguments, name)) is not None:
            inline = mark in text and not os.path.isfile(text)
            given[name] = text if inline else _whole(open_text(Path(text), arguments))
    if arguments.keep:
        given["keep"] = [as_json(cells.phrase(span)) for span in arguments.keep if span] or True
    for name in SOURCES:
        if flags := getattr(arguments, name):
            given[name] = [_source(flag, arguments) for flag in flags]
    return given


def _source(flag: str | None, arguments: argparse.Namespace) -> str | bool:
    """A mistyped file's name must not become a source."""
    if flag is None:
        return True
    is_file = os.path.isfile(flag) or re.fullmatch(r"\S*(/\S*[^\W\d]|\.[A-Za-z]\w{0,3})|/dev/\S+", flag)
    return _whole(open_text(Path(flag), arguments)) if is_file else flag


def _whole(file: TextFile) -> str:
    lines = list(file.lines())
    for line in lines:
        if line.fault:
            raise file.error(line.number, line.fault)
    return "\n".join(line.text.rstrip("\r\n") for line in lines)


def _counted(kind: type[AtLeast | AtMost], flag: str, count: str, phrases: str) -> AtLeast | AtMost:
    if not count.isdecimal() or len(count) > 9:
        raise InputError(f"{flag} takes a whole number and then the phrases, not {count!r:.40}")
    return kind(int(count), cells.alternatives(phrases))


def _weighted(flag: str) -> tuple[Any, float]:
    try:
        return cells.weighted(flag)
    except ValueError:
        raise InputError(f"--bias takes a phrase and its weight, such as delve=-6, not {flag!r:.40}") from None


def _model_name(name: str) -> str:
    return str(Path(name).resolve()) if Path(name).exists() else name
