"""The option `memory=`: reading it, and what errors say of it."""

import math
import os
import re
from numbers import Real
from typing import NamedTuple

import torch

from funcshard.runtime.allocator import allowed_share

_TEXT = re.compile(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*(?:([KMGT])(I?)B?|B?)\s*", re.IGNORECASE)
_OUTSIDE_TORCH = 512 << 20
"""What `"auto"` leaves for the kernels and NCCL buffers that a first step loads."""
REFUSED = "The next tensor would not fit in the budget that memory= gives."


class Budget(NamedTuple):
    """The same on all ranks."""

    bytes: int
    taken: int
    """How much of it other tensors held at `fs.init`."""
    name: str
    """Runs with one name have the same room, so a resumed one keeps the plan."""
    on_gpu: bool

    @property
    def share(self) -> float:
        """How much of it a plan may fill. A GPU's allocator loses some between its blocks, and
        kernels have workspaces that no meter sees."""
        return 0.94 if self.on_gpu else 0.98

    @property
    def usable(self) -> int:
        return int(self.bytes * self.share)

    def too_small(self, need: int, remark: str) -> str:
        least = as_option(math.ceil(need / self.share) + 1)
        return (
            f"Nothing fits in {as_option(self.bytes)}. The least that would is memory={least!r}, "
            f"{remark}."
        )


def parse(memory: object) -> int | None:
    """Bytes, or `None` for `"auto"`."""
    if isinstance(memory, str) and memory.strip().lower() == "auto":
        return None
    size = memory
    if isinstance(memory, str) and (match := _TEXT.fullmatch(memory)):
        number, prefix, is_binary = match.groups()
        power = " KMGT".index((prefix or " ").upper())
        size = float(number) * (1024 if is_binary else 1000) ** power
    if isinstance(size, bool) or not isinstance(size, Real) or not 1 <= float(size) < math.inf:
        raise ValueError(
            f"memory must be a number of bytes, a size such as '22GB' or '20GiB', or 'auto', not "
            f"{memory!r}."
        )
    return round(float(size))


def as_option(size: int) -> str:
    """Text that `memory=` takes, for at least `size` bytes."""
    power = min(max(len(str(size)) - 1, 0) // 3, 4)
    unit = 10 ** max(len(str(size)) - 3, 0)
    return f"{-(-size // unit) * unit / 1000**power:g}{['B', 'kB', 'MB', 'GB', 'TB'][power]}"


def has_host_apart(device: torch.device) -> bool:
    """Whether a tensor that moves to the host frees memory on `device`."""
    return device.type != "cpu"


def available(device: torch.device) -> int:
    """The most that this process's tensors could take now, with those that it has."""
    if device.type == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    free, total = torch.cuda.mem_get_info(device)
    return min(free + torch.cuda.memory_reserved(device), int(allowed_share(device) * total))


def automatic(device: torch.device, sharers: int) -> int:
    """What `"auto"` stands for, where that many ranks share the memory of `device`."""
    if device.type == "cpu":
        return int(0.75 * available(device)) // sharers
    size = available(device) // sharers
    return size - min(_OUTSIDE_TORCH, size // 8)


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU allocator raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


def name_the_cure(error: BaseException, has_budget: bool) -> None:
    """In the message itself, which is all that some logs and other ranks get."""
    if is_out_of_memory(error) and "memory=" not in str(error):
        cure = "Pass memory='auto' to fs.init, which fits a step to the device."
        if has_budget:
            cure = "A step, unlike fs.bind, is repeated to fit memory=. Take fewer rows in there."
        error.args = (f"{error} {cure}",)
