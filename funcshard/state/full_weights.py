"""The all-gather of new weights below `shard="params"`, which runs under the next forward."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from funcshard.distributed.all_gather import AllGather, Arrivals
from funcshard.distributed.schedule import parse
from funcshard.distributed.transport import Transport
from funcshard.runtime import stages
from funcshard.state.param_group import ParamGroup


class FullWeights:
    """Whatever reads or writes a full weight must first `wait`, or wait for its own arrival."""

    def __init__(
        self,
        transport: Transport,
        groups: Sequence[ParamGroup],
        buckets_of: Mapping[str, list[int]],
    ) -> None:
        self._transport, self._buckets_of = transport, buckets_of
        self._groups = [group for group in groups if group.is_full and group.is_split]
        self._masters = {name for g in self._groups if g.own_master for name in g.rules}
        self._ordered_by = ""
        self.arrivals: Arrivals | None = None
        """While the weights may still be on their way."""

    def gather(self, schedule: str, masters_may_be_edited: bool) -> None:
        """All ranks call this in lockstep, with the `schedule` of the step if there was one."""
        stages.begin("gather")
        self._transport.fence()
        if self._all_gather is None:  # The update has stored this rank's shards to any peers.
            shards = (g.layout.shard_size * g.key.compute.itemsize for g in self._groups)
            self._transport.shard_group.count_to_each(sum(shards))
            return
        self.order_by(schedule)
        arrivals = self._all_gather()
        self.arrivals = arrivals if self._transport.shard_group.streams.are_concurrent else None
        if masters_may_be_edited:  # The gather writes over them, which would undo an edit.
            arrivals.wait(max((arrivals.number_of.get(n, -1) for n in self._masters), default=-1))

    def order_by(self, schedule: str) -> None:
        if self._all_gather is not None and schedule and schedule != self._ordered_by:
            self._all_gather.reorder(self._first_use(schedule))
            self._ordered_by = schedule

    def wait(self) -> None:
        """The current stream waits, and the host does not."""
        if self.arrivals is not None:
            self.arrivals.wait()
            self.arrivals = None

    @cached_property
    def _all_gather(self) -> AllGather | None:
        return self._transport.plan_all_gather([(g.layout, g.weights.mine) for g in self._groups])

    def _first_use(self, schedule: str) -> dict[str, tuple[bool, int]]:
        """Forward needs first what backward reaches last. Masters go before all, as above."""
        requests = enumerate(entry.request for entry in parse(schedule))
        reduced_at = {index: place for place, (kind, index) in requests if kind == "reduce"}
        return {
            name: (name not in self._masters, -max((reduced_at.get(i, -1) for i in at), default=-1))
            for name, at in self._buckets_of.items()
        }
