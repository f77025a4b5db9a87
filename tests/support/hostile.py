"""A stand-in for a GPU that is as late as a GPU may be, and a watch on what the host does."""

import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import numpy as np
import optree
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from funcshard.distributed.collectives import RankGroup
from funcshard.module.slots import span_of
from funcshard.module.tracked import is_plain
from funcshard.runtime import device
from tests.support.kernel_checks import REDUCE, UPDATE

aten = torch.ops.aten


def as_array(tensor):
    return device.as_array(tensor.to("cpu"))


class LateEvent:
    """Passes only when the host waits for it. Until then its download holds NaN."""

    def __init__(self, tensor, log):
        self.values, self.log = as_array(tensor.clone()), log
        self.array, self.done = np.full(tensor.shape, np.nan), False
        self.number = sum(kind == "download" for kind, _ in log)
        log.append(("download", self.number))

    def query(self):
        return self.done

    def synchronize(self):
        if not self.done:
            self.log.append(("wait", self.number))
            self.array[...], self.done = self.values, True


class LateTransfer:
    """Spoils its outputs when it starts, and fills them only when it is waited for."""

    def __init__(self, start, outputs, inputs, unfinished):
        self.outputs, self.copies = outputs, [output.clone() for output in outputs]
        self.sent = [tensor.clone() for tensor in inputs]
        self.works = start(self.copies, self.sent)
        for output in outputs:
            output.view(torch.uint8).fill_(255)  # NaN in every floating-point dtype.
        self.inputs = [(tensor, as_array(tensor.view(torch.uint8)).copy()) for tensor in inputs]
        self.unfinished = unfinished
        unfinished.add(self)

    def wait(self, *timeout):
        for work in self.works:
            work.wait(*timeout)
        self.unfinished.remove(self)
        for tensor, before in self.inputs:
            assert np.array_equal(as_array(tensor.view(torch.uint8)), before), "changed in flight"
        for output, copy in zip(self.outputs, self.copies, strict=True):
            output.copy_(copy)


@contextmanager
def late_device():
    """Also runs the collectives that GPUs use. Yields a log of downloads and waits, by number."""
    log, unfinished, start = [], set(), RankGroup._start

    def download(tensor):
        event = LateEvent(tensor, log)
        return event.array, event

    def start_late(self, collective, out, *rest, **options):
        if isinstance(out, list):  # Several all-gathers in one.
            return LateTransfer(
                lambda *both: [start(self, collective, *both)], out, *rest, unfinished
            )
        has_input = rest and isinstance(rest[0], torch.Tensor)
        inputs, rest = (rest[:1], rest[1:]) if has_input else ((), rest)

        def begin(outputs, inputs):
            return [start(self, collective, *outputs, *inputs, *rest, **options)]

        return LateTransfer(begin, [out], inputs, unfinished)

    with (
        mock.patch.object(device, "download", download),
        mock.patch.multiple(RankGroup, _start=start_late, _pairwise=False),
    ):
        try:
            yield log
        finally:
            left = list(unfinished)
            for work in (work for transfer in left for work in transfer.works):
                work.wait()
    assert not left, "a transfer was never waited for"


class Race(AssertionError):
    pass


class Moment(NamedTuple):
    time: int
    streams: "LateStreams"

    def synchronize(self):
        self.streams.wait(self)


class LateStreams(device.Streams, TorchDispatchMode):
    """A side stream whose work counts as running until the model's stream has waited for it.

    Until then, the model's stream may not touch what it writes, nor write or free what it reads.
    """

    are_concurrent = True

    def __init__(self):
        TorchDispatchMode.__init__(self)
        self.on_side, self.clock, self.races = False, 0, []
        self.running = {}
        """By storage: the time of each access, its bytes, whether it writes, and its operator."""

    @contextmanager
    def beside(self):
        outer, self.on_side = self.on_side, True
        try:
            yield
        finally:
            self.on_side = outer

    def current(self):
        return self.on_side

    def record(self):
        return Moment(self.clock if self.on_side else 0, self)

    def wait(self, event):
        for accesses in () if self.on_side else list(self.running.values()):
            accesses[:] = [access for access in accesses if access[0] > event.time]

    def join(self):
        self.wait(Moment(self.clock, self))

    def share(self, *tensors):
        for tensor in tensors:
            self._accesses(tensor.untyped_storage(), checked=False)

    def is_busy_with(self, tensor):
        start, stop = span_of(tensor)
        accesses = self.running.get(id(tensor.untyped_storage()), ())
        return any(low < stop and start < high for _, low, high, *_ in accesses)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not all(map(is_plain, types)):
            return NotImplemented  # The subclass calls the operators on its memory.
        names = (formal.name for formal in op._schema.arguments)
        given = dict(zip(names, args, strict=False)) | (kwargs or {})
        for formal in () if op.is_view or "empty" in op.name() else op._schema.arguments:
            writes = formal.alias_info is not None and formal.alias_info.is_write
            for tensor in optree.tree_leaves(given.get(formal.name)):
                if isinstance(tensor, torch.Tensor) and tensor.is_cpu and not tensor.is_sparse:
                    self._touch(op, tensor, writes)
        result = op(*args, **kwargs or {})
        inputs = [
            t.untyped_storage() for t in given.values() if self.on_side and torch.is_tensor(t)
        ]
        if self.on_side and torch.is_tensor(result) and result.untyped_storage() not in inputs:
            self._accesses(result.untyped_storage(), checked=False)  # It is the side stream's own.
        return result

    def _touch(self, op, tensor, writes):
        storage, (start, stop) = tensor.untyped_storage(), span_of(tensor)
        if self.on_side:
            self.clock += 1
            self._accesses(storage).append((self.clock, start, stop, writes, op))
        for _, low, high, wrote, other in () if self.on_side else self.running.get(id(storage), ()):
            if (writes or wrote) and low < stop and start < high:
                self.races.append(f"{op} overtook {other} on the side stream")
                return

    def _accesses(self, storage, checked=True):
        if id(storage) not in self.running:
            self.running[id(storage)] = []
            weakref.finalize(storage, self._freed, id(storage), checked)
        return self.running[id(storage)]

    def _freed(self, key, checked):
        if (accesses := self.running.pop(key)) and checked:
            self.races.append(f"memory was freed under {accesses[0][-1]} on the side stream")


@contextmanager
def late_streams():
    """Races are raised at the end, so that the ranks stay in step. Make the state inside."""
    streams = LateStreams()
    with mock.patch.object(device, "streams_of", lambda _: streams), late_device(), streams:
        yield streams
    if streams.races:
        raise Race(streams.races[0])


class HostRead(AssertionError):
    pass


class _Watch(TorchDispatchMode):
    READS = (aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select)
    NO_LAUNCH = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view", "lift_fresh")

    def __init__(self):
        super().__init__()
        self.launches, self.in_kernel = Counter(), False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in self.READS:
            raise HostRead(str(op))
        name = op.overloadpacket.__name__
        if not (self.in_kernel or op.is_view or name in self.NO_LAUNCH):
            self.launches[name] += self.on_a_gpu(name, args, kwargs or {})
        return op(*args, **kwargs or {})

    @staticmethod
    def on_a_gpu(name, args, kwargs):
        """Operators on lists launch once for each tensor unless all are contiguous and alike."""
        lists = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, list | tuple)]
        tensors = [item for items in lists for item in items if isinstance(item, torch.Tensor)]
        alike = all(t.is_contiguous() and t.dtype == tensors[0].dtype for t in tensors)
        return 1 if alike else len(tensors)

    def as_kernel(self, name, twin):
        def run(*args):
            self.launches[name] += 1
            self.in_kernel = True
            try:
                return twin(*args)
            finally:
                self.in_kernel = False

        return run


@contextmanager
def no_host_reads():
    """Raises where the host reads any tensor's values. Yields the launches, by operator."""

    def refuse(name):
        def read(*args, **kwargs):
            raise HostRead(name)

        return read

    names = ("item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__array__")
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.Tensor, **{n: refuse(n) for n in names}))
        watch = stack.enter_context(_Watch())
        for name, module in {"reduce_kernel": REDUCE, "update_kernel": UPDATE}.items():
            stack.enter_context(
                mock.patch.object(module, "twin", watch.as_kernel(name, module.twin))
            )
        yield watch.launches
