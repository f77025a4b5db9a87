"""Reading JSON within limits that keep the time and the memory small, whatever a file holds."""

import json
from pathlib import Path
from typing import Any

MAX_BYTES = 48 << 20
MAX_VALUES = 3_000_000
"""Either allows a manifest of some 350,000 tensors."""


def read_json(file: Path) -> Any:
    with open(file, "rb") as stream:
        return parse(stream.read(MAX_BYTES + 1))


def parse(text: bytes, scale: int = 1) -> Any:
    """Raises `ValueError` for text that is no JSON, or is past `scale` times the limits."""
    check_size(text, scale)
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def check_size(text: bytes, scale: int = 1) -> None:
    if len(text) > MAX_BYTES * scale:
        raise ValueError(f"it is past the limit of {MAX_BYTES * scale:,} bytes")
    # Three bytes of `[],` take seventy once parsed. Each inner value follows one of these marks.
    if sum(map(text.count, (b"[", b"{", b","))) > MAX_VALUES * scale:
        raise ValueError(f"it is past the limit of {MAX_VALUES * scale:,} values")
