"""Each native op equals its torch reference, in every instruction set of this processor, and refuses bad input."""

import importlib
import sys
import threading

import pytest
import torch

from neurologic_kernels import Context, forked_attention, native, soft_embedding, vocab_scan
from neurologic_kernels.checks import Sizes, cases, check_kernels, compare
from neurologic_kernels.forward import OpList
from neurologic_kernels.layers import Embed, Linear, Norm
from neurologic_kernels.linear import FloatWeights, linear, quantized
from neurologic_kernels.model_checks import ModelSizes, model_cases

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
