"""Our search behind ``model.generate(custom_generate=...)``."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...api.decoder import Decoder, session_of
from ...api.reasoning import thinking_of
from ...api.requests import chosen_seed, sample_seed, single_searches
from ...api.result import Result
from ...api.session import Session
from ...common.tensors import padded
from ...constraints.formula import listed
from ...constraints.shape import Shape
from ...constraints.sources.source import NoPromptError
from ...constraints.spans import find_spans, spans_of
from ...constraints.vocabulary import Vocabulary
from ...engine.request import Request
from ...errors import InputError
from ...plugins.host_scores import HostProcessors
from ...plugins.processors import CallersProcessors
from ...runtime.families import Features
from ...search.options import check_names
from ...search.task import Task
from . import outputs
from .contract import check_contract
from .translation import Translation, forced_words, translate

_OWN = (
    "preset", "clauses", "ordered", "inflect", "stop", "seed", "bias", "glossary", "ignore_case", "whole_words",
    "lookahead", "lookahead_steps", "lookahead_weight", "lookahead_width", "lookahead_temperature", "lookahead_score",
    "partial_weight", "clause_reward", "max_clauses_behind", "drop_trailing", "tokens_per_beam", "max_candidates",
    "keep", "allow", *Shape._fields,
)  # fmt: skip
_LOADING = ("backend", "max_memory", "compile", "quantize", "allow_unlisted")


def custom_generate(tokenizer: Any, include: Any = None, exclude: Any = None, **options: Any) -> Callable[..., Any]:
    """A decoding method for ``model.generate(..., custom_generate=custom_generate(tokenizer, include=...))``.

    The constraints hold for every row of the batch. Options that transformers has, such as ``num_beams``, go to
    ``generate`` as usual; ours go here.
    """
    check_names(options, _OWN + _LOADING, "option of custom_generate (transformers' own go to generate)")
    loading = {name: options.pop(name) for name in _LOADING if name in options}
    decoder_for = functools.lru_cache(maxsize=1)(lambda model: Decoder(model, tokenizer, **loading))

    def method(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        # transformers hands these to a method that names them. It would fail on the last two by itself.
        inputs_tensor: Tensor | None = None,
        stop_strings: Any = None,
        token_healing: Any = None,
        **model_inputs: Any,
    ) -> Any:
        arguments, config = _arguments_of_generate() | {"token_healing": token_healing}, generation_config
        streamer = arguments.pop("streamer", None)
        try:
            check_contract(config, arguments, model_inputs, model)
            given = {"include": include, "exclude": exclude, **options}
            words = forced_words(getattr(config, "force_words_ids", None), Vocabulary.of(tokenizer))
            given["clauses"] = [*listed(given.get("clauses"), "clauses"), *words]
            given["stop"] = [*listed(given.get("stop"), "stop"), *listed(stop_strings, "stop_strings")]
            batch = _Batch(session_of(decoder_for(model)), config, input_ids, inputs_tensor, model_inputs)
            return batch.run(model, given, logits_processor, stopping_criteria, streamer)
        finally:
            if streamer is not None:
                streamer.end()

    return method


def _arguments_of_generate() -> dict[str, Any]:
    """generate() gives a streamer the prompt, but does not hand it to a callable. So it is read from the frame."""
    frame = inspect.currentframe()
    while frame and not (frame.f_code.co_name == "generate" and "custom_generate" in frame.f_locals):
        frame = frame.f_back
    return {name: frame.f_locals.get(name) for name in ("streamer", "synced_gpus")} if frame else {}


class _Batch:
    """generate() repeats each prompt for its beams or samples. This has each once."""

    def __init__(self, session: Session, config: Any, ids: Tensor, source: Any, inputs: dict[str, Any]) -> None:
        self._session, self._config, model = session, config, session.model
        copies = max(config.num_beams, config.num_return_sequences)
        self._mask, decoder_mask = (
            None if inputs.get(name) is None else inputs[name][::copies]
            for name in ("attention_mask", "decoder_attention_mask")
        )
        self._prefix, self._source = ids[::copies], source if model.encoder_decoder else None
        self._prefix_mask = decoder_mask if model.encoder_decoder else self._mask
        self._prompts, self._sources = _unpadded(self._prefix, self._prefix_mask), list[Any]([None] * len(self._prefix))
        if model.is_speech_model:
            self._sources = [Features(one, model.config.max_source_positions) for one in source]
        elif source is not None and (source.is_floating_point() or (source < 0).any()):
            raise InputError(
                "custom_generate needs token ids: it does not support inputs_embeds or encoder_outputs alone"
            )
        elif model.encoder_decoder:
            self._sources = _unpadded(source, self._mask)

    def run(self, model: Any, given: dict[str, Any], processors: Any, criteria: Any, streamer: Any) -> Any:
        config, n, start = self._config, self._config.num_return_sequences, self._prefix.shape[1]
        programs = self._programs(given)
        plan = translate(config, processors, criteria, start, not all(one.unconstrained for one in programs))
        requests = self._requests(given, plan, programs)
        sent = 0
        if streamer is not None and len(requests) * n == 1:
            results, sent = self._streamed(requests[0], plan.forced_start, streamer)
        else:
            results = self._session.run(requests)

        best = [result.nbest[min(place, len(result.nbest) - 1)] for result in results for place in range(n)]
        for unmet in {repr(result.unmet) for result in best if not result.satisfied}:
            warnings.warn(f"an output does not meet the clauses {unmet}", stacklevel=2)
        pad = next((i for i in (config.pad_token_id, *plan.options["eos_token_id"]) if i is not None), 0)
        rows = [plan.forced_start + result.token_ids for result in best]
        new = padded(rows, max(map(len, rows)), pad)
        for column in new.T[sent:] if streamer is not None else ():
            streamer.put(column)
        sequences = torch.cat([self._prefix.repeat_interleave(n, 0), new.to(self._prefix.device)], 1)
        if not config.return_dict_in_generate:
            return sequences
        steps = self._steps(model, sequences, processors) if config.output_scores or config.output_logits else {}
        return outputs.output(model, config, sequences, best, sequences.new_tensor(list(map(len, rows))), **steps)

    def _programs(self, given: dict[str, Any]) -> list[Any]:
        parser = self._session.parser
        if given.get("glossary") is None and not given.get("keep"):
            with contextlib.suppress(NoPromptError):
                return [parser.constraints(given)] * len(self._prompts)
        texts = (parser.text_of(source or prompt) for prompt, source in zip(self._prompts, self._sources, strict=True))
        # The caller gets tokens, so a span cannot be masked, and must be one that the tokenizer can spell.
        keep = given.get("keep")
        return [
            parser.constraints(
                given,
                parser.terms(given, text),
                spans_of(text, find_spans(text, keep, False) if keep else (), False),
                [text],
            )
            for text in texts
        ]

    def _requests(self, given: dict[str, Any], plan: Translation, programs: list[Any]) -> list[Request]:
        session, requests = self._session, []
        options = session.parser.options(
            given | plan.options, max(programs, key=lambda one: (len(one.clauses), not one.traits.dense))
        )
        samples, seed = (
            options.num_return_sequences if options.do_sample else 1,
            chosen_seed(given.get("seed"), options),
        )
        callers: Any = None
        if plan.processors or plan.criteria or plan.warpers:
            prefix = torch.cat([self._prefix, self._prefix.new_tensor([plan.forced_start] * len(self._prefix))], 1)
            reserved = int(self._config.forced_eos_token_id is not None)
            parts = plan.processors, plan.warpers, plan.criteria
            callers = CallersProcessors(prefix.repeat_interleave(samples, 0), *parts, reserved)
            callers = callers if all(program.traits.dense for program in programs) else HostProcessors(callers)
        for index, (prompt, source, program) in enumerate(zip(self._prompts, self._sources, programs, strict=True)):
            task = Task(
                prompt + plan.forced_start, source, program, options, 0,
                processors=callers, forced_end=plan.forced_end, counted=len(plan.forced_start),
            )  # fmt: skip
            session.parser.check_fit(task.prompt, source, program, options)
            if not program.unconstrained:  # else the tokens are those of transformers' own generate
                task = task._replace(thinking=thinking_of(task, program.without_constraints()))
            rows = range(index * samples, (index + 1) * samples)
            tasks = [task._replace(seed=sample_seed(seed, row), row=row) for row in rows]
            requests.append(single_searches(tasks, [None], program))
        everything = [task for request in requests for task in request.tasks]
        session.engine.scheduler.check(everything if callers else [max(everything, key=lambda task: len(task.prompt))])
        return requests

    def _streamed(self, request: Request, start: list[int], streamer: Any) -> tuple[list[Result], int]:
        """Also how many tokens the streamer has had."""
        sent = 0
        for handle in self._session.progress(request):
            if handle.outcome is None and handle.stream:
                for token in (start + handle.stream.tokens)[sent:]:
                    streamer.put(torch.tensor([token]))
                    sent += 1
        return [handle.result()], sent

    def _steps(self, model: Any, sequences: Tensor, processors: Any) -> dict[str, Any]:
        config, source = self._config, {}

        def each(x: Tensor | None) -> Tensor | None:
            return None if x is None else x.repeat_interleave(config.num_return_sequences, 0)

        if self._source is not None:
            source = {model.main_input_name: each(self._source), "attention_mask": each(self._mask)}
        logits = outputs.step_logits(model, sequences, self._prefix.shape[1], each(self._prefix_mask), source)
        return {
            "scores": outputs.step_scores(logits, sequences, processors, config) if config.output_scores else None,
            "logits": logits.unbind(1) if config.output_logits else None,
        }


def _unpadded(ids: Tensor, mask: Tensor | None) -> list[list[int]]:
    return ids.tolist() if mask is None else [row[keep.bool()].tolist() for row, keep in zip(ids, mask, strict=True)]
