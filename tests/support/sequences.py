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


def of_type(kind):
    """With weights large enough that a wrong position shows."""
    sizes = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 8}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 5}
    sizes |= {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    sizes |= {"initializer_range": 0.2, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}
    sizes |= dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4)
    sizes |= dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 8)
    if kind.startswith("deepseek"):
        ranks = ["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim"]
        sizes |= dict.fromkeys([*ranks, "v_head_dim"], 8)
        sizes |= {"num_key_value_heads": 4, "first_k_dense_replace": 1}
    usual = transformers.AutoConfig.for_model(kind)
    sizes = {key: value for key, value in sizes.items() if hasattr(usual, key)}
    sizes |= {k: 0.0 for k, v in usual.to_dict().items() if "drop" in k and isinstance(v, float)}
    if "_vl_" in kind:
        sizes["rope_parameters"] = {"rope_type": "default", "mrope_section": [1, 1, 2]}
    auto = transformers.AutoModel if "_vl_" in kind else transformers.AutoModelForCausalLM
    return _seeded(auto.from_config, transformers.AutoConfig.for_model(kind, **sizes))


def any_loss(model, batch):
    """For a decoder without a head too."""
    if model.can_generate():
        return own_loss(model, batch)
    return model(batch["input_ids"], batch["attention_mask"])[0][..., 0].sin().mean()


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


def wan(kind=diffusers.WanTransformer3DModel, **changes):
    sizes = {"in_channels": 2, "out_channels": 2, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16}
    heads = {"num_attention_heads": 4, "attention_head_dim": 12, "num_layers": 2}
    return _seeded(kind, **sizes | heads | changes)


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


def flux2_loss(model, batch, **options):
    ids = (torch.arange(88, device=batch["time"].device).view(1, 22, 4) % 5.0).expand(4, -1, -1)
    inputs = batch["image"], batch["text"], (time := batch["time"].sigmoid())
    ids = ids[: len(time)]
    return F.mse_loss(
        model(*inputs, ids[:, 7:], ids[:, :7], time, **options).sample, batch["noise"]
    )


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
_FLUX2 = _JOINT | {"num_single_layers": 1, "axes_dims_rope": (2, 2, 2, 2)}
_LTX = _HEADS | {"out_channels": 4, "cross_attention_dim": 32, "caption_channels": 8}

JOBS = {
    "wan": Job(wan, video, video_loss),
    "flux": Job(partial(_seeded, diffusers.FluxTransformer2DModel, **_FLUX), pictures, flux_loss),
    "chrono-edit": Job(partial(wan, diffusers.ChronoEditTransformer3DModel), video, video_loss),
    "flux2": Job(
        partial(_seeded, diffusers.Flux2Transformer2DModel, **_FLUX2), pictures, flux2_loss
    ),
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
