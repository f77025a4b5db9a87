"""What is saved comes back, at any world size, and the run goes on with the same bits."""

import json
import math
import shutil
import threading
import time
import zlib
from pathlib import Path

import optree
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, TensorDataset

import funcshard as fs
from funcshard.formats.shards import BLOCK, write_shard
from funcshard.formats.writing import CHUNK
from funcshard.state.state import storage_of
from tests.support.device import DEVICE
from tests.support.models import mlp, mse, regression
from tests.support.plain import LEVELS, Plain, adamw_pair, assert_identical, snapshot
from tests.support.pool import run_on
from tests.support.saving import Mixed, alone, assert_same, build, everything, meet, shards, train

OPTIONS = [
    *({"shard": shard} for shard in LEVELS),
    {"shard": "params", "transport": "collective", "precision": "bf16"},
    {"offload": True, "precision": fs.Precision(torch.float16, loss_scale=64, growth_interval=2)},
]


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("options", OPTIONS)
def test_a_run_resumed_in_a_model_of_another_seed_has_the_same_bits(options, tmp_path):
    state = train(build(**options), 3)
    fs.save(state, tmp_path)
    saved, unbroken = everything(state), everything(train(state, 2))
    assert saved[0]["buffers"]["history"].tolist() == [1, 2, 3]

    like = build(seed=1, **options)
    before = everything(like)
    loaded = fs.load(tmp_path, like=like)
    assert_same(loaded, saved)
    assert_same(train(loaded, 2), unbroken)
    assert_same(like, before)
    assert train(like, 1).step == 1


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("seed", [0, 1], ids=["same base", "other base"])
def test_a_donated_like_is_stale_and_lends_its_memory(options, seed, tmp_path):
    state = train(build(**options), 2)
    fs.save(state, tmp_path)
    like = train(build(seed, **options), 1)
    memory = storage_of(like)
    loaded = fs.load(tmp_path, like=like, donate=True)
    assert (storage_of(loaded) is memory) == (seed == 0)
    with pytest.raises(RuntimeError, match="donated"):
        train(like, 1)
    assert_same(like.latest(), everything(state))
    assert_same(train(loaded, 2), everything(train(state, 2)))


@pytest.mark.ranks(2)
def test_a_resumed_run_matches_plain_pytorch_with_the_hyperparameters_of_like(tmp_path):
    rule, make_optimizer = adamw_pair(0.01)
    plain, step = Plain(mlp(), make_optimizer, ema=0.8), fs.train_step(mse)
    state = fs.init(mlp(), rule, ema=fs.EMA(0.8))
    for number in range(4):
        if number == 2:
            fs.save(state, tmp_path)
            like = fs.init(mlp(1), adamw_pair(0.05)[0], ema=fs.EMA(0.5), shard="params")
            state = fs.load(tmp_path, like=like)
            plain.optimizer.param_groups[0]["lr"], plain.decay = 0.05, 0.5
        state, _ = step(state, fs.shard_batch(regression(7, number)))
        plain.step(mse(plain.model, regression(7, number)))
    plain.check(state)


def on_mesh(shape):
    return {"mesh": init_device_mesh(DEVICE, shape, mesh_dim_names=("replicate", "shard"))}


def save_trained(path, shard, mesh=None, **options):
    state = train(build(shard=shard, **(on_mesh(mesh) if mesh else {})), 2)
    fs.save(state, path, **options)
    return everything(state)


def load_and_compare(path, expected, shard, mesh=None, seed=1):
    state = fs.load(path, like=build(seed, shard=shard, **(on_mesh(mesh) if mesh else {})))
    assert_same(state, expected)
    assert state.opt_state["unused"]["step"] == 0 and state.opt_state["gain"]["step"] == 2
    assert train(state, 1).step == 3


@pytest.mark.parametrize(("shard", "mesh"), [("grads", None), ("params", None), ("params", (2, 2))])
def test_saved_on_four_ranks_it_loads_on_three_on_one_and_on_a_mesh(shard, mesh, tmp_path):
    expected = run_on(4, save_trained, tmp_path, shard, mesh)[0]
    assert len(shards(tmp_path)) == (2 if mesh else 4)
    for ranks, *others in [(3, "params"), (3, "optimizer"), (1, "grads"), (4, "grads", (2, 2))]:
        run_on(ranks, load_and_compare, tmp_path, expected, *others)

    pieces = [tensor for file in shards(tmp_path) for tensor in load_file(file).values()]
    counts = 8 * len(expected[0]["trainable"])  # These are in the manifest.
    stored = sum(piece.nbytes for piece in pieces)
    assert stored == sum(leaf.nbytes for leaf in optree.tree_leaves(expected[0])) - counts


def wide(seed):
    torch.manual_seed(seed)
    model = nn.ParameterDict(
        {"wide": torch.randn(5, CHUNK // 4 + 3), "tall": torch.randn(70001, 3)}
    )
    model["frozen"] = nn.Parameter(torch.randn(1301, 1001).half().T, False)
    return model


def test_leaves_of_many_blocks_are_cut_anywhere(tmp_path):
    def save():
        fs.save(fs.init(wide(0), fs.optim.sgd(), shard="params"), tmp_path / "all")
        fs.save(fs.init(wide(0), fs.optim.sgd()), tmp_path / "some", frozen=False)

    def load(shard):
        for folder, seed, donate in [("all", 1, False), ("all", 0, True), ("some", 0, False)]:
            like = fs.init(wide(seed), fs.optim.sgd(), shard=shard)
            state = fs.load(tmp_path / folder, like=like, donate=donate)
            assert_identical(fs.gather(state.trainable | state.frozen), wide(0).state_dict())

    run_on(2, save)
    run_on(3, load, "params")
    run_on(1, load, "grads")
    omitted = json.loads((tmp_path / "some" / "funcshard.json").read_text())["omitted"]
    assert omitted["frozen"]["crc32"] == zlib.crc32(wide(0)["frozen"].numpy().tobytes())


def test_a_rank_reads_little_more_than_its_own_rows(tmp_path):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    def load():
        like = fs.init(wide(1), fs.optim.sgd(), trainable="*")
        fs.load(tmp_path, like=like)  # Imports are reads too.
        before = bytes_read()
        state = fs.load(tmp_path, like=like)
        read = bytes_read() - before
        return read - sum(leaf.to_local().nbytes for leaf in state.trainable.values())

    fs.save(fs.init(wide(0), fs.optim.sgd(), trainable="*"), tmp_path)
    assert all(0 < excess < (2 * 3 + 1) * BLOCK for excess in run_on(3, load))


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", ["grads", "params"])
def test_the_split_comes_from_the_checkpoint(shard, tmp_path):
    state = fs.set_trainable(train(build(shard=shard), 1), ["head.*", "base.weight"])
    state = train(state, 1)
    fs.save(state, tmp_path)
    loaded = fs.load(tmp_path, like=build(1, shard=shard))
    assert list(loaded.trainable) == ["base.weight", "head.weight", "head.bias"]
    assert_same(train(loaded, 1), everything(train(state, 1)))

    fs.save(fs.init(mlp(), trainable=[], shard=shard), tmp_path)
    teacher = fs.load(tmp_path, like=fs.init(mlp(1), shard=shard))
    assert_identical(fs.gather(teacher.frozen), mlp().state_dict())


@pytest.mark.ranks(1, 2)
def test_edited_and_rebuilt_states_are_saved_as_they_are_now(tmp_path):
    state = train(build(precision="bf16"), 1)
    state.trainable["head.weight"].clamp_(-0.1, 0.1)
    fs.save(state, tmp_path)
    loaded = fs.load(tmp_path, like=state.replace(step=9))
    assert fs.gather(loaded.trainable["head.weight"]).abs().max().item() == pytest.approx(0.1)
    assert_same(train(loaded, 1), everything(state := train(state, 1)))

    rebuilt = state.replace(ema=optree.tree_map(torch.neg, state.ema), step=40)
    fs.save(rebuilt, tmp_path)
    assert_same(fs.load(tmp_path, like=state), everything(rebuilt))


@pytest.mark.ranks(1, 2)
def test_skips_and_the_loss_scale_are_restored(tmp_path):
    precision = fs.Precision(loss_scale=2, growth_interval=3)
    state = train(build(precision=precision), 1)
    for _ in range(3):
        state, _ = fs.train_step(lambda model, _: model.gain * math.inf)(state, torch.ones(1))
    fs.save(state, tmp_path)
    expected = everything(state)
    assert [expected[1][key] for key in ("updates", "loss_scale", "failures")] == [1, 0.25, 2]
    assert_same(fs.load(tmp_path, like=build(precision=precision)), expected)

    unscaled = fs.load(tmp_path, like=build())
    assert everything(unscaled)[1]["loss_scale"] is None
    fs.save(unscaled, tmp_path)
    assert everything(fs.load(tmp_path, like=state))[1]["loss_scale"] == 2


def test_like_decides_on_the_ema_and_on_the_dtype_of_frozen_leaves(tmp_path, caplog):
    state = train(build(), 2)
    fs.save(state, tmp_path)
    narrow = fs.load(tmp_path, like=build(ema=None, precision=fs.Precision(frozen=torch.bfloat16)))
    assert narrow.ema is None and "is not loaded" in caplog.text
    assert_identical(narrow.frozen["base.weight"], state.frozen["base.weight"].bfloat16())
    fs.save(narrow, tmp_path)
    assert_identical(fs.load(tmp_path, like=build()).ema, state.trainable)
    assert "has no EMA" in caplog.text


def test_a_base_that_like_has_already_is_shared_and_one_that_differs_is_not_written(tmp_path):
    fs.save(fs.init(mlp(), trainable="4.*"), tmp_path)
    same, other = mlp(), mlp(1)
    loaded = fs.load(tmp_path, like=fs.init(same, trainable="4.*"))
    assert loaded.frozen["0.weight"].data_ptr() == same[0].weight.data_ptr()
    base = other[0].weight.detach()
    loaded = fs.load(tmp_path, like=fs.init(other, trainable="4.*"), donate=True)
    assert_identical(loaded.frozen | loaded.trainable, mlp().state_dict())
    assert_identical(other.state_dict(), mlp().state_dict())
    assert_identical(base, mlp(1)[0].weight)


@pytest.mark.parametrize("shard", ["grads", "params"])
def test_frozen_leaves_can_be_left_out_and_a_wrong_base_is_detected(shard, tmp_path):
    def load_with_wrong_bases():
        with pytest.raises(
            ValueError, match=r"not the same: codes, offset, base.weight, base.bias"
        ):
            fs.load(tmp_path, like=build(1, shard=shard))
        like = build(shard=shard)
        frozen = fs.gather(like.frozen)
        frozen["base.weight"][-2:] = frozen["base.weight"][-2:].flip(0)
        with pytest.raises(ValueError, match=r"not the same: base.weight\. "):
            fs.load(tmp_path, like=like.replace(frozen=frozen))
        with pytest.raises(
            ValueError, match=r"base.weight \(then torch.float32, now torch.float16"
        ):
            fs.load(tmp_path, like=build(precision=fs.Precision(frozen=torch.float16)))
        trains_base = build(shard=shard, trainable=["base.*", "offset"])
        assert_same(fs.load(tmp_path, like=trains_base), expected)

    expected = run_on(4, lambda: save_trained(tmp_path, shard, (2, 2), frozen=False))[0]
    assert not [key for file in shards(tmp_path) for key in load_file(file) if "frozen/" in key]
    for ranks in (1, 3):
        run_on(ranks, load_and_compare, tmp_path, expected, shard, None, 0)
        run_on(ranks, load_with_wrong_bases)


def test_a_selector_keeps_the_frozen_leaves_that_were_trained_earlier(tmp_path):
    state = fs.set_trainable(train(build(), 1), "head.*")
    fs.save(state, tmp_path, frozen=["gain", "norm.*", "twin.weight"])
    assert "frozen/base.weight" not in load_file(shards(tmp_path)[0])
    assert_same(fs.load(tmp_path, like=build()), everything(state))


@pytest.mark.ranks(2)
def test_metadata_is_rank_0s_and_any_rank_can_read_it(tmp_path):
    metadata = {"rank": fs.rank(), "best": math.inf, "név": ['é\n"', {"a": None}], 3: (1, 2.5)}
    fs.save(build(), tmp_path, metadata=metadata)
    expected = {"rank": 0, "best": math.inf, "név": ['é\n"', {"a": None}], "3": [1, 2.5]}
    assert fs.read_metadata(tmp_path) == expected


@pytest.mark.ranks(1, 2)
def test_paths_as_users_type_them(tmp_path):
    state = train(build(), 1)
    folder = tmp_path / "mes modèles [1]" / "run 一"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path))
        patch.chdir(tmp_path)
        spellings = [f"{folder}/", "~/mes modèles [1]/run 一", Path("./mes modèles [1]/run 一")]
        for number, path in enumerate(spellings):
            fs.save(state.replace(step=number), path)
            assert fs.load(folder, like=state).step == fs.load(path, like=state).step == number
    fs.save(state, folder)
    with alone() as first:
        if first:
            shutil.copytree(folder, tmp_path / "copy")
            folder.rename(tmp_path / "renamed")
            (tmp_path / "link").symlink_to("copy")
            (tmp_path / "copy" / ".DS_Store").touch()
    for name in ("copy", "renamed", "link"):
        assert_same(fs.load(tmp_path / name, like=build(1)), everything(state))


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("background", [False, True])
def test_a_run_resumed_in_mid_epoch_and_mid_warm_up_is_the_unbroken_run(background, tmp_path):
    data = TensorDataset(*regression(45).values())

    @fs.train_step(autodiff="autograd")
    def step(model, batch, log):
        log.append((batch[0].tolist(), torch.rand(()).item()))
        return nn.functional.mse_loss(model(batch[0]), batch[1])

    def script(folder, stop, seed, log):
        run = fs.RunFolder(tmp_path / folder, keep=2, background=background)
        state = run.resume(build(seed))
        sampler = fs.BatchSampler(data, 12, start=state.step, stop=stop)
        for batch in DataLoader(data, batch_sampler=sampler, collate_fn=sampler.collate()):
            state, metrics = step(state, batch, log)
            log.append(metrics.lr)
            saving = run.save(state, metadata={"loss": metrics.loss})
        saving.wait()
        assert fs.read_metadata(run.latest()) == {"loss": metrics.loss}
        return state

    unbroken, broken = [], []
    expected = everything(script("unbroken", 7, 0, unbroken))
    script("broken", 2, 0, broken)
    script("broken", 5, 1, broken)
    assert_same(script("broken", 7, 2, broken), expected)
    assert broken == unbroken
    assert sorted(f.name for f in (tmp_path / "broken").iterdir()) == [
        "step-00000006",
        "step-00000007",
    ]


def test_a_run_folder_deletes_only_its_own_old_checkpoints(tmp_path):
    state, run = build(), fs.RunFolder(tmp_path / "run", keep=1)
    assert run.latest() is None and run.resume(state) is state
    folder = tmp_path / "run"
    for name in ("step-00000001", "step-00000002", "step-00000003", "step-00000002-best", "../far"):
        fs.save(state, folder / name)
    (folder / "step-00000002" / "sample.png").touch()
    (folder / "step-00000003" / "funcshard.json").unlink()  # As a killed save leaves it.
    (folder / "step-00000004").symlink_to(tmp_path / "far")
    (folder / "step-00000005").mkdir()
    (folder / "step-00000005" / "funcshard.json").write_text("{}")
    (folder / "step-00000006").touch()
    (folder / "step-00000900").mkdir()
    run.save(state.replace(step=10))

    def listed(path):
        return sorted(file.name.removeprefix("step-00000") for file in path.iterdir())

    assert listed(folder) == ["002", "002-best", "004", "005", "006", "010", "900"]
    assert listed(folder / "step-00000002") == ["sample.png"]
    assert listed(folder / "step-00000005") == ["funcshard.json"]
    assert fs.load(tmp_path / "far", like=state).step == 0

    with pytest.raises(FileExistsError, match="step-00000010 is later than this state's step, 0"):
        run.save(state)
    with pytest.raises(ValueError, match="is one checkpoint"):
        fs.RunFolder(run.latest()).resume(state)
    keeps_all = fs.RunFolder(folder, keep=None)
    keeps_all.save(state.replace(step=10**9))
    assert "010" in listed(folder) and keeps_all.resume(state).step == 10**9


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", ["grads", "params"])
def test_a_background_save_holds_the_state_of_its_call_and_commits_unasked(shard, tmp_path):
    go = threading.Event()
    state = train(build(shard=shard), 1)
    expected = everything(state)
    with pytest.MonkeyPatch.context() as patch:
        late = lambda *args: (go.wait(60), write_shard(*args))  # noqa: E731
        patch.setattr("funcshard.checkpoint.folder.write_shard", late)
        saving = fs.save(state, tmp_path, background=True)
        state = train(state, 2)
        assert not (tmp_path / "funcshard.json").exists()
        meet()
        go.set()
        deadline = time.monotonic() + 60
        while not (tmp_path / "funcshard.json").exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)
    assert_same(fs.load(tmp_path, like=state), expected)
    saving.wait()


@pytest.mark.ranks(1, 2)
def test_a_state_can_be_saved_inside_bind(tmp_path):
    state = train(build(shard="params"), 1)
    expected = snapshot(state)
    with fs.bind(state, weights="ema") as model:
        assert isinstance(model, Mixed)
        fs.save(state, tmp_path)
    with pytest.raises(RuntimeError, match=r"inside fs\.bind"), fs.bind(state):
        fs.load(tmp_path, like=state, donate=True)
    assert_identical(snapshot(fs.load(tmp_path, like=state)), expected)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("donate", [False, True])
def test_a_leaf_that_was_trained_and_then_frozen_is_never_left_out(donate, tmp_path):
    def fresh():
        return fs.init(mlp(), trainable="0.*")

    step = fs.train_step(mse)
    state = fs.set_trainable(step(fresh(), regression())[0], "2.*")
    for _ in range(2):  # A loaded state must know it too.
        state, _ = step(state, regression())
        expected = snapshot(state)
        fs.save(state, tmp_path, frozen=False)
        state = fs.load(tmp_path, like=fs.set_trainable(fresh(), "2.*"), donate=donate)
        assert_identical(snapshot(state), expected)
    assert list(json.loads((tmp_path / "funcshard.json").read_text())["omitted"]) == [
        "4.weight",
        "4.bias",
    ]


def test_mistakes_around_a_run_folder_show_early(tmp_path, caplog):
    with pytest.raises(ValueError, match="typo"):
        fs.RunFolder(tmp_path, frozen="typo*").resume(fs.init(mlp()))
    run = fs.RunFolder(tmp_path)
    run.save(fs.init(mlp(), trainable="0.*"))
    run.resume(fs.init(mlp()))
    assert "decides what trains" in caplog.text
    with pytest.raises(ValueError, match="is a run folder"):
        fs.init(mlp(), weights=tmp_path)
