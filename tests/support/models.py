"""Small models and data that several test files use. All ranks build the same."""

import torch
from torch import nn


def mlp(seed=0, sizes=(6, 10, 7, 3)):
    torch.manual_seed(seed)
    layers = []
    for inputs, outputs in zip(sizes, sizes[1:], strict=False):  # noqa: RUF007
        layers += [nn.Linear(inputs, outputs), nn.Tanh()]
    return nn.Sequential(*layers[:-1])


def regression(rows=8, seed=0, inputs=6, outputs=3):
    generator = torch.Generator().manual_seed(seed)
    return {
        "x": torch.randn(rows, inputs, generator=generator),
        "y": torch.randn(rows, outputs, generator=generator),
    }


def mse(model, batch):
    return nn.functional.mse_loss(model(batch["x"]), batch["y"])
