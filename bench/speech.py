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

from bench.judge import has
from bench.measure import environment, measured, steady_seconds, table
from neurologic_fast import Decoder

_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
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


def spoken(texts: list[str]) -> list[np.ndarray]:
    from piper import PiperVoice, SynthesisConfig
    from scipy.signal import resample_poly

    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", _VOICE + end) for end in ("", ".json")))
    steady = SynthesisConfig(noise_scale=0, noise_w_scale=0)  # so that every run hears the same
    parts = ([chunk.audio_float_array for chunk in voice.synthesize(text, steady)] for text in texts)
    return [resample_poly(np.concatenate(one), 16_000, voice.config.sample_rate).astype(np.float32) for one in parts]


def word_errors(text: str, reference: str) -> int:
    from rapidfuzz.distance import Levenshtein

    return Levenshtein.distance(*(re.findall(r"\w+", one.lower()) for one in (text, reference)))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--bias", type=float, nargs="+", default=[4, 8, 16])
    arguments = parser.parse_args(argv)
    decoder, texts = Decoder.from_pretrained(arguments.model), [re.sub(r"[][]", "", one) for one in _SENTENCES]
    said = [re.findall(r"\[(.*)]", one) for one in _SENTENCES]
    words, audio, rows = [word for some in said for word in some], spoken(texts), []
    systems: dict[str, list[dict[str, Any]]] = {"plain": [{}] * len(texts)}
    systems |= {f"bias {weight:g}": [{"bias": dict.fromkeys(words, weight)}] * len(texts) for weight in arguments.bias}
    systems["include"] = [{"include": some} for some in said]
    for name, requests in systems.items():
        with measured(decoder.model.device) as spent:
            outs = [decoder.generate(one, language="en", **own).text for one, own in zip(audio, requests, strict=True)]
        found = [[word for word in words if has(word, out)] for out in outs]
        recovered = sum(word in some for some, own in zip(found, said, strict=True) for word in own)
        errors = sum(map(word_errors, outs, texts)) / sum(len(text.split()) for text in texts)
        row = {
            "system": name,
            "recovered": f"{recovered} of {len(words)}",
            "invented": sum(map(len, found)) - recovered,
        }
        rows.append(row | {"word errors %": 100 * errors, "s": steady_seconds(spent, decoder.model.device) / len(outs)})
        print(name, *outs, sep="\n  ", file=sys.stderr)
    print(table(rows), json.dumps(environment(decoder.model.device)), sep="\n\n")


if __name__ == "__main__":
    main()
