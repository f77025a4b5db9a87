"""PIDM: draw the subject of one image in the pose of another.

The appearance encoder is a whole UNet of which only the way down runs, so well over a hundred
parameters are never used. The job uses clipping, fp16 with a chosen loss scale, a sharded EMA and
periodic saves, and casts nothing by hand. The networks are tiny. The data is synthetic but
learnable: the subject is a coloured blob, and its pose is a heat map of where it is.
Run it again with more steps, or after a kill, and it goes on from its last checkpoint.

    python examples/pose_diffusion.py [--nprocs 2] [--out FOLDER]
    torchrun --nproc-per-node 2 examples/pose_diffusion.py
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, UNet2DConditionModel, UNet2DModel
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import funcshard as fs

SIZE, WIDTH = 8, 16
PRECISION = fs.Precision(torch.float16, loss_scale=1024)

Batch = dict[str, Tensor]


class Poses(Dataset[Batch]):
    """An example's noise comes from its index, so it is the same on any number of ranks."""

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> Batch:
        rng = torch.Generator().manual_seed(index)
        x, y = SIZE * torch.rand(2, 2, 1, 1, 1, generator=rng)
        grid = torch.arange(SIZE)
        before, after = torch.exp(-((grid - x) ** 2 + (grid[:, None] - y) ** 2) / 4)
        colour = torch.randn(3, 1, 1, generator=rng).tanh()
        return {
            "source": colour * before,
            "pose": after,
            "target": colour * after,
            "noise": torch.randn(3, SIZE, SIZE, generator=rng),
            "time": torch.randint(1000, (), generator=rng),
        }


class PoseDiffusion(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        sizes: dict[str, Any] = {"block_out_channels": (WIDTH, WIDTH), "norm_num_groups": 4}
        sizes |= {"out_channels": 3, "layers_per_block": 1}
        self.encoder = UNet2DModel(
            **sizes, down_block_types=("DownBlock2D",) * 2, up_block_types=("AttnUpBlock2D",) * 2
        )
        self.unet = UNet2DConditionModel(
            **sizes,
            in_channels=4,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            cross_attention_dim=WIDTH,
            attention_head_dim=2,
        )
        self.scheduler = DDPMScheduler()

    def forward(self, noisy: Tensor, time: Tensor, source: Tensor, pose: Tensor) -> Tensor:
        features = self.encoder.conv_in(source)
        for block in self.encoder.down_blocks:
            features, _ = block(features, source.new_zeros(len(source), 4 * WIDTH))
        return self.unet(torch.cat([noisy, pose], 1), time, features.flatten(2).mT).sample


def loss_fn(model: PoseDiffusion, batch: Batch) -> Tensor:
    noisy = model.scheduler.add_noise(batch["target"], batch["noise"], batch["time"])
    return F.mse_loss(model(noisy, batch["time"], batch["source"], batch["pose"]), batch["noise"])


def ema_after(warmup: int) -> fs.EMA:
    """The average follows the weights exactly until warm-up ends."""
    return fs.EMA(lambda updates: 0.0 if updates < warmup else 0.9999)


def train(steps: int, out: Path, save_every: int) -> None:
    torch.manual_seed(0)
    optimizer = fs.optim.adamw(fs.optim.warmup(3e-3, 10))
    run = fs.RunFolder(out, keep=2)
    state = run.resume(fs.init(PoseDiffusion(), optimizer, ema=ema_after(10), precision=PRECISION))
    step = fs.train_step(loss_fn, clip_norm=1.0)

    poses = Poses()
    sampler = fs.BatchSampler(poses, 8, start=state.step, stop=steps)
    for batch in DataLoader(poses, batch_sampler=sampler, collate_fn=sampler.collate()):
        state, metrics = step(state, batch)
        if fs.rank() == 0 and (state.step % 10 == 0 or state.step in (1, steps)):
            print(f"step {state.step:4}  loss {metrics.loss:.4f}  unused {len(metrics.unused)}")
        if state.step % save_every == 0 or state.step == steps:
            run.save(state)
    fs.export(state, out / "unet", module="unet", weights="ema")
    if fs.rank() == 0:
        print(f"Wrote the averaged UNet of step {state.step} to {out / 'unet'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a pose-guided diffusion model.")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--out", type=Path, default=Path("out/pose"), help="the run folder")
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS")
    parser.add_argument("--nprocs", type=int, default=1, help="local ranks to start")
    args = parser.parse_args()
    if args.save_every < 1:
        parser.error("--save-every must be at least 1")
    if args.nprocs == 1:
        train(args.steps, args.out, args.save_every)
    else:
        fs.launch(train, args.steps, args.out, args.save_every, nprocs=args.nprocs)
