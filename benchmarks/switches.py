"""Each switch's time over its baseline's, on 2 CPU ranks: `python -m benchmarks.switches`.

The contenders of a measure take turns, and a ratio is the median over the rounds. Those with
SmolLM2 download it. Each measure gets fresh ranks, since the trainers' settings are global.
"""

import argparse
import logging
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import funcshard as fs
from benchmarks.workloads import WORKLOADS

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

Contenders = dict[str, Callable[[], float | None]]
"""The baseline comes first. One that returns seconds has timed itself."""


def accelerate_loop(workload_name: str, folder: str) -> Contenders:
    import accelerate

    from funcshard.integrations.accelerate import sharded

    workload = WORKLOADS[workload_name]
    batch = workload.batch(torch.Generator().manual_seed(fs.rank()))

    def build() -> tuple[nn.Module, torch.optim.Optimizer]:
        model = workload.build()
        return model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4)

    def loop(kind: type) -> Callable[[], None]:
        accelerator = kind(cpu=True)
        model, optimizer = accelerator.prepare(*build())

        def run() -> None:
            with accelerator.accumulate(model):
                accelerator.backward(workload.loss(model, batch))
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()

        return run

    def bare() -> None:
        step(state.latest(), batch)

    state, step = fs.init(*build()), fs.train_step(workload.loss, clip_norm=1, autodiff="autograd")
    stock = accelerate.Accelerator
    return {"bare loop": bare, "funcshard": loop(sharded(stock)), "DDP": loop(stock)}


def dpo(folder: str) -> Contenders:
    import datasets
    import peft
    import transformers
    import trl

    from funcshard.integrations.transformers import sharded

    datasets.disable_progress_bars()
    words = "the quick brown fox jumps over the lazy dog " * 4
    rows = {"prompt": words, "chosen": f"{words}and sleeps", "rejected": f"{words}and runs"}
    data = datasets.Dataset.from_list([rows] * 32)

    def run(kind: type) -> float:
        times = []

        class Laps(transformers.TrainerCallback):
            def on_step_end(self, *_: Any, **__: Any) -> None:
                times.append(time.perf_counter())

        quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
        args = trl.DPOConfig(
            folder, max_steps=4, per_device_train_batch_size=1, use_cpu=True, bf16=False, **quiet
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
        lora = peft.LoraConfig(target_modules="all-linear")
        trainer = kind(model, args=args, train_dataset=data, peft_config=lora, callbacks=[Laps()])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        return min(after - before for before, after in pairwise(times))

    ours = partial(sharded, trl.DPOTrainer, shard="params")
    kinds = {"DDP": trl.DPOTrainer, "params": ours(), "gloo": ours(transport="collective")}
    return {name: partial(run, kind) for name, kind in kinds.items()}


def lightning_ema(folder: str) -> Contenders:
    import lightning
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    from examples.lightning_diffusion import CaptionedBars, LatentDiffusion
    from funcshard.integrations.lightning import Strategy

    batches = list(torch.utils.data.DataLoader(CaptionedBars(range(4 * 60)), 4))
    for package in ("pytorch", "fabric"):
        logging.getLogger(f"lightning.{package}").setLevel(logging.ERROR)

    def run(shard: str | None) -> float:
        times = []
        laps = lightning.pytorch.callbacks.LambdaCallback(
            on_train_batch_start=lambda *_: times.append(time.perf_counter())
        )
        off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
        lightning.Trainer(
            strategy=Strategy(shard=shard) if shard else "ddp",
            accelerator="cpu",
            devices=fs.world_size(),
            plugins=[TorchElasticEnvironment()],  # The default one unsets WORLD_SIZE after a fit.
            gradient_clip_val=1.0,
            max_epochs=1,
            use_distributed_sampler=False,
            callbacks=[laps],
            **dict.fromkeys(off, False),
        ).fit(LatentDiffusion(), torch.utils.data.DataLoader(batches, None))
        return float(np.median(np.diff(times)))

    return {shard or "DDP": partial(run, shard) for shard in (None, "grads", "params")}


def generation(folder: str) -> Contenders:
    import transformers

    load = partial(transformers.AutoModelForCausalLM.from_pretrained, SMOLLM, dtype=torch.float32)
    plain, state = load(), fs.init(load(), trainable=[], shard="params", transport="collective")

    def generate(model: Any) -> None:
        model.generate(torch.arange(9, 25)[None], min_new_tokens=64, max_new_tokens=64)

    def bound() -> None:
        with fs.bind(state) as model:
            generate(model)

    return {"plain": partial(generate, plain), "params": bound}


def many_leaves(folder: str) -> Contenders:
    state = fs.init(nn.Sequential(*(nn.Linear(16, 16) for _ in range(5000))), ema=fs.EMA(0.9))

    folders: list[str] = []

    def save() -> None:
        folders.append(f"{folder}{len(folders)}")
        fs.save(state.latest(), folders[-1])

    def load(donate: bool) -> None:
        fs.load(folders[-1], like=state.latest(), donate=donate)

    return {"save": save, "load": partial(load, False), "load, donate": partial(load, True)}


MEASURES: dict[str, tuple[Callable[[str], Contenders], int]] = {
    "accelerate-gpt2": (partial(accelerate_loop, "gpt2"), 15),
    "accelerate-unet": (partial(accelerate_loop, "unet"), 15),
    "accelerate-small": (partial(accelerate_loop, "small"), 200),
    "dpo": (dpo, 2),
    "lightning-ema": (lightning_ema, 5),
    "generation": (generation, 3),
    "leaves": (many_leaves, 3),
}
"""Each with its number of rounds, after one that warms up."""


def take_turns(name: str, folder: str) -> dict[str, list[float]]:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    fs.init(nn.Linear(1, 1), device="cpu")  # It makes the process group.
    build, rounds = MEASURES[name]
    contenders = build(folder)
    seconds: dict[str, list[float]] = {label: [] for label in contenders}
    for _ in range(1 + rounds):
        for label, run in contenders.items():
            dist.barrier()
            started = time.perf_counter()
            seconds[label].append(run() or time.perf_counter() - started)
    return {label: times[1:] for label, times in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=list(MEASURES))
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    print("| Measure | Contender | ms | Over the first |\n|---|---|--:|--:|")
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as folder:
            ranks = fs.launch(take_turns, name, f"{folder}/out", nprocs=2)
        slowest = {label: np.max([each[label] for each in ranks], axis=0) for label in ranks[0]}
        baseline = next(iter(slowest.values()))
        for label, times in slowest.items():
            numbers = f"{np.median(times) * 1e3:.1f} | {np.median(times / baseline):.2f}"
            print(f"| {name} | {label} | {numbers} |", flush=True)


if __name__ == "__main__":
    main()
