"""The public face of a compiled formula."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..common import limits
from .program import Program
from .shape import Shape
from .sources.source import SourcePool


class Constraints:
    """What an output must and must not hold, compiled for a tokenizer. It never changes, and fits any prompt.

    ``include`` lists phrases or lists of alternatives, ``exclude`` phrases or ``BanList`` objects, and ``clauses``
    lists that mix phrases with ``Not(phrase)``. ``bias`` gives phrases a weight, in nats. Bans do not apply inside the
    phrases of ``allow``. ``shape`` has the options of docs/formats.md and docs/sources.md, such as ``json_schema``,
    ``max_words`` and ``span_of``.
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
        allow: Any = None,
        **shape: Any,
    ) -> None:
        if unknown := shape.keys() - Shape._fields:
            advice = ". It needs a source: give its spans as AtLeast and AtMost" * ("keep" in unknown)
            raise TypeError(f"Constraints takes no argument {min(unknown)!r}{advice}")
        sources = SourcePool()
        self.__wrapped__ = Program(
            tokenizer, include, exclude, clauses=clauses, ordered=ordered, inflect=inflect, stop=stop,
            ignore_case=ignore_case, whole_words=whole_words, bias=bias, shape=Shape.of(shape, sources),
            states=limits.PATTERN_STATES, allow=allow, sources=sources,
        )  # fmt: skip
        self.clauses = self.__wrapped__.given
