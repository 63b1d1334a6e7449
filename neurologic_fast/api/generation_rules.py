"""The fields of a model's generation config that are no options of ours. Each is honoured, or refused by name."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor

from ..engine.request import Request
from ..errors import ModelError
from ..search.options import Options
from ..search.task import Task
from ..strategies.token_rules import under_rule

# With the value, besides None, at which each has no effect.
_REFUSED = {
    "guidance_scale": 1,
    "watermarking_config": None,
    "token_healing": False,
    "max_time": None,
    "penalty_alpha": 0,
    "dola_layers": None,
    "num_beam_groups": 1,
    "constraints": None,
    "force_words_ids": None,
}
_OF_SCORES = {
    "sequence_bias": None,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
}
_OF_SAMPLES = {"top_h": None, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
_RULED_OUT = 50.0  # nats that such a token costs under constraints, which outrank these rules


def with_stop_strings(given: Mapping[str, Any], config: Any) -> dict[str, Any]:
    """The config's, unless the caller has some."""
    unasked = given.get("stop") is None and given.get("forest") is None
    return {**given, "stop": config.stop_strings} if config.stop_strings and unasked else dict(given)


def with_config_rules(request: Request, config: Any) -> Request:
    if refused := _set_among(_REFUSED, config):
        raise ModelError(
            f"the model's generation config has {refused[0]}={getattr(config, refused[0])!r:.60}, which is not "
            f"supported. Remove it from generation_config.json, or set it to None in model.generation_config"
        )
    truncates = request.options.do_sample and bool(_set_among(_OF_SAMPLES, config))
    if not truncates and not _set_among(_OF_SCORES, config) and not _bad_sequences(config):
        return request
    try:
        rules = [_Rules(config, task, truncates) for task in request.tasks]
    except (TypeError, ValueError) as error:
        raise ModelError(f"the model's generation config cannot be used: {error}") from None
    pairs = zip(request.strategies, rules, strict=True)
    strategies = [functools.partial(under_rule, strategy=strategy, rule=rule) for strategy, rule in pairs]
    tasks = [task._replace(options=_untruncated(task.options)) if truncates else task for task in request.tasks]
    return request._replace(tasks=tasks, strategies=strategies)


def _set_among(fields: Mapping[str, Any], config: Any) -> list[str]:
    return [name for name, neutral in fields.items() if getattr(config, name, None) not in (None, neutral, [], {})]


def _bad_sequences(config: Any) -> list[list[int]]:
    """Single tokens are suppressed in every search, at no cost."""
    return [ids for ids in config.bad_words_ids or () if len(ids) > 1]


def _untruncated(options: Options) -> Options:
    """The rules have applied these, and a second time would cut more."""
    return dataclasses.replace(options, top_p=1.0, min_p=0.0)


class _Rules:
    """transformers' own processors for one task, in its order."""

    def __init__(self, config: Any, task: Task, truncates: bool) -> None:
        self._config, self._task = config, task
        self._processors = functools.cache(self._processors_on)
        self._processors(torch.device("cpu"), 1)  # they check their settings
        self._warpers = _warpers(config, task.options) if truncates else None

    def __call__(self, task: Task, ids: Tensor, scores: Tensor) -> Tensor:
        ruled, ends = self._processors(ids.device, len(ids))(ids, scores), list(self._task.options.eos_token_id)
        if (decay := self._config.exponential_decay_length_penalty) and ends:
            start = len(task.prompt) - task.written
            ruled = transformers.ExponentialDecayLengthPenalty(decay, ends, start)(ids, ruled)
        if self._warpers:
            ruled = ruled.masked_fill(self._warpers(ids, ruled) == -torch.inf, -torch.inf)
        if not task.program.unconstrained or not self._task.program.unconstrained:
            ruled = torch.where(ruled == -torch.inf, scores - _RULED_OUT, ruled)
        return ruled.log_softmax(1) if self._config.renormalize_logits else ruled

    def _processors_on(self, device: torch.device, rows: int) -> Any:
        config, task, processors = self._config, self._task, transformers.LogitsProcessorList()
        if config.sequence_bias:
            processors.append(transformers.SequenceBiasLogitsProcessor(config.sequence_bias))
        if isinstance(source := task.prompt if task.source is None else task.source, list | tuple):  # not audio
            source_ids = torch.tensor([source], device=device)
            if (penalty := config.encoder_repetition_penalty) not in (None, 1):
                each = source_ids.expand(rows, -1)
                processors.append(transformers.EncoderRepetitionPenaltyLogitsProcessor(float(penalty), each))
            if size := config.encoder_no_repeat_ngram_size:
                processors.append(transformers.EncoderNoRepeatNGramLogitsProcessor(size, source_ids))
        if sequences := _bad_sequences(config):
            processors.append(transformers.NoBadWordsLogitsProcessor(sequences))
        return processors


def _warpers(config: Any, options: Options) -> Any:
    """What one of the config's keeps depends on what those before it have kept."""
    own = {name: getattr(config, name) for name in _set_among(_OF_SAMPLES, config)}
    steps = (
        (transformers.TemperatureLogitsWarper, float(options.temperature)),
        (transformers.TopHLogitsWarper, own.get("top_h")),
        (transformers.TopKLogitsWarper, options.top_k),
        (transformers.TopPLogitsWarper, options.top_p < 1 and options.top_p),
        (transformers.MinPLogitsWarper, options.min_p),
        (transformers.TypicalLogitsWarper, own.get("typical_p")),
        (transformers.EpsilonLogitsWarper, own.get("epsilon_cutoff")),
        (transformers.EtaLogitsWarper, own.get("eta_cutoff")),
    )
    return transformers.LogitsProcessorList(kind(value) for kind, value in steps if value)
