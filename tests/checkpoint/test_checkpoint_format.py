"""The stored format. `formats/version-*` were saved on three ranks, and must never change."""

import json
import zlib
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from torch import nn

import funcshard as fs
from funcshard.formats.shards import BLOCK
from tests.support.plain import assert_identical
from tests.support.saving import Holder, assert_same, shards

VERSION_1 = Path(__file__).parent / "formats" / "version-1"
VERSION_2 = VERSION_1.with_name("version-2")

WEIGHT = torch.arange(10.0).view(5, 2)
TENSORS = {
    "trainable": {"weight": WEIGHT, "gain": torch.tensor(1.5)},
    "frozen": {"codes": torch.tensor([3, -4], dtype=torch.int8), "base": torch.ones(4).bfloat16()},
    "buffers": {"table": torch.tensor([1j, 2, 3], dtype=torch.complex128)},
    "opt_state": {
        "weight": {"step": torch.tensor(6), "exp_avg": WEIGHT / 4, "exp_avg_sq": WEIGHT * 2},
        "gain": {"step": torch.tensor(4), "momentum_buffer": torch.tensor(-0.25)},
    },
    "ema": {"weight": -WEIGHT, "gain": torch.tensor(1.25)},
}
PROGRESS = {"step": 9, "updates": 6, "loss_scale": 0.5, "streak": 0, "failures": 1}
PROGRESS |= {"notes": {"": {"length": 3}}, "schedules": {}, "plans": {}, "group_state": ()}


def like(**options):
    model = nn.Module()
    model.weight, model.gain = nn.Parameter(torch.zeros(5, 2)), nn.Parameter(torch.zeros(()))
    model.codes = nn.Parameter(torch.zeros(2, dtype=torch.int8), False)
    model.base = nn.Parameter(torch.ones(4).bfloat16(), False)
    model.register_buffer("table", torch.zeros(1, dtype=torch.complex128))
    model.length = 1
    rules = fs.optim.partition({"gain": fs.optim.sgd(momentum=0.9), "*": fs.optim.adamw()})
    return fs.init(model, rules, ema=fs.EMA(0.9), precision="fp16", **options)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", ["grads", "params"])
def test_version_1_loads(shard):
    state = fs.load(VERSION_1, like=like(shard=shard))
    assert_same(state, (TENSORS, PROGRESS | {"seed": 7}))
    assert fs.read_metadata(VERSION_1) == {"note": "café"}


def described(folder):
    fields = json.loads((folder / "funcshard.json").read_text())
    files = [file.read_bytes().replace(fields["id"].encode(), b"") for file in shards(folder)]
    return fields | {"id": None, "crc32": None}, files


@pytest.mark.ranks(3)
def test_a_save_of_the_same_state_still_gives_the_files_of_version_1(tmp_path):
    state = fs.load(VERSION_1, like=like())
    fs.save(state, tmp_path, frozen="codes", metadata={"note": "café"})
    assert described(tmp_path) == described(VERSION_1)


SHARED = {"milestones": Counter({3: 2}), "best": float("inf"), "lr": (0.5, None)}


@pytest.mark.ranks(1, 3)
def test_version_2_loads():
    parts = {"shared": Holder(), "../teacher": like(), "student": like(shard="params")}
    parts |= {"own": Holder()} if fs.world_size() == 3 else {}
    parts = fs.load(VERSION_2, like=parts)
    assert_same(parts["student"], (TENSORS, PROGRESS | {"seed": 7}))
    assert_same(parts["../teacher"], (TENSORS, PROGRESS | {"seed": 7, "step": 2}))
    assert parts["shared"].value == SHARED
    assert "own" not in parts or parts["own"].value.tolist() == list(range(fs.rank()))
    assert fs.read_metadata(VERSION_2) == {"note": "café"}


def save_version_2(folder):
    state = fs.load(VERSION_1, like=like())
    parts = {"student": state, "shared": Holder(SHARED), "own": Holder(torch.arange(fs.rank()))}
    parts["../teacher"] = state.replace(step=2)
    fs.save(parts, folder, frozen="codes", metadata={"note": "café"})


@pytest.mark.ranks(3)
def test_a_save_of_the_same_parts_still_gives_the_files_of_version_2(tmp_path):
    save_version_2(tmp_path)
    assert described(tmp_path) == described(VERSION_2)


def test_the_checksums_are_those_that_the_manual_defines(tmp_path):
    fs.save(fs.init(nn.Linear(300, 300), fs.optim.sgd()), tmp_path)
    fields = json.loads((tmp_path / "funcshard.json").read_text())
    stated = fields.pop("crc32")
    assert stated == zlib.crc32(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())
    with safe_open(tmp_path / f"funcshard-{fields['id']}-00000.safetensors", "np") as file:
        data = file.get_tensor("trainable/weight").tobytes()
        sums = file.metadata()["trainable/weight"]
    assert BLOCK == 262_144
    assert sums == f"{zlib.crc32(data[:BLOCK]):08x}{zlib.crc32(data[BLOCK:]):08x}"


def test_safetensors_alone_puts_a_tensor_together():
    parts = []
    for path in shards(VERSION_1):
        with safe_open(path, "pt") as file:
            parts.append(file.get_tensor("opt_state/weight.exp_avg"))
    assert [len(part) for part in parts] == [2, 2, 1]
    assert_identical(torch.cat(parts), WEIGHT / 4)
