"""The wheel, and training a Lightning module."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import funcshard as fs
from tests.models import mlp, regression
from tests.plain import Plain, adamw_pair

ROOT = Path(__file__).parents[1]


def python(*arguments, cwd):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, *arguments]
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_wheel_holds_the_whole_package_and_nothing_else(tmp_path):
    for name in ("funcshard", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    python("-c", "from setuptools import build_meta; build_meta.build_wheel('dist')", cwd=tmp_path)
    (wheel,) = (tmp_path / "dist").iterdir()
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = (path for path in (tmp_path / "funcshard").rglob("*") if path.is_file())
    assert packed == {str(path.relative_to(tmp_path)) for path in files}
    assert "funcshard/py.typed" in packed


def lightning_module():
    import lightning

    class Regressor(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, batch, batch_idx):
            errors = self.net(batch["x"]) - batch["y"] + torch.zeros(3, device=self.device)
            loss = errors.square().mean()
            self.log("train_loss", loss, prog_bar=True)
            self.log_dict({"mae": errors.abs().mean(), "batch": batch_idx})
            return loss

    return Regressor()


def lightning_loss(model, batch, batch_idx):
    logs = {}
    model.log = lambda name, value, **_: logs.update({name: value})
    return model.training_step(batch, batch_idx), logs


@pytest.mark.ranks(2)
def test_a_lightning_module_trains_through_its_own_training_step():
    rule, optimizer = adamw_pair()
    plain = Plain(lightning_module(), optimizer)
    state = fs.init(lightning_module(), rule)
    step = fs.train_step(lightning_loss, microbatches=2)
    for number in range(3):
        batch = regression(9, seed=number)
        state, metrics = step(state, fs.shard_batch(batch), number)
        loss, logs = lightning_loss(plain.model, batch, number)
        plain.step(loss)
        expected = {"train_loss": loss.item(), "mae": logs["mae"].item(), "batch": number}
        assert metrics.aux == pytest.approx(expected)
    plain.check(state)
