"""Trying `torch.func` on a step that it may refuse. All ranks then repeat that with autograd."""

from collections.abc import Iterator
from contextlib import contextmanager

from funcshard.distributed.job.groups import is_ahead
from funcshard.memory.budget import is_out_of_memory
from funcshard.runtime.messages import listing, shortened
from funcshard.step.call import Call

_ADVICE = 'torch.func refused this step {}. Pass autodiff="autograd". The refusal: {}'


class Refusal:
    def __init__(self, reason: str | None = None) -> None:
        self.reason = reason

    @contextmanager
    def catching(self, call: Call) -> Iterator[None]:
        """A write to a weight counts as a refusal, before it is made, so that it is made once."""
        coordinator, channel = call.storage.coordinator, call.storage.shard_group.world.channel
        try:
            for weights in call.weights:
                weights.binding.refuses_writes = True
            yield
        except RuntimeError as error:
            if not coordinator.intact or is_out_of_memory(error):
                raise
            self.reason = shortened(f"{type(error).__name__}: {error}", 1000)
            if channel is not None:  # For a rank that waits for this one in the user's collective.
                channel.failure = _ADVICE.format(f"on rank {channel.rank}", self.reason)
        finally:
            for weights in call.weights:
                weights.binding.refuses_writes = False

    def undo(self, call: Call) -> None:
        """All ranks call this together. It raises unless they can start the step again."""
        coordinator, channel = call.storage.coordinator, call.storage.shard_group.world.channel
        if channel is not None:
            channel.failure = None
            counts = coordinator.exchange(channel.collectives())
            if any(coordinator.exchange(any(is_ahead(counts[channel.rank], c) for c in counts))):
                raise channel.abandon(_ADVICE.format("beside a collective of yours", self.reason))
        for weights in call.weights:
            weights.binding.note_writes()
            weights.drop_writes()
            if written := sorted(weights.binding.written):
                when = f"after it had written to {listing(written, 3)}"
                raise RuntimeError(_ADVICE.format(when, self.reason))
            weights.attributes.undo(weights.attributes.changes())
            weights.storage.model.changes.undo()
