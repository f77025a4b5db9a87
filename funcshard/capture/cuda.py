"""CUDA graphs. All of a device's share one memory pool, and so they run one at a time."""

import atexit
import gc
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any
from weakref import WeakSet

import optree
import torch
from torch import Tensor

from funcshard.capture.graph import Graph, Key, Recorder
from funcshard.distributed.job.groups import before_closing
from funcshard.module import operators
from funcshard.runtime import device as devices
from funcshard.runtime.capturing import refuse, setting
from funcshard.runtime.randomness import seed_of

_live: WeakSet["CudaGraph"] = WeakSet()


class CudaGraph(Graph):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.generators: list[torch.Generator] = []
        """One for each key. A generator cannot be seeded in the midst of a graph."""
        self.constants: list[tuple[Tensor, Tensor]] = []
        """The host tensors that the graph reads, as pairs of a device copy and the values."""

    @contextmanager
    def _recording(self, seeds: int) -> Iterator[Recorder]:
        device, streams = self.device, devices.streams_of(self.device)
        self.generators = [torch.Generator(device) for _ in range(seeds)]
        self._graph = graph = _graph_for(self.generators)
        gc.collect()
        # A pool lasts only as long as a graph does, so its handle cannot be kept.
        other = next((each for each in _live if each.device == device), None)
        pool = other._graph.pool() if other else None
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()  # The pool cannot use what the eager step has freed.
        recorder = _Recorder(self, torch.cuda.current_stream(device))
        with torch.cuda.stream(_capture_stream(device)):
            # Other threads go on calling CUDA: NCCL's watchdog, ours, and a loader's. This one
            # allocates the constants outside the pool, which only the relaxed mode allows.
            graph.capture_begin(pool, capture_error_mode="relaxed")
            try:
                with streams.beside():  # A stream can be waited for only if it is in the capture.
                    pass
                with _refusing_waits():
                    yield recorder
                streams.join()
                graph.capture_end()
            except BaseException:
                # The capture may be invalid, for the same cause. A traceback can keep the graph
                # for good, and NCCL would wait for it at exit.
                for end in (streams.join, graph.capture_end, self.free):
                    with suppress(RuntimeError):
                        end()
                raise
        for place, values in self.constants:
            place.copy_(values)
        _free_before_process_groups()
        _live.add(self)

    def free(self) -> None:
        self.is_freed = True
        with torch.cuda.device(self.device):
            self._graph.reset()

    def replay(self, rekey: Callable[[Key], Key] = tuple) -> None:
        for generator, key in zip(self.generators, self.keys, strict=False):
            generator.manual_seed(seed_of(rekey(key)))
        with torch.cuda.device(self.device):
            self._graph.replay()

    def lend(self, result: Tensor) -> Tensor:
        """The alias does not own its memory, so graphs that are recorded later can reuse it."""
        memory = result.untyped_storage()
        lent = torch._C._construct_storage_from_data_pointer(
            memory.data_ptr(), result.device, memory.nbytes()
        )
        return result.new_empty(0).set_(
            lent, result.storage_offset(), result.shape, result.stride()
        )


class _Recorder(Recorder):
    def __init__(self, graph: CudaGraph, outside: torch.cuda.Stream) -> None:
        super().__init__(graph.device)
        self._graph, self._outside = graph, outside

    @contextmanager
    def drawing(self, key: Key) -> Iterator[None]:
        graph, default = self._graph, torch.cuda.default_generators[self.device.index]
        outer = default.graphsafe_get_state()
        default.graphsafe_set_state(graph.generators[len(graph.keys)])
        graph.keys.append(key)
        try:
            yield
        finally:
            default.graphsafe_set_state(outer)

    def record(self, op: Any, args: tuple, kwargs: dict) -> Any:
        """Replace host inputs with device constants, or a replay would read freed host memory."""
        if op is operators.aten._to_copy.default:
            target, sources = kwargs.get("device"), slice(0, 1)
        elif op in (*operators.COPIES, *operators.PUTS, operators.aten.index.Tensor):
            target, sources = args[0].device, slice(1, None)
            if op in operators.PUTS and any(
                i.dtype is torch.bool for i in operators.tensors_in(args[1])
            ):
                sources = slice(1, 2)  # torch fills with a number only if that is on the host.
        else:
            target = None
        if target is not None and target.type == self.device.type:
            moved = [*args]
            moved[sources] = optree.tree_map(self.constant, moved[sources])  # type: ignore[arg-type]
            args = tuple(moved)
        return op(*args, **kwargs)

    def constant(self, value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.is_cpu):
            return value
        with torch.cuda.stream(self._outside):  # In the pool, a replay would write over it.
            place = torch.empty_like(value, device=self.device)
        self._graph.constants.append((place, value.detach().clone()))
        return place


def _graph_for(generators: list[torch.Generator]) -> torch.cuda.CUDAGraph:
    """Newer releases of torch find a graph's generators, but need room for them and the default."""
    new: Any = torch.cuda.CUDAGraph
    if "num_rng_states" in inspect.signature(new.__new__).parameters:
        return new(num_rng_states=len(generators) + 1)
    graph = new()
    for generator in generators:
        graph.register_generator_state(generator)
    return graph


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """The allocator hands a freed block only to the stream that it was made for."""
    return torch.cuda.Stream(device)


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """Raise before a synchronisation invalidates the capture, which CUDA may not recover from.

    torch's debug mode covers kernels that synchronise, but not `torch.cuda.synchronize` itself.
    """

    def synchronize(*args: Any, **kwargs: Any) -> None:
        refuse("waits for the GPU. Move torch.cuda.synchronize() out of the step")

    with ExitStack() as stack:
        stack.enter_context(setting(torch.cuda, "synchronize", synchronize))
        stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        torch.cuda.set_sync_debug_mode("error")
        yield


@cache
def _free_before_process_groups() -> None:
    """NCCL waits to close a communicator until no graph refers to it."""

    def free_all() -> None:
        for graph in list(_live):  # The watchdog's thread may be here too.
            _live.discard(graph)
            graph.free()

    before_closing.append(free_all)
    atexit.register(free_all)
