"""Animate Anyone, stage 2: train only the temporal modules of a frozen video UNet.

A frozen reference network fills feature banks through patched `forward` methods, each rank skips
it at random, and activation checkpointing is on. The networks are tiny and start from random
weights. The data is synthetic but learnable: clips of a coloured blob that drifts.
A UNet's sequence cannot be split over ranks. `long_video.py` splits these clips for a transformer.

    python examples/video_animation.py [--nprocs 2] [--out FOLDER]
    torchrun --nproc-per-node 2 examples/video_animation.py
"""

import argparse
import random
from pathlib import Path
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, UNet2DConditionModel, UNetMotionModel
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import funcshard as fs

SIZE, FRAMES, WIDTH = 8, 3, 16
TRAINABLE = "*.motion_modules.*"

Batch = dict[str, Tensor]


class Clips(Dataset[Batch]):
    """An example's noise comes from its index, so it is the same on any number of ranks."""

    def __init__(self, frames: int = FRAMES) -> None:
        self.times = torch.linspace(0, FRAMES - 1, frames)[:, None]

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> Batch:
        rng = torch.Generator().manual_seed(index)
        start, speed = torch.rand(2, 2, generator=rng)
        x, y = (start * SIZE + self.times * (speed - 0.5)).T[..., None, None]
        grid = torch.arange(SIZE)
        blob = torch.exp(-((grid - x) ** 2 + (grid[:, None] - y) ** 2) / 4)
        video = torch.randn(3, 1, 1, 1, generator=rng).tanh() * blob
        noise = torch.randn(video.shape, generator=rng)
        return {"video": video, "noise": noise, "time": torch.randint(1000, (), generator=rng)}


def write_bank(self: Any, hidden: Tensor, **options: Any) -> Tensor:
    self.bank.append(hidden)
    return type(self).forward(self, hidden, **options)


def read_bank(self: Any, hidden: Tensor, **options: Any) -> Tensor:
    """Each frame attends to itself and to the reference image."""
    banked = [features.repeat_interleave(FRAMES, 0) for features in self.bank]
    options["encoder_hidden_states"] = torch.cat([hidden, *banked], 1)
    return type(self).forward(self, hidden, **options)


class Animator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        sizes: dict[str, Any] = {"block_out_channels": (WIDTH, WIDTH), "norm_num_groups": 4}
        sizes |= {"in_channels": 3, "out_channels": 3, "layers_per_block": 1}
        self.reference = UNet2DConditionModel(
            **sizes,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            cross_attention_dim=3,
            attention_head_dim=2,
        )
        self.unet = UNetMotionModel(
            **sizes,
            down_block_types=("DownBlockMotion", "CrossAttnDownBlockMotion"),
            up_block_types=("CrossAttnUpBlockMotion", "UpBlockMotion"),
            cross_attention_dim=3,
            num_attention_heads=2,
            motion_num_attention_heads=2,
        )
        self.unet.enable_gradient_checkpointing()
        self.scheduler = DDPMScheduler()
        self.banks: list[list[Tensor]] = []
        for name, writer in self.reference.named_modules():
            if name.endswith(".attn1"):
                reader = self.unet.get_submodule(name)
                writer.forward = MethodType(write_bank, writer)
                reader.forward = MethodType(read_bank, reader)
                writer.bank = reader.bank = []
                self.banks.append(writer.bank)

    def forward(self, noisy: Tensor, time: Tensor, image: Tensor, use_reference: bool) -> Tensor:
        for bank in self.banks:  # Not after the call: checkpointing reads them again in backward.
            bank.clear()
        colour = image.mean((2, 3))[:, None]
        if use_reference:
            self.reference(image, torch.zeros_like(time), colour)
        return self.unet(noisy, time, colour.repeat_interleave(FRAMES, 0)).sample


def loss_fn(model: Animator, batch: Batch, use_reference: bool) -> Tensor:
    video, noise, time = batch["video"], batch["noise"], batch["time"]
    noisy = model.scheduler.add_noise(video, noise, time)
    return F.mse_loss(model(noisy, time, video[:, :, 0], use_reference), noise)


def train(steps: int, out: Path) -> None:
    torch.manual_seed(0)
    state = fs.init(Animator(), fs.optim.adamw(5e-3), trainable=TRAINABLE)
    run = fs.RunFolder(out)
    state = run.resume(state)
    if fs.rank() == 0 and state.step:
        print(f"resumed from {run.latest()}")
    step = fs.train_step(loss_fn, clip_norm=1.0)

    clips = Clips()
    sampler = fs.BatchSampler(clips, 8, start=state.step, stop=steps)
    for batch in DataLoader(clips, batch_sampler=sampler, collate_fn=sampler.collate()):
        use_reference = random.Random(f"{state.step} {fs.rank()}").random() > 0.2
        state, metrics = step(state, batch, use_reference)
        if fs.rank() == 0 and (state.step % 10 == 0 or state.step in (1, steps)):
            print(f"step {state.step:4}  loss {metrics.loss:.4f}")
        if state.step % 50 == 0 or state.step == steps:
            run.save(state)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train the temporal modules of a video UNet.")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--out", type=Path, default=Path("out/video"), help="the run folder")
    parser.add_argument("--nprocs", type=int, default=1, help="local ranks to start")
    args = parser.parse_args()
    if args.nprocs == 1:
        train(args.steps, args.out)
    else:
        fs.launch(train, args.steps, args.out, nprocs=args.nprocs)
