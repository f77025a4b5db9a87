"""A CPU's stand-in for a CUDA graph: a list of operators, and the memory that each was given.

Like a CUDA graph, it runs none of the Python that called them, and goes on using the same memory
and numbers. So a step gives the same results and errors on a laptop, and tests see any mistake.
"""

import gc
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import optree
import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage

from funcshard.capture.graph import Graph, Key, Recorder
from funcshard.module import operators
from funcshard.module.operators import aten, is_dense, storages_in
from funcshard.module.tracked import unwatched
from funcshard.runtime.capturing import refuse, setting, unseen
from funcshard.runtime.device import as_array
from funcshard.runtime.randomness import seed_of

Slots = dict[int, Any]
"""The storages, sparse tensors and transfers that a replay has at hand, by number."""


class _Argument(NamedTuple):
    slot: int
    view: tuple | None
    """For a dense tensor: its dtype, offset, shape, strides, and conjugate and negative bits."""

    def value(self, slots: Slots) -> Any:
        if self.view is None:
            return slots[self.slot]
        dtype, offset, shape, strides, is_conj, is_neg = self.view
        tensor = torch.empty(0, dtype=dtype).set_(slots[self.slot], offset, shape, strides)
        tensor = tensor.conj() if is_conj else tensor
        return aten._neg_view(tensor) if is_neg else tensor


class _Call(NamedTuple):
    function: Callable[..., Any]
    leaves: list[Any]
    structure: optree.PyTreeSpec
    results: dict[int, int]
    """For each newly allocated output, its position in the flattened result and its slot."""
    draws: tuple[int, int] | None
    """The numbers of the generator's states before and after it."""
    grad_enabled: bool
    transfer: bool

    def run(self, slots: Slots, states: dict[int, Tensor]) -> None:
        leaves = [x.value(slots) if type(x) is _Argument else x for x in self.leaves]
        args, kwargs = self.structure.unflatten(leaves)
        if self.draws:
            torch.set_rng_state(states[self.draws[0]])
        with torch.set_grad_enabled(self.grad_enabled):  # Some kernels then save more.
            results = optree.tree_leaves(self.function(*args, **kwargs))
        if self.draws:
            states[self.draws[1]] = torch.get_rng_state()
        slots.update({slot: _identity(results[at]) for at, slot in self.results.items()})


class CpuGraph(Graph):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.calls: list[_Call | int] = []
        """In order. An integer means that this slot is freed."""
        self.given: Slots = {}
        """The inputs, which existed before the recording."""
        self.results: dict[int, UntypedStorage] = {}
        """The outputs: storages that were allocated in the recording and outlived it."""
        self.states: dict[int, Tensor] = {}
        """The generator states that were set in the recording, rather than reached by a draw."""
        self.seeded: list[int] = []
        """For each key, the number of the generator state that it seeds."""

    @contextmanager
    def _recording(self, seeds: int) -> Iterator[Recorder]:
        recorder = _Recorder(self)
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng([]))
            stack.callback(recorder.end)
            _note_compiled_code(recorder, stack)
            yield recorder

    def replay(self, rekey: Callable[[Key], Key] = tuple) -> None:
        slots, states = defaultdict(UntypedStorage, self.given), dict(self.states)
        for number, key in zip(self.seeded, self.keys, strict=True):
            states[number] = torch.Generator().manual_seed(seed_of(rekey(key))).get_state()
        failure = None
        with (
            torch.random.fork_rng([], enabled=bool(self.keys)),
            torch.autocast("cpu", enabled=False),
        ):
            for call in self.calls:
                if isinstance(call, int):
                    slots.pop(call, None)
                elif call.transfer:  # Even after a failure, or the other ranks would wait.
                    call.run(slots, states)
                elif failure is None:
                    try:
                        call.run(slots, states)
                    except Exception as error:
                        failure = error
        if failure is not None:
            raise failure
        for slot, storage in self.results.items():
            storage.copy_(slots[slot])


class _Recorder(Recorder):
    def __init__(self, graph: CpuGraph) -> None:
        super().__init__(graph.device)
        self._graph, self._count = graph, 0
        self._slots: dict[int, tuple[int, weakref.finalize]] = {}
        """The slot of each live storage, sparse tensor or transfer, by its `id`."""
        self._states: dict[bytes, int] = {}
        self._before: dict[UntypedStorage, UntypedStorage] = {}
        """Backups of the inputs that the recording has written to, which `end` restores."""

    def end(self) -> None:
        for storage, before in self._before.items():
            storage.copy_(before)
        for slot, finalizer in list(self._slots.values()):
            held, *_ = finalizer.detach() or [None]
            if isinstance(held, UntypedStorage) and slot not in self._graph.given:
                self._graph.results[slot] = held

    @contextmanager
    def drawing(self, key: Key) -> Iterator[None]:
        self._graph.keys.append(key)
        self._graph.seeded.append(self._state())
        yield

    def call(self, function: Callable[..., Any], args: tuple, kwargs: dict, transfer: bool) -> Any:
        if not self.sees_operators:
            return function(*args, **kwargs)
        with unseen():
            return self._note(function, args, kwargs, transfer=transfer)

    def compiled(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap an Inductor graph, which takes its inputs as one list and empties that."""

        def run(inputs: list[Any]) -> Any:
            args = tuple(inputs)
            inputs.clear()
            with unseen():
                return self._note(lambda *values: call(list(values)), args, {}, draws=True)

        return run

    def record(self, op: Any, args: tuple, kwargs: dict) -> Any:
        if op is aten.lift_fresh.default:  # A later operator may write to it.
            return self._note(args[0].detach().clone().clone, (), {}, result=op(*args))
        if op.namespace == "c10d" and op.overloadpacket.__name__.startswith(("send", "recv")):
            refuse("sends or receives, which only a GPU can replay. Use a collective")
        for storage in storages_in(operators.written(op, args, kwargs)):
            if storage in self.reads and storage not in self._before:
                self._before[storage] = storage.clone()
        if op.namespace in ("c10d", "_c10d_functional"):
            return self._note(partial(_and_wait, op), args, kwargs, transfer=True)
        if operators.leaves_unwritten(op):
            return self._note(partial(_spoiled, op), args, kwargs)
        is_view = op.is_view or torch.Tag.inplace_view in op.tags
        return self._note(op, args, kwargs, draws=operators.is_random(op), is_view=is_view)

    def _note(
        self,
        function: Callable[..., Any],
        args: tuple,
        kwargs: dict,
        *,
        result: Any = None,
        draws: bool = False,
        transfer: bool = False,
        is_view: bool = False,
    ) -> Any:
        """Call `function`, unless its `result` is given, and add it to the graph."""
        leaves, structure = optree.tree_flatten((args, kwargs))  # type: ignore[arg-type, var-annotated]
        with unwatched():
            leaves = list(map(self._argument, leaves))
        before = self._state() if draws and self._graph.keys else None
        result = function(*args, **kwargs) if result is None else result
        states = None if before is None else (before, self._state(is_drawn=True))
        with unwatched():
            made = enumerate(map(_identity, optree.tree_leaves(result)))
            new = {i: self._add(x) for i, x in made if x is not None and id(x) not in self._slots}
        if new or not is_view:
            enabled = torch.is_grad_enabled()
            self._graph.calls.append(
                _Call(function, leaves, structure, new, states, enabled, transfer)
            )
        return result

    def _argument(self, leaf: Any) -> Any:
        if (held := _identity(leaf)) is None:
            return leaf.detach() if isinstance(leaf, Tensor) else leaf
        if id(held) not in self._slots:
            self._graph.given[self._add(held)] = held
        slot = self._slots[id(held)][0]
        if held is leaf:
            return _Argument(slot, None)
        view = leaf.dtype, leaf.storage_offset(), leaf.shape, leaf.stride()
        return _Argument(slot, (*view, leaf.is_conj(), leaf.is_neg()))

    def _add(self, held: object) -> int:
        self._count += 1
        self._slots[id(held)] = self._count, weakref.finalize(held, self._free, id(held))
        return self._count

    def _free(self, key: int) -> None:
        self._graph.calls.append(self._slots.pop(key)[0])

    def _state(self, is_drawn: bool = False) -> int:
        """A number for the generator's current state.

        Activation checkpointing rewinds the generator without an operator. Equal states get one
        number, so a replay rewinds it to the same point.
        """
        state = torch.get_rng_state()
        if (contents := as_array(state).tobytes()) not in self._states:
            self._states[contents] = len(self._states)
            if not is_drawn:
                self._graph.states[self._states[contents]] = state
        return self._states[contents]


def _identity(leaf: Any) -> Any:
    """What stands for `leaf` in a slot, or `None` if it is a constant."""
    if isinstance(leaf, Tensor):
        return None if leaf.is_meta else leaf.untyped_storage() if is_dense(leaf) else leaf
    return leaf if isinstance(leaf, dist.Work) else None


def _note_compiled_code(recorder: "_Recorder", stack: ExitStack) -> None:
    """Inductor's kernels bypass the dispatcher, so record each compiled graph as one call."""
    noted: set[int] = set()

    def look(*_: object) -> None:
        inductor = sys.modules.get("torch._inductor.output_code")
        for graph in gc.get_objects() if inductor else ():
            if inductor and type(graph) is inductor.CompiledFxGraph and id(graph) not in noted:
                noted.add(id(graph))
                call = graph.current_callable and recorder.compiled(graph.current_callable)
                stack.enter_context(setting(graph, "current_callable", call))

    look()
    if callbacks := sys.modules.get("torch._dynamo.callback"):  # More may be compiled meanwhile.
        callbacks.callback_handler.register_end_callback(look)
        stack.callback(callbacks.callback_handler.remove_end_callback, look)


def _and_wait(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a collective to its end. The user's `wait()` is not an operator, so a replay lacks it."""
    result = op(*args, **kwargs)
    for work in optree.tree_leaves(result):
        if isinstance(work, torch.ScriptObject):
            dist.Work.unbox(work).wait()
    return result


def _spoiled(op: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Fill an `empty` tensor with NaN, so that a write which was not recorded shows."""
    result = op(*args, **kwargs)
    if is_dense(result) and not result.is_meta:
        result.untyped_storage().fill_(255)
    return result
