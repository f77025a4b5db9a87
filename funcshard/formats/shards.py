"""Shard files: safetensors whose header holds a CRC-32 for each block of each tensor.

That lets a rank verify just the blocks that it reads, at any world size. Files are read and not
mapped, since a mapped file that is truncated or unreachable kills the process with SIGBUS.
"""

import os
import weakref
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import EllipsisType
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from funcshard.formats import writing
from funcshard.formats.bounded import MAX_BYTES, parse, parsing
from funcshard.formats.manifest import ADVICE, Part, SavedState
from funcshard.formats.writing import CHUNK, CODES, as_bytes, chunks, header, size_of
from funcshard.runtime.messages import listing

BLOCK = 256 << 10
_HEADER_SCALE = 2  # A header says more about each tensor than the manifest does.


def shard_name(identity: str, shard: int) -> str:
    return f"funcshard-{identity}-{shard:05}.safetensors"


def write_shard(path: Path, part: Part, shard: int, tensors: Mapping[str, Tensor]) -> None:
    forms = writing.aligned({key: part.tensors[key].piece(shard) for key in tensors})
    # The checksums have a fixed width, so the header's room is known before they are.
    metadata = {"id": part.id, "shard": str(part.first + shard)}
    metadata |= {key: "0" * 8 * -(-size_of(form) // BLOCK) for key, form in forms.items()}
    with writing.synced(path) as file:
        file.seek(len(header(forms, metadata)))
        for key in forms:
            sums = []
            for chunk in chunks(tensors[key]):
                file.write(chunk.data)
                sums += _sums(chunk)
            metadata[key] = "".join(sums)
        file.seek(0)
        file.write(header(forms, metadata))


def _sums(data: np.ndarray) -> list[str]:
    return [f"{zlib.crc32(data[at : at + BLOCK].data):08x}" for at in range(0, len(data), BLOCK)]


class _Piece(NamedTuple):
    at: int
    size: int
    sums: str


class PartReader:
    """Reads rows of a part's tensors, from whichever shards hold them.

    Args:
        stored: The part as the manifest describes it, if `part` has other names for its tensors.
    """

    def __init__(self, folder: Path, part: Part, stored: Part | None = None) -> None:
        self.folder, self.part, self._stored = folder, part, stored or part
        self._pieces: dict[int, dict[str, _Piece]] = {}
        self._scratch = np.empty(CHUNK, np.uint8)
        self._open: dict[int, BinaryIO] = {}
        """The file that was read last. A model may have thousands of small tensors in it."""
        weakref.finalize(self, _close, self._open)

    def check_files(self, shards: range) -> None:
        """Find what is missing, cut or foreign, from the headers alone."""
        if absent := [file.name for file in map(self._file, shards) if not file.is_file()]:
            raise FileNotFoundError(
                f"{self.folder} lacks {listing(absent, 3)}. Copy the whole folder, to a file "
                "system that all ranks share."
            )
        for shard in shards:
            self._contents(shard)

    def read(self, key: str, first_row: int, out: Tensor) -> Tensor:
        """Fill `out` with rows from `first_row` on."""
        entry = self.part.tensors[key]
        if out.dtype != entry.dtype or not out.is_contiguous():
            stored = torch.empty(out.shape, dtype=entry.dtype, device="cpu")
            return out.copy_(self.read(key, first_row, stored))
        flat = as_bytes(out)
        for place, data in self._scan(key, first_row, out.nbytes):
            if flat.is_cpu:
                flat.numpy()[place] = data
            else:
                flat[place].copy_(torch.from_numpy(data))
        return out

    def full(self, key: str, device: torch.device) -> Tensor:
        dtype, shape, _ = self.part.tensors[key]
        return self.read(key, 0, torch.empty(shape, dtype=dtype, device=device))

    def rows(self, key: str, rows: slice | EllipsisType) -> Tensor:
        """On the CPU."""
        dtype, shape, _ = self.part.tensors[key]
        if isinstance(rows, EllipsisType):
            return self.full(key, torch.device("cpu"))
        first, stop, _ = rows.indices(shape[0])
        out = torch.empty(max(stop - first, 0), *shape[1:], dtype=dtype, device="cpu")
        return self.read(key, first, out)

    def stream(self, key: str) -> Iterator[Tensor]:
        """The elements in flat chunks, each of which overwrites the one before."""
        entry = self.part.tensors[key]
        found = self._scan(key, 0, size_of(entry[:2]))
        return (torch.from_numpy(data).view(entry.dtype) for _, data in found)

    def verify(self, key: str, first_row: int, count: int) -> None:
        """Check `count` elements from `first_row` on, and keep nothing."""
        for _ in self._scan(key, first_row, count * self.part.tensors[key].dtype.itemsize):
            pass

    def equals(self, key: str, first_row: int, tensor: Tensor) -> bool:
        """Whether the rows from `first_row` on have the dtype and bits of `tensor`."""
        flat = as_bytes(tensor)
        return tensor.dtype == self.part.tensors[key].dtype and all(
            np.array_equal(flat[place].cpu().numpy(), data)
            for place, data in self._scan(key, first_row, len(flat))
        )

    def _scan(self, key: str, first_row: int, size: int) -> Iterator[tuple[slice, np.ndarray]]:
        """`size` verified bytes from `first_row` on, in chunks, each with its place among them."""
        entry, done = self.part.tensors[key], 0
        row_bytes = entry.row_bytes
        while done < size:
            shard, low = divmod(first_row * row_bytes + done, entry.rows * row_bytes)
            for data in self._read_piece(shard, key, low, low + size - done):
                yield slice(done, done + len(data)), data
                done += len(data)

    def _read_piece(self, shard: int, key: str, low: int, high: int) -> Iterator[np.ndarray]:
        """Bytes `low` to `high` of one shard's piece. Each chunk overwrites the one before."""
        piece = self._contents(shard)[key]
        end = min(high + -high % BLOCK, piece.size)  # Only whole blocks can be verified.
        if shard not in self._open:
            _close(self._open)
            self._open[shard] = open(self._file(shard), "rb", buffering=0)  # noqa: SIM115
        for begin in range(low - low % BLOCK, end, CHUNK):
            file, blocks = self._open[shard], self._scratch[: end - begin]
            filled = os.preadv(file.fileno(), [blocks.data], piece.at + begin)
            sums = "".join(_sums(blocks))
            if filled < len(blocks) or not piece.sums.startswith(sums, begin // BLOCK * 8):
                raise ValueError(
                    f"{file.name} is damaged (the checksum of {key} does not match). {ADVICE}"
                )
            yield blocks[max(low - begin, 0) : high - begin]

    def _file(self, shard: int) -> Path:
        return self.folder / shard_name(self.part.id, self.part.first + shard)

    def _contents(self, shard: int) -> dict[str, _Piece]:
        if shard not in self._pieces:
            path = self._file(shard)
            with open(path, "rb") as file, parsing(f"{path} is damaged", ADVICE):
                pieces = _parse(file, self._stored, shard)
            keys = zip(self.part.tensors, self._stored.tensors, strict=True)
            self._pieces[shard] = {key: pieces[old] for key, old in keys if old in pieces}
        return self._pieces[shard]


def _close(files: dict[int, BinaryIO]) -> None:
    while files:
        files.popitem()[1].close()


class Reader(PartReader):
    """For a part that is a state."""

    part: SavedState


def _parse(file: BinaryIO, part: Part, shard: int) -> dict[str, _Piece]:
    """Where each tensor is in a shard, which must hold just what the manifest says."""
    size = os.fstat(file.fileno()).st_size
    start = 8 + int.from_bytes(file.read(8), "little")
    if start > min(size, _HEADER_SCALE * MAX_BYTES):
        raise ValueError("it was cut short, or is no safetensors file")
    table = parse(file.read(start - 8), _HEADER_SCALE)
    metadata = table["__metadata__"]
    if (metadata["id"], metadata["shard"]) != (part.id, str(part.first + shard)):
        raise ValueError("it is another shard, or one of another checkpoint")
    pieces = {}
    for key, entry in part.tensors.items():
        dtype, shape = entry.piece(shard)
        if count := size_of((dtype, shape)):
            row = table[key]
            low, high = map(int, row["data_offsets"])
            if (row["dtype"], row["shape"], high - low) != (CODES[dtype], list(shape), count):
                raise ValueError(f"{key} is not as the manifest describes it")
            pieces[key] = _Piece(start + low, count, str(metadata[key]))
    if size != (expected := start + sum(piece.size for piece in pieces.values())):
        raise ValueError(f"it has {size:,} bytes, where {expected:,} were written")
    if not all(start <= piece.at <= size - piece.size for piece in pieces.values()):
        raise ValueError("its header points outside it")
    return pieces
