"""What a server does with the GPU path, each against the torch references. They raise AssertionError."""

import asyncio
from typing import Any

import torch

from neurologic_fast import Decoder, Result
from neurologic_fast.api.decoder import session_of
from support.hybrid_models import hybrid_model
from support.judge import rescore
from support.synthetic import WORDS, byte_level_tokenizer, tiny_model
from support.variants import recorded, varied_requests


class Serving:
    def __init__(self, device: torch.device, tiny: bool) -> None:
        self._tokenizer, self._tiny, self._on_gpu = byte_level_tokenizer(), tiny, device.type == "cuda"
        self._model = tiny_model("llama", len(self._tokenizer), max_position_embeddings=1024).to(device)
        self._kernels, self._reference = (Decoder(self._model, self._tokenizer, name) for name in ("triton", "torch"))
        self._tokens = 3 if tiny else 60

    def warm_up(self) -> None:
        """In the interpreter it would take an hour, so there the kernels are only counted."""
        with recorded(dry=not self._on_gpu) as launches:
            decoder = Decoder(self._model, self._tokenizer, "triton")
            decoder.warm_up()
            graphs = session_of(decoder).engine.runner.graphs
            variants, captured = set(launches), dict(graphs.captured if graphs else {})
            for request in varied_requests(50 if self._on_gpu else 1, longest=60):
                decoder.generate(**request)
        if self._on_gpu:
            assert set(launches) == variants, set(launches) - variants
            assert graphs and captured and graphs.captured == captured, "a request captured a graph"

    def prefix_cache(self) -> None:
        """The second turn begins with the first and its reply."""
        session, prompt, cached = session_of(self._kernels), " ".join(WORDS[:12] * (3 if self._tiny else 25)), []
        for _ in range(2):
            request = {"prompt": prompt, "exclude": "cat", "max_new_tokens": self._tokens}
            ((_, handle),) = session.outcomes([session.parse({}, request)])
            self._compare(request, handle.result())
            prompt += handle.result().text + " the dog"
            cached.append(handle.cached_tokens or 0)
        assert cached[1] >= 35, cached

    def loop(self) -> None:
        """Streams share the engine's own thread. One is dropped in mid-text."""
        requests = [
            {"prompt": " ".join(WORDS[: 1 + at]), "bias": {"red wine": 5.0}, "exclude": "the", "seed": at}
            | {"do_sample": at % 2 == 0, "repetition_penalty": 1 + at % 3 / 10, "max_new_tokens": self._tokens}
            for at in range(2 if self._tiny else 16)
        ]

        async def whole(request: dict[str, Any]) -> str:
            return "".join([piece async for piece in self._kernels.astream(**request)])

        async def everyone() -> list[str]:
            dropped = asyncio.create_task(self._kernels.agenerate("a", "dog", max_new_tokens=500, min_new_tokens=500))
            first = await whole(requests[0])
            dropped.cancel()
            return [first, *await asyncio.gather(*map(whole, requests[1:]))]

        assert asyncio.run(everyone()) == [self._reference.generate(**request).text for request in requests]

    def guesses(self) -> None:
        """A prediction with a word put in gives right guesses and wrong ones."""
        for options in ({"exclude": "cat"}, {"regex": "[a-z ]+", "do_sample": True, "seed": 0}):
            request: dict[str, Any] = {"prompt": "the old man", "max_new_tokens": max(8, self._tokens), **options}
            text = self._reference.generate(**request).text
            prediction = f"{text[: len(text) * 2 // 3]} dog{text[len(text) * 2 // 3 :]}"
            with self._kernels.profile() as profile:
                self._compare(request, self._kernels.generate(**request, prediction=prediction))
            assert profile.accepted or self._tiny, profile

    def sources(self) -> None:
        """Where the model would leave the source, the reply loop looks ahead and goes back."""
        request: dict[str, Any] = {"prompt": "the man", "span_of": " ".join(WORDS), "max_new_tokens": self._tokens}
        self._compare(request, self._kernels.generate(**request))

    def family(self, kind: str) -> None:
        """One with recurrent layers, shared keys or sinks: a reply that backs up, and a beam."""
        model = hybrid_model(kind, len(self._tokenizer)).to(self._model.device)
        for options in ({"exclude": ["the old", "a"]}, {"include": "dog", "preset": "fast", "num_beams": 3}):
            request: dict[str, Any] = {"prompt": "the old man", "max_new_tokens": self._tokens, **options}
            out = Decoder(model, self._tokenizer, "triton").generate(**request)
            expected = rescore(model, self._tokenizer(request["prompt"])["input_ids"], out.token_ids)
            assert abs(out.logprob - expected) < 0.05, (request, out, expected)

    def hooks(self) -> None:
        """One that comes after the graphs fires in every pass."""
        request: dict[str, Any] = {"prompt": "the man", "preset": "fast", "num_beams": 2, "max_new_tokens": 4}
        self._kernels.generate(**request)
        with self._model.lm_head.register_forward_hook(lambda _, __, logits: -logits):
            self._compare(request, self._kernels.generate(**request))
        self._compare(request, self._kernels.generate(**request))

    def _compare(self, request: dict[str, Any], result: Result) -> None:
        expected = self._reference.generate(**request)
        assert result.token_ids == expected.token_ids, (request, result, expected)
