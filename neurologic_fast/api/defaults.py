"""What "auto" supplies for the options that the caller left out."""

import copy
from collections.abc import Mapping
from typing import Any

from ..common import limits
from ..constraints.lazy.prose import SENTENCE_MARKS
from ..constraints.program import Program

# Whoever sets one of these is asking for the search that it belongs to.
SEARCH_OPTIONS = (
    "lookahead", "partial_weight", "clause_reward", "max_clauses_behind", "drop_trailing", "tokens_per_beam",
    "max_candidates",
)  # fmt: skip
_TRANSFORMERS = {
    "num_beams": 1, "length_penalty": 1.0, "no_repeat_ngram_size": 0, "early_stopping": False,
    "repetition_penalty": 1.0, "temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0,
}  # fmt: skip
_TRANSLATION = {"num_beams": 5, "early_stopping": False}
SENTENCE, PARAGRAPH, REPLY = 32, 256, 1024  # tokens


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


def for_repeats(program: Program) -> dict[str, Any]:
    return {"no_repeat_ngram_size": 0} if program.traits.repeats else {}


def room_for_rules(program: Program) -> int:
    """Tokens that a default limit must reach, so that it does not come before the limits that the caller gave."""
    traits = program.traits
    if traits.dense:
        return 0
    room = 2 * min(traits.max_words, REPLY // 2) + 16 if traits.max_words else PARAGRAPH * traits.structured
    return max(room, 2 * program.tokens_needed + SENTENCE)


def one_sentence(program: Program) -> bool:
    return any(stop.strip() in SENTENCE_MARKS for stop in program.stops)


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
        maximum = max(maximum, room_for_rules(program))
        # A context without room for even a sentence is refused later, by name.
        room = max(SENTENCE, context - prompt) if context else maximum
        maximum = max(min(maximum, limits.NEW_TOKENS, room), given.get("min_new_tokens", 0))
    minimum = config.min_new_tokens or (config.min_length or 0) - prompt
    if program.traits.reshapes:  # the caller has said what the text is to be
        minimum = 0
    return {"max_new_tokens": maximum, "min_new_tokens": max(0, min(minimum, maximum))}
