"""Activation checkpointing: recomputing a block in backward as if it ran for the first time."""

import logging
import random
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointError, checkpoint

from funcshard.module.attribute_index import MODULE_INTERNALS
from funcshard.module.blocks import ModuleSelector, find_blocks, select_modules
from funcshard.module.quantised import Subclass
from funcshard.module.slots import INERT, Slots, patched_forward, writes_to

logger = logging.getLogger("funcshard")

Container = dict[Any, Any] | list[Any] | deque[Any]

HOST_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_GENERATORS = (torch.Generator, *HOST_GENERATORS)
_DEPTH = 8  # Reaches the tensors in the key-value cache of an encoder-decoder.


def blocks_to_recompute(model: nn.Module, remat: bool | ModuleSelector) -> list[nn.Module]:
    if remat is False:
        return []
    blocks = find_blocks(model) if remat is True else select_modules("remat", remat, model)
    if not blocks:
        raise ValueError("remat found no block to recompute. Name some, as in remat=MyBlock.")
    if lists := [name for name, block in blocks.items() if isinstance(block, nn.ModuleList)]:
        raise ValueError(f"{lists[0]} is a list, which is never called. Use remat='{lists[0]}.*'.")
    return list(dict.fromkeys(blocks.values()))


def recomputable_blocks(slots: Slots) -> dict[str, nn.Module]:
    """Those that a budget may choose from. There are none if a library's own switch is on."""
    if any(map(heeds_switch, slots.modules)):
        return {}
    blocks = find_blocks(slots.model).items()
    names = {block: name for name, block in blocks if not isinstance(block, nn.ModuleList)}
    return {name: block for block, name in names.items()}


class _WritesInPlace(ValueError):
    kind: str


def refused_block(error: Exception) -> str | None:
    """The class of block that `error` says cannot be recomputed, or `""` if it names none."""
    if isinstance(error, _WritesInPlace):
        return error.kind
    return "" if isinstance(error, CheckpointError) or "saved tensor hooks" in str(error) else None


def dequantising_layers(slots: Slots) -> list[nn.Module]:
    """The layers that would keep a dequantised weight for backward, unless they are recomputed.

    torchao dequantises with plain operators. bitsandbytes' own backward starts from packed values.
    """
    weights = (weight for weight in slots.quantised.values() if isinstance(weight, Subclass))
    layers = dict.fromkeys(layer for weight in weights for layer in weight.layers)
    return [layer for layer in layers if next(layer.children(), None) is None]


def is_switched_on(module: nn.Module) -> bool:
    """Whether the activation checkpointing switch of transformers or diffusers is on."""
    return vars(module).get("gradient_checkpointing") is True


def heeds_switch(module: nn.Module) -> bool:
    """diffusers recomputes in eval mode too. transformers, and what is modelled on it, does not."""
    return is_switched_on(module) and (
        module.training or any(c.__module__.startswith("diffusers.") for c in type(module).__mro__)
    )


def warn_of_idle_switch(model: nn.Module, trainable: Sequence[str]) -> None:
    """A frozen part may be in eval mode on purpose, beside one that recomputes."""
    switched = {path: module for path, module in model.named_modules() if is_switched_on(module)}
    idle = [path for path, module in switched.items() if not heeds_switch(module)]
    if len(idle) < len(switched):
        idle = [path for path in idle if any(name.startswith(f"{path}.") for name in trainable)]
    if idle:
        logger.warning(
            "Activation checkpointing is switched on for %s, but it is in eval mode, as "
            "from_pretrained leaves it, and so recomputes nothing. Call model.train(), or use "
            "fs.init(..., remat=True), which works in either mode.",
            idle[0] or "the model",
        )


def recomputing(blocks: Sequence[nn.Module]) -> AbstractContextManager[None]:
    return patched_forward(blocks, _checkpointed)


def _checkpointed(block: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        # torch replays the random state of the GPUs that it finds among the positional arguments.
        weight = next(block.parameters(), None)
        gpu = torch.empty(0, device=getattr(weight, "device", None))
        arguments, count, keys = [*args, *kwargs.values()], len(args), list(kwargs)
        rewind = Rewind(block, arguments)
        result = checkpoint(
            lambda _, *flat: forward(*flat[:count], **dict(zip(keys, flat[count:], strict=True))),
            gpu,
            *arguments,
            use_reentrant=False,
            context_fn=lambda: (nullcontext(), rewind),
        )
        rewind.check_tensors()
        return result

    return run


class Rewind:
    """Inside, a block and its arguments are as they were when this was made. Changes are dropped.

    Otherwise BatchNorm would count a batch twice, spectral norm would get a wrong gradient, and
    attention would find its own keys in the cache. Double backward enters this more than once.
    """

    def __init__(self, block: nn.Module, arguments: list[object]) -> None:
        self._block = block
        self._slots = Slots(block, whole=True) if any(True for _ in block.buffers()) else None
        buffers = self._slots.buffers() if self._slots else {}
        self._buffers = {name: buffer.clone() for name, buffer in buffers.items()}

        seen: set[int] = set()
        reached = [value for argument in arguments for value in _reach(argument, _DEPTH, seen)]
        for attributes in map(vars, block.modules()):
            reached.append(attributes)
            for key in attributes.keys() - MODULE_INTERNALS:
                reached += _reach(attributes[key], 2, seen)
        tensors = (t for t in reached if isinstance(t, Tensor) and not t.is_inference())
        self._versions = [(tensor, writes_to(tensor)) for tensor in tensors]
        self._containers = [value for value in reached if isinstance(value, dict | list | deque)]
        # `checkpoint` replays torch's default generators, and no others.
        generators = [random, np.random, *(v for v in reached if isinstance(v, _GENERATORS))]
        self._generators = [accessors(generator) for generator in generators]
        self._before, self._draws_before = self._contents(), self._draws()

    def check_tensors(self) -> None:
        """Call this after the first run. What that overwrote cannot be brought back."""
        versions, self._versions = self._versions, []
        if any(writes_to(tensor) != version for tensor, version in versions):
            error = _WritesInPlace(
                f"A {type(self._block).__name__} writes in place to a tensor that it is given or "
                "that is not a buffer, so remat cannot run it again. Look for inplace=True or +=, "
                "pass use_cache=False to a transformers model, or leave this block out of `remat`."
            )
            error.kind = type(self._block).__name__
            raise error

    def __enter__(self) -> None:
        self._after, self._draws_after = self._contents(), self._draws()
        self._restore(self._before, self._draws_before)
        if self._slots:
            self._buffers_after = self._slots.buffers()
            self._slots.put({name: buffer.clone() for name, buffer in self._buffers.items()})

    def __exit__(self, *error: object) -> None:
        self._restore(self._after, self._draws_after)
        self._after = []
        if self._slots:
            self._slots.put(self._buffers_after)

    def _contents(self) -> list[Any]:
        return [_items(container) for container in self._containers]

    def _draws(self) -> list[Any]:
        return [get_state() for get_state, _ in self._generators]

    def _restore(self, contents: list[Any], draws: list[Any]) -> None:
        for (_, set_state), state in zip(self._generators, draws, strict=True):
            set_state(state)
        for container, items in zip(self._containers, contents, strict=True):
            if list(map(id, _items(container))) == list(map(id, items)):
                continue  # Most are untouched, and some refuse to be written to.
            container.clear()
            if isinstance(container, dict):
                half = len(items) // 2
                container.update(zip(items[:half], items[half:], strict=True))
            else:
                container.extend(items)


def generators_in(values: list[object]) -> list[object]:
    seen: set[int] = set()
    reached = (each for value in values for each in _reach(value, 1, seen))
    return [each for each in reached if isinstance(each, _GENERATORS)]


def accessors(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    """What gets and what sets the state of a generator of Python, NumPy or torch."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return partial(getattr, bits, "state"), partial(setattr, bits, "state")
    if hasattr(generator, "getstate"):
        return generator.getstate, generator.setstate
    return generator.get_state, generator.set_state


def _items(container: Container) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _reach(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    """The tensors, generators and mutable containers in `value`. Attributes count as a dict."""
    if type(value) in INERT or id(value) in seen or not depth or callable(value):
        return
    seen.add(id(value))
    if isinstance(value, (Tensor, dict, list, deque, *_GENERATORS)):
        yield value
    if isinstance(value, dict | list | deque | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _reach(inner, depth - 1, seen)
    elif not isinstance(value, Tensor) and hasattr(value, "__dict__"):
        yield from _reach(vars(value), depth - 1, seen)


@contextmanager
def ending_checkpoints() -> Iterator[None]:
    """End the checkpoints that an error from the block has passed through.

    In torch 2.11 their saved-tensor hooks stay on for as long as the traceback lives, and spoil
    every later step. A notebook keeps the traceback. Clearing torch's frames releases the hooks.
    """
    try:
        yield
    except BaseException as error:
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
                with suppress(RuntimeError):  # A frame that is still running.
                    frame.clear()
        raise
