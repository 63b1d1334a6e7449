"""Fuzz the parsers of regexes, spans, schemas and grammars. Each input must get a result or a refusal within a second.

The inputs run in a child with a cap on its memory, so that a crash or a hang is reported with its seed.
"""

import argparse
import json
import multiprocessing
import random
import re
import resource
import signal
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from neurologic_fast import Constraints, InputError, Regex
from neurologic_fast.constraints.check import check
from neurologic_fast.constraints.lazy.nfa import Nfa
from neurologic_fast.constraints.program import Program
from neurologic_fast.constraints.spans import find_spans, restored, spans_of
from support.synthetic import byte_level_tokenizer

_SECONDS, _HUNG, _MEMORY = 1.0, 10, 1 << 30  # of the processor, for one input; and bytes beyond the child's first
_ATOMS = [*"aab1 ._-é中\n", r"\d", r"\w", r"\s", r"\W", "[ab]", "[^a]", "[a-\uffff]", r"\.", "()", "(?:)"]
_ANCHORS = [r"\b", r"\B", "^", "$", r"\A", r"\Z", "(?=a)", "(?!b)", "(?<=a)", "(?<!\\w)", r"\1", "(?=ab)", r"\p{L}"]
_REPEATS = ["*", "+", "?", "*?", "+?", "??", "*+", "{2}", "{,3}", "{2,}", "{0}", "{1,2}+", "{40}", "{999}", "{20000}"]
_PIECES = [
    "<a", "<svg", "</a>", "/>", ">", "<", " a=", ' b="1"', " c='", '"', "'", "{", "}", "{{", "}}", "{x}", "{...p}",
    "%", "%s", "%1$", "%(", "0", "1.", " ", "\n", "a", "www.", "http://", "(", ")", "@", "a.b", "&", "&#", ";", "[",
    "[1]", "$", "-", ":",
]  # fmt: skip
_VALUES: list[Any] = [
    0,
    1,
    -1,
    2,
    2.0,
    2.5,
    0.01,
    1e-9,
    1e308,
    2**53,
    2**63,
    -(2**64),
    10**400,
    70_000,
    True,
    False,
    None,
    "",
    "a",
    [],
    {},
]
_TYPES = ["string", "integer", "number", "object", "array", "boolean", "null", ["string", "null"]]
_NUMERIC = (
    "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength minItems maxItems minProperties"
)
_NESTED = ["items", "additionalProperties", "propertyNames", "not", "additionalItems"]
_REFERENCES = [
    "#",
    "#/$defs/a",
    "#/$defs/b",
    "#/properties/a",
    "#/items",
    "#a",
    "a.json",
    "#/$defs/a/type",
    "",
    "#/anyOf/0",
]


def regex(rng: random.Random, depth: int = 4) -> str:
    draw = rng.random()
    if not depth or draw < 0.3:
        return rng.choice(_ANCHORS if rng.random() < 0.1 else _ATOMS)
    if draw < 0.55:
        return f"(?:{regex(rng, depth - 1)}){rng.choice(_REPEATS)}"
    if draw < 0.6:
        return f"(?{rng.choice('imsax')}:{regex(rng, depth - 1)})"
    return f"({rng.choice(['', '', '|']).join(regex(rng, depth - 1) for _ in range(rng.randint(1, 3)))})"


def schema(rng: random.Random, depth: int = 3) -> Any:
    if rng.random() < 0.05:
        return rng.choice(_VALUES)
    fields: list[Callable[[], dict[str, Any]]] = [
        lambda: {"type": rng.choice(_TYPES)},
        lambda: {"type": rng.choice(_TYPES)},
        lambda: {rng.choice(_NUMERIC.split()): rng.choice(_VALUES)},
        lambda: {"enum": rng.sample(_VALUES, 3)} if rng.random() < 0.5 else {"const": rng.choice(_VALUES)},
        lambda: {"pattern": regex(rng, 2)},
        lambda: {"format": rng.choice(["date", "time", "date-time", "email", "uuid", "x"])},
        lambda: {rng.choice(["$ref", "$ref", "$id", "$anchor", "$schema"]): rng.choice(_REFERENCES)},
        lambda: {"required": rng.sample(["a", "b", "é"], 2), "uniqueItems": rng.random() < 0.5},
        lambda: {rng.choice(["required", "properties", "type", "enum", "$ref", "x-guidance"]): rng.choice(_VALUES)},
    ]
    inner: list[Callable[[], dict[str, Any]]] = [
        lambda: {rng.choice(_NESTED): schema(rng, depth - 1)},
        lambda: {rng.choice(["anyOf", "oneOf", "allOf", "prefixItems"]): [schema(rng, depth - 1) for _ in "ab"]},
        lambda: {
            rng.choice(["properties", "$defs", "patternProperties"]): {key: schema(rng, depth - 1) for key in "ab"}
        },
    ]
    return {
        name: value for _ in range(rng.randint(0, 3)) for name, value in rng.choice(fields + inner * depth)().items()
    }


def chained(rng: random.Random) -> Any:
    """Each definition refers to the next, once or twice, and the last may lead back."""
    n, keyword = rng.choice([5, 40, 120, 900, 5000]), rng.choice(["anyOf", "allOf", "oneOf", "prefixItems"])
    parts = {f"{at}": {keyword: [{"$ref": f"#/$defs/{at + 1}"}] * rng.randint(1, 2)} for at in range(n)}
    return {"$defs": parts | {f"{n}": rng.choice([{"$ref": "#"}, schema(rng, 1)])}, "$ref": "#/$defs/0"}


def grammar(rng: random.Random) -> str:
    n, name = rng.choice([1, 3, 3, 30, 900, 9000]), rng.choice("rR")
    items = [
        '"a"',
        '"b"?',
        "/[a-z]+/",
        "start",
        f"{name}0",
        "<[65]>",
        "(",
        f"/{regex(rng, 2)}/",
        f"%json {json.dumps(schema(rng, 1))}",
    ]
    options = rng.choice(["", "", "", "[lazy]", "[max_tokens=3]", '[stop="b"]', '[suffix="b"]', "[capture]"])
    rules = [f"{name}{at}: {name}{at + 1} {rng.choice(items[:3])}" for at in range(n)]
    last = rng.choice([" ", " | "]).join(rng.sample(items, 2))
    return "\n".join([f"start: {name}0", *rules, f"{name}{n}{options}: {last}"])


def mutated(rng: random.Random, text: str) -> str:
    """As it is, with a part lost or changed, or with one repeated many times."""
    start, end = sorted(rng.randrange(len(text) + 1) for _ in "ab")
    middle = [text[start:end]] * 6 + ["", rng.choice("()[]{}\\|*\"'"), text[start:end][:40] * rng.choice([30, 1000])]
    return text[:start] + rng.choice(middle) + text[end:]


def try_regex(rng: random.Random, tokenizer: Any) -> None:
    text = mutated(rng, regex(rng))
    requests: list[dict[str, Any]] = [{"regex": text}, {"include": [Regex(text)]}, {"regex": text, "exclude": "a"}]
    Constraints(tokenizer, **rng.choice(requests))
    find_spans("".join(rng.choices("aab1 é\n", k=200)), [Regex(text)], False)
    if len(text) < 40 and not re.search(r"\d\d", text):  # re itself can take for ever on the others
        sample = "".join(rng.choices("aab1 é\n", k=rng.randrange(7)))
        assert bool(Nfa(text).spans(sample)) == bool(re.search(text, sample)), (text, sample)


def try_spans(rng: random.Random, tokenizer: Any) -> None:
    head, body, tail = ("".join(rng.choices(_PIECES, k=rng.randint(0, 5))) for _ in "abc")
    source, masks = head + body * rng.choice([1, 3, 30, 20_000 // (1 + len(body))]) + tail, rng.random() < 0.5
    spans = spans_of(source, find_spans(source, True, masks), masks)
    check(Program(tokenizer, spans=spans), restored(" ".join(span.text for span in spans), spans, True), "")


def try_schema(rng: random.Random, tokenizer: Any) -> None:
    given = chained(rng) if rng.random() < 0.02 else schema(rng)
    given = mutated(rng, json.dumps(given)) if rng.random() < 0.2 else given
    Constraints(tokenizer, json_schema=given, exclude=rng.choice([None, "a"]))


def try_grammar(rng: random.Random, tokenizer: Any) -> None:
    Constraints(tokenizer, grammar=mutated(rng, grammar(rng)), exclude=rng.choice([None, "a"]))


def outcome(seed: int, tokenizer: Any) -> str:
    """The parser's name, and "result", "refusal" or what has gone wrong."""
    parser, start = (try_regex, try_spans, try_schema, try_grammar)[seed % 4], time.process_time()
    try:
        parser(random.Random(seed), tokenizer)
        found = "result"
    except InputError as error:
        found = f"FAULT {error!r:.200}" if "backtrace" in str(error) else "refusal"
    except BaseException as error:  # a panic of llguidance is no Exception
        found = f"FAULT {error!r:.200}"
    if (seconds := time.process_time() - start) > _SECONDS:
        found = f"FAULT {seconds:.1f} seconds"
    return f"{parser.__name__.removeprefix('try_')}: {found}"


def _child(seed: int, connection: Any, tokenizer: Any) -> None:
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + _MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (size, size))
    while True:
        signal.setitimer(signal.ITIMER_PROF, _HUNG)  # with no handler, it ends the process
        connection.send(outcome(seed, tokenizer))
        seed += 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments, tokenizer, counts = parser.parse_args(), byte_level_tokenizer(), Counter[str]()
    warnings.simplefilter("ignore")
    Constraints(tokenizer, "a", "b", json_schema={})  # it builds the tables that all inputs share
    seed, end, fork = (
        arguments.first_seed,
        time.monotonic() + 60 * arguments.minutes,
        multiprocessing.get_context("fork"),
    )
    while time.monotonic() < end:
        ours, theirs = fork.Pipe(duplex=False)
        child = fork.Process(target=_child, args=(seed, theirs, tokenizer), daemon=True)
        child.start()
        theirs.close()
        while time.monotonic() < end and not ours.closed:
            try:
                found = ours.recv()
            except EOFError:
                child.join()
                ours.close()
                found = f"FAULT the child has ended with {child.exitcode}"
            if "FAULT" in found:
                print(f"seed {seed}: {found}", flush=True)
            counts["faults" if "FAULT" in found else found] += 1
            seed += 1
        child.kill()
    print(dict(sorted(counts.items())))
    sys.exit(bool(counts["faults"]))


if __name__ == "__main__":
    main()
