"""What a process makes of its launcher's variables, and of its host's network."""

import os
import pty
import resource
import socket
import subprocess
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import funcshard as fs
from funcshard.distributed.job import environment, network

pytestmark = pytest.mark.cpu("launchers")

BATCH = {"SLURM_JOB_ID": 71, "SLURM_NTASKS": 16, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}
STEP = BATCH | {
    "SLURM_STEP_ID": 0,
    "SLURM_STEP_NUM_TASKS": 16,
    "SLURM_STEP_NUM_NODES": 2,
    "SLURM_STEP_NODELIST": "gpu[08-09]",
    "SLURM_PROCID": 11,
    "SLURM_LOCALID": 3,
}
MPI = {
    "OMPI_COMM_WORLD_RANK": 5,
    "OMPI_COMM_WORLD_SIZE": 6,
    "OMPI_COMM_WORLD_LOCAL_RANK": 2,
    "OMPI_COMM_WORLD_LOCAL_SIZE": 3,
}
TORCHRUN = {"RANK": 9, "WORLD_SIZE": 16, "LOCAL_RANK": 1}


def only(variables):
    return mock.patch.dict(os.environ, {k: str(v) for k, v in variables.items()}, clear=True)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        pytest.param(STEP, (11, 16, 3), id="srun"),
        pytest.param(STEP | {"WORLD_SIZE": 16}, (11, 16, 3), id="srun with the size exported"),
        pytest.param(STEP | {"WORLD_SIZE": 1}, (0, 1, 0), id="independent tasks"),
        pytest.param(BATCH, (0, 1, 0), id="batch script or salloc"),
        pytest.param(BATCH | {"SLURM_ARRAY_TASK_ID": 3}, (0, 1, 0), id="job array"),
        pytest.param(BATCH | {"SLURM_STEP_NUM_TASKS": 1}, (0, 1, 0), id="one task of a large job"),
        pytest.param(STEP | TORCHRUN, (9, 16, 1), id="torchrun in srun"),
        pytest.param(MPI, (5, 6, 2), id="mpirun"),
        pytest.param(STEP | MPI, (5, 6, 2), id="mpirun whose daemons srun started"),
        pytest.param(MPI | TORCHRUN, (9, 16, 1), id="torchrun in mpirun"),
    ],
)
def test_the_rank_size_and_gpu_follow_the_innermost_launcher(variables, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    with only(variables):
        assert (fs.rank(), fs.world_size(), environment.local_gpu().index) == expected


@contextmanager
def task(name, stdin):
    """A process in the place of the one that SLURM started, once it runs."""
    options = {"executable": "/bin/sh", "stdin": stdin, "stdout": subprocess.PIPE}
    with subprocess.Popen([name, "-c", "echo; read _"], **options) as process:
        try:
            process.stdout.readline()
            yield {"SLURM_TASK_PID": process.pid}
        finally:
            process.kill()


def test_a_terminal_or_a_batch_script_is_alone_whatever_it_has_inherited():
    inherited, ends = STEP | {"SLURM_PTY_PORT": 40000}, pty.openpty()
    for name, stdin, size in [
        ("bash", ends[1], 1),
        ("/var/spool/slurmd/job00072/slurm_script", subprocess.PIPE, 1),
        ("python", subprocess.PIPE, 16),
    ]:
        with task(name, stdin) as variables, only(inherited | variables):
            assert fs.world_size() == size
    for end in ends:
        os.close(end)


def test_a_task_cannot_launch_ranks_unless_it_is_independent():
    with only(STEP), pytest.raises(RuntimeError, match="set WORLD_SIZE=1"):
        fs.launch(print, nprocs=2)


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("a,b", "a"), ("gpu[08-11,14],login2", "gpu08"), ("r[2,4]n[1-3]-ib", "r2n1-ib")],
)
def test_slurms_tasks_meet_on_the_first_node(hosts, first):
    with only(STEP | {"SLURM_STEP_NODELIST": hosts}):
        assert environment.store_address()[0] == first


def test_jobs_and_steps_meet_at_different_ports_unless_told_where():
    ports = set()
    for change in ({}, {"SLURM_PROCID": 0}, {"SLURM_JOB_ID": 72}, {"SLURM_STEP_ID": 1}):
        with only(STEP | change):
            ports.add(environment.store_address()[1])
    assert len(ports) == 3
    with only(STEP | {"MASTER_ADDR": "head", "MASTER_PORT": 1234}):
        assert environment.store_address() == ("head", 1234)
    with only(MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": 6}):
        assert environment.store_address()[0] == "127.0.0.1"
    one_agent = TORCHRUN | {"LOCAL_WORLD_SIZE": 16, "MASTER_ADDR": "head", "MASTER_PORT": 1234}
    with only(one_agent | {"TORCHELASTIC_USE_AGENT_STORE": True}):
        assert environment.store_address() == ("head", 1234)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (MPI, "mpirun -x MASTER_ADDR"),
        (TORCHRUN | {"MASTER_ADDR": "127.0.0.1"}, "Set MASTER_PORT"),
        ({"WORLD_SIZE": 2}, "RANK must be from 0 to 1, but it is not set"),
        ({"WORLD_SIZE": 2, "RANK": 2}, "RANK must be from 0 to 1, but it is 2"),
        ({"WORLD_SIZE": "two"}, "WORLD_SIZE must be an integer, not 'two'"),
    ],
)
def test_variables_that_cannot_work_raise_at_once(variables, message):
    with only(variables), pytest.raises(ValueError, match=message):
        fs.init(torch.nn.Linear(2, 1))


def test_a_node_is_a_host_and_its_torchrun_agent():
    nodes = []
    for variables in (STEP, MPI, {"GROUP_RANK": 0}, {"GROUP_RANK": 1}):
        with only(variables):
            nodes.append(environment.node())
    assert nodes[0] == nodes[1] == socket.gethostname() and len(set(nodes)) == 3


@pytest.mark.parametrize(
    ("variables", "interfaces", "routable", "expected"),
    [
        ({}, "lo docker0 eth0", False, "eth0"),
        ({}, "lo eth0 ib0", False, "ib0"),
        ({}, "lo eth0 ib0", True, None),
        ({"SLURM_STEP_NUM_NODES": 1}, "lo eth0", True, "lo"),
        ({"SLURM_STEP_NUM_NODES": 1, "NCCL_SOCKET_IFNAME": "eth"}, "lo eth0", True, "lo"),
        ({"NCCL_SOCKET_IFNAME": "bond,eth"}, "lo ib0 eth10", True, "eth10"),
        ({"NCCL_SOCKET_IFNAME": "=eth1"}, "lo eth10 eth1", True, "eth1"),
        ({"NCCL_SOCKET_IFNAME": "^lo,ib"}, "lo ib0 eth0", True, "eth0"),
        ({"NCCL_SOCKET_IFNAME": "^=lo,eth1"}, "lo eth1 eth10", True, "eth10"),
        ({"NCCL_SOCKET_IFNAME": "ib", "GLOO_SOCKET_IFNAME": "eth0"}, "eth0 ib0", False, "eth0"),
    ],
)
def test_gloo_listens_where_other_hosts_reach_it(
    variables, interfaces, routable, expected, monkeypatch
):
    monkeypatch.setattr(network, "_interfaces", interfaces.split)
    monkeypatch.setattr(network, "_host_name_is_routable", lambda: routable)
    with only(STEP | variables):
        network.prepare_gloo()
        assert os.environ.get("GLOO_SOCKET_IFNAME") == expected


def test_debians_address_for_the_host_name_is_not_routable(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "127.0.1.1")
    assert not network._host_name_is_routable()


def test_an_interface_that_does_not_exist_is_named_with_those_that_do():
    with only(STEP | {"NCCL_SOCKET_IFNAME": "typo"}), pytest.raises(ValueError, match=r"typo.* lo"):
        network.prepare_gloo()


def test_512_ranks_get_enough_sockets_or_an_error(monkeypatch):
    monkeypatch.setattr(resource, "setrlimit", setrlimit := mock.Mock())
    with only({"WORLD_SIZE": 512, "GLOO_SOCKET_IFNAME": "lo"}):
        monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 4096))
        network.prepare_gloo()
        setrlimit.assert_called_once_with(resource.RLIMIT_NOFILE, (4096, 4096))
        monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 1024))
        with pytest.raises(OSError, match="ulimit -Hn"):
            network.prepare_gloo()
