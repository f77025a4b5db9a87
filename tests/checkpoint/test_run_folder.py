"""A save deletes, replaces and exposes nothing by surprise."""

import os
import stat

import pytest

import funcshard as fs
from tests.support.models import mlp, mse, regression
from tests.support.saving import Holder, after_each_file_operation, alone, contents, meet

step = fs.train_step(mse)


def small(**options):
    return fs.init(mlp(0, (6, 3)), **options)


def trained(state, steps=1):
    for _ in range(steps):
        state, _ = step(state, regression())
    return state


def steps_in(folder):
    return sorted(int(name.removeprefix("step-")) for name in os.listdir(folder))


@pytest.mark.ranks(1, 2)
def test_another_run_cannot_replace_or_prune_a_run(tmp_path):
    first, teacher = fs.RunFolder(tmp_path, keep=1), small(trainable=[])
    first.save({"student": trained(small(), 2), "teacher": teacher})
    before = contents(first.latest())
    for run, state, steps in [
        (fs.RunFolder(tmp_path, keep=1), fs.init(mlp()), 3),
        (fs.RunFolder(tmp_path, keep=1), small(), 3),
        (fs.RunFolder(tmp_path, keep=None), small(), 2),
        (fs.RunFolder(tmp_path), small(), 1),
        (first, fs.init(mlp()), 3),
        (first, small(), 2),
    ]:
        state = trained(state, steps)
        fs.save(state, tmp_path / "best")
        for saved in (state, {"student": state, "teacher": teacher}):
            with pytest.raises(FileExistsError, match="`resume`"):
                run.save(saved)
    assert contents(first.latest()) == before and len(os.listdir(tmp_path)) == 2


def test_a_state_that_comes_from_the_run_goes_on_with_it(tmp_path):
    def run():
        return fs.RunFolder(tmp_path, keep=2)

    run().save(state := trained(small()))
    run().save(state := trained(state))
    run().save(trained(run().resume(small())))
    run().save(trained(fs.load(run().latest(), like=small())))
    run().latest().rename(best := tmp_path / "step-00000004-best")
    run().save(trained(fs.load(best, like=small())).clone())
    assert sorted(os.listdir(tmp_path)) == ["step-00000003", best.name, "step-00000005"]


@pytest.mark.parametrize("teacher", ["frozen", "loaded", "donated", "trained here"])
def test_a_teacher_at_a_later_step_leaves_keep_checkpoints(teacher, tmp_path):
    def parts():
        state = small(trainable=[] if teacher == "frozen" else None).replace(step=4999).clone()
        state = state.replace(step=5000) if teacher == "frozen" else trained(state)
        if teacher in ("loaded", "donated"):
            fs.save(state, tmp_path / "teacher")
            state = fs.load(tmp_path / "teacher", like=small(), donate=teacher == "donated")
        return {"teacher": state, "student": small(), "x": Holder()}

    for last in (4, 8):  # The second time is a restart.
        run = fs.RunFolder(tmp_path / "run", keep=3)
        now = run.resume(parts()) if last == 8 or teacher == "trained here" else parts()
        while now["student"].step < last:
            now["student"] = trained(now["student"])
            run.save(now)
            run.save(now)
        assert steps_in(tmp_path / "run") == [last - 2, last - 1, last]
    now["student"] = now["student"].replace(step=7)
    with pytest.raises(FileExistsError, match="later than this state's step, 7"):
        run.save(now)


def test_saves_differ_in_name_when_the_state_that_is_ahead_stops_training(tmp_path):
    run, parts = fs.RunFolder(tmp_path), {"first": trained(small(), 5), "second": small()}
    for _ in range(3):
        run.save(parts)
        parts["second"] = trained(parts["second"])
    assert steps_in(tmp_path) == [5, 6, 7]
    assert run.resume(parts)["second"].step == 2


@pytest.mark.parametrize("dropped", ["average", "state"])
def test_the_last_copy_of_what_a_restart_leaves_out_is_kept(dropped, tmp_path):
    run = fs.RunFolder(tmp_path, keep=2)
    parts = {"model": small(ema=fs.EMA(0.5)), "critic": small()}
    for number in range(6):
        if number == 2:
            fewer = {"model": small(), "critic": small()}
            parts = run.resume(fewer if dropped == "average" else {"model": parts["model"]})
        parts["model"] = trained(parts["model"])
        run.save(parts)
    assert steps_in(tmp_path) == [2, 5, 6]


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize(("mode", "background"), [(0o600, False), (0o440, True), (0o664, False)])
def test_a_checkpoint_that_is_replaced_keeps_its_modes(mode, background, tmp_path):
    def modes():
        return {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.glob("funcshard*")}

    def check(_):
        assert fs.world_size() > 1 or all(each & ~(mode | 0o600) == 0 for each in modes())

    fs.save(state := small(), tmp_path)
    with alone() as first:
        for file in tmp_path.iterdir() if first else ():
            file.chmod(mode)
    with after_each_file_operation(check):
        fs.save({"model": state, "x": Holder(fs.rank())}, tmp_path, background=background).wait()
    meet()
    assert modes() == {mode}


def test_an_average_of_another_length_is_refused(tmp_path):
    fs.save(small(ema=fs.EMA.power(0.1)), tmp_path)
    with pytest.raises(ValueError, match="another length"):
        fs.load(tmp_path, like=small(ema=fs.EMA.power(0.2)))
