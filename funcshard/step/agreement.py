"""Each rank updates its own shards, so ranks whose settings differ would tear every weight."""

import math
from collections.abc import Sequence
from typing import Any

from funcshard.distributed.coordinator import Coordinator
from funcshard.runtime.messages import listing


def check_ranks_agree(
    coordinator: Coordinator, settings: dict[str, Any], digests: Sequence[str]
) -> None:
    """Raise on all ranks unless their `settings`, of which they have these, are the same."""
    if len(set(digests)) == 1:
        return
    everyone = coordinator.exchange(settings)
    differences = []
    for subject in dict.fromkeys(subject for theirs in everyone for subject in theirs):
        values = [theirs.get(subject, "absent or plain") for theirs in everyone]
        if not all(_same(value, values[0]) for value in values):
            ranks: dict[Any, list[int]] = {}
            for rank, value in enumerate(values):
                ranks.setdefault(value, []).append(rank)
            sides = (f"{v} on rank{'s' * (len(r) > 1)} {listing(r, 4)}" for v, r in ranks.items())
            differences.append(f"\n  {subject} is {listing(sides, 4)}")
    if differences:
        raise ValueError(
            "The ranks disagree on this update, so it was not applied. Schedules, clip_norm and "
            f"the keys of sharded gradients must be the same on all.{listing(differences, 5)}"
        )


def _same(first: Any, second: Any) -> bool:
    """Two hosts' maths libraries may differ in the last bit of a cosine."""
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-9)
    return bool(first == second)
