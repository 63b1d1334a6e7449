"""The fixed-shape path: whole decodes through the kernels, steps without host reads, and graph replay."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from samples import wordy_model
from tape import HostReadError, Tape, TapeRecorder

from neurologic_fast import Decoder, devices

SCRIPTS = Path(__file__).parents[1] / "scripts"
SMALL = {"num_beams": 2, "max_new_tokens": 5, "lookahead_steps": 2, "lookahead_width": 2, "seed": 1}
REQUEST = {"prompt": "the man", "include": ["red wine", "dog"], "exclude": "cat", "stop": "."}


def pair(kind, tokenizer, device):
    """A decoder on the kernels whose graphs are counted, and one on the twins."""
    model = wordy_model(kind, tokenizer, 0).to(device)
    kernels, recorder = Decoder(model, tokenizer, "triton"), type("Recorder", (TapeRecorder,), {})
    kernels._engine.recorder = recorder
    return kernels, Decoder(model, tokenizer, "torch"), recorder


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {"lookahead": "greedy"}),
        ("llama", {"lookahead": "soft", "ordered": True}),
        ("gpt2", {"lookahead": "beam", "include": "dog", "clauses": [["a", {"not": "the"}]]}),
        ("gpt2", {"lookahead": "sample", "do_sample": True, "top_k": 3, "top_p": 0.9, "include": [], "exclude": []}),
        ("t5", {"max_candidates": 5}),
        ("bart", {}),
    ],
    ids=str,
)
def test_a_decode_through_kernels_and_graphs_equals_the_torch_one(bpe, device, kind, options):
    """The tape fails a capture that reads from the device, and replays wrongly whatever Python decided in one."""
    kernels, twins, recorder = pair(kind, bpe, device)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "CUDA graph capture failed")
        out = kernels.generate(**REQUEST | SMALL | options)
    expected = twins.generate(**REQUEST | SMALL | options)
    assert out.token_ids == expected.token_ids
    assert out.logprob == pytest.approx(expected.logprob, abs=1e-3)
    assert recorder.captures >= 2 and recorder.replays >= 4


def test_a_whole_step_with_one_token_phrases_reads_nothing(bpe, device):
    kernels, _, _ = pair("gpt2", bpe, device)
    kernels._engine.recorder = None
    request = kernels._read({"prompt": "the", "include": ["man", "a"], "exclude": "cat"}, SMALL | {"preset": "paper"})
    with torch.inference_mode():
        search = kernels._engine.prepare(request.tasks, request.options)
        search.step()
        with Tape().recording():
            search.step()
    assert search.state.length.tolist() == [2]


@pytest.mark.parametrize(
    "read", [bool, torch.nonzero, lambda x: x.tolist(), lambda x: x[x > 0], lambda _: torch.tensor(1)]
)
def test_the_guard_sees_host_reads(device, read):
    one = torch.ones(1)
    with pytest.raises(HostReadError), torch.inference_mode(), Tape().recording():
        read(one)


def test_graphs_are_reused_and_never_stale(bpe, device):
    kernels, twins, recorder = pair("gpt2", bpe, device)
    calls = [("the man", "dog", 4), ("the man", "dog", 8), ("a dog", "man", 4)]
    results, captures = [], []
    for prompt, word, beams in calls:
        results.append(kernels.generate(prompt, word, num_beams=beams, max_new_tokens=4))
        captures.append(recorder.captures)
    assert captures == [2, 4, 4]
    for (prompt, word, beams), result in zip(calls, results, strict=True):
        assert result.token_ids == twins.generate(prompt, word, num_beams=beams, max_new_tokens=4).token_ids


def test_a_failed_capture_warns_and_goes_on(bpe, device):
    kernels, twins, recorder = pair("gpt2", bpe, device)

    def refuse(self, part):
        raise RuntimeError("operation not permitted when stream is capturing")

    recorder.capture = refuse
    with pytest.warns(UserWarning, match="without graphs: operation not permitted"):
        assert kernels.generate(**REQUEST | SMALL).token_ids == twins.generate(**REQUEST | SMALL).token_ids
    assert kernels._engine.recorder is None


def test_auto_takes_the_twins_when_a_kernel_is_wrong(device, monkeypatch):
    from neurologic_kernels._triton import select

    monkeypatch.setattr(devices, "use_triton", lambda *_: True)
    monkeypatch.setattr(devices, "_kernels_work", devices._kernels_work.__wrapped__)
    assert devices.choose_backend("auto", device, torch.float32) == "triton"
    right = select.grouped_topk
    monkeypatch.setattr(select, "grouped_topk", lambda scores, groups, k: right(-scores, groups, k))
    with pytest.warns(UserWarning, match="PyTorch ops are used: grouped_topk"):
        assert devices.choose_backend("auto", device, torch.float32) == "torch"


def test_the_package_works_without_triton(tiny_folder):
    code = (
        "import sys; sys.modules['triton'] = None; from neurologic_fast import Decoder;"
        f"d = Decoder.from_pretrained({tiny_folder!r}); print(d.backend, d.generate('a', 'dog').satisfied)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["torch", "True"]


def test_every_kernel_compiles_for_real_gpus(device):
    run = subprocess.run([sys.executable, SCRIPTS / "compile_check.py"], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "sm_80" in run.stdout and "sm_90" in run.stdout


def test_the_gpu_check_runs_at_a_tiny_size(device):
    command = [sys.executable, SCRIPTS / "gpu_check.py", "--tiny"]
    run = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert run.returncode == 0, run.stdout + run.stderr
    assert "All checks passed" in run.stdout
