"""A checkpoint that is damaged or does not fit gives an error that names the file or the leaves."""

import errno
import json
import os
import random
import re
import shutil
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

import funcshard as fs
from funcshard.checkpoint.folder import Draft
from funcshard.formats import bounded, manifest
from tests.support.models import mlp
from tests.support.pool import run_on
from tests.support.saving import (
    after_each_file_operation,
    alone,
    assert_same,
    build,
    edit_manifest,
    everything,
    shards,
    train,
)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    def save():
        for name in ("ours", "other"):
            fs.save(train(build(), 1), folder / name)

    folder = tmp_path_factory.mktemp("originals")
    run_on(3, save)
    return folder


@pytest.fixture
def folder(originals, tmp_path):
    return shutil.copytree(originals / "ours", tmp_path / "copy")


def flip(file, at, bit=0):
    data = bytearray(file.read_bytes())
    data[at] ^= 1 << bit
    file.write_bytes(data)


def refused(path, error, message):
    for seed, donate in [(1, False), (0, True)]:
        like = build(seed)
        before = everything(like)
        with pytest.raises(error, match=message):
            fs.load(path, like=like, donate=donate)
        assert_same(like, before)
    assert train(like, 1).step == 1


DAMAGE = {
    "missing": (lambda file, _: file.unlink(), "lacks"),
    "empty": (lambda file, _: os.truncate(file, 0), "cut short"),
    "cut": (lambda file, _: os.truncate(file, file.stat().st_size - 1), "were written"),
    "flipped": (lambda file, _: flip(file, -40), "checksum of"),
    "foreign": (lambda file, others: shutil.copy(others[1], file), "another checkpoint"),
    "swapped": (lambda file, _: shutil.copy(shards(file.parent)[2], file), "another shard"),
    "weights": (lambda file, _: save_file({"a": torch.ones(1)}, file), "is damaged"),
    "pointer": (lambda file, _: file.write_text("version https://git-lfs"), "no safetensors"),
}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_shard_is_named(kind, ranks, folder, originals):
    (damage, cause), file = DAMAGE[kind], shards(folder)[1]
    damage(file, shards(originals / "other"))
    message = f"(?=.*{re.escape(file.name)})(?=.*{cause})"
    run_on(ranks, refused, folder, FileNotFoundError if kind == "missing" else ValueError, message)


def test_a_flipped_bit_anywhere_is_found(folder):
    like, rng = build(1), random.Random(0)
    for file in sorted(folder.iterdir(), key=lambda file: file.name[-17:]):
        size = file.stat().st_size
        for at in [*range(9), *rng.sample(range(size), 60), size - 1]:
            flip(file, at, bit := rng.randrange(8))
            with pytest.raises(ValueError, match=re.escape(file.name)):
                fs.load(folder, like=like)
            flip(file, at, bit)
    assert fs.load(folder, like=like).step == 1


def setting(*path, value):
    def change(fields):
        for key in path[:-1]:
            fields = fields[key]
        fields[path[-1]] = value

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (setting("version", value=3), "format version 3, .* Upgrade funcshard"),
        (setting("format", value="other"), "bad format"),
        (setting("id", value="../../../../etc/"), "bad id"),
        (setting("shards", value=10**12), "bad shards"),
        (setting("shards", value=2), "bad rows of"),
        (setting("step", value=-1), "bad step"),
        (setting("loss_scale", value=0), "bad loss_scale"),
        (setting("notes", "", "calls", value=[]), "bad notes"),
        (setting("tensors", "buffers/mask", "dtype", value="load"), "bad dtype of buffers/mask"),
        (setting("tensors", "buffers/mask", "shape", value=[0, 2**62]), "bad shape of buffers/m"),
        (setting("tensors", "buffers/mask", "shape", value=[1] * 65), "bad shape of buffers/m"),
        (setting("tensors", "buffers/mask", "shape", value=[7, 2**40]), "mask is not as the man"),
        (setting("tensors", "frozen/codes", "shape", value=[7, 2**40]), "another model"),
        (setting("tensors", "ema/gain", "shape", value=[1]), "bad shape of ema/gain"),
        (lambda fields: fields["tensors"].pop("ema/gain"), "bad ema"),
        (lambda fields: fields["tensors"].pop("opt_state/gain.exp_avg"), "bad state of gain"),
        (lambda fields: fields["trained"].pop("gain"), "bad trained"),
        (lambda fields: fields.pop("seed"), "it lacks 'seed'"),
    ],
)
def test_a_manifest_with_absurd_contents_is_refused(change, message, folder):
    edit_manifest(folder, change)
    with pytest.raises(ValueError, match=message):
        fs.load(folder, like=build())


def test_any_value_in_any_field_of_a_manifest_loads_or_names_the_checkpoint(folder):
    file, like = folder / manifest.NAME, build()
    text = file.read_bytes()
    plain = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)

    @settings(max_examples=150)
    @given(st.data(), plain | st.lists(plain, max_size=2) | st.dictionaries(st.just("a"), plain))
    def check(data, value):
        path, node = [], json.loads(text)
        while isinstance(node, dict) and node and (not path or data.draw(st.integers(0, 4))):
            path.append(data.draw(st.sampled_from(list(node))))
            node = node[path[-1]]
        file.write_bytes(text)
        edit_manifest(folder, setting(*path, value=value))
        try:
            state = fs.load(folder, like=like)
        except (ValueError, FileNotFoundError) as error:
            assert str(folder) in str(error)
        else:
            assert torch.equal(state.trainable["gain"], expected)

    expected = fs.load(folder, like=like).trainable["gain"]
    check()


@pytest.mark.parametrize("content", [b"", b"[]", b"\x80\x04pickle", b"[" * 100_000, None])
def test_a_manifest_that_is_no_manifest(content, folder):
    (folder / manifest.NAME).write_bytes(content or b"")
    if content is None:
        os.truncate(folder / manifest.NAME, bounded.MAX_BYTES + 1)
    with pytest.raises(ValueError, match=r"funcshard\.json is damaged"):
        fs.read_metadata(folder)


@pytest.mark.parametrize(
    ("item", "count", "limit"),
    [(b"[],", 20_000_000, "bytes"), (b"[],", 3_000_000, "values"), (b"[", 6_000_000, "values")],
)
def test_a_huge_manifest_or_header_is_refused_before_it_is_parsed(item, count, limit, folder):
    text = b"[" + item * count
    shards(folder)[0].write_bytes(len(text).to_bytes(8, "little") + text)
    with pytest.raises(ValueError, match=r"00000\.safetensors is damaged .*limit of .* values"):
        fs.load(folder, like=build())
    (folder / manifest.NAME).write_bytes(text)
    with (
        mock.patch.object(json, "loads", side_effect=AssertionError),
        pytest.raises(ValueError, match=f"past the limit of [0-9,]+ {limit}"),
    ):
        fs.read_metadata(folder)


def test_a_manifest_past_the_limits_that_an_earlier_release_wrote_still_opens(folder):
    metadata = {"losses": [0] * (bounded.MAX_VALUES + 1)}
    with pytest.raises(ValueError, match="limit"):
        fs.save(build(), folder, metadata=metadata)
    with mock.patch.object(bounded, "MAX_VALUES", 2 * bounded.MAX_VALUES):
        fs.save(build(), folder, metadata=metadata)
    assert fs.read_metadata(folder) == metadata


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_that_an_editor_saved_again_loads_unless_it_was_changed(encoding, folder):
    file = folder / manifest.NAME
    text = json.dumps(json.loads(file.read_text()), indent=4, sort_keys=True)
    file.write_text(text, encoding, newline="\r\n")
    assert fs.load(folder, like=build()).step == 1
    file.write_text(text.replace('"updates": 1', '"updates": 2'), encoding)
    refused(folder, ValueError, "was edited .its checksum does not match")


def test_a_path_that_is_no_checkpoint(folder, tmp_path):
    refused(
        tmp_path / "nowhere", FileNotFoundError, "nowhere is not a checkpoint: there is no such"
    )
    refused(shards(folder)[0], FileNotFoundError, "it is a file")
    refused(tmp_path, FileNotFoundError, r"the folders in it are.*fs\.RunFolder")
    (folder / manifest.NAME).unlink()
    refused(folder, FileNotFoundError, "that save did not finish")


def test_resuming_from_a_damaged_checkpoint_raises_and_does_not_go_back(tmp_path):
    run = fs.RunFolder(tmp_path)
    run.save(build())
    run.save(train(build(), 1))
    os.truncate(run.latest() / manifest.NAME, 10)
    with pytest.raises(ValueError, match=r"step-00000001/funcshard\.json is damaged"):
        run.resume(build())


def replaced_by(make):
    return lambda folder: (shutil.rmtree(folder), make(folder))


def link_manifest(folder):
    (folder / manifest.NAME).unlink()
    (folder / manifest.NAME).symlink_to("gone")


LOSSES = {
    "dangling": (replaced_by(lambda f: f.symlink_to("gone")), "it links to gone"),
    "loop": (replaced_by(lambda f: f.symlink_to(f.name)), "it links to step-"),
    "unmounted": (replaced_by(lambda f: f.symlink_to("..")), "it links .* holds no checkpoint"),
    "file": (replaced_by(lambda f: f.touch()), r"it cannot be read \(Not a directory"),
    "no manifest": (lambda f: (f / manifest.NAME).unlink(), "it has lost its"),
    "dangling manifest": (link_manifest, r"its funcshard\.json is no manifest"),
}


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("kind", LOSSES)
def test_a_run_never_goes_back_or_starts_afresh_past_a_lost_checkpoint(kind, tmp_path):
    (lose, cause), state = LOSSES[kind], fs.init(mlp())
    for keep in (1, 2):
        run, newest = fs.RunFolder(tmp_path / str(keep), keep=keep), f"{keep}/step-00000002"
        for step in (1, 2):
            run.save(state.replace(step=step))
        with alone() as first:
            if first:
                lose(tmp_path / newest)
        for call in (run.resume, run.save, lambda _, run=run: run.latest()):
            with pytest.raises(FileNotFoundError, match=f"{newest} should be .*, but {cause}"):
                call(state)
    with alone() as first:
        if first:
            (tmp_path / newest).rename(tmp_path / "aside")
    assert run.resume(state).step == 1


def test_a_run_folder_that_is_out_of_reach_or_purged_is_not_taken_for_a_new_one(tmp_path):
    state = fs.init(mlp())
    (tmp_path / "link").symlink_to("unmounted")
    (tmp_path / "file").touch()
    for name, cause in [("link", "links to"), ("link/run", "links to"), ("file/run", "is a file")]:
        for call in (fs.RunFolder(tmp_path / name).resume, fs.RunFolder(tmp_path / name).save):
            with pytest.raises(OSError, match=cause):
                call(state)
    run = fs.RunFolder(tmp_path / "run")
    for step in (1, 2):
        run.save(state.replace(step=step))
    refusal = PermissionError(errno.EACCES, "Permission denied")  # Mode bits do not stop root.
    with (
        mock.patch("funcshard.checkpoint.folder.open", side_effect=refusal),
        pytest.raises(OSError, match=r"step-00000002 .* cannot be read \(Permission denied"),
    ):
        run.resume(state)
    for file in tmp_path.glob("run/*/*"):
        file.unlink()
    with pytest.raises(FileNotFoundError, match="step-00000002, step-00000001 are empty"):
        run.resume(state)


@pytest.mark.parametrize("earlier", [False, True])
def test_what_a_killed_or_failed_save_leaves_is_passed_over_with_a_warning(
    earlier, tmp_path, caplog
):
    run, state, steps = fs.RunFolder(tmp_path / "run"), fs.init(mlp()), set()
    if earlier:
        run.save(state.replace(step=1))

    def resume(_):
        steps.add(run.resume(state.clone()).step)

    with after_each_file_operation(resume):
        with mock.patch.object(Draft, "commit", side_effect=OSError), pytest.raises(OSError):
            run.save(state.replace(step=2))
        run.save(state.replace(step=2))
    assert steps == {int(earlier), 2}
    assert ("resumes from step-00000001" if earlier else "starts afresh") in caplog.text


@pytest.mark.ranks(1, 2)
def test_another_model_or_optimizer(folder):
    def integer_bias():
        model = mlp()
        model[0].bias = nn.Parameter(torch.zeros(10, dtype=torch.int8), False)
        return fs.init(model)

    def refuses(like, message):
        with pytest.raises(ValueError, match=message):
            fs.load(folder, like=like)

    refuses(build(width=8), r"another model\. It has .*inner.weight as float32\[7, 7\] and not")
    refuses(fs.init(mlp()), r"It lacks 0\.weight, .* `like` lacks gain, ")
    refuses(build(optimizer=fs.optim.adamw()), r"factored\(mean, rows\) for inner.weight, where")
    fs.save(fs.init(mlp()), folder)
    refuses(fs.init(mlp(), fs.optim.sgd()), r"another optimizer: adamw.* for 0\.weight, .* sgd\(\)")
    refuses(fs.init(mlp(), fs.optim.adamw(amsgrad=True)), "max_exp_avg_sq")
    refuses(integer_bias(), r"0\.bias as float32\[10\] and not int8\[10\]")
    fs.save(integer_bias(), folder)
    refuses(fs.init(mlp()), r"0\.bias as int8\[10\] and not float32\[10\]")
