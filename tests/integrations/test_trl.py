"""Trainers that generate, run backward themselves or read gradients, against the stock ones."""

import pytest
import torch
from transformers import LlamaForSequenceClassification, Trainer, TrainerCallback

import funcshard as fs
from tests.integrations.test_transformers import compare
from tests.support import trainers
from tests.support.device import assert_close
from tests.support.trainers import arguments, build, llama, sandbox, table, tokenizer

SMALL_UNITS = {"transport": "collective", "bucket_size": 256}


def sum_of_words(completions, **_):
    return [sum(map(int, filter(str.isdigit, text.split()))) / 10 for text in completions]


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
@pytest.mark.parametrize("lora", [False, True])
def test_ranks_generate_to_different_lengths(name, lora, tmp_path):
    config, kind = (getattr(trainers, name + suffix) for suffix in ("Config", "Trainer"))
    base, lengths = tmp_path / "base", []

    def reward(completion_ids, **rest):
        lengths.append(max(map(len, completion_ids)))
        return sum_of_words(**rest)

    def make(kind):
        options = {"num_generations": 2, "max_completion_length": 40, "beta": 0.1, "max_steps": 3}
        options |= {"eval_strategy": "steps", "eval_steps": 3, "num_iterations": 2}
        model = llama(lora=lora)
        model.config._name_or_path = str(base)
        judge = LlamaForSequenceClassification(llama(num_labels=1).config)
        judge.config._name_or_path = "judge"
        return kind(
            model,
            [reward, judge],
            arguments(tmp_path, config, logging_steps=1, **options),
            train_dataset=table(16, "prompt"),
            eval_dataset=table(4, "prompt"),
            processing_class=tokenizer(),
            reward_processing_classes=[None, tokenizer()],
        )

    with sandbox():
        llama().save_pretrained(base)
        fs.barrier()
        compare(make, kind, 2e-4, **SMALL_UNITS)
    everyone = [None] * fs.world_size()
    if fs.world_size() > 1:
        torch.distributed.all_gather_object(everyone, lengths)
        assert everyone[0] != everyone[1]


class TwoPasses(Trainer):
    """Its own step has a second forward and backward."""

    def training_step(self, model, inputs, num_items_in_batch=None):
        model.train()
        inputs = self._prepare_inputs(inputs)
        self.accelerator.backward(model(**inputs).logits.square().mean())
        return super().training_step(model, inputs, num_items_in_batch)


class Masking(TrainerCallback):
    def __init__(self):
        self.norms = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.norms.append(model.model.norm.weight.grad.norm().item())
        model.lm_head.weight.grad[::2] = 0


@pytest.mark.ranks(1, 2)
def test_a_subclass_runs_backward_and_a_callback_edits_the_gradient(tmp_path):
    def make(kind):
        return build(kind, tmp_path, options={"callbacks": [Masking()]})

    with sandbox():
        trainers = compare(make, TwoPasses, **SMALL_UNITS)
    assert_close(*(each.pop_callback(Masking).norms for each in trainers), rtol=1e-4, atol=0)


@pytest.mark.ranks(2)
def test_ranks_take_different_paths_under_trls_own_collectives(tmp_path):
    def make(kind):
        model = llama()
        model.model.pictures = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(3)))
        calls = []

        def sometimes(norm, args, output):
            calls.append(None)
            return model.model.pictures(output) if (len(calls) + fs.rank()) % 3 else output

        model.model.norm.register_forward_hook(sometimes)
        options = {"ddp_find_unused_parameters": True, "eval_strategy": "steps", "eval_steps": 2}
        options |= {"gradient_checkpointing": False}
        args = arguments(tmp_path, trainers.SFTConfig, **options)
        data = {"train_dataset": table(16, "text"), "eval_dataset": table(8, "text")}
        return kind(model, args, processing_class=tokenizer(), **data)

    with sandbox():
        compare(make, trainers.SFTTrainer, **SMALL_UNITS)
