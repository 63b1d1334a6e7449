"""Which models can run on the forked cache, and the module that runs each."""

from typing import Any

from ...errors import ModelError
from .bart import Bart
from .base import Family, Tuning
from .causal import Causal
from .t5 import T5

# Each is tested against its stock forward pass. Others may keep state outside attention, or shape their attention
# with a mask that never reaches a custom attention function, and would then run without an error but wrongly.
CAUSAL = (
    "gpt2", "gpt_neox", "opt", "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text",
    "phi", "phi3", "olmo2", "granite", "smollm3", "starcoder2",
)  # fmt: skip
FAMILIES: dict[str, type[Family]] = dict.fromkeys(CAUSAL, Causal) | {"t5": T5, "bart": Bart, "marian": Bart}
ENCODER_DECODER = tuple(kind for kind in FAMILIES if kind not in CAUSAL)


def check_config(config: Any) -> None:
    kind = config.model_type
    if kind not in FAMILIES:
        raise ModelError(f"model type {kind!r} cannot run on the forked cache. Supported: {', '.join(FAMILIES)}")
    if (kind in ENCODER_DECODER) != bool(config.is_encoder_decoder):
        raise ModelError(f"half of a {kind!r} model is not supported: load it with AutoModelForSeq2SeqLM")
    for option in ("add_cross_attention", "use_bidirectional_attention"):
        if getattr(config, option, False):
            raise ModelError(f"a {kind!r} model with {option}=True is not supported")
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if parameters.get("rope_type") in ("dynamic", "longrope"):
            raise ModelError(
                f"a {kind!r} model with {parameters['rope_type']!r} rotary scaling is not supported: "
                "its positions depend on the longest row of a batch"
            )


def check_model(model: Any) -> None:
    name = type(model).__name__
    if not hasattr(model, "config") or not hasattr(model, "base_model"):
        raise ModelError(f"expected a transformers model, not {name}. To load by name, use Decoder.from_pretrained")
    check_config(model.config)
    if not model.can_generate() or model.get_output_embeddings() is None:
        raise ModelError(f"{name} has no language-model head")
    if not any(part.__module__.startswith("transformers.models.") for part in type(model).__mro__):
        raise ModelError(f"{name} is not transformers' own code for {model.config.model_type!r}, so it is untested")
    devices = {str(parameter.device) for parameter in model.parameters()}
    if len(devices) > 1:
        raise ModelError(f"{name} is spread over {', '.join(sorted(devices))}; it must be on one device")


def unwrap(model: Any) -> Any:
    """The transformers model inside a torch.compile or PEFT wrapper. LoRA layers are part of it."""
    model = getattr(model, "_orig_mod", model)
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise ModelError("PEFT prompt learning is not supported: its virtual tokens live outside the model")
        return model.get_base_model()
    return model


def adapt(model: Any, tuning: Tuning | None = None) -> Family:
    model = unwrap(model)
    check_model(model)
    return FAMILIES[model.config.model_type](model, tuning or Tuning())
