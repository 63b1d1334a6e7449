"""A scorer in the search, and the verifier."""

import itertools
import json
import math
import random
import zlib

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from neurologic_fast import Decoder, Forest, InputError, LimitError, ModelError, Verifier
from neurologic_fast.integrations.cli import main
from scripts import train_verifier
from support.judge import has, rescore

NLI = "cross-encoder/nli-MiniLM2-L6-H768"


def erratic(text, complete):
    return -(zlib.crc32(f"{text} {complete}".encode()) % 1000) / 100


class Recorded:
    def __init__(self, verdict=erratic):
        self.verdict, self.calls = verdict, []

    def __call__(self, texts, complete):
        self.calls.append(list(zip(texts, complete, strict=True)))
        return list(map(self.verdict, texts, complete))


SEARCHES = [
    {},
    {"include": ["dog", "stone wall"], "exclude": ["cat"]},
    {"include": ["dog", "stone wall"], "lookahead": "greedy", "lookahead_steps": 2},
    {"do_sample": True, "seed": 1},
]


@pytest.mark.parametrize("search", SEARCHES)
def test_alpha_one_is_ordinary_decoding(tiny, search):
    options, scorer = search | {"num_beams": 4, "max_new_tokens": 9, "num_return_sequences": 2}, Recorded()
    ordinary = tiny.generate("the", **options)
    assert tiny.generate("the", scorer=scorer, alpha=1, **options).nbest == ordinary.nbest and not scorer.calls
    # The same through the scorer's own path, and not so with some weight on it.
    ordinary = tiny.generate("the", preset="fast", **options)
    assert tiny.generate("the", scorer=scorer, alpha=1 - 1e-7, **options).token_ids == ordinary.token_ids
    steered = tiny.generate("the", scorer=scorer, alpha=0.1, **options)
    assert steered.token_ids != ordinary.token_ids and all(has(p, steered.text) for p in search.get("include", ()))


@pytest.mark.parametrize("every", [1, 2, 3, 0])
def test_the_search_equals_a_plain_one(tiny, every):
    """Beam search written out, on outputs of one length."""
    alpha, ids, beams = 0.3, tiny.tokenizer("the")["input_ids"], [([], 0.0, 0.0)]

    def text(tokens):
        return tiny.tokenizer.decode(tokens, skip_special_tokens=True)

    def score(beam):
        return alpha * beam[1] + (1 - alpha) * beam[2]

    for step in range(1, 6):
        grown = []
        for tokens, logprob, verdict in beams:
            top = tiny.model(torch.tensor([ids + tokens])).logits[0, -1].log_softmax(0).topk(6)
            for value, token in zip(top.values.tolist(), top.indices.tolist(), strict=True):
                asked = every and step % every == 0
                now = erratic(text([*tokens, token]), step == 5) if asked else verdict
                grown.append(([*tokens, token], logprob + value, now))
        beams = sorted(grown, key=score, reverse=True)[:3]
    best = max(((tokens, logprob, erratic(text(tokens), True)) for tokens, logprob, _ in beams), key=score)

    scorer, options = Recorded(), {"num_beams": 3, "max_new_tokens": 5, "eos_token_id": [], "length_penalty": 0.0}
    out = tiny.generate("the", scorer=scorer, alpha=alpha, scorer_every=every, **options)
    assert out.token_ids == best[0] and (out.logprob, out.verdict) == pytest.approx(best[1:], abs=1e-3)
    assert out.score == pytest.approx(score(best), abs=1e-3)
    assert len(scorer.calls) == {1: 5, 2: 3, 3: 2, 0: 1}[every]


@pytest.mark.parametrize("alpha", [0.0, 0.4])
def test_with_a_forest_the_best_mixed_score_wins(tiny, alpha):
    words, tokenizer = ["cat", "dog", "old stone"], tiny.tokenizer

    def score(text):
        logprob = rescore(tiny.model, tokenizer("the")["input_ids"], [*tokenizer(text)["input_ids"], 0])
        return alpha * logprob + (1 - alpha) * erratic(text, True)

    best = max((f" {a} {b}" for a, b in itertools.product(words, words)), key=score)
    out = tiny.generate("the", forest=Forest(*[Forest.either(*words)] * 2), scorer=Recorded(), alpha=alpha)
    assert (out.text, out.score) == (best, pytest.approx(score(best), abs=1e-3))


def test_a_margin_judges_only_the_close_rivals(tiny):
    request = {"prompt": "the", "forest": Forest(*[Forest.either("cat", "dog", "old stone", "")] * 2)}
    ranked = tiny.generate(**request, num_return_sequences=20).nbest
    for contenders in (1, 2, 5):
        margin, scorer = ranked[0].score - (ranked[contenders - 1].score + ranked[contenders].score) / 2, Recorded()
        out = tiny.generate(**request, scorer=scorer, alpha=0.1, scorer_every=0, scorer_margin=margin)
        best = max(ranked[:contenders], key=lambda one: 0.1 * one.logprob + 0.9 * erratic(one.text, True))
        assert out.text == best.text and (out.verdict is None) == (contenders == 1)
        assert scorer.calls == [[(one.text, True) for one in ranked[:contenders]]] * (contenders > 1)


def test_pruned_lookahead_changes_nothing(tiny, monkeypatch):
    request = SEARCHES[2] | {"scorer": Recorded(), "num_beams": 3, "max_new_tokens": 10, "lookahead_weight": 1.0}
    pruned = tiny.generate("the", **request)
    monkeypatch.setattr(
        "neurologic_fast.search.ranking.Ranking.threshold", lambda _, bound: torch.full_like(bound, -math.inf)
    )
    assert tiny.generate("the", **request).token_ids == pruned.token_ids


def test_a_scorer_cannot_break_a_promise(tiny):
    def contrary(text, _):
        return -math.inf if "dog" in text else 0.0 if "cat" in text else -9.0

    out = tiny.generate("the", ["dog"], ["cat"], scorer=Recorded(contrary), alpha=0, max_new_tokens=6, num_beams=3)
    assert out.satisfied and has("dog", out.text) and not has("cat", out.text) and math.isfinite(out.score)


def test_batches_openers_and_kernels(tiny, device):
    scorer, options = Recorded(), {"num_beams": 2, "max_new_tokens": 3}
    requests = [{"prompt": "the", "scorer": Recorded()}, {"prompt": "the"}, {"prompt": "a", "scorer": Recorded()}]
    requests.append({"prompt": "", "openers": ["old man"], "scorer": scorer})
    alone = [tiny.generate(**request, **options).token_ids for request in requests]
    assert [out.token_ids for out in tiny.generate_batch(requests, **options)] == alone
    assert all(text.startswith("old man") for call in scorer.calls for text, _ in call)
    assert (
        Decoder(tiny.model.to(device), tiny.tokenizer, "triton").generate(**requests[0], **options).token_ids
        == alone[0]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scorer": "nli"}, "must be a function"),
        ({"scorer": lambda texts, _: [0.0]}, "returned the shape"),
        ({"scorer": lambda texts, _: texts}, "a number for each"),
        ({"scorer": lambda texts, _: None}, "a number for each"),
        ({"scorer": lambda texts, _: [math.nan] * len(texts)}, "returned nan"),
        ({"scorer": Recorded(), "alpha": 1.5}, "between 0 and 1"),
        ({"scorer": Recorded(), "scorer_every": -1}, "scorer_every"),
        ({"scorer": Recorded(), "scorer_margin": 1.0}, "needs scorer_every=0"),
    ],
)
def test_bad_scorers(tiny, options, message):
    with pytest.raises(InputError, match=message):
        tiny.generate("the", **options)


def classifier(bpe, labels):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 16}
    config = AutoConfig.for_model(
        "bert", vocab_size=len(bpe), max_position_embeddings=66, initializer_range=0.5, **sizes,
        id2label=dict(enumerate(labels)),
    )  # fmt: skip
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_config(config)


def test_the_verifier_reads_the_right_label_and_all_evidence(bpe, tiny):
    model = classifier(bpe, ["contradiction", "ENTAILMENT", "neutral"])
    verifier = Verifier(model, bpe)
    said = verifier.scorer("a man", ["the dog", "the cat"])([" runs", " sits on the old wall"], [True, False])
    assert model.training  # as it was
    for value, claim in zip(said, ["a man runs.", "a man sits on the old wall"], strict=True):
        logits = model.eval()(**bpe("the dog the cat", claim, return_tensors="pt")).logits[0]
        assert float(value) == pytest.approx(logits.log_softmax(0)[1].item(), abs=1e-4)

    read = []
    model.register_forward_pre_hook(lambda _, __, kw: read.extend(bpe.batch_decode(kw["input_ids"])), with_kwargs=True)
    assert verifier.scorer("a man", ["the dog " * 100, "red wine"])(["runs"], [True]).shape == (1,)
    assert len(read) > 3 and "red wine" in read[-1] and all("a man runs." in window for window in read)

    for make, error, message in [
        (lambda: verifier.scorer("q", ["a"] * 6), LimitError, "passages is 6"),
        (lambda: verifier.scorer("q", [" "]), InputError, "needs evidence"),
        (lambda: verifier.scorer("q", [3]), InputError, "list of passages"),
        (lambda: verifier.scorer("the dog " * 40, "a"), LimitError, "no room for evidence"),
        (lambda: tiny.generate("the", scorer=verifier), InputError, "A Verifier makes one"),
        (lambda: Verifier(classifier(bpe, "xyz"), bpe), ModelError, "Name the label"),
        (lambda: Verifier(model, bpe, "true"), ModelError, "no label 'true'"),
        (lambda: Verifier(tiny.model, bpe), ModelError, "sequence-classification"),
    ]:
        with pytest.raises(error, match=message):
            make()


def test_evidence_changes_a_real_answer(gpt2):
    verifier = Verifier.from_pretrained(NLI)
    prompt, options = "Anna's favourite animal is the", {"max_new_tokens": 1, "tokens_per_beam": 40}
    for pet in ("cat", "horse"):
        assert pet not in gpt2.generate(prompt, **options).text
        scorer = verifier.scorer(prompt, f"Of all animals, Anna likes the {pet} best.")
        assert gpt2.generate(prompt, scorer=scorer, **options).text == f" {pet}"


def test_training_uses_partial_answers():
    triple = train_verifier.Triple("Who?", "Bo Li met Ann Mary Day in Rome.", "Ann Mary Day")
    made = [case for seed in range(300) for case in train_verifier.cases(triple, random.Random(seed))]
    right, wrong = ({case.claim for case in made if case.right is good} for good in (True, False))
    assert right == {"Who? Ann", "Who? Ann Mary", "Who? Ann Mary Day", "Who? Ann Mary Day."} and not right & wrong
    assert {"Who? Bo", "Who? Bo Li.", "Who? Ann Mary.", "Who? Ann Mary Day in."} < wrong


def test_training_and_the_command_line(bpe, tiny, tiny_folder, tmp_path, capsys):
    base, trained, triples = tmp_path / "base", tmp_path / "trained", tmp_path / "triples.jsonl"
    classifier(bpe, ["score"]).save_pretrained(base)
    bpe.save_pretrained(base)
    rows = [{"question": "the pet", "evidence": ["the dog runs"], "answer": answer} for answer in ("yes", "old cat")]
    triples.write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = [str(triples), "--model", str(base), "--output", str(trained), "--device", "cpu"]
    train_verifier.main([*flags, "--steps", "100"])
    with pytest.raises(SystemExit, match="not empty"):
        train_verifier.main(flags)
    scorers = [Verifier.from_pretrained(name).scorer("the pet", "the dog runs") for name in (base, trained)]
    before, after = (scorer(["yes", "no"], [True, True]).exp() for scorer in scorers)
    assert after[0] * (1 - after[1]) > before[0] * (1 - before[1])  # the chance of judging both rightly

    search = ["generate", "--model", tiny_folder, "--num-beams", "2", "--max-new-tokens", "4"]
    verified = [*search, "--verifier", str(trained), "--alpha", "0.1"]
    expected = tiny.generate("the pet", scorer=scorers[1], alpha=0.1, num_beams=2, max_new_tokens=4)
    capsys.readouterr()
    assert main([*verified, "--prompt", "the pet", "--evidence", "the dog runs", "--json"]) == 0
    one = json.loads(capsys.readouterr().out)
    assert (one["text"], one["verdict"]) == (expected.text, pytest.approx(expected.verdict, abs=1e-4))
    (tmp_path / "in.csv").write_text('prompt,evidence\nthe pet,"[""the dog"", ""runs""]"\nthe pet,\n')
    assert main([*verified, "--input", str(tmp_path / "in.csv"), "--output", str(tmp_path / "out")]) == 1
    good, bad = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert good["verdict"] == pytest.approx(one["verdict"], abs=1e-4) and "needs evidence" in bad["error"]
    assert main([*search, "--prompt", "a", "--evidence", "b"]) == 2 and "needs --verifier" in capsys.readouterr().err
    assert main([*search, "--prompt", "a", "--evidence", "b", "--verifier", tiny_folder]) == 2
    assert "not a sequence-classification model" in capsys.readouterr().err
