"""What the manual's fragments take for granted, by page: tiny stand-ins for a user's own things."""

import accelerate
import lightning
import torch
import transformers
from torch.utils.data import DataLoader

import funcshard as fs
from tests.support import trainers
from tests.support.device import DEVICE
from tests.support.models import mlp


def pretrained():
    trainers.llama().save_pretrained("pretrained")
    trainers.tokenizer().save_pretrained("pretrained")
    return "pretrained"


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)

    def training_step(self, x):
        return self.net(x).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def switches():
    optimizer = torch.optim.AdamW((model := torch.nn.Linear(4, 1)).parameters())
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.LinearLR(optimizer),
        "loader": DataLoader(torch.randn(16, 4), 4),
        "loss_fn": lambda model, x: model(x).square().mean(),
        "folder": pretrained(),
        "texts": trainers.table(8, "text"),
        "module": Regressor(),
        "batches": DataLoader(torch.randn(16, 4), 4),
    }


def language_model():
    batches = [trainers.collate(trainers.sequences(4, seed)) for seed in range(2)]
    return {"folder": pretrained(), "batches": batches, "tokenizer": trainers.tokenizer()}


GIVEN = {
    "README.md": lambda: {each.__name__: each for each in (accelerate, lightning, transformers)},
    "migration.md": switches,
    "finetuning.md": language_model,
    "clusters.md": lambda: {
        "fs": fs,
        "model": mlp(),
        "device": DEVICE,
        "hosts": 1,
        "gpus_per_host": 2,
    },
}
