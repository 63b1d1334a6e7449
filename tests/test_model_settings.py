"""What a model's config and generation config say is honoured, or refused by name."""

import runpy
import sysconfig
from pathlib import Path

import pytest
import torch
from released_configs import MIXED
from test_models import VOCAB, check_tree

from neurologic_fast import Decoder, ModelError
from support.judge import has, rescore
from support.synthetic import tiny_model

PROMPT = "the old man runs in the park"


def settings(name, free, source):
    """A value that changes the text ``free``."""
    return {
        "bad_words_ids": [free[1:3], free[:3]],
        "sequence_bias": [[free[:2], -9.0], [[source[1]], 2.5]],
        "encoder_repetition_penalty": 30.0,
        "encoder_no_repeat_ngram_size": 1,
        "exponential_decay_length_penalty": (2, 3.0),
    }[name]


@pytest.mark.thin
@pytest.mark.parametrize("kind", ["gpt2", "bart"])
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize(
    "name",
    [
        "bad_words_ids",
        "sequence_bias",
        "encoder_repetition_penalty",
        "encoder_no_repeat_ngram_size",
        "exponential_decay_length_penalty",
    ],
)
def test_a_rule_on_scores_acts_as_in_transformers(bpe, kind, beams, name):
    model, options = tiny_model(kind, len(bpe)), {"max_new_tokens": 8, "num_beams": beams}
    decoder, source = Decoder(model, bpe), bpe(PROMPT)["input_ids"]
    if name == "encoder_no_repeat_ngram_size":  # a random model must be made to copy
        model.generation_config.sequence_bias = [[[source[1]], 20.0]]
    free = decoder.generate(PROMPT, **options).token_ids
    setattr(model.generation_config, name, settings(name, free, source))
    out, stock = decoder.generate(PROMPT, **options), model.generate(torch.tensor([source]), **options)[0].tolist()
    assert out.token_ids != free and "".join(decoder.stream(PROMPT, **options)) == out.text
    assert out.logprob == pytest.approx(rescore(model, source, out.token_ids), abs=1e-3)
    if beams == 1 or name != "encoder_repetition_penalty":  # transformers applies that to its first beam alone
        assert out.token_ids == stock[1 if kind == "bart" else len(source) :]


@pytest.mark.parametrize(
    "options", [{}, {"max_new_tokens": 60}, {"preset": "fast"}, {"num_beams": 2, "max_words": 30}], ids=str
)
def test_such_rules_hold_under_constraints_and_give_way_to_a_required_phrase(bpe, options):
    model, options = tiny_model("gpt2", len(bpe)), {"max_new_tokens": 12} | options
    decoder, (dog,), wine = Decoder(model, bpe), bpe(" dog")["input_ids"], bpe(" red wine")["input_ids"]
    model.generation_config.sequence_bias = [[[dog], 30.0]]
    model.generation_config.bad_words_ids = [[dog, dog], wine]
    out = decoder.generate(PROMPT, "red wine", **options)
    assert out.satisfied and has("red wine", out.text) and out.text.count(" dog") > 1 and "dog dog" not in out.text


@pytest.mark.parametrize(
    ("name", "value"),
    [("min_p", 0.9), ("typical_p", 0.05), ("epsilon_cutoff", 0.05), ("eta_cutoff", 0.9), ("top_h", 0.2)],
)
@pytest.mark.parametrize("options", [{}, {"exclude": "river", "max_new_tokens": 50}], ids=["plain", "bans"])
@pytest.mark.thin
def test_samples_are_drawn_from_the_tokens_that_transformers_keeps(bpe, name, value, options):
    model, sampling = tiny_model("gpt2", len(bpe)), {"do_sample": True, "top_p": 0.9, "temperature": 0.8}
    setattr(model.generation_config, name, value)
    ids = bpe(PROMPT, return_tensors="pt").input_ids
    scores = model.generate(ids, max_new_tokens=1, output_scores=True, return_dict_in_generate=True, **sampling).scores
    kept, options = scores[0][0].isfinite().nonzero().flatten().tolist(), {"max_new_tokens": 1} | options
    out = Decoder(model, bpe).generate(PROMPT, num_return_sequences=8, seed=0, **sampling, **options)
    assert len(kept) < 12 and {one.token_ids[0] for one in out.nbest} <= set(kept)


def test_stop_strings_apply_unless_the_caller_has_some(bpe):
    decoder = Decoder(tiny_model("gpt2", len(bpe)), bpe)
    free = decoder.generate(PROMPT, max_new_tokens=20, exclude="river").text
    decoder.model.generation_config.stop_strings = [stop := next(char for char in free if char.isalpha())]
    assert len(decoder.generate(PROMPT, max_new_tokens=20, exclude="river").text) < len(free)
    assert stop in free and decoder.generate(PROMPT, max_new_tokens=20, exclude="river", stop=[]).text == free


@pytest.mark.parametrize(
    ("name", "value"),
    [("guidance_scale", 1.5), ("penalty_alpha", 0.6), ("token_healing", True), ("sequence_bias", [["dog", 1]])],
)
def test_any_other_field_with_an_effect_is_refused_by_name(bpe, name, value):
    decoder = Decoder(tiny_model("gpt2", len(bpe)), bpe)
    setattr(decoder.model.generation_config, name, value)
    with pytest.raises(ModelError, match=name):
        decoder.generate(PROMPT)
    setattr(decoder.model.generation_config, name, None)
    assert decoder.generate(PROMPT).token_ids


@pytest.mark.parametrize("backend", ["torch", "auto"])
@pytest.mark.parametrize("kind", ["smollm3", "phimoe"])
def test_a_window_that_only_a_mask_has_applies(kind, backend):
    check_tree(tiny_model(kind, VOCAB, **MIXED), 1e-3, backend)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [("llama", "is_causal", False), ("gemma3", "is_causal", False), ("olmoe", "sliding_window", 4)],
)
def test_attention_that_the_cache_cannot_give_is_refused(bpe, kind, name, value):
    with pytest.raises(ModelError, match=name):
        Decoder(tiny_model(kind, len(bpe), **{name: value}), bpe)


@pytest.mark.parametrize("free_threaded", [0, 1])
def test_a_free_threaded_python_builds_without_the_limited_api(monkeypatch, free_threaded):
    given = {}
    monkeypatch.setattr("setuptools.setup", lambda **arguments: given.update(arguments))
    monkeypatch.setitem(sysconfig.get_config_vars(), "Py_GIL_DISABLED", free_threaded)
    runpy.run_path(str(Path(__file__).parents[1] / "setup.py"), run_name="__main__")
    module = given["ext_modules"][0]
    limited = [
        module.py_limited_api,
        given["options"],
        "LIMITED" in str(module.extra_compile_args),
    ]
    assert list(map(bool, limited)) == [not free_threaded] * 3
