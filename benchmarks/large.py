"""LoRA on a 1B-parameter base that no rank holds whole: `python -m benchmarks.large`."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

import funcshard as fs
from benchmarks import resident
from benchmarks.workloads import next_token_loss, text


def blank_llama(layers: int) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_key_value_heads": 4}
    config = LlamaConfig(**sizes, num_hidden_layers=layers, use_cache=False)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def write_base(folder: Path, layers: int) -> int:
    """Random weights in indexed files, a layer at a time. Returns their size in bytes."""
    leaves = dict(blank_llama(layers).named_parameters())
    files = {name: "-".join(name.split(".")[:3]) + ".safetensors" for name in leaves}
    torch.manual_seed(0)
    for file in sorted(set(files.values())):
        blanks = {
            n: torch.ones_like(t, device="cpu") for n, t in leaves.items() if files[n] == file
        }
        tensors = {n: t.uniform_(-0.03, 0.03) if t.ndim == 2 else t for n, t in blanks.items()}
        save_file(tensors, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return sum(leaf.nbytes for leaf in leaves.values())


def train(folder: str, layers: int, transport: str, steps: int) -> tuple[list[int], list[float]]:
    """This rank's memory before loading, its peaks in loading and in training, and the losses."""
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(blank_llama(layers), LoraConfig(target_modules=["q_proj", "v_proj"]))
    idle = resident.reset_peak()
    options = {"shard": "params", "transport": transport, "precision": "bf16", "device": "cpu"}
    state = fs.init(model, fs.optim.adamw(1e-3), weights=folder, **options)
    loading = resident.peak()

    resident.reset_peak()
    step, losses = fs.train_step(next_token_loss, clip_norm=1.0), []
    batch = text(torch.Generator().manual_seed(fs.rank()), (1, 8))
    for _ in range(steps):
        state, metrics = step(state, batch)
        losses.append(metrics.loss)
    training = resident.peak()
    torch.distributed.barrier()  # A rank that left would hand its share of pages to the others.
    return [idle, loading, training], losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nprocs", type=int, default=4)
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--transport", nargs="+", default=["peer", "collective"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        size = write_base(Path(folder), args.layers)
        print(f"The base has {size / 2e9:.2f}B parameters: {size / 1e6:.0f} MB in bf16.")
        for transport in args.transport:
            results = fs.launch(
                train, folder, args.layers, transport, args.steps, nprocs=args.nprocs
            )
            print(f"{transport}: losses", *(f"{loss:.3f}" for loss in results[0][1]))
            for rank, ((idle, loading, training), _) in enumerate(results):
                peak = max(loading, training)
                print(
                    f"  rank {rank}: peak {loading / 1e6:.0f} MB loading and {training / 1e6:.0f} "
                    f"training, of which Python and its libraries take {idle / 1e6:.0f}: "
                    f"{peak / size:.0%} of the model, or {(peak - idle) / size:.0%} without those",
                    flush=True,
                )


if __name__ == "__main__":
    main()
