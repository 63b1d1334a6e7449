"""The kernel variants that requests launch, told apart as Triton's own cache does, with or without a GPU."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from neurologic_fast import AtLeast, BanList, Not, Pattern
from neurologic_kernels import backend
from neurologic_kernels._triton import attention, common, shared_attention, trie

from .synthetic import WORDS


class Launch(NamedTuple):
    kernel: Any
    args: tuple[Any, ...]
    constants: dict[str, Any]


@functools.cache
def _binder(kernel: Any) -> Callable[..., Any]:
    compiled = kernel if isinstance(kernel, JITFunction) else JITFunction(kernel.fn, **kernel.kwargs)
    return create_function_from_signature(compiled.signature, compiled.params, make_backend(GPUTarget("cuda", 90, 32)))


@contextlib.contextmanager
def recorded(dry: bool) -> Iterator[dict[str, Launch]]:
    """A launch of each variant. In a ``dry`` run on a CPU, the kernels get a GPU's sizes, and leave zeros."""
    launches: dict[str, Launch] = {}
    run = common.run

    def record(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        _, specialization, options = _binder(kernel)(*args, **constants)
        launches.setdefault(f"{kernel.fn.__name__} {specialization} {options}", Launch(kernel, args, constants))
        if not dry:
            run(kernel, grid, *args, **constants)
        elif kernel.fn.__name__ == "admit_kernel":  # or the rollouts would stop before their other kernels
            args[kernel.arg_names.index("counts")].fill_(1)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(common, "run", record))
        if dry:
            stack.enter_context(mock.patch.object(backend, "interpreting", lambda: True))  # so that a CPU is accepted
            for module in (common, attention, shared_attention, trie):
                stack.enter_context(mock.patch.object(module, "interpreting", lambda: False))
            stack.enter_context(mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros))
            stack.enter_context(mock.patch.object(torch, "empty_like", torch.zeros_like))
        yield launches


def varied_requests(count: int, longest: int) -> list[dict[str, Any]]:
    """Seeded mixes of constraints, strategies and sizes, of up to ``longest`` new tokens."""
    rng, pairs = random.Random(0), [f"{a} {b}" for a in WORDS[2:22] for b in WORDS[2:22]]
    constraints: list[Callable[[], dict[str, Any]]] = [
        lambda: {"include": rng.sample(WORDS[2:], rng.randint(1, 3))},
        lambda: {"include": [rng.sample(pairs, rng.choice([1, 9, 40, 150]))]},
        lambda: {"include": [AtLeast(2, ["dog"]), Pattern("pe*")], "ordered": rng.random() < 0.5},
        lambda: {"clauses": [[Not("dog"), "man"]]},
        lambda: {"exclude": ["the", "a"][: rng.randint(1, 2)]},
        lambda: {"exclude": [BanList([f"zq{at}" for at in range(rng.randint(1, 60))]), "the"]},
        lambda: {"bias": dict.fromkeys(rng.sample(pairs, rng.choice([1, 20, 300])), rng.choice([-2.0, 1.5]))},
        lambda: {"stop": "."},
    ]
    searches: list[Callable[[], dict[str, Any]]] = [
        lambda: {},
        lambda: {"num_beams": rng.randint(2, 6)},
        lambda: {"do_sample": True, "top_k": rng.choice([0, 5, 50, 200]), "top_p": 0.9},
        lambda: {"do_sample": True, "num_beams": 2},
        lambda: {"preset": "fast", "num_beams": rng.choice([1, 3, 17, 48, 130]), "num_return_sequences": 2},
        lambda: {"preset": "paper", "num_beams": rng.randint(1, 5), "lookahead_steps": rng.randint(2, 3)},
    ]
    requests = []
    for at in range(count):
        request = {"prompt": " ".join(rng.choices(WORDS[:12], k=rng.choice([1, 4, 11, 30, 150]))), "seed": at}
        for make in [*rng.sample(constraints, rng.randint(0, 3)), searches[at % len(searches)]]:
            request |= make()
        request |= {"repetition_penalty": rng.choice([1.0, 1.2]), "no_repeat_ngram_size": rng.choice([0, 3])}
        requests.append(request | {"max_new_tokens": rng.randint(2, longest)})
    return requests
