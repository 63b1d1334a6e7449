"""Requests as the users of other decoders and of chat APIs write them."""

import itertools
import random

import pytest
from samples import random_request, wordy_model

from neurologic_fast import Constraints, Decoder, InputError, LimitError, Not
from neurologic_fast.search.stops import safe_end
from support.judge import has, rescore
from support.synthetic import byte_level_tokenizer, tiny_model

TURN = "<|turn|>"
TEMPLATE = (
    "{% for m in messages %}{{ m.role + ': ' + m.content + '<|turn|>' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.fixture(scope="module")
def words():
    """Each of the first twelve WORDS is one token."""
    tokenizer = byte_level_tokenizer(500)
    tokenizer.add_special_tokens({"extra_special_tokens": [TURN]})
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def scripted(tokenizer, *texts, kind="gpt2"):
    """A decoder whose model follows each token of these texts with the next one. Earlier texts are likelier."""
    model, follows = tiny_model(kind, len(tokenizer)), {}
    for rank, text in enumerate(texts):
        ids = tokenizer(text)["input_ids"]
        for last, token in itertools.pairwise(ids):
            follows.setdefault(last, {}).setdefault(token, 40 - 5 * rank)
    seen = []

    def steer(_, __, logits):
        for row, last in zip(logits.view(-1, logits.shape[-1]), seen[-1].flatten().tolist(), strict=False):
            for token, gain in follows.get(last, {}).items():
                row[token] = gain

    embedding = model.get_decoder().get_input_embeddings() if kind != "gpt2" else model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model.get_output_embeddings().register_forward_hook(steer)
    return Decoder(model, tokenizer, "torch")


@pytest.mark.parametrize("preset", ["auto", "fast", "paper"])
@pytest.mark.parametrize("sampled", [None, True])
def test_temperature_zero_is_greedy(tiny, preset, sampled):
    options = {"max_new_tokens": 8, "preset": preset, "lookahead_steps": 0}
    greedy = tiny.generate("the man", num_beams=1, **options)
    assert tiny.generate("the man", temperature=0, do_sample=sampled, **options) == greedy
    searched = tiny.generate("the man", "dog", **options)
    assert tiny.generate("the man", "dog", temperature=0.0, do_sample=sampled, **options) == searched


@pytest.mark.parametrize("stop", [" cat pets", "at p", " pets", "et", ["zebra", "cat pets stone", " pets"]])
@pytest.mark.parametrize("request_", [{}, {"exclude": "dog", "max_new_tokens": 60}, {"preset": "fast"}])
def test_a_stop_string_can_be_left_out(words, stop, request_):
    decoder, whole = scripted(words, "the old cat pets stone"), " old cat pets"
    kept = decoder.generate("the", stop=stop, **request_)
    out = decoder.generate("the", stop=stop, include_stop=False, **request_)
    assert (kept.text, out.token_ids, out.finish_reason) == (whole, kept.token_ids, "stop")
    assert out.text == whole[: whole.index(stop if isinstance(stop, str) else stop[-1])]
    assert "".join(decoder.stream("the", stop=stop, include_stop=False, **request_)) == out.text


def test_a_stream_holds_back_only_what_may_begin_a_stop_string(words):
    decoder = scripted(words, "the old cat pets stone a wall")
    pieces = list(decoder.stream("the", stop=["cat dog", " wall."], include_stop=False, max_new_tokens=6))
    assert pieces[:3] == [" old", " ", "cat pets"] and "".join(pieces) == " old cat pets stone a wall"


def test_leaving_out_a_stop_string_breaks_no_constraint(words):
    def end(text, start, **formula):
        return text[: safe_end(text, start, Constraints(words, **formula).__wrapped__, "e")]

    assert end(" Acme Inc.\n", 9, include="Inc.") == " Acme Inc."
    assert end(" Acme Inc.\n", 9, include="Inc") == " Acme Inc"
    assert end(" a catEND", 6, exclude="cat") == " a catEND"
    assert end(" a catEND", 6, clauses=[[Not("cat"), "dog"]]) == " a catEND"
    assert end(" a catEND", 6, exclude="dog") == " a cat"


@pytest.mark.parametrize("preset", ["auto", "fast"])
def test_streams_without_their_stop_strings_equal_the_result(tokenizer, preset):
    decoder, rng, cut = Decoder(wordy_model("gpt2", tokenizer, 1), tokenizer), random.Random(0), 0
    for limit, clauses in itertools.product((12, 60), (0, 1)):
        request = random_request(rng) | {"max_new_tokens": limit, "preset": preset, "do_sample": True, "seed": 7}
        request["include"] = request["include"][:clauses]
        request["stop"] = [".", decoder.generate(**request).text[-6:][:4] or "a"]
        out = decoder.generate(**request, include_stop=False)
        assert "".join(decoder.stream(**request, include_stop=False)) == out.text
        assert out.satisfied == all(any(has(one, out.text) for one in clause) for clause in request["include"])
        cut += out.text != decoder.generate(**request).text
    assert cut


@pytest.mark.parametrize("request_", [{}, {"exclude": "dog"}, {"include": "old"}, {"preset": "fast", "include": "old"}])
@pytest.mark.parametrize("stop", [TURN, f"\n{TURN}user"])
def test_a_special_token_is_a_stop_string(words, stop, request_):
    decoder = scripted(words, f"the old cat{TURN} pets stone a wall")
    out = decoder.generate("the", stop=stop, max_new_tokens=7, **request_)
    assert (out.text, out.finish_reason) == (" old cat", "stop")


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
@pytest.mark.parametrize(
    "options", [{}, {"repetition_penalty": 1.5}, {"num_beams": 3, "num_return_sequences": 3}], ids=str
)
def test_begin_suppress_tokens_act_as_in_transformers(bpe, kind, options):
    model, options = tiny_model(kind, len(bpe)), options | {"max_new_tokens": 5}
    free = Decoder(model, bpe).generate("the man", **options)
    model.generation_config.begin_suppress_tokens = [one.token_ids[0] for one in free.nbest]
    decoder, prompt = Decoder(model, bpe), bpe("the man", return_tensors="pt").input_ids
    out, stock = decoder.generate("the man", **options), model.generate(prompt, **options)[:, -5:].tolist()
    assert [one.token_ids for one in out.nbest] == stock and out.token_ids != free.token_ids
    assert out.logprob == pytest.approx(rescore(model, prompt[0].tolist(), out.token_ids), abs=1e-3)
    assert "".join(decoder.stream("the man", **options)) == out.text


@pytest.mark.parametrize("options", [{}, {"max_new_tokens": 60}, {"preset": "fast"}], ids=str)
def test_begin_suppress_tokens_hold_under_constraints_and_only_at_first(words, options):
    decoder, options = scripted(words, "the old cat pets.", "the stone old"), options | {"stop": "."}
    decoder.model.generation_config.begin_suppress_tokens = words(" old")["input_ids"]
    out = decoder.generate("the", "pets", **options)
    assert out.text == "".join(decoder.stream("the", "pets", **options)) == " stone old cat pets."


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"include": "old"}, {"preset": "fast"}], ids=str)
def test_a_special_token_hides_no_banned_word(words, options):
    """Without the token, the banned word and the next would be glued into one."""
    decoder = scripted(words, f"the old cat{TURN}A dog.", "the old man.")
    assert decoder.generate("the", stop=".", num_beams=1).text == " old catA dog."
    out = decoder.generate("the", exclude="cat", stop=".", max_new_tokens=8, **options)
    assert not has("cat", words.decode(out.token_ids).replace(TURN, " "))


def test_content_in_parts_is_its_text(words):
    decoder = Decoder(tiny_model("gpt2", len(words)), words)

    def reply(content):
        return decoder.generate([{"role": "user", "content": content}], "dog", max_new_tokens=8)

    def parts(*texts):
        return [{"type": "text", "text": text} for text in texts]

    assert reply(parts("the man")) == reply(parts("the ", "man")) == reply("the man")
    assert reply(parts("the", "man")) == reply("the\nman") != reply("the man")
    with pytest.raises(InputError, match=r"only parts of text.*image_url"):
        reply([*parts("the"), {"type": "image_url", "image_url": {"url": "cat.png"}}])


def test_a_last_message_of_the_assistant_is_continued_on_request(words):
    decoder = Decoder(tiny_model("gpt2", len(words)), words)
    messages = [{"role": "user", "content": "ha"}, {"role": "assistant", "content": "the"}]
    text, options = f"user: ha{TURN}assistant: the", {"max_new_tokens": 6}
    assert decoder.generate(messages, **options) == decoder.generate(f"{text}{TURN}assistant:", **options)
    continued = decoder.generate(messages, chat_template_kwargs={"continue_final_message": True}, **options)
    assert continued == decoder.generate(text, **options)


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
@pytest.mark.parametrize("role", [None, "user", "system"])
def test_a_huge_prompt_is_refused_from_its_start(words, monkeypatch, kind, role):
    decoder, read = Decoder(tiny_model(kind, len(words)), words), []
    call, text = type(words).__call__, "the old man " * 200_000

    def counted(self, text=None, **options):
        read.append(len(text or ""))
        return call(self, text, **options)

    monkeypatch.setattr(type(words), "__call__", counted)
    with pytest.raises(LimitError, match=r"2,400,0\d\d characters do not fit"):
        decoder.generate([{"role": role, "content": text}] if role else text, "dog")
    assert 0 < sum(read) < 50_000


def test_a_prompt_of_few_long_tokens_is_not_refused():
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(["=" * 100])
    assert Decoder(tiny_model("gpt2", len(tokenizer)), tokenizer).generate("=" * 9000, max_new_tokens=2).token_ids
