"""The ops of a forward pass on awkward inputs, for comparing the native kernels with their torch references."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .attention import AttentionOptions, Context, forked_attention
from .block_types import BLOCK_TYPES
from .blocks import Blocks
from .forward import OpList
from .layers import ACTIVATIONS, Activate, Attend, Copy, Embed, Linear, Norm, Op, Rotate
from .linear import BlockWeights, FloatWeights, linear, quantized
from .recurrent import Convolution, DeltaRule, StateRows, convolve, delta_rule


class ModelSizes(NamedTuple):
    """By default small, and no multiple of any tile."""

    rows: int = 13
    inputs: int = 83
    outputs: int = 37
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 22
    prompt: int = 70


def random_blocks(kind: str, outputs: int, inputs: int, generator: torch.Generator) -> Tensor:
    """[outputs, bytes] as a file has them. Any bytes are valid, once the scales are sane."""
    own = BLOCK_TYPES[kind]
    blocks = torch.randint(256, (outputs * inputs // own.inputs, own.size), generator=generator, dtype=torch.uint8)
    scales = torch.rand(len(blocks), len(range(own.size)[own.halves]) // 2, generator=generator, dtype=torch.float32)
    blocks[:, own.halves] = (scales * (1e-4 if own.inputs > 32 else 2e-3)).half().view(torch.uint8)
    return blocks.view(outputs, -1)


def block_cases(sizes: ModelSizes, seed: int = 0) -> dict[str, Callable[..., Any]]:
    generator, inputs = torch.Generator().manual_seed(seed), -(-sizes.inputs // 256) * 256
    stored = {kind: random_blocks(kind, sizes.outputs, inputs, generator) for kind in BLOCK_TYPES}
    # These inputs round exactly, so that a last bit cannot decide between two whole numbers.
    x = torch.randint(-63, 64, (sizes.rows, inputs // 32, 32), generator=generator).float()
    x[..., 0], x[..., 1] = 127, 0
    x = (x / 2 ** torch.randint(6, 9, (*x.shape[:2], 1), generator=generator)).flatten(1)

    def multiply(backend: str) -> tuple[Tensor, ...]:
        weights = tuple(Blocks.empty(kind, sizes.outputs, inputs) for kind in stored)
        for blocks in weights:
            blocks.write(0, stored[blocks.kind], backend=backend)
        biases = tuple(None if at % 2 else x.new_full((sizes.outputs,), at) for at in range(len(weights)))
        rows = (blocks.read(torch.tensor([sizes.outputs - 1, 0]), backend=backend) for blocks in weights)
        return linear(x, BlockWeights(weights, biases), backend=backend), *rows, *(blocks.packed for blocks in weights)

    return {"linear on blocks": multiply}


def recurrent_cases(sizes: ModelSizes, seed: int = 0) -> dict[str, Callable[..., Any]]:
    """Rows that fork from each other's states and write over them, then a long run in place."""
    generator, rows, heads, dim = torch.Generator().manual_seed(seed), sizes.rows + 70, sizes.heads, sizes.head_dim

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    channels = 2 * sizes.kv_heads * (dim + 1) + heads * dim
    convolution = Convolution(normal(4, channels) / 2, normal(channels), 3)
    rule = DeltaRule(normal(heads).abs() / 8, normal(heads), sizes.kv_heads, dim + 1, dim, convolution.part.stop)
    x, gates, before = normal(rows, channels), normal(rows, 2 * heads), normal(4, rule.part.stop)
    reads, writes = ([*torch.randint(-1, 4, (sizes.rows,), generator=generator).tolist(), *[2] * 70] for _ in range(2))

    def both(backend: str) -> tuple[Tensor, Tensor, Tensor]:
        after = before.clone()
        states = StateRows(list(after), reads, writes)
        mixed = convolve(x, convolution, states, backend=backend)
        return mixed, delta_rule(mixed, gates, rule, states, backend=backend), after

    return {"recurrent layers": both}


def model_cases(sizes: ModelSizes, seed: int = 0) -> dict[str, Callable[..., Any]]:
    """By name, calls that take ``backend``."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    def weights(dtype: torch.dtype, inputs: int, *outputs: int) -> FloatWeights:
        parts = tuple((normal(size, inputs) * inputs**-0.5).to(dtype) for size in outputs)
        return FloatWeights(parts, tuple(None if at % 2 else normal(size) for at, size in enumerate(outputs)))

    rows, inputs, outputs, heads, kv_heads, dim, prompt = sizes
    x, found = normal(rows, inputs + 3)[:, 3:], dict[str, Callable[..., Any]]()
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        found[f"linear on {dtype}"] = functools.partial(linear, x, weights(dtype, inputs, outputs, 1))
    int8 = quantized(weights(torch.bfloat16, inputs, outputs, 1), normal(inputs), normal(inputs).abs() + 0.5)
    # Rows of one sign give the largest sums of pairs.
    found["linear on int8"] = functools.partial(linear, torch.cat([x, x.abs() + 9, int8.mean[None]]), int8)

    own, normed, query = slice(0, inputs), slice(inputs, 2 * inputs), slice(2 * inputs, 2 * inputs + heads * dim)
    key = slice(query.stop, query.stop + kv_heads * dim)
    value = slice(key.stop, key.stop + kv_heads * dim)
    out = slice(value.stop, value.stop + heads * dim)
    projection = weights(torch.bfloat16, inputs, heads * dim, kv_heads * dim, kv_heads * dim)
    ops: list[Op] = [
        Embed(own, normal(rows, inputs).half(), 1.5, 0.5, normal(prompt + rows + 2, inputs), 2),
        Norm(own, normed, normal(inputs), normal(inputs), 1e-5, centred=True, scale=0.5),
        Linear(normed, slice(query.start, value.stop), projection),
        Norm(key, key, normal(dim) / 4, None, 1e-3, centred=False, offset=1.0),
        Rotate(slice(query.start, key.stop), dim, 0),
    ]
    for pool, options in enumerate(
        (AttentionOptions(dim**-0.5), AttentionOptions(0.3, window=prompt // 2 + 1, softcap=2.0, sinks=normal(heads)))
    ):
        ops += [
            Attend(query, key, value, out, pool, options),
            Linear(out, own, weights(torch.float32, heads * dim, inputs), add=True),
        ]
    ops += [Attend(query, None, None, out, 2, AttentionOptions(0.2)), Copy(key, value, 0.5)]
    for kind in ACTIVATIONS:
        ops += [
            Norm(own, normed, normal(inputs), None, 1e-5, centred=False),
            Activate(normed, kind, own if kind == "silu" else None, 2.0 if kind == "tanh" else 1.0),
            Norm(normed, own, normal(inputs), None, 1.0, centred=False, add=True),
        ]

    # The rows go on from a prompt, and each sees the ones before it.
    at = torch.arange(rows)
    table = torch.stack(
        [0 * at, prompt + at, at % 2, at % 3 + prompt - 1, 0 * at + 1, prompt + at, at, 0 * at, prompt + at], 1
    )
    pools, turns = normal(3, prompt + rows + 2, 2, kv_heads, dim), normal(prompt + rows, max(1, dim // 2 - 1))
    others = [torch.cat([turns.cos(), turns.sin()], 1)], normal(heads, prompt + rows)

    def forward(backend: str, vectors: Tensor | None = None) -> tuple[Tensor, Tensor]:
        slots = pools.clone()
        return OpList(ops, 0)(table, vectors, list(slots), *others, backend=backend), slots

    queries, keys, values = normal(rows, heads, dim), normal(rows, kv_heads, dim), normal(rows, kv_heads, dim)

    def attend_in_halves(backend: str) -> tuple[Tensor, Tensor]:
        slots, context = pools[0].half(), Context(0 * at, prompt + at, prompt + at[:, None], 0 * at + 1)
        return forked_attention(queries, keys, values, slots, context, scale=0.2, backend=backend), slots

    found |= {"forward pass": forward, "forward pass on vectors": functools.partial(forward, vectors=x)}
    return (
        found
        | {"attention on a float16 pool": attend_in_halves}
        | block_cases(sizes, seed)
        | recurrent_cases(sizes, seed)
    )
