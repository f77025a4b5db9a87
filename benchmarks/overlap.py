"""Exposed communication of a 7B Llama on modelled links: `python -m benchmarks.overlap`.

It is how much longer a step takes than it would if collectives took no time.
"""

import argparse
from dataclasses import replace
from functools import partial
from unittest import mock

import torch

import funcshard as fs
from benchmarks import contenders
from benchmarks.host import BLOCK, is_block
from benchmarks.timeline import Timeline
from benchmarks.workloads import Workload, llama, next_token_loss, text
from funcshard.distributed import layout, transport
from funcshard.step import reduce

SHRINK, TOKENS = 32, 4
"""Each dimension of each weight is this much smaller than a 7B model's."""

_FUNCSHARD = partial(
    contenders.funcshard,
    autodiff="autograd",
    bucket_size=transport.gpu_bucket_size(7 * 10**9) // SHRINK**2,
)
CONTENDERS = {
    "funcshard": _FUNCSHARD,
    "fsdp2": contenders.CONTENDERS["fsdp2"],
    "funcshard-params": partial(_FUNCSHARD, shard="params", units=is_block),
    "fsdp2-reshard": contenders.CONTENDERS["fsdp2-reshard"],
}


def workload_of(blocks: int) -> Workload:
    sizes = {"hidden_size": 4096, "intermediate_size": 11264, "vocab_size": 32768}
    sizes = {name: size // SHRINK for name, size in sizes.items()}
    build = partial(llama, num_hidden_layers=blocks, num_attention_heads=4, **sizes)
    batch = partial(text, shape=(1, TOKENS), vocabulary=sizes["vocab_size"])
    return replace(Workload(build, batch, next_token_loss, (BLOCK,)), bf16=True)


def measure(blocks: int, tokens: int) -> dict[str, tuple[float, float]]:
    """Each contender's seconds for a step, and how many of them are exposed communication."""
    torch.set_num_threads(1)
    workload, results = workload_of(blocks), {}
    batch = workload.batch(torch.Generator().manual_seed(0))
    for name, contender in CONTENDERS.items():
        timeline, seconds = Timeline(SHRINK**2, tokens / TOKENS), []
        with (
            mock.patch.dict(layout.LARGE_LEAF, cpu=layout.LARGE_LEAF["gpu"] // SHRINK**2),
            mock.patch.object(transport, "HEADER", 8),  # As little as it can be shrunk to.
            mock.patch.object(reduce, "HEADER", 8),
            timeline.running(),
        ):
            trainer = contender(workload, torch.device("cpu"))
            for timeline.has_links in (False, True):
                for _ in range(3):  # The last has a step like itself before it.
                    began = timeline.main.time
                    trainer(batch)
                seconds.append(timeline.main.time - began)
        results[name] = seconds[1], seconds[1] - seconds[0]
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--tokens", type=int, nargs="+", default=[4096, 1024], help="of a rank")
    parser.add_argument("--blocks", type=int, default=32)
    options = parser.parse_args()
    print("Milliseconds exposed, and in brackets those of the step.")
    print("| Ranks | Tokens |", " | ".join(CONTENDERS), "|")
    for ranks in options.ranks:
        for tokens in options.tokens:
            results = fs.rehearse(measure, options.blocks, tokens, world_size=ranks)
            cells = (
                f"{exposed * 1e3:.1f} ({step * 1e3:.0f})" for step, exposed in results.values()
            )
            print(f"| {ranks} | {tokens:,} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
