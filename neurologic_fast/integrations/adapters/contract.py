"""What becomes of each field of transformers' GenerationConfig, and of each argument of generate()."""

from collections.abc import Mapping
from typing import Any

import torch

from ...errors import InputError

HONOURED = frozenset((
    # By the search itself.
    "max_length", "max_new_tokens", "min_length", "min_new_tokens", "early_stopping", "stop_strings", "do_sample",
    "num_beams", "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff",
    "length_penalty", "no_repeat_ngram_size", "forced_bos_token_id", "forced_eos_token_id", "num_return_sequences",
    "output_scores", "output_logits", "return_dict_in_generate", "pad_token_id", "bos_token_id", "eos_token_id",
    "decoder_start_token_id", "force_words_ids", "inputs", "generation_config", "streamer", "custom_generate",
    # By transformers' own processors and criteria, which the search calls.
    "max_time", "repetition_penalty", "encoder_repetition_penalty", "bad_words_ids", "renormalize_logits",
    "remove_invalid_values", "exponential_decay_length_penalty", "suppress_tokens", "begin_suppress_tokens",
    "sequence_bias", "encoder_no_repeat_ngram_size", "watermarking_config", "logits_processor", "stopping_criteria",
    "prefix_allowed_tokens_fn", "negative_prompt_ids", "negative_prompt_attention_mask",
    # These say how transformers is to get a result sooner. The result is the same without them.
    "use_cache", "cache_implementation", "cache_config", "max_cache_len", "compile_config", "disable_compile",
    "continuous_batching_config", "low_memory", "prefill_chunk_size", "use_mtp", "assistant_model",
    "num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold",
    "prompt_lookup_num_tokens", "max_matching_ngram_size", "assistant_early_exit", "assistant_lookbehind",
    "target_lookbehind", "speculation_type", "transformers_version",
))  # fmt: skip
# Each with the value, besides None, at which it asks for nothing.
REFUSED = {
    "num_beam_groups": 1, "diversity_penalty": 0, "penalty_alpha": 0, "dola_layers": None, "constraints": None,
    "token_healing": False, "output_attentions": False, "output_hidden_states": False, "is_assistant": False,
    "assistant_ensemble_weight": None, "synced_gpus": False,
    "guidance_scale": 1,  # with beams, since its processor keeps a cache by the row
}  # fmt: skip
_MODEL_INPUTS = (
    "attention_mask", "decoder_attention_mask", "position_ids", "encoder_outputs", "use_cache", "logits_to_keep",
    "cache", "past_key_values", "cache_position", "tokenizer",
)  # fmt: skip


def check_contract(config: Any, arguments: Mapping[str, Any], model_inputs: Mapping[str, Any], model: Any) -> None:
    given = {name: getattr(config, name, None) for name in REFUSED} | {n: v for n, v in arguments.items() if v}
    asked = [name for name, idle in REFUSED.items() if given[name] not in (None, idle)]
    asked = [name for name in asked if name != "guidance_scale" or config.num_beams > 1]
    for name, value in model_inputs.items():
        text_only = name == "token_type_ids" and model.config.model_type == "gemma3" and not value.any()
        absent = value is None or value is False or (isinstance(value, Mapping) and not value)
        if name not in _MODEL_INPUTS and not absent and not text_only:
            asked.append(name)
    positions, mask = model_inputs.get("position_ids"), model_inputs.get("attention_mask")
    if positions is not None:
        mask = torch.ones_like(positions) if mask is None else mask
        asked += ["position_ids"] * bool(((positions != mask.cumsum(-1) - 1) & (mask != 0)).any())
    if asked:
        raise InputError(f"custom_generate does not support {', '.join(dict.fromkeys(asked))}")
