"""Each kernel equals its torch reference, and all follow the stated rules on the inputs that break other kernels."""

import subprocess
import sys

import pytest
import torch

from neurologic_kernels import BackendError, Context, forked_attention, grouped_topk, soft_embedding, vocab_scan
from neurologic_kernels.checks import Sizes, cases, check_kernels, compare

VOCAB = 50_257
each = pytest.mark.parametrize("backend", ["torch", "triton", "native"])
SIZES = {
    "awkward": Sizes(),
    "single": Sizes(rows=1, vocab=63, heads=1, kv_heads=1, head_dim=8, prompt=1, depth=1, candidates=3, beam=1),
    "few rows": Sizes(rows=3, vocab=300, heads=6, kv_heads=2, head_dim=24, prompt=70, depth=70, beam=260),
    "many heads": Sizes(rows=3, vocab=63, heads=20, kv_heads=1, head_dim=16, prompt=40, depth=3, candidates=3, beam=1),
    "many rows": Sizes(rows=131, vocab=129, heads=2, kv_heads=1, head_dim=80, prompt=150, depth=19, beam=3),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.thin(sizes="many heads", dtype=torch.float16)  # where a group of heads is split
def test_kernels_equal_their_references(device, dtype, sizes):
    check_kernels(device, dtype, SIZES[sizes])


@pytest.fixture
def device(device, request):
    return torch.device("cpu") if "native" in request.node.name else device


def test_the_comparison_can_fail():
    with pytest.raises(AssertionError, match="some_op"):
        compare("some_op", lambda backend: torch.tensor([backend == "torch"]), torch.float32)


def test_the_random_trie_fires_flags_and_joins_characters(device):
    match, _ = cases(device, torch.float32, Sizes())["trie_match"](backend="torch")
    assert len(match.first.unique()) > 10 and match.broken.any() and not match.broken.all() and match.carry.any()


@each
def test_scan_equals_log_softmax_and_a_stable_sort(device, backend):
    logits = torch.randn(3, 4500, generator=torch.Generator().manual_seed(0)).round(decimals=1).to(device)
    blocked, pick = logits[0] > 2.5, torch.tensor([[0, -1, 4499]] * 3, device=device)
    scan = vocab_scan(logits, 40, blocked=blocked, pick=pick, backend=backend)
    expected = logits.masked_fill(blocked, -torch.inf).argsort(dim=1, descending=True, stable=True)[:, :40]
    assert torch.equal(scan.top_ids, expected)
    torch.testing.assert_close(scan.top_logprobs, logits.log_softmax(1).gather(1, expected))
    torch.testing.assert_close(scan.picked[:, ::2], logits.log_softmax(1)[:, [0, 4499]])
    assert scan.picked[:, 1].isneginf().all()


@each
def test_a_padding_lane_never_wins(device, backend):
    logits = torch.full((3, VOCAB), -torch.inf, device=device)
    logits[1, :49_152] = -50.0  # the last tile is all -inf
    logits[2, [7, VOCAB - 1]] = torch.tensor([-3.0, -1.0], device=device)  # fewer finite values than k
    scan = vocab_scan(logits, 4, backend=backend)
    assert scan.top_ids.tolist() == [[-1] * 4, [0, 1, 2, 3], [VOCAB - 1, 7, -1, -1]]
    assert torch.equal(scan.top_logprobs.isneginf(), scan.top_ids < 0)


@each
def test_masked_tiles_make_no_nan(device, backend):
    ids = torch.tensor([[0], [40_000], [VOCAB - 1]], device=device)
    logits = torch.full((3, VOCAB), -torch.inf, device=device).scatter(1, ids, -7.0)
    scan = vocab_scan(logits, 1, pick=ids, backend=backend)
    assert torch.equal(scan.top_ids, ids)
    assert scan.top_logprobs.tolist() == scan.picked.tolist() == [[0.0]] * 3
    table = torch.randn(VOCAB, 8, device=device)
    if backend != "triton" or device.type == "cuda":
        torch.testing.assert_close(soft_embedding(logits, table, backend=backend), table[ids[:, 0]])
    else:  # the interpreter would take minutes at this width
        torch.testing.assert_close(soft_embedding(logits[:1, :4200], table[:4200], backend=backend), table[:1])


@each
def test_ties_go_to_the_lowest_id_and_nan_never_wins(device, backend):
    logits = torch.zeros(2, 9000, device=device)
    logits[:, [8999, 4100, 300]] = 2.0
    logits[1, 5] = torch.nan
    scan = vocab_scan(logits, 4, backend=backend)
    assert scan.top_ids.tolist() == [[300, 4100, 8999, 0]] * 2
    assert scan.lse.isnan().tolist() == [False, True]
    scores = torch.tensor([[1.0, torch.nan, 1.0, 3.0, -torch.inf, 2.0, 1.0]], device=device)
    groups = torch.tensor([[9, 9, -4, 9, 1, 9, -4]], device=device)
    columns, rounds = grouped_topk(scores, groups, 6, backend=backend)
    assert columns.tolist() == [[3, 2, 5, 6, 0, -1]]
    assert rounds.tolist() == [[0, 0, 1, 1, 2, -1]]


@each
def test_offsets_are_64_bit(device, backend):
    # Only the pages that are touched take memory.
    storage = torch.empty((1 << 31) + (1 << 20), dtype=torch.float16, device=device)
    logits = storage.as_strided((3, 300), ((1 << 30) + 64, 1)).zero_()
    logits[2, 123] = 9
    assert vocab_scan(logits, backend=backend).top_ids[:, 0].tolist() == [0, 0, 123]
    table = torch.randn(300, 4, device=device).half()
    torch.testing.assert_close(soft_embedding(logits, table, 0.1, backend=backend)[2], table[123])

    pool = storage.view(-1, 2, 1, 16)
    last, ones = len(pool) - 1, torch.ones(1, 1, 16, dtype=torch.float16, device=device)
    pool[last - 1] = 1
    context = Context(*(torch.tensor(x, device=device) for x in ([last - 1], [1], [[last]], [1])))
    assert torch.equal(forked_attention(ones, ones, 3 * ones, pool, context, scale=1, backend=backend), 2 * ones)
    assert torch.equal(pool[last, 1], 3 * ones[0])


@each
def test_attention_equals_causal_attention_and_ignores_unused_slots(device, backend):
    query, key, value = torch.randn(3, 9, 2, 8, generator=torch.Generator().manual_seed(0)).to(device)
    pool, at = torch.full((20, 2, 2, 8), torch.nan, device=device), torch.arange(9, device=device)
    real = at < 8  # the last row is padding
    context = Context(torch.full_like(at, 3), at * real, 3 + at[:, None], real.long())
    out = forked_attention(query, key, value, pool, context, scale=0.3, backend=backend)
    heads_first = [x[:8].transpose(0, 1) for x in (query, key, value)]
    expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, scale=0.3)
    torch.testing.assert_close(out[:8], expected.transpose(0, 1), atol=1e-4, rtol=1e-4)
    assert not out[8].any() and pool[11:].isnan().all()


@each
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_nan_stays_with_its_prompt(device, backend, poison, dtype):
    generator = torch.Generator().manual_seed(0)
    query, key, value = torch.randn(3, 4, 2, 8, generator=generator).to(device, dtype)
    pool, row = torch.randn(10, 2, 2, 8, generator=generator).to(device, dtype), torch.arange(4, device=device)

    def attend():
        context = Context(row // 2 * 3, torch.full_like(row, 3), 6 + row[:, None], torch.ones_like(row))
        return forked_attention(query, key, value, pool, context, scale=0.3, backend=backend)

    clean = attend()
    pool[1], value[0] = poison, poison
    poisoned = attend()
    assert not poisoned[:2].isfinite().any()
    torch.testing.assert_close(poisoned[2:], clean[2:])


@each
def test_soft_embedding_is_the_expected_embedding(device, backend):
    logits, table = torch.randn(5, 333, device=device), torch.randn(333, 20, device=device)
    torch.testing.assert_close(soft_embedding(logits, table, 0.6, backend=backend), (logits / 0.6).softmax(1) @ table)
    torch.testing.assert_close(soft_embedding(logits, table, 1e-9, backend=backend), table[logits.argmax(1)])


def test_an_unusable_backend_is_named(monkeypatch):
    with pytest.raises(BackendError, match="'cuda'"):
        vocab_scan(torch.zeros(1, 4), backend="cuda")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(BackendError, match=r"CUDA device|triton package"):
        vocab_scan(torch.zeros(1, 4), backend="triton")


def test_the_kernels_package_imports_neither_transformers_nor_triton():
    code = "import sys, neurologic_kernels; print({'transformers', 'neurologic_kernels._triton'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
