"""A caller's request, checked and turned into the tasks of a search."""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..common import limits
from ..constraints.allowed import checked_allowed
from ..constraints.banlist import BanList
from ..constraints.formula import listed
from ..constraints.program import Program
from ..constraints.shape import Shape
from ..constraints.sources.source import SourcePool
from ..constraints.spans import Span
from ..constraints.vocabulary import Vocabulary
from ..engine.request import Request
from ..errors import ConstraintError, InputError, LimitError
from ..plugins.forest import ForestFilter, ForestTokens
from ..plugins.scorer import CachedScorer
from ..runtime.families import Family
from ..search.options import PRESETS, Kind, Options, check_names, checked, flag, resolve, whole_number
from ..search.task import Task
from ..strategies.first_token import without_suppressed
from ..strategies.single import answer
from . import defaults, keeping, outputs
from .defaults import SEARCH_OPTIONS, task_prefixes
from .generation_rules import with_config_rules, with_stop_strings
from .glossary import Glossary, term_clauses
from .planner import Planner, PromptRequest
from .prompts import Framing, Prompts, Start, own_words, without_parts
from .reasoning import THINKING_FIELDS
from .replies import ReplyParts
from .result import Term
from .speech import SpeechParser
from .tools import TOOL_FIELDS

REQUEST_FIELDS = (
    "prompt", "include", "exclude", "clauses", "ordered", "inflect", "openers", "stop", "seed", "forest", "scorer",
    "bias", "glossary", "include_stop", "keep", "speculative", "prediction", "allow",
    *Shape._fields, *Framing._fields, *TOOL_FIELDS[1:], *THINKING_FIELDS,
)  # fmt: skip
_PREDICTED_CHARACTERS = 64  # for each token of max_new_tokens
MATCH_OPTIONS = ("ignore_case", "whole_words")


class RequestParser:
    """Reads requests for one model and tokenizer."""

    def __init__(
        self, model: Family, tokenizer: Any, config: Any, suppressed: list[int], budget: int, backend: str
    ) -> None:
        self._model, self._tokenizer, self._config, self._suppressed = model, tokenizer, config, suppressed
        self._prompts, self._backend = Prompts(tokenizer, config, model), backend
        self._planner = Planner(model, config, self._prompts, suppressed, budget, backend)
        self._speech = SpeechParser(model, config, self.constraints, self._request) if model.is_speech_model else None

    def parse(
        self,
        request: Mapping[str, Any],
        options: Mapping[str, Any],
        prefix: str = "",
        everywhere: BanList | None = None,
    ) -> Request:
        """``options`` may hold request fields too, as defaults. No term is sought in a ``prefix`` of the prompt.

        The bans ``everywhere`` hold in a thought and in a schema's keys too.
        """
        if not isinstance(request, Mapping):
            raise InputError(f"a request must be a dict with a prompt, not {request!r}")
        check_names(request, REQUEST_FIELDS, "request field")
        fields = {name: value for name, value in {**options, **request}.items() if name in REQUEST_FIELDS}
        if "prompt" not in fields:
            raise InputError("the request has no prompt")
        given = with_stop_strings({**options, **fields, "prompt": without_parts(fields["prompt"])}, self._config)
        parts = ReplyParts(given, self._prompts, self._model, everywhere)
        given = parts.given
        for phrase in checked_allowed(given.get("allow")) if everywhere else ():
            if everywhere and (ban := everywhere.find(phrase)):
                raise ConstraintError(f"allow cannot lift the ban of {ban!r}, which is this server's")
        if parts.ends:
            given = given | {"eos_token_id": [*self._ends(given.get("eos_token_id")), *parts.ends]}
        self._prompts.check_size(own_words(given["prompt"], ()))
        terms = self.terms(given, given["prompt"], prefix)
        kept = keeping.kept(given, self._prefixes(prefix), self._model, Vocabulary.of(self._tokenizer))
        program = self.constraints(given, terms, kept.spans, _own_texts(given["prompt"], prefix))
        given, prompt = given | {"prompt": kept.prompt}, given["prompt"]
        parsed = self._speech.parse(given, program) if self._speech else self._request(given, program, terms)
        if program.traits.masked:
            starts = [self._prompts.tokens(prompt, opener, _framing(given)) for opener in parsed.openers]
            parsed = keeping.unmasking(parsed, kept.spans, starts)
        if given.get("include_stop") is not None and not flag("include_stop", given["include_stop"]):
            parsed = parsed._replace(tasks=[task._replace(hidden_stops=parsed.program.stops) for task in parsed.tasks])
        return parts.added(self._speculating(parsed, given), self._planner.blocked, self._backend)

    def _speculating(self, request: Request, given: Mapping[str, Any]) -> Request:
        speculative = given.get("speculative") is None or flag("speculative", given["speculative"])
        if not isinstance(text := given.get("prediction"), str | None):
            raise InputError(f"prediction must be a string, not {text!r:.60}")
        # No more of it can be of use.
        start = (text or "")[: _PREDICTED_CHARACTERS * request.options.max_new_tokens].encode(errors="replace")
        tokens = request.program.vocabulary.spell(start.decode()) if start else None
        prediction = [token for token in tokens or () if token < self._model.vocab]
        return request._replace(
            tasks=[task._replace(speculative=speculative, prediction=prediction) for task in request.tasks]
        )

    def terms(self, given: Mapping[str, Any], prompt: Any, prefix: str = "") -> list[Term]:
        glossary = given.get("glossary")
        if glossary is None:
            return []
        if not isinstance(glossary, Glossary):
            raise InputError(f"glossary must be a Glossary, not {glossary!r:.60}. See Glossary.load")
        if self._model.is_speech_model:
            raise InputError("a glossary needs a source text. For audio, give the terms as bias or include")
        return glossary.terms(own_words(prompt, self._prefixes(prefix)), inflect=bool(given.get("inflect")))

    def _prefixes(self, prefix: str) -> list[str]:
        return [prefix] if prefix else task_prefixes(self._model.config)

    def text_of(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=True)

    def _request(self, given: Mapping[str, Any], program: Program, terms: Sequence[Term] = ()) -> Request:
        request = with_config_rules(self._searches(given, program, terms), self._config)
        ids = tuple(token for token in self._config.begin_suppress_tokens or () if token < self._model.vocab)
        if not ids or given.get("forest") is not None:
            return request
        strategies = [functools.partial(without_suppressed, strategy=one) for one in request.strategies]
        return request._replace(tasks=[task._replace(never_first=ids) for task in request.tasks], strategies=strategies)

    def _searches(self, given: Mapping[str, Any], program: Program, terms: Sequence[Term]) -> Request:
        openers = listed(given.get("openers"), "openers") or [None]
        own, preset = self._checked(given)
        chosen = [name for name in (*SEARCH_OPTIONS, "forest", "scorer") if given.get(name) is not None]
        if preset == "auto" and chosen in ([], ["scorer"] * (own.get("alpha") == 1)):
            return self._planned(given, own, program, openers, terms)
        if isinstance(given.get("hint"), str) and given["hint"].strip():
            raise InputError("a hint in words goes with preset 'auto', and none of the options that ask for one search")

        resolved = self.options(given, program)
        starts = [self._prompts.tokens(given["prompt"], opener, _framing(given)) for opener in openers]
        filters: Sequence[ForestFilter | None] = [None] * len(starts)
        searched = program
        if given.get("forest") is not None:
            filters, resolved = self._filters(given["forest"], program, starts, resolved, given)
            # The filters allow only sentences that keep the constraints.
            searched = self.constraints({name: given.get(name) for name in ("bias", "inflect", *MATCH_OPTIONS)})
        for prompt, source in starts:
            self.check_fit(prompt, source, searched, resolved)
        tasks = []
        for seed in _seeds(given.get("seed"), resolved):
            for start, token_filter, opener in zip(starts, filters, openers, strict=True):
                task = Task(*start, searched, resolved, seed, token_filter)
                scorer = CachedScorer(given["scorer"], task, opener) if resolved.alpha < 1 else None
                tasks.append(task._replace(rescorer=scorer))
        return single_searches(tasks, openers, program, terms)

    def _planned(
        self, given: Mapping[str, Any], own: dict[str, Any], program: Program, openers: list[Any], terms: Sequence[Term]
    ) -> Request:
        hint = given.get("hint")
        hint = (hint if hint.strip() else False) if isinstance(hint, str) else hint is not False
        asked = [
            PromptRequest(given["prompt"], opener, _framing(given), hint, terms, bool(given.get("prediction")))
            for opener in openers
        ]
        plans = self._planner.plan_all(asked, program, own)
        for plan in plans:
            self.check_fit(plan.largest.prompt, plan.task.source, program, plan.task.options)
        options, conclude = plans[0].task.options, functools.partial(outputs.result, plans[0].name, terms)
        seeded = [(plan, seed) for seed in _seeds(given.get("seed"), options) for plan in plans]
        tasks, strategies = [plan.task._replace(seed=seed) for plan, seed in seeded], [p.strategy for p, _ in seeded]
        return Request(tasks, strategies, conclude, openers, options, program, [plan.largest for plan in plans])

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

    def constraints(
        self,
        given: Mapping[str, Any],
        terms: Sequence[Term] = (),
        spans: Sequence[Span] = (),
        prompt: Sequence[str] | None = None,
    ) -> Program:
        """A source of ``True`` stands for the texts of the ``prompt``."""
        switches: dict[str, Any] = {
            n: flag(n, given[n]) for n in ("ordered", "inflect", *MATCH_OPTIONS) if given.get(n) is not None
        }
        phrases: dict[str, Any] = {
            name: given.get(name) for name in ("include", "exclude", "clauses", "stop", "bias", "allow")
        }
        shape = Shape.of(given, sources := SourcePool(prompt))
        return Program(
            self._tokenizer, **phrases | switches, terms=term_clauses(terms), shape=shape, spans=spans, sources=sources
        )

    def options(self, given: Mapping[str, Any], constraints: Program | None = None) -> Options:
        """Those of a single search: "auto" is "fast" here."""
        own, preset = self._checked(given)
        kind: Kind = "clauses"
        if constraints and not constraints.clauses:
            kind = "unconstrained" if constraints.unconstrained else "bans"
        if given.get("forest") is not None:
            kind = "forest"
            if constraints:
                constraints.refuse_host_rules("does not go with a forest, which takes plain phrases and patterns")
            if given.get("stop"):
                raise InputError("stop does not go with a forest, which says itself where a sentence ends")
        if constraints and not constraints.traits.dense:
            room = min(defaults.room_for_rules(constraints), (self._model.context_length or limits.NEW_TOKENS) // 2)
            room = max(room, 128 if self._model.encoder_decoder else 32, own.get("min_new_tokens", 0))
            own = defaults.for_repeats(constraints) | {"max_new_tokens": room} | own
        preset, scored = "fast" if preset == "auto" else preset, given.get("scorer") is not None
        return resolve(own, preset, kind=kind, encoder_decoder=self._model.encoder_decoder, scored=scored)

    def _checked(self, given: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
        """Checks every name in ``given``. Returns the options of the search among them, and the preset."""
        names = list(Options.__dataclass_fields__)
        check_names(given, [*names, "preset", "hint", *MATCH_OPTIONS, *REQUEST_FIELDS], "option")
        preset = "auto" if given.get("preset") is None else given["preset"]
        if preset not in PRESETS:
            raise InputError(f"preset must be one of {PRESETS}, not {preset!r}")
        if not isinstance(given.get("hint"), bool | str | None):
            raise InputError(f"hint must be True or False, or the words to add, not {given['hint']!r}")
        own = {n: value for n, value in given.items() if n in names and (value is not None or n == "lookahead")}
        own = {name: checked(name, value) for name, value in own.items() if name != "eos_token_id"}
        if (ends := self._ends(given.get("eos_token_id"))) or given.get("eos_token_id") is not None:
            own["eos_token_id"] = ends
        self._check_ids("eos_token_id", own.get("eos_token_id"))
        # A special token has no text that a stop string could match.
        named = Vocabulary.of(self._tokenizer).special_in(listed(given.get("stop"), "stop"))
        if more := [token for token in named if token < self._model.vocab]:
            own["eos_token_id"] = tuple(dict.fromkeys([*ends, *more]))
        return own, preset

    def _ends(self, given: Any) -> tuple[int, ...]:
        """The caller's end ids, or else the model's."""
        ids = next(
            (one for one in (given, self._config.eos_token_id, self._tokenizer.eos_token_id) if one is not None), ()
        )
        return checked("eos_token_id", ids)

    def check_fit(
        self, prompt: list[int], source: Sequence[int] | None, constraints: Program, options: Options
    ) -> None:
        self._check_ids("the prompt", prompt)
        for spelling in constraints.spellings:
            self._check_ids(f"the phrase {constraints.vocabulary.decode(list(spelling.tokens))!r}", spelling.tokens)
        context = self._model.context_length
        if context and len(prompt) + options.max_new_tokens > context:
            raise LimitError(
                f"the prompt's {len(prompt):,} tokens and max_new_tokens={options.max_new_tokens} "
                f"do not fit the model's context of {context:,} tokens"
            )
        if source is not None and not self._model.is_speech_model:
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


def single_searches(tasks: list[Task], openers: list[Any], program: Program, terms: Sequence[Term] = ()) -> Request:
    conclude = functools.partial(outputs.result, "search", terms)
    return Request(tasks, [answer] * len(tasks), conclude, openers, tasks[0].options, program, tasks)


def _own_texts(prompt: Any, prefix: str) -> list[str] | None:
    """The user's messages, or a string itself. Audio has none."""
    if isinstance(prompt, str):
        return [prompt.removeprefix(prefix)]
    messages = [one for one in prompt if isinstance(one, Mapping)] if isinstance(prompt, list | tuple) else []
    texts = [one.get("content") for one in messages if one.get("role") == "user"]
    return [text.removeprefix(prefix) for text in texts if isinstance(text, str)] if messages else None


def _framing(given: Mapping[str, Any]) -> Framing:
    return Framing(*map(given.get, Framing._fields))


def _seeds(seed: Any, options: Options) -> list[int]:
    seed = chosen_seed(seed, options)
    return [sample_seed(seed, sample) for sample in range(options.num_return_sequences if options.do_sample else 1)]


def chosen_seed(seed: Any, options: Options) -> int:
    """Without a seed, torch.manual_seed governs, as in transformers. A search that draws nothing leaves it alone."""
    if seed is not None:
        return whole_number("seed", seed, 0)
    return int(torch.randint(1 << 62, ())) if options.do_sample or options.lookahead == "sample" else 0


def sample_seed(seed: int, sample: int) -> int:
    return int.from_bytes(hashlib.blake2b(f"{seed} {sample}".encode(), digest_size=4).digest()) >> 1
