"""Each trainer, doing the same work: AdamW, clipping and an EMA of the trainable weights."""

import importlib.util
import itertools
import logging
import math
import os
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import funcshard as fs
from benchmarks.workloads import Batch, Workload

CLIP, DECAY = 1.0, 0.999
_advance_ema = torch.optim.swa_utils.get_ema_multi_avg_fn(DECAY)

# funcshard turns this off too. With it on, the UNet's gradients are wrong in torch 2.13.
INDUCTOR = {"reorder_for_peak_memory": False}

ReadLoss = Callable[[], float]
"""Gives a loss whose mean over ranks is the global one. It may wait, so it is never timed."""


@dataclass(frozen=True)
class Trainer:
    step: Callable[[Batch], ReadLoss]
    """Trains on this rank's batch."""
    ema_distance: Callable[[], float] = lambda: math.nan
    """Gives this rank's share of the EMA's squared distance from the weights. All ranks call it."""
    state: Callable[[], fs.State] | None = None
    """Gives funcshard's current state."""

    def __call__(self, batch: Batch) -> ReadLoss:
        return self.step(batch)


Contender = Callable[[Workload, torch.device], Trainer]


def _autocast_loss(workload: Workload, model: Any, batch: Batch) -> Tensor:
    device = next(iter(batch.values())).device
    with torch.autocast(device.type, torch.bfloat16, enabled=workload.bf16):
        return workload.loss(model, batch)


def floor(workload: Workload, device: torch.device) -> Trainer:
    """Forward and backward alone."""
    model = workload.build().to(device)

    def step(batch: Batch) -> ReadLoss:
        loss = _autocast_loss(workload, model, batch)
        loss.backward()
        model.zero_grad()
        return loss.detach().item

    return Trainer(step)


def plain(workload: Workload, device: torch.device, *, compile: bool = False) -> Trainer:
    """For one process."""
    return _torch_loop(workload, workload.build().to(device), compile=compile)


def ddp(workload: Workload, device: torch.device, **options: bool) -> Trainer:
    model = workload.build().to(device)
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if workload.bf16 and device.type == "cuda":  # The others' gradients travel in bf16 too.
        wrapped.register_comm_hook(None, default_hooks.bf16_compress_hook)
    return _torch_loop(workload, wrapped, **options)


def fsdp2(
    workload: Workload, device: torch.device, *, reshard: bool, compile: bool = False
) -> Trainer:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = workload.build().to(device)
    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16 if workload.bf16 else None)
    blocks = [module for module in model.modules() if type(module).__name__ in workload.blocks]
    if compile:
        # Blocks of one class may differ in shape, and past this limit they would run eagerly.
        limit = torch._dynamo.config.recompile_limit
        torch._dynamo.config.recompile_limit = max(limit, len(blocks))
        for block in blocks or [model]:
            block.compile(dynamic=False, options=INDUCTOR)
    for block in blocks:
        fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
    fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    # The policy needs no autocast.
    return _torch_loop(replace(workload, bf16=False), model, regathers=reshard)


def _torch_loop(
    workload: Workload,
    model: nn.Module,
    *,
    zero: bool = False,
    compile: bool = False,
    regathers: bool = True,
) -> Trainer:
    params = [param for param in model.parameters() if param.requires_grad]
    if zero:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer: Any = ZeroRedundancyOptimizer(
            params, torch.optim.AdamW, parameters_as_bucket_view=True, lr=workload.lr, fused=True
        )
        ema = ema_of(optimizer.optim.param_groups[0]["params"])
    else:
        optimizer, ema = torch.optim.AdamW(params, workload.lr, fused=True), ema_of(params)
    forward = torch.compile(model, options=INDUCTOR) if compile else model

    def step(batch: Batch) -> ReadLoss:
        if workload.rows:
            loss = _accumulated(workload, model, batch, regathers)
        else:
            (loss := _autocast_loss(workload, forward, batch)).backward()
        nn.utils.clip_grad_norm_(params, CLIP, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        ema()
        return loss.detach().item

    replicated = isinstance(model, nn.parallel.DistributedDataParallel) and not zero
    copies = dist.get_world_size() if replicated else 1
    return Trainer(step, lambda: ema.distance() / copies)


def _accumulated(workload: Workload, model: Any, batch: Batch, regathers: bool) -> Tensor:
    """DDP reduces once. So does FSDP2, and gathers once, unless it `regathers` to save memory."""
    parts = list(zip(*(tensor.split(workload.rows) for tensor in batch.values()), strict=True))
    total, is_ddp = torch.zeros(()), hasattr(model, "no_sync")
    for number, part in enumerate(parts, 1):
        is_last = number == len(parts)
        if not (is_ddp or regathers):
            model.set_reshard_after_backward(is_last)
            model.set_requires_gradient_sync(is_last)
        with model.no_sync() if is_ddp and not is_last else nullcontext():
            loss = _autocast_loss(workload, model, dict(zip(batch, part, strict=True))) / len(parts)
            loss.backward()
        total = total + loss.detach()
    return total


@dataclass(frozen=True)
class ForeachEMA:
    """A call advances the averages."""

    averages: list[Tensor]
    weights: list[Tensor]

    def __call__(self) -> None:
        _advance_ema(self.averages, self.weights, None)

    def distance(self) -> float:
        return _squared_distance(zip(self.averages, self.weights, strict=True))


def ema_of(params: list[Tensor]) -> ForeachEMA:
    """Each rank averages only the weights that it updates."""
    weights = [p.detach().to_local() if hasattr(p, "to_local") else p.detach() for p in params]
    return ForeachEMA([weight.clone() for weight in weights], weights)


def _squared_distance(pairs: Iterable[tuple[Tensor, Tensor]]) -> float:
    return sum((a - b).square().sum(dtype=torch.float64).item() for a, b in pairs)


def deepspeed(workload: Workload, device: torch.device, *, stage: int) -> Trainer:
    os.environ["DS_ACCELERATOR"] = device.type
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It serves inference alone.
    model = workload.build().to(device)
    params = [param for param in model.parameters() if param.requires_grad]
    # Its default bucket, 500M elements, dwarfs these models. These are funcshard's sizes.
    tuning = {"reduce_bucket_size": 1 << 24 if device.type == "cuda" else 1 << 22}
    config = {
        "train_micro_batch_size_per_gpu": 1,  # Required, but only its reports use it.
        "gradient_clipping": CLIP,
        "bf16": {"enabled": workload.bf16},
        "zero_optimization": {"stage": stage, "overlap_comm": device.type == "cuda", **tuning},
    }
    optimizer = torch.optim.AdamW(params, workload.lr, fused=True)
    with mock.patch.object(F, "linear", F.linear):  # ZeRO-3 replaces it for the whole process.
        engine, zero, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        linear = F.linear
    ema = ema_of(
        zero.fp32_partitioned_groups_flat if stage == 3 else zero.single_partition_of_fp32_groups
    )

    @mock.patch.object(F, "linear", linear)
    def step(batch: Batch) -> ReadLoss:
        loss = workload.loss(engine, batch)
        engine.backward(loss)
        engine.step()
        ema()
        return loss.detach().item

    return Trainer(step, ema.distance)


def funcshard(
    workload: Workload,
    device: torch.device,
    *,
    autodiff: str = "auto",
    compile: bool = False,
    capture: bool = False,
    microbatches: int | str = 1,
    **options: Any,
) -> Trainer:
    model = workload.build()
    options |= {"precision": "bf16" if workload.bf16 else "fp32", "device": device}
    state = fs.init(model, fs.optim.adamw(workload.lr), ema=fs.EMA(DECAY), **options)
    model.to("meta")
    train = fs.train_step(
        workload.loss,
        microbatches=microbatches,
        clip_norm=CLIP,
        autodiff=autodiff,
        compile=compile,
        capture=capture,
    )

    def step(batch: Batch) -> ReadLoss:
        nonlocal state
        state, metrics = train(state, batch)
        return lambda: metrics.loss

    def ema_distance() -> float:
        whole = (fs.gather((state.ema[name], leaf)) for name, leaf in state.trainable.items())
        return _squared_distance(whole) / fs.world_size()

    return Trainer(step, ema_distance, lambda: state)


CONTENDERS: dict[str, Contender] = {
    "floor": floor,
    "plain": plain,
    "ddp": ddp,
    "funcshard-optimizer": partial(funcshard, shard="optimizer"),
    "ddp-zero": partial(ddp, zero=True),
    "funcshard": funcshard,
    "funcshard-autograd": partial(funcshard, autodiff="autograd"),
    "funcshard-collective": partial(funcshard, transport="collective"),
    "funcshard-peer": partial(funcshard, transport="peer"),
    "fsdp2": partial(fsdp2, reshard=False),
    "deepspeed-2": partial(deepspeed, stage=2),
    "funcshard-params": partial(funcshard, shard="params"),
    "funcshard-params-collective": partial(funcshard, shard="params", transport="collective"),
    "funcshard-params-peer": partial(funcshard, shard="params", transport="peer"),
    "fsdp2-reshard": partial(fsdp2, reshard=True),
    "deepspeed-3": partial(deepspeed, stage=3),
    "funcshard-compiled": partial(funcshard, compile=True),
    "ddp-compiled": partial(ddp, compile=True),
    "fsdp2-compiled": partial(fsdp2, reshard=False, compile=True),
    "plain-compiled": partial(plain, compile=True),
}


ALONE = {"plain", "plain-compiled"}
"""Those that do not communicate, and so are for one process."""


def usual_contenders(device: torch.device, nprocs: int) -> list[str]:
    """On GPUs the default transport is the collective one."""
    if nprocs == 1:
        chosen = ALONE | {"floor", "funcshard", "funcshard-autograd", "funcshard-compiled"}
        return [name for name in CONTENDERS if name in chosen]
    left_out = set(ALONE)
    if device.type == "cuda":
        left_out |= {"funcshard-collective", "funcshard-params-collective"}
    pairs = itertools.permutations(range(nprocs), 2)
    if device.type == "cpu" or not all(itertools.starmap(torch.cuda.can_device_access_peer, pairs)):
        left_out |= {"funcshard-peer", "funcshard-params-peer"}
    if importlib.util.find_spec("deepspeed") is None:
        print("DeepSpeed is left out. Install the `bench` extra to include it.")
        left_out |= {"deepspeed-2", "deepspeed-3"}
    return [name for name in CONTENDERS if name not in left_out]
