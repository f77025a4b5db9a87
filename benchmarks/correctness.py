"""Which sharded trainers give plain PyTorch's weights, on models as people fine-tune them.

Each trainer takes four steps of AdamW on 2 CPU ranks, with the settings that its manual gives for
unused parameters. The reference is one process on both ranks' batches.
"""

import argparse
import importlib.util
import logging
import os
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import funcshard as fs

RANKS, STEPS, WIDTH = 2, 4, 16
TIMEOUT = timedelta(seconds=15)

CASES = {
    "ordinary": "An ordinary model",
    "frozen": "A frozen first block",
    "unused": "A layer that no rank uses on some steps",
    "layer": "A layer that one rank skips",
    "block": "A block that one rank skips",
    "group": "An optimizer group that is all frozen",
    "read": "A block's weight, read outside its `forward`",
    "checkpoint": "A hand-written checkpoint function",
}

Weights = dict[str, Tensor]


class Recompute(torch.autograd.Function):
    """Checkpointing as diffusion codebases write it, with the parameters among the inputs."""

    @staticmethod
    def forward(context, function, x, *params):
        context.function, context.x, context.params = function, x, params
        return function(x)

    @staticmethod
    def backward(context, grad):
        with torch.enable_grad():
            output = context.function(x := context.x.detach().requires_grad_())
        return None, *torch.autograd.grad(output, [x, *context.params], grad)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.main, self.side = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor, side: bool, recompute: bool) -> Tensor:
        def body(x: Tensor) -> Tensor:
            return (self.main(x) + self.side(x) if side else self.main(x)).tanh()

        return Recompute.apply(body, x, *self.parameters()) if recompute else body(x)


class Model(nn.Module):
    def __init__(self, case: str) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.case, self.blocks = case, nn.ModuleList(Block() for _ in range(3))
        self.blocks[0].requires_grad_(case not in ("frozen", "group"))

    def forward(self, x: Tensor, step: int, rank: int) -> Tensor:
        skips = {"unused": step % 2 == 1, "layer": rank == 1, "block": rank == 1}
        for number, block in enumerate(self.blocks):
            skip = number == 1 and skips.get(self.case, False)
            if not (skip and self.case == "block"):
                x = block(x, not skip, self.case == "checkpoint")
        if self.case == "read":
            x = F.linear(x, self.blocks[0].main.weight)
        return (x - 1).square().mean()


def optimizer_of(model: Model) -> torch.optim.Optimizer:
    """A large `eps`, since Adam's default would hide a gradient that is wrong by a factor."""
    parts = [model.blocks[:1], model.blocks[1:]] if model.case == "group" else [model]
    groups = [{"params": [*part.parameters()]} for part in parts]
    return torch.optim.AdamW(groups, 0.01, eps=1e-3)


def batches(rank: int) -> Iterator[tuple[Tensor, int, int]]:
    generator = torch.Generator().manual_seed(rank)
    return ((torch.randn(4, WIDTH, generator=generator), step, rank) for step in range(STEPS))


def plain(model: Model) -> Weights:
    optimizer = optimizer_of(model)
    for parts in zip(*map(batches, range(RANKS)), strict=True):
        optimizer.zero_grad()
        torch.stack([model(*part) for part in parts]).mean().backward()
        optimizer.step()
    return dict(model.state_dict())


def funcshard(model: Model, shard: str) -> Weights:
    state = fs.init(model, optimizer_of(model), shard=shard, units=Block, device="cpu")
    step = fs.train_step(lambda model, *batch: model(*batch))
    for batch in batches(fs.rank()):
        state, _ = step(state, *batch)
    return fs.gather(state.trainable | state.frozen)


def fsdp2(model: Model, reshard: bool) -> Weights:
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (RANKS,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=reshard)
    if model.case == "layer":
        model.set_reduce_scatter_unused_params(True)
    optimizer = optimizer_of(model)
    for batch in batches(fs.rank()):
        optimizer.zero_grad()
        model(*batch).backward()
        optimizer.step()
    return {name: param.full_tensor().detach() for name, param in model.named_parameters()}


def deepspeed(model: Model, stage: int) -> Weights:
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It serves inference alone.
    zero = {"stage": stage, "reduce_bucket_size": 1 << 16, "ignore_unused_parameters": True}
    if stage == 3:  # Or it would keep these small weights whole, as it does no real model's.
        zero["stage3_param_persistence_threshold"] = 0
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 0,
        "zero_optimization": zero,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer_of(model), config=config)
    for batch in batches(fs.rank()):
        engine.backward(engine(*batch))
        engine.step()
    with deepspeed.zero.GatheredParameters([*model.parameters()]):
        return {name: param.detach().clone() for name, param in model.named_parameters()}


TRAINERS: dict[str, Callable[[Model], Weights]] = {
    "funcshard": lambda model: funcshard(model, "grads"),
    "funcshard-params": lambda model: funcshard(model, "params"),
    "fsdp2": lambda model: fsdp2(model, reshard=False),
    "fsdp2-reshard": lambda model: fsdp2(model, reshard=True),
    "deepspeed-2": lambda model: deepspeed(model, 2),
    "deepspeed-3": lambda model: deepspeed(model, 3),
}


def on_a_rank(trainer: str, case: str) -> Weights:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=TIMEOUT)
    return TRAINERS[trainer](Model(case))


def outcome(trainer: str, case: str) -> str:
    try:
        ranks = fs.launch(on_a_rank, trainer, case, nprocs=RANKS)
    except Exception as error:
        print(f"{trainer}, {case}: {error!r:.300}", file=sys.stderr)
        return "hangs" if "timed out" in str(error).lower() else "crashes"
    expected = plain(Model(case))
    gap = max((found[name] - expected[name]).abs().max() for found in ranks for name in expected)
    print(f"{trainer}, {case}: off by {gap:.1e}", file=sys.stderr)
    return "matches" if gap < 1e-5 else "differs silently"


def main() -> None:
    installed = [
        t for t in TRAINERS if "deepspeed" not in t or importlib.util.find_spec("deepspeed")
    ]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=installed)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    print(f"| Case | {' | '.join(options.trainers)} |\n|---{'|---' * len(options.trainers)}|")
    for case in options.cases:
        cells = [outcome(trainer, case) for trainer in options.trainers]
        print(f"| {CASES[case]} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
