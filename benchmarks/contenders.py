"""Each trainer, doing the same work: AdamW, clipping and an EMA of the trainable weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import funcshard as fs
from benchmarks.workloads import Batch, Workload

LR, CLIP, DECAY = 1e-4, 1.0, 0.999

Step = Callable[[Batch], float]
"""Trains on this rank's batch, and returns a loss whose mean over ranks is the global one."""


def floor(workload: Workload, device: torch.device) -> Step:
    """Forward and backward alone."""
    model = workload.build().to(device)

    def step(batch: Batch) -> float:
        loss = workload.loss(model, batch)
        loss.backward()
        model.zero_grad()
        return loss.item()

    return step


def ddp(workload: Workload, device: torch.device) -> Step:
    model = workload.build().to(device)
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return _torch_loop(workload, wrapped, lambda param: param.detach())


def fsdp2(workload: Workload, device: torch.device, *, reshard: bool) -> Step:
    from torch.distributed.fsdp import fully_shard

    model = workload.build().to(device)
    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    for module in model.modules():
        if type(module).__name__ in workload.blocks:
            fully_shard(module, mesh=mesh, reshard_after_forward=reshard)
    fully_shard(model, mesh=mesh, reshard_after_forward=False)
    return _torch_loop(workload, model, lambda param: param.detach().to_local())


def _torch_loop(workload: Workload, model: nn.Module, local: Callable[[Any], Tensor]) -> Step:
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(params, LR, fused=True)
    weights = [local(param) for param in params]
    averages = [weight.clone() for weight in weights]
    update_ema = torch.optim.swa_utils.get_ema_multi_avg_fn(DECAY)

    def step(batch: Batch) -> float:
        loss = workload.loss(model, batch)
        loss.backward()
        nn.utils.clip_grad_norm_(params, CLIP, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        update_ema(averages, weights, None)
        return loss.item()

    return step


def funcshard(
    workload: Workload, device: torch.device, *, autodiff: str = "auto", **options: Any
) -> Step:
    state = fs.init(
        workload.build(), fs.optim.adamw(LR), ema=fs.EMA(DECAY), device=device, **options
    )
    train = fs.train_step(workload.loss, clip_norm=CLIP, autodiff=autodiff)

    def step(batch: Batch) -> float:
        nonlocal state
        state, metrics = train(state, batch)
        return metrics.loss

    return step


CONTENDERS: dict[str, Callable[[Workload, torch.device], Step]] = {
    "floor": floor,
    "funcshard": funcshard,
    "funcshard-autograd": partial(funcshard, autodiff="autograd"),
    "funcshard-collective": partial(funcshard, transport="collective"),
    "funcshard-optimizer": partial(funcshard, shard="optimizer"),
    "ddp": ddp,
    "fsdp2": partial(fsdp2, reshard=False),
    "funcshard-params": partial(funcshard, shard="params"),
    "funcshard-params-collective": partial(funcshard, shard="params", transport="collective"),
    "fsdp2-reshard": partial(fsdp2, reshard=True),
}
