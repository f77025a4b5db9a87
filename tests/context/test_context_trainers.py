"""The switches with `context_parallel`, against plain loops over the groups' batches."""

import pytest
import torch
from torch.utils.data import DataLoader, default_collate
from transformers import Trainer

import funcshard as fs
from funcshard.integrations.transformers import sharded
from tests.context.test_context import CLOSE
from tests.integrations.test_accelerate import accelerating, sgd, weights
from tests.support import trainers
from tests.support.device import assert_close
from tests.support.pool import run_on
from tests.support.sequences import JOBS
from tests.support.trainers import arguments, build, history, sandbox, sequences


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("name", ["wan", "flux", "padded"])
def test_an_accelerate_loop(name):
    job, groups = JOBS[name], fs.world_size() // 2
    batches = [job.batch(seed) for seed in range(2)]
    rows = [{key: t[row] for key, t in batch.items()} for batch in batches for row in range(4)]
    optimizer = sgd((plain := job.build()).parameters())
    for start in range(0, 8, 4):
        for part in torch.arange(start, start + 4).chunk(groups):
            (job.loss(plain, default_collate([rows[at] for at in part])) / groups).backward()
        optimizer.step()
        optimizer.zero_grad()

    with accelerating("params", {"context_parallel": 2, "bucket_size": 1024}) as accelerator:
        parts = (model := job.build()), sgd(model.parameters()), DataLoader(rows, 4 // groups)
        model, optimizer, loader = accelerator.prepare(*parts)
        torch.manual_seed(fs.rank())
        draws, seen = [], []
        for batch in loader:
            draws.append(torch.rand(1).to(accelerator.device))
            seen.append(accelerator.gather_for_metrics(next(iter(batch.values()))))
            accelerator.backward(job.loss(model, batch))
            optimizer.step()
            optimizer.zero_grad()
        assert_close(weights(accelerator, model), [plain.state_dict()], **CLOSE)
        assert_close(seen, [next(iter(batch.values())) for batch in batches])
        assert len(accelerator.gather(torch.cat(draws)).unique()) == 2 * groups


def trained(folder, kind, size):
    with sandbox():
        stock = getattr(trainers, kind, Trainer)
        ours = sharded(stock, context_parallel=size, shard="params") if size > 1 else stock
        options = {"eval_strategy": "steps", "eval_steps": 4, "per_device_eval_batch_size": 1}
        options |= {"include_num_input_tokens_seen": "non_padding"}
        if stock is Trainer:
            data = {"train_dataset": sequences(24), "eval_dataset": sequences(4, 1)}
            trainer = build(ours, folder, options=data, **options)
        else:
            args, data = arguments(folder, trainers.SFTConfig), trainers.table(24, "text")
            trainer = ours(trainers.llama(), args, None, data, None, trainers.tokenizer())
        trainer.train()
        kept = ("loss", "grad_norm", "epoch", "num_tokens", "num_input_tokens_seen")
        logs = [{key: log[key] for key in kept if key in log} for log in history(trainer)]
        return logs, {key: each.cpu() for key, each in trainer.model.state_dict().items()}


@pytest.mark.parametrize(
    "kind", ["Trainer", pytest.param("SFTTrainer", marks=pytest.mark.cpu("TRL needs a GPU a rank"))]
)
def test_groups_of_a_trainer_equal_the_ranks_of_a_stock_one(kind, tmp_path):
    ours, stock = (run_on(2 * size, trained, tmp_path, kind, size)[0] for size in (2, 1))
    assert_close(ours, stock, rtol=1e-3, atol=1e-4)
