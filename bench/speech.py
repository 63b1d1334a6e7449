"""Rare words in synthesised speech: how many Whisper recovers with a list of them, and how many it invents.

It needs `pip install piper-tts rapidfuzz scipy`. The sentences were written by a language model for this project.
"""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
from huggingface_hub import hf_hub_download

from bench.measure import environment, measured, steady_seconds, table
from neurologic_fast import Decoder

_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_DEV_VOICE, _DEV = "en/en_US/john/medium/en_US-john-medium.onnx", Path(__file__).with_name("speech_dev.txt")
_RATE = 16_000
_NOISE = (0.0, 0.002, 0.05)  # recordings without speech
_SENTENCES = """We moved the whole service to [Kubernetes] last spring.
The doctor put her on [metformin] after the second visit.
Please send the contract to [Siobhan] before noon.
They flew to [Ljubljana] for the weekend.
The dashboard in [Grafana] shows a drop at midnight.
Add a spoon of [gochujang] to the sauce.
His thesis was on the [Kolmogorov] complexity of music.
The patient takes [atorvastatin] every evening.
Our office in [Thiruvananthapuram] opens on Monday.
The model was trained with [PyTorch] on two machines.
Ask [Nguyen] whether the room is free.
She ordered [bruschetta] and a glass of water.
The proxy runs [Traefik] behind the firewall.
We hiked near [Llanberis] in the rain.
The tank holds one [axolotl] and three snails.
Doctor [Okonkwo] will see you now.
The pipeline writes to [Postgres] every hour.
They prescribed [levothyroxine] for the winter.
The ferry to [Tallinn] leaves at nine.
He plays the [theremin] in a small band.
The weather was fine, so we walked home.
Please close the window before you leave.
The meeting has moved to Thursday afternoon.
I bought bread, milk and a dozen eggs.
Her talent for graphs impressed the whole team.
The traffic was terrible this morning.
We post great photos on the notice board.
There are men waiting at the front door.""".splitlines()


def spoken(texts: list[str], name: str) -> list[np.ndarray]:
    from piper import PiperVoice, SynthesisConfig
    from scipy.signal import resample_poly

    weights, config = (hf_hub_download("rhasspy/piper-voices", name + end) for end in ("", ".json"))
    voice = PiperVoice.load(weights, config)
    steady = SynthesisConfig(noise_scale=0, noise_w_scale=0)  # so that every run hears the same
    parts = ([chunk.audio_float_array for chunk in voice.synthesize(text, steady)] for text in texts)
    return [resample_poly(np.concatenate(one), _RATE, voice.config.sample_rate).astype(np.float32) for one in parts]


def word_errors(text: str, reference: str) -> int:
    from rapidfuzz.distance import Levenshtein

    return Levenshtein.distance(*(re.findall(r"\w+", one.lower()) for one in (text, reference)))


def row(name: str, outs: list[str], texts: list[str], words: list[str]) -> dict[str, Any]:
    print(name, *outs, sep="\n  ", file=sys.stderr)
    counts = [
        [len(re.findall(rf"\b{word}\b", one, re.IGNORECASE)) for one in pair]
        for pair in zip(outs, texts, strict=True)
        for word in words
    ]
    recovered, errors = sum(map(min, counts)), sum(map(word_errors, outs, texts))
    return {
        "system": name,
        "recovered": f"{recovered} of {len(words)}",
        "invented": sum(found for found, _ in counts) - recovered,
        "word errors %": 100 * errors / sum(len(text.split()) for text in texts),
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--bias", type=float, nargs="+", default=[8, 16])
    parser.add_argument("--dev", action="store_true", help="the sentences and the voice that the rules were tuned on")
    arguments = parser.parse_args(argv)
    marked = _DEV.read_text(encoding="utf-8").splitlines() if arguments.dev else _SENTENCES
    decoder, texts = Decoder.from_pretrained(arguments.model), [re.sub(r"[][]", "", one) for one in marked]
    audio = spoken(texts, _DEV_VOICE if arguments.dev else _VOICE)
    whole = np.concatenate([part for one in audio for part in (one, np.zeros(_RATE // 3, np.float32))])
    noise = np.random.default_rng(0).normal(size=3 * _RATE).astype(np.float32)
    audio += [level * noise for level in _NOISE]
    texts += [""] * len(_NOISE)
    said = [re.findall(r"\[(.*)]", one) for one in marked] + [[]] * len(_NOISE)
    words, rows = [word for some in said for word in some], []
    lists: dict[str, dict[str, Any]] = {"plain": {}}
    lists |= {f"bias {weight:g}": {"bias": dict.fromkeys(words, weight)} for weight in arguments.bias}

    def run(name: str, recordings: list[np.ndarray], requests: list[dict[str, Any]], references: list[str]) -> None:
        with measured(decoder.model.device) as spent:
            outs = [decoder.generate(a, language="en", **own).text for a, own in zip(recordings, requests, strict=True)]
        rows.append(row(name, outs, references, words) | {"s": steady_seconds(spent, decoder.model.device)})

    for name, request in lists.items():
        run(name, audio, [request] * len(audio), texts)
    run("include", audio, [{"include": some} for some in said], texts)
    for name, request in list(lists.items())[:2]:
        run(f"{name}, as {len(whole) / _RATE:.0f} s of audio", [whole], [request], [" ".join(texts)])
    print(table(rows), json.dumps(environment(decoder.model.device)), sep="\n\n")


if __name__ == "__main__":
    main()
