"""What the launcher's variables say about this process: torchrun's, Open MPI's or SLURM's."""

import os
import re
import socket
import zlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

_PORTS = range(15000, 29000)  # Below torchrun's defaults, and those that Linux hands out.


class Launcher(NamedTuple):
    """The names of a launcher's variables."""

    rank: str
    size: str
    local_rank: str
    job: tuple[str, ...] = ()
    """The variables that tell this job from others on the same host."""


TORCH = Launcher("RANK", "WORLD_SIZE", "LOCAL_RANK")
OPEN_MPI = Launcher(
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    ("PMIX_NAMESPACE",),
)
# Not SLURM_NTASKS, which a batch script and an allocation's shell have too.
SLURM = Launcher(
    "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ("SLURM_JOB_ID", "SLURM_STEP_ID")
)


def rank() -> int:
    """This process's rank, from 0. It is known before `fs.init`."""
    if dist.is_initialized():
        return dist.get_rank()
    return _integer(launcher().rank, 0) if world_size() > 1 else 0


def world_size() -> int:
    """The number of ranks. It is known before `fs.init`."""
    return dist.get_world_size() if dist.is_initialized() else _integer(launcher().size, 1)


def node() -> str:
    """Equal on the ranks of one host. Each torchrun agent counts as a host of its own."""
    agent = os.environ.get("GROUP_RANK")
    return socket.gethostname() + (f"/{agent}" if agent else "")


def local_gpu() -> torch.device:
    """The GPU that this rank should use. Ranks share GPUs if there are too few."""
    index = torch.cuda.current_device()
    if world_size() > 1 and index == 0:  # Or the user has called `torch.cuda.set_device`.
        if (bound := bound_gpu()) is not None:
            return bound
        local_rank = _integer(TORCH.local_rank, _integer(launcher().local_rank, 0))
        index = local_rank % torch.cuda.device_count()
    return torch.device("cuda", index)


def bound_gpu() -> torch.device | None:
    """The only GPU that the process groups take tensors from, if they are tied to one."""
    bound = getattr(dist.group.WORLD, "bound_device_id", None)
    return bound if bound is not None and bound.type == "cuda" else None


def launcher() -> Launcher:
    """The innermost one, since torchrun runs inside the others, and mpirun inside SLURM."""
    if OPEN_MPI.size in os.environ:
        outer = OPEN_MPI
    elif SLURM.size in os.environ and not _is_shell(os.environ.get("SLURM_TASK_PID", "")):
        outer = SLURM
    else:
        return TORCH
    # Many job scripts export the number of tasks as WORLD_SIZE, and leave the rank to the task.
    size = _integer(TORCH.size, 0)
    if not size or (size == _integer(outer.size, 1) and TORCH.rank not in os.environ):
        return outer
    return TORCH


def check_rank() -> None:
    """Ranks that have the same number, or one out of range, would wait until their timeout."""
    names = launcher()
    if not 0 <= _integer(names.rank, -1) < world_size():
        raise ValueError(
            f"{names.size} is {world_size()}, so {names.rank} must be from 0 to "
            f"{world_size() - 1}, but it is {os.environ.get(names.rank) or 'not set'}. Start the "
            "ranks with torchrun, srun or mpirun, or set WORLD_SIZE=1 to train alone."
        )


def is_one_host() -> bool:
    """Whether the launcher says that all ranks are on this host. The same on all ranks."""
    names = launcher()
    if is_loopback(os.environ.get("MASTER_ADDR", "")):
        return True
    if names is SLURM:
        return _integer("SLURM_STEP_NUM_NODES", 0) == 1
    local_size = "OMPI_COMM_WORLD_LOCAL_SIZE" if names is OPEN_MPI else "LOCAL_WORLD_SIZE"
    return _integer(local_size, 0) == world_size()


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")


def launcher_hosts_the_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def job_id() -> str:
    return ".".join(os.environ.get(name, "") for name in launcher().job)


def store_address() -> tuple[str, int]:
    """Where the ranks meet: on rank 0's host, and out of the network's reach if all are there."""
    names, host = launcher(), os.environ.get("MASTER_ADDR")
    if is_one_host() and not launcher_hosts_the_store() and (host or names is not TORCH):
        host = host if host and host != "localhost" and is_loopback(host) else "127.0.0.1"
    if not host and names is SLURM:
        host = _first_host(os.environ.get("SLURM_STEP_NODELIST", ""))
    derived = 0 if names is TORCH else _PORTS[zlib.crc32(job_id().encode()) % len(_PORTS)]
    port = _integer("MASTER_PORT", derived)
    if not host:
        how = ", and pass it on with `mpirun -x MASTER_ADDR`" if names is OPEN_MPI else ""
        raise ValueError(f"The ranks cannot meet. Set MASTER_ADDR to the host of rank 0{how}.")
    if not 0 < port < 1 << 16:
        raise ValueError("The ranks cannot meet. Set MASTER_PORT to a free port of rank 0's host.")
    return host, port


def _first_host(hosts: str) -> str:
    """The first host of a list in SLURM's notation, such as `gpu[08-11,14],login2`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).split(",")[0]


@cache
def _is_shell(task: str) -> bool:
    """Whether SLURM's task, which this process descends from, is a terminal or a batch script.

    Variables cannot tell. A step inherits those of the terminal that it was started from, and a
    batch script those of the step that submitted it.
    """
    try:
        is_script = b"/slurm_script\0" in Path(f"/proc/{task}/cmdline").read_bytes()
        return is_script or os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts/")
    except OSError:  # A container may hide the task.
        return "SLURM_PTY_PORT" in os.environ and os.isatty(0)


def _integer(name: str, default: int) -> int:
    try:
        return int(os.environ.get(name) or default)
    except ValueError:
        raise ValueError(
            f"The environment variable {name} must be an integer, not {os.environ[name]!r}."
        ) from None
