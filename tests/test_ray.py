"""Jobs on a local Ray."""

import contextlib
import functools
import ipaddress
import os
import re
import sys
from pathlib import Path

import psutil
import pytest
from test_cli import job, read, run, write_requests  # noqa: F401

from neurologic_fast import InputError
from neurologic_fast.api.files.requests import FileEntry
from neurologic_fast.integrations.jobs import cluster, runners
from neurologic_fast.integrations.jobs.worker import Worker, WorkerSettings

# ruff: noqa: F811


@pytest.fixture
def ray(monkeypatch):
    monkeypatch.setenv("RAY_worker_niceness", "0")  # at Ray's own 15, its workers starve beside other tests
    return cluster.import_ray(local=True)


def faulty_worker(folder):
    """Request r5 kills every worker that takes it. The first to take r60 fails from then on, as after a CUDA error."""

    class Faulty(runners._RayWorker):
        broken = False

        def exchange(self, entries):
            ids = {entry.id for entry in entries}
            if "r5" in ids:
                os._exit(1)
            if "r60" in ids and not Path(folder, "broke").exists():
                self.broken = Path(folder, "broke").touch() is None
            if self.broken:
                raise RuntimeError("CUDA error: device-side assert triggered")
            return super().exchange(entries)

    return Faulty


def test_a_deadly_request_and_a_broken_worker_cost_one_line(ray, run, job, tmp_path, monkeypatch):
    run(*job)
    expected = [(record["id"], record["text"]) for record in read(job[3])]
    monkeypatch.setattr(runners, "_RayWorker", faulty_worker(str(tmp_path)))
    shutdown, commands, peers = ray.shutdown, [], []

    def inspected():
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                commands.extend(Path(part).name for part in process.cmdline())
                peers.extend(one.raddr.ip.removeprefix("::ffff:") for one in process.net_connections() if one.raddr)
        shutdown()

    monkeypatch.setattr(ray, "shutdown", inspected)
    status, _, errors = run(*job, "--overwrite", "--workers", 2)
    records = read(job[3])
    assert status == 1 and "replaced: CUDA error" in errors and "69 satisfied" in errors
    assert re.match("line 6: its worker was lost 3 times", records.pop(5)["error"])
    assert [(record["id"], record["text"]) for record in records] == expected[:5] + expected[6:]
    assert "raylet" in commands and "dashboard.py" not in commands
    assert peers and all(ipaddress.ip_address(peer).is_loopback for peer in peers)


def test_a_cluster_without_workers_is_waited_for_and_few_windows_are_held(ray, tiny_folder):
    from ray.cluster_utils import Cluster

    taken, held = [], []

    def windows():
        nodes.add_node(num_cpus=1)  # by now the job has asked for its worker
        for number in range(12):
            taken.append(number)
            yield [FileEntry(number, number, number, {"prompt": "a", "include": ["dog"]}, None)]

    with cluster.without_api_server(ray):
        nodes = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    try:
        settings = WorkerSettings({"name": tiny_folder}, {"max_new_tokens": 4})
        with pytest.warns(UserWarning, match="Ray has 0. The job is waiting"):
            for (record,) in runners.on_ray(settings, 1, nodes.address, windows(), int):
                held.append(len(taken) - record["id"])
                assert record["satisfied"]
    finally:
        nodes.shutdown()
    assert len(held) == 12 and max(held) == 3


def test_a_worker_stays_full_between_calls(tiny_folder, monkeypatch):
    worker, sizes = Worker(WorkerSettings({"name": tiny_folder}, {"preset": "fast", "num_beams": 2}, batch_size=4)), []
    step = worker.session.engine.step
    monkeypatch.setattr(worker.session.engine, "step", lambda: sizes.append(len(worker._running)) or step())
    entries = [FileEntry(n, n, n, {"prompt": "a", "options": {"max_new_tokens": 2 + n % 7}}, None) for n in range(20)]
    done = [worker.exchange(entries[at : at + 4]) for at in range(0, 20, 4)]
    assert set(sizes) == {4} and sum(map(len, done)) > 16


def test_each_workers_share_fits_a_node():
    share = functools.partial(cluster.share, device=None, may_grow=False)
    assert share([{"CPU": 8}, {"CPU": 8}], 3) == {"num_cpus": 4}
    assert share([{"CPU": 2}, {"CPU": 8, "GPU": 2}], 2)["num_gpus"] == 1
    with pytest.raises(InputError, match="3 workers need a GPU each"):
        share([{"CPU": 8, "GPU": 2}], 3)


def test_a_ray_that_the_patch_does_not_fit_is_never_started(ray, run, job, monkeypatch):
    monkeypatch.delattr("ray._private.node.Node.start_api_server")
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    status, _, errors = run(*job, "--workers", 1)
    assert status == 2 and "loopback" in errors


def test_without_ray_only_workers_are_refused(run, job, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    status, _, errors = run(*job, "--workers", 2)
    assert status == 2 and "needs Ray" in errors
    assert run(*job)[0] == 0
