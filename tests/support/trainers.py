"""Tiny models and data for transformers' and TRL's trainers, and a sandbox to run them in."""

import logging
import os
import random
import warnings
from contextlib import contextmanager
from unittest import mock

import datasets
import numpy as np
import torch
import transformers
from accelerate.state import AcceleratorState, GradientState
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import (
    DPOConfig,
    DPOTrainer,
    GRPOConfig,
    GRPOTrainer,
    RLOOConfig,
    RLOOTrainer,
    SFTConfig,
    SFTTrainer,
)

import funcshard as fs
from tests.support.device import ON_GPU, assert_close

# So that ranks can preload them.
__all__ = ["DPOConfig", "DPOTrainer", "SFTConfig", "SFTTrainer"]
__all__ += ["GRPOConfig", "GRPOTrainer", "RLOOConfig", "RLOOTrainer"]

WORDS = 24


@contextmanager
def sandbox():
    """The trainers seed, configure and remember things for the whole process."""
    fs.init(torch.nn.Linear(1, 1))  # The process group is funcshard's, as other tests expect.
    generators, threads = (random.getstate(), np.random.get_state()), torch.get_num_threads()
    verbosity = transformers.logging.get_verbosity()
    with (
        mock.patch.dict(os.environ, HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1"),
        mock.patch.object(constants, "HF_HUB_DISABLE_TELEMETRY", True),
        mock.patch.object(constants, "HF_HUB_OFFLINE", True),
        mock.patch("gc.collect"),  # accelerate calls it in each `train`, and it is slow.
        mock.patch.object(logging.getLogger("accelerate"), "level", logging.ERROR),
        torch.random.fork_rng([torch.cuda.current_device()] if ON_GPU else []),
        warnings.catch_warnings(),
    ):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()
            random.setstate(generators[0])
            np.random.set_state(generators[1])
            torch.set_num_threads(threads)
            transformers.logging.set_verbosity(verbosity)


def llama(seed=0, lora=False, **changes):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    tokens = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None, "vocab_size": WORDS}
    config = LlamaConfig(
        num_attention_heads=2, tie_word_embeddings=True, **sizes, **tokens, **changes
    )
    model = LlamaForCausalLM(config)
    return get_peft_model(model, LoraConfig(r=2, init_lora_weights=False)) if lora else model


def tokenizer():
    names = ["<pad>", "<end>", *map(str, range(2, WORDS))]
    words = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def sequences(count, seed=0):
    """Of different lengths, so that a mean over microbatches is not the mean over tokens."""
    draw = random.Random(seed)
    return [
        {"input_ids": draw.choices(range(2, WORDS), k=draw.randint(3, 9))} for _ in range(count)
    ]


def table(count, *columns):
    texts = (
        [" ".join(map(str, row["input_ids"])) + " " for row in sequences(count, seed)]
        for seed in range(len(columns))
    )
    return datasets.Dataset.from_dict(dict(zip(columns, texts, strict=True)))


def collate(rows):
    ids = pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "labels": ids.masked_fill(ids == 0, -100)}


def arguments(folder, kind=transformers.TrainingArguments, **changes):
    settings = {
        "use_cpu": not ON_GPU,
        "bf16": False,
        "report_to": "none",
        "disable_tqdm": True,
        "save_strategy": "no",
        "logging_steps": 2,
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-4,  # Or rounding in a gradient near 0 would decide an update's sign.
        "weight_decay": 0.1,
        "warmup_steps": 1,
        "max_grad_norm": 0.5,
        "ddp_find_unused_parameters": False,
    }
    args = kind(str(folder), **settings | changes)
    args._n_gpu = min(args.n_gpu, 1)  # One process would take all GPUs, for DataParallel.
    return args


def build(kind, folder, model=None, options=None, **changes):
    """An epoch has 5 microbatches on each rank, so its last step is a short one."""
    data = {"train_dataset": sequences(10 * fs.world_size()), "eval_dataset": sequences(7, 1)}
    options = data | {"data_collator": collate} | (options or {})
    return kind(model or llama(), arguments(folder, **changes), **options)


def history(trainer):
    timings = ("runtime", "per_second", "_time")
    logs = trainer.state.log_history
    return [{k: float(v) for k, v in log.items() if not k.endswith(timings)} for log in logs]


def assert_same(trainer, expected, tolerance=2e-5):
    close = {"rtol": tolerance, "atol": tolerance}
    assert_close(history(trainer), history(expected), **close)
    assert_close(trainer.model.state_dict(), expected.model.state_dict(), **close)
