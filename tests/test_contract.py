"""Code that worked with transformers' generate() works with one added argument, or is refused by name."""

import copy
import inspect
import threading

import pytest
import torch
import transformers
from released_configs import released_model
from samples import wordy_model
from test_adapters import EXCLUDE, INCLUDE, check, generate

from neurologic_fast import InputError, custom_generate
from neurologic_fast.integrations.adapters.contract import HONOURED, REFUSED
from support.judge import has, rescore
from support.synthetic import byte_level_tokenizer, tiny_model


@pytest.fixture(scope="module")
def model(bpe):
    return wordy_model("gpt2", bpe, 0)


def test_every_field_and_argument_is_honoured_or_refused():
    fields = {name for name in vars(transformers.GenerationConfig()) if not name.startswith("_")}
    arguments = set(inspect.signature(transformers.GenerationMixin.generate).parameters) - {"self", "kwargs"}
    assert sorted((fields | arguments) - HONOURED - set(REFUSED)) == []


@pytest.mark.parametrize(
    "options",
    [
        {"num_beam_groups": 2, "num_beams": 4, "diversity_penalty": 1.0},
        {"penalty_alpha": 0.6, "top_k": 4},
        {"dola_layers": "high"},
        {"token_healing": True},
        {"output_attentions": True, "return_dict_in_generate": True},
        {"output_hidden_states": True, "return_dict_in_generate": True},
        {"guidance_scale": 2.0, "num_beams": 2},
        {"synced_gpus": True},
        {"token_type_ids": torch.ones(2, 6, dtype=torch.int64)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_is_not_honoured_is_named(bpe, model, options):
    with pytest.raises(InputError, match=next(iter(options))):
        generate(model, bpe, custom_generate=custom_generate(bpe, "dog"), **options)


@pytest.mark.parametrize("kind", ["gpt2", "bart"])
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 2.0, "encoder_repetition_penalty": 1.5},
        {"bad_words_ids": [[14], [270, 14]], "renormalize_logits": True},
        {"exponential_decay_length_penalty": (2, 1.6)},
        {"begin_suppress_tokens": list(range(257, 330)), "suppress_tokens": [14]},
        {"sequence_bias": [[[300], 6.0]], "no_repeat_ngram_size": 2},
        {"min_length": 13, "forced_bos_token_id": 7, "forced_eos_token_id": 0},
        {"prefix_allowed_tokens_fn": lambda row, ids: list(range(260 + 20 * row + len(ids), 335))},
        {"eos_token_id": [0, 14], "pad_token_id": 5},
        {"max_length": 11, "max_new_tokens": None, "use_cache": False},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_honoured_option_gives_transformers_tokens(bpe, kind, beams, options):
    model, options = wordy_model(kind, bpe, 1), options | {"num_beams": beams}
    assert generate(model, bpe, custom_generate=custom_generate(bpe), **options) == generate(model, bpe, **options)


@pytest.mark.parametrize("options", [{"num_beams": 1}, {"num_beams": 4}, {"do_sample": True}], ids=str)
def test_a_forced_start_id_leaves_text(bpe, options):
    model = released_model("bart", len(bpe))
    rows = generate(model, bpe, custom_generate=custom_generate(bpe, INCLUDE, EXCLUDE), max_new_tokens=20, **options)
    assert all(row[0] == 0 and 2 in row for row in rows)
    check(bpe, [row[: row.index(2)] for row in rows])
    assert all(row[1] > 2 for row in generate(model, bpe, custom_generate=custom_generate(bpe, exclude="the")))


def test_force_words_ids_in_both_forms(bpe, model):
    words = [bpe(" red wine")["input_ids"], bpe([" bridge", " river"])["input_ids"]]
    for row in generate(model, bpe, custom_generate=custom_generate(bpe, "dog"), force_words_ids=words, num_beams=4):
        text = bpe.decode(row, skip_special_tokens=True)
        assert has("red wine", text) and has("dog", text) and (has("bridge", text) or has("river", text))
    with pytest.raises(InputError, match="force_words_ids"):
        generate(model, bpe, custom_generate=custom_generate(bpe), force_words_ids=[3, 4])


def test_a_streamer_gets_the_text_and_is_ended(bpe, model):
    inputs, out = bpe("the man", return_tensors="pt"), []
    streamer = transformers.TextIteratorStreamer(bpe, timeout=60)
    options = {"custom_generate": custom_generate(bpe, INCLUDE), "streamer": streamer, "max_new_tokens": 16}
    thread = threading.Thread(target=lambda: out.append(model.generate(**inputs, **options)))
    thread.start()
    text = "".join(streamer)
    thread.join()
    assert text == bpe.decode(out[0][0]) and has("red wine", text)

    streamer = transformers.TextIteratorStreamer(bpe, timeout=5)
    with pytest.raises(InputError):
        model.generate(**inputs, custom_generate=custom_generate(bpe, "dog", "dog"), streamer=streamer)
    assert "".join(streamer) == "the man"


@pytest.mark.parametrize(
    "warper",
    [
        {"min_p": 0.3},
        {"typical_p": 0.5},
        {"epsilon_cutoff": 0.05},
        {"eta_cutoff": 0.05},
        {"top_h": 0.4},
        {"top_p": 0.2},
    ],
    ids=str,
)
def test_no_truncating_warper_hides_a_phrase(bpe, model, warper):
    method = custom_generate(bpe, INCLUDE, EXCLUDE, seed=0)
    check(bpe, generate(model, bpe, custom_generate=method, do_sample=True, num_return_sequences=3, **warper))


def test_a_truncating_warper_truncates(bpe, model):
    sampled = generate(model, bpe, custom_generate=custom_generate(bpe), do_sample=True, min_p=1.0)
    assert sampled == generate(model, bpe)


def test_nucleus_sampling_over_a_large_vocabulary():
    tokenizer = byte_level_tokenizer(pad_to=130_000)
    method = custom_generate(tokenizer, "dog", seed=0)
    options = {"do_sample": True, "top_k": 0, "top_p": 0.9, "max_new_tokens": 4, "num_beams": 4}
    rows = generate(tiny_model("gpt2", len(tokenizer)), tokenizer, custom_generate=method, **options)
    assert all(has("dog", tokenizer.decode(row)) for row in rows)


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
@pytest.mark.parametrize("beams", [1, 3])
def test_scores_serve_compute_transition_scores(bpe, kind, beams):
    model, inputs = wordy_model(kind, bpe, 0), bpe("the old man", return_tensors="pt")
    options = {"num_beams": beams, "num_return_sequences": beams, "max_new_tokens": 8, "output_logits": True}
    method = custom_generate(bpe, "dog")
    out = model.generate(**inputs, custom_generate=method, return_dict_in_generate=True, output_scores=True, **options)
    scores = model.compute_transition_scores(out.sequences, out.scores, out.get("beam_indices"), beams == 1)
    prompt, rows = inputs["input_ids"][0].tolist(), out.sequences[:, -len(out.logits) :].tolist()
    rows = [row[: row.index(0) + 1] if 0 in row else row for row in rows]
    expected = torch.tensor([rescore(model, prompt, row) for row in rows])
    torch.testing.assert_close(scores.sum(1), expected, atol=1e-3, rtol=0)
    if beams > 1:
        torch.testing.assert_close(out.sequences_scores, expected / torch.tensor(list(map(len, rows))))


def test_stop_strings(bpe, model):
    plain = generate(model, bpe, custom_generate=custom_generate(bpe, "dog"), max_new_tokens=30)
    method, stops = custom_generate(bpe, "dog"), {"stop_strings": ["dog"], "tokenizer": bpe}
    rows = generate(model, bpe, custom_generate=method, max_new_tokens=30, **stops)
    assert all(text.endswith("dog") for text in bpe.batch_decode(rows, skip_special_tokens=True)) and rows != plain


def test_through_a_pipeline(bpe, model):
    pipe = transformers.pipeline("text-generation", model, tokenizer=copy.deepcopy(bpe))  # it may set the padding
    options = {"custom_generate": custom_generate(bpe, INCLUDE), "max_new_tokens": 14, "batch_size": 2}
    for (out,) in pipe(["the man", "a"], return_full_text=False, **options):
        assert all(has(phrase, out["generated_text"]) for phrase in INCLUDE)
