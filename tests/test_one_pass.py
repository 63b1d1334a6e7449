"""The one-pass strategy: each rule on a scripted model, and the promises, the hint and the stream on real ones."""

import dataclasses
import itertools
import threading

import pytest
import torch
from samples import wordy_model
from tape import Queue, queued
from test_engine import assert_empty

from neurologic_fast import AtLeast, Decoder, InputError, Pattern
from neurologic_fast.api import hints
from neurologic_fast.api.decoder import session_of
from neurologic_fast.constraints.program import Program
from neurologic_fast.engine.calls import Extend, Score
from neurologic_fast.search.options import Options
from neurologic_fast.search.task import Hypothesis, Task
from neurologic_fast.strategies import one_pass
from neurologic_fast.strategies.one_pass.sign_off import SignOff
from support.judge import count, has, repeats, rescore

END, DEFAULTS = "<|endoftext|>", one_pass.ReplyRules()


def chat(text):
    return [{"role": "user", "content": text}]


def scripted(tokenizer, script, hint="", limit=200, rules=DEFAULTS, **constraints):
    """The text, if the model is ``script``: by the end of a text, the logits of the tokens that follow it."""
    options = Options(limit, no_repeat_ngram_size=0, eos_token_id=(tokenizer.eos_token_id,), lookahead=None)
    options = dataclasses.replace(options, min_new_tokens=constraints.pop("least", 0))
    task = Task(tokenizer("So")["input_ids"], None, Program(tokenizer, **constraints), options, 0, hint=hint)
    strategy, answer = one_pass.one_pass(task, torch.zeros(len(tokenizer), dtype=torch.bool), "auto", rules), None
    shown = []

    def logits(tokens):
        text, row = "So" + tokenizer.decode(tokens), torch.full((len(tokenizer),), -40.0)
        for piece, logit in script[max((end for end in script if text.endswith(end)), key=len)].items():
            (token,) = tokenizer(piece)["input_ids"]
            row[token] = logit
        return row

    try:
        while True:
            call = strategy.send(answer)
            if isinstance(call, Extend):
                answer = torch.stack([logits(text) for text in call.texts])
                shown = max(shown, list(call.texts[0][: call.settled]), key=len)
            elif isinstance(call, Score):
                answer = [[0.0]] * len(call.tokens)
            else:
                answer = [Hypothesis(tokenizer(" A kite flew.")["input_ids"], [], 0.0, [True], "stop")]
    except StopIteration as end:
        assert end.value[0].tokens[: len(shown)] == shown
        return task.text(end.value[0].tokens)


def chain(*words):
    """Each follows the one before it for certain."""
    return {word: {following: 0} for word, following in itertools.pairwise(words)}


_TAIL = {"": {END: 0}} | chain(" in", " town", " last", " night", ".", END)
_COUNT = " one two three four five six seven eight nine ten eleven twelve".replace(" ", "| ").split("|")[1:]
# rule: its value when off, the script, the request, and the text with the rule
RULES = {
    "price": (
        0.0,
        _TAIL | {"So": {" rain": 0, " snow": -1}, " rain": {" in": 0}, " snow": {" in": 0}},
        {"include": "snow"},
        " snow in town last night.",
    ),
    "rise": (
        0.0,
        _TAIL
        | chain("So", *_COUNT)
        | {" twelve": {" rain": 0, " snow": -1.65}, " rain": {" in": 0}, " snow": {" in": 0}},
        {"include": "snow"},
        "".join(_COUNT) + " snow in town last night.",
    ),
    "lookahead": (
        0,
        _TAIL | {"So": {" the": 0, " snow": -1}, " snow": {" in": 0}} | chain(" the", " cold", " white", " snow"),
        {"include": "snow"},
        " the cold white snow in town last night.",
    ),
    "echo": (
        0.0,
        _TAIL | {"So": {" snow": 0, " the": -1}, " the": {" snow": 0}, " snow": {" in": 0}},
        {"include": "snow", "hint": "Say snow."},
        " the snow in town last night.",
    ),
    "repeat": (
        0.0,
        _TAIL | chain("So", " snow", " one", " two", " three") | {" three": {" one": 0, " in": -2}},
        {"include": "snow"},
        " snow one two three one two three one two three one two three in town last night.",
    ),
    "third_use": (
        1.0,
        _TAIL | chain("So", " snow", *_COUNT[:8]) | {" eight": {" one": 0, " in": -20}},
        {"include": "snow"},
        " snow" + "".join(_COUNT[:8]) * 3 + " in town last night.",
    ),
    "ending": (
        0.0,
        {"": {END: 0}, "So": {".": 0, " one": -1}, " three": {" four": 0, ".": -2}}
        | chain(" one", " two", " three")
        | chain(*_COUNT[3:], "."),
        {"stop": ".", "least": 3},
        " one two three.",
    ),
    "last_sentence": (
        False,
        _TAIL | {"So": {" in": 0}},
        {"include": "kite"},
        " in town last night. A kite flew.",
    ),
    "sign_off": (
        False,
        _TAIL
        | {"So": {" in": 0}, "night.": {"\n": 0}, ".\n": {"Best": 0}, "Best": {",": 0}, ",": {"\n": 0}}
        | {",\n": {"Ann": 0, "Snow": -1}, "Ann": {END: 0}, "Snow": {END: 0}},
        {"include": [["kite", "Snow"]]},
        " in town last night. A kite flew.\nBest,\nAnn",
    ),
    "back_up": (
        False,
        _TAIL | {"So": {" photos": 0, " light": -5}, " photos": {"ynthesis": 0, "y": -3}, " light": {" in": 0}},
        {"exclude": "photosynthesis"},
        " light in town last night.",
    ),
}


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_changes_the_text_for_which_it_is_there(gpt2, rule):
    off, script, request, expected = RULES[rule]
    assert scripted(gpt2.tokenizer, script, **request) == expected
    assert scripted(gpt2.tokenizer, script, rules=one_pass.ReplyRules(**{rule: off}), **request) != expected


def test_a_phrase_has_the_models_case_and_spacing_and_pays_for_its_boundary(gpt2):
    script = _TAIL | {"So": {" (": 0}, " (": {"Rain": 0, "Snow": -1, " snow": -1.5}, "Snow": {" in": 0}}
    assert scripted(gpt2.tokenizer, script | {"Rain": {" in": 0}}, include="snow") == " (Snow in town last night."
    script = _TAIL | {"So": {" rain": 0, " snow": -1}, " rain": {" in": 0}, "So snow": {"ball": 0, " in": -5}}
    script |= {"rain in": {" town": 0, " snow": -1.5}, "in snow": {".": 0}}
    assert scripted(gpt2.tokenizer, script, include="snow") == " rain in snow."


@pytest.mark.parametrize(
    ("text", "closing"),
    [
        ("Thanks.\n\nBest regards,\n\n[Your Name]\nAcme Inc.", "\n\nBest regards,\n\n[Your Name]\nAcme Inc."),
        ('Bis "bald!"\n\nMit freundlichen Grüßen\nEva', "\n\nMit freundlichen Grüßen\nEva"),
        ("Thanks.\n\nBest,\nAnn\n\nP.S. Do bring a warm coat", ""),
        ("Take these.\n- eggs\n- milk", ""),
        ("He left.\nShe stayed.\nIt rained", ""),
        ("Run it.\n```\nmake\n```", ""),
        ("Dear Ann,\n\nHello", ""),
    ],
)
def test_only_short_lines_after_the_last_sentence_are_a_sign_off(gpt2, text, closing):
    tokenizer = gpt2.tokenizer
    sign_off, tokens = SignOff(Program(tokenizer).vocabulary), tokenizer(text)["input_ids"]
    sign_off.follow(tokens, 0)
    assert list(map(tokenizer.decode, sign_off.apart(tokens))) == [text.removesuffix(closing), closing]


@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True, "seed": 2, "top_p": 0.9}, {"repetition_penalty": 1.5}], ids=str
)
def test_a_ban_that_never_comes_up_changes_nothing(bpe, options):
    decoder = Decoder(wordy_model("gpt2", bpe, 1), bpe)
    options = options | {"max_new_tokens": 12, "min_new_tokens": 12, "no_repeat_ngram_size": 2}
    own = decoder.generate("the man", **options)
    whole = len(own.text.partition("\ufffd")[0].rpartition(" ")[0])  # under a ban the UTF-8 has to be valid
    out = decoder.generate("the man", exclude="zebra", **options)
    assert out.strategy == "one_pass" and whole > 9 and out.text[:whole] == own.text[:whole]


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "seed": 0}], ids=str)
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_it_keeps_the_promises_alone_in_a_batch_and_in_a_stream(tokenizer, options, backend):
    model, options = wordy_model("llama", tokenizer, 0), options | {"max_new_tokens": 56}
    decoder = Decoder(model, tokenizer, backend)
    requests = [
        {"prompt": "the man", "include": ["red wine", "🦊", ["cat", "dog"]], "ordered": True, "exclude": "the"},
        {"prompt": "a", "include": [AtLeast(2, ["old stone"]), Pattern("riv*")], "bias": {"park": 3.0, "a": -4.0}},
    ]
    outs = decoder.generate_batch(requests, **options)
    for request, out in zip(requests, outs, strict=True):
        stream = decoder.stream(**request, **options)
        assert out.satisfied and "".join(stream) == out.text and stream.result.token_ids == out.token_ids
        own = rescore(model, tokenizer(request["prompt"])["input_ids"], out.token_ids)
        assert out.strategy == "one_pass" and out.logprob == pytest.approx(own, abs=0.01)
    assert outs[0].matches == sorted(outs[0].matches) and not has("the", outs[0].text)
    assert count(["old stone"], outs[1].text) >= 2
    assert_empty(session_of(decoder).engine)


def test_it_runs_on_the_kernels_and_graphs(bpe, device):
    model, request = (
        wordy_model("gpt2", bpe, 0).to(device),
        {"prompt": "the man", "exclude": "the", "max_new_tokens": 5},
    )
    ours = queued(Decoder(model, bpe, "triton"), Queue()).generate(**request, bias={"red wine": 6.0})
    assert ours.token_ids == Decoder(model, bpe, "torch").generate(**request, bias={"red wine": 6.0}).token_ids


def test_the_hint_asks_only_for_what_the_prompt_does_not(bpe):
    program = Program(bpe, ["red wine", ["dog", "cat"], "wall"], "man")
    turns = [*chat("Tell me about the wall."), {"role": "assistant", "content": "No."}, *chat("Why not? Tell me.")]
    assert hints.hint_for(turns, program) == "In your answer, use the words red wine, dog and wall."
    assert hints.hint_for(chat("Write about a cat and the wall."), program) == "In your answer, use the words red wine."
    assert hints.hint_for(chat("Schreibe zwei Sätze über Berlin."), program) == "(red wine, dog, wall)"
    assert hints.hint_for(chat("Write to me."), Program(bpe, exclude="man")) == ""
    assert hints.with_hint(turns, "Be brief.") == [*turns[:2], *chat("Why not? Tell me. Be brief.")]


@pytest.mark.parametrize(("hint", "added"), [(None, "use the word dog."), (False, None), ("Sag dog.", "Sag dog.")])
def test_a_hint_steers_and_logprob_stays_the_callers_own(smol, hint, added):
    prompt, session = chat("Describe a park."), session_of(smol)
    seen = smol.tokenizer.decode(session.parse({"prompt": prompt, "include": "dog"}, {"hint": hint}).largest[0].prompt)
    assert added in seen if added else "dog" not in seen
    out = smol.generate(prompt, "dog", hint=hint, max_new_tokens=24)
    ids = smol.tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
    assert out.satisfied and out.logprob == pytest.approx(rescore(smol.model, ids, out.token_ids), abs=1e-3)


def test_a_hint_that_cannot_be_used_is_refused(tiny, t5):
    for decoder, options in [
        (tiny, {"hint": 3}),
        (tiny, {"hint": "Say it.", "preset": "fast"}),
        (t5, {"hint": "Say it."}),
    ]:
        with pytest.raises(InputError, match="hint"):
            decoder.generate("a", "dog", **options)


def test_a_reply_streams_at_once_on_few_rows(smol):
    prompt = chat("How do I keep my houseplants alive? Answer briefly.")
    with smol.profile() as profile:
        stream = smol.stream(prompt, ["drainage", "sunlight"])
        first, steps = next(stream), profile.steps
        text = first + "".join(stream)
    out = stream.result
    assert steps <= 16 and text == out.text and out.satisfied and out.finish_reason == "stop" and repeats(text) < 0.1
    assert profile.rows - 2 * 60 <= 3 * len(out.token_ids)


def test_a_phrase_that_does_not_belong_is_named(smol):
    out = smol.generate(chat("What is the capital of France?"), ["Paris", "zygote"], hint=False)
    assert out.satisfied and out.forced == [["zygote"]]


def test_another_thread_closes_a_stream_within_a_step(bpe):
    """The stream is silent, since which opener wins is not known before the end."""
    decoder, stepping, closed, pieces = (
        Decoder(wordy_model("gpt2", bpe, 0), bpe),
        threading.Event(),
        threading.Event(),
        [],
    )
    decoder.model.lm_head.register_forward_hook(lambda *_: stepping.set() or (closed.wait(60) and None))
    with decoder.profile() as profile:
        stream = decoder.stream("a", exclude="cat", openers=["the", "a"], min_new_tokens=90)
        reader = threading.Thread(target=lambda: pieces.extend(stream))
        reader.start()
        stepping.wait(60)
        stream.close()
        closed.set()
        reader.join()
    assert (profile.steps, pieces, stream.result, list(stream)) == (1, [], None, [])
    assert_empty(session_of(decoder).engine)


@pytest.mark.parametrize("company", [None, 1, 9], ids=["alone", "joined at once", "joined later"])
@pytest.mark.parametrize("rules", [{"exclude": ["the"]}, {"regex": "[a-z .]{60,}"}], ids=["phrases", "format"])
def test_a_hinted_text_is_scored_under_the_callers_prompt(tiny, rules, company):
    session = session_of(tiny)
    options = {"max_new_tokens": 56, "min_new_tokens": 40}
    parsed = session.parse({"prompt": "the man runs", "include": "dog", **rules}, options | {"hint": "Say dog."})
    engine, handle = session.engine, session.engine.add(parsed)
    for step in itertools.takewhile(lambda _: not engine.idle, itertools.count()):
        if step == company:
            engine.add(session.parse({"prompt": "a cat"}, {"max_new_tokens": 120, "min_new_tokens": 120}))
        engine.step()
    out = handle.result()
    assert out.logprob == pytest.approx(rescore(tiny.model, parsed.tasks[0].prompt, out.token_ids), abs=1e-3)
    assert_empty(engine)
