"""Two laws, on a model that wants a given text. LAWS=10000 makes a long run, and FIRST_SEED lets several share one."""

import json
import os
import random
import re
from collections import Counter
from pathlib import Path

import jsonschema
import pytest
import regex
from instances import case, prose
from scripted import Scripted

from neurologic_fast import Constraints, InputError
from neurologic_fast.constraints.interface import Status
from neurologic_fast.constraints.packed import Phrases
from support import format_judge

FIRST = int(os.environ.get("FIRST_SEED", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("LAWS", 150)))


@pytest.fixture(scope="module")
def model(bpe):
    return Scripted(bpe)


def test_the_models_own_text_is_the_output_if_it_keeps_the_rules(model):
    changed = []
    for seed in SEEDS:
        rng = random.Random(seed)
        request, text = case(rng)
        limit = len(model.tokenizer(text)["input_ids"]) + rng.choice([1, 1, 3, 200])
        out = model.generate(text, **request, max_new_tokens=limit, hint=False)
        if (out.text, out.satisfied, out.finish_reason) != (text, True, "stop"):
            changed.append(f"{seed} {request} {text!r} {out.text!r} {out.unmet} {out.finish_reason}")
    assert not changed, "\n".join([f"{len(changed)} texts", *changed[:10]])


def test_an_opening_may_have_several_numbers_that_the_grammar_spells_otherwise(model):
    schema, text = {"type": "array", "items": {"type": "number", "minimum": 1e-9, "maximum": 7.25}}, "[1e-05,1e-05,7.2]"
    assert model.generate(text, json_schema=schema, starts_with=text, hint=False).text == text


def spoiled(rng, text):
    at = rng.randrange(len(text) + 1)
    return rng.choice(
        [
            text[:at],
            text[:at] + rng.choice(["9", " cat ", '"', "-", " wine", " “a dog” ", prose(rng, 3)]) + text[at:],
            text + text[at:],
        ]
    )


def keeps_grammar(text):
    """That of instances.py."""
    text = re.sub(r"say\[[^\]]+\]", "0", text)
    terms = r"-?[0-9]+(\.[0-9]+)?( ?[-+] ?-?[0-9]+(\.[0-9]+)?)*"
    while (simpler := re.sub(rf"(?<![0-9.)])\({terms}\)(?![0-9.(])", "0", text)) != text:
        text = simpler
    return bool(re.fullmatch(terms, text))


def test_satisfied_is_true_only_of_a_text_that_a_judge_passes(model):
    wrong, satisfied = [], 0
    for seed in SEEDS:
        rng = random.Random(seed)
        request, text = case(rng)
        limit = rng.randint(1, min(40, len(model.tokenizer(text)["input_ids"])) + 12)
        out = model.generate(spoiled(rng, text), **request, max_new_tokens=limit, hint=False)
        broken = format_judge.broken(request, out.text) + ["grammar"] * (
            "grammar" in request and not keeps_grammar(out.text)
        )
        if (out.satisfied and broken) or len(out.token_ids) > limit or out.satisfied == bool(out.unmet):
            wrong.append(f"{seed} {request} {out.text!r} {broken}")
        satisfied += out.satisfied
    print(f"{satisfied} of {len(SEEDS)} are satisfied")
    assert not wrong, "\n".join([f"{len(wrong)} texts", *wrong[:10]])
    assert len(SEEDS) / 2 < satisfied < len(SEEDS)


@pytest.mark.parametrize(
    ("request_", "cause"), [({"exclude": "dog"}, "the ban of 'dog'"), ({"include": "cat"}, ["cat"])]
)
def test_the_check_does_not_trust_the_search(model, request_, cause, monkeypatch):
    monkeypatch.setattr(Phrases, "advance", lambda self, state, *_, **__: state)
    monkeypatch.setattr(Phrases, "status", lambda *_: Status())
    out = model.generate("the dog", **request_, max_new_tokens=60)
    assert (out.text, out.satisfied, out.unmet) == ("the dog", False, [cause])


def test_the_check_uses_the_callers_own_schema(model, monkeypatch):
    monkeypatch.setattr("neurologic_fast.constraints.formats.validator.Validator._may_hold", lambda *_: True)
    out = model.generate("[1, 1]", json_schema={"type": "array", "uniqueItems": True}, hint=False)
    assert json.loads(out.text) == [1, 1] and not out.satisfied and "non-unique" in out.unmet[0]
    with pytest.raises(InputError, match="contains"):
        model.generate("[1]", json_schema={"contains": {"const": 1}})


@pytest.mark.skipif("SCHEMA_SUITE" not in os.environ, reason="SCHEMA_SUITE is the folder of the public suite's files")
def test_no_instance_of_the_json_schema_test_suite_is_satisfied_and_invalid(model, monkeypatch):
    for module in ("_keywords", "_utils"):  # re has no \p{Letter}
        monkeypatch.setattr(f"jsonschema.{module}.re", regex)
    files = sorted(Path(os.environ["SCHEMA_SUITE"]).glob("*.json"))
    groups = [group for path in files for group in json.loads(path.read_bytes())]
    counts, faults = Counter(), []
    for group in groups:
        try:
            Constraints(model.tokenizer, json_schema=group["schema"])
        except InputError:
            continue
        counts["accepted"] += 1
        for one in group["tests"]:
            text = json.dumps(one["data"], ensure_ascii=False)
            out = model.generate(text, json_schema=group["schema"], max_new_tokens=len(text.encode()) + 60, hint=False)
            counts["outputs"] += 1
            counts["satisfied"] += out.satisfied
            is_valid = jsonschema.Draft202012Validator(group["schema"]).is_valid
            if out.satisfied and not (one["valid"] if out.text == text else is_valid(json.loads(out.text))):
                faults.append((group["schema"], out.text))
    print(f"Of {len(groups)} schemas: {dict(counts)}")
    assert counts["satisfied"] and not faults
