"""Kills, full disks and restarts: the last checkpoint always loads, and no failure is silent."""

import errno
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch

import funcshard as fs
from funcshard.formats.shards import write_shard
from tests.support.pool import run_on
from tests.support.saving import (
    after_each_file_operation,
    alone,
    assert_same,
    build,
    contents,
    everything,
    full_disk,
    meet,
    train,
)


def python(*arguments):
    settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *map(str, arguments)]
    options = {"capture_output": True, "text": True, "timeout": 280}
    return subprocess.run(command, env=os.environ | settings, **options)


@pytest.mark.cpu("its ranks are forks, which CUDA does not survive")
def test_kills_at_random_moments_in_saves(tmp_path, quick):
    result = python("-m", "tests.support.kills", tmp_path, count := 25 if quick else 50)
    assert result.returncode == 0, result.stderr
    outcomes = json.loads(result.stdout)
    assert sum(outcomes.values()) >= count and outcomes["unfinished"] >= count // 10


@pytest.mark.parametrize("overwrite", [True, False])
def test_the_disk_holds_a_whole_checkpoint_after_every_file_operation(overwrite, tmp_path):
    old, new, path = build(), train(build(), 1), tmp_path / "run"
    run = fs.RunFolder(path, keep=1)
    save = (lambda state: fs.save(state, path)) if overwrite else run.save
    seen = []

    def load(operation):
        state = fs.load(path if overwrite else run.latest(), like=old)
        assert_same(state, everything([old, new][state.step]))
        seen.append(f"{operation}:{state.step}")

    save(old)
    with after_each_file_operation(load):
        save(new)
    # The manifest, the shard and their names reach the disk before the commit, and the commit
    # before anything is deleted.
    assert "fsync:0 fsync:0 rename:0 fsync:0 replace:1 fsync:1 unlink:1" in " ".join(seen)
    assert len(contents(path)) == 2


RESTARTED = """
import os, signal, sys, funcshard as fs
from tests.support.saving import build, train

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
run = fs.RunFolder(sys.argv[1], keep=2, background=True)
state = run.resume(build(seed=attempt))
if fs.rank() == 0:
    print(state.step, flush=True)
while state.step < 9:
    state = train(state, 1)
    run.save(state)
    if (attempt, state.step, fs.rank()) in [(0, 3, 1), (1, 6, 0)]:
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_a_run_that_torchrun_restarts_ends_with_the_same_bits(tmp_path):
    (tmp_path / "train.py").write_text(RESTARTED)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    options = ["--nproc-per-node=2", "--max-restarts=2"]
    result = python(*torchrun, *options, tmp_path / "train.py", tmp_path / "run")
    assert result.returncode == 0, result.stderr
    first, second, third = map(int, result.stdout.split())
    assert first == 0 and second in (2, 3) and third in (5, 6)
    unbroken = run_on(2, lambda: everything(train(build(), 9)))[0]
    assert_same(fs.RunFolder(tmp_path / "run").resume(build(5)), unbroken)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(("victim", "room"), [(0, 0), (0, 20_000), (-1, 0), (-1, 20_000)])
def test_a_full_disk_raises_on_all_ranks_and_loses_nothing(victim, room, background, tmp_path):
    state = build(width=100)
    fs.save(state, tmp_path / "old")
    before = contents(tmp_path)
    state = train(state, 1)
    for name in ("old", "new"):
        with (
            full_disk(room if fs.rank() == victim % fs.world_size() else None),
            pytest.raises(OSError, match=f"File too large: '{tmp_path / name}"),
        ):
            fs.save(state, tmp_path / name, background=background).wait()
        with alone() as first:
            assert not first or (contents(tmp_path) == before and os.listdir(tmp_path) == ["old"])
    assert fs.load(tmp_path / "old", like=state).step == 0
    fs.save(state := train(state, 1), tmp_path / "old", background=background)
    assert_same(fs.load(tmp_path / "old", like=state), everything(state))


def failing_on_the_last_rank(error):
    def write(*args):
        write_shard(*args)
        if fs.rank() == fs.world_size() - 1:
            raise error

    return mock.patch("funcshard.checkpoint.folder.write_shard", write)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("call", ["save", "load", "resume"])
def test_a_background_failure_is_raised_by_the_next_call_and_prunes_nothing(call, tmp_path):
    run, state = fs.RunFolder(tmp_path, keep=1, background=True), build()
    run.save(state).wait()
    calls = {
        "save": run.save,
        "resume": run.resume,
        "load": lambda s: fs.load(run.latest(), like=s),
    }
    with failing_on_the_last_rank(OSError(errno.EIO, "Input/output error")):
        saving = run.save(state := train(state, 1))
        state = train(state, 1)
        with pytest.raises(OSError, match="Input/output error"):
            calls[call](state)
    with pytest.raises(OSError, match="background save"):
        saving.wait()
    assert os.listdir(tmp_path) == ["step-00000000"]
    run.save(state).wait()
    assert os.listdir(tmp_path) == ["step-00000002"]


@pytest.mark.ranks(1, 2)
def test_ctrl_c_in_a_save_leaves_the_old_checkpoint(tmp_path):
    fs.save(state := build(), tmp_path)
    before = contents(tmp_path)
    with failing_on_the_last_rank(KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        fs.save(state := train(state, 1), tmp_path)
    meet()
    assert contents(tmp_path) == before
    assert train(state, 1).step == 2


UNHEARD = """
import resource, sys, funcshard as fs
from tests.support.saving import build

resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
fs.save(build(width=100), sys.argv[1], background=True)
print("the end")
"""


def test_a_background_failure_that_nobody_waits_for_fails_the_process(tmp_path):
    result = python("-c", UNHEARD, tmp_path)
    assert (result.returncode, result.stdout) == (1, "the end\n")
    assert "File too large" in result.stderr and not os.listdir(tmp_path)


def test_a_launched_function_does_not_end_before_its_background_save(tmp_path):
    def save_and_return(name, fails):
        def write(*args):
            patch.stop()
            time.sleep(0.2)
            if fails and fs.rank() == 1:
                raise OSError("the disk is gone")
            write_shard(*args)

        patch = mock.patch("funcshard.checkpoint.folder.write_shard", write)
        patch.start()
        fs.save(build(), tmp_path / name, background=True)

    run_on(2, save_and_return, "good", False)
    assert_same(fs.load(tmp_path / "good", like=build(1)), everything(build()))
    with pytest.raises(OSError, match=r"the disk is gone|other ranks did not finish"):
        run_on(2, save_and_return, "bad", True)
    assert os.listdir(tmp_path) == ["good"]


@pytest.mark.ranks(1, 2)
def test_a_place_that_cannot_be_written_raises_and_is_left_alone(tmp_path):
    state = build()
    with alone() as first:
        if first:
            (tmp_path / "notes.txt").write_text("mine")
            (tmp_path / "funcshard.json").write_text('{"my": "settings"}')
    before = contents(tmp_path)
    for path, message in [
        (tmp_path / "notes.txt", "notes.txt is a file"),
        (tmp_path / "notes.txt" / "below", "notes.txt is a file"),
        (tmp_path, "funcshard.json is not a checkpoint's manifest"),
        (tmp_path / ("long" * 100), "File name too long"),
    ]:
        with pytest.raises(OSError, match=message):
            fs.save(state, path)
    refusal = PermissionError(errno.EACCES, "Permission denied")  # Mode bits do not stop root.
    refusing = mock.patch.object(Path, "touch", side_effect=refusal)
    last = fs.rank() == fs.world_size() - 1
    with refusing if last else nullcontext(), pytest.raises(PermissionError):
        fs.save(state, tmp_path / "new")
    meet()
    assert contents(tmp_path) == before
    assert train(state, 1).step == 1


def test_saving_over_a_checkpoint_keeps_other_files_and_clears_killed_saves(tmp_path):
    mine = ["model.safetensors", "funcshard-notes.txt", "samples/funcshard.json"]
    (tmp_path / "samples").mkdir()
    for name in mine:
        (tmp_path / name).write_text(name)
    fs.save(build(), tmp_path)
    (tmp_path / f"funcshard-{'0' * 16}-00007.safetensors.partial").touch()
    (tmp_path / "funcshard.json").write_text("")  # A damaged checkpoint can be replaced too.
    fs.save(state := train(build(), 1), tmp_path)
    files = contents(tmp_path)
    assert [files.pop(name).decode() for name in mine] == mine and len(files) == 2
    assert_same(fs.load(tmp_path, like=build()), everything(state))


@pytest.mark.ranks(2)
def test_ranks_that_do_not_share_a_folder_are_told_so(tmp_path):
    state, own = build(), tmp_path / f"host-{fs.rank()}"
    with pytest.raises(FileNotFoundError, match="on a file system that they share"):
        fs.save(state, own)
    with alone():
        assert not os.listdir(tmp_path)
    for name in ("host-0", "host-1"):
        fs.save(state, tmp_path / name)
    with pytest.raises(ValueError, match="found different checkpoints"):
        fs.load(own, like=state)
    with alone() as first:
        if first:
            shutil.rmtree(tmp_path / "host-1")
    with pytest.raises(FileNotFoundError, match="host-1 is not a checkpoint"):
        fs.load(own, like=state)
    with pytest.raises(ValueError, match="would save different things"):
        fs.save(state, tmp_path, frozen=fs.rank() == 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metadata": {"loss": torch.ones(())}}, "metadata must be JSON"),
        ({"metadata": [1]}, "metadata must be a dict"),
        ({"metadata": {"data": "x" * (64 << 20)}}, "Keep large data out of `metadata`"),
        ({"metadata": {"data": "," * 3_000_000}}, "limit of 3,000,000 values"),
        ({"frozen": "bsae.*"}, "Close names: base"),
        ({"background": "no"}, "background must be True or False"),
        ({"path": ""}, "must name a place"),
        ({"path": "s3://bucket/run"}, "must name a place"),
        ({"path": None}, "must be a str or a Path"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_write_nothing(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((TypeError, ValueError), match=message):
        fs.save(build(), **{"path": "new", **options})
    assert not os.listdir(tmp_path)
