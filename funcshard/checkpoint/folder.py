"""A checkpoint's folder, and the order of file operations that keeps it whole.

Each save has a random id that is in the names of its files, so it never touches those of the
checkpoint that it replaces. It has one commit point: the rename of its manifest, once all shards
are on the disk. Only files with such names are ever deleted.
"""

import os
import re
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from funcshard.formats.manifest import FORMAT, NAME, Manifest, Part, encode, read
from funcshard.formats.shards import shard_name, write_shard
from funcshard.formats.writing import SUFFIX, make_folder, sync, synced
from funcshard.runtime.messages import listing

_OURS = re.compile(
    r"funcshard-(?P<id>[0-9a-f]{16})(-\d{5}\.safetensors(\.partial)?|\.json\.partial)"
)
_PENDING = ".json.partial"


class Abandoned(OSError):
    """Rank 0 could not commit, because of a failure that another rank knows more about."""


class Shard(NamedTuple):
    """A file that this rank writes."""

    part: Part
    place: int
    """Which of the part's shards it is."""
    tensors: dict[str, Tensor]

    @property
    def number(self) -> int:
        return self.part.first + self.place


class Access(NamedTuple):
    """Who may use a file. Its replacement gets the same."""

    mode: int
    group: int

    @classmethod
    def of(cls, file: Path) -> "Access":
        found = file.stat()
        return cls(stat.S_IMODE(found.st_mode), found.st_gid)

    def grant(self, file: Path) -> None:
        mode = self.mode
        if file.stat().st_gid != self.group:
            try:
                os.chown(file, -1, self.group)
            except OSError:  # Another group must not get what was meant for that one.
                mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
        with suppress(OSError):  # Some file systems have no modes.
            file.chmod(mode)


class Draft:
    """A checkpoint in the making. Rank 0 alone calls `begin`, `commit` and `discard`."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        self._pending = folder / f"funcshard-{manifest.id}{_PENDING}"
        self._replaced: list[Path] = []
        self._made_folder = False
        self._access: Access | None = None

    def begin(self) -> None:
        text = encode(self.manifest)
        self._made_folder = not self.folder.exists()
        make_folder(self.folder)
        if os.path.lexists(self.folder / NAME) and not is_checkpoint(self.folder):
            raise FileExistsError(
                f"{self.folder / NAME} is not a checkpoint's manifest, and saving would replace "
                "it. Move it away, or choose another path."
            )
        self._replaced = _our_files(self.folder)
        with suppress(ValueError):  # With a damaged manifest, any of the files may be needed.
            current = read(self.folder).id if is_checkpoint(self.folder) else "none"
            _remove(file for file in self._replaced if current not in file.name)  # Killed saves.
        self._access = _shared_access(self.folder)
        self._create(self._pending)
        with synced(self._pending) as file:
            file.write(text)

    def join(self, shards: Sequence[Shard]) -> None:
        """Check that this rank sees what rank 0 began, and mark its shards as being written."""
        revalidate(self.folder)
        if not self._pending.exists():
            raise FileNotFoundError(
                f"The files that rank 0 wrote are not in {self.folder}. All ranks must pass the "
                "same folder, on a file system that they share."
            )
        self._access = _shared_access(self.folder)
        for shard in shards:
            self._create(self._partial(shard.number))

    def write(self, shards: Sequence[Shard]) -> None:
        partials = [self._partial(shard.number) for shard in shards]
        try:
            for partial, shard in zip(partials, shards, strict=True):
                write_shard(partial, *shard)
                self._grant(partial)
                partial.rename(partial.with_suffix(""))
        except BaseException:
            _remove(partials)  # Which also tells rank 0 not to wait for them.
            raise
        finally:
            for shard in shards:  # Free a background save's copy, which outlives the write.
                shard.tensors.clear()

    def unfinished(self, shards: Iterable[int]) -> dict[int, int]:
        """How many bytes each of `shards` has so far, if it is still being written."""
        revalidate(self.folder)
        sizes = {}
        for shard in shards:
            with suppress(FileNotFoundError):
                sizes[shard] = self._partial(shard).stat().st_size
        return sizes

    def commit(self) -> None:
        names = (shard_name(self.manifest.id, shard) for shard in range(self.manifest.shards))
        if absent := [name for name in names if not (self.folder / name).exists()]:
            raise Abandoned(
                f"Nothing was saved to {self.folder}: other ranks did not finish "
                f"{listing(absent, 3)}. Their own output should say why."
            )
        self._grant(self._pending)
        sync(self.folder)
        self._pending.replace(self.folder / NAME)
        sync(self.folder)
        _remove(self._replaced)

    def discard(self) -> None:
        """Delete this save's files. After the commit point this does nothing."""
        with suppress(OSError):
            if self._pending.exists():
                _remove(file for file in _our_files(self.folder) if self.manifest.id in file.name)
            if self._made_folder:
                self.folder.rmdir()

    def _create(self, file: Path) -> None:
        """It is private until it is whole, if it is to get the modes of the files it replaces."""
        file.touch(0o600 if self._access else 0o666)

    def _grant(self, file: Path) -> None:
        if self._access:
            self._access.grant(file)

    def _partial(self, shard: int) -> Path:
        return self.folder / f"{shard_name(self.manifest.id, shard)}.partial"


def revalidate(folder: Path) -> None:
    """Let this host see what other hosts have just made in `folder`, or on the way to it.

    NFS caches a failed lookup for up to a minute. Opening the parent directory revalidates it.
    """
    folder = Path(os.path.realpath(folder))
    for each in (*reversed(folder.parents), folder):
        with suppress(OSError):
            os.close(os.open(each, os.O_RDONLY | os.O_DIRECTORY))


def is_checkpoint(folder: Path) -> bool:
    """Whether a save to `folder` was committed. It may have been damaged since."""
    if not (folder / NAME).is_file():
        return False
    with open(folder / NAME, "rb") as file:
        return FORMAT.encode() in file.read(256) or bool(_our_files(folder))


def damage(folder: Path) -> str | None:
    """Why `folder` is neither a checkpoint nor what a killed save leaves, if that is so.

    A save writes its pending manifest before its shards, and deletes it after them. So shards
    with no manifest at all belong to a checkpoint that has lost it.
    """
    try:
        names = os.listdir(folder)
        if is_checkpoint(folder):  # After the listing, since a background save may be committing.
            return None
    except OSError as error:
        if os.path.islink(folder):
            return f"it links to {os.readlink(folder)}, which cannot be read ({error.strerror})"
        return f"it cannot be read ({error.strerror})" if os.path.lexists(folder) else None
    if NAME in names:
        return f"its {NAME} is no manifest"
    ours = [match for match in map(_OURS.fullmatch, names) if match]
    pending = {match["id"] for match in ours if match[0].endswith(_PENDING)}
    if any(match[0].endswith(SUFFIX) and match["id"] not in pending for match in ours):
        return f"it has lost its {NAME}"
    if folder.is_symlink() and not ours:
        return f"it links to {os.readlink(folder)}, which holds no checkpoint"
    return None


def delete(folder: Path) -> None:
    """Remove a checkpoint or an unfinished one, and its folder unless other files are in it."""
    files = _our_files(folder)
    if is_checkpoint(folder):
        (folder / NAME).unlink()  # First, so that what is left never passes for a checkpoint.
        sync(folder)
    elif not files:
        return
    _remove(files)
    with suppress(OSError):
        folder.rmdir()


def _shared_access(folder: Path) -> Access | None:
    """What all files of the checkpoint in `folder` allow, if there is one."""
    if not (folder / NAME).is_file():
        return None
    mode, group = Access.of(folder / NAME)
    for file in _our_files(folder):
        with suppress(FileNotFoundError):
            mode &= Access.of(file).mode if file.suffix == SUFFIX else mode
    return Access(mode, group)


def _our_files(folder: Path) -> list[Path]:
    return [folder / name for name in os.listdir(folder) if _OURS.fullmatch(name)]


def _remove(files: Iterable[Path]) -> None:
    """Ignores errors: a leftover file is harmless, and the next save tries again."""
    for file in sorted(files, key=lambda file: file.name.endswith(_PENDING)):  # See `damage`.
        with suppress(OSError):
            file.unlink()
