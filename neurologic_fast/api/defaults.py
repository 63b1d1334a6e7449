"""What "auto" supplies for the options that the caller left out."""

import copy
from collections.abc import Mapping
from typing import Any

from ..common import limits
from ..constraints.program import Program

# Whoever sets one of these is asking for the search that it belongs to.
SEARCH_OPTIONS = (
    "lookahead", "partial_weight", "clause_reward", "max_clauses_behind", "drop_trailing", "tokens_per_beam",
    "max_candidates",
)  # fmt: skip
_TRANSFORMERS = {
    "num_beams": 1, "length_penalty": 1.0, "no_repeat_ngram_size": 0, "early_stopping": False,
    "repetition_penalty": 1.0, "temperature": 1.0, "top_k": 50, "top_p": 1.0,
}  # fmt: skip
_TRANSLATION = {"num_beams": 5, "early_stopping": False}
SENTENCE, PARAGRAPH, REPLY = 32, 256, 1024  # tokens
_SENTENCE_WORDS = 32


def task_prefixes(model_config: Any) -> list[str]:
    tasks = getattr(model_config, "task_specific_params", None) or {}
    return [settings["prefix"] for settings in tasks.values() if settings.get("prefix")]


def for_task(config: Any, model_config: Any, prompt: Any) -> Any:
    """``config`` with the settings that a T5 checkpoint keeps for the task whose prefix opens ``prompt``."""
    for settings in (getattr(model_config, "task_specific_params", None) or {}).values():
        if isinstance(prompt, str) and settings.get("prefix") and prompt.startswith(settings["prefix"]):
            config = copy.copy(config)
            # Its early stop ends the search at the first few translations, which are those that leave a sentence out.
            settings = settings | _TRANSLATION if settings["prefix"].startswith("translate") else settings
            vars(config).update({name: value for name, value in settings.items() if getattr(config, name, 0) is None})
    return config


def model_settings(config: Any) -> dict[str, Any]:
    """The model's generation settings over transformers' defaults, but for its lengths."""
    return {
        name: default if (value := getattr(config, name)) is None else value for name, default in _TRANSFORMERS.items()
    }


def for_spec(program: Program) -> dict[str, Any]:
    """A format and a source's spans repeat their tokens."""
    return {"no_repeat_ngram_size": 0} if program.spec and (program.spec.format or program.spec.spans) else {}


def room_for_spec(program: Program) -> int:
    """Tokens that a default limit must reach, so that it does not come before the limits that the caller gave."""
    if not program.spec:
        return 0
    shape = program.spec.shape
    words = min(shape.max_words or REPLY, _SENTENCE_WORDS * (shape.max_sentences or REPLY), REPLY // 2)
    room = 2 * words + 16 if shape.max_words or shape.max_sentences else PARAGRAPH * bool(program.spec.format)
    return max(room, 2 * program.tokens_needed + SENTENCE)


def one_sentence(program: Program) -> bool:
    return any(stop.strip() in ".!?。" for stop in program.stops if stop.strip())


def lengths(
    config: Any, given: Mapping[str, Any], program: Program, prompt: int, source: int, chat: bool, context: int | None
) -> dict[str, int]:
    """The limits on new tokens after a ``prompt`` of so many, where ``source`` is 0 for a decoder-only model."""
    maximum = given.get("max_new_tokens")
    if maximum is None:
        maximum = config.max_new_tokens or (config.max_length or 0) - prompt
        if one_sentence(program) and not source and not chat:
            maximum = min(maximum, SENTENCE + program.tokens_needed) if maximum > 0 else 0
        if maximum <= 0:
            room = max(128, 3 * source) if source else REPLY if chat else SENTENCE
            room = max(room, PARAGRAPH) if program.stops and not one_sentence(program) else room
            maximum = max(room, 2 * program.tokens_needed + 8)
        maximum = max(maximum, room_for_spec(program))
        # A context without room for even a sentence is refused later, by name.
        room = max(SENTENCE, context - prompt) if context else maximum
        maximum = max(min(maximum, limits.NEW_TOKENS, room), given.get("min_new_tokens", 0))
    minimum = config.min_new_tokens or (config.min_length or 0) - prompt
    if program.spec and program.spec.reshapes:  # the caller has said what the text is to be
        minimum = 0
    return {"max_new_tokens": maximum, "min_new_tokens": max(0, min(minimum, maximum))}
