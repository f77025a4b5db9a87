"""Fine-tune a pretrained language model on a text file, with LoRA adapters from peft.

By default 0.09% of distilgpt2 learns from the language reference that ships with Python. The
script prints held-out perplexity and a sample, before and after, and exports the adapter for
`PeftModel.from_pretrained`. Run again with the same `--out`, it goes on from its last checkpoint.
With `--quantise nf4` this is QLoRA, and `--shard params` divides the packed base among the ranks.

    python examples/lora.py [--model NAME] [--data FILE] [--out FOLDER] [--nprocs 3]
    python examples/lora.py --quantise nf4 --shard params --nprocs 2 --out out/qlora
    torchrun --nproc-per-node 3 examples/lora.py
"""

import argparse
import math
import re
import zlib
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import funcshard as fs

LENGTH = 64
"""The most tokens in an example."""
IGNORED = -100
"""The label that transformers leaves out of its loss."""
QUANTISATIONS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
}

Batch = dict[str, Tensor]


class DataError(ValueError):
    """The text cannot be trained on."""


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise DataError(
            f"{path} is not UTF-8 (see byte {error.start}). Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise DataError(f"{path} has NUL bytes, so it is binary or UTF-16. Save it as UTF-8.")
    if not text.strip():
        raise DataError(f"{path} is empty.")
    return text


def make_examples(text: str, tokenizer: Any) -> tuple[Any, Any]:
    """Lists of token ids to train on and to hold out. Long paragraphs are cut into pieces."""
    # A repeated paragraph counts once, or it could be both trained on and held out.
    paragraphs = list(dict.fromkeys(part.strip() for part in re.split(r"\n\s*\n", text)))
    examples = [
        ids[start : start + LENGTH]
        for ids in tokenizer(paragraphs, verbose=False)["input_ids"]
        for start in range(0, len(ids) - 1, LENGTH)  # A lone token has nothing to predict.
    ]
    if len(examples) < 10:
        raise DataError(
            f"the text is too short: it needs 10 distinct paragraphs or about {10 * LENGTH} "
            f"tokens, so that a tenth can be held out, and it makes {len(examples)} examples."
        )
    held_out = min(len(examples) // 10, 48)
    return examples[:-held_out], examples[-held_out:]


def pad(examples: list[list[int]]) -> Batch:
    labels = pad_sequence([torch.tensor(ids) for ids in examples], True, IGNORED)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels != IGNORED, "labels": labels}


def load_base(name: str, quantise: str | None) -> nn.Module:
    """On the CPU, from where `fs.init` takes each rank's part to its device."""
    config = quantise and BitsAndBytesConfig(**QUANTISATIONS[quantise])
    return AutoModelForCausalLM.from_pretrained(name, quantization_config=config, device_map="cpu")


def with_adapters(model: Any) -> nn.Module:
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=16)).train()


def make_optimizer(lr: float, **options: Any) -> Any:
    """The usual two groups. LoRA freezes every bias and norm, so the first trains nothing."""
    no_decay = fs.optim.adamw(lr, weight_decay=0.0, **options)
    decay = fs.optim.adamw(lr, weight_decay=0.1, **options)
    return fs.optim.partition({("*.bias", "*.ln_*", "*norm*"): no_decay, "*": decay})


def loss_fn(model: nn.Module, batch: Batch) -> Tensor:
    return model(**batch, use_cache=False).loss


def report(when: str, state: fs.State, held_out: Any, tokenizer: Any, prompt: str) -> None:
    metrics = fs.eval_step(loss_fn, microbatches=8)(state, fs.shard_batch(pad(held_out)))
    with fs.bind(state) as model:
        inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
        ids = model.generate(
            **inputs, max_new_tokens=32, no_repeat_ngram_size=3, pad_token_id=tokenizer.eos_token_id
        )
    if fs.rank() == 0:
        print(f"{when}: held-out perplexity {math.exp(metrics.loss):.1f}")
        print(f"{when}: {tokenizer.decode(ids[0])!r}")


def train(args: argparse.Namespace) -> None:
    text = read_text(args.data) if args.data else "\n\n".join(topics.values())
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    examples, held_out = make_examples(text, tokenizer)

    torch.manual_seed(0)
    model = with_adapters(load_base(args.model, args.quantise))
    run = fs.RunFolder(args.out, frozen=False)  # Without the base model, a checkpoint is small.
    metadata = {"text": zlib.crc32(text.encode())}
    if (latest := run.latest()) and fs.read_metadata(latest) != metadata:
        raise DataError(f"{args.out} holds a run on another text. Choose a new folder with --out.")
    state = run.resume(fs.init(model, make_optimizer(args.lr), shard=args.shard))
    step = fs.train_step(loss_fn, microbatches=8, clip_norm=1.0)

    start = f"resumed at step {state.step}" if state.step else "before"
    report(start, state, held_out, tokenizer, args.prompt)
    sampler = fs.BatchSampler(examples, args.batch_size, start=state.step, stop=args.steps)
    for batch in DataLoader(examples, batch_sampler=sampler, collate_fn=sampler.collate(pad)):
        state, metrics = step(state, batch)
        if fs.rank() == 0 and (state.step % 10 == 0 or state.step in (1, args.steps)):
            print(f"step {state.step:4}  loss {metrics.loss:.4f}  tokens {metrics.weight:.0f}")
        if state.step % 10 == 0 or state.step == args.steps:
            run.save(state, metadata=metadata)
    report("after", state, held_out, tokenizer, args.prompt)
    fs.export(state, args.out / "adapter")
    if fs.rank() == 0:
        print(f"Wrote {args.out / 'adapter'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fine-tune a language model with LoRA.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--data", type=Path, metavar="FILE", help="UTF-8 text to train on")
    parser.add_argument("--out", type=Path, default=Path("out/lora"), help="the run folder")
    parser.add_argument("--prompt", default="The return statement", help="how the sample starts")
    parser.add_argument("--quantise", choices=QUANTISATIONS, help="how to store the base model")
    parser.add_argument("--shard", choices=["grads", "params"], default="grads")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch-size", type=int, default=24, help="over all ranks")
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--nprocs", type=int, default=1, help="local ranks to start")
    args = parser.parse_args()
    try:
        if args.nprocs == 1:
            train(args)
        else:
            fs.launch(train, args, nprocs=args.nprocs)
    except DataError as error:
        parser.error(f"--data: {error}")
