"""Random mixes of every kind of constraint, against a judge that shares no code with the matcher.

Each request is made from a hidden text that keeps it, so none may be refused. MIXES=25000 makes a long run: so many for
each of the four cases. FIRST_SEED lets several runs share one, and a lower LONGEST, in words, makes a mix cheaper.
"""

import json
import os
import random
import re

import pytest
from samples import wordy_model

from neurologic_fast import AtLeast, AtMost, Decoder, Not, Pattern, Regex, WordList
from neurologic_fast.api.decoder import session_of
from support import format_judge
from support.judge import rescore

MIXES, LONGEST, BATCH = int(os.environ.get("MIXES", 30)), int(os.environ.get("LONGEST", 6)), 15
WORDS = ["the", "a", "man", "dog", "cat", "red", "wine", "park", "runs", "café", "über", "Paris", "42", "7kg", "don't"]
SPANS = ["{name}", "%s", "%d", "<b>dog</b>", "{{x}}", "<i><b>cat</b></i>", "<br>"]
REGEXES = [
    r"\d+",
    r"\d ?kg",
    "[A-Z]",
    r"\bc\w+",
    "r[eu]",
    r"[.!]\s",
    "é|ü",
    r"(?i:PARIS)",
    r"a\b",
    r"^the",
    r"\.$",
    '"',
]
PHRASES = [*WORDS, "red wine", "the man", "ball", "!", Pattern("c*t"), Pattern("*n"), *map(Regex, REGEXES)]
TEXT, NUMBER = {"type": "string"}, {"type": "integer", "minimum": 3}
NUMBERS = {"type": "array", "items": NUMBER, "minItems": 2}


def object_of(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


SCHEMAS = [
    (lambda text: text, TEXT),
    (lambda text: [text], {"type": "array", "items": TEXT, "minItems": 1}),
    (lambda text: {"k": text}, {"type": "object"}),
    (lambda text: {"n": 3, "dog": text}, object_of("n", n=NUMBER, dog=TEXT)),
    (
        lambda text: {"say": text, "ok": True, "n": [3, 3]},
        object_of("say", "ok", "n", say=TEXT, ok={"type": "boolean"}, n=NUMBERS),
    ),
]
FORMATS = [
    (lambda text: text, "[^\n]+"),
    (lambda text: f"- {text}\n- a", "(- [^\n]+\n){1,2}- [a-z]+"),
    (lambda text: f"({text}) 12", r"\([^()]*\) \d{2}"),
]


def source_rules(text):
    source = [f"Paris has 3 or 12. {text} So it is.", "the dog"]
    lengths = {"min_chars": len(text) - 2, "max_chars": len(text) + 4}
    return dict.fromkeys(("span_of", "quotes_from", "numbers_from"), source) | (lengths if len(text) > 2 else {})


def field_rules(rng, text):
    has = [word for word in WORDS if format_judge.occurrences(word, [text], "")]
    offers = source_rules(text) | {"include": has[:1], "exclude": ["ball"], "max_words": len(text.split())}
    return {name: offers[name] for name in rng.sample(sorted(offers), 2)}


def random_request(rng):
    """Also the text that keeps it."""
    spans = rng.sample(SPANS, rng.randint(1, 2)) if rng.random() < 0.15 else []
    words = rng.choices(WORDS, k=rng.randint(1, LONGEST)) + spans
    words += [f'"{rng.choice(WORDS)} {rng.choice(WORDS)}"'] * (rng.random() < 0.15)
    rng.shuffle(words)
    text = " ".join(word + rng.choice(["", "", "", ",", ".", "!"]) for word in words)
    request, whole = {"prompt": " ".join(["the man", *(word for word in words if word in spans), "\n"])}, text
    request |= {"keep": True} if spans else {}
    if (draw := rng.random()) < 0.25:
        wrap, request["json_schema"] = rng.choice(SCHEMAS)
        whole = json.dumps(wrap(text), ensure_ascii=False)
        if rng.random() < 0.5:
            request["json_schema"] = request["json_schema"] | {"x-constraints": field_rules(rng, text)}
    elif draw < 0.4:
        wrap, request["regex"] = rng.choice(FORMATS)
        whole = text = wrap(text)
    elif draw < 0.5:
        request["grammar"], request["judged"] = 'start: "(" start ")" | /[^()]+/', True
        whole = text = f"({text})"

    def count(phrase, ban=False):
        return format_judge.occurrences(phrase, [text], "", ban)

    has, lacks = [one for one in PHRASES if count(one)], [one for one in PHRASES if not count(one, ban=True)]
    counted, limited = rng.choice(has), rng.choice(PHRASES)
    n = {unit: len(getattr(format_judge, unit)(text)) for unit in ("words", "sentences")}
    counts = AtLeast(count(counted), [counted]), AtMost(count(limited, True), [limited])
    offers = {
        "include": [[one, rng.choice(PHRASES)][: rng.randint(1, 2)] for one in rng.sample(has, min(len(has), 2))],
        "exclude": rng.sample(lacks, 2),
        "clauses": rng.sample([*counts, [Not(rng.choice(lacks)), rng.choice(PHRASES)]], 2),
        "starts_with": " ".join(whole.split(" ")[: rng.randint(1, 2)]),
        "ends_with": " ".join(whole.split(" ")[-rng.randint(1, 2) :]),
        "only_words": WordList([*text.split(), *re.findall(r"\w+", " ".join(spans)), *rng.sample(WORDS, 3)]),
        **{f"min_{unit}": max(0, n[unit] - rng.randint(0, 2)) for unit in n},
        **{f"max_{unit}": n[unit] + rng.randint(0, 2) for unit in n},
    }
    offers |= source_rules(text) | {"allow": [" ".join(words[:2])]}
    request |= {name: offers[name] for name in rng.sample(sorted(offers), rng.randint(1, 4))}
    if "allow" in request and words[0] in WORDS and not format_judge.broken(request | {"exclude": words[:1]}, whole):
        request["exclude"] = words[:1]
    return request, whole


@pytest.mark.parametrize("one_pass", [False, True], ids=["searches", "one pass"])
def test_random_mixes_keep_every_rule(tokenizer, one_pass, monkeypatch):
    monkeypatch.setattr("neurologic_fast.api.planner._SHORT", 0 if one_pass else 99)
    seed, faults, missed, roomy, done = int(os.environ.get("FIRST_SEED", 0)), [], [], 0, 0
    decoder = Decoder(wordy_model("llama", tokenizer, seed), tokenizer)
    searches = [
        {"num_beams": 2},
        {"preset": "fast", "num_beams": 2},
        {"preset": "paper", "num_beams": 2, "lookahead_steps": 1},
    ]
    while done < MIXES:
        rng, seed, session = random.Random(seed), seed + 1, session_of(decoder)
        options, cases = {"do_sample": seed % 2 == 0, "seed": seed} | ({} if one_pass else searches[seed % 3]), []
        for _ in range(BATCH):
            request, hidden = random_request(rng)
            balanced, size = request.pop("judged", False), len(tokenizer(hidden)["input_ids"])
            assert not format_judge.broken(request, hidden)
            limit = rng.choice([size + 6, size + 6, rng.randint(1, size)])
            parsed = session.parse(request, options | {"max_new_tokens": limit})
            cases.append((request, parsed, limit, limit > size, balanced))
        for (request, parsed, limit, fits, balanced), out in zip(
            cases, session.run([one[1] for one in cases]), strict=True
        ):
            broken = format_judge.broken(request, out.text)
            if balanced and not (
                (found := re.fullmatch(r"(\(*)[^()]+(\)*)", out.text)) and len(found[1]) == len(found[2])
            ):
                broken.append("grammar")
            kept = out.satisfied == (not broken) == (not out.unmet) and len(out.token_ids) <= limit
            kept &= not {"exclude", "only_words", "max_words", "max_sentences", "max_chars"} & set(
                broken
            )  # even if it is cut
            kept &= not (fits and {"json_schema", "regex", "grammar"} & set(broken)) and "\ufffd" not in out.text
            if out.token_ids and done % 10 == 0:
                own = rescore(decoder.model, parsed.tasks[0].prompt, out.token_ids)
                kept &= out.logprob == pytest.approx(own, abs=0.01)
            if one_pass and done % 8 == 0:
                kept &= "".join(session.stream(parsed)) == out.text
            report = f"{seed - 1} {options} {limit} {request} {out.text!r} {out.unmet} {broken}"
            faults += [report] * (not kept)
            missed += [report] * (fits and not out.satisfied)
            roomy, done = roomy + fits, done + 1
    print(f"{len(missed)} of {roomy} requests that fit were not satisfied", *missed[:20], sep="\n")
    assert not faults, "\n".join(faults[:20])
    assert len(missed) <= 1 + 0.02 * roomy, "\n".join(missed)
