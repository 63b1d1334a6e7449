"""The GPU's path: whole decodes through the kernels, steps without host reads, and graph replay."""

import os
import random
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from samples import random_request, wordy_model
from tape import HostReadError, Queue, Tape, TapeQueue, queued

from neurologic_fast import Decoder, Forest, inflections
from neurologic_fast.api import trial
from neurologic_fast.api.decoder import session_of
from neurologic_fast.runtime import devices

SCRIPTS = Path(__file__).parents[1] / "scripts"
SMALL = {"num_beams": 2, "max_new_tokens": 5, "lookahead_steps": 2, "lookahead_width": 2, "seed": 1}
REQUEST = {"prompt": "the man", "include": ["red wine", "dog"], "exclude": "cat", "stop": "."}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def pair(kind, tokenizer, device):
    """A decoder on the kernels whose graphs are counted, and one on the torch references."""
    model = wordy_model(kind, tokenizer, 0).to(device)
    queue = TapeQueue()
    return queued(Decoder(model, tokenizer, "triton"), queue), Decoder(model, tokenizer, "torch"), queue


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {"lookahead": "greedy"}),
        ("gpt2", {"lookahead": "beam", "include": "dog", "clauses": [["a", {"not": "the"}]]}),
        ("t5", {"max_candidates": 5}),
        slow("llama", {"lookahead": "soft", "ordered": True}),
        slow(
            "gpt2", {"lookahead": "sample", "do_sample": True, "top_k": 3, "top_p": 0.9, "include": [], "exclude": []}
        ),
        slow("bart", {}),
    ],
    ids=str,
)
def test_a_decode_through_kernels_and_graphs_equals_the_torch_one(bpe, device, kind, options):
    kernels, reference, queue = pair(kind, bpe, device)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "CUDA graph capture failed")
        out = kernels.generate(**REQUEST | SMALL | options)
    expected = reference.generate(**REQUEST | SMALL | options)
    assert out.token_ids == expected.token_ids
    assert out.logprob == pytest.approx(expected.logprob, abs=1e-3)
    assert queue.captures >= 2 and queue.replays >= 1


def test_a_step_without_lookahead_never_waits_for_the_device(bpe, device):
    kernels, _, queue = pair("gpt2", bpe, device)
    session = session_of(kernels)
    for request in (REQUEST, {"prompt": "a", "exclude": "the"}):
        session.engine.add(session.parse(request, SMALL | {"min_new_tokens": 5, "preset": "fast"}))
    for _ in range(2):  # the requests join, and their buckets are captured
        session.engine.step()
    late = queue.late_reads
    with Tape().recording():
        session.engine.step()
    assert [table.state.length.tolist() for table in session.engine.tables] == [[[3]], [[3]]]
    assert queue.late_reads > late and queue.blocking_reads == 0


@pytest.mark.parametrize(
    "read", [bool, torch.nonzero, lambda x: x.tolist(), lambda x: x[x > 0], lambda _: torch.tensor(1)]
)
def test_the_guard_sees_host_reads(device, read):
    one = torch.ones(1)
    with pytest.raises(HostReadError), torch.inference_mode(), Tape().recording():
        read(one)


def test_graphs_serve_requests_of_any_shape(bpe, device):
    kernels, reference, queue = pair("gpt2", bpe, device)
    requests = [
        {"prompt": "the man", "include": "dog", "max_new_tokens": 3},
        {"prompt": "a dog runs in", "include": [["cat", "man"], "a"], "exclude": "the", "max_new_tokens": 4},
        {"prompt": "a cat", "forest": Forest(Forest.either("runs", "sits on"), "a")},
        {"prompt": "a dog", "scorer": lambda texts, _: [-len(text) for text in texts], "max_new_tokens": 3},
    ]
    for request in requests:
        replays = queue.replays
        ours, theirs = (one.generate(**request, num_beams=2, preset="fast") for one in (kernels, reference))
        assert ours.token_ids == theirs.token_ids
        assert queue.replays > replays
    captured = session_of(kernels).engine.runner.graphs.captured
    assert queue.captures == len(captured) <= 4  # one row, two rows, and two sizes of prefill


def test_forty_requests_capture_each_bucket_once_and_forty_more_none(bpe):
    """On the torch references, since the interpreter would take an hour. What is captured does not depend on that."""
    queue, rng = Queue(), random.Random(0)
    decoder = queued(Decoder(wordy_model("gpt2", bpe, 0), bpe), queue)
    captures = []
    for _ in range(2):
        for _ in range(40):
            decoder.generate(**random_request(rng), max_new_tokens=rng.randint(6, 12), length_penalty=rng.random() / 2)
        captures.append(queue.captures)
    assert captures == [len(session_of(decoder).engine.runner.graphs.captured)] * 2 and queue.captures <= 10


def rows(decoder, requests, **options):
    with decoder.profile() as profile:
        outs = decoder.generate_batch(requests, **options)
    return [out.token_ids for out in outs], profile.rows


def test_the_papers_search_runs_few_more_rows_through_the_kernels(bpe, device):
    kernels, reference, _ = pair("gpt2", bpe, device)
    options = {"preset": "paper", "num_beams": 3, "max_new_tokens": 6, "lookahead_steps": 3}
    (tokens, padded), (expected, exact) = (rows(one, [REQUEST], **options) for one in (kernels, reference))
    assert tokens == expected and padded <= 1.35 * exact


@pytest.mark.parametrize(
    ("sets", "options"), [(1, {"preset": "paper", "num_beams": 4, "max_new_tokens": 10}), (8, {})], ids=str
)
def test_buckets_and_late_reads_cost_few_rows(gpt2, sets, options):
    words = "kite fly beach bread bake oven ferry miss rain violin repair shop horse ride field child read book "
    words += "boat sail lake chef cut onion"
    include = [list(map(inflections, words.split()[at : at + 3])) for at in range(0, 3 * sets, 3)]
    requests = [{"prompt": "The man", "include": clauses, "stop": "."} for clauses in include]
    (tokens, padded), (expected, exact) = (
        rows(one, requests, **{"preset": "fast"} | options)
        for one in (queued(Decoder(gpt2.model, gpt2.tokenizer), Queue()), gpt2)
    )
    assert tokens == expected and padded <= 1.35 * exact


@pytest.mark.slow
def test_auto_takes_torch_when_a_kernel_is_wrong(device, monkeypatch):
    from neurologic_kernels._triton import select

    monkeypatch.setattr(devices, "use_triton", lambda *_: True)
    monkeypatch.setattr(devices, "_kernels_work", devices._kernels_work.__wrapped__)
    assert devices.choose_backend("auto", device, torch.float32) == "triton"
    right = select.grouped_topk
    monkeypatch.setattr(select, "grouped_topk", lambda scores, groups, k: right(-scores, groups, k))
    with pytest.warns(UserWarning, match="PyTorch ops are used: grouped_topk"):
        assert devices.choose_backend("auto", device, torch.float32) == "torch"


@pytest.mark.slow
def test_auto_takes_torch_when_the_fused_step_is_wrong(bpe, device, monkeypatch):
    from neurologic_fast.search.fused.step import FusedSearch

    session = session_of(Decoder(wordy_model("gpt2", bpe, 0).to(device), bpe, "triton"))
    monkeypatch.setattr(trial, "_passed", set())
    assert trial.step_works(session.model, session.parser, 1 << 30) and trial._passed.pop() == session.model.device
    right = FusedSearch.select
    monkeypatch.setattr(FusedSearch, "select", lambda self, candidates, rank: right(self, candidates, -rank))
    with pytest.warns(UserWarning, match="the fused step does not work"):
        assert not trial.step_works(session.model, session.parser, 1 << 30)


def test_the_package_works_without_triton(tiny_folder):
    code = (
        "import sys; sys.modules['triton'] = None; from neurologic_fast import Decoder;"
        f"d = Decoder.from_pretrained({tiny_folder!r}); print(d.backend, d.generate('a', 'dog').satisfied)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["native", "True"]


@pytest.mark.parametrize(("capability", "only"), [("90", ""), ("89", "attention"), slow("89", ""), slow("80", "")])
def test_every_kernel_compiles_for_real_gpus(device, capability, only):
    """sm_89 has the least shared memory, of which only attention takes much."""
    command = [sys.executable, SCRIPTS / "compile_check.py", "--quick", "--capability", capability, "--only", only]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert f"sm_{capability}" in run.stdout


@pytest.mark.parametrize("only", ["time the default", slow("")])
def test_the_gpu_check_runs_at_a_tiny_size(device, only):
    command = [sys.executable, SCRIPTS / "gpu_check.py", "--tiny", "--only", only]
    run = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert run.returncode == 0, run.stdout + run.stderr
    assert "All checks passed" in run.stdout


@pytest.mark.slow
def test_the_gpu_check_stops_when_its_time_is_up(device):
    command = [sys.executable, SCRIPTS / "gpu_check.py", "--tiny", "--seconds", "0"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 1 and "not run: adapters" in run.stdout, run.stdout + run.stderr
