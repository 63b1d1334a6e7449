"""Decodes on random weights of a real model's shape, timed against the model's matrix products."""

import statistics
from typing import Any

import torch

from bench.common.data import PROMPT, Item
from bench.common.measure import measured
from bench.common.quality import speed
from bench.common.systems import System, ours, plain, profiled
from bench.peers.roofline import matmuls_floor
from neurologic_fast import Decoder
from neurologic_fast.api.decoder import session_of
from neurologic_fast.runtime.matmuls import lay_out
from support import judge
from support.synthetic import byte_level_tokenizer, random_model, tiny_sizes

_LLAMA_3_8B = {
    "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": 8, "max_position_embeddings": 8192,
}  # fmt: skip
_GPT2_LARGE = {"n_embd": 1280, "n_layer": 36, "n_head": 20}


def _model(kind: str, vocab: int, sizes: dict[str, Any], device: torch.device, tiny: bool) -> tuple[Any, Any]:
    tokenizer = byte_level_tokenizer(pad_to=0 if tiny else vocab)
    with device:
        model = random_model(kind, len(tokenizer), **tiny_sizes(kind) if tiny else sizes, dtype=torch.bfloat16)
    lay_out(model, native=False)
    return model, tokenizer


class LongText:
    """The default for long text, on Llama-3-8B's shape. Every request writes the same number of tokens."""

    def __init__(self, device: torch.device, tiny: bool) -> None:
        self._model, self._tokenizer = _model("llama", 128_256, _LLAMA_3_8B, device, tiny)
        self._decoder, self._tiny, self._tokens = (
            Decoder(self._model, self._tokenizer, "triton"),
            tiny,
            3 if tiny else 128,
        )
        self._request: dict[str, Any] = {
            "prompt": PROMPT,
            "include": [] if tiny else ["red wine", "dog"],
            "exclude": "cat",
        }
        self._request |= {"min_new_tokens": self._tokens, "max_new_tokens": self._tokens}

    def alone(self, compile: bool = False, **options: Any) -> dict[str, Any]:
        decoder = Decoder(self._model, self._tokenizer, "triton", compile=True) if compile else self._decoder
        runs = [profiled(decoder, **self._request | options) for _ in range(1 if self._tiny else 3)]
        return self._row(decoder, runs[-1], 1) | {"first s": runs[0]["seconds"]}

    def guesses(self) -> dict[str, Any]:
        """The text is told to it as a prediction. Random weights write tokens that a tokenizer may not give back."""
        session, request = session_of(self._decoder), dict[str, Any](self._request, include=[])
        tokens, seconds = self._decoder.generate(**request).token_ids, {}
        for speculative in (False, True) * (1 if self._tiny else 2):
            parsed = session.parse({}, request | {"speculative": speculative})
            with self._decoder.profile() as profile, measured(self._model.device) as figures:
                session.run([parsed._replace(tasks=[parsed.tasks[0]._replace(prediction=tokens)])])
            seconds[speculative] = figures["seconds"]
        return {"speed-up": seconds[False] / seconds[True], "guessed": profile.guessed, "accepted": profile.accepted}

    def streams(self, count: int) -> dict[str, Any]:
        requests = [{"prompt": PROMPT + " a" * at} for at in range(count)]
        for _ in range(1 if self._tiny else 2):
            with self._decoder.profile() as profile, measured(self._model.device) as figures:
                self._decoder.generate_batch(requests, **self._request)
        return self._row(self._decoder, figures | {"steps": profile.steps, "rows": profile.rows}, count)

    def warm_up(self) -> dict[str, Any]:
        """The growth of the reserved memory holds more than the graphs, so it bounds them from above."""
        torch.cuda.empty_cache()
        before, graphs = torch.cuda.memory_reserved(), session_of(self._decoder).engine.runner.graphs
        with measured(self._model.device) as figures:
            self._decoder.warm_up()
        torch.cuda.empty_cache()
        assert graphs
        sizes = {"estimated MiB": graphs.nbytes >> 20, "grown MiB": torch.cuda.memory_reserved() - before >> 20}
        return {"seconds": figures["seconds"], "graphs": len(graphs.captured), **sizes}

    def _row(self, decoder: Decoder, run: dict[str, Any], count: int) -> dict[str, Any]:
        """The floor has one row for each token, so branches and wrong guesses count against us."""
        floor = matmuls_floor(decoder, [count] * self._tokens)
        return {
            "ms a step": 1e3 * run["seconds"] / run["steps"],
            "steps a token": run["steps"] / self._tokens,
            "rows a step": run["rows"] / run["steps"],
            "products ms": 1e3 * floor / self._tokens,
            "x products": run["seconds"] / floor,
        }


class Sentences:
    """The two presets and transformers' beam search, on GPT-2-large's shape."""

    def __init__(self, device: torch.device, tiny: bool) -> None:
        model, tokenizer = _model("gpt2", 50_257, _GPT2_LARGE, device, tiny)
        # Random weights would end a sentence by chance, so every decoder writes the same number of tokens.
        length: dict[str, Any] = dict.fromkeys(("max_new_tokens", "min_new_tokens"), 3 if tiny else 30)
        small: dict[str, Any] = {"num_beams": 2, "lookahead_steps": 1} if tiny else {}
        self._decoder, self._tiny, self._baselines = Decoder(model, tokenizer, "triton"), tiny, dict[str, float]()
        self._systems: dict[str, System] = {
            "transformers": plain(model, tokenizer, 2 if tiny else 20, **length),
            **{name: ours(self._decoder, preset=name, **length, **small) for name in ("fast", "paper")},
        }

    def decode(self, name: str, item: Item) -> dict[str, Any]:
        runs = [self._systems[name](item) for _ in range(1 if self._tiny else 4)]
        warm = runs[1:] or runs  # the first compiles and captures
        seconds = statistics.median(run["seconds"] for run in warm)
        row = {**speed(warm, None), "first s": runs[0]["seconds"]}
        if name == "transformers":
            self._baselines[item.name] = seconds
            return row
        assert all(judge.covered(item.include, runs[0]["text"], PROMPT)), runs[0]
        base, steps = self._baselines.get(item.name), runs[-1]["steps"]
        floor = matmuls_floor(self._decoder, [runs[-1]["rows"] // steps] * steps)
        return row | {"x plain": base and seconds / base, "x products": seconds / floor}
