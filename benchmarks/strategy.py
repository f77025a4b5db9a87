"""Lightning's step time with funcshard's strategy and with its own, over a bare funcshard loop's.

A trainer owns its loop, so a callback runs a step of the bare loop between any two of its own, and
both meet the same noise. A trainer's time is a whole turn of its loop, with hooks and logging.

    python -m benchmarks.strategy [--workload gpt2] [--rounds 24] [--accumulate 1] [--device cuda]
"""

import argparse
import importlib.util
import logging
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import lightning
import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, ModelParallelStrategy

import funcshard as fs
from benchmarks.contenders import CLIP
from benchmarks.race import WARM_UP, rank_of
from benchmarks.workloads import WORKLOADS, Batch, Workload
from funcshard.integrations.lightning import Strategy

TARGET = 1.05


def fsdp2() -> ModelParallelStrategy:
    return ModelParallelStrategy(data_parallel_size=fs.world_size(), tensor_parallel_size=1)


CONTENDERS: dict[str, tuple[str, Callable[[], Any]]] = {
    'funcshard, shard="grads"': ("grads", partial(Strategy, shard="grads")),
    "DDP": ("grads", partial(DDPStrategy, gradient_as_bucket_view=True)),
    "FSDP2, no resharding": ("grads", fsdp2),
    "DeepSpeed, stage 2": ("grads", partial(DeepSpeedStrategy, stage=2)),
    'funcshard, shard="params"': ("params", partial(Strategy, shard="params")),
    "FSDP2": ("params", fsdp2),
    "DeepSpeed, stage 3": ("params", partial(DeepSpeedStrategy, stage=3)),
}
"""Each with the shard level of the bare loop that it is set beside."""


def adamw(model: torch.nn.Module, workload: Workload) -> torch.optim.Optimizer:
    params = [param for param in model.parameters() if param.requires_grad]
    # Under mixed precision, Lightning refuses to clip for a fused optimizer.
    return torch.optim.AdamW(params, workload.lr, fused=not workload.bf16)


class Module(lightning.LightningModule):
    def __init__(self, workload: Workload, reshard: bool) -> None:
        super().__init__()
        self.workload, self.reshard, self.model = workload, reshard, workload.build()

    def configure_model(self) -> None:
        if self.device_mesh is None:
            return
        from torch.distributed.fsdp import fully_shard

        mesh = self.device_mesh["data_parallel"]
        for block in self.model.modules():
            if type(block).__name__ in self.workload.blocks:
                fully_shard(block, mesh=mesh, reshard_after_forward=self.reshard)
        fully_shard(self.model, mesh=mesh, reshard_after_forward=False)

    def training_step(self, batch: Batch) -> torch.Tensor:
        self.log("loss", loss := self.workload.loss(self.model, batch), batch_size=1)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return adamw(self.model, self.workload)


class TakeTurns(lightning.Callback):
    """Before each of the trainer's steps, it times the one that has ended, and a bare one."""

    def __init__(self, bare_step: Callable[[], None], device: torch.device) -> None:
        self.bare_step, self.device, self.started = bare_step, device, 0.0
        self.seconds: list[tuple[float, float]] = []

    def lap(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - self.started
        dist.barrier()
        self.started = time.perf_counter()
        return seconds

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx % trainer.accumulate_grad_batches == 0:
            own = self.lap()
            self.bare_step()
            self.seconds.append((own, self.lap()))


def time_one(
    name: str, workload: Workload, device: torch.device, batch: Batch, args: argparse.Namespace
) -> tuple[list[tuple[float, float]], float]:
    """The trainer's and the bare loop's seconds in each round, and the trainer's last loss."""
    (shard, strategy), model = CONTENDERS[name], workload.build()
    precision = "bf16" if workload.bf16 else "fp32"
    state = fs.init(model, adamw(model, workload), shard=shard, precision=precision, device=device)
    step = fs.train_step(workload.loss, clip_norm=CLIP, autodiff="autograd")

    def bare_step() -> None:
        step(state.latest(), fs.Microbatches([batch] * args.accumulate))

    turns = TakeTurns(bare_step, device)
    trainer = lightning.Trainer(
        strategy=strategy(),
        accelerator=device.type,
        devices=fs.world_size(),
        plugins=[TorchElasticEnvironment()],  # The default one unsets WORLD_SIZE after a fit.
        precision="bf16-mixed" if workload.bf16 else "32-true",
        accumulate_grad_batches=args.accumulate,
        gradient_clip_val=CLIP,
        max_epochs=1,
        use_distributed_sampler=False,
        callbacks=[turns],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    batches = [batch] * (args.accumulate * (WARM_UP + args.rounds + 1))
    trainer.fit(Module(workload, shard == "params"), torch.utils.data.DataLoader(batches, None))
    # The first lap ends before any batch.
    return turns.seconds[WARM_UP + 1 :], trainer.callback_metrics["loss"].item()


def time_all(names: list[str], args: argparse.Namespace) -> list[Any]:
    warnings.simplefilter("ignore")
    for package in ("pytorch", "fabric"):
        logging.getLogger(f"lightning.{package}").setLevel(logging.ERROR)
    workload = WORKLOADS[args.workload]
    with rank_of(workload, args.device) as (device, batch):
        return [time_one(name, workload, device, batch, args) for name in names]


def main(args: argparse.Namespace) -> None:
    names = [name for name in CONTENDERS if args.only in name]
    if args.device != "cuda" or not importlib.util.find_spec("deepspeed"):
        names = [name for name in names if "DeepSpeed" not in name]
        print("DeepSpeed is left out. Lightning's strategy for it needs the package and a GPU.\n")
    ranks = fs.launch(time_all, names, args, nprocs=args.nprocs)
    print("| Lightning with | ms | Bare loop, ms | Ratio (quartiles) | Last loss |")
    print("|---|--:|--:|--:|--:|")
    for name, *results in zip(names, *ranks, strict=True):
        seconds, losses = zip(*results, strict=True)
        own, bare = np.max(seconds, axis=0).T
        low, median, high = np.percentile(own / bare, [25, 50, 75])
        missed = f", over the target of {TARGET}" * ("funcshard" in name and bool(median > TARGET))
        times = f"{np.median(own) * 1e3:.0f} | {np.median(bare) * 1e3:.0f}"
        ratio = f"{median:.2f} ({low:.2f} to {high:.2f}){missed}"
        print(f"| {name} | {times} | {ratio} | {np.mean(losses):.4f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Time Lightning's strategies.")
    parser.add_argument("--workload", choices=WORKLOADS, default="gpt2")
    parser.add_argument("--rounds", type=int, default=24)
    parser.add_argument("--accumulate", type=int, default=1, help="batches in a step")
    parser.add_argument("--only", default="", help="the contenders whose names contain this")
    parser.add_argument("--nprocs", type=int, default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    main(parser.parse_args())
