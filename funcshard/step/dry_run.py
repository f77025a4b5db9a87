"""Measuring a microbatch on a copy of the model that has no weights."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import optree
import torch
from torch import Tensor, nn

from funcshard.data.batch import to_device
from funcshard.memory.hollow import Hollow
from funcshard.memory.meter import Meter
from funcshard.memory.usage import Usage
from funcshard.module.lean import leaning
from funcshard.module.precision import autocast
from funcshard.module.remat import ending_checkpoints, recomputing
from funcshard.module.slots import Tree
from funcshard.runtime import accounts
from funcshard.state.storage import Storage
from funcshard.step.inputs import LossFn
from funcshard.step.loss import unpack

_CPU = torch.device("cpu")


def dry_run(
    storage: Storage,
    loss_fn: LossFn,
    arguments: tuple[Any, Sequence[Any], dict[str, Any]],
    elements: int,
    blocks: Sequence[str],
    *,
    trains: bool,
    single: bool,
    is_lean: bool = False,
) -> Usage:
    """`arguments` are a microbatch of `elements`, and the further ones. `blocks` are recomputed."""
    (batch, args, kwargs), spec = arguments, storage.model
    hollow, meter = Hollow(), Meter(_CPU)
    model, leaves = _hollow_copy(storage, hollow)
    args, kwargs = to_device((tuple(args), kwargs), _CPU)
    path_of = {module: path for path, module in spec.slots.model.named_modules()}
    fixed = [model.get_submodule(path_of[block]) for block in spec.recomputed + spec.dequantising]
    chosen = list(map(model.get_submodule, blocks))
    with (
        torch.random.fork_rng([]),
        torch.set_grad_enabled(trains),
        meter.following(chosen),
        recomputing(fixed + chosen),
        leaning(fixed + chosen if is_lean else [], storage.config.has_host),
        ending_checkpoints(),
        hollow,
        meter.microbatch(elements),
        _reducing(storage, leaves, single),
    ):
        batch = optree.tree_map(_uploaded, to_device(batch, _CPU))
        with autocast(storage.config.precision, _CPU):
            loss = unpack(loss_fn(model if trains else model.eval(), batch, *args, **kwargs))[
                "loss"
            ]
        if loss.requires_grad:
            loss.backward(hollow.tensor(loss.shape, loss.dtype))
    return meter.usage()


def _uploaded(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf


def _hollow_copy(storage: Storage, hollow: Hollow) -> tuple[nn.Module, Tree]:
    slots, leaves = storage.model.slots, {}
    for name, spec in storage.model.leaves.items():
        trains = name in storage.group_of
        tensor = hollow.tensor(spec.shape, spec.compute if trains else spec.frozen)
        leaves[name] = tensor if name in slots.parts else nn.Parameter(tensor, trains)
    memo = {}
    for buffer in slots.buffers().values():
        if not buffer.is_cpu:
            real = not buffer.is_meta
            memo[id(buffer)] = buffer.cpu() if real else hollow.tensor(buffer.shape, buffer.dtype)
    with slots.borrowed():
        parameters = slots.assembled(leaves, Tensor.detach)
        memo |= {id(own): parameters[name] for name, own in slots.parameters().items()}
        return copy.deepcopy(slots.model, memo), leaves


@contextmanager
def _reducing(storage: Storage, leaves: Tree, single: bool) -> Iterator[None]:
    """Holds gradients, and allocates their shards, when a `Reducer` would."""
    waiting: dict[int, Tree] = {}
    shards: dict[object, Tensor] = {}

    def reduce(index: int) -> None:
        group, bucket = storage.buckets[index]
        if group not in shards and not storage.offload:
            dtype = group.key.compute if single else group.key.master
            shards[group] = accounts.empty("shards", [group.layout.shard_size], dtype, _CPU)
        if storage.shard_group.size == 1 and (storage.offload or not single):
            accounts.empty("gradients", [bucket.width], group.key.compute, _CPU)
        del waiting[index]

    def take(name: str, leaf: Tensor) -> None:
        grad, leaf.grad = leaf.grad, None
        assert grad is not None
        accounts.book("gradients", grad)
        for index in storage.buckets_of[name]:
            waiting.setdefault(index, {})[name] = grad
            if storage.overlaps and len(waiting[index]) == len(storage.buckets[index][1].pieces):
                reduce(index)

    for name in storage.names:
        leaves[name].register_post_accumulate_grad_hook(partial(take, name))
    yield
    for index in list(waiting):
        reduce(index)
