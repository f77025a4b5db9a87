"""What large jobs would cost, computed and not measured: `python -m benchmarks.scale`."""

from typing import Any

import torch

import funcshard as fs

SIZES = (8, 64, 512)


def llama(width: int, hidden: int, layers: int, key_heads: int) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    heads = {"num_attention_heads": width // 128, "num_key_value_heads": key_heads}
    config = LlamaConfig(
        hidden_size=width, intermediate_size=hidden, num_hidden_layers=layers, **heads
    )
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def print_language_models() -> None:
    from peft import LoraConfig, get_peft_model

    adapters = LoraConfig(r=16, target_modules="all-linear")
    with torch.device("meta"):
        lora = get_peft_model(llama(8192, 28672, 80, 8), adapters)
    print("| Job | GPUs | `optimizer` | `grads` | `params` | `params`, groups of 8 |")
    print("|---|--:|--:|--:|--:|--:|")
    for job, model in {"7B, full": llama(4096, 11008, 32, 32), "70B, LoRA": lora}.items():
        for size in SIZES:
            flat, groups = (
                fs.plan(model, world_size=size, precision="bf16", replicas=replicas).levels
                for replicas in (1, size // 8)
            )
            costs = [*flat.values(), groups["params"]]
            cells = [f"{cost.device / 1e9:.1f} ({cost.traffic / 1e9:.1f})" for cost in costs]
            print("|", " | ".join([job, str(size), *cells]), "|")


def print_unet() -> None:
    from diffusers import UNet2DConditionModel

    with torch.device("meta"):  # The UNet of Stable Diffusion 2.
        unet = UNet2DConditionModel(cross_attention_dim=1024, attention_head_dim=(5, 10, 20, 20))
    print("| Parameters | `offload` | GPU | Host |\n|--:|---|--:|--:|")
    for offload in (False, True):
        plan = fs.plan(unet, world_size=1, precision="fp16", ema=fs.EMA(0.9999), offload=offload)
        cost = plan.levels["grads"]
        print(
            f"| {plan.trainable / 1e6:.0f}M | `{offload}` "
            f"| {cost.device / 1e9:.1f} GB | {cost.host / 1e9:.1f} GB |"
        )


if __name__ == "__main__":
    for table in (print_language_models, print_unet):
        table()
        print()
