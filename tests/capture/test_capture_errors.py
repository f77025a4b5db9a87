"""What cannot be captured runs eagerly or is refused, and the recipes for common libraries work."""

import gc
import itertools
import queue
import random
import weakref
from argparse import Namespace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import funcshard as fs
from funcshard.capture import capturer as capture
from funcshard.capture import cuda
from funcshard.capture.guard import Guard
from funcshard.distributed.job import groups
from funcshard.state.state import storage_of
from tests.distributed.test_faults import reports
from tests.support.capture import Net, Pair, batch_of, counted, logged, noisy_loss, scheduled
from tests.support.device import DEVICE, on_device
from tests.support.models import mlp, mse, regression
from tests.support.plain import assert_identical, snapshot

MISTAKES = {
    "item": (lambda x: x.sum().item(), "reads a tensor's value"),
    "if": (lambda x: 1 if x.sum() > 0 else 2, "reads a tensor's value"),
    "tolist": (lambda x: x.tolist(), "reads a tensor's value"),
    "numpy": (lambda x: x.detach().cpu().numpy(), "reads a tensor's value"),
    "print": (lambda x: print(x), "reads a tensor's value"),
    "draw": (lambda x: bool(torch.rand(()) < 0.5), "reads a tensor's value"),
    "mask": (lambda x: x[x > 0], "shape depends on values"),
    "unique": (lambda x: x.unique(), "shape depends on values"),
    "classes": (lambda x: F.one_hot(x.abs().long()), "reads a tensor's value"),
    "split": (lambda x: x.tensor_split(x[0, :1].long()), "shape depends on values"),
    "seed": (lambda x: (torch.manual_seed(0), torch.rand_like(x)), "calls torch.manual_seed"),
    "normal": (lambda x: torch.distributions.Normal(x, 1, True), "validate_args=False"),
    "generator": (lambda x: torch.rand(2, generator=torch.Generator()), "generator of its own"),
}


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("shard", ["grads", "params"])
def test_a_mistake_on_one_rank_is_raised_on_all_with_its_line_and_changes_nothing(shard):
    def loss(model, batch, mistake):
        output = model(batch["x"])
        if mistake and fs.rank() == fs.world_size() - 1:
            MISTAKES[mistake][0](output)
        return output.square().mean()

    state = fs.init(Net(), **scheduled(shard=shard, transport="collective"))
    step, evaluate = fs.train_step(loss, capture=True), fs.eval_step(loss, capture=True)
    state, _ = step(state, batch_of(0), None)
    before = snapshot(state)
    for name, (_, cause) in MISTAKES.items():
        for call in (step, evaluate):
            with pytest.raises(ValueError, match=cause) as error:
                call(state, batch_of(0), name)
            assert "MISTAKES[mistake][0](output)" in str(error.value)
            assert f'"{name}": (lambda x' in str(error.value)
    assert_identical(snapshot(state), before)
    assert step(state, batch_of(1), None)[0].step == 2


def test_constants_may_be_read():
    def loss(model, batch):
        size = int(torch.arange(4).max()) + torch.tensor([1, 2]).tolist()[1]
        skip = torch.rand([]) < 0.0  # As transformers' layer drop does.
        return model(batch["x"])[:, :size].mean() * (0 if skip else 1)

    pair = Pair(loss_fn=loss)
    assert pair.run(2) == [False, True]
    pair.check()


def test_on_a_gpu_the_host_may_not_feed_or_read_the_device():
    """`meta` stands in for the GPU."""
    device = torch.device("meta")
    x = torch.ones(2, device=device)
    with Guard(device).watching():
        x + torch.tensor([1.0, 2.0], device=device) + torch.arange(2).to(device)
        with pytest.raises(ValueError, match="draws random numbers on the CPU"):
            (torch.randn(2) * 2).to(device)
        with pytest.raises(ValueError, match="draws random numbers on the CPU"):
            x * torch.rand(())
        with pytest.raises(ValueError, match="reads a tensor's value"):
            x.cpu()


def test_the_seed_that_attention_returns_on_the_host_is_no_draw():
    library = torch.library.Library("capture_test", "DEF")
    library.define("attend(Tensor x) -> (Tensor, Tensor)")
    library.define("attend_backward(Tensor x, Tensor seed) -> Tensor")
    library.impl("attend", lambda x: (x.clone(), torch.empty((), dtype=torch.long)), "Meta")
    library.impl("attend_backward", lambda x, seed: x.clone(), "Meta")
    x, guard = torch.ones(2, device="meta"), Guard(torch.device("meta"))
    with guard.watching():
        assert guard.varies(
            torch.ops.capture_test.attend_backward(*torch.ops.capture_test.attend(x))
        )


def test_a_cuda_graph_keeps_its_own_copy_of_what_comes_from_the_host():
    graph = SimpleNamespace(device=torch.device("meta"), constants=[])
    x = torch.ones(3, device="meta")
    with cuda._Recorder(graph, None).watching():
        x[torch.tensor([0, 2])] * torch.tensor(5.0).to("meta") * 7
        x[x > 0] = 0
    assert [values.tolist() for _, values in graph.constants] == [[0, 2], 5]


def test_a_cuda_graph_cannot_advance_a_counter_on_the_host():
    counter = torch.zeros((), device="cpu")
    with cuda._Recorder(SimpleNamespace(device=torch.device("meta")), None).watching():
        torch.zeros(2, device="cpu").add_(counter)
        with pytest.raises(ValueError, match="changes a tensor on the CPU"):
            counter += 1
    assert counter == 0


def test_a_cuda_graph_has_room_for_each_microbatchs_generator(monkeypatch):
    class Newer:
        """torch 2.16 allows eight by default, and deprecates registering them."""

        def __new__(cls, keep_graph=False, num_rng_states=8):
            return num_rng_states

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Newer)
    assert cuda._graph_for([None] * 16) == 17


def test_a_lent_tensor_shares_its_memory_and_does_not_keep_it():
    memory = np.arange(6.0)
    tensor = torch.from_numpy(memory)[2:]
    lent, storage = cuda.CudaGraph.lend(None, tensor), weakref.ref(tensor.untyped_storage())
    del tensor
    memory[3] = 9
    assert storage() is None and lent.tolist() == [2, 9, 4, 5]


class Carries(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.mean = torch.zeros((), device=DEVICE)

    def forward(self, x):
        self.mean = self.mean.lerp(x.mean(), 0.1)
        return super().forward(x - self.mean)


class Grows(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("seen", torch.zeros(0))

    def forward(self, x):
        self.seen = torch.cat([self.seen, x[0]])
        return super().forward(x)


class Clamps(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)

    def forward(self, x):
        self.bias.data.clamp_(-0.1, 0.1)
        return super().forward(x)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize(
    ("make", "cause"),
    [(Carries, "replaces the attribute mean"), (Grows, "shape, dtype"), (Clamps, "weights bias")],
)
def test_what_only_a_second_run_shows_is_raised_by_the_next_call(make, cause):
    step = fs.train_step(mse, autodiff="autograd", capture=True)
    state, _ = step(fs.init(make()), regression())
    before = snapshot(state)
    for _ in range(2):
        with pytest.raises(ValueError, match=cause):
            step(state, regression())
    assert_identical(snapshot(state), before)


def test_a_first_call_that_sets_the_model_up_is_an_ordinary_step():
    class SetsUp(nn.Linear):
        def __init__(self):
            torch.manual_seed(0)
            super().__init__(8, 8)
            self.register_buffer("table", torch.zeros(0))
            self.is_ready = False

        def forward(self, x, route):
            if not self.is_ready:
                self.bias.data.copy_(-x.mean(0))
                self.is_ready = True
            if len(self.table) < len(x):
                self.table = torch.arange(len(x)).to(x)
            return super().forward(x) + self.table[: len(x), None]

    with logged() as messages:
        pair = Pair(SetsUp, autodiff="autograd")
        replayed = [pair.step(batch_of(n, rows)) for n, rows in enumerate([4, 4, 6, 4, 6, 4])]
    assert replayed == [False, True, False, False, True, True] and not messages
    pair.check()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("transport", ["peer", "collective"])
@pytest.mark.cpu("errors in kernels, which end a GPU's process")
def test_an_error_in_a_replay_is_raised_on_all_ranks(transport):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 8))
    state = fs.init(model, shard="params", transport=transport)
    step = fs.train_step(lambda model, tokens: model(tokens).mean(), capture=True)
    state, _ = step(state, torch.tensor([1]))
    before = snapshot(state)
    with pytest.raises(IndexError):
        step(state, torch.tensor([9 * fs.rank()]))
    assert_identical(snapshot(state), before)
    assert not step(state, torch.tensor([2]))[1].skipped


@pytest.mark.ranks(2)
def test_ranks_that_disagree_on_a_rate_do_not_update():
    rule = fs.optim.adamw(lambda updates: 0.01 * (1 + fs.rank() * (updates > 1)))
    state, step = fs.init(mlp(), rule), fs.train_step(mse, capture=True)
    for _ in range(2):
        state, _ = step(state, regression())
    with pytest.raises(ValueError, match="ranks disagree"):
        step(state, regression())
    assert state.step == 2


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize(
    "make",
    [
        lambda: random.seed(0) or random,
        lambda: np.random.seed(0) or np.random,
        lambda: random.Random(0),
        lambda: np.random.RandomState(0),
        lambda: np.random.default_rng(0),
    ],
)
def test_a_loss_that_draws_from_python_or_numpy_on_any_rank_runs_eagerly(make):
    def float_from(generator):
        return generator.random()

    def loss(model, batch, draw):
        return mse(model, batch) * (draw() if fs.rank() == 0 else 1)

    replayed, messages = eager_and_captured(loss, lambda: partial(float_from, make()))
    assert not any(replayed)
    assert ["NumPy's generator" in message for message in messages] == [True] * (fs.rank() == 0)


def eager_and_captured(loss_fn, make_argument, edit=lambda argument, model: None, make=mlp):
    """Checks six steps with an edit half-way. Returns which were replayed, and the warnings."""
    losses, (loss, calls) = {}, counted(loss_fn)
    for captures in (False, True):
        model, argument, replayed = make(), make_argument(), []
        state, step = fs.init(model), fs.train_step(loss, autodiff="autograd", capture=captures)
        with logged() as messages:
            for number in range(6):
                before = number == 3 and edit(argument, model), len(calls)
                state, metrics = step(state, regression(8, number), argument)
                losses.setdefault(captures, []).append(metrics.loss)
                replayed.append(len(calls) == before[1])
    assert losses[True] == losses[False]
    return replayed, messages


@pytest.mark.ranks(1, 2)
def test_an_argument_that_the_loss_sets_up_can_still_be_edited():
    def loss(model, batch, options):
        return mse(model, batch) * options["scale"] + options.setdefault("shift", 1)

    def make():
        return {"scale": 1} | ({"shift": 1} if fs.rank() else {})

    replayed, messages = eager_and_captured(loss, make, lambda o, _: o.update(scale=2))
    assert replayed == [False, False, True, False, True, True] and not messages


@pytest.mark.parametrize("first", [0, torch.zeros(())])
def test_a_loss_that_keeps_changing_an_argument_runs_eagerly(first):
    def loss(model, batch, box):
        box.total = box.total + 1
        return mse(model, batch) * box.total

    replayed, messages = eager_and_captured(loss, lambda: SimpleNamespace(total=first))
    assert not any(replayed) and "changes args[0].total each time" in messages[0]


class Scaled(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(6, 3)
        self.lazy, self.scales, self.shifts = None, {"default": 1}, [0]
        self.handle = self.register_forward_hook(lambda _, x, y: y)

    def forward(self, x):
        self.lazy, self.rows = self.lazy or 1, len(x)
        return super().forward(x) * self.lazy * self.scales["default"] + self.shifts[0]


def swap_hook(model):
    model.handle.remove()
    model.register_forward_hook(lambda _, x, y: 2 * y)


@pytest.mark.parametrize(
    "edit",
    [
        lambda _, model: setattr(model, "lazy", 5),
        lambda _, model: model.scales.update(default=2),
        lambda _, model: model.shifts.insert(0, 1),
        lambda _, model: swap_hook(model),
        lambda given, _: setattr(given[0].loss, "scale", 2),
        lambda given, _: setattr(given[1][0].bias, "data", torch.ones(3, device=DEVICE)),
        lambda given, _: given[1][1].eval(),
    ],
)
def test_edits_deep_in_the_model_or_an_argument_make_a_new_kind(edit):
    def loss(model, batch, given):
        return mse(model, batch | {"y": given[1](batch["y"])}) * given[0].loss.scale

    def make():
        teacher = nn.Sequential(nn.Linear(3, 3), nn.Dropout()).requires_grad_(False)
        return Namespace(loss=Namespace(scale=1)), teacher.to(DEVICE)

    assert eager_and_captured(loss, make, edit, Scaled) == ([False, True, True] * 2, [])


def test_a_module_that_notes_its_last_shape_is_replayed_for_each():
    pair = Pair(Scaled, mse, autodiff="autograd")
    assert [pair.step(regression(rows)) for rows in [4, 6] * 3][-2:] == [True, True]
    pair.check()


def test_a_write_to_one_of_two_inputs_on_the_same_memory_is_refused():
    def loss(model, batch):
        return F.mse_loss(model(batch["x"]), batch["y"].clamp_(min=0))

    x, step = torch.randn(4, 8), fs.train_step(loss, autodiff="autograd", capture=True)
    state, _ = step(fs.init(Net()), {"x": x, "y": x.clone()})
    with pytest.raises(ValueError, match="share memory"):
        step(state, {"x": x, "y": x})


class Counts(nn.Linear):
    def __init__(self, how):
        torch.manual_seed(0)
        super().__init__(6, 3)
        self.how, self.calls, self.log, self.stats = how, 0, [], {"calls": 0}

    def forward(self, x):
        self.shape, self.where = x.shape, (x.device, x.dtype)
        if self.how == "attribute":
            self.calls += 1
        if self.how == "list":
            self.log.append(None)
        if self.how == "dict":
            self.stats["calls"] += 1
        if self.how == "output":
            self.last = x.sum()
        return super().forward(x) * (1 + self.calls + len(self.log) + self.stats["calls"])


@pytest.mark.parametrize("how", ["attribute", "list", "dict", "output", "nothing"])
def test_a_module_that_changes_its_attributes_in_every_forward_runs_eagerly(how):
    models = []
    replayed, messages = eager_and_captured(
        lambda model, batch, _: mse(model, batch),
        lambda: None,
        make=lambda: models.append(Counts(how)) or models[-1],
    )
    assert replayed[1:] == [how == "nothing"] * 5 and len(messages) == (how != "nothing")
    assert_identical(*(getattr(model, "last", 0) for model in models))


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("autodiff", ["func", "autograd"])
def test_a_counter_that_cannot_be_put_back_is_refused_with_its_line(autodiff):
    def loss(model, batch):
        return mse(model, batch) * (next(counter) if fs.rank() == 0 else 1)

    counter, step = itertools.count(5), fs.train_step(loss, autodiff=autodiff, capture=True)
    state, _ = step(fs.init(mlp()), regression())
    before = snapshot(state)
    with pytest.raises(ValueError, match=r"5 and then 6, at .*test_capture_errors.py:\d+"):
        step(state, regression())
    assert_identical(snapshot(state), before)


@pytest.mark.ranks(1, 2)
def test_changing_shapes_get_one_warning_and_run_eagerly_past_the_limit():
    pair = Pair(init=scheduled())
    with logged() as messages, mock.patch.object(capture, "MAX_GRAPHS", 6):
        for _ in range(2):
            replayed = [pair.step(batch_of(rows, rows)) for rows in range(2, 10)]
    assert replayed == [True] * 6 + [False] * 2
    assert len(messages) == 1 and "batch['x']: (6, 8) of torch.float32 after (5, 8)" in messages[0]
    pair.check()


def test_whatever_is_no_tensor_is_part_of_the_kind():
    class Batch:
        def __init__(self, x):
            self.x = x

    def loss(model, batch, array, options):
        return model(batch.x).mean() * torch.from_numpy(array).sum() * options.scale

    class Options:
        scale = 1

    pair, options, x = Pair(loss_fn=loss), Options(), on_device(batch_of(0)["x"])
    assert [pair.step(Batch(x + n), np.ones(2), options) for n in range(2)] == [False, True]
    assert not pair.step(Batch(x), np.full(2, 2.0), options)
    options.scale = 3
    assert not pair.step(Batch(x), np.ones(2), options)
    scales = [
        SimpleNamespace(scale=value) for value in (2, 2, 2.0, torch.ones(()), torch.ones(()) * 5)
    ]
    assert [pair.step(Batch(x), np.ones(2), s) for s in scales] == [False, True, False, False, True]
    pair.check()


def test_a_rule_that_needs_its_numbers_on_the_host_runs_after_the_graph():
    def update(param, grad, state, step):
        return param.sub(grad, alpha=step.lr if step.count > 2 else 0), state

    init = scheduled(lambda lr: fs.optim.Rule(lambda _: {}, update, lr=lr, elementwise=True))
    with logged() as messages:
        pair = Pair(init=init)
        assert pair.run(4) == [False, True, True, True]
    assert len(messages) == 1 and "update runs eagerly" in messages[0]
    pair.check()


def test_options_that_cannot_be_captured_are_refused():
    with pytest.raises(ValueError, match="needs donate=True"):
        fs.train_step(mse, capture=True, donate=False)
    with pytest.raises(TypeError, match="True or False"):
        fs.eval_step(mse, capture="yes")
    state = fs.init(mlp(), ema=fs.EMA(0.9), offload=True)
    with pytest.raises(ValueError, match="offload"):
        fs.eval_step(mse, weights="ema", capture=True)(state, regression())
    with pytest.raises(ValueError, match=r"dense tensors only, which batch\['x'\]"):
        fs.train_step(mse, capture=True)(state, {"x": torch.eye(6).to_sparse()})


def test_graphs_go_with_their_state_or_step():
    def graph_of(state):
        [entries] = storage_of(state).static.graphs.values()
        return weakref.ref(next(iter(next(iter(entries.values())).replays.values())).graph)

    step = fs.train_step(noisy_loss, capture=True)
    state, _ = step(fs.init(Net()), batch_of(0))
    graph = graph_of(state)
    state = fs.set_trainable(state, "blocks.*")
    gc.collect()
    assert graph() is None
    graph = graph_of(step(state, batch_of(0))[0])
    del step
    gc.collect()
    assert graph() is None


def destroy_the_group():
    fs.init(mlp())
    order = []
    groups.before_closing.append(lambda: order.append(dist.is_initialized()))
    dist.destroy_process_group(dist.new_group())
    order.append("a subgroup is gone")
    dist.destroy_process_group()
    return order


def test_graphs_are_freed_before_the_process_groups_are():
    assert reports(destroy_the_group, victim=None, ranks=2) == [["a subgroup is gone", True]] * 2


def destroy_a_subgroup_that_waits_for_the_graphs():
    """NCCL does, with no frame of Python's below torch's."""
    fs.init(mlp())
    freed = queue.SimpleQueue()
    groups.before_closing.append(partial(freed.put, True))
    with mock.patch.object(dist.ProcessGroup, "shutdown", partial(freed.get, timeout=30)):
        dist.destroy_process_group(dist.new_group())
    return True


def test_graphs_are_freed_for_a_subgroup_that_waits_for_them():
    assert reports(destroy_a_subgroup_that_waits_for_the_graphs, victim=None, ranks=2) == [True] * 2


def test_a_step_whose_graphs_were_freed_records_them_again():
    pair = Pair()
    assert pair.run(2) == [False, True]
    [entries] = storage_of(pair.states[1]).static.graphs.values()
    for replay in next(iter(entries.values())).replays.values():
        replay.graph.is_freed = True
    assert pair.run(2) == [False, True]
    pair.check()


def test_transformers_with_a_padding_mask_and_checkpointing():
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    def make():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 32}
        config = LlamaConfig(num_hidden_layers=2, num_attention_heads=2, use_cache=False, **sizes)
        return get_peft_model(LlamaForCausalLM(config), LoraConfig(r=2, lora_dropout=0.1))

    def loss(model, batch):
        return fs.Weighted(model(**batch).loss, (batch["labels"][:, 1:] != -100).sum())

    for init in ({}, {"remat": True}):
        pair = Pair(make, loss, scheduled(**init), tolerance=1e-5)
        for number, lengths in enumerate([(8, 8), (8, 3), (5, 6)]):  # The first has no padding.
            tokens, mask = (
                torch.randint(32, (2, 8)),
                torch.arange(8) < torch.tensor(lengths)[:, None],
            )
            labels = tokens.masked_fill(~mask, -100)
            batch = {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}
            assert pair.step(batch) == (number > 0)
        pair.check()


def test_diffusers_noise_schedulers():
    from diffusers import DDPMScheduler, FlowMatchEulerDiscreteScheduler, UNet2DModel

    def make():
        torch.manual_seed(0)
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
        return UNet2DModel(block_out_channels=[8], layers_per_block=1, norm_num_groups=2, **blocks)

    def ddpm(model, images, scheduler):
        noise = torch.randn_like(images)
        times = torch.randint(1000, (len(images),), device=images.device)
        predicted = model(scheduler.add_noise(images, noise, times), times).sample
        return F.mse_loss(predicted, scheduler.get_velocity(images, noise, times))

    def flow(model, images, sigmas):
        noise = torch.randn_like(images)
        sigma = sigmas[torch.randint(len(sigmas), (len(images),), device=images.device)]
        noisy = images.lerp(noise, sigma.view(-1, 1, 1, 1))
        return F.mse_loss(model(noisy, 1000 * sigma).sample, noise - images)

    def searches(model, images, scheduler):
        return model(
            scheduler.scale_noise(images, scheduler.timesteps[:2], images), 1
        ).sample.mean()

    matching = FlowMatchEulerDiscreteScheduler()
    for loss, argument in [(ddpm, DDPMScheduler()), (flow, matching.sigmas)]:
        with logged() as messages:
            pair = Pair(make, loss, tolerance=1e-5, autodiff="autograd")
            assert [pair.step(torch.randn(2, 3, 4, 4), argument) for _ in range(3)] == [0, 1, 1]
        assert not messages
        pair.check()
    with pytest.raises(ValueError, match="scheduling_flow_match_euler_discrete"):
        fs.train_step(searches, capture=True)(fs.init(make()), torch.randn(2, 3, 4, 4), matching)
