"""Hot words and long recordings.

grafana.wav is "The dashboard in Grafana shows a drop at midnight.", in Piper's LJSpeech voice.
"""

import wave
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from conftest import pretrained

from neurologic_fast import AtLeast, Decoder, InputError
from neurologic_fast.api.audio import Recording
from neurologic_fast.constraints.vocabulary import Vocabulary
from neurologic_fast.strategies.speech.sounds import likeness, spans
from support.judge import has
from support.synthetic import byte_level_tokenizer, tiny_model

with wave.open(str(Path(__file__).with_name("grafana.wav"))) as _file:
    SPEECH = np.frombuffer(_file.readframes(_file.getnframes()), "<i2").astype(np.float32) / 32768
WORDS = dict.fromkeys(["Grafana", "Kubernetes", "Dropbox", "midwife"], 8)
NOISE = np.random.default_rng(0).normal(0, 0.1, 16_000).astype(np.float32)  # four windows of the random model


@pytest.fixture(scope="module")
def whisper():
    return pretrained("openai/whisper-tiny")


@pytest.fixture(scope="module")
def babbler():
    """A random Whisper with windows of 0.32 s."""
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|startofprev|>", "<|nospeech|>", "<|notimestamps|>"]})
    model = tiny_model("whisper", len(tokenizer))
    model.generation_config.no_timestamps_token_id = len(tokenizer) - 1
    return Decoder(model, tokenizer)


def test_a_hot_word_replaces_what_it_was_misheard_as(whisper):
    out = whisper.generate(SPEECH, bias=WORDS, language="en")
    assert (out.text, out.strategy) == (" The dashboard in Grafana shows a drop at midnight.", "speech")
    features = transformers.WhisperFeatureExtractor()(SPEECH, sampling_rate=16_000, return_tensors="pt").input_features
    start = whisper.tokenizer.convert_tokens_to_ids(
        ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    )
    with torch.no_grad():
        logits = whisper.model(features, decoder_input_ids=torch.tensor([start + out.token_ids])).logits[0, 3:-1]
    assert out.logprob == pytest.approx(logits.log_softmax(1)[range(len(logits)), out.token_ids].sum().item(), abs=1e-2)
    assert out.logprob < -5  # so the model would not have written it untold


def test_a_hot_word_gives_way_to_a_ban(whisper):
    out = whisper.generate(SPEECH, exclude="in Grafana shows", bias=WORDS, language="en")
    assert has("dashboard in", out.text) and not has("Grafana", out.text)


def test_no_bias_invents_a_word_in_silence(whisper):
    out = whisper.generate(np.zeros(32_000, np.float32), bias=dict.fromkeys(WORDS, 50), language="en")
    assert not [word for word in WORDS if has(word, out.text)]


def test_hot_words_in_a_long_recording(whisper):
    audio = np.concatenate([SPEECH, np.zeros(50 * 16_000, np.float32), SPEECH])
    stream = whisper.stream(audio, bias=WORDS, language="en")
    assert list(stream) == [" The dashboard in Grafana shows a drop at midnight."] * 2
    assert stream.result.finish_reason == "stop" and stream.result.token_ids.count(whisper.tokenizer.eos_token_id) == 1


@pytest.mark.parametrize("as_features", [False, True])
def test_windows_end_in_pauses_and_lose_nothing(whisper, as_features):
    loud = np.resize(NOISE, 70 * 16_000)
    for pause in (12, 24, 49):
        loud[pause * 16_000 :][:6400] = 0
    features = torch.from_numpy(loud).view(-1, 160).std(1).expand(80, -1)
    recording = Recording(features if as_features else loud, whisper.model.config)
    assert [cut / (100 if as_features else 16_000) for cut in recording._cuts] == pytest.approx(
        [0, 24.2, 49.2, 70], 0.01
    )
    assert [window.values.shape for window in recording] == [(80, 3000)] * 3


@pytest.mark.parametrize("options", [{}, {"preset": "fast", "num_beams": 3}, {"do_sample": True, "seed": 1}])
def test_constraints_hold_for_the_whole_recording(babbler, options):
    options = options | {"max_new_tokens": 12}
    out = babbler.generate(NOISE, ["dog", AtLeast(2, ["cat", "pets"])], "man", bias={"wall": 3}, **options)
    words = "".join(char if char.isalnum() else " " for char in out.text.lower()).split()
    assert out.satisfied and len(out.token_ids) > 24 and len(out.token_logprobs) == len(out.token_ids)
    assert "dog" in words and words.count("cat") + words.count("pets") >= 2 and "man" not in words


def test_a_ban_holds_across_two_windows(babbler):
    options = {"max_new_tokens": 6, "whole_words": False, "ignore_case": False}
    ids = babbler.generate(NOISE, exclude="zebra", **options).token_ids
    seam = babbler.tokenizer.decode(ids[5:7])
    assert seam not in babbler.generate(NOISE, exclude=seam, **options).text


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"ordered": True}, "ordered does not go with audio of more than 0.32"), ({"num_return_sequences": 2}, "n-best")],
)
def test_what_a_long_recording_cannot_do_is_named(babbler, options, cause):
    with pytest.raises(InputError, match=cause):
        babbler.generate(NOISE, ["dog", "cat"], max_new_tokens=8, **options)


def test_spans_are_whole_words_in_any_script(bpe):
    def texts(text):
        return {span.text.strip() for span in spans(Vocabulary.of(bpe), bpe(text)["input_ids"])}

    assert texts("the zebra, cat. ha") == {"the", "zebra", "cat", "ha", "the zebra", "zebra, cat", "the zebra, cat"}
    assert texts("北海道") == {"北", "海", "道", "北海", "海道", "北海道"}
    assert likeness(["Kibana", "Krzysztof"], [" Christoph", " after", " cabiner"]).argmax(1).tolist() == [2, 0]
