"""Checkpoints of several parts: resuming, ranks, and failures that must lose nothing."""

import os
import signal
import threading
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.functional import softplus
from torch.optim import lr_scheduler as lr
from torch.optim.swa_utils import SWALR
from torch.utils.data import DistributedSampler, IterableDataset, RandomSampler, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import RandomSampler as StatefulSampler

import funcshard as fs
from funcshard.formats.shards import write_shard
from tests.support.capture import logged
from tests.support.device import DEVICE
from tests.support.models import mlp, mse, regression
from tests.support.plain import Plain, adamw_pair, assert_identical
from tests.support.pool import run_on
from tests.support.saving import (
    Holder,
    after_each_file_operation,
    alone,
    assert_same,
    contents,
    edit_manifest,
    everything,
    meet,
    shards,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|worker processes|lr_scheduler.step)")


def small(seed=0, step=0, **options):
    state = fs.init(mlp(seed, (6, 3)), **options)
    return state.replace(step=step).clone() if step else state


def seeded():
    return torch.Generator().manual_seed(1)


def critic_loss(critic, batch, generator):
    return (softplus(critic(generator(batch["x"]))) + softplus(-critic(batch["y"]))).mean()


def generator_loss(generator, batch, critic, scale):
    return scale * softplus(-critic(generator(batch["x"]))).mean()


def gan(seed):
    """The scheduler's rate scales a loss, so a wrong one shows in the weights."""
    rows = regression(14)
    data = [{"x": x, "y": y} for x, y in zip(rows["x"], rows["y"], strict=True)]
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=1.0)
    return {
        "scheduler": lr.MultiStepLR(optimizer, [1, 3], 0.5),
        "g": mlp(seed, (6, 3)),
        "loader": StatefulDataLoader(data, 5, sampler=StatefulSampler(data, generator=seeded())),
        "d": mlp(seed + 1, (3, 4, 1)),
        "optimizer": optimizer,
    }


def batches(parts, count):
    """Over as many epochs as it takes."""
    while True:
        for batch in parts["loader"]:
            yield batch, parts["optimizer"].param_groups[0]["lr"]
            parts["scheduler"].step()
            if not (count := count - 1):
                return


def train_gan(path, seed, shard, background):
    parts, run = gan(seed), fs.RunFolder(path, keep=1, background=background)
    parts |= {name: fs.init(parts[name], adamw_pair()[0], shard=shard) for name in "gd"}
    resumed = run.resume(parts)
    assert list(resumed) == list(parts) and resumed["loader"] is parts["loader"]
    g, d = resumed["g"], resumed["d"]
    for batch, scale in batches(parts, 2):
        d, _ = fs.train_step(critic_loss)(d, fs.shard_batch(batch), g)
        g, _ = fs.train_step(generator_loss)(g, fs.shard_batch(batch), d, scale)
    run.save(parts | {"g": g, "d": d}, metadata={"seed": seed}).wait()


def test_a_gan_that_resumes_at_other_world_sizes_equals_an_unbroken_plain_run(tmp_path):
    legs = [(2, "params", True), (3, "grads", False), (1, "grads", True), (3, "params", False)]
    for seed, (ranks, shard, background) in enumerate(legs):
        run_on(ranks, train_gan, tmp_path, seed, shard, background)
    parts = gan(0)
    plain = {name: Plain(parts[name], adamw_pair()[1]) for name in "gd"}
    g, d = plain.values()
    for batch, scale in batches(parts, 8):
        d.step(critic_loss(d.model, batch, g.model))
        g.step(generator_loss(g.model, batch, d.model, scale))
    assert os.listdir(tmp_path) == ["step-00000008"]
    latest = fs.RunFolder(tmp_path).latest()
    assert fs.read_metadata(latest) == {"seed": 3}
    for name, expected in plain.items():
        expected.check(fs.load(latest, like={name: fs.init(parts[name])})[name])


def schedulers():
    from transformers import get_scheduler

    def pair(o):
        return [lr.LinearLR(o, total_iters=2), lr.MultiStepLR(o, [1, 4])]

    makers = [
        lambda o: lr.LambdaLR(o, lambda step: 0.9**step),
        lambda o: lr.MultiplicativeLR(o, lambda step: 0.9),
        lambda o: lr.StepLR(o, 2),
        lambda o: lr.MultiStepLR(o, [2, 5, 5]),
        lambda o: lr.ConstantLR(o),
        lambda o: lr.LinearLR(o),
        lambda o: lr.ExponentialLR(o, 0.9),
        lambda o: lr.PolynomialLR(o),
        lambda o: lr.CosineAnnealingLR(o, 5),
        lambda o: lr.CosineAnnealingWarmRestarts(o, 2, 2),
        lambda o: lr.CyclicLR(o, 0.1, 1, 2, mode="exp_range", gamma=0.9),
        lambda o: lr.OneCycleLR(o, 1, 10),
        lambda o: lr.ReduceLROnPlateau(o, patience=3),
        lambda o: lr.SequentialLR(o, pair(o), [2]),
        lambda o: lr.ChainedScheduler(pair(o)),
        lambda o: SWALR(o, 0.1, 5),
        lambda o: get_scheduler("cosine", o, 2, 10),
        lambda o: get_scheduler("inverse_sqrt", o, 2, 10),
    ]
    optimizers = [torch.optim.SGD([torch.zeros(1)], 1.0, 0.9) for _ in makers]
    return [make(o) for make, o in zip(makers, optimizers, strict=True)]


def test_every_scheduler_goes_on_as_if_unbroken(tmp_path):
    def rates(each, steps):
        for _ in range(steps):
            for one in each:
                one.step(*[1.0] * isinstance(one, lr.ReduceLROnPlateau))
                yield one.optimizer.param_groups[0]["lr"]

    def parts(each):
        return {str(n): part for n, part in enumerate([*each, *(s.optimizer for s in each)])}

    old, new = schedulers(), schedulers()
    assert set(lr.__all__) - {type(one).__name__ for one in old} == {"LRScheduler"}
    list(rates(old, 3))
    fs.save(parts(old), tmp_path)
    fs.load(tmp_path, like=parts(new))
    assert list(rates(new, 5)) == list(rates(old, 5))


class Stream(IterableDataset):
    """Each rank and worker has its own numbers."""

    def __init__(self):
        self.at, self.rank = 0, fs.rank()

    def __iter__(self):
        worker = get_worker_info()
        while self.at < 6 + self.rank:
            self.at += 1
            yield self.at + 100 * self.rank + 10 * (worker.id if worker else 0)
        self.at = 0

    def state_dict(self):
        return {"at": self.at, "rank": self.rank}

    def load_state_dict(self, state_dict):
        vars(self).update(state_dict)


DATA = list(range(12))
LOADERS = {
    "shuffled": lambda **o: StatefulDataLoader(DATA, 2, shuffle=True, generator=seeded(), **o),
    "stream": lambda **o: StatefulDataLoader(Stream(), 2, **o),
    # Only a fresh generator gives its order again, so a load must not draw from it.
    "replayed": lambda **o: StatefulDataLoader(
        DATA, 2, sampler=RandomSampler(DATA, generator=seeded()), **o
    ),
    "by step": lambda **o: StatefulDataLoader(DATA, batch_sampler=fs.BatchSampler(DATA, 4), **o),
}


@pytest.mark.parametrize(("ranks", "workers"), [(1, 2), (2, 0)])
def test_a_stateful_loader_goes_on_with_its_next_batch(ranks, workers, tmp_path):
    def check():
        old, new = ({n: make(num_workers=workers) for n, make in LOADERS.items()} for _ in "ab")
        running = {name: iter(loader) for name, loader in old.items()}
        for batches in [*running.values()] * 2:
            next(batches)
        saving = fs.save(old, tmp_path, background=True)
        expected = {name: list(batches) for name, batches in running.items()}
        saving.wait()
        with logged() as messages:
            fs.load(tmp_path, like=new)
        warned = [message.split("'")[1] for message in messages]
        assert fs.rank() or warned == ["shuffled", "replayed"][bool(workers) :]
        assert_identical({name: list(loader) for name, loader in new.items()}, expected)

    run_on(ranks, check)


def test_what_belongs_to_a_rank_is_refused_at_another_world_size(tmp_path):
    def parts():
        sampler = DistributedSampler(DATA, fs.world_size(), fs.rank(), shuffle=False)
        return {
            "model": small(),
            "own": Holder("x" * fs.rank()),
            "split": StatefulDataLoader(DATA, 2, sampler=sampler, generator=seeded()),
            "sliced": StatefulDataLoader(DATA[fs.rank() :: fs.world_size()], generator=seeded()),
            "global": StatefulDataLoader(DATA, generator=seeded()),
        }

    def load(folder, refused, warned):
        like = parts()
        for name, cause in refused.items():
            with pytest.raises(ValueError, match=f"{cause}.*Leave '{name}' out"):
                fs.RunFolder(folder).resume({"model": like["model"], name: like.pop(name)})
        with logged() as messages:
            fs.RunFolder(folder).resume(like)
        if fs.rank() == 0:
            assert "resumes without" in messages[0] and len(messages) == 1 + len(warned)
            assert all(w in m for w, m in zip(warned, messages[1:], strict=True))

    for ranks in (1, 2):
        run_on(ranks, lambda n: fs.RunFolder(tmp_path / str(n)).save(parts()).wait(), ranks)
    refused = {"own": "has its own", "split": "has its own", "sliced": "had 6 examples"}
    run_on(1, load, tmp_path / "2", refused, ["same global batches"])
    refused = {"own": "by rank now", "split": "divides the data", "sliced": "had 12 examples"}
    run_on(2, load, tmp_path / "1", refused, ["same global batches"])


@pytest.mark.ranks(2)
def test_any_name_is_safe_and_a_module_comes_back_whole(tmp_path):
    names = ["../up", "/abs", "", "a\0\n", "A", "a", "é\udc80", "funcshard.json", "x" * 999]
    old, new = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    old(regression()["y"] + fs.rank())
    versions = []
    new.register_load_state_dict_pre_hook(lambda *args: versions.append(args[3]))
    fs.save({name: Holder(name) for name in names} | {"norm": old}, tmp_path / "in")
    loaded = fs.load(tmp_path / "in", like={name: Holder() for name in names} | {"norm": new})
    assert [loaded[name].value for name in names] == names and versions == [{"version": 2}]
    assert_identical(new.state_dict(), old.state_dict())
    assert os.listdir(tmp_path) == ["in"] and len(os.listdir(tmp_path / "in")) == len(names) + 3


@pytest.mark.ranks(2)
def test_parts_that_cannot_be_saved_are_refused_on_all_ranks_with_nothing_written(tmp_path):
    state, last = fs.init(model := mlp()), fs.rank() == 1
    odd = Holder([1, {"f": len if last else 0}])
    for parts, message in [
        ({"x": odd}, r"parts\['x'\].state_dict\(\)\['value'\]\[1\]\['f'\] is a builtin_f"),
        ({"x": 3 if last else Holder()}, "'x' is a int, which is neither"),
        ({"x": fs.BatchSampler(4, 2)}, "start=state.step"),
        ({1: Holder()}, "must be a str"),
        ({"x": Holder()} if last else {}, "different parts"),
        ({"x": model[0]}, "State holds all"),
        (dict.fromkeys(map(str, range(100_000))), "limit is 100,000 parts"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            fs.save({"model": state} | parts, tmp_path / "new", background=True)
    with pytest.raises(ValueError, match="empty"):
        fs.save({}, tmp_path / "new")
    with pytest.raises(ValueError, match="none of these parts is a State"):
        fs.RunFolder(tmp_path).save({"x": Holder()})
    with pytest.raises(ValueError, match="matches no parameter"):
        fs.save({"a": state, "b": small()}, tmp_path / "new", frozen="9.*")
    assert not os.listdir(tmp_path)
    meet()
    fs.save({"a": state, "b": small()}, tmp_path / "new", frozen="4.*")


def test_a_like_of_the_wrong_form_is_told_the_right_one(tmp_path):
    fs.save(state := small(), tmp_path / "one")
    fs.save({"x": Holder(), "a": state, "b": state}, tmp_path / "parts")
    for folder, like, message in [
        ("one", {"a": state}, "Pass that State alone"),
        ("parts", state, "as in {'a': state}"),
        ("parts", {"c": state}, "'a', 'b', 'x', and not 'c'. Leave"),
        ("parts", {"x": state}, "is an object, but a State"),
        ("parts", {"a": Holder()}, "is a State, but an object"),
        ("parts", {"a": state, "b": state}, "donated twice"),
    ]:
        with pytest.raises(ValueError, match=message):
            fs.load(tmp_path / folder, like=like, donate=True)
    with logged() as messages:
        fs.load(tmp_path / "parts", like={"x": type("Other", (Holder,), {})(), "a": state})
    assert "saved from a Holder" in messages[0]


class Noted(nn.Linear):
    note = "new"

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, note):
        self.note = note


class Fussy(Holder):
    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        if self.value == fs.world_size() - 1:
            raise KeyError("no")


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("fault", ["misfit", "object", "damaged state", "damaged object"])
def test_a_failed_resume_leaves_every_part_as_it_was(fault, tmp_path):
    def parts(value):
        loader = StatefulDataLoader(DATA, generator=seeded())
        states = {"a": fs.init(module := Noted(6, 3)), "b": small(value is None, shard="params")}
        return module, states | {"x": Holder(value), "loader": loader, "z": Holder(value)}

    run, (module, saved) = fs.RunFolder(tmp_path), parts(fs.rank())
    module.note = "old"
    run.save(saved)
    module, like = parts(None)
    running = iter(like["loader"])
    next(running)
    like |= {"misfit": {"b": fs.init(mlp())}, "object": {"z": Fussy()}}.get(fault, {})
    with alone() as first:
        if first and "damaged" in fault:
            file = shards(run.latest())[2 * fs.world_size() - 1 if "state" in fault else -1]
            data = file.read_bytes()
            file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    before = {name: everything(like[name]) for name in "ab"}
    with pytest.raises((ValueError, KeyError), match=r"another model|'no'|is damaged"):
        run.resume(like)
    for name, expected in before.items():
        assert_same(like[name], expected)
    assert (module.note, like["x"].value, like["z"].value) == ("new", None, None)
    next(running)
    assert like["loader"].state_dict()["_num_yielded"] == 2


@pytest.mark.ranks(2)
def test_states_on_different_meshes_are_saved_together_and_a_stale_one_is_named(tmp_path):
    mesh = init_device_mesh(DEVICE, (2, 1), mesh_dim_names=("replicate", "shard"))
    parts = {"a": small(0, mesh=mesh), "x": Holder(fs.rank()), "b": small(1, shard="params")}
    fs.save(parts, tmp_path, background=True)
    loaded = fs.load(tmp_path, like={"b": small(2, mesh=mesh), "x": Holder(), "a": small(3)})
    assert len(shards(tmp_path)) == 5 and loaded["x"].value == fs.rank()
    for name in "ab":
        assert_same(loaded[name], everything(parts[name]))
    newer, _ = fs.train_step(mse)(parts["b"], regression())
    with pytest.raises(RuntimeError, match="was donated") as caught:
        fs.save(parts | ({} if fs.rank() else {"b": newer}), tmp_path)
    assert "This is from the part 'b'." in str(caught.value.__cause__)


@pytest.mark.ranks(2)
def test_ranks_still_tell_apart_two_states_of_one_load(tmp_path):
    fs.save(parts := {"a": small(), "b": small()}, tmp_path)
    parts = fs.load(tmp_path, like=parts)
    with pytest.raises(RuntimeError, match="different calls"):
        fs.train_step(mse)(parts["ab"[fs.rank()]], regression())


@pytest.mark.parametrize("overwrite", [True, False])
@pytest.mark.parametrize("forms", ["parts parts", "one parts", "parts one"])
def test_the_disk_holds_a_whole_checkpoint_after_every_file_operation(forms, overwrite, tmp_path):
    def made(form, step):
        state = small(step, step)
        return state if form == "one" else {"a": state, "x": Holder(step), "b": small(9 + step)}

    def seen_as(parts):
        parts = parts if isinstance(parts, dict) else {"": parts}
        return {
            n: torch.tensor(p.value) if n == "x" else everything(p)[0] for n, p in parts.items()
        }

    def load(operation):
        folder = tmp_path if overwrite else run.latest()
        steps.append(step := fs.read_metadata(folder)["step"])
        assert_identical(seen_as(fs.load(folder, like=likes[step])), seen_as(saved[step]))

    def save(step):
        args = (saved[step], tmp_path) if overwrite else (saved[step],)
        (fs.save if overwrite else run.save)(*args, metadata={"step": step})

    run, steps = fs.RunFolder(tmp_path, keep=1), []
    saved = [made(form, step) for step, form in enumerate(forms.split())]
    likes = [made(form, 5) for form in forms.split()]
    save(0)
    with after_each_file_operation(load):
        save(1)
    assert steps == sorted(steps) and {*steps} == {0, 1}
    assert len(contents(tmp_path)) == (2 if forms.endswith("one") else 4)


@pytest.mark.ranks(2)
def test_a_background_save_keeps_the_parts_as_they_were_or_fails_as_one(tmp_path):
    def late(*args):
        go.wait()
        if fail and fs.rank() == 1:
            raise OSError("the disk is gone")
        write_shard(*args)

    go, fail, run = threading.Event(), False, fs.RunFolder(tmp_path, keep=1, background=True)
    parts = {"a": small(), "x": Holder(torch.tensor(fs.rank()))}
    with mock.patch("funcshard.checkpoint.folder.write_shard", late):
        saving = run.save(parts)
        parts["x"].value += 5
        parts["a"], _ = fs.train_step(mse)(parts["a"], regression())
        go.set()
        saving.wait()
        fail = True
        saving = run.save(parts)
        assert fs.rank() or saving._ended.wait(20), "rank 0 must not wait for the later files"
        with pytest.raises(OSError, match="the disk is gone"):
            saving.wait()
    assert os.listdir(tmp_path) == ["step-00000000"]
    parts = run.resume(parts)
    assert_same(parts["a"], everything(small()))
    assert parts["x"].value == fs.rank()


def test_a_run_never_goes_back_past_damaged_parts(tmp_path):
    run = fs.RunFolder(tmp_path)
    for step in (1, 2):
        run.save({"teacher": small(), "student": small(step=step), "x": Holder()})
    like, latest = {"student": small(), "x": Holder()}, tmp_path / "step-00000002"
    text = (latest / "funcshard.json").read_bytes()
    for field, value in [("first", -1), ("first", 0), ("shards", 2), ("bytes", 2**40), ("type", 1)]:
        edit_manifest(latest, lambda f: f["parts"]["x"].update({field: value}))  # noqa: B023
        with pytest.raises(ValueError, match="is damaged"):
            run.resume(like)
        (latest / "funcshard.json").write_bytes(text)
    shards(latest)[-1].unlink()
    with pytest.raises(FileNotFoundError, match=r"lacks .*00002"):
        run.resume(like)
    (latest / "funcshard.json").unlink()
    with pytest.raises(FileNotFoundError, match="has lost its"):
        run.resume(like)


@pytest.mark.ranks(1, 2)
def test_objects_that_a_handler_saved_resume_only_on_request_and_cost_no_checkpoint(tmp_path):
    def signalled():
        previous = signal.signal(signal.SIGUSR1, lambda number, frame: run.save(parts))
        try:
            signal.raise_signal(signal.SIGUSR1)
        finally:
            signal.signal(signal.SIGUSR1, previous)

    run, parts = fs.RunFolder(tmp_path, keep=1), {"a": small(), "x": Holder(0)}
    run.save(parts)
    with pytest.raises(FileExistsError, match="has this step already"):
        signalled()
    parts = {"a": parts["a"].replace(step=1), "x": Holder(1)}
    signalled()
    assert sorted(os.listdir(tmp_path)) == ["step-00000000", "step-00000001"]
    like = {"a": small(), "x": Holder()}
    with pytest.raises(ValueError, match="'x' may be a step ahead"):
        run.resume(like)
    assert fs.load(run.latest(), like={"x": like["x"]})["x"].value == 1
    assert run.resume({"a": like["a"]})["a"].step == 1
