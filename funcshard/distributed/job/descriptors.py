"""Reaching another rank's file descriptors through /proc, which works within one Linux host."""

import os
import sys
from pathlib import Path


def host_identity() -> str | None:
    """Equal in two processes only if they share a kernel, process ids and a user."""
    return (found := namespace("pid")) and f"{found} {os.geteuid()}"


def namespace(kind: str) -> str | None:
    """Equal in two processes only if they share a kernel, and its namespace of this `kind`."""
    if sys.platform != "linux":
        return None
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink(f'/proc/self/ns/{kind}')}"
    except OSError:
        return None


def path_of(descriptor: int) -> str:
    """The path by which other processes open `descriptor`, for as long as it is open here."""
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def can_open(path: str) -> bool:
    """A sandbox may forbid this even between processes of one host."""
    try:
        os.close(os.open(path, os.O_RDWR))
    except OSError:
        return False
    return True
