"""The ways in for other decoders."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from samples import wordy_model
from transformers import StoppingCriteria

from neurologic_fast import ConstraintProcessor, Constraints, Decoder, InputError, custom_generate
from support.judge import has

PROMPTS = ["the old man runs", "a"]
INCLUDE, EXCLUDE = ["red wine", "dog", "🦊"], ["the", "a", "dog red", "wine dog"]


def generate(model, tokenizer, /, **options):
    """The new tokens of each row, for two prompts of different lengths."""
    side = "right" if model.config.is_encoder_decoder else "left"
    inputs = tokenizer(PROMPTS, return_tensors="pt", padding=True, padding_side=side)
    ids = model.generate(
        inputs["input_ids"], attention_mask=inputs["attention_mask"], **{"max_new_tokens": 14} | options
    )
    return ids[:, 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1] :].tolist()


def check(tokenizer, rows):
    for row in rows:
        text = tokenizer.decode(row, skip_special_tokens=True)
        assert all(has(phrase, text) for phrase in INCLUDE), text
        assert not any(has(phrase, text, "x") for phrase in EXCLUDE), text


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_custom_generate_equals_the_decoder(bpe, kind):
    model = wordy_model(kind, bpe, 0)
    shared = {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 1.0, "no_repeat_ngram_size": 2}
    method = custom_generate(bpe, INCLUDE, "the", lookahead="greedy", lookahead_steps=2)
    rows = generate(model, bpe, custom_generate=method, **shared)
    options = {"include": INCLUDE, "exclude": "the", "lookahead": "greedy", "lookahead_steps": 2, **shared}
    results = Decoder(model, bpe).generate_batch([{"prompt": p} for p in PROMPTS], max_new_tokens=14, **options)
    expected = [one.token_ids for result in results for one in result.nbest]
    assert rows == [ids + [0] * (len(rows[0]) - len(ids)) for ids in expected]


@pytest.mark.parametrize("kind", ["llama", "bart"])
def test_without_constraints_the_callers_processors_give_transformers_result(bpe, kind):
    model = wordy_model(kind, bpe, 1)
    options = {"num_beams": 3, "repetition_penalty": 1.7, "min_new_tokens": 6, "forced_eos_token_id": 0}
    expected = generate(model, bpe, **options)
    assert generate(model, bpe, custom_generate=custom_generate(bpe), **options) == expected
    assert generate(model, bpe, num_beams=3) != expected


def test_custom_generate_honours_processors_and_criteria(bpe):
    model, method = wordy_model("gpt2", bpe, 0), custom_generate(bpe, INCLUDE, EXCLUDE)
    plain = generate(model, bpe, custom_generate=method, num_beams=4, max_new_tokens=24)
    needed = bpe(" ".join(["", *INCLUDE]))["input_ids"]
    favourite = next(token for token in plain[0] if token not in [0, *needed])

    class AfterFox(StoppingCriteria):
        def __call__(self, input_ids, scores, **kwargs):
            return input_ids[:, -1] == needed[-1]

    rows = generate(model, bpe, custom_generate=method, num_beams=4, max_new_tokens=24, suppress_tokens=[favourite])
    assert favourite not in rows[0]
    check(bpe, rows)
    rows = generate(model, bpe, custom_generate=method, num_beams=4, max_new_tokens=24, stopping_criteria=[AfterFox()])
    assert all(not any(row[row.index(needed[-1]) + 1 :]) for row in rows)
    check(bpe, rows)


def test_a_forced_end_id_leaves_room_for_the_phrases(bpe):
    model, method = wordy_model("bart", bpe, 0), custom_generate(bpe, INCLUDE, partial_weight=0)
    for row in generate(model, bpe, custom_generate=method, forced_eos_token_id=0):
        assert all(has(phrase, bpe.decode(row)) for phrase in INCLUDE) and row[-1] == 0


def test_custom_generate_samples(bpe):
    model, method = wordy_model("gpt2", bpe, 0), custom_generate(bpe, INCLUDE, EXCLUDE, seed=0)
    rows = generate(model, bpe, custom_generate=method, do_sample=True, top_k=3, num_return_sequences=2)
    check(bpe, rows)
    assert len({tuple(row) for row in rows}) == 4


def test_custom_generate_says_what_it_cannot_do(bpe):
    model = wordy_model("gpt2", bpe, 0)
    with pytest.warns(UserWarning, match="red wine"):
        generate(model, bpe, custom_generate=custom_generate(bpe, "red wine"), max_new_tokens=1)
    with pytest.raises(InputError, match="go to generate"):
        custom_generate(bpe, num_beams=3)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 5, "num_return_sequences": 5}, {"do_sample": True, "top_k": 5, "num_return_sequences": 8}],
    ids=str,
)
@pytest.mark.parametrize("boost", [0, 8])
@pytest.mark.thin
def test_the_processor_enforces_constraints_in_transformers_loops(tokenizer, options, boost):
    width = len(tokenizer(PROMPTS[0])["input_ids"])
    constraints = Constraints(tokenizer, INCLUDE, EXCLUDE)
    processor = ConstraintProcessor(constraints, prompt_length=width, max_new_tokens=20, boost=boost)
    torch.manual_seed(0)
    model = wordy_model("llama", tokenizer, 0)
    for row in generate(model, tokenizer, logits_processor=[processor], max_new_tokens=20, **options):
        check(tokenizer, [tokenizer("x")["input_ids"] + row])  # after a word, so that a first space is kept


def test_the_processor_follows_rows_that_change_places(bpe):
    def make():
        each = [Constraints(bpe, exclude="red wine"), Constraints(bpe, exclude="the man")]
        return ConstraintProcessor(each, prompt_length=1, max_new_tokens=9)

    red, the = bpe("a red")["input_ids"], bpe("a the")["input_ids"]
    wine, (man,) = bpe(" wine")["input_ids"], bpe(" man")["input_ids"]
    rows = [red + wine[:-1], the[:1] * (len(red + wine) - 1 - len(the)) + the]
    processor, scores = make(), torch.zeros(4, len(bpe))
    for length in range(1, len(rows[0]) + 1):
        rows.reverse()
        ids = torch.tensor(rows * 2)[:, :length]
        masked = processor(ids, scores)
        assert torch.equal(masked, make()(ids, scores))
    first = int(rows[0] != red + wine[:-1])
    assert masked[:, wine[-1]].isinf().nonzero().tolist() == [[first]]
    assert masked[:, man].isinf().nonzero().tolist() == [[3 - first]]


@pytest.mark.parametrize("name", ["custom_generate", "logits_processor", "own_decoder", "particle_filter"])
def test_the_examples_keep_their_constraints(name, capsys):
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))
    text = capsys.readouterr().out
    assert has("frisbee", text) and (has("catch", text) or has("caught", text)) and not has("dog", text)


def test_the_code_in_the_manual_keeps_its_constraints(gpt2):
    page = (Path(__file__).parents[1] / "docs" / "back-end.md").read_text(encoding="utf-8")
    blocks, inputs = re.findall(r"```python\n(.*?)```", page, re.DOTALL), gpt2.tokenizer("The man", return_tensors="pt")
    assert len(blocks) == 3
    for block in blocks:
        exec(block, names := {"model": gpt2.model, "tokenizer": gpt2.tokenizer, "inputs": inputs})
        text = gpt2.tokenizer.decode(names["ids"][0])
        assert has("frisbee", text) and not has("dog", text)
