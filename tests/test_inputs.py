"""Audio, language ids, thinking models, and tokenizers of other makes."""

import importlib.resources
import json

import numpy as np
import pytest
import torch
import transformers
from conftest import pretrained
from samples import wordy_model

from neurologic_fast import ConstraintProcessor, Constraints, Decoder, InputError, custom_generate
from support.judge import has, rescore
from support.synthetic import WORDS, byte_level_tokenizer, tiny_model

HUM = (0.1 * np.sin(np.arange(32_000) / 9)).astype(np.float32)
TEMPLATE = (
    "{% for m in messages %}{{ m.content }}{% endfor %}"
    "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% else %}<think>{% endif %}"
)


@pytest.fixture(scope="module")
def whisper():
    return pretrained("openai/whisper-tiny")


@pytest.fixture(scope="module")
def features():
    return transformers.WhisperFeatureExtractor()(HUM, sampling_rate=16_000, return_tensors="pt")["input_features"]


def test_whisper_takes_audio(whisper, features):
    options = {"language": "en", "max_new_tokens": 10, "num_beams": 2}
    out = whisper.generate(HUM, "Kubernetes", ["you", "the"], **options)
    assert has("Kubernetes", out.text) and not has("you", out.text) and not has("the", out.text)
    start = whisper.tokenizer.convert_tokens_to_ids(
        ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    )
    with torch.no_grad():
        logits = whisper.model(features, decoder_input_ids=torch.tensor([start + out.token_ids])).logits[0, 3:-1]
    assert out.token_logprobs == pytest.approx(
        logits.log_softmax(1)[range(len(logits)), out.token_ids].tolist(), abs=1e-3
    )


def test_whisper_through_both_adapters(whisper, features):
    model, tokenizer, options = whisper.model, whisper.tokenizer, {"language": "en", "max_new_tokens": 10}
    plain = model.generate(features, **options)
    assert model.generate(features, custom_generate=custom_generate(tokenizer), **options).tolist() == plain.tolist()
    processor = ConstraintProcessor(Constraints(tokenizer, "Triton"), prompt_length=4, max_new_tokens=10)
    for way in ({"custom_generate": custom_generate(tokenizer, "Triton")}, {"logits_processor": [processor]}):
        assert has("Triton", tokenizer.decode(model.generate(features, **way, **options)[0]))


@pytest.mark.parametrize(
    ("audio", "error", "cause"),
    [
        ("talk.wav", InputError, "array of samples"),
        ({"array": HUM, "sampling_rate": 44_100}, InputError, "44100"),
        (np.stack([HUM, HUM]), InputError, "one channel"),
        (HUM.astype(np.int16), InputError, "floating-point"),
    ],
    ids=["path", "rate", "stereo", "integers"],
)
def test_bad_audio_is_named(whisper, audio, error, cause):
    with pytest.raises(error, match=cause):
        whisper.generate(audio)


@pytest.mark.parametrize("kind", ["mbart", "m2m_100"])
def test_a_language_id_follows_the_start_id(kind):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["deu_Latn", "fra_Latn"]})
    model, german = tiny_model(kind, len(tokenizer), pad_token_id=1), tokenizer.convert_tokens_to_ids("deu_Latn")
    decoder, source = Decoder(model, tokenizer), torch.tensor([tokenizer("the man")["input_ids"]])
    out = decoder.generate("the man", "dog", language="deu_Latn", max_new_tokens=6)
    assert out == decoder.generate("the man", "dog", forced_bos_token_id=german, max_new_tokens=6)
    logits = model(source, decoder_input_ids=torch.tensor([[0, german, *out.token_ids]])).logits[0, 1:-1]
    assert out.logprob == pytest.approx(logits.log_softmax(1)[range(len(logits)), out.token_ids].sum().item(), abs=1e-3)
    with pytest.raises(InputError, match="xx_XX"):
        decoder.generate("the man", language="xx_XX")


@pytest.mark.parametrize("preset", ["auto", "fast"])
def test_only_a_thinking_models_answer_counts(preset):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = TEMPLATE
    model, messages = wordy_model("qwen3", tokenizer, 0), [{"role": "user", "content": "the man"}]
    decoder, options = Decoder(model, tokenizer), {"max_new_tokens": 40, "preset": preset, "hint": False}
    own = decoder.generate(messages, max_new_tokens=20, num_beams=1).reasoning
    word = next(word for word in WORDS if has(word, own))

    out = decoder.generate(messages, word, **options)
    assert has(word, out.reasoning) and out.text[slice(*out.matches[0])].lower() == word and "think" not in out.text
    assert out.logprob == pytest.approx(
        rescore(model, tokenizer("the man<think>")["input_ids"], out.token_ids), abs=1e-2
    )
    assert "".join(decoder.stream(messages, word, **options)) == out.text
    assert not has(word, decoder.generate(messages, exclude=word, **options).text)

    hinted = decoder.generate(messages, word, max_new_tokens=40, preset=preset)
    assert has(word, hinted.text)
    own = rescore(model, tokenizer("the man<think>")["input_ids"], hinted.token_ids)
    assert hinted.logprob == pytest.approx(own, abs=1e-2)

    direct = decoder.generate(messages, word, chat_template_kwargs={"enable_thinking": False}, **options)
    unthinking = tokenizer("the man<think></think>")["input_ids"]
    assert direct.logprob == pytest.approx(rescore(model, unthinking, direct.token_ids), abs=1e-2)
    assert has(word, direct.text) and "think" not in direct.text


def test_a_tekken_tokenizer():
    pytest.importorskip("mistral_common")
    tokenizer = transformers.MistralCommonBackend(
        importlib.resources.files("mistral_common") / "data/tekken_240718.json"
    )
    decoder = Decoder(tiny_model("mistral", len(tokenizer), bos_token_id=1, eos_token_id=2), tokenizer)
    for prompt in ("The man", [{"role": "user", "content": "Hello"}]):
        out = decoder.generate(prompt, ["frisbee", "🦊"], "dog", max_new_tokens=12, num_beams=2)
        assert has("frisbee", out.text) and "🦊" in out.text
        assert out.text.strip() == tokenizer.decode(out.token_ids, skip_special_tokens=True).strip()


@pytest.mark.parametrize("separate", [False, True])
def test_marians_own_tokenizer(tmp_path, separate):
    """It is pure Python over SentencePiece, with one model for each language."""
    import sentencepiece

    pieces = {"</s>": 0, "<unk>": 1, "<pad>": 2}
    for side, words in (("source", WORDS[:12]), ("target", WORDS[12:])):
        with (tmp_path / side).open("wb") as file:
            options = {"vocab_size": 50, "hard_vocab_limit": False, "character_coverage": 1.0, "minloglevel": 2}
            sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(words * 9), model_writer=file, **options)
        trained = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / side))
        pieces = dict(list(pieces.items())[:3]) if separate else pieces
        for index in range(3, len(trained)):
            pieces.setdefault(trained.id_to_piece(index), len(pieces))
        (tmp_path / f"{side}.json").write_text(json.dumps(pieces))
    names = ["source", "target", *["source.json"] * separate, "target.json"]
    tokenizer = transformers.MarianTokenizer(*(str(tmp_path / name) for name in names), separate_vocabs=separate)
    sizes = {"decoder_vocab_size": len(pieces), "share_encoder_decoder_embeddings": False} if separate else {}
    model = tiny_model("marian", len(tokenizer), pad_token_id=2, decoder_start_token_id=2, **sizes)
    out = Decoder(model, tokenizer).generate("the old man", ["straße", "red wine"], "ho", max_new_tokens=30)
    assert has("straße", out.text) and has("red wine", out.text) and not has("ho", out.text)
    assert out.logprob == pytest.approx(rescore(model, tokenizer("the old man")["input_ids"], out.token_ids), abs=1e-3)
