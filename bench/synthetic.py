"""Tokenizers and random-weight models that need no download, for the tests and the GPU check."""

import itertools
import json
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, PreTrainedTokenizerFast

_TEXT = """the a man woman dog cat cats pet pets old stone wall bridge red wine ball park river runs throws catches
sits on in and near ha ho café naïve über straße 東京 京都 🦊"""
WORDS = _TEXT.split()
_CORPUS = [f"{a} {b}{end}" for a, b in itertools.product(WORDS, WORDS[:12]) for end in (".", ",", "")]
END = "<end>"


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
    sizes: dict[str, Any] = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2}
    if kind == "t5":
        sizes |= {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 2, "relative_attention_max_distance": 20}
        sizes |= {"relative_attention_num_buckets": 8, "decoder_start_token_id": 0, "initializer_factor": 1.5}
    elif kind in ("bart", "marian"):
        sizes |= {"decoder_layers": 2, "decoder_attention_heads": 4, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
        sizes |= {"max_position_embeddings": 128, "init_std": 0.3, "scale_embedding": True}
        sizes |= {"decoder_start_token_id": 0, "forced_eos_token_id": None}
    else:
        sizes |= {"max_position_embeddings": 128, "initializer_range": 0.3}
        if kind == "opt":
            sizes |= {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.3}
        elif kind != "gpt2":
            sizes["intermediate_size"] = 48
        if kind not in ("gpt2", "opt", "gpt_neox"):
            sizes |= {"num_key_value_heads": 2, "head_dim": 8}
    return random_model(kind, vocab, seed, **sizes | overrides)


def random_model(kind: str, vocab: int, seed: int = 0, **sizes: Any) -> Any:
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = AutoConfig.for_model(kind, vocab_size=vocab, **ids | sizes)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = (AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM).from_config(config)
        if hasattr(model, "final_logits_bias"):
            model.final_logits_bias.normal_()
    return model.eval()
