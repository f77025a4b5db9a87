"""Step time of transformers' `Trainer`, sharded and stock, over that of a bare funcshard loop.

A trainer owns its loop, so the bare loop takes its turn between two of the trainer's steps, and
both meet the same noise. Each trainer gets fresh ranks, since accelerate's settings are global.

    python -m benchmarks.trainer [--nprocs 2] [--rounds 20] [--only sharded-grads ddp]
"""

import argparse
import importlib.util
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

import funcshard as fs
from benchmarks.race import WARM_UP
from benchmarks.workloads import gpt2, text

LR, CLIP, ROWS = 1e-4, 1.0, 2


class Contender(NamedTuple):
    shard: str
    """The level of the bare loop, and of the trainer if it is sharded."""
    stock: dict[str, Any] | None = None
    """The arguments of the stock trainer, or `None` for the sharded one."""


def fsdp2(reshard: bool) -> dict[str, Any]:
    return {"fsdp": True, "fsdp_config": {"version": 2, "reshard_after_forward": reshard}}


def deepspeed(stage: int) -> dict[str, Any]:
    automatic = (
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    )
    return {"deepspeed": dict.fromkeys(automatic, "auto") | {"zero_optimization": {"stage": stage}}}


CONTENDERS = {
    "sharded-grads": Contender("grads"),
    "ddp": Contender("grads", {"ddp_find_unused_parameters": False}),
    "fsdp2": Contender("grads", fsdp2(reshard=False)),
    "deepspeed-2": Contender("grads", deepspeed(2)),
    "sharded-params": Contender("params"),
    "fsdp2-reshard": Contender("params", fsdp2(reshard=True)),
    "deepspeed-3": Contender("params", deepspeed(3)),
}


def bare_loop(shard: str, options: argparse.Namespace, ids: torch.Tensor) -> Callable[[], Any]:
    model = gpt2(options.layers, options.width)
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=0)
    state = fs.init(model, optimizer, shard=shard)

    @fs.train_step(microbatches=options.accumulate, clip_norm=CLIP, autodiff="autograd")
    def step(model: Any, ids: torch.Tensor) -> torch.Tensor:
        return model(input_ids=ids, labels=ids).loss

    def advance() -> fs.Metrics:
        nonlocal state
        state, metrics = step(state, ids.repeat(options.accumulate, 1))
        return metrics

    return advance


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    if fs.world_size() > 1:
        dist.barrier()
    return time.perf_counter()


def take_turns(contender: Contender, options: argparse.Namespace) -> tuple[np.ndarray, list[float]]:
    """The seconds of the bare loop and of the trainer in each round, and their mean losses."""
    from transformers import PrinterCallback, Trainer, TrainingArguments

    from funcshard.integrations.transformers import sharded

    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FutureWarning)  # DeepSpeed causes one at every collective.
    # Every microbatch has the same rows, so the two losses fall alike if both train rightly.
    ids = text(torch.Generator().manual_seed(0), (ROWS, 64))["input_ids"]
    advance, times, history = bare_loop(contender.shard, options, ids), [], []
    steps = WARM_UP + options.rounds + 1

    class Timed(Trainer):
        def get_batch_samples(self, *args: Any) -> Any:
            times.append(now())
            history.append(advance())
            times.append(now())
            return super().get_batch_samples(*args)

    kind = sharded(Timed, shard=contender.shard) if contender.stock is None else Timed
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=ROWS,
            gradient_accumulation_steps=options.accumulate,
            learning_rate=LR,
            lr_scheduler_type="constant",
            max_grad_norm=CLIP,
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **contender.stock or {},
        )
        data = [{}] * (steps * ROWS * options.accumulate * fs.world_size())
        model = gpt2(options.layers, options.width)
        trainer = kind(model, args, lambda _: {"input_ids": ids, "labels": ids}, data)
        if args.fsdp and not trainer.is_fsdp_enabled:
            raise RuntimeError("accelerate does not turn FSDP on for this device")
        trainer.remove_callback(PrinterCallback)
        loss = trainer.train().training_loss
    seconds = np.diff(times[:-1]).reshape(-1, 2)[WARM_UP:].T
    return seconds, [float(np.mean([metrics.loss for metrics in history])), loss]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--nprocs", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--accumulate", type=int, default=1, help="batches in a step")
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    options = parser.parse_args(argv)
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
    print("| Trainer | Bare loop | ms | Bare ms | Ratio (quartiles) | Loss | Bare loss |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for name in options.only:
        contender = CONTENDERS[name]
        row = f"| {name} | {contender.shard} |"
        if "deepspeed" in name and importlib.util.find_spec("deepspeed") is None:
            print(f"{row} | | Needs the `bench` extra | | |")
            continue
        try:
            first, *_ = fs.launch(take_turns, contender, options, nprocs=options.nprocs)
        except Exception as error:
            if name.startswith(("sharded", "ddp")):
                raise
            print(f"{row} | | Does not run: {str(error).splitlines()[0]} | | |", flush=True)
            continue
        (bare, own), losses = first
        low, median, high = np.percentile(own / bare, [25, 50, 75])
        row += f" {np.median(own) * 1e3:.0f} | {np.median(bare) * 1e3:.0f} |"
        row += f" {median:.2f} ({low:.2f} to {high:.2f}) | {losses[1]:.4f} | {losses[0]:.4f} |"
        print(row, flush=True)


if __name__ == "__main__":
    main()
