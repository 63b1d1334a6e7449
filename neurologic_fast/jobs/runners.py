"""Where a job's windows run: in this process, or on Ray Data with one decoder for each worker."""

import json
import logging
import os
import pickle
from collections.abc import Callable, Generator, Iterable
from typing import Any
from unittest import mock

import torch

from ..errors import InputError
from ..files.requests import Entry
from .job import Records
from .worker import Settings, Worker


def here(
    settings: Settings, windows: Iterable[list[Entry]], progress: Callable[[int], object]
) -> Generator[Records, None, None]:
    worker = Worker(settings)
    for window in windows:
        yield worker.run(window, progress)


class _RayWorker:
    """Ray restarts one that dies, and runs its window again."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._worker: Worker | None = None

    def __call__(self, row: dict[str, Any]) -> dict[str, str]:
        try:
            self._worker = self._worker or Worker(self._settings)  # here, so that a refusal reaches the user as one
        except InputError as error:
            return {"records": "", "refusal": str(error)}
        return {"records": json.dumps(self._worker.run(pickle.loads(row["entries"]))), "refusal": ""}


def on_ray(
    settings: Settings,
    workers: int,
    address: str | None,
    windows: Iterable[list[Entry]],
    progress: Callable[[int], object],
) -> Generator[Records, None, None]:
    """Only this process touches the files, so the machines need not share a disk."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if not address:  # a cluster of one machine has no need to listen beyond loopback
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    try:
        import ray
        import ray.data
    except ImportError as error:
        raise InputError('--workers needs Ray Data: pip install ".[ray]" in the checkout') from error

    local = {"include_dashboard": False, "num_cpus": max(workers, torch.get_num_threads())}
    try:
        # With the dashboard and usage statistics both off, Ray would still start a server whose only work is to
        # ask the cloud's metadata addresses where it runs. There is no public switch for that.
        with mock.patch("ray._private.node.Node.start_api_server", create=True):
            ray.init(address or "local", logging_level=logging.ERROR, log_to_driver=False, **({} if address else local))
    except (ConnectionError, ValueError) as error:
        raise InputError(f"cannot reach Ray at {address}: {error}") from error
    try:
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order, context.enable_progress_bars = True, False
        context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        rows = [{"entries": pickle.dumps(window)} for window in windows]
        dataset = ray.data.from_items(rows, override_num_blocks=len(rows)).map(
            _RayWorker,
            fn_constructor_args=(settings,),
            compute=ray.data.ActorPoolStrategy(size=workers, max_tasks_in_flight_per_actor=1),
            **_share(ray.cluster_resources(), workers, settings.loading.get("device")),
        )
        for batch in dataset.iter_batches(batch_size=None, prefetch_batches=0):
            for text, refusal in zip(batch["records"], batch["refusal"], strict=True):
                if refusal:
                    raise InputError(refusal)
                records = json.loads(text)
                progress(len(records))
                yield records
    finally:
        ray.shutdown()


def _share(resources: dict[str, float], workers: int, device: str | None) -> dict[str, int]:
    """What each worker asks for. Ray would wait for ever for more than the cluster has."""
    on_gpus = str(device).startswith("cuda") or (device is None and resources.get("GPU", 0) > 0)
    kind = "GPU" if on_gpus else "CPU"
    if workers > resources.get(kind, 0):
        raise InputError(f"{workers} workers need a {kind} each, and Ray has {resources.get(kind, 0):.0f}")
    return {"num_gpus": 1} if on_gpus else {"num_cpus": int(resources["CPU"]) // workers}
