"""Parsing files in bounded time and memory, and with a clear error, whatever they hold."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

MAX_BYTES = 48 << 20
MAX_VALUES = 3_000_000
"""Either allows a manifest of some 350,000 tensors."""

_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RuntimeError, OverflowError)


@contextmanager
def parsing(complaint: str, advice: str = "") -> Iterator[None]:
    """Turn whatever malformed data raises in the block into a `ValueError` with `complaint`."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except _MALFORMED as error:
        causes = {KeyError: f"it lacks {error}", RecursionError: "it is nested too deeply"}
        cause = causes.get(type(error), error)
        raise ValueError(f"{complaint} ({cause}). {advice}".rstrip()) from error


def read_json(file: Path) -> Any:
    with open(file, "rb") as stream:
        return parse(stream.read(MAX_BYTES + 1))


def parse(text: bytes, scale: int = 1) -> Any:
    check_size(text, scale)
    return json.loads(text)


def check_size(text: bytes, scale: int = 1) -> None:
    """Raises `ValueError` for JSON that is past `scale` times the limits."""
    if len(text) > MAX_BYTES * scale:
        raise ValueError(f"it is past the limit of {MAX_BYTES * scale:,} bytes")
    # Three bytes of `[],` take seventy once parsed. Each inner value follows one of these marks.
    if sum(map(text.count, (b"[", b"{", b","))) > MAX_VALUES * scale:
        raise ValueError(f"it is past the limit of {MAX_VALUES * scale:,} values")
