"""Rank processes that tests share. They are forked from a server that has done the slow imports."""

import multiprocessing
import os
from unittest import mock

import torch

import funcshard as fs
from funcshard.distributed.job import join
from funcshard.launcher import launch, processes, worker

forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload(["tests.support.preload"])

_pools = {}
_backend = None


def use_gpus(gloo):
    """Ranks use NCCL, even if they share a GPU. With `gloo`, they all share one and do not."""
    global _backend
    _backend = "gloo" if gloo else "nccl"
    # Some libraries start CUDA as they are imported, and then no fork could use it.
    forks.set_forkserver_preload(["funcshard", "pytest", "torch._dynamo"])


def _for_gpus(environment):
    if _backend == "gloo":
        return {"CUDA_VISIBLE_DEVICES": environment.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    if _backend == "nccl" and int(environment["WORLD_SIZE"]) > torch.cuda.device_count():
        # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
        return {"NCCL_HOSTID": f"host{environment['RANK']}", "NCCL_IB_DISABLE": "1"}
    return {}


def _serve(environment, connection):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    if "NCCL_HOSTID" in environment:
        mock.patch.object(join, "_each_has_a_gpu", return_value=True).start()
    torch.set_num_threads(1)
    descriptor = os.dup(connection.fileno())
    connection.close()
    worker.main(descriptor)


class _Process(forks.Process):
    """With the methods of `subprocess.Popen` that the launcher uses."""

    def poll(self):
        return self.exitcode

    def wait(self):
        self.join()
        return self.exitcode


class _ForkedWorker(processes.Worker):
    def __init__(self, environment, module, capture):
        self.rank, self.pipes, self._gone = int(environment["RANK"]), {}, False
        self.connection, theirs = multiprocessing.Pipe()
        environment = environment | _for_gpus(environment)
        with theirs:
            self.process = _Process(target=_serve, args=(environment, theirs))
            self.process.start()


def run_on(count, function, *args):
    """Every rank's result. One rank means this process."""
    if count == 1:
        return [function(*args)]
    if count not in _pools:
        with mock.patch.object(launch, "Worker", _ForkedWorker):
            _pools[count] = launch.Ranks(count)
        if _backend:  # From here on, "cuda" means the rank's own GPU.
            run_on(count, lambda: fs.init(torch.nn.Linear(1, 1)).step)
    try:
        return _pools[count].run(function, *args)
    except BaseException:  # pytest's timeout too. The ranks may be out of step now.
        _pools.pop(count).close()
        raise


def close_all():
    while _pools:
        _pools.popitem()[1].close()
