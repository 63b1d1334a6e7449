"""The public face of a compiled formula."""

from collections.abc import Iterable, Mapping
from typing import Any

from .program import Program


class Constraints:
    """What an output must and must not hold, compiled for a tokenizer. It never changes, and fits any prompt.

    ``include`` lists phrases or lists of alternatives, ``exclude`` phrases or ``BanList`` objects, and ``clauses``
    lists that mix phrases with ``Not(phrase)``. ``bias`` gives phrases a weight, in nats.
    """

    def __init__(
        self,
        tokenizer: Any,
        include: Any = None,
        exclude: Any = None,
        *,
        clauses: Any = None,
        ordered: bool = False,
        inflect: bool = False,
        stop: str | Iterable[str] | None = None,
        ignore_case: bool = True,
        whole_words: bool = True,
        bias: Mapping[Any, float] | None = None,
    ) -> None:
        self.__wrapped__ = Program(
            tokenizer, include, exclude, clauses=clauses, ordered=ordered, inflect=inflect, stop=stop,
            ignore_case=ignore_case, whole_words=whole_words, bias=bias,
        )  # fmt: skip
        self.clauses = self.__wrapped__.clauses
