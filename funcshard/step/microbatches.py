"""The loop over a rank's microbatches, each of which is a pass over the schedule."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

from torch import Tensor

from funcshard.data import fingerprints
from funcshard.data.batch import tensors_of
from funcshard.distributed.schedule import Schedule
from funcshard.runtime import stages
from funcshard.step.inputs import Inputs

T = TypeVar("T")


class Loop:
    """All ranks enter this together, once they serve all that the microbatches may need.

    Without `meet_after_each`, all of a rank's microbatches are one pass. What it learns is added
    to the `known` schedules.
    """

    def __init__(self, inputs: Inputs, known: dict[str, str], meet_after_each: bool) -> None:
        self._storage, self._meet_after_each = inputs.storage, meet_after_each
        self._coordinator = inputs.storage.coordinator
        self._is_drawn = not isinstance(inputs.split.parts, list)  # It may call `shard_batch`.
        sizes = self._coordinator.sizes
        layout = (f"{kind}<{size}" for kind, size in sizes.items())
        self._name = " ".join([inputs.name or "", f"on {inputs.storage.shard_group.size}", *layout])
        self._key, self._meetings = self._name, 0
        self._known = known if inputs.name else {}
        self.schedule = Schedule(self._known.get(self._key, ""), sizes)
        self.told: list[Any] = []
        """What each rank had to tell when it was done."""

    @contextmanager
    def following(self) -> Iterator[None]:
        group = self._storage.model.context
        with self._coordinator.following(self.schedule), group.opened() if group else nullcontext():
            yield
        self._remember()

    def _remember(self) -> None:
        self._known[self._key] = self._storage.learned[self._key] = self.schedule.text

    def meet(self) -> None:
        """Before a collective of the user's, in which a rank would serve no other.

        What follows it has a schedule of its own.
        """
        self._coordinator.end_pass(None)
        self._remember()
        self._meetings += 1
        self._key = f"{self._name} after {self._meetings}"
        self.schedule.start(self._known.get(self._key, ""))

    def over(self, parts: Iterable[T], when_done: Callable[[], Any]) -> Iterator[T]:
        """Ranks may have different numbers of `parts`. One that is done goes on serving."""
        group = self._storage.model.context
        parts = group.same(parts, _tensors_of_part) if group else iter(parts)
        part, done = next(parts, None), None
        while True:
            if part is not None:
                yield part
                if self._meet_after_each:  # Before the loader is asked, which may be slow.
                    self._coordinator.settle()
                stages.begin("load")
                part = next(parts, None)
                if part is not None and not self._meet_after_each:
                    continue
            stages.begin("meet")
            if part is None and done is None:
                done = [when_done(), fingerprints.latest() if self._is_drawn else None]
            everyone = self._coordinator.end_pass(done)
            if all(everyone):
                self.told, cut = map(list, zip(*everyone, strict=True))
                fingerprints.check(cut, self._coordinator.exchange)
                return
            self.schedule.rewind()


def _tensors_of_part(part: Any) -> list[Tensor]:
    return tensors_of(part[0])
