"""LoRA on a Wan transformer, with each clip's tokens split over a group of ranks.

Apart from `context_parallel=` and `like=`, this is an ordinary flow-matching loop. The network is
tiny and starts from random weights, and the clips are those of `video_animation.py`.

    python -m examples.long_video --nprocs 2 [--context-parallel 2] [--memory auto]
    torchrun --nproc-per-node 4 -m examples.long_video --context-parallel 2
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel
from peft import LoraConfig
from torch import Tensor
from torch.utils.data import DataLoader

import funcshard as fs
from examples.video_animation import Batch, Clips


def build() -> WanTransformer3DModel:
    sizes = {"in_channels": 3, "out_channels": 3, "text_dim": 3, "freq_dim": 16, "ffn_dim": 64}
    model = WanTransformer3DModel(
        num_layers=2, num_attention_heads=4, attention_head_dim=12, **sizes
    )
    model.add_adapter(LoraConfig(r=8, target_modules=["to_q", "to_k", "to_v", "proj_out"]))
    return model


def loss_fn(model: WanTransformer3DModel, batch: Batch) -> Tensor:
    """The ranks of a group draw the same noise and times, and get the whole prediction."""
    video = batch["video"]
    noise, time = torch.randn_like(video), torch.rand(len(video), device=video.device)
    noisy = video.lerp(noise, time.view(-1, 1, 1, 1, 1))
    colour = video.mean((2, 3, 4))[:, None]
    return F.mse_loss(model(noisy, 1000 * time, colour).sample, noise - video)


def train(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    size = options.context_parallel or fs.world_size()
    state = fs.init(build(), fs.optim.adamw(1e-2), context_parallel=size, memory=options.memory)
    run = fs.RunFolder(options.out)
    state = run.resume(state)
    if fs.rank() == 0 and state.step:
        print(f"resumed from {run.latest()}")
    step = fs.train_step(loss_fn, clip_norm=1.0)

    clips = Clips(frames=options.frames)
    sampler = fs.BatchSampler(clips, 4, start=state.step, stop=options.steps, like=state)
    for batch in DataLoader(clips, batch_sampler=sampler, collate_fn=sampler.collate()):
        state, metrics = step(state, batch)
        if fs.rank() == 0 and (state.step % 10 == 0 or state.step in (1, options.steps)):
            print(f"step {state.step:4}  loss {metrics.loss:.4f}")
        if state.step % 50 == 0 or state.step == options.steps:
            run.save(state)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a LoRA on clips that ranks share.")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--frames", type=int, default=9)
    parser.add_argument("--context-parallel", type=int, help="ranks to a clip, by default all")
    parser.add_argument("--memory", help="each rank's budget, such as 22GB or auto")
    parser.add_argument("--out", type=Path, default=Path("out/long-video"), help="the run folder")
    parser.add_argument("--nprocs", type=int, default=1, help="local ranks to start")
    args = parser.parse_args()
    if args.nprocs == 1:
        train(args)
    else:
        fs.launch(train, args, nprocs=args.nprocs)
