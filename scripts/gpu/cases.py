"""Whole decodes through the kernels and graphs, each against the torch references. They raise AssertionError."""

import importlib.util
import itertools
import random
import tempfile
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from neurologic_fast import ConstraintProcessor, Constraints, Decoder, Forest, Result, custom_generate
from neurologic_fast.api.decoder import session_of
from neurologic_fast.runtime.experts import has_grouped_kernel
from neurologic_fast.runtime.matmuls import lay_out
from support import judge
from support.fused_cases import CASES, compare_guess, compare_pool, compare_step
from support.synthetic import WORDS, byte_level_tokenizer, tiny_model


class Cases:
    def __init__(self, kind: str, device: torch.device, tiny: bool) -> None:
        warnings.filterwarnings("error", "CUDA graph capture failed")
        self.tokenizer, self._count, self._tiny = byte_level_tokenizer(), 2 if tiny else 8, tiny
        self.model = tiny_model(kind, len(self.tokenizer)).to(device)
        self.kernels, self.reference = (Decoder(self.model, self.tokenizer, name) for name in ("triton", "torch"))
        self._options: dict[str, Any] = {
            "max_new_tokens": 3 if tiny else 12,
            "num_beams": 2 if tiny else 6,
            "seed": 0,
            "preset": "fast",
        }

    def strategies(self) -> None:
        """One decode of each. No baseline can settle a bias, so each runs to its end."""
        common: dict[str, Any] = {
            "prompt": "the man",
            "bias": {"red wine": 5.0},
            "max_new_tokens": 3 if self._tiny else 12,
        }
        requests: dict[str, dict[str, Any]] = {
            "plain": {"bias": None},
            "one_pass": {"repetition_penalty": 1.2, "do_sample": True, "seed": 0},
            "keywords": {"include": "dog", "num_beams": 4},
            "revision": {"repetition_penalty": 1.2, "num_beams": 2},
            "search": {"preset": "fast", "num_beams": 3},
        }
        for name, request in requests.items():
            result = self.kernels.generate(**common | request)
            assert result.strategy == name, result
            self._compare(common | request, result)
        shared = common | requests["keywords"] | {"prompt": "the", "openers": ["man", "cat", "old"]}
        self._compare(shared, self.kernels.generate(**shared))

    def search(self, **options: Any) -> None:
        """Later requests replay the graphs of the first."""
        for request in self._requests():
            result = self.kernels.generate(**request | options)
            self._compare(request | options, result)
            exact = judge.rescore(self.model, self.tokenizer(request["prompt"])["input_ids"], result.token_ids)
            assert abs(result.logprob - exact) < 0.01, (result, exact)
        graphs = session_of(self.kernels).engine.runner.graphs
        if self.model.device.type == "cuda":
            assert graphs and graphs.captured and not graphs.failed, "no graph was captured"

    def gguf(self) -> None:
        """A file's blocks, widened on the device. It needs the gguf package, to write one."""
        from support.gguf_writer import write_gguf

        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "model.gguf"
            write_gguf(self.model, self.tokenizer, path, lambda name: "F16" if "down" in name else "Q5_0")
            decoder = Decoder.from_pretrained(path, device=self.model.device, dtype="float32", backend="triton")
            exact = Decoder.from_pretrained(path, device="cpu", dtype="float32").model
        result = decoder.generate("the man", "dog", **self._options)
        logprob = judge.rescore(exact, self.tokenizer("the man")["input_ids"], result.token_ids)
        assert abs(result.logprob - logprob) < 0.01, (result, logprob)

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

    def formats(self) -> None:
        """Counts, and a format if llguidance is installed: in one pass, and in a search."""
        shapes: list[dict[str, Any]] = [{"min_words": 1, "max_words": 2 if self._tiny else 9}]
        shapes += [{"regex": r"( [a-z]{1,4}){1,3}"}] if importlib.util.find_spec("llguidance") else []
        searches: list[dict[str, Any]] = [{}, {"preset": "fast", "num_beams": 2}]
        for shape, search in itertools.product(shapes, searches):
            request = (
                {"prompt": "the man", "exclude": "cat", "max_new_tokens": 4 if self._tiny else 60} | shape | search
            )
            result = self.kernels.generate(**request)
            assert result.satisfied, result
            self._compare(request, result)

    def penalties(self) -> None:
        """OpenAI's penalties and min_p: in a search, and in one pass."""
        counted, cut = (
            {"frequency_penalty": -1.5, "presence_penalty": 0.5},
            {"do_sample": True, "min_p": 0.3, "seed": 0},
        )
        for options, bans in itertools.product((counted, cut), ([], ["cat"])):
            request = {"prompt": "the man", "exclude": bans, "max_new_tokens": 3 if self._tiny else 60, **options}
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

    def phases(self, names: Sequence[str] | None) -> None:
        """Each kernel of the fused step and of the pool, in the named cases or in all."""
        compare_guess(self.model.device, self.model.dtype, 300 if names else 128_256)
        compare_pool(self.model, self.tokenizer)
        for name in names or CASES:
            compare_step(
                self.model, self.tokenizer, name, max_new_tokens=self._options["max_new_tokens"], min_new_tokens=2
            )
        if not names:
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

    def experts(self) -> None:
        """In float32 they run without graphs. In bfloat16 they have them where torch has a grouped kernel."""
        for dtype, tolerance in ((torch.float32, 0.01), (torch.bfloat16, 1.0)):
            model = tiny_model(self.model.config.model_type, len(self.tokenizer), initializer_range=0.1)
            decoder = Decoder(model.to(self.model.device, dtype), self.tokenizer, "triton")
            out, graphs = decoder.generate("the man", "dog", **self._options), session_of(decoder).engine.runner.graphs
            exact = judge.rescore(model, self.tokenizer("the man")["input_ids"], out.token_ids)
            assert abs(out.logprob - exact) < tolerance, (dtype, out, exact)
            assert bool(graphs and graphs.captured) == has_grouped_kernel(model.lm_head.weight)

    def failed_capture(self) -> None:
        """A read in mid-capture voids it. Requests then run without graphs, those that had one too."""
        decoder, (request, *_) = Decoder(self.model, self.tokenizer, "triton"), self._requests()
        decoder.generate(**request)
        family = session_of(decoder).model
        with mock.patch.object(family, "run", lambda *args, run=family.run: (args[0].sum().item(), run(*args))[1]):
            with warnings.catch_warnings(action="always", record=True) as caught:
                self._compare(request | {"num_beams": 30}, decoder.generate(**request | {"num_beams": 30}))
            assert any("capture failed" in str(one.message) for one in caught)
        torch.cuda.empty_cache()
        self._compare(request, decoder.generate(**request))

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
