"""An Accelerate loop in the shape of diffusers' training scripts. One line moves it to funcshard.

It fine-tunes a text-guided UNet in the latent space of a frozen VAE: all of it with diffusers' EMA,
or a LoRA. The main process alone validates and saves. The networks are tiny and start from random
weights, and the data is a bar whose colour and place the caption gives.

    python examples/accelerate_diffusion.py [--lora] [--shard params] [--stock]
    torchrun --nproc-per-node 2 examples/accelerate_diffusion.py
"""

import argparse
from pathlib import Path
from typing import Any

import accelerate
import torch
import torch.nn.functional as F
from accelerate.utils import set_seed
from diffusers import AutoencoderKL, DDIMScheduler, UNet2DConditionModel
from diffusers.optimization import get_scheduler
from diffusers.training_utils import EMAModel
from peft import LoraConfig
from peft.utils import get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import CLIPTextConfig, CLIPTextModel

from funcshard.integrations.accelerate import sharded

SIZE, WIDTH = 8, 16


def bars(count: int) -> list[dict[str, Tensor]]:
    examples = []
    for index in range(count):
        colour, place, image = index % 3, index % 4, -torch.ones(3, SIZE, SIZE)
        image[colour, 2 * place : 2 * place + 2] = 1
        examples.append({"image": image, "caption": torch.tensor([colour, 3 + place])})
    return examples


def networks() -> tuple[Any, Any, Any]:
    sizes: dict[str, Any] = {"block_out_channels": (WIDTH, WIDTH), "norm_num_groups": 4}
    coders = {"down_block_types": ("DownEncoderBlock2D",) * 2}
    vae = AutoencoderKL(**sizes, **coders, up_block_types=("UpDecoderBlock2D",) * 2)
    text: dict[str, Any] = {"vocab_size": 8, "bos_token_id": 7, "eos_token_id": 7}
    text |= {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 2}
    text_encoder = CLIPTextModel(CLIPTextConfig(**text, num_hidden_layers=1))
    unet = UNet2DConditionModel(
        **sizes,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=WIDTH,
        attention_head_dim=2,
    )
    return vae.requires_grad_(False), text_encoder.requires_grad_(False), unet


@torch.no_grad()
def sample(unet: nn.Module, text: Tensor) -> Tensor:
    scheduler = DDIMScheduler()
    scheduler.set_timesteps(2)
    latents = torch.randn(1, 4, SIZE // 2, SIZE // 2, generator=torch.Generator().manual_seed(0))
    latents = latents.to(text.device)
    for time in scheduler.timesteps:
        latents = scheduler.step(unet(latents, time, text).sample, time, latents).prev_sample
    return latents


def register_hooks(accelerator: Any, unet: Any, ema: EMAModel | None) -> None:
    """A checkpoint has the UNet and its EMA in diffusers' layout, or else only the adapter."""

    def save(models: list[Any], weights: list[Any], folder: str) -> None:
        weights.clear()
        if not accelerator.is_main_process:
            return
        if ema is None:
            save_file(get_peft_model_state_dict(unet), f"{folder}/lora.safetensors")
        else:
            ema.save_pretrained(f"{folder}/unet_ema")
            unet.save_pretrained(f"{folder}/unet")

    def load(models: list[Any], folder: str) -> None:
        models.clear()
        if ema is None:
            set_peft_model_state_dict(unet, load_file(f"{folder}/lora.safetensors"))
            return
        ema.load_state_dict(EMAModel.from_pretrained(f"{folder}/unet_ema", type(unet)).state_dict())
        ema.to(accelerator.device)
        unet.load_state_dict(type(unet).from_pretrained(folder, subfolder="unet").state_dict())

    accelerator.register_save_state_pre_hook(save)
    accelerator.register_load_state_pre_hook(load)


def train(args: argparse.Namespace) -> list[float]:
    Accelerator = accelerate.Accelerator
    if not args.stock:
        Accelerator = sharded(accelerate.Accelerator, shard=args.shard, memory=args.memory)
    accelerator = Accelerator(
        gradient_accumulation_steps=2,
        mixed_precision=args.precision,
        cpu=not torch.cuda.is_available(),
    )
    set_seed(0)
    vae, text_encoder, unet = networks()
    vae.to(accelerator.device), text_encoder.to(accelerator.device)
    ema = None if args.lora else EMAModel(unet.parameters(), 0.9, model_cls=type(unet))
    if ema is None:
        unet.requires_grad_(False).add_adapter(LoraConfig(r=4, target_modules=["to_q", "to_v"]))
    else:
        ema.model_config = unet.config
        ema.to(accelerator.device)
    unet.enable_gradient_checkpointing()
    register_hooks(accelerator, unet, ema)

    trained = [param for param in unet.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(trained, 3e-3, eps=1e-5)
    warmup = 4 * accelerator.num_processes
    schedule = get_scheduler("constant_with_warmup", optimizer, num_warmup_steps=warmup)
    # With a generator of its own, a loader draws nothing from the one that a checkpoint restores.
    examples = bars(4 * args.steps * accelerator.num_processes)
    loader = DataLoader(examples, batch_size=2, generator=torch.Generator())
    unet, optimizer, loader, schedule = accelerator.prepare(unet, optimizer, loader, schedule)
    set_seed(1, device_specific=True)

    step = max((int(each.name[5:]) for each in args.out.glob("step-*")), default=0)
    if step:
        accelerator.load_state(args.out / f"step-{step}")
    noising, losses = DDIMScheduler(), []
    for batch in accelerator.skip_first_batches(loader, 2 * step):
        with accelerator.accumulate(unet):
            latents = vae.encode(batch["image"]).latent_dist.sample()
            text = text_encoder(batch["caption"]).last_hidden_state
            noise = torch.randn_like(latents)
            times = torch.randint(1000, (len(latents),), device=latents.device)
            predicted = unet(noising.add_noise(latents, noise, times), times, text).sample
            loss = F.mse_loss(predicted.float(), noise)
            losses.append(accelerator.gather(loss.detach()[None]).mean().item())
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                norm = accelerator.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        if not accelerator.sync_gradients:
            continue
        step += 1
        if ema is not None:
            ema.step(unet.parameters())
        if step % args.save_every == 0 and accelerator.is_main_process:
            accelerator.save_state(args.out / f"step-{step}")
            if ema is not None:
                ema.store(unet.parameters())
                ema.copy_to(unet.parameters())
            spread = sample(accelerator.unwrap_model(unet), text[:1]).std()
            if ema is not None:
                ema.restore(unet.parameters())
            print(f"step {step:4}  loss {losses[-1]:.4f}  norm {norm:.3f}  sample {spread:.4f}")

    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        unet = accelerator.unwrap_model(unet)
        if ema is None:
            unet.save_lora_adapter(args.out / "final")
        else:
            ema.copy_to(unet.parameters())
            unet.save_pretrained(args.out / "final")
    accelerator.end_training()
    return losses


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tune a latent diffusion model.")
    add = parser.add_argument
    add("--lora", action="store_true", help="train an adapter, and not the whole UNet")
    add("--stock", action="store_true", help="use accelerate's own Accelerator, to compare")
    add("--shard", choices=["optimizer", "grads", "params"])
    add("--memory", help="such as 22GB, or auto")
    add("--precision", choices=["no", "bf16", "fp16"], default="no")
    add("--steps", type=int, default=40)
    add("--save-every", type=int, default=10)
    add("--out", type=Path, default=Path("out/accelerate"), help="a run resumes from here")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    train(parse())
