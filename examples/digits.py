"""Latent diffusion on scikit-learn's 8x8 digits, sharded over several ranks.

    python examples/digits.py --nprocs 2
    torchrun --nproc-per-node 2 examples/digits.py

An autoencoder trains first and is then frozen. A class-conditional denoiser trains on its latents,
and the moving average of the denoiser's weights draws new digits.
"""

import argparse
import math
import os
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.svm import SVC
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

import funcshard as fs

PIXELS, CLASSES, LATENT, WIDTH = 64, 10, 16, 256
BATCH_SIZE = 256  # Over all ranks.
SAMPLES_PER_CLASS = 50


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.SiLU(), nn.Linear(WIDTH, outputs))


class Denoiser(nn.Module):
    """Predicts the velocity of `cos(angle) * latent + sin(angle) * noise` as the angle grows."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.arange(1.0, 17.0))
        self.time = nn.Linear(16, WIDTH)
        self.label = nn.Embedding(CLASSES, WIDTH)
        self.stem = nn.Linear(LATENT, WIDTH)
        self.blocks = nn.ModuleList(mlp(WIDTH, WIDTH) for _ in range(4))
        self.head = nn.Linear(WIDTH, LATENT)

    def forward(self, noisy: Tensor, angle: Tensor, labels: Tensor) -> Tensor:
        condition = self.time((angle * self.frequencies).cos()) + self.label(labels)
        hidden = self.stem(noisy)
        for block in self.blocks:
            hidden = hidden + block(F.layer_norm(hidden + condition, [WIDTH]))
        return self.head(hidden)


class LatentDiffusion(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # The norm keeps the latents at the scale of the noise that is mixed into them.
        norm = nn.LayerNorm(LATENT, elementwise_affine=False)
        self.encoder = nn.Sequential(mlp(PIXELS, LATENT), norm)
        self.decoder = nn.Sequential(mlp(LATENT, PIXELS), nn.Sigmoid())
        self.denoiser = Denoiser()

    def sample(self, labels: Tensor, steps: int = 50) -> Tensor:
        """DDIM: turn from pure noise, at a right angle, back to a clean latent at angle 0."""
        device, turn = self.denoiser.frequencies.device, math.pi / 2 / steps
        labels, latent = labels.to(device), torch.randn(len(labels), LATENT, device=device)
        for angle in turn * torch.arange(steps, 0, -1, device=device):
            velocity = self.denoiser(latent, angle, labels)
            latent = math.cos(turn) * latent - math.sin(turn) * velocity
        return self.decoder(latent)


@fs.train_step
def autoencoder_step(model: LatentDiffusion, batch: list[Tensor]) -> Tensor:
    images, _ = batch
    latent = model.encoder(images)
    # A little noise teaches the decoder to forgive the sampler's errors.
    return F.mse_loss(model.decoder(latent + 0.1 * torch.randn_like(latent)), images)


@fs.train_step(clip_norm=1.0)
def diffusion_step(model: LatentDiffusion, batch: list[Tensor]) -> Tensor:
    images, labels = batch
    latent = model.encoder(images)  # Frozen leaves get no gradient, so this needs no `no_grad`.
    noise = torch.randn_like(latent)
    angle = torch.rand_like(latent[:, :1]) * math.pi / 2
    noisy = angle.cos() * latent + angle.sin() * noise
    velocity = angle.cos() * noise - angle.sin() * latent
    return F.mse_loss(model.denoiser(noisy, angle, labels), velocity)


def fit(
    state: fs.State, step: Callable, dataset: TensorDataset, steps: int, title: str
) -> tuple[fs.State, list[float]]:
    sampler = fs.BatchSampler(dataset, BATCH_SIZE, start=state.step, stop=state.step + steps)
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=sampler.collate())
    losses = []
    for batch in (bar := tqdm(loader, desc=title, disable=fs.rank() > 0)):
        state, metrics = step(state, batch)
        losses.append(metrics.loss)
        bar.set_postfix(loss=f"{metrics.loss:.4f}", refresh=False)
    return state, losses


def main(steps: int, out: Path) -> None:
    torch.manual_seed(0)
    pixels, targets = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(targets)
    held_out = torch.randperm(len(images)) < len(images) // 5
    dataset = TensorDataset(images[~held_out], labels[~held_out])

    autoencoder = ("encoder.*", "decoder.*")
    optimizer = fs.optim.partition(
        {
            autoencoder: fs.optim.adamw(fs.optim.cosine(5e-3, steps)),
            "denoiser.*": fs.optim.adamw(1e-3),
        }
    )
    state = fs.init(LatentDiffusion(), optimizer, trainable=autoencoder, ema=fs.EMA(0.99))
    state, autoencoder_losses = fit(state, autoencoder_step, dataset, steps, "autoencoder")

    # The autoencoder stays in the module, but no longer has gradients, moments or an EMA.
    state = fs.set_trainable(state, "denoiser.*")
    state, diffusion_losses = fit(state, diffusion_step, dataset, steps, "diffusion")

    wanted = torch.arange(CLASSES).repeat_interleave(SAMPLES_PER_CLASS)
    with fs.bind(state, weights="ema") as model:  # On all ranks, since each holds a part of it.
        samples = model.sample(wanted).cpu()

    if fs.rank() == 0:
        classifier = SVC().fit(*dataset.tensors)
        accuracy = classifier.score(images[held_out], labels[held_out])
        print(state)
        print(f"Classifier accuracy on held-out real digits: {accuracy:.1%}")
        print(f"Samples that it recognises: {classifier.score(samples, wanted):.1%}")
        variety = spread(samples, wanted) / spread(images, labels)
        print(f"Spread within a class, relative to real digits: {variety:.1%}")
        plot(samples, {"autoencoder": autoencoder_losses, "diffusion": diffusion_losses}, out)
        print(f"Wrote {out}")


def spread(images: Tensor, labels: Tensor) -> float:
    """The mean distance between two images of a class. It is 0 if a model draws just one."""
    return sum(F.pdist(images[labels == n]).mean().item() for n in range(CLASSES)) / CLASSES


def plot(samples: Tensor, losses: dict[str, list[float]], out: Path) -> None:
    figure = Figure(figsize=(12, 5), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[3, 2])
    tiles = F.pad(samples.view(CLASSES, -1, 8, 8)[:, :15], [1, 1, 1, 1])
    left.imshow(tiles.transpose(1, 2).reshape(CLASSES * 10, -1), cmap="gray_r", vmin=0, vmax=1)
    left.set(title="EMA samples", xticks=[], yticks=[])
    for title, curve in losses.items():
        right.semilogy(curve, label=title, linewidth=0.7)
    right.set(title="Training loss", xlabel="step")
    right.legend()
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train latent diffusion on 8x8 digits.")
    parser.add_argument("--nprocs", type=int, default=2, help="ranks to start, without torchrun")
    parser.add_argument("--steps", type=int, default=3000, help="steps in each of the two stages")
    parser.add_argument("--out", type=Path, default=Path("out/digits.png"), help="the picture")
    args = parser.parse_args()
    if "RANK" in os.environ or fs.world_size() > 1:  # A launcher has started the ranks already.
        main(args.steps, args.out)
    else:
        fs.launch(main, args.steps, args.out, nprocs=args.nprocs)
