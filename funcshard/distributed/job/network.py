"""Where the ranks listen: on the loopback on one host, and else where the other hosts reach."""

import fcntl
import ipaddress
import os
import resource
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from funcshard.distributed.job import descriptors
from funcshard.distributed.job.environment import (
    is_loopback,
    is_one_host,
    launcher_hosts_the_store,
    world_size,
)

ON_THE_LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "NCCL_SOCKET_IFNAME": "lo",
}

_NCCL_DEFAULTS = ("ib", "^docker,lo,virbr", "docker", "lo")
"""What NCCL tries in turn, in the notation of NCCL_SOCKET_IFNAME."""

_SIOCGIFFLAGS, _SIOCGIFADDR, _IFF_RUNNING = 0x8913, 0x8915, 0x40
_OTHER_FILES = 128


def host_store(host: str = "127.0.0.1", port: int = 0) -> dist.TCPStore:
    """A store that listens at `host` alone. By itself it would listen on every address.

    Keep it for as long as the ranks run. A later store of this process on its port shares it.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family)
    return dist.TCPStore(
        host,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )


def keep_store_private(host: str, port: int, rank: int) -> dist.TCPStore | None:
    """Hold the result while torch makes the store, so that one on the loopback stays there."""
    if rank == 0 and is_loopback(host) and not launcher_hosts_the_store():
        with suppress(OSError):  # torch shares this process's earlier store, or names the cause.
            return host_store(host, port)
    return None


def share_a_loopback(group: dist.ProcessGroup) -> bool:
    """Whether all ranks do, whatever their launcher says. All must call this."""
    store, mine = group.get_group_store(), descriptors.namespace("net")
    keys = [f"funcshard network of {rank}" for rank in range(group.size())]
    store.set(keys[group.rank()], mine or "")
    return len(set(store.multi_get(keys))) == 1 and (mine is not None or is_one_host())


def prepare_gloo(on_one_host: bool | None = None) -> None:
    """Call this before making a gloo group. It holds for all later ones, the user's too."""
    _raise_file_limit(world_size())
    if is_one_host() if on_one_host is None else on_one_host:
        for name, interface in ON_THE_LOOPBACK.items():
            os.environ[name] = os.environ.get(name) or interface
        return
    is_open = sys.platform == "linux" and not os.environ.get("GLOO_SOCKET_IFNAME")
    if is_open and (chosen := _choose_interface()):
        os.environ["GLOO_SOCKET_IFNAME"] = chosen


def _choose_interface() -> str | None:
    """The interface that NCCL would use, or `None` if none is named and gloo's default works."""
    wanted = os.environ.get("NCCL_SOCKET_IFNAME")
    if not wanted and _host_name_is_routable():
        return None
    names, patterns = _interfaces(), [wanted] if wanted else _NCCL_DEFAULTS
    found = [name for pattern in patterns for name in names if _matches(name, pattern)]
    if wanted and not found:
        raise ValueError(
            f"NCCL_SOCKET_IFNAME={wanted} matches none of the interfaces that are up on "
            f"{socket.gethostname()}: {', '.join(names)}. Name one that the other hosts can reach."
        )
    return found[0] if found else None


def _matches(name: str, pattern: str) -> bool:
    """A pattern is a list of prefixes, or of whole names after `=`. A `^` in front negates it."""
    listed = pattern.removeprefix("^")
    entries = tuple(filter(None, listed.removeprefix("=").split(",")))
    is_listed = name in entries if listed.startswith("=") else name.startswith(entries)
    return is_listed != pattern.startswith("^")


def _host_name_is_routable() -> bool:
    """gloo listens on the first address of the host's name that it can bind. Debian and Ubuntu
    make that 127.0.1.1, and without one gloo takes 127.0.0.1."""
    with suppress(OSError):
        for family, *_, address in socket.getaddrinfo(socket.gethostname(), 0):
            with suppress(OSError), socket.socket(family) as probe:
                probe.bind(address)
                found = ipaddress.ip_address(address[0])
                return not (found.is_loopback or found.is_link_local)
    return False


def _interfaces() -> list[str]:
    """The interfaces that are up and have an address, in NCCL's order, which has IPv4 first."""
    names = [name for _, name in socket.if_nameindex() if _is_running(name)]
    found = [name for name in names if _ioctl(_SIOCGIFADDR, name)]
    with suppress(OSError):
        rows = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
        with_ipv6 = {name for *_, scope, _, name in rows if scope == "00"}  # The global scope.
        found += [name for name in names if name in with_ipv6 and name not in found]
    return found


def _is_running(name: str) -> bool:
    answer = _ioctl(_SIOCGIFFLAGS, name)
    return bool(answer and struct.unpack_from("16xH", answer)[0] & _IFF_RUNNING)


def _ioctl(request: int, name: str) -> bytes | None:
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        return fcntl.ioctl(probe, request, struct.pack("40s", name.encode()))
    return None


def _raise_file_limit(ranks: int) -> None:
    """The store and each gloo group take a socket for each rank, and the usual limit is 1024.

    TORCH_GLOO_LAZY_INIT would save most of them, but its wait for a dead rank has no timeout.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed, ample = 2 * ranks + _OTHER_FILES, 8 * ranks + _OTHER_FILES
    limit = ample if hard == resource.RLIM_INFINITY else min(ample, hard)
    if limit < needed:
        raise OSError(
            f"Each of {ranks} ranks needs about {needed} open files, but the hard limit is {hard}. "
            "Have `ulimit -Hn` raised."
        )
    if soft != resource.RLIM_INFINITY and soft < limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
