"""What a search takes and gives, on the host."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor

from ..common.pacing import Pacer
from ..constraints.program import Program
from ..constraints.spans import Span, restored
from ..constraints.tracker import Tracker
from .objectives import Likelihood, Objective
from .options import Options
from .parts import Part, Parts, Thinking, ToolUse
from .stops import possible_start, safe_end, stop_start

FinishReason = Literal["stop", "length", "tool_calls"]


class Hypothesis(NamedTuple):
    """A finished output."""

    tokens: list[int]
    token_logprobs: list[float]  # the model's own
    score: float
    met: list[bool]
    finish_reason: FinishReason
    verdict: float | None = None
    thinking: int = 0  # tokens before the answer
    regrets: list[float] | None = None  # how far each of its last tokens fell short of the model's first choice
    parts: Parts | None = None  # unless it is all words
    prompt: list[int] | None = None  # of the opener that it follows, if its strategy has searched several

    @property
    def logprob(self) -> float:
        return math.fsum(self.token_logprobs)

    def normalized(self, total: float, length_penalty: float) -> "Hypothesis":
        return self._replace(score=total / max(1, len(self.tokens)) ** length_penalty)

    def after(self, tokens: list[int], logprobs: list[float]) -> "Hypothesis":
        return self._replace(tokens=tokens + self.tokens, token_logprobs=logprobs + self.token_logprobs)


class TokenFilter(Protocol):
    def allowed(self, written: list[int]) -> list[int]:
        """The only tokens that may follow ``written``. Each must lead to an end."""


class Rescorer(Protocol):
    def rescore(self, outputs: list[list[int]], complete: list[bool]) -> list[float]:
        """A verdict on each output, or start of one."""

    def conclude(self, found: list[Hypothesis]) -> list[Hypothesis]:
        """The search's outputs, with their final scores."""


class NotReady(BaseException):
    """From ``Processors.process``, whose work goes on in its ``job``. The step is run again once that is done."""


class Deferring:
    """``Processors`` that may raise ``NotReady``."""

    job: Future[Any] | None = None


class Overrulable:
    """``Processors`` that a repair may go against."""


class Processors(Protocol):
    """A caller's rules for a whole batch, whose tasks move in step. ``rows`` are the places of those still running."""

    reserved: int  # tokens at the end of the budget that a processor fills itself
    changes_scores: bool
    stops_outputs: bool
    truncates: bool

    def process(self, rows: Sequence[int], tokens: Tensor, logprobs: Tensor) -> Tensor:
        """New scores [R, K, vocab] for the beams that have written ``tokens`` [R, K, length]."""

    def truncated(self, logprobs: Tensor) -> Tensor:
        """Which of each beam's likeliest tokens [rows, k] may not be drawn."""

    def stops(self, rows: Sequence[int], tokens: Tensor) -> Tensor:
        """[R, n]: which of the outputs ``tokens`` [R, n, length] are complete."""


class Task(NamedTuple):
    """One search: a request, or one of its openers or samples."""

    prompt: list[int]  # the decoder's
    source: Sequence[int] | None
    program: Program
    options: Options
    seed: int
    token_filter: TokenFilter | None = None
    rescorer: Rescorer | None = None
    observer: Callable[["Task", Any], None] | None = None  # takes the Trace of each step
    processors: Processors | None = None
    row: int = 0  # its place in the batch that the processors see
    objective: Objective = Likelihood()
    baseline: Sequence[int] = ()
    forced_end: int | None = None  # the end id that takes the last place within max_new_tokens
    counted: int = 0  # tokens of the prompt that the length penalty counts, as transformers does a forced start id
    hint: str = ""  # what was added to the caller's prompt
    hint_wording: str = ""  # an expression for words of the hint that the text must not recite
    unhinted: Sequence[int] = ()  # the caller's prompt, if there is a hint
    openings: Sequence[tuple[int, ...]] = ()  # equally long. Every output begins with one, at no cost.
    written: int = 0  # tokens at the end of the prompt that an earlier search wrote
    hidden_stops: Sequence[str] = ()  # those that are left out of its text
    masks: Sequence[Span] = ()  # that stand in for spans of its source
    respell: Callable[[int], Sequence[int]] | None = None  # the output's tokens, for one that the model is given
    earlier: Sequence[int] = ()  # tokens of the output that are not in the prompt: earlier windows of a recording
    never_first: Sequence[int] = ()  # an output that begins with one of these tokens is written again
    thinking: Thinking | None = None
    tools: ToolUse | None = None
    writes: Part = "text"
    before: Parts = Parts()  # what the reply has so far
    hidden: int = 0  # so many of the ``written`` tokens are those parts, and not its own text
    speculative: bool = True  # its passes may have guesses at later tokens
    prediction: Sequence[int] = ()  # tokens that its text will probably repeat
    scored: bool = True  # the caller reads its log-probabilities
    pacer: Pacer | None = None  # for its work on the host, if it shares the engine with other clients

    @property
    def outputs(self) -> int:
        """How many the caller wants of it. Samples are drawn by a task each."""
        return 1 if self.options.do_sample else self.options.num_return_sequences

    @property
    def reads_back(self) -> bool:
        """Whether its steps wait for the device in any case."""
        plugins = self.token_filter, self.rescorer, self.observer, self.processors, self.openings
        return bool(self.options.lookahead) or any(plugins)

    def text(self, tokens: list[int], *, final: bool = True) -> str:
        """As the caller gets it. Unless ``final``, only as much as later tokens cannot change."""
        first = self.prompt[len(self.prompt) - self.written :][:1] or tokens[:1]
        if not final and first and first[0] in self.never_first:
            return ""
        text = self._without_stop(tokens, final)
        return restored(text, self.masks, final) if self.masks else text

    def _without_stop(self, tokens: list[int], final: bool) -> str:
        text = self.whole_text(tokens, final=final)
        if not self.hidden_stops:
            return text
        start = stop_start(text, len(self.whole_text(tokens[:-1], final=False)), self.hidden_stops)
        if not final:
            return text[: min(possible_start(text, self.hidden_stops), len(text) if start is None else start)]
        before = self.program.vocabulary.last_character(self.prompt[: self._own_start])
        return text if start is None else text[: safe_end(text, start, self.program, before)]

    def whole_text(self, tokens: list[int], *, final: bool = True) -> str:
        """With its stop string, and with masks."""
        cut = self._own_start
        tokens = [own for one in tokens for own in self.respell(one)] if self.respell else tokens
        final = final and not self.program.stops  # the limit may cut a character that no constraint has guarded
        return self.program.vocabulary.continuation(
            self.prompt[:cut], [*self.earlier, *self.prompt[cut:], *tokens], final=final
        )

    @property
    def _own_start(self) -> int:
        return len(self.prompt) - self.written + self.hidden

    def parts(self, text: str) -> Parts:
        """The reply, once this task has written ``text``."""
        return self.before.extended(self.writes, text)

    def tracker(self, recase: bool = False, steers: bool = True) -> Tracker:
        options, reserved = self.options, int(self.forced_end is not None)
        return Tracker(
            self.program, self.prompt, options.max_new_tokens, options.eos_token_id, reserved, recase, steers
        )

    def without_hint(self) -> "Task":
        """After the caller's own prompt."""
        if not self.unhinted:
            return self
        prompt = [*self.unhinted, *self.prompt[len(self.prompt) - self.written :]]
        return self._replace(prompt=prompt, hint="", hint_wording="", unhinted=())

    def after(self, tokens: list[int]) -> "Task":
        """Its rest, once these have been written."""
        n = len(tokens)
        return self._replace(prompt=self.prompt + tokens, options=self.options.after(n), written=self.written + n)

    def aside(self, tokens: list[int], before: Parts | None = None, writes: Part = "text") -> "Task":
        """The next part of its reply, after ``tokens`` that have made the parts ``before``."""
        rest = self.after(tokens)
        return rest._replace(hidden=rest.written, before=before or self.before, writes=writes)

    def reason(self, tokens: list[int], finished: bool) -> FinishReason:
        """``finished`` says that a search ended the text, and no repair."""
        at_limit = len(tokens) == self.options.max_new_tokens
        if tokens and tokens[-1] in self.options.eos_token_id:
            return "length" if at_limit and self.forced_end is not None else "stop"
        text, before = self.whole_text(tokens), self.whole_text(tokens[:-1], final=False)
        stopped = stop_start(text, len(before), self.program.stops) is not None
        return "stop" if stopped or (finished and not at_limit) else "length"
