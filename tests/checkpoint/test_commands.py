"""`funcshard inspect`, `funcshard export`, and a checkpoint as `weights=`."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import funcshard as fs
from funcshard.__main__ import main
from tests.support.budgets import peak
from tests.support.device import assert_close
from tests.support.models import mlp, mse, regression
from tests.support.pool import run_on


class Odd(nn.Sequential):
    """It has a tie, a wrapper, a scalar, and buffers of both kinds."""

    def __init__(self, seed=0):
        super().__init__(torch.compile(mlp(seed), disable=True), nn.Linear(3, 3), nn.Linear(3, 3))
        self[2].weight, self.scale = self[1].weight, nn.Parameter(torch.tensor(1.0 + seed))
        self.register_buffer("count", torch.tensor([seed, 7]))
        self.register_buffer("cache", torch.ones(2), persistent=False)
        self[1].bias.requires_grad_(False)


def train_and_save(folder):
    run, step = fs.RunFolder(folder), fs.train_step(lambda m, batch: mse(m, batch) * m.scale)
    state = fs.init(Odd(), fs.optim.adamw(0.1), ema=fs.EMA(0.5), shard="params")
    for _ in range(2):
        state, _ = step(state, fs.shard_batch(regression()))
        run.save(state, metadata={"note": "\x1b[31m"})
    for weights in ("params", "ema"):
        fs.export(state, folder / f"{weights}.safetensors", weights=weights)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run_on(3, train_and_save, folder := tmp_path_factory.mktemp("run"))
    return folder


def command(*arguments):
    main(list(map(str, arguments)))


@pytest.mark.parametrize("weights", ["params", "ema"])
def test_an_export_of_a_runs_latest_equals_that_of_its_job(run, weights, tmp_path):
    command("export", run, tmp_path / "out", "--weights", weights)
    expected = load_file(run / f"{weights}.safetensors")
    assert_close(load_file(tmp_path / "out/model.safetensors"), expected, rtol=0, atol=0)
    options = "--weights", weights, "--module", "1", "--trainable", "--dtype", "bf16"
    command("export", run, part := tmp_path / "part.safetensors", *options)
    assert_close(load_file(part), {"weight": expected["1.weight"].bfloat16()}, rtol=0, atol=0)


@pytest.mark.ranks(1, 2)
def test_weights_takes_a_checkpoint(run):
    state = fs.init(model := Odd(1), weights=fs.RunFolder(run).latest(), shard="params")
    found = {key.replace("_orig_mod.", ""): t.clone() for key, t in model.state_dict().items()}
    assert_close(found, load_file(run / "params.safetensors"), rtol=0, atol=0)
    assert state.step == 0


def test_inspect_says_what_it_holds(run, capsys):
    command("inspect", run, "--verify")
    text = capsys.readouterr().out
    assert all(words in text for words in ("saved by 3 ranks", "step 2", "adamw", "ema", "match"))
    assert "\x1b" not in text


@pytest.mark.parametrize("version", ["version-1", "version-2", "extra-state"])
def test_older_checkpoints_open(version, tmp_path, capsys):
    command("inspect", folder := Path(__file__).parent / "formats" / version, "--verify")
    names = [
        line.split("'")[1] for line in capsys.readouterr().out.splitlines() if "State '" in line
    ]
    command("export", folder, tmp_path, "--trainable", *(["--part", names[0]] if names else []))
    assert load_file(tmp_path / "model.safetensors")


def test_a_damaged_or_foreign_folder_gets_an_error_and_no_file(run, tmp_path):
    def refused(message, *arguments):
        with pytest.raises(SystemExit, match=message):
            command(*arguments)
        assert not list(tmp_path.glob("out/*"))

    out, copy = tmp_path / "out", shutil.copytree(fs.RunFolder(run).latest(), tmp_path / "copy")
    refused("no such folder", "inspect", tmp_path / "absent")
    refused("it is a file", "inspect", run / "ema.safetensors")
    refused("no weights 'fast'", "export", copy, out, "--weights", "fast")
    refused("exists", "export", copy, run / "ema.safetensors")
    refused("lies in the checkpoint", "export", copy, copy)
    first, *_, last = sorted(copy.glob("*.safetensors"))
    start = 8 + int.from_bytes((data := first.read_bytes())[:8], "little")
    first.write_bytes(data[:start].ljust(len(data), b"\1"))
    refused("checksum", "export", copy, out)
    refused("checksum", "inspect", copy, "--verify")
    last.unlink()
    refused("lacks", "inspect", copy)
    (copy / "funcshard.json").unlink()
    refused(r"lost its funcshard\.json", "inspect", copy)


@pytest.mark.cpu("the host's memory")
def test_an_export_holds_less_than_one_leaf(tmp_path):
    fs.save(fs.init(nn.Linear(2048, 4096), fs.optim.sgd(0.1)), tmp_path / "saved")
    with peak() as found:
        command("export", tmp_path / "saved", tmp_path, "--dtype", "bf16")
    assert found.bytes < 2048 * 4096


def test_a_trainers_folder_is_not_called_unfinished(tmp_path):
    (tmp_path / "trainer/checkpoint-5/funcshard").mkdir(parents=True)
    (tmp_path / "funcshard.state").touch()
    for folder, message in [("trainer", "Name one of checkpoint-5"), ("", "Accelerate's")]:
        with pytest.raises(SystemExit, match=message):
            command("inspect", tmp_path / folder)
