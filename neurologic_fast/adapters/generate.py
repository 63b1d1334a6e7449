"""Our search behind ``model.generate(custom_generate=...)``."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from ..decoder import Decoder, session_of
from ..engine.request import Request
from ..errors import InputError
from ..plugins.processors import CallersProcessors
from ..requests import chosen_seed, sample_seed
from ..search.options import check_names
from ..search.task import Task
from ..tensors import padded

_OWN = (
    "preset", "clauses", "ordered", "inflect", "stop", "seed", "bias", "ignore_case", "whole_words", "lookahead",
    "lookahead_steps", "lookahead_weight", "lookahead_width", "lookahead_temperature", "lookahead_score",
    "partial_weight", "clause_reward", "max_clauses_behind", "drop_trailing", "tokens_per_beam", "max_candidates",
)  # fmt: skip
_FROM_CONFIG = ("num_beams", "num_return_sequences", "length_penalty", "early_stopping", "do_sample")
_UNSUPPORTED_OUTPUTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")


def custom_generate(tokenizer: Any, include: Any = None, exclude: Any = None, **options: Any) -> Callable[..., Any]:
    """A decoding method for ``model.generate(..., custom_generate=custom_generate(tokenizer, include=...))``.

    The constraints hold for every row of the batch. Options that transformers has, such as ``num_beams``, go to
    ``generate`` as usual; ours go here.
    """
    check_names(options, _OWN, "option of custom_generate (transformers' own go to generate)")
    given = {"include": include, "exclude": exclude, **options}
    decoder_for = functools.lru_cache(maxsize=1)(lambda model: Decoder(model, tokenizer))

    def method(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        inputs_tensor: Tensor | None = None,  # transformers passes the encoder's ids to a method that names this
        **model_inputs: Any,
    ) -> Any:
        config = generation_config
        asked = [name for name in _UNSUPPORTED_OUTPUTS if getattr(config, name, False)]
        asked += [
            n for n in ("inputs_embeds", "decoder_inputs_embeds", "token_type_ids") if model_inputs.get(n) is not None
        ]
        if asked or (inputs_tensor is not None and inputs_tensor.is_floating_point()):
            raise InputError(f"custom_generate does not support {', '.join(asked) or 'inputs that are not token ids'}")
        session, copies = session_of(decoder_for(model)), max(config.num_beams, config.num_return_sequences)
        prefix, mask = input_ids[::copies], model_inputs.get("attention_mask")
        mask = None if mask is None else mask[::copies]
        if model.config.is_encoder_decoder:
            assert inputs_tensor is not None
            decoder_mask = model_inputs.get("decoder_attention_mask")
            prompts = _unpadded(prefix, None if decoder_mask is None else decoder_mask[::copies])
            sources: list[Any] = _unpadded(inputs_tensor, mask)
        else:
            prompts, sources = _unpadded(prefix, mask), [None] * len(prefix)

        settings, process, stops = _translate(config, logits_processor, stopping_criteria, input_ids.shape[1])
        constraints = session.parser.constraints(given)
        resolved = session.parser.options({**given, **settings}, constraints)
        samples, seed = (
            resolved.num_return_sequences if resolved.do_sample else 1,
            chosen_seed(given.get("seed"), resolved),
        )
        reserved = int(config.forced_eos_token_id is not None)  # BART and Marian force an end id at the limit
        callers = None
        if process or stops:
            callers = CallersProcessors(prefix.repeat_interleave(samples, 0), process, stops, reserved)
        requests = []
        for index, (prompt, source) in enumerate(zip(prompts, sources, strict=True)):
            session.parser.check_fit(prompt, source, constraints, resolved)
            tasks = [
                Task(prompt, source, constraints, resolved, sample_seed(seed, row), processors=callers, row=row)
                for row in range(index * samples, (index + 1) * samples)
            ]
            requests.append(Request(tasks, [None], resolved, constraints))
        everything = [task for request in requests for task in request.tasks]
        session.engine.scheduler.check(everything if callers else [max(everything, key=lambda task: len(task.prompt))])
        results = session.run(requests)

        n = config.num_return_sequences
        best = [result.nbest[min(place, len(result.nbest) - 1)] for result in results for place in range(n)]
        for unmet in {repr(result.unmet) for result in best if not result.satisfied}:
            warnings.warn(f"an output does not meet the clauses {unmet}", stacklevel=2)
        pad = next((i for i in (config.pad_token_id, *resolved.eos_token_id) if i is not None), 0)
        new = padded([result.token_ids for result in best], max(len(result.token_ids) for result in best), pad)
        sequences = torch.cat([prefix.repeat_interleave(n, 0), new.to(prefix.device)], 1)
        output = GenerateEncoderDecoderOutput if model.config.is_encoder_decoder else GenerateDecoderOnlyOutput
        return output(sequences=sequences) if config.return_dict_in_generate else sequences

    return method


def _unpadded(ids: Tensor, mask: Tensor | None) -> list[list[int]]:
    return ids.tolist() if mask is None else [row[keep.bool()].tolist() for row, keep in zip(ids, mask, strict=True)]


def _translate(config: Any, processors: Any, criteria: Any, prompt_length: int) -> tuple[dict[str, Any], Any, Any]:
    """Our options for what the search does itself, and the processors and criteria that are left for it to call.

    Left to transformers, top-k, top-p and the n-gram rule would remove the tokens of required phrases.
    """
    settings = {name: getattr(config, name) for name in _FROM_CONFIG}
    ends = [] if config.eos_token_id is None else config.eos_token_id
    settings |= {"max_new_tokens": config.max_length - prompt_length, "eos_token_id": ends, "no_repeat_ngram_size": 0}
    settings["top_k"] = 0
    taken = {
        transformers.NoRepeatNGramLogitsProcessor: ("no_repeat_ngram_size", "ngram_size"),
        transformers.TemperatureLogitsWarper: ("temperature", "temperature"),
        transformers.TopKLogitsWarper: ("top_k", "top_k"),
        transformers.TopPLogitsWarper: ("top_p", "top_p"),
    }
    left = transformers.LogitsProcessorList()
    for processor in processors:
        option, attribute = taken.get(type(processor), ("", ""))
        if option and (config.do_sample or option == "no_repeat_ngram_size"):
            settings[option] = getattr(processor, attribute)
        else:
            left.append(processor)
    stops = transformers.StoppingCriteriaList()
    for criterion in criteria:
        if type(criterion) is transformers.MaxLengthCriteria:
            settings["max_new_tokens"] = min(settings["max_new_tokens"], criterion.max_length - prompt_length)
        elif type(criterion) is not transformers.EosTokenCriteria or criterion.eos_token_id.tolist() != _listed(ends):
            stops.append(criterion)
    return settings, left or None, stops or None


def _listed(ids: Any) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids)
