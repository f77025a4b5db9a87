"""Accelerate loops, sharded and with the stock accelerator's DDP, on the same ranks."""

import copy
import shutil
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import accelerate
import pytest
import torch
import torch.nn.functional as F
from accelerate.state import PartialState
from accelerate.utils import DDPCommunicationHookType, DistributedDataParallelKwargs
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import funcshard as fs
from examples import accelerate_diffusion as example
from funcshard.integrations.accelerate import sharded
from tests.support.budgets import Shortage, warnings_logged
from tests.support.device import DEVICE, ON_GPU, assert_close, on_host
from tests.support.models import mlp, regression
from tests.support.trainers import sandbox

SMALL_UNITS = {"transport": "collective", "bucket_size": 64}
LEVELS = ["optimizer", "grads", "params"]
pytestmark = pytest.mark.filterwarnings("ignore")


@contextmanager
def accelerating(shard, options=None, **arguments):
    """With `shard=None`, it is the stock one."""
    kind = accelerate.Accelerator
    if shard:
        kind = sharded(kind, **{"shard": shard, **SMALL_UNITS, **(options or {})})
    unused = [DistributedDataParallelKwargs(find_unused_parameters=True)]
    with sandbox():
        yield kind(**{"cpu": not ON_GPU, "kwargs_handlers": unused, **arguments})
        fs.barrier()


def compare(loop, shard, tolerance=1e-5, options=None, **arguments):
    results = []
    for level in (None, shard):
        with accelerating(level, options, **arguments) as accelerator:
            results.append(on_host(loop(accelerator)))
    assert_close(*results, rtol=tolerance, atol=tolerance)
    return results[1]


def batches(count, start=0):
    for number in range(start, count):
        yield [t.to(DEVICE) for t in regression(4, 100 * fs.rank() + number).values()]


def weights(accelerator, *models):
    return [copy.deepcopy(accelerator.get_state_dict(model)) for model in models]


def sgd(params, lr=0.1):
    """Adam would hide a gradient that is off by a factor."""
    return torch.optim.SGD(params, lr, momentum=0.9, weight_decay=0.1)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", LEVELS)
@pytest.mark.parametrize("accumulate", [1, 3])
def test_losses_draws_norms_and_weights_equal_the_stock_accelerators(shard, accumulate):
    def loop(accelerator):
        model, teacher = nn.Sequential(mlp(), nn.Dropout(0.2)), mlp(1).requires_grad_(False)
        model[0][0].bias.requires_grad_(False)
        optimizer = sgd([{"params": model.parameters()}, {"params": []}])
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        loader = DataLoader(TensorDataset(*regression(27).values()), 2, shuffle=True)
        model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
        if hasattr(accelerator, "sharded_state"):  # On a CPU, DDP refuses a frozen model.
            teacher = accelerator.prepare(teacher)
        else:
            teacher.to(DEVICE)
        torch.manual_seed(fs.rank())
        seen = []
        for x, y in loader:
            with accelerator.accumulate(model):
                loss = F.mse_loss(model(x + torch.randn_like(x)), y + teacher(x))
                seen.append(accelerator.gather_for_metrics(x[:, 0] * loss.detach()))
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    seen.append(accelerator.clip_grad_norm_(model.parameters(), 0.5))
                    seen.append(accelerator.clip_grad_norm_(model.parameters(), torch.inf))
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
        with torch.no_grad():
            seen.append(model.eval()(x))
        return seen, schedule.get_last_lr(), weights(accelerator, model), torch.rand(2)

    compare(loop, shard, gradient_accumulation_steps=accumulate)


def zeroing_late(accelerator, model, optimizer, number, x, y):
    loss = F.mse_loss(model(x), y)
    model.zero_grad()
    accelerator.backward(loss)
    optimizer.step()


def never_zeroing(accelerator, model, optimizer, number, x, y):
    accelerator.backward(F.mse_loss(model(x), y))
    optimizer.step()


def accumulating_by_hand(accelerator, model, optimizer, number, x, y):
    with accelerator.no_sync(model) if number % 3 == 0 else nullcontext():
        accelerator.backward(F.mse_loss(model(x), y))
    if number % 3 == 2:
        optimizer.step()
        optimizer.zero_grad()


def with_plain_backward(accelerator, model, optimizer, number, x, y):
    F.mse_loss(model(x), y).backward()
    norm = accelerator.clip_grad_norm_(model.parameters(), 0.3)
    optimizer.step()
    optimizer.zero_grad()
    return norm


def in_eval_mode(accelerator, model, optimizer, number, x, y):
    model.eval()
    loss = F.mse_loss(model(x), y)
    loss.backward() if number % 2 else accelerator.backward(loss)
    norm = accelerator.clip_grad_norm_(model.parameters(), 0.3)
    optimizer.step()
    optimizer.zero_grad()
    return norm


def editing_gradients(accelerator, model, optimizer, number, x, y):
    accelerator.backward(F.mse_loss(model(x), y))
    first, *rest = model.parameters()
    first.grad[2:] = 0
    norms = [accelerator.clip_grad_norm_(rest, 0.2, norm_type=1), first.grad.norm()]
    accelerator.clip_grad_value_(model.parameters(), 0.02)
    optimizer.step()
    optimizer.zero_grad()
    return norms


def skipping_batches(accelerator, model, optimizer, number, x, y):
    accelerator.backward(F.mse_loss(model(x), y))
    if number % 2:
        optimizer.step()
    optimizer.zero_grad()


def keeping_zeros(accelerator, model, optimizer, number, x, y):
    """A layer that has had a gradient goes on decaying."""
    accelerator.unwrap_model(model)[0].requires_grad_(number < 2)
    accelerator.backward(F.mse_loss(model(x), y))
    optimizer.step()
    optimizer.zero_grad(set_to_none=number == 4)


def with_a_penalty(accelerator, model, optimizer, number, x, y):
    kept = optimizer.param_groups[0]["params"]
    loss = F.mse_loss(model(x), y) + sum(param.square().sum() for param in kept) / 10
    [grad] = torch.autograd.grad(loss, kept[:1], retain_graph=True)
    accelerator.backward(loss * grad.norm().detach())
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", LEVELS)
@pytest.mark.parametrize(
    "step",
    [
        *(zeroing_late, never_zeroing, accumulating_by_hand, with_plain_backward, in_eval_mode),
        *(editing_gradients, skipping_batches, keeping_zeros, with_a_penalty),
    ],
)
def test_a_loop_may_order_its_calls_in_any_way(step, shard):
    def loop(accelerator):
        model, optimizer = accelerator.prepare(model := mlp(), sgd(model.parameters()))
        pairs = enumerate(batches(6))
        seen = [step(accelerator, model, optimizer, number, *batch) for number, batch in pairs]
        return seen, weights(accelerator, model)

    compare(loop, shard)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", LEVELS)
@pytest.mark.parametrize("at_once", [True, False])
def test_a_gan_has_two_models_and_two_optimizers(shard, at_once):
    def loop(accelerator):
        maker, judge = mlp(), mlp(1, (3, 5, 1))
        parts = [maker, sgd(maker.parameters()), judge, torch.optim.Adam(judge.parameters(), 0.01)]
        prepared = accelerator.prepare(*parts) if at_once else map(accelerator.prepare, parts)
        maker, making, judge, judging = prepared
        for x, real in batches(4):
            fake = maker(x)
            judging.zero_grad()
            accelerator.backward(F.softplus(-judge(real)).mean())
            accelerator.backward(F.softplus(judge(fake.detach())).mean())
            judging.step()
            making.zero_grad()
            accelerator.backward(F.softplus(-judge(fake)).mean())
            accelerator.clip_grad_norm_(maker.parameters(), 0.05)
            making.step()
        states = [copy.deepcopy(each.state_dict()["state"]) for each in (making, judging)]
        return weights(accelerator, maker, judge), states

    compare(loop, shard)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.pictures = mlp(), mlp(1, (3, 9, 9, 3))

    def forward(self, x, has_pictures):
        return self.pictures(self.text(x)) if has_pictures else self.text(x)


@pytest.mark.ranks(2)
def test_ranks_take_different_paths_around_a_collective():
    def loop(accelerator):
        model, optimizer = accelerator.prepare(model := Branching(), sgd(model.parameters()))
        losses = []
        for number, (x, y) in enumerate(batches(6)):
            loss = F.mse_loss(model(x, (number // 2 + fs.rank()) % 3 == 0), y)
            losses.append(accelerator.reduce(loss.detach(), "mean"))
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        return losses, weights(accelerator, model)

    compare(loop, "params")


def train(accelerator, model, optimizer, stop, start=0):
    for x, y in batches(stop, start):
        with accelerator.accumulate(model):
            dtype = next(model.parameters()).dtype
            noisy = (x + torch.randn_like(x)).to(dtype if not accelerator.native_amp else x.dtype)
            accelerator.backward(F.mse_loss(model(noisy).float(), y))
            optimizer.step()
            optimizer.zero_grad()


def prepared(accelerator, dtype=torch.float32):
    model = mlp().to(dtype)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01))
    torch.manual_seed(fs.rank())
    return model, optimizer


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_is_close_and_keeps_fp32_weights(precision):
    def loop(accelerator):
        model, optimizer = accelerator.prepare(model := mlp(), sgd(model.parameters()))
        torch.manual_seed(fs.rank())
        train(accelerator, model, optimizer, 6)
        return weights(accelerator, model), accelerator.scaler and accelerator.scaler.get_scale()

    compare(loop, "params", 2e-2, mixed_precision=precision)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", ["grads", "params"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("alone", [True, False])
def test_a_resumed_run_equals_an_unbroken_one(shard, dtype, alone, tmp_path):
    def outcome(accelerator):
        state = accelerator.sharded_state
        return fs.gather([state.trainable, state.opt_state, state.ema]), state.step, torch.rand(2)

    start = partial(accelerating, shard, {"ema": fs.EMA(0.5)}, gradient_accumulation_steps=2)
    with start() as accelerator:
        parts = prepared(accelerator, dtype)
        train(accelerator, *parts, 4)
        if accelerator.is_main_process or not alone:
            accelerator.save_state(tmp_path)
        train(accelerator, *parts, 8, 4)
        unbroken = outcome(accelerator)
    with start() as accelerator:
        parts = prepared(accelerator, dtype)
        accelerator.load_state(tmp_path)
        train(accelerator, *parts, 8, 4)
        assert_close(outcome(accelerator), unbroken, rtol=0, atol=0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("levels", [(None, "params"), ("params", None)])
def test_stock_and_sharded_accelerators_resume_each_others_folders(levels, tmp_path):
    results = []
    for shard in levels:
        with accelerating(shard) as accelerator:
            model, optimizer = prepared(accelerator)
            if results:
                accelerator.load_state(tmp_path)
            else:
                train(accelerator, model, optimizer, 2)
                accelerator.save_state(tmp_path)
            train(accelerator, model, optimizer, 4, 2)
            results.append(weights(accelerator, model))
    assert_close(*results)


def test_a_save_that_was_cut_short_is_not_resumed(tmp_path):
    with accelerating("grads") as accelerator:
        _, optimizer = prepared(accelerator)
        accelerator.save_state(tmp_path)
        with (
            mock.patch.object(optimizer, "state_dict", side_effect=OSError),
            pytest.raises(OSError),
        ):
            accelerator.save_state(tmp_path)
        with pytest.raises(FileNotFoundError, match="never finished"):
            accelerator.load_state(tmp_path)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("lora", [[], ["--lora"]], ids=["full", "lora"])
def test_the_example_equals_its_stock_run_and_resumes(lora, tmp_path):
    def run(name, *flags):
        arguments = ["--steps", "4", "--save-every", "2", "--out", str(tmp_path / name), *lora]
        with sandbox(), mock.patch.object(PartialState, "destroy_process_group"):
            losses = example.train(example.parse([*arguments, *flags]))
            fs.barrier()
        [file] = (tmp_path / name / "final").glob("*.safetensors")
        return losses, load_file(file)

    ours = run("ours", "--shard", "params")
    assert_close(ours, run("stock", "--stock"), rtol=1e-3, atol=1e-4)
    if fs.rank() == 0:
        shutil.copytree(tmp_path / "ours/step-2", tmp_path / "again/step-2")
    fs.barrier()
    assert_close(run("again", "--shard", "params"), (ours[0][4:], ours[1]), rtol=0, atol=0)


@pytest.mark.ranks(1, 2)
def test_a_budget_changes_no_result_and_a_shortage_is_raised_on_all_ranks():
    def loop(accelerator):
        model, optimizer = prepared(accelerator)
        train(accelerator, model, optimizer, 6)
        return weights(accelerator, model)

    options = {"shard": None, "memory": "1GB"}
    expected = compare(loop, "grads", options=options, gradient_accumulation_steps=2)
    with accelerating("grads", options, gradient_accumulation_steps=2) as accelerator:
        model, optimizer = prepared(accelerator)
        Shortage(model[2], "forward").arm(1)
        with pytest.raises(torch.OutOfMemoryError, match="cannot repeat it"):
            train(accelerator, model, optimizer, 1)
        accelerator.step = 0
        torch.manual_seed(fs.rank())
        train(accelerator, model, optimizer, 6)
        assert_close(weights(accelerator, model), expected)
        assert accelerator.sharded_state.plan is not None


def test_what_cannot_be_honoured_is_refused_by_name():
    hook = DistributedDataParallelKwargs(comm_hook=DDPCommunicationHookType.FP16)
    for name, arguments in {
        "fsdp_plugin": {"fsdp_plugin": object()},
        "deepspeed_plugin": {"deepspeed_plugin": object()},
        "comm_hook": {"kwargs_handlers": [hook]},
        "backend": {"dynamo_backend": "eager"},
    }.items():
        with pytest.raises(ValueError, match=name), accelerating("grads", **arguments):
            pass
    with pytest.raises(TypeError, match="no option 'trainable'"):
        sharded(accelerate.Accelerator, trainable="*")
    with accelerating("grads", {"ema": fs.EMA(0.9)}) as accelerator:
        with pytest.raises(ValueError, match="join_uneven_inputs"):
            accelerator.join_uneven_inputs([])
        with pytest.raises(RuntimeError, match="only what it has prepared"):
            accelerator.backward(torch.ones(()))
        with pytest.raises(ValueError, match="ema= would advance"):
            accelerator.prepare(model := mlp(), *(sgd(model[n].parameters()) for n in (0, 2)))


def test_a_gradient_or_a_step_that_bypasses_the_accelerator_is_refused():
    with accelerating("grads") as accelerator:
        model, [(x, y)] = mlp(), batches(1)
        own = sgd(model[0].parameters())
        model, optimizer = accelerator.prepare(model, sgd(model[2].parameters()))
        accelerator.backward(loss := F.mse_loss(model(x), y), retain_graph=True)
        with pytest.raises(RuntimeError, match="would bypass the trainer"):
            loss.backward(retain_graph=True)
        with pytest.raises(RuntimeError, match="that the trainer does not know"):
            own.step()
        loss = model(x.requires_grad_()).sum()
        optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            accelerator.backward(loss)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("zeroes", [False, True])
def test_an_error_in_a_later_microbatch_never_leaves_a_part_of_the_gradient(zeroes):
    with accelerating("params") as accelerator, warnings_logged() as lines:
        accelerator.gradient_accumulation_steps = 3
        nn.init.zeros_((model := nn.Linear(1, 1, bias=False)).weight)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1))
        for x in [30.0], [1.0, 1.0], [3.0], [3.0], [6.0], [9.0]:
            try:
                with accelerator.accumulate(model):
                    accelerator.backward(model(torch.tensor(x).to(accelerator.device)).sum())
                    optimizer.step()
                    optimizer.zero_grad()
            except RuntimeError:
                if zeroes:
                    model.zero_grad()
        assert model.weight.item() == pytest.approx(-7 if zeroes else -6)
    assert len(lines) == (fs.rank() == 0 and not zeroes)
