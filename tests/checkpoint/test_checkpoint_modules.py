"""Extra state, late buffers and wrapped modules, in checkpoints, exports and `weights=`."""

import logging
import math
import random
import threading
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel

import funcshard as fs
from funcshard.formats.manifest import read
from funcshard.formats.shards import write_shard
from funcshard.state import live
from funcshard.state.state import storage_of
from tests.support.capture import logged
from tests.support.plain import LEVELS, Plain, assert_identical, sgd_pair, snapshot
from tests.support.saving import Mixed, contents, train

STORED = Path(__file__).parent / "formats" / "extra-state"


class Keeper(nn.Linear):
    def __init__(self, kept=None):
        super().__init__(2, 2)
        self.kept = kept

    def get_extra_state(self):
        return self.kept

    def set_extra_state(self, state):
        self.kept = state


def every_type():
    return {
        "scalars": [None, True, 1, 2**70, -0.0, math.nan, -math.inf, 1 + 2j, "é\n", b"\n\xff"],
        (1, "a"): ((), [], {}, {3}, frozenset({(4,)}), bytearray(b"a"), ["tuple", []]),
        7: OrderedDict(b=Counter("aab"), a=deque([1], maxlen=3)),
        None: [torch.Size([2]), torch.bfloat16, torch.device("cuda", 1)],
        b"numpy": [np.float64(0.5), np.bool_(True), np.arange(6, dtype="u4").reshape(2, 3).T],
        1.5: [torch.arange(6.0).view(2, 3).T.bfloat16(), torch.tensor(True), torch.zeros(0, 2)],
    }


def assert_same_value(actual, expected):
    """The `repr` of each of these types tells it from the others."""
    assert repr(actual) == repr(expected)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("donate", [False, True])
def test_extra_state_comes_back_with_its_types_as_rank_0_had_it(donate, tmp_path):
    generators = random.Random(3).getstate(), np.random.RandomState(3).get_state()
    saved = nn.Sequential(Keeper(every_type()), Keeper((*generators, "a" * 9 * fs.rank())))
    with mock.patch.object(logging.getLogger("funcshard"), "warning") as warning:
        fs.save(fs.init(saved), tmp_path)
    warned = [call.args[1] for call in warning.call_args_list]
    assert warned == ["1._extra_state"] * (fs.rank() == 0 and fs.world_size() > 1)
    model = nn.Sequential(Keeper(), Keeper())
    fs.load(tmp_path, like=fs.init(model), donate=donate)
    assert_same_value([model[0].kept, model[1].kept], [every_type(), (*generators, "")])


def test_stored_extra_state_and_late_buffers_load():
    model = Keeper()
    state = fs.load(STORED, like=fs.init(model, fs.optim.sgd()))
    assert_same_value(model.kept, every_type())
    assert_identical(state.buffers, {"table": torch.arange(3.0)})


class Annealed(nn.Linear):
    """Its extra state steers its forward, and has parts that only a state's tensors can give."""

    def __init__(self):
        super().__init__(2, 2)
        self.calls, self.drift = 0, None
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.total += 1
        return super().forward(x) / self.calls

    def get_extra_state(self):
        return {"calls": self.calls, "total": self.total.item(), "bias": self.bias}

    def set_extra_state(self, state):
        self.calls = state["calls"]
        self.drift = (self.total - state["total"]).item(), (self.bias - state["bias"]).tolist()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", LEVELS)
def test_a_resumed_run_with_extra_state_matches_plain_pytorch(shard, tmp_path):
    def loss(model, x):
        return model(x).square().mean()

    torch.manual_seed(0)
    (rule, optimizer), model, x = sgd_pair(), Annealed(), torch.randn(4, 2)
    plain, run = Plain(model, optimizer), fs.RunFolder(tmp_path)
    state = fs.init(model, rule, shard=shard)
    for _ in range(3):
        state, _ = fs.train_step(loss, autodiff="autograd")(state, fs.shard_batch(x))
        plain.step(loss(plain.model, x))
        run.save(state)
        state = run.resume(fs.init(model := Annealed(), rule, shard=shard))
        assert (model.calls, model.drift) == (state.step, (0, [0, 0]))
    plain.check(state, buffers=True)


def test_a_background_save_holds_the_extra_state_of_its_call(tmp_path):
    model, go = Keeper([torch.zeros(2)]), threading.Event()
    state = fs.init(model)
    late = lambda *args: (go.wait(60), write_shard(*args))  # noqa: E731
    with mock.patch("funcshard.checkpoint.folder.write_shard", late):
        fs.save(state, tmp_path, background=True)
        model.kept[0] += 1
        model.kept.append(1)
        go.set()
        fs.load(tmp_path, like=state)
    assert_same_value(model.kept, [torch.zeros(2)])


@pytest.mark.ranks(1, 2)
def test_extra_state_that_needs_pickle_is_refused_before_anything_is_written(tmp_path):
    model, loop = nn.Sequential(Keeper()), []
    state = fs.init(model)
    loop.append(loop)
    odd = [Path(), defaultdict(int), namedtuple("Pair", "a")(1), np.array([None]), print]
    for value in (*odd, torch.eye(2).to_sparse(), torch.empty(1, device="meta")):
        model[0].kept = {"a": [0, value]} if fs.rank() == fs.world_size() - 1 else None
        with pytest.raises(TypeError, match=r"0\._extra_state\['a'\]\[1\] is a .* without pickle"):
            fs.save(state, tmp_path, background=True)
    model[0].kept = loop
    with pytest.raises(TypeError, match="holds itself"):
        fs.save(state, tmp_path)
    assert not contents(tmp_path)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("donate", [False, True])
def test_extra_state_that_a_module_rejects_leaves_like_as_it_was(donate, tmp_path):
    class Picky(Keeper):
        def set_extra_state(self, state):
            assert state == "mine" or fs.rank() < fs.world_size() - 1, "not mine"

    fs.save(fs.init(nn.Sequential(Keeper(1), Keeper(2))), tmp_path)
    like = fs.init(model := nn.Sequential(Keeper(3), Picky("mine")))
    before = snapshot(like)
    with pytest.raises(AssertionError, match="not mine"):
        fs.load(tmp_path, like=like, donate=donate)
    assert model[0].kept == 3
    assert_identical(snapshot(like), before)


@pytest.mark.parametrize("donate", [False, True])
def test_extra_state_is_put_back_when_the_optimizers_groups_do_not_fit(donate, tmp_path):
    saved, model = Keeper("saved"), Keeper("mine")
    fs.save(fs.init(saved, torch.optim.SGD(saved.parameters())), tmp_path)
    like = fs.init(model, torch.optim.SGD([{"params": [p]} for p in model.parameters()]))
    with pytest.raises(ValueError, match="Build the optimizer as that run did"):
        fs.load(tmp_path, like=like, donate=donate)
    assert model.kept == "mine"


def test_extra_state_on_one_side_only(tmp_path, caplog):
    fs.save(fs.init(nn.Linear(2, 2)), tmp_path)
    state = fs.load(tmp_path, like=fs.init(model := Keeper(5)))
    assert model.kept == 5 and "lacks _extra_state" in caplog.text
    fs.save(state, tmp_path)
    with pytest.raises(ValueError, match="`like` lacks _extra_state"):
        fs.load(tmp_path, like=fs.init(nn.Linear(2, 2)))


@pytest.mark.ranks(1, 2)
def test_an_export_gives_extra_state_to_weights_and_keeps_its_keys(tmp_path):
    saved = nn.Sequential(Keeper(every_type()), Keeper(torch.arange(3)), Annealed())
    saved[2].get_extra_state = lambda: {"calls": 4}
    for limit in (30, 10**6):
        fs.export(fs.init(saved), tmp_path, max_file_size=limit)
        with torch.device("meta"):
            model = nn.Sequential(Keeper(), Keeper(), Annealed())
        model[2].set_extra_state = lambda state, last=model[2]: vars(last).update(state)
        fs.init(model, weights=tmp_path)
        assert_same_value([model[0].kept, model[1].kept], [every_type(), torch.arange(3)])
        assert model[2].calls == 4
    tensors = {key for key, value in saved.state_dict().items() if torch.is_tensor(value)}
    assert load_file(tmp_path / "model.safetensors").keys() == tensors


@pytest.mark.parametrize("text", ["?", "WyJldmFsIiwiMSJdCg==", "WyJ0ZW5zb3IiLDEsMiwzLDRdCg=="])
def test_damaged_extra_state_in_a_header_is_named(text, tmp_path):
    save_file(nn.Linear(2, 2).state_dict(), tmp_path / "a.safetensors", {"_extra_state": text})
    with pytest.raises(ValueError, match=r"_extra_state in .*a\.safetensors is damaged"):
        fs.init(Keeper(), weights=tmp_path)


def with_buffers(state, **buffers):
    """As if a step's forward had filled or registered them."""
    storage = storage_of(state)
    live.set_buffers(storage, storage.buffers | buffers, storage.attributes)
    return state


def unfilled():
    model = nn.Linear(2, 2)
    model.register_buffer("mean", None)
    return model


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("donate", [False, True])
def test_late_buffers_load_into_a_fresh_state_and_leave_a_used_one(donate, tmp_path):
    late = {"mean": torch.ones(2), "table": torch.arange(3)}
    fs.save(fs.init(unfilled()), tmp_path / "early")
    state = with_buffers(fs.init(unfilled()), **late)
    for _ in range(2):
        fs.save(state, tmp_path / "late")
        state = fs.load(tmp_path / "late", like=fs.init(unfilled()), donate=donate)
        assert_identical(state.buffers, late)
    assert_identical(dict(fs.to_module(state).named_buffers()), late)
    assert not fs.load(tmp_path / "early", like=state, donate=donate).buffers


def test_a_buffer_that_was_filled_before_init_loads_where_it_is_none(tmp_path):
    model = unfilled()
    model.mean = torch.ones(2)
    fs.save(fs.init(model), tmp_path / "saved")
    fs.export(fs.init(model), tmp_path / "exported")
    assert fs.load(tmp_path / "saved", like=fs.init(unfilled())).buffers["mean"].sum() == 2
    assert fs.init(unfilled(), weights=tmp_path / "exported").buffers["mean"].sum() == 2
    with pytest.raises(ValueError, match="`like` lacks mean"):
        fs.load(tmp_path / "saved", like=fs.init(nn.Linear(2, 2)))


def test_buffers_that_are_none_on_purpose_stay_so(tmp_path):
    def untracked():
        model = nn.BatchNorm1d(2, track_running_stats=False)
        return nn.Sequential(model, cached())

    def cached(value=None, persistent=False):
        model = nn.Module()
        model.register_buffer("cache", value, persistent)
        return model

    state = fs.init(nn.Sequential(nn.BatchNorm1d(2), cached(torch.ones(1), True)))
    fs.save(state, tmp_path / "saved")
    fs.export(state, tmp_path / "exported")
    assert not fs.init(untracked(), weights=tmp_path / "exported").buffers
    with pytest.raises(ValueError, match=r"`like` lacks 0\.running_mean"):
        fs.load(tmp_path / "saved", like=fs.init(untracked()))


def compiled(module):
    return torch.compile(module, backend="eager")


WRAPPERS = {
    "none": lambda module: module,
    "compile": compiled,
    "checkpoint": checkpoint_wrapper,
    "parallel": nn.DataParallel,
    "nested": lambda module: nn.DataParallel(compiled(checkpoint_wrapper(module))),
}


def wrapped(wrap, seed):
    torch.manual_seed(seed)
    model = Mixed()
    model.norm, model.inner, model.base = wrap(model.norm), wrap(model.inner), wrap(model.base)
    model.kept = wrap(Keeper(seed))
    return wrap(model)


@pytest.mark.parametrize("kind", list(WRAPPERS)[1:])
def test_checkpoints_and_weights_move_between_a_model_and_its_wrapped_self(kind, tmp_path):
    plain, wrap = WRAPPERS["none"], WRAPPERS[kind]
    state = train(fs.init(wrapped(plain, 0)), 1)
    fs.save(state, tmp_path / "plain")
    loaded = fs.load(tmp_path / "plain", like=fs.init(model := wrapped(wrap, 1)))
    names = list(model.state_dict())
    fs.save(loaded, tmp_path / "wrapped")
    back = fs.load(tmp_path / "wrapped", like=fs.init(bare := wrapped(plain, 2)))
    assert bare.kept.kept == 0
    assert_identical(snapshot(train(back, 1)), snapshot(train(state.clone(), 1)))

    for name, each in [("plain", state), ("wrapped", loaded)]:
        fs.export(each, tmp_path / f"{name}.safetensors")
    assert len({(tmp_path / f"{n}.safetensors").read_bytes() for n in ("plain", "wrapped")}) == 1
    assert list(model.state_dict()) == names
    fs.export(loaded, tmp_path / "norm.safetensors", module="norm")
    assert load_file(tmp_path / "norm.safetensors").keys() == bare.norm.state_dict().keys()

    raw = {k: t.clone() for k, t in fs.to_module(loaded).state_dict().items() if torch.is_tensor(t)}
    save_file(raw, tmp_path / "raw.safetensors")
    for file in ("plain", "raw"):
        for each in (plain, wrap):
            found = fs.init(wrapped(each, 3), weights=tmp_path / f"{file}.safetensors")
            for field in ("trainable", "frozen"):
                assert_identical(*([*getattr(s, field).values()] for s in (found, state)))


def test_a_module_may_be_wrapped_after_init(tmp_path):
    def late(kept):
        state = fs.init(model := nn.Sequential(Keeper(kept)))
        model[0] = compiled(model[0])
        return model, state

    (_, state), (model, like) = late(1), late(2)
    fs.save(state, tmp_path / "saved")
    assert_identical(fs.load(tmp_path / "saved", like=like).trainable, state.trainable)
    assert model[0].kept == 1
    fs.load(tmp_path / "saved", like=fs.init(nn.Sequential(Keeper())))
    fs.export(state, tmp_path)
    assert_identical(load_file(tmp_path / "model.safetensors"), state.trainable)


@pytest.mark.ranks(2)
def test_a_child_named_module_is_told_from_ddps(tmp_path):
    def model(seed):
        torch.manual_seed(seed)
        outer = nn.Linear(2, 2)
        outer.module = nn.Linear(2, 2)
        return outer

    fs.init(model(0))  # DDP needs the process group.
    parallel = DistributedDataParallel(model(0))
    fs.save(state := fs.init(parallel), tmp_path / "saved")
    fs.export(state, tmp_path / "own.safetensors")
    save_file(parallel.state_dict(), raw := tmp_path / f"{fs.rank()}.safetensors")
    expected = model(0).state_dict()
    assert_identical(load_file(tmp_path / "own.safetensors"), expected)
    for found in (
        fs.load(tmp_path / "saved", like=fs.init(model(1))),
        fs.init(model(1), weights=raw),
    ):
        assert_identical(fs.gather(found.trainable), expected)


class OwnWay(nn.Linear):
    """It stores its weight transposed, and two things that are no buffers."""

    def __init__(self):
        super().__init__(3, 2)
        self.seen, self.best = 0, torch.zeros(2)

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "kernel"] = destination.pop(prefix + "weight").T
        destination.update({prefix + "seen": self.seen, prefix + "best": self.best})

    def _load_from_state_dict(self, given, prefix, *args):
        given[prefix + "weight"] = given.pop(prefix + "kernel").T
        self.seen, self.best = given.pop(prefix + "seen"), given.pop(prefix + "best")
        super()._load_from_state_dict(given, prefix, *args)


class OnHost(OwnWay):
    def state_dict(self, *args, **kwargs):
        entries = super().state_dict(*args, **kwargs)
        return entries | {"total": self.bias.sum().item()} if not args and not kwargs else entries


class Importing(nn.Linear):
    """It doubles what it loads, as code for another library's files would convert it."""

    def _load_from_state_dict(self, given, prefix, *args):
        super()._load_from_state_dict({key: 2 * t for key, t in given.items()}, prefix, *args)


def caching():
    layer = nn.Linear(2, 2)
    layer.register_load_state_dict_post_hook(
        lambda module, _: setattr(module, "norm", module.weight.norm().item())
    )
    return layer


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("last", [caching, lambda: Importing(2, 2), OnHost])
def test_a_modules_own_code_for_saving_and_loading_runs(last, tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        return nn.Sequential(OwnWay(), nn.BatchNorm1d(2), last())

    plain, old, new = build(0), build(0), build(1)
    old[0].seen, old[0].best, old[2].seen = 7, torch.ones(2), 8
    fs.save(fs.init(old, shard="params"), tmp_path)
    wrapped = torch.compile(new, backend="eager") if last is caching else new
    with logged() as messages:
        fs.load(tmp_path, like=fs.init(wrapped, shard="params"), donate=True)
    assert [p.tolist() for p in new.parameters()] == [p.tolist() for p in plain.parameters()]
    assert not messages
    assert (new[0].seen, new[0].best.tolist()) == (7, [1, 1])
    assert last is not OnHost or new[2].seen == 8
    assert last is not caching or new[2].norm == pytest.approx(plain[2].weight.norm().item())


def test_a_base_that_such_code_has_loaded_is_still_left_out(tmp_path):
    def build():
        torch.manual_seed(0)
        return fs.init(nn.Sequential(OwnWay(), caching()), trainable="1.*")

    fs.save(build(), tmp_path, frozen=False)
    fs.save(fs.load(tmp_path, like=build(), donate=True), tmp_path, frozen=False)
    assert list(read(tmp_path).states[""].omitted) == ["0.weight", "0.bias"]
