"""What a model has done besides computing a loss, of which all ranks have to hear.

This travels in the round that ends backward, so a model that does none of it pays no meeting.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from funcshard.module.slots import Hooks
from funcshard.runtime.messages import digest, listing
from funcshard.step.call import Call
from funcshard.step.hooks import hooks_to_run
from funcshard.step.writes import Writes, agree_on_writes


class Effects(NamedTuple):
    writes: Writes
    hooks: dict[str, Hooks]


def announce_effects(call: Call) -> list[Any]:
    wrote = any(weights.log.written() for weights in call.weights)
    hooks = _hook_counts(hooks_to_run(call.storage))
    return [wrote, hooks and digest(hooks)]


def agree_on_effects(call: Call, announcements: Sequence[list[Any]]) -> Effects:
    """Call this once `call` has ended, with what each rank had to `announce`."""
    wrote, digests = zip(*announcements, strict=True)
    hooks = hooks_to_run(call.storage) if any(digests) else {}
    if any(each != digests[0] for each in digests):
        counts = call.storage.coordinator.exchange(_hook_counts(hooks))
        names = dict.fromkeys(name for each in counts for name in each)
        odd = [n for n in names if any(each.get(n) != counts[0].get(n) for each in counts)]
        raise ValueError(
            f"The ranks have different gradient hooks on {listing(odd)}. Each rank runs them on "
            "the whole gradient, so register them on every rank, even one that only logs."
        )
    return Effects(agree_on_writes(call.weights) if any(wrote) else {}, hooks)


def _hook_counts(hooks: dict[str, Hooks]) -> dict[str, list[int]]:
    return {name: list(map(len, hooks[name])) for name in sorted(hooks)}
