"""Tiny models whose sequences can be split, each with batches of lengths that do not divide."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import diffusers
import torch
import torch.nn.functional as F
import transformers

WORDS = 40


class Job(NamedTuple):
    build: Callable
    batch: Callable
    loss: Callable


def _seeded(kind, *args, **options):
    torch.manual_seed(0)
    return kind(*args, **options).train()


def decoder(name="Llama", **changes):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = getattr(transformers, f"{name}Config")(**sizes | heads | tokens | changes)
    return _seeded(transformers.AutoModelForCausalLM.from_config, config)


def text(seed, rows=4, length=13):
    ids = torch.randint(3, WORDS, (rows, length), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "labels": ids}


def padded(seed):
    ids = text(seed)["input_ids"]
    mask = torch.arange(13) < torch.tensor([[13], [2], [9], [5]])
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def packed(seed):
    positions = torch.tensor([[*range(n), *range(13 - n)] for n in (3, 7, 11, 6)])
    batch = text(seed) | {"position_ids": positions}
    return batch | {"labels": batch["labels"].masked_fill(positions == 0, -100)}


def own_loss(model, batch):
    return model(**batch, use_cache=False).loss


def from_logits(model, batch):
    output = model(batch["input_ids"], batch["attention_mask"], output_hidden_states=True)
    scores = output.logits[:, :-1] + output.hidden_states[1][
        :, :-1, :1
    ].square() * 0.1 * torch.arange(WORDS, device=output.logits.device)
    return F.cross_entropy(scores.flatten(0, 1), batch["labels"][:, 1:].flatten())


def _random(seed, **shapes):
    generator = torch.Generator().manual_seed(seed)
    return {key: torch.randn(4, *shape, generator=generator) for key, shape in shapes.items()}


def wan(**changes):
    sizes = {"in_channels": 2, "out_channels": 2, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16}
    heads = {"num_attention_heads": 4, "attention_head_dim": 12, "num_layers": 2}
    return _seeded(diffusers.WanTransformer3DModel, **sizes | heads | changes)


def video(seed):
    return _random(seed, clip=(2, 3, 2, 6), noise=(2, 3, 2, 6), text=(5, 8), time=())


def video_loss(model, batch):
    time = batch["time"].sigmoid()
    noisy = batch["clip"].lerp(batch["noise"], time.view(-1, 1, 1, 1, 1))
    return F.mse_loss(model(noisy, 10 * time, batch["text"]).sample, batch["noise"])


def pictures(seed):
    return _random(seed, image=(15, 4), noise=(15, 4), text=(7, 8), pooled=(8,), time=())


def flux_loss(model, batch):
    ids = torch.arange(66, device=batch["time"].device).view(22, 3) % 5.0
    inputs = batch["image"], batch["text"], batch["pooled"], batch["time"].sigmoid()
    return F.mse_loss(model(*inputs, ids[7:], ids[:7]).sample, batch["noise"])


def _text_mask(batch):
    return torch.arange(7, device=batch["time"].device) < 3 + 4 * batch["time"].sigmoid()[:, None]


def qwen_loss(model, batch):
    shapes = [[(1, 3, 5)]] * len(batch["time"])
    inputs = batch["image"], batch["text"], _text_mask(batch), batch["time"].sigmoid()
    return F.mse_loss(model(*inputs, img_shapes=shapes).sample, batch["noise"])


def ltx_loss(model, batch):
    inputs = batch["image"], batch["text"], batch["time"].sigmoid(), _text_mask(batch)
    return F.mse_loss(model(*inputs, num_frames=1, height=3, width=5).sample, batch["noise"])


_HEADS = {"in_channels": 4, "num_attention_heads": 4, "attention_head_dim": 8, "num_layers": 1}
_JOINT = _HEADS | {"joint_attention_dim": 8, "axes_dims_rope": (2, 2, 4), "patch_size": 1}
_FLUX = _JOINT | {"num_single_layers": 1, "pooled_projection_dim": 8}
_LTX = _HEADS | {"out_channels": 4, "cross_attention_dim": 32, "caption_channels": 8}

JOBS = {
    "wan": Job(wan, video, video_loss),
    "flux": Job(partial(_seeded, diffusers.FluxTransformer2DModel, **_FLUX), pictures, flux_loss),
    "qwen-image": Job(
        partial(_seeded, diffusers.QwenImageTransformer2DModel, **_JOINT, out_channels=4),
        pictures,
        qwen_loss,
    ),
    "ltx": Job(partial(_seeded, diffusers.LTXVideoTransformer3DModel, **_LTX), pictures, ltx_loss),
    "padded": Job(decoder, padded, own_loss),
    "packed": Job(partial(decoder, "Qwen3", tie_word_embeddings=True), packed, own_loss),
    "logits": Job(partial(decoder, "Mistral", sliding_window=4), padded, from_logits),
    "capped": Job(
        partial(decoder, "Gemma2", sliding_window=4, attn_implementation="eager"), text, own_loss
    ),
}
