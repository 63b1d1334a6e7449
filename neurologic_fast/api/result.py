"""What a decode returns."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..constraints.formula import Clause, Phrase
from ..search.task import FinishReason


class Term(NamedTuple):
    """An entry of a glossary that applied."""

    source: str
    targets: list[Phrase]
    occurrences: int  # in the prompt


@dataclass(frozen=True)
class Result:
    text: str  # the generated part only
    token_ids: list[int]  # likewise, with the end id if there was one
    logprob: float  # the model's own, of token_ids
    satisfied: bool
    unmet: list[Clause | str]  # a string names another rule
    score: float  # logprob / len(token_ids) ** length_penalty, by which the best was picked. A scorer is mixed in.
    opener: str | None = None  # the one of ``openers`` that the text follows
    nbest: list["Result"] = field(default_factory=list, repr=False, compare=False)  # it begins with this one
    verdict: float | None = None  # what the scorer said of the whole text
    finish_reason: FinishReason = "stop"
    # For each clause, where in text it is met. Then for each span or quote, where in its source it lies.
    matches: list[tuple[int, ...] | None] = field(default_factory=list)
    token_logprobs: list[float] = field(default_factory=list, repr=False)
    terms: list[Term] = field(default_factory=list)
    strategy: str = ""  # the name of the one that wrote it
    forced: list[Clause] = field(default_factory=list)  # clauses that were met only at a high price
    reasoning: str | None = None  # a thinking model's thought, which ``text`` leaves out
    reasoning_tokens: int = 0  # so many of the first token_ids are the thought and its marks
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # as in OpenAI's API
