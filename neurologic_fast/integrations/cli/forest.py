"""neurologic-fast forest"""

import argparse
import json
import sys

from ...errors import InputError, LimitError
from ...forest.graph import Forest, read_forest
from . import status
from .common import open_text, say

_FOR_ALL = {"command", "file", "arpa", "count", "nbest", "encoding", "model"}


def forest(arguments: argparse.Namespace) -> int:
    if not arguments.model:
        given = {name for name, value in vars(arguments).items() if value != arguments.defaults.get(name)}
        if stray := sorted(given - _FOR_ALL - {"defaults"}):
            raise InputError(f"--{stray[0].replace('_', '-')} needs --model")
    graph = read_forest(open_text(arguments.file, arguments))
    records: list[dict[str, object]]
    if arguments.count:
        records = [{"sentences": _count(graph), "paths": graph.paths()}]
    elif arguments.arpa:
        records = [sentence._asdict() for sentence in graph.rank(arguments.arpa, arguments.nbest or 1)]
    else:
        records = _decoded(graph, arguments)
    digits = sys.get_int_max_str_digits()
    try:
        sys.set_int_max_str_digits(0)  # a count can have thousands
        for record in records:
            print(json.dumps(record, ensure_ascii=False))
    finally:
        sys.set_int_max_str_digits(digits)
    return status.SATISFIED


def _count(graph: Forest) -> int | None:
    try:
        return graph.count()
    except LimitError as error:
        say(f"note: only the paths are counted, since {error}")
        return None


def _decoded(graph: Forest, arguments: argparse.Namespace) -> list[dict[str, object]]:
    from ..jobs.worker import Worker  # only now, since it imports torch
    from .settings import read_settings

    arguments.num_return_sequences = arguments.nbest or arguments.num_return_sequences
    settings = read_settings(arguments)[0]
    settings.forest = graph
    worker = Worker(settings)
    result = worker.session.run([worker.parse({"prompt": arguments.prompt or ""})])[0]
    return [
        {"text": one.text.lstrip(" "), "score": one.score, "logprob": one.logprob}
        | ({} if one.opener is None else {"opener": one.opener})
        | ({} if one.verdict is None else {"verdict": one.verdict})
        for one in result.nbest
    ]
