"""A caller's request, checked and turned into the tasks of a search."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from . import limits
from .constraints.formula import listed
from .constraints.program import Program
from .engine.request import Request
from .errors import InputError, LimitError
from .plugins.forest import ForestFilter, ForestTokens
from .plugins.scorer import CachedScorer
from .runtime.families import Family
from .search.options import Kind, Options, check_names, flag, resolve, whole_number
from .search.task import Task

REQUEST_FIELDS = (
    "prompt", "include", "exclude", "clauses", "ordered", "inflect", "openers", "stop", "seed", "forest", "scorer",
)  # fmt: skip
MATCH_OPTIONS = ("ignore_case", "whole_words")
Start = tuple[list[int], list[int] | None]  # the decoder's first tokens, and the encoder's


class RequestParser:
    """Reads requests for one model and tokenizer."""

    def __init__(self, model: Family, tokenizer: Any, generation_config: Any, suppressed: list[int]) -> None:
        self._model, self._tokenizer, self._config = model, tokenizer, generation_config
        self._suppressed = suppressed

    def parse(self, request: Mapping[str, Any], options: Mapping[str, Any]) -> Request:
        """``options`` may hold request fields too, as defaults."""
        if not isinstance(request, Mapping):
            raise InputError(f"a request must be a dict with a prompt, not {request!r}")
        check_names(request, REQUEST_FIELDS, "request field")
        fields = {name: value for name, value in {**options, **request}.items() if name in REQUEST_FIELDS}
        if "prompt" not in fields:
            raise InputError("the request has no prompt")
        constraints = self.constraints({**options, **fields})
        resolved = self.options({**options, **fields}, constraints)
        openers = listed(fields.get("openers"), "openers") or [None]
        starts = [self._tokens(fields["prompt"], opener) for opener in openers]
        filters: Sequence[ForestFilter | None] = [None] * len(starts)
        if fields.get("forest") is not None:
            filters, resolved = self._filters(fields["forest"], constraints, starts, resolved, options)
            constraints = Program(self._tokenizer)  # the filters allow only sentences that keep them
        for prompt, source in starts:
            self.check_fit(prompt, source, constraints, resolved)
        seed = chosen_seed(fields.get("seed"), resolved)
        samples = resolved.num_return_sequences if resolved.do_sample else 1
        tasks = []
        for sample in range(samples):
            for start, token_filter, opener in zip(starts, filters, openers, strict=True):
                task = Task(*start, constraints, resolved, sample_seed(seed, sample), token_filter)
                scorer = CachedScorer(fields["scorer"], task, opener) if resolved.alpha < 1 else None
                tasks.append(task._replace(rescorer=scorer))
        return Request(tasks, openers, resolved)

    def _filters(
        self, forest: Any, constraints: Program, starts: list[Start], options: Options, given: Mapping[str, Any]
    ) -> tuple[list[ForestFilter], Options]:
        """One for each start. Unless the caller set a limit, there is room for the longest sentence."""
        unusable = {*self._suppressed, *range(self._model.vocab, len(self._tokenizer))}
        forests = [ForestTokens(forest, constraints, prompt, options.eos_token_id, unusable) for prompt, _ in starts]
        if given.get("max_new_tokens") is None:
            room = (self._model.context_length or limits.NEW_TOKENS) - max(len(prompt) for prompt, _ in starts)
            longest = max(tokens.longest for tokens in forests)
            options = dataclasses.replace(options, max_new_tokens=max(1, min(room, longest)))
        for tokens in forests:
            tokens.check_fit(options.min_new_tokens, options.max_new_tokens)
        return [ForestFilter(tokens, options.min_new_tokens, options.max_new_tokens) for tokens in forests], options

    def constraints(self, given: Mapping[str, Any]) -> Program:
        switches: dict[str, Any] = {
            n: flag(n, given[n]) for n in ("ordered", "inflect", *MATCH_OPTIONS) if given.get(n) is not None
        }
        phrases: dict[str, Any] = {name: given.get(name) for name in ("include", "exclude", "clauses", "stop")}
        return Program(self._tokenizer, **phrases, **switches)

    def options(self, given: Mapping[str, Any], constraints: Program | None = None) -> Options:
        """Checks every name in ``given``, and resolves those that are options of the search."""
        names = list(Options.__dataclass_fields__)
        check_names(given, [*names, "preset", *MATCH_OPTIONS, *REQUEST_FIELDS], "option")
        own = {name: value for name, value in given.items() if name in names}
        if own.get("eos_token_id") is None:
            configured = self._config.eos_token_id
            own["eos_token_id"] = self._tokenizer.eos_token_id if configured is None else configured
        preset = "fast" if given.get("preset") is None else given["preset"]
        kind: Kind = (
            "clauses"
            if not constraints or constraints.clauses
            else "unconstrained"
            if constraints.unconstrained
            else "bans"
        )
        if given.get("forest") is not None:
            kind = "forest"
            if given.get("stop"):
                raise InputError("stop does not go with a forest, which says itself where a sentence ends")
        scored = given.get("scorer") is not None
        options = resolve(own, preset, kind=kind, encoder_decoder=self._model.encoder_decoder, scored=scored)
        self._check_ids("eos_token_id", options.eos_token_id)
        return options

    def check_fit(self, prompt: list[int], source: list[int] | None, constraints: Program, options: Options) -> None:
        self._check_ids("the prompt", prompt)
        for spelling in constraints.spellings:
            self._check_ids(f"clause {constraints.clauses[spelling.clause]!r}", spelling.tokens)
        context = self._model.context_length
        if context and len(prompt) + options.max_new_tokens > context:
            raise LimitError(
                f"the prompt's {len(prompt):,} tokens and max_new_tokens={options.max_new_tokens} "
                f"do not fit the model's context of {context:,} tokens"
            )
        if source is not None:
            if not source:
                raise InputError("the prompt is empty")
            self._check_ids(
                "the prompt", source, self._model.module.get_encoder().get_input_embeddings().num_embeddings
            )
            limit = context or limits.SOURCE_TOKENS
            if len(source) > limit:
                raise LimitError(
                    f"the prompt's {len(source):,} tokens do not fit the model's context of {limit:,} tokens"
                )

    def _check_ids(self, what: str, ids: Any, vocab: int | None = None) -> None:
        vocab = vocab or self._model.vocab
        if ids and max(ids) >= vocab:
            raise InputError(f"{what} has token {max(ids)}, but the model knows only {vocab:,} tokens")

    def _tokens(self, prompt: Any, opener: Any) -> Start:
        tokenizer, config = self._tokenizer, self._config
        if opener is not None and (not isinstance(opener, str) or not opener.strip()):
            raise InputError(f"an opener must be a string with a word in it, not {opener!r}")
        chat = not isinstance(prompt, str)
        text = self._chat(prompt) if chat else prompt
        try:
            (text + (opener or "")).encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt holds a broken character at position {error.start}") from None
        if self._model.encoder_decoder:
            start = config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id
            forced = [] if config.forced_bos_token_id is None else [config.forced_bos_token_id]
            opening = tokenizer(text_target=opener, add_special_tokens=False)["input_ids"] if opener else []
            return [start, *forced, *opening], tokenizer(text, add_special_tokens=not chat, verbose=False)["input_ids"]
        if opener:
            text += opener if not text or text[-1].isspace() or opener[0].isspace() else " " + opener
        ids = tokenizer(text, add_special_tokens=not chat, verbose=False)["input_ids"]
        start = tokenizer.bos_token_id if config.bos_token_id is None else config.bos_token_id
        if not ids and start is None:
            raise InputError("the prompt is empty, and the model has no start token to stand in for it")
        return ids or [start], None

    def _chat(self, messages: Any) -> str:
        if not (
            isinstance(messages, list | tuple)
            and messages
            and all(isinstance(message, Mapping) and {"role", "content"} <= set(message) for message in messages)
        ):
            raise InputError(f"prompt must be a string, or messages with a role and content each, not {messages!r:.80}")
        if not self._tokenizer.chat_template:
            raise InputError("the prompt is a list of messages, but the tokenizer has no chat template")
        try:
            return str(self._tokenizer.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=True))
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"the chat template refused the messages: {error}") from error


def chosen_seed(seed: Any, options: Options) -> int:
    """Without a seed, torch.manual_seed governs, as in transformers. A search that draws nothing leaves it alone."""
    if seed is not None:
        return whole_number("seed", seed, 0)
    return int(torch.randint(1 << 62, ())) if options.do_sample or options.lookahead == "sample" else 0


def sample_seed(seed: int, sample: int) -> int:
    return int.from_bytes(hashlib.blake2b(f"{seed} {sample}".encode(), digest_size=4).digest()) >> 1
