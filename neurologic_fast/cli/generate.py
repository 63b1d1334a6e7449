"""neurologic-fast generate"""

import argparse
import contextlib
import functools
import json
import sys
from pathlib import Path
from typing import Any

import transformers

from ..errors import InputError
from ..jobs import cells, runners
from ..jobs.glossary import Glossary
from ..jobs.inputs import RequestFile, banned_phrases
from ..jobs.job import WINDOW, Job, Runner
from ..jobs.output import Output
from ..jobs.textfile import TextFile
from ..jobs.worker import Settings, Worker, record
from . import status
from .arguments import options
from .explain import Explanation

_JOB_FLAGS = ("output", "overwrite", "batch_size", "workers", "ray_address")


def generate(arguments: argparse.Namespace) -> int:
    _check_flags(arguments)
    transformers.logging.disable_progress_bar()
    bans = [_open(path, arguments) for path in arguments.exclude_file]
    glossary = _open(arguments.glossary, arguments) if arguments.glossary else None
    loading = {
        name: getattr(arguments, name) for name in ("device", "dtype", "backend", "max_memory", "trust_remote_code")
    }
    settings = Settings(
        loading={
            "name": arguments.model,
            **loading,
            **({"revision": arguments.revision} if arguments.revision else {}),
        },
        options=options(arguments),
        shared={
            "include": list(map(cells.alternatives, arguments.include)),
            "exclude": list(map(cells.alternatives, arguments.exclude)),
            "clauses": list(map(cells.mixed_clause, arguments.clause)),
        },
        banned=[phrase for file in bans for phrase in banned_phrases(file)],
        glossary=Glossary(glossary) if glossary else None,
        prefix=arguments.prefix,
        chat=arguments.chat,
        batch_size=arguments.batch_size,
    )
    return _job(arguments, settings, bans, glossary) if arguments.input else _one(arguments, settings)


def _check_flags(arguments: argparse.Namespace) -> None:
    if arguments.input:
        if not arguments.output:
            raise InputError("--input needs --output")
        if arguments.prompt is not None or arguments.explain:
            raise InputError("--prompt and --explain are for one request, and do not go with --input")
        if arguments.ray_address and not arguments.workers:
            raise InputError("--ray-address needs --workers")
        for path in filter(None, (arguments.input, arguments.glossary, *arguments.exclude_file)):
            if path.exists() and arguments.output.exists() and path.samefile(arguments.output):
                raise InputError(f"--output would overwrite {path}, which is read")
    elif arguments.prompt is None and not arguments.openers:
        raise InputError("give --prompt, or --input and --output")
    elif stray := [name for name in _JOB_FLAGS if getattr(arguments, name)]:
        raise InputError(f"--{stray[0].replace('_', '-')} needs --input")


def _open(path: Path, arguments: argparse.Namespace) -> TextFile:
    file = TextFile(path, arguments.encoding)
    if file.encoding == "cp1252" and not arguments.encoding:
        _say(f"note: {path} is not Unicode, so it is read as Windows-1252. --encoding names another")
    return file


def _one(arguments: argparse.Namespace, settings: Settings) -> int:
    worker = Worker(settings)
    request = worker.decoder._read(worker.request({"prompt": arguments.prompt or ""}), settings.options)
    explanation = Explanation(request, arguments.explain) if arguments.explain else None
    result = worker.decoder._run([request], observer=explanation.observe if explanation else None)[0]
    if explanation:
        _say(explanation.report(result))
    if arguments.json:
        print(json.dumps(record(result), ensure_ascii=False))
    else:
        print(*((one.opener or "") + one.text for one in result.nbest), sep="\n")
    if not result.satisfied:
        _say(f"unmet clauses: {result.unmet}. Try a higher --max-new-tokens")
    return status.SATISFIED if result.satisfied else status.INCOMPLETE


def _job(arguments: argparse.Namespace, settings: Settings, bans: list[TextFile], glossary: TextFile | None) -> int:
    requests = RequestFile(_open(arguments.input, arguments))
    if requests.ignored:
        _say(f"note: these columns are ignored: {', '.join(requests.ignored)}")
    runner: Runner = functools.partial(runners.here, settings)
    if arguments.workers:
        runner = functools.partial(runners.on_ray, settings, arguments.workers, arguments.ray_address)
    identity = _identity(arguments, settings, requests.file, bans, glossary)
    with contextlib.closing(Output(arguments.output, identity, arguments.overwrite)) as output:
        job = Job(requests, output)
        try:
            job.run(runner, max(WINDOW, 2 * (arguments.batch_size or 0)))
        except (OSError, RuntimeError, KeyboardInterrupt) as error:  # a full disk, a lost GPU or cluster
            _say(f"stopped: {str(error) or 'interrupted'}\n{job.summary()}\nThe same command resumes the job.")
            return status.INTERRUPTED if isinstance(error, KeyboardInterrupt) else status.STOPPED
    _say(job.summary())
    return status.SATISFIED if job.counts["satisfied"] == job.total else status.INCOMPLETE


def _identity(
    arguments: argparse.Namespace,
    settings: Settings,
    requests: TextFile,
    bans: list[TextFile],
    glossary: TextFile | None,
) -> dict[str, Any]:
    """All that decides the texts, and nothing that only decides where or how fast they are made.

    What was not given is left out, so that a flag added in a later release does not disturb a stored job.
    """
    model = Path(arguments.model)
    given = {
        "input": requests.digest,
        "model": str(model.resolve()) if model.is_dir() else arguments.model,
        "exclude_file": [file.digest for file in bans],
        "glossary": glossary and glossary.digest,
        **{name: getattr(arguments, name) for name in ("revision", "dtype", "encoding", "prefix", "chat")},
        **settings.shared,
    }
    return {name: value for name, value in given.items() if value} | settings.options


def _say(text: str) -> None:
    print(text, file=sys.stderr)
