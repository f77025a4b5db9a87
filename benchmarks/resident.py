"""A rank's resident memory on Linux, counting each shared page once over all ranks."""

import ctypes
import gc
from pathlib import Path

LIVE_ONLY = {"MALLOC_MMAP_THRESHOLD_": "65536"}
"""In this environment glibc hands freed tensors back at once, so that only live ones count."""


def _read(file: str) -> dict[str, int]:
    rows = (line.split() for line in Path("/proc/self", file).read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) * 1024 for row in rows if row[-1] == "kB"}


def reset_peak() -> int:
    """Hand freed memory back to the system, and start a new peak. Returns what is in use."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return peak()


def peak() -> int:
    """The most bytes in use since `reset_peak`, without the code of libraries.

    A rank's resident size includes the pages of its peers that it has touched. Those stay mapped,
    so they can be taken out of the peak, and this rank's proportional share put in their place.
    """
    status = _read("status")
    shared = _read("smaps_rollup")["Pss_Shmem"]
    return status["VmHWM"] - status["RssFile"] - status["RssShmem"] + shared
