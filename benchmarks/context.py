"""Context parallelism beside FSDP2 with Ulysses: `python -m benchmarks.context`.

The peer checkpoints every block, and splits Wan with diffusers' `enable_parallelism`. For Llama it
has the usual recipe: each rank takes its part of the tokens and labels, and attention trades heads
for tokens. Memory is measured only on GPUs, where the count is exact and the host's is apart.
"""

import argparse
import gc
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.nn.functional import all_to_all_single

import funcshard as fs
from benchmarks import contenders
from benchmarks.workloads import (
    Batch,
    Workload,
    llama_lora,
    next_token_loss,
    recomputing,
    text,
    video_latents,
    video_loss,
    wan_lora,
)

LAYERS, WORDS = 30, 4000
"""The models are as deep as real ones, and have as many words for their width as Llama 3 8B."""
LLAMA = {"hidden_size": 128, "intermediate_size": 448, "vocab_size": WORDS}
LLAMA |= {"num_attention_heads": 8, "num_key_value_heads": 4, "num_hidden_layers": LAYERS}
MULTIPLES = (1, 2, 2.5, 3, 4)


def workload_of(model: str, tokens: int) -> Workload:
    if model == "wan":
        batch = partial(video_latents, rows=1, frames=tokens // 64)
        return Workload(
            partial(wan_lora, LAYERS, 4, 32), batch, video_loss, ("WanTransformerBlock",)
        )
    batch = partial(text, shape=(1, tokens), vocabulary=WORDS)
    return Workload(partial(llama_lora, **LLAMA), batch, next_token_loss, ("LlamaDecoderLayer",))


def _traded(tensor: Tensor, cut: int, join: int) -> Tensor:
    sent = torch.stack(tensor.chunk(fs.world_size(), cut))
    return torch.cat(all_to_all_single(torch.empty_like(sent), sent).unbind(), join)


def _ulysses(module: nn.Module, *tensors: Tensor, **options: Any) -> tuple[Tensor, None]:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    whole = (_traded(each, 1, 2) for each in tensors[:3])
    return _traded(sdpa_attention_forward(module, *whole, None, **options)[0], 1, 2), None


def _loss_of_a_part(model: Any, batch: Batch) -> Tensor:
    ids, ranks = batch["input_ids"], fs.world_size()
    labels = nn.functional.pad(ids[:, 1:], (0, 1), value=-100)
    whole = ids, labels, torch.arange(ids.shape[1], device=ids.device)[None]
    part, labels, positions = (each.chunk(ranks, 1)[fs.rank()] for each in whole)
    counted = {"shift_labels": labels, "num_items_in_batch": (ids.shape[1] - 1) / ranks}
    return model(input_ids=part, position_ids=positions, labels=labels, **counted).loss


def peer(workload: Workload, device: torch.device) -> contenders.Trainer:
    import diffusers
    import transformers

    model, loss = recomputing(workload), workload.loss
    if isinstance(model, diffusers.ModelMixin):
        config = diffusers.ContextParallelConfig(ulysses_degree=fs.world_size())
        cards = max(torch.cuda.device_count(), 1)  # diffusers divides by this.
        with mock.patch("torch.accelerator.device_count", return_value=cards):
            model.enable_parallelism(config=config)
    else:
        transformers.AttentionInterface.register("ulysses", _ulysses)
        model.config._attn_implementation, loss = "ulysses", _loss_of_a_part
    return contenders.fsdp2(replace(workload, build=lambda: model, loss=loss), device, reshard=True)


def ours(workload: Workload, device: torch.device, **options: Any) -> contenders.Trainer:
    options = {"context_parallel": fs.world_size(), "transport": "collective", **options}
    return contenders.funcshard(workload, device, **options)


def _prepared(model: str, tokens: int) -> tuple[Workload, Batch, torch.device]:
    warnings.simplefilter("ignore")
    fs.init(nn.Linear(1, 1))  # It makes the process group, and chooses the GPU.
    device = torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu").device
    workload = workload_of(model, tokens)
    batch = workload.batch(torch.Generator().manual_seed(0))
    return workload, {key: tensor.to(device) for key, tensor in batch.items()}, device


def _peak(work: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated()


def activations(model: str, tokens: int, remat: bool) -> int:
    """What a step adds to the memory that is held between steps."""
    workload, batch, device = _prepared(model, tokens)
    (trainer := ours(workload, device, remat=remat))(batch)
    gc.collect()
    return -torch.cuda.memory_allocated() + _peak(partial(trainer, batch))


def speed(model: str, tokens: int, rounds: int) -> float:
    """The peer's time over ours, as a median over rounds. Both shard and recompute everything."""
    workload, batch, device = _prepared(model, tokens)
    trainers = peer(workload, device), ours(workload, device, shard="params", remat=True)
    seconds = np.zeros((2 + rounds, 2))
    for number, which in np.ndindex(seconds.shape):
        dist.barrier()
        started = time.perf_counter()
        trainers[which](batch)()
        dist.barrier()
        seconds[number, which] = time.perf_counter() - started
    return float(np.median(seconds[2:, 0] / seconds[2:, 1]))


def peers_peak(model: str, tokens: int) -> tuple[int, float]:
    workload, batch, device = _prepared(model, tokens)
    loss = (trainer := peer(workload, device))(batch)()
    return _peak(partial(trainer, batch)), loss


def our_peak(model: str, tokens: int, memory: int) -> tuple[int, float] | None:
    """`None` if nothing fits."""
    workload, batch, device = _prepared(model, tokens)
    try:
        trainer, losses = ours(workload, device, memory=memory), list[float]()
        return _peak(lambda: losses.extend(trainer(batch)() for _ in range(2))), losses[0]
    except (torch.OutOfMemoryError, ValueError) as error:
        if "Nothing fits" not in str(error):
            raise
        return None


def longest(model: str, tokens: int) -> None:
    """The cap is what the peer needs for `tokens`."""
    peaks, losses = zip(*fs.launch(peers_peak, model, tokens, nprocs=2), strict=True)
    for multiple in MULTIPLES:
        ranks = fs.launch(our_peak, model, int(multiple * tokens), max(peaks), nprocs=2)
        if ranks[0] is None:
            print(f"  {multiple} times the peer's tokens do not fit its peak")
            return
        if multiple == 1 and abs(ranks[0][1] / np.mean(losses) - 1) > 1e-4:
            raise SystemExit(f"The first losses differ: {ranks[0][1]} and {np.mean(losses)}.")
        share = max(peak for peak, _ in ranks) / max(peaks)
        print(f"  {multiple} times the peer's tokens take {share:.2f} of its peak", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    measures, cards = ["activations", "time", "longest"], torch.cuda.device_count()
    parser.add_argument("--models", nargs="+", choices=["wan", "llama"], default=["wan", "llama"])
    parser.add_argument("--measures", nargs="+", choices=measures, default=measures)
    parser.add_argument("--tokens", type=int, default=2048, help="a multiple of 256")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for model in options.models:
        print(f"{model}, {options.tokens} tokens", flush=True)
        for remat in (False, True) if "activations" in options.measures and cards >= 2 else ():
            run = partial(fs.launch, activations, model, options.tokens, remat)
            one, *rest = [max(run(nprocs=size)) for size in (1, 2, 4) if size <= cards]
            shares = " and ".join(f"{each / one:.2f}" for each in rest)
            print(f"  activations in groups of 2 and 4 over one rank's, {remat=}: {shares}")
        if "time" in options.measures:
            ratio = fs.launch(speed, model, options.tokens, options.rounds, nprocs=2)[0]
            print(f"  speed over the peer's: {ratio:.2f}", flush=True)
        if "longest" in options.measures and cards >= 2:
            longest(model, options.tokens)


if __name__ == "__main__":
    main()
