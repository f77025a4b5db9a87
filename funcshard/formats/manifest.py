"""The manifest: the one file that says what a checkpoint holds. See docs/reference/files.md.

It names no file and does not grow with the number of ranks. Shards are found by `id` and number.
Version 1 describes one state. Version 2 describes named parts, each with shards of its own.
"""

import dataclasses
import json
import math
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from funcshard.distributed import schedule
from funcshard.formats.bounded import check_size, parse, parsing
from funcshard.formats.progress import Progress
from funcshard.formats.writing import CODES, DTYPES

NAME = "funcshard.json"
FORMAT = "funcshard checkpoint"
VERSION = 2
"""The latest. A lone state is still written as version 1, which older releases read."""

ADVICE = "Copy it again, or load another checkpoint."
"""What an error about a damaged file ends with."""

STATE_DICT = "state_dict"
"""The key of an object's only tensor."""

ENCODED = "/encoded"
"""The suffix of extra state's keys. It is stored as a buffer, so that an older release refuses the
checkpoint instead of silently dropping the extra state."""

MAX_SHARDS = 100_000
MAX_DIMENSIONS = 64
MAX_ELEMENTS = 1 << 48

_ONCE_MAX_BYTES = 64 << 20
_START = re.compile(rb'\{\r?\n "format": "[a-z ]+",\r?\n "version": 1,\r?\n "id": ')
_COUNTERS = ("step", "updates", "streak", "failures")
_SCALARS = (int, float, bool, type(None))


class Entry(NamedTuple):
    """A stored tensor. Shard 0 has its first `rows` rows, shard 1 the next, and so on."""

    dtype: torch.dtype
    shape: torch.Size
    rows: int

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def piece(self, shard: int) -> tuple[torch.dtype, torch.Size]:
        """The dtype and shape that a shard file gives its part, which may have no rows."""
        length = self.shape[0] if self.shape else 1
        rows = max(min(self.rows, length - shard * self.rows), 0)
        shape = [rows, *self.shape[1:]] if self.shape or not rows else []
        if self.dtype in CODES:
            return self.dtype, torch.Size(shape)
        return torch.uint8, torch.Size([*shape, self.dtype.itemsize])


class Omitted(NamedTuple):
    """A frozen leaf that was left out."""

    dtype: torch.dtype
    shape: torch.Size
    crc32: int


class Trained(NamedTuple):
    """A trainable leaf: its kind of rule, the names in that rule's state, and its step count."""

    rule: str
    state: list[str]
    step: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Part:
    """Tensors in a run of shard files."""

    id: str
    shards: int
    tensors: dict[str, Entry]
    first: int = 0
    """The number in the name of its first file."""


@dataclasses.dataclass(frozen=True)
class SavedObject(Part):
    """An object with a `state_dict`. It has one shard, or one for each rank."""

    kind: str
    """The name of its class."""
    examples: int | None
    """The length of a loader's dataset."""

    @classmethod
    def of(
        cls, kind: str, shards: int, size: int, examples: int | None, id: str, first: int
    ) -> Self:
        tensors = {STATE_DICT: Entry(torch.uint8, torch.Size([shards, size]), 1)}
        return cls(kind, examples, id=id, first=first, shards=shards, tensors=tensors)


@dataclasses.dataclass(frozen=True)
class SavedState(Part):
    """A state, alone or among other parts."""

    progress: Progress
    trained: dict[str, Trained]
    omitted: dict[str, Omitted]
    late: tuple[str, ...] = ()
    """The buffers that the module did not have before its forward ran."""
    param_groups: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    """The settings in a torch optimizer's groups, which its scheduler has changed."""
    exponents: dict[str, float] = dataclasses.field(default_factory=dict)
    """Those of the power-function averages, by name."""
    keys: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    """The keys in the model's `state_dict` of each tensor that has others than its name."""

    def averages(self) -> list[str]:
        trees = dict.fromkeys(key.partition("/")[0] for key in self.tensors)
        return [tree.removeprefix("ema:") for tree in trees if tree.partition(":")[0] == "ema"]

    def tree(self, field: str) -> dict[str, Entry]:
        """The entries of `"trainable"`, `"frozen"`, `"buffers"` or an average, by leaf."""
        pairs = ((key.partition("/"), entry) for key, entry in self.tensors.items())
        return {name: entry for (tree, _, name), entry in pairs if tree == field}


@dataclasses.dataclass(frozen=True)
class Manifest:
    """A whole checkpoint."""

    id: str
    ranks: int
    metadata: dict[str, Any]
    parts: dict[str, SavedState | SavedObject]
    named: bool
    """False for a lone state, which is the one part and has an empty name."""
    interrupted: bool = False
    """Whether a signal led to the save, so that objects and states may be a step apart."""

    @property
    def shards(self) -> int:
        return sum(part.shards for part in self.parts.values())

    @property
    def states(self) -> dict[str, SavedState]:
        return {name: part for name, part in self.parts.items() if isinstance(part, SavedState)}


def encode(manifest: Manifest) -> bytes:
    if manifest.shards > MAX_SHARDS:
        raise ValueError(
            f"These parts need {manifest.shards:,} files, which is past the limit of "
            f"{MAX_SHARDS:,}. Gather small objects into one."
        )
    fields: dict[str, Any] = {"format": FORMAT, "version": 1, "id": manifest.id}
    fields["metadata"] = manifest.metadata
    if manifest.named:
        parts = {name: _part_fields(part) for name, part in manifest.parts.items()}
        fields |= {"version": 2, "ranks": manifest.ranks, "parts": parts}
        fields |= {"interrupted": True} if manifest.interrupted else {}
    else:
        fields |= _state_fields(manifest.states[""])
    fields["crc32"] = checksum(fields)
    text = (_lines(fields, 4 if manifest.named else 2) + "\n").encode()
    try:
        check_size(text)
    except ValueError as error:
        raise ValueError(
            f"The manifest cannot be written, since {error}. Keep large data out of `metadata`."
        ) from None
    return text


def _part_fields(part: SavedState | SavedObject) -> dict[str, Any]:
    if isinstance(part, SavedState):
        return {"type": "state", "first": part.first} | _state_fields(part)
    fields = {"type": "object", "first": part.first, "shards": part.shards, "class": part.kind}
    return fields | {"bytes": part.tensors[STATE_DICT].row_bytes, "examples": part.examples}


def _state_fields(saved: SavedState) -> dict[str, Any]:
    def forms(table: dict[str, Any]) -> dict[str, Any]:
        return {
            key: row._asdict() | {"dtype": str(row.dtype).removeprefix("torch.")}
            for key, row in table.items()
        }

    progress = saved.progress
    fields = {name: getattr(progress, name) for name in ("seed", *_COUNTERS, "loss_scale")} | {
        "shards": saved.shards,
        "notes": progress.attributes,
        "trained": {name: row._asdict() for name, row in saved.trained.items()},
        "omitted": forms(saved.omitted),
        "tensors": forms(saved.tensors),
    }
    optional = {
        "late": saved.late,
        "schedules": progress.schedules,
        "plans": progress.plans,
        "param_groups": saved.param_groups,
        "group_state": progress.group_state,
        "exponents": saved.exponents,
        "keys": saved.keys,
    }
    return fields | {name: value for name, value in optional.items() if value}


def _lines(value: Any, depth: int, indent: str = "") -> str:
    """One line a leaf, so that the file can be read and searched."""
    if not (depth and isinstance(value, dict) and value):
        return json.dumps(value)
    inner = indent + " "
    rows = (f"{inner}{json.dumps(k)}: {_lines(row, depth - 1, inner)}" for k, row in value.items())
    return "{\n" + ",\n".join(rows) + f"\n{indent}}}"


def checksum(fields: dict[str, Any]) -> int:
    """Of the parsed content, since Git or an editor may change the text's line endings."""
    content = {name: value for name, value in fields.items() if name != "crc32"}
    return zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def read(folder: Path) -> Manifest:
    file = folder / NAME
    if not file.is_file():
        raise FileNotFoundError(f"{folder} is not a checkpoint: {_why_not(folder)}")
    with parsing(f"{file} is damaged or was edited", ADVICE):
        fields = _parse(file)
        _require(isinstance(fields, dict) and fields.get("format") == FORMAT, "format")
        version = _integer(fields, "version", 1)
        if version <= VERSION:
            if fields["crc32"] != checksum(fields):
                raise ValueError("its checksum does not match")
            return _decode(fields)
    raise ValueError(
        f"{file} has format version {version}, and this funcshard reads up to {VERSION}. "
        "Upgrade funcshard."
    )


def _parse(file: Path) -> Any:
    """Earlier releases wrote manifests past today's limits, and those still have to open."""
    with open(file, "rb") as stream:
        text = stream.read(_ONCE_MAX_BYTES + 1)
    as_written = len(text) <= _ONCE_MAX_BYTES and _START.match(text)
    return json.loads(text) if as_written else parse(text)


def _why_not(folder: Path) -> str:
    if not folder.exists():
        return "there is no such folder."
    if not folder.is_dir():
        return "it is a file. Name a checkpoint's folder, or give weights to fs.init(weights=...)."
    if any(folder.glob(f"*/{NAME}")):
        return "the folders in it are. Name one of them, or use fs.RunFolder(path).resume(state)."
    return (
        f"it has no {NAME}. If fs.save made it, that save did not finish. "
        "Exported or pretrained weights go to fs.init(weights=...)."
    )


def _decode(fields: dict[str, Any]) -> Manifest:
    identity, metadata = fields["id"], fields["metadata"]
    _require(re.fullmatch("[0-9a-f]{16}", identity), "id")
    _require(isinstance(metadata, dict), "metadata")
    if fields["version"] == 1:
        state = _decode_state(fields, identity, 0)
        return Manifest(identity, state.shards, metadata, {"": state}, named=False)
    ranks = _integer(fields, "ranks", 1, MAX_SHARDS)
    parts: dict[str, SavedState | SavedObject] = {}
    for name, row in fields["parts"].items():
        first = _integer(row, "first", 0, MAX_SHARDS - _integer(row, "shards", 1, ranks))
        if row["type"] == "state":
            parts[name] = _decode_state(row, identity, first)
            continue
        _require(row["type"] == "object" and row["shards"] in (1, ranks), f"part {name!r}")
        size = _integer(row, "bytes", 1, MAX_ELEMENTS // ranks)
        examples = None if row["examples"] is None else _integer(row, "examples")
        parts[name] = SavedObject.of(
            str(row["class"]), row["shards"], size, examples, identity, first
        )
    return Manifest(identity, ranks, metadata, parts, True, bool(fields.get("interrupted")))


def _decode_state(fields: dict[str, Any], identity: str, first: int) -> SavedState:
    shards = _integer(fields, "shards", 1, MAX_SHARDS)
    tensors = {
        key: Entry(*_form(key, row), _integer(row, "rows"))
        for key, row in fields["tensors"].items()
    }
    for key, entry in tensors.items():
        _require(entry.rows * shards >= (entry.shape[0] if entry.shape else 1), f"rows of {key}")
    exponents = {name: float(value) for name, value in fields.get("exponents", {}).items()}
    _require(all(0 <= value < math.inf for value in exponents.values()), "exponents")
    saved = SavedState(
        id=identity,
        first=first,
        shards=shards,
        progress=_decode_progress(fields),
        param_groups=list(map(dict, fields.get("param_groups", ()))),
        exponents=exponents,
        keys={name: list(map(str, keys)) for name, keys in fields.get("keys", {}).items()},
        trained={
            name: Trained(row["rule"], list(row["state"]), _integer(row, "step"))
            for name, row in fields["trained"].items()
        },
        omitted={
            name: Omitted(*_form(name, row), _integer(row, "crc32"))
            for name, row in fields["omitted"].items()
        },
        tensors=tensors,
        late=tuple(map(str, fields.get("late", ()))),
    )
    _check_complete(saved)
    return saved


def _decode_progress(fields: dict[str, Any]) -> Progress:
    scale, attributes = fields["loss_scale"], fields["notes"]
    schedules = schedule.with_latest({}, fields.get("schedules", {}))
    group_state = tuple(map(dict, fields.get("group_state", ())))
    _require(scale is None or 0 < scale < 2.0**1000, "loss_scale")
    _require(all(map(schedule.parse, schedules.values())), "schedules")
    for name, rows in (("notes", attributes.values()), ("group_state", group_state)):
        _require(all(type(value) in _SCALARS for row in rows for value in row.values()), name)
    return Progress(
        seed=_integer(fields, "seed", 0, math.inf),
        loss_scale=scale,
        attributes=attributes,
        schedules=schedules,
        plans={name: _integer(fields["plans"], name, 1) for name in fields.get("plans", {})},
        group_state=group_state,
        **{name: _integer(fields, name) for name in _COUNTERS},
    )


def _check_complete(saved: SavedState) -> None:
    trainable, frozen = map(saved.tree, ("trainable", "frozen"))
    _require(trainable.keys() == saved.trained.keys(), "trained")
    leaves = [*trainable, *frozen, *saved.omitted]
    _require(len(set(leaves)) == len(leaves), "omitted")
    for tree in map(average_tree, saved.averages()):
        _require((average := saved.tree(tree)).keys() == trainable.keys(), tree)
        for name, entry in average.items():
            _require(entry.shape == trainable[name].shape, f"shape of {tree}/{name}")
    for name, trained in saved.trained.items():
        for key in trained.state:
            _require(moment_key(name, key) in saved.tensors, f"state of {name}")


def renamed(saved: SavedState, rename: Callable[[str], str]) -> SavedState:
    """With other names for its tensors and modules. `tensors` keeps its order."""

    def keys(table: dict[str, Any]) -> dict[str, Any]:
        return {rename(name): row for name, row in table.items()}

    def key(old: str) -> str:
        tree, _, name = old.partition("/")
        return moments.get(old) or f"{tree}/{rename(name)}"

    trained = saved.trained.items()
    moments = {moment_key(n, k): moment_key(rename(n), k) for n, row in trained for k in row.state}
    return dataclasses.replace(
        saved,
        trained=keys(saved.trained),
        omitted=keys(saved.omitted),
        tensors={key(old): entry for old, entry in saved.tensors.items()},
        late=tuple(map(rename, saved.late)),
    )


def average_tree(name: str) -> str:
    """What the keys of an average start with."""
    return name if name == "ema" else f"ema:{name}"


def moment_key(name: str, key: str) -> str:
    """No parameter's name is a dotted prefix of another's, so these keys cannot collide."""
    return f"opt_state/{name}.{key}"


def _form(key: str, row: dict[str, Any]) -> tuple[torch.dtype, torch.Size]:
    shape = row["shape"]
    _require(row["dtype"] in DTYPES, f"dtype of {key}")
    _require(
        isinstance(shape, list)
        and len(shape) <= MAX_DIMENSIONS
        and all(type(size) is int and size >= 0 for size in shape)
        and math.prod(filter(None, shape)) <= MAX_ELEMENTS,
        f"shape of {key}",
    )
    return DTYPES[row["dtype"]], torch.Size(shape)


def _integer(fields: dict[str, Any], name: str, least: int = 0, most: float = 2**63 - 1) -> int:
    _require(type(fields[name]) is int and least <= fields[name] <= most, name)
    return fields[name]


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"bad {what}")
