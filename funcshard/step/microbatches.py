"""The loop over a rank's microbatches, each of which is a pass over the schedule."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from funcshard.distributed.schedule import Schedule, Schedules
from funcshard.runtime import stages
from funcshard.step.inputs import Inputs


class Loop:
    """All ranks enter this together, once they serve all that the microbatches may need.

    Without `meet_after_each`, all of a rank's microbatches are one pass.
    """

    def __init__(self, inputs: Inputs, known: Schedules, meet_after_each: bool) -> None:
        self._inputs, self._meet_after_each = inputs, meet_after_each
        self._coordinator = inputs.storage.coordinator
        sizes = self._coordinator.sizes
        layout = (f"{kind}<{size}" for kind, size in sizes.items())
        self._key = " ".join([inputs.name or "", f"on {inputs.storage.shard_group.size}", *layout])
        self.schedule = Schedule(known.get(self._key, "") if inputs.name else "", sizes)

    @contextmanager
    def following(self) -> Iterator[None]:
        with self._coordinator.following(self.schedule):
            yield
        self._inputs.storage.learned[self._key] = self.schedule.text

    def run(self, each: Callable[[Any, int], object], when_done: Callable[[], Any]) -> list[Any]:
        """Call `each(microbatch, examples)`. Returns what `when_done` gave on each rank.

        Ranks may have different numbers of microbatches. One that is done goes on serving.
        """
        parts = iter(self._inputs.split.parts)
        part, done = next(parts, None), None
        while True:
            if part is not None:
                with self._inputs.guard():
                    each(*part)
                if self._meet_after_each:  # Before the loader is asked, which may be slow.
                    self._coordinator.settle()
                stages.begin("load")
                part = next(parts, None)
                if part is not None and not self._meet_after_each:
                    continue
            stages.begin("meet")
            if part is None and done is None:
                done = [when_done()]
            everyone = self._coordinator.end_pass(done)
            if all(everyone):
                return [value for (value,) in everyone]
            self.schedule.rewind()
