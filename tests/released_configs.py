"""Small models with the settings of released checkpoints.

Those that the tests can download are read from the hub. For the others, the base is the defaults of transformers'
config class, which follow a released checkpoint, and the tables add what the named checkpoint sets besides. The tables
have not been compared with the hub's files. Sizes, windows and token ids are cut down to fit.
"""

from transformers import AutoConfig, GenerationConfig

from support.synthetic import tiny_model, tiny_sizes

HUB = {
    "gpt2": "openai-community/gpt2",
    "llama": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "t5": "google/flan-t5-small",
    "bart": "facebook/bart-large-cnn",
    "whisper": "openai/whisper-tiny",
}
MIXED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
LONGROPE = {
    "rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 48,
    "short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.0, 4.0, 9.0, 30.0],
}  # fmt: skip
_BART_IDS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2}
_QWEN = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "eos_token_id": [338, 336]}
_GEMMA = {"pad_token_id": 0, "eos_token_id": [1, 106], "bos_token_id": 2}
# kind: (checkpoint, config, generation config)
FIELDS = {
    "qwen2": ("Qwen2.5-0.5B-Instruct", {"tie_word_embeddings": True}, _QWEN | {"repetition_penalty": 1.1}),
    "qwen3": ("Qwen3-0.6B", {"tie_word_embeddings": True}, _QWEN | {"temperature": 0.6, "top_p": 0.95}),
    "qwen2_moe": ("Qwen1.5-MoE-A2.7B-Chat", {}, _QWEN | {"repetition_penalty": 1.05}),
    "qwen3_moe": ("Qwen3-30B-A3B", {"norm_topk_prob": True}, _QWEN),
    "gemma2": ("gemma-2-2b-it", MIXED, _GEMMA),
    "gemma3_text": ("gemma-3-1b-it", MIXED, _GEMMA | {"do_sample": True, "top_k": 64, "top_p": 0.95}),
    "gemma3": ("gemma-3-4b-it", MIXED, _GEMMA | {"do_sample": True, "top_k": 64, "top_p": 0.95}),
    "gemma4_text": ("gemma-4-31B-it", MIXED | {"final_logit_softcapping": 30.0}, _GEMMA),
    "mistral": ("Mistral-7B-v0.1", {"sliding_window": 4}, {"bos_token_id": 1, "eos_token_id": 2}),
    "ministral": ("Ministral-8B-Instruct-2410", MIXED, {"bos_token_id": 1, "eos_token_id": 2}),
    "cohere2": ("c4ai-command-r7b-12-2024", MIXED | {"logit_scale": 0.25}, {"bos_token_id": 5}),
    "exaone4": ("EXAONE-4.0-32B", MIXED, {}),
    "olmo3": ("Olmo-3-7B-Instruct", MIXED, {}),
    "starcoder2": ("starcoder2-3b", {"sliding_window": 4}, {}),
    "phi": ("phi-2", {"partial_rotary_factor": 0.5}, {}),
    "phi3": ("Phi-3.5-mini-instruct", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 48}, {}),
    "phimoe": ("Phi-3.5-MoE-instruct", {"sliding_window": 4, "attention_bias": True, "lm_head_bias": True}, {}),
    "granite": ("granite-3.1-2b-instruct", {"embedding_multiplier": 12.0, "residual_multiplier": 0.22}, {}),
    "stablelm": ("stablelm-2-1_6b", {"use_qkv_bias": True}, {}),
    "opt": ("opt-350m", {"do_layer_norm_before": False, "word_embed_proj_dim": 16}, {"pad_token_id": 1}),
    "marian": (
        "opus-mt-en-de",
        {"activation_function": "swish", "pad_token_id": 339, "decoder_start_token_id": 339},
        {"bad_words_ids": [[339]], "forced_eos_token_id": 0, "num_beams": 4, "renormalize_logits": True},
    ),
    "mbart": ("mbart-large-50-one-to-many-mmt", _BART_IDS, {"forced_eos_token_id": 2, "forced_bos_token_id": 330}),
    "m2m_100": ("nllb-200-distilled-600M", _BART_IDS, {"forced_bos_token_id": 330}),
    "pegasus": ("pegasus-xsum", {"eos_token_id": 1}, {"forced_eos_token_id": 1, "length_penalty": 0.6, "num_beams": 8}),
    "blenderbot": (
        "blenderbot-400M-distill",
        {"bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1},
        {"encoder_no_repeat_ngram_size": 3, "no_repeat_ngram_size": 3, "forced_eos_token_id": 2, "min_length": 8},
    ),
    "mt5": ("mt5-small", {"eos_token_id": 1}, {}),
}


def released_model(kind, vocab):
    config, generation = FIELDS.get(kind, ("", {}, {}))[1:]
    if kind in HUB:
        released = AutoConfig.from_pretrained(HUB[kind])
        sizes = {released.attribute_map.get(name, name) for name in (*tiny_sizes(kind), "vocab_size")}
        sizes -= {"decoder_start_token_id", "scale_embedding"}
        config = {name: value for name, value in released.to_diff_dict().items() if name not in sizes}
        config = _fitted(config, vocab)
        generation = _fitted(GenerationConfig.from_pretrained(HUB[kind]).to_diff_dict(), vocab)
    model = tiny_model(kind, vocab, **config)
    vars(model.generation_config).update(generation, _from_model_config=False)
    return model


def _fitted(fields, vocab):
    def fit(value):
        if isinstance(value, dict):
            return dict(zip(value, fit(list(value.values())), strict=True))
        return [fit(one) for one in value] if isinstance(value, list) else value and value % vocab

    kept = {name: value for name, value in fields.items() if name not in ("model_type", "dtype", "min_length")}
    return {name: fit(value) if name.endswith(("_id", "_ids", "_tokens")) else value for name, value in kept.items()}
