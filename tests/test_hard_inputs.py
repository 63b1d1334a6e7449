"""Patterns, grammars and schemas that could crash or hang the process. Each gets a result or a clear refusal."""

import itertools
import json

import pytest
from samples import wordy_model
from scripted import Scripted

from neurologic_fast import Constraints, Decoder, LimitError, Regex
from neurologic_fast.common import limits
from neurologic_fast.constraints.check import check
from neurologic_fast.constraints.spans import find_spans
from neurologic_fast.constraints.stops import Stops
from neurologic_fast.strategies.one_pass.scans import Scanner
from scripts import fuzz


@pytest.mark.parametrize("last", ["{...props}", "style={{a: 1}}", "a=b"])
def test_a_tag_with_many_attributes_is_kept_whole(last):
    tag = "<svg " + " ".join(f'a{n}="1"' for n in range(200)) + f" {last}>"
    assert find_spans(tag, True, False) == [(0, len(tag))]
    assert (0, len(tag)) not in find_spans(tag.replace(">", "?<"), True, False)


def test_a_callers_regex_never_backtracks(tiny):
    assert tiny.generate("a" * 40 + " aab", keep=[Regex("(a+)+b")], max_new_tokens=8).text.count("aab") == 1
    opening = "the old man runs to the old stone bridge by the red river and the park. "
    out = tiny.generate("the", [Regex(r"(\w+ ?)+!")], starts_with=opening * 2, max_new_tokens=100)
    assert out.satisfied and out.text[out.matches[0][1] - 1] == "!"
    with pytest.raises(LimitError, match="steps"):
        find_spans("a" * 4000, [Regex("(?:.?){4000}b")], False)


@pytest.mark.parametrize("group", ["()", "(b{0})", "(|)"])
def test_repeats_of_nothing_count_towards_the_size_of_a_regex(tiny, group):
    with pytest.raises(LimitError, match="size of the regex"):
        tiny.generate("the", [Regex(f"a(({group}{{20000}}){{20000}}){{20000}}")])


def chain_of_references(n, last):
    parts = {f"{at}": {"$ref": f"#/$defs/{at + 1}"} for at in range(n)}
    return {"$defs": parts | {f"{n}": last}, "$ref": "#/$defs/0"}


def chain_of_rules(n, name, last):
    return "\n".join([f"start: {name}0", *(f'{name}{at}: "a" {name}{at + 1}' for at in range(n)), f"{name}{n}: {last}"])


@pytest.mark.parametrize(
    "request_",
    [
        {"json_schema": chain_of_references(3000, {})},
        {"json_schema": chain_of_references(3000, {"items": {"$ref": "#"}})},
        {"grammar": chain_of_rules(8000, "r", '"b"')},
        {"grammar": chain_of_rules(8000, "r", '"b" | start')},
        {"grammar": chain_of_rules(8000, "T", '"b"')},
        {"grammar": f"start: %json {json.dumps(chain_of_references(3000, {}))}"},
    ],
    ids=range(6),
)
def test_a_long_chain_of_references_is_refused(bpe, request_):
    with pytest.raises(LimitError, match=r"depth .*the limit is"):
        Constraints(bpe, **request_)


def test_a_chain_within_the_limit_is_followed_and_checked(tiny):
    out = tiny.generate("the", json_schema=chain_of_references(limits.SCHEMA_DEPTH - 2, {"const": 5}), max_new_tokens=4)
    assert (out.text, out.satisfied) == ("5", True)


def test_a_schema_that_doubles_at_each_reference_is_refused(bpe):
    parts = {f"{at}": {"allOf": [{"$ref": f"#/$defs/{at + 1}"}] * 2} for at in range(30)}
    with pytest.raises(LimitError, match="allOf"):
        Constraints(bpe, json_schema={"$defs": parts | {"30": {}}, "$ref": "#/$defs/0"})


@pytest.mark.parametrize("grammar", ['start: "a" start', 'start: r "a"\nr: /-+/ start', "start: /_{20000}/ start"])
def test_a_grammar_with_no_end_is_cut_at_the_limit(tiny, grammar):
    out = tiny.generate("the", grammar=grammar, max_new_tokens=6)
    assert (out.satisfied, out.finish_reason) == (False, "length")


def test_a_schemas_pattern_is_checked_under_a_deadline(bpe, monkeypatch):
    monkeypatch.setattr("neurologic_fast.constraints.formats.validator._SECONDS", 0.05)
    for schema in ({"pattern": "^(a|aa)+$"}, {"patternProperties": {"^(a|aa)+$": False}}):
        text = json.dumps("a" * 80 + "b")
        text = text if "pattern" in schema else f"{{{text}: 1}}"
        assert "could not be checked" in check(Constraints(bpe, json_schema=schema).__wrapped__, text, "").unmet[0]


@pytest.mark.parametrize("grow", ["phrases", "enum"])
def test_the_work_grows_no_faster_than_the_request(bpe, grow, monkeypatch):
    """Counted in the texts that the constraints read."""
    model, counts, calls, advance = Scripted(bpe), [], itertools.count(), Stops.advance
    monkeypatch.setattr(Stops, "advance", lambda *args: (next(calls), advance(*args))[1])
    monkeypatch.setattr("neurologic_fast.api.planner._SHORT", 0)
    for n in (4, 40):
        words = [f"w{at}x" for at in range(n * (125 if grow == "enum" else 1))]
        request = {"json_schema": {"enum": words}} if grow == "enum" else {"include": words, "max_words": 5 * n}
        start, wanted = next(calls), json.dumps(words[-1]) if grow == "enum" else " the dog runs to the park." * n
        assert model.generate(wanted, **request, max_new_tokens=60 * n, hint="Go.").satisfied
        counts.append(next(calls) - start)
    assert counts[1] < 16 * counts[0]


@pytest.mark.parametrize("options", [{}, {"top_p": 0.9}, {"top_k": 300, "temperature": 0.7}], ids=str)
def test_the_kernel_draws_from_a_whole_vocabulary(bpe, options, monkeypatch):
    decoder, sizes, draws = Decoder(wordy_model("gpt2", bpe, 1), bpe), [], Scanner._draws
    options = {"do_sample": True, "top_k": 0, "seed": 1, "max_new_tokens": 12, "min_new_tokens": 12} | options
    monkeypatch.setattr(Scanner, "_draws", lambda self, ids, *more: sizes.append(len(ids)) or draws(self, ids, *more))
    ours = decoder.generate("the man", exclude="zebra", **options)
    assert ours.strategy == "one_pass" and max(sizes) <= 24
    monkeypatch.setattr("neurologic_fast.strategies.one_pass.scans._FEW", 10**6)
    assert decoder.generate("the man", exclude="zebra", **options).text == ours.text and max(sizes) > 250


def test_the_fuzzer_finds_no_fault(bpe):
    outcomes = [fuzz.outcome(seed, bpe) for seed in range(120)]
    faults = [one for one in outcomes if "FAULT" in one and "seconds" not in one]  # time is for the long run to judge
    assert not faults and len(set(outcomes)) >= 7
