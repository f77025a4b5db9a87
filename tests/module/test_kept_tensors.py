"""Tensors that outlive the step that made them can be saved and copied, once they are cloned."""

import copy
import io
import pickle

import pytest
import torch

import funcshard as fs
from tests.support.device import assert_close
from tests.support.models import mlp, mse, regression


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("engine", ["auto", "func", "autograd"])
def test_what_a_late_hook_or_a_loss_function_keeps_is_like_any_tensor_once_it_is_cloned(engine):
    def loss(model, batch, log):
        log.append(model[0](batch["x"]).detach()[:, 1:])
        return mse(model, batch)

    model, batch, hooked, logged = mlp(), regression(), [], []
    step = fs.train_step(loss, autodiff=engine)
    state, _ = step(fs.init(model, fs.optim.sgd(0)), batch, [])
    model[0].register_forward_hook(lambda module, args, out: hooked.append(out.detach()[:, 1:]))
    step(state, batch, logged)
    expected = mlp()[0](batch["x"])[:, 1:]
    for kept in (hooked[0].clone(), logged[0].clone()):
        copies = saved_and_loaded([kept]), pickle.loads(pickle.dumps([kept])), copy.deepcopy([kept])
        for (found,) in (*copies, [torch.from_numpy(kept.cpu().numpy())]):
            assert_close(found, expected)


@pytest.mark.parametrize("use", [saved_and_loaded, copy.deepcopy, lambda x: x.cpu().numpy()])
def test_inside_a_step_the_engine_changes_or_the_other_is_named(use):
    def loss(model, batch):
        use(model(batch["x"]).detach())
        return mse(model, batch)

    assert fs.train_step(loss)(fs.init(mlp()), regression())[1].engine == "autograd"
    with pytest.raises(RuntimeError, match='autodiff="autograd"'):
        fs.train_step(loss, autodiff="func")(fs.init(mlp()), regression())
