"""The keyword search's preamble, and the openers that share its beam."""

import pytest

from neurologic_fast import Decoder
from neurologic_fast.api.decoder import session_of
from neurologic_fast.api.preamble import EXAMPLES, ORDINARY_DAY, preambles
from neurologic_fast.constraints.program import Program
from neurologic_fast.integrations.cli.explain import Explanation
from neurologic_fast.integrations.server.isolation import narrowed
from neurologic_fast.search.options import Options
from support.judge import has, rescore
from support.synthetic import tiny_model

OPENERS = ["man", "dog", "cat", "pet", "old", "a"]


def searches(decoder, *request, beams=None, **options):
    """The result, and the constrained searches that ran."""
    session, seen = session_of(decoder), {}
    parsed = session.parse(dict(zip(("prompt", "include", "exclude"), request, strict=False)), options)
    tasks = [task._replace(observer=lambda task, _: seen.setdefault(id(task), task)) for task in parsed.tasks]
    parsed = parsed._replace(tasks=tasks)
    (out,) = session.run([narrowed(parsed, beams) if beams else parsed])
    return out, [task for task in seen.values() if not task.program.unconstrained]


def is_exact(decoder, prompt, out):
    ids = decoder.tokenizer(f"{prompt} {out.opener}".strip())["input_ids"]
    return out.logprob == pytest.approx(rescore(decoder.model, ids, out.token_ids), abs=2e-3)


@pytest.mark.parametrize(
    ("backend", "hint"),
    [("torch", False), ("native", False), ("native", "ha ha"), pytest.param("triton", False, marks=pytest.mark.slow)],
)
def test_a_shared_beam_with_room_for_all_finds_what_a_search_for_each_does(bpe, device, backend, hint):
    decoder = Decoder(tiny_model("gpt2", len(bpe)).to("cpu" if backend == "native" else device), bpe, backend)
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "num_beams": 40, "hint": hint, "num_return_sequences": 3}
    out, (search,) = searches(decoder, "the", "ball", openers=OPENERS[:3], **options)
    assert len(search.openings) == 3 and len(out.nbest) == 3
    assert all(one.satisfied and len(one.token_ids) == 2 and is_exact(decoder, "the", one) for one in out.nbest)
    if not hint:
        alone = [decoder.generate("the", "ball", openers=[one], **options) for one in OPENERS[:3]]
        best = sorted((one for own in alone for one in own.nbest), key=lambda one: -one.score)[:3]
        assert [(one.opener, one.text) for one in out.nbest] == [(one.opener, one.text) for one in best]
        assert out.score == pytest.approx(best[0].score, abs=1e-3)


@pytest.mark.parametrize(
    ("include", "options"),
    [("dog", {}), ("dog runs", {}), ("ball", {"exclude": "dog"}), ("ball", {"stop": "dog"}), ("doghouse", {})],
    ids=str,
)
def test_an_opener_that_touches_a_constraint_has_a_search_of_its_own(tiny, include, options):
    out, seen = searches(tiny, "the", include, openers=OPENERS[:3], max_new_tokens=12, num_beams=3, **options)
    assert sorted(len(task.openings) for task in seen) == [0, 2]
    assert out.satisfied and has(include, out.text, out.opener) and is_exact(tiny, "the", out)


@pytest.mark.parametrize("limit", [{"num_beams": 1}, {"beams": 1}], ids=str)
def test_no_opener_is_dropped_by_a_narrow_beam(tiny, limit):
    _, (search,) = searches(tiny, "the", "ball", openers=OPENERS, max_new_tokens=3, **limit)
    assert search.options.num_beams == len(search.openings) == len(OPENERS)


@pytest.mark.parametrize("field", ["begin_suppress_tokens", "sequence_bias"])
def test_the_models_own_rules_hold_under_openers(bpe, field):
    model, request = tiny_model("gpt2", len(bpe)), {"openers": OPENERS, "max_new_tokens": 12, "num_beams": 6}
    first = Decoder(model, bpe).generate("the", "ball", **request).token_ids[0]
    setattr(model.generation_config, field, [[[first], -99.0]] if field == "sequence_bias" else [first])
    out = (decoder := Decoder(model, bpe)).generate("the", "ball", **request)
    assert out.satisfied and out.token_ids[0] != first and is_exact(decoder, "the", out)


def test_phrases_that_do_not_fit_are_unmet_after_a_whole_opener(tiny):
    out = tiny.generate("the", ["ball", "red wine"], openers=OPENERS, max_new_tokens=1, num_beams=4)
    assert out.opener in OPENERS and len(out.token_ids) == 1 and ["red wine"] in out.unmet


def test_explain_shows_a_shared_search_whichever_opener_wins(tiny):
    session = session_of(tiny)
    for openers in (OPENERS[:2], OPENERS[1::-1]):
        request = session.parse({"prompt": "the", "include": "ball", "openers": openers}, {"max_new_tokens": 3})
        explanation = Explanation(request, 2)
        assert "Step 2" in explanation.report(session.run([explanation.request])[0])


@pytest.mark.parametrize(("given", "searched"), [(4, 4), (20, 19)])
def test_the_baseline_is_one_of_many_beams(tiny, given, searched):
    out, (search,) = searches(tiny, "the", ["dog", "cat", "old"], max_new_tokens=5, num_beams=given)
    assert out.satisfied and search.options.num_beams == searched


def test_only_an_english_subject_gets_the_examples(bpe):
    def first(start, phrase="kite", **options):
        return next(iter(preambles(start, Program(bpe, include=[phrase]), Options(**options))), None)

    assert [first(start) for start in ("The man", "She", "An owl")] == [EXAMPLES] * 3
    assert [first(start) for start in ("Please", "Der Mann", "Theodor")] == [ORDINARY_DAY] * 3
    assert first("She", no_repeat_ngram_size=0) == first("She", do_sample=True) == ORDINARY_DAY
    assert [first("It rained. The man"), first("the man"), first("The man", "Größe")] == [None] * 3


def test_no_example_is_copied_and_openers_cost_one_search(gpt2):
    request = {"include": ["fountain", "sits"], "stop": ".", "num_beams": 6}
    gpt2.generate("The boy", **request)  # the prefix cache then has the examples
    with gpt2.profile() as one:
        assert "sits by a" not in gpt2.generate("A tourist", **request).text
    with gpt2.profile() as six:
        out = gpt2.generate(openers=["The man", "A man", "The boy", "A girl", "The child", "A woman"], **request)
    assert out.satisfied and is_exact(gpt2, "", out) and six.rows < 2 * one.rows
