"""Jobs that fill one GPU or that the host bounds, and tiny ones like them. Weights are random."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from benchmarks.workloads import (
    Workload,
    denoising_loss,
    latents,
    llama,
    llama_lora,
    next_token_loss,
    text,
)

LLAMA_1B = {  # Llama 3.2 1B
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}
LLAMA_8B = LLAMA_1B | {  # Llama 3 8B
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "tie_word_embeddings": False,
}
TINY_LLAMA = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 128,
}
UNET = {"cross_attention_dim": 768}  # With diffusers' defaults, this is Stable Diffusion 1.5's.
TINY_UNET = {
    "cross_attention_dim": 16,
    "block_out_channels": (16,),
    "down_block_types": ("DownBlock2D",),
    "up_block_types": ("UpBlock2D",),
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "attention_head_dim": 2,
}


def _lora_on_bf16(**config: Any) -> nn.Module:
    model = llama_lora(torch.bfloat16, **config)
    # peft would cast each adapter's input to fp32 only for autocast to cast it back. That would
    # slow the plain loop alone, since the others compute with adapters in bf16.
    for module in model.modules():
        if hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = False
    return model


def _unet(**config: Any) -> nn.Module:
    from diffusers import UNet2DConditionModel

    torch.manual_seed(0)
    return UNet2DConditionModel(**config)


def _unet_lora(**config: Any) -> nn.Module:
    from peft import LoraConfig

    model = _unet(**config).requires_grad_(False)
    model.add_adapter(LoraConfig(r=8, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    return model


def _language_job(
    build: Callable[..., nn.Module], config: dict[str, Any], shape: tuple[int, int]
) -> Workload:
    batch = partial(text, shape=shape, vocabulary=config["vocab_size"])
    blocks = ("LlamaDecoderLayer",)
    return Workload(partial(build, **config), batch, next_token_loss, blocks, bf16=True)


def _diffusion_job(
    build: Callable[..., nn.Module], config: dict[str, Any], rows: int, side: int, tokens: int
) -> Workload:
    batch = partial(latents, rows=rows, side=side, prompt=(tokens, config["cross_attention_dim"]))
    blocks = ("ResnetBlock2D", "Transformer2DModel")
    return Workload(partial(build, **config), batch, denoising_loss, blocks, bf16=True)


JOBS = {
    "llama-1b": _language_job(llama, LLAMA_1B, (4, 1024)),
    "lora-8b": _language_job(_lora_on_bf16, LLAMA_8B, (2, 1024)),
    "sd-unet": _diffusion_job(_unet, UNET, rows=8, side=64, tokens=77),
    "lora-8b-short": _language_job(_lora_on_bf16, LLAMA_8B, (1, 512)),
    "sd-lora": _diffusion_job(_unet_lora, UNET, rows=1, side=64, tokens=77),
}
TINY_JOBS = {
    "llama-1b": _language_job(llama, LLAMA_1B | TINY_LLAMA, (2, 8)),
    # At the usual rate, these few adapters would move the loss by less than bf16's rounding does.
    "lora-8b": replace(_language_job(_lora_on_bf16, LLAMA_8B | TINY_LLAMA, (2, 8)), lr=1e-2),
    "sd-unet": _diffusion_job(_unet, TINY_UNET, rows=2, side=4, tokens=4),
    "sd-lora": replace(_diffusion_job(_unet_lora, TINY_UNET, 1, 4, 4), lr=1e-2),
}
TINY_JOBS["lora-8b-short"] = TINY_JOBS["lora-8b"]
HOST_BOUND = "lora-8b-short", "sd-lora"
