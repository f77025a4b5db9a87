"""Host time of a step, over that of forward and backward alone: `python -m benchmarks.host`.

A GPU waits whenever the host cannot issue work fast enough. This measures the host's part without
a GPU, as the calling thread's CPU time on a Llama that is deep but has almost no arithmetic.
"""

import argparse
import time
from functools import partial

from torch import nn

from benchmarks import contenders
from benchmarks.agreement import strays
from benchmarks.race import WARM_UP, Result, race
from benchmarks.workloads import Workload, llama, llama_lora, next_token_loss, text

RANKS, WIDTH, VOCABULARY = 2, 32, 128
BLOCK = "LlamaDecoderLayer"
JOBS = {"full": llama, "lora": llama_lora}


def workload_of(job: str, blocks: int) -> Workload:
    build = partial(
        JOBS[job],
        num_hidden_layers=blocks,
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_attention_heads=4,
        vocab_size=VOCABULARY,
    )
    batch = partial(text, shape=(1, 8), vocabulary=VOCABULARY)
    return Workload(build, batch, next_token_loss, (BLOCK,))


def is_block(name: str, module: nn.Module) -> bool:
    return type(module).__name__ == BLOCK


def contenders_for(workload: Workload) -> dict[str, contenders.Contender]:
    """A large model has a bucket or more for each block, so this small one is given as many."""
    block = next(
        module for name, module in workload.build().named_modules() if is_block(name, module)
    )
    size = sum(param.numel() for param in block.parameters() if param.requires_grad)
    funcshard = partial(contenders.funcshard, transport="collective", bucket_size=size)
    return {
        "floor": contenders.floor,
        "funcshard-autograd": partial(funcshard, shard="grads", autodiff="autograd"),
        "funcshard-func": partial(funcshard, shard="grads", autodiff="func"),
        # These two show what the buckets' messages cost.
        "funcshard-peer": partial(funcshard, autodiff="autograd", transport="peer"),
        "funcshard-one-round": partial(funcshard, autodiff="autograd", bucket_size=None),
        "fsdp2": contenders.CONTENDERS["fsdp2"],
        "funcshard-params": partial(funcshard, shard="params", units=is_block),
        "fsdp2-reshard": contenders.CONTENDERS["fsdp2-reshard"],
    }


def report(job: str, results: dict[str, Result], options: argparse.Namespace) -> None:
    print(f"\n{job} on {RANKS} x CPU, blocks: {options.blocks}, rounds: {options.rounds}")
    print(f"{'':20}{'host ms':>8}  {'times floor (quartiles)':26}last loss")
    for name, result in results.items():
        print(
            f"{name:20}{result.milliseconds():8.1f}  {result.ratio():26}{result.losses[-1]:9.4f}",
            flush=True,
        )


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--jobs", nargs="+", choices=JOBS, default=list(JOBS), help="full fine-tuning, or LoRA")
    add("--blocks", type=int, default=32, help="the Llama's depth")
    add("--rounds", type=int, default=20, help=f"timed steps of each, after {WARM_UP} to warm up")
    options = parser.parse_args(arguments)
    if min(options.blocks, options.rounds) < 1:
        parser.error("--blocks and --rounds must be at least 1.")
    return options


def main() -> None:
    options, complaints = parse(), []
    for job in dict.fromkeys(options.jobs):
        workload = workload_of(job, options.blocks)
        results = race(
            workload,
            contenders_for(workload),
            rounds=options.rounds,
            nprocs=RANKS,
            device_type="cpu",
            clock=time.thread_time,
        )
        report(job, results, options)
        losses = {name: result.losses for name, result in results.items()}
        complaints += [f"{job}: {complaint}" for complaint in strays(losses, workload.bf16)]
    if complaints:
        print("\nThe losses differ.", *complaints, sep="\n")
    raise SystemExit(bool(complaints))


if __name__ == "__main__":
    main()
