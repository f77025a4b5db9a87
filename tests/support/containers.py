"""Ways to hold a batch of `x`, `route` and `y`. Each is a function to pack and one to read."""

from collections import UserDict, namedtuple
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from types import MappingProxyType, SimpleNamespace
from typing import Any

import torch

KEYS = ("x", "route", "y")
Named = namedtuple("Named", KEYS)


@dataclass(frozen=True)
class Record:
    x: Any
    route: Any
    y: Any


def keyed(kind):
    return lambda *columns: kind(dict(zip(KEYS, columns, strict=True)))


def ragged(x):
    """Each example has rows of its own, whose mean is its `x`."""
    return [row.expand(1 + index % 3 * 4, -1) for index, row in enumerate(x)]


def read_examples(batch):
    x, route, y = (torch.stack([example[key] for example in batch["examples"]]) for key in KEYS)
    return x, route, y[:, 0]


CONTAINERS = {
    "dict": (keyed(dict), itemgetter(*KEYS)),
    "UserDict": (keyed(UserDict), itemgetter(*KEYS)),
    "read-only mapping": (keyed(MappingProxyType), itemgetter(*KEYS)),
    "tuple": (lambda *columns: columns, tuple),
    "list": (lambda *columns: list(columns), tuple),
    "named tuple": (Named, attrgetter(*KEYS)),
    "dataclass": (Record, attrgetter(*KEYS)),
    "namespace": (lambda x, route, y: SimpleNamespace(x=x, route=route, y=y), attrgetter(*KEYS)),
    "nested": (
        lambda x, route, y: ({"inputs": (x, route), "mode": "train", "scale": 0.5}, [y]),
        lambda batch: (*batch[0]["inputs"], batch[1][0]),
    ),
    "numpy": (
        lambda *columns: tuple(column.numpy() for column in columns),
        lambda batch: map(torch.from_numpy, batch),
    ),
    "Python values": (
        lambda x, route, y: (x, tuple(route.tolist()), y.tolist()),
        lambda batch: (batch[0], torch.tensor(batch[1]), torch.tensor(batch[2])),
    ),
    "strings": (
        lambda x, route, y: {"text": [str(int(r)) for r in route], "x": x, "y": y},
        lambda batch: (batch["x"], torch.tensor([t == "1" for t in batch["text"]]), batch["y"]),
    ),
    "ragged": (
        lambda x, route, y: {"points": ragged(x), "route": route, "y": y},
        lambda b: (torch.stack([p.mean(0) for p in b["points"]]), b["route"], b["y"]),
    ),
    "a dict an example": (
        # With as many rows in `x` and `y` as there are examples, the dicts might be columns.
        lambda x, route, y: {
            "examples": [keyed(dict)(*row) for row in zip(x, route, y[:, None], strict=True)],
            "ids": torch.arange(len(x)),
        },
        read_examples,
    ),
}
