"""What a CUDA graph needs of a model and of the search, shown with the stand-ins of tape.py."""

import gc
import weakref

import pytest
import torch
from released_configs import released_model
from tape import Queue, Tape, queued
from transformers import LogitsProcessorList, TemperatureLogitsWarper

from neurologic_fast import Decoder, custom_generate
from neurologic_fast.api.decoder import session_of
from neurologic_fast.api.warm_up import warm_up
from neurologic_fast.integrations.adapters import generate
from neurologic_fast.runtime import attention, experts
from neurologic_fast.runtime.attention import ForwardContext, KVStorage
from neurologic_fast.runtime.families import FAMILIES, Tuning
from neurologic_kernels.forward import PATH
from support.hybrid_models import HYBRIDS, WRAPPERS
from support.judge import rescore
from support.synthetic import tiny_model

REQUEST = {"prompt": "the man", "include": "dog", "preset": "fast", "num_beams": 3, "max_new_tokens": 5}
MIXTURES = ["glm4_moe", "granitemoe", "mixtral", "olmoe", "phimoe", "qwen2_moe", "qwen3_moe"]
LONGROPE = {
    "rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 48, "short_mscale": 1.3,
    "long_mscale": 1.1, "short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [9.0] * 4,
}  # fmt: skip


def test_a_processor_sees_every_chunk_of_a_graphs_logits(bpe, monkeypatch):
    def on_graphs(model, tokenizer, **options):
        decoder = queued(Decoder(model, tokenizer, **options), Queue())
        session_of(decoder).engine.runner.chunk_rows = 4
        return decoder

    model, prompts = tiny_model("gpt2", len(bpe)), torch.arange(40, 64).view(12, 2)
    options = {"max_new_tokens": 3, "logits_processor": LogitsProcessorList([TemperatureLogitsWarper(0.5)])}
    options["attention_mask"] = torch.ones_like(prompts)
    monkeypatch.setattr(generate, "Decoder", on_graphs)
    ours = model.generate(prompts, **options, custom_generate=custom_generate(bpe))
    assert ours.tolist() == model.generate(prompts, **options).tolist()


def record_a_pass(model, monkeypatch):
    """It raises on a read from the device or a copy to it. Attention is left out, since its reference does both."""
    monkeypatch.setattr(attention, "forked_attention", lambda query, *_, **__: query)
    family = FAMILIES[model.config.model_type](model, Tuning())
    storage, table = KVStorage(1, 1, 1, family.dtype, family.device), torch.zeros(3, PATH + 1, dtype=torch.int64)
    forked, tape = ForwardContext.of(table, storage, None, "torch"), Tape()
    with torch.inference_mode(), tape.recording():
        family.run(family.embedding(table[:, 0]), forked, head=True)
    return family, [op for op, *_ in tape.entries]


@pytest.mark.parametrize("kind", [kind for kind in FAMILIES if kind not in ("whisper", *HYBRIDS)])
def test_no_listed_family_reads_the_device_in_its_pass(kind, monkeypatch):
    monkeypatch.setattr(experts, "has_grouped_kernel", lambda _: True)
    model = released_model(kind, 340)
    if kind in MIXTURES:
        model.set_experts_implementation("batched_mm")  # as transformers chooses during a capture
    family, ops = record_a_pass(model, monkeypatch)
    assert family.capturable() and (torch.ops.aten._grouped_mm.default in ops) == (kind in MIXTURES)
    assert kind not in MIXTURES or model.config._experts_implementation == "batched_mm"


def test_shared_keys_can_be_captured_but_not_recurrent_layers_or_sinks(monkeypatch):
    assert record_a_pass(tiny_model("gemma4", 340), monkeypatch)[0].capturable()
    monkeypatch.setattr(experts, "has_grouped_kernel", lambda _: True)
    others = [kind for kind in HYBRIDS if kind not in WRAPPERS]
    assert not any(FAMILIES[kind](tiny_model(kind, 340), Tuning()).capturable() for kind in others)


@pytest.mark.parametrize("kind", MIXTURES)
def test_experts_without_a_grouped_kernel_are_not_captured(kind):
    assert not FAMILIES[kind](released_model(kind, 340), Tuning()).capturable()


def test_phimoes_longrope_is_right_without_a_read(bpe, monkeypatch):
    model = tiny_model("phimoe", len(bpe), rope_parameters=LONGROPE)
    out = Decoder(model, bpe).generate(**REQUEST)
    assert out.logprob == pytest.approx(rescore(model, bpe("the man")["input_ids"], out.token_ids), abs=1e-3)
    assert record_a_pass(model, monkeypatch)[0].context_length == 48


def test_a_failed_capture_takes_the_other_graphs_with_it(bpe):
    queue = Queue()
    decoder = queued(Decoder(tiny_model("gpt2", len(bpe)), bpe), queue)
    expected, replays = decoder.generate(**REQUEST), queue.replays

    def refuse(work, sibling):
        raise RuntimeError("operation not permitted when stream is capturing")

    queue.capture = refuse
    with pytest.warns(UserWarning, match="without graphs: operation not permitted"):
        decoder.generate(**REQUEST | {"num_beams": 16})
    assert replays and not session_of(decoder).engine.runner.graphs.captured
    replays = queue.replays
    assert decoder.generate(**REQUEST).token_ids == expected.token_ids and queue.replays == replays


@pytest.mark.parametrize("kind", ["gpt2", "bart"])
def test_a_thread_keeps_no_old_kv_storage(bpe, kind):
    decoder = Decoder(tiny_model(kind, len(bpe)), bpe, "torch")
    decoder.generate(**REQUEST)
    pool = session_of(decoder).engine.runner.pool
    storage, pool.storage = weakref.ref(pool.storage), None
    gc.collect()
    assert storage() is None


@pytest.mark.parametrize("kind", ["gpt2", "t5", "whisper"])
def test_a_warm_up_runs_the_model_and_leaves_the_engine_idle(bpe, kind):
    model = tiny_model(kind, len(bpe))
    model.generation_config.no_timestamps_token_id = 1
    decoder = Decoder(model, bpe)
    with decoder.profile() as profile:
        warm_up(session_of(decoder))
    assert 0 < profile.steps < 10 and session_of(decoder).engine.idle


@pytest.mark.parametrize(("kind", "count"), [("gpt2", 50), ("t5", 12)])
def test_after_a_warm_up_varied_requests_compile_and_capture_nothing(bpe, device, kind, count):
    """Which variants and graphs a request takes does not depend on its logits, so the kernels need not run."""
    from support.variants import recorded, varied_requests

    queue, sizes = Queue(), {"max_position_embeddings": 512} if kind == "gpt2" else {}
    with recorded(dry=True) as launches:
        decoder = queued(Decoder(tiny_model(kind, len(bpe), **sizes).half(), bpe, "triton"), queue)
        warm_up(session_of(decoder))
        variants, captures = set(launches), queue.captures
        launches.clear()
        for request in varied_requests(count, longest=60):
            decoder.generate(**request)
    assert not set(launches) - variants and queue.captures == captures
    assert len(variants) / 2 < len(launches) <= len(variants) <= 60


def test_a_callers_hook_fires_in_every_pass(bpe):
    model, queue, calls = tiny_model("gpt2", len(bpe)), Queue(), []
    decoder = queued(Decoder(model, bpe, "torch"), queue, capture_hooks=False)
    decoder.generate(**REQUEST)
    replays, hook = queue.replays, model.lm_head.register_forward_hook(lambda *_: calls.append(1))
    with decoder.profile() as profile:
        decoder.generate(**REQUEST)
    assert len(calls) >= 5 and profile.steps >= 5 and queue.replays == replays
    hook.remove()
    decoder.generate(**REQUEST)
    assert queue.replays > replays


def test_graphs_stay_within_a_share_of_max_memory(bpe):
    model, request = tiny_model("gpt2", len(bpe)), REQUEST | {"num_beams": 100, "tokens_per_beam": 12}
    decoder = queued(Decoder(model, bpe, max_memory=3 << 20), Queue())
    assert decoder.generate(**request).token_ids == Decoder(model, bpe).generate(**request).token_ids
    engine = session_of(decoder).engine
    graphs = engine.runner.graphs
    assert 0 < graphs._table.nbytes + graphs._logits.nbytes < graphs.nbytes <= 3 << 18
    assert 3 < max(size for _, size in graphs.captured) < 100
    assert engine.scheduler.footprint([]).size(engine.runner) == graphs.nbytes
