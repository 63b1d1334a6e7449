"""Run methods on a task's examples, in batches, on one process or several."""

import concurrent.futures
import hashlib
import json
import multiprocessing
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from neurologic_fast import Decoder
from neurologic_fast.api.decoder import session_of

from ..journal import Journal
from ..measure import measured, steady_seconds
from ..quality import Records
from .examples import Example, with_endings
from .settings import Method, Task


class Job(NamedTuple):
    name: str
    method: Method
    examples: list[Example]


class Worker:
    def __init__(self, task: Task, loading: dict[str, Any], threads: int) -> None:
        torch.set_num_threads(threads)
        self._task, self._decoder = task, Decoder.from_pretrained(**loading)
        self._decoder.generate("Warm up", ["a"], max_new_tokens=2)

    def run(self, job: Job) -> Records:
        task, decoder, stepper = self._task, self._decoder, session_of(self._decoder).engine.stepper
        stepper.search_class, stepper.matcher_class = job.method.rule, task.matcher
        prefix = task.prefix if decoder.model.config.model_type == "t5" else ""
        requests = [
            {
                "prompt": prefix + example.prompt,
                "include": (with_endings(example) if job.method.endings else example).include
                if job.method.constrained
                else None,
                "openers": task.openers,
                "seed": zlib.crc32(example.name.encode()),
            }
            for example in job.examples
        ]
        with decoder.profile() as profile, measured(decoder.model.device) as figures:
            outs = decoder.generate_batch(requests, **job.method.options)
        shares = {
            "seconds": steady_seconds(figures, decoder.model.device) / len(outs),
            "rows": profile.rows / len(outs),
        }
        return [
            {"key": key(task, job.method, example), "method": job.name, "item": example.name, **shares}
            | {"text": (out.opener or "") + out.text, "logprob": out.logprob, "tokens": len(out.token_ids)}
            for example, out in zip(job.examples, outs, strict=True)
        ]


def key(task: Task, method: Method, example: Example) -> str:
    """A stored measurement serves again only for the same request and options."""
    parts = (
        method.options,
        method.rule.__name__,
        method.constrained,
        task.openers,
        example[:3],
        *[True] * method.endings,
    )
    return hashlib.blake2b(json.dumps(parts, sort_keys=True).encode(), digest_size=8).hexdigest()


_worker: Worker | None = None  # of this process


def _run(recipe: tuple[Task, dict[str, Any], int], job: Job) -> Records:
    global _worker
    _worker = _worker or Worker(*recipe)
    return _worker.run(job)


class Runner(NamedTuple):
    task: Task
    loading: dict[str, Any]
    threads: int
    workers: int
    batch_size: int
    journal: Journal

    def run(self, methods: dict[str, Method], examples: list[Example]) -> dict[str, Records]:
        """The methods take turns on each batch, so that a slow spell of the machine falls on all alike."""
        done = {record["key"]: record for record in self.journal.records}
        jobs = [
            Job(name, method, missing)
            for at in range(0, len(examples), self.batch_size)
            for name, method in methods.items()
            if (missing := [e for e in examples[at : at + self.batch_size] if key(self.task, method, e) not in done])
        ]
        for records in tqdm(self._results(jobs), total=len(jobs), unit="batch", disable=None):
            done |= {record["key"]: self.journal.add(record) for record in records}
        return {name: [done[key(self.task, method, e)] for e in examples] for name, method in methods.items()}

    def _results(self, jobs: list[Job]) -> Iterator[Records]:
        recipe = self.task, self.loading, self.threads
        if self.workers == 1 and jobs:
            yield from map(Worker(*recipe).run, jobs)
        elif jobs:
            pool = concurrent.futures.ProcessPoolExecutor(self.workers, multiprocessing.get_context("spawn"))
            try:
                for future in concurrent.futures.as_completed([pool.submit(_run, recipe, job) for job in jobs]):
                    yield future.result()
            finally:
                pool.shutdown(cancel_futures=True)
