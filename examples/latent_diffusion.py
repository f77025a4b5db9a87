"""Stable Diffusion: train a UNet in the latent space of a frozen VAE, guided by a frozen CLIP.

Both frozen networks run under `no_grad` inside the trained module. The job uses v-prediction,
fp16, warm-up and a hand-written checkpoint function. The networks are tiny and start from random
weights. The data is synthetic but learnable: a bar whose colour and place the caption gives.

    python examples/latent_diffusion.py [--nprocs 2] [--out FOLDER]
    torchrun --nproc-per-node 2 examples/latent_diffusion.py
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from transformers import CLIPTextConfig, CLIPTextModel

import funcshard as fs

SIZE, WIDTH = 8, 16
TRAINABLE = "unet.*"

Batch = dict[str, Tensor]


class CaptionedBars(Dataset[Batch]):
    """An example's noise comes from its index, so it is the same on any number of ranks."""

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, index: int) -> Batch:
        rng = torch.Generator().manual_seed(index)
        colour, place = index % 3, index % 4
        image = -torch.ones(3, SIZE, SIZE)
        image[colour, 2 * place : 2 * place + 2] = 1
        return {
            "image": image,
            "caption": torch.tensor([colour, 3 + place]),
            "noise": torch.randn(4, SIZE // 2, SIZE // 2, generator=rng),
            "time": torch.randint(1000, (), generator=rng),
        }


class Recompute(torch.autograd.Function):
    """Checkpointing as research code writes it, with the parameters among the arguments."""

    @staticmethod
    def forward(ctx: Any, block: nn.Module, hidden: Tensor, time: Tensor, *params: Tensor) -> Any:
        device = hidden.device.type
        ctx.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        ctx.block, ctx.inputs, ctx.params = block, (hidden, time), params
        return block(hidden, time)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        inputs = [tensor.detach().requires_grad_() for tensor in ctx.inputs]
        with torch.enable_grad(), torch.autocast(*ctx.autocast):
            output = ctx.block(*inputs)
        return None, *torch.autograd.grad(output, [*inputs, *ctx.params], grads)


class Recomputed(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, hidden: Tensor, time: Tensor) -> Tensor:
        return Recompute.apply(self.block, hidden, time, *self.block.parameters())


class LatentDiffusion(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        sizes: dict[str, Any] = {"block_out_channels": (WIDTH, WIDTH), "norm_num_groups": 4}
        self.vae = AutoencoderKL(
            **sizes,
            down_block_types=("DownEncoderBlock2D",) * 2,
            up_block_types=("UpDecoderBlock2D",) * 2,
        )
        text: dict[str, Any] = {"vocab_size": 8, "bos_token_id": 7, "eos_token_id": 7}
        text |= {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 2}
        self.text_encoder = CLIPTextModel(CLIPTextConfig(**text, num_hidden_layers=1))
        self.unet = UNet2DConditionModel(
            **sizes,
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            layers_per_block=1,
            cross_attention_dim=WIDTH,
            attention_head_dim=2,
        )
        for block in [*self.unet.down_blocks, *self.unet.up_blocks]:
            block.resnets = nn.ModuleList(map(Recomputed, block.resnets))
        self.scheduler = DDPMScheduler(prediction_type="v_prediction")

    def forward(self, image: Tensor, caption: Tensor, noise: Tensor, time: Tensor) -> Tensor:
        with torch.no_grad():
            latents = self.vae.encode(image).latent_dist.mode()
            # To unit variance. A pretrained VAE has a `scaling_factor` for this.
            latents = latents / latents.std((1, 2, 3), keepdim=True)
            text = self.text_encoder(caption).last_hidden_state
        predicted = self.unet(self.scheduler.add_noise(latents, noise, time), time, text).sample
        return F.mse_loss(predicted, self.scheduler.get_velocity(latents, noise, time))


def loss_fn(model: LatentDiffusion, batch: Batch) -> Tensor:
    return model(**batch)


def train(steps: int, out: Path, precision: str) -> None:
    torch.manual_seed(0)
    optimizer = fs.optim.adamw(fs.optim.warmup(3e-3, 10))
    state = fs.init(LatentDiffusion(), optimizer, trainable=TRAINABLE, precision=precision)
    run = fs.RunFolder(out)
    state = run.resume(state)
    if fs.rank() == 0 and state.step:
        print(f"resumed from {run.latest()}")
    step = fs.train_step(loss_fn)

    bars = CaptionedBars()
    sampler = fs.BatchSampler(bars, 8, start=state.step, stop=steps)
    for batch in DataLoader(bars, batch_sampler=sampler, collate_fn=sampler.collate()):
        state, metrics = step(state, batch)
        if fs.rank() == 0 and (state.step % 10 == 0 or state.step in (1, steps)):
            print(f"step {state.step:4}  loss {metrics.loss:.4f}  lr {metrics.lr:.1e}")
        if state.step % 50 == 0 or state.step == steps:
            run.save(state)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a text-guided latent diffusion model.")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--precision", choices=["fp16", "bf16", "fp32"], default="fp16")
    parser.add_argument("--out", type=Path, default=Path("out/latent"), help="the run folder")
    parser.add_argument("--nprocs", type=int, default=1, help="local ranks to start")
    args = parser.parse_args()
    if args.nprocs == 1:
        train(args.steps, args.out, args.precision)
    else:
        fs.launch(train, args.steps, args.out, args.precision, nprocs=args.nprocs)
