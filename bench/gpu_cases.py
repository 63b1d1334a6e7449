"""Whole decodes through the kernels and graphs, each against the torch references. They raise AssertionError."""

import random
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from neurologic_fast import ConstraintProcessor, Constraints, Decoder, Forest, Result, custom_generate
from neurologic_fast.api.decoder import session_of
from neurologic_fast.runtime.products import lay_out

from . import judge
from .fused_cases import CASES, compare_pool, compare_step
from .synthetic import WORDS, byte_level_tokenizer, tiny_model


class Cases:
    def __init__(self, kind: str, device: torch.device, tiny: bool) -> None:
        self._graphed = kind != "mixtral"  # its experts may read the device
        warnings.filterwarnings("error" if self._graphed else "default", "CUDA graph capture failed")
        self.tokenizer, self._count, self._tiny = byte_level_tokenizer(), 2 if tiny else 8, tiny
        self.model = tiny_model(kind, len(self.tokenizer)).to(device)
        self.kernels, self.reference = (Decoder(self.model, self.tokenizer, name) for name in ("triton", "torch"))
        self._options: dict[str, Any] = {
            "max_new_tokens": 3 if tiny else 12,
            "num_beams": 2 if tiny else 6,
            "seed": 0,
            "preset": "fast",
        }

    def search(self, **options: Any) -> None:
        """Later requests replay the graphs of the first."""
        for request in self._requests():
            result = self.kernels.generate(**request | options)
            self._compare(request | options, result)
            exact = judge.rescore(self.model, self.tokenizer(request["prompt"])["input_ids"], result.token_ids)
            assert abs(result.logprob - exact) < 0.01, (result, exact)
        graphs = session_of(self.kernels).engine.runner.graphs
        if self.model.device.type == "cuda" and self._graphed:
            assert graphs and graphs.captured and not graphs.failed, "no graph was captured"

    def joining(self) -> None:
        session, handles = session_of(self.kernels), []
        for request in self._requests():
            handles.append(session.engine.add(session.parse({}, request)))
            dropped = session.engine.add(session.parse({}, request | {"prompt": "ha ho"}))
            session.engine.step()
            session.engine.abort(dropped.id)
        while not session.engine.idle:
            session.engine.step()
        for request, handle in zip(self._requests(), handles, strict=True):
            self._compare(request, handle.result())
        assert int(session.engine.runner.pool.used) == 0

    def threads(self) -> None:
        with ThreadPoolExecutor(4) as pool:
            texts = list(pool.map(lambda request: "".join(self.kernels.stream(**request)), self._requests()))
        assert texts == [self.reference.generate(**request).text for request in self._requests()]

    def plugins(self) -> None:
        forest = Forest(Forest.either("a", "the"), Forest.either("dog", "cat", ""))
        for name, plugin in {"forest": forest, "scorer": lambda texts, _: [-len(text) for text in texts]}.items():
            request: dict[str, Any] = self._options | {"prompt": "the man", name: plugin}
            self._compare(request, self.kernels.generate(**request))

    def adapters(self) -> None:
        """They choose their own back end, so the reference is the same model on the CPU."""
        ids, tokens, rows = self.tokenizer("the man", return_tensors="pt")["input_ids"], 8, []
        for model in (self.model, tiny_model(self.model.config.model_type, len(self.tokenizer))):
            constraints = Constraints(self.tokenizer, "red wine", "cat")
            processor = ConstraintProcessor(constraints, prompt_length=ids.shape[1], max_new_tokens=tokens)
            method = custom_generate(self.tokenizer, "red wine", "cat")
            common = {"inputs": ids.to(model.device), "max_new_tokens": tokens, "num_beams": 2}
            rows.append(model.generate(**common, custom_generate=method, repetition_penalty=1.3).tolist())
            rows.append(model.generate(**common, logits_processor=[processor]).tolist())
        assert rows[:2] == rows[2:], rows

    def phases(self) -> None:
        """Each kernel of the fused step, and of the pool."""
        compare_pool(self.model, self.tokenizer)
        for name in ["soft"] if self._tiny else CASES:
            compare_step(
                self.model, self.tokenizer, name, max_new_tokens=self._options["max_new_tokens"], min_new_tokens=2
            )
        if not self._tiny:
            tokenizer = byte_level_tokenizer(pad_to=128_256)
            model = tiny_model("gpt2", len(tokenizer)).to(self.model.device)
            compare_step(model, tokenizer, "default", num_beams=256, tokens_per_beam=20)

    def layers(self, compile: bool) -> None:
        """Merged projections, the padded head, a long prefill and the shared prompt, in half precision too."""
        prompt, kind = " ".join(WORDS * 16), self.model.config.model_type
        for dtype, tolerance in ((torch.float32, 0.01), (torch.float16, 0.3)):
            model = tiny_model(kind, len(self.tokenizer), max_position_embeddings=4096, initializer_range=0.1)
            lay_out(model.to(self.model.device, dtype), native=False)
            out = Decoder(model, self.tokenizer, "triton", compile=compile).generate(prompt, "dog", **self._options)
            exact = judge.rescore(model, self.tokenizer(prompt)["input_ids"], out.token_ids)
            assert abs(out.logprob - exact) < tolerance, (dtype, out, exact)

    def _requests(self) -> list[dict[str, Any]]:
        rng = random.Random(0)
        return [
            {"prompt": " ".join(rng.choices(WORDS[:12], k=1 + at)), "include": [phrase], "exclude": "cat", "stop": "."}
            | self._options
            for at, phrase in enumerate(["dog", "red wine", "🦊", "old stone"] * 2)
        ][: self._count]

    def _compare(self, request: dict[str, Any], result: Result) -> None:
        expected = self.reference.generate(**request)
        assert result.token_ids == expected.token_ids, (request, result, expected)
