"""Fine-tune a pretrained chat model with TRL's `SFTTrainer`, sharded by one line.

By default SmolLM2-135M learns to answer questions about Python's builtins with the first lines of
their docstrings. The script prints the held-out loss and an answer, before and after, and saves a
model for `from_pretrained`. Run again with the same `--out`, it goes on from its last checkpoint.

    python examples/sft.py [--model NAME] [--data FILE.jsonl] [--out FOLDER] [--lora]
    torchrun --nproc-per-node 2 examples/sft.py --shard params
"""

import argparse
import builtins
import inspect
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

import funcshard as fs
from funcshard.integrations.transformers import sharded

QUESTION = "What does `{}` do in Python?"


def conversations() -> Dataset:
    rows = []
    for kind in (builtins, str, list, dict, set):
        for name, member in inspect.getmembers(kind, inspect.isroutine):
            summary = (member.__doc__ or "").partition("\n")[0]
            if not name.startswith("_") and summary.endswith("."):
                prompt = [{"role": "user", "content": QUESTION.format(member.__qualname__)}]
                completion = [{"role": "assistant", "content": summary}]
                rows.append({"prompt": prompt, "completion": completion})
    return Dataset.from_list(rows)


def report(trainer: Any, when: str) -> None:
    loss = trainer.evaluate()["eval_loss"]  # All ranks evaluate.
    if fs.rank() == 0:
        model, tokenizer = trainer.model.eval(), trainer.processing_class
        chat = [{"role": "user", "content": QUESTION.format("math.floor")}]
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(**prompt.to(model.device), max_new_tokens=24, use_cache=True)
        answer = tokenizer.decode(
            output[0, len(prompt["input_ids"][0]) :], skip_special_tokens=True
        )
        print(f"{when}: held-out loss {loss:.3f}\n  {chat[0]['content']} {answer!r}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, help="JSON lines in a format that SFTTrainer takes")
    parser.add_argument("--out", type=Path, default=Path("out/sft"))
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--shard", choices=("optimizer", "grads", "params"), default="grads")
    parser.add_argument("--lora", action="store_true", help="train an adapter instead")
    options = parser.parse_args(argv)
    if options.data and not options.data.is_file():
        parser.error(f"{options.data} is not a file")
    data = Dataset.from_json(str(options.data)) if options.data else conversations()
    if len(data) < 2:
        parser.error("the data needs at least two rows, since one is held out")
    data = data.train_test_split(test_size=0.1, seed=0)

    on_gpu = torch.cuda.is_available()
    args = SFTConfig(
        options.out,
        max_steps=options.steps,
        per_device_train_batch_size=max(4 // fs.world_size(), 1),
        learning_rate=1e-3 if options.lora else 5e-5,
        use_cpu=not on_gpu,
        bf16=on_gpu,
        activation_checkpointing=on_gpu,
        logging_steps=4,
        save_steps=50,
        save_total_limit=1,
        report_to="none",
    )
    trainer = sharded(SFTTrainer, shard=options.shard)(
        AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32),
        args,
        train_dataset=data["train"],
        eval_dataset=data["test"],
        peft_config=LoraConfig(task_type="CAUSAL_LM") if options.lora else None,
    )
    report(trainer, "Before")
    trainer.train(resume_from_checkpoint=any(options.out.glob("checkpoint-*/trainer_state.json")))
    report(trainer, "After")
    trainer.save_model(options.out / "model")


if __name__ == "__main__":
    main()
