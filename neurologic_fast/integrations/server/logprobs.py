"""A choice's log-probabilities. The likeliest tokens take one more pass, and so does undoing a logit bias."""

import codecs
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...api.loop import Loop
from ...api.result import Result
from ...engine.calls import Score, Strategy
from ...engine.request import Request
from ...search.task import Task

_LOWEST = -9999.0  # OpenAI's word for no chance, since JSON has no infinity


class Token(NamedTuple):
    data: bytes
    logprob: float | None  # a prompt's first token has none
    likeliest: list["Token"]

    @property
    def text(self) -> str:
        return self.data.decode(errors="backslashreplace")


async def scored_tokens(loop: Loop, request: Request, result: Result, likeliest: int) -> list[Token]:
    """Those of its text: no thought, no end id, and none that lies wholly in a stop string which was left out."""
    task = request.tasks[request.openers.index(result.opener)]
    rows: list[list[Any]] = [[logprob] for logprob in result.token_logprobs]
    if rows and (likeliest or request.logit_bias):
        rows = await _scores(loop, request, Score(task, result.token_ids, likeliest=likeliest))
    answer = result.token_ids[result.reasoning_tokens :]
    tokens = [one for one in _tokens(task, answer, rows[result.reasoning_tokens :]) if one.data]
    if tokens and tokens[0].data.startswith(b" ") and not task.whole_text(answer).startswith(" "):
        tokens[0] = tokens[0]._replace(data=tokens[0].data[1:])  # SentencePiece's space before a text
    return [one for one, offset in zip(tokens, _offsets(tokens), strict=True) if offset < len(result.text)]


async def prompt_tokens(loop: Loop, request: Request, likeliest: int) -> list[Token]:
    task = request.tasks[0].without_hint()
    first, *others = task.prompt
    score = Score(task._replace(prompt=[first]), others, likeliest=likeliest)
    return _tokens(task, task.prompt, [[None], *(await _scores(loop, request, score) if others else ())])


async def _scores(loop: Loop, request: Request, score: Score) -> list[list[Any]]:
    def strategy(_: Task) -> Strategy:
        return (yield score)

    (rows,) = await loop.run(
        [request._replace(tasks=[score.task], strategies=[strategy], conclude=lambda _, one: one[0])]
    )
    return rows


def _tokens(task: Task, ids: list[int], rows: list[list[Any]]) -> list[Token]:
    pieces = task.program.vocabulary.pieces

    def token(index: int, logprob: float | None, others: list[Token]) -> Token:
        return Token(pieces[index] if 0 <= index < len(pieces) else b"", logprob and max(_LOWEST, logprob), others)

    return [
        token(index, own, [token(other, logprob, []) for other, logprob in top])
        for index, (own, *top) in zip(ids, rows, strict=True)
    ]


def _offsets(tokens: list[Token]) -> Iterator[int]:
    """The character in which each begins."""
    decoder, offset = codecs.getincrementaldecoder("utf-8")("replace"), 0
    for token in tokens:
        yield offset
        offset += len(decoder.decode(token.data))


def for_chat(tokens: list[Token]) -> dict[str, Any]:
    def entry(token: Token) -> dict[str, Any]:
        return {"token": token.text, "logprob": token.logprob, "bytes": list(token.data)}

    return {
        "content": [entry(one) | {"top_logprobs": list(map(entry, one.likeliest))} for one in tokens],
        "refusal": None,
    }


def for_text(tokens: list[Token]) -> dict[str, Any]:
    return {
        "tokens": [one.text for one in tokens],
        "token_logprobs": [one.logprob for one in tokens],
        "top_logprobs": [
            None if one.logprob is None else {other.text: other.logprob for other in (*one.likeliest, one)}
            for one in tokens
        ],
        "text_offset": list(_offsets(tokens)),
    }
