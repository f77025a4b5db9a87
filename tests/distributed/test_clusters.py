"""Starting, restarting and leaving a job, with real processes on the loopback interface."""

import atexit
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import funcshard as fs
from funcshard.distributed.job import descriptors, failures, groups
from funcshard.distributed.job import join as job
from funcshard.distributed.job.environment import node
from funcshard.distributed.world import connect
from funcshard.state.init import _choose_device
from tests.distributed.test_faults import reports
from tests.support.models import mlp
from tests.support.pool import forks, run_on
from tests.support.saving import assert_same, build, everything, train

ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.timeout(150), pytest.mark.cpu("launchers")]

SRUN = """#!/bin/bash
while [[ $1 == --* ]]; do shift; done
export SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2 SLURM_LOCALID=0
export SLURM_STEP_NODELIST='127.0.0.[1-2]'
SLURM_PROCID=1 "$@" &
SLURM_PROCID=0 "$@" && wait $!
"""


def test_the_manuals_slurm_script_trains_one_model_on_all_tasks(tmp_path):
    page = (ROOT / "docs/clusters.md").read_text()
    for file, language in [("train.py", "python"), ("job.sh", "sh")]:
        (tmp_path / file).write_text(re.search(f"```{language}\n(.*?)```", page, re.DOTALL)[1])
    (tmp_path / "srun").write_text(SRUN)
    (tmp_path / "srun").chmod(0o755)
    variables = {
        "PATH": os.pathsep.join([str(tmp_path), os.path.dirname(sys.executable), os.defpath]),
        "PYTHONPATH": str(ROOT),
        "CUDA_VISIBLE_DEVICES": "",
        "NCCL_SOCKET_IFNAME": "lo",
        "SLURM_JOB_ID": str(os.getpid()),
    }
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(["bash", "job.sh"], cwd=tmp_path, env=variables, **options) as batch:
        try:
            output = batch.communicate(timeout=120)[0]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(batch.pid, signal.SIGKILL)
    assert batch.returncode == 0
    assert sorted(output.splitlines()) == [f"rank {rank} of 2 is at step 100" for rank in range(2)]
    assert len(list(tmp_path.glob("out/run/step-00000100/*.safetensors"))) == 2


def train_until_killed(folder):
    """The last rank dies once. The others wait to be restarted, which their agents do not count."""
    descriptors.host_identity = node
    run = fs.RunFolder(folder / "run")
    state = run.resume(build())
    first, restarts = state.step, os.environ["TORCHELASTIC_RESTART_COUNT"]
    try:
        while state.step < 4:
            state = train(state, 1)
            if state.step % 2 == 0:
                run.save(state)
            if (first, state.step, fs.rank()) == (0, 3, fs.world_size() - 1):
                os.kill(os.getpid(), signal.SIGKILL)
    except RuntimeError:
        time.sleep(120)
    (folder / f"{fs.rank()}.txt").write_text(f"{first} {restarts} {node()}")


def torchrun(*arguments):
    from torch.distributed import run

    os.setsid()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    run.main(arguments)


@pytest.mark.parametrize("agents", [2, 4])
@pytest.mark.slow
def test_agents_that_count_restarts_differently_resume_to_the_same_bits(agents, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(f"from {__name__} import *\ntrain_until_killed(Path({str(tmp_path)!r}))")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = [f"--nnodes={agents}", "--max-restarts=1", "--local-addr=127.0.0.1"]
    options += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=test"]
    # Forked agents and ranks need not import torch.
    options += [f"--log-dir={tmp_path}", "--start-method=fork", "--run-path", str(script)]
    processes = [forks.Process(target=torchrun, args=options) for _ in range(agents)]
    try:
        for process in processes:
            process.start()
        deadline = time.monotonic() + 120
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
        assert [process.exitcode for process in processes] == [0] * agents
    finally:
        for process in filter(forks.Process.is_alive, processes):
            os.killpg(process.pid, signal.SIGKILL)
    lines = [(tmp_path / f"{rank}.txt").read_text().split() for rank in range(agents)]
    firsts, restarts, nodes = map(set, zip(*lines, strict=True))
    assert (firsts, restarts, len(nodes)) == ({"2"}, {"0", "1"}, agents)
    unbroken = run_on(agents, lambda: everything(train(build(), 4)))[0]
    assert_same(fs.RunFolder(tmp_path / "run").resume(build(5)), unbroken)


def join_if_first():
    if fs.rank() == 0:
        job.join(0.5, lambda: None)


def test_a_rank_whose_peers_never_come_says_which_and_what_to_do():
    (report, _) = reports(join_if_first, victim=None, ranks=2)
    assert re.search(r"could not meet.*ranks \[1\] did not come.*WORLD_SIZE=1", report, re.DOTALL)


def backend_given(visible, chosen):
    uuids, gpu = visible[fs.rank()], chosen and torch.device("cuda", chosen[fs.rank()])
    with (
        mock.patch.multiple(
            torch.cuda,
            is_available=lambda: True,
            current_device=lambda: 0,
            device_count=lambda: len(uuids),
            get_device_properties=lambda index: SimpleNamespace(uuid=uuids[index]),
        ),
        mock.patch.object(dist.distributed_c10d, "ProcessGroupNCCL2", object, create=True),
        mock.patch.object(dist, "init_process_group") as init,
    ):
        job.join(60, lambda: None, gpu)
    return init.call_args.args[0], getattr(init.call_args.kwargs["device_id"], "index", None)


@pytest.mark.parametrize(
    ("visible", "chosen", "bound"),
    [
        (["a", "b"], None, [0, 0]),
        (["ab", "ab"], None, [0, 1]),
        (["abc", "abc"], [2, 0], [2, 0]),
        (["ab", "ab"], [1, 1], [None, None]),
        (["a", "a"], None, [None, None]),
        (["a", ""], None, [None, None]),
    ],
)
def test_all_ranks_take_nccl_on_their_own_gpu_if_each_has_one(visible, chosen, bound):
    expected = [("gloo" if index is None else "cpu:gloo,cuda:nccl", index) for index in bound]
    assert reports(backend_given, visible, chosen, victim=None, ranks=2) == expected


def choose_beside_a_group_that_is_tied_to_gpu_3(device):
    connect()
    dist.group.WORLD.bound_device_id = torch.device("cuda", 3)
    answers = {"is_available": lambda: True, "current_device": lambda: 0, "set_device": id}
    with mock.patch.multiple(torch.cuda, **answers):
        return str(_choose_device(device[fs.rank()], {}))


def test_a_state_takes_the_gpu_that_its_process_group_is_tied_to():
    found = reports(choose_beside_a_group_that_is_tied_to_gpu_3, [None, 1], victim=None, ranks=2)
    assert found[0] == "cuda:3" and "tied to, cuda:3" in found[1]


def listening_addresses():
    """Of this process's TCP sockets."""
    links = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            links.add(os.readlink(descriptor))
    tables = [path.read_text() for path in Path("/proc/self/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    own = [row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links]
    return {socket.inet_ntoa(bytes.fromhex(each)[::-1]) if len(each) == 8 else each for each in own}


def listen_under(launcher, port, folder):
    """On a host whose name the network can reach, which is where gloo would listen."""
    rank = os.environ["RANK"]
    meeting = {"MASTER_PORT": str(port)}
    variables = {
        "mpirun": {"OMPI_COMM_WORLD_RANK": rank, "PMIX_NAMESPACE": "job"}
        | {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"},
        "srun": {"SLURM_PROCID": rank, "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1"}
        | {"MASTER_ADDR": socket.gethostname()},
        "by hand": {"RANK": rank, "WORLD_SIZE": "2", "MASTER_ADDR": "localhost"},
        "own group": {},
    }
    os.environ.clear()
    os.environ.update(variables[launcher] | meeting)
    if launcher == "own group":
        with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
            dist.init_process_group("gloo", f"file://{folder}/store", rank=int(rank), world_size=2)
    fs.init(mlp(), device="cpu")
    return listening_addresses(), os.environ["GLOO_SOCKET_IFNAME"], os.environ["NCCL_SOCKET_IFNAME"]


@pytest.mark.parametrize("launcher", ["mpirun", "srun", "by hand", "own group"])
def test_ranks_on_one_host_listen_on_the_loopback_alone(launcher, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    found = reports(listen_under, launcher, port, tmp_path, victim=None, ranks=2, linger=True)
    assert found == [({"127.0.0.1"}, "lo", "lo")] * 2


def test_the_launcher_and_its_ranks_listen_on_the_loopback_alone():
    assert run_on(2, lambda: fs.init(mlp()) and listening_addresses()) == [{"127.0.0.1"}] * 2
    assert listening_addresses() == {"127.0.0.1"}


def leave(how):
    """What a rank does at exit, as if it had NCCL, and what rank 0 gets if it goes on instead."""
    job._uses_nccl, job._EXIT_GRACE = lambda: True, 0.2 if how in ("alone", "late") else 60
    atexit._clear()
    connect()
    if fs.rank() == 0 and how in ("alone", "crash"):
        fs.init(mlp())
    if how == "crash":
        sys.last_value = ValueError()
    if fs.rank() == 0 and how == "late":
        with suppress(RuntimeError):
            dist.recv(torch.empty(1), 1)  # This ends when rank 1 hangs up.
    with mock.patch.object(failures, "abort") as abort:
        atexit._run_exitfuncs()
    return {"aborted": abort.called, "destroyed": not dist.is_initialized()}


@pytest.mark.parametrize("how", ["together", "late"])
def test_ranks_destroy_their_groups_only_if_all_leave_together(how):
    expected = {"aborted": how == "late", "destroyed": how == "together"}
    assert reports(leave, how, victim=None, ranks=2, linger=True) == [expected] * 2


@pytest.mark.parametrize("how", ["alone", "crash"])
def test_a_rank_that_leaves_alone_aborts_and_is_named(how):
    waiting, leaving = reports(leave, how, victim=None, ranks=2, linger=True)
    assert leaving == {"aborted": True, "destroyed": False}
    assert "Lost rank 1" in waiting


def test_no_abort_waits_for_another_even_if_one_fails():
    together, aborted = threading.Barrier(3, timeout=30), []

    def abort():
        aborted.append(together.wait())
        raise RuntimeError

    groups.abort([SimpleNamespace(abort=abort) for _ in range(3)])
    assert sorted(aborted) == [0, 1, 2]


@pytest.mark.parametrize("name", ["gloo", "nccl", "nccl2", "nccl-lazy", "mpi"])
def test_collectives_are_counted_on_every_kind_of_nccl(name, monkeypatch):
    backend = SimpleNamespace(name=lambda: name, _get_sequence_number_for_group=lambda: 3)
    group = mock.Mock(group_name="a", _device_types=["cuda"], _get_backend=lambda _: backend)
    monkeypatch.setattr(groups, "all_groups", lambda: [group])
    assert groups.count_collectives([]) == {"a": 0 if name == "mpi" else 3}


def send_without_sequence_numbers():
    """As on NCCL."""
    channel, tensor = connect().channel, torch.full((2,), fs.rank(), device="cpu")
    groups.count_sends_and_receives("cpu")
    groups._backends = lambda group: []
    (dist.recv if fs.rank() == 0 else dist.send)(tensor, 1 - fs.rank())
    return sum(channel.collectives().values()), tensor.tolist()


def test_sends_and_receives_are_counted():
    assert reports(send_without_sequence_numbers, victim=None, ranks=2) == [(1, [1, 1])] * 2
