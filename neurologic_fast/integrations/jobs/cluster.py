"""Start or reach a Ray cluster, and work out what each worker asks of it."""

import contextlib
import inspect
import logging
import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from ...errors import InputError


def import_ray(local: bool) -> Any:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if local:  # a cluster of one machine has no need to listen beyond loopback
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    try:
        import ray
    except ImportError as error:
        raise InputError('--workers needs Ray: pip install ".[ray]" in the checkout') from error
    return ray


@contextlib.contextmanager
def without_api_server(ray: Any) -> Iterator[None]:
    """With the dashboard and usage statistics both off, Ray would still start a server whose only work is to ask the
    cloud's metadata addresses where it runs. There is no public switch for that, so the method that starts it is
    replaced. A release of Ray that starts it in any other way is refused before it runs.
    """
    try:
        from ray._private import node, ray_constants

        calls = inspect.getsource(node).count("services.start_api_server(")
        fits = calls == inspect.getsource(node.Node.start_api_server).count("services.start_api_server(") == 1
    except (ImportError, AttributeError, OSError, TypeError):
        fits = False
    if not fits or not hasattr(ray_constants, "ENABLE_RAY_CLUSTER"):
        raise InputError(
            f"Ray {ray.__version__} could not be kept to this machine's loopback, so it was not started. "
            "Install Ray 2.61, or start a cluster yourself and pass --ray-address"
        )
    start, node.Node.start_api_server = node.Node.start_api_server, lambda *_, **__: None
    try:
        yield
    finally:
        node.Node.start_api_server = start


@contextlib.contextmanager
def connected(address: str | None, workers: int) -> Iterator[Any]:
    """The ray module. Without an ``address``, on a cluster of this machine alone."""
    own = address in (None, "local")
    ray = import_ray(own)
    local = {"include_dashboard": False, "num_cpus": max(workers, torch.get_num_threads())} if own else {}
    with without_api_server(ray) if own else contextlib.nullcontext():
        try:
            ray.init(address or "local", logging_level=logging.ERROR, log_to_driver=False, **local)
        except (ConnectionError, ValueError) as error:
            raise InputError(f"cannot reach Ray at {address}: {error}") from error
    try:
        yield ray
    finally:
        ray.shutdown()


def share(nodes: list[dict[str, float]], workers: int, device: str | None, may_grow: bool) -> dict[str, int]:
    """The resources of one worker, given those of the live ``nodes``."""
    on_gpus = str(device).startswith("cuda") or (device is None and any(node.get("GPU") for node in nodes))
    kind = "GPU" if on_gpus else "CPU"
    sizes = [int(node.get(kind, 0)) for node in nodes]
    if workers > sum(sizes):
        shortage = f"{workers} workers need a {kind} each, and Ray has {sum(sizes)}"
        if not may_grow:
            raise InputError(shortage)
        advice = " For GPUs that the cluster has yet to start, pass --device cuda." * (device is None and not on_gpus)
        warnings.warn(f"{shortage}. The job is waiting for more, and runs on those that come.{advice}", stacklevel=2)
    if on_gpus:
        return {"num_gpus": 1, "num_cpus": 0}
    fitting = [cpus for cpus in range(1, max(sizes, default=0) + 1) if sum(size // cpus for size in sizes) >= workers]
    return {"num_cpus": max(fitting, default=1)}
