"""A forest as a constraint on the neural search, against scoring every sentence."""

import json
import random

import pytest
from forests import random_rules

from neurologic_fast import ConstraintError, Decoder, Forest, InputError, LimitError
from neurologic_fast.integrations.cli import main
from support.judge import find, has, rescore
from support.synthetic import tiny_model

WORDS = ["cat", "cats", "old", "stone wall", "café", "🦊", "catapult"]


def exhaustive(decoder, prompt, sentences, penalty=0.0):
    tokenizer, model = decoder.tokenizer, decoder.model
    ids, scores = tokenizer(prompt)["input_ids"], {}
    for sentence in set(sentences):
        if model.config.is_encoder_decoder:
            tokens = tokenizer(sentence, add_special_tokens=False)["input_ids"]
        else:
            tokens = tokenizer(f"{prompt} {sentence}".strip())["input_ids"][len(ids) :]
        tokens = [*tokens, tokenizer.eos_token_id]
        scores[sentence] = rescore(model, ids, tokens) / len(tokens) ** penalty
    return sorted(scores.items(), key=lambda pair: -pair[1])


def check(out, expected):
    assert [one.text.strip() for one in out.nbest] == [text for text, _ in expected]
    assert [one.score for one in out.nbest] == pytest.approx([score for _, score in expected], abs=2e-3)


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_a_wide_beam_equals_exhaustive_scoring(tokenizer, kind):
    decoder = Decoder(tiny_model(kind, len(tokenizer)), tokenizer)
    for seed in range(8):
        text, sentences = random_rules(random.Random(seed), WORDS, 4, maximum=40)
        penalty = seed % 3 / 2
        options = {"num_beams": 41, "num_return_sequences": 3, "length_penalty": penalty}
        out = decoder.generate("the man", forest=Forest.parse(text), **options)
        check(out, exhaustive(decoder, "the man", sentences, penalty)[:3])


def test_include_and_exclude_hold_at_any_width(tiny):
    outcomes = set()
    for seed in range(60):
        rng = random.Random(seed)
        text, sentences = random_rules(rng, WORDS, 4, maximum=40)
        phrases = rng.sample([*WORDS, "wall", "cat old", "wall cat"], 3)
        rules = {"include": phrases[: rng.randint(0, 2)], "exclude": phrases[2:], "ordered": seed % 4 == 0}
        places = {s: [find(phrase, s) for phrase in rules["include"]] for s in sentences if not has(phrases[2], s)}
        kept = [s for s, at in places.items() if all(at) and (not rules["ordered"] or at == sorted(set(at)))]
        outcomes.add(bool(kept))
        if not kept:
            with pytest.raises(ConstraintError):
                tiny.generate("the man", forest=Forest.parse(text), **rules)
            continue
        narrow, wide = (tiny.generate("the man", forest=Forest.parse(text), num_beams=n, **rules) for n in (1, 41))
        assert narrow.text.strip() in kept and narrow.satisfied
        check(wide, exhaustive(tiny, "the man", kept)[:1])
    assert outcomes == {True, False}


def test_a_huge_forest_is_never_listed(tiny):
    forest = Forest(*[Forest.either("cat", "dog", "old", "red")] * 30, Forest.either("ball", "wine"))
    assert forest.count() > 10**18
    with tiny.profile() as profile:
        out = tiny.generate("the", ["red red red red wine"], ["cat", "dog dog"], forest=forest, num_beams=3)
    words = out.text.split()
    assert len(words) == 31 and words[-5:] == ["red"] * 4 + ["wine"] and "cat" not in words
    assert "dog dog" not in out.text and profile.rows < 400
    assert out.logprob == pytest.approx(
        rescore(tiny.model, tiny.tokenizer("the")["input_ids"], out.token_ids), abs=2e-3
    )


def test_spaces_lengths_samples_and_batches(tiny):
    forest = Forest(Forest.either("cat", "cat cat cat cat cat"), Forest.attached("."))
    assert tiny.generate("", forest=forest, max_new_tokens=5).text == "cat."
    assert tiny.generate("the (", forest=forest, max_new_tokens=5).text == "cat."
    assert tiny.generate("the", forest=forest, min_new_tokens=2, max_new_tokens=3, num_beams=1).text == " cat."
    assert tiny.generate("the", forest=forest, min_new_tokens=3, num_beams=1).text == " cat cat cat cat cat."
    drawn = tiny.generate("the", forest=forest, do_sample=True, temperature=50.0, num_return_sequences=12, seed=0)
    assert {one.text for one in drawn.nbest} == {" cat.", " cat cat cat cat cat."}
    requests = [{"prompt": "a", "forest": forest}, {"prompt": "a", "include": ["dog"]}, {"prompt": "a"}]
    requests.append({"prompt": "the man", "forest": Forest.either("dog", "red"), "openers": ["runs", "sits"]})
    options = {"max_new_tokens": 9, "num_beams": 3}
    alone = [tiny.generate(**request, **options).token_ids for request in requests]
    assert [out.token_ids for out in tiny.generate_batch(requests, **options)] == alone


def test_several_end_ids_do_not_shorten_the_nbest_list(tiny):
    forest, ends = Forest.either("cat", "old stone wall", "🦊 🦊 🦊"), [0, 1, 2]
    assert len(tiny.generate("the", forest=forest, eos_token_id=ends, num_beams=3, num_return_sequences=3).nbest) == 3


def test_the_kernels_give_the_same(tiny, device):
    request = {"prompt": "the", "forest": Forest(*[Forest.either("cat", "dog", "")] * 2), "num_beams": 2}
    expected = tiny.generate(**request, exclude="dog dog").token_ids
    assert (
        Decoder(tiny.model.to(device), tiny.tokenizer, "triton").generate(**request, exclude="dog dog").token_ids
        == expected
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"include": ["wine"]}, ConstraintError, "no sentence of the forest meets \\['wine'\\]"),
        ({"include": ["cat", "dog"]}, ConstraintError, "at once"),
        ({"exclude": ["red"]}, ConstraintError, "every sentence of the forest holds a banned"),
        ({"max_new_tokens": 2}, LimitError, "no sentence of the forest fits"),
        ({"stop": "."}, InputError, "stop does not go"),
        ({"no_repeat_ngram_size": 2}, InputError, "no_repeat_ngram_size does not go"),
        ({"eos_token_id": []}, InputError, "end id"),
        ({"forest": 'S -> "a"'}, InputError, "must be a Forest"),
    ],
)
def test_bad_requests(tiny, options, error, message):
    with pytest.raises(error, match=message):
        tiny.generate("the", **{"forest": Forest("red", Forest.either("cat", "dog"))} | options)


@pytest.mark.slow
def test_real_models_choose_the_fluent_sentence(gpt2, t5):
    subject, verb = Forest.either("A dog", "An dog", "Two dogs"), Forest.either("are", "is", "am")
    forest = Forest(subject, verb, "barking", Forest.attached("."))
    sentences = [f"{s} {v} barking." for s in ("A dog", "An dog", "Two dogs") for v in ("are", "is", "am")]
    check(gpt2.generate("Listen!", forest=forest), exhaustive(gpt2, "Listen!", sentences)[:1])
    assert gpt2.generate("Listen!", ["dogs"], forest=forest).text == " Two dogs are barking."
    german = Forest(
        Forest.either("Der", "Die", "Das"), "Haus ist", Forest.either("klein", "groß"), Forest.attached(".")
    )
    assert t5.generate("translate English to German: The house is small.", forest=german).text == "Das Haus ist klein."
    with pytest.raises(ConstraintError, match="Łódź"):
        t5.generate("x", forest=Forest("in Łódź"))


def test_the_commands(tiny, tiny_folder, tmp_path, capsys):
    rules = tmp_path / "rules"
    rules.write_text('S -> N N\nN -> "cat" | "dog" | "red"')
    flags = ["--model", tiny_folder, "--exclude", "red"]
    assert main(["forest", str(rules), *flags, "--prompt", "the", "--nbest", "9"]) == 0
    expected = exhaustive(tiny, "the", ["cat cat", "cat dog", "dog cat", "dog dog"])
    printed = [(line["text"], line["score"]) for line in map(json.loads, capsys.readouterr().out.splitlines())]
    assert printed == [(text, pytest.approx(score, abs=2e-3)) for text, score in expected]

    (tmp_path / "in.csv").write_text("prompt,include\nthe,\nthe,wine\n")
    job = [
        "generate",
        *flags,
        "--forest",
        str(rules),
        "--input",
        str(tmp_path / "in.csv"),
        "--output",
        str(tmp_path / "o"),
    ]
    assert main(job) == 1
    good, bad = map(json.loads, (tmp_path / "o").read_text().splitlines())
    assert good["text"] == " " + expected[0][0] and "wine" in bad["error"]
    rules.write_text('S -> "cat"')
    assert main(job) == 2 and "forest" in capsys.readouterr().err
