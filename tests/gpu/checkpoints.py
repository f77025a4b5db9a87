"""The CUDA case for saving, loading and exporting. It runs on every rank."""

import shutil
import tempfile
from pathlib import Path

import optree
import torch
from safetensors.torch import load_file

import funcshard as fs
from funcshard.distributed.world import connect
from tests.support.plain import assert_identical
from tests.support.saving import alone, assert_same, build, everything, train


def checkpoint(device, options):
    with connect().collective_call("choosing a folder") as coordinator:
        folder = Path(coordinator.exchange(tempfile.mkdtemp() if fs.rank() == 0 else None)[0])
    state = train(build(device=device, **options), 2)
    saved = everything(state)
    fs.save(state, folder / "now")
    fs.export(state, folder / "ema.safetensors", weights="ema")
    saving = fs.save(state, folder / "later", frozen=False, background=True)
    unbroken = everything(train(state, 1))
    saving.wait()

    for name, seed, donate in [("now", 1, False), ("now", 0, True), ("later", 0, False)]:
        state = fs.load(folder / name, like=build(seed, device=device, **options), donate=donate)
        assert_same(state, saved)
        assert_same(train(state, 1), unbroken)

    tensors = optree.tree_map(torch.Tensor.cpu, saved[0])
    expected = tensors["ema"] | tensors["frozen"] | tensors["buffers"]
    exported = load_file(folder / "ema.safetensors")
    assert_identical(exported.pop("twin.weight"), expected["inner.weight"])
    assert_identical(
        exported, {k: t for k, t in expected.items() if k not in ("history", "phases")}
    )
    module = fs.to_module(fs.load(folder / "now", like=state.latest()), weights="ema")
    assert_identical(module.head.weight.detach(), expected["head.weight"])
    with alone() as first:
        if first:
            shutil.rmtree(folder)
