"""The models, batches and losses that the benchmarks train."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Workload:
    build: Callable[[], nn.Module]
    batch: Callable[[torch.Generator], Batch]
    loss: Callable[[Any, Batch], Tensor]
    blocks: tuple[str, ...]
    """The classes that FSDP2 wraps."""
    bf16: bool = False
    """Whether each trainer runs in its own form of mixed precision, with fp32 masters."""
    heat: int | None = None
    """How many contenders fit on a GPU beside the baseline, if not all."""
    lr: float = 1e-4
    rows: int | None = None
    """How many a torch loop takes at a time, if not all."""


def recomputing(workload: Workload) -> nn.Module:
    """By the library's own switch, as people do it."""
    model = workload.build().train()
    if hasattr(model, "gradient_checkpointing_enable"):
        model.gradient_checkpointing_enable()
    else:
        model.enable_gradient_checkpointing()
    return model


def gpt2(layers: int = 6, width: int = 512) -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    tokens = {"vocab_size": 8192, "bos_token_id": 0, "eos_token_id": 0, "n_positions": 64}
    config = GPT2Config(
        n_layer=layers, n_embd=width, n_head=8, use_cache=False, **dropout, **tokens
    )
    model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    return model


def with_lora(model: nn.Module) -> nn.Module:
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True))


def llama(dtype: torch.dtype = torch.float32, **config: Any) -> nn.Module:
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(LlamaConfig(use_cache=False, **config), dtype=dtype)


def llama_lora(dtype: torch.dtype = torch.float32, **config: Any) -> nn.Module:
    """The base is stored in `dtype`. peft keeps the adapters in fp32."""
    from peft import LoraConfig, get_peft_model

    return get_peft_model(llama(dtype, **config), LoraConfig(r=8))


def text(
    generator: torch.Generator, shape: tuple[int, int] = (2, 64), vocabulary: int = 8192
) -> Batch:
    return {"input_ids": torch.randint(vocabulary, shape, generator=generator)}


def next_token_loss(model: Any, batch: Batch) -> Tensor:
    """No row is padded, so the token mean is also the mean over examples."""
    return model(input_ids=batch["input_ids"], labels=batch["input_ids"]).loss


def unet() -> nn.Module:
    from diffusers import UNet2DConditionModel

    torch.manual_seed(0)
    model = UNet2DConditionModel(
        block_out_channels=(64, 128, 256),
        down_block_types=("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=128,
    )
    for name, param in model.named_parameters():
        param.requires_grad_(".attn" in name)
    return model


def latents(
    generator: torch.Generator, rows: int = 2, side: int = 16, prompt: tuple[int, int] = (16, 128)
) -> Batch:
    return {
        "noisy": torch.randn(rows, 4, side, side, generator=generator),
        "noise": torch.randn(rows, 4, side, side, generator=generator),
        "time": torch.randint(1000, (rows,), generator=generator),
        "prompt": torch.randn(rows, *prompt, generator=generator),
    }


def denoising_loss(model: Any, batch: Batch) -> Tensor:
    predicted = model(batch["noisy"], batch["time"], batch["prompt"]).sample
    return nn.functional.mse_loss(predicted.float(), batch["noise"])


def wan_lora(layers: int = 10, heads: int = 4, head: int = 64) -> nn.Module:
    """Shaped like Wan 2.1's transformer."""
    from diffusers import WanTransformer3DModel
    from peft import LoraConfig

    torch.manual_seed(0)
    sizes = {"attention_head_dim": head, "ffn_dim": heads * head * 11 // 4}
    sizes |= {"text_dim": 128, "freq_dim": 64}
    model = WanTransformer3DModel(num_layers=layers, num_attention_heads=heads, **sizes)
    model.requires_grad_(False)
    model.add_adapter(LoraConfig(r=8, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    return model


def video_latents(generator: torch.Generator, rows: int = 2, frames: int = 3) -> Batch:
    noisy, noise = torch.randn(2, rows, 16, frames, 16, 16, generator=generator)
    prompt = torch.randn(rows, 16, 128, generator=generator)
    time = torch.randint(1000, (rows,), generator=generator)
    return {"noisy": noisy.clone(), "noise": noise.clone(), "time": time, "prompt": prompt}


def video_loss(model: Any, batch: Batch) -> Tensor:
    [predicted] = model(batch["noisy"], batch["time"], batch["prompt"], return_dict=False)
    return nn.functional.mse_loss(predicted.float(), batch["noise"])


def small_leaves() -> nn.Module:
    """1,000 leaves with so little arithmetic that a step shows what the library itself costs."""
    torch.manual_seed(0)
    return _Residual(nn.Linear(16, 16) for _ in range(500))


class _Residual(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        for layer in self:
            x = x.add(layer(x), alpha=0.01)
        return x


WORKLOADS = {
    "gpt2": Workload(gpt2, text, next_token_loss, ("GPT2Block",)),
    "gpt2-large": Workload(  # 311M parameters and 4,096 tokens a rank, to keep a GPU busy.
        partial(gpt2, 24, 1024),
        partial(text, shape=(64, 64)),
        next_token_loss,
        ("GPT2Block",),
        bf16=True,
        heat=2,
    ),
    "lora": Workload(lambda: with_lora(gpt2()), text, next_token_loss, ("GPT2Block",)),
    "unet": Workload(unet, latents, denoising_loss, ("ResnetBlock2D", "Transformer2DModel")),
    "small": Workload(
        small_leaves,
        lambda generator: {"x": torch.randn(8, 16, generator=generator)},
        lambda model, batch: model(batch["x"]).square().mean(),
        (),
    ),
}
