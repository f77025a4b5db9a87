"""A LightningModule shaped like Stable Diffusion's, which knows nothing of funcshard.

It has a frozen autoencoder and text encoder, a hand-written checkpoint function, and an EMA in
buffers that validation swaps in. The networks are tiny and start from random weights. The data is
synthetic but learnable: a bar whose colour and place the caption gives. Run it again to resume.

    python examples/lightning_diffusion.py [--devices 2] [--shard params] [--out FOLDER]
    torchrun --nproc-per-node 2 examples/lightning_diffusion.py --devices 2
"""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import save_model
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from funcshard.integrations.lightning import Strategy

SIZE, WIDTH, TIMES = 8, 16, 100

Batch = dict[str, Tensor]


class CaptionedBars(Dataset[Batch]):
    """An example's noise comes from its index, so it is the same under any strategy."""

    def __init__(self, indices: range) -> None:
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, at: int) -> Batch:
        index = self.indices[at]
        rng, colour, place = torch.Generator().manual_seed(index), index % 3, index % 4
        image = -torch.ones(3, SIZE, SIZE)
        image[colour, 2 * place : 2 * place + 2] = 1
        return {
            "image": image,
            "caption": torch.tensor([colour, 3 + place]),
            "noise": torch.randn(4, SIZE // 2, SIZE // 2, generator=rng),
            "time": torch.randint(TIMES, (), generator=rng),
        }


class Recompute(torch.autograd.Function):
    """Checkpointing as research code writes it, with the parameters among the arguments."""

    @staticmethod
    def forward(ctx: Any, run: Any, hidden: Tensor, context: Tensor, *params: Tensor) -> Any:
        device = hidden.device.type
        ctx.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        ctx.run, ctx.inputs, ctx.params = run, (hidden, context), params
        return run(hidden, context)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        inputs = [tensor.detach().requires_grad_() for tensor in ctx.inputs]
        with torch.enable_grad(), torch.autocast(*ctx.autocast):
            output = ctx.run(*inputs)
        return None, *torch.autograd.grad(output, [*inputs, *ctx.params], grads)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.project = nn.GroupNorm(4, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.conv = nn.Conv2d(WIDTH, WIDTH, 3, padding=1)

    def forward(self, hidden: Tensor, context: Tensor) -> Tensor:
        return Recompute.apply(self.run, hidden, context, *self.parameters())

    def run(self, hidden: Tensor, context: Tensor) -> Tensor:
        return hidden + self.conv(
            F.silu(self.norm(hidden) + self.project(context)[..., None, None])
        )


class Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.time, self.first = nn.Embedding(TIMES, WIDTH), nn.Conv2d(4, WIDTH, 3, padding=1)
        self.blocks, self.last = nn.ModuleList([Block(), Block()]), nn.Conv2d(WIDTH, 4, 1)

    def forward(self, latents: Tensor, time: Tensor, text: Tensor) -> Tensor:
        hidden, context = self.first(latents), self.time(time) + text.mean(1)
        for block in self.blocks:
            hidden = block(hidden, context)
        return self.last(hidden)


class Average(nn.Module):
    """Every rank holds all of it. `Strategy(ema=fs.EMA(decay))` keeps a sharded one."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        super().__init__()
        self.decay = decay
        for number, param in enumerate(model.parameters()):
            self.register_buffer(f"shadow{number}", param.detach().clone())

    @torch.no_grad()
    def update(self, model: nn.Module) -> None:
        for shadow, param in zip(self.buffers(), model.parameters(), strict=True):
            shadow.sub_((1 - self.decay) * (shadow - param))

    @contextmanager
    def swapped_into(self, model: nn.Module) -> Iterator[None]:
        kept = [param.detach().clone() for param in model.parameters()]
        for shadow, param in zip(self.buffers(), model.parameters(), strict=True):
            if param.requires_grad:
                param.data.copy_(shadow)
        try:
            yield
        finally:
            for value, param in zip(kept, model.parameters(), strict=True):
                param.data.copy_(value)


class LatentDiffusion(lightning.LightningModule):
    alphas: Tensor

    def __init__(self, lr: float = 3e-3, decay: float = 0.9) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.autoencoder = nn.Sequential(nn.Conv2d(3, 4, 2, stride=2), nn.GroupNorm(1, 4))
        layer = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, batch_first=True)
        self.text_encoder = nn.Sequential(nn.Embedding(8, WIDTH), layer)
        for frozen in (self.autoencoder, self.text_encoder):
            frozen.eval().requires_grad_(False)
        self.denoiser = Denoiser()
        self.ema = Average(self.denoiser, decay)
        self.register_buffer("alphas", torch.linspace(0.99, 0.01, TIMES))

    def forward(self, image: Tensor, caption: Tensor, noise: Tensor, time: Tensor) -> Tensor:
        with torch.no_grad():
            latents, text = self.autoencoder(image), self.text_encoder(caption)
        alpha = self.alphas[time].view(-1, 1, 1, 1)
        noisy = alpha.sqrt() * latents + (1 - alpha).sqrt() * noise
        return F.mse_loss(self.denoiser(noisy, time, text), noise)

    def training_step(self, batch: Batch) -> Tensor:
        self.log("loss", loss := self(**batch), prog_bar=True)
        return loss

    def on_train_batch_end(self, *_: Any) -> None:
        self.ema.update(self.denoiser)

    def validation_step(self, batch: Batch) -> None:
        self.log("val_loss", self(**batch), sync_dist=True)
        with self.ema.swapped_into(self.denoiser):
            self.log("val_loss_ema", self(**batch), sync_dist=True)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.denoiser.parameters(), self.hparams["lr"])
        warmup = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 5))
        return [optimizer], [{"scheduler": warmup, "interval": "step"}]


def main(args: argparse.Namespace) -> None:
    lightning.seed_everything(0)
    model = LatentDiffusion()
    trainer = lightning.Trainer(
        strategy=Strategy(shard=args.shard),  # In place of strategy="ddp".
        devices=args.devices,
        precision=args.precision,
        max_epochs=args.epochs,
        gradient_clip_val=1.0,
        callbacks=[ModelCheckpoint(args.out, monitor="val_loss_ema", save_last=True)],
        logger=False,
    )
    rows = 8 // args.devices
    train = DataLoader(CaptionedBars(range(args.examples)), rows, shuffle=True)
    held_out = DataLoader(CaptionedBars(range(args.examples, args.examples + 16)), rows)
    trainer.fit(model, train, held_out, ckpt_path="last")

    [scores] = trainer.validate(model, held_out, ckpt_path="best", verbose=False)
    if trainer.is_global_zero:
        print(f"best: {scores}")
        save_model(model.denoiser, str(args.out / "denoiser.safetensors"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train latent diffusion with Lightning.")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--shard", choices=["optimizer", "grads", "params"], default="grads")
    parser.add_argument("--precision", default="32-true", help="as for lightning.Trainer")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--examples", type=int, default=256, help="in an epoch")
    parser.add_argument("--out", type=Path, default=Path("out/lightning"), help="for checkpoints")
    main(parser.parse_args())
