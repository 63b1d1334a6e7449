"""From what generate() has prepared to our options, and the processors and criteria that are left for us to call."""

from typing import Any, NamedTuple

import transformers

from ...constraints.formula import CasedText, Clause
from ...constraints.vocabulary import Vocabulary
from ...errors import InputError

_FROM_CONFIG = ("num_beams", "num_return_sequences", "length_penalty", "early_stopping", "do_sample")
_NATIVE = {"TemperatureLogitsWarper": "temperature", "TopKLogitsWarper": "top_k", "TopPLogitsWarper": "top_p"}
_TRUNCATING = ("TopHLogitsWarper", "MinPLogitsWarper", "TypicalLogitsWarper", "EpsilonLogitsWarper", "EtaLogitsWarper")
_TOP_H_TOKENS = 100  # that its warper looks at


class Translation(NamedTuple):
    options: dict[str, Any]
    forced_start: list[int]
    forced_end: int | None
    processors: list[Any]
    warpers: list[Any]  # they see only the likeliest legal tokens, so they never remove those of a required phrase
    criteria: list[Any]


def translate(config: Any, processors: Any, criteria: Any, prompt_length: int, constrained: bool) -> Translation:
    ends = [config.eos_token_id] if isinstance(config.eos_token_id, int) else list(config.eos_token_id or ())
    maximum, stops = config.max_length, []
    for criterion in criteria:
        if type(criterion) is transformers.MaxLengthCriteria:
            maximum = min(maximum, criterion.max_length)
        elif type(criterion) is not transformers.EosTokenCriteria or criterion.eos_token_id.tolist() != ends:
            stops.append(criterion)

    options = {name: getattr(config, name) for name in _FROM_CONFIG}
    options |= {"eos_token_id": ends, "no_repeat_ngram_size": 0, "top_k": 0}
    start, end, minimum, left, warpers = [], None, 0, [], []
    for one in processors:
        kind = type(one).__name__ if type(one).__module__.startswith("transformers.") else ""
        of_ends = kind.startswith(("Min", "ForcedEOS")) and hasattr(one, "eos_token_id") and one.eos_token_id.tolist()
        if kind == "NoRepeatNGramLogitsProcessor":
            options["no_repeat_ngram_size"] = one.ngram_size
        elif config.do_sample and (kind in _NATIVE or kind in _TRUNCATING):
            warpers.append(one)
        elif kind == "ForcedBOSTokenLogitsProcessor":
            start = [one.bos_token_id] * (prompt_length == 1)
        elif kind == "ForcedEOSTokenLogitsProcessor" and of_ends and min(of_ends) in ends and one.max_length == maximum:
            end = min(of_ends)
        elif kind == "MinLengthLogitsProcessor" and of_ends == ends:
            minimum = max(minimum, one.min_length)
        elif kind == "MinNewTokensLengthLogitsProcessor" and of_ends == ends:
            minimum = max(minimum, one.prompt_length_to_skip + one.min_new_tokens)
        elif kind == "WhisperTimeStampLogitsProcessor" and constrained:
            raise InputError("custom_generate does not support return_timestamps, which audio over 30 seconds needs")
        else:
            left.append(one)

    kinds = [type(one).__name__ for one in warpers]
    if all(kind in _NATIVE for kind in kinds):
        options |= {_NATIVE[kind]: getattr(one, _NATIVE[kind]) for kind, one in zip(kinds, warpers, strict=True)}
        warpers = []
    else:
        options["temperature"] = next((one.temperature for one in warpers if hasattr(one, "temperature")), 1.0)
        top_k = next((one.top_k for one in warpers if hasattr(one, "top_k")), 0)
        options["top_k"] = top_k and max(top_k, _TOP_H_TOKENS * ("TopHLogitsWarper" in kinds))
    before = prompt_length + len(start)
    if maximum <= before:
        raise InputError("max_new_tokens leaves no room after the forced start id")
    options |= {"max_new_tokens": maximum - before, "min_new_tokens": max(0, min(minimum, maximum) - before)}
    return Translation(options, start, end, left, warpers, stops)


def forced_words(words: Any, vocabulary: Vocabulary) -> list[Clause]:
    """``force_words_ids``, as clauses of the text that the ids spell."""

    def phrase(ids: Any) -> CasedText:
        known = isinstance(ids, list | tuple) and all(isinstance(i, int) and 0 <= i < len(vocabulary) for i in ids)
        if not known or not vocabulary.decode(ids).strip():
            raise InputError(
                f"force_words_ids takes lists of token ids that spell a text, or lists of those: {ids!r:.60}"
            )
        return CasedText(vocabulary.decode(ids).strip())

    words = words.tolist() if hasattr(words, "tolist") else words or []
    nested = [isinstance(one, list | tuple) and one and isinstance(one[0], list | tuple) for one in words]
    return [[*map(phrase, one)] if several else [phrase(one)] for one, several in zip(words, nested, strict=True)]
