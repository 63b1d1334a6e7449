"""neurologic-fast generate"""

import argparse
import contextlib
import functools
import json
import sys
from typing import Any

from ...api.files.requests import RequestFile
from ...api.result import Result
from ...api.stream import Stream
from ...errors import InputError
from ..jobs import runners
from ..jobs.job import WINDOW, Job, Runner
from ..jobs.output import Output
from ..jobs.worker import Worker, WorkerSettings, record
from . import status
from .common import open_text, say
from .explain import Explanation
from .settings import read_settings

_JOB_FLAGS = ("output", "overwrite", "batch_size", "workers", "ray_address")


def generate(arguments: argparse.Namespace) -> int:
    _check_flags(arguments)
    settings, identity = read_settings(arguments)
    return _job(arguments, settings, identity) if arguments.input else _one(arguments, settings)


def _check_flags(arguments: argparse.Namespace) -> None:
    if arguments.input:
        if not arguments.output:
            raise InputError("--input needs --output")
        if arguments.prompt is not None or arguments.explain:
            raise InputError("--prompt and --explain are for one request, and do not go with --input")
        if arguments.ray_address and not arguments.workers:
            raise InputError("--ray-address needs --workers")
        for path in filter(None, (arguments.input, arguments.glossary, arguments.forest, *arguments.exclude_file)):
            if path.exists() and arguments.output.exists() and path.samefile(arguments.output):
                raise InputError(f"--output would overwrite {path}, which is read")
    elif arguments.prompt is None and not arguments.openers and not arguments.forest:
        raise InputError("give --prompt, or --input and --output")
    elif stray := [name for name in _JOB_FLAGS if getattr(arguments, name)]:
        raise InputError(f"--{stray[0].replace('_', '-')} needs --input")


def _one(arguments: argparse.Namespace, settings: WorkerSettings) -> int:
    if arguments.explain and (arguments.forest or arguments.verifier):
        raise InputError("--explain shows clauses and lookahead, and does not go with --forest or --verifier")
    worker = Worker(settings)
    request = worker.parse({"prompt": arguments.prompt or ""})
    one_text = len(request.openers) == request.options.num_return_sequences == 1
    if one_text and sys.stdout.isatty() and not arguments.json and not arguments.explain:
        result = _printed(request.openers[0] or "", worker.session.stream(request))
    else:
        explanation = Explanation(request, arguments.explain) if arguments.explain else None
        result = worker.session.run([explanation.request if explanation else request])[0]
        if explanation:
            say(explanation.report(result))
        if arguments.json:
            print(json.dumps(record(result), ensure_ascii=False))
        else:
            print(*((one.opener or "") + one.text for one in result.nbest), sep="\n")
    if not result.satisfied:
        say(f"unmet clauses: {result.unmet}. Try a higher --max-new-tokens")
    elif result.finish_reason == "length":
        say(f"note: the text was cut off after {len(result.token_ids)} tokens. --max-new-tokens gives it more room")
    return status.SATISFIED if result.satisfied else status.INCOMPLETE


def _printed(opener: str, pieces: Stream) -> Result:
    print(opener, end="", flush=True)
    try:
        for piece in pieces:
            print(piece, end="", flush=True)
        assert pieces.result
        return pieces.result
    finally:
        print()


def _job(arguments: argparse.Namespace, settings: WorkerSettings, identity: dict[str, Any]) -> int:
    file = open_text(arguments.input, arguments)
    runner: Runner = functools.partial(runners.here, settings)
    if arguments.workers:
        runner = functools.partial(runners.on_ray, settings, arguments.workers, arguments.ray_address)
    identity = {"input": file.digest} | identity
    with contextlib.closing(Output(arguments.output, identity, arguments.overwrite)) as output:
        if output.first_default and not arguments.preset:
            settings.options["preset"] = "fast"
        job = Job(RequestFile(file, verified=bool(settings.verifying), options=output.line_options), output)
        try:
            job.run(runner, max(WINDOW, 2 * (arguments.batch_size or 0)))
        except (OSError, RuntimeError, KeyboardInterrupt) as error:  # a full disk, a lost GPU or cluster
            say(f"stopped: {str(error) or 'interrupted'}\n{job.summary()}\nThe same command resumes the job.")
            return status.INTERRUPTED if isinstance(error, KeyboardInterrupt) else status.STOPPED
    say(job.summary())
    return status.SATISFIED if job.counts["satisfied"] == job.total else status.INCOMPLETE
