"""Tokenizers and random-weight models that need no download, for the tests and the GPU check."""

import itertools
import json
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    PreTrainedTokenizerFast,
)

from .hybrid_models import HYBRIDS, hybrid_model

_TEXT = """the a man woman dog cat cats pet pets old stone wall bridge red wine ball park river runs throws catches
sits on in and near ha ho café naïve über straße 東京 京都 🦊"""
WORDS = _TEXT.split()
_CORPUS = [f"{a} {b}{end}" for a, b in itertools.product(WORDS, WORDS[:12]) for end in (".", ",", "")]
END = "<end>"
_IDS = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
_EXPERTS = {
    "num_experts": 4, "num_local_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2,
    "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16,
}  # fmt: skip


def byte_level_tokenizer(size: int = 340, pad_to: int = 0) -> Any:
    """Like GPT-2's. ``pad_to`` fills the vocabulary up with made-up words."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=[END], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(_CORPUS, trainer)
    recipe = json.loads(tokenizer.to_str())
    vocab = recipe["model"]["vocab"]
    for letters in itertools.islice(itertools.product("bdfghjklmnpqrstvwxz", repeat=4), max(0, pad_to - len(vocab))):
        vocab["Ġq" + "".join(letters)] = len(vocab)
    return _wrapped(Tokenizer.from_str(json.dumps(recipe)))


def sentencepiece_tokenizer(size: int = 120) -> Any:
    """Like Llama 2's: a mark for spaces, one before the text, and bytes for the characters that it lacks."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    corpus = [line for line in _CORPUS if "🦊" not in line and "都" not in line and "ï" not in line]
    trained.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=size, show_progress=False))
    learned = json.loads(trained.to_str())["model"]
    names = [END, "<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    merges = [tuple(pair) for pair in learned["merges"]]
    vocab = {name: index for index, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return _wrapped(tokenizer, unk_token="<unk>")


def _wrapped(tokenizer: Tokenizer, **special: str) -> Any:
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, bos_token=END, pad_token=END, **special)


def tiny_model(kind: str, vocab: int, seed: int = 0, **overrides: Any) -> Any:
    """Two layers of any supported family. The weights are large enough for context to change the logits."""
    if kind in HYBRIDS:
        return hybrid_model(kind, vocab, seed, **overrides)
    if kind == "gemma3":
        text = tiny_sizes("gemma3_text") | _IDS | {"vocab_size": vocab} | overrides
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        images = {"vision_config": vision | {"image_size": 8, "patch_size": 4}, "mm_tokens_per_image": 4}
        return random_model(kind, vocab, seed, text_config=text, initializer_range=0.3, **images)
    return random_model(kind, vocab, seed, **tiny_sizes(kind) | overrides)


def tiny_sizes(kind: str) -> dict[str, Any]:
    sizes: dict[str, Any] = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2}
    default = AutoConfig.for_model(kind)
    if kind in ("t5", "mt5"):
        sizes |= {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 2, "relative_attention_max_distance": 20}
        return sizes | {"relative_attention_num_buckets": 8, "decoder_start_token_id": 0, "initializer_factor": 1.5}
    if default.is_encoder_decoder:
        sizes |= {"decoder_layers": 2, "decoder_attention_heads": 4, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
        sizes |= {"init_std": 0.3, "decoder_start_token_id": 0}
        if kind == "whisper":
            return sizes | {"max_source_positions": 16, "max_target_positions": 128, "begin_suppress_tokens": None}
        return sizes | {"max_position_embeddings": 128, "scale_embedding": True, "forced_eos_token_id": None}
    sizes |= {"max_position_embeddings": 128, "initializer_range": 0.3}
    if kind == "opt":
        return sizes | {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.3}
    if kind != "gpt2":
        sizes["intermediate_size"] = 48
    if kind not in ("gpt2", "gpt_neox", "gpt_bigcode", "biogpt"):
        sizes |= {"num_key_value_heads": 2, "head_dim": 8}
    if kind == "gemma4_text":
        sizes |= {"hidden_size_per_layer_input": 0, "global_head_dim": 16}
    return sizes | {name: size for name, size in _EXPERTS.items() if getattr(default, name, None)}


def random_model(kind: str, vocab: int, seed: int = 0, **sizes: Any) -> Any:
    config = AutoConfig.for_model(kind, vocab_size=vocab, **_IDS | sizes)
    loader = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = (AutoModelForSpeechSeq2Seq if kind == "whisper" else loader).from_config(config)
        if hasattr(model, "final_logits_bias"):
            model.final_logits_bias.normal_()
    return model.eval()
