"""GGUF files: what loads from them, and what is refused."""

import copy
import functools
import json
import struct
import zlib

import gguf
import pytest
import torch
from test_native_models import REQUEST, native_pass, varied

from neurologic_fast import Decoder, InputError, ModelError
from neurologic_fast.api.decoder import session_of
from neurologic_fast.integrations.cli import main
from neurologic_fast.runtime.gguf import GgufFile, load_gguf
from neurologic_fast.runtime.gguf.splitting import SPLITTINGS
from neurologic_fast.runtime.quantized_layers import QuantizedLayer
from neurologic_kernels.blocks import Arena
from support.gguf_writer import write_gguf
from support.judge import has, rescore
from support.synthetic import WORDS, tiny_model

WINDOWED = {"sliding_window": 5, "query_pre_attn_scalar": 8}
FAMILIES = {
    "gpt2": {"n_inner": 64},
    "llama": {"attention_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}},
    "mistral": {"sliding_window": 5},
    "mixtral": {},
    "qwen2": {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}},
    "qwen3": {"head_dim": 16, "tie_word_embeddings": True},
    "qwen3_moe": {"moe_intermediate_size": 32, "norm_topk_prob": True},
    "smollm3": {"num_hidden_layers": 4},
    "gemma": {},
    "gemma2": WINDOWED,
    "gemma3_text": WINDOWED | {"num_hidden_layers": 6},
    "phi3": {},
    "t5": {"d_ff": 64, "relative_attention_max_distance": 128, "initializer_factor": 0.5},
}
IDS = torch.arange(20, 50)[None]
load = functools.partial(Decoder.from_pretrained, device="cpu")


def model_of(kind, vocab, **more):
    sizes = {} if kind in ("gpt2", "t5") else {"intermediate_size": 64}
    return varied(tiny_model(kind, vocab, **sizes | {"initializer_range": 0.1} | FAMILIES[kind] | more))


@torch.no_grad()
def logits(model):
    model.set_attn_implementation("eager")  # the others leave out Gemma 2's soft cap
    return model(IDS, **{"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}).logits


def one_of(*kinds):
    return lambda name: kinds[zlib.crc32(name.encode()) % len(kinds)]


def error(ours, exact):
    """Of the median token, since a rounding can send a few to another expert."""
    return float((ours - exact).std(2).median() / exact.std())


@pytest.fixture(scope="module")
def llama(bpe):
    return model_of("llama", len(bpe))


@pytest.fixture
def file(llama, bpe, tmp_path):
    return write_gguf(llama, bpe, tmp_path / "model.gguf", one_of("Q8_0"))


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.filterwarnings("error:this .* differs from its native pass")
def test_each_family_has_its_originals_logits_and_runs_in_blocks(bpe, kind, tmp_path):
    model = model_of(kind, len(bpe))
    plain = load(write_gguf(model, bpe, tmp_path / "plain.gguf"))
    torch.testing.assert_close(logits(plain.model), logits(model), atol=1e-4, rtol=1e-4)
    assert session_of(plain).model.kv_dtype == torch.float32

    path = write_gguf(model, bpe, tmp_path / "mixed.gguf", one_of("Q8_0", "Q4_0", "Q5_0", "Q4_1", "BF16", "Q8_0"))
    decoder, widened = load(path), load(path, dtype="float32").model
    assert error(logits(decoder.model), logits(widened)) < 0.05 and error(logits(widened), logits(model)) < 0.5
    assert bool(native_pass(decoder)) == (kind not in ("mixtral", "qwen3_moe"))
    out = decoder.generate(**REQUEST)
    assert out.satisfied and has("red wine", out.text)
    assert out.logprob == pytest.approx(rescore(widened, bpe(REQUEST["prompt"])["input_ids"], out.token_ids), abs=0.3)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_k_quants_stay_in_blocks_and_are_the_gguf_packages_weights(bpe, kind, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256, "initializer_range": 0.03}
    path = write_gguf(
        model_of(kind, len(bpe), head_dim=64, **sizes), bpe, tmp_path / "k.gguf", one_of("Q4_K", "Q5_K", "Q6_K")
    )
    decoder, widened = load(path), load(path, dtype="float32").model
    stored = {
        one.name: torch.from_numpy(gguf.dequantize(one.data, one.tensor_type).copy())
        for one in gguf.GGUFReader(path).tensors
    }
    torch.testing.assert_close(widened.model.layers[1].self_attn.v_proj.weight.data, stored["blk.1.attn_v.weight"])
    torch.testing.assert_close(decoder.model.state_dict(), widened.state_dict())
    assert sum(weight.nbytes for weight in decoder.model.parameters()) < path.stat().st_size / 10
    assert error(logits(decoder.model), logits(widened)) < 0.03
    assert decoder.model.generate(IDS, max_new_tokens=2, min_new_tokens=2).shape == (1, IDS.shape[1] + 2)


@pytest.mark.parametrize(
    "options",
    [{"max_new_tokens": 40}, {"preset": "paper", "num_beams": 2, "lookahead": "soft", "lookahead_steps": 2}],
    ids=["default", "soft"],
)
def test_every_way_to_run_it_agrees_with_a_cache_in_16_bits(file, bpe, options):
    decoder, request = load(file), REQUEST | {"prompt": " ".join(WORDS[:12] * 5)} | options
    others = load(file, backend="torch"), Decoder(copy.deepcopy(decoder.model), decoder.tokenizer)
    widened, prompt = load(file, dtype="float32").model, bpe(request["prompt"])["input_ids"]
    for one in (decoder, *others):
        out = one.generate(**request)
        assert out.satisfied and out.logprob == pytest.approx(rescore(widened, prompt, out.token_ids), abs=0.2)
        assert {pool.dtype for pool in session_of(one).engine.runner.pool.storage.layers.values()} == {torch.float16}
        assert any(isinstance(layer, QuantizedLayer) for layer in one.model.modules())


def test_for_a_gpu_every_weight_is_widened_on_the_device(file):
    """The meta device stands in for the card."""
    model, _ = load_gguf(GgufFile(str(file), str), torch.device("meta"), torch.bfloat16, "triton")
    assert {(weight.device.type, weight.dtype) for weight in model.parameters()} == {("meta", torch.bfloat16)}
    assert error(logits(load(file, dtype="bfloat16").model).float(), logits(load(file, dtype="float32").model)) < 0.05


def test_llama_3s_rotary_factors_apply(bpe, tmp_path):
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    model = model_of("llama", len(bpe), rope_parameters=rope | {"original_max_position_embeddings": 16})
    factors = 10_000.0 ** -(torch.arange(4) / 4) / model.model.rotary_emb.inv_freq
    unsaid = dict.fromkeys(f"llama.rope.scaling.{key}" for key in ("type", "factor"))
    path = write_gguf(model, bpe, tmp_path / "m.gguf", keys=unsaid, tensors={"rope_freqs.weight": factors})
    torch.testing.assert_close(logits(load(path).model), logits(model), atol=1e-4, rtol=1e-4)


def test_a_split_file_opens_by_any_part_and_a_missing_part_is_named(llama, bpe, file, tmp_path):
    write_gguf(llama, bpe, tmp_path / "split.gguf", one_of("Q8_0"), split_max_tensors=12)
    parts = sorted(tmp_path.glob("split-*"))
    assert len(parts) == 3
    for decoder in (load(parts[1]), load(tmp_path, gguf_file=parts[0].name)):
        assert torch.equal(logits(decoder.model), logits(load(file).model))
    parts[2].unlink()
    with pytest.raises(ModelError, match="00003-of-00003"):
        load(parts[0])
    with pytest.raises(ModelError, match="3 parts"):
        load(parts[0].rename(tmp_path / "alone.gguf"))


def test_the_tokenizer_template_and_end_ids_come_from_the_file(tokenizer, tmp_path):
    own = copy.deepcopy(tokenizer)
    own.add_special_tokens({"additional_special_tokens": ["<|im_end|>"]})
    own.add_tokens(["<think>"])
    own.chat_template = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    path = write_gguf(model_of("llama", len(own) + 5), own, tmp_path / "m", keys={"tokenizer.ggml.add_bos_token": True})
    decoder, chat = load(path), [{"role": "user", "content": "the man"}]
    ours = decoder.tokenizer
    for text in ["the old man", " naïve  straße\n東京🦊", "a<|im_end|> dog", *WORDS]:
        assert ours(text)["input_ids"] == [own.bos_token_id, *own(text)["input_ids"]]
    assert len(ours) == len(own) and ours.apply_chat_template(chat) == own.apply_chat_template(chat)
    assert ours.decode(ours("a<think><|im_end|>")["input_ids"], skip_special_tokens=True) == "a<think>"
    assert decoder.model.generation_config.eos_token_id == [own.eos_token_id, own.convert_tokens_to_ids("<|im_end|>")]
    assert max(decoder.generate(chat, "dog", do_sample=True, top_k=0, seed=0, max_new_tokens=99).token_ids) < len(own)


def test_a_real_tokenizer_gives_its_own_ids(smol, tmp_path):
    own = smol.tokenizer
    path = write_gguf(model_of("qwen3", len(own)), own, tmp_path / "m.gguf", keys={"tokenizer.ggml.pre": "smollm"})
    ours, text = load(path).tokenizer, "<|im_start|>It's 12,345.6 km\r\n\n   to 東京 🦊<|im_end|>\n\tdef f(x):  pass "
    assert ours(text)["input_ids"] == own(text)["input_ids"]


@pytest.mark.parametrize(
    ("name", "pieces"),
    [
        ("llama-bpe", ["iPad", "'S", " ", "123", "45", "!\n"]),
        ("qwen2", ["iPad", "'S", " ", "1", "2", "3", "4", "5", "!\n"]),
        ("tekken", ["i", "Pad", "'S", " ", "1", "2", "3", "4", "5", "!\n"]),
        ("gpt-4o", ["i", "Pad'S", " ", "123", "45", "!\n"]),
    ],
)
def test_the_splitting_rules(name, pieces):
    import regex

    assert regex.findall(*SPLITTINGS[name].patterns, "iPad'S 12345!\n") == pieces


@pytest.fixture
def allocates_nothing(monkeypatch):
    monkeypatch.setattr(Arena, "empty", lambda *_: pytest.fail("memory was taken for weights"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"general.architecture": "mamba"}, "architecture 'mamba'"),
        ({"llama.block_count": 2_000_000_000}, "block_count.*impossible"),
        ({"llama.block_count": 3}, "lacks the tensor 'blk.2"),
        ({"llama.block_count": 1}, "no place for its tensor 'blk.1"),
        ({"llama.embedding_length": 1 << 30}, "token_embd.*shape"),
        ({"llama.attention.head_count": 0}, "head_count.*impossible"),
        ({"llama.attention.head_count_kv": 3}, "cannot share"),
        ({"llama.feed_forward_length": "many"}, "feed_forward_length.*wrong type"),
        ({"llama.context_length": None}, "lacks the key 'llama.context_length'"),
        ({"llama.rope.scaling.type": "magic"}, "rotary scaling 'magic'"),
    ],
)
def test_impossible_keys_are_named(llama, bpe, tmp_path, allocates_nothing, change, message):
    with pytest.raises(ModelError, match=message):
        load(write_gguf(llama, bpe, tmp_path / "m.gguf", one_of("Q8_0"), change))


@pytest.mark.parametrize(("key", "value"), [("model", "bert"), ("pre", "unheard-of")])
def test_an_unknown_tokenizer_is_named(llama, bpe, tmp_path, allocates_nothing, key, value):
    with pytest.raises(ModelError, match=value):
        load(write_gguf(llama, bpe, tmp_path / "m.gguf", one_of("Q8_0"), {f"tokenizer.ggml.{key}": value}))


def test_a_damaged_file_is_named(file, allocates_nothing):
    data = file.read_bytes()
    entry = data.index(b"blk.0.attn_v.weight") + len(b"blk.0.attn_v.weight")  # its dimensions, type and offset follow
    tokens = data.index(b"tokenizer.ggml.tokens") + len(b"tokenizer.ggml.tokens") + 8

    def patched(at, code, value):
        return data[:at] + struct.pack(code, value) + data[at + struct.calcsize(code) :]

    for content, message in [
        (b"", "empty"),
        (b"version https://git-lfs", "no GGUF file"),
        *((data[:size], "cut short") for size in (6, 30, tokens + 40, entry + 3, len(data) // 2, len(data) - 40)),
        (patched(4, "<I", 1), "version is 1"),
        (patched(8, "<Q", 1 << 60), "impossible number of tensors"),
        (patched(tokens, "<Q", 1 << 40), "impossible number of items"),
        (patched(tokens + 8, "<Q", 1 << 62), "impossible"),
        (patched(entry, "<I", 9), "number of dimensions"),
        (patched(entry + 4, "<Q", 33), "impossible in Q8_0"),
        (patched(entry + 12, "<Q", 1 << 50), "size is impossible"),
        (patched(entry + 20, "<I", 999), "unknown type 999"),
        (patched(entry + 20, "<I", gguf.GGMLQuantizationType.I8), "type I8"),
        (patched(entry + 24, "<Q", 0), "overlaps"),
    ]:
        file.write_bytes(content)
        with pytest.raises(ModelError, match=message):
            load(file)


def test_what_does_not_apply_is_refused(file, llama, bpe, tmp_path):
    with pytest.raises(ModelError, match="quantized already"):
        load(file, quantize="int4")
    with pytest.raises(InputError, match="device_map"):
        load(file, device_map="auto")
    with pytest.raises(ModelError, match="no file"):
        load(tmp_path / "other.gguf")
    with pytest.raises(ModelError, match=r"gguf_file.*model\.gguf"):
        load(tmp_path)
    assert session_of(load(write_gguf(llama, bpe, tmp_path / "f.gguf", one_of("F16")), quantize="int4")).model.quantized


def test_the_command_line_takes_a_file_or_names_one_in_a_folder(file, tmp_path, capsys):
    flags = ["--prompt", "the man", "--include", "dog", "--max-new-tokens", "6", "--device", "cpu"]
    assert main(["generate", "--model", str(file), *flags]) == 0
    text = capsys.readouterr().out
    requests, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    requests.write_text('{"prompt": "the man"}\n')
    files = ["--input", str(requests), "--output", str(output)]
    assert main(["generate", "--model", str(tmp_path), "--gguf-file", file.name, *files, *flags[2:]]) == 0
    assert "dog" in text and json.loads(output.read_text())["text"] == text.removesuffix("\n")
