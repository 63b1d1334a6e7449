"""Each op beside its torch reference: pytest bench/test_ops.py. Without a GPU only the torch references are timed."""

import pytest
import torch

from neurologic_kernels.checks import Sizes, cases

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
GPT2 = Sizes(rows=128, vocab=50_257, heads=12, kv_heads=12, head_dim=64, prompt=100, depth=20, candidates=900, beam=20)
CASES = cases(DEVICE, torch.bfloat16 if DEVICE.type == "cuda" else torch.float32, GPT2)


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("op", CASES)
def test_op(benchmark, op, backend):
    if backend == "triton" and DEVICE.type != "cuda":
        pytest.skip("the interpreter's time says nothing about a GPU")

    def call():
        result = CASES[op](backend=backend)
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        return result

    benchmark.group, first = op, call()
    torch.testing.assert_close(benchmark(call), first)
