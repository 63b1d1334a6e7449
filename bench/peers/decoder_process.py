"""Our decoder or llama.cpp in a fresh process without the other's imports, so its start and memory are its own."""

import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

_CONTEXT = 1024


class DecoderProcess:
    """Each call gives its seconds, its tokens, and the process's peak of memory so far."""

    def __init__(self, kind: str, threads: int) -> None:
        command = [sys.executable, str(Path(__file__)), kind, str(threads)]
        environment = os.environ | {"PYTHONSAFEPATH": "1"}  # or the names beside this file would hide libraries
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        )

    def __call__(self, method: str, **arguments: Any) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        print(json.dumps([method, arguments]), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise SystemExit(f"a decoder's process ended in {method}")
        return json.loads(line)

    def close(self) -> None:
        self._process.communicate()


class _Ours:
    def __init__(self, threads: int) -> None:
        import torch

        from neurologic_fast import Decoder

        torch.set_num_threads(threads)
        self._load = Decoder.from_pretrained

    def load(self, **loading: Any) -> int:
        self._decoder = self._load(**loading)
        return 0

    def generate(self, request: dict[str, Any], ids: list[int]) -> int:
        return len(self._decoder.generate(**request).token_ids)

    def cached_tokens(self) -> int:
        from neurologic_fast.api.decoder import session_of

        return session_of(self._decoder).engine.runner.pool.cache.tokens


class _LlamaCpp:
    """Greedy and without constraints, by its plainest loop, so that its Python sampler is not timed."""

    def __init__(self, threads: int) -> None:
        import llama_cpp
        import numpy

        self._library, self._numpy, self._threads = llama_cpp, numpy, threads

    def load(self, name: str) -> int:
        threads = {"n_threads": self._threads, "n_threads_batch": self._threads}
        self._llama = self._library.Llama(name, n_ctx=_CONTEXT, verbose=False, **threads)
        return 0

    def generate(self, request: dict[str, Any], ids: list[int]) -> int:
        llama = self._llama
        # It keeps the start that a prompt shares with the last one, as our prefix cache does.
        llama.n_tokens = llama.longest_token_prefix(llama.input_ids[: llama.n_tokens].tolist(), ids[:-1])
        ids = ids[llama.n_tokens :]
        for _ in range(request["max_new_tokens"]):
            llama.eval(ids)
            logits = self._library.llama_get_logits_ith(llama.ctx, -1)
            ids = [int(self._numpy.ctypeslib.as_array(logits, (llama.n_vocab(),)).argmax())]
        return request["max_new_tokens"]


def _peak_bytes() -> int:
    """On Linux, the figure of getrusage would start from the parent's."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def _serve(kind: str, threads: str) -> None:
    decoder = {"ours": _Ours, "llama.cpp": _LlamaCpp}[kind](int(threads))
    for line in sys.stdin:
        (method, arguments), start = json.loads(line), time.perf_counter()
        tokens = getattr(decoder, method)(**arguments)
        figures = {"seconds": time.perf_counter() - start, "tokens": tokens, "peak_bytes": _peak_bytes()}
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
