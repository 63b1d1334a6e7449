"""Mixed requests for a server with a tiny model, of which a third disconnect or are malformed, and costly ones."""

import asyncio
import collections
import json
import random
from typing import Any

from neurologic_fast import Decoder

from .http_client import CHAT, TEXT, ask, posted
from .synthetic import WORDS, byte_level_tokenizer, tiny_model

_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
_SYSTEMS = [" ".join(random.Random(seed).choices(WORDS, k=20 + 30 * seed)) for seed in range(4)]
_OPTIONS: list[dict[str, Any]] = [
    {},
    {"exclude": ["the", "a"]},
    {"include": ["red wine", ["dog", "cat"]]},
    {"include": ["park"], "stop": ["."]},
    {"include": ["river"], "preset": "fast", "num_beams": 3},
    {"include": ["old stone", "bridge", "🦊"], "preset": "fast", "num_beams": 2, "max_new_tokens": 3},  # a repair
    {"do_sample": True, "top_k": 50, "temperature": 0.8, "num_return_sequences": 2},
    {"do_sample": True, "top_k": 50, "exclude": ["man"], "bias": {"ball": 3}},
]
_MALFORMED: list[dict[str, Any]] = [
    {"include": ["dog"], "exclude": ["dog"]},
    {"num_beams": 0},
    {"tools": [{"type": "function"}]},
    {"max_new_tokens": 10_000},
    {"include": [[[{}]]]},
    {"glossary": "terms.csv"},
]
COSTLY: dict[str, dict[str, Any]] = {
    "an ambiguous grammar": {"grammar": "start: s\ns: s s | s s s | /[a-z ]/", "min_tokens": 60, "max_tokens": 60},
    "20 large bans": {"exclude": [{"regex": f"(?:.?){{4000}}zq{number}"} for number in range(20)], "max_tokens": 60},
}


def save_tiny_chat_model(folder: str) -> None:
    tokenizer = byte_level_tokenizer()
    tokenizer.chat_template = _TEMPLATE
    tiny_model("llama", len(tokenizer), max_position_embeddings=4096).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _request(rng: random.Random) -> tuple[Any, dict[str, Any]]:
    prompt: Any = " ".join(rng.choices(WORDS, k=rng.randint(1, 12)))
    if rng.random() < 0.7:
        prompt = [{"role": "system", "content": rng.choice(_SYSTEMS)}, {"role": "user", "content": prompt}]
    return prompt, {"max_new_tokens": rng.randint(8, 20), "seed": rng.randrange(1000)} | rng.choice(_OPTIONS)


async def soak(port: int, decoder: Decoder, seeds: range, clients: int) -> collections.Counter[str]:
    """How many requests came to each end. ``decoder`` has the server's model, and runs each one alone afterwards."""
    ends, answered, waiting = collections.Counter[str](), [], iter(seeds)

    async def client() -> None:
        for seed in waiting:
            rng = random.Random(seed)
            prompt, options = _request(rng)
            route, name = (TEXT, "prompt") if isinstance(prompt, str) else (CHAT, "messages")
            body = {name: prompt, "stream": rng.random() < 0.5, **options}
            if seed % 6 == 0:
                async with posted(port, route, body | {"min_new_tokens": 40, "max_new_tokens": 2000}):
                    await asyncio.sleep(rng.random() ** 3)
                ends["left"] += 1
            elif seed % 6 == 1:
                bad = json.dumps(body).encode()[:-5] if rng.random() < 0.2 else body | rng.choice(_MALFORMED)
                ends["refused" if (await ask(port, route, bad)).status == 400 else "NOT REFUSED"] += 1
            else:
                answered.append((prompt, options, await ask(port, route, body)))

    await asyncio.gather(*(client() for _ in range(clients)))
    for prompt, options, answer in answered:
        alone = [one.text for one in decoder.generate(prompt, **options, include_stop=False).nbest]
        ends["as alone" if (answer.status, answer.texts) == (200, alone) else "NOT AS ALONE"] += 1
    return ends
