"""`python -m tests.support.kills FOLDER COUNT`: kill ranks while they save, and load what is left.

The ranks are forked from this process, which has paid for the imports and joins no group.
"""

import itertools
import json
import logging
import os
import random
import signal
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

import optree
import torch
import torch._dynamo  # `DTensor` would import it in every rank.
import torch.distributed as dist
import torch.distributed.tensor

import funcshard as fs
from tests.support.models import mlp
from tests.support.saving import Holder

RANKS = 2


def fresh():
    return fs.init(mlp(sizes=(200, 300, 3)), ema=fs.EMA(0.9))


def has_parts(step):
    """So that each form is saved over itself and over the other."""
    return step % 4 > 1


def parts(step, state):
    if not has_parts(step):
        return state
    return {"state": state, "shared": Holder(step), "own": Holder(fs.rank())}


def tensors(state):
    return optree.tree_leaves((state.trainable, state.ema, state.opt_state))


def save_for_ever(path, overwrite, background, report):
    """Every number in the state is its step, so a mix of two saves shows."""
    run, state = fs.RunFolder(path, keep=1, background=background), fresh()
    first = fs.read_metadata(path if overwrite else run.latest())["step"] + 1
    if not overwrite:
        state = run.resume({"state": state})["state"] if has_parts(first - 1) else run.resume(state)
    for step in itertools.count(first):
        state = state.replace(step=step).clone()
        for leaf in tensors(state):
            (leaf.to_local() if hasattr(leaf, "to_local") else leaf).fill_(step)
        saved, started = parts(step, state), time.monotonic()
        if overwrite:
            fs.save(saved, path, metadata={"step": step}, background=background).wait()
        else:
            run.save(saved, metadata={"step": step}).wait()
        if fs.rank() == 0:
            os.write(report, f"{step} {time.monotonic() - started}\n".encode())


def fork_rank(rank, store, *args):
    if pid := os.fork():
        return pid
    try:
        signal.alarm(60)  # In case this process's parent is ended first.
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
        save_for_ever(*args)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def kill_once(root, number, rng):
    """Returns whether the kill left an unfinished save behind."""
    overwrite, background = number % 2 == 0, number % 4 > 1
    path = root / ("one" if overwrite else "run")
    reader, writer = os.pipe()
    store = root / f"store-{number}"
    pids = [fork_rank(rank, store, path, overwrite, background, writer) for rank in range(RANKS)]
    os.close(writer)
    with open(reader) as reports:
        lines = [reports.readline()]
        time.sleep(rng.uniform(0, 2 * float(lines[0].split()[1])))
        for pid in rng.sample(pids, RANKS):
            os.kill(pid, signal.SIGKILL)
            time.sleep(rng.choice([0, 0.01]))  # The other rank may go on alone for a moment.
        for pid in pids:
            os.waitpid(pid, 0)
        promised = int([*lines, *reports][-1].split()[0])

    step = fs.read_metadata(path if overwrite else fs.RunFolder(path).latest())["step"]
    like = {"state": fresh(), "shared": Holder()} if has_parts(step) else fresh()
    state = fs.load(path, like=like) if overwrite else fs.RunFolder(path).resume(like)
    if has_parts(step):
        state = state["state"]
        assert like["shared"].value == step
    assert state.step == step
    assert state.step in (promised, promised + 1), (state.step, promised)
    assert all((leaf == state.step).all() for leaf in tensors(state))
    files = len(list(path.rglob("funcshard*")))
    assert files <= 2 * (2 * RANKS + 2), "what killed saves leave must not pile up"
    return files > (2 * RANKS + 2 if has_parts(step) else RANKS + 1)


def main(root, count):
    torch.set_num_threads(1)
    logging.getLogger("funcshard").setLevel(logging.ERROR)  # Each resume leaves a part out.
    fs.save(fresh(), root / "one", metadata={"step": 0})
    fs.RunFolder(root / "run").save(fresh(), metadata={"step": 0})
    rng = random.Random(0)
    outcomes = Counter()
    for number in range(3 * count):  # How many kills land inside a save depends on the disk.
        outcomes["unfinished" if kill_once(root, number, rng) else "clean"] += 1
        if number + 1 >= count and outcomes["unfinished"] >= count // 10:
            break
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
