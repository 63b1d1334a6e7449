"""What a decode returns."""

from dataclasses import dataclass, field

from .constraints.formula import Clause


@dataclass(frozen=True)
class Result:
    text: str  # the generated part only
    token_ids: list[int]  # likewise, with the end id if there was one
    logprob: float  # the model's own, of token_ids
    satisfied: bool
    unmet: list[Clause]
    score: float  # logprob / len(token_ids) ** length_penalty, by which the best was picked. A scorer is mixed in.
    opener: str | None = None  # the one of ``openers`` that the text follows
    nbest: list["Result"] = field(
        default_factory=list, repr=False, compare=False
    )  # best first; it begins with this one
    verdict: float | None = None  # what the scorer said of the whole text
