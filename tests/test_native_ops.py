"""Each native op equals its torch reference, in every instruction set of this processor, and refuses bad input."""

import importlib
import sys
import threading

import gguf
import pytest
import torch

from neurologic_kernels import Context, forked_attention, native, soft_embedding, vocab_scan
from neurologic_kernels.block_types import BLOCK_TYPES, dequantize
from neurologic_kernels.blocks import Blocks
from neurologic_kernels.checks import Sizes, cases, check_kernels, compare
from neurologic_kernels.forward import OpList
from neurologic_kernels.layers import Embed, Linear, Norm
from neurologic_kernels.linear import BlockWeights, FloatWeights, linear, quantized
from neurologic_kernels.model_checks import ModelSizes, model_cases, random_blocks
from neurologic_kernels.rounding import encode, fit_scales

CPU = torch.device("cpu")
SEARCH_SIZES = [
    Sizes(),
    Sizes(rows=1, vocab=63, heads=1, kv_heads=1, head_dim=8, prompt=1, depth=1, candidates=3, beam=1),
    Sizes(rows=3, vocab=300, heads=6, kv_heads=2, head_dim=64, prompt=70, depth=70, beam=260),
    Sizes(rows=131, vocab=129, heads=7, kv_heads=1, head_dim=80, prompt=150, depth=19, beam=3),
]
MODEL_SIZES = [
    ModelSizes(),
    ModelSizes(rows=1, inputs=2, outputs=1, heads=1, kv_heads=1, head_dim=2, prompt=1),
    ModelSizes(rows=4, inputs=2063, outputs=129, heads=9, kv_heads=3, head_dim=64, prompt=129),
    ModelSizes(rows=311, inputs=64, outputs=33, heads=2, kv_heads=2, head_dim=130, prompt=5),
]


@pytest.fixture(autouse=True, params=native.instruction_sets())
def instruction_set(request, monkeypatch):
    """The test of threads starts with three, which divide few sizes evenly."""
    module, threads = importlib.import_module(f"{native.__name__}.{request.param}"), torch.get_num_threads()
    monkeypatch.setattr(native, "kernels", lambda: module)
    torch.set_num_threads(3 if "threads" in request.node.name else threads)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("sizes", SEARCH_SIZES, ids=lambda sizes: f"{sizes.rows} rows")
def test_the_search_ops_equal_their_references(sizes):
    check_kernels(CPU, torch.float32, sizes, "native")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_inputs(dtype):
    check_kernels(CPU, dtype, None, "native")


@pytest.mark.parametrize("sizes", MODEL_SIZES, ids=lambda sizes: f"{sizes.rows} rows")
def test_the_model_ops_equal_their_references(sizes):
    for name, case in model_cases(sizes).items():
        compare(name, case, torch.float32, "native")


def test_threads_change_no_result():
    every = model_cases(MODEL_SIZES[2]) | cases(CPU, torch.float32, Sizes())
    results = {name: case(backend="native") for name, case in every.items()}
    torch.set_num_threads(1)
    for name, case in every.items():
        limit = 1e-5 * (name == "soft_embedding")  # each thread sums a part of the vocabulary
        torch.testing.assert_close(case(backend="native"), results[name], atol=limit, rtol=limit)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_half_precision_number_is_widened_exactly(dtype):
    weight = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)[:, None]
    out = linear(torch.ones(1, 1), FloatWeights((weight,), (None,)), backend="native")
    torch.testing.assert_close(out, weight.float().T, atol=0, rtol=0, equal_nan=True)


def test_a_row_does_not_depend_on_its_batch():
    x, floats = torch.randn(23, 1100), FloatWeights((torch.randn(50, 1100).bfloat16(),), (torch.randn(50),))
    x[3, 7], x[5, 9] = torch.nan, torch.inf
    for matmul in (floats, quantized(floats, torch.zeros(1100), torch.ones(1100))):
        whole, alone = linear(x, matmul), torch.cat([linear(row[None], matmul) for row in x])
        torch.testing.assert_close(whole, alone, atol=0, rtol=0, equal_nan=True)
        assert (~whole.isfinite()).any(1).nonzero().flatten().tolist() == [3, 5]


def test_int8_sums_do_not_overflow_and_stay_near_the_exact_product():
    signs = torch.tensor([[1.0], [-1.0]]).expand(2, 128)
    matmul = quantized(FloatWeights((signs,), (None,)), torch.zeros(128), torch.ones(128))
    torch.testing.assert_close(linear(signs, matmul), signs @ signs.T, atol=0, rtol=0.01)


def test_bad_shapes_and_indices_are_refused_by_name():
    ones, one, table = torch.ones(1, 1, 4), torch.tensor([1]), torch.zeros(1, 9, dtype=torch.int64)

    def attend(start=0, slot=1, depth=1, query=ones, **options):
        context = Context(one * start, one, one[None] * slot, one * depth)
        return forked_attention(query, ones, ones, torch.zeros(2, 2, 1, 4), context, scale=1, **options)

    def run(*ops, token=0):
        return OpList(ops, 0)(table.index_fill(1, one * 6, token), None, [], [], None)

    weights, columns = FloatWeights((torch.ones(3, 4),), (None,)), slice(0, 4)
    match = cases(CPU, torch.float32, Sizes(rows=2, vocab=9))["trie_match"]
    trie, text, node, carry, tokens = match.args
    assert attend().shape == ones.shape and run(Embed(columns, torch.ones(2, 4))).shape == (1, 4)
    for call, message in [
        (lambda: attend(slot=2), "outside the pool"),
        (lambda: attend(slot=-1), "leaves the pool"),
        (lambda: attend(start=2), "outside the pool"),
        (lambda: attend(depth=2), "out of range for path"),
        (lambda: attend(query=torch.ones(1, 1, 6)), "do not fit the pool"),
        (lambda: attend(bias=torch.ones(1, 1)), "bias is too small"),
        (lambda: linear(torch.ones(1, 5), weights), "do not fit the weights"),
        (lambda: linear(torch.ones(1, 4).double(), weights), "x has the wrong dtype"),
        (lambda: linear(torch.ones(1, 4), weights._replace(biases=(torch.ones(2),))), "biases has a shape"),
        (lambda: run(Embed(columns, torch.ones(2, 4)), token=2), "out of range for the embedding"),
        (lambda: run(Embed(columns, torch.ones(2, 4), positions=torch.ones(2, 4), offset=2)), "for the positions"),
        (lambda: run(Linear(columns, slice(4, 8), weights)), "does not fit its columns"),
        (lambda: run(Norm(columns, columns, torch.ones(3), None, 0.1, False)), "does not fit its columns"),
        (lambda: vocab_scan(torch.ones(1, 4), pick=one[None] * 4), "out of range for logits"),
        (lambda: vocab_scan(torch.ones(1, 4), -1), "negative"),
        (lambda: soft_embedding(torch.ones(1, 4), torch.ones(3, 2)), "a row for each logit"),
        (lambda: match.func(trie, text, node + 1000, carry, tokens), "out of range for edges"),
        (lambda: match.func(trie, text, node, carry, tokens + 9), "out of range for edges"),
    ]:
        with pytest.raises((ValueError, IndexError), match=message):
            call()


def test_python_runs_while_a_kernel_does():
    """With so long a switch interval, this thread gets the GIL back only if the other gives it up."""
    x, matmul, calls, seen = torch.ones(64, 512), FloatWeights((torch.ones(512, 512),), (None,)), [], []

    def work():
        while not seen and len(calls) < 2000:
            calls.append(native.kernels().linear(x, matmul).shape)

    interval, worker = sys.getswitchinterval(), threading.Thread(target=work)
    try:
        sys.setswitchinterval(100)
        worker.start()
        seen.append(len(calls))
    finally:
        sys.setswitchinterval(interval)
        worker.join()
    assert seen[0] < 2000


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_blocks_hold_what_the_gguf_package_reads_and_no_row_depends_on_its_batch(kind):
    stored = random_blocks(kind, 37, 512, torch.Generator().manual_seed(0))
    exact = torch.from_numpy(gguf.dequantize(stored.numpy(), gguf.GGMLQuantizationType[kind]))
    blocks, x = Blocks.empty(kind, 37, 512), torch.randn(19, 512)
    blocks.write(0, stored[:32])
    blocks.write(32, stored[32:])
    for found in (dequantize(stored, kind), blocks[:], blocks.read(torch.arange(37), backend="torch")):
        torch.testing.assert_close(found, exact)
    x[3, 7], x[4], x[5] = torch.nan, 1.0, 0.0
    matmul = BlockWeights((blocks,), (None,))
    whole, alone = linear(x, matmul), torch.cat([linear(row[None], matmul) for row in x])
    torch.testing.assert_close(whole, alone, atol=0, rtol=0, equal_nan=True)
    torch.testing.assert_close(
        whole, x @ exact.T, atol=0.05 * float(exact.norm(dim=1).max()), rtol=0.01, equal_nan=True
    )
    with pytest.raises(IndexError, match="out of range"):
        blocks[torch.tensor([37])]


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_the_largest_quants_and_inputs_do_not_overflow(kind):
    own, blocks = BLOCK_TYPES[kind], Blocks.empty(kind, 1, 256)
    stored = torch.full((256 // own.inputs, own.size), 127 if kind == "Q8_0" else 255, dtype=torch.uint8)
    stored[:, own.halves] = (
        torch.tensor([1e-3]).half().view(torch.uint8).repeat((own.halves.stop - own.halves.start) // 2)
    )
    blocks.write(0, stored.view(1, -1))
    x = torch.tensor([[1.0], [-1.0]]).expand(2, 256)
    torch.testing.assert_close(linear(x, BlockWeights((blocks,), (None,))), x @ blocks[:].T, atol=0, rtol=0.01)


# Of normal weights' spread. Rounding each group to its own range gives 0.078 in four bits.
@pytest.mark.parametrize(
    ("kind", "limit"), {"Q4_K": 0.073, "Q5_K": 0.037, "Q5_0": 0.042, "Q6_K": 0.018, "Q8_0": 0.006}.items()
)
def test_rounding_stays_near_the_weights(kind, limit):
    weight = torch.randn(21, 512, generator=torch.Generator().manual_seed(0)) * 0.02
    weight[0], weight[1], weight[2], weight[3] = 0.0, 0.03, -0.03, weight[3].abs()
    found = torch.from_numpy(gguf.dequantize(encode(weight, kind).numpy(), gguf.GGMLQuantizationType[kind]))
    assert (found - weight).std() < limit * 0.02 and (found - weight)[:3].abs().max() < 1e-3


@pytest.mark.parametrize(("low", "high"), [(0, 15), (-32, 31)])
def test_the_search_for_scales_is_as_good_as_its_reference(low, high):
    groups, importance = torch.randn(75, 32), torch.rand(5, 32) + 0.1

    def errors(backend):
        scale, minimum = (part[:, None] for part in fit_scales(groups, importance, low, high, backend=backend))
        rounded = ((groups + minimum) / scale).round().clamp(low, high) * scale - minimum
        return ((rounded - groups).square() * importance.repeat(15, 1)).sum()

    torch.testing.assert_close(errors("native"), errors("torch"), atol=0, rtol=0.01)


def test_a_float16_pool_rounds_to_the_nearest_and_never_to_infinity():
    values = torch.cat([torch.randn(500) * 10.0 ** torch.linspace(-9, 4, 500), torch.tensor([1e9, -1e9, torch.nan])])
    pool, one, row = torch.zeros(1, 2, 1, 503, dtype=torch.float16), torch.tensor([1]), values.view(1, 1, -1)
    forked_attention(row, row, row, pool, Context(one * 0, one * 0, one[None] * 0, one), scale=1, backend="native")
    torch.testing.assert_close(pool[0, 1, 0], values.clamp(-65504, 65504).half(), atol=0, rtol=0, equal_nan=True)
