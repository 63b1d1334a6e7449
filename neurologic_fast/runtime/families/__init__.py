"""Which models can run on the forked cache, and the module that runs each."""

from typing import Any

from ...errors import ModelError
from ..quantized_layers import QuantizedLayer
from .bart import Bart
from .base import Family, Tuning
from .causal import Causal
from .t5 import T5
from .whisper import Features, Whisper

__all__ = ["CAUSAL", "ENCODER_DECODER", "Family", "Features", "Tuning", "Whisper", "check_config", "unwrap"]

# Each is tested against its stock forward pass. Others may keep state outside attention, or shape their attention
# with a mask that never reaches a custom attention function, and would then run without an error but wrongly.
CAUSAL = (
    "apertus", "arcee", "biogpt", "cohere", "cohere2", "ernie4_5", "exaone4", "gemma", "gemma2", "gemma3",
    "gemma3_text", "gemma4", "gemma4_text", "glm", "glm4", "glm4_moe", "gpt2", "gpt_bigcode", "gpt_neox", "gpt_oss",
    "granite", "granitemoe", "helium", "hunyuan_v1_dense", "lfm2", "llama", "ministral", "ministral3", "mistral",
    "mixtral", "nemotron", "olmo", "olmo2", "olmo3", "olmoe", "opt", "phi", "phi3", "phimoe", "qwen2", "qwen2_moe",
    "qwen3", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_moe", "qwen3_next", "seed_oss",
    "smollm3", "stablelm", "starcoder2",
)  # fmt: skip
FAMILIES: dict[str, type[Family]] = {
    **dict.fromkeys(CAUSAL, Causal),
    **dict.fromkeys(("t5", "mt5"), T5),
    **dict.fromkeys(("bart", "blenderbot", "m2m_100", "marian", "mbart", "pegasus"), Bart),
    "whisper": Whisper,
}
ENCODER_DECODER = tuple(kind for kind in FAMILIES if kind not in CAUSAL)
_WRONG = {"deepseek_v3": "its keys and values differ in size"}
_UNSUPPORTED = ("add_cross_attention", "use_bidirectional_attention")


def check_config(config: Any, unlisted: bool = False) -> None:
    kind = config.model_type
    if kind in _WRONG:
        raise ModelError(f"model type {kind!r} cannot run on the forked cache: {_WRONG[kind]}")
    if kind not in FAMILIES and (not unlisted or config.is_encoder_decoder):
        way = "" if config.is_encoder_decoder else " To try it after a check of its logits, pass allow_unlisted=True."
        raise ModelError(
            f"model type {kind!r} is not known to run on the forked cache.{way} Listed: {', '.join(FAMILIES)}"
        )
    if (kind in ENCODER_DECODER) != bool(config.is_encoder_decoder):
        raise ModelError(f"half of a {kind!r} model is not supported: load it with AutoModelForSeq2SeqLM")
    config = config if config.is_encoder_decoder else config.get_text_config()
    for option in _UNSUPPORTED:
        if getattr(config, option, False) not in (False, None, "vision"):
            raise ModelError(f"a {kind!r} model with {option}={getattr(config, option)} is not supported")
    if getattr(config, "is_causal", True) is False:
        raise ModelError(f"a {kind!r} model with is_causal=False is not supported: a token would see later ones")
    if kind == "olmoe" and getattr(config, "sliding_window", None):
        raise ModelError("an 'olmoe' model with a sliding_window is not supported: transformers' own masks ignore it")
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        nested = parameters is not rope and parameters.get("rope_type") == "longrope"
        if nested or (parameters.get("rope_type") == "dynamic" and not parameters.get("alpha")):
            raise ModelError(
                f"a {kind!r} model with {parameters['rope_type']!r} rotary scaling is not supported: "
                "its positions depend on the longest row of a batch"
            )


def check_model(model: Any, unlisted: bool) -> None:
    name = type(model).__name__
    if not hasattr(model, "config") or not hasattr(model, "base_model"):
        raise ModelError(f"expected a transformers model, not {name}. To load by name, use Decoder.from_pretrained")
    check_config(model.config, unlisted)
    if not model.can_generate() or model.get_output_embeddings() is None:
        raise ModelError(f"{name} has no language-model head")
    if not any(part.__module__.startswith("transformers.models.") for part in type(model).__mro__):
        raise ModelError(f"{name} is not transformers' own code for {model.config.model_type!r}, so it is untested")
    devices = {str(parameter.device) for parameter in model.parameters()}
    if len(devices) > 1:
        raise ModelError(f"{name} is spread over {', '.join(sorted(devices))}; it must be on one device")
    if devices != {"cpu"} and any(isinstance(layer, QuantizedLayer) for layer in model.modules()):
        raise ModelError(f"{name} has quantized weights, which cannot leave the CPU. Load it again for that device")


def unwrap(model: Any) -> Any:
    """The transformers model inside a torch.compile or PEFT wrapper. LoRA layers are part of it."""
    model = getattr(model, "_orig_mod", model)
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise ModelError("PEFT prompt learning is not supported: its virtual tokens live outside the model")
        return model.get_base_model()
    return model
