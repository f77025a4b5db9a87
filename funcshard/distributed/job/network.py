"""What gloo needs to connect many hosts: an interface that the others reach, and enough sockets."""

import fcntl
import ipaddress
import os
import resource
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path

from funcshard.distributed.job.environment import is_one_host, world_size

_NCCL_DEFAULTS = ("ib", "^docker,lo,virbr", "docker", "lo")
"""What NCCL tries in turn, in the notation of NCCL_SOCKET_IFNAME."""

_SIOCGIFFLAGS, _SIOCGIFADDR, _IFF_RUNNING = 0x8913, 0x8915, 0x40
_OTHER_FILES = 128


def prepare_gloo() -> None:
    """Call this before making a gloo group. It holds for all later ones, the user's too."""
    _raise_file_limit(world_size())
    if sys.platform != "linux" or os.environ.get("GLOO_SOCKET_IFNAME") or is_one_host():
        return
    if interface := _choose_interface():
        os.environ["GLOO_SOCKET_IFNAME"] = interface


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
