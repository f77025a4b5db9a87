"""The manual's recipes, taken from its text, against the same job in plain PyTorch."""

import re
from types import SimpleNamespace

import peft
import pytest
import torch
from torch import nn

import funcshard as fs
from tests.project.test_docs import ROOT, blocks
from tests.support.capture import logged
from tests.support.device import assert_close
from tests.support.models import mlp, mse, regression
from tests.support.pool import run_on


def recipes():
    namespace = {}
    for block in blocks(ROOT / "docs/finetuning.md"):
        exec(block, namespace)
    return SimpleNamespace(**namespace)


def adalora():
    base = mlp()
    schedule = {"tinit": 1, "tfinal": 2, "deltaT": 2, "total_step": 9}
    config = peft.AdaLoraConfig(init_r=5, target_r=2, target_modules=["0", "2"], **schedule)
    model = peft.get_peft_model(base, config)
    return model, torch.optim.AdamW(model.parameters(), 0.05, eps=1e-3)


def run_adalora(shard, folder, stop):
    (model, optimizer), recipe, run = adalora(), recipes(), fs.RunFolder(folder)
    parts = {"state": fs.init(model, optimizer, shard=shard), "scores": recipe.Scores(model)}
    state = run.resume(parts)["state"]
    with logged() as messages:
        for number in range(state.step, stop):
            batch = fs.shard_batch(regression(seed=number))
            state, _ = recipe.adalora_step(model, state, mse, batch)
    assert not messages
    run.save(parts | {"state": state})
    return fs.gather(state.trainable), model.active_peft_config.rank_pattern


@pytest.mark.parametrize("shard", ["grads", "params"])
def test_adalora_prunes_the_same_ranks(shard, tmp_path):
    model, optimizer = adalora()
    for number in range(9):
        optimizer.zero_grad()
        mse(model, regression(seed=number)).backward()
        optimizer.step()
        model.base_model.update_and_allocate(number)
    run_on(3, run_adalora, shard, tmp_path, 4)
    run_on(1, run_adalora, shard, tmp_path, 6)
    for weights, pattern in run_on(2, run_adalora, shard, tmp_path, 9):
        assert_close(weights, {n: p for n, p in model.named_parameters() if p.requires_grad})
        assert pattern == model.active_peft_config.rank_pattern
        assert sum(int(w.count_nonzero()) for n, w in weights.items() if "lora_E" in n) == 4


class Experts(nn.Module):
    def __init__(self, router):
        super().__init__()
        self.router, self.experts = router(6, 4), nn.Linear(6, 4 * 6)

    def forward(self, x):
        return x + (self.router(x)[..., None] * self.experts(x).view(-1, 4, 6)).sum(1)


def mixture(recipe):
    torch.manual_seed(0)
    return nn.Sequential(Experts(recipe.Router), Experts(recipe.Router), nn.Linear(6, 3))


def run_mixture(options, capture, folder, stop):
    recipe, run = recipes(), fs.RunFolder(folder)
    state = run.resume(fs.init(mixture(recipe), fs.optim.sgd(0.1), **options))

    @fs.train_step(microbatches=2, capture=capture)
    def step(model, batch):
        return mse(model, batch), recipe.loads(model)

    for number in range(state.step, stop):
        state, metrics = step(state, fs.shard_batch(regression(13, number)))
        assert [load.sum() for load in metrics.aux.values()] == [2 * 13] * 2
        recipe.balance(state, metrics, 0.05)
    run.save(state)
    return fs.gather(state.trainable | state.buffers)


@pytest.mark.parametrize(
    ("options", "capture"),
    [({}, False), ({"remat": Experts}, True), ({"shard": "params", "remat": Experts}, False)],
)
def test_a_routers_bias_follows_the_load_of_the_whole_batch(options, capture, tmp_path):
    model = mixture(recipes())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for number in range(8):
        optimizer.zero_grad()
        mse(model, regression(13, number)).backward()
        optimizer.step()
        for router in (block.router for block in model[:2]):
            router.bias += 0.05 * (router.load.mean() - router.load).sign()
    run_on(3, run_mixture, options, capture, tmp_path, 2)
    run_on(1, run_mixture, options, capture, tmp_path, 4)
    for found in run_on(2, run_mixture, options, capture, tmp_path, 8):
        assert_close(found, dict(model.state_dict()))


@pytest.mark.ranks(2)
def test_a_plain_loop_moves_over_as_the_manual_shows():
    diff = re.search(r"```diff\n(.*?)```", (ROOT / "docs/migration.md").read_text(), re.DOTALL)[1]
    results = []
    for dropped in "+-":
        loader = [regression(seed=number) for number in range(10)]
        namespace = {"torch": torch, "model": mlp(), "loss_fn": mse, "loader": loader}
        exec("\n".join(line[1:] for line in diff.splitlines() if line[0] != dropped), namespace)
        results.append(namespace["model"].state_dict())
    assert_close(*results)
